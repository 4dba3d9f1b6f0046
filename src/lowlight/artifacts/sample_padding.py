"""Detection of padding in a sample of an image whose noise model is not yet known."""

import numpy as np

from lowlight.core.types import BoolArray, FloatArray

_SUBSAMPLE_SIZE = 2048
# Padding is separated from every other pixel by this many median differences of adjacent pixels. Integer
# counts and clipped noise leave a gap of at most one.
_MIN_GAP = 4
# Padding touches at most this fraction of the other pixels. The zeros of sparse counts touch most of them.
_MAX_ADJACENT_FRACTION = 0.2
# Differences in a steep scene exceed the noise. Padding that touches less than this fraction of the other
# pixels only needs a gap wider than the range of the darkest such fraction.
_TAIL_FRACTION = 0.02
# A value this many times the range of the other pixels away from them is a sentinel, however it is scattered.
_MIN_SENTINEL_GAP = 100


def find_sample_padding(pixels: FloatArray, is_upper: bool) -> BoolArray | None:
    """Find the pixels that share an extreme value which is separated from all others by a gap.

    Parameters
    ----------
    pixels : ndarray
        Contiguous, of shape (..., rows, columns), in any units. NaN marks missing pixels.
    is_upper : bool
        Whether to test the maximum rather than the minimum. Its gap must also exceed the range of the other
        pixels, which distinguishes it from saturation.

    Returns
    -------
    ndarray of bool or None
        The padding mask, with the shape of `pixels`. None if there is no padding, or too little to change
        the quantiles of `pixels`.
    """
    # Padding that matters is repeated in a subsample, which rejects most images at little cost.
    subsample = pixels.ravel()[:: pixels.size // _SUBSAMPLE_SIZE | 1]
    extreme_value = (np.fmax if is_upper else np.fmin).reduce(subsample)
    is_extreme = subsample == extreme_value
    if np.count_nonzero(is_extreme) < 8:
        return None
    other_values = np.unique(subsample[~is_extreme & ~np.isnan(subsample)]).astype(float)
    if len(other_values) > 1:
        gap = np.abs(other_values - float(extreme_value)).min()
        if gap < _MIN_GAP * np.diff(other_values).min():
            return None

    padding_mask: BoolArray = pixels >= extreme_value if is_upper else pixels <= extreme_value
    indices = np.flatnonzero(~padding_mask.ravel()[:-1] & ~np.isnan(pixels.ravel()[:-1]))
    indices = indices[:: len(indices) // _SUBSAMPLE_SIZE | 1]
    values, next_values = (pixels.ravel()[indices + shift].astype(float) for shift in (0, 1))
    is_adjacent = padding_mask.ravel()[indices + 1]
    differences = np.abs(values - next_values)[~is_adjacent]
    if not (differences := differences[differences > 0]).size:
        return None
    gap, value_range = np.abs(values - float(extreme_value)).min(), np.ptp(values)
    is_compact = is_adjacent.mean() < _MAX_ADJACENT_FRACTION
    min_gap = max(_MIN_GAP * np.median(differences), is_upper * value_range)
    if not is_upper and is_adjacent.mean() < _TAIL_FRACTION:
        min_gap = min(
            min_gap, max(_MIN_GAP * differences.min(), np.quantile(values, _TAIL_FRACTION) - values.min())
        )
    return padding_mask if gap > (min_gap if is_compact else _MIN_SENTINEL_GAP * value_range) else None
