"""The default denoiser on movies, against its short-range stage alone."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, signal

import lowlight as ll

PHOTON_COUNTING = ll.NoiseModel(1, 0, 0)
SHORT_RANGE = {"name": "auto", "temporal_window": 0}
SIDE = 32


def make_texture(shape=(SIDE, SIDE), sigma=1.5, seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma, mode="wrap")
    return np.exp(0.5 * field / field.std())


def make_still_movie(frame_count=96, shape=(SIDE, SIDE)):
    return np.broadcast_to(3 * make_texture(shape), (frame_count, *shape))


def render_spots(positions, sigma=1.4):
    """Return the sum of unit-peak spots at `positions`, of shape (frames, spots, 2)."""
    profiles = np.exp(-0.5 * ((np.arange(SIDE) - positions[..., None]) / sigma) ** 2)
    return np.einsum("tky,tkx->tyx", profiles[:, :, 0], profiles[:, :, 1])


def make_active_movie(frame_count=192):
    rng = np.random.default_rng(0)
    footprints = render_spots(rng.uniform(3, SIDE - 3, (6, 1, 2)), 2.2)
    traces = signal.lfilter([1], [1, -0.88], 8.0 * (rng.random((6, frame_count)) < 0.02))
    return make_still_movie(frame_count) + np.tensordot(traces.T, footprints, 1)


def make_drifting_movie(speed):
    spectrum = np.fft.fft2(3 * make_texture())
    return np.fft.ifft2([ndimage.fourier_shift(spectrum, (speed * t, 0)) for t in range(96)]).real.clip(0)


def make_moving_spots(peak):
    rng = np.random.default_rng(0)
    positions = rng.uniform(0, SIDE, (4, 2)) + np.cumsum(rng.normal(0, 0.5, (96, 4, 2)), axis=0)
    return 1 + peak * render_spots(positions % SIDE)


def add_noise(photons):
    return np.random.default_rng(7).poisson(photons).astype(np.float32)


def compute_gain(photons, noisy=None, region=..., noise=PHOTON_COUNTING, axes="TYX", **keywords):
    """Return the dB by which the default beats its short-range stage in `region`."""
    noisy = add_noise(photons) if noisy is None else noisy
    errors = [
        np.nanmean((ll.denoise(noisy, noise, axes, method, **keywords) - photons)[region] ** 2)
        for method in (SHORT_RANGE, "auto")
    ]
    return 10 * np.log10(errors[0] / errors[1])


@pytest.mark.parametrize(
    ("photons", "min_gain"),
    [
        pytest.param(make_still_movie(), 6, id="still"),
        pytest.param(make_active_movie(), 4, id="transients"),
        pytest.param(3 * make_still_movie() * np.exp(-np.arange(96) / 30)[:, None, None], 3, id="bleaching"),
        pytest.param(make_drifting_movie(0.02), 1, id="slow drift"),
        pytest.param(make_drifting_movie(0.4), -0.1, id="fast drift"),
        pytest.param(make_moving_spots(3), -0.1, id="faint moving spots"),
        pytest.param(make_moving_spots(30), -0.1, id="bright moving spots"),
        pytest.param(6 * make_still_movie() * (np.arange(96) % 40 < 20)[:, None, None], -0.1, id="shutter"),
    ],
)
def test_long_range_stage_gains_or_does_no_harm(photons, min_gain):
    assert compute_gain(photons) > min_gain


def test_one_frame_events_are_kept_and_leave_no_ghost():
    positions = np.array([(y, x) for y in (5, 16, 27) for x in (5, 16, 27)])
    flashes = np.zeros((96, SIDE, SIDE))
    flashes[3::10][:9] = 25 * render_spots(positions[:, None])
    photons = make_still_movie() + flashes
    excess = ll.denoise(add_noise(photons), PHOTON_COUNTING, "TYX") - make_still_movie()
    flash_mask = flashes > 5
    assert excess[flash_mask].sum() > 0.85 * flashes[flash_mask].sum()
    ghost_mask = flash_mask.any(axis=0) & ~flash_mask
    assert abs(excess[ghost_mask].mean()) < 0.5 * flashes[flash_mask].mean() / len(flashes)


def test_one_frame_events_are_no_worse_than_the_short_range_result():
    # The error of one flash varies by several dB, so the comparison averages 48, in two draws of the noise.
    rng, flashes = np.random.default_rng(0), np.zeros((96, SIDE, 4 * SIDE))
    for index, frame in enumerate(rng.permutation(96)[:48]):
        column = index % 4 * SIDE
        flashes[frame, :, column : column + SIDE] = 25 * render_spots(rng.uniform(3, SIDE - 3, (1, 1, 2)))[0]
    photons = make_still_movie(shape=flashes.shape[1:]) + flashes
    draws = [np.random.default_rng(seed).poisson(photons).astype(np.float32) for seed in (7, 8)]
    assert np.mean([compute_gain(photons, noisy, flashes > 2) for noisy in draws]) > 0


def test_one_frame_events_are_refined_at_the_ends_of_a_movie_and_beside_missing_pixels():
    flashes = np.zeros((24, SIDE, SIDE))
    flashes[[0, -1]] = 60 * render_spots(np.array([[(2, 3)], [(20, 29)]]))
    photons = make_still_movie(24) + flashes
    noisy = add_noise(photons)
    noisy[0, 3, 5] = np.nan
    result = ll.denoise(noisy, axes="TYX", variance=photons, correct_defects=False)
    assert_array_equal(np.isnan(result), np.isnan(noisy))
    flash_mask = (flashes > 2) & ~np.isnan(noisy)
    assert np.std((result - photons)[flash_mask]) < 0.8 * np.std((noisy - photons)[flash_mask])


def test_weak_response_of_the_whole_frame_is_kept():
    response = 0.04 * (np.arange(96) >= 48)
    noisy = add_noise(make_still_movie() + response[:, None, None])
    result = ll.denoise(noisy, PHOTON_COUNTING, "TYX")
    assert_allclose(result.reshape(2, -1).mean(axis=1), noisy.reshape(2, -1).mean(axis=1), atol=0.006)


def test_volumes_are_averaged_over_time():
    assert compute_gain(make_still_movie(12, (4, SIDE, SIDE)), axes="TZYX") > 4


def test_moving_volumes_are_no_worse():
    photons = np.array([np.roll(3 * make_texture((4, SIDE, SIDE)), 3 * t, axis=-1) for t in range(8)])
    assert compute_gain(photons, axes="TZYX") > -0.1


def test_axis_order_does_not_change_the_result():
    noisy = add_noise(make_still_movie(6, (2, 3, 16, 24)))
    models = [PHOTON_COUNTING] * 2
    expected = ll.denoise(noisy, models, "TCZYX")
    assert_allclose(ll.denoise(noisy.swapaxes(0, 2), models, "ZCTYX").swapaxes(0, 2), expected, atol=1e-5)


def test_missing_and_impossible_pixels_do_not_spread():
    photons = make_still_movie(shape=(29, 35))
    noisy = add_noise(photons)
    noisy[20:50, :, :9] = noisy[60] = noisy[:, 14, 20] = np.nan
    noisy[70, 5, 25] = -500
    result = ll.denoise(noisy, PHOTON_COUNTING, "TYX", correct_defects=False)
    assert_array_equal(np.isnan(result), np.isnan(noisy))
    assert result[70, 5, 25] == -500
    assert compute_gain(photons, noisy, ~(noisy < 0), correct_defects=False) > 5


def test_correlated_noise_is_not_taken_for_components():
    photons, correlation = 10 * make_still_movie(), ll.Correlation(0.8, 0.8)
    noise = ndimage.gaussian_filter(
        np.random.default_rng(0).normal(size=photons.shape), (0, 0.8, 0.8), mode="wrap"
    )
    model = ll.NoiseModel(0, 0, 4, correlation=correlation)
    assert compute_gain(photons, photons + 4 * noise / noise.std(), noise=model) > 5


def test_variance_map_that_changes_with_time_is_followed():
    photons = make_still_movie()
    variance = np.where(np.arange(96) % 48 < 12, 9.0, 1.0)[:, None, None] * np.ones(photons.shape)
    noisy = photons + np.sqrt(variance) * np.random.default_rng(0).normal(size=photons.shape)
    assert compute_gain(photons, noisy, noise=None, variance=variance) > 3


def test_keep_flux_restores_aperture_sums_of_a_movie():
    noisy = add_noise(make_still_movie(48))
    deviations = [
        ndimage.gaussian_filter(
            ll.denoise(noisy, PHOTON_COUNTING, "TYX", keep_flux=radius) - noisy, (0, 4, 4)
        ).std()
        for radius in (None, 4)
    ]
    assert deviations[1] < 0.1 * deviations[0]


@pytest.mark.parametrize(
    ("photons", "axes"),
    [
        pytest.param(make_still_movie(), "TYX", id="still"),
        pytest.param(make_active_movie(), "TYX", id="transients"),
        pytest.param(make_still_movie(12, (4, SIDE, SIDE)), "TZYX", id="volumes"),
    ],
)
def test_std_covers_the_error_of_a_movie(photons, axes):
    noisy = add_noise(photons)
    result, std = ll.denoise(noisy, PHOTON_COUNTING, axes, return_std=True)
    assert_array_equal(result, ll.denoise(noisy, PHOTON_COUNTING, axes))
    assert 0.58 < np.mean(np.abs(result - photons) < std) < 0.8
    assert np.mean(np.abs(result - photons) < 2 * std) > 0.9


def test_tiles_agree_in_space_and_time():
    photons = np.tile(make_active_movie(100), (1, 1, 4))
    noisy, method = add_noise(photons), {"name": "auto", "temporal_window": 80}
    whole = ll.denoise(noisy, PHOTON_COUNTING, "TYX", method, chunks=noisy.shape)
    tiled = ll.denoise(da.from_array(noisy, 37), PHOTON_COUNTING, "TYX", method, chunks=(45, SIDE, 60))
    assert np.std(tiled.compute() - whole) < 0.1 * np.std(whole - photons)


def test_recorded_settings_repeat_a_movie():
    noisy = add_noise(make_still_movie(70))
    result = ll.denoise(ll.Stack(noisy, "TYX"), method={"name": "auto", "temporal_window": 48})
    assert_array_equal(ll.denoise(noisy, **result.metadata["lowlight"]["settings"]), result.data)


@pytest.mark.parametrize("value", [-1, 2.5, "long"])
def test_invalid_temporal_window_is_refused(value):
    with pytest.raises(ValueError, match="temporal_window"):
        ll.denoise(np.ones((16, 16)), PHOTON_COUNTING, method={"name": "auto", "temporal_window": value})
