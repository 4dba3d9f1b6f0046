import json
import warnings

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, signal

import lowlight as ll
from lowlight.api.psf import estimation
from lowlight.deconvolution.psf_fitting import haze_extent
from lowlight.deconvolution.psf_fitting.haze_extent import fit_haze_extent
from lowlight.deconvolution.psf_fitting.profiles import crop_kernel
from lowlight.optics.psf_field import measure_kernel_fwhm
from lowlight.restoration import Tile

pytestmark = pytest.mark.filterwarnings("error::lowlight.LowlightWarning")

NOISE = ll.NoiseModel(gain=1, read_noise=2)
FAST = {"method": "richardson_lucy", "iterations": 2}
OPTICS = {"na": 1.3, "emission": 0.52, "pixel_size": 0.1, "z_step": 0.25, "immersion_index": 1.515}


def record_scene(scene, psf, peak, seed=0):
    blurred = np.maximum(signal.fftconvolve(scene, psf, "same"), 0)
    return ll.simulate(5 + blurred * peak / blurred.max(), NOISE, seed=seed)


def make_points(shape, count, seed=0):
    rng, scene = np.random.default_rng(seed), np.zeros(shape)
    np.add.at(scene, tuple(rng.integers(4, size - 4, count) for size in shape), rng.uniform(0.2, 1, count))
    return scene


def make_discs(size=192, seed=0):
    """Return overlapping discs with sharp edges, whose spectrum is a power law."""
    rng, scene, (y, x) = np.random.default_rng(seed), np.zeros((size, size)), np.ogrid[:size, :size]
    for radius in np.sort(4 + 40 * rng.random(150) ** 4)[::-1]:
        scene[np.hypot(y - rng.uniform(0, size), x - rng.uniform(0, size)) < radius] = rng.random() ** 2
    return scene


def make_stars(fwhm=4.0, fwhm_slope=0.0, axis_ratio=1.0, exponent=2, size=160):
    """Return Moffat stars at subpixel positions. A higher `exponent` makes them square."""
    rng, photons, (y, x) = np.random.default_rng(0), np.full((size, size), 50.0), np.ogrid[:size, :size]
    for centre_y, centre_x in np.mgrid[14:size:26, 14:size:26].reshape(2, -1).T + rng.uniform(-3, 3, (36, 2)):
        width = fwhm + fwhm_slope * centre_x / size
        terms = np.abs(y - centre_y) ** exponent + np.abs((x - centre_x) / axis_ratio) ** exponent
        photons += rng.uniform(1e3, 1e4) * (1 + (2**0.4 - 1) * terms * (2 / width) ** exponent) ** -2.5
    return ll.simulate(photons, NOISE)


def refine_psf(image, psf, message):
    with pytest.warns(ll.LowlightWarning, match=message):
        return ll.psf.estimate(image, psf, NOISE)


def test_blind_estimate_recovers_elongated_stars():
    assert_allclose(measure_kernel_fwhm(ll.psf.estimate(make_stars(axis_ratio=1.3))), (4, 5.2), rtol=0.05)


def test_blind_estimate_follows_varying_stars():
    field = ll.psf.estimate(make_stars(3, fwhm_slope=2), noise=NOISE)
    for column in (20, 80, 140):
        assert_allclose(measure_kernel_fwhm(field.get_kernel((80, column))), 3 + column / 80, rtol=0.07)


def test_blind_estimate_uses_a_single_star_in_a_sky_image():
    scene = np.zeros((64, 64))
    scene[30, 33] = 1
    stack = ll.Stack(record_scene(scene, ll.psf.moffat(4), 5000), "YX", (0.4, 0.4), ("arcsec",) * 2)
    psf = ll.psf.estimate(stack, noise=NOISE)
    assert "1 point source" in psf.metadata["notes"][0]
    assert 3.3 < measure_kernel_fwhm(psf.data).mean() < 4.1


