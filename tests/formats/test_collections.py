"""Every image of a file is written with its structure and metadata, and independent readers accept it."""

import gc
import weakref

import numpy as np
import ome_types
import pytest
import tifffile
import yaozarrs
import zarr
from format_builders import get_steps, make_pixels, write_ngff_image
from numpy.testing import assert_array_equal

from lowlight import formats
from lowlight.core.stack import Stack

parametrize_formats = pytest.mark.parametrize("name", ["out.ome.tif", "out.ome.zarr"])
PLANE = make_pixels(8, 10)
METADATA = {
    "channel_names": ["GFP <µ>", "RFP"],
    "channel_colours": ["00FF00", "FF00FF"],
    "display_ranges": [[1, 200], [2, 100]],
    "position": {"Z": -3.5, "Y": 340.25, "X": 120.0},
    "optics": {
        "na": 1.2,
        "objective": "Apo 60x",
        "magnification": 60.0,
        "immersion": "water",
        "immersion_index": 1.333,
        "modality": "spinning_disk",
        "emission": [0.52, None],
        "pinhole_um": [50.0, 50.0],
    },
}
VOLUME = Stack(make_pixels(2, 3, 8, 10), "CZYX", (1, 0.3, 0.1, 0.1), ("", "um", "um", "um"), METADATA)


def validate_output(path):
    """Validate with the format's schema, and return the OME-XML's model if there is one."""
    if path.suffix == ".zarr":
        yaozarrs.validate_zarr_store(str(path))
        xml_path = path / "OME/METADATA.ome.xml"
        return ome_types.from_xml(xml_path.read_text(), validate=True) if xml_path.exists() else None
    return ome_types.from_xml(tifffile.tiffcomment(path), validate=True)


@parametrize_formats
def test_images_of_different_shapes_round_trip(tmp_path, name):
    stacks = [
        Stack(VOLUME.data, VOLUME.axes, VOLUME.scale, VOLUME.units, METADATA | {"image_name": "first"}),
        Stack(make_pixels(2, 3, 5, 7, dtype=np.float32), "TQYX", metadata={"image_name": "second"}),
        Stack(make_pixels(5, 7, 3, dtype=np.uint8), "YXS", metadata={"image_name": "third"}),
    ]
    fractions = []
    formats.write_all(path := tmp_path / name, iter(stacks), count=3, progress=fractions.append)
    assert fractions == sorted(fractions) and fractions[-1] == 1
    assert [image.name for image in validate_output(path).images] == ["first", "second", "third"]
    assert [image.name for image in formats.contents(path)] == ["first", "second", "third"]
    for index, (actual, expected) in enumerate(zip(formats.read_all(path), stacks, strict=True)):
        assert (actual.axes, actual.scale, actual.metadata["image_index"]) == (
            expected.axes,
            expected.scale,
            index,
        )
        assert actual.metadata.items() >= expected.metadata.items()
        assert_array_equal(actual.data.compute(), expected.data, strict=True)


def test_plate_survives_conversion_between_formats(tmp_path):
    plate = {"name": "screen", "rows": ["B", "C"], "columns": ["2", "10"]}
    group = zarr.open_group(path := tmp_path / "in.zarr", mode="w", zarr_format=2)
    wells = [
        {"path": "B/10", "rowIndex": 0, "columnIndex": 1},
        {"path": "C/2", "rowIndex": 1, "columnIndex": 0},
    ]
    names = {key: [{"name": name} for name in plate[key]] for key in ("rows", "columns")}
    group.attrs["plate"] = {"name": "screen", "wells": wells, **names}
    keys = ["B/10/0", "B/10/1", "C/2/0", "C/2/1"]
    for index, key in enumerate(keys):
        group.require_group(key[:-2]).attrs["well"] = {"images": [{"path": "0"}, {"path": "1"}]}
        write_ngff_image(path / key, PLANE + index)
    formats.write_all(tmp_path / "a.ome.tif", formats.read_all(path))
    (ome_plate,) = validate_output(tmp_path / "a.ome.tif").plates
    assert [(well.row, well.column, len(well.well_samples)) for well in ome_plate.wells] == [
        (1, 9, 2),
        (2, 1, 2),
    ]
    formats.write_all(path := tmp_path / "b.ome.zarr", formats.read_all(tmp_path / "a.ome.tif"))
    validate_output(path)
    assert (
        zarr.open_group(path).attrs["ome"]["plate"].items()
        >= {"name": "screen", "wells": wells, **names}.items()
    )
    for index, key in enumerate(keys):
        assert_array_equal(zarr.open_array(path / key / "0")[:], PLANE + index)
        assert formats.read(path, key).metadata["position"] == pytest.approx({"Y": 120, "X": 340})


