"""Kernels that detect pixels that are sharper than the optics allow.

The *neighbour ratio* of a pixel along rows or columns is the mean of its two neighbours over its own value,
both measured from the local background. It is 0 for a defect, and at least that of the PSF for light.
Each decision depends only on the pixels within `CONTEXT_RADIUS`, so that tiles agree.
"""

import math

import numpy as np

from lowlight.core.types import Array, Float64Array, FloatArray
from lowlight.kernels.jit import compile_kernel
from lowlight.kernels.spike_background import (
    PATCH_RADIUS,
    SCRATCH_SIZE,
    SpikeCriteria,
    compute_noise_sigma,
    get_pair_mean,
    get_pixel,
    measure_background,
    measure_patch_sigma,
    sort_for_median,
)

LONE_SPIKE, TRACK, COLD_PIXEL = 1, 2, 3
"""The labels of `label_spikes`."""

# A connected feature that extends this far from a pixel is long: a line in the scene, unless it is irregular.
_FEATURE_RADIUS = 12
# A track grows by one pixel per iteration, across the parts where it is two pixels wide.
_GROWTH_ITERATION_COUNT = 6
CONTEXT_RADIUS = max(_FEATURE_RADIUS, PATCH_RADIUS) + 2 + _GROWTH_ITERATION_COUNT
# A feature consists of the pixels above this fraction of the tested pixel's amplitude.
_FEATURE_LEVEL = 0.25
# Along a track, the charge per pixel varies by about 8 %; along a trailed star, by its shot noise alone.
_MIN_TRACK_IRREGULARITY = 0.02
_MIN_TRACK_LENGTH = 5
# Peaks below this many sigmas have too uncertain a neighbour ratio to measure the optics.
_MIN_PEAK_SIGMAS = 12


@compile_kernel
def _measure_feature(
    plane: FloatArray, y: int, x: int, level: float, amplitude: float, noise: float, scratch: Float64Array
) -> tuple[int, bool, int]:
    """Return the length of the feature at (y, x), whether it is irregular, and the count of similar peaks.

    `noise` is the relative shot noise of `amplitude`, which is negative for a dark feature.
    """
    radius, side = _FEATURE_RADIUS, 2 * _FEATURE_RADIUS + 1
    patch = np.empty((side + 2, side + 2))
    for row in range(side + 2):
        for column in range(side + 2):
            value = get_pixel(plane, y + row - radius - 1, x + column - radius - 1)
            patch[row, column] = 0 if math.isnan(value) else (value - level) / amplitude
    states = np.zeros((side + 2, side + 2), np.uint8)  # 1 next to the feature, 2 in it
    queue = np.empty((side * side, 2), np.int64)
    queue[0, 0] = queue[0, 1] = top = bottom = left = right = radius + 1
    states[top, left] = 2
    head, tail = 0, 1
    while head < tail:
        row, column = queue[head, 0], queue[head, 1]
        head += 1
        top, bottom, left, right = min(top, row), max(bottom, row), min(left, column), max(right, column)
        for j in range(max(row - 1, 1), min(row + 2, side + 1)):
            for i in range(max(column - 1, 1), min(column + 2, side + 1)):
                if states[j, i] == 0:
                    states[j, i] = 1
                    if patch[j, i] > _FEATURE_LEVEL:
                        states[j, i], queue[tail, 0], queue[tail, 1] = 2, j, i
                        tail += 1
    is_vertical = bottom - top > right - left
    start, stop = (top, bottom) if is_vertical else (left, right)
    sums = np.zeros(side + 2)
    similar_count = 0
    for j in range(1, side + 1):
        for i in range(1, side + 1):
            value = patch[j, i]
            if states[j, i]:
                sums[j if is_vertical else i] += value
            elif value > _FEATURE_LEVEL:
                neighbour = max(patch[j - 1, i], patch[j + 1, i], patch[j, i - 1], patch[j, i + 1])
                similar_count += value - neighbour > _FEATURE_LEVEL
    count = 0
    for index in range(start + 1, stop):
        mean = (sums[index - 1] + sums[index] + sums[index + 1]) / 3
        scratch[count] = 1.5 * abs(sums[index] - mean) / mean
        count += 1
    length = stop - start + 1
    is_irregular = (
        length >= _MIN_TRACK_LENGTH
        and tail <= 3 * length
        and sort_for_median(scratch, count) > _MIN_TRACK_IRREGULARITY + 1.3 * noise
    )
    return length, is_irregular, similar_count


