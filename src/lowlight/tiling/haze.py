"""The far haze of a stack: the light that the far part of its PSF adds to each voxel.

With the PSF split as H = a·N + F, a scene u and a uniform background b give the counts H·u + b. Without the
haze F·u + (1 − a)·b they are a·(N·u + b), so a method needs only the near kernel N, and its result divided by
a is u + b. The haze is smooth, so it is solved on a laterally binned grid, in overlapping coarse tiles.
"""

import math
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from weakref import WeakValueDictionary

import numpy as np

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.core.slices import (
    get_relative_slices,
    get_window_shape,
    intersect_windows,
    make_window,
    split_window,
)
from lowlight.core.types import Float32Array, Window
from lowlight.noise.model import NoiseModel
from lowlight.optics.psf_splitting import PsfSplit
from lowlight.restoration import Tile
from lowlight.tiling.haze_solver import (
    CoarseSolution,
    CoarseTile,
    lower_background_by_texture,
    solve_coarse_tile,
)
from lowlight.tiling.layout import Layout

HAZE_BYTES_PER_VOXEL = 16
"""What haze adds to a tile: the read variance, the background and its variance become volumes."""
# The largest coarse tile, overlap included, has this depth and this many voxels in the grid of its solver,
# which then takes about 200 MB.
_MAX_COARSE_DEPTH, _MAX_GRID_VOXEL_COUNT = 256, 6_000_000
_READ_BLOCK_SHAPE, _TEXTURE_SAMPLE_SHAPE = (64, 256, 256), (16, 40, 40)
# Holds the coarse haze of a stack of 128 x 3072 x 3072.
_CACHE_BYTE_COUNT = 100_000_000

