"""Extraction of 64-pixel patches from a block, and aggregation of their sparse approximations.

A patch is addressed by its corner, the flat index of its first pixel, and read as 16 runs of 4 pixels.
"""

import numpy as np
from numpy.typing import NDArray

from lowlight.core.types import Float32Array, IntArray
from lowlight.kernels.jit import compile_kernel
from lowlight.kernels.simd import LANE_COUNT, Index, Pointer, Scalar, Vector, trace_intrinsic

PATCH_SIZE = 64
RUN_LENGTH = 4
MAX_PATCH_ATOM_COUNT = 24
"""A patch that needs this many atoms is nearly free of noise, so it is aggregated unchanged."""
_VECTOR_COUNT = PATCH_SIZE // LANE_COUNT
_RUNS_PER_VECTOR = LANE_COUNT // RUN_LENGTH


def _get_run_starts(run_offsets: Pointer, corner: Index, vector_index: int) -> list[Index]:
    first_run = _RUNS_PER_VECTOR * vector_index
    return [corner + run_offsets.load_index(first_run + n) for n in range(_RUNS_PER_VECTOR)]


@trace_intrinsic
def _extract_patch(
    image: Pointer, corner: Index, run_offsets: Pointer, signals: Pointer, offset: Index
) -> Scalar:
    vectors = [image.load_runs(_get_run_starts(run_offsets, corner, v)) for v in range(_VECTOR_COUNT)]
    mean = (vectors[0] + vectors[1] + (vectors[2] + vectors[3])).sum_lanes() * (1 / PATCH_SIZE)
    for v, vector in enumerate(vectors):
        (signals + offset).store(LANE_COUNT * v, vector - mean)
    return mean.extract_lane()


@compile_kernel
def extract_patches(
    image: Float32Array, corners: IntArray, run_offsets: IntArray, signals: Float32Array, means: Float32Array
) -> None:
    """Write the mean-subtracted patches at `corners` to `signals`, and their means to `means`.

    Parameters
    ----------
    image : ndarray
        The flattened block.
    corners : ndarray of int64
        Shape (patches,).
    run_offsets : ndarray of int64
        The flat offset from the corner of each of a patch's 16 runs.
    signals, means : ndarray
        Outputs of shape (patches, 64) and (patches,).
    """
    for i in range(len(corners)):
        means[i] = _extract_patch(image, corners[i], run_offsets, signals, i * PATCH_SIZE)


@trace_intrinsic(vector_count=_VECTOR_COUNT)
def _make_constant_patch(value: Vector) -> tuple[Vector, ...]:
    return (value,) * _VECTOR_COUNT


@trace_intrinsic(vector_count=_VECTOR_COUNT)
def _add_scaled_row(
    patch: tuple[Vector, ...], rows: Pointer, offset: Index, scale: Vector
) -> tuple[Vector, ...]:
    return tuple(vector + scale * (rows + offset).load(LANE_COUNT * v) for v, vector in enumerate(patch))


@trace_intrinsic
def _accumulate_patch(
    sums: Pointer,
    corner: Index,
    run_offsets: Pointer,
    patch: tuple[Vector, ...],
    window: Pointer,
    weight: Vector,
) -> None:
    for v, vector in enumerate(patch):
        sums.add_runs(_get_run_starts(run_offsets, corner, v), vector * weight * window.load(LANE_COUNT * v))


@compile_kernel
def aggregate_patches(
    atoms: Float32Array, indices: NDArray[np.int32], values: Float32Array, counts: NDArray[np.int32],
    signals: Float32Array, means: Float32Array, corners: IntArray, run_offsets: IntArray,
    window: Float32Array, weight_by_count: Float32Array, sums: Float32Array, weights: Float32Array,
) -> None:  # fmt: skip
    """Add each patch's weighted approximation to `sums`, and store its weight in `weights` at its corner.

    Parameters
    ----------
    atoms : ndarray
        Shape (atoms, 64).
    indices, values, counts : ndarray
        The sparse code of each patch.
    signals, means, corners, run_offsets : ndarray
        As for `extract_patches`.
    window : ndarray
        The taper of a patch, of shape (64,).
    weight_by_count : ndarray
        The weight of a patch, indexed by its number of atoms, from 0 to `MAX_PATCH_ATOM_COUNT`.
    sums, weights : ndarray
        Outputs, indexed like the flattened block.
    """
    for i in range(len(corners)):
        patch = _make_constant_patch(means[i])
        if counts[i] == MAX_PATCH_ATOM_COUNT:
            patch = _add_scaled_row(patch, signals, i * PATCH_SIZE, 1.0)
        else:
            for k in range(counts[i]):
                patch = _add_scaled_row(patch, atoms, indices[i, k] * PATCH_SIZE, values[i, k])
        weight = weight_by_count[counts[i]]
        _accumulate_patch(sums, corners[i], run_offsets, patch, window, weight)
        weights[corners[i]] = weight
