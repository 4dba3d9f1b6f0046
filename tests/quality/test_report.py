import json
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import make_blobs
from scipy import ndimage, signal

import lowlight as ll
from lowlight.api.deconvolve import plan_deconvolve
from lowlight.api.denoise import plan_denoise
from lowlight.api.quality import assess_quality

CAMERA = ll.NoiseModel(gain=2, offset=100, read_noise=3)
SIDE, PSF_SIGMA = 192, 1.5
PSF = ll.psf.gaussian(PSF_SIGMA)


@dataclass(frozen=True)
class FilterMethod(ll.Method):
    """A Gaussian filter, plus a fixed random pattern that stands for a prior's invented detail."""

    sigma: float = 1.0
    pattern_amplitude: float = 0.0

    def get_requirements(self, is_volume):
        return ll.TileRequirements((0, 16, 16), 16)

    def restore_tile(self, tile, context):
        pattern = np.random.default_rng(5).standard_normal(tile.counts.shape, np.float32)
        return (
            ndimage.gaussian_filter(tile.counts, self.sigma, axes=(1, 2)) + self.pattern_amplitude * pattern
        )


def blur(scene, sigma=PSF_SIGMA):
    return ndimage.gaussian_filter(scene, sigma, axes=(-2, -1))


def make_filaments(peak):
    rng, scene = np.random.default_rng(1), np.zeros((SIDE, SIDE))
    for angle in rng.uniform(0, np.pi, 20):
        points = rng.uniform(0, SIDE, (2, 1)) + np.outer(
            [np.sin(angle), np.cos(angle)], np.arange(-150, 150, 0.3)
        )
        np.add.at(scene, tuple(points[:, ((points >= 0) & (points < SIDE)).all(axis=0)].astype(int)), 1)
    return peak * (0.02 + blur(scene, 0.7) / blur(scene, 0.7).max())


def make_stars():
    """Return 36 stars that are blurred by `PSF`."""
    scene = np.zeros((SIDE, SIDE))
    scene[16::32, 16::32] = np.random.default_rng(2).uniform(3e3, 5e4, (6, 6))
    return 20 + signal.fftconvolve(scene, PSF, "same")


def simulate(scene):
    return ll.simulate(scene, CAMERA, seed=3)


def assess_channel(plan, read_result=None):
    (channel,) = assess_quality(plan, read_result).channels
    return channel


def compute_true_gain(image, result, scene):
    truth = CAMERA.gain * scene + CAMERA.offset
    return 10 * np.log10(np.mean((image - truth) ** 2) / np.mean((result - truth) ** 2))


@pytest.mark.parametrize("amplitude", [8, 40])
def test_resolution_before_matches_the_analytic_value(amplitude):
    scene = 100 + blur(np.random.default_rng(0).normal(0, amplitude, (256, 256)))
    # The FRC is S / (S + 2N) for signal power S and noise power N, so it is 1/7 where S = N / 3.
    noise_power = 100 + (CAMERA.read_noise / CAMERA.gain) ** 2
    expected = 2 * np.pi * PSF_SIGMA / np.sqrt(np.log(3 * amplitude**2 / noise_power))
    channel = assess_channel(plan_denoise(simulate(scene), CAMERA))
    assert channel.resolution_before == pytest.approx(expected, rel=0.12)


def test_linear_filter_gains_no_resolution():
    channel = assess_channel(plan_denoise(simulate(blur(make_filaments(100))), CAMERA, method=FilterMethod()))
    assert channel.resolution_after == pytest.approx(channel.resolution_before, rel=0.03)


def test_detail_from_the_prior_gains_no_resolution():
    method = FilterMethod(pattern_amplitude=1)
    channel = assess_channel(plan_denoise(simulate(blur(make_filaments(100))), CAMERA, method=method))
    assert min(channel.ring_correlation.unvalidated) > 1 / 7
    assert channel.resolution_after >= channel.resolution_before


def test_resolution_after_is_finer_and_correlates_with_the_scene():
    scene = make_filaments(50)
    plan = plan_deconvolve(simulate(blur(scene)), PSF, CAMERA, refine_psf=False)
    channel = assess_channel(plan)
    assert channel.resolution_after < 0.95 * channel.resolution_before
    radii = np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIDE)] * 2))
    ring_mask, taper = abs(radii - 1 / channel.resolution_after) < 0.01, np.outer(*[np.hanning(SIDE)] * 2)
    result, truth = (np.fft.fft2(taper * (a - a.mean()))[ring_mask] for a in (plan.compute(), scene))
    assert np.vdot(result, truth).real > 0.5 * np.linalg.norm(result) * np.linalg.norm(truth)


