"""Detection of whole rows that a detector reads wrongly. Transpose a plane to test its columns."""

import numpy as np

from lowlight.artifacts.noise_floor import NoiseFloor
from lowlight.core.types import BoolArray, Float64Array, FloatArray

MIN_STEP_SIGMAS = 3.0
"""A bad row differs from both neighbours by this many sigmas of a pixel, in each quarter of its length."""
MIN_LINE_LENGTH = 32
# Adjacent rows and rows at the border also occur in scenes, so they must be constant or this extreme.
_EXTREME_STEP_SIGMAS = 50.0
_MAX_GROUP_WIDTH = 4
# The neighbours of a line of light 1 pixel wide at half maximum have twice this fraction of its amplitude.
_MAX_NEIGHBOUR_RATIO = 0.08
# The same for a line that is centred between two rows.
_MAX_GROUP_NEIGHBOUR_RATIO = 0.005
# More rows than this fraction, and this count, are a grating.
_MAX_BAD_FRACTION, _MIN_GRATING_COUNT = 0.05, 8
_POSITION_COUNT = 128


def find_bad_rows(plane: FloatArray, noise: NoiseFloor, stripe_sigma: float = 0.0) -> BoolArray:
    """Find rows that differ from their neighbours along their whole length, more abruptly than light can.

    Parameters
    ----------
    plane : ndarray
        Shape (rows, columns), with NaN at missing pixels.
    noise : NoiseFloor
    stripe_sigma : float
        The sigma of the offsets of ordinary rows, in the plane's units.

    Returns
    -------
    ndarray of bool
        One entry per row.
    """
    row_count, column_count = plane.shape
    is_bad = np.zeros(row_count, bool)
    if column_count < MIN_LINE_LENGTH or row_count < 2 * _MAX_GROUP_WIDTH:
        return is_bad
    count = min(_POSITION_COUNT, column_count) // 4 * 4
    samples = plane[:, (2 * np.arange(count) + 1) * column_count // (2 * count)].astype(float)
    steps = np.diff(samples, axis=0)
    sigmas = np.sqrt(noise.compute_variance(np.minimum(samples[1:], samples[:-1])) + 6 * stripe_sigma**2)
    scores = (steps / sigmas).reshape(row_count - 1, 4, -1)
    quarters = compute_valid_median(scores)
    # A region that is brighter than the sample may be noisier than `noise` says.
    quarters[np.abs(quarters) < 1.5 * compute_valid_median(np.abs(scores - quarters[..., None]))] = 0
    # The smallest step among the quarters, or 0 if their signs differ; index y is from row y - 1 to row y.
    significance = np.fmax(np.fmin.reduce(quarters, 1), 0) + np.fmin(np.fmax.reduce(quarters, 1), 0)
    significance = np.pad(significance, 1)
    median_steps = np.pad(np.nan_to_num(compute_valid_median(steps)), 2)
    boundaries = [0, *np.flatnonzero(np.abs(significance) > MIN_STEP_SIGMAS), row_count]
    for index, start in enumerate(boundaries):
        for stop in boundaries[index + 1 : index + 1 + _MAX_GROUP_WIDTH]:
            if stop - start > _MAX_GROUP_WIDTH:
                break
            rise, fall = significance[start], -significance[stop]
            if start == 0 or stop == row_count:  # a dark border is padding or overscan
                is_defect = max(rise, fall) > _EXTREME_STEP_SIGMAS
            else:
                is_constant = bool((compute_valid_median(np.abs(np.diff(samples[start:stop]))) == 0).all())
                is_extreme = min(abs(rise), abs(fall)) > _EXTREME_STEP_SIGMAS
                is_defect = rise * fall > 0 and (stop - start == 1 or is_constant or is_extreme)
            outer_step = abs(median_steps[start] - median_steps[stop + 2])
            inner_step = abs(median_steps[start + 1] - median_steps[stop + 1])
            tolerance = 6 * stripe_sigma + 6 * noise.base_sigma / np.sqrt(count)
            max_ratio = _MAX_NEIGHBOUR_RATIO if stop - start == 1 else _MAX_GROUP_NEIGHBOUR_RATIO
            is_peaked = stop - start > 2 and np.abs(median_steps[start + 2 : stop + 1]).max() > inner_step
            if is_defect and not is_peaked and outer_step < max_ratio * inner_step + tolerance:
                is_bad[start:stop] = True
    return is_bad & (np.count_nonzero(is_bad) <= max(_MAX_BAD_FRACTION * row_count, _MIN_GRATING_COUNT))


def compute_valid_median(values: Float64Array) -> Float64Array:
    """Return the median along the last axis without NaN; it is NaN, with no warning, if all values are."""
    ordered = np.sort(values)
    count = np.count_nonzero(~np.isnan(values), axis=-1, keepdims=True)
    middle = np.take_along_axis(ordered, np.concatenate([(count - 1) // 2, count // 2], -1), -1)
    return np.asarray(middle.mean(-1))
