"""Local maxima, and values at lists of indices, on any back end."""

from collections.abc import Sequence
from itertools import product

from lowlight.backends import Backend
from lowlight.core.types import BoolArray, Float32Array, IntArray

type Indices = tuple[IntArray, ...]
"""One array of indices per axis."""


def gather_values(
    values: Float32Array, indices: Indices, offsets: Sequence[int | IntArray], backend: Backend
) -> Float32Array:
    """Return `values` at `indices` plus one offset per axis; beyond the array, the nearest value."""
    xp, axes = backend.array_namespace, zip(indices, offsets, values.shape, strict=True)
    gathered: Float32Array = values[
        tuple(xp.clip(index + offset, 0, size - 1) for index, offset, size in axes)
    ]
    return gathered


def find_peaks(values: Float32Array, candidate_mask: BoolArray, is_volume: bool, backend: Backend) -> Indices:
    """Return the voxels of `candidate_mask` at which `values` exceeds its neighbours.

    Both arrays have the shape (depth, rows, columns). Planes are compared only if `is_volume`. Of equal
    neighbours, only the first is a peak.
    """
    indices: Indices = backend.array_namespace.nonzero(candidate_mask)
    steps = (-1, 0, 1)
    for offsets in sorted(
        product(steps if is_volume else (0,), steps, steps), key=lambda o: sum(map(abs, o))
    )[1:]:
        centre, neighbour = values[indices], gather_values(values, indices, offsets, backend)
        is_peak = centre >= neighbour if offsets > (0, 0, 0) else centre > neighbour
        for index, offset, size in zip(indices, offsets, values.shape, strict=True):
            is_peak |= (index + offset < 0) | (index + offset >= size)
        indices = tuple(index[is_peak] for index in indices)
    return indices
