"""The functions for scripted viewers, on a viewer with no display."""

import subprocess
import sys
import threading

import dask.array as da
import numpy as np
import pytest
from napari.layers._source import layer_source
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll
from lowlight import plugin, samples
from lowlight.plugin import pyramid, results, tile_cache, viewport

pytestmark = pytest.mark.filterwarnings("ignore::lowlight.LowlightWarning")
PHOTON_COUNTING_NOISE = ll.NoiseModel(gain=1)


def test_result_inherits_transform_and_rendering_of_source(viewer_model, cells):
    affine = np.array([[1, 0.1, 4], [0, 2, -3], [0, 0, 1]])
    source = viewer_model.add_image(
        cells, name="a", scale=(200, 300), translate=(5, 7), rotate=30, shear=[0.2], affine=affine,
        units=("nm", "nm"), axis_labels=("row", "column"), colormap="magma", contrast_limits=(90, 140),
        gamma=0.8,
    )  # fmt: skip
    result = plugin.denoise(viewer_model, "a", strength=1.3)
    assert_array_equal(result.data, ll.denoise(cells, strength=1.3))
    assert_allclose(result.data_to_world((10, 20)), source.data_to_world((10, 20)))
    for name in ("units", "axis_labels", "colormap", "contrast_limits", "gamma"):
        assert getattr(result, name) == getattr(source, name)
    assert_array_equal(ll.denoise(cells, **result.metadata["lowlight"]["settings"]), result.data)
    assert (plugin.as_stack(result).scale, plugin.as_stack(result).units) == ((0.2, 0.3), ("um", "um"))


@pytest.mark.parametrize(
    ("shape", "keywords", "axes"),
    [
        ((5, 8, 8), {}, "QYX"),
        ((8, 8, 3), {"rgb": True}, "YXS"),
        ((8, 8, 3), {"rgb": False}, "QYX"),
        ((2, 5, 8, 8), {"axis_labels": ("time", "z", "y", "x")}, "TZYX"),
        ((2, 5, 8, 8), {"axis_labels": ("well", "Channel", "a", "b")}, "QCYX"),
        ((5, 8, 8), {"metadata": {"axes": "TYX"}}, "TYX"),
        ((8, 8), {"metadata": {"axes": "ZYX"}}, "YX"),
        ((5, 8, 8), {"axis_labels": ("z", "z", "x")}, "QYX"),
    ],
)
def test_axes_are_derived_from_layer_labels_and_metadata(viewer_model, shape, keywords, axes):
    assert plugin.as_stack(viewer_model.add_image(np.zeros(shape, np.uint8), **keywords)).axes == axes


@pytest.mark.parametrize("axes", ["YXS", "CYX", "TCZYX"])
def test_denoise_supports_rgb_channels_and_five_dimensions(viewer_model, cells, axes):
    shape = [{"Y": 48, "X": 56, "S": 3}.get(axis, 2) for axis in axes]
    expected_photons = np.expand_dims(
        cells[:48, :56] - 80.0, [dim for dim, axis in enumerate(axes) if axis not in "YX"]
    )
    pixels = np.random.default_rng(0).poisson(np.broadcast_to(expected_photons, shape)).astype(np.uint8)
    source = viewer_model.add_image(pixels, rgb="S" in axes)
    result = plugin.denoise(viewer_model, source, axes=axes, noise=PHOTON_COUNTING_NOISE)
    assert result.rgb == source.rgb
    assert_array_equal(result.data, ll.denoise(pixels, PHOTON_COUNTING_NOISE, axes))


def test_multiscale_layer_is_restored_at_full_resolution(viewer_model, cells):
    result = plugin.denoise(viewer_model, viewer_model.add_image([cells, cells[::2, ::2]], multiscale=True))
    assert_array_equal(result.data, ll.denoise(cells))