@compile_kernel
def _classify_pixel(plane: FloatArray, y: int, x: int, criteria: SpikeCriteria, scratch: Float64Array) -> int:
    """Return the label of one pixel, before tracks are linked."""
    level, sigma = measure_background(plane, y, x, criteria, scratch)
    amplitude = get_pixel(plane, y, x) - level
    # A sigma from the texture has only 40 samples, so its excess over the noise counts 1.6 times.
    threshold = criteria.sigma_count * (1.6 * sigma - 0.6 * compute_noise_sigma(level, criteria))
    if amplitude > 0:
        threshold = max(threshold + criteria.tail_amplitude, criteria.min_amplitude)
    if not abs(amplitude) > threshold:
        return 0
    # Light from outside the plane has no second neighbour, so only a corner is tested from one side.
    vertical, horizontal = get_pair_mean(plane, y, x, 1, 0, False), get_pair_mean(plane, y, x, 0, 1, False)
    if math.isnan(vertical) and math.isnan(horizontal):
        vertical, horizontal = (
            get_pair_mean(plane, y, x, 1, 0, True),
            get_pair_mean(plane, y, x, 0, 1, True),
        )
    vertical, horizontal = (vertical - level) / amplitude, (horizontal - level) / amplitude
    noise = sigma / abs(amplitude)
    # If the peak were light, its neighbours would have the shot noise of that light too.
    source_noise = math.sqrt(
        noise**2 + criteria.gain * criteria.source_ratio / abs(amplitude) * (amplitude > 0)
    )
    is_sharp = is_thin = False
    # The minimum of two directions is biased low, so each of them must pass a stricter test.
    for ratio, error_factor, bias in (
        ((vertical + horizontal) / 2, 0.6, 0.0),
        (vertical, 0.8, 1.0),
        (horizontal, 0.8, 1.0),
    ):
        error = error_factor * noise
        margin = (criteria.ratio_sigma_count + bias) * error_factor * source_noise
        if -0.25 - 2.5 * error < ratio < criteria.source_ratio - margin:
            is_sharp |= ratio < criteria.spike_ratio + 2.5 * error
            is_thin |= ratio < criteria.track_ratio - error
    if not (is_sharp or is_thin):
        return 0
    if abs(amplitude) <= criteria.sigma_count * measure_patch_sigma(plane, y, x, level, criteria):
        return 0
    # A flat background does not show the gain; sigma / 2 is the gain if the background is 4 photons.
    shot_noise = math.sqrt(
        noise**2 + max(criteria.gain, math.sqrt(criteria.base_variance) / 2) / abs(amplitude)
    )
    feature_amplitude = math.copysign(max(abs(amplitude), 3 * sigma / _FEATURE_LEVEL), amplitude)
    length, is_irregular, similar_count = _measure_feature(
        plane, y, x, level, feature_amplitude, shot_noise, scratch
    )
    if similar_count > criteria.max_similar_count or length > criteria.max_length:
        return 0
    if amplitude < 0:
        return COLD_PIXEL if is_sharp and length <= 2 else 0
    if is_irregular or 2 < length <= _FEATURE_RADIUS:
        return TRACK
    return LONE_SPIKE if is_sharp and length <= 2 else 0


@compile_kernel
def _screen_row(plane: FloatArray, y: int, criteria: SpikeCriteria, is_candidate: Array) -> None:
    """Mark the pixels of a row that differ from a pair of neighbours enough to be spikes, or lack a pair."""
    is_candidate[:] = 1
    if not 0 < y < plane.shape[0] - 1:
        return
    above, row, below = plane[y - 1], plane[y], plane[y + 1]
    factor = (0.85 * criteria.sigma_count) ** 2
    for x in range(len(row) - 2):
        value = np.float64(row[x + 1])
        vertical, horizontal = 0.5 * above[x + 1] + 0.5 * below[x + 1], 0.5 * row[x] + 0.5 * row[x + 2]
        excess = min(vertical, horizontal) - criteria.base_level
        limit = factor * (criteria.base_variance + criteria.gain * max(excess, 0.0))
        is_candidate[x + 1] = not ((value - vertical) ** 2 <= limit) & ((value - horizontal) ** 2 <= limit)


@compile_kernel
def _is_narrow(plane: FloatArray, y: int, x: int, criteria: SpikeCriteria) -> bool:
    """Test cheaply whether, in one direction, most of a significant difference lies within one pixel."""
    value = get_pixel(plane, y, x)
    for dy in range(2):
        near = value - get_pair_mean(plane, y, x, dy, 1 - dy, True)
        far = value - get_pair_mean(plane, y, x, 2 * dy, 2 - 2 * dy, True)
        if near**2 > (0.7 * criteria.sigma_count) ** 2 * criteria.base_variance and not far / near > 1.9:
            return True
    return False


@compile_kernel
def _is_track_edge(plane: FloatArray, y: int, x: int, criteria: SpikeCriteria, scratch: Float64Array) -> bool:
    """Test whether a pixel is raised, and falls to the background within 2 pixels on two opposite sides."""
    level, _ = measure_background(plane, y, x, criteria, scratch)
    value, max_sigma = get_pixel(plane, y, x), 0.0  # the largest sigma at which the pixel is significant
    for dy in range(2):
        base = -math.inf
        for sign in (-1, 1):
            near = get_pixel(plane, y + sign * dy, x + sign * (1 - dy))
            far = get_pixel(plane, y + 2 * sign * dy, x + 2 * sign * (1 - dy))
            base = max(base, level if math.isnan(far) else min(near, far))
        if value - base > 0.6 * (value - level):
            max_sigma = max(max_sigma, (value - base) / 3)
    if value - level < 0.3 * _get_maximum_excess(plane, y, x, level):
        max_sigma = max(max_sigma, (value - level) / 4)
    if max_sigma <= compute_noise_sigma(level, criteria):
        return False
    return max_sigma > measure_patch_sigma(plane, y, x, level, criteria)


