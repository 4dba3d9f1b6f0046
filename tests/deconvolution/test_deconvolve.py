"""Tests of `deconvolve` through the public API."""

import json

import dask.array as da
import numpy as np
import pytest
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, signal

import lowlight as ll
from lowlight.api.deconvolve import plan_deconvolve
from lowlight.core.provenance import encode_json
from lowlight.deconvolution.methods.regularised import Framelet

pytestmark = pytest.mark.filterwarnings("ignore::lowlight.LowlightWarning")

METHODS = ["auto", "richardson_lucy", "richardson_lucy_tv", "tv", "framelet"]
CAMERA = ll.NoiseModel(gain=2, offset=100, read_noise=3)
PSF = ll.psf.gaussian(1.5)
PSF_3D = ll.psf.gaussian((1.2, 1.2, 1.2), shape=(7, 7, 7))


def simulate_noisy_image(photons, seed=0):
    rng = np.random.default_rng(seed)
    return 2.0 * rng.poisson(photons.clip(0)) + 100 + 3 * rng.standard_normal(photons.shape)


def make_box_scene(shape=(80, 80), psf=PSF, peak=300):
    """Return noisy and true boxes, cropped from a larger scene so that flux crosses the borders."""
    padded_shape = np.add(shape, psf.shape) - 1
    boxes = ndimage.maximum_filter(np.random.default_rng(1).random(padded_shape) < 0.15 / 4 ** len(shape), 4)
    photons = peak * (boxes + 0.05)
    window = tuple(slice(k // 2, k // 2 + n) for k, n in zip(psf.shape, shape, strict=True))
    return simulate_noisy_image(signal.fftconvolve(photons, psf, "valid")), 2 * photons[window] + 100


def make_star_scene(sky, flux, psf=PSF):
    """Return a noisy image of stars every 32 pixels on `sky`, and each pixel's distance from the nearest."""
    points = np.zeros(sky.shape)
    points[16::32, 16::32] = flux
    return simulate_noisy_image(
        sky + signal.fftconvolve(points, psf, "same")
    ), ndimage.distance_transform_edt(points == 0)


def compute_rms(values):
    return np.sqrt(np.nanmean(np.square(values)))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("shape", "psf"), [((80, 80), PSF), ((10, 26, 26), PSF_3D)])
def test_method_reduces_error_preserves_flux_and_respects_background(method, shape, psf):
    noisy, truth = make_box_scene(shape, psf)
    result = ll.deconvolve(noisy, psf, CAMERA, method=method, background=110)
    assert result.dtype == np.float32
    assert compute_rms(result - truth) < 0.85 * compute_rms(noisy - truth)
    assert (result - 100).sum() == pytest.approx((truth - 100).sum(), rel=0.03)
    assert result.min() >= 110 - 1e-3


def test_auto_rmse_is_below_richardson_lucy_at_any_iteration_count():
    photons = make_blobs((140, 140), peak=60)
    noisy, truth = simulate_noisy_image(ndimage.convolve(photons, PSF)), 2 * photons + 100
    iteration_counts = (1, 2, 4, 6, 9, 13, 20)
    baselines = [
        ll.deconvolve(noisy, PSF, CAMERA, method="richardson_lucy", iterations=n) for n in iteration_counts
    ]
    assert compute_rms(ll.deconvolve(noisy, PSF, CAMERA) - truth) < 0.95 * min(
        compute_rms(item - truth) for item in baselines
    )


@pytest.mark.parametrize("method", METHODS)
def test_recorded_settings_reproduce_result_after_json_round_trip(method):
    stack = ll.Stack(make_box_scene((48, 48))[0], "YX")
    original = ll.deconvolve(stack, PSF, method=method, strength=1.5)
    settings = json.loads(encode_json(original.metadata["lowlight"]["settings"]))
    assert_array_equal(ll.deconvolve(stack, PSF, **settings).data, original.data)


@pytest.mark.parametrize("method", METHODS)
def test_higher_strength_gives_smoother_result(method):
    noisy, _ = make_box_scene((48, 48))
    sharp, smooth = (ll.deconvolve(noisy, PSF, CAMERA, method=method, strength=s) for s in (0.5, 3))
    assert compute_rms(np.diff(smooth)) < 0.97 * compute_rms(np.diff(sharp))


@pytest.mark.parametrize("method", METHODS)
def test_only_wide_holes_are_nan_and_do_not_affect_distant_pixels(method):
    noisy, truth = make_box_scene()
    plan = plan_deconvolve(noisy, PSF, CAMERA, method=method)
    mask = np.zeros(noisy.shape, bool)
    mask[20:45, 30:50] = mask[70, 8] = True
    result = ll.deconvolve(np.where(mask, 1e9, noisy), PSF, mask=mask, **plan.settings)
    assert np.isnan(result[20:45, 30:50]).all() and np.isnan(result).sum() == mask.sum() - 1
    distant_mask = ~ndimage.binary_dilation(mask, iterations=4)
    assert compute_rms((result - plan.compute())[distant_mask]) < 0.15 * compute_rms(result - truth)


@pytest.mark.parametrize("method", METHODS)
def test_saturated_region_is_not_fitted_and_stays_bright(method):
    photons = np.full((80, 80), 20.0)
    photons[25:55, 25:55] = 2000
    camera = ll.NoiseModel(gain=2, offset=100, read_noise=3, saturation=2000)
    result = ll.deconvolve(
        np.minimum(simulate_noisy_image(ndimage.convolve(photons, PSF)), 2000), PSF, camera, method=method
    )
    assert result[28:52, 28:52].min() > 1900
    assert result.max() > 2500


@pytest.mark.parametrize("slope", [0, 2])
def test_stars_preserve_flux_and_have_no_dark_ring(slope):
    sky = 300 + slope * np.mgrid[:128, :128][1].astype(float)
    noisy, radius = make_star_scene(sky, 1e5, ll.psf.moffat(4))
    result = (ll.deconvolve(noisy, ll.psf.moffat(4), CAMERA) - 100) / 2 - sky
    assert result[radius <= 5].sum() == pytest.approx(16e5, rel=0.02)
    assert result[radius <= 1].sum() > 0.8 * 16e5
    assert min(result[radius.round() == r].mean() for r in range(2, 12)) > -5  # the sky's sigma is 20


@pytest.mark.parametrize("method", ["auto", "richardson_lucy"])
def test_sparse_counts_preserve_flux(method):
    counts = np.random.default_rng(2).poisson(0.02, (160, 160))
    result = ll.deconvolve(counts, PSF, ll.NoiseModel(gain=1), method=method)
    assert result.sum() == pytest.approx(counts.sum(), rel=0.04)
    assert result.max() < 0.5


def test_overestimated_noise_does_not_raise_background():
    noisy, _ = make_star_scene(np.full((96, 96), 5.0), 1e4)
    result = ll.deconvolve(noisy, PSF, ll.NoiseModel(gain=0, offset=100, read_noise=100))
    assert (result - 100).sum() == pytest.approx((noisy - 100).sum(), rel=0.05)


def test_frame_darker_than_sample_is_not_clipped():
    bright, _ = make_star_scene(np.full((96, 96), 500.0), 1e4)
    dark, radius = make_star_scene(np.full((96, 96), 50.0), 1e4)
    result = ll.deconvolve(dark, PSF, **plan_deconvolve(bright, PSF, CAMERA).settings)
    assert result[radius > 8].mean() == pytest.approx(200, abs=2)


def test_cold_pixel_does_not_affect_its_neighbourhood():
    noisy, _ = make_star_scene(np.full((96, 96), 200.0), 1e4)
    plan = plan_deconvolve(noisy, PSF, CAMERA)
    defective = noisy.copy()
    defective[32, 32] = -5000
    assert compute_rms(ll.deconvolve(defective, PSF, **plan.settings) - plan.compute()) < 3


def test_zero_padding_is_preserved_and_does_not_affect_interior():
    noisy, truth = make_box_scene()
    plan = plan_deconvolve(noisy, PSF, CAMERA)
    result = ll.deconvolve(np.pad(noisy, (0, 40)), PSF, **plan.settings | {"chunks": None})
    assert_allclose(result[80:], 0, atol=1e-3)
    assert compute_rms(result[:80, :80] - plan.compute()) < 0.2 * compute_rms(plan.compute() - truth)


def test_background_image_is_used_unchanged():
    pattern = 50.0 * (np.arange(96) % 2) + np.zeros((96, 1))
    noisy, radius = make_star_scene(pattern, 1e4)
    result = ll.deconvolve(noisy, PSF, CAMERA, background=2 * pattern + 100)
    assert compute_rms((result - 2 * pattern - 100)[radius > 8]) < 3


@pytest.mark.parametrize("method", ["auto", "richardson_lucy", "framelet"])
def test_variance_map_downweights_noisy_pixels(method):
    noisy, truth = make_box_scene()
    outlier_mask = np.random.default_rng(3).random(noisy.shape) < 0.03
    variance = np.where(outlier_mask, 500.0**2, 2 * (ndimage.gaussian_filter(noisy, 1) - 100) + 9)
    noisy = noisy + outlier_mask * np.random.default_rng(4).normal(0, 500, noisy.shape)
    assert compute_rms(
        ll.deconvolve(noisy, PSF, variance=variance, method=method) - truth
    ) < 0.85 * compute_rms(make_box_scene()[0] - truth)


def test_result_is_equivariant_to_intensity_scale_and_offset():
    noisy, truth = make_box_scene((128, 128))
    expected = ll.deconvolve(noisy, PSF)
    assert compute_rms(
        ll.deconvolve((noisy - 500) * 1e-18, PSF).astype(float) * 1e18 + 500 - expected
    ) < 0.02 * compute_rms(expected - truth)


@pytest.mark.parametrize("method", ["auto", "richardson_lucy", "tv"])
def test_tiled_result_matches_untiled_result(method):
    noisy, truth = make_box_scene((96, 200))
    plan = plan_deconvolve(noisy, PSF, CAMERA, method=method)
    tiled = ll.deconvolve(da.from_array(noisy, 37), PSF, **plan.settings | {"chunks": (64, 64)})
    assert tiled.numblocks == (2, 4)
    expected = plan.compute()
    assert compute_rms(tiled.compute() - expected) < 0.04 * compute_rms(expected - truth)


def test_each_channel_uses_its_own_psf():
    box_psf = ll.psf.box(5)
    images = [make_box_scene((48, 48), psf)[0] for psf in (PSF, box_psf)]
    result = ll.deconvolve(np.stack(images), [PSF, box_psf], CAMERA, axes="CYX")
    assert_allclose(
        result, [ll.deconvolve(*pair, CAMERA) for pair in zip(images, (PSF, box_psf), strict=True)], 1e-4
    )


def test_volume_psf_relabels_unnamed_axis_as_z():
    noisy, _ = make_box_scene((6, 24, 24), PSF_3D)
    result = ll.deconvolve(ll.Stack(noisy, "QYX"), PSF_3D, CAMERA, method="richardson_lucy", iterations=2)
    assert result.axes == "ZYX"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (3, 2)])
