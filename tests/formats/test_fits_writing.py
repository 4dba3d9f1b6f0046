from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll
from lowlight import formats
from lowlight.core.provenance import create_record
from lowlight.formats.fits import compression

IMAGE = np.random.default_rng(0).normal(100, 10, (16, 20)).astype(np.float32)


def list_hdus(path):
    with fits.open(path) as hdus:
        return [f"{hdu.name},{hdu.ver}" for hdu in hdus[1:]]


def create_error_map(stack, value):
    record = create_record("denoise", {}) | {"quantity": "std"}
    return replace(
        stack, data=np.full(stack.data.shape, value), metadata=stack.metadata | {"lowlight": record}
    )


@pytest.fixture
def mosaic_path(tmp_path):
    hdus = [fits.PrimaryHDU(header=fits.Header({"OBJECT": "M13", "NEXTEND": 7}))]
    for version in (1, 2):
        pixels = {"SCI": IMAGE * version, "ERR": IMAGE / 10, "DQ": np.eye(16, 20, dtype=np.int16) * version}
        hdus += [fits.ImageHDU(data, name=name, ver=version) for name, data in pixels.items()]
    hdus.append(fits.BinTableHDU(np.array([(1.5,)], [("time", "f8")]), name="EVENTS"))
    fits.HDUList(hdus).writeto(tmp_path / "in.fits", checksum=True)
    return tmp_path / "in.fits"


@pytest.mark.parametrize("suffix", [".fits", ".fits.gz", ".fits.fz"])
def test_extensions_tables_and_checksums_are_preserved(mosaic_path, suffix):
    stacks = [replace(stack, data=stack.data + 1) for stack in formats.read_all(mosaic_path, flags=0)]
    formats.write_all(path := mosaic_path.with_name(f"out{suffix}"), stacks)
    assert list_hdus(path) == list_hdus(mosaic_path)
    with fits.open(path) as after, fits.open(mosaic_path) as before:
        assert after[0].header == before[0].header and "OBJECT" not in after["SCI", 2].header
        assert_array_equal(after["SCI", 2].data, 2 * IMAGE + 1)
        for key in (("DQ", 2), "EVENTS"):
            assert_array_equal(after[key].data, before[key].data)
    with fits.open(path, disable_image_compression=True) as hdus:
        assert {(hdu.verify_checksum(), hdu.verify_datasum()) for hdu in hdus} == {(1, 1)}


def test_subset_omits_the_flags_and_errors_of_other_images(mosaic_path):
    stack = formats.read_all(mosaic_path, flags=0)[1]
    formats.write_all(
        path := mosaic_path.with_name("out.fits"), [stack, create_error_map(stack, 0.5)], "uint16"
    )
    assert list_hdus(path) == ["SCI,2", "ERR,2", "DQ,2", "EVENTS,1"]
    assert_array_equal(fits.getdata(path, "ERR", 2), 0.5)
    with fits.open(path) as hdus:
        assert (hdus[0].header["NEXTEND"], hdus[0].verify_checksum()) == (4, 1)


def test_images_of_another_format_become_named_science_extensions(tmp_path):
    stacks = [ll.Stack(IMAGE + n, "YX", metadata={"image_name": f"Pos{n}"}) for n in range(2)]
    formats.write_all(path := tmp_path / "out.fits", [*stacks, create_error_map(stacks[1], 3.0)])
    assert list_hdus(path) == ["SCI,1", "SCI,2", "ERR,2"]
    assert [stack.metadata["image_name"] for stack in formats.read_all(path)] == ["Pos0", "Pos1"]
    assert_allclose(formats.read_variance(path, "SCI,2"), 9)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "float32", "float64"])
def test_tile_compression_is_lossless(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(compression, "_TILE_PIXELS", 100)  # the last tile of a plane is then partial
    pixels = np.stack([IMAGE, IMAGE[::-1]]).astype(dtype)
    if pixels.dtype.kind == "f":
        pixels[1, 2, 3] = np.nan
    formats.write(path := tmp_path / "out.fits.fz", ll.Stack(pixels, "TYX"))
    assert_array_equal(fits.getdata(path), pixels)
    stack = formats.read(path)
    assert_array_equal(stack.data.compute(), pixels, strict=True)
    assert stack.axes == "TYX" and fits.getheader(path, 1, disable_image_compression=True)["ZIMAGE"]


def write_cube(path, axis_types):
    wcs = WCS(naxis=3)
    wcs.wcs.ctype = axis_types
    wcs.wcs.cdelt = [1e6 if name == "FREQ" else 1e-4 for name in axis_types]
    wcs.wcs.crval = [1e9 if name == "FREQ" else 10 for name in axis_types]
    fits.writeto(path, np.ones((5, 6, 7), np.float32), wcs.to_header())
    return wcs


@pytest.mark.parametrize("axis_types", [["RA---TAN", "DEC--TAN", "FREQ"], ["FREQ", "RA---TAN", "DEC--TAN"]])
def test_plane_of_a_cube_keeps_only_its_celestial_wcs(tmp_path, axis_types):
    wcs = write_cube(tmp_path / "in.fits", axis_types)
    cube = formats.read(tmp_path / "in.fits")
    plane = np.take(cube.data, 3, cube.axes.index("E"))
    formats.write(tmp_path / "out.fits", ll.Stack(plane, "YX", metadata=cube.metadata))
    plane_wcs = WCS(fits.getheader(tmp_path / "out.fits"))
    assert plane_wcs.naxis == 2
    assert_allclose(plane_wcs.pixel_to_world_values(3, 4), wcs.celestial.pixel_to_world_values(3, 4), 1e-12)


def test_slab_of_a_cube_loses_only_its_spectral_wcs(tmp_path):
    write_cube(tmp_path / "in.fits", ["RA---TAN", "DEC--TAN", "FREQ"])
    cube = formats.read(tmp_path / "in.fits")
    with pytest.warns(ll.LowlightWarning, match="left out along E"):
        formats.write(tmp_path / "out.fits", replace(cube, data=cube.data[2:4]))
    header = fits.getheader(tmp_path / "out.fits")
    assert header["CRVAL1"] == 10 and "CRVAL3" not in header


def test_bunit_follows_the_transform_and_its_inverse(tmp_path):
    fits.writeto(tmp_path / "in.fits", IMAGE, fits.Header({"BUNIT": "electron"}))
    model = ll.NoiseModel(1)
    ll.write(tmp_path / "a.fits", ll.anscombe(ll.read(tmp_path / "in.fits"), model))
    ll.write(tmp_path / "b.fits", ll.inverse_anscombe(ll.read(tmp_path / "a.fits"), model))
    ll.write(tmp_path / "c.fits", ll.simulate(ll.read(tmp_path / "in.fits"), ll.NoiseModel(2)))
    assert [fits.getheader(tmp_path / f"{name}.fits").get("BUNIT") for name in "abc"] == [
        None,
        "electron",
        "adu",
    ]


def test_image_from_a_tiff_states_its_row_order(tmp_path):
    ll.write(tmp_path / "in.tif", IMAGE)
    ll.write(tmp_path / "out.fits", ll.read(tmp_path / "in.tif"))
    assert fits.getval(tmp_path / "out.fits", "ROWORDER") == "TOP-DOWN"
