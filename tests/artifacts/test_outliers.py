import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from lowlight.artifacts.outliers import (
    compute_inlier_mask,
    find_hot_pixels,
    is_single_pixel_spike,
    reject_cosmic_rays,
    replace_cold_pixels,
)


def simulate_dark_frames():
    return np.random.default_rng(0).normal(100, 2, (20, 32, 32))


def compute_statistics(frames):
    return frames.mean(0), frames.var(0, ddof=1), frames.max(0)


def test_inlier_mask_rejects_outlier_that_a_larger_one_masks():
    values = np.random.default_rng(0).uniform(-1, 1, 1000)
    values[:2] = 1e4, 20
    assert np.flatnonzero(~compute_inlier_mask(values)).tolist() == [0, 1]


def test_inlier_mask_keeps_rare_counts_in_constant_background():
    assert compute_inlier_mask(np.arange(1000) % 200 // 199).all()


@pytest.mark.parametrize(("psf_peak", "expected"), [(0.05, 400), (0.5, 0)])
def test_cold_pixel_is_replaced_unless_psf_explains_it(psf_peak, expected):
    counts = np.full((2, 8, 8), 400, np.float32)
    counts[1, 4, 4] = 0
    assert replace_cold_pixels(counts, 1.0, True, psf_peak)[1, 4, 4] == expected
    assert counts[1, 4, 4] == 0


def test_hot_pixels_are_detected_in_dark_frames():
    frames = simulate_dark_frames()
    frames[:, 3, 7] += 40
    assert np.argwhere(find_hot_pixels(*compute_statistics(frames))).tolist() == [[3, 7]]


def test_single_dark_count_of_photon_counter_is_not_hot_pixel():
    frames = np.zeros((20, 32, 32))
    frames[5, 1, 1], frames[:, 3, 7] = 1, 9
    assert np.argwhere(find_hot_pixels(*compute_statistics(frames))).tolist() == [[3, 7]]


def test_cosmic_ray_rejection_gives_statistics_of_other_frames():
    frames = simulate_dark_frames()
    expected_mean, expected_variance, _ = compute_statistics(frames)
    expected_mean[3, 7], expected_variance[3, 7], _ = compute_statistics(frames[1:, 3, 7])
    frames[0, 3, 7] += 500
    mean, variance = reject_cosmic_rays(*compute_statistics(frames), len(frames))
    assert_allclose(mean, expected_mean)
    assert_allclose(variance, expected_variance)


def test_impulse_is_spike_and_narrow_star_is_not():
    impulse = np.pad([[1.0]], 4)
    assert is_single_pixel_spike(impulse, (4, 4))
    assert not is_single_pixel_spike(ndimage.gaussian_filter(impulse, 0.6)[None], (0, 4, 4))
