"""The axes, values and calibration of each dialect of TIFF."""

import struct

import numpy as np
import pytest
import tifffile
from format_builders import get_steps, make_pixels, write_micromanager
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

from lowlight import formats
from lowlight.core.stack import Stack
from lowlight.formats.acquisition import INVERTED_GREY_LUT, create_ramp
from lowlight.formats.units import parse_step

PLANE = make_pixels(6, 9)


def write_pages(path, pages, descriptions, **options):
    with tifffile.TiffWriter(path) as writer:
        for page, description in zip(pages, descriptions, strict=True):
            writer.write(page, description=description, metadata=None, **options)


def number_pages(count):
    return np.arange(count, dtype=np.int16)[:, None, None] * np.ones((6, 9), np.int16)


PAGES = np.arange(24)
SCANIMAGE_CASES = {
    "3 stack": (
        "state.acq.",
        "numberOfChannelsSave=2;numberOfZSlices=4;numberOfFrames=3;zStepSize=-2;frameRate=4",
        "ZTC",
        PAGES.reshape(4, 3, 2),
        {"Z": 2, "T": 0.25},
    ),
    "3 averaged": (
        "state.acq.",
        "numberOfChannelsSave=2;numberOfZSlices=12;numberOfFrames=8;averaging=1",
        "ZC",
        PAGES.reshape(12, 2),
        {},
    ),
    "4 fast": (
        "scanimage.SI4.",
        "channelsSave=[1,2];stackNumSlices=3;fastZEnable=1;fastZNumDiscardFrames=1;scanFrameRate=8",
        "TZC",
        PAGES.reshape(3, 4, 2)[:, :3],
        {"T": 0.5},
    ),
    "5.0 movie": (
        "scanimage.SI5.",
        "channelsSave=[1,3,4];stackNumSlices=1;acqNumFrames=Inf;scanFramePeriod=0.1",
        "TC",
        PAGES.reshape(8, 3),
        {"T": 0.1},
    ),
    "5.1 stack": (
        "scanimage.SI.",
        "hStackManager.numSlices=6;hStackManager.framesPerSlice=8;hScan2D.logAverageFactor=2",
        "ZT",
        PAGES.reshape(6, 4),
        {},
    ),
    "2016 fast": (
        "SI.",
        "hStackManager.numSlices=4;hFastZ.enable=true;hFastZ.numFramesPerVolume=6;"
        "hStackManager.zs=[0 5 10 15]",
        "TZ",
        PAGES.reshape(4, 6)[:, :4],
        {"Z": 5},
    ),
    "2020 no stack": (
        "SI.",
        "hStackManager.enable=false;hStackManager.numSlices=4;hStackManager.framesPerSlice=6;"
        "hRoiManager.imagingFovUm=[-9,-3|9,-3|9,3|-9,3]",
        "T",
        PAGES,
        {"Y": 1, "X": 2},
    ),
    "2020 repeats": (
        "SI.",
        "hStackManager.enable=true;hStackManager.stackMode='slow';hStackManager.numSlices=9;"
        "hStackManager.actualNumSlices=3;hStackManager.framesPerSlice=2",
        "TZR",
        PAGES.reshape(4, 3, 2),
        {},
    ),
    "2020 split file": (
        "SI.",
        "hStackManager.stackMode='fast';hStackManager.numSlices=5;hScan2D.logFramesPerFile=24;"
        "frameNumbers=25",
        "TZ",
        PAGES[1:21].reshape(4, 5),
        {},
    ),
}


@pytest.mark.parametrize("case", SCANIMAGE_CASES)
def test_scanimage_pages_are_deinterleaved(tmp_path, case):
    prefix, fields, axes, expected_pages, expected_steps = SCANIMAGE_CASES[case]
    text = "\r".join(prefix + field.replace("|", ";") for field in fields.split(";"))
    write_pages(
        path := tmp_path / "a.tif", number_pages(24), [text] * 24, software=text if prefix == "SI." else None
    )
    stack = formats.read(path)
    assert (stack.axes, get_steps(stack)) == (axes + "YX", expected_steps)
    assert_array_equal(stack.data[..., 0, 0].compute(), expected_pages)
    assert bool(stack.metadata["notes"]) == ("split" in case)


def describe_metaseries_plane(z, seconds, illumination="GFP"):
    fields = [
        ("spatial-calibration-state", "bool", "on"),
        ("spatial-calibration-x", "float", 0.16),
        ("spatial-calibration-y", "float", 0.16),
        ("spatial-calibration-units", "string", "um"),
        ("stage-position-x", "float", -40),
        ("z-position", "float", z),
        ("_MagNA_", "float", 1.4),
        ("acquisition-time-local", "time", f"20200101 10:00:{seconds:06.3f}"),
        ("_IllumSetting_", "string", illumination),
    ]
    properties = "".join(f'<prop id="{name}" type="{kind}" value="{value}"/>' for name, kind, value in fields)
    return f"<MetaData><PlaneInfo>{properties}</PlaneInfo></MetaData>"


