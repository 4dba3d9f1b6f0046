"""The shape of the tiles. It depends on the image's shape, the halo and the budget, not on the CPU count."""

import math
from collections.abc import Iterator

from lowlight.core.slices import get_full_window, intersect_windows
from lowlight.core.types import Shape3D, Window
from lowlight.restoration import TileRequirements

DEFAULT_MEMORY = 1_000_000_000
# One tile takes this fraction of the budget, which leaves memory for a second tile and for file buffers.
_TILE_BUDGET_FRACTION = 0.35
# The fraction for a tile that runs alone, on all threads.
_SINGLE_TILE_BUDGET_FRACTION = 0.8
# Larger tiles save little halo, and are slow to appear in a viewer.
_MAX_TILE_SIDE = 2048
# Frames per tile of a movie: enough to amortise the halo, and few enough for interactive scrolling.
_MOVIE_TILE_DEPTH = 32
# Planes with fewer pixels are restored in batches; one at a time, threads would contend for the GIL.
SMALL_PLANE_SIZE = 128**2
_BATCH_PIXEL_COUNT = 2**17
# A GPU needs this many pixels at a time, from planes of any size, to hide the cost of launching its kernels.
_GPU_BATCH_PIXEL_COUNT = 2**21


def get_aligned_halo(requirements: TileRequirements) -> Shape3D:
    """Return the halo, rounded up to the alignment."""
    pairs = zip(requirements.halo, requirements.alignment, strict=True)
    z, y, x = (math.ceil(halo / step) * step for halo, step in pairs)
    return z, y, x


def add_halo(slices: Window, image_shape: Shape3D, requirements: TileRequirements) -> Window:
    """Return spatial `slices` expanded by the halo and out to the alignment, clipped to the image."""
    expanded = tuple(
        slice((part.start - halo) // step * step, math.ceil((part.stop + halo) / step) * step)
        for part, halo, step in zip(slices, requirements.halo, requirements.alignment, strict=True)
    )
    return intersect_windows(expanded, get_full_window(image_shape))


def _get_read_length(tile_length: int, size: int, halo: int) -> int:
    """Return the maximum length that one tile reads along an axis of `size`."""
    return min(size, tile_length + halo * min(math.ceil(size / tile_length) - 1, 2))


def estimate_tile_bytes(tile_shape: Shape3D, image_shape: Shape3D, requirements: TileRequirements) -> float:
    """Return the peak memory of the largest tile of a grid, halo included."""
    lengths = map(_get_read_length, tile_shape, image_shape, get_aligned_halo(requirements), strict=True)
    return requirements.estimate_bytes(lengths)


def _iterate_tile_lengths(size: int, step: int, max_length: int, min_length: int) -> Iterator[int]:
    """Yield decreasing lengths that split `size` into nearly equal parts."""
    part_count = math.ceil(size / max_length)
    while True:
        length = min(math.ceil(size / part_count / step) * step, size)
        yield length
        if length <= max(min_length, step):
            return
        part_count = math.ceil(part_count * 1.15)


def _get_budget(memory: int | None, gpu_budget: int | None) -> int:
    return min(filter(None, (memory, gpu_budget)), default=DEFAULT_MEMORY)


def select_tile_shape(
    image_shape: Shape3D,
    requirements: TileRequirements,
    memory: int | None,
    is_movie: bool,
    gpu_budget: int | None = None,
) -> Shape3D:
    """Return the tile shape that computes the fewest halo voxels within a budget of `memory` bytes.

    Depth is split only where that saves a third of the work. `gpu_budget` replaces the default budget.
    """
    budget, halo = _get_budget(memory, gpu_budget), get_aligned_halo(requirements)
    max_lengths = (_MOVIE_TILE_DEPTH if is_movie else image_shape[0], _MAX_TILE_SIDE, _MAX_TILE_SIDE)
    min_lengths = (max(halo[0], 1), max(halo[1], 32), max(halo[2], 32))
    depths, row_counts, column_counts = (
        list(set(_iterate_tile_lengths(*axis)))
        for axis in zip(image_shape, requirements.alignment, max_lengths, min_lengths, strict=True)
    )
    if is_movie and image_shape[0] > _MOVIE_TILE_DEPTH + 2 * halo[0]:
        depths = [depth for depth in depths if depth <= _MOVIE_TILE_DEPTH]
    elif is_movie:  # one tile with its halos would read the whole movie anyway
        depths.append(image_shape[0])

    def compute_cost(shape: Shape3D) -> tuple[float, int, Shape3D]:
        border_counts = [math.ceil(size / n) - 1 for size, n in zip(image_shape, shape, strict=True)]
        voxel_count = math.prod(
            size + 2 * count * width
            for size, count, width in zip(image_shape, border_counts, halo, strict=True)
        )
        return voxel_count * (1.5 if border_counts[0] else 1), -math.prod(shape), shape

    byte_counts = {
        (z, y, x): estimate_tile_bytes((z, y, x), image_shape, requirements)
        for z in depths
        for y in row_counts
        for x in column_counts
    }
    min_bytes = min(byte_counts.values())
    if memory and min_bytes > memory:
        raise ValueError(
            f"memory must be at least {math.ceil(min_bytes / 1e6)} MB for one tile of this method, "
            f"not {memory / 1e6:.3g} MB"
        )
    # With a wide halo a small tile is mostly halo: one tile may then take most of the budget.
    usual_shape, large_shape = (
        min((shape for shape, n in byte_counts.items() if n <= max(limit, min_bytes)), key=compute_cost)
        for limit in (budget * _TILE_BUDGET_FRACTION, budget * _SINGLE_TILE_BUDGET_FRACTION)
    )
    return large_shape if compute_cost(large_shape)[0] < 0.8 * compute_cost(usual_shape)[0] else usual_shape


def select_batch_size(
    image_shape: Shape3D, requirements: TileRequirements, memory: int | None, gpu_budget: int | None = None
) -> int:
    """Return how many independent planes of `image_shape` make one tile."""
    pixel_count = math.prod(image_shape)
    if pixel_count >= SMALL_PLANE_SIZE and not gpu_budget:
        return 1
    max_batch_size = (
        _get_budget(memory, gpu_budget) * _TILE_BUDGET_FRACTION / requirements.estimate_bytes(image_shape)
    )
    batch_pixel_count = _GPU_BATCH_PIXEL_COUNT if gpu_budget else _BATCH_PIXEL_COUNT
    return max(min(batch_pixel_count // pixel_count, int(max_batch_size)), 1)
