"""Scenes and samples whose structure resembles noise, or hides it."""

from itertools import product

import numpy as np
import pytest
from scipy import ndimage
from skimage import data

import lowlight as ll

CAMERA = ll.NoiseModel(2, 100, 2)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_specimen(size=256, peak=60, sigma=2.5):
    field = np.maximum(ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(size, size)), sigma), 0)
    return 3 + peak * field / field.max()


def make_crowded_field(stars_per_pixel, fwhm):
    rng, stars = np.random.default_rng(0), np.zeros((576, 576))
    star_count = int(stars_per_pixel * 192**2)
    np.add.at(
        stars, tuple(rng.integers(0, 576, (2, star_count))), np.minimum(300 / rng.random(star_count), 3e5)
    )
    return 100 + ndimage.gaussian_filter(stars, 3 * fwhm / 2.355).reshape(192, 3, 192, 3).sum((1, 3))


@pytest.mark.parametrize(("stars_per_pixel", "fwhm"), [(0.08, 2), (0.25, 2), (0.8, 2), (0.25, 3)])
def test_crowded_stars_are_not_taken_for_noise(stars_per_pixel, fwhm):
    photons, camera = make_crowded_field(stars_per_pixel, fwhm), ll.NoiseModel(1, 0, 5)
    fit = ll.estimate_noise(ll.simulate(photons, camera))
    levels = np.percentile(photons, (10, 50, 90))
    assert fit.model.correlation.is_white and not fit.warnings
    assert fit.model.variance(levels) / camera.variance(levels) == pytest.approx(0.9, abs=0.4)
    assert fit.channels[0].intervals["gain"][0] < 1 < fit.channels[0].intervals["gain"][1]


@pytest.mark.parametrize("scene_name", ["crowded", "undersampled", "gravel"])
def test_denoised_dense_scene_is_no_worse_than_the_input(scene_name):
    photons = {
        "crowded": make_crowded_field(0.25, 2),
        "undersampled": make_crowded_field(0.25, 1.4),
        "gravel": 20.0 * data.gravel()[:192, :192] + 10,
    }[scene_name]
    image = ll.simulate(photons, ll.NoiseModel(1, 0, 5))
    assert np.mean((ll.denoise(image) - photons) ** 2 / photons) < np.mean((image - photons) ** 2 / photons)


def test_crowded_stars_that_move_between_frames_are_not_taken_for_noise():
    photons, camera = make_crowded_field(0.25, 2), ll.NoiseModel(1, 0, 5)
    movie = ll.simulate(np.stack([np.roll(photons, shift, 1) for shift in range(4)]), camera)
    assert ll.estimate_noise(movie, axes="TYX").model.variance(400) < 1.3 * camera.variance(400)


def test_correlated_noise_at_one_photon_is_not_taken_for_sources():
    camera = ll.NoiseModel(2, 100, 0.5, ll.Correlation(0.8, 0.8))
    model = ll.estimate_noise(ll.simulate(make_specimen(sigma=12) / 6, camera)).model
    assert model.correlation.width_x == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(
    ("scan_offset", "is_transposed"), [(0.6, False), (3, False), (-7.5, False), (3, True)]
)
def test_bidirectional_scan_offset_does_not_bias_the_gain(scan_offset, is_transposed):
    photons = make_specimen()
    photons[1::2] = ndimage.shift(photons, (0, scan_offset), order=1, mode="nearest")[1::2]
    fit = ll.estimate_noise(ll.simulate(photons.T if is_transposed else photons, CAMERA))
    assert fit.model.gain == pytest.approx(CAMERA.gain, rel=0.08) and "alternate lines" in fit.notes[0]


def test_scan_offset_that_varies_along_the_line_does_not_bias_the_gain():
    photons, (y, x) = make_specimen(peak=200, sigma=5), np.indices((256, 256))
    photons = ndimage.map_coordinates(photons, [y, x + y % 2 * 8 * np.sin(x * np.pi / 256)], mode="nearest")
    assert ll.estimate_noise(ll.simulate(photons, CAMERA)).model.gain == pytest.approx(CAMERA.gain, rel=0.1)


@pytest.mark.parametrize("padding", [-3e38, -1e30, -9999, 0, 65535, 1e30])
@pytest.mark.parametrize(("axes", "width"), [("YX", 3), ("YX", 101), ("YX", 700), ("TYX", 101)])
def test_estimate_is_independent_of_padding(padding, axes, width):
    frames = ll.simulate(np.stack([make_specimen(160, sigma=4)] * 2), CAMERA)
    padded = np.pad(frames, ((0, 0), (width, 5), (3, width)), constant_values=padding)
    model = ll.estimate_noise(padded if axes == "TYX" else padded[0], axes=axes).model
    levels = np.array([108, 150])
    assert model.variance(levels) == pytest.approx(CAMERA.variance(levels), rel=0.1)


def test_zero_and_nan_padding_give_the_same_model_of_a_steep_scene():
    image = ll.simulate(ndimage.gaussian_filter(make_specimen(192, 1500, 1.5), 2), CAMERA, quantise=True)
    models = [ll.estimate_noise(np.pad(image, (5, 59), constant_values=value)).model for value in (0, np.nan)]
    assert models[0] == models[1] and models[0].gain == pytest.approx(CAMERA.gain, rel=0.4)


@pytest.mark.parametrize("first_frame", [15, 70, 125])
@pytest.mark.parametrize("is_uniform", [False, True])
def test_gain_is_measured_in_a_mostly_dark_movie(first_frame, is_uniform):
    photons = np.zeros((200, 64, 64))
    photons[first_frame : first_frame + 20] = 300 if is_uniform else 50 + make_specimen(64, 600)
    model = ll.estimate_noise(ll.simulate(photons, CAMERA), axes="TYX").model
    assert model.variance(700) == pytest.approx(CAMERA.variance(700), rel=0.1)


def test_gain_interval_covers_the_true_gain_on_textured_scenes():
    scenes, intervals = [data.camera()[:256, 128:384], data.coins()[:256, :256], data.text()], []
    for seed, (scene, peak, _) in enumerate(product(scenes, (10, 50, 400), range(4))):
        fit = ll.estimate_noise(ll.simulate(scene, CAMERA, peak=peak, seed=seed))
        intervals.append(fit.channels[0].intervals.get("gain", (0, np.inf)))
    lower, upper = np.transpose(intervals) / CAMERA.gain
    assert np.mean((lower < 1) & (upper > 1)) >= 0.9 and np.median(upper - lower) < 0.3


@pytest.mark.parametrize("star_flux", [0, 300, 30_000])
def test_sky_frame_gives_no_warning(star_flux):
    stars = star_flux * (np.random.default_rng(0).random((256, 256)) < 0.001)
    fit = ll.estimate_noise(ll.simulate(200 + ndimage.gaussian_filter(stars.astype(float), 1.5), CAMERA))
    assert not fit.warnings and all(note in fit.describe() for note in fit.notes)


def test_unmeasured_read_noise_is_described_as_not_measured():
    image = ll.simulate(make_specimen(), CAMERA)
    assert "read noise not measured" in ll.estimate_noise(image).describe()
    assert "read noise not measured" in ll.estimate_noise(image).model.describe()
    assert "not measured" not in ll.estimate_noise(image, offset=100).describe()
    assert "read noise 0 ADU" in ll.estimate_noise(np.random.default_rng(0).poisson(2, (64, 64))).describe()
