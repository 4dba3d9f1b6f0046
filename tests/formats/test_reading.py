"""Files from other libraries are read correctly by window, or rejected with an error that names them."""

import gzip
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal

from lowlight import formats
from lowlight.core.dask_source import get_array_source
from lowlight.core.stack import Stack
from lowlight.formats.input_file import InputFile

VOLUME = np.random.default_rng(0).integers(0, 60000, (5, 70, 90), np.uint16)
RGB = np.random.default_rng(1).integers(0, 255, (2, 70, 90, 3), np.uint8)
GREYSCALE_OPTIONS = {"photometric": "minisblack"}
TIFF_VARIANTS = {
    "plain": (VOLUME, GREYSCALE_OPTIONS),
    "pages": (VOLUME, GREYSCALE_OPTIONS | {"metadata": None}),
    "big-endian": (VOLUME, GREYSCALE_OPTIONS | {"byteorder": ">", "bigtiff": True}),
    "strips": (VOLUME, GREYSCALE_OPTIONS | {"compression": "lzw", "predictor": True, "rowsperstrip": 16}),
    "tiles": (VOLUME, GREYSCALE_OPTIONS | {"compression": "zstd", "tile": (32, 48), "byteorder": ">"}),
    "volume-tiles": (VOLUME, GREYSCALE_OPTIONS | {"tile": (2, 32, 32), "volumetric": True}),
    "bits": (VOLUME > 30000, GREYSCALE_OPTIONS),
    "rgb": (RGB, {"photometric": "rgb"}),
    "jpeg": (RGB, {"photometric": "rgb", "compression": "jpeg", "tile": (32, 32)}),
    "planar": (
        np.moveaxis(RGB, 3, 1),
        {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"},
    ),
    "imagej": (VOLUME, {"imagej": True, "metadata": {"axes": "ZYX"}}),
    "imagej-one-directory": (VOLUME, {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}}),
    "ome": (VOLUME, {"ome": True, "metadata": {"axes": "ZYX"}}),
    "wide": (np.resize(VOLUME, (2, 5, 9000)), GREYSCALE_OPTIONS),
}


def assert_windows_match(path, expected):
    """Compare random windows, read from several threads after a pickle round trip."""
    source, rng = (
        pickle.loads(pickle.dumps(get_array_source(formats.read(path).data))),
        np.random.default_rng(2),
    )
    windows = [tuple(slice(*sorted(rng.choice(n + 1, 2, False))) for n in expected.shape) for _ in range(12)]
    windows.append((slice(None),) * expected.ndim)
    with ThreadPoolExecutor(3) as pool:
        for window, pixels in zip(windows, pool.map(source.__getitem__, windows), strict=True):
            assert pixels.dtype == expected.dtype.newbyteorder("=")
            assert_array_equal(pixels, expected[window])


def assert_truncation_is_reported(path):
    content, expected = path.read_bytes(), formats.read(path).data.compute()
    error_count = 0
    for size in [0, 5, *np.linspace(9, len(content) - 1, 12).astype(int), len(content) - 200]:
        path.write_bytes(content[:size])
        try:
            assert_array_equal(formats.read(path).data.compute(), expected)  # only padding is missing
        except ValueError as error:
            assert "truncated" in str(error) and path.name in str(error) and "\n" not in str(error)
            error_count += 1
    assert error_count >= 10


@pytest.mark.parametrize("kind", TIFF_VARIANTS)
def test_tiff_windows_match_and_truncation_is_reported(tmp_path, kind):
    path, (pixels, options) = tmp_path / "in.tif", TIFF_VARIANTS[kind]
    tifffile.imwrite(path, pixels, **options)
    assert_windows_match(path, tifffile.imread(path))
    assert_truncation_is_reported(path)


