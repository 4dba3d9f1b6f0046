"""`from_stars` averages faint stars if none is bright, and refuses what only resembles them."""

import numpy as np
import pytest
from scipy import ndimage

import lowlight as ll
from lowlight.optics.point_sources import measure_fwhm


def make_field(sigmas, snr, seed, star_count=16):
    """Return unit noise with Gaussian sources whose matched-filter SNR is `snr`."""
    points = np.zeros((400, 400))
    for index in range(star_count):
        points[50 + 100 * (index // 4), 50 + 100 * (index % 4)] = 1
    stars = ndimage.gaussian_filter(points, sigmas)
    stars *= snr * star_count**0.5 / max(np.linalg.norm(stars), 1e-9)
    return stars + np.random.default_rng(seed).normal(100, 1, points.shape)


@pytest.mark.parametrize("fwhm", [4, 12])
@pytest.mark.parametrize("seed", [0, 1])
def test_faint_stars_give_their_width(fwhm, seed):
    psf = ll.psf.from_stars(ll.Stack(make_field(fwhm / 2.355, 9, seed), "YX"))
    assert "faint" in psf.metadata["notes"][-1]
    kernel = np.squeeze(psf.data)
    assert measure_fwhm(kernel, np.array(kernel.shape) // 2).mean() == pytest.approx(fwhm, rel=0.15)


@pytest.mark.parametrize(
    ("sigmas", "snr", "star_count"),
    [(4, 9, 0), (4, 9, 2), (0, 20, 16), ((2, 9), 9, 16)],
    ids=["noise", "two stars", "hot pixels", "trails"],
)
def test_field_without_enough_faint_stars_raises_value_error(sigmas, snr, star_count):
    with pytest.raises(ValueError, match="no bright, isolated"):
        ll.psf.from_stars(make_field(sigmas, snr, 0, star_count))
