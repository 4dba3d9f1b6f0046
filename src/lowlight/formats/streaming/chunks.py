"""The chunks in which an array is written. Each is a union of dask chunks, so none is computed twice."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np

from lowlight.core.dask_source import get_array_source, is_dask_array
from lowlight.core.progress import ExecutionContext, ProgressCallback, ignore_progress
from lowlight.core.slices import get_relative_slices, get_window_shape, grow_block_shape, split_window
from lowlight.core.types import Array, ArraySource, Window
from lowlight.formats.axis_mapping import AxisMapping
from lowlight.formats.dtype_conversion import ConversionCounts, DtypeConverter

if TYPE_CHECKING:
    import dask.array as da
    from dask.typing import Key

# Small chunks are merged up to this size, at which the overhead per task is negligible.
_CHUNK_PIXELS = 2**20
# Merging stops earlier if it would leave too few chunks for the cores of a large machine.
_MIN_CHUNK_COUNT = 256
# A chunk is converted and stored in slabs of about this size, which bounds the temporary copies.
_SLAB_PIXELS = 2**20


class ArraySink(Protocol):
    """An array that is written one window at a time. It is thread-safe for disjoint windows."""

    def __setitem__(self, window: Window, pixels: Array, /) -> None: ...


@dataclass(frozen=True, eq=False)
class ChunkReader:
    """Reads windows of `source`. One that has ``compute_outputs`` is computed with progress."""

    source: ArraySource
    tile_shape: tuple[int, ...]

    def __call__(self, window: Window, report_progress: ProgressCallback = ignore_progress) -> Array:
        if not hasattr(self.source, "compute_outputs"):
            return self.source[window]
        tiles = list(split_window(window, self.tile_shape))
        if len(tiles) == 1:
            return cast(Array, self.source.compute_outputs(window, report_progress)[0])
        pixels = np.empty(get_window_shape(window), self.source.dtype)
        for index, tile in enumerate(tiles):
            context = ExecutionContext(report_progress=report_progress)
            context = context.with_progress_range(index / len(tiles), (index + 1) / len(tiles))
            context.report_progress(0)
            outputs = self.source.compute_outputs(tile, context.report_progress)
            pixels[get_relative_slices(tile, window)] = outputs[0]
        return pixels


class WriteChunks:
    """The windows in which `data` is written, in C order.

    Parameters
    ----------
    data : dask array or source
    mapping : AxisMapping
        The layout of the output file. Chunks grow along its fastest axes first.
    is_regular : bool
        Whether all chunks but the last along each dimension must have the same `shape`.
    unit_shape : tuple of int, optional
        The shape of which chunks are multiples, if `data` is not a dask array.
    """

    def __init__(
        self,
        data: ArraySource | da.Array,
        mapping: AxisMapping,
        is_regular: bool = False,
        unit_shape: tuple[int, ...] | None = None,
    ):
        self.dask_array = array = data if is_dask_array(data) else None
        pixel_count: float = _CHUNK_PIXELS
        if array is not None:
            unit_shape = tuple(int(max(sizes)) for sizes in array.chunks)
            pixel_count = min(_CHUNK_PIXELS, math.prod(mapping.shape) / _MIN_CHUNK_COUNT)
        elif unit_shape is None:
            side = math.isqrt(_CHUNK_PIXELS) if is_regular else 1  # long rows make inefficient Zarr chunks
            unit_shape = tuple(
                min(mapping.get_size(axis), side) if axis in "YX" else 1 for axis in mapping.axes
            )
        min_shape = list(unit_shape)
        if list(mapping.groups)[-1] == "S":
            # Interleaved samples are written together; separately, each pixel would need its own write.
            sample_dim = mapping.stored_order[-1]
            min_shape[sample_dim] = mapping.shape[sample_dim]
        self.shape = grow_block_shape(min_shape, mapping.shape, reversed(mapping.stored_order), pixel_count)

        source = get_array_source(data)
        is_uniform = array is None or all(set(sizes[:-1]) <= {max(sizes)} for sizes in array.chunks)
        needs_graph = getattr(source, "array", None) is data
        self.read_chunk = ChunkReader(source, unit_shape) if is_uniform and not needs_graph else None
        """Computes any chunk without a graph; None for a dask array that is not directly over a source."""
        if array is None or is_uniform or is_regular:
            pairs = zip(mapping.shape, self.shape, strict=True)
            self._boundaries = [[*range(0, size, step), size] for size, step in pairs]
        else:
            self._boundaries = list(map(_merge_chunks, array.chunks, self.shape, strict=True))

    def __len__(self) -> int:
        return math.prod(len(boundaries) - 1 for boundaries in self._boundaries)

    def __iter__(self) -> Iterator[Window]:
        return product(*([slice(*pair) for pair in pairwise(boundaries)] for boundaries in self._boundaries))

    def build_graph(self) -> tuple[dict[Key, object], list[Key]]:
        """Return the tasks of `dask_array`, and the key of each chunk."""
        from dask.base import optimize
        from dask.core import flatten

        assert self.dask_array is not None
        sizes = tuple(tuple(stop - start for start, stop in pairwise(bounds)) for bounds in self._boundaries)
        (array,) = optimize(self.dask_array.rechunk(sizes, method="tasks"))
        return dict(array.__dask_graph__()), list(flatten(array.__dask_keys__()))


def _merge_chunks(sizes: tuple[int, ...], max_length: int) -> list[int]:
    """Return the boundaries of runs of chunks, each at most `max_length` long unless it is a single chunk."""
    boundaries = [0]
    for start, stop in pairwise([0, *accumulate(sizes)]):
        if stop - boundaries[-1] > max_length and start > boundaries[-1]:
            boundaries.append(start)
    return [*boundaries, sum(sizes)]


@dataclass(frozen=True, eq=False)
class ChunkWriter:
    """Converts a chunk and writes it to `sink`, in slabs that are multiples of `alignment`."""

    sink: ArraySink
    mapping: AxisMapping
    converter: DtypeConverter
    alignment: tuple[int, ...] | None = None
    has_checksum: bool = False

    def __call__(self, window: Window, block: Array) -> ConversionCounts:
        shape, order = get_window_shape(window), self.mapping.stored_order
        if tuple(block.shape) != shape:
            raise ValueError(f"a chunk has shape {block.shape} where its dask array declares {shape}")
        slab_shape = grow_block_shape(
            self.alignment or (1,) * len(shape), shape, reversed(order), _SLAB_PIXELS
        )
        total_counts = ConversionCounts()
        for slab in split_window(window, slab_shape):
            pixels, counts = self.converter.convert_pixels(block[get_relative_slices(slab, window)])
            for relative_window, stored_window in self.mapping.map_window(slab):
                stored_shape = get_window_shape(stored_window)
                self.sink[stored_window] = pixels[relative_window].transpose(order).reshape(stored_shape)
            total_counts += counts
            if self.has_checksum:
                total_counts += ConversionCounts(checksum=zlib.crc32(np.ascontiguousarray(pixels).data))
        return total_counts