@pytest.mark.parametrize(
    ("shape", "axes", "steps"),
    [((1, 6, 1), "Z", {"Z": 0.5}), ((6, 1, 1), "T", {"T": 3}), ((2, 3, 2), "TZC", {"T": 3, "Z": 0.5})],
)
def test_metaseries_axes_follow_the_planes(tmp_path, shape, axes, steps):
    descriptions = [
        describe_metaseries_plane(7 + z / 2, 3 * t + z / 10, f"dye{c}") for t, z, c in np.ndindex(shape)
    ]
    write_pages(path := tmp_path / "a.tif", number_pages(len(descriptions)), descriptions)
    stack = formats.read(path)
    assert (stack.axes, get_steps(stack)) == (axes + "YX", steps | {"Y": 0.16, "X": 0.16})
    assert_array_equal(stack.data[..., 0, 0].compute().ravel(), range(len(descriptions)))
    assert (stack.metadata["position"], stack.metadata["optics"]["na"]) == ({"Z": 7, "X": -40}, 1.4)


def test_stk_gives_its_calibration(tmp_path):
    pixels = make_pixels(3, 6, 9)
    planes = b"".join(struct.pack("<6I", 1, 4, 2458850, 1000 * index, 2458850, 0) for index in range(3))
    values = struct.pack("<III3sx", 13, 100, 3, b"um\0")
    settings = struct.pack("<8I", 3, 1, 4, 8, 5, 8, 6, 16)
    offsets = np.cumsum([8, len(values), len(settings), len(planes), pixels.nbytes]).tolist()
    tags = [
        (256, 4, 1, 9),
        (257, 4, 1, 6),
        (258, 3, 1, 16),
        (262, 3, 1, 1),
        (273, 4, 1, offsets[3]),
        (279, 4, 1, pixels[0].nbytes),
        (33628, 4, 4, offsets[1]),
        (33629, 5, 3, offsets[2]),
    ]
    directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags) + bytes(4)
    (path := tmp_path / "a.stk").write_bytes(
        b"II*\0" + struct.pack("<I", offsets[4]) + values + settings + planes + pixels.tobytes() + directory
    )
    stack = formats.read(path)
    assert get_steps(stack) == {"Z": 0.25, "Y": 0.13, "X": 0.13}
    assert_array_equal(stack.data.compute(), pixels)


def test_metamorph_nd_set_has_one_image_per_stage_position(tmp_path):
    pixels = make_pixels(2, 3, 2, 4, 6, 9)
    for stage, time, wave in np.ndindex(2, 3, 2):
        descriptions = [describe_metaseries_plane(z, 10 * time) for z in range(4)]
        write_pages(
            tmp_path / f"run_w{wave + 1}Dye_s{stage + 1}_t{time + 1}.TIF",
            pixels[stage, time, wave],
            descriptions,
        )
    fields = {
        "DoTimelapse": "TRUE",
        "NTimePoints": 3,
        "DoStage": "TRUE",
        "NStagePositions": 2,
        "Stage2": '"cell, left"',
        "DoWave": "TRUE",
        "NWavelengths": 2,
        "WaveName1": '"GFP"',
        "WaveName2": '"RFP"',
        "DoZSeries": "TRUE",
    }
    (path := tmp_path / "run.nd").write_text("".join(f'"{key}", {value}\n' for key, value in fields.items()))
    for stack in (formats.read(path, "cell, left"), formats.read(tmp_path, 1)):
        assert (stack.axes, get_steps(stack)) == ("TCZYX", {"T": 10, "Z": 1, "Y": 0.16, "X": 0.16})
        assert stack.metadata["channel_names"] == ["GFP", "RFP"]
        assert_array_equal(stack.data.compute(), pixels[1])