def test_blank_image_has_no_resolution_flux_or_warning():
    report = assess_quality(plan_denoise(simulate(np.full((128, 128), 5.0)), CAMERA))
    (channel,) = report.channels
    assert (channel.resolution_before, channel.resolution_after, channel.flux_ratio) == (None, None, None)
    assert (channel.source_count, report.warnings) == (0, ())


@pytest.mark.parametrize(("peak", "method"), [(20, "auto"), (300, "auto"), (300, FilterMethod(3))])
def test_denoising_gain_matches_the_true_gain(peak, method):
    image = simulate(scene := blur(make_filaments(peak)))
    plan = plan_denoise(image, CAMERA, method=method)
    error = assess_channel(plan).snr_gain - compute_true_gain(image, plan.compute(), scene)
    assert -2.5 < error < 0.5


@pytest.mark.parametrize("keywords", [{}, {"method": "richardson_lucy", "iterations": 150}])
def test_deconvolution_gain_matches_the_true_gain(keywords):
    image = simulate(blur(scene := make_filaments(300)))
    plan = plan_deconvolve(image, PSF, CAMERA, refine_psf=False, **keywords)
    channel = assess_channel(plan)
    assert channel.snr_gain == pytest.approx(compute_true_gain(image, plan.compute(), scene), abs=2)
    assert channel.residual.verdict == "noise"


def test_point_source_widths_match_the_psf_and_the_target():
    channel = assess_channel(plan_deconvolve(simulate(make_stars()), PSF, CAMERA, target_fwhm=2.5))
    assert channel.source_count >= 30
    assert channel.fwhm_before == pytest.approx(2.355 * PSF_SIGMA, rel=0.05)
    assert channel.fwhm_after == pytest.approx(2.5, rel=0.08)
    assert channel.residual.verdict == "noise"


def test_flux_ratios_match_a_known_loss():
    scene = make_stars()
    result = CAMERA.gain * (20 + 0.8 * (scene - 20)) + CAMERA.offset
    channel = assess_channel(plan_denoise(simulate(scene), CAMERA), result.__getitem__)
    assert [channel.flux_ratio, channel.source_flux_ratio] == pytest.approx([0.8, 0.8], abs=0.02)
    assert channel.residual.verdict == "lost_signal"


def test_exact_result_has_a_residual_of_one_sigma():
    scene = blur(make_filaments(100))
    report = assess_quality(plan_denoise(simulate(scene), CAMERA), (2 * scene + 100).__getitem__)
    assert report.channels[0].residual.std == pytest.approx(1, abs=0.02)
    assert report.warnings == ()


@pytest.mark.parametrize(
    ("sigma", "keywords", "expected"),
    [(2.3, {}, "wrong_psf"), (PSF_SIGMA, {"method": "richardson_lucy", "iterations": 2}, "lost_signal")],
)
def test_residual_separates_a_wrong_psf_from_lost_signal(sigma, keywords, expected):
    image = simulate(blur(make_filaments(500)))
    report = assess_quality(
        plan_deconvolve(image, ll.psf.gaussian(sigma), CAMERA, refine_psf=False, **keywords)
    )
    assert report.channels[0].residual.verdict == expected
    assert len(report.warnings) == 1
    assert (report.channels[0].snr_gain is None) == (expected == "wrong_psf")


@pytest.mark.parametrize(("sigma", "expected"), [(PSF_SIGMA, "noise"), (2.0, "wrong_psf")])
def test_bright_stars_reject_only_a_wrong_psf(sigma, expected):
    plan = plan_deconvolve(simulate(make_stars()), ll.psf.gaussian(sigma), CAMERA, refine_psf=False)
    assert assess_channel(plan).residual.verdict == expected


@pytest.mark.parametrize("factor", [0.5, 2])
def test_wrong_noise_model_is_measured_and_withholds_the_resolution(factor):
    model = ll.NoiseModel(CAMERA.gain / factor, CAMERA.offset, CAMERA.read_noise / factor**0.5)
    channel = assess_channel(plan_denoise(simulate(blur(make_filaments(100))), model))
    assert (channel.residual.verdict, channel.resolution_after) == ("wrong_noise_model", None)
    assert channel.residual.noise_ratio == pytest.approx(factor, rel=0.15)