@parametrize_formats
def test_each_image_is_released_before_the_next_is_requested(tmp_path, name):
    references = []

    def create_image(index):
        gc.collect(1)
        assert not any(reference() is not None for reference in references)
        references.append(weakref.ref(pixels := PLANE + index))
        return pixels

    formats.write_all(tmp_path / name, map(create_image, range(3)), count=3)
    assert len(references) == 3


@parametrize_formats
@pytest.mark.parametrize(
    ("images", "message"), [([PLANE] * 2, "only 2"), ([PLANE] * 4, "more"), ([PLANE, "text"], "real numbers")]
)
def test_failure_in_a_later_image_keeps_the_previous_output(tmp_path, name, images, message):
    formats.write(path := tmp_path / name, PLANE + 1)
    with pytest.raises(ValueError, match=message):
        formats.write_all(path, iter(images), count=3, overwrite=True)
    assert_array_equal(formats.read(path).data.compute(), PLANE + 1)
    assert list(tmp_path.iterdir()) == [path]


@parametrize_formats
def test_input_of_a_later_image_is_never_overwritten(tmp_path, name):
    formats.write(path := tmp_path / name, PLANE)
    with pytest.raises(ValueError, match="overwrite the input"):
        formats.write_all(path, [PLANE, formats.read(path)], overwrite=True)


@pytest.mark.parametrize("name", ["out.tif", "out.ome.tif", "out.ome.zarr", "out.fits"])
def test_every_writer_keeps_position_colours_and_optics(tmp_path, name):
    formats.write(tmp_path / name, VOLUME)
    assert formats.read(tmp_path / name).metadata.items() >= METADATA.items()


def test_ome_tiff_states_the_acquisition_in_its_own_fields(tmp_path):
    formats.write(path := tmp_path / "a.ome.tif", VOLUME)
    ome = validate_output(path)
    (objective,), pixels = ome.instruments[0].objectives, ome.images[0].pixels
    assert (objective.lens_na, ome.images[0].objective_settings.medium.value) == (1.2, "Water")
    assert [channel.color.as_rgb_tuple() for channel in pixels.channels] == [(0, 255, 0), (255, 0, 255)]
    assert {channel.acquisition_mode.value for channel in pixels.channels} == {"SpinningDiskConfocal"}
    assert (pixels.planes[0].position_x, pixels.planes[0].position_x_unit.value) == (120, "µm")

    tifffile.tiffcomment(
        path, tifffile.tiffcomment(path).replace('Namespace="lowlight"', 'Namespace="other"')
    )
    metadata = formats.read(path).metadata
    assert (metadata["position"], metadata["channel_colours"]) == (
        METADATA["position"],
        METADATA["channel_colours"],
    )
    assert metadata["optics"].items() >= METADATA["optics"].items()
    assert metadata["optics"]["pinhole"] == [pytest.approx(50 * 1.2 / (60 * 1.22 * 0.52)), None]


def test_ome_zarr_states_position_and_display_in_its_own_fields(tmp_path):
    formats.write(path := tmp_path / "a.ome.zarr", VOLUME)
    validate_output(path)
    group = zarr.open_group(path, mode="r+")
    (dataset,) = group.attrs["ome"]["multiscales"][0]["datasets"]
    assert dataset["coordinateTransformations"][1]["translation"] == [0, -3.5, 340.25, 120]
    del group.attrs["lowlight"]
    stack = formats.read(path)
    assert get_steps(stack) == get_steps(VOLUME)
    assert all(stack.metadata[key] == METADATA[key] for key in METADATA.keys() - {"optics"})


def test_position_changed_by_another_program_overrides_the_record(tmp_path):
    formats.write(path := tmp_path / "a.ome.tif", VOLUME)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('PositionX="120.0"', 'PositionX="7"'))
    assert formats.read(path).metadata["position"] == METADATA["position"] | {"X": 7}
