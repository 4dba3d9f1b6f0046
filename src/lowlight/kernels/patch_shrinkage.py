"""Shrinkage of the DCT coefficients of patches, sixteen patches at a time with one patch per lane."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from lowlight.core.types import Float32Array, Shape3D
from lowlight.kernels.constants import DC_POWER, MIN_VARIANCE_FRACTION
from lowlight.kernels.dct import apply_dct, apply_haar, apply_inverse_dct, apply_inverse_haar
from lowlight.kernels.jit import compile_kernel
from lowlight.kernels.simd import (
    LANE_COUNT,
    Index,
    Intrinsic,
    Pointer,
    Vector,
    make_vector_repeater,
    trace_intrinsic,
    transpose_vectors,
)

COVARIANCE_RUN_SIZE = 4 * LANE_COUNT
"""Rows of the covariance table are read in runs of this many floats, so the table needs as much padding."""


def _make_strided_transform(transform: Callable[[Sequence[Vector]], list[Vector]], size: int) -> Intrinsic:
    """Return an intrinsic that applies `transform` in place to `size` vectors that are `stride` apart."""

    def apply_transform(buffer: Pointer, start: Index, stride: Index) -> None:
        offsets = [start + stride * n for n in range(size)]
        results = transform([buffer.load(offset) for offset in offsets])
        for offset, result in zip(offsets, results, strict=True):
            buffer.store(offset, result)

    return trace_intrinsic(apply_transform)


_apply_dct2, _apply_dct4, _apply_dct8, _apply_dct16 = (
    _make_strided_transform(apply_dct, size) for size in (2, 4, 8, 16)
)
_invert_dct4, _invert_dct8, _invert_dct16 = (
    _make_strided_transform(apply_inverse_dct, size) for size in (4, 8, 16)
)
_apply_haar, _invert_haar, _transpose_block = (
    _make_strided_transform(transform, LANE_COUNT)
    for transform in (apply_haar, apply_inverse_haar, transpose_vectors)
)


def _make_gather_and_scatter(run_count: int) -> tuple[Intrinsic, Intrinsic]:
    """Return intrinsics that gather and scatter sixteen pixels per patch, in `run_count` contiguous runs."""

    def load_offsets(run_offsets: Pointer, vector: Index) -> list[Index]:
        return [run_offsets.load_index(vector * 4 + n * 4 // run_count) for n in range(run_count)]

    def gather_pixels(
        image: Pointer, corners: Pointer, run_offsets: Pointer, vector: Index, buffer: Pointer, start: Index
    ) -> None:
        offsets = load_offsets(run_offsets, vector)
        for n in range(LANE_COUNT):
            buffer.store(start + LANE_COUNT * n, (image + corners.load_index(n)).load_runs(offsets))

    def scatter_pixels(
        sums: Pointer, corners: Pointer, run_offsets: Pointer, vector: Index, buffer: Pointer, window: Pointer
    ) -> None:
        offsets, taper = load_offsets(run_offsets, vector), window.load(vector * LANE_COUNT)
        for n in range(LANE_COUNT):
            patch_sums = sums + corners.load_index(n)
            patch_sums.add_runs(offsets, buffer.load((vector * LANE_COUNT + n) * LANE_COUNT) * taper)

    return trace_intrinsic(gather_pixels), trace_intrinsic(scatter_pixels)


_gather_runs8, _scatter_runs8 = _make_gather_and_scatter(2)
_gather_runs4, _scatter_runs4 = _make_gather_and_scatter(4)
_initialise_covariances = make_vector_repeater(COVARIANCE_RUN_SIZE // LANE_COUNT)


@trace_intrinsic
def _load_vector(source: Pointer, offset: Index) -> Vector:
    return source.load(offset)


@trace_intrinsic
def _average_lanes(vector: Vector) -> Vector:
    return vector.sum_lanes() * (1 / LANE_COUNT)


@trace_intrinsic
def _fill_all_lanes(value: Vector) -> Vector:
    return value


@trace_intrinsic
def _fill_first_lane(value: Vector) -> Vector:
    return value * ([1] + [0] * (LANE_COUNT - 1))


@trace_intrinsic(vector_count=COVARIANCE_RUN_SIZE // LANE_COUNT)
def _add_covariances(totals: tuple[Vector, ...], table: Pointer, offset: Index) -> tuple[Vector, ...]:
    return tuple(total + (table + offset).load(LANE_COUNT * n) for n, total in enumerate(totals))


@trace_intrinsic
def _store_covariances(target: Pointer, offset: Index, totals: tuple[Vector, ...]) -> None:
    for n, total in enumerate(totals):
        (target + offset).store(LANE_COUNT * n, total * (2 / LANE_COUNT))


@trace_intrinsic
def _find_table_rows(
    coordinates: Pointer, member: Index, table_rows: Pointer, patch_shape: tuple[Index, ...]
) -> None:
    """Store the covariance table's row for the displacement between `member` and each patch of its group."""
    row = coordinates.load().make_constant(0)
    for axis in range(3):
        size = patch_shape[axis].to_vector()
        member_coordinate = coordinates.load_broadcast(member + axis * LANE_COUNT)
        row = row * (size + 1) + abs(coordinates.load(axis * LANE_COUNT) - member_coordinate).minimum(size)
    table_rows.store(member * LANE_COUNT, row.truncate_to_int32())


