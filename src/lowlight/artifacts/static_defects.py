"""Defects that keep their position through a stack: warm and flickering pixels, and the fixed pattern."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from lowlight.artifacts.noise_floor import NoiseFloor, estimate_noise_floor
from lowlight.artifacts.spikes import SpikeSettings, estimate_spike_settings, find_spikes
from lowlight.core.types import Array, BoolArray, Float32Array, FloatArray
lazy from lowlight.kernels.defect_repair import interpolate_defects

MIN_FRAME_COUNT = 8
"""The number of frames below which temporal variances are too uncertain to use."""
# A pixel that is a spike in this fraction of the frames, and in at least 3, is defective in all of them.
_MIN_SPIKE_FRACTION = 0.1
# The mean of a warm pixel differs from its neighbours' by this many of its own standard errors.
_MIN_PERSISTENCE_SIGMAS = 4
# A flickering pixel has this multiple of the surrounding variance in both halves of the frames.
_MIN_FLICKER_RATIO = 12
_BLOCK_SIDE = 12
# The pattern's variance over the temporal variance: less is harmless, and more is taken for the scene.
_MIN_PATTERN_RATIO, _MAX_PATTERN_RATIO = 0.02, 10
# White noise has equal variance in mixed differences of order 1 and 3; a blurred scene has more in the first.
_MAX_VARIANCE_RATIO = 1.5

type PlaneDenoiser = Callable[[FloatArray, FloatArray], FloatArray]
"""Maps a plane and the variance of each pixel to the denoised plane."""


@dataclass(frozen=True, eq=False)
class FrameStatistics:
    """Each pixel's statistics over frames, in sigmas of a `NoiseFloor` above its base level."""

    frame_count: int
    half_means: Float32Array
    """Shape (2, rows, columns): the means of the first and the second half of the frames."""
    half_variances: Float32Array
    """The same for the variances, from the differences between successive frames."""
    slope: Float32Array
    """The regression of each pixel on the mean of the frame, scaled to have the noise of one frame."""
    spike_counts: Array

    @property
    def mean(self) -> Float32Array:
        return np.asarray(self.half_means.mean(0))

    @property
    def variance(self) -> Float32Array:
        return np.asarray(self.half_variances.mean(0))


def accumulate_statistics(
    frames: Iterable[tuple[FloatArray, BoolArray]], frame_count: int, noise: NoiseFloor
) -> FrameStatistics | None:
    """Accumulate the statistics of frames in one pass. A pixel that is missing in some frames is NaN.

    Parameters
    ----------
    frames : iterable of (ndarray, ndarray of bool)
        Each frame with its spikes replaced, and the mask of those spikes, both of shape (rows, columns).
        Frames that are constant or entirely missing are skipped.
    frame_count : int
        The length of `frames`.
    noise : NoiseFloor

    Returns
    -------
    FrameStatistics or None
        None if either half has fewer than 2 usable frames.
    """
    levels: list[float] = []
    counts = np.zeros((2, 1, 1), np.float32)
    previous = np.empty(0, np.float32)
    for index, (pixels, spike_mask) in enumerate(frames):
        with np.errstate(over="ignore"):
            frame = ((pixels - noise.base_level) / noise.base_sigma).astype(np.float32, copy=False)
        frame[np.abs(frame) > 1e9] = np.nan  # padding, whose square would overflow
        subset = frame[::3, ::3][~np.isnan(frame[::3, ::3])]
        if not subset.size or np.ptp(subset) == 0:
            continue
        if not levels:
            sums, squares = np.zeros((2, 2, *frame.shape), np.float32)
            products, spike_counts = np.zeros_like(frame), np.zeros(frame.shape, np.uint16)
        levels.append(float(subset.mean()))
        half = 2 * index // frame_count
        sums[half] += frame
        if counts[half]:
            squares[half] += np.square(frame - previous)
        products += np.float32(levels[-1] - levels[0]) * frame
        spike_counts += spike_mask
        counts[half] += 1
        previous = frame
    if counts.min() < 2:
        return None
    products -= np.float32(np.mean(levels) - levels[0]) * sums.sum(0)
    products /= np.float32(max(float(np.std(levels)) * math.sqrt(len(levels)), 1e-6))
    return FrameStatistics(len(levels), sums / counts, squares / (2 * counts - 2), products, spike_counts)


