"""Results that are computed block by block, with no halo or tuning: simulation and the Anscombe transform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowlight.core.dask_source import create_lazy_array, get_input_paths, is_dask_array
from lowlight.core.parallel import get_cpu_count, map_in_threads
from lowlight.core.slices import (
    get_full_window,
    get_relative_slices,
    get_window_shape,
    normalise_window,
    split_window,
)
from lowlight.core.types import Array, ArraySource, Float32Array, PixelArray, Shape3D, Window
from lowlight.tiling.layout import Layout

# Rows and columns of a chunk: 4 MB per plane, and few enough tasks for a plane of 100,000 pixels per side.
CHUNK_SIDE = 1024
CHUNK_DEPTH = 32


@dataclass(frozen=True, eq=False)
class BlockwiseSource:
    """An array source whose (depth, rows, columns) block at each image window is `compute_block(window)`."""

    layout: Layout
    compute_block: Callable[[Window], Array]
    inputs: Sequence[ArraySource] = ()
    """The sources that `compute_block` reads."""

    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def input_paths(self) -> tuple[Path, ...]:
        return tuple(path for source in self.inputs for path in get_input_paths(source))

    def __getitem__(self, window: Window) -> Float32Array:
        window = normalise_window(window, self.shape)
        result = np.empty(get_window_shape(window), np.float32)
        for image_window in self.layout.split_by_image(window):
            target = result[get_relative_slices(image_window, window)]
            self.layout.get_block_view(target)[...] = self.compute_block(image_window)
        return result

    def to_array(self, pixels: PixelArray, tile_shape: Shape3D, name: str, parameters: object) -> PixelArray:
        """Return the whole result: a dask array if the input is one, and otherwise a NumPy array.

        Parameters
        ----------
        pixels : array
            The input.
        tile_shape : tuple of int
            The depth, rows and columns of a block.
        name : str
            The prefix of the dask array's name.
        parameters : object
            Everything besides `pixels` that the result depends on.
        """
        chunks = self.layout.get_chunk_shape(tile_shape)
        if is_dask_array(pixels):
            from dask.tokenize import tokenize

            token = tokenize(pixels.name, self.layout.axes, parameters)
            return create_lazy_array(self, chunks, f"{name}-{token}")
        result = np.empty(self.shape, np.float32)

        def fill_block(window: Window) -> None:
            self.layout.get_block_view(result[window])[...] = self.compute_block(window)

        map_in_threads(fill_block, split_window(get_full_window(self.shape), chunks), get_cpu_count())
        return result