@pytest.mark.parametrize("sigma", [1.5, 2.5])
def test_blind_estimate_of_an_extended_scene_is_on_the_narrow_side(sigma):
    psf = ll.psf.estimate(record_scene(make_discs(), ll.psf.gaussian(sigma), 2000), noise=NOISE)
    assert 0.75 < measure_kernel_fwhm(psf).mean() / (2.355 * sigma) < 1.05


@pytest.mark.parametrize("seed", [0, 1])
def test_blind_estimate_of_a_dim_smooth_scene_is_not_too_wide(seed):
    scene = ndimage.gaussian_filter(make_discs(seed=seed), 2)
    psf = ll.psf.estimate(record_scene(scene, ll.psf.gaussian(1.5), 15, seed), noise=NOISE)
    assert 0.4 < measure_kernel_fwhm(psf).mean() / (2.355 * 1.5) < 1.1


@pytest.mark.parametrize("count", [12, 6000], ids=["beads", "texture"])
def test_blind_estimate_of_a_volume_has_an_axial_width(count):
    image = record_scene(make_points((32, 72, 72), count), ll.psf.gaussian((2.2, 1.5, 1.5)), 2000)
    ratios = measure_kernel_fwhm(ll.psf.estimate(image, noise=NOISE, axes="ZYX")) / (5.18, 3.53, 3.53)
    assert ((ratios > 0.7) & (ratios < 1.05)).all()


def test_blind_estimate_treats_an_unnamed_axis_as_planes():
    assert ll.psf.estimate(np.stack([make_stars()] * 8), noise=NOISE).ndim == 2


@pytest.mark.parametrize("shape", [(96, 96), (12, 12), (1, 200)])
def test_blind_estimate_refuses_an_image_without_signal(shape):
    with pytest.raises(ValueError, match=r"psf is 'auto'.*pass a psf"):
        ll.deconvolve(ll.simulate(np.full(shape, 30.0), NOISE), noise=NOISE)


def test_channel_without_signal_is_not_sharpened():
    image = np.stack([make_stars(), ll.simulate(np.full((160, 160), 30.0), NOISE)])
    with pytest.warns(ll.LowlightWarning, match="Channel 1: There is too little signal"):
        psfs = ll.psf.estimate(image, noise=NOISE, axes="CYX")
    assert psfs[0].max() < 0.1 < 0.999 < psfs[1].max()


def test_blind_estimate_warns_of_sources_that_are_no_moffat():
    offsets = np.hypot(*np.ogrid[-8:9, -8:9])
    kernel = np.exp(-(offsets**2) / 4) + 0.45 * np.roll(np.exp(-(offsets**2) / 4), 3, axis=1)
    with pytest.warns(ll.LowlightWarning, match="does not fit"):
        ll.psf.estimate(record_scene(make_points((160, 160), 15), kernel, 5000), noise=NOISE)


@pytest.mark.parametrize("fwhm", [3.2, 4.4, 5.0])
def test_stars_correct_the_width_in_both_directions(fwhm):
    psf = refine_psf(make_stars(), ll.psf.moffat(fwhm), f"changed from {fwhm} x {fwhm} pixels")
    assert_allclose(measure_kernel_fwhm(psf), 4, rtol=0.03)


def test_extended_scene_narrows_a_wide_psf():
    image = record_scene(make_discs(), ll.psf.gaussian(2), 3000)
    psf = refine_psf(image, ll.psf.gaussian(2.6), "sharper than the PSF permits")
    assert 0.8 < measure_kernel_fwhm(psf).mean() / 4.71 < 1.1


def make_galaxy_with_star():
    scene = np.exp(-np.hypot(*np.ogrid[-80:80, -80:80]) / 12)
    scene[40, 110] += 40
    return scene


def test_single_star_narrows_a_wide_psf():
    image = record_scene(make_galaxy_with_star(), ll.psf.moffat(3.5), 1000)
    psf = refine_psf(image, ll.psf.moffat(4.4), "sharper than the PSF permits")
    assert 3.2 < measure_kernel_fwhm(psf).mean() < 3.6


