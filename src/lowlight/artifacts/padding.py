"""Detection of padding: constant regions that stitching, registration or masking add to an image.

The tests differ in what the caller knows: a noise model, a reference image, or only the pixel values.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lowlight.core.types import Array, BoolArray, Float32Array, FloatArray

# Fewer equal pixels than this are not padding. It is the side of one block of the background estimate.
_MIN_PADDING_PIXEL_COUNT = 32
# Integer counts and clipped noise leave a gap of 1 above their minimum; padding leaves more sigmas than this.
_MIN_PADDING_GAP_SIGMAS = 3.0
# Counts plus the read variance r² have a mean of at least r², so the mean minus five sigmas is ≥ −6.25.
_MIN_SHIFTED_COUNT = -7.0


class BlockClasses(NamedTuple):
    """Masks over the blocks of an image. A block whose maximum is NaN is in neither."""

    is_varying: BoolArray
    is_padding: BoolArray


def find_constant_padding(
    counts: Float32Array, compute_variance: Callable[[float], float | FloatArray]
) -> BoolArray | None:
    """Find pixels that share the minimum value, if that value is far below every other pixel.

    Stitching and registration leave such borders. No blur explains their edge, so a fit would ring at it.

    Parameters
    ----------
    counts : ndarray
        Pixel values in photoelectrons, or in units of about one noise sigma. Missing pixels are NaN.
    compute_variance : callable
        Maps an expected count to its variance: a scalar, or one value per pixel.

    Returns
    -------
    ndarray of bool or None
        The padding mask, with the shape of `counts`, or None if there is no padding.
    """
    minimum = np.fmin.reduce(counts, axis=None)
    padding_mask: BoolArray = counts == minimum
    if np.count_nonzero(padding_mask) < _MIN_PADDING_PIXEL_COUNT:
        return None
    next_minimum = np.fmin.reduce(np.where(padding_mask, np.float32("nan"), counts), axis=None)
    variance = np.median(np.ravel(compute_variance(next_minimum))[::7])
    min_gap = _MIN_PADDING_GAP_SIGMAS * np.sqrt(max(variance, 1))
    return padding_mask if next_minimum - minimum > min_gap else None


def find_impossible_counts(counts: Float32Array, read_variance: float | Float32Array) -> BoolArray:
    """Find pixels more than five sigmas below the mean of any non-negative signal, such as zero padding.

    Parameters
    ----------
    counts : ndarray
        Pixel values in photoelectrons.
    read_variance : float or ndarray
        The read variance in photoelectrons². It broadcasts to `counts`.

    Returns
    -------
    ndarray of bool
        A mask with the shape of `counts`. It is False for NaN.
    """
    return counts < _MIN_SHIFTED_COUNT - read_variance


def find_zero_padding(image: Array, reference: Array) -> BoolArray:
    """Find full rows, full columns and regions of at least 3 x 3 pixels that are exactly 0 in both planes.

    Parameters
    ----------
    image, reference : ndarray
        Planes of shape (rows, columns), in any units.

    Returns
    -------
    ndarray of bool
        The padding mask, of shape (rows, columns).
    """
    is_zero: BoolArray = np.asarray((image == 0) & (reference == 0))
    if np.count_nonzero(is_zero) < min(is_zero.shape):
        return np.zeros_like(is_zero)
    from scipy.ndimage import binary_opening

    zero_regions = binary_opening(is_zero, np.ones((3, 3), bool))
    return np.asarray(zero_regions | is_zero.all(0) | is_zero.all(1, keepdims=True))


def classify_blocks(minima: ArrayLike, maxima: ArrayLike) -> BlockClasses:
    """Classify image blocks by their extrema. A constant block has no noise, so it is padding.

    Parameters
    ----------
    minima, maxima : float or ndarray
        The minimum and maximum of each block, of equal shape. NaN marks a block with missing pixels.

    Returns
    -------
    BlockClasses
        Two masks with the shape of `minima`.
    """
    is_varying = np.less(minima, maxima)
    return BlockClasses(is_varying, ~is_varying & ~np.isnan(maxima))