def test_volume_has_an_axial_width():
    scene = np.zeros((24, 72, 72))
    scene[12, 14::22, 14::22] = 3e4
    image = simulate(5 + ndimage.gaussian_filter(scene, (2, 1.2, 1.2)))
    channel = assess_channel(plan_denoise(image, CAMERA, "ZYX"))
    assert [channel.axial_fwhm_before, channel.fwhm_before] == pytest.approx([4.71, 2.83], rel=0.08)


def test_defocused_light_does_not_reject_the_true_psf():
    psf = ll.psf.widefield(1.2, 0.52, 0.1, 0.25, 1.33, shape=(17, 33, 33))
    z, y, x = np.ogrid[-10:10, -28:28, -28:28]
    scene = 3 + 900 * (abs(np.sqrt((2.5 * z) ** 2 + y**2 + x**2) - 14) < 1.5)
    plan = plan_deconvolve(ll.simulate(scene, CAMERA, psf), psf, CAMERA, refine_psf=False)
    assert assess_channel(plan).residual.verdict == "noise"


def test_mosaic_has_figures_per_lattice_in_pixels_of_the_image():
    stars = np.zeros((SIDE, SIDE))
    stars[24::48, 24::48] = 2e5
    report = assess_quality(plan_denoise(simulate(20 + blur(stars, 3)), CAMERA, mosaic="RGGB"))
    assert [channel.fwhm_before for channel in report.channels] == pytest.approx([2.355 * 3] * 4, rel=0.1)


def test_report_counts_defects_and_names_channels():
    data = simulate(make_blobs((3, 96, 96)))
    data[0, 10::20, 10::20] += 3000
    data[1], data[2, :30] = 7, np.nan
    stack = ll.Stack(
        data, "CYX", (1, 0.1, 0.1), ("", "µm", "µm"), {"channel_names": ["DAPI", "blank", "GFP"]}
    )
    report = assess_quality(plan_denoise(stack))
    values, lines = json.loads(json.dumps(report.to_dict(), allow_nan=False)), report.describe()
    assert values == report.to_dict()
    assert (sum(values["defects"]["counts"].values()), values["channels"][1]) == (25, None)
    assert values["channels"][2]["sample_pixel_count"] == 66 * 96
    assert lines[0].startswith("DAPI: Resolution") and lines[0].endswith("µm)") and "25 px" in lines[-1]


def test_report_of_huge_image_reads_a_bounded_sample():
    frame, windows = simulate(make_blobs((1, 256, 256))), []
    image = np.broadcast_to(frame, (100_000, 256, 256))
    plan = plan_denoise(image, CAMERA, "QYX", correct_defects=False)
    assess_quality(plan, lambda window: windows.append(window) or image[window])
    assert 0 < sum(image[window].size for window in windows) <= 200_000


def test_movie_gain_matches_the_true_gain():
    scene = np.broadcast_to(make_blobs((48, 48), 10), (64, 48, 48))
    plan = plan_denoise(image := simulate(scene), CAMERA, "TYX")
    channel = assess_channel(plan)
    assert -4 < channel.snr_gain - compute_true_gain(image, plan.compute(), scene) < 1
    assert channel.resolution_after < channel.resolution_before


@pytest.mark.parametrize("shape", [(4, 4), (1, 200), (30, 9)])
def test_tiny_image_has_no_ring_correlation(shape):
    assert assess_channel(plan_denoise(simulate(np.full(shape, 20.0)), CAMERA)).ring_correlation is None


def test_plan_with_no_strength_has_no_figures():
    assert assess_quality(plan_denoise(simulate(make_blobs((32, 32))), strength=0)).channels == (None,)


def test_progress_increases_to_one():
    fractions = []
    assess_quality(plan_denoise(simulate(make_blobs((2, 32, 32))), CAMERA, "CYX"), progress=fractions.append)
    assert np.diff(fractions).min() > -1e-9 and len(set(fractions)) > 8 and fractions[-1] == 1


def test_array_in_place_of_plan_is_rejected():
    with pytest.raises(ValueError, match=r"plan must be .* not ndarray"):
        assess_quality(np.zeros((8, 8)))
