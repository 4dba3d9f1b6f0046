"""Padding and separable filters in PyTorch, on the last three axes of a tensor."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lowlight.backends.base import Taps

SPATIAL_DIMS = (-3, -2, -1)
# A filter is a product with a banded matrix, which a GPU computes faster than a convolution of one channel,
# and in full float32. Longer axes are split, to bound the matrix and the products with its zeros.
_MAX_MATRIX_SIZE = 384
# Tables are cached so that a call transfers nothing after the first, which a CUDA graph requires.
_CACHE_SIZE = 512


@lru_cache(_CACHE_SIZE)
def _get_reflection_indices(size: int, before: int, after: int, device: torch.device) -> Tensor:
    return torch.as_tensor(np.pad(np.arange(size), (before, after), "symmetric"), device=device)


@lru_cache(_CACHE_SIZE)
def _get_band_matrix(output_size: int, taps: tuple[float, ...], device: torch.device) -> Tensor:
    matrix, rows = np.zeros((output_size, output_size + len(taps) - 1), np.float32), np.arange(output_size)
    matrix[rows[:, None], rows[:, None] + np.arange(len(taps))] = taps
    return torch.as_tensor(matrix, device=device)


def _pad_axis(block: Tensor, before: int, after: int, dim: int) -> Tensor:
    return block.index_select(dim, _get_reflection_indices(block.shape[dim], before, after, block.device))


def pad_symmetric(block: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    """Implement `Backend.pad_symmetric`."""
    padded = block
    for dim, (before, after) in zip(SPATIAL_DIMS, margins, strict=True):
        if before or after:
            padded = _pad_axis(padded, before, after, dim)
    return block.clone(memory_format=torch.contiguous_format) if padded is block else padded.contiguous()


def _correlate_axis(block: Tensor, taps: tuple[float, ...], dim: int) -> Tensor:
    output_size = block.shape[dim] - len(taps) + 1
    if output_size > _MAX_MATRIX_SIZE:
        parts = [
            block.narrow(dim, start, min(_MAX_MATRIX_SIZE, output_size - start) + len(taps) - 1)
            for start in range(0, output_size, _MAX_MATRIX_SIZE)
        ]
        return torch.cat([_correlate_axis(part, taps, dim) for part in parts], dim)
    matrix = _get_band_matrix(output_size, taps, block.device)
    if dim == -1:
        return block @ matrix.T
    columns = block.flatten(-2) if dim == -3 else block
    # Without the explicit batch, `matmul` would transpose `columns` into a copy and return a transposed view.
    product = matrix.expand(*columns.shape[:-2], -1, -1) @ columns
    return product.reshape(*product.shape[:-1], *block.shape[dim + 1 :])


def correlate_valid(block: Tensor, taps: Taps) -> Tensor:
    """Return the weighted sums of each voxel and those that follow it, where all of them are in bounds."""
    for dim, axis_taps in zip(SPATIAL_DIMS, taps, strict=True):
        if len(axis_taps) > 1:
            block = _correlate_axis(block, tuple(map(float, axis_taps)), dim)
    return block


def apply_separable_filter(block: Tensor, taps: Taps) -> Tensor:
    """Implement `Backend.apply_separable_filter`."""
    result = block
    for dim, axis_taps in zip(SPATIAL_DIMS, taps, strict=True):
        if radius := len(axis_taps) // 2:
            result = _correlate_axis(
                _pad_axis(result, radius, radius, dim), tuple(map(float, axis_taps)), dim
            )
    return block.clone() if result is block else result
