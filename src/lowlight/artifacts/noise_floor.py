"""A coarse noise estimate that defects do not bias, from which their thresholds are derived."""

import math
from dataclasses import dataclass

import numpy as np

from lowlight.core.types import Float64Array, FloatArray

_BLOCK_SIDE = 8
# This many blocks give each sigma to about 2 %.
_MAX_BLOCK_COUNT = 768
_MAX_BIN_COUNT, _MIN_BIN_SIZE = 4, 24
_CLIPPING_SIGMAS, _SPIKE_SIGMAS = 3, 6
# The variance of a Gaussian that is clipped at `_CLIPPING_SIGMAS`.
_CLIPPED_VARIANCE = 0.973
# Spikes in more than this fraction of the pixels are photons, unless a bright region shows a lower gain.
_MIN_PHOTON_FRACTION = 0.003
# In a stack, so are rarer ones, up to the amplitude of a photon at an electron-multiplying gain of 1000.
_MIN_STACK_PHOTON_FRACTION, _MAX_PHOTON_SIGMAS = 1e-4, 30
_MIN_BRIGHT_BLOCK_COUNT = 4


@dataclass(frozen=True)
class NoiseFloor:
    """The noise of an image, in its own units."""

    base_level: float
    base_sigma: float
    """The sigma at and below `base_level`."""
    gain: float
    """The increase of the variance per unit of level above `base_level`."""
    skew_amplitude: float
    """The third cumulant over the variance: the gain for Poisson noise, and 0 for Gaussian noise."""
    photon_amplitude: float
    """The typical amplitude of one photon if single photons are distinct spikes, and otherwise 0."""

    def compute_variance(self, level: FloatArray) -> Float64Array:
        """Return the variance of pixels whose expected value is `level`."""
        excess: Float64Array = np.maximum(np.asarray(level, float) - self.base_level, 0)
        return self.base_sigma**2 + self.gain * excess


def estimate_noise_floor(
    planes: FloatArray, known_gain: float | None = None, is_stack: bool = False
) -> NoiseFloor | None:
    """Estimate the noise from mixed differences, in which the offsets of rows and columns cancel.

    Parameters
    ----------
    planes : ndarray
        Shape (planes, rows, columns), in any units, with NaN at missing pixels.
    known_gain : float, optional
        The amplitude of one photon, in the same units.
    is_stack : bool
        Whether hot pixels will be found by their persistence, so that doubtful spikes can count as photons.

    Returns
    -------
    NoiseFloor or None
        None if the planes are too small, constant or free of noise.
    """
    blocks = _select_blocks(planes)
    if len(blocks) < _MIN_BRIGHT_BLOCK_COUNT:
        return None
    cells = blocks[:, ::2] - blocks[:, 1::2]
    squares = np.square((cells[..., ::2] - cells[..., 1::2]) / 2).reshape(len(blocks), -1)
    sorted_pixels = np.sort(blocks.reshape(len(blocks), -1))
    levels = sorted_pixels[:, _BLOCK_SIDE**2 // 2]
    if np.mean(squares == 0) > 0.5:  # counts that are mostly 0, or a scene without noise
        excess = sorted_pixels - levels[:, None]
        if not squares.any() or not excess.any():
            return None
        amplitude = float(np.median(np.abs(excess[excess != 0])))
        return NoiseFloor(float(np.median(levels)), amplitude / 2, amplitude, amplitude, amplitude)
    bins = np.array_split(np.argsort(levels), min(max(len(blocks) // _MIN_BIN_SIZE, 1), _MAX_BIN_COUNT))
    bin_levels = np.array([levels[indices[len(indices) // 2]] for indices in bins])
    variances = np.array([_compute_clipped_variance(squares[indices]) for indices in bins])
    base = int(np.argmax(variances > variances.max() * 1e-4))  # skips a bin of clipped pixels
    if not variances[base] > 0:
        return None
    base_level, base_sigma = float(bin_levels[base]), math.sqrt(variances[base])
    level_range = bin_levels[-1] - base_level
    gain = max(variances[-1] - variances[base], 0) / max(level_range, base_sigma)

    block_sigmas = np.sqrt(base_sigma**2 + gain * np.maximum(levels - base_level, 0))[:, None, None]
    neighbours = (blocks[:, :-2, 1:-1], blocks[:, 2:, 1:-1], blocks[:, 1:-1, :-2], blocks[:, 1:-1, 2:])
    residuals = (blocks[:, 1:-1, 1:-1] - sum(neighbours) / 4) / block_sigmas
    inliers = residuals[np.abs(residuals) < _SPIKE_SIGMAS]
    skew = float(np.mean(inliers**2 * inliers)) if inliers.size else 0
    excess, neighbour_excess = (
        values - levels[:, None, None] for values in (blocks[:, 1:-1, 1:-1], np.maximum.reduce(neighbours))
    )
    is_isolated = neighbour_excess < 3 * block_sigmas  # an undersampled star is not
    spikes = excess[is_isolated & (excess > _SPIKE_SIGMAS * block_sigmas)]
    photon_amplitude = float(np.median(spikes)) if spikes.size else 0.0
    is_doubtful = is_stack and photon_amplitude < _MAX_PHOTON_SIGMAS * base_sigma
    if spikes.size <= (_MIN_STACK_PHOTON_FRACTION if is_doubtful else _MIN_PHOTON_FRACTION) * excess.size:
        photon_amplitude = 0.0
    is_bright = levels - base_level > 3 * base_sigma
    if known_gain is not None:
        photon_amplitude = known_gain
    elif np.count_nonzero(is_bright) >= _MIN_BRIGHT_BLOCK_COUNT:
        gain_bounds = squares[is_bright].mean(1) / (levels[is_bright] - base_level)
        photon_amplitude = min(photon_amplitude, 1.5 * float(np.quantile(gain_bounds, 0.25)))
    if photon_amplitude < 1.5 * base_sigma:
        photon_amplitude = 0.0
    return NoiseFloor(base_level, base_sigma, float(gain), max(skew, 0) * base_sigma, photon_amplitude)


def _select_blocks(planes: FloatArray) -> Float64Array:
    """Return a bounded number of square blocks that are neither constant nor incomplete."""
    plane_count, row_count, column_count = planes.shape
    grid_shape = (plane_count, row_count // _BLOCK_SIDE, column_count // _BLOCK_SIDE)
    cropped = planes[:, : grid_shape[1] * _BLOCK_SIDE, : grid_shape[2] * _BLOCK_SIDE]
    grid = cropped.reshape(plane_count, grid_shape[1], _BLOCK_SIDE, grid_shape[2], _BLOCK_SIDE)
    order = np.random.default_rng(0).permutation(math.prod(grid_shape))
    for count in (_MAX_BLOCK_COUNT, len(order)):
        z, y, x = np.unravel_index(order[:count], grid_shape) if len(order) else (order,) * 3
        blocks = grid[z, y, :, x]
        blocks = blocks[blocks.min((1, 2)) < blocks.max((1, 2))]
        if len(blocks) >= min(count, len(order)) // 4:
            break
    return blocks[:_MAX_BLOCK_COUNT].astype(float)


def _compute_clipped_variance(squares: Float64Array) -> float:
    """Return the mean of squared differences, of shape (blocks, cells), without outliers."""
    variance = float(np.sort(squares.mean(1))[len(squares) // 4])
    for _ in range(5):
        variance = float(squares[squares <= _CLIPPING_SIGMAS**2 * variance].mean()) / _CLIPPED_VARIANCE
    return variance
