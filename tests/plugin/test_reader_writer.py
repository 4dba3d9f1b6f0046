"""The reader, the writer and the samples, through the installed manifest."""

from dataclasses import replace
from fnmatch import fnmatch

import dask.array as da
import numpy as np
import pytest
from astropy.io import fits
from npe2 import PluginManifest
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll
from lowlight import formats, plugin, samples
from lowlight.plugin import layer_data, pyramid, reader_writer

PLUGIN = "napari-lowlight"


@pytest.fixture
def stack():
    pixels = np.random.default_rng(0).integers(0, 4000, (3, 2, 20, 24), dtype=np.uint16)
    metadata = {"channel_names": ["DAPI", "GFP"], "optics": {"na": 1.4, "emission": [0.46, 0.52]}}
    return ll.Stack(pixels, "ZCYX", (0.3, 1, 0.1, 0.1), ("um", "", "um", "um"), metadata)


def test_manifest_is_valid_and_lists_supported_suffixes():
    manifest = PluginManifest.from_distribution(PLUGIN)
    manifest.validate_imports()
    patterns = manifest.contributions.readers[0].filename_patterns
    unmatched_suffixes = {
        suffix
        for suffix in formats.READ_SUFFIXES
        if not any(fnmatch(f"a{suffix}", pattern) for pattern in patterns)
    }
    assert unmatched_suffixes == {".png", ".jpg", ".jpeg"}  # napari reads these equally well
    assert set(manifest.contributions.writers[0].filename_extensions) <= set(formats.WRITE_SUFFIXES)


@pytest.mark.parametrize("suffix", [".ome.tif", ".ome.zarr"])
def test_reader_returns_one_calibrated_layer_per_channel(viewer_model, stack, tmp_path, suffix):
    ll.write(tmp_path / f"cell 1.5{suffix}", stack)
    layers = viewer_model.open(tmp_path / f"cell 1.5{suffix}", plugin=PLUGIN)
    assert [layer.name for layer in layers] == ["cell 1.5 DAPI", "cell 1.5 GFP"]
    for channel, layer in enumerate(layers):
        assert_array_equal(layer.data, stack.data[:, channel])
        assert_allclose(layer.scale, (0.3, 0.1, 0.1))
        assert [str(unit) for unit in layer.units] == ["micrometer"] * 3
        assert layer.axis_labels == ("Z", "Y", "X")
        assert ll.psf.optics_of(plugin.as_stack(layer))["emission"] == [pytest.approx((0.46, 0.52)[channel])]


def test_writer_merges_layers_into_channels(viewer_model, stack, tmp_path):
    ll.write(tmp_path / "in.ome.tif", stack)
    viewer_model.open(tmp_path / "in.ome.tif", plugin=PLUGIN)
    viewer_model.layers.save(str(tmp_path / "out.ome.tif"), plugin=PLUGIN)
    saved = ll.read(tmp_path / "out.ome.tif")
    assert (saved.axes, saved.units) == (stack.axes, stack.units)
    assert_allclose(saved.scale, stack.scale)
    assert_allclose(saved.metadata["optics"]["emission"], [0.46, 0.52])
    assert_array_equal(saved.data, stack.data)


def test_position_affine_colours_and_ranges_survive_reading_and_saving(viewer_model, stack, tmp_path):
    matrix = [[0, -1, 5], [1, 0, 2], [0, 0, 1]]
    display = {"channel_colours": ["FF8000", "00FFFF"], "display_ranges": [[10, 3000], [500, 4500]]}
    geometry = {"position": {"Z": -3, "Y": 340, "X": 120}, "affine": {"axes": "YX", "matrix": matrix}}
    ll.write(tmp_path / "in.ome.tif", replace(stack, metadata=stack.metadata | display | geometry))
    first, second = viewer_model.open(tmp_path / "in.ome.tif", plugin=PLUGIN)
    assert_allclose(first.data_to_world((1, 10, 20)), (-2.7, 5 - 122, 2 + 341))
    assert_allclose(first.colormap.map(1)[0], (1, 128 / 255, 0, 1), atol=1e-6)
    assert (second.colormap.name, second.contrast_limits) == ("cyan", [500, 4500])

    second.colormap, second.contrast_limits = "magma", (600, 700)
    viewer_model.layers.save(str(tmp_path / "out.ome.tif"), plugin=PLUGIN)
    saved = ll.read(tmp_path / "out.ome.tif").metadata
    assert saved["position"] == geometry["position"] and saved["channel_names"] == ["DAPI", "GFP"]
    assert saved["channel_colours"][0] == "FF8000" and saved["display_ranges"] == [[10, 3000], [600, 700]]
    _, reopened = viewer_model.open(tmp_path / "out.ome.tif", plugin=PLUGIN)
    assert_allclose(reopened.data_to_world((1, 10, 20)), second.data_to_world((1, 10, 20)))
    assert_allclose(reopened.colormap.map(0.5), second.colormap.map(0.5), atol=0.01)


