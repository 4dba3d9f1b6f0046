import json
from dataclasses import replace

import dask.array as da
import imagecodecs
import numpy as np
import pytest
from helpers import make_blobs
from numpy.testing import assert_allclose
from scipy import ndimage
from skimage import data

import lowlight as ll
from lowlight.api.estimate import check_noise_models
from lowlight.api.inputs import InputImage

CAMERA = ll.NoiseModel(2.2, 100, 3)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def scene():
    return ndimage.gaussian_filter(data.camera()[::2, ::2] / 255, 2) * 80


@pytest.fixture(scope="module")
def frame(scene):
    return ll.simulate(scene, CAMERA, quantise=True)


def estimate_gain(image, **options):
    return ll.estimate_noise(image, **options).model.gain


def has_warning(image, text, **options):
    return any(text in warning for warning in ll.estimate_noise(image, **options).warnings)


@pytest.mark.parametrize("method", ["blind", "foi"])
def test_variance_line_matches_true_model(frame, method):
    fit = ll.estimate_noise(frame, method=method)
    levels = np.array([120, 250])
    assert_allclose(fit.model.variance(levels), CAMERA.variance(levels), rtol=0.05)
    assert fit.model.correlation.is_white and fit.model.saturation is None and not fit.warnings
    assert "not separated" in json.loads(json.dumps(fit.to_dict()))["channels"][0]["offset_source"]


@pytest.mark.parametrize("method", ["blind", "foi", "temporal"])
def test_confidence_intervals_cover_true_values(scene, method):
    covered = []
    for seed in range(50):
        frames = ll.simulate(np.stack([scene[::2, ::2]] * 2), CAMERA, seed=seed)
        intervals = ll.estimate_noise(frames, axes="TYX", method=method, offset=100).channels[0].intervals
        covered += [lower <= getattr(CAMERA, name) <= upper for name, (lower, upper) in intervals.items()]
    assert len(covered) >= 96 and np.mean(covered) >= 0.86
    assert np.ptp(intervals["gain"]) < 0.15 * CAMERA.gain


def test_inconsistent_offset_is_reported_and_ignored(frame):
    assert has_warning(frame, "offset 0 is not used", offset=0)
    assert estimate_gain(frame, offset=0) == estimate_gain(frame)


@pytest.mark.parametrize(("factor", "shift"), [(1e-18, 0), (1e12, 0), (1, -500), (1, 1e9)])
def test_estimate_is_equivariant_to_scale_and_shift(frame, factor, shift):
    original = ll.estimate_noise(frame).model
    rescaled = ll.estimate_noise((frame.astype(float) + shift) * factor).model
    assert rescaled.gain / factor == pytest.approx(original.gain, rel=2e-3)
    assert rescaled.offset / factor - shift == pytest.approx(original.offset, abs=0.1)