@pytest.mark.parametrize("multiscale", [False, True])
def test_coarse_levels_are_binned_from_input(viewer_model, monkeypatch, multiscale):
    for module, name, value in [
        (pyramid, "MAX_SINGLE_SCALE_PIXELS", 10**4),
        (pyramid, "_LEVEL_TILE_SIDE", 64),
        (results, "MAX_EAGER_VOXELS", 10**4),
    ]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr("lowlight.plugin.result_layers._MAX_INITIAL_VOXELS", 32**2)
    pixels, tile_shapes = np.random.default_rng(0).poisson(30, (256, 250)), []
    binned = pixels[:, :248].reshape(64, 4, 62, 4).mean(axis=(1, 3))

    def record_tile_shape(tile):
        tile_shapes.append(tile.shape)
        return tile

    source = viewer_model.add_image([pixels, binned] if multiscale else pixels)
    result = plugin.denoise(
        viewer_model, source, noise=PHOTON_COUNTING_NOISE, method=record_tile_shape, chunks=32
    )
    assert_allclose(np.asarray(result.data[-1]), binned, rtol=1e-6)
    assert 0 < len(tile_shapes) <= 4
    assert_array_equal(
        np.asarray(result.data[0]),
        ll.denoise(pixels, PHOTON_COUNTING_NOISE, method=record_tile_shape, chunks=32),
    )


def test_lazy_result_computes_visible_tile_and_prefetches_neighbours(viewer_model, movie, join_threads):
    thread_names = []

    def blend_with_mean(tile):
        thread_names.append(threading.current_thread().name)
        return (tile + tile.mean()) / 2

    source = viewer_model.add_image(movie, metadata={"axes": "TYX"})
    viewer_model.dims.set_current_step(0, 1000)
    result = plugin.denoise(viewer_model, source, noise=PHOTON_COUNTING_NOISE, method=blend_with_mean)
    join_threads()
    assert isinstance(result.data, da.Array)
    assert len(thread_names) == 3  # the visible block and its two neighbours

    depth = result.data.chunksize[0]
    viewer_model.dims.set_current_step(0, 1000 + depth)
    join_threads()
    assert thread_names[3:] == ["lowlight-prefetch"]
    expected = ll.denoise(movie, PHOTON_COUNTING_NOISE, "TYX", blend_with_mean)
    for plane in (0, 1000, 1999):
        assert_array_equal(result.data[plane].compute(), expected[plane].compute())


def test_current_slice_converts_world_units(viewer_model):
    viewer_model.add_image(np.zeros((10, 8, 8)), scale=(1000, 100, 100), units=("nm",) * 3)
    layer = viewer_model.add_image(np.zeros((10, 8, 8)), scale=(1, 0.1, 0.1), units=("um",) * 3)
    viewer_model.dims.set_current_step(0, 7)
    assert viewport.get_current_slice(viewer_model, layer)[0] == slice(7, 8)


def test_tile_cache_is_bounded_and_computes_tile_once(monkeypatch):
    monkeypatch.setattr(tile_cache, "_CACHE_BYTES", 4 * 4 * 16)
    pixels, computed_indices = np.arange(160, dtype=np.float32).reshape(10, 4, 4), []
    cache = tile_cache.TileCache(
        lambda window, _: computed_indices.append(window[0].start) or pixels[window].copy(),
        (10, 4, 4),
        (1, 4, 4),
    )
    array = cache.to_dask()
    assert_array_equal(da.stack([array[3] + offset for offset in range(8)]).compute()[0], pixels[3])
    assert computed_indices == [3]
    assert_array_equal(cache[2:9, 1:3, 0:4], pixels[2:9, 1:3])
    assert [index for index in range(10) if cache.has_window(np.s_[index : index + 1, :, :])] == [5, 6, 7, 8]


def test_tile_cache_grows_to_fit_view_and_keeps_cached_tiles(monkeypatch):
    monkeypatch.setattr(tile_cache, "_CACHE_BYTES", 1)
    pixels = np.arange(160, dtype=np.float32).reshape(10, 4, 4)
    cache = tile_cache.TileCache(lambda window, _: pixels[window].copy(), pixels.shape, (1, 4, 4))
    assert_array_equal(cache[9:10, :, :], pixels[9:10])
    cache.compute_tiles(np.s_[0:3, :, :], lambda fraction: None)
    assert cache.has_window(np.s_[0:3, :, :]) and cache.has_window(np.s_[9:10, :, :])