def test_tiny_constant_and_nan_images_are_accepted(method, shape):
    for image in (simulate_noisy_image(np.full(shape, 30.0)), np.full(shape, 100.0)):
        assert_allclose(ll.deconvolve(image, PSF, CAMERA, method=method), image, atol=60)
    assert np.isnan(ll.deconvolve(np.full(shape, np.nan), PSF, CAMERA, method=method)).all()


@pytest.mark.parametrize("method", METHODS)
def test_callback_receives_each_iteration_and_can_cancel(method):
    noisy, calls = make_box_scene((48, 48))[0], []
    ll.deconvolve(noisy, PSF, CAMERA, method=method, iterations=7, callback=lambda *args: calls.append(args))
    iterations, nsde = zip(*calls, strict=True)
    assert iterations == tuple(range(1, 8))
    assert 0 < nsde[-1] < max(nsde) < 1

    def raise_interruption(iteration, nsde):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        ll.deconvolve(noisy, PSF, CAMERA, method=method, callback=raise_interruption)


def test_split_bregman_stops_below_nsde_tolerance():
    plan = plan_deconvolve(
        make_box_scene((48, 48), peak=30)[0] + 600, PSF, CAMERA, method=Framelet(weight=0.01), background=100
    )
    (nsde_history,), (method,) = plan.nsde_histories, plan.settings["method"]
    assert (method["weight"], method["iterations"]) == (0.01, len(nsde_history))
    assert nsde_history[-1] < 1e-6 < nsde_history[-3]


