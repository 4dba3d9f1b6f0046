"""Patch shrinkage as a Triton kernel, for CUDA. `torch_patches.accumulate_shrunk_patches` is its reference.

A program holds several units (groups, or single patches) as one matrix. Its columns are the last axes of a
patch; its rows are the members of a group, or a patch's other axes. A transform is a product on each side.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lowlight.backends import torch_patches
from lowlight.backends.patch_grid import PatchGrid
from lowlight.kernels import constants

# A program's matrix is square where it can be, up to this size, which compiles to the fewest instructions.
_MAX_ROW_COUNT, _MAX_COLUMN_COUNT = 64, 64
_ELEMENTS_PER_WARP = 1024
_GROUP_SIZE, _DC_POWER = tl.constexpr(constants.GROUP_SIZE), tl.constexpr(constants.DC_POWER)
_MIN_VARIANCE_FRACTION = tl.constexpr(constants.MIN_VARIANCE_FRACTION)


def accumulate_shrunk_patches(
    inputs: torch_patches.ShrinkageInputs, grid: PatchGrid
) -> tuple[Tensor, Tensor]:
    """A `torch_patches.Accumulator`."""
    noisy, shape, is_grouped = inputs.noisy, grid.patch_shape, inputs.corners.shape[1] > 1
    first_axis = next(axis for axis in range(3) if math.prod(shape[axis:]) <= _MAX_COLUMN_COUNT)
    patch_row_count = math.prod(shape[:first_axis])
    if patch_row_count > (1 if is_grouped else 32):
        return torch_patches.accumulate_shrunk_patches(inputs, grid)
    left = (
        torch_patches.compute_haar_matrix()
        if is_grouped
        else torch_patches.compute_dct_matrix(shape[:first_axis])
    )
    right = torch_patches.compute_dct_matrix(shape[first_axis:])
    row_count = max(min(_MAX_ROW_COUNT, len(right)), len(left))
    warp_count = math.ceil(row_count * len(right) / _ELEMENTS_PER_WARP)
    # The order of atomic additions varies between runs. In float64 it does not change the rounded sum.
    sums, weights = (torch.zeros_like(noisy, dtype=torch.float64) for _ in range(2))
    _, height, width = grid.padded_shape
    _shrink_patches[(math.ceil(inputs.corners.numel() * patch_row_count / row_count),)](
        *inputs, noisy.new_tensor(np.kron(np.eye(row_count // len(left)), left)), noisy.new_tensor(right),
        sums, weights, inputs.corners.numel(), width, height * width, *shape, is_grouped,
        row_count, len(right), patch_row_count, len(left), num_warps=warp_count,
    )  # fmt: skip
    return sums, weights


@triton.jit
def _load_matrix(matrix, size: tl.constexpr, is_transposed: tl.constexpr):
    rows, columns = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    return tl.load(matrix + (columns * size + rows if is_transposed else rows * size + columns))


@triton.jit
def _apply_transform(values, left_matrix, right_matrix, is_inverse: tl.constexpr):
    """Return L·values·Rᵀ or its inverse, in three tensor-core passes that have nearly float32's precision."""
    # The matrices are loaded for each product, because holding them would spill registers.
    right = _load_matrix(right_matrix, values.shape[1], not is_inverse)
    values = tl.dot(values, right, input_precision="tf32x3")
    return tl.dot(_load_matrix(left_matrix, values.shape[0], is_inverse), values, input_precision="tf32x3")


