"""Noise estimation and log-likelihood on simulated pairs of a noisy image and its reference."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage, stats
from skimage import data

import lowlight as ll

SCENE = data.camera()[::2, ::2] / 255


def simulate_pair(photons, gain=2.0, offset=100.0, read_noise=3.0, seed=0):
    """Return a noisy image and its noise-free reference, in ADU."""
    rng = np.random.default_rng(seed)
    return gain * rng.poisson(photons) + rng.normal(
        offset, read_noise, photons.shape
    ), gain * photons + offset


@pytest.mark.parametrize("method", ["variance", "cumulant", "ml"])
@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (100, 1), (100, 1e-18)])
def test_estimate_is_accurate_in_any_units(method, offset, unit):
    noisy, clean = simulate_pair(20 * SCENE, offset=offset)
    fit = ll.estimate_noise(noisy * unit, clean * unit, method=method)
    assert fit.channels[0].method == method
    assert fit.warnings == ()
    assert fit.model.gain / unit == pytest.approx(2, rel=0.04)
    assert fit.model.offset / unit == pytest.approx(offset, abs=1.5)
    assert fit.model.read_noise / unit == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize("scene", [SCENE, np.maximum(SCENE - 0.5, 0)])
def test_ml_is_precise_with_resolved_photon_peaks(scene):
    model = ll.estimate_noise(*simulate_pair(30 * scene, gain=20, offset=403, read_noise=4)).model
    assert_allclose([model.gain, model.offset], [20, 403], rtol=1e-3)


@pytest.mark.parametrize(("peak", "gain", "read_noise"), [(2, 1, 0), (500, 1.1, 1.3), (1e6, 0.05, 5)])
def test_ml_gain_is_unbiased_by_quantisation(peak, gain, read_noise):
    noisy, clean = simulate_pair(peak * SCENE, gain, 100, read_noise)
    assert ll.estimate_noise(np.rint(noisy), clean, method="ml").model.gain == pytest.approx(gain, rel=0.025)


def test_ml_is_unbiased_by_clipping_at_both_limits():
    noisy, clean = simulate_pair(5 * SCENE, 0.2, 0, 0.1)
    model = ll.estimate_noise(noisy.clip(0, 1), clean).model
    assert_allclose([model.gain, model.read_noise, model.saturation], [0.2, 0.1, 1], rtol=0.04)


def test_gain_interval_has_nominal_coverage():
    fits = [
        ll.estimate_noise(*simulate_pair(20 * SCENE[::4, ::4], seed=seed), offset=100) for seed in range(100)
    ]
    intervals = np.array([fit.channels[0].intervals["gain"] for fit in fits])
    assert 0.89 <= np.mean((intervals[:, 0] < 2) & (intervals[:, 1] > 2)) < 1


def test_estimate_accepts_rescaled_noisy_average_as_reference():
    frames = [simulate_pair(30 * SCENE, seed=seed)[0] for seed in range(5)]
    fit = ll.estimate_noise(frames[0], np.mean(frames[1:], 0) / 7 - 3)
    assert fit.model.gain == pytest.approx(2, rel=0.04)
    assert "reference contains noise" in " ".join(fit.warnings)


def test_estimate_excludes_hot_missing_and_zero_weight_pixels():
    noisy, clean = simulate_pair(30 * SCENE)
    noisy[:100] += np.random.default_rng(1).normal(0, 9, (100, 256))
    noisy.flat[::301], noisy.flat[::97] = 65535, np.nan
    weights = np.broadcast_to(np.arange(256)[:, None] >= 100, noisy.shape)
    assert ll.estimate_noise(noisy, clean, weights=weights).model.gain == pytest.approx(2, rel=0.04)


def test_lazy_image_has_one_model_per_channel():
    noisy, clean = np.stack([simulate_pair(30 * SCENE, gain) for gain in (1, 4)], 1)
    fit = ll.estimate_noise(da.from_array(noisy), clean, "CYX")
    assert_allclose([model.gain for model in fit.models], [1, 4], rtol=0.04)


@pytest.mark.parametrize(
    ("modify_reference", "message"),
    [
        (lambda clean: clean[1:], "shape"),
        (lambda clean: np.roll(clean, (3, -7), (0, 1)), r"-3 pixels in Y and \+7 in X"),
        (lambda clean: ndimage.shift(clean, (0, 0.5), mode="nearest"), "misaligned"),
        (lambda clean: clean[::-1], "does not match"),
    ],
)
def test_mismatched_reference_raises_value_error(modify_reference, message):
    noisy, clean = simulate_pair(100 * SCENE)
    with pytest.raises(ValueError, match=message):
        ll.estimate_noise(noisy, modify_reference(clean))


def test_swapped_arguments_and_excessive_offset_raise_value_error():
    noisy, clean = simulate_pair(30 * SCENE)
    with pytest.raises(ValueError, match="must be noisier than reference"):
        ll.estimate_noise(clean, noisy)
    with pytest.raises(ValueError, match="exceeds the image's mean"):
        ll.estimate_noise(noisy, clean, offset=1e4)


def test_uniform_reference_gives_zero_gain():
    fit = ll.estimate_noise(*simulate_pair(np.full((64, 64), 1000.0)))
    assert fit.model.gain == 0
    assert "not measurable" in fit.warnings[0]


def test_log_likelihood_matches_poisson_and_gaussian_limits():
    counts = np.random.default_rng(0).poisson(3 * SCENE + 0.1)
    expected = stats.poisson.logpmf(counts, 3 * SCENE + 0.1).mean()
    assert ll.log_likelihood(counts, 3 * SCENE + 0.1, ll.NoiseModel(1)) == pytest.approx(expected, abs=1e-4)
    noisy, clean = simulate_pair(0 * SCENE)
    expected = stats.norm.logpdf(noisy, 100, 3).mean()
    assert ll.log_likelihood(noisy, clean, ll.NoiseModel(0, 0, 3)) == pytest.approx(expected, abs=1e-4)


def test_cnn_is_accurate_on_held_out_image():
    noisy, _ = simulate_pair(20 * data.stereo_motorcycle()[0].mean(-1) / 255, 0.05, 0, 0.1)
    assert_allclose(ll.estimate_noise(noisy, method="cnn").model.to_pogain(), (20, 0.1), rtol=0.25)


@pytest.mark.parametrize(
    "image", [simulate_pair(30 * SCENE)[0], SCENE, simulate_pair(20 * SCENE, 0.05, 0, 0.5)[0]]
)
def test_cnn_rejects_input_outside_training_range(image):
    with pytest.raises(ValueError, match="was trained on"):
        ll.estimate_noise(image, method="cnn")


def test_alignment_check_accepts_bright_smooth_scene():
    noisy, clean = simulate_pair(1e6 * data.camera()[:64] / 255)
    model = ll.estimate_noise(noisy, clean).model
    assert model.gain * (clean.mean() - model.offset) + model.read_noise**2 == pytest.approx(
        np.var(noisy - clean), rel=0.02
    )


@pytest.mark.parametrize("seed", range(4))
def test_ml_interval_is_valid_for_barely_measurable_gain(seed):
    noisy, clean = simulate_pair(1e6 * np.tile(data.camera()[:64], 3) / 255, seed=seed)
    lower, upper = ll.estimate_noise(noisy, clean, method="ml").channels[0].intervals["gain"]
    assert lower - (upper - lower) < 2 < upper + (upper - lower)


def test_ml_maximises_exact_likelihood_of_bright_scene():
    noisy, clean = simulate_pair(2000 * SCENE)
    model = ll.estimate_noise(noisy, clean, method="ml", offset=100).model
    max_log_likelihood = ll.log_likelihood(noisy, clean, model)
    for gain_factor, read_noise_factor in [(1.01, 1), (0.99, 1), (1, 1.4), (1, 0.7)]:
        perturbed_model = ll.NoiseModel(model.gain * gain_factor, 100, model.read_noise * read_noise_factor)
        assert ll.log_likelihood(noisy, clean, perturbed_model) < max_log_likelihood


def test_cumulant_method_requires_offset_for_uniform_scene():
    noisy, clean = simulate_pair(np.full((256, 256), 5.0))
    assert "specify offset" in ll.estimate_noise(noisy, clean, method="cumulant").warnings[0]
    fit = ll.estimate_noise(noisy, clean, method="cumulant", offset=100)
    assert fit.model.gain == pytest.approx(2, rel=0.15)
    assert not any("specify offset" in warning for warning in fit.warnings)


def test_fit_to_a_minority_of_unclipped_pixels_gives_a_warning():
    photons = np.tile(np.linspace(1, 60, 256), (256, 1))
    image = ll.simulate(photons, ll.NoiseModel(2, 0, 2, saturation=70))
    warning_messages = ll.estimate_noise(image, 2 * photons, method="variance").warnings
    assert any("clear of clipping" in message for message in warning_messages)
