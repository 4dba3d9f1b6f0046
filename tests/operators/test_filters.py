import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage

from lowlight.operators.filters import apply_gaussian_filter, compute_gaussian_taps

shapes = st.tuples(st.integers(1, 6), st.integers(1, 40), st.integers(1, 40))


@given(shapes, st.floats(0, 4), st.floats(0, 2))
def test_gaussian_filter_matches_scipy_with_symmetric_padding(shape, sigma, depth_sigma):
    block = np.random.default_rng(0).random(shape, np.float32)
    expected = block
    for axis, axis_sigma in enumerate((depth_sigma, sigma, sigma)):
        expected = ndimage.correlate1d(expected, compute_gaussian_taps(axis_sigma), axis, mode="reflect")
    assert_allclose(apply_gaussian_filter(block, sigma, depth_sigma), expected, atol=1e-5)
