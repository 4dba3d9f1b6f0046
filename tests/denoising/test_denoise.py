import json

import numpy as np
import pytest
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import lowlight as ll
from lowlight.core.provenance import encode_json

CAMERA = ll.NoiseModel(gain=2.0, offset=100, read_noise=2.5)
parametrize_methods = pytest.mark.parametrize("method", ["auto", "bm3d"])


def simulate_noisy_image(photons, seed=1):
    rng = np.random.default_rng(seed)
    return 2.0 * rng.poisson(photons) + rng.normal(100, 2.5, photons.shape), 2.0 * photons + 100


def compute_rms(difference):
    return np.sqrt(np.mean(np.square(difference)))


@pytest.mark.parametrize("peak", [3, 40, 2000])
def test_auto_rmse_is_below_bm3d_and_gaussian_filter(peak):
    noisy, ground_truth = simulate_noisy_image(make_blobs((160, 160), peak))
    gaussian_rmse = min(
        compute_rms(ndimage.gaussian_filter(noisy, sigma) - ground_truth)
        for sigma in np.geomspace(0.4, 5, 12)
    )
    bm3d_rmse = compute_rms(ll.denoise(noisy, CAMERA, method="bm3d") - ground_truth)
    assert compute_rms(ll.denoise(noisy) - ground_truth) < min(gaussian_rmse, bm3d_rmse)
    assert bm3d_rmse < 0.6 * compute_rms(noisy - ground_truth)


def test_estimated_correlation_lowers_rmse_on_correlated_noise():
    noisy, ground_truth = simulate_noisy_image(make_blobs((256, 256)))
    noisy = ground_truth + ndimage.gaussian_filter(noisy - ground_truth, 0.7) * 2.48
    white_model_rmse = compute_rms(ll.denoise(noisy, CAMERA) - ground_truth)
    assert compute_rms(ll.denoise(noisy) - ground_truth) < 0.8 * white_model_rmse


@parametrize_methods
@pytest.mark.filterwarnings("error::lowlight.core.diagnostics.LowlightWarning")
@pytest.mark.parametrize("width", [2, 8])
@pytest.mark.parametrize("shape", [(96, 96), (8, 64, 64)])
def test_widely_correlated_noise_is_not_amplified(method, width, shape):
    camera, photons = ll.NoiseModel(2, 100, 2, ll.Correlation(width, width)), make_blobs(shape)
    noisy, ground_truth = ll.simulate(photons, camera), 2 * photons + 100
    result = ll.denoise(noisy, camera, "ZYX"[-len(shape) :], method)
    assert np.abs(result - ground_truth).max() < 1.5 * np.abs(noisy - ground_truth).max()


@pytest.mark.parametrize("peak", [0.3, 40])
def test_total_flux_is_preserved(peak):
    counts = np.random.default_rng(0).poisson(make_blobs((128, 128), peak))
    assert ll.denoise(counts, ll.NoiseModel(1)).sum(dtype=float) == pytest.approx(counts.sum(), rel=1e-4)


def test_sparse_background_is_flat_and_source_flux_is_preserved():
    photons = np.zeros((192, 192))
    photons[96, 96] = 30
    counts = np.random.default_rng(0).poisson(0.01 + ndimage.gaussian_filter(photons, 2))
    source_mask = np.hypot(*np.ogrid[-96:96, -96:96]) < 8
    for result in (ll.denoise(counts), ll.deconvolve(counts, ll.psf.gaussian(2))):
        assert np.percentile(result[:64], [5, 95]) == pytest.approx([0.01, 0.01], abs=0.007)
        assert result[source_mask].sum() == pytest.approx(counts[source_mask].sum(), rel=0.2)


