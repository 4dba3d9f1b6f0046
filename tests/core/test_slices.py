import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from lowlight.core.slices import copy_overlap, expand_window, split_window

SLICES = st.tuples(st.integers(0, 9), st.integers(0, 9)).map(lambda bounds: slice(*sorted(bounds)))
WINDOWS = st.tuples(SLICES, SLICES)


@given(WINDOWS, WINDOWS)
def test_copy_overlap_copies_only_the_intersection(target_window, source_window):
    array = np.arange(1, 82).reshape(9, 9)
    expected = np.zeros_like(array)
    expected[source_window] = array[source_window]
    target = np.zeros_like(array[target_window])
    copy_overlap(target, target_window, array[source_window], source_window)
    assert_array_equal(target, expected[target_window])


@given(WINDOWS, st.tuples(st.integers(1, 5), st.integers(1, 5)))
def test_split_window_covers_each_element_once(window, block_shape):
    coverage, expected = np.zeros((2, 9, 9))
    expected[window] = 1
    for block in split_window(window, block_shape):
        coverage[block] += 1
    assert_array_equal(coverage, expected)


def test_expand_window_clips_to_shape():
    assert expand_window(np.s_[1:4, 5:8], [2, (1, 3)], (9, 9)) == np.s_[0:6, 4:9]
