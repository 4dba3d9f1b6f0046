import bz2

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from astropy.wcs.utils import proj_plane_pixel_scales
from numpy.testing import assert_allclose, assert_array_equal

from lowlight import LowlightWarning, Stack, formats
from lowlight.formats import limits
from lowlight.formats.row_order import is_bottom_up
from lowlight.formats.variance_reading import read_variance_maps

IMAGE = np.random.default_rng(0).normal(100, 10, (16, 20)).astype(np.float32)
SKY_CARDS = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 10.0, "CRVAL2": 20.0}
CD_CARDS = {"CD1_1": -1 / 3600, "CD2_2": 1 / 3600}


def create_extension(name, value=IMAGE, cards=(), version=None):
    pixels = np.broadcast_to(value, IMAGE.shape).copy()
    return fits.ImageHDU(pixels, fits.Header(dict(cards)), name=name, ver=version)


@pytest.fixture
def write_hdus(tmp_path):
    def write_file(*extensions, cards=(), name="in.fits"):
        fits.HDUList([fits.PrimaryHDU(header=fits.Header(dict(cards))), *extensions]).writeto(tmp_path / name)
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    ("name", "cards", "value"),
    [
        *((name, {}, 0.25) for name in ("WHT", "WGT", "WEIGHT", "INVVAR", "IVAR")),
        *((name, {}, 2.0) for name in ("ERR", "RMS", "ERRS", "NOISE", "FLUX_ERR")),
        *((name, {}, 4.0) for name in ("VAR", "STAT", "VAR_POISSON")),
        ("UNCERT", {"UTYPE": "InverseVariance"}, 0.25),
        ("ERROR", {"HDUCLAS2": "ERROR", "HDUCLAS3": "INVRMSE"}, 0.5),
    ],
)
def test_uncertainty_extension_is_converted_to_a_variance(write_hdus, name, cards, value):
    path = write_hdus(create_extension("SCI"), create_extension(name, value, cards))
    assert_allclose([formats.read_variance(path), formats.read_variance(path, name=name)], 4)
    assert len(formats.read_all(path)) == 1


@pytest.mark.parametrize(
    ("name", "cards", "value"),
    [("a.weight.fits", {}, 0.25), ("a_drz_rms.fits", {}, 2.0), ("a.fits", {"IMTYPE": "invvar"}, 0.25)],
)
def test_uncertainty_file_follows_its_name_or_header(tmp_path, name, cards, value):
    fits.writeto(tmp_path / name, np.full((4, 4), value), fits.Header(cards))
    assert_allclose([formats.read_variance(tmp_path / name), read_variance_maps(tmp_path / name)[0][0]], 4)


def test_zero_weight_and_negative_error_are_not_finite_variances(write_hdus):
    path = write_hdus(create_extension("SCI"), create_extension("WHT", 0.0), create_extension("RMS", -1.0))
    assert not np.isfinite([formats.read_variance(path, name=name) for name in ("WHT", "RMS")]).any()


@pytest.mark.parametrize(
    "names",
    [("CHIP1.DATA", "CHIP1.ERR", "CHIP2.DATA", "CHIP2.ERR"), ("S1", "ERR", "N4", "ERR"), ("SCI", "ERR") * 2],
)
def test_error_belongs_to_its_own_detector(write_hdus, names):
    path = write_hdus(*map(create_extension, names, (IMAGE, 1.0, IMAGE, 3.0), strict=True))
    assert_allclose(formats.read_variance(path, 2, "ERR"), 9)


def test_error_of_another_version_is_not_substituted(write_hdus):
    path = write_hdus(
        *(create_extension(name, version=n) for name, n in (("SCI", 1), ("ERR", 1), ("SCI", 2)))
    )
    with pytest.raises(ValueError, match="no ERR for that image"):
        formats.read_variance(path, "SCI,2", "ERR")


@pytest.mark.parametrize(
    ("names", "expected_names"),
    [(("SCI", "CON", "AREA", "CUSTOM"), ["SCI"]), (("CCD1", "CCD2", "EXPMAP"), ["CCD1", "CCD2"])],
)
def test_ancillary_images_are_not_science_images(write_hdus, names, expected_names):
    stacks = formats.read_all(write_hdus(*map(create_extension, names)))
    assert [stack.metadata["image_name"] for stack in stacks] == expected_names


@pytest.mark.parametrize(
    ("name", "primary_cards", "cards", "flags", "expected_values"),
    [
        ("DQ", {}, {}, None, [1, 2, 4, 32, 64, 512]),
        ("MASK", {"TELESCOP": "JWST"}, {}, None, [1, 2, 4, 32, 64, 512]),
        ("DQ", {"TELESCOP": "JWST"}, {"INHERIT": False}, None, [1, 512]),
        ("DQ", {"TELESCOP": "JWST"}, {}, "do_not_use, SATURATED", [1, 2]),
        ("DQ", {"TELESCOP": "JWST"}, {}, "all", [1, 2, 4, 32, 64, 512]),
        ("DQ", {"TELESCOP": "HST", "INSTRUME": "ACS"}, {}, None, [1, 2, 4, 32, 512]),
        ("DQ", {"TELESCOP": "HST", "INSTRUME": "STIS"}, {"SDQFLAGS": 36}, None, [4, 32]),
        ("MASK", {}, {"MP_BAD": 0, "MP_SAT": 1, "HIERARCH MP_DETECTED": 5}, None, [1, 2, 4, 64, 512]),
        ("QUAL", {}, {"HDUCLAS3": "MASKONE"}, None, [0]),
        ("DQ", {}, {}, "~4+64", [1, 2, 32, 512]),
        ("DQ", {}, {}, "0x6", [2, 4]),
        ("DQ", {}, {}, "none", []),
    ],
)
def test_flags_follow_the_mission_or_the_argument(
    write_hdus, name, primary_cards, cards, flags, expected_values
):
    values = np.resize(np.array([0, 1, 2, 4, 32, 64, 512], np.int16), IMAGE.shape)
    path = write_hdus(create_extension("SCI"), create_extension(name, values, cards), cards=primary_cards)
    assert_array_equal(np.isnan(formats.read(path, flags=flags).data), np.isin(values, expected_values))


