import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from lowlight.artifacts.inpainting import inpaint_nan


def test_inpainting_preserves_valid_pixels_and_interpolates_ramp():
    ramp = np.broadcast_to(np.arange(80, dtype=np.float32), (1, 80, 80))
    block = ramp.copy()
    block[0, 10, 10] = block[0, 20:70, 20:70] = np.nan
    result = inpaint_nan(block)
    assert np.isfinite(result).all()
    assert_array_equal(result[np.isfinite(block)], block[np.isfinite(block)])
    assert_allclose(result[0, 10, 10], 10, atol=1e-3)
    assert_allclose(result[0, 20, 25:65], ramp[0, 20, 25:65], atol=0.1)


def test_block_without_valid_pixels_becomes_zero():
    assert_array_equal(inpaint_nan(np.full((2, 8, 8), np.nan, np.float32)), 0)