def test_large_volume_is_retiled_into_thin_tiles(viewer_model, monkeypatch):
    monkeypatch.setattr(results, "MAX_EAGER_VOXELS", 10**4)
    monkeypatch.setattr(results, "_VIEW_VOXEL_BUDGET", 4 * 32 * 32)
    pixels = np.random.default_rng(0).poisson(30, (120, 32, 32))
    result = plugin.denoise(
        viewer_model, viewer_model.add_image(pixels), axes="ZYX", noise=PHOTON_COUNTING_NOISE
    )
    assert result.data.chunksize[0] < 40
    assert_array_equal(result.data.compute(), ll.denoise(pixels, **result.metadata["lowlight"]["settings"]))


@pytest.mark.parametrize("change", [{"ndisplay": 3}, {"order": (1, 0, 2)}])
def test_blocking_view_hides_lazy_layers(viewer_model, movie, read_frame_indices, monkeypatch, change):
    monkeypatch.setattr(viewport, "MAX_RESTORED_VOXELS", 10**6)
    monkeypatch.setattr(viewport, "MAX_LOADED_VOXELS", 10**4)
    source = viewer_model.add_image(movie, metadata={"axes": "TYX"})
    result = plugin.denoise(viewer_model, source, noise=PHOTON_COUNTING_NOISE, method=lambda tile: tile)
    ((name, value),) = change.items()
    original_value = getattr(viewer_model.dims, name)
    read_frame_indices.clear()
    setattr(viewer_model.dims, name, value)
    assert not source.visible and not result.visible
    setattr(viewer_model.dims, name, original_value)
    assert source.visible and result.visible
    assert len(set(read_frame_indices)) < 400


@pytest.mark.parametrize("is_lazy", [False, True])
def test_residual_has_zero_mean_and_unit_variance(viewer_model, cells, is_lazy):
    plugin.denoise(
        viewer_model, viewer_model.add_image(da.from_array(cells) if is_lazy else cells), residual=True
    )
    residual = np.asarray(viewer_model.layers[-1].data)
    assert abs(residual.mean()) < 0.05 and 0.8 < residual.std() < 1.1


def test_noise_estimate_is_stored_used_and_not_inherited(viewer_model, cells):
    source = viewer_model.add_image(cells)
    fit = plugin.estimate_noise(viewer_model, source, offset=100)
    assert source.metadata["noise_models"] == fit.models == ll.estimate_noise(cells, offset=100).models
    source.metadata["noise_models"] = [samples.CAMERA]
    result = plugin.denoise(viewer_model, source)
    assert_array_equal(result.data, ll.denoise(cells, samples.CAMERA))
    assert "noise_models" not in result.metadata
    assert_array_equal(plugin.denoise(viewer_model, source, noise=None).data, ll.denoise(cells))


@pytest.mark.parametrize("shape_type", ["rectangle", "ellipse", "polygon"])
def test_region_restricts_estimate_in_every_plane(viewer_model, shape_type):
    expected_photons = np.linspace(5, 200, 160)[:, None] + np.zeros((3, 160, 320))
    gain = np.where(np.arange(320) < 160, 2, 8)
    source = viewer_model.add_image(
        gain * np.random.default_rng(0).poisson(expected_photons), scale=(1, 2, 2), translate=(0, 0, 50)
    )
    corners = np.array([[0, 380], [0, 700], [320, 700], [320, 380]])
    shapes = viewer_model.add_shapes([corners], shape_type=shape_type)
    assert plugin.estimate_noise(viewer_model, source, region=shapes).model.gain == pytest.approx(8, rel=0.1)
    shapes.translate = (0, 5000)
    with pytest.raises(ValueError, match="outside the image"):
        plugin.estimate_noise(viewer_model, source, region=shapes)