def find_static_pixels(statistics: FrameStatistics, noise: NoiseFloor, settings: SpikeSettings) -> BoolArray:
    """Return the mask, of shape (rows, columns), of pixels that are hot, cold or flicker through a stack."""
    frame_count = statistics.frame_count
    mask: BoolArray = statistics.spike_counts >= max(3, _MIN_SPIKE_FRACTION * frame_count)
    if frame_count < MIN_FRAME_COUNT:
        return mask
    mean = statistics.mean[None]
    mean_noise = estimate_noise_floor(mean, known_gain=0)
    labels = None
    if mean_noise:
        density = estimate_spike_settings(mean, mean_noise, is_complete=True).density
        settings = replace(settings, density=density, min_amplitude=settings.min_amplitude / noise.base_sigma)
        labels = find_spikes(mean, mean_noise, settings)
    if mean_noise and labels is not None:
        repaired = mean.copy()
        interpolate_defects(repaired, labels != 0, mean_noise.base_sigma)
        standard_error = np.sqrt(statistics.variance / frame_count)
        excess = (statistics.half_means - repaired) * np.sign(mean - repaired)
        mask |= excess.min(0) > _MIN_PERSISTENCE_SIGMAS * standard_error
    return mask | _find_flickering_pixels(statistics, noise)


def _find_flickering_pixels(statistics: FrameStatistics, noise: NoiseFloor) -> BoolArray:
    own = statistics.half_variances.min(0)
    mask: BoolArray = own > max(_MIN_FLICKER_RATIO, (4 * noise.photon_amplitude / noise.base_sigma) ** 2)
    if mask.any():
        y, x = np.nonzero(mask)
        padded = np.pad(statistics.variance, 2, "reflect")
        steps = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
        near, far = (np.array([padded[y + 2 + j, x + 2 + i] for j, i in n * steps]) for n in (1, 2))
        # A blinking source also raises the variance of its neighbours, by the square of its neighbour ratio.
        is_isolated = near.mean(0) < 1.6 * far.mean(0) + 0.005 * own[y, x]
        mask[y, x] = is_isolated & (own[y, x] > _MIN_FLICKER_RATIO * np.maximum(near.mean(0), far.mean(0)))
    return mask


