"""The options for corrections, error maps and PSFs, and their summaries."""

import numpy as np
import pytest
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll

DENOISE_OPTIONS = "--method bm3d --gain 1"
DECONVOLVE_OPTIONS = "--method richardson_lucy --iterations 3 --gain 1"
FLAT_FRAME = np.random.default_rng(0).poisson(20, (64, 64)).astype(np.uint16)


@pytest.fixture
def star_field():
    photons = np.full((128, 128), 20.0)
    photons[14::25, 14::25] += 1e5
    ll.write("in.tif", ll.simulate(photons, ll.NoiseModel(1), ll.psf.moffat(4.0), seed=0))


def test_defects_are_reported_saved_and_optional(run_cli, read_pixels):
    frame = FLAT_FRAME.copy()
    frame[40, 50] = 900
    ll.write("in.tif", frame)
    assert "replaced: 1" in run_cli(f"denoise in.tif a.tif {DENOISE_OPTIONS} --save-defects map.tif").stdout
    assert np.argwhere(read_pixels("map.tif")).tolist() == [[40, 50]]
    (result,) = run_cli(f"denoise in.tif b.tif {DENOISE_OPTIONS} --correct-defects hot-pixels --json").results
    assert result["defects"]["counts"] == {"hot_pixels": 1} and "replaced: 1" in result["notes"][0]
    run_cli(f"denoise in.tif c.tif {DENOISE_OPTIONS} --correct-defects off")
    assert read_pixels("a.tif").max() < 40 and read_pixels("c.tif").max() > 500


def test_quality_is_in_the_json_and_beside_the_report(run_cli, write_noisy_image):
    write_noisy_image("in.tif")
    (result,) = run_cli("denoise in.tif a.tif --method bm3d --json").results
    assert result["quality"]["channels"][0]["snr_gain"] > 3
    assert "quality" in run_cli("denoise in.tif b.tif --method bm3d --report b.png").stdout


def test_fill_missing_replaces_nan(run_cli, read_pixels):
    ll.write("in.tif", np.where(np.eye(64), np.nan, FLAT_FRAME))
    assert "filled" in run_cli(f"denoise in.tif out.tif {DENOISE_OPTIONS} --fill-missing on").stdout
    assert_allclose(read_pixels("out.tif"), 20, atol=5)


def test_mosaic_note_names_the_option_that_disables_it(run_cli):
    fits.writeto("in.fits", FLAT_FRAME, fits.Header({"BAYERPAT": "RGGB"}))
    assert "--mosaic off" in run_cli(f"denoise in.fits a.fits {DENOISE_OPTIONS}").stdout
    (result,) = run_cli(f"denoise in.fits b.fits {DENOISE_OPTIONS} --mosaic off --device cpu --json").results
    assert (result["settings"]["mosaic"], result["settings"]["device"]) == (False, "cpu")


@pytest.mark.parametrize("value", ["ERR", "out.fits"])
def test_error_map_is_the_err_extension(run_cli, value):
    fits.writeto("in.fits", FLAT_FRAME)
    run_cli(f"denoise in.fits out.fits --gain 1 --std {value}")
    expected = ll.denoise(FLAT_FRAME, ll.NoiseModel(1), return_std=True)
    assert_array_equal([fits.getdata("out.fits", name) for name in ("SCI", "ERR")], expected)


def test_default_psf_is_fitted_and_its_file_repeats_the_result(run_cli, star_field, read_pixels):
    stdout = run_cli(f"deconvolve in.tif a.tif {DECONVOLVE_OPTIONS} --save-psf psf.tif").stdout
    assert "fitted to the point sources" in stdout and "3 iterations" in stdout
    run_cli(f"deconvolve in.tif b.tif {DECONVOLVE_OPTIONS} --psf psf.tif --refine-psf off")
    assert_allclose(read_pixels("a.tif"), read_pixels("b.tif"), rtol=0.01)
    run_cli("psf auto fitted.tif --from in.tif")
    assert read_pixels("fitted.tif").max() == pytest.approx(ll.psf.moffat(4.0).max(), rel=0.1)


def test_wrong_psf_is_refined_unless_that_is_off(run_cli, star_field):
    options = f"{DECONVOLVE_OPTIONS} --psf moffat --fwhm 5 --keep-flux 6 --json"
    (refined,) = run_cli(f"deconvolve in.tif a.tif {options}").results
    (fixed,) = run_cli(f"deconvolve in.tif b.tif {options} --refine-psf off").results
    assert "stretch" in refined["psf"][0] and "--refine-psf off" in " ".join(refined["warnings"])
    assert "stretch" not in fixed["psf"][0] and fixed["settings"]["keep_flux"] == 6


def test_target_fwhm_is_recorded_and_printed(run_cli, star_field):
    stdout = run_cli("deconvolve in.tif out.tif --gain 1 --psf moffat --fwhm 4 --target-fwhm 2.5").stdout
    assert "point sources 2.5 pixels wide" in stdout
    assert ll.read("out.tif").metadata["lowlight"]["settings"]["target_fwhm"] == 2.5


def test_psf_field_is_read_and_saved(run_cli, read_pixels):
    kernels = np.array([[ll.psf.gaussian(sigma, 9) for sigma in (1, 1.5)]] * 2)
    ll.write("field.tif", ll.psf.PSFField(kernels, [np.array([0, 63])] * 2))
    ll.write("in.tif", np.stack([FLAT_FRAME] * 2))
    stdout = run_cli(
        f"deconvolve in.tif out.tif {DECONVOLVE_OPTIONS} --psf field.tif --save-psf used.tif"
    ).stdout
    assert "across the field" in stdout
    assert_allclose(ll.psf.PSFField.from_stack(ll.read("used.tif")).kernels, kernels, rtol=1e-5)


def test_typed_optics_complete_the_metadata_and_are_recorded(run_cli):
    metadata = {"optics": {"na": 0.8, "excitation": [0.92], "modality": "two_photon"}}
    ll.write("in.ome.tif", ll.Stack(FLAT_FRAME, "YX", (0.2, 0.2), ("um", "um"), metadata))
    options = "--na 1.1 --immersion water --mounting-medium Glycerol --refine-psf off"
    assert (
        "two-photon model (NA 1.1,"
        in run_cli(f"deconvolve in.ome.tif out.tif {DECONVOLVE_OPTIONS} {options}").stdout
    )
    parameters = ll.read("out.tif").metadata["lowlight"]["settings"]["refine_psf"][0]["parameters"]
    assert [parameters[key] for key in ("na", "immersion_index", "sample_index")] == [1.1, 1.333, 1.47]
