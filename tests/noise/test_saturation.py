import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

import lowlight as ll

FULL_WELL = 65535
CAMERA = ll.NoiseModel(1, read_noise=5)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def render_stars(fluxes, seed=0, size=192):
    """Return Moffat stars with a FWHM of 3.5 pixels on a sky of 200 photons, at most 16 on a grid."""
    rng, (y, x) = np.random.default_rng(seed), np.indices((size, size))
    centres = 24 + 48 * np.argwhere(np.ones((4, 4))) + rng.uniform(-3, 3, (16, 2))
    profiles = (0.054 / (1 + ((y - row) ** 2 + (x - column) ** 2) / 11.8) ** 3 for row, column in centres)
    return 200 + sum(flux * profile for flux, profile in zip(fluxes, profiles, strict=False))


def record_flat_fielded(photons, pixel_response_sigma=0.01, full_well=FULL_WELL):
    """Return a flat-fielded exposure with 20 % of vignetting, and the mask of its clipped pixels."""
    y, x = np.indices(photons.shape) / len(photons) - 0.5
    flat = (1 - 0.4 * (y**2 + x**2)) * np.random.default_rng(1).normal(1, pixel_response_sigma, photons.shape)
    raw = ll.simulate(photons * flat, CAMERA)
    return np.minimum(raw, full_well) / flat, raw >= full_well


@pytest.mark.parametrize("pixel_response_sigma", [0, 0.004, 0.02])
def test_saturation_is_below_every_flat_fielded_plateau(pixel_response_sigma):
    photons = render_stars([2e7, 1e4, 1e5, 3e5, 1e4, 4e6, 1e7, 1e3, 5e6, 2e5])
    image, clipped_mask = record_flat_fielded(photons, pixel_response_sigma)
    assert 0.85 * FULL_WELL < ll.estimate_noise(image).model.saturation < image[clipped_mask].min()


def test_saturation_is_found_despite_brighter_hot_pixels():
    image, clipped_mask = record_flat_fielded(render_stars([2e7, 1e7, 5e6]))
    image[100:190:9, 100] = 1e6
    assert ll.estimate_noise(image).model.saturation < image[clipped_mask].min()


@pytest.mark.parametrize("is_lazy", [False, True])
def test_flat_fielded_saturation_is_found_outside_the_sample(is_lazy):
    photons = np.full((1536, 1536), 200.0)
    photons[32::64, 32::64] = 2e4
    photons[-96:, :192] = render_stars([2e7, 1e7, 5e6])[:96]
    image, clipped_mask = record_flat_fielded(photons)
    saturation = ll.estimate_noise(da.from_array(image, 512) if is_lazy else image).model.saturation
    assert 0.85 * FULL_WELL < saturation < image[clipped_mask].min()


@pytest.mark.parametrize("blur_sigma", [0, 3])
def test_unsaturated_star_field_has_no_saturation(blur_sigma):
    photons = ndimage.gaussian_filter(render_stars([5e6] * 16), blur_sigma)
    assert ll.estimate_noise(record_flat_fielded(photons, full_well=np.inf)[0]).model.saturation is None


@pytest.mark.parametrize("blur_sigma", [0, 0.7, 1, 2.5])
@pytest.mark.parametrize("norm_order", [2, np.inf])
def test_uniform_disc_or_square_has_no_saturation(blur_sigma, norm_order):
    is_inside = np.linalg.norm(np.indices((128, 128)) % 64 - 31.7, norm_order, axis=0) < 8
    photons = 10 + 50_000 * ndimage.gaussian_filter(is_inside.astype(float), blur_sigma)
    assert ll.estimate_noise(ll.simulate(photons, CAMERA)).model.saturation is None


def test_clipped_scene_with_shot_noise_has_no_saturation():
    photons = np.minimum(render_stars([1e6] * 16), 3000) - 190
    assert ll.estimate_noise(ll.simulate(photons, CAMERA)).model.saturation is None


@pytest.mark.parametrize(
    ("dtype", "expected_saturation"), [("u1", 255), (">i2", 32767), ("u2", 65535), ("i8", None), ("f4", None)]
)
def test_saturation_is_at_most_the_dtype_maximum(dtype, expected_saturation):
    image = np.random.default_rng(0).poisson(np.tile(np.linspace(1, 80, 64), (64, 1)))
    assert ll.estimate_noise(image.astype(dtype)).model.saturation == expected_saturation