def test_unknown_flag_name_raises_with_the_valid_names(write_hdus):
    path = write_hdus(create_extension("SCI"), create_extension("DQ", 0), cards={"TELESCOP": "JWST"})
    with pytest.raises(ValueError, match=r"JUMP_DET.*not 'JUMP'"):
        formats.read(path, flags="JUMP")


@pytest.mark.parametrize(
    ("cards", "expected_step"), [({"INHERIT": True}, 1), ({"INHERIT": False}, None), ({}, None)]
)
def test_wcs_is_inherited_only_with_inherit(write_hdus, cards, expected_step):
    path = write_hdus(create_extension("SCI", cards=cards), cards=SKY_CARDS | CD_CARDS)
    assert formats.read(path).step("X") == (expected_step and pytest.approx(expected_step))


def test_pc_takes_precedence_over_cd_as_in_astropy(tmp_path):
    cards = SKY_CARDS | CD_CARDS | {"PC1_1": 1.0, "PC2_2": 1.0, "CDELT1": -2 / 3600, "CDELT2": 2 / 3600}
    fits.writeto(tmp_path / "in.fits", IMAGE, fits.Header(cards))
    formats.write(tmp_path / "out.fits", stack := formats.read(tmp_path / "in.fits"))
    header = fits.getheader(tmp_path / "out.fits")
    assert_allclose([stack.scale, 3600 * proj_plane_pixel_scales(WCS(header))], 2)
    assert "CD1_1" not in header


@pytest.mark.parametrize(
    ("cards", "expected_colour"), [({}, True), ({"CTYPE3": "RGB"}, True), ({"CTYPE3": "FREQ"}, False)]
)
def test_three_unlabelled_planes_are_channels(tmp_path, cards, expected_colour):
    fits.writeto(tmp_path / "in.fits", np.stack([IMAGE] * 3), fits.Header(cards))
    formats.write(tmp_path / "out.fits", formats.read(tmp_path / "in.fits"))
    assert [formats.read(tmp_path / name).axes == "CYX" for name in ("in.fits", "out.fits")] == [
        expected_colour
    ] * 2


def test_three_planes_of_a_written_volume_are_not_channels(tmp_path):
    formats.write(tmp_path / "out.fits", Stack(np.stack([IMAGE] * 3), "ZYX"))
    assert formats.read(tmp_path / "out.fits").axes == "ZYX"


@pytest.mark.parametrize(
    ("cards", "expected"), [({}, True), ({"ROWORDER": "BOTTOM-UP"}, True), ({"ROWORDER": "TOP-DOWN"}, False)]
)
def test_row_order_follows_the_header_and_never_moves_pixels(tmp_path, cards, expected):
    fits.writeto(tmp_path / "in.fits", IMAGE, fits.Header(cards))
    stack = formats.read(tmp_path / "in.fits")
    assert is_bottom_up(stack.metadata) == expected
    assert_array_equal(stack.data, IMAGE)


@pytest.mark.parametrize("hdu_class", [fits.ImageHDU, fits.CompImageHDU])
def test_changed_pixel_is_reported_by_the_checksum(tmp_path, hdu_class):
    fits.HDUList([fits.PrimaryHDU(), hdu_class(IMAGE)]).writeto(path := tmp_path / "in.fits", checksum=True)
    assert not formats.read(path).metadata["notes"]
    content = bytearray(path.read_bytes())
    content[-2880] ^= 1
    path.write_bytes(content)
    with pytest.warns(LowlightWarning, match="checksum"):
        formats.read(path)


def test_bzip2_is_read_within_the_size_limit(write_hdus, tmp_path, monkeypatch):
    (path := tmp_path / "in.fits.bz2").write_bytes(
        bz2.compress(write_hdus(create_extension("SCI")).read_bytes())
    )
    assert_array_equal(formats.read(path).data, IMAGE)
    monkeypatch.setattr(limits, "MAX_DECODED_BYTES", 1000)
    monkeypatch.setattr(limits, "MAX_COMPRESSION_RATIO", 1)
    with pytest.raises(ValueError, match="limit"):
        formats.read(path)


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [(("ZNAXIS1", "ZNAXIS2", "ZTILE1", "ZTILE2"), "decompresses to"), (("ZNAXIS2",), "16 of 100,000")],
)
def test_declared_tiles_are_validated_before_decompression(write_hdus, keywords, expected_message):
    path = write_hdus(fits.CompImageHDU(IMAGE))
    with fits.open(path, "update", disable_image_compression=True) as hdus:
        hdus[1].header.update(dict.fromkeys(keywords, 100_000))
    with pytest.raises(ValueError, match=expected_message):
        formats.read(path)
