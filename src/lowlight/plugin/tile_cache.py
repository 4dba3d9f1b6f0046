"""Array sources that compute their pixels on demand, with an LRU cache of tiles and prefetching."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING
from uuid import uuid4

import numpy as np
from cachetools import LRUCache, cached

from lowlight.core.dask_source import create_lazy_array, get_array_source
from lowlight.core.parallel import get_cpu_count, map_in_threads
from lowlight.core.progress import ProgressAggregator, ProgressCallback, ignore_progress
from lowlight.core.slices import (
    copy_overlap,
    get_block_window,
    get_window_shape,
    iterate_block_indices,
    normalise_window,
)
from lowlight.core.types import ArraySource, Float32Array, PixelArray, Window
from lowlight.plugin.jobs import JobCancelledError, raise_if_exiting
lazy from lowlight.plugin.local_array import bind_to_local_scheduler

if TYPE_CHECKING:
    import dask.array as da

type WindowFunction = Callable[[Window, ProgressCallback], Float32Array]
type TileIndex = tuple[int, ...]

# A few hundred planes of a small movie. A cache grows beyond it to fit the view and its two neighbours.
_CACHE_BYTES = 256 * 2**20


def read_window(
    array: PixelArray | ArraySource, window: Window, report_progress: ProgressCallback = ignore_progress
) -> Float32Array:
    """Return a float32 copy of `window` of `array`. Bound to an array, this is a `WindowFunction`."""
    report_progress(0)
    return np.array(get_array_source(array)[window], np.float32)


class ComputedSource:
    """An `ArraySource` that calls `compute_window` for every read."""

    dtype = np.dtype(np.float32)

    def __init__(
        self,
        compute_window: WindowFunction,
        shape: Sequence[int],
        report_progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.compute_window, self.shape, self._report_progress = compute_window, tuple(shape), report_progress

    def __reduce__(self) -> tuple[type[ComputedSource], tuple[WindowFunction, tuple[int, ...]]]:
        """Pickle the function and the shape for a cluster worker, without process-local state."""
        return ComputedSource, (self.compute_window, self.shape)

    def __getitem__(self, window: Window) -> Float32Array:
        return self.read_window(window, self._report_progress)

    def read_window(self, window: Window, report_progress: ProgressCallback) -> Float32Array:
        return self.compute_window(window, report_progress)


def _compute_read_only_tile(
    compute_window: WindowFunction, index: TileIndex, window: Window, report_progress: ProgressCallback
) -> Float32Array:
    tile = compute_window(window, report_progress)
    tile.flags.writeable = False
    return tile


class TileCache(ComputedSource):
    """An `ArraySource` with an LRU cache of tiles of shape `chunks`. Concurrent reads compute a tile once.

    napari's own cache cannot be filled ahead of the slider, and takes a quarter of the machine's memory.
    """

    def __init__(
        self,
        compute_window: WindowFunction,
        shape: Sequence[int],
        chunks: Sequence[int],
        budget_fraction: float = 1,
    ) -> None:
        """`budget_fraction` is this cache's part of the memory for the layers of one result."""
        super().__init__(compute_window, shape)
        self.chunks = tuple(chunks)
        self._condition = threading.Condition()
        self._prefetch_queue: list[TileIndex] = []
        self._is_prefetching = False
        tile_bytes = self.dtype.itemsize * math.prod(chunks)
        self._create_cache(max(int(budget_fraction * _CACHE_BYTES) // tile_bytes, 1))

    def _create_cache(self, max_tile_count: int) -> None:
        self._tiles: LRUCache[TileIndex, Float32Array] = LRUCache(max_tile_count)
        memoise = cached(self._tiles, key=lambda index, *_: index, condition=self._condition)
        # Not a method: a reference cycle would keep the tiles in memory until the next garbage collection.
        self._get_cached_tile = memoise(partial(_compute_read_only_tile, self.compute_window))

    def _reserve_capacity(self, tile_count: int) -> None:
        """Replace the cache with a larger one if necessary, because `LRUCache.maxsize` is read-only."""
        with self._condition:
            if tile_count > self._tiles.maxsize:
                entries = [self._tiles.popitem() for _ in range(len(self._tiles))]
                self._create_cache(tile_count)
                self._tiles.update(entries)

    def to_dask(self) -> da.Array:
        return bind_to_local_scheduler(create_lazy_array(self, self.chunks, f"lowlight-layer-{uuid4().hex}"))

    def _get_tile_indices(self, window: Window) -> list[TileIndex]:
        return list(iterate_block_indices(normalise_window(window, self.shape), self.chunks))

    def _get_tile_window(self, index: TileIndex) -> Window:
        return get_block_window(index, self.chunks, self.shape)

    def _get_tile(self, index: TileIndex, report_progress: ProgressCallback) -> Float32Array:
        return self._get_cached_tile(index, self._get_tile_window(index), report_progress)

    def read_window(self, window: Window, report_progress: ProgressCallback) -> Float32Array:
        window = normalise_window(window, self.shape)
        indices = self._get_tile_indices(window)
        if len(indices) == 1 and self._get_tile_window(indices[0]) == window:
            return self._get_tile(indices[0], report_progress)
        pixels = np.empty(get_window_shape(window), np.float32)
        for index in indices:
            copy_overlap(pixels, window, self._get_tile(index, report_progress), self._get_tile_window(index))
        return pixels

    def compute_and_read(self, window: Window, report_progress: ProgressCallback) -> Float32Array:
        """Return a copy of `window`, whose missing tiles are computed on all CPUs. A `WindowFunction`."""
        self.compute_tiles(window, report_progress)
        return np.array(self[window])

    def expand_to_tiles(self, window: Window) -> Window:
        """Return the smallest window of whole tiles that contains `window`."""
        return tuple(
            slice(part.start // step * step, min(math.ceil(part.stop / step) * step, size))
            for part, step, size in zip(window, self.chunks, self.shape, strict=True)
        )

    @property
    def is_complete(self) -> bool:
        """Whether every tile is cached."""
        grid_shape = (math.ceil(size / step) for size, step in zip(self.shape, self.chunks, strict=True))
        return len(self._tiles) == math.prod(grid_shape)

    def has_window(self, window: Window) -> bool:
        """Return whether every tile that intersects `window` is cached."""
        with self._condition:
            return all(index in self._tiles for index in self._get_tile_indices(window))

    def compute_tiles(self, window: Window, report_progress: ProgressCallback) -> None:
        """Compute the tiles that intersect `window`, on all CPUs."""
        indices = self._get_tile_indices(window)
        self._reserve_capacity(3 * len(indices))
        aggregator = ProgressAggregator(len(indices), report_progress)

        def compute_tile(index: TileIndex) -> None:
            report_tile_progress = aggregator.create_task_callback()
            report_tile_progress(0)
            self._get_tile(index, report_tile_progress)
            report_tile_progress(1)

        map_in_threads(compute_tile, indices, get_cpu_count())

    def get_neighbour_windows(self, window: Window) -> list[Window]:
        """Return `window` moved to the next tile along each slider dimension, then to the previous one."""
        neighbours = []
        for direction in (1, -1):
            for dim, length in enumerate(get_window_shape(window)):
                start = (window[dim].start // self.chunks[dim] + direction) * self.chunks[dim]
                if length == 1 and 0 <= start < self.shape[dim]:
                    neighbours.append((*window[:dim], slice(start, start + 1), *window[dim + 1 :]))
        return neighbours

    def prefetch_windows(self, windows: Iterable[Window]) -> None:
        """Compute the tiles that intersect `windows` in the background, replacing any earlier request."""
        with self._condition:
            indices = [index for window in windows for index in self._get_tile_indices(window)]
            self._prefetch_queue = indices[: int(self._tiles.maxsize)]
            for index in self._prefetch_queue:
                self._tiles.get(index)  # Marks a cached tile as recently used.
            if not self._is_prefetching and self._find_missing_tile() is not None:
                self._is_prefetching = True
                # Not a superqt worker, because scripted viewers run without Qt.
                threading.Thread(target=self._run_prefetch_loop, name="lowlight-prefetch").start()

    def _find_missing_tile(self) -> TileIndex | None:
        return next((index for index in self._prefetch_queue if index not in self._tiles), None)

    def _raise_if_dequeued(self, index: TileIndex, fraction: float) -> None:
        raise_if_exiting()
        if index not in self._prefetch_queue:
            raise JobCancelledError

    def _run_prefetch_loop(self) -> None:
        while True:
            with self._condition:
                if (index := self._find_missing_tile()) is None:
                    self._is_prefetching = False
                    return
            # An error recurs, and is reported, when the tile is displayed.
            with suppress(Exception):
                self._get_tile(index, partial(self._raise_if_dequeued, index))
            with self._condition:
                self._prefetch_queue = [other for other in self._prefetch_queue if other != index]
