"""Multiscale levels for planes that are too large to display at full resolution."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from lowlight.core.progress import ProgressCallback
from lowlight.core.slices import get_relative_slices, get_window_shape, split_window
from lowlight.core.stack import Stack
from lowlight.core.types import Float32Array, PixelArray, Window
from lowlight.plugin.tile_cache import TileCache, read_window

# napari loads the whole plane of a single-scale layer, which takes seconds above this many pixels.
MAX_SINGLE_SCALE_PIXELS = 2**25
# The side of the coarsest level, which napari loads whole, and of the tiles of every level.
_LEVEL_TILE_SIDE = 1024
# An image up to this size is loaded eagerly. Its results are then computed whole, and scroll without delay.
_MAX_EAGER_BYTES = 2**26


def is_multiscale_required(shape: Sequence[int], axes: str) -> bool:
    return shape[axes.index("Y")] * shape[axes.index("X")] > MAX_SINGLE_SCALE_PIXELS


def _compute_binned_window(
    array: PixelArray, bin_factors: Sequence[int], window: Window, report_progress: ProgressCallback
) -> Float32Array:
    """Return `window` of `array` averaged over `bin_factors`, reading about one input tile at a time."""
    pixels = np.empty(get_window_shape(window), np.float32)
    blocks = list(split_window(window, [max(2 * _LEVEL_TILE_SIDE // factor, 1) for factor in bin_factors]))
    for block_index, block in enumerate(blocks):
        report_progress(block_index / len(blocks))
        input_window = tuple(
            slice(part.start * factor, part.stop * factor)
            for part, factor in zip(block, bin_factors, strict=True)
        )
        split_shape = [
            size for pair in zip(get_window_shape(block), bin_factors, strict=True) for size in pair
        ]
        bins = read_window(array, input_window).reshape(split_shape)
        pixels[get_relative_slices(block, window)] = bins.mean(axis=tuple(range(1, bins.ndim, 2)))
    return pixels


def create_binned_levels(array: PixelArray, axes: str) -> list[TileCache]:
    """Return lazy levels of `array`, binned by 2, 4, 8, ... in Y and X."""
    levels, factor = [], 1
    while max(array.shape[axes.index(axis)] for axis in "YX") > factor * _LEVEL_TILE_SIDE:
        factor *= 2
        bin_factors = [
            min(factor, size) if axis in "YX" else 1 for axis, size in zip(axes, array.shape, strict=True)
        ]
        shape = [size // bin_factor for size, bin_factor in zip(array.shape, bin_factors, strict=True)]
        chunks = [
            min(size, _LEVEL_TILE_SIDE) if axis in "YXS" else 1
            for axis, size in zip(axes, shape, strict=True)
        ]
        levels.append(TileCache(partial(_compute_binned_window, array, bin_factors), shape, chunks))
    return levels


def build_pyramid(stack: Stack, stored_levels: Sequence[PixelArray] = ()) -> list[PixelArray]:
    """Return the levels to display, finest first, given the file's own `stored_levels`.

    A small image is loaded, a large one stays lazy, and one with very large planes gains binned levels.
    """
    data, coarse_levels = stack.data, list(stored_levels[1:])
    if not is_multiscale_required(data.shape, stack.axes):
        is_small = math.prod(data.shape) * data.dtype.itemsize <= _MAX_EAGER_BYTES
        return [np.asarray(data)] if is_small else [data, *coarse_levels]
    coarsest = coarse_levels[-1] if coarse_levels else data
    if is_multiscale_required(coarsest.shape, stack.axes):
        coarse_levels += [level.to_dask() for level in create_binned_levels(coarsest, stack.axes)]
    return [data, *coarse_levels]
