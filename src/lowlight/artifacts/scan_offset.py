"""The offset between the odd and even rows of a bidirectional scan."""

import math

import numpy as np

from lowlight.core.types import FloatArray

MAX_SCAN_OFFSET = 16
"""The largest offset in pixels that is searched."""
INTERPOLATION_MARGIN = 4
"""The number of pixels on each side that a fractional shift reads."""
_MIN_SIGNIFICANCE = 6
# A smaller offset, or fraction of one, is left: interpolation would change the noise more than the image.
_MIN_OFFSET, _MIN_ERROR_VARIANCE_RATIO = 0.25, 0.02
# The even rows must resemble each other by this fraction of the match; for a Gaussian of sigma 1 it is 0.47.
_MIN_EVEN_CORRELATION = 0.05
_MIN_SIDE, _MAX_SAMPLE_SIZE = 32, 2**18


def measure_scan_offset(planes: FloatArray, noise_sigma: float) -> float:
    """Measure the displacement of the odd rows along X, relative to the even rows.

    Parameters
    ----------
    planes : ndarray
        Shape (planes, rows, columns), starting at an even row, with NaN at missing pixels.
    noise_sigma : float
        The noise of a pixel, in the planes' units.

    Returns
    -------
    float
        The displacement in pixels, or 0 if the test does not show one.
    """
    if min(planes.shape[1:]) < _MIN_SIDE:
        return 0.0
    planes = planes[: max(_MAX_SAMPLE_SIZE // planes[0].size, 1)]
    # Clipped gradients, so that stripes and spikes have no influence.
    with np.errstate(over="ignore"):
        gradients = ((planes[..., 2:] - planes[..., :-2]) / planes.dtype.type(noise_sigma)).astype(np.float32)
    gradients[np.isnan(gradients)] = 0
    limit = max(3 * float(np.quantile(np.abs(gradients[:, ::7, ::5]), 0.9)), 6)
    np.clip(gradients, -limit, limit, out=gradients)
    # Each odd row is compared with the mean of both neighbours, in which slanted structure is not displaced.
    odd, even = gradients[:, 1:-1:2], (gradients[:, :-2:2] + gradients[:, 2::2]) / 2
    max_lag = min(MAX_SCAN_OFFSET, odd.shape[2] // 4)
    reference = even[..., max_lag:-max_lag]
    # The planes may show one scene, so only their rows are independent measurements.
    correlations = np.array([
        np.vecdot(odd[..., start : start + reference.shape[2]], reference).mean(0)
        for start in range(2 * max_lag + 1)
    ]).astype(float)  # fmt: skip
    means = correlations.mean(1)
    peak = int(np.argmax(means[1:-1])) + 1
    lag = max(abs(peak - max_lag), 1)
    asymmetry = correlations[max_lag + lag] - correlations[max_lag - lag]
    if not abs(asymmetry.mean()) * math.sqrt(len(asymmetry)) > _MIN_SIGNIFICANCE * asymmetry.std():
        return 0.0
    before, centre, after = means[peak - 1 : peak + 2]
    even_correlation = np.vecdot(gradients[:, :-2:2], gradients[:, 2::2]).mean(dtype=float)
    if centre <= max(before, after, 0) or even_correlation < _MIN_EVEN_CORRELATION * centre:
        return 0.0
    offset = float(peak - max_lag + (after - before) / (2 * (2 * centre - before - after)))
    # The error that a rounded offset leaves, as a fraction of the noise's variance.
    error_ratio = (offset - round(offset)) ** 2 * centre / (4 * reference.shape[2])
    if abs(offset - round(offset)) < _MIN_OFFSET or error_ratio < _MIN_ERROR_VARIANCE_RATIO:
        return float(round(offset))
    return round(offset, 2)


def shift_odd_rows(planes: FloatArray, offset: float, first_row: int) -> None:
    """Undo the displacement `offset` of the odd rows in place. Missing pixels keep their position.

    A fractional offset is interpolated with a Lanczos kernel, which leaves the noise almost white. Pixels
    that the scan did not reach are the mean of the rows above and below.

    Parameters
    ----------
    planes : ndarray
        Shape (planes, rows, columns) with at least 2 rows, and NaN at missing pixels.
    offset : float
        In pixels, as `measure_scan_offset` returns it.
    first_row : int
        The index in the image of the first row of `planes`.
    """
    _, row_count, column_count = planes.shape
    rows = np.arange(1 - first_row % 2, row_count, 2)
    odd, margin = planes[:, rows], math.ceil(abs(offset)) + INTERPOLATION_MARGIN
    padded = np.pad(odd, ((0, 0), (0, 0), (margin, margin)), constant_values=np.nan)
    shifted = padded[..., margin + round(offset) :][..., :column_count]
    if offset != round(offset):
        taps = math.floor(offset) + np.arange(1 - INTERPOLATION_MARGIN, INTERPOLATION_MARGIN + 1)
        weights = np.sinc(taps - offset) * np.sinc((taps - offset) / INTERPOLATION_MARGIN)
        # Differences from the nearest pixel keep a constant region exactly constant.
        change = np.zeros_like(odd)
        for tap, weight in zip(taps, (weights / weights.sum()).tolist(), strict=True):
            change += weight * np.nan_to_num(padded[..., margin + tap :][..., :column_count] - shifted)
        shifted = shifted + change
    z, y, x = np.nonzero(np.isnan(shifted))
    above, below = np.abs(rows[y] - 1), row_count - 1 - np.abs(row_count - 2 - rows[y])
    vertical_mean = planes[z, above, x] / 2 + planes[z, below, x] / 2
    shifted[z, y, x] = np.where(np.isnan(vertical_mean), odd[z, y, x], vertical_mean)
    planes[:, rows] = np.where(np.isnan(odd), odd, shifted)
