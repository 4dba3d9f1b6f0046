"""Block matching and patch shrinkage on the CPU: buffers and threads for their kernels."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowlight.backends.patch_grid import PatchGrid, compute_search_tables, compute_tapers
from lowlight.core.parallel import map_in_threads
from lowlight.core.types import Float32Array
from lowlight.kernels.block_matching import match_patches
from lowlight.kernels.patch_shrinkage import COVARIANCE_RUN_SIZE, accumulate_shrunk_patches
from lowlight.kernels.separable_filter import correlate_in_place
from lowlight.kernels.simd import LANE_COUNT, allocate_aligned

_UNIT_VARIANCE = np.empty(0, np.float32)
# For a band with fewer patches than this, the overhead of a kernel call is significant.
_MIN_BAND_PATCH_COUNT = 400


class _Band(NamedTuple):
    """Consecutive rows of patches that one kernel call processes, in all planes."""

    row_indices: slice
    row_starts: NDArray[np.int64]
    """The flat index of column 0, for each plane and row."""


@lru_cache(maxsize=64)
def _split_into_bands(grid: PatchGrid) -> list[_Band]:
    """Split the rows into bands high enough that the patches of bands n and n + 2 never overlap."""
    _, height, width = grid.padded_shape
    search_radius = grid.search_window.radius[1] if grid.search_window else 0
    # The plane count is ignored for 2-D patches, so that their order of summation does not depend on it.
    patches_per_row = grid.columns.size * (grid.planes.size if grid.patch_shape[0] > 1 else 1)
    min_row_count = max(
        math.ceil((grid.patch_shape[1] + 2 * search_radius) / grid.step[1]),
        _MIN_BAND_PATCH_COUNT // patches_per_row,
    )
    band_count = max(grid.rows.size // min_row_count // 4 * 4, 1)
    row_starts = (grid.planes[:, None] * height + grid.rows) * width
    return [
        _Band(slice(indices[0], indices[-1] + 1), row_starts[:, indices].ravel())
        for indices in np.array_split(np.arange(grid.rows.size), band_count)
    ]


@lru_cache(maxsize=64)
def _compute_patch_tables(
    grid: PatchGrid, kaiser_beta: float
) -> tuple[NDArray[np.int64], list[Float32Array], Float32Array]:
    """Return the flat offsets of a patch's runs of four pixels, its taper per axis, and their product."""
    _, height, width = grid.padded_shape
    z, y, x = np.ogrid[: grid.patch_shape[0], : grid.patch_shape[1], : grid.patch_shape[2] : 4]
    tapers = compute_tapers(grid, kaiser_beta)
    return ((z * height + y) * width + x).ravel(), tapers, np.einsum("i,j,k->ijk", *tapers).ravel()


def match_blocks(guide: Float32Array, grid: PatchGrid, worker_count: int = 1) -> NDArray[np.int32]:
    """Implement `Backend.match_blocks`."""
    grid.validate_arrays(guide=guide)
    block_shifts, penalties = compute_search_tables(grid)
    _, height, width = grid.padded_shape
    row_starts = ((grid.planes[:, None] * height + grid.rows) * width + grid.columns[0]).ravel()
    groups = np.empty((row_starts.size, grid.columns.size * LANE_COUNT), np.int32)
    thread_count = min(worker_count, len(_split_into_bands(grid)))

    def match_partition(n: int) -> None:
        rows = slice(n * len(groups) // thread_count, (n + 1) * len(groups) // thread_count)
        left_sums, right_sums = allocate_aligned(2, penalties.size)
        match_patches(
            guide, row_starts[rows], grid.columns.size, grid.patch_shape, block_shifts, penalties,
            left_sums, right_sums, groups[rows].reshape(-1),
        )  # fmt: skip

    map_in_threads(match_partition, range(thread_count), thread_count)
    return groups.reshape(grid.planes.size, grid.rows.size, grid.columns.size, LANE_COUNT)


def _list_patch_corners(grid: PatchGrid, band: _Band) -> NDArray[np.int32]:
    """Return the flat patch corners of `band`, padded to whole vectors with a patch in the margin."""
    width, patch_count = grid.padded_shape[2], band.row_starts.size * grid.columns.size
    corners = np.empty(math.ceil(patch_count / LANE_COUNT) * LANE_COUNT, np.int32)
    corners[:patch_count] = (band.row_starts[:, None] + grid.columns).ravel()
    corners[patch_count:] = band.row_starts[0] + width - grid.patch_shape[2]
    return corners


def shrink_patches(
    noisy: Float32Array, grid: PatchGrid, *, covariance: Float32Array, pilot: Float32Array | None = None,
    variance: Float32Array | None = None, groups: NDArray[np.int32] | None = None, kaiser_beta: float = 0.0,
    worker_count: int = 1,
) -> Float32Array:  # fmt: skip
    """Implement `Backend.shrink_patches`."""
    grid.validate_arrays(noisy=noisy, pilot=pilot, variance=variance)
    run_offsets, tapers, window = _compute_patch_tables(grid, kaiser_beta)
    images = noisy.reshape(-1), (noisy if pilot is None else pilot).reshape(-1)
    patch_variance = _UNIT_VARIANCE
    if variance is not None:
        patch_variance = np.ascontiguousarray(variance)
        correlate_in_place(patch_variance, [np.full(size, 1 / size) for size in grid.patch_shape])
    padded_covariance = allocate_aligned(covariance.size + COVARIANCE_RUN_SIZE)
    padded_covariance[: covariance.size] = covariance.ravel()

    depth, height, width = grid.padded_shape
    sums = np.zeros(grid.padded_shape, np.float32)
    weights = np.zeros((depth + grid.patch_shape[0], height, width), np.float32)
    # A weight is stored at its patch's last pixel, so that `correlate_in_place` spreads it over the patch.
    shifted_weights = weights.reshape(-1)[int(run_offsets[-1]) + 3 :]

    def filter_band(band: _Band) -> None:
        corners = _list_patch_corners(grid, band) if groups is None else groups[:, band.row_indices].ravel()
        buffer = allocate_aligned((2 * window.size + 4) * LANE_COUNT + window.size)
        lane_values, table_rows = allocate_aligned(3 * LANE_COUNT), np.empty(LANE_COUNT**2, np.int32)
        accumulate_shrunk_patches(
            images, pilot is not None, patch_variance.reshape(-1), corners, groups is not None,
            grid.patch_shape, run_offsets, padded_covariance, window, buffer, lane_values, table_rows,
            sums, shifted_weights,
        )  # fmt: skip

    # Bands of equal parity write to disjoint rows, so the summation order is independent of `worker_count`.
    bands = _split_into_bands(grid)
    for parity in (0, 1):
        map_in_threads(filter_band, bands[parity::2], worker_count)
    correlate_in_place(weights, tapers)
    return np.asarray(sums[grid.image_window] / weights[grid.image_window])