@trace_intrinsic
def _compute_group_variance(patch_variance: Vector, overlap_covariance: Vector) -> Vector:
    """Add the covariance of overlapping patches to the group mean, and subtract it from the other terms."""
    variance = patch_variance + overlap_covariance * ([1] + [-1 / (LANE_COUNT - 1)] * (LANE_COUNT - 1))
    return variance.maximum(patch_variance * MIN_VARIANCE_FRACTION)


@trace_intrinsic
def _apply_hard_threshold(
    residual_variance: Vector, buffer: Pointer, offset: Index, variance: Vector, variance_scale: Vector,
    dc_power: Vector,
) -> Vector:  # fmt: skip
    """Zero a coefficient that is below the noise, and return `residual_variance` plus the retained noise."""
    coefficient = buffer.load(offset)
    is_retained = coefficient * coefficient + dc_power > variance * variance_scale
    buffer.store(offset, is_retained.select(coefficient, 0))
    return residual_variance + is_retained.select(variance, 0)


@trace_intrinsic
def _apply_wiener_gain(
    residual_variance: Vector, buffer: Pointer, offset: Index, pilot_start: Index, variance: Vector,
    variance_scale: Vector, dc_power: Vector,
) -> Vector:  # fmt: skip
    """Scale a coefficient by the pilot's Wiener gain, and return `residual_variance` plus the rest."""
    pilot_coefficient = buffer.load(pilot_start + offset)
    power = pilot_coefficient * pilot_coefficient + dc_power
    gain = power / (power + variance * variance_scale)
    buffer.store(offset, buffer.load(offset) * gain)
    return residual_variance + gain * gain * variance


@trace_intrinsic
def _compute_weights(residual_variance: Vector, variance_scale: Vector, weights: Pointer) -> Vector:
    """Store and return the inverse of the residual variance of each patch."""
    weight = 1 / (residual_variance * variance_scale)
    weights.store(0, weight)
    return weight


@trace_intrinsic
def _scale_vector(buffer: Pointer, offset: Index, factor: Vector) -> None:
    buffer.store(offset, buffer.load(offset) * factor)


