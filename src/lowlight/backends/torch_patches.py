"""Block matching and patch shrinkage in plain PyTorch operations: the reference, which runs on any device."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lowlight.backends.patch_grid import PatchGrid, compute_search_tables, compute_tapers
from lowlight.backends.torch_filters import correlate_valid
from lowlight.core.types import Float32Array, Float64Array
from lowlight.kernels.constants import (
    BUCKET_SIZE,
    BUCKET_SKEW,
    DC_POWER,
    GROUP_SIZE,
    INDEX_BIT_COUNT,
    MIN_VARIANCE_FRACTION,
    SEARCH_BLOCK_SHAPE,
)

# Patches are processed in chunks whose largest temporary has about this many elements.
_CHUNK_SIZE = 2**23
_INDEX_MASK = 2**INDEX_BIT_COUNT - 1


def list_corners(grid: PatchGrid, device: torch.device) -> Tensor:
    """Return the flat int32 index of each reference patch's corner, of shape (planes, rows, columns)."""
    _, height, width = grid.padded_shape
    z, y, x = (
        torch.as_tensor(coordinates, dtype=torch.int32, device=device)
        for coordinates in (grid.planes, grid.rows, grid.columns)
    )
    return (z[:, None, None] * height + y[:, None]) * width + x


def _compute_distances(guide: Tensor, grid: PatchGrid, z: int, rows: Sequence[int]) -> Tensor:
    """Return the distances of some rows of references to their candidates, shape (reference, row, column)."""
    assert grid.search_window is not None
    window, (depth, patch_height, patch_width) = grid.search_window, grid.patch_shape
    z_radius, y_radius, x_radius = window.radius
    height, width = rows[-1] - rows[0] + patch_height, int(grid.columns[-1] - grid.columns[0]) + patch_width
    region = guide[:, rows[0] - y_radius :][:, : height + window.shape[1] - 1, : width + window.shape[2] - 1]
    shifted = region.unfold(1, height, 1).unfold(2, width, 1)
    reference = shifted[z : z + depth, y_radius, x_radius][:, None, None]
    distances = guide.new_full((*window.shape, len(rows), len(grid.columns)), math.inf)
    for plane in range(max(z - z_radius, 0), min(z + z_radius, len(guide) - depth) + 1):
        squares = (shifted[plane : plane + depth] - reference).square_().sum(0)
        row_sums = squares.unfold(2, patch_height, grid.step[1]).sum(-1)
        distances[plane - z + z_radius] = row_sums.unfold(3, patch_width, grid.step[2]).sum(-1)
    block_height, block_width = SEARCH_BLOCK_SHAPE
    blocks = distances.reshape(
        -1, block_height, window.column_block_count, block_width, distances[0, 0, 0].numel()
    )
    return blocks.permute(4, 0, 2, 1, 3).flatten(1, 3)


