"""Variance stabilisation, which lets a denoiser of unit Gaussian noise remove shot noise."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.artifacts.padding import find_impossible_counts
from lowlight.core.types import Float32Array
from lowlight.noise.anscombe import apply_anscombe, apply_inverse_anscombe
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import Tile

# The Gaussian sigma, in pixels, of the smooth component of a variance map, by which the data are scaled.
_VARIANCE_SMOOTHING_SIGMA = 4.0


def has_impossible_counts(tile: Tile) -> bool:
    """Return whether any pixel of `tile` is too low for a non-negative signal, as padding is."""
    return tile.has_shot_noise and bool(find_impossible_counts(tile.counts, tile.read_variance).any())


def denoise_valid_pixels(tile: Tile, denoise_tile: Callable[[Tile], Float32Array]) -> Float32Array:
    """Call `denoise_tile` with the impossible counts of `tile` as NaN, and return those pixels unchanged."""
    if not has_impossible_counts(tile):
        return denoise_tile(tile)
    invalid_mask = find_impossible_counts(tile.counts, tile.read_variance)
    result = denoise_tile(replace(tile, counts=np.where(invalid_mask, np.float32(np.nan), tile.counts)))
    return np.where(invalid_mask, tile.counts, result)


def denoise_with_anscombe(tile: Tile, denoise_block: Callable[[Float32Array], Float32Array]) -> Float32Array:
    """Apply the Anscombe transform, `denoise_block`, and the exact unbiased inverse.

    Parameters
    ----------
    tile : Tile
    denoise_block : callable
        Receives a contiguous block of shape (depth, rows, columns) with no NaN, whose noise has a sigma of
        ``1 / tile.strength``, and returns it denoised.

    Returns
    -------
    ndarray
        The denoised counts, with the shape of ``tile.counts``.
    """
    return denoise_valid_pixels(tile, lambda valid_tile: _denoise_stabilised(valid_tile, denoise_block))


def _denoise_stabilised(tile: Tile, denoise_block: Callable[[Float32Array], Float32Array]) -> Float32Array:
    backend, read_variance = tile.backend, tile.read_variance
    counts, strength = inpaint_nan(tile.counts, backend=backend), np.float32(tile.strength)

    def denoise_scaled(values: Float32Array) -> Float32Array:
        return denoise_block(np.ascontiguousarray(values / strength, np.float32)) * strength

    if np.ndim(read_variance) == 0:
        if tile.has_shot_noise:
            return apply_inverse_anscombe(
                denoise_scaled(apply_anscombe(counts, read_variance)), read_variance
            )
        sigma = np.float32(np.sqrt(read_variance))
        return denoise_scaled(counts / sigma) * sigma
    # Transforming each pixel with its own read noise would imprint the variance map on the result. So only
    # the deviation from a smooth level is divided by each pixel's sigma, and is rescaled by a smooth sigma.
    level = apply_gaussian_filter(counts, _VARIANCE_SMOOTHING_SIGMA, backend=backend)
    variance = np.broadcast_to(tile.compute_variance(level), counts.shape).astype(np.float32) + np.float32(
        0.01
    )
    smooth_sigma = np.sqrt(apply_gaussian_filter(variance, _VARIANCE_SMOOTHING_SIGMA, backend=backend))
    deviation = (counts - level) / np.maximum(np.sqrt(variance), smooth_sigma)
    return np.asarray(level + denoise_scaled(deviation) * smooth_sigma, np.float32)
