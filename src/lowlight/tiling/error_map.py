"""Array sources for a result and its error map, which come from one computation per tile."""

from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import numpy as np

from lowlight.core.slices import (
    copy_overlap,
    get_block_window,
    get_window_shape,
    iterate_block_indices,
    normalise_window,
)
from lowlight.core.types import FloatArray, Window
from lowlight.tiling.engine import ResultSource

RESULT_INDEX, STD_INDEX = 0, 1


@dataclass(frozen=True, eq=False)
class PairedOutputs:
    """The result and the error map of `source`, along a new first dimension of length 2."""

    source: ResultSource

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, *self.source.shape

    @property
    def dtype(self) -> np.dtype[np.floating]:
        return self.source.dtype

    @property
    def input_paths(self) -> tuple[Path, ...]:
        return self.source.input_paths

    def __getitem__(self, window: Window) -> FloatArray:
        return self.source.compute_outputs(window[1:], use_whole_tiles=False, with_std=True)[window[0]]


@dataclass(frozen=True, eq=False)
class CachedOutput:
    """One output of `source`. Computing a tile stores the other output in `directory`, so memory is flat."""

    source: ResultSource
    output_index: int
    directory: Path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype[np.floating]:
        return self.source.dtype

    @property
    def input_paths(self) -> tuple[Path, ...]:
        return self.source.input_paths

    def __getitem__(self, window: Window) -> FloatArray:
        window, chunks = normalise_window(window, self.shape), self.source.chunks
        result = np.empty(get_window_shape(window), self.dtype)
        for index in iterate_block_indices(window, chunks):
            tile_window = get_block_window(index, chunks, self.shape)
            path = self._get_path(self.output_index, index)
            if path.exists():
                tile = np.load(path, mmap_mode="r")
            else:
                outputs = self.source.compute_outputs(tile_window, with_std=True)
                tile, is_partial = (
                    outputs[self.output_index],
                    any(
                        part.start > whole.start or part.stop < whole.stop
                        for part, whole in zip(window, tile_window, strict=True)
                    ),
                )
                for output_index, output in enumerate(outputs):
                    if output_index != self.output_index or is_partial:
                        self._store_tile(self._get_path(output_index, index), output)
            copy_overlap(result, window, tile, tile_window)
        return result

    def _get_path(self, output_index: int, index: tuple[int, ...]) -> Path:
        return self.directory / f"{'-'.join(map(str, (output_index, *index)))}.npy"

    def _store_tile(self, path: Path, tile: FloatArray) -> None:
        if self.directory.is_dir():  # a worker on another host may not see it; the tile is then recomputed
            temporary_path = path.with_name(f"{uuid4().hex}.npy")
            np.save(temporary_path, tile)
            temporary_path.replace(path)