@pytest.mark.parametrize("kind", ["unsigned", "float", "scaled", "tiles", "gzip"])
def test_fits_windows_match_and_truncation_is_reported(tmp_path, kind):
    path = tmp_path / ("in.fits.gz" if kind == "gzip" else "in.fits")
    pixels = VOLUME / 7 if kind in ("float", "scaled") else VOLUME
    hdu = fits.CompImageHDU(pixels, tile_shape=(1, 16, 32)) if kind == "tiles" else fits.ImageHDU(pixels)
    if kind == "scaled":
        hdu.scale("int16", bscale=0.5, bzero=100)
        hdu.header["BLANK"] = int(hdu.data[0, 0, 0])
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(path)
    assert_windows_match(path, fits.getdata(path))
    assert_truncation_is_reported(path)


@pytest.mark.parametrize("name", ["in.png", "in.jpg"])
def test_png_and_jpeg_keep_bit_depth_and_truncation_is_reported(tmp_path, name):
    imagecodecs.imwrite(tmp_path / name, RGB[0] * np.uint16(257) if name == "in.png" else RGB[0])
    assert_windows_match(tmp_path / name, imagecodecs.imread(tmp_path / name))
    assert_truncation_is_reported(tmp_path / name)


@pytest.mark.parametrize("options", [{}, {"tile": (64, 64), "compression": "zlib"}])
def test_window_read_is_limited_to_its_rows_or_tiles(tmp_path, monkeypatch, options):
    tifffile.imwrite(tmp_path / "in.tif", np.resize(VOLUME, (2, 1024, 1024)), **GREYSCALE_OPTIONS, **options)
    source, sizes, read_into = (
        get_array_source(formats.read(tmp_path / "in.tif").data),
        [],
        InputFile.read_into,
    )

    def record_read(file, handle, offset, buffer):
        sizes.append(memoryview(buffer).nbytes)
        read_into(file, handle, offset, buffer)

    monkeypatch.setattr(InputFile, "read_into", record_read)
    source[1:2, 500:520, 500:520]
    assert 0 < sum(sizes) <= 20 * 2048


def test_replaced_file_raises_instead_of_using_stale_offsets(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", VOLUME[0])
    stale_array = formats.read(tmp_path / "in.tif").data
    tifffile.imwrite(tmp_path / "in.tif", VOLUME[1], description="a longer header")
    assert formats.read(tmp_path / "in.tif").data.name != stale_array.name
    with pytest.raises(ValueError, match="has changed"):
        stale_array.compute()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"resolution": (1e5, 1e5), "resolutionunit": "centimeter"}, 0.1),
        ({"imagej": True, "resolution": (1, 1), "metadata": {"unit": "inch"}}, None),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "\\u00B5m"}}, 0.25),
        ({"ome": True, "metadata": {"PhysicalSizeX": 65, "PhysicalSizeXUnit": "nm"}}, 0.065),
    ],
)
def test_pixel_size_is_in_micrometres_or_absent(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "in.tif", VOLUME[0], **options)
    assert formats.read(tmp_path / "in.tif").step("X") == pytest.approx(expected)