def measure_pattern_sigma(statistics: FrameStatistics) -> float:
    """Test for white noise that is common to all frames, in the quarter of the plane with least structure.

    Returns
    -------
    float
        The pattern's sigma in the units of `statistics`, or 0 if the test does not show one.
    """
    if statistics.frame_count < MIN_FRAME_COUNT or min(statistics.slope.shape) < 2 * _BLOCK_SIDE:
        return 0.0
    blocks = _split_blocks(np.array([*statistics.half_means, statistics.slope, statistics.variance]))
    blocks = blocks[:, np.isfinite(blocks).all((0, 2, 3)) & (blocks[3].mean((1, 2)) > 0)]
    if blocks.shape[1] < 4:
        return 0.0
    coarse = (blocks[0] + blocks[1]).reshape(-1, _BLOCK_SIDE // 3, 3, _BLOCK_SIDE // 3, 3).mean((2, 4))
    structure = np.square(_apply_mixed_difference(coarse, 1)).mean((1, 2))
    flat = blocks[:, np.argsort(structure)[: max(len(structure) // 4, min(len(structure), 16))]].astype(float)
    low, high = (_apply_mixed_difference(flat[:3], order) for order in (1, 3))
    covariances = (high[0] * high[1]).mean((1, 2))
    variance, temporal_variance = float(np.median(covariances)), float(np.median(flat[3].mean((1, 2))))
    standard_error = 1.25 * 1.4826 * np.median(np.abs(covariances - variance)) / math.sqrt(len(covariances))
    if variance < 4 * standard_error or not (
        _MIN_PATTERN_RATIO * temporal_variance < variance < _MAX_PATTERN_RATIO * temporal_variance
    ):
        return 0.0
    low_variance = float(np.median((low[0] * low[1]).mean((1, 2))))
    # Texture of the scene follows the brightness of the frames, and so appears in the slope too.
    mean = (low[0] + low[1]) / 2
    scene_correlation = np.vdot(mean, low[2]) / max(np.linalg.norm(mean) * np.linalg.norm(low[2]), 1e-30)
    if low_variance > _MAX_VARIANCE_RATIO * (variance + standard_error) or abs(scene_correlation) > 0.3:
        return 0.0
    return math.sqrt(max(variance, (variance + low_variance) / 2))


def estimate_pattern(
    statistics: FrameStatistics, pattern_sigma: float, denoise: PlaneDenoiser
) -> Float32Array:
    """Estimate the fixed pattern as the noise in the temporal mean.

    If the brightness varies, as in bleaching, the slope is a second image of the scene without the pattern.

    Parameters
    ----------
    statistics : FrameStatistics
    pattern_sigma : float
        From `measure_pattern_sigma`.
    denoise : callable

    Returns
    -------
    ndarray
        Shape (rows, columns), in the units of `statistics`; 0 at missing pixels.
    """
    from scipy.ndimage import gaussian_filter

    mean, slope = statistics.mean, statistics.slope
    is_valid = np.isfinite(mean)
    valid_fraction = np.maximum(gaussian_filter(is_valid.astype(np.float32), 2), 1e-3)
    frame_variance, smooth_mean, smooth_slope = (
        gaussian_filter(np.where(is_valid, plane, 0), 2) / valid_fraction
        for plane in (statistics.variance, mean, slope)
    )
    mean_variance = pattern_sigma**2 + frame_variance / statistics.frame_count
    scene: FloatArray = mean
    scene_variance = mean_variance
    covariance = np.cov(smooth_mean[is_valid], smooth_slope[is_valid])
    if covariance[0, 1] ** 2 > 0.5 * covariance[0, 0] * covariance[1, 1]:
        factor = np.float32(covariance[0, 0] / covariance[0, 1])
        slope_variance = factor**2 * frame_variance
        if np.median(slope_variance) < 2 * np.median(mean_variance):
            total_variance = mean_variance + slope_variance
            remainder = mean - factor * slope
            scene = mean - (remainder - denoise(remainder, total_variance)) * mean_variance / total_variance
            scene_variance = np.maximum(mean_variance * slope_variance / total_variance, mean_variance / 100)
    pattern = np.nan_to_num(mean - denoise(scene, scene_variance)) * (pattern_sigma**2 / mean_variance)
    return np.asarray(pattern - pattern.mean(), np.float32)


def _split_blocks(planes: Float32Array) -> Float32Array:
    """Return (planes, rows, columns) as (planes, blocks, side, side)."""
    rows, columns = (size // _BLOCK_SIDE for size in planes.shape[1:])
    grid = planes[:, : rows * _BLOCK_SIDE, : columns * _BLOCK_SIDE]
    grid = grid.reshape(len(planes), rows, _BLOCK_SIDE, columns, _BLOCK_SIDE)
    return grid.swapaxes(2, 3).reshape(len(planes), -1, _BLOCK_SIDE, _BLOCK_SIDE)


def _apply_mixed_difference(planes: FloatArray, order: int) -> FloatArray:
    """Return the difference of `order` along rows and columns, scaled to keep the variance of white noise."""
    return np.asarray(np.diff(np.diff(planes, order, -1), order, -2) / math.comb(2 * order, order))
