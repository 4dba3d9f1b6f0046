from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import lowlight as ll
from lowlight.core.dask_source import get_array_source
from lowlight.noise.model import PixelMaps

CAMERA = ll.NoiseModel(2.5, 100, 4)


def test_mean_variance_and_correlation_match_model():
    model = replace(CAMERA, correlation=ll.Correlation(0.5, 0.9, 0.2))
    noise = ll.simulate(np.full((600, 600), 30, np.uint8), model).astype(float) - 175
    assert noise.mean() == pytest.approx(0, abs=0.2)
    assert noise.var() == pytest.approx(model.variance(175), rel=0.02)
    measured = [np.mean(noise * np.roll(noise, 1, axis)) / noise.var() for axis in (0, 1)]
    expected = model.correlation.autocorrelation(1)
    assert_allclose(measured, [expected[0, 1], expected[1, 0]], atol=0.015)


@pytest.mark.parametrize("psf", [None, np.ones((4, 5)), np.ones((3, 2, 3))])
def test_result_is_independent_of_chunks_and_window(psf):
    scene = np.random.default_rng(0).random((2, 40, 1100))
    model = replace(CAMERA, correlation=ll.Correlation(0.6, 0.6))
    eager_result = ll.simulate(scene, model, psf, peak=50, seed=4)
    lazy_result = ll.simulate(da.from_array(scene, (1, 17, 499)), model, psf, peak=50, seed=4)
    assert_array_equal(lazy_result.compute(), eager_result)
    assert_array_equal(get_array_source(lazy_result)[1:2, 5:9, 250:260], eager_result[1:2, 5:9, 250:260])
    assert (ll.simulate(scene, model, psf, peak=50, seed=5) != eager_result).mean() > 0.99


def test_blur_matches_convolution_of_scene_scaled_to_peak():
    rng = np.random.default_rng(1)
    scene, psf = rng.random((300, 40)), rng.random((4, 5))
    result = ll.simulate(scene, ll.NoiseModel(1e-12), psf, peak=1e12)
    assert_allclose(result, ndimage.convolve(scene / scene.max(), psf / psf.sum()), atol=1e-5)


def test_volume_psf_infers_z_for_unnamed_stack_axis_as_deconvolve_does():
    scene, psf = np.random.default_rng(0).uniform(5, 50, (6, 16, 16)), np.ones((3, 3, 3))
    stack = ll.Stack(scene, "QYX")
    result = ll.simulate(stack, CAMERA, psf)
    deconvolved = ll.deconvolve(stack, psf, ll.NoiseModel(1), method="richardson_lucy", strength=0)
    assert result.axes == deconvolved.axes == result.metadata["lowlight"]["settings"]["axes"] == "ZYX"
    assert_array_equal(result.data, ll.simulate(scene, CAMERA, psf, axes="ZYX"))
    assert ll.simulate(stack, CAMERA, psf[0]).axes == "QYX"


@pytest.mark.parametrize(("stack_axes", "axes"), [("QYX", "QYX"), ("TYX", None), ("CYX", None)])
def test_volume_psf_raises_value_error_for_explicit_or_named_axes_without_z(stack_axes, axes):
    with pytest.raises(ValueError, match="have no Z"):
        ll.simulate(ll.Stack(np.ones((6, 16, 16)), stack_axes), CAMERA, np.ones((3, 3, 3)), axes=axes)


def test_channels_use_their_own_model_and_psf():
    scene = np.zeros((21, 21, 3))
    scene[10, 10] = 1e8
    result = ll.simulate(
        scene, [ll.NoiseModel(gain) for gain in (1, 2, 3)], [None, np.ones((3, 3)), np.ones((1, 5))]
    )
    assert_allclose(result[10, 10], [1e8, 2e8 / 9, 3e8 / 5], rtol=2e-3)