def match_blocks(guide: Tensor, grid: PatchGrid) -> Tensor:
    """Implement `Backend.match_blocks`."""
    (block_height, block_width), device = SEARCH_BLOCK_SHAPE, guide.device
    block_shifts, penalties = (torch.as_tensor(table, device=device) for table in compute_search_tables(grid))
    row_indices = torch.arange(len(penalties) * block_height, device=device)[:, None]
    column_indices = torch.arange(block_width, device=device)
    indices = (row_indices * block_width + column_indices).int()
    bucket_columns = (column_indices - BUCKET_SKEW * row_indices) % block_width
    shifts = block_shifts[row_indices // block_height] + row_indices % block_height * guide.shape[2]
    shifts = (shifts + column_indices).flatten().int()
    groups = list_corners(grid, device)[..., None].repeat(1, 1, 1, GROUP_SIZE)
    row_count = max(_CHUNK_SIZE // (penalties.numel() * grid.patch_shape[1] * guide.shape[2]), 1)
    for plane_groups, z in zip(groups, grid.planes.tolist(), strict=True):
        for start in range(0, len(grid.rows), row_count):
            distances = _compute_distances(guide, grid, z, grid.rows[start : start + row_count].tolist())
            keys = (distances + penalties.flatten(0, 1)).view(torch.int32) & ~_INDEX_MASK | indices
            retained = keys[:, row_indices, bucket_columns].topk(BUCKET_SIZE, 1, largest=False).values
            best_keys = retained.flatten(1).topk(GROUP_SIZE, largest=False).values
            plane_groups[start : start + row_count].view(-1, GROUP_SIZE).add_(shifts[best_keys & _INDEX_MASK])
    return groups


@lru_cache(16)
def compute_dct_matrix(shape: tuple[int, ...]) -> Float64Array:
    """Return the orthonormal DCT-II of a flattened array of `shape`, with one basis function per row."""
    bases = [np.cos(np.pi * np.outer(np.arange(size), np.arange(size) + 0.5) / size) for size in shape]
    matrix = reduce(np.kron, bases)
    return np.asarray(matrix / np.linalg.norm(matrix, axis=1, keepdims=True))


@lru_cache(1)
def compute_haar_matrix() -> Float64Array:
    """Return the orthonormal Haar transform of a group, with the mean in its first row."""
    matrix = np.ones((1, 1))
    while len(matrix) < GROUP_SIZE:
        matrix = np.vstack([np.kron(matrix, [1, 1]), np.kron(np.eye(len(matrix)), [1, -1])]) / np.sqrt(2)
    return matrix


class ShrinkageInputs(NamedTuple):
    """The flat, contiguous inputs of an `Accumulator`. `Backend.shrink_patches` describes them."""

    noisy: Tensor
    pilot: Tensor | None
    patch_variance: Tensor | None
    """The mean noise variance of each patch, at its corner."""
    corners: Tensor
    """Shape (groups, 16), or (patches, 1) without grouping."""
    covariance: Tensor
    window: Tensor


type Accumulator = Callable[[ShrinkageInputs, PatchGrid], tuple[Tensor, Tensor]]
"""Returns the flat sums of the weighted, shrunk patches, and of the patches' weights at their corners."""


def _compute_group_variance(corners: Tensor, grid: PatchGrid, covariance: Tensor) -> Tensor:
    """Return each coefficient's variance: the covariance of overlapping patches moves to the group mean."""
    first, second = torch.triu_indices(GROUP_SIZE, GROUP_SIZE, 1).to(corners.device)
    table_rows = corners.new_zeros(len(corners), len(first))
    for axis, size in enumerate(grid.patch_shape):
        coordinates = corners // math.prod(grid.padded_shape[axis + 1 :]) % grid.padded_shape[axis]
        table_rows = table_rows * (size + 1) + (
            coordinates[:, first] - coordinates[:, second]
        ).abs().clamp_max(size)
    pair_counts = covariance.new_zeros(len(corners), len(covariance))
    pair_counts.scatter_add_(1, table_rows.long(), covariance.new_ones(table_rows.shape))
    shares = covariance.new_tensor([1] + [-1 / (GROUP_SIZE - 1)] * (GROUP_SIZE - 1))[:, None]
    variance = covariance[0] + (pair_counts @ covariance)[:, None] * (2 / GROUP_SIZE * shares)
    return variance.maximum(MIN_VARIANCE_FRACTION * covariance[0])


def accumulate_shrunk_patches(inputs: ShrinkageInputs, grid: PatchGrid) -> tuple[Tensor, Tensor]:
    """The reference `Accumulator`."""
    noisy, pilot, patch_variance, all_corners, covariance, window = inputs
    member_count, pixel_indices = all_corners.shape[1], np.indices(grid.patch_shape).reshape(3, -1)
    offsets = all_corners.new_tensor(np.ravel_multi_index(tuple(pixel_indices), grid.padded_shape))
    dct = noisy.new_tensor(compute_dct_matrix(grid.patch_shape))
    haar = noisy.new_tensor(compute_haar_matrix() if member_count > 1 else [[1]])
    dc_power = noisy.new_zeros(member_count, len(offsets))
    dc_power[0, 0] = DC_POWER
    sums, weights = torch.zeros_like(noisy), torch.zeros_like(noisy)
    for corners in torch.split(all_corners, _CHUNK_SIZE // dc_power.numel()):
        indices = corners[..., None] + offsets
        # A constant changes only the DC coefficient, and would cost the others their precision.
        level = noisy[corners[:, :1, None]]
        coefficients = haar @ ((noisy[indices] - level) @ dct.T)
        guide = coefficients if pilot is None else haar @ ((pilot[indices] - level) @ dct.T)
        variance = _compute_group_variance(corners, grid, covariance) if member_count > 1 else covariance[0]
        if patch_variance is not None:
            variance = variance * patch_variance[corners].mean(1)[:, None, None]
        power = guide * guide + dc_power
        gain = (power > variance).float() if pilot is None else power / (power + variance)
        weight = member_count / (gain * gain * variance).sum((1, 2), keepdim=True)
        patches = (haar.T @ (coefficients * gain) @ dct + level) * (weight * window)
        sums.index_add_(0, indices.flatten(), patches.flatten())
        weights.index_add_(0, corners.flatten(), weight[..., 0].expand_as(corners).flatten())
    return sums, weights


def shrink_patches(
    accumulate: Accumulator, noisy: Tensor, grid: PatchGrid, covariance: Float32Array, pilot: Tensor | None,
    variance: Tensor | None, groups: Tensor | None, kaiser_beta: float,
) -> Tensor:  # fmt: skip
    """Implement `Backend.shrink_patches` with `accumulate`."""
    tapers, overlaps = compute_tapers(grid, kaiser_beta), [size - 1 for size in reversed(grid.patch_shape)]
    if variance is not None:
        variance = correlate_valid(variance, [np.full(size, 1 / size) for size in grid.patch_shape])
        variance = functional.pad(variance, [n for overlap in overlaps for n in (0, overlap)]).reshape(-1)
    inputs = ShrinkageInputs(
        noisy.reshape(-1),
        None if pilot is None else pilot.reshape(-1),
        variance,
        list_corners(grid, noisy.device).reshape(-1, 1) if groups is None else groups.reshape(-1, GROUP_SIZE),
        noisy.new_tensor(covariance),
        noisy.new_tensor(np.einsum("i,j,k->ijk", *tapers).ravel()),
    )
    sums, weights = (array.float().view(grid.padded_shape) for array in accumulate(inputs, grid))
    weights = correlate_valid(
        functional.pad(weights, [n for overlap in overlaps for n in (overlap, 0)]), tapers
    )
    return sums[grid.image_window] / weights[grid.image_window]
