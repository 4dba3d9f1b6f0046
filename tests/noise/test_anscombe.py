import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lowlight as ll
from lowlight.core.registry import INVERSES
from lowlight.noise.anscombe import apply_inverse_anscombe


@pytest.mark.parametrize("sigma", [0, 0.4, 1.3, 3])
@pytest.mark.parametrize("photons", [0, 0.5, 3, 150])
def test_exact_inverse_is_unbiased(sigma, photons):
    model = ll.NoiseModel(2, 100, 2 * sigma)
    values = ll.anscombe(ll.simulate(np.full((500, 500), photons), model), model)
    estimated_photons = (ll.inverse_anscombe(values.mean(dtype=float), model) - 100) / 2
    assert estimated_photons == pytest.approx(photons, abs=4 * np.sqrt(photons + sigma**2) / 500 + 1e-3)
    if photons > 4:
        assert values.std() == pytest.approx(1, abs=0.01)


def test_inverse_with_variance_map_matches_per_pixel_inverse():
    rng = np.random.default_rng(0)
    values, variances = rng.uniform(0, 14, 60), rng.uniform(0, 6, 60) ** 2
    expected = [apply_inverse_anscombe(*pair) for pair in zip(values, variances, strict=True)]
    assert_allclose(apply_inverse_anscombe(values, variances), expected, atol=0.01, rtol=2e-3)


@pytest.mark.parametrize("method", INVERSES)
@pytest.mark.parametrize("read_variance", [0, 2, 1e4])
def test_inverses_are_finite_monotonic_and_equal_at_high_counts(method, read_variance):
    counts = apply_inverse_anscombe(np.linspace(-5, 400, 4051), read_variance, method)
    assert np.isfinite(counts).all() and (np.diff(counts) > -1e-3).all()
    assert counts[-1] == pytest.approx(200**2 - read_variance, abs=0.5)
    assert np.isnan(apply_inverse_anscombe([np.nan], read_variance, method)).all()


def test_algebraic_inverse_inverts_lazy_transform_per_channel():
    image = da.from_array(np.random.default_rng(0).uniform(100, 200, (3, 20, 30)), 7)
    models = [ll.NoiseModel(2, 100, 3), ll.NoiseModel(0, 150, 9), None]
    inverted = ll.inverse_anscombe(ll.anscombe(ll.Stack(image, "CYX"), models), models, "algebraic")
    assert_allclose(inverted.data.compute(), image.compute(), rtol=1e-5)
