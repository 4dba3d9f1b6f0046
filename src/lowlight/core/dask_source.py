"""Conversion between array sources and dask arrays."""

import sys
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, TypeIs
from uuid import uuid4

import numpy as np

from lowlight.core.slices import copy_overlap, get_window_shape, normalise_window
from lowlight.core.types import Array, ArraySource, Window

if TYPE_CHECKING:
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph
    from dask.typing import Key
    from distributed import Client

# Neighbouring tiles share chunks through their halos; this many bytes of chunks are cached for the next tile.
_CACHE_BYTES = 128 * 2**20


def is_dask_array(array: object) -> TypeIs[da.Array]:
    """Return whether `array` is a dask array, without importing dask."""
    return hasattr(array, "__dask_graph__") and hasattr(array, "numblocks")


def create_lazy_array(
    source: ArraySource, chunks: int | Sequence[int | Sequence[int]], name: str
) -> da.Array:
    """Return a dask array with one task per chunk of `source`.

    Parameters
    ----------
    source : ArraySource
    chunks : int or sequence
        In any form that dask accepts.
    name : str
        The array's name. It must change whenever the pixels do, because caches use it as their key.
    """
    import dask.array as da
    from dask.blockwise import blockwise
    from dask.highlevelgraph import HighLevelGraph
    from dask.layers import ArraySliceDep

    chunk_sizes = da.core.normalize_chunks(chunks, source.shape, dtype=source.dtype)
    task, meta = _WindowReader(source, name), np.empty((0,) * len(chunk_sizes), source.dtype)
    if da.array_expr_enabled():  # query planning accepts no hand-built graph
        array: da.Array = da.from_array(_SourceArray(task), chunk_sizes, name=name, meta=meta, fancy=False)
        return array
    index = tuple(range(len(chunk_sizes)))
    layer = blockwise(task, name, index, ArraySliceDep(chunk_sizes), index, numblocks={})
    return da.Array(HighLevelGraph.from_collections(name, layer), name, chunk_sizes, meta=meta)


class _WindowReader:
    """The task of a lazy array. All chunks share one instance, so the graph is built in constant time."""

    def __init__(self, source: ArraySource, name: str):
        self.source, self.name = source, name

    def __dask_tokenize__(self) -> str:
        return self.name

    def __call__(self, window: Window) -> Array:
        return np.asarray(self.source[window])


class _SourceArray:
    """A source with the indexing that ``dask.array.from_array`` requires: integers and steps too."""

    def __init__(self, reader: _WindowReader):
        self.reader, self.shape, self.dtype = reader, reader.source.shape, reader.source.dtype
        self.ndim = len(self.shape)

    def __dask_tokenize__(self) -> str:
        return self.reader.name

    def __getitem__(self, key: tuple[slice | int, ...]) -> Array:
        key += (slice(None),) * (self.ndim - len(key))
        parts = [range(size)[part] for size, part in zip(self.shape, key, strict=True)]
        ranges = [part if isinstance(part, range) else range(part, part + 1) for part in parts]
        if not all(ranges):
            return np.empty([len(part) for part in parts if isinstance(part, range)], self.dtype)
        block = self.reader(
            tuple(slice(min(part[0], part[-1]), max(part[0], part[-1]) + 1) for part in ranges)
        )
        return block[tuple(slice(None, None, part.step) if isinstance(part, range) else 0 for part in parts)]


def get_array_source(array: ArraySource | da.Array) -> ArraySource:
    """Return a source that reads `array`.

    For an array from `create_lazy_array` that is its own source, which reads only the requested window.
    """
    if not is_dask_array(array):
        return array
    source = _get_own_source(array)
    if source is None and (distributed := sys.modules.get("distributed")) and distributed.futures_of(array):
        distributed.wait(array)
    return _DaskSource(array) if source is None else source


def _get_own_source(array: da.Array) -> ArraySource | None:
    """Return the source of an array from `create_lazy_array`. The name cannot tell: `persist` keeps it."""
    if hasattr(array, "expr"):
        operands = (operand.reader for operand in array.expr.operands if isinstance(operand, _SourceArray))
        reader = next(operands, None)
    else:
        reader = getattr(getattr(array.dask.layers.get(array.name), "task", None), "func", None)
    return reader.source if isinstance(reader, _WindowReader) else None


def get_input_paths(array: object) -> tuple[Path, ...]:
    """Return the files that a memory map, a local Zarr array, a source or a dask array reads.

    A source declares them as ``input_paths``. A dask array reads those of every source in its graph.
    """
    if isinstance(array, np.ndarray):
        filename = getattr(array, "filename", None)
        return (Path(filename),) if filename else get_input_paths(array.base)
    if isinstance(array, getattr(sys.modules.get("zarr"), "Array", ())):
        store = getattr(array, "store", None)
        root = getattr(store, "root", None) or getattr(store, "path", None)
        return (Path(root),) if root and Path(root).exists() else ()
    if is_dask_array(array):
        sources = _find_graph_sources(array)
        return tuple(dict.fromkeys(path for source in sources for path in get_input_paths(source)))
    return tuple(getattr(array, "input_paths", ()))


