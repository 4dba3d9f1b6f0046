"""The local measurements and the thresholds that the kernels for detector defects share."""

import math
from typing import NamedTuple

import numpy as np

from lowlight.core.types import Float64Array, FloatArray
from lowlight.kernels.jit import compile_inline, compile_kernel

# The number of pixels at distances 2 and 3, which measure the background.
_RING_SIZE = 40
SCRATCH_SIZE = 2 * _RING_SIZE
"""The length of the float64 array that these functions take as `scratch`."""
PATCH_RADIUS = 12
"""The radius in pixels of the patch in which `measure_patch_sigma` measures the noise."""
# A whole patch gives the sigma to about 6 %, so one that exceeds the model's by this factor contradicts it.
_MIN_SIGMA_RATIO = 1.25
# The median magnitude of a standard Gaussian, and the number of differences that give it to about 30 %.
_MEDIAN_MAGNITUDE, _MIN_DIFFERENCE_COUNT = 0.6745, 16


class SpikeCriteria(NamedTuple):
    """The thresholds of `label_spikes`. Levels and amplitudes are in the image's units."""

    base_level: float
    base_variance: float
    gain: float
    """The variance at a level above `base_level` is ``base_variance + gain * (level - base_level)``."""
    sigma_count: float
    """The minimum amplitude in sigmas, to which positive spikes add `tail_amplitude`."""
    tail_amplitude: float
    min_amplitude: float
    """The largest amplitude of a photon, or of sharp detail in the scene; it applies to positive spikes."""
    source_ratio: float
    """The smallest neighbour ratio of light. A spike's ratio is `ratio_sigma_count` sigmas below it."""
    ratio_sigma_count: float
    spike_ratio: float
    """The largest neighbour ratio of a spike, apart from noise."""
    track_ratio: float
    """The same for an elongated feature."""
    max_length: float
    """The length in pixels above which a feature is light, whatever its shape."""
    max_similar_count: float
    """The largest number of similar peaks around a spike; more are photons or texture."""


@compile_inline
def get_pixel(plane: FloatArray, y: int, x: int) -> float:
    """Return a pixel as float64, or NaN outside the plane."""
    if 0 <= y < plane.shape[0] and 0 <= x < plane.shape[1]:
        return float(np.float64(plane[y, x]))
    return math.nan


@compile_inline
def get_pair_mean(plane: FloatArray, y: int, x: int, dy: int, dx: int, allow_one_side: bool) -> float:
    """Return the mean of the pixels at ±(dy, dx); if `allow_one_side`, one of them may be missing."""
    first, second = get_pixel(plane, y - dy, x - dx), get_pixel(plane, y + dy, x + dx)
    if allow_one_side and (math.isnan(first) or math.isnan(second)):
        return second if math.isnan(first) else first
    return (first + second) / 2


@compile_kernel
def sort_for_median(values: Float64Array, count: int) -> float:
    """Sort the first `count` values in place and return their median. Numba's own is slow to compile."""
    for index in range(1, count):
        value = values[index]
        while index > 0 and values[index - 1] > value:
            values[index] = values[index - 1]
            index -= 1
        values[index] = value
    return float(values[(count - 1) // 2] + values[count // 2]) / 2 if count else math.nan


@compile_inline
def compute_noise_sigma(level: float, criteria: SpikeCriteria) -> float:
    """Return the sigma of the noise at `level`."""
    return math.sqrt(criteria.base_variance + criteria.gain * max(level - criteria.base_level, 0))


@compile_kernel
def measure_background(
    plane: FloatArray, y: int, x: int, criteria: SpikeCriteria, scratch: Float64Array
) -> tuple[float, float]:
    """Return the level 2 pixels from (y, x), and the larger of the noise's and the texture's sigma.

    The texture is the smaller of two scatters: of single pixels, of which a track covers few, and of the
    means of opposite pixels, in which a gradient cancels.
    """
    count, level = 0, math.nan
    pair_count, pair_deviations = 0, scratch[_RING_SIZE:]
    for radius in range(2, 4):
        for step in range(-radius, radius):
            for dy, dx in ((step, radius), (radius, -step)):
                first, second = get_pixel(plane, y - dy, x - dx), get_pixel(plane, y + dy, x + dx)
                for value in (first, second):
                    scratch[count] = value
                    count += not math.isnan(value)
                pair_deviations[pair_count] = (first + second) / 2
                pair_count += not math.isnan(first + second)
        if radius == 2:
            level = sort_for_median(scratch, count)
    for index in range(count):
        scratch[index] = abs(scratch[index] - level)
    for index in range(pair_count):
        pair_deviations[index] = abs(pair_deviations[index] - level)
    texture_sigma = 1.2 * sort_for_median(scratch, count)  # both factors give 0.8 sigmas of white noise
    if pair_count:
        texture_sigma = min(texture_sigma, 1.7 * sort_for_median(pair_deviations, pair_count))
    return level, max(compute_noise_sigma(level, criteria), texture_sigma)


@compile_kernel
def measure_patch_sigma(plane: FloatArray, y: int, x: int, level: float, criteria: SpikeCriteria) -> float:
    """Return the sigma of the noise at `level`: the model's, unless the patch around (y, x) contradicts it.

    A model from a dark sample has no gain, and underestimates the noise of a bright plane. The patch's sigma
    comes from the mixed differences of its 2 x 2 cells, without those that are much darker than `level`.
    """
    sigma = compute_noise_sigma(level, criteria)
    min_mean = level - abs(level - criteria.base_level) / 2 - 3 * sigma
    limit = _MIN_SIGMA_RATIO * _MEDIAN_MAGNITUDE * sigma
    magnitudes, count, excess_count = np.empty(4 * PATCH_RADIUS**2), 0, 0
    for j in range(max(y - PATCH_RADIUS, 0), min(y + PATCH_RADIUS, plane.shape[0] - 1)):
        for i in range(max(x - PATCH_RADIUS, 0), min(x + PATCH_RADIUS, plane.shape[1] - 1)):
            diagonal = np.float64(plane[j, i]) + plane[j + 1, i + 1]
            antidiagonal = np.float64(plane[j, i + 1]) + plane[j + 1, i]
            if (diagonal + antidiagonal) / 4 > min_mean:
                magnitudes[count] = abs(diagonal - antidiagonal) / 2
                excess_count += magnitudes[count] > limit
                count += 1
    if count < _MIN_DIFFERENCE_COUNT or 2 * excess_count <= count:
        return sigma
    return sort_for_median(magnitudes, count) / _MEDIAN_MAGNITUDE