@parametrize_methods
def test_keep_flux_restores_aperture_sums_of_faint_stars(method):
    centres = np.zeros((256, 256))
    centres[16::32, 16::32] = 1
    noisy, _ = simulate_noisy_image(100 + 500 * ndimage.gaussian_filter(centres, 1.3))
    apertures = ndimage.distance_transform_edt(centres == 0) <= 4
    result = ll.denoise(noisy, CAMERA, method=method, keep_flux=4)
    assert (result[apertures] - 300).sum() == pytest.approx((noisy[apertures] - 300).sum(), rel=0.04)
    assert result[~apertures].std() < noisy[~apertures].std() / 3


def test_bright_star_does_not_bias_adjacent_background():
    photons = np.zeros((96, 96))
    photons[48, 48] = 3e7
    noisy, ground_truth = simulate_noisy_image(5 + ndimage.gaussian_filter(photons, 1.5))
    error = (ll.denoise(noisy, CAMERA) - ground_truth) / np.sqrt(CAMERA.variance(ground_truth))
    assert np.abs(error).max() < 6  # in the star's wings, at 1e-5 of its peak
    assert np.abs(error[ground_truth < 111]).max() < 4
    assert compute_rms(error[ground_truth < 111]) < 0.3


@parametrize_methods
def test_missing_pixels_return_as_nan_and_do_not_propagate(method):
    noisy, ground_truth = simulate_noisy_image(make_blobs((96, 96)))
    mask = np.zeros(noisy.shape, bool)
    mask[20:40, 30:60] = True
    noisy[mask], noisy[70, 70], noisy[80, 10] = 1e6, np.nan, np.inf
    result, missing_mask = ll.denoise(noisy, CAMERA, method=method, mask=mask), mask | ~np.isfinite(noisy)
    assert_array_equal(np.isnan(result), missing_mask)
    assert np.abs(result - ground_truth)[~missing_mask].max() < 30
    assert_array_equal(ll.denoise(np.ma.array(noisy, mask=mask), CAMERA, method=method), result)


@parametrize_methods
def test_zero_padding_stays_zero_without_ringing(method):
    noisy, ground_truth = simulate_noisy_image(make_blobs((96, 96)))
    result = ll.denoise(np.pad(noisy, 20), CAMERA, method=method)
    assert_allclose(result[:20], 0, atol=1e-3)
    assert compute_rms((result[20:-20, 20:-20] - ground_truth)[:3]) < 0.6 * compute_rms(noisy - ground_truth)


@parametrize_methods
def test_variance_map_replaces_noise_model(method):
    ground_truth = make_blobs((128, 128), 60) - 20
    sigma = np.where(np.arange(128) < 64, 1.0, 10.0) * np.ones((128, 1))
    noisy = ground_truth + sigma * np.random.default_rng(0).standard_normal(ground_truth.shape)
    error = ll.denoise(noisy, variance=sigma**2, method=method) - ground_truth
    assert compute_rms(error[:, :56]) < 0.7
    assert compute_rms(error[:, 72:]) < 4


def test_callable_receives_unit_noise_and_result_is_unbiased():
    noisy, _ = simulate_noisy_image(np.full((200, 200), 6.0))
    calls = []

    def fill_with_mean(tile):
        calls.append((tile.shape, tile.dtype, tile.std()))
        return np.full_like(tile, tile.mean())

    assert_allclose(ll.denoise(noisy, CAMERA, method=fill_with_mean), noisy.mean(), atol=0.05)
    assert calls == [((200, 200), np.float32, pytest.approx(1, abs=0.04))]


def test_smoothing_increases_with_strength_and_is_absent_at_zero():
    noisy, _ = simulate_noisy_image(make_blobs((96, 96)))
    residual_rms = [
        compute_rms(ll.denoise(noisy, CAMERA, strength=strength) - noisy) for strength in (0, 0.5, 1, 3)
    ]
    assert residual_rms[0] < 1e-4
    assert residual_rms == sorted(residual_rms)