def test_estimate_excludes_pixels_outside_polygon(viewer_model):
    rows, columns = np.mgrid[:256, :256]
    counts = np.random.default_rng(0).poisson(5 + rows)
    source = viewer_model.add_image(np.where(columns <= rows, 2, 9) * counts)
    shapes = viewer_model.add_shapes([[[4, 0], [255, 0], [255, 251]]], shape_type="polygon")
    assert plugin.estimate_noise(viewer_model, source, region=shapes).model.gain == pytest.approx(2, rel=0.1)


def test_3d_psf_infers_z_for_unnamed_axis(viewer_model):
    pixels, psf = np.random.default_rng(0).poisson(30, (8, 32, 32)), ll.psf.gaussian((1, 1, 1))
    options = {"noise": PHOTON_COUNTING_NOISE, "method": "richardson_lucy", "iterations": 3}
    result = plugin.deconvolve(viewer_model, viewer_model.add_image(pixels), psf, **options)
    assert result.metadata["axes"] == "ZYX"
    assert_array_equal(result.data, ll.deconvolve(pixels, psf, **options))


def test_widefield_psf_name_infers_z_for_unnamed_axis(viewer_model):
    pixels = np.random.default_rng(0).poisson(30, (8, 32, 32))
    optics = {"na": 1.2, "emission": [0.52], "immersion_index": 1.33}
    source = viewer_model.add_image(
        pixels, scale=(0.3, 0.1, 0.1), units=("um",) * 3, metadata={"optics": optics}
    )
    options = {"noise": PHOTON_COUNTING_NOISE, "method": "richardson_lucy", "iterations": 1}
    assert plugin.deconvolve(viewer_model, source, "widefield", **options).metadata["axes"] == "ZYX"


def test_user_axes_disable_z_inference(viewer_model):
    source = viewer_model.add_image(np.random.default_rng(0).poisson(30, (8, 32, 32)))
    with pytest.raises(ValueError, match="Z"):
        plugin.deconvolve(
            viewer_model, source, ll.psf.gaussian((1, 1, 1)), noise=PHOTON_COUNTING_NOISE, axes="RYX"
        )


def test_deconvolved_layer_has_own_contrast_limits_inside_its_slider(viewer_model):
    scene = np.full((48, 48), 5.0)
    scene[8::16, 8::16] = 3000
    psf = ll.psf.gaussian(2)
    source = viewer_model.add_image(ll.simulate(scene, PHOTON_COUNTING_NOISE, psf))
    result = plugin.deconvolve(viewer_model, source, psf, noise=PHOTON_COUNTING_NOISE)
    assert result.contrast_limits[1] > 2 * source.contrast_limits[1]
    assert np.mean(result.data > result.contrast_limits[1]) < 0.005
    assert result.contrast_limits_range[1] >= result.data.max()


@pytest.mark.parametrize("is_lazy", [False, True])
def test_channels_are_restored_as_one_image_with_their_errors(viewer_model, two_channel_stack, is_lazy):
    pixels = two_channel_stack.data[0]
    layers = viewer_model.add_image(da.from_array(pixels) if is_lazy else pixels, channel_axis=0)
    mask = viewer_model.add_labels(np.eye(48, 56, dtype=np.uint8))
    results, errors = plugin.denoise(viewer_model, layers, mask=mask, return_std=True, residual=True)
    expected, expected_std = ll.denoise(pixels, axes="CYX", mask=mask.data, return_std=True)
    assert_array_equal([layer.data for layer in results], expected)
    assert_array_equal([layer.data for layer in errors], expected_std)
    assert all(0.7 < np.nanstd(np.asarray(layer.data)) < 1.1 for layer in viewer_model.layers[-2:])
    assert [layer for layer in viewer_model.layers if layer.visible] == [mask, *results]
    assert plugin.get_channels(viewer_model, results[1]) == results
    assert plugin.as_stack(results).metadata["lowlight"]["settings"]["axes"] == "CYX"


def test_composite_from_another_reader_is_one_image(viewer_model, two_channel_stack):
    with layer_source(path="embryo.lsm", reader_plugin="other"):
        layers = viewer_model.add_image(two_channel_stack.data, channel_axis=1)
    viewer_model.add_image(two_channel_stack.data[:, 0], blending="additive")
    assert plugin.get_channels(viewer_model, layers[0]) == layers


