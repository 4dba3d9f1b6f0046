"""An array source that corrects detector defects as its windows are read."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lowlight.artifacts.scan_offset import INTERPOLATION_MARGIN, shift_odd_rows
from lowlight.core.axes import CHANNEL_AXES
from lowlight.core.dask_source import get_input_paths
from lowlight.core.slices import (
    expand_window,
    get_block_window,
    get_relative_slices,
    get_window_shape,
    get_window_size,
    intersect_windows,
    iterate_block_indices,
    normalise_window,
    split_window,
)
from lowlight.core.types import Array, FloatArray, Window
from lowlight.tiling.dataset import Dataset
from lowlight.tiling.defect_corrector import LineDefects, PlaneCorrector
from lowlight.tiling.defect_settings import DEFECT_BITS
from lowlight.tiling.layout import Layout
from lowlight.tiling.mosaic import Mosaic
lazy from lowlight.kernels.defect_repair import INTERPOLATION_RADIUS
lazy from lowlight.kernels.spikes import CONTEXT_RADIUS

# The lines of a larger plane are analysed in equal cells of at most this side, which bounds the memory.
_MAX_CELL_SIDE = 4608
# Planes are corrected in slabs of about this many voxels, which bounds the temporary arrays.
_SLAB_VOXEL_COUNT = 2**21
# The line defects of this many rows and columns are cached, in about 20 MB.
_CACHED_LINE_COUNT = 2**21


def read_aligned_planes(dataset: Dataset, window: Window, scan_offset: float) -> FloatArray:
    """Return the (depth, rows, columns) block at an image window, with `scan_offset` removed."""
    layout = dataset.layout
    if not scan_offset or layout.image_shape[1] < 2:
        return dataset.read_block(window)
    margins = layout.get_chunk_shape((0, 1, math.ceil(abs(scan_offset)) + INTERPOLATION_MARGIN), default=0)
    outer_window = expand_window(window, margins, layout.shape)
    block = dataset.read_block(outer_window)
    shift_odd_rows(block, scan_offset, layout.get_spatial_slices(outer_window)[1].start)
    return np.ascontiguousarray(block[layout.get_spatial_slices(get_relative_slices(window, outer_window))])


class CorrectedSource:
    """The pixels of `dataset` without their defects, with NaN at missing pixels.

    Each window is corrected with its own halo, so a pixel has one value in all windows. A channel whose
    corrector is None is unchanged. Windows are floats; `dtype` is the detector's, for its saturation.
    """

    def __init__(self, dataset: Dataset, correctors: Sequence[PlaneCorrector | None]):
        shape, axes = dataset.layout.shape, dataset.layout.axes
        # Planes are corrected separately; a depth axis only lets one read hold many of them.
        plane_axes = [axis for axis in axes if axis not in (*CHANNEL_AXES, "Y", "X")]
        depth_axis = max(plane_axes, key=lambda axis: shape[axes.index(axis)], default="")
        self.dataset = replace(dataset, layout=Layout(shape, axes, depth_axis))
        self.correctors = correctors
        self.shape = shape
        self.dtype = dataset.source.dtype
        self._line_cache: OrderedDict[object, LineDefects] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return CorrectedSource, (self.dataset, self.correctors)

    @property
    def input_paths(self) -> tuple[Path, ...]:
        return (*get_input_paths(self.dataset.source), *get_input_paths(self.dataset.mask))

    def __getitem__(self, window: Window) -> Array:
        return self._assemble_window(window, 0, np.result_type(self.dtype.newbyteorder("="), np.float32))

    def read_bits(self, window: Window) -> Array:
        """Return the `DEFECT_BITS` of the pixels in `window`, as uint8."""
        return self._assemble_window(window, 1, np.dtype(np.uint8))

    def iterate_blocks(self, window: Window) -> Iterator[tuple[Window, tuple[FloatArray, Array]]]:
        """Yield image windows that partition `window`, each with its corrected block and its bits."""
        layout = self.dataset.layout
        _, rows, columns = layout.get_spatial_shape(get_window_shape(window))
        if get_window_size(window):
            slab_depth = max(_SLAB_VOXEL_COUNT // (rows * columns), 1)
            row_step = min(rows, max(2 * _SLAB_VOXEL_COUNT // columns, 8 * _get_halo()))
            for slab_window in split_window(window, layout.get_chunk_shape((slab_depth, row_step, columns))):
                yield slab_window, self._correct_window(slab_window)

    def _assemble_window(self, window: Window, item_index: int, dtype: np.dtype[Any]) -> Array:
        window = normalise_window(window, self.shape)
        result = np.empty(get_window_shape(window), dtype)
        for part, blocks in self.iterate_blocks(window):
            self.dataset.layout.get_block_view(result[get_relative_slices(part, window)])[...] = blocks[
                item_index
            ]
        return result

    def _correct_window(self, window: Window) -> tuple[FloatArray, Array]:
        layout = self.dataset.layout
        corrector = self.correctors[layout.get_channel_index(window)]
        if corrector is None:
            block = self.dataset.read_block(window)
            return block, np.zeros(block.shape, np.uint8)
        halo = _get_halo()
        outer_window = expand_window(window, layout.get_chunk_shape((0, halo, halo), default=0), self.shape)
        block = read_aligned_planes(self.dataset, outer_window, corrector.settings.scan_offset)
        region = layout.get_spatial_slices(outer_window)[1:]
        bits = corrector.correct_planes(
            block, region, partial(self._get_lines, corrector, outer_window, block)
        )
        if corrector.settings.scan_offset:
            bits[:, 1 - region[0].start % 2 :: 2] |= DEFECT_BITS["scan_offset"]
        slices = layout.get_spatial_slices(get_relative_slices(window, outer_window))
        return block[slices], bits[slices]

    def _get_lines(
        self, corrector: PlaneCorrector, window: Window, block: FloatArray, z: int
    ) -> list[tuple[Window, LineDefects]]:
        """Return the line defects of plane `z` of the uncorrected `block` at `window`, cell by cell."""
        layout = self.dataset.layout
        depth_slice, *region = layout.get_spatial_slices(window)
        plane_shape = layout.image_shape[1:]
        cell_shape = [math.ceil(size / math.ceil(size / _MAX_CELL_SIDE)) for size in plane_shape]
        parts = []
        for index in iterate_block_indices(tuple(region), cell_shape):
            cell = get_block_window(index, cell_shape, plane_shape)
            plane_slice = slice(depth_slice.start + z, depth_slice.start + z + 1)
            cell_window = layout.replace_spatial_slices(window, (plane_slice, *cell))
            if cell == tuple(region):
                lines = self._analyse_lines(corrector, cell_window, lambda: block[z : z + 1])
            else:
                read_cell = partial(
                    read_aligned_planes, self.dataset, cell_window, corrector.settings.scan_offset
                )
                lines = self._analyse_lines(corrector, cell_window, read_cell)
            overlap = intersect_windows(cell, tuple(region))
            y, x = get_relative_slices(overlap, cell)
            cropped = LineDefects(
                (lines.is_bad[0][y], lines.is_bad[1][x]), (lines.offsets[0][y], lines.offsets[1][x])
            )
            parts.append((get_relative_slices(overlap, tuple(region)), cropped))
        return parts

    def _analyse_lines(
        self, corrector: PlaneCorrector, cell_window: Window, read_cell: Callable[[], FloatArray]
    ) -> LineDefects:
        with self._lock:
            lines = self._line_cache.get(cell_window)
        if lines is None:
            lines = corrector.analyse_lines(read_cell()[0])
            with self._lock:
                self._line_cache[cell_window] = lines
                # An entry's fixed overhead equals about 128 lines.
                if len(self._line_cache) * (sum(map(len, lines.is_bad)) + 128) > _CACHED_LINE_COUNT:
                    self._line_cache.popitem(last=False)
        return lines


@dataclass(frozen=True, eq=False)
class DefectMapSource:
    """An array source of the `DEFECT_BITS` of each pixel; the lattices of a `mosaic` are interleaved."""

    corrected: CorrectedSource
    mosaic: Mosaic | None = None

    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mosaic.shape if self.mosaic else self.corrected.shape

    @property
    def input_paths(self) -> tuple[Path, ...]:
        return self.corrected.input_paths

    def __getitem__(self, window: Window) -> Array:
        if self.mosaic is None:
            return self.corrected.read_bits(window)
        window = normalise_window(window, self.shape)
        return self.mosaic.merge_lattices(
            self.corrected.read_bits(self.mosaic.get_lattice_window(window)), window
        )


def _get_halo() -> int:
    """Return the halo in pixels. As a constant it would import Numba with this module."""
    return CONTEXT_RADIUS + INTERPOLATION_RADIUS
