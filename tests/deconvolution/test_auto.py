"""Tests that the default deconvolution neither invents nor erases structure."""

import dask.array as da
import numpy as np
import pytest
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import fft, ndimage, signal
from skimage import data, transform

import lowlight as ll
from lowlight.backends import get_backend
from lowlight.deconvolution.solvers.iterate_fusion import select_iteration_count
from lowlight.networks.deconvolution_unet import INPUT_MAP_COUNT, DeconvolutionNetwork, load_parameters

MODEL = ll.NoiseModel(gain=1, read_noise=3)
PSF = ll.psf.moffat(4)
EXACT = {"refine_psf": False, "correct_defects": False}
POSITIONS = np.mgrid[20:110:30, 20:110:30].reshape(2, -1).T + np.random.default_rng(0).uniform(-2, 2, (9, 2))


def add_noise(photons, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.poisson(photons.clip(0)) + 3 * rng.standard_normal(photons.shape)).astype(np.float32)


def render_stars(fluxes, psf=PSF, positions=POSITIONS, size=104):
    """Return stars at sub-pixel `positions`, shifted in the Fourier domain."""
    grid = np.zeros((2 * size, 2 * size))
    grid[np.ix_(*(np.arange(n) - n // 2 for n in psf.shape))] = psf / psf.sum()
    spectrum = fft.fft2(grid)
    pairs = zip(np.broadcast_to(fluxes, len(positions)), positions, strict=True)
    return fft.ifft2(sum(flux * ndimage.fourier_shift(spectrum, position) for flux, position in pairs)).real[
        :size, :size
    ]


def compute_distances(position, shape=(104, 104)):
    return np.hypot(*(np.indices(shape) - np.reshape(position, (2, 1, 1))))


def measure_profiles(image, radii, positions=POSITIONS):
    distances = [np.rint(compute_distances(position, image.shape)) for position in positions]
    return np.array([[image[distance == radius].mean() for radius in radii] for distance in distances])


def measure_fluxes(image, radius, positions=POSITIONS):
    return np.array(
        [image[compute_distances(position, image.shape) <= radius].sum() for position in positions]
    )


@pytest.mark.parametrize("width_factor", [0.92, 1, 1.1])
def test_bright_stars_on_nebula_have_no_moat_with_inexact_psf(width_factor):
    nebula = 300 + 3.0 * np.indices((104, 104))[1]
    image = add_noise(nebula + render_stars(2e5))
    stars = ll.deconvolve(image, ll.psf.moffat(4 * width_factor), MODEL, **EXACT) - nebula
    assert np.median(measure_profiles(stars / nebula, range(2, 12)).min(axis=1)) > -0.08
    assert_allclose(measure_fluxes(stars, 4), 2e5, rtol=0.1)


def test_blended_stars_are_separated():
    positions = np.array([(50.3, 47.2), (52.4, 52.9)])
    image = add_noise(200 + render_stars([3e5, 4e4], positions=positions))
    stars = ll.deconvolve(image, PSF, MODEL, **EXACT) - 200
    assert_allclose(measure_fluxes(stars, 2.6, positions), [3e5, 4e4], rtol=0.06)
    assert stars.min() > -40


def test_saturated_star_has_its_flux_and_no_ring():
    positions = np.array([(51.3, 52.6)])
    image = np.minimum(add_noise(200 + render_stars(1e7, positions=positions)), 60000)
    stars = ll.deconvolve(image, PSF, ll.NoiseModel(1, 0, 3, saturation=60000), **EXACT) - 200
    assert measure_fluxes(stars, 4, positions) == pytest.approx(1e7, rel=0.05)
    assert np.abs(measure_profiles(stars, range(7, 25), positions)).max() < 30  # two sigmas of the sky


def test_masked_core_keeps_flux_of_star():
    image = add_noise(200 + render_stars(1e5))
    mask = np.zeros(image.shape, bool)
    mask[tuple(np.rint(POSITIONS).astype(int).T)] = True
    stars = ll.deconvolve(np.where(mask, 0, image), PSF, MODEL, mask=mask, **EXACT) - 200
    assert_allclose(measure_fluxes(stars, 6), 1e5, rtol=0.03)


def test_dark_lane_becomes_deeper_beside_bright_stars():
    nebula = 500 * (1 - 0.8 * np.exp(-0.5 * ((np.indices((104, 104))[1] - 35) / 2) ** 2))
    image = add_noise(
        100 + ndimage.convolve(nebula, PSF / PSF.sum()) + render_stars(5e5, positions=POSITIONS[2::3])
    )
    errors = [
        (each - 100 - nebula)[:, 35].mean() for each in (ll.deconvolve(image, PSF, MODEL, **EXACT), image)
    ]
    assert abs(errors[0]) < 0.5 * errors[1]


def test_puncta_in_widefield_volume_have_no_moat():
    psf = ll.psf.widefield(1.2, 0.52, 0.1, 0.3, 1.33, shape=(13, 25, 25))
    photons = np.full((28, 72, 72), 40.0)
    photons[14, 36, 36] += 3e4
    image = add_noise(signal.fftconvolve(photons, psf / psf.sum(), "valid"))
    result = ll.deconvolve(image, psf, MODEL, **EXACT)
    assert measure_profiles(result[8], range(3, 10), [(24, 24)]).min() > 35
    assert (result[5:12, 21:28, 21:28] - 40).sum() == pytest.approx(3e4, rel=0.1)


def test_known_background_prevents_ring_from_psf_with_too_much_haze():
    core, haze = ll.psf.gaussian(1.3, shape=41), ll.psf.gaussian(6, shape=41)
    core, haze = core / core.sum(), haze / haze.sum()
    photons = 2000 + 2e4 * (compute_distances((52, 52)) < 14)
    image = add_noise(ndimage.convolve(photons, 0.65 * core + 0.35 * haze))
    result = ll.deconvolve(image, 0.5 * core + 0.5 * haze, MODEL, background=2000, **EXACT)
    (profile,) = measure_profiles(result, range(16, 40), [(52, 52)])
    assert (profile - np.minimum.accumulate(profile)).max() < 3


def test_wide_saturated_region_has_no_rim():
    photons = np.full((80, 80), 20.0)
    photons[22:58, 22:58] = 2000
    image = np.minimum(add_noise(ndimage.convolve(photons, ll.psf.gaussian(1.5))), 1000)
    result = ll.deconvolve(image, ll.psf.gaussian(1.5), ll.NoiseModel(1, 0, 3, saturation=1000), **EXACT)
    assert_allclose(result[25:55, 25:55], 2000, rtol=0.35)


def test_faint_spots_keep_their_flux_within_the_error_map():
    psf = ll.psf.gaussian((1.0, 1.0, 1.0), shape=(7, 7, 7))
    points = np.zeros((20, 96, 96))
    points[5::9, 8::16, 8::16] = 90
    blurred = 5 + ndimage.convolve(points, psf / psf.sum())
    image, apertures = np.random.default_rng(0).poisson(blurred), ndimage.maximum_filter(points, 5) > 0
    for result, std in (
        ll.deconvolve(image, psf, ll.NoiseModel(1), return_std=True, **EXACT),
        ll.denoise(image, ll.NoiseModel(1), "ZYX", return_std=True),
    ):
        deficit = points.sum() - (result - 5)[apertures].sum()
        assert deficit < 0.25 * points.sum()
        assert deficit < std[apertures].sum()


def test_error_map_covers_the_error_and_follows_the_structure():
    photons = make_blobs((128, 128), peak=300) + ndimage.gaussian_filter(
        render_stars(800, np.ones((1, 1)), np.rint(POSITIONS), 128), 0.9
    )
    blurred = ndimage.convolve(photons, PSF / PSF.sum())
    for (result, std), truth in (
        (ll.deconvolve(add_noise(blurred), PSF, MODEL, return_std=True, **EXACT), photons),
        (ll.denoise(add_noise(photons), MODEL, return_std=True), photons),
    ):
        errors, is_high = np.abs(result - truth), std > np.quantile(std, 0.8)
        assert 0.88 < np.mean(errors < 2 * std) < 0.998
        assert errors[is_high].mean() > 1.5 * errors[~is_high].mean()


@pytest.mark.parametrize("target_fwhm", [2.0, 3.0])
def test_target_fwhm_makes_bright_and_faint_stars_equal_and_round(target_fwhm):
    fluxes = np.geomspace(1500, 1e6, len(POSITIONS))
    image = add_noise(200 + render_stars(fluxes))
    stars = ll.deconvolve(image, PSF, MODEL, target_fwhm=target_fwhm, **EXACT) - 200
    for position in POSITIONS:
        weights = stars * (compute_distances(position) <= 1.3 * target_fwhm)
        coordinates = np.indices(stars.shape).reshape(2, -1)
        covariance = np.cov(coordinates, aweights=weights.ravel().clip(0), bias=True)
        assert_allclose(2.355 * np.sqrt(np.linalg.eigvalsh(covariance)), target_fwhm, rtol=0.12)
    assert_allclose(measure_fluxes(stars, 5)[3:], fluxes[3:], rtol=0.05)


def test_result_is_independent_of_other_frames():
    frame = add_noise(ndimage.convolve(make_blobs((140, 140), peak=900), PSF / PSF.sum()))
    stack = add_noise(np.full((9, 140, 140), 5.0), seed=1)
    stack[7] = frame
    result = ll.deconvolve(da.from_array(stack), PSF, MODEL, **EXACT)[7].compute()
    assert_allclose(result, ll.deconvolve(frame, PSF, MODEL, **EXACT), atol=0.05)


def test_hazy_psf_gets_more_iterations():
    optics = {
        "na": 1.2,
        "emission": 0.52,
        "pixel_size": 0.1,
        "z_step": 0.25,
        "immersion_index": 1.33,
        "shape": (21, 33, 33),
    }
    widefield, confocal = ll.psf.widefield(**optics), ll.psf.confocal(excitation=0.488, pinhole=0.5, **optics)
    assert select_iteration_count(widefield / widefield.sum()) > 1.5 * select_iteration_count(
        confocal / confocal.sum()
    )


def test_settings_of_earlier_auto_are_replaced_with_warning():
    image = add_noise(200 + render_stars(1e4))
    earlier = {"name": "auto", "iterations": 3, "floor": 38.7, "weight": 0.0, "sieve": 0.5, "starry": True}
    with pytest.warns(ll.LowlightWarning, match="will differ"):
        result = ll.deconvolve(image, PSF, MODEL, method=[earlier], **EXACT)
    assert_array_equal(result, ll.deconvolve(image, PSF, MODEL, **EXACT))


def test_tile_border_of_widefield_volume_matches_untiled_result():
    psf, shape = ll.psf.widefield(1.2, 520, 0.1, 0.25, 1.33, shape=(21, 41, 41)), (20, 48, 128)
    truth = ndimage.gaussian_filter(3e4 * (np.random.default_rng(0).random(shape) < 0.002), 1.2) + 10
    image = ll.simulate(truth, MODEL, psf=psf, seed=0)
    whole, tiled = (ll.deconvolve(image, psf, MODEL, chunks=(20, 48, n), **EXACT) for n in (128, 64))
    border = np.s_[..., 62:66]
    assert 0 < np.linalg.norm((tiled - whole)[border]) < 0.04 * np.linalg.norm((whole - truth)[border])


@pytest.mark.parametrize("is_volume", [False, True])
def test_network_on_numba_slabs_matches_pytorch_on_whole_tile(is_volume):
    rng = np.random.default_rng(0)
    maps, conditions = rng.normal(size=(INPUT_MAP_COUNT, 7, 37, 43)), rng.normal(size=42)
    outputs = []
    for device, slabs in (("cpu", np.s_[0:1, 1:4, 4:5, 5:7]), ("torch:cpu", [slice(0, 7)])):
        backend = get_backend(device)
        operations = backend.create_layer_operations(2)
        device_maps, device_conditions = (
            backend.from_numpy(np.float32(values)) for values in (maps, conditions)
        )
        network = DeconvolutionNetwork(
            operations, load_parameters(is_volume, backend), device_conditions, is_volume
        )
        results = network.apply_network(list(device_maps[:, planes]) for planes in slabs)
        blocks = [
            [backend.to_numpy(values) for values in operations.unpack_maps(result, maps[0, planes].shape)]
            for result, planes in zip(results, slabs, strict=True)
        ]
        outputs.append(np.concatenate(blocks, axis=1))
    assert_allclose(*outputs, atol=1e-3 * outputs[1].std())


@pytest.mark.parametrize("shape", [(104, 104), (3, 104, 104)])
def test_pytorch_result_matches_numba_result(shape):
    psf = PSF if len(shape) == 2 else np.multiply.outer([0.2, 1, 0.2], PSF)
    photons = make_blobs(shape, peak=200) + render_stars(np.geomspace(1e3, 1e6, len(POSITIONS)))
    image = add_noise(photons)
    expected, std = ll.deconvolve(image, psf, MODEL, device="cpu", return_std=True, **EXACT)
    result = ll.deconvolve(image, psf, MODEL, device="torch:cpu", **EXACT)
    assert np.sqrt(np.mean(((result - expected) / std) ** 2)) < 0.02


def test_star_on_border_equals_star_inside():
    positions = np.array([(0.0, 30.0), (50.0, 60.0), (103.0, 70.0)])
    stars = ll.deconvolve(add_noise(200 + render_stars(3e5, positions=positions)), PSF, MODEL, **EXACT)
    assert_allclose(stars[[0, 103], [30, 70]], stars[50, 60], rtol=0.15)


def test_features_sharper_than_psf_do_not_ring():
    photons = np.full((104, 104), 400.0)
    photons[:, :12], photons[60, 70] = 0, 6000
    result = ll.deconvolve(add_noise(photons), ll.psf.gaussian(3), MODEL, **EXACT)
    is_sky = (np.indices(photons.shape)[1] > 13) & (compute_distances((60, 70)) > 2)
    assert np.abs(result - 400)[is_sky].max() < 40  # two sigmas of the sky


def test_bright_star_has_no_ring_with_wide_inexact_psf():
    position = np.array([(51.3, 52.6)])
    image = add_noise(200 + render_stars(1e6, ll.psf.gaussian(3.3), position))
    stars = ll.deconvolve(image, ll.psf.gaussian(3), MODEL, **EXACT) - 200
    assert np.abs(measure_profiles(stars, range(8, 30), position)).max() < 10


def test_deconvolved_stack_drops_display_ranges():
    stack = ll.Stack(add_noise(np.full((32, 32), 50.0)), "YX", metadata={"display_ranges": [[0.0, 90.0]]})
    assert "display_ranges" not in ll.deconvolve(stack, PSF, MODEL, **EXACT).metadata
    assert ll.denoise(stack, MODEL).metadata["display_ranges"] == [[0, 90]]


def test_bright_edges_with_exact_psf_are_sharpened():
    photons, psf = 1000 * transform.resize(data.shepp_logan_phantom(), (144, 144)), np.ones((11, 11)) / 121
    image = np.random.default_rng(0).poisson(ndimage.convolve(photons, psf))
    result = ll.deconvolve(image, psf, ll.NoiseModel(1), **EXACT)
    assert np.std(result - photons) < 45  # 94 if the skull's edges are taken for unexplained features


def test_star_is_restored_with_psf_that_has_holes():
    psf = (np.random.default_rng(2).random((7, 7)) < 0.45).astype(float)
    photons = np.full((64, 64), 5.0)
    photons[30, 34] += 1e5
    result = ll.deconvolve(add_noise(ndimage.convolve(photons, psf / psf.sum())), psf, MODEL, **EXACT)
    assert result[29:32, 33:36].sum() > 0.7e5  # 0.14e5 if the holes are taken for unexplained features
