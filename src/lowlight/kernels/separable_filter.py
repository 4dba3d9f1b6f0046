"""Separable correlation and symmetric padding of (depth, rows, columns) blocks."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lowlight.core.types import Float32Array, FloatArray
from lowlight.kernels.jit import compile_kernel
from lowlight.kernels.simd import (
    LANE_COUNT,
    Index,
    Pointer,
    Vector,
    make_vector_repeater,
    store_vectors,
    trace_intrinsic,
)

# Independent accumulators, enough to hide the latency of each addition.
_ACCUMULATOR_COUNT = 8
_RUN_SIZE = _ACCUMULATOR_COUNT * LANE_COUNT

_initialise_sums = make_vector_repeater(_ACCUMULATOR_COUNT)


@trace_intrinsic(vector_count=_ACCUMULATOR_COUNT)
def _add_tap(sums: tuple[Vector, ...], source: Pointer, offset: Index, weight: Vector) -> tuple[Vector, ...]:
    return tuple(total + weight * (source + offset).load(LANE_COUNT * n) for n, total in enumerate(sums))


@compile_kernel
def _correlate_strided(source: Float32Array, taps: Float32Array, stride: int, target: Float32Array) -> None:
    """Set target[i] = Σ taps[k]·source[i + k·stride] where that is in bounds. `target` may be `source`."""
    output_count = source.size - (taps.size - 1) * stride
    vectorised_count = output_count - output_count % _RUN_SIZE
    for offset in range(0, vectorised_count, _RUN_SIZE):
        sums = _initialise_sums(0.0)
        for k in range(taps.size):
            sums = _add_tap(sums, source, offset + k * stride, taps[k])
        store_vectors(target, offset, sums)
    for offset in range(vectorised_count, output_count):
        total = np.float32(0)
        for k in range(taps.size):
            total += taps[k] * source[offset + k * stride]
        target[offset] = total


def correlate_in_place(block: Float32Array, taps: Sequence[FloatArray | Sequence[float]]) -> None:
    """Replace each voxel with a weighted sum of itself and the voxels that follow it.

    Parameters
    ----------
    block : ndarray of float32
        C-contiguous. On return, the last ``len(taps[axis]) - 1`` values along each axis are invalid.
    taps : sequence of 1-D arrays
        The weights for each axis. An axis with a single tap is skipped.
    """
    values = block.reshape(-1)
    for axis, axis_taps in enumerate(taps):
        if len(axis_taps) > 1:
            stride = math.prod(block.shape[axis + 1 :])
            _correlate_strided(values, np.asarray(axis_taps, np.float32), stride, values)


def pad_symmetric(block: Float32Array, margins: Sequence[tuple[int, int]]) -> Float32Array:
    """Return ``np.pad(block, margins, "symmetric")`` as a C-contiguous array."""
    # The overhead of np.pad is a sixth of the time that denoising a small frame takes.
    extents = [(size, *margin) for size, margin in zip(block.shape, margins, strict=True)]
    padded = np.empty([sum(extent) for extent in extents], block.dtype)
    interior = tuple(slice(before, before + size) for size, before, _ in extents)
    padded[interior] = block
    for axis in reversed(range(block.ndim)):
        if any(margins[axis]):
            margin_indices, source_indices = _compute_reflection_indices(*extents[axis])
            view = padded[interior[:axis]].swapaxes(0, axis)
            view[margin_indices] = view[source_indices]
    return padded


@lru_cache(maxsize=256)
def _compute_reflection_indices(
    size: int, before: int, after: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices in the margins of a padded axis, and the interior indices that they reflect."""
    margin_indices = np.r_[:before, before + size : before + size + after]
    source_indices = np.pad(np.arange(before, before + size), (before, after), "symmetric")
    return margin_indices, source_indices[margin_indices]