@triton.jit
def _sum_units(values, row_count: tl.constexpr, unit_size: tl.constexpr):
    """Replace the value of each row by the sum over the rows of its unit."""
    totals = tl.sum(tl.reshape(values, (row_count // unit_size, unit_size)), 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(totals, (row_count // unit_size, unit_size)), (row_count,))


@triton.jit
def _sum_overlaps(
    corners, patches, covariance, width, plane_size, patch_depth: tl.constexpr, patch_height: tl.constexpr,
    patch_width: tl.constexpr, row_count: tl.constexpr, column_count: tl.constexpr,
):  # fmt: skip
    """Return, in each row of a group, the sum of the covariances of the group's pairs of patches."""
    corner = tl.load(corners + patches)
    z, y, x = corner // plane_size, corner % plane_size // width, corner % width
    totals = tl.zeros((row_count, column_count), tl.float32)
    for distance in range(1, _GROUP_SIZE // 2 + 1):
        members = patches % _GROUP_SIZE
        other = tl.load(corners + patches - members + (members + distance) % _GROUP_SIZE)
        dz = tl.minimum(tl.abs(other // plane_size - z), patch_depth)
        dy = tl.minimum(tl.abs(other % plane_size // width - y), patch_height)
        dx = tl.minimum(tl.abs(other % width - x), patch_width)
        table_rows = (dz * (patch_height + 1) + dy) * (patch_width + 1) + dx
        is_new_pair = (distance < _GROUP_SIZE // 2) | (members < _GROUP_SIZE // 2)
        entries = covariance + table_rows[:, None] * column_count + tl.arange(0, column_count)[None, :]
        totals += tl.load(entries, is_new_pair[:, None], 0.0)
    group_count: tl.constexpr = row_count // _GROUP_SIZE
    group_totals = tl.sum(tl.reshape(totals, (group_count, _GROUP_SIZE, column_count)), 1, keep_dims=True)
    group_totals = tl.broadcast_to(group_totals, (group_count, _GROUP_SIZE, column_count))
    return tl.reshape(group_totals, (row_count, column_count))


@triton.jit(do_not_specialize=["patch_count", "width", "plane_size"])
def _shrink_patches(
    noisy, pilot, patch_variance, corners, covariance, window, left_matrix, right_matrix, sums, weights,
    patch_count, width, plane_size, patch_depth: tl.constexpr, patch_height: tl.constexpr,
    patch_width: tl.constexpr, is_grouped: tl.constexpr, row_count: tl.constexpr, column_count: tl.constexpr,
    patch_row_count: tl.constexpr, unit_size: tl.constexpr,
):  # fmt: skip
    member_count: tl.constexpr = unit_size // patch_row_count
    rows, columns = tl.arange(0, row_count), tl.arange(0, column_count)
    patches = tl.program_id(0) * (row_count // patch_row_count) + rows // patch_row_count
    is_valid = patches < patch_count
    patches = tl.where(is_valid, patches, patches % member_count)
    corner = tl.load(corners + patches)
    pixels = (rows % patch_row_count)[:, None] * column_count + columns[None, :]
    indices = corner[:, None] + pixels // (patch_height * patch_width) * plane_size
    indices += pixels // patch_width % patch_height * width + pixels % patch_width

    level = tl.load(noisy + tl.load(corners + patches - patches % member_count))[:, None]
    coefficients = _apply_transform(tl.load(noisy + indices) - level, left_matrix, right_matrix, False)
    guide = coefficients
    if pilot is not None:
        guide = _apply_transform(tl.load(pilot + indices) - level, left_matrix, right_matrix, False)

    is_first_row = (rows % unit_size == 0)[:, None]
    variance = tl.load(covariance + pixels)
    if is_grouped:
        overlaps = _sum_overlaps(
            corners, patches, covariance, width, plane_size, patch_depth, patch_height, patch_width,
            row_count, column_count,
        )  # fmt: skip
        shares = tl.where(is_first_row, 2 / _GROUP_SIZE, -2 / (_GROUP_SIZE * (_GROUP_SIZE - 1)))
        variance = tl.maximum(variance + overlaps * shares, variance * _MIN_VARIANCE_FRACTION)
    if patch_variance is not None:
        variance *= (_sum_units(tl.load(patch_variance + corner), row_count, unit_size) / unit_size)[:, None]
    power = guide * guide + tl.where(is_first_row & (columns == 0)[None, :], _DC_POWER, 0.0)
    gain = (power > variance).to(tl.float32)
    if pilot is not None:
        gain = power / (power + variance)
    weight = member_count / _sum_units(tl.sum(gain * gain * variance, 1), row_count, unit_size)

    restored = _apply_transform(coefficients * gain, left_matrix, right_matrix, True) + level
    restored *= weight[:, None] * tl.load(window + pixels)
    tl.atomic_add(sums + indices, restored.to(tl.float64), is_valid[:, None], sem="relaxed")
    tl.atomic_add(
        weights + corner, weight.to(tl.float64), is_valid & (rows % patch_row_count == 0), sem="relaxed"
    )
