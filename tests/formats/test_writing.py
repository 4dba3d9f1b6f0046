"""Outputs round-trip through `read`, and other libraries accept them."""

import dask
import dask.array as da
import numpy as np
import pytest
import tifffile
import yaozarrs
from astropy.io import fits
from astropy.wcs import WCS
from numpy.testing import assert_allclose, assert_array_equal

from lowlight import LowlightWarning, Stack, __version__, formats
from lowlight.core.provenance import create_record

OUTPUT_NAMES = ["out.ome.tif", "out.tif", "out.ome.zarr", "out.fits"]
parametrize_formats = pytest.mark.parametrize("name", OUTPUT_NAMES)
SPECIAL_CHARACTERS = '<a b="c">&\'  {0} µ\n\x00\x7f END &' * 9


def assert_valid_file(path):
    if path.suffix == ".zarr":
        yaozarrs.validate_zarr_store(path)
    elif path.suffix == ".fits":
        with fits.open(path) as hdus:
            hdus.verify("exception")
    else:
        assert tifffile.imread(path).size == formats.read(path).data.size


@parametrize_formats
@pytest.mark.parametrize("axes", ["YX", "CZYX", "IYXS", "XTY", "RTQCZYXS"])
def test_axes_scale_and_record_round_trip(tmp_path, name, axes):
    sizes = {"Y": 9, "X": 7, "S": 3, "Z": 4, "I": 1}
    pixels = np.random.default_rng(0).integers(0, 255, [sizes.get(axis, 2) for axis in axes], np.uint8)
    steps = {"X": (0.065, "um"), "Y": (0.13, "um"), "Z": (0.3, "um"), "T": (2.0, "s")}
    scale, units = zip(*(steps.get(axis, (1.0, "")) for axis in axes), strict=True)
    metadata = {"channel_names": [SPECIAL_CHARACTERS, "GFP"], "optics": {"na": 1.4, "emission": [0.46, 0.52]}}
    record = create_record("simulate", {"text": SPECIAL_CHARACTERS, "psf": np.arange(600.0)})
    stack = Stack(da.from_array(pixels, 5), axes, scale, units, metadata | {"lowlight": record})
    formats.write(tmp_path / name, stack)
    reloaded = formats.read(tmp_path / name)
    assert (reloaded.axes, reloaded.scale, reloaded.units) == (axes, scale, units)
    assert_array_equal(reloaded.data.compute(), pixels, strict=True)
    assert metadata.items() <= reloaded.metadata.items()
    assert reloaded.metadata["lowlight"]["settings"] == {"text": SPECIAL_CHARACTERS, "psf": list(range(600))}
    assert_valid_file(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@parametrize_formats
@pytest.mark.parametrize("dtype", ["?", "i1", ">i2", "u2", "u4", "i8", "u8", "f2", ">f4", "f8"])
def test_every_dtype_round_trips_losslessly(tmp_path, name, dtype):
    pixels = np.abs(np.arange(-60, 60).reshape(4, 5, 6) * 1.01).astype(dtype)
    formats.write(tmp_path / name, pixels)
    reloaded = formats.read(tmp_path / name)
    assert_array_equal(reloaded.data, pixels)
    assert reloaded.metadata["lowlight"]["version"] == __version__
    if name.endswith(".fits"):
        assert_array_equal(fits.getdata(tmp_path / name), pixels)


def test_integer_output_rounds_and_reports_clipped_and_missing_pixels(tmp_path):
    with pytest.warns(LowlightWarning) as caught:
        formats.write(tmp_path / "out.tif", np.array([[-3, 1.6, 65535.4, np.inf, np.nan]]), "uint16")
    assert tifffile.imread(tmp_path / "out.tif").tolist() == [[0, 2, 65535, 65535, 0]]
    assert [str(warning.message)[:9] for warning in caught] == ["2 of 5 pi", "1 missing"]
    with pytest.raises(ValueError, match="cannot hold"):
        formats.write(tmp_path / "large.tif", np.full((2, 2), 2**53 + 1))


def test_calibration_is_stored_in_native_metadata(tmp_path):
    stack = Stack(
        np.zeros((2, 5, 6, 7), "f4"), "CZYX", (1, 0.5, 0.25, 0.25), None, {"channel_names": ["a", "b"]}
    )
    for name in OUTPUT_NAMES[:2]:
        formats.write(tmp_path / name, stack)
    with tifffile.TiffFile(tmp_path / "out.tif") as tiff:
        assert (tiff.series[0].axes, tiff.pages[0].resolution) == ("ZCYX", (4, 4))
        assert (tiff.imagej_metadata["spacing"], tiff.imagej_metadata["unit"]) == (0.5, "um")
    pixels = tifffile.xml2dict(tifffile.tiffcomment(tmp_path / "out.ome.tif"))["OME"]["Image"]["Pixels"]
    assert (pixels["PhysicalSizeZ"], pixels["SizeZ"], pixels["Channel"][1]["Name"]) == (0.5, 5, "b")


@parametrize_formats
@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
def test_dask_chunk_is_computed_once_when_write_chunks_overlap_it(tmp_path, name, scheduler):
    pixels, calls, fractions = np.random.default_rng(0).random((3, 601, 40), np.float32), [], []

    def record_call(block, block_id=None):
        calls.append(block_id)
        return block

    array = da.from_array(pixels, (2, 250, 23)).map_blocks(record_call, meta=pixels[:0, :0, :0])
    with dask.config.set(scheduler=scheduler):
        formats.write(tmp_path / name, array[:, 7:, 2:], progress=fractions.append)
    assert sorted(calls) == list(np.ndindex(array.numblocks))
    assert fractions == sorted(fractions) and fractions[-1] == pytest.approx(1)
    assert_array_equal(formats.read(tmp_path / name).data, pixels[:, 7:, 2:])


@pytest.mark.parametrize("chunks", [None, (1031, 300)])
def test_pyramid_levels_are_means_of_valid_pixels(tmp_path, chunks):
    pixels = np.random.default_rng(0).random((1101, 1200), np.float32)
    pixels[0, 0] = np.nan
    formats.write(tmp_path / "out.zarr", da.from_array(pixels, chunks) if chunks else pixels)
    levels = formats.read_levels(tmp_path / "out.zarr")
    assert [level.shape for level in levels] == [(1101, 1200), (551, 600), (276, 300)]
    assert_array_equal(levels[0], pixels)
    padded = np.pad(pixels, ((0, 1), (0, 0)), constant_values=np.nan)
    assert_allclose(levels[1], np.nanmean(padded.reshape(551, 2, 600, 2), axis=(1, 3)), rtol=1e-5)
    assert_valid_file(tmp_path / "out.zarr")
    (tmp_path / "out.zarr/0/c/1/0").unlink()
    with pytest.raises(ValueError, match="truncated"):
        levels[0].compute()


def test_fits_keeps_header_and_wcs_and_drops_stale_cards(tmp_path):
    wcs = WCS(naxis=3)
    wcs.wcs.ctype, wcs.wcs.cdelt, wcs.wcs.crval = (
        ["RA---TAN", "DEC--TAN", "FREQ"],
        [-1e-4, 1e-4, 1],
        [10, 20, 1e9],
    )
    header = wcs.to_header() + fits.Header({"OBJECT": "M13", "DATAMAX": 9, "EXPTIME": 1234.5})
    fits.writeto(path := tmp_path / "in.fits", np.ones((2, 8, 9), np.uint16), header, checksum=True)
    path.write_bytes(path.read_bytes().replace(b"1234.5", b"12 4.x"))  # some cameras write invalid cards
    stack = formats.read(path)
    assert (stack.axes, stack.units[-1], stack.scale[-1]) == ("EYX", "arcsec", pytest.approx(0.36))
    metadata = stack.metadata | {"lowlight": create_record("denoise", {"strength": 1.5})}
    formats.write(tmp_path / "out.fits", Stack(stack.data / 2, stack.axes, metadata=metadata))
    assert_valid_file(tmp_path / "out.fits")
    output_header = fits.getheader(tmp_path / "out.fits")
    assert_allclose(WCS(output_header).pixel_to_world_values(3, 4, 1), wcs.pixel_to_world_values(3, 4, 1))
    assert output_header["OBJECT"] == "M13" and not {"BZERO", "DATAMAX"} & set(output_header)
    assert all(
        text in " ".join(output_header["HISTORY"]) for text in (__version__, "strength = 1.5", "faint")
    )
    with pytest.warns(LowlightWarning, match="WCS was left out"):
        formats.write(tmp_path / "crop.fits", Stack(stack.data[:, 3:], stack.axes, metadata=metadata))
    assert "CRVAL1" not in fits.getheader(tmp_path / "crop.fits")


def test_unrepairable_fits_card_is_kept_as_a_comment(tmp_path):
    header = "BAD*KEY = 1 / µ".ljust(80) + "OBJECT  = 'M13'".ljust(80)
    formats.write(
        path := tmp_path / "out.fits", Stack(np.ones((4, 5)), "YX", metadata={"fits_header": header})
    )
    assert_valid_file(path)
    assert list(fits.getheader(path)["COMMENT"]) == ["BAD*KEY = 1 / ?"]
    assert fits.getheader(path)["OBJECT"] == "M13"


@parametrize_formats
def test_masked_dask_array_is_written_with_nan(tmp_path, name):
    pixels = np.ma.masked_equal(np.arange(20, dtype=np.uint16).reshape(4, 5), 7)
    formats.write(tmp_path / name, da.from_array(pixels, 3))
    assert_array_equal(formats.read(tmp_path / name).data, pixels.astype(np.float32).filled(np.nan))


def test_write_does_not_modify_the_metadata_of_its_argument(tmp_path):
    formats.write(tmp_path / "out.tif", stack := Stack(np.ones((4, 5)), "YX"))
    assert stack.metadata == {}
