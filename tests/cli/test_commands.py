import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from helpers import make_blobs
from matplotlib.image import imread
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll
from lowlight import samples
from lowlight.cli import app, console

COMMANDS = typer.main.get_command(app).commands
MANUAL_PATH = Path(__file__).parents[2] / "docs" / "cli.md"


def test_help_does_not_import_slow_modules():
    script = f"""
import sys
from lowlight.cli import main
assert not any(main([*command, "--help"]) for command in [[], *([name] for name in {list(COMMANDS)})])
sys.exit(" ".join({{"numpy", "scipy", "numba", "dask", "matplotlib", "rich"}} & set(sys.modules)) or None)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert "--read-noise" in process.stdout


def test_manual_lists_exactly_the_commands_and_options():
    text = MANUAL_PATH.read_text(encoding="utf-8")
    option_names = {
        name for command in COMMANDS.values() for parameter in command.params for name in parameter.opts
    }
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)) - {"--help", "--version"} == {
        name for name in option_names if name.startswith("--")
    }
    assert set(re.findall(r"^\| `lowlight (\w+)", text, re.MULTILINE)) == set(COMMANDS)


def test_version_option_prints_version(run_cli):
    assert run_cli("--version").stdout == f"lowlight {ll.__version__}\n"


def test_progress_log_includes_remaining_time(run_cli, write_noisy_image, monkeypatch):
    write_noisy_image("in.tif", (4, 48, 48), "QYX")
    monkeypatch.setattr(console, "LOG_INTERVAL_SECONDS", 0)
    assert re.search(r"computing: 100\.0%, 0:00:00 remaining", run_cli("denoise in.tif a.tif").stderr)
    quiet = run_cli("denoise in.tif b.tif --quiet")
    assert not quiet.stdout and "remaining" not in quiet.stderr


def test_estimate_recovers_simulated_gain(run_cli, read_pixels):
    ll.write("clean.tif", make_blobs((384, 384)))
    run_cli("simulate clean.tif noisy.tif --gain 0.25 --offset 100 --read-noise 2 --peak 200 --seed 3")
    assert_array_equal(
        read_pixels("noisy.tif"),
        ll.simulate(read_pixels("clean.tif"), ll.NoiseModel(4, 100, 8), None, 200, 3),
    )
    (result,) = run_cli("estimate noisy.tif --offset 100 --save model.json --report fit.png --json").results
    model = ll.NoiseModel.load("model.json")
    assert model.gain == result["fit"]["channels"][0]["model"]["gain"] == pytest.approx(4, rel=0.1)
    assert model.offset == 100 and Path("fit.png").exists()
    (result,) = run_cli("denoise noisy.tif out.tif --noise model.json --json").results
    assert result["settings"]["noise"] == [model.to_dict()]


def test_estimate_with_reference_recovers_gain(run_cli, write_noisy_image):
    ll.write("truth.tif", write_noisy_image("in.tif", (192, 192)))
    (result,) = run_cli("estimate in.tif --reference truth.tif --method variance --json").results
    (channel,) = result["fit"]["channels"]
    assert channel["method"] == "variance" and channel["model"]["gain"] == pytest.approx(2, rel=0.1)


def test_simulate_convolves_with_psf(run_cli, read_pixels):
    scene = np.zeros((33, 33))
    scene[16, 16] = 1e8
    ll.write("star.tif", scene)
    run_cli("simulate star.tif out.tif --psf box --size 3")
    assert_allclose(read_pixels("out.tif")[15:18, 15:18], 1e8 / 9, rtol=0.01)


def test_calibrate_recovers_detector_parameters(run_cli):
    for name, level in (("dark", 0), ("dim", 50), ("bright", 400)):
        frames = ll.simulate(np.full((8, 64, 64), level), ll.NoiseModel(2, 100, 3), seed=level)
        ll.write(f"{name}.tif", frames)
    run_cli("calibrate camera.json --darks dark.tif --flats dim.tif --flats bright.tif --report camera.png")
    model = ll.NoiseModel.load("camera.json")
    assert_allclose([model.gain, model.offset, model.read_noise], [2, 100, 3], rtol=0.05)


def test_psf_from_stars_matches_true_psf(run_cli, read_pixels):
    run_cli("sample stars stars.fits")
    assert "stars" in run_cli("psf stars psf.fits --from stars.fits --shape 31 --report psf.png").stderr
    truth = samples.stars_psf().data
    assert np.abs(read_pixels("psf.fits") - truth).max() < 0.1 * truth.max()


def test_psf_model_uses_voxel_size_of_image(run_cli, write_noisy_image, read_pixels):
    write_noisy_image("in.ome.tif", (4, 32, 32), "ZYX", scale=(0.3, 0.1, 0.1), units=["um"] * 3)
    optics = "--na 1.2 --emission 520 --immersion-index 1.33"
    run_cli(f"psf widefield psf.ome.tif --from in.ome.tif {optics} --shape 9,21,21")
    assert_allclose(
        read_pixels("psf.ome.tif"), ll.psf.widefield(1.2, 0.52, 0.1, 0.3, 1.33, shape=(9, 21, 21))
    )


def test_info_prints_metadata_and_history(run_cli, write_noisy_image):
    calibration = {"scale": (1, 0.1, 0.1), "units": ("", "um", "um")}
    write_noisy_image(
        "in.ome.tif", (2, 48, 48), "CYX", metadata={"channel_names": ["DAPI", "GFP"]}, **calibration
    )
    run_cli("denoise in.ome.tif out.ome.zarr --method bm3d")
    stdout = run_cli("info out.ome.zarr").stdout
    assert all(text in stdout for text in ("2 × 48 × 48", "CYX", "X 0.1 um", "DAPI, GFP", "denoise, bm3d"))
    assert [result["dtype"] for result in run_cli("info . --json").results] == ["uint16", "float32"]


def test_demo_without_display_saves_png_and_overwrites_only_demo_output(
    run_cli, run_failing_cli, monkeypatch
):
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    png_path = Path("lowlight-demo.png")
    png_path.write_text("user file")
    assert "exists" in run_failing_cli("demo") and png_path.read_text() == "user file"
    png_path.unlink()
    run_cli("demo")
    run_cli("demo")
    before, after = np.array_split(imread(png_path)[100:, :, 0], 2, axis=1)
    assert np.abs(np.diff(after)).mean() < np.abs(np.diff(before)).mean() / 2


def test_demo_opens_napari(run_cli, monkeypatch):
    import napari

    layer_data = {}

    def capture_layers():
        viewer = napari.current_viewer()
        layer_data.update({layer.name: layer.data for layer in viewer.layers})
        viewer.close()

    monkeypatch.setattr(napari, "run", capture_layers)
    run_cli("demo")
    assert_array_equal(layer_data["cells restored"], ll.denoise(layer_data["cells"]))
