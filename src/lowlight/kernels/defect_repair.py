"""Kernels that screen planes for bad lines, and that interpolate defective pixels."""

import math

from lowlight.core.types import BoolArray, FloatArray
from lowlight.kernels.jit import compile_kernel
from lowlight.kernels.spike_background import get_pixel

INTERPOLATION_RADIUS = 6
"""The largest distance in pixels from a defect to a pixel that replaces it."""
# Noise passes the screen at half of this many positions in 1 line of a million.
_SCREEN_POSITION_COUNT = 32


@compile_kernel
def interpolate_defects(planes: FloatArray, defect_mask: BoolArray, noise_sigma: float) -> None:
    """Replace defects in place by linear interpolation along rows, columns and diagonals.

    Directions whose two ends agree have more weight, so that a line continues through a defect.

    Parameters
    ----------
    planes : ndarray
        Contiguous, of shape (planes, rows, columns). NaN pixels are neither used nor replaced.
    defect_mask : ndarray of bool
        The same shape.
    noise_sigma : float
        Positive, in the units of `planes`.
    """
    for z in range(len(planes)):
        plane, mask = planes[z], defect_mask[z]
        for y in range(plane.shape[0]):
            for x in range(plane.shape[1]):
                if not mask[y, x] or math.isnan(plane[y, x]):
                    continue
                total = total_weight = 0.0
                for dy, dx in ((0, 1), (1, 0), (1, 1), (1, -1)):
                    first, first_distance = _find_valid_pixel(plane, mask, y, x, dy, dx)
                    second, second_distance = _find_valid_pixel(plane, mask, y, x, -dy, -dx)
                    span = first_distance + second_distance
                    weight = 1 / (span**2 * (dy * dy + dx * dx))
                    if math.isnan(first) or math.isnan(second):
                        value, weight = second if math.isnan(first) else first, 1e-6 * weight
                    else:
                        value = (first * second_distance + second * first_distance) / span
                        weight /= 1 + min(((first - second) / (4 * noise_sigma)) ** 2, 1e4)
                    if not math.isnan(value):
                        total, total_weight = total + weight * value, total_weight + weight
                if total_weight:
                    plane[y, x] = total / total_weight


@compile_kernel
def _find_valid_pixel(
    plane: FloatArray, mask: BoolArray, y: int, x: int, dy: int, dx: int
) -> tuple[float, int]:
    """Return the first pixel in a direction that is no defect, and its distance; NaN if it is missing."""
    for distance in range(1, INTERPOLATION_RADIUS + 1):
        value = get_pixel(plane, y + distance * dy, x + distance * dx)
        if math.isnan(value) or not mask[y + distance * dy, x + distance * dx]:
            return value, distance
    return math.nan, INTERPOLATION_RADIUS


@compile_kernel
def screen_for_steps(planes: FloatArray, noise: tuple[float, float, float], has_step: BoolArray) -> None:
    """Find the planes in which two adjacent rows or columns differ abruptly along half of their length.

    Parameters
    ----------
    planes : ndarray
        Contiguous, of shape (planes, rows, columns), with NaN at missing pixels.
    noise : tuple of float
        A base level, the square of the smallest difference at that level, and its increase per unit of level.
    has_step : ndarray of bool
        False for each plane; receives the result.
    """
    base_level, base_square, slope = noise
    for z in range(len(planes)):
        plane = planes[z]
        for dim in range(2):
            line_count, length = plane.shape[dim], plane.shape[1 - dim]
            for line in range(line_count - 1):
                rise_count = fall_count = valid_count = 0
                for index in range(_SCREEN_POSITION_COUNT):
                    # The stride 13 distributes the first positions, after which most lines are rejected.
                    position = (
                        (2 * (13 * index % _SCREEN_POSITION_COUNT) + 1)
                        * length
                        // (2 * _SCREEN_POSITION_COUNT)
                    )
                    y, x = (position, line) if dim else (line, position)
                    dy, dx = 1 - dim, dim
                    first, second = get_pixel(plane, y, x), get_pixel(plane, y + dy, x + dx)
                    step = second - first
                    if step * step > base_square + slope * max(min(first, second) - base_level, 0):
                        before = (first - get_pixel(plane, y - dy, x - dx)) / step
                        after = (get_pixel(plane, y + 2 * dy, x + 2 * dx) - second) / step
                        if not (before > 0.5 and after > 0.5):  # not a gradient
                            rise_count += step > 0
                            fall_count += step < 0
                    valid_count += not math.isnan(step)
                    if valid_count == 12 and max(rise_count, fall_count) < 3:
                        break
                has_step[z] |= 2 * max(rise_count, fall_count) >= max(valid_count, 16)
