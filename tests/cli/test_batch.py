import json
import os
from pathlib import Path

import pytest
from matplotlib.image import imsave
from numpy.testing import assert_array_equal

import lowlight as ll

SMALL_SHAPE = (48, 48)


def list_file_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.fixture
def plane_files(write_noisy_image):
    for number in (1, 2, 10):
        write_noisy_image(f"planes/p{number}.tif", SMALL_SHAPE, seed=number)


@pytest.mark.parametrize("source", ["planes", "planes/p*.tif"])
def test_output_path_selects_stack_or_batch_mode(run_cli, plane_files, read_pixels, source):
    run_cli(f"denoise {source} stack.tif --strength 0")
    assert_array_equal(
        read_pixels("stack.tif"), [read_pixels(f"planes/p{number}.tif") for number in (1, 2, 10)]
    )
    run_cli(f"denoise {source} each/ --report each/")
    assert list_file_names("each") == ["p1.png", "p1.tif", "p10.png", "p10.tif", "p2.png", "p2.tif"]
    assert_array_equal(read_pixels("each/p2.tif"), ll.denoise(read_pixels("planes/p2.tif")))


def test_stack_option_reads_each_directory_as_one_stack(run_cli, plane_files, write_noisy_image, read_pixels):
    write_noisy_image("other/a.tif", SMALL_SHAPE)
    run_cli("denoise planes other out/ --stack --format ome.zarr")
    assert list_file_names("out") == ["other.ome.zarr", "planes.ome.zarr"]
    assert read_pixels("out/planes.ome.zarr").shape == (3, *SMALL_SHAPE)


def test_batch_output_uses_input_format_or_writable_fallback(run_cli, write_noisy_image, read_pixels):
    write_noisy_image("in/a.ome.zarr", SMALL_SHAPE)
    write_noisy_image("in/b.v2.fits", SMALL_SHAPE)
    imsave("in/c.png", read_pixels("in/b.v2.fits"))
    run_cli("denoise in out/")
    assert list_file_names("out") == ["a.ome.zarr", "b.v2.fits", "c.ome.tif"]


def test_batch_continues_after_failed_input(run_cli, plane_files):
    content = Path("planes/p2.tif").read_bytes()
    Path("planes/p2.tif").write_bytes(content[: len(content) // 2])
    outcome = run_cli("denoise absent.tif planes out/ --json", check=False)
    assert outcome.exit_status == 1
    assert [result["status"] for result in outcome.results] == ["failed", "done", "failed", "done"]
    assert "truncated" in outcome.results[2]["error"] and "p2.tif" in outcome.stderr
    assert list_file_names("out") == ["p1.tif", "p10.tif"]


def test_existing_outputs_are_preserved_without_overwrite(run_cli, plane_files):
    Path("out").mkdir()
    Path("out/p1.tif").write_text("existing")
    assert "--overwrite" in run_cli("denoise planes out", check=False).get_error_line()
    assert list_file_names("out") == ["p1.tif", "p10.tif", "p2.tif"]
    Path("out/p2.tif").unlink()
    results = run_cli("denoise planes out --skip-existing --json").results
    assert [result["status"] for result in results] == ["skipped", "done", "skipped"]
    assert Path("out/p1.tif").read_text() == "existing"
    run_cli("denoise planes out --overwrite")
    assert ll.read("out/p1.tif").data.shape == SMALL_SHAPE


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("denoise planes/p1.tif planes/p1.tif", "overwrite the input"),
        ("denoise planes/p1.tif link.tif", "overwrite the input"),
        ("denoise planes/p1.tif hard.tif", "overwrite the input"),
        ("denoise planes planes/p2.tif", "overwrite the input"),
        ("denoise planes planes", "overwrite the input"),
        ("denoise copies/p10.fits planes/p10.tif copies/ --format .fits", "overwrite the input"),
        ("denoise planes/p2.tif copies/p1.tif --mask copies/p1.tif", "overwrite the input"),
        ("denoise planes/p2.tif copies/p1.tif --variance copies/p1.tif", "overwrite the input"),
        ("denoise image.png out.tif --report image.png", "overwrite the input"),
        ("denoise store.zarr store.zarr/inside/ --format tif", "overwrite the input"),
        ("denoise planes/p2.tif out.tif --method ksvd --noise m.json --save-dictionary m.json", "the input"),
        ("deconvolve planes/p2.tif copies/p1.tif --psf copies/p1.tif", "overwrite the input"),
        ("deconvolve planes/p2.tif copies/p1.tif --psf box --size 3 --background copies/p1.tif", "the input"),
        ("psf stars copies/p1.tif --from copies/p1.tif", "overwrite the input"),
        ("denoise planes copies/p1.tif out/", "both be written to out/p1.tif"),
        ("denoise planes/p10.tif copies/p10.fits out/ --report out/", "both be written to out/p10.png"),
        # The shell expansion of `lowlight denoise planes/*.tif`, with OUTPUT omitted.
        ("denoise planes/p1.tif planes/p10.tif planes/p2.tif", "must be a directory"),
        ("denoise planes out/ --report one.png", "must be a directory"),
    ],
)
def test_path_conflict_fails_without_writing(
    run_failing_cli,
    plane_files,
    write_noisy_image,
    read_pixels,
    take_snapshot,
    command_line,
    expected_message,
):
    for name in ("copies/p1.tif", "copies/p10.fits", "store.zarr"):
        write_noisy_image(name, SMALL_SHAPE)
    Path("link.tif").symlink_to("planes/p1.tif")
    os.link("planes/p1.tif", "hard.tif")
    imsave("image.png", read_pixels("link.tif"))
    ll.NoiseModel(2).save("m.json")
    initial_files = take_snapshot()
    assert expected_message in run_failing_cli(f"{command_line} --overwrite")
    assert take_snapshot() == initial_files


def test_stdout_is_json_when_command_fails_before_first_job(run_cli):
    outcome = run_cli("denoise a.tif b.tif c.tif --json", check=False)
    assert "must be a directory" in json.loads(outcome.stdout)["error"]


def test_file_name_markup_and_control_characters_are_escaped(run_cli, write_noisy_image):
    name = "[red] $\\nope$ \x1b[2J.tif"
    write_noisy_image(name, SMALL_SHAPE)
    stdout = run_cli("denoise", name, "out/", "--report", "out/").stdout
    assert "[red] $\\nope$ \\x1b[2J.tif" in stdout and "\x1b" not in stdout
    assert list_file_names("out") == [name.replace(".tif", ".png"), name]
