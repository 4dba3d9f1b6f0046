"""Photon-transfer calibration on simulated detectors."""

from functools import partial

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lowlight as ll
from lowlight.api.calibrate import fit_calibration
from lowlight.noise.model import PixelMaps

CAMERA = ll.NoiseModel(2.0, 100, 3.0)
SHAPE = (64, 80)
RAMP = np.broadcast_to(np.linspace(20, 1000, 80), SHAPE)


def simulate_frames(photons, frame_count, model=CAMERA, seed=0):
    return np.rint(ll.simulate(np.broadcast_to(photons, (frame_count, *SHAPE)), model, seed=seed))


@pytest.fixture(scope="module")
def sensor_model():
    rng = np.random.default_rng(0)
    offset = 100 + 3 * rng.standard_normal(SHAPE)
    offset[5, 7] = 900
    maps = PixelMaps(
        2 + 0.15 * rng.standard_normal(SHAPE), offset, 3 * rng.lognormal(0, 0.5, SHAPE), np.zeros(SHAPE, bool)
    )
    return ll.NoiseModel(2, 100, 3, maps=maps)


@pytest.fixture(scope="module")
def calibrated_model(sensor_model):
    return ll.calibrate(
        simulate_frames(0, 200, sensor_model),
        [simulate_frames(level, 50, sensor_model, level) for level in (100, 800)],
    )


def test_calibrate_warns_and_omits_maps_with_few_dark_frames():
    with pytest.warns(ll.LowlightWarning, match="4 dark frames are too few"):
        model = ll.calibrate(simulate_frames(0, 4), simulate_frames(RAMP, 4, seed=1))
    assert model.maps is None
    assert_allclose([model.gain, model.offset, model.read_noise], [2, 100, 3], rtol=0.04)


def test_pixel_maps_match_simulated_sensor(sensor_model, calibrated_model):
    assert np.argwhere(calibrated_model.maps.hot).tolist() == [[5, 7]]
    valid_mask = ~calibrated_model.maps.hot
    for name in ("gain", "offset", "read_noise"):
        estimated, expected = (
            getattr(model.maps, name)[valid_mask] for model in (calibrated_model, sensor_model)
        )
        assert np.std(estimated - expected) < 0.25 * np.std(expected), name


def test_defect_mask_includes_dead_pixel_and_excludes_shadow():
    scene = np.full(SHAPE, 500.0)
    scene[:, :6] = scene[30, 40] = 0
    defect_mask = fit_calibration(simulate_frames(0, 50), simulate_frames(scene, 10, seed=1)).model.maps.hot
    assert np.argwhere(defect_mask).tolist() == [[30, 40]]


def test_gain_map_is_independent_of_flat_texture():
    scene = np.random.default_rng(1).uniform(300, 900, SHAPE)
    assert (
        fit_calibration(simulate_frames(0, 50), simulate_frames(scene, 50, seed=1)).model.maps.gain.std()
        < 0.02
    )


@pytest.mark.parametrize(
    "restore",
    [
        ll.denoise,
        lambda image, noise, **options: ll.deconvolve(image, ll.psf.gaussian(1.0), noise, **options),
    ],
)
def test_tiled_restoration_applies_pixel_maps(sensor_model, calibrated_model, restore):
    noisy, scalar_model = (
        simulate_frames(5, 1, sensor_model, 9)[0],
        ll.NoiseModel(2, 100, calibrated_model.read_noise),
    )
    # Without this, the detection of defects would remove the hot pixel in place of the maps.
    restore = partial(restore, correct_defects=False)
    tiled = np.asarray(restore(da.from_array(noisy), calibrated_model, chunks=(32, 48)))
    assert np.abs(tiled - 110).max() < 8
    assert np.std(tiled - 110) < np.std(restore(noisy, scalar_model) - 110) / 2


def test_concatenated_lazy_levels_match_list_of_levels():
    levels = [simulate_frames(level, 6, seed=level) for level in (50, 200, 800)]
    concatenated = ll.Stack(da.from_array(np.concatenate(levels), chunks=(1, -1, -1)), "TYX")
    darks = simulate_frames(0, 4)
    assert fit_calibration(list(darks), concatenated).model == fit_calibration(darks, levels).model


def test_gain_is_robust_to_flicker_saturation_and_cosmic_rays():
    flicker = 1 + 0.02 * np.random.default_rng(2).standard_normal((12, 1, 1))
    flats, darks = np.minimum(simulate_frames(RAMP * flicker, 12, seed=1), 1700), simulate_frames(0, 12)
    darks[3, 10, 10] = 60000
    model = fit_calibration(darks, flats).model
    assert model.saturation == 1700
    assert_allclose([model.gain, model.read_noise], [2, 3], rtol=0.025)


def test_photon_counter_has_unit_gain_and_no_hot_pixels():
    rng = np.random.default_rng(3)
    model = fit_calibration(rng.poisson(0.001, (60, *SHAPE)), rng.poisson(2, (30, *SHAPE))).model
    assert model.gain == pytest.approx(1, abs=0.02)
    assert model.read_noise < 0.05
    assert not model.maps.hot.any()


def test_calibration_fits_one_model_per_channel():
    darks, flats = simulate_frames(0, 4), simulate_frames(RAMP, 4, seed=1)
    stacks = (np.stack([frames, 3 * frames], 1) for frames in (darks, flats))
    first, second = fit_calibration(*stacks, "TCYX").models
    assert second.gain == pytest.approx(3 * first.gain)


@pytest.mark.parametrize(
    ("darks", "flats", "message"),
    [
        (simulate_frames(0, 1), simulate_frames(RAMP, 4), "darks has 1 frame"),
        (simulate_frames(RAMP, 4), simulate_frames(0, 4), "no brighter"),
        (simulate_frames(0, 4)[:, :32], simulate_frames(RAMP, 4), "same region"),
        (simulate_frames(0, 4), np.full((4, *SHAPE), 4095), "saturated"),
        (simulate_frames(0, 4), [], "empty"),
    ],
)
def test_invalid_frames_raise_value_error(darks, flats, message):
    with pytest.raises(ValueError, match=message):
        ll.calibrate(darks, flats)
