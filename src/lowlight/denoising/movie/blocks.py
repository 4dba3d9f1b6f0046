"""Half-overlapping blocks of a movie, stored once as the cells that they consist of.

A *cell* is a square of `CELL_SIDE` pixels, and a *block* is 2 × 2 cells. Arrays of cells have the shape
(cell rows, cell columns, n, 64), and arrays of blocks (cell rows − 1, cell columns − 1, n, ...), where n
counts frames or components. A product with all blocks is four batched products with views of the cells, so
the movie is not copied for each block that contains a pixel. Arrays are on the device of `backend`.
"""

import math
from functools import cache
from typing import cast

import numpy as np

from lowlight.backends import Backend
from lowlight.core.types import Float32Array

CELL_SIDE = 8
BLOCK_SIDE = 2 * CELL_SIDE
_QUADRANTS = ((0, 0), (0, 1), (1, 0), (1, 1))


@cache
def compute_dct_basis(side: int) -> Float32Array:
    """Compute the orthonormal 2-D DCT in host memory, of shape (coefficients, pixels). Do not modify it."""
    basis = np.cos(np.pi * np.outer(np.arange(side), np.arange(side) + 0.5) / side)
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    return np.kron(basis, basis).astype(np.float32)


def create_zeros(shape: tuple[int, ...], like: Float32Array, backend: Backend) -> Float32Array:
    """Return float32 zeros of `shape` on the device of the array `like`."""
    xp = backend.array_namespace
    zeros: Float32Array = xp.zeros(shape, dtype=xp.float32, device=like.device)
    return zeros


def split_into_cells(frames: Float32Array, backend: Backend) -> Float32Array:
    """Return (n, rows, columns) `frames` as cells, zero-padded to at least one block."""
    xp = backend.array_namespace
    count, rows, columns = frames.shape
    cell_rows, cell_columns = (max(math.ceil(size / CELL_SIDE), 2) for size in (rows, columns))
    padded_shape = (count, cell_rows * CELL_SIDE, cell_columns * CELL_SIDE)
    if padded_shape != (count, rows, columns):
        padded = create_zeros(padded_shape, frames, backend)
        padded[:, :rows, :columns] = frames
        frames = padded
    frames = xp.reshape(frames, (count, cell_rows, CELL_SIDE, cell_columns, CELL_SIDE))
    cell_shape = (cell_rows, cell_columns, count, CELL_SIDE**2)
    cells: Float32Array = xp.reshape(xp.moveaxis(frames, (1, 3), (0, 1)), cell_shape)
    return cells


def merge_cells(cells: Float32Array, plane_shape: tuple[int, ...], backend: Backend) -> Float32Array:
    """Invert `split_into_cells`, for frames of `plane_shape` (rows, columns)."""
    xp = backend.array_namespace
    cell_rows, cell_columns, count, _ = cells.shape
    squares = xp.reshape(cells, (cell_rows, cell_columns, count, CELL_SIDE, CELL_SIDE))
    padded_shape = (count, cell_rows * CELL_SIDE, cell_columns * CELL_SIDE)
    frames: Float32Array = xp.reshape(xp.moveaxis(squares, (0, 1), (1, 3)), padded_shape)
    return frames[:, : plane_shape[0], : plane_shape[1]]


def get_quadrant_cells(cells: Float32Array) -> list[Float32Array]:
    """Return four views of `cells` with the shape of the block grid: the cell in each quadrant of a block."""
    rows, columns = cells.shape[0] - 1, cells.shape[1] - 1
    return [cells[y : y + rows, x : x + columns] for y, x in _QUADRANTS]


def _split_quadrants(images: Float32Array, backend: Backend) -> list[Float32Array]:
    """Split block images (..., 256) into their four quadrants (..., 64)."""
    xp, batch_shape = backend.array_namespace, images.shape[:-1]
    images = xp.reshape(images, (*batch_shape, 2, CELL_SIDE, 2, CELL_SIDE))
    return [xp.reshape(images[..., y, :, x, :], (*batch_shape, CELL_SIDE**2)) for y, x in _QUADRANTS]


def join_quadrants(quadrants: list[Float32Array], backend: Backend) -> Float32Array:
    """Join four quadrants (..., 64) into block images (..., 256)."""
    xp, batch_shape = backend.array_namespace, quadrants[0].shape[:-1]
    squares = [xp.reshape(quadrant, (*batch_shape, CELL_SIDE, CELL_SIDE)) for quadrant in quadrants]
    halves = [xp.concat(squares[:2], axis=-1), xp.concat(squares[2:], axis=-1)]
    images: Float32Array = xp.reshape(xp.concat(halves, axis=-2), (*batch_shape, BLOCK_SIDE**2))
    return images


def project_on_footprints(cells: Float32Array, footprints: Float32Array, backend: Backend) -> Float32Array:
    """Multiply each block's frames with `footprints` (..., k, 256); the result is (..., k, frames)."""
    pairs = zip(_split_quadrants(footprints, backend), get_quadrant_cells(cells), strict=True)
    first, *others = (pixels @ quadrant.mT for pixels, quadrant in pairs)
    return sum(others, first)


def project_on_traces(cells: Float32Array, traces: Float32Array, backend: Backend) -> Float32Array:
    """Multiply each block's frames with `traces` (..., k, frames); the result is (..., k, 256)."""
    return join_quadrants([traces @ quadrant for quadrant in get_quadrant_cells(cells)], backend)


def apply_blend_window(images: Float32Array, backend: Backend) -> Float32Array:
    """Multiply block images (rows, columns, k, 256) by Hann windows that sum to 1 at every pixel."""

    def compute_windows(block_count: int) -> Float32Array:
        windows = np.tile(np.sin(np.pi * (np.arange(BLOCK_SIDE) + 0.5) / BLOCK_SIDE) ** 2, (block_count, 1))
        windows[0, :CELL_SIDE] = windows[-1, CELL_SIDE:] = 1
        return backend.from_numpy(windows.astype(np.float32))

    rows, columns = images.shape[:2]
    windows = compute_windows(rows)[:, None, :, None] * compute_windows(columns)[None, :, None, :]
    blended: Float32Array = images * backend.array_namespace.reshape(windows, (rows, columns, 1, -1))
    return blended


def synthesise_cells(footprints: Float32Array, traces: Float32Array, backend: Backend) -> Float32Array:
    """Sum the products of `footprints` (..., k, 256) and `traces` (..., k, frames) over blocks, as cells."""
    rows, columns, _, frame_count = traces.shape
    cells = create_zeros((rows + 1, columns + 1, frame_count, CELL_SIDE**2), traces, backend)
    for quadrant, pixels in zip(
        get_quadrant_cells(cells), _split_quadrants(footprints, backend), strict=True
    ):
        quadrant[...] += traces.mT @ pixels
    return cells


def bin_frames(values: Float32Array, bin_length: int) -> Float32Array:
    """Average each `bin_length` frames of `values` (..., frames, n); an incomplete last bin is dropped."""
    stop = values.shape[-2] // bin_length * bin_length
    first, *others = (values[..., start:stop:bin_length, :] for start in range(bin_length))
    return cast(Float32Array, sum(others, first) / bin_length)
