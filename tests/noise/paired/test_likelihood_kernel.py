"""The Poisson-Gaussian likelihood kernel against direct summation."""

import numpy as np
import pytest
from scipy import special, stats

from lowlight.noise.paired.likelihood_kernel import compute_likelihood_terms


def compute_pixel_terms(count, photons, variance, step, clipping_sign):
    clipping_signs = np.array([clipping_sign], np.int8)
    return compute_likelihood_terms(np.array([count]), np.array([photons]), variance, step, clipping_signs)[
        :, 0
    ]


@pytest.mark.parametrize("photons", [0.05, 3.0, 200.0, 30000.0])
@pytest.mark.parametrize("sigma", [0.2, 1.5, 20.0])
@pytest.mark.parametrize(("step", "clipping_sign"), [(0.0, 0), (0.4, 0), (0.0, 1), (0.4, -1)])
def test_likelihood_terms_match_direct_sum_and_finite_differences(photons, sigma, step, clipping_sign):
    count, photon_numbers = photons + 1.3 * np.hypot(photons**0.5, sigma), np.arange(40000)
    read_noise, variance = stats.norm(photon_numbers, sigma), sigma**2 + step**2 / 12
    lower, upper = count - step / 2, count + step / 2
    if clipping_sign:
        log_conditional = read_noise.logsf(lower) if clipping_sign > 0 else read_noise.logcdf(upper)
    elif step:
        log_conditional = np.log((read_noise.cdf(upper) - read_noise.cdf(lower)).clip(1e-300) / step)
    else:
        log_conditional = read_noise.logpdf(count)
    terms = compute_pixel_terms(count, photons, variance, step, clipping_sign)
    expected = special.logsumexp(stats.poisson.logpmf(photon_numbers, photons) + log_conditional)
    assert terms[0] == pytest.approx(expected, abs=1e-4)
    for derivative, increment in zip(terms[1:4], 1e-4 * np.eye(3)[[1, 0, 2]], strict=True):
        forward, backward = (
            compute_pixel_terms(*([count, photons, variance] + sign * increment), step, clipping_sign)[0]
            for sign in (1, -1)
        )
        assert derivative == pytest.approx((forward - backward) / 2e-4, rel=2e-3, abs=2e-3)
