"""Selection of the regions and times at which the long-range model is used.

A patch filter's error is about one noise variance for each significant coefficient of its input. Subtracting
the model removes the coefficients of static and repeated structure, but adds a negative ghost along the path
of anything that moves. So the model is used where its residual has fewer significant DCT coefficients than
the movie has, after a penalty for the model's own error.
"""

import numpy as np

from lowlight.backends import Backend
from lowlight.core.types import Float32Array
from lowlight.denoising.movie import blocks
from lowlight.denoising.movie.blocks import CELL_SIDE
from lowlight.denoising.patch_filter import compute_dct_covariances
from lowlight.noise.model import Correlation
from lowlight.operators.filters import apply_gaussian_filter

# A coefficient of z sigmas counts as z⁴ / (z⁴ + this), which is 1/2 at 2.4 sigmas.
_HALF_COUNT_POWER = 36.0
# The expectation of that count for pure noise.
_NOISE_COUNT = 0.055
# The count per noise variance of the low-rank part's error. At 1, faint moving spots lost 0.9 dB.
_LOW_RANK_PENALTY = 1.8
# Counts are averaged over these Gaussian sigmas, in cells and bins: about the short-range denoiser's extent.
_CELL_SIGMA, _BIN_SIGMA = 0.8, 2.0
# The weight falls from 1 to 0 between these excesses of the residual's count, per cell and bin. On a flat
# scene the excess is 0, and the model is better.
_FULL_WEIGHT_EXCESS, _ZERO_WEIGHT_EXCESS = 0.05, 0.25


def select_model_weights(
    movie: Float32Array,
    residual: Float32Array,
    noise_variance: Float32Array,
    error_variance: Float32Array,
    correlation: Correlation,
    backend: Backend,
) -> Float32Array:
    """Compute the weight of the model, from 0 to 1, in each cell and bin of frames.

    Parameters
    ----------
    movie, residual : array, shape (cell rows, cell columns, bins, 64)
        The binned counts, and the same less the model.
    noise_variance, error_variance : array, shape (cell rows, cell columns, bins, 1)
        The variance of a binned pixel, and that of the error of the model's low-rank part.
    correlation : Correlation
    backend : Backend

    Returns
    -------
    array, shape (bins, cell rows, cell columns)
    """
    xp = backend.array_namespace
    spectrum = compute_dct_covariances(correlation, (1, CELL_SIDE, CELL_SIDE), False)[0]
    basis = backend.from_numpy((blocks.compute_dct_basis(CELL_SIDE) / np.sqrt(spectrum[:, None]))[1:])

    def count_significant_coefficients(cells: Float32Array) -> Float32Array:
        values = cells @ basis.mT
        values *= values
        values /= noise_variance
        values *= values
        values += _HALF_COUNT_POWER
        counts: Float32Array = (1 - _NOISE_COUNT) * len(basis) - _HALF_COUNT_POWER * xp.sum(
            1 / values, axis=-1
        )
        return counts

    movie_count, residual_count = map(count_significant_coefficients, (movie, residual))
    low_rank_count = (error_variance / noise_variance)[..., 0] * (CELL_SIDE**2 / float(spectrum[0]))
    mean_count = xp.clip(movie_count, min=0) / movie.shape[-2]
    excess = residual_count + mean_count + _LOW_RANK_PENALTY * low_rank_count - movie_count
    excess = apply_gaussian_filter(xp.moveaxis(excess, 2, 0), _CELL_SIGMA, _BIN_SIGMA, backend=backend)
    weights: Float32Array = xp.clip(
        (_ZERO_WEIGHT_EXCESS - excess) / (_ZERO_WEIGHT_EXCESS - _FULL_WEIGHT_EXCESS), 0, 1
    )
    return weights


def interpolate_weights(
    weights: Float32Array, frames: slice, bin_length: int, plane_shape: tuple[int, ...], backend: Backend
) -> Float32Array:
    """Interpolate the result of `select_model_weights` linearly to (`frames`, rows, columns)."""

    def compute_matrix(indices: range, step: int, count: int) -> Float32Array:
        positions = np.clip((np.array(indices) + 0.5) / step - 0.5, 0, count - 1)
        matrix = np.maximum(1 - np.abs(positions[:, None] - np.arange(count)), 0)
        return backend.from_numpy(matrix.astype(np.float32))

    xp, (bin_count, cell_rows, cell_columns) = backend.array_namespace, weights.shape
    weights = compute_matrix(range(frames.start, frames.stop), bin_length, bin_count) @ xp.reshape(
        weights, (bin_count, -1)
    )
    weights = compute_matrix(range(plane_shape[0]), CELL_SIDE, cell_rows) @ xp.reshape(
        weights, (-1, cell_rows, cell_columns)
    )
    interpolated: Float32Array = weights @ compute_matrix(range(plane_shape[1]), CELL_SIDE, cell_columns).mT
    return interpolated
