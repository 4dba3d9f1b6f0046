"""Files with several images, directory trees, and multi-file images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from astropy.io import fits
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll
from lowlight import formats
from lowlight.api import batch

OPTIONS = "--method bm3d --gain 1"
IMAGES = [
    np.random.default_rng(n).poisson(make_blobs((40, 40)) + 100 * n).astype(np.uint16) for n in range(3)
]


def denoise_image(image, **keywords):
    return ll.denoise(image, ll.NoiseModel(1), method="bm3d", **keywords)


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file())


@pytest.fixture
def positions():
    stacks = [ll.Stack(image, "YX", metadata={"image_name": f"Pos{n}"}) for n, image in enumerate(IMAGES)]
    formats.write_all("in.ome.tif", stacks)


@pytest.fixture
def mosaic():
    hdus = [fits.PrimaryHDU()]
    for version in (1, 2):
        pixels = {
            "SCI": IMAGES[version],
            "ERR": np.full((40, 40), 10.0 * version),
            "DQ": np.eye(40, dtype="i2") * version,
        }
        hdus += [fits.ImageHDU(data, name=name, ver=version) for name, data in pixels.items()]
    fits.HDUList([*hdus, fits.BinTableHDU(np.zeros(3, [("time", "f8")]), name="EVENTS")]).writeto("in.fits")


@pytest.mark.parametrize("name", ["out.ome.tif", "out.ome.zarr", "out.fits"])
def test_every_position_is_restored(run_cli, positions, name):
    (result,) = run_cli(f"denoise in.ome.tif {name} {OPTIONS} --json").results
    stacks = formats.read_all(name)
    assert [image["name"] for image in result["images"]] == ["Pos0", "Pos1", "Pos2"]
    assert [stack.metadata["image_name"] for stack in stacks] == ["Pos0", "Pos1", "Pos2"]
    assert_array_equal([stack.data for stack in stacks], list(map(denoise_image, IMAGES)))


def test_image_option_selects_one_position(run_cli, positions):
    run_cli(f"denoise in.ome.tif out.ome.tif {OPTIONS} --image Pos1")
    assert_array_equal([stack.data for stack in formats.read_all("out.ome.tif")], [denoise_image(IMAGES[1])])


def test_plate_is_written_as_a_plate_and_each_field_is_assessed(run_cli):
    wells = [
        {"row": "B", "column": column, "field": field} for column, field in (("3", 0), ("2", 0), ("3", 1))
    ]
    stacks = [
        ll.Stack(image, "YX", metadata={"well": well}) for image, well in zip(IMAGES, wells, strict=True)
    ]
    formats.write_all("in.ome.tif", stacks)
    (result,) = run_cli(f"denoise in.ome.tif out.ome.zarr {OPTIONS} --json").results
    assert_array_equal(ll.read("out.ome.zarr/B/3/1").data, denoise_image(IMAGES[2]))
    assert [image["quality"]["channels"][0]["residual"]["verdict"] for image in result["images"]] == [
        "noise"
    ] * 3


@pytest.mark.parametrize("eager_pixel_limit", [0, 2**22])
def test_each_image_has_its_error_map_and_report_and_is_restored_once(
    run_cli, positions, track_restored_windows, monkeypatch, eager_pixel_limit
):
    expected = [ll.denoise(image, ll.NoiseModel(1), return_std=True) for image in IMAGES]
    monkeypatch.setattr(batch, "EAGER_PIXEL_LIMIT", eager_pixel_limit)
    restored_windows = track_restored_windows()
    run_cli("denoise in.ome.tif out/ --gain 1 --std out/" + " --report out/" * bool(eager_pixel_limit))
    # A report restores the central window again, for its error map.
    assert len(restored_windows) == len(IMAGES) * (2 if eager_pixel_limit else 1)
    assert_array_equal(
        [stack.data for stack in formats.read_all("out/in.std.ome.tif")], [std for _, std in expected]
    )
    reports = [f"in.image{index}.png" for index in range(3) if eager_pixel_limit]
    assert list_files("out") == [*reports, "in.ome.tif", "in.std.ome.tif"]


def test_fits_keeps_its_structure_and_gets_new_errors(run_cli, mosaic):
    run_cli("denoise in.fits out.fits --variance ERR --flags 2")
    assert [row[1:3] for row in fits.info("out.fits", False)] == [
        row[1:3] for row in fits.info("in.fits", False)
    ]
    result, std = ll.denoise(IMAGES[2], variance=np.full((40, 40), 400.0), mask=np.eye(40), return_std=True)
    assert_allclose([fits.getdata("out.fits", name, 2) for name in ("SCI", "ERR")], [result, std], rtol=1e-4)
    assert np.isfinite(fits.getdata("out.fits", "SCI", 1)).all()
    assert_array_equal(fits.getdata("out.fits", "DQ", 2), 2 * np.eye(40))


def test_extensions_that_another_format_cannot_hold_are_named(run_cli, mosaic):
    assert "ERR, DQ, EVENTS" in run_cli(f"denoise in.fits out.ome.tif {OPTIONS}").stderr


def test_weight_file_is_paired_with_each_extension(run_cli, mosaic):
    weights = [fits.ImageHDU(np.full((40, 40), 1 / (10 * version) ** 2)) for version in (1, 2)]
    fits.HDUList([fits.PrimaryHDU(), *weights]).writeto("in.weight.fits")
    assert "weights" in run_cli("denoise in.fits a.tif --variance in.weight.fits").stdout
    run_cli("denoise in.fits b.tif --variance ERR")
    assert_allclose(ll.read("a.tif", 1).data, ll.read("b.tif", 1).data, rtol=1e-4)


def test_mask_file_is_paired_with_each_image(run_cli, positions):
    masks = [np.eye(40, k=offset, dtype=np.uint8) for offset in range(3)]
    fits.HDUList([fits.PrimaryHDU(), *(fits.ImageHDU(mask, name="MASK") for mask in masks)]).writeto(
        "mask.fits"
    )
    run_cli(f"denoise in.ome.tif out.ome.tif {OPTIONS} --mask mask.fits")
    assert_array_equal(np.isnan([stack.data for stack in formats.read_all("out.ome.tif")]), masks)


def test_failure_names_the_image_and_writes_nothing(run_failing_cli, take_snapshot):
    formats.write_all("in.ome.tif", [IMAGES[0], np.stack(IMAGES)])
    initial_files = take_snapshot()
    assert "image 1" in run_failing_cli(f"denoise in.ome.tif out.ome.tif {OPTIONS} --axes YX")
    assert take_snapshot() == initial_files


@pytest.mark.parametrize("source", ["in", "in/*/cell.tif"])
def test_directory_tree_is_mirrored_without_its_own_outputs(run_cli, source):
    for index, directory in enumerate(("in/control", "in/treated")):
        Path(directory).mkdir(parents=True)
        ll.write(f"{directory}/cell.tif", IMAGES[index])
    Path("in/treated/cycle").symlink_to("..")
    run_cli(f"denoise {source} in/out/ {OPTIONS}")
    results = run_cli(f"denoise {source} in/out/ {OPTIONS} --skip-existing --json").results
    assert [result["status"] for result in results] == ["skipped"] * 2
    assert list_files("in/out") == ["control/cell.tif", "treated/cell.tif"]
    assert_array_equal(ll.read("in/out/treated/cell.tif").data, denoise_image(IMAGES[1]))


def test_skip_existing_recognises_a_multi_file_image(run_cli):
    Path("in").mkdir()
    uuids = [f"urn:uuid:00000000-0000-0000-0000-00000000000{index}" for index in range(2)]
    planes = "".join(
        f'<TiffData FirstT="{n}" PlaneCount="1"><UUID FileName="t{n}.ome.tif">{uuid}</UUID></TiffData>'
        for n, uuid in enumerate(uuids)
    )
    for index, uuid in enumerate(uuids):
        xml = (
            '<?xml version="1.0"?>'
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{uuid}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" SizeX="40" '
            f'SizeY="40" SizeZ="1" SizeC="1" SizeT="2">{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"in/t{index}.ome.tif", IMAGES[index], description=xml, metadata=None)
    run_cli(f"denoise in out/ {OPTIONS}")
    results = run_cli(f"denoise in out/ {OPTIONS} --skip-existing --json").results
    assert [result["reason"] for result in results] == ["out/t0.ome.tif exists", "part of in/t0.ome.tif"]
    assert list_files("out") == ["t0.ome.tif"]


def test_skip_existing_completes_the_outputs_of_an_interrupted_job(run_cli, positions):
    command_line = f"denoise in.ome.tif out/ {OPTIONS} --save-defects defects/ --skip-existing"
    run_cli(command_line)
    shutil.rmtree("defects")
    (result,) = run_cli(f"{command_line} --json").results
    assert result["outputs"] == {"defects": "defects/in.defects.ome.tif"}