def test_rotation_shear_and_mirror_of_layer_are_saved_in_micrometres(viewer_model, tmp_path):
    layer = viewer_model.add_image(
        np.ones((6, 8), np.uint8), scale=(-200, 300), translate=(500, 700), rotate=30, shear=[0.2],
        affine=[[1, 0.1, 400], [0, 2, -300], [0, 0, 1]], units=("nm", "nm"),
    )  # fmt: skip
    layer.save(str(tmp_path / "out.ome.tif"), plugin=PLUGIN)
    (reopened,) = viewer_model.open(tmp_path / "out.ome.tif", plugin=PLUGIN)
    for point in [(0, 0), (5, 1), (2, 7)]:
        assert_allclose(1000 * np.array(reopened.data_to_world(point)), layer.data_to_world(point), rtol=1e-6)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"optics": {"emission": [0.461, 0.52, 0.67]}}, ["blue", "green", "magenta"]),
        ({"optics": {"excitation": [0.561, 0.405, None]}}, ["red", "blue", "green"]),
        ({"channel_names": ["Hoechst", "mCherry", "EGFP"]}, ["blue", "red", "green"]),
        (
            {"channel_names": ["DAPI", "", ""], "channel_colours": ["FFFFFF"] * 3},
            ["blue", "green", "magenta"],
        ),
        (
            {"channel_names": ["DAPI", "", ""], "channel_colours": ["FFFF00", None, "00FF00"]},
            ["yellow", "magenta", "green"],
        ),
        ({"optics": {"emission": [0.51, 0.52, 0.53]}}, ["green", "magenta", "cyan"]),
    ],
)
def test_channel_colour_comes_from_file_then_wavelength_then_dye(metadata, expected):
    layers = layer_data.create_channel_layers(ll.Stack(np.ones((3, 4, 4)), "CYX", metadata=metadata), "a")
    assert [properties["colormap"] for _, properties, _ in layers] == expected


def test_display_range_that_would_hide_the_pixels_is_ignored(stack):
    metadata = {"display_ranges": [[0, 65535], [0, 4095]]}
    layers = layer_data.create_channel_layers(replace(stack, metadata=metadata), "a")
    assert [round(properties["contrast_limits"][1], -2) for _, properties, _ in layers] == [4000, 4100]


def test_positions_of_one_file_are_separate_images_at_their_coordinates(viewer_model, stack, tmp_path):
    stacks = [replace(stack, metadata=stack.metadata | {"position": {"X": x, "Y": 5}}) for x in (10, 90)]
    formats.write_all(tmp_path / "plate.ome.tif", stacks)
    layers = viewer_model.open(tmp_path / "plate.ome.tif", plugin=PLUGIN)
    assert [(layer.translate[-1], layer.visible) for layer in layers] == [(10, True)] * 2 + [(90, False)] * 2
    assert plugin.get_channels(viewer_model, layers[3]) == layers[2:]


def test_top_down_fits_is_not_flipped(viewer_model, tmp_path):
    fits.writeto(tmp_path / "a.fits", np.ones((6, 8), np.float32), fits.Header({"ROWORDER": "TOP-DOWN"}))
    (layer,) = viewer_model.open(tmp_path / "a.fits", plugin=PLUGIN)
    assert layer.data_to_world((5, 0))[0] == 5


