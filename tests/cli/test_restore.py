from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from matplotlib.image import imread
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll

CAMERA_OPTIONS = "--gain 0.5 --offset 100"


def compute_rmse(image, truth):
    return np.sqrt(np.mean((image - truth) ** 2))


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".ome.zarr", ".fits"])
def test_denoise_output_matches_library_result(run_cli, write_noisy_image, read_pixels, suffix):
    truth = write_noisy_image("in.tif")
    run_cli(f"denoise in.tif out{suffix}")
    assert_array_equal(read_pixels(f"out{suffix}"), ll.denoise(read_pixels("in.tif")))
    assert compute_rmse(read_pixels(f"out{suffix}"), truth) < compute_rmse(read_pixels("in.tif"), truth) / 2


def test_denoise_prints_selected_parameters(run_cli, write_noisy_image):
    write_noisy_image("in.fits")
    fits.setval("in.fits", "GAIN", value=4.0)
    stdout = run_cli(f"denoise in.fits out.fits {CAMERA_OPTIONS}").stdout
    assert "YX, from" in stdout and "--axes" in stdout
    assert "2 ADU/e⁻ (0.5 e⁻/ADU)" in stdout
    assert "0.25 ADU/e⁻ (4 e⁻/ADU), not used" in stdout


def test_json_settings_reproduce_result(run_cli, write_noisy_image, read_pixels):
    write_noisy_image("in.tif", (6, 48, 48), "QYX")
    (result,) = run_cli("denoise in.tif out.tif --axes tyx --strength 1.5 --keep-flux 3 --json").results
    assert (result["axes"], result["outputs"]) == ("TYX", {"image": "out.tif"})
    assert result["settings"]["strength"] == 1.5 and result["settings"]["keep_flux"] == 3
    assert_array_equal(read_pixels("out.tif"), ll.denoise(read_pixels("in.tif"), **result["settings"]))


def test_unnamed_axis_warns_unless_axes_are_explicit(run_cli, write_noisy_image):
    write_noisy_image("in.tif", (2, 48, 48), "QYX")
    assert "--axes ZYX or --axes TYX" in run_cli("denoise in.tif a.tif").stderr
    assert "--axes" not in run_cli("denoise in.tif b.tif --axes QYX").stderr


def test_mask_and_dtype_options_apply_to_output(run_cli, write_noisy_image, read_pixels):
    write_noisy_image("in.tif")
    mask = np.zeros((96, 96), np.uint8)
    mask[10:20, 30] = 1
    ll.write("mask.tif", mask)
    run_cli("denoise in.tif masked.tif --mask mask.tif")
    assert_array_equal(np.isnan(read_pixels("masked.tif")), mask)
    ll.write("bright.tif", 2 * read_pixels("in.tif"))
    assert "clipped" in run_cli("denoise bright.tif small.tif --dtype uint8").stderr
    assert read_pixels("small.tif").dtype == np.uint8


def test_variance_option_accepts_file_or_fits_extension(run_cli, write_noisy_image, read_pixels):
    variance = 2 * (write_noisy_image("in.tif") - 100)
    ll.write("variance.tif", variance)
    extensions = {"SCI": read_pixels("in.tif"), "ERR": np.sqrt(variance)}
    fits.HDUList(
        [fits.PrimaryHDU(), *(fits.ImageHDU(data, name=name) for name, data in extensions.items())]
    ).writeto("in.fits")
    run_cli("denoise in.tif a.tif --variance variance.tif")
    run_cli("denoise in.fits b.tif --variance ERR")
    expected = ll.denoise(read_pixels("in.tif"), variance=variance)
    assert_allclose([read_pixels("a.tif"), read_pixels("b.tif")], [expected] * 2, rtol=1e-4)


def test_saved_dictionary_reproduces_result(run_cli, write_noisy_image, read_pixels):
    write_noisy_image("in.tif", (2, 64, 64), "CYX")
    run_cli(f"denoise in.tif a.tif --method ksvd --save-dictionary d.json {CAMERA_OPTIONS}")
    run_cli(
        f"denoise in.tif b.tif --method ksvd --dictionary d.0.json --dictionary d.1.json {CAMERA_OPTIONS}"
    )
    assert_array_equal(read_pixels("a.tif"), read_pixels("b.tif"))


@pytest.mark.parametrize("command", ["denoise", "deconvolve --psf gaussian --sigma 1 --iterations 3"])
def test_report_reads_the_result_from_the_output(run_cli, write_noisy_image, track_restored_windows, command):
    write_noisy_image("in.tif", (40, 700))
    restored_windows = track_restored_windows()
    run_cli(f"{command} in.tif out.tif --report out.png")
    assert len(restored_windows) == 2  # the result, and the central window for the error map
    assert imread("out.png").std() > 0.05


def test_deconvolve_accepts_psf_file_or_model(run_cli, write_noisy_image, read_pixels):
    write_noisy_image("in.tif")
    run_cli("psf gaussian psf.tif --sigma 1.5")
    options = f"--method richardson_lucy --iterations 4 --background 100 {CAMERA_OPTIONS}"
    run_cli(f"deconvolve in.tif a.tif --psf psf.tif {options}")
    run_cli(f"deconvolve in.tif b.tif --psf gaussian --sigma 1.5 {options}")
    expected = ll.deconvolve(
        read_pixels("in.tif"), ll.psf.gaussian(1.5), ll.NoiseModel(2, 100),
        method="richardson_lucy", iterations=4, background=100,
    )  # fmt: skip
    assert_allclose([read_pixels("a.tif"), read_pixels("b.tif")], [expected] * 2, rtol=1e-5)


