"""The DCT of 8 × 8 blocks, which separates noise from texture by frequency."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowlight.artifacts.padding import classify_blocks
from lowlight.core.types import BoolArray, Float32Array, Float64Array, FloatArray

BLOCK_SIZE = 8
COEFFICIENT_COUNT = BLOCK_SIZE**2
_INDICES = np.arange(BLOCK_SIZE)
DCT_BASIS = (
    np.cos(np.pi * np.outer(_INDICES, _INDICES + 0.5) / BLOCK_SIZE)
    * np.sqrt(np.where(_INDICES, 2, 1) / BLOCK_SIZE)[:, None]
)
_DCT_MATRIX = np.kron(DCT_BASIS, DCT_BASIS).T.astype(np.float32)

# Masks of the 64 coefficients. Noise in one band is independent of the others, so a block can be selected on
# one band and measured on another without bias. Horizontal and vertical edges have power at high frequencies
# on the two frequency axes, so the high band excludes those axes.
_FREQUENCY_Y, _FREQUENCY_X = np.divmod(np.arange(COEFFICIENT_COUNT), BLOCK_SIZE)
RADIAL_FREQUENCY: Float64Array = np.hypot(_FREQUENCY_Y, _FREQUENCY_X)
SLOPE_BAND: BoolArray = (RADIAL_FREQUENCY > 0) & (RADIAL_FREQUENCY < 1.5)
LOW_BAND: BoolArray = (RADIAL_FREQUENCY > 1.5) & (RADIAL_FREQUENCY < 3.1)
HIGH_BAND: BoolArray = (RADIAL_FREQUENCY > 4.4) & (_FREQUENCY_Y * _FREQUENCY_X > 0)
MIDDLE_BAND: BoolArray = (RADIAL_FREQUENCY > 3.1) & ~HIGH_BAND
DETAIL_BAND: BoolArray = LOW_BAND | MIDDLE_BAND | HIGH_BAND
_DETAIL_INVERSE_MATRIX = (_DCT_MATRIX.T * DETAIL_BAND[:, None]).astype(np.float32)

# If more than this fraction of the blocks is incomplete, blocks with up to this many missing pixels are used.
_MAX_INCOMPLETE_FRACTION, _MAX_MISSING_PIXELS = 0.7, 16
# A residual of this many mean absolute residuals of its block is about 6.5 sigmas.
_OUTLIER_THRESHOLD = 7
# In normalised units. Larger values are sentinels such as -3e38, whose squares would overflow.
_MAX_MAGNITUDE = 1e8


@dataclass(frozen=True, eq=False)
class DctBlocks:
    """Statistics of the blocks that are neither missing nor constant, with one row per block."""

    grid_mask: BoolArray
    """Shape (planes, block rows, block columns). True at the position of each block."""
    means: Float64Array
    powers: Float32Array
    """Shape (blocks, 64). The squared DCT coefficients."""
    max_residuals: Float32Array
    """The largest absolute pixel value after the block's mean and slope band are removed."""
    has_outlier: BoolArray
    """Whether that residual is far above the other residuals of its block."""
    minima: Float32Array
    has_constant_neighbour: BoolArray
    """Whether an adjacent block is constant, as in padding, which may extend into this block."""

    def __len__(self) -> int:
        return len(self.means)

    def compute_band_power(
        self, band_weights: BoolArray | Float64Array, noise_power: float | Float64Array = 1.0
    ) -> Float64Array:
        """Compute each block's mean of ``powers / noise_power``, weighted by `band_weights`."""
        weights = (band_weights / noise_power / band_weights.sum()).astype(np.float32)
        return np.asarray(np.einsum("bk,k->b", self.powers, weights), float)

    def average_neighbours(self, values: Float64Array) -> Float64Array:
        """Average `values` over each block's four neighbours. An isolated block keeps its own value."""
        grid = np.zeros(self.grid_mask.shape)
        grid[self.grid_mask] = values
        sums, counts = _sum_neighbours(grid)[self.grid_mask], self._neighbour_counts
        return np.divide(sums, counts, out=values.copy(), where=counts > 0)

    @cached_property
    def _neighbour_counts(self) -> Float64Array:
        return _sum_neighbours(self.grid_mask.astype(float))[self.grid_mask]