def test_residual_has_unit_variance_and_is_independent_of_window():
    plan = plan_deconvolve(make_box_scene()[0], PSF, CAMERA)
    result, window = plan.compute(), (slice(20, 60), slice(10, 50))
    expected = plan.compute_residual((slice(None), slice(None)), result)
    assert 0.8 < expected[window].std() < 1.1
    assert_allclose(
        plan.compute_residual(window, result[window], result.__getitem__), expected[window], atol=0.01
    )


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"iterations": 0}, "iterations"),
        ({"iterations": 2.5}, "iterations"),
        ({"background": "sky"}, "background"),
        ({"background": np.nan}, "background"),
        ({"background": np.ones((3, 3))}, "background"),
        ({"callback": 3}, "callback"),
        ({"method": "wiener"}, "richardson_lucy"),
        ({"method": {"name": "tv", "weight": -1}}, "weight"),
        ({"target_fwhm": 0.5}, "target_fwhm"),
        ({"psf": [PSF, PSF]}, "psf"),
        ({"psf": PSF_3D}, "psf"),
    ],
)
def test_invalid_argument_raises_value_error(options, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        ll.deconvolve(np.ones((16, 16)), **{"psf": PSF, "noise": CAMERA} | options)


def test_unnamed_axis_is_z_for_deconvolve_simulate_and_model_psf():
    optics = {"na": 1.2, "immersion_index": 1.33, "emission": [0.52]}
    stack = ll.Stack(make_blobs((6, 24, 24)), "QYX", (0.3, 0.1, 0.1), ("um",) * 3, {"optics": optics})
    assert ll.simulate(stack, CAMERA, PSF_3D).axes == "ZYX"
    for psf in (PSF_3D, "widefield"):
        plan = plan_deconvolve(stack, psf, CAMERA, method="richardson_lucy", iterations=1)
        assert plan.image.axes == "ZYX"
        assert len(plan.psfs[0]) > 1