@pytest.mark.parametrize("axes", ["ZYX", "TYX"])
@pytest.mark.parametrize("depth", [2, 3, 12])
def test_joint_denoising_of_planes_lowers_rmse(axes, depth):
    noisy, ground_truth = simulate_noisy_image(make_blobs((24, 72, 72), 20)[:depth])
    planewise_rmse = compute_rms(ll.denoise(noisy, CAMERA) - ground_truth)
    assert compute_rms(ll.denoise(noisy, CAMERA, axes) - ground_truth) < 0.95 * planewise_rmse


def test_single_frame_event_does_not_leak_into_other_frames():
    photons = np.full((16, 48, 48), 10.0)
    photons[8, 20:28, 20:28] += 25
    result = ll.denoise(simulate_noisy_image(photons)[0], CAMERA, "TYX")
    event_fractions = (result[:, 20:28, 20:28].mean((1, 2)) - 120) / 50
    assert event_fractions[8] > 0.88
    assert np.abs(np.delete(event_fractions, 8)).max() < 0.06


def test_moving_spot_leaves_no_trail():
    photons = np.zeros((12, 40, 110))
    photons[np.arange(12), 20, 10 + 8 * np.arange(12)] = 600
    noisy, ground_truth = simulate_noisy_image(5 + ndimage.gaussian_filter(photons, (0, 1.3, 1.3)))
    result = ll.denoise(noisy, CAMERA, "TYX") - 110
    frames, peak = np.arange(1, 11), ground_truth.max() - 110
    previous_value, value, next_value = (result[frames, 20, x + 8 * frames].mean() for x in (2, 10, 18))
    assert value > 0.87 * peak
    assert max(previous_value, next_value) < 0.02 * peak


@pytest.mark.parametrize(("factor", "offset"), [(1e-18, 0), (1e12, 0), (1, -5000)])
def test_result_is_invariant_to_scale_and_offset(factor, offset):
    noisy, _ = simulate_noisy_image(make_blobs((192, 192)))
    result = ll.denoise((noisy + offset) * factor).astype(float) / factor - offset
    assert compute_rms(result - ll.denoise(noisy)) < 0.2


def test_recorded_settings_reproduce_result_after_json_round_trip():
    stack = ll.Stack(
        np.stack([simulate_noisy_image(make_blobs((96, 96)))[0], np.full((96, 96), 7.0)]),
        "CYX",
        (1, 0.1, 0.1),
    )
    result = ll.denoise(stack, strength=1.2, keep_flux=3)
    settings = json.loads(encode_json(result.metadata["lowlight"]))["settings"]
    assert_array_equal(ll.denoise(stack.data, **settings), result.data)
    assert_array_equal(result.data[1], 7)
    assert result.scale == stack.scale


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": np.zeros((8, 8), complex)}, "real"),
        ({"image": np.zeros((0, 8))}, "empty"),
        ({"image": np.zeros(8)}, "dimensions"),
        ({"image": "cells.tif"}, "read"),
        ({"axes": "ZYX"}, "axes"),
        ({"axes": "YY"}, "axes"),
        ({"method": "sharpen"}, "auto, bm3d"),
        ({"method": {"name": "bm3d", "speed": 1}}, "speed"),
        ({"method": lambda tile: tile[1:]}, "shape"),
        ({"strength": np.nan}, "strength"),
        ({"keep_flux": True}, "keep_flux"),
        ({"mask": np.zeros((3, 3))}, "mask"),
        ({"variance": 1.0}, "not both"),
        ({"noise": None, "variance": np.zeros((16, 16))}, "variance"),
        ({"noise": [CAMERA, CAMERA]}, "channel"),
        ({"noise": 3.0}, "NoiseModel"),
        ({"memory": "invalid"}, "memory"),
        ({"memory": 10}, "memory"),
        ({"chunks": (0, 4)}, "chunks"),
    ],
)
def test_invalid_argument_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        ll.denoise(**{"image": simulate_noisy_image(np.full((16, 16), 9.0))[0], "noise": CAMERA} | options)
