"""The extent of a volume's out-of-focus haze, where the data hold less of it than a model predicts."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import numpy as np

from lowlight.core.types import Float32Array
from lowlight.deconvolution.psf_fitting.held_out import HeldOutTest
from lowlight.deconvolution.psf_fitting.profiles import crop_kernel
from lowlight.optics.preprocessing import resample_psf
from lowlight.optics.profiles import normalise_psf
from lowlight.restoration import Tile

_BIN_FACTOR = 2  # haze is smooth, so it is tested on a coarser grid
_CHECKPOINTS = (30, 60)
# The haze is rejected if cropping it lowers the held-out χ² by this factor. On simulated cells, cropping
# haze that exists raised χ² by 1 to 7 %, and cropping haze that does not exist lowered it sixfold.
_MIN_ERROR_RATIO = 2.0
# χ² has a distinct minimum along the depth but is almost flat along the width, so the width is the smallest
# whose χ² is within this factor of the lowest. On simulated cells, 1.02 removed haze that exists.
_WIDTH_ERROR_TOLERANCE = 1.01
# Each step of the coordinate descent tests the sizes within this factor of the current size.
_SEARCH_RATIO, _MAX_DESCENT_STEP_COUNT = 1.35, 5
_RADIUS_STEP, _MIN_RADIUS = 0.85, 6


def fit_haze_extent(tile: Tile, kernel: Float32Array) -> list[int] | None:
    """Return the smaller shape of a ZYX `kernel` that `tile` permits; None unless it rejects the whole."""
    bin_counts = [size // _BIN_FACTOR for size in tile.counts.shape]
    counts = tile.counts[tuple(slice(count * _BIN_FACTOR) for count in bin_counts)]
    counts = np.where(counts < tile.saturation, counts, np.float32("nan"))
    counts = counts.reshape([size for count in bin_counts for size in (count, _BIN_FACTOR)]).sum((1, 3, 5))
    read_variance = float(np.median(tile.read_variance)) * _BIN_FACTOR**3
    binned = replace(tile, counts=counts, read_variance=read_variance, saturation=np.inf, background=None)
    test = HeldOutTest([binned], _BIN_FACTOR)

    @cache
    def compute_error(depth: int, width: int) -> float:
        part = crop_kernel(kernel, (depth, width, width)).astype(float)
        coarse = resample_psf(part, [_BIN_FACTOR] * 3, [size // 2 for size in part.shape])
        return test.compute_error(normalise_psf(coarse), _CHECKPOINTS)

    depths, widths = _list_sizes(len(kernel)), _list_sizes(kernel.shape[-1])
    min_gain_error = compute_error(depths[0], widths[0]) / _MIN_ERROR_RATIO
    if min(compute_error(depth, widths[0]) for depth in depths[::3]) > min_gain_error:
        return None
    depth = min(depths, key=lambda size: compute_error(size, widths[0]))
    width = min(widths[::2], key=lambda size: compute_error(depth, size))
    # At the full width, a smaller depth compensates for excess lateral haze, so the first estimates are too
    # small. Coordinate descent over every odd depth follows that correlation to the joint minimum.
    odd_depths = range(2 * _MIN_RADIUS + 1, len(kernel) + 1, 2)
    for _ in range(_MAX_DESCENT_STEP_COUNT):  # a step at the minimum reads only cached errors
        _, depth = min((compute_error(size, width), size) for size in _filter_near_sizes(odd_depths, depth))
        _, width = min((compute_error(depth, size), size) for size in _filter_near_sizes(widths, width))
    max_error = _WIDTH_ERROR_TOLERANCE * compute_error(depth, width)
    width = min(size for size in _filter_near_sizes(widths, width) if compute_error(depth, size) <= max_error)
    return [depth, width, width]


def _list_sizes(size: int) -> list[int]:
    """Return `size`, followed by geometrically decreasing odd sizes."""
    sizes, radius = [size], size // 2
    while (radius := round(radius * _RADIUS_STEP)) >= _MIN_RADIUS:
        sizes.append(2 * radius + 1)
    return sizes


def _filter_near_sizes(sizes: Iterable[int], centre_size: int) -> list[int]:
    """Return the `sizes` that are within a factor of `_SEARCH_RATIO` of `centre_size`."""
    return [size for size in sizes if 1 / _SEARCH_RATIO <= size / centre_size <= _SEARCH_RATIO]