def _find_graph_sources(array: da.Array) -> Iterator[object]:
    """Yield the sources and arrays in the tasks. Layer names do not survive optimisation or pickling."""
    from dask.blockwise import Blockwise
    from dask.task_spec import DataNode, Task

    pending: list[object] = []
    if hasattr(array, "expr"):
        pending += (expression.operands for expression in array.expr.walk())
    else:
        for layer in array.dask.layers.values():
            if isinstance(layer, Blockwise):
                pending += (layer.task, [value for value, indices in layer.indices if indices is None])
            elif layer.is_materialized():
                pending += layer.values()
    visited_ids: set[int] = set()
    while pending:
        item = pending.pop()
        if isinstance(item, _SourceArray):
            pending.append(item.reader)
        elif isinstance(item, Task):
            pending += (item.func, *item.args)
        elif isinstance(item, DataNode):
            pending.append(item.value)
        elif isinstance(item, dict):  # the subgraph of a fused task
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
        elif id(item) not in visited_ids and not is_dask_array(item):
            visited_ids.add(id(item))
            yield item.source if isinstance(item, _WindowReader) else item


def compute_array_token(array: object) -> str:
    """Return a token that differs whenever the pixels of `array` might.

    Only the names from `create_lazy_array` serve: that of an array over a store survives a rewrite.
    """
    return str(array.name) if has_stable_token(array) and is_dask_array(array) else uuid4().hex


def has_stable_token(array: object) -> bool:
    """Return whether `compute_array_token` repeats for the same pixels, in any process."""
    return is_dask_array(array) and _get_own_source(array) is not None


class _DaskSource:
    """Reads windows of any dask array, computing one chunk at a time in the calling thread.

    If tiles depended on the chunks in the graph, the scheduler could hold most of the input in memory.
    """

    def __init__(self, array: da.Array):
        from cachetools import LRUCache, cached

        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self._boundaries = [[0, *accumulate(sizes)] for sizes in array.chunks]
        self._slices = [[slice(*bounds) for bounds in pairwise(edges)] for edges in self._boundaries]
        cache: LRUCache[object, Array] = LRUCache(_CACHE_BYTES, lambda chunk: chunk.nbytes)
        # The closure refers to the graph and not to `self`, so that no reference cycle keeps the cache alive.
        graph, name = _get_graph(array)
        self._get_chunk = cached(cache, lock=threading.Lock())(
            lambda index: np.asanyarray(_compute_chunk(graph, (name, *index)))
        )

    def __reduce__(self) -> tuple[type, tuple[da.Array]]:
        return _DaskSource, (self.array,)

    @property
    def input_paths(self) -> tuple[Path, ...]:
        return get_input_paths(self.array)

    def __getitem__(self, window: Window) -> Array:
        window = normalise_window(window, self.shape)
        result = np.empty(get_window_shape(window), self.dtype)
        index_ranges = [
            range(bisect_right(boundaries, part.start) - 1, bisect_left(boundaries, part.stop))
            for part, boundaries in zip(window, self._boundaries, strict=True)
        ]
        for index in product(*index_ranges):
            chunk = self._get_chunk(index)
            if np.ma.isMaskedArray(chunk):
                result = np.ma.asarray(result)
            chunk_window = tuple(slices[n] for slices, n in zip(self._slices, index, strict=True))
            copy_overlap(result, window, chunk, chunk_window)
        return result


def _get_graph(array: da.Array) -> tuple[HighLevelGraph, str]:
    """Return the graph of `array`, and the name in the keys of its chunks."""
    if not hasattr(array, "expr"):
        return array.dask, array.name
    from dask.highlevelgraph import HighLevelGraph

    expression = array.expr.lower_completely()
    return HighLevelGraph.from_collections(expression.name, expression.__dask_graph__()), expression.name


def _compute_chunk(full_graph: HighLevelGraph, key: Key) -> object:
    from dask.local import get_sync
    from dask.task_spec import DataNode

    graph = dict(full_graph.cull({key}))
    if distributed := sys.modules.get("distributed"):
        futures = {name: task for name, task in graph.items() if isinstance(task, distributed.Future)}
        graph |= {
            name: DataNode(name, _fetch_chunk(distributed.get_client(), future.key))
            for name, future in futures.items()
        }
    return get_sync(graph, key, callbacks=[])


def _fetch_chunk(client: Client, key: Key) -> object:
    """Fetch a chunk of a persisted array. A task for it could deadlock behind the waiting tile."""
    assert client.scheduler is not None
    reply = client.sync(client.scheduler.gather, keys=[key])
    if reply["status"] != "OK":
        raise OSError(f"chunk {key} of the persisted input is no longer on the cluster; persist it again")
    return reply["data"][key]
