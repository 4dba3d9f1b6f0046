"""Vendors' files give their pixels by window, with scale, channels, position and optics."""

import gzip
import io
import pickle
import struct

import mrcfile
import numpy as np
import pytest
import tifffile
from format_builders import (
    encode_olympus_settings,
    format_element,
    get_steps,
    make_pixels,
    write_compound_file,
    write_czi,
    write_hdf5,
    write_lif,
    write_nd2,
)
from numpy.testing import assert_array_equal
from pytest import approx

from lowlight import formats
from lowlight.core.dask_source import get_array_source


def assert_pixels_match(stack, axes, expected):
    """The whole image and an interior window match, also after the source was sent to a worker."""
    assert (stack.axes, stack.data.dtype) == (axes, expected.dtype.newbyteorder("="))
    assert_array_equal(stack.data.compute(), expected)
    window = tuple(slice(size // 2, size) for size in expected.shape)
    assert_array_equal(pickle.loads(pickle.dumps(get_array_source(stack.data)))[window], expected[window])


def assert_truncation_is_reported(path, damaged_path=None):
    damaged_path = damaged_path or path
    damaged_path.write_bytes(damaged_path.read_bytes()[:-300])
    with pytest.raises(ValueError, match="truncated"):
        list(formats.read_all(path, load=10**6))


def test_czi_scenes_are_composed_from_their_tiles(tmp_path):
    pixels = make_pixels(2, 2, 3, 8, 20)
    subblocks = [
        (
            pixels[s, c, z, :, 10 * m : 10 * m + 10],
            {"X": 500 * s + 10 * m, "Y": -7, "Z": z, "C": c, "S": s, "M": m},
        )
        for s, c, z, m in np.ndindex(2, 2, 3, 2)
    ]
    channel = (
        '<Channel Name="{}"><Color>#FF00FF33</Color><EmissionWavelength>520</EmissionWavelength>'
        "<PinholeSizeAiry>1.5</PinholeSizeAiry>"
        "<AcquisitionMode>LaserScanningConfocalMicroscopy</AcquisitionMode></Channel>"
    )
    distances = "".join(
        f'<Distance Id="{axis}"><Value>{size}e-6</Value></Distance>'
        for axis, size in zip("XYZ", (0.1, 0.2, 0.3), strict=True)
    )
    xml = f"""<ImageDocument><Metadata><Scaling><Items>{distances}</Items></Scaling><Information><Image>
        <ObjectiveSettings><ObjectiveRef Id="1"/><Medium>Water</Medium></ObjectiveSettings><Dimensions>
        <Channels>{channel.format("GFP")}{channel.format("RFP")}</Channels><S><Scenes>
        <Scene Index="1" Name="P2">
        <CenterPosition>100,-200</CenterPosition>
        <Shape><RowIndex>2</RowIndex><ColumnIndex>3</ColumnIndex></Shape>
        </Scene></Scenes></S></Dimensions></Image><Instrument><Objectives>
        <Objective Id="0"><LensNA>0.3</LensNA>
        </Objective><Objective Id="1"><LensNA>1.2</LensNA></Objective></Objectives></Instrument></Information>
        </Metadata></ImageDocument>"""
    write_czi(path := tmp_path / "a.czi", subblocks, xml)
    first, second = formats.read_all(path)
    assert_pixels_match(first, "CZYX", pixels[0])
    assert_pixels_match(second, "CZYX", pixels[1])
    assert get_steps(second) == {"Z": 0.3, "Y": 0.2, "X": 0.1}
    assert (
        second.metadata.items()
        >= {
            "image_name": "P2",
            "channel_names": ["GFP", "RFP"],
            "channel_colours": ["00FF33"] * 2,
            "position": {"X": 100, "Y": -200},
            "well": {"row": "B", "column": "3", "field": 0},
        }.items()
    )
    expected = {
        "na": 1.2,
        "immersion": "water",
        "modality": "confocal",
        "pinhole": [1.5] * 2,
        "emission": [0.52] * 2,
    }
    assert second.metadata["optics"].items() >= expected.items()
    assert_truncation_is_reported(path)


@pytest.mark.parametrize(("frame_count", "time_count"), [(6, 3), (5, 2)], ids=["complete", "aborted"])
def test_nd2_positions_are_separate_images(tmp_path, frame_count, time_count):
    pixels = make_pixels(3, 2, 8, 10, 2)
    points = {
        f"i{index:010}": {
            "dPosX": 10.0 * index,
            "dPosY": -5.0,
            "dPosZ": 2.0,
            "dPFSOffset": 0.0,
            "dPosName": f"cell{index}",
        }
        for index in range(2)
    }
    positions = {"eType": 2, "uLoopPars": {"uiCount": 2, "bUseZ": True, "Points": points}}
    experiment = {
        "eType": 1,
        "uLoopPars": {"uiCount": 3, "dStart": 0.0, "dPeriod": 1.0, "dDuration": 0.0},
        "ppNextLevelEx": {"i0000000000": positions},
    }
    planes = {
        f"a{index}": {
            "sDescription": name,
            "uiColor": 0xFF00,
            "uiCompCount": 1,
            "pFluorescentProbe": {"m_sName": name},
            "uiModalityMask": 1,
        }
        for index, name in enumerate(["GFP", "RFP"])
    }
    picture = {
        "bCalibrated": True,
        "dCalibration": 0.16,
        "dObjectiveNA": 1.45,
        "wsObjectiveName": "Apo 100x Oil",
        "sPicturePlanes": {"uiCount": 2, "sPlaneNew": planes},
    }
    write_nd2(path := tmp_path / "a.nd2", pixels.reshape(6, 8, 10, 2), frame_count, experiment, picture)
    stack = formats.read(path, "cell1")
    assert_pixels_match(stack, "TCYX", pixels[:time_count, 1].transpose(0, 3, 1, 2))
    assert get_steps(stack) == {"T": 0.5, "Y": 0.16, "X": 0.16}
    assert stack.metadata["position"] == {"X": 10, "Y": -5, "Z": 2}
    assert (stack.metadata["channel_names"], stack.metadata["channel_colours"]) == (
        ["GFP", "RFP"],
        ["00FF00"] * 2,
    )
    assert (
        stack.metadata["optics"].items() >= {"na": 1.45, "immersion": "oil", "modality": "widefield"}.items()
    )
    assert bool(stack.metadata["notes"]) == (frame_count < 6)
    assert_truncation_is_reported(path)


def test_lif_mosaic_tiles_are_separate_images(tmp_path):
    pixels = make_pixels(2, 3, 2, 8, 10, dtype=np.uint8)
    dimensions = [
        {"DimID": 1, "NumberOfElements": 10, "BytesInc": 1, "Length": 0.9e-6},
        {"DimID": 2, "NumberOfElements": 8, "BytesInc": 10, "Length": 0.7e-6},
        {"DimID": 3, "NumberOfElements": 3, "BytesInc": 160, "Length": -1e-6, "Origin": 4e-6},
        {"DimID": 10, "NumberOfElements": 2, "BytesInc": 480},
    ]
    scan = "".join(
        f'<Detector Channel="{number}" IsActive="{number % 2}"/>'
        f'<MultiBand Channel="{number}" DyeName="dye{number}" '
        f'LeftWorld="{450 + 50 * number}" RightWorld="{490 + 50 * number}"/>'
        f'<LaserLineSetting LaserLine="{438 + 50 * number}" IntensityDev="{number % 2}"/>'
        for number in (1, 2, 3)
    )
    settings = format_element(
        "ATLConfocalSettingDefinition",
        scan,
        NumericalAperture=1.3,
        Immersion="GLYC",
        PinholeAiry=1,
        EmissionWavelengthForPinholeAiryCalculation=580,
    )
    tiles = '<Attachment Name="TileScanInfo">'
    tiles += '<Tile PosX="0" PosY="0"/><Tile PosX="1e-3" PosY="2e-3"/></Attachment>'
    channels = [{"BytesInc": 0, "LUTName": "Green"}, {"BytesInc": 80, "LUTName": "Magenta"}]
    write_lif(
        path := tmp_path / "a.lif",
        pixels,
        channels,
        dimensions,
        f"<Attachment>{settings}</Attachment>{tiles}",
    )
    _, stack = formats.read_all(path)
    assert_pixels_match(stack, "ZCYX", pixels[1])
    assert get_steps(stack) == {"Z": 0.5, "Y": 0.1, "X": 0.1}
    assert stack.metadata["position"] == approx({"X": 1000, "Y": 2000, "Z": 4})
    assert (stack.metadata["channel_names"], stack.metadata["channel_colours"]) == (
        ["dye1", "dye3"],
        ["00FF00", "FF00FF"],
    )
    optics = stack.metadata["optics"]
    assert (optics["immersion"], optics["emission"], optics["excitation"]) == (
        "glycerol",
        [0.52, 0.62],
        [0.488, 0.588],
    )
    assert optics["pinhole"] == approx([580 / 520, 580 / 620])
    assert_truncation_is_reported(path)


def test_lif_colour_samples_are_reordered_to_rgb(tmp_path):
    pixels = make_pixels(8, 12, 3, dtype=np.uint8)
    channels = [{"ChannelTag": 3 - index, "BytesInc": index} for index in range(3)]
    dimensions = [
        {"DimID": 1, "NumberOfElements": 12, "BytesInc": 3},
        {"DimID": 2, "NumberOfElements": 8, "BytesInc": 36},
    ]
    write_lif(path := tmp_path / "a.lif", pixels[..., ::-1], channels, dimensions)
    assert_pixels_match(formats.read(path), "YXS", pixels)


@pytest.mark.parametrize("suffix", [".oif", ".oib"])
def test_fluoview_planes_are_ordered_by_their_names(tmp_path, suffix):
    pixels, padding = make_pixels(3, 2, 48, 50), {"Padding": {"Text": "x" * 2048}}
    main = {
        "ProfileSaveInfo": {"Name": '"a"', "Version": '"1"'},
        "Axis 3 Parameters Common": {
            "AxisCode": '"Z"',
            "MaxSize": 3,
            "StartPosition": 900.0,
            "EndPosition": 100.0,
            "PixUnit": '"nm"',
        },
        "Channel 2 Parameters": {"DyeName": '"FITC"', "EmissionWavelength": 520, "ExcitationWavelength": 488},
        "Reference Image Parameter": {
            "WidthConvertValue": 0.2,
            "WidthUnit": '"um"',
            "HeightConvertValue": 0.2,
            "HeightUnit": '"um"',
        },
    }
    plane = {
        "Acquisition Parameters Common": {
            "ObjectiveLens Name": '"UPLSAPO 60X O NA:1.35"',
            "ObjectiveLens NAValue": 9999,
            "PinholeDiameter": 105000,
        }
    }
    members = {
        "a.oif": encode_olympus_settings(main | padding),
        "a.oif.files/s_C001Z001.pty": encode_olympus_settings(plane | padding),
    }
    for z, c in np.ndindex(3, 2):
        tifffile.imwrite(buffer := io.BytesIO(), pixels[z, c])
        members[f"a.oif.files/s_C{c + 1:03}Z{z + 1:03}.tif"] = buffer.getvalue()
    path = tmp_path / f"a{suffix}"
    if suffix == ".oif":
        (tmp_path / "a.oif.files").mkdir()
        for name, content in members.items():
            (tmp_path / name).write_bytes(content)
    else:
        names = {f"Stream{index:05}": name for index, name in enumerate(members)}
        info = encode_olympus_settings({"OibSaveInfo": {"MainFileName": "Stream00000", **names}} | padding)
        write_compound_file(
            path, {"OibInfo.txt": info, **{key: members[name] for key, name in names.items()}}
        )
    stack = formats.read(path)
    assert_pixels_match(stack, "ZCYX", pixels)
    assert get_steps(stack) == {"Z": 0.4, "Y": 0.2, "X": 0.2}
    assert stack.metadata["channel_names"] == ["", "FITC"]
    assert (
        stack.metadata["optics"].items() >= {"na": 1.35, "immersion": "oil", "pinhole_um": [105] * 2}.items()
    )
    assert len(formats.list_input_files(path)) == (7 if suffix == ".oif" else 1)
    if suffix == ".oif":
        (tmp_path / "a.oif.files/s_C001Z002.tif").unlink()
        with pytest.raises(ValueError, match="planes are missing"):
            formats.read(path)


@pytest.mark.parametrize(
    ("name", "compression"), [("a.mrc", None), ("a.map.gz", "gzip"), ("a.mrc.bz2", "bzip2")]
)
def test_mrc_axes_follow_the_header(tmp_path, name, compression):
    pixels = make_pixels(4, 8, 10, dtype=np.float32)
    with mrcfile.new(path := tmp_path / name, pixels, compression) as file:
        file.header.mapc, file.header.mapr = 2, 1
        file.voxel_size, file.header.origin = (100, 200, 300), (1e4, 0, 0)
    stack = formats.read(path)
    assert_pixels_match(stack, "ZYX", pixels.transpose(0, 2, 1))
    assert (get_steps(stack), stack.metadata["position"]["X"]) == (
        {"Z": 0.03, "Y": 0.02, "X": 0.01},
        approx(1),
    )
    assert_truncation_is_reported(path)


def test_mrc_image_stack_is_not_a_volume(tmp_path):
    with mrcfile.new(path := tmp_path / "a.mrc", pixels := make_pixels(4, 8, 10)) as file:
        file.set_image_stack()
    assert_pixels_match(formats.read(path), "IYX", pixels)


@pytest.mark.parametrize(
    ("order", "sequence", "axes"), [("<", 0, "CTZYX"), (">", 1, "TZCYX"), ("<", 2, "TCZYX")]
)
def test_deltavision_planes_follow_their_sequence(tmp_path, order, sequence, axes):
    sizes = {"C": 2, "T": 3, "Z": 4, "Y": 8, "X": 10}
    pixels = make_pixels(*map(sizes.get, axes), dtype=f"{order}u2")
    fields = np.zeros((*pixels.shape[:3], 40), f"{order}f4")
    fields[..., 9], fields[..., 10:13] = 2.5 * np.indices(pixels.shape[:3])[axes.index("T")], (7, 8, 9)
    header = bytearray(1024)
    for offset, layout, *values in [
        (0, "4i", 10, 8, 24, 6),
        (40, "3f", 0.08, 0.08, 0.2),
        (92, "ih", fields.nbytes, -16224),
        (128, "2h", 8, 32),
        (162, "h", 10612),
        (180, "2h", 3, sequence),
        (196, "3h", 2, 525, 632),
    ]:
        struct.pack_into(order + layout, header, offset, *values)
    (path := tmp_path / "a.dv").write_bytes(header + fields.tobytes() + pixels.tobytes())
    stack = formats.read(path)
    assert_pixels_match(stack, axes, pixels)
    assert get_steps(stack) == {"T": 2.5, "Z": 0.2, "Y": 0.08, "X": 0.08}
    assert stack.metadata["position"] == {"X": 7, "Y": 8, "Z": 9}
    assert stack.metadata["optics"].items() >= {"na": 1.42, "emission": [0.525, 0.632]}.items()
    assert_truncation_is_reported(path)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["uncompressed", "gzip"])
def test_ics_gives_huygens_parameters(tmp_path, version, compression):
    pixels = make_pixels(3, 8, 10, 2, dtype=">i2")
    header = f""" \nics_version {version}\nlayout order bits ch x y z\nlayout sizes 16 2 10 8 3
representation format integer\nrepresentation sign signed\nrepresentation byte_order 2 1
representation compression {compression}\nparameter origin 0 0 5 6 7\nparameter scale 1 1 0.1 0.1 300
parameter units relative undefined micrometer micrometer nm\nsensor type IcsConfocal IcsConfocal
sensor s_params NumAperture 1.22\nsensor s_params LambdaEm 500 600\nsensor s_params PinholeRadius 250 150\n"""
    data = gzip.compress(pixels.tobytes(), 0) if compression == "gzip" else pixels.tobytes()
    path = data_path = tmp_path / "a.ics"
    path.write_bytes(header.replace(" ", "\t").encode() + (b"end\t\n" + data if version == "2.0" else b""))
    if version == "1.0":
        (data_path := tmp_path / "a.ids").write_bytes(data)
    stack = formats.read(path)
    assert_pixels_match(stack, "ZCYX", pixels.transpose(0, 3, 1, 2))
    assert get_steps(stack) == {"Z": 0.3, "Y": 0.1, "X": 0.1}
    assert stack.metadata["position"] == approx({"X": 5, "Y": 6, "Z": 0.007})
    assert (stack.metadata["optics"]["modality"], stack.metadata["optics"]["pinhole"]) == (
        "confocal",
        approx([1, 0.5]),
    )
    assert_truncation_is_reported(path, data_path)


def test_imaris_padding_is_cropped(tmp_path):
    pixels, sizes = make_pixels(2, 2, 4, 16, 16), {"ImageSizeZ": "3", "ImageSizeY": "8", "ImageSizeX": "10"}
    level = {
        f"TimePoint {t}": {f"Channel {c}": {"Data": pixels[t, c], **sizes} for c in range(2)}
        for t in range(2)
    }
    extents = {
        "ExtMin0": "10",
        "ExtMax0": "11",
        "ExtMin1": "0",
        "ExtMax1": "1.6",
        "ExtMin2": "0",
        "ExtMax2": "3",
    }
    info = {
        "Image": {"Unit": "um", "NumericalAperture": "1.1", **extents},
        "Channel 1": {
            "Name": "GFP",
            "Color": "0 1 0",
            "ColorRange": "5 90",
            "LSMEmissionWavelength": "520 nm",
        },
        "TimeInfo": {"TimePoint1": "2020-01-01 23:59:59.500", "TimePoint2": "2020-01-02 00:00:01.000"},
    }
    write_hdf5(path := tmp_path / "a.ims", {"DataSet": {"ResolutionLevel 0": level}, "DataSetInfo": info})
    stack = formats.read(path)
    assert_pixels_match(stack, "TCZYX", pixels[..., :3, :8, :10])
    assert get_steps(stack) == {"T": 1.5, "Z": 1, "Y": 0.2, "X": 0.1}
    assert stack.metadata["position"]["X"] == approx(10.05)
    assert (stack.metadata["channel_colours"], stack.metadata["display_ranges"]) == (
        [None, "00FF00"],
        [None, [5, 90]],
    )
    assert stack.metadata["optics"] == {"na": 1.1, "emission": [None, 0.52]}


def test_hdf5_datasets_are_listed_largest_first(tmp_path):
    pixels = make_pixels(5, 9, 11)
    write_hdf5(
        path := tmp_path / "a.h5",
        {"table": make_pixels(5, 2), "times": make_pixels(5), "raw": {"movie": pixels}},
    )
    assert [image.name for image in formats.contents(path)] == ["raw/movie", "table"]
    assert_pixels_match(formats.read(path), "QYX", pixels)
