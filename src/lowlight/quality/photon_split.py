"""The split of an exposure into two with half of its photons each, and with independent noise.

The halves are y/2 + d and y/2 − d. They are uncorrelated if d has zero mean and a quarter of the variance of
y, and independent if y is a Poisson count and y/2 + d is binomial, or if y and d are both Gaussian.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

from lowlight.core.types import Float32Array, IntArray
from lowlight.noise.model import compute_filter_taps
from lowlight.restoration import Tile

# A pixel's photons are assigned by the bits of one random word. A larger count is split as a Gaussian.
_WORD_BIT_COUNT = 64
# In pixels: the side of the box over which the rounding error of the counts is averaged.
_ROUNDING_BOX_SIDE = 9


def draw_split_noise(tile: Tile, pixel_indices: IntArray) -> Float32Array:
    """Return 2d, the difference of the halves: a realisation of the noise, uncorrelated with the counts.

    Parameters
    ----------
    tile : Tile
    pixel_indices : ndarray of int
        Each pixel's flat index in the whole image, of the shape of ``tile.counts``. It seeds that pixel's
        random numbers, so overlapping tiles are split alike.

    Returns
    -------
    ndarray
        In counts; 0 at missing and saturated pixels.
    """
    valid_mask = tile.counts < tile.saturation
    counts = np.where(valid_mask, tile.counts, np.float32(0))
    normal = _draw_normal(pixel_indices, 0)
    variance = np.zeros_like(counts) + tile.read_variance
    binomial: Float32Array | float = 0.0
    if not tile.correlation.is_white:
        filtered = _draw_normal(pixel_indices, 1)
        for axis, width in ((1, tile.correlation.width_y), (2, tile.correlation.width_x)):
            filtered = ndimage.correlate1d(filtered, compute_filter_taps(width), axis, mode="wrap")
        white = tile.correlation.white
        normal = np.float32(white**0.5) * normal + np.float32((1 - white) ** 0.5) * filtered
        variance += tile.has_shot_noise * counts
    elif tile.has_shot_noise:
        rounded = np.rint(np.maximum(counts, 0))
        # Rounding and clipping change the mean count. The Gaussian term restores the total variance.
        variance += ndimage.uniform_filter(counts - rounded, _ROUNDING_BOX_SIDE, axes=(1, 2))
        photon_counts = np.where(rounded < _WORD_BIT_COUNT, rounded, np.float32(0))
        variance += rounded - photon_counts
        bit_masks = (np.uint64(1) << photon_counts.astype(np.uint64)) - np.uint64(1)
        binomial = np.float32(2) * np.bitwise_count(_hash_indices(pixel_indices, 1) & bit_masks)
        binomial -= photon_counts
    return np.asarray(valid_mask * (binomial + normal * np.sqrt(np.maximum(variance, 0))), np.float32)


def create_half_tile(tile: Tile, split_noise: Float32Array) -> Tile:
    """Return the half of `tile` for its `draw_split_noise`; the negated noise gives the other half."""
    half, variance = np.float32(0.5), tile.read_variance
    return replace(
        tile,
        counts=add_noise(tile, split_noise).counts * half,
        read_variance=variance / 2 if isinstance(variance, float | int) else variance * half,
        saturation=tile.saturation / 2,
        background=None if tile.background is None else tile.background * half,
    )


def add_noise(tile: Tile, noise: Float32Array) -> Tile:
    """Return `tile` with `noise` added to its counts, and with no more saturated pixels than it had."""
    counts, limit = tile.counts + noise, np.nextafter(np.float32(tile.saturation), np.float32(-np.inf))
    return replace(tile, counts=np.minimum(counts, limit, out=counts, where=tile.counts < tile.saturation))


def _hash_indices(indices: IntArray, stream_index: int) -> NDArray[np.uint64]:
    """Return one random word per index: that output of the SplitMix64 generator, in one of two streams."""
    state = (2 * indices + stream_index + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    return np.asarray(state ^ (state >> np.uint64(31)))


def _draw_normal(indices: IntArray, stream_index: int) -> Float32Array:
    uniform = ((_hash_indices(indices, stream_index) >> np.uint64(41)).astype(np.float32) + 0.5) / 2**23
    return np.asarray(special.ndtri(uniform), np.float32)