def test_volume_psf_relabels_unnamed_axis_as_z(run_cli, write_noisy_image):
    write_noisy_image("in.tif", (8, 32, 32), "QYX")
    (result,) = run_cli(
        "deconvolve in.tif out.tif --psf gaussian --sigma 1,1,1 --iterations 2 --json"
    ).results
    assert result["axes"] == ll.read("out.tif").axes == "ZYX"


@pytest.mark.parametrize("command", ["deconvolve --iterations 2", "simulate"])
def test_explicit_axes_disable_z_inference(run_failing_cli, write_noisy_image, command):
    write_noisy_image("in.tif", (8, 32, 32), "QYX")
    assert "Z" in run_failing_cli(f"{command} in.tif out.tif --psf gaussian --sigma 1,1,1 --axes QYX")


@pytest.mark.parametrize("command", ["deconvolve --iterations 2", "simulate"])
def test_widefield_psf_relabels_unnamed_axis_as_z_unless_axes_are_explicit(
    run_cli, write_noisy_image, command
):
    write_noisy_image("in.tif", (8, 32, 32), "QYX")
    options = "--psf widefield --na 1.2 --emission 520 --pixel-size 0.1 --immersion-index 1.33 --json"
    (inferred,) = run_cli(f"{command} in.tif a.tif {options} --z-step 0.3").results
    (explicit,) = run_cli(f"{command} in.tif b.tif {options} --axes QYX").results
    assert (inferred["axes"], explicit["axes"]) == ("ZYX", "QYX")


def test_missing_optics_error_names_missing_options(run_failing_cli, write_noisy_image):
    write_noisy_image("in.ome.tif", (4, 32, 32), "ZYX", scale=(0.3, 0.1, 0.1), units=["um"] * 3)
    message = run_failing_cli("deconvolve in.ome.tif out.tif --psf widefield --na 1.4")
    assert "--emission" in message and "--immersion-index" in message
    assert "--na" not in message and "--pixel-size" not in message and "--z-step" not in message


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("denoise absent.tif out.tif", "absent.tif does not exist"),
        ("denoise invalid.tif out.tif", "invalid.tif"),
        ("denoise in.tif", "Missing argument"),
        ("denoise in.tif out.bmp", ".ome.tif"),
        ("denoise in.tif nowhere/out.tif", "nowhere"),
        ("denoise in.tif out.tif --report nowhere/out.png", "nowhere"),
        ("denoise in.tif out.tif --report out.pdf", ".png"),
        ("denoise in.tif out.tif --axes ZYX", "3 dimensions"),
        ("denoise in.tif out.tif --image 3", "no image"),
        ("denoise in.tif out.tif --method magic", "bm3d"),
        ("denoise in.tif out.tif --set colour=1", "no setting 'colour'"),
        ("denoise in.tif out.tif --set colour", "NAME=NUMBER"),
        ("denoise in.tif out.tif --strength nan", "strength"),
        ("denoise in.tif out.tif --memory lots", "2GB"),
        ("denoise in.tif out.tif --dtype complex64", "--dtype"),
        ("denoise in.tif out.tif --format fits", "--format"),
        ("denoise in.tif out.tif --gain 0", "gain"),
        ("denoise in.tif out.tif --offset 100", "--gain"),
        ("denoise in.tif out.tif --noise in.tif", "in.tif"),
        ("denoise in.tif out.tif --variance VAR", "VAR"),
        ("denoise in.tif out.tif --save-dictionary d.json", "ksvd"),
        ("denoise in.tif out.tif --scheduler nonsense://x", "scheduler"),
        ("denoise in.tif out.tif --correct-defects dust", "hot-pixels"),
        ("denoise in.tif out.tif --fill-missing maybe", "--fill-missing"),
        ("denoise in.tif out.tif --mosaic RGB", "RGGB"),
        ("denoise in.tif out.tif --device tpu", "device"),
        ("denoise in.tif out.tif --std ERR", "FITS"),
        ("denoise in.tif out.tif --std std.bmp", ".ome.tif"),
        ("deconvolve in.tif out.tif --na 1.4", "--emission"),
        ("deconvolve in.tif out.tif --immersion honey", "glycerol"),
        ("deconvolve in.tif out.tif --method tv --psf box --size 3 --target-fwhm 2", "target_fwhm"),
        ("deconvolve in.tif out.tif --psf gausian", "gaussian"),
        ("deconvolve in.tif out.tif --psf gaussian --sigma wide", "--sigma"),
        ("deconvolve in.tif out.tif --psf in.tif --na 1.4", "--na"),
        ("deconvolve in.tif out.tif --psf gaussian --sigma 1,1,1", "dimensions"),
        ("estimate in.tif --method ml", "reference"),
        ("psf beads out.tif", "--from"),
        ("psf gaussian out.tif --sigma 1 --shape 7.5", "--shape"),
        ("sample dog out.tif", "cells"),
    ],
)
def test_invalid_input_prints_one_error_line_and_writes_nothing(
    run_failing_cli, write_noisy_image, take_snapshot, command_line, expected_message
):
    write_noisy_image("in.tif", (32, 32))
    Path("invalid.tif").write_text("not an image")
    initial_files = take_snapshot()
    assert expected_message in run_failing_cli(command_line)
    assert take_snapshot() == initial_files