# Each function takes an image and an array of uniform random numbers of the same shape.
CORRUPTIONS = {
    "saturation": lambda image, uniform: np.minimum(image, np.percentile(image, 88)),
    "full well": lambda image, uniform: np.minimum(image, 230) + 2 * uniform,
    "hot pixels": lambda image, uniform: np.where(uniform < 0.002, 4000, image),
    "cold pixels": lambda image, uniform: np.where(uniform < 0.003, 0, image),
    "sentinel values": lambda image, uniform: np.where(uniform < 0.002, np.float32(-3e38), image),
    "missing pixels": lambda image, uniform: np.where(uniform < 0.05, np.nan, image),
    "zero padding": lambda image, uniform: np.pad(image, (3, 61)),
    "mostly empty mosaic": lambda image, uniform: np.pad(image, (0, 2304)),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_gain_estimate_is_robust_to_outliers(frame, corruption):
    corrupted = CORRUPTIONS[corruption](frame, np.random.default_rng(0).random(frame.shape))
    assert estimate_gain(corrupted) == pytest.approx(CAMERA.gain, rel=0.07)


def test_gain_estimate_is_robust_to_clipping_at_minimum(scene):
    gains = [estimate_gain(np.maximum(ll.simulate(scene, CAMERA, seed=seed), 125)) for seed in range(12)]
    # The unclipped levels determine each gain to about 5 %.
    assert np.mean(gains) == pytest.approx(CAMERA.gain, rel=0.05)


def test_gain_estimate_is_robust_to_hot_pixels_in_dim_scene(scene):
    frame = ll.simulate(scene / 6, CAMERA)
    hot_mask = np.random.default_rng(0).random(frame.shape) < 0.002
    assert estimate_gain(np.where(hot_mask, 4000, frame)) == pytest.approx(CAMERA.gain, rel=0.07)


def test_foi_corrects_for_clipping(frame):
    fit = ll.estimate_noise(np.clip(frame, 115, 250), method="foi")
    assert fit.model.gain == pytest.approx(CAMERA.gain, rel=0.07) and fit.model.saturation == 250


@pytest.mark.parametrize("widths", [(0.6, 0.6), (0.9, 0.9), (0, 0.45)])
def test_correlation_estimate_matches_true_model(scene, widths):
    expected = replace(CAMERA, correlation=ll.Correlation(*widths))
    model = ll.estimate_noise(ll.simulate(scene, expected)).model
    assert_allclose(model.correlation.autocorrelation(2), expected.correlation.autocorrelation(2), atol=0.04)
    assert model.variance(200) == pytest.approx(expected.variance(200), rel=0.1)


@pytest.mark.parametrize("name", ["camera", "coins", "gravel", "brick"])
def test_textured_image_gives_white_noise_model(name):
    assert ll.estimate_noise(ll.simulate(getattr(data, name)(), CAMERA, peak=200)).model.correlation.is_white


def test_variance_estimate_is_robust_to_crowded_stars():
    rng = np.random.default_rng(0)
    stars = ndimage.gaussian_filter((rng.random((256, 256)) < 0.02) * 3e3 * rng.pareto(1.5, (256, 256)), 0.9)
    model = ll.estimate_noise(ll.simulate(stars + 50, CAMERA)).model
    assert model.correlation.is_white and model.variance(230) < 2 * CAMERA.variance(230)


def test_gain_is_measurable_in_steep_smooth_scene():
    assert estimate_gain(ll.simulate(make_blobs((160, 160), 2000), CAMERA)) == pytest.approx(
        CAMERA.gain, rel=0.2
    )


def test_flat_field_gives_constant_noise_model():
    sky = ll.simulate(np.full((256, 256), 200), CAMERA)
    fit = ll.estimate_noise(np.where(np.random.default_rng(3).random(sky.shape) < 0.01, 250, sky))
    assert fit.model.gain == 0 and "not measurable" in fit.notes[0] and not fit.warnings
    assert fit.model.read_noise == pytest.approx(sky.std(), rel=0.03)


@pytest.mark.parametrize("photons", [0.003, 0.03, 2])
def test_flat_field_of_counts_gives_pure_poisson_model(photons):
    model = ll.estimate_noise(3 * np.random.default_rng(0).poisson(photons, (256, 256)) + 7).model
    assert (model.gain, model.offset, model.read_noise) == pytest.approx((3, 7, 0))


@pytest.mark.parametrize("shape", [(1, 2), (5, 7), (1, 200), (300, 3), (9, 9), (20, 20), (3, 2, 40)])
def test_small_image_variance_is_approximately_correct(shape):
    image = ll.simulate(np.full(shape, 30), CAMERA)
    model = ll.estimate_noise(image, axes="TYX"[-len(shape) :]).model
    assert 0.3 < model.variance(image.mean()) / image.var() < 3


def test_channels_have_separate_models_and_constant_channels_have_none(frame):
    fit = ll.estimate_noise(np.stack([frame, 5 * frame, 0 * frame, np.nan * frame], -1))
    assert fit.models[1].gain == pytest.approx(5 * fit.models[0].gain, rel=1e-3)
    assert fit.models[2:] == [None, None] and fit.warnings[0].startswith("channel 2")


def test_temporal_estimate_is_robust_to_texture_bleaching_and_motion(scene):
    textured_scene = scene * np.random.default_rng(0).uniform(0.3, 1.7, scene.shape)
    movie = np.stack([textured_scene * 0.98**index for index in range(4)])
    for index, plane in enumerate(movie):
        plane[100:140, 20 * index : 20 * index + 40] += 200
    fit = ll.estimate_noise(ll.simulate(movie, CAMERA), axes="TYX")
    assert fit.channels[0].method == "temporal" and fit.model.gain == pytest.approx(CAMERA.gain, rel=0.03)


@pytest.mark.parametrize("averaged_count", [3, 0])
def test_temporally_correlated_frames_use_blind_estimator(scene, averaged_count):
    frames = ll.simulate(np.stack([scene] * 6), CAMERA)
    movie = np.stack(
        [
            frames[start : start + averaged_count].mean(0) if averaged_count else frames[0]
            for start in range(4)
        ]
    )
    assert estimate_gain(movie, axes="TYX") == pytest.approx(CAMERA.gain / (averaged_count or 1), rel=0.05)


@pytest.mark.parametrize("axes", ["QYX", "TYX"])
def test_long_stack_estimate_reads_bounded_sample(scene, axes):
    read_block_ids = []

    def simulate_plane(block_id=None):
        read_block_ids.append(block_id)
        return ll.simulate(scene[None, ::2, ::2], CAMERA, seed=block_id[0])

    stack = da.map_blocks(
        simulate_plane, chunks=((1,) * 5000, (128,), (128,)), meta=np.empty((0, 0, 0), np.float32)
    )
    assert estimate_gain(stack, axes=axes) == pytest.approx(CAMERA.gain, rel=0.04)
    assert len(set(read_block_ids)) <= 12 + 2  # the test for a colour mosaic reads up to two more planes


def test_processed_pixels_produce_warning(frame, scene):
    assert has_warning(ndimage.gaussian_filter(frame, 1.1), "already denoised")
    assert has_warning(np.rint(frame / 70), "below one grey level")
    assert has_warning(ll.simulate(20 * scene, ll.NoiseModel(1)) ** (1 / 3), "gamma")
    assert has_warning(
        imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode((frame / 2).astype(np.uint8), level=50)), "JPEG"
    )