@pytest.mark.parametrize("interval_ms", [0, 1500])
@pytest.mark.parametrize("name", ["", "run_MMStack_Pos0.ome.tif", "run_MMStack_Pos1.ome.tif"])
def test_micromanager_positions_keep_pixel_size_and_interval(tmp_path, name, interval_ms):
    pixels = make_pixels(2, 3, 2, 6, 9)
    summary = {
        "Frames": 3,
        "Positions": 2,
        "Channels": 2,
        "Slices": 1,
        "Prefix": "run",
        "Interval_ms": interval_ms,
        "ChColors": [-16711936, -65536],
    }
    for position in range(2):
        fields = {"PixelSizeUm": 0.65, "XPositionUm": 100.0 * position, "PositionName": f"well{position}"}
        planes = {
            (c, 0, t, position): (pixels[position, t, c], fields | {"ElapsedTime-ms": 80 + 1500 * t})
            for t, c in np.ndindex(3, 2)
        }
        write_micromanager(tmp_path / f"run_MMStack_Pos{position}.ome.tif", planes, summary)
    stacks = formats.read_all(tmp_path / name)
    assert [stack.metadata["image_name"] for stack in stacks] == ["well0", "well1"]
    for position, stack in enumerate(stacks):
        assert (stack.axes, get_steps(stack)) == ("TCYX", {"T": 1.5, "Y": 0.65, "X": 0.65})
        assert (stack.metadata["position"], stack.metadata["channel_colours"]) == (
            {"X": 100 * position},
            ["00FF00", "FF0000"],
        )
        assert_array_equal(stack.data.compute(), pixels[position])
    assert len(formats.list_input_files(tmp_path / name)) == 2


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zlib"}, {"imagej": True}, {"metadata": None}], ids=str
)
def test_appended_frames_are_one_stack(tmp_path, options):
    for frame in (pixels := make_pixels(5, 6, 9)):
        tifffile.imwrite(tmp_path / "a.tif", frame, append="force", **options)
    (stack,) = formats.read_all(tmp_path / "a.tif")
    assert_array_equal(stack.data.compute(), pixels)


def test_imagej_z_step_defaults_to_one_only_in_its_own_files(tmp_path):
    pixels = make_pixels(5, 6, 9)
    metadata = {"axes": "ZYX", "unit": "nm", "xorigin": -10}
    tifffile.imwrite(tmp_path / "a.tif", pixels, imagej=True, resolution=(0.01, 0.01), metadata=metadata)
    stack = formats.read(tmp_path / "a.tif")
    assert (get_steps(stack), stack.metadata["position"]) == (
        {"Z": 0.001, "Y": 0.1, "X": 0.1},
        {"X": approx(1)},
    )
    formats.write(tmp_path / "b.tif", Stack(pixels, "ZYX", (1, 0.1, 0.1), ("", "um", "um")))
    assert get_steps(formats.read(tmp_path / "b.tif")) == {"Y": 0.1, "X": 0.1}


@pytest.mark.parametrize(
    ("fields", "dtype", "expected"),
    [
        ({"cf": 0, "c0": -32768.0, "c1": 1.0}, np.int16, -32668),
        ({"cf": 0, "c0": 5, "c1": 0.5}, np.float32, 55),
        ({"cf": 1, "c0": 1, "c1": 2, "c2": 3}, np.float32, 30201),
        ({"cf": 5, "c0": 2, "c1": 0.5}, np.float32, 20),
        ({"cf": 20}, np.uint16, 100),
    ],
)
def test_imagej_calibration_function_is_applied(tmp_path, fields, dtype, expected):
    tifffile.imwrite(tmp_path / "a.tif", np.full((6, 9), 100, np.uint16), imagej=True, metadata=fields)
    pixels = formats.read(tmp_path / "a.tif").data.compute()
    assert pixels.dtype == dtype
    assert_allclose(pixels, expected)


def test_imagej_lookup_tables_and_display_ranges_survive(tmp_path):
    luts, ranges = [create_ramp("FF00FF"), make_pixels(3, 256, dtype=np.uint8)], (1.0, 50.0, 2.0, 90.0)
    metadata = {"axes": "CYX", "mode": "composite", "LUTs": luts, "Ranges": ranges}
    tifffile.imwrite(tmp_path / "a.tif", make_pixels(2, 6, 9), imagej=True, metadata=metadata)
    stack = formats.read(tmp_path / "a.tif")
    assert (stack.metadata["channel_colours"], stack.metadata["display_ranges"]) == (
        ["FF00FF", None],
        [[1, 50], [2, 90]],
    )
    formats.write(tmp_path / "b.tif", stack, "float32")
    with tifffile.TiffFile(tmp_path / "b.tif") as tiff:
        assert (tiff.imagej_metadata["Ranges"], tiff.imagej_metadata["mode"]) == (ranges, "composite")
        assert_array_equal(tiff.imagej_metadata["LUTs"], luts)


def test_single_channel_colour_is_written_as_a_colour_map(tmp_path):
    formats.write(tmp_path / "a.tif", Stack(PLANE, "YX", metadata={"channel_colours": ["00FFFF"]}))
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        assert_array_equal(tiff.pages.first.colormap >> 8, create_ramp("00FFFF"))


