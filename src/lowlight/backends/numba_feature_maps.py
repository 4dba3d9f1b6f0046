"""The memory layout and threads of convolution layers on the CPU, which all networks share."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from lowlight.core.parallel import map_in_threads
from lowlight.core.types import Float32Array
from lowlight.kernels import convolution_layer
from lowlight.kernels.simd import allocate_aligned

# The Winograd kernel computes blocks of this many rows.
_ROW_BLOCK_HEIGHT = 4


class FeatureMap(NamedTuple):
    """The activations of one plane, or of a slab of planes."""

    values: Float32Array
    """Shape (rows + 2, columns + 2, channels), with a border of zeros. A slab has a leading axis."""
    width: int
    """The number of valid columns. A narrow map is widened for the kernel, with columns of zeros."""


def allocate_input_map(shape: Sequence[int], channel_count: int, size_multiple: int) -> FeatureMap:
    """Return zeros at half the resolution of `shape` (..., rows, columns), padded to `size_multiple`."""
    height, width = (math.ceil(size / size_multiple) * size_multiple for size in shape[-2:])
    allocated_width = max(width, size_multiple * convolution_layer.MIN_WIDTH)
    values = allocate_aligned(*shape[:-2], height // 2 + 2, allocated_width // 2 + 2, channel_count)
    return FeatureMap(values, width // 2)


def apply_convolution(
    features: FeatureMap, weights: Float32Array, bias: Float32Array, use_relu: bool, worker_count: int,
    buffer: FeatureMap | None = None,
) -> FeatureMap:  # fmt: skip
    """Apply a layer from `convolution_layer.pack_parameters` to each plane of `features`.

    The result overwrites `buffer` if that has its shape.
    """
    stride, lower_bound = 1 if weights.shape[1] == 3 else 2, 0.0 if use_relu else -np.inf
    height, width = ((size - 2) // stride for size in features.values.shape[-3:-1])
    shape = (*features.values.shape[:-3], height + 2, width + 2, bias.size)
    if buffer and buffer.values.shape == shape:
        values = buffer.values
    else:
        values = allocate_aligned(*shape, zero_fill=False)
    inputs, outputs = (array.reshape(-1, *array.shape[-3:]) for array in (features.values, values))
    band_count = 1 if len(inputs) % worker_count == 0 else worker_count
    band_height = math.ceil(height / band_count / _ROW_BLOCK_HEIGHT) * _ROW_BLOCK_HEIGHT

    def convolve_band(plane_and_band: tuple[int, int]) -> None:
        z, band = plane_and_band
        rows = (min(n * band_height, height) for n in (band, band + 1))
        convolution_layer.convolve_rows(inputs[z], weights, bias, lower_bound, outputs[z], *rows)

    map_in_threads(convolve_band, product(range(len(inputs)), range(band_count)), worker_count)
    valid_width = features.width // stride
    outputs[:, 0] = outputs[:, -1] = outputs[:, :, 0] = outputs[:, :, 1 + valid_width :] = 0
    return FeatureMap(values, valid_width)