@compile_kernel
def accumulate_shrunk_patches(
    images: tuple[Float32Array, Float32Array], has_pilot: bool, variance: Float32Array,
    patch_corners: NDArray[np.int32], is_grouped: bool, patch_shape: Shape3D, run_offsets: NDArray[np.int64],
    covariance: Float32Array, window: Float32Array, buffer: Float32Array, lane_values: Float32Array,
    table_rows: NDArray[np.int32], sums: Float32Array, weights: Float32Array,
) -> None:  # fmt: skip
    """Add the shrunk patches to `sums`, and the weight of each patch to `weights` at its corner.

    Parameters
    ----------
    images : tuple of two flat arrays
        The noisy image and the pilot estimate.
    has_pilot : bool
        Whether to apply Wiener gains. Otherwise coefficients are hard-thresholded.
    variance : flat array
        The noise variance of a patch, at its corner; empty for unit variance. A coefficient's variance is
        this value times its entry in the first row of `covariance`.
    patch_corners : ndarray of int32
        Flat corner indices, a multiple of sixteen.
    is_grouped : bool
        Whether each sixteen patches are also Haar-transformed across the group.
    patch_shape : tuple of int
    run_offsets : ndarray of int64
        The flat offset, from a patch's corner, of each of its runs of four pixels.
    covariance, window : flat arrays
        The table that `Backend.shrink_patches` describes, and the aggregation window of a patch.
    buffer, lane_values, table_rows : flat arrays
        Scratch buffers.
    sums : ndarray, shape (depth, rows, columns)
    weights : flat array
    """
    patch_size = patch_shape[0] * patch_shape[1] * patch_shape[2]
    group_size, has_long_rows = patch_size * LANE_COUNT, patch_shape[2] > 4
    for group_start in range(0, patch_corners.size, LANE_COUNT):
        corners = patch_corners[group_start : group_start + LANE_COUNT]
        for image_index in range(1 + has_pilot):
            for vector in range(patch_size // LANE_COUNT):
                offset = image_index * group_size + vector * LANE_COUNT * LANE_COUNT
                if has_long_rows:
                    _gather_runs8(images[image_index], corners, run_offsets, vector, buffer, offset)
                else:
                    _gather_runs4(images[image_index], corners, run_offsets, vector, buffer, offset)
                if is_grouped:
                    _apply_haar(buffer, offset, LANE_COUNT)
                _transpose_block(buffer, offset, LANE_COUNT)
        stride = LANE_COUNT
        for length in (patch_shape[2], patch_shape[1], patch_shape[0]):
            if length > 1:
                for line_start in range(0, group_size * (1 + has_pilot), stride * length):
                    for offset in range(line_start, line_start + stride, LANE_COUNT):
                        if length == 8:
                            _apply_dct8(buffer, offset, stride)
                        elif length == 16:
                            _apply_dct16(buffer, offset, stride)
                        elif length == 4:
                            _apply_dct4(buffer, offset, stride)
                        else:
                            _apply_dct2(buffer, offset, stride)
            stride *= length

        overlap_start = 2 * group_size
        if is_grouped:
            for n in range(LANE_COUNT):
                z, plane_offset = divmod(np.uint32(corners[n]), np.uint32(sums.shape[1] * sums.shape[2]))
                y, x = divmod(plane_offset, np.uint32(sums.shape[2]))
                lane_values[n], lane_values[LANE_COUNT + n], lane_values[2 * LANE_COUNT + n] = z, y, x
            for n in range(1, LANE_COUNT):
                _find_table_rows(lane_values, n, table_rows, patch_shape)
            for offset in range(0, patch_size, COVARIANCE_RUN_SIZE):
                totals = _initialise_covariances(0.0)
                for n in range(1, LANE_COUNT):
                    for pair in range(n * LANE_COUNT, n * LANE_COUNT + n):
                        totals = _add_covariances(totals, covariance, table_rows[pair] * patch_size + offset)
                _store_covariances(buffer, overlap_start + offset, totals)
        for n in range(LANE_COUNT):
            lane_values[n] = variance[corners[n]] if variance.size else 1
        scale = _average_lanes(_load_vector(lane_values, 0)) if is_grouped else _load_vector(lane_values, 0)
        residual_variance = _fill_all_lanes(0.0)
        dc_power = _fill_first_lane(DC_POWER) if is_grouped else _fill_all_lanes(DC_POWER)
        for n in range(patch_size):
            coefficient_variance = _compute_group_variance(covariance[n], buffer[overlap_start + n])
            if has_pilot:
                residual_variance = _apply_wiener_gain(
                    residual_variance,
                    buffer,
                    n * LANE_COUNT,
                    group_size,
                    coefficient_variance,
                    scale,
                    dc_power,
                )
            else:
                residual_variance = _apply_hard_threshold(
                    residual_variance, buffer, n * LANE_COUNT, coefficient_variance, scale, dc_power
                )
            dc_power = _fill_all_lanes(0.0)
        if is_grouped:
            residual_variance = _average_lanes(residual_variance)
        weight = _compute_weights(residual_variance, scale, lane_values)
        for n in range(LANE_COUNT):
            weights[corners[n]] += lane_values[n]
        for offset in range(0, group_size, LANE_COUNT):
            _scale_vector(buffer, offset, weight)

        stride = LANE_COUNT
        for length in (patch_shape[2], patch_shape[1], patch_shape[0]):
            if length > 1:
                for line_start in range(0, group_size, stride * length):
                    for offset in range(line_start, line_start + stride, LANE_COUNT):
                        if length == 8:
                            _invert_dct8(buffer, offset, stride)
                        elif length == 16:
                            _invert_dct16(buffer, offset, stride)
                        elif length == 4:
                            _invert_dct4(buffer, offset, stride)
                        else:
                            _apply_dct2(buffer, offset, stride)  # the 2-point DCT is its own inverse
            stride *= length
        for vector in range(patch_size // LANE_COUNT):
            offset = vector * LANE_COUNT * LANE_COUNT
            _transpose_block(buffer, offset, LANE_COUNT)
            if is_grouped:
                _invert_haar(buffer, offset, LANE_COUNT)
            if has_long_rows:
                _scatter_runs8(sums, corners, run_offsets, vector, buffer, window)
            else:
                _scatter_runs4(sums, corners, run_offsets, vector, buffer, window)