@compile_kernel
def _get_maximum_excess(plane: FloatArray, y: int, x: int, level: float) -> float:
    excess = 0.0
    for j in range(y - 1, y + 2):
        for i in range(x - 1, x + 2):
            if get_pixel(plane, j, i) - level > excess:
                excess = get_pixel(plane, j, i) - level
    return excess


@compile_kernel
def _grow_tracks(plane: FloatArray, labels: Array, criteria: SpikeCriteria, scratch: Float64Array) -> None:
    """Relabel adjacent spikes as tracks, and add the raised pixels next to tracks."""
    row_count, column_count = plane.shape
    frontier = [(0, 0)][:0]
    for y in range(row_count):
        for x in range(column_count):
            if labels[y, x] == LONE_SPIKE or labels[y, x] == TRACK:
                for j in range(max(y - 1, 0), min(y + 2, row_count)):
                    for i in range(max(x - 1, 0), min(x + 2, column_count)):
                        if (j != y or i != x) and (labels[j, i] == LONE_SPIKE or labels[j, i] == TRACK):
                            labels[y, x] = TRACK
                if labels[y, x] == TRACK:
                    frontier.append((y, x))
    start = 0
    for _ in range(_GROWTH_ITERATION_COUNT):
        stop = len(frontier)
        for index in range(start, stop):
            y, x = frontier[index]
            for j in range(max(y - 1, 0), min(y + 2, row_count)):
                for i in range(max(x - 1, 0), min(x + 2, column_count)):
                    if labels[j, i] == 0 and _is_track_edge(plane, j, i, criteria, scratch):
                        labels[j, i] = TRACK
                        frontier.append((j, i))
        start = stop


@compile_kernel
def label_spikes(planes: FloatArray, criteria: SpikeCriteria, labels: Array) -> int:
    """Label hot pixels, cold pixels and cosmic rays.

    Parameters
    ----------
    planes : ndarray
        Contiguous, of shape (planes, rows, columns), with NaN at missing pixels.
    criteria : SpikeCriteria
    labels : ndarray of uint8
        Zeros of the same shape, which receive `LONE_SPIKE`, `TRACK` and `COLD_PIXEL`.

    Returns
    -------
    int
        The number of pixels that were labelled before tracks were grown.
    """
    scratch, is_candidate = np.empty(SCRATCH_SIZE), np.empty(planes.shape[2], np.uint8)
    count = 0
    for z in range(len(planes)):
        plane, previous_count = planes[z], count
        for y in range(plane.shape[0]):
            _screen_row(plane, y, criteria, is_candidate)
            for x in range(plane.shape[1]):
                if is_candidate[x] and _is_narrow(plane, y, x, criteria):
                    labels[z, y, x] = _classify_pixel(plane, y, x, criteria, scratch)
                    count += labels[z, y, x] != 0
        if count > previous_count and criteria.max_length > 2:
            _grow_tracks(plane, labels[z], criteria, scratch)
    return count


@compile_kernel
def measure_peaks(planes: FloatArray, criteria: SpikeCriteria, peaks: Float64Array) -> int:
    """Measure the shape of significant local maxima.

    Parameters
    ----------
    planes : ndarray
        Contiguous, of shape (planes, rows, columns), with NaN at missing pixels.
    criteria : SpikeCriteria
        Only its noise parameters are used.
    peaks : ndarray
        Shape (peaks, 6). Receives the pixels above, below, left and right of each peak as fractions of its
        amplitude, then that amplitude, and the sigma of the noise.

    Returns
    -------
    int
        The number of rows of `peaks` that were written.
    """
    scratch, count = np.empty(SCRATCH_SIZE), 0
    min_excess = _MIN_PEAK_SIGMAS * math.sqrt(criteria.base_variance) / 2
    for plane in planes:
        for y in range(2, plane.shape[0] - 2):
            for x in range(2, plane.shape[1] - 2):
                value = np.float64(plane[y, x])
                if not value - plane[y - 2, x - 2] > min_excess or count == len(peaks):
                    continue
                if not value - plane[y + 2, x + 2] > min_excess or _get_maximum_excess(plane, y, x, value):
                    continue
                level, sigma = measure_background(plane, y, x, criteria, scratch)
                noise = compute_noise_sigma(level, criteria)
                if value - level > max(_MIN_PEAK_SIGMAS * noise, 3 * sigma):
                    for index, (j, i) in enumerate(((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1))):
                        peaks[count, index] = (plane[j, i] - level) / (value - level)
                    peaks[count, 4], peaks[count, 5] = value - level, noise
                    count += 1
    return count