def test_model_check_warns_only_beyond_factor_of_two(frame, scene):
    def get_model_warnings(image, model):
        return check_noise_models(InputImage.from_input(image), [model])

    assert get_model_warnings(frame, replace(CAMERA, gain=1 / 2.2))
    assert get_model_warnings(frame, replace(CAMERA, gain=7))
    correlated = ll.simulate(scene, replace(CAMERA, correlation=ll.Correlation(0.9, 0.9)))
    textured = [ll.simulate(photograph, CAMERA, peak=3000) for photograph in (data.grass(), data.camera())]
    for image in (frame, correlated, *textured, np.pad(frame, 90), np.maximum(frame, 200), frame[:5, :7]):
        assert not get_model_warnings(image, CAMERA)
    assert not get_model_warnings(np.random.default_rng(0).poisson(0.03, (256, 256)), ll.NoiseModel(1))


@pytest.mark.parametrize(
    ("invalid_arguments", "expected_message"),
    [
        ({"method": "x"}, "auto"),
        ({"method": "ml"}, "reference"),
        ({"method": "temporal"}, "T"),
        ({"offset": "1"}, "offset"),
    ],
)
def test_invalid_argument_raises_value_error(frame, invalid_arguments, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        ll.estimate_noise(frame, **invalid_arguments)