def test_volume_narrows_a_psf_that_is_too_deep():
    image = record_scene(make_points((32, 64, 64), 5000), ll.psf.gaussian((1.5, 1.5, 1.5)), 2000)
    psf = refine_psf(image, ll.psf.gaussian((2.3, 1.5, 1.5)), "sharper than the PSF permits")
    assert_allclose(measure_kernel_fwhm(psf), 3.53, rtol=0.12)


EXACT_SCENES = {
    "discs": make_discs,
    "smooth": lambda: ndimage.gaussian_filter(make_discs(), 2),
    "points": lambda: make_points((160, 160), 40),
    "galaxy": make_galaxy_with_star,
    "blobs": lambda: ndimage.gaussian_filter(make_points((160, 160), 20), 1.4),
    "vesicles": lambda: signal.convolve(make_points((160, 160), 20), np.hypot(*np.ogrid[-3:4, -3:4]) < 2.1),
}


@pytest.mark.parametrize("scene", EXACT_SCENES)
@pytest.mark.parametrize(
    "psf", [ll.psf.gaussian(1.5), ll.psf.moffat(3.5), ll.psf.box(5)], ids=["g", "m", "b"]
)
def test_exact_psf_is_unchanged(scene, psf):
    assert_allclose(
        ll.psf.estimate(record_scene(EXACT_SCENES[scene](), psf, 3000), psf, NOISE), psf, atol=1e-7
    )


def test_edge_of_missing_pixels_does_not_refute_a_psf():
    psf, image = ll.psf.gaussian(2), np.full((256, 256), np.nan, np.float32)
    image[50:210, 70:230] = record_scene(make_discs(), psf, 3000)[16:176, 16:176]
    assert_allclose(ll.psf.estimate(image, psf, NOISE), psf, atol=1e-7)


def test_refine_psf_false_keeps_a_wrong_psf():
    result = ll.deconvolve(ll.Stack(make_stars(), "YX"), ll.psf.moffat(3.2), NOISE, refine_psf=False, **FAST)
    (record,) = result.metadata["lowlight"]["settings"]["refine_psf"]
    assert "stretch" not in record
    assert record["parameters"] == {"name": "moffat", "fwhm": 3.2, "beta": 2.5}


def test_missing_pixels_and_dask_do_not_change_the_estimate():
    image = make_stars()
    image[np.random.default_rng(0).random(image.shape) < 0.02] = np.nan
    psf = ll.psf.estimate(image, noise=NOISE)
    assert_allclose(measure_kernel_fwhm(psf), 4, rtol=0.05)
    assert_array_equal(ll.psf.estimate(da.from_array(image, 37), noise=NOISE), psf)


def make_puncta_stack(psf):
    scene = ndimage.gaussian_filter(make_points((32, 48, 48), 40), 0.6)
    optics = {"na": 1.3, "immersion_index": 1.515, "emission": [0.52]}
    return ll.Stack(record_scene(scene, psf, 1500), "ZYX", (0.25, 0.1, 0.1), ("um",) * 3, {"optics": optics})


def fit_aberration(true_psf):
    given_psf = ll.psf.widefield(**OPTICS, shape=true_psf.shape)
    psf = refine_psf(make_puncta_stack(true_psf), given_psf, "The image shows")
    return psf.metadata["lowlight"]["settings"]["channels"][0]["aberration"]


@pytest.mark.parametrize("direction", [1, -1])
def test_spherical_aberration_is_fitted_in_either_scan_direction(direction):
    true_psf = ll.psf.widefield(**OPTICS, sample_index=1.335, depth=7, shape=(25, 31, 31))[::direction]
    assert_allclose(fit_aberration(true_psf)["depth"], 7 * direction, rtol=0.25)


def test_astigmatism_is_fitted():
    true_psf = ll.psf.widefield(**OPTICS, astigmatism=(0.04, -0.04), shape=(25, 31, 31))
    assert_allclose(fit_aberration(true_psf)["astigmatism"], (0.04, -0.04), atol=0.012)


