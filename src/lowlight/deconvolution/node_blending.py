"""Restoration under a `PSFField` by a method that requires a shift-invariant PSF."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from lowlight.core.progress import ExecutionContext
from lowlight.core.slices import FULL_SLICES, expand_window, get_relative_slices
from lowlight.core.types import Float32Array, Float64Array, Shape3D, Window
from lowlight.optics.psf_field import PSFField, compute_node_weights
from lowlight.restoration import Tile


def restore_by_nodes(
    tile: Tile,
    field: PSFField,
    halo: Shape3D,
    restore: Callable[[Tile, Float32Array, ExecutionContext], Float32Array],
    context: ExecutionContext,
) -> Float32Array:
    """Restore the neighbourhood of each node with its kernel, and blend the results with the field's weights.

    Parameters
    ----------
    tile : Tile
        In host memory.
    field : PSFField
    halo : tuple of int
        The margin around a neighbourhood that `restore` requires, in pixels.
    restore : callable
        Restores a tile with a kernel of shape (depth, rows, columns).
    context : ExecutionContext

    Returns
    -------
    ndarray
        The restored counts, of the shape of ``tile.counts``.
    """
    shape = tile.counts.shape
    positions: Sequence[Float64Array] = (np.zeros(1), *field.positions)[-3:]
    axis_weights = [
        compute_node_weights(nodes, start + np.arange(size, dtype=float))
        for nodes, start, size in zip(positions, tile.origin, shape, strict=True)
    ]
    kernels = field.kernels.reshape(*map(len, positions), -1, *field.kernel_shape[-2:])
    node_indices = list(product(*(np.flatnonzero(weights.any(axis=1)) for weights in axis_weights)))
    result = np.zeros(shape, np.float32)
    for count, node_index in enumerate(node_indices):
        lines = [weights[index] for weights, index in zip(axis_weights, node_index, strict=True)]
        window = tuple(slice(int(found[0]), int(found[-1]) + 1) for found in map(np.flatnonzero, lines))
        outer_window = expand_window(window, halo, shape)
        part = _crop_tile(tile, outer_window)
        part_context = context.with_progress_range(count / len(node_indices), (count + 1) / len(node_indices))
        restored = (
            part.counts if np.isnan(part.counts).all() else restore(part, kernels[node_index], part_context)
        )
        z, y, x = np.ix_(*(line[axis_window] for line, axis_window in zip(lines, window, strict=True)))
        result[window] += z * y * x * restored[get_relative_slices(window, outer_window)]
    return result


def _crop_tile(tile: Tile, window: Window) -> Tile:
    arrays = {
        name: np.ascontiguousarray(np.broadcast_to(value, tile.counts.shape)[window])
        for name, value in vars(tile).items()
        if getattr(value, "ndim", 0) == 3
    }
    z, y, x = (start + part.start for start, part in zip(tile.origin, window, strict=True))
    return replace(tile, origin=(z, y, x), output_slices=FULL_SLICES, **arrays)  # type: ignore[arg-type]