def test_writer_rejects_mismatched_shapes_and_input_path(viewer_model, stack, tmp_path):
    ll.write(tmp_path / "in.ome.tif", stack)
    first_layer, _ = viewer_model.open(tmp_path / "in.ome.tif", plugin=PLUGIN)
    other_layer = viewer_model.add_image(np.ones((4, 5)))
    with pytest.raises(ValueError, match="one shape"):
        reader_writer.write_layers(
            str(tmp_path / "out.tif"), [layer.as_layer_data_tuple() for layer in (first_layer, other_layer)]
        )
    with pytest.raises(ValueError, match="overwrite the input"):
        reader_writer.write_layers(str(tmp_path / "in.ome.tif"), [first_layer.as_layer_data_tuple()])


def test_fits_is_displayed_bottom_up_and_saved_unchanged(viewer_model, tmp_path):
    pixels = np.arange(40000, 40000 + 2 * 6 * 8, dtype=np.uint16).reshape(2, 6, 8)
    fits.writeto(tmp_path / "cube.fits", pixels, fits.Header({"OBJECT": "M13"}))
    (layer,) = viewer_model.open(tmp_path / "cube.fits", plugin=PLUGIN)
    assert_array_equal(layer.data, pixels)
    assert [layer.data_to_world((0, row, 0))[1] for row in (0, 5)] == [
        5,
        0,
    ]  # Canvas rows increase downwards.
    layer.save(str(tmp_path / "copy.fits"), plugin=PLUGIN)
    assert_array_equal(fits.getdata(tmp_path / "copy.fits"), pixels)
    assert "affine" not in ll.read(tmp_path / "copy.fits").metadata
    assert fits.getval(tmp_path / "copy.fits", "OBJECT") == "M13"


def test_reader_hides_variance_and_other_images(viewer_model, tmp_path):
    planes = [("SCI", 1, 5.0), ("ERR", 1, 3.0), ("SCI", 2, 7.0)]
    hdus = [fits.ImageHDU(np.full((6, 8), value), name=name, ver=version) for name, version, value in planes]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(tmp_path / "raw.fits")
    layers = viewer_model.open(tmp_path / "raw.fits", plugin=PLUGIN)
    assert [(layer.data[0, 0], layer.visible) for layer in layers] == [(5, True), (9, False), (7, False)]


def test_reader_adds_lazy_pyramid_to_large_plane(viewer_model, tmp_path, monkeypatch):
    monkeypatch.setattr(pyramid, "MAX_SINGLE_SCALE_PIXELS", 10**4)
    monkeypatch.setattr(pyramid, "_LEVEL_TILE_SIDE", 64)
    pixels = np.random.default_rng(0).integers(0, 99, (256, 128), dtype=np.uint8)
    ll.write(tmp_path / "map.tif", pixels)
    (layer,) = viewer_model.open(tmp_path / "map.tif", plugin=PLUGIN)
    assert layer.multiscale and isinstance(layer.data[0], da.Array)
    assert_allclose(layer.data[-1], pixels.reshape(64, 4, 32, 4).mean(axis=(1, 3)))


def test_sample_axis_becomes_rgb_layer(viewer_model):
    pixels = np.random.default_rng(0).integers(0, 255, (3, 20, 24), dtype=np.uint8)
    ((data, properties, _),) = layer_data.create_channel_layers(ll.Stack(pixels, "SYX"), "photo")
    layer = viewer_model.add_image(data, **properties)
    assert layer.rgb and plugin.as_stack(layer).axes == "YXS"
    assert_array_equal(layer.data[..., 1], pixels[1])


def test_reader_declines_directory_without_images(tmp_path):
    assert reader_writer.get_reader(str(tmp_path)) is None


@pytest.mark.parametrize(
    ("key", "expected_names"),
    [("cells", ["cells"]), ("volume", ["volume", "volume PSF"]), ("stars", ["stars", "stars PSF"])],
)
def test_sample_opens_with_expected_layers(viewer_model, key, expected_names):
    layers = viewer_model.open_sample(PLUGIN, key)
    assert [layer.name for layer in layers] == expected_names
    assert_array_equal(layers[0].data, getattr(samples, key)().data)


def test_movie_sample_is_lazy_and_100_gb(viewer_model):
    (layer,) = viewer_model.open_sample(PLUGIN, "movie")
    assert layer.data.nbytes >= 100e9
    assert_array_equal(layer.data[5].compute(), samples.movie().data[5].compute())