@pytest.mark.parametrize(
    ("dtype", "page_dtype"),
    [("int16", "int16"), ("uint32", "uint32"), ("int8", "float32"), ("float64", "float32")],
)
def test_tif_of_any_dtype_is_an_imagej_hyperstack_and_loses_nothing(tmp_path, dtype, page_dtype):
    pixels = (make_pixels(2, 3, 6, 9) / 3).astype(dtype)
    formats.write(path := tmp_path / "a.tif", Stack(pixels, "TZYX", (2, 0.3, 0.1, 0.1)))
    with tifffile.TiffFile(path) as tiff:
        assert (tiff.series[0].kind, tiff.series[0].axes, tiff.imagej_metadata["spacing"]) == (
            "imagej",
            "TZYX",
            0.3,
        )
        assert_array_equal(tiff.asarray(), pixels.astype(page_dtype), strict=True)
    assert_array_equal(formats.read(path).data.compute(), pixels, strict=True)


@pytest.mark.parametrize("name", ["b.tif", "b.ome.tif"])
def test_min_is_white_keeps_its_values_and_its_polarity(tmp_path, name):
    tifffile.imwrite(tmp_path / "a.tif", PLANE, photometric="miniswhite")
    stack = formats.read(tmp_path / "a.tif")
    assert stack.metadata["channel_luts"] == [INVERTED_GREY_LUT] and "white" in stack.metadata["notes"][0]
    formats.write(tmp_path / name, stack)
    with tifffile.TiffFile(tmp_path / name) as tiff:
        assert tiff.pages.first.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        assert_array_equal(tiff.asarray(), PLANE)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_applies_to_pixels_steps_and_cfa_pattern(tmp_path, orientation):
    from PIL import Image, ImageOps

    colours = np.tile(np.array([[0, 1], [1, 2]], np.uint8), (3, 5))[:, :9]
    pixels = colours + 3 * np.arange(54, dtype=np.uint8).reshape(6, 9)
    tags = [(274, "H", 1, orientation), (33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
    tifffile.imwrite(
        tmp_path / "a.tif", pixels, extratags=tags, resolution=(1e4, 5e3), resolutionunit="centimeter"
    )
    image = Image.fromarray(pixels)
    image.getexif()[274] = orientation
    expected, stack = np.asarray(ImageOps.exif_transpose(image)), formats.read(tmp_path / "a.tif")
    assert_array_equal(stack.data.compute(), expected)
    assert_array_equal(stack.data[1:4, 2:5].compute(), expected[1:4, 2:5])
    assert stack.scale == ((2, 1) if orientation < 5 else (1, 2))
    assert stack.metadata["cfa_pattern"] == "".join("RGB"[value % 3] for value in expected[:2, :2].ravel())


def write_ome_tiff(path, replacements, **metadata):
    tifffile.imwrite(path, make_pixels(3, 2, 6, 9), metadata={"axes": "TCYX"} | metadata)
    xml = tifffile.tiffcomment(path)
    for old, new in replacements.items():
        xml = xml.replace(old, new)
    tifffile.tiffcomment(path, xml.encode())


def test_ome_medium_overrides_the_objectives_immersion(tmp_path):
    instrument = '<Instrument ID="Instrument:0">'
    instrument += '<Objective ID="Objective:0" Immersion="Oil" LensNA="0.8"/></Instrument>'
    settings = '<ObjectiveSettings ID="Objective:0" Medium="Water"/>'
    write_ome_tiff(
        tmp_path / "a.ome.tif",
        {"<Image ": f"{instrument}<Image ", "<Pixels ": f"{settings}<Pixels "},
    )
    assert formats.read(tmp_path / "a.ome.tif").metadata["optics"] == {
        "na": 0.8,
        "immersion": "water",
        "immersion_index": 1.333,
    }


def test_ome_interval_comes_from_negative_times_in_mixed_units(tmp_path):
    planes = {"DeltaT": [-20, -1, 0, 0.5, 2000, 2.9], "DeltaTUnit": ["ds", "s", "s", "s", "ms", "s"]}
    write_ome_tiff(tmp_path / "a.ome.tif", {}, Plane=planes)
    assert get_steps(formats.read(tmp_path / "a.ome.tif")) == {"T": 2}


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("ds", 0.1),
        ("cs", 0.01),
        ("ks", 1e3),
        ("Ms", 1e6),
        ("d", 86400),
        ("hs", 100),
        ("ps", 1e-12),
        ("dm", 1e5),
        ("Mm", 1e12),
        ("MM", 1e3),
        ("Å", 1e-4),
        ("decisecond", 0.1),
        ("microns", 1),
        ("thou", 25.4),
    ],
)
def test_unit_prefix_is_converted(unit, expected):
    assert parse_step(1, unit).size == approx(expected, abs=0)