def test_channel_without_stored_noise_model_gets_an_estimate(viewer_model, two_channel_stack):
    layers = viewer_model.add_image(two_channel_stack.data[0], channel_axis=0)
    layers[0].metadata["noise_models"] = [PHOTON_COUNTING_NOISE]
    models = plugin.denoise(viewer_model, layers)[0].metadata["lowlight"]["settings"]["noise"]
    assert [model["gain"] for model in models] == [1, ll.estimate_noise(layers[1].data).model.gain]


def test_channels_of_different_shapes_raise_value_error(viewer_model):
    layers = [viewer_model.add_image(np.ones((size, 8))) for size in (8, 9)]
    with pytest.raises(ValueError, match="one shape"):
        plugin.denoise(viewer_model, layers)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_defects_layer_marks_the_replaced_pixel(viewer_model, is_lazy):
    frame = np.random.default_rng(0).poisson(20, (64, 64))
    frame[40, 50] = 900
    source = viewer_model.add_image(da.from_array(frame) if is_lazy else frame, translate=(3, 4))
    plugin.denoise(viewer_model, source, show_defects=True)
    labels = viewer_model.layers[-1]
    assert np.argwhere(np.asarray(labels.data) == 1).tolist() == [[40, 50]]
    assert_array_equal(labels.translate, source.translate)


def test_varying_psf_gives_a_psf_layer_and_an_aligned_fwhm_map(viewer_model):
    field = ll.psf.PSFField([[ll.psf.gaussian(sigma, shape=13) for sigma in (1, 2)]], [[0], [0, 127]])
    source = viewer_model.add_image(np.random.default_rng(0).poisson(30, (32, 128)), translate=(10, 20))
    options = {"noise": PHOTON_COUNTING_NOISE, "method": "richardson_lucy", "iterations": 1}
    plugin.deconvolve(viewer_model, source, field, show_psf=True, **options)
    psf, fwhm_map = viewer_model.layers[-2:]
    assert_allclose(psf.data, field.mean_kernel[0])
    assert_allclose(fwhm_map.data[5, [0, -1]], [2.355, 4.71], rtol=0.03)
    assert_allclose(fwhm_map.data_to_world((-0.5, 63.5)), source.data_to_world((-0.5, 127.5)))


@pytest.mark.parametrize("axes", ["TCYX", "CYX"])
def test_calibration_axes_describe_darks_and_flats(viewer_model, axes):
    gains = np.array([1, 3])[:, None, None]
    rng = np.random.default_rng(0)
    darks, flats = (
        gains * rng.poisson(level, (6, 2, 32, 32)) + rng.normal(100, 2, (6, 2, 32, 32)) for level in (0, 300)
    )
    layer = viewer_model.add_image(flats[0], rgb=False)
    fit = plugin.calibrate(viewer_model, layer, darks, viewer_model.add_image(flats), axes)
    assert [model.gain for model in fit.models] == pytest.approx([1, 3], rel=0.1)


def test_simulation_matches_api_and_stores_noise_model(viewer_model, cells):
    result = plugin.simulate(viewer_model, viewer_model.add_image(cells), samples.CAMERA, peak=30, seed=4)
    assert_array_equal(result.data, ll.simulate(cells, samples.CAMERA, peak=30, seed=4))
    assert result.metadata["noise_models"] == [samples.CAMERA]


@pytest.mark.parametrize("layer", ["missing", np.ones((8, 8))])
def test_non_image_layer_raises_value_error(viewer_model, layer):
    with pytest.raises(ValueError, match="Image layer"):
        plugin.denoise(viewer_model, layer)


def test_scripts_import_no_qt_and_widgets_import_no_kernels():
    code = """
import sys, lowlight.plugin
assert "qtpy.QtWidgets" not in sys.modules
from lowlight.plugin.widgets import batch, deconvolve, denoise, estimate, simulate
assert not {"lowlight.kernels.jit", "matplotlib", "astropy", "zarr"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