def transform_blocks(planes: FloatArray, level_planes: FloatArray | None = None) -> DctBlocks:
    """Split `planes` into blocks and compute the DCT of each.

    Parameters
    ----------
    planes : ndarray
        Shape (planes, rows, columns), with values of order 1. NaN marks missing pixels.
    level_planes : ndarray, optional
        The same shape. Supplies the blocks' means and minima if `planes` are frame differences.
    """
    if min(planes.shape[1:]) < BLOCK_SIZE:
        planes, level_planes = np.zeros((1, BLOCK_SIZE, BLOCK_SIZE)), None
    pixels = _split_into_blocks(planes)
    minima, maxima = _reduce_blocks(pixels, np.minimum), _reduce_blocks(pixels, np.maximum)
    valid_fractions = np.ones(minima.shape, np.float32)
    if np.isnan(minima).sum() > _MAX_INCOMPLETE_FRACTION * minima.size:
        valid_mask = ~np.isnan(pixels)
        valid_counts = valid_mask.sum(-1, dtype=np.float32)
        is_rejected = valid_counts < COEFFICIENT_COUNT - _MAX_MISSING_PIXELS
        valid_fractions = np.where(is_rejected, np.nan, valid_counts / COEFFICIENT_COUNT)
        minima = np.where(is_rejected, np.nan, _reduce_blocks(pixels, np.fmin))
        maxima = _reduce_blocks(pixels, np.fmax)
        valid_means = np.nansum(pixels, -1) / COEFFICIENT_COUNT / valid_fractions
        pixels = np.where(valid_mask, pixels, valid_means[..., None])
    grid_mask, is_padding = classify_blocks(minima, maxima)

    # One small product per row of blocks: a single large one would start BLAS threads, which then busy-wait.
    coefficients = pixels @ _DCT_MATRIX
    residuals = coefficients @ _DETAIL_INVERSE_MATRIX
    max_residuals = _reduce_blocks(np.abs(residuals, out=residuals), np.maximum)
    has_outlier = max_residuals > _OUTLIER_THRESHOLD / COEFFICIENT_COUNT * _reduce_blocks(residuals, np.add)
    means = coefficients[..., 0] / BLOCK_SIZE
    if level_planes is not None:
        pixels = _split_into_blocks(level_planes)
        means = np.nansum(pixels, -1) / COEFFICIENT_COUNT / valid_fractions
        minima = _reduce_blocks(pixels, np.fmin)
    powers = np.square(coefficients, out=coefficients)[grid_mask]
    if (valid_fractions < 1).any():
        powers /= valid_fractions[grid_mask, None]
    return DctBlocks(
        grid_mask=grid_mask,
        means=means[grid_mask].astype(float),
        powers=powers,
        max_residuals=max_residuals[grid_mask],
        has_outlier=has_outlier[grid_mask],
        minima=minima[grid_mask],
        has_constant_neighbour=_sum_neighbours(is_padding.astype(float))[grid_mask] > 0,
    )


def _sum_neighbours(grid: Float64Array) -> Float64Array:
    sums = np.zeros(grid.shape)
    sums[:, 1:] += grid[:, :-1]
    sums[:, :-1] += grid[:, 1:]
    sums[:, :, 1:] += grid[:, :, :-1]
    sums[:, :, :-1] += grid[:, :, 1:]
    return sums


def _split_into_blocks(planes: FloatArray) -> Float32Array:
    """Copy `planes` to shape (planes, block rows, block columns, 64), dropping partial blocks."""
    row_count, column_count = planes.shape[1] // BLOCK_SIZE, planes.shape[2] // BLOCK_SIZE
    cropped = planes[:, : row_count * BLOCK_SIZE, : column_count * BLOCK_SIZE]
    blocks = cropped.reshape(len(planes), row_count, BLOCK_SIZE, column_count, BLOCK_SIZE).swapaxes(2, 3)
    pixels = np.empty(blocks.shape, np.float32)
    np.clip(blocks, -_MAX_MAGNITUDE, _MAX_MAGNITUDE, out=pixels)
    return pixels.reshape(len(planes), row_count, column_count, COEFFICIENT_COUNT)


def _reduce_blocks(pixels: Float32Array, ufunc: np.ufunc) -> Float32Array:
    """Reduce each block with `ufunc`. `reduceat` is several times faster than reducing a short axis."""
    starts = np.arange(0, pixels.size, COEFFICIENT_COUNT)
    return np.asarray(ufunc.reduceat(pixels.ravel(), starts).reshape(pixels.shape[:-1]))