# One cache for the process, because a dask worker unpickles a new source for each task. The oldest is first.
_cache: dict[tuple[object, ...], CoarseSolution] = {}
_cache_lock = threading.Lock()
# One coarse tile is solved at a time, which bounds the memory. The input may itself be a lazy deconvolution,
# so each source has its own lock.
_solver_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class HazeSource:
    """The far haze of one channel, solved when it is first read. It is thread-safe and picklable."""

    read_tile: Callable[[Window, NoiseModel], Tile]
    """Reads an image window without subtracting haze."""
    layout: Layout
    split: PsfSplit
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Identifies this source and its unpickled copies in the cache."""

    def subtract_haze(self, tile: Tile, window: Window, model: NoiseModel) -> Tile:
        """Return `tile`, which was read at the image window `window`, without its haze.

        The shot noise of the haze becomes read variance, and the background becomes a·b: a method's own
        estimate would follow the residual haze down, and leave a dark ring. The counts are modified in place.
        """
        haze, background = self.read_haze(window, model)
        if tile.background is not None:
            background = inpaint_nan(tile.background)
            haze += np.float32(1 - self.split.near_fraction) * background
        background = np.broadcast_to(np.float32(self.split.near_fraction) * background, haze.shape)
        is_unsaturated = tile.counts < tile.saturation
        np.subtract(tile.counts, haze, out=tile.counts, where=is_unsaturated)
        if not tile.has_shot_noise:
            return replace(tile, background=background)
        haze += tile.read_variance
        return replace(tile, read_variance=np.maximum(haze, 0, out=haze), background=background)

    def read_haze(self, window: Window, model: NoiseModel) -> tuple[Float32Array, Float32Array]:
        """Return the haze and the scene's lower bound at an image window, in counts; the bound broadcasts."""
        z, y, x = self.layout.get_spatial_slices(window)
        factor, coarse_shape = self.split.bin_factor, self._coarse_shape
        (rows, row_weights), (columns, column_weights) = (
            _compute_cubic_weights(part, factor, size)
            for part, size in zip((y, x), coarse_shape[1:], strict=True)
        )
        coarse_window = (z, rows, columns)
        haze, background = np.zeros((2, *get_window_shape(coarse_window)), np.float32)
        for segments in product(*self._segments):
            slices, ramps = zip(*segments, strict=True)
            overlap = intersect_windows(slices, coarse_window)
            if all(part.stop > part.start for part in overlap):
                inner = get_relative_slices(overlap, slices)
                weights = math.prod(np.ix_(*(ramp[part] for ramp, part in zip(ramps, inner, strict=True))))
                if np.any(weights):
                    solution = self._get_solution(window, slices, model)
                    target = get_relative_slices(overlap, coarse_window)
                    haze[target] += weights * solution.haze[inner]
                    background[target] += weights * solution.background
        background = background if len(self._segments[0]) > 1 else background[:1]
        return row_weights @ haze @ column_weights.T, row_weights @ background @ column_weights.T

    @cached_property
    def _coarse_shape(self) -> tuple[int, int, int]:
        """Coarse pixel n is centred on pixel ``n * bin_factor``."""
        depth, rows, columns = self.layout.image_shape
        rows, columns = (math.ceil((size - 1) / self.split.bin_factor) + 1 for size in (rows, columns))
        return depth, rows, columns

    @cached_property
    def _segments(self) -> list[list[tuple[slice, Float32Array]]]:
        """For each axis, the slice of each coarse tile and its blending weights."""
        depth, rows, columns = self._coarse_shape
        z, y, x = (size // 2 for size in self.split.coarse_psf.shape)
        max_area = _MAX_GRID_VOXEL_COUNT // (min(depth, _MAX_COARSE_DEPTH) + 2 * z)
        row_segments = _split_axis(rows, max(math.isqrt(max_area), max_area // (columns + 2 * x)) - 2 * y, y)
        max_columns = max_area // (len(row_segments[0][1]) + 2 * y) - 2 * x
        return [_split_axis(depth, _MAX_COARSE_DEPTH, z), row_segments, _split_axis(columns, max_columns, x)]

    def _get_solution(self, window: Window, slices: Window, model: NoiseModel) -> CoarseSolution:
        """Return the solution of the coarse tile at `slices`, of the image in which `window` lies."""
        key = (self.token, self.layout.replace_spatial_slices(window, slices))
        with _cache_lock:
            solver_lock = _solver_locks.setdefault(self.token, threading.Lock())
        if (solution := _read_cache(key)) is None:
            with solver_lock:
                if (solution := _read_cache(key)) is None:
                    solution = self._solve_coarse_tile(window, slices, model)
                    _write_cache(key, solution)
        return solution

    def _solve_coarse_tile(self, window: Window, slices: Window, model: NoiseModel) -> CoarseSolution:
        solution = solve_coarse_tile(self._read_coarse_tile(window, slices, model), self.split)
        steps, image_shape = (1, self.split.bin_factor, self.split.bin_factor), self.layout.image_shape
        centre = np.add([part.start for part in slices], solution.darkest_index) * steps
        sizes = np.minimum(_TEXTURE_SAMPLE_SHAPE, image_shape)
        sample_slices = make_window(
            np.clip(centre - sizes // 2, 0, image_shape - sizes).tolist(), sizes.tolist()
        )
        counts = self.read_tile(self.layout.replace_spatial_slices(window, sample_slices), model).counts
        background = lower_background_by_texture(solution, counts, self.split.near_fraction)
        return solution._replace(background=background)

    def _read_coarse_tile(self, window: Window, slices: Window, model: NoiseModel) -> CoarseTile:
        factor, (_, *sizes) = self.split.bin_factor, self.layout.image_shape
        lateral_slices = (
            slice(max((part.start - 1) * factor + 1, 0), min(part.stop * factor, size))
            for part, size in zip(slices[1:], sizes, strict=True)
        )
        sums, weights, saturated = np.zeros((3, *get_window_shape(slices)), np.float32)
        has_known_background = False
        for z, y, x in split_window((slices[0], *lateral_slices), _READ_BLOCK_SHAPE):
            tile = self.read_tile(self.layout.replace_spatial_slices(window, (z, y, x)), model)
            (rows, row_weights), (columns, column_weights) = (
                _compute_triangular_weights(part, factor, nodes)
                for part, nodes in zip((y, x), slices[1:], strict=True)
            )
            target = get_relative_slices((z, rows, columns), slices)
            has_known_background = tile.background is not None
            counts = tile.counts if tile.background is None else tile.counts - tile.background
            is_valid = np.isfinite(counts)
            if is_valid.all():
                weights[target] += np.outer(row_weights.sum(axis=1), column_weights.sum(axis=1))
            else:
                counts = np.where(is_valid, counts, np.float32(0))
                weights[target] += row_weights @ is_valid @ column_weights.T
            sums[target] += row_weights @ counts @ column_weights.T
            if (is_saturated := tile.counts >= tile.saturation).any():
                saturated[target] += row_weights @ is_saturated @ column_weights.T
        # The mean of a bin with saturated pixels is too low; the defocused planes determine that source.
        weights[saturated > 0] = 0
        counts = np.divide(sums, weights, out=np.zeros_like(sums), where=weights > 0)
        return CoarseTile(counts, weights, has_known_background)


def _read_cache(key: tuple[object, ...]) -> CoarseSolution | None:
    with _cache_lock:
        if key in _cache:
            _cache[key] = _cache.pop(key)
        return _cache.get(key)


def _write_cache(key: tuple[object, ...], solution: CoarseSolution) -> None:
    with _cache_lock:
        while _cache and sum(item.haze.nbytes for item in (*_cache.values(), solution)) > _CACHE_BYTE_COUNT:
            del _cache[next(iter(_cache))]
        _cache[key] = solution


def _split_axis(size: int, max_length: int, psf_radius: int) -> list[tuple[slice, Float32Array]]:
    """Return overlapping slices of about `max_length` that cover `size`, with weights that sum to 1."""
    overlap = min(max(psf_radius, 8), 64)
    count = max(math.ceil((size - overlap) / max(max_length - overlap, 2 * overlap)), 1)
    starts = [index * (size - overlap) // count for index in range(count + 1)]
    # The outer eighth of an overlap has no weight, because the solution is least certain at a tile's border.
    ramp = np.sin(math.pi / 2 * np.clip((np.arange(overlap) + 0.5) / overlap * 4 / 3 - 1 / 6, 0, 1)) ** 2
    segments = []
    for index in range(count):
        weights = np.ones(starts[index + 1] + overlap - starts[index], np.float32)
        if index > 0:
            weights[:overlap] = ramp
        if index < count - 1:
            weights[-overlap:] = ramp[::-1]
        segments.append((slice(starts[index], starts[index] + len(weights)), weights))
    return segments


def _compute_triangular_weights(pixels: slice, factor: int, nodes: slice) -> tuple[slice, Float32Array]:
    """Return those of the coarse `nodes` that `pixels` contribute to, and the (nodes, pixels) weights."""
    start, stop = max(pixels.start // factor, nodes.start), min((pixels.stop - 1) // factor + 2, nodes.stop)
    distances = np.abs(np.arange(pixels.start, pixels.stop) / factor - np.arange(start, stop)[:, None])
    return slice(start, stop), (np.maximum(1 - distances, 0) / factor).astype(np.float32)


def _compute_cubic_weights(pixels: slice, factor: int, node_count: int) -> tuple[slice, Float32Array]:
    """Return the coarse nodes that `pixels` are interpolated from, and the (pixels, nodes) weights (Keys)."""
    nodes = np.arange(pixels.start // factor - 1, (pixels.stop - 1) // factor + 3)
    distances = np.minimum(np.abs(np.arange(pixels.start, pixels.stop)[:, None] / factor - nodes), 2)
    weights = np.where(
        distances < 1,
        (1.5 * distances - 2.5) * distances**2 + 1,
        -0.5 * (distances - 1) * (distances - 2) ** 2,
    )
    clipped = np.clip(nodes, 0, node_count - 1)
    extension = clipped[:, None] == np.arange(clipped[0], clipped[-1] + 1)
    return slice(int(clipped[0]), int(clipped[-1]) + 1), (weights @ extension).astype(np.float32)
