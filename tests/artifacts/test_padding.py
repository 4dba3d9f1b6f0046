import numpy as np
from numpy.testing import assert_array_equal

from lowlight.artifacts.padding import (
    classify_blocks,
    find_constant_padding,
    find_impossible_counts,
    find_zero_padding,
)


def simulate_counts(mean):
    return np.random.default_rng(0).poisson(mean, (1, 64, 64)).astype(np.float32)


def test_constant_border_far_below_signal_is_padding():
    counts = np.pad(simulate_counts(100), [(0, 0), (4, 0), (0, 0)])
    counts[0, 30, 30] = np.nan
    assert_array_equal(find_constant_padding(counts, lambda mean: mean), counts == 0)


def test_sparse_counts_and_isolated_zeros_are_not_constant_padding():
    assert find_constant_padding(simulate_counts(0.5), lambda mean: mean) is None
    counts = simulate_counts(100)
    counts[0, 0, :31] = 0
    assert find_constant_padding(counts, lambda mean: mean) is None


def test_impossible_count_threshold_depends_on_read_variance():
    counts = np.array([-50, -10, -6, 0, np.nan], np.float32)
    assert find_impossible_counts(counts, 0.0).tolist() == [True, True, False, False, False]
    assert find_impossible_counts(counts, 4.0).tolist() == [True, False, False, False, False]


def test_zero_padding_includes_lines_and_regions_that_are_zero_in_both_images():
    expected = np.zeros((32, 32), bool)
    expected[0] = expected[:, -1] = expected[10:14, 10:14] = True
    image, reference = np.where(expected, 0, 5), np.where(expected, 0, 5)
    image[20, 20] = reference[20, 20] = 0
    image[24:30, 2:8] = 0
    assert_array_equal(find_zero_padding(image, reference), expected)


def test_constant_block_is_padding_and_missing_block_is_unclassified():
    classes = classify_blocks([1, 3, np.nan], [2, 3, np.nan])
    assert classes.is_varying.tolist() == [True, False, False]
    assert classes.is_padding.tolist() == [False, True, False]