def write_ome_set(directory):
    """Write three planes to three files, with their metadata in a companion file."""
    ome_tag = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{}">'
    planes = ""
    for z in range(3):
        description = (
            ome_tag.format(z) + '<BinaryOnly MetadataFile="set.companion.ome" UUID="urn:uuid:9"/></OME>'
        )
        tifffile.imwrite(
            directory / f"z{z}.ome.tif", VOLUME[z], description=description, metadata=None, ome=False
        )
        planes += (
            f'<TiffData FirstZ="{z}" IFD="0"><UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        )
    (directory / "set.companion.ome").write_text(
        f'{ome_tag.format(9)}<Instrument><Objective ID="o" LensNA="1.4" Immersion="Oil"/></Instrument><Image>'
        '<Pixels DimensionOrder="XYZCT" Type="uint16" SizeX="90" SizeY="70" SizeZ="3" SizeC="1" SizeT="1">'
        f'<Channel Name="GFP" EmissionWavelength="500"/>{planes}</Pixels></Image></OME>'
    )


def test_ome_set_opens_from_any_file_and_is_never_overwritten(tmp_path):
    write_ome_set(tmp_path)
    for path in (tmp_path, tmp_path / "z1.ome.tif", tmp_path / "set.companion.ome", tmp_path / "*.tif"):
        stack = formats.read(path)
        assert_array_equal(stack.data, VOLUME[:3])
        assert (stack.axes, stack.metadata["channel_names"]) == ("ZYX", ["GFP"])
        assert stack.metadata["optics"] == {
            "na": 1.4,
            "immersion": "oil",
            "immersion_index": 1.515,
            "emission": [0.5],
        }
    assert_array_equal(formats.read(tmp_path / "z[12]*").data, VOLUME[1:3])
    with pytest.raises(ValueError, match="overwrite the input"):
        formats.write(tmp_path / "z2.ome.tif", stack, overwrite=True)
    (tmp_path / "z2.ome.tif").unlink()
    with pytest.raises(ValueError, match="1 of its 3 planes"):
        formats.read(tmp_path / "z0.ome.tif")


def test_any_file_of_an_ome_set_lists_the_whole_set(tmp_path):
    write_ome_set(tmp_path)
    for path in (paths := set(tmp_path.iterdir())):
        assert set(formats.list_input_files(path)) == paths


def test_subset_of_an_ome_set_with_inline_metadata_reads_only_its_own_planes(tmp_path):
    write_ome_set(tmp_path)
    xml = (companion_path := tmp_path / "set.companion.ome").read_text()
    companion_path.unlink()
    for z in range(3):
        description = xml.replace("urn:uuid:9", f"urn:uuid:{z}")
        tifffile.imwrite(
            tmp_path / f"z{z}.ome.tif", VOLUME[z], description=description, metadata=None, ome=False
        )
    assert formats.read(tmp_path).axes == "ZYX"
    assert_array_equal(formats.read(tmp_path / "z[12]*").data, VOLUME[1:3])


def test_directory_stacks_in_natural_order_and_reports_mismatched_file(tmp_path):
    for n, plane in zip((1, 2, 10, 11, 100), VOLUME, strict=True):
        tifffile.imwrite(tmp_path / f"plane{n}.tif", plane)
    (tmp_path / "._plane1.tif").write_bytes(b"resource fork")
    imagecodecs.imwrite(tmp_path / "preview.png", RGB[0])
    assert_windows_match(tmp_path, VOLUME)
    assert "preview.png" in formats.read(tmp_path).metadata["notes"][0]
    tifffile.imwrite(tmp_path / "plane5.tif", VOLUME[0, :9])
    with pytest.raises(ValueError, match=r"plane5\.tif .* do not stack"):
        formats.read(tmp_path)


def test_multiple_images_are_listed_and_selectable(tmp_path):
    path = tmp_path / "in.ome.tif"
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(VOLUME[0], metadata={"Name": "left"}, subifds=1)
        tiff.write(VOLUME[0, ::2, ::2], subfiletype=1)
        tiff.write(VOLUME[1, :30], metadata={"Name": "right"})
    assert [image.name for image in formats.contents(path)] == ["left", "right"]
    assert "right" in formats.read(path).metadata["notes"][0]
    assert_array_equal(formats.read(path, "right").data, VOLUME[1, :30])
    assert_array_equal(formats.read_levels(path, 0)[1], VOLUME[0, ::2, ::2])
    with pytest.raises(ValueError, match="no image 2; it holds 0: left"):
        formats.read(path, 2)


def test_fits_flags_and_errors_are_grouped_by_extension_version(tmp_path):
    hdus, flags = [fits.PrimaryHDU(header=fits.Header({"GAIN": 2.5}))], np.zeros((70, 90), np.int16)
    flags[3, 4], flags[5, 6] = 1, 4
    for version in (1, 2):
        extensions = {
            "SCI": VOLUME[version],
            "ERR": np.full((70, 90), 3.0 * version),
            "DQ": flags * (version - 1),
        }
        hdus += [fits.ImageHDU(pixels, name=name, ver=version) for name, pixels in extensions.items()]
    fits.HDUList(hdus).writeto(path := tmp_path / "in.fits")
    assert_array_equal(formats.read(path).data, VOLUME[1])
    stack = formats.read(path, "SCI,2")
    assert_array_equal(stack.data, np.where(flags, np.nan, VOLUME[2]))
    assert np.isnan(formats.read(path, "SCI,2", flags=1).data).sum().compute() == 1
    assert stack.metadata["header_gain"] == 2.5
    assert_allclose(formats.read_variance(path, "SCI,2", "err"), 36)
    formats.write(tmp_path / "out.fits", stack)
    assert len(fits.info(tmp_path / "out.fits", output=False)) == 1


def test_ome_zarr_0_4_provides_units_and_channel_names(tmp_path):
    group = zarr.create_group(path := tmp_path / "in.zarr", zarr_format=2)
    group.create_array("0", data=VOLUME.astype(">u2"), chunks=(2, 32, 32))
    axes = [
        {"name": "c", "type": "channel"},
        *({"name": n, "type": "space", "unit": "nanometer"} for n in "yx"),
    ]
    datasets = [{"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 50, 100]}]}]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": datasets}]
    group.attrs["omero"] = {"channels": [{"label": label} for label in "abcde"]}
    assert_windows_match(path, VOLUME)
    stack = formats.read(path)
    assert (stack.axes, stack.scale, stack.metadata["channel_names"]) == (
        "CYX",
        (1, 0.05, 0.1),
        list("abcde"),
    )
    shutil.rmtree(path)
    with pytest.raises(FileNotFoundError):
        stack.data.compute()


@pytest.mark.parametrize("name", ["./~a.tif", "~a.tif", "./~/a.tif"])
def test_tilde_in_a_file_name_is_literal(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "~").mkdir()
    formats.write(name, VOLUME)
    assert (tmp_path / name).exists()
    assert_array_equal(formats.read(name).data.compute(), VOLUME)


def test_file_without_an_image_raises_with_the_reason(tmp_path):
    fits.BinTableHDU(np.zeros(3, [("time", "f8")])).writeto(tmp_path / "events.fits")
    for name in ("notes.txt", "cells.czi", "fake.tif", "fake.fits.gz"):
        (tmp_path / name).write_bytes(gzip.compress(b"no pixels here"))
    for name, expected_message in {
        "events.fits": "holds no image, only a table",
        "notes.txt": "not in a known format",
        "cells.czi": "cannot be read",
        "fake.tif": "of another format",
        "fake.fits.gz": "of another format",
    }.items():
        with pytest.raises(ValueError, match=expected_message):
            formats.read(tmp_path / name)


def test_tiff_round_trip_imports_no_unneeded_library(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", VOLUME[0])
    script = (
        "import sys, lowlight as ll\n"
        "ll.write('a.tif', ll.read('in.tif', load=10**6)); assert 'dask' not in sys.modules\n"
        "ll.write('b.tif', ll.read('in.tif'))\n"
        "assert not {'zarr', 'astropy', 'distributed'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("axes", ["ZYX", "QYX"])
def test_dask_chunks_are_multiples_of_stored_chunks(tmp_path, axes):
    pixels = np.arange(200 * 64 * 64, dtype=np.uint32).reshape(200, 64, 64)
    formats.write(tmp_path / "a.ome.zarr", Stack(pixels, axes))
    stored_depth, array = (
        zarr.open(tmp_path / "a.ome.zarr/0").chunks[-3],
        formats.read(tmp_path / "a.ome.zarr").data,
    )
    assert stored_depth > 1
    assert array.chunksize[0] % stored_depth == 0
    assert_array_equal(array.compute(), pixels)