def test_simulation_applies_maps_quantisation_saturation_and_nan():
    gain, offset, read_noise = np.random.default_rng(0).uniform(1, 3, (3, 4, 300))
    model = replace(CAMERA, maps=PixelMaps(gain, 50 * offset, read_noise, gain > 9))
    frames = ll.simulate(np.full((400, 4, 300), 10), model)
    assert_allclose(frames.mean(0), 10 * gain + 50 * offset, atol=2.5)
    result = ll.simulate([[np.nan, 10, 1e4]], replace(CAMERA, saturation=255), quantise=True)[0]
    assert np.isnan(result[0]) and result[1] % 1 == 0 and result[2] == 255


def test_large_dask_scene_is_computed_lazily():
    result = ll.simulate(da.full((100_000, 100_000), 20.0, chunks=2000), CAMERA)
    assert result[50_000:50_100, :100].compute().mean() == pytest.approx(150, abs=1)


@pytest.mark.parametrize(
    "invalid_arguments",
    [
        {"seed": -1},
        {"peak": 0},
        {"psf": np.zeros((3, 3))},
        {"noise": None},
        {"noise": ll.NoiseModel(0, 0, 1)},
    ],
)
def test_invalid_argument_raises_value_error(invalid_arguments):
    with pytest.raises(ValueError, match=next(iter(invalid_arguments))):
        ll.simulate(np.ones((8, 8)), **{"noise": CAMERA} | invalid_arguments)


def test_small_planes_have_independent_noise_in_any_window():
    photons, model = np.full((2, 70, 24, 24), 30.0), ll.NoiseModel(2, 100, 3, ll.Correlation(0.6, 0.6))
    eager_result = ll.simulate(photons, model, axes="TZYX")
    lazy_result = ll.simulate(da.from_array(photons, 7), model, axes="TZYX")
    assert np.array_equal(lazy_result[1, 30:40].compute(), eager_result[1, 30:40])
    plane_correlations = np.corrcoef(eager_result.reshape(140, -1))[np.triu_indices(140, 1)]
    assert abs(plane_correlations.mean()) < 0.01
    assert plane_correlations.max() < 0.4
    assert np.array_equal(ll.anscombe(eager_result, model)[1, 40], ll.anscombe(eager_result[1, 40], model))


def test_deconvolve_recovers_the_flux_of_a_source_simulated_with_a_psf_deeper_than_the_stack():
    psf = ll.psf.widefield(
        na=1.2, immersion_index=1.33, emission=0.52, pixel_size=0.1, z_step=0.25, shape=(65, 71, 71)
    )
    scene = np.full((16, 64, 64), 20.0)
    scene[8, 32, 32] += 1e6
    image = ll.simulate(scene, CAMERA, psf)
    assert (image.mean() - CAMERA.offset) / CAMERA.gain == pytest.approx(scene.mean(), rel=0.03)
    result = ll.deconvolve(
        image, psf, CAMERA, method="richardson_lucy", iterations=40, refine_psf=False, correct_defects=False
    )
    source = (result[5:12, 27:38, 27:38] - CAMERA.offset) / CAMERA.gain - 20
    assert source.sum() == pytest.approx(1e6, rel=0.1)


def test_small_psf_deeper_than_the_stack_is_used_whole():
    rng = np.random.default_rng(0)
    scene, psf = rng.random((6, 12, 12)), rng.random((9, 3, 3))
    result = ll.simulate(scene, ll.NoiseModel(1e-12), psf, peak=1e12)
    assert_allclose(result, ndimage.convolve(scene / scene.max(), psf / psf.sum()), atol=1e-5)


@pytest.mark.parametrize("convert_units", [ll.simulate, ll.anscombe, ll.inverse_anscombe])
def test_change_of_units_removes_display_ranges(convert_units):
    metadata = {"display_ranges": [[100.0, 200.0]], "channel_names": ["GFP"]}
    stack = ll.Stack(np.full((8, 8), 150.0), "YX", metadata=metadata)
    assert set(convert_units(stack, CAMERA).metadata) == {"channel_names", "lowlight"}
    assert stack.metadata["display_ranges"] == [[100, 200]]