@pytest.mark.parametrize("true_depth", [17, 47])
def test_haze_is_cropped_only_if_the_image_lacks_it(true_depth):
    kernel = np.array(ll.psf.widefield(**OPTICS, shape=(47, 41, 41)))
    scene = ndimage.gaussian_filter(make_points((32, 48, 48), 40), 1)
    image = record_scene(scene, crop_kernel(kernel, (true_depth, 41, 41)), 5000)
    shape = fit_haze_extent(Tile(image, read_variance=4.0), kernel)
    assert shape is None if true_depth == len(kernel) else 13 <= shape[0] <= 21


def test_haze_extent_is_the_joint_minimum_of_depth_and_width(monkeypatch):
    def compute_error(self, kernel, checkpoints):
        depth, width = kernel.shape[:2]
        # The minimum is at 23 x 41 x 41. At the full width, the best depth is 13.
        best_depth = max(23 - abs(width - 41) / 4, 13)
        return 1000 + 2 * (depth - best_depth) ** 2 + 500 * np.log(width / 41) ** 2

    monkeypatch.setattr(haze_extent, "resample_psf", lambda kernel, *_: kernel)
    monkeypatch.setattr(haze_extent.HeldOutTest, "compute_error", compute_error)
    tile = Tile(np.full((16, 24, 24), 30, np.float32), read_variance=4.0)
    assert fit_haze_extent(tile, np.ones((79, 129, 129), np.float32)) == [23, 41, 41]


def test_auto_takes_the_model_of_the_metadata():
    stack = make_puncta_stack(ll.psf.widefield(**OPTICS, shape=(25, 31, 31)))
    assert_allclose(
        ll.psf.estimate(stack, noise=NOISE).data, ll.psf.model("widefield", stack).data, atol=1e-7
    )


def test_auto_varies_with_depth_for_a_stated_index_mismatch():
    optics = {"na": 1.3, "immersion_index": 1.515, "sample_index": 1.34, "emission": [0.52]}
    image = ll.simulate(np.full((40, 16, 16), 30.0), NOISE)
    field = ll.psf.estimate(
        ll.Stack(image, "ZYX", (0.6, 0.2, 0.2), ("um",) * 3, {"optics": optics}), noise=NOISE
    )
    assert field.get_kernel((39, 0, 0)).max() < 0.7 * field.get_kernel((0, 0, 0)).max()


@pytest.mark.parametrize(
    "psf", ["auto", ll.psf.moffat(5.5), np.array(ll.psf.moffat(5.5))], ids=["auto", "model", "array"]
)
def test_record_repeats_the_result_without_a_fit(psf, monkeypatch):
    stack = ll.Stack(make_stars(3, fwhm_slope=2), "YX")
    with warnings.catch_warnings(action="ignore"):
        result = ll.deconvolve(stack, psf, NOISE, **FAST)
    settings = json.loads(json.dumps(result.metadata["lowlight"]["settings"]))
    assert "stretch" in settings["refine_psf"][0]
    for name in ("estimate_profile", "refine_width"):
        monkeypatch.setattr(estimation, name, None)
    assert_array_equal(ll.deconvolve(stack, psf, **settings).data, result.data)
    if settings["refine_psf"][0]["parameters"]["name"] == "array":
        with pytest.raises(ValueError, match="pass the same psf again"):
            ll.deconvolve(stack, **settings)
    else:
        assert_array_equal(ll.deconvolve(stack, **settings).data, result.data)


@pytest.mark.parametrize(
    "value",
    [True, None, "yes", {}, {"origin": "scene", "parameters": {}},
     {"origin": "scene", "parameters": {"fwhm": [1e9, 1e9], "inverse_beta": 0}}],
)  # fmt: skip
def test_invalid_refine_psf_is_rejected(value):
    with pytest.raises(ValueError, match="refine_psf"):
        ll.deconvolve(np.ones((8, 8)), refine_psf=value)
