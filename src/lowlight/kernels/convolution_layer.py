"""The layers of a small convolutional network, on feature maps of shape (rows + 2, columns + 2, channels).

The extra rows and columns are a border of zeros. Channels are last, so that a vector holds sixteen outputs.
"""

import numpy as np

from lowlight.core.types import Float32Array, FloatArray
from lowlight.kernels import winograd
from lowlight.kernels.jit import compile_kernel
from lowlight.kernels.simd import (
    HAS_AVX512,
    LANE_COUNT,
    Index,
    Pointer,
    Vector,
    allocate_aligned,
    trace_intrinsic,
)

# The pixels, and the output vectors per pixel, that are accumulated together: as many as fit in registers.
_PIXEL_COUNT, _VECTOR_COUNT = 8 if HAS_AVX512 else 4, winograd.VECTOR_COUNT
_ACCUMULATOR_COUNT = _PIXEL_COUNT * _VECTOR_COUNT
_CHANNEL_MULTIPLE = 2 * LANE_COUNT
MIN_WIDTH = 8
"""The minimum width of an output, whose rows are computed in runs of up to this many pixels."""


def pack_parameters(weights: FloatArray, bias: FloatArray) -> tuple[Float32Array, Float32Array]:
    """Reorder `weights` of shape (row, column, input, output), padding the outputs to a multiple of 32."""
    kernel_size, _, input_count, output_count = weights.shape
    padding = (0, -output_count % _CHANNEL_MULTIPLE)
    weights = np.pad(weights, [(0, 0), (0, 0), (0, 0), padding])
    if kernel_size == 3 and input_count >= LANE_COUNT:
        weights = winograd.transform_weights(weights)
    block_size = _VECTOR_COUNT * LANE_COUNT
    blocks = weights.reshape(kernel_size, -1, weights.shape[3] // block_size, block_size)
    blocks = blocks.transpose(2, 0, 1, 3)
    packed_weights = allocate_aligned(*blocks.shape)
    packed_weights[...] = blocks
    return packed_weights, np.pad(bias, padding).astype(np.float32)


@trace_intrinsic(vector_count=_ACCUMULATOR_COUNT)
def _load_bias(bias: Pointer, offset: Index) -> tuple[Vector, ...]:
    return tuple((bias + offset).load(LANE_COUNT * n) for n in range(_VECTOR_COUNT)) * _PIXEL_COUNT


@trace_intrinsic(vector_count=_ACCUMULATOR_COUNT)
def _add_tap(
    sums: tuple[Vector, ...], source: Pointer, offset: Index, pixel_stride: Index,
    weights: Pointer, weight_offset: Index,
) -> tuple[Vector, ...]:  # fmt: skip
    taps = [(weights + weight_offset).load(LANE_COUNT * n) for n in range(_VECTOR_COUNT)]
    inputs = [(source + pixel_stride * pixel).load_broadcast(offset) for pixel in range(_PIXEL_COUNT)]
    return tuple(total + inputs[n // _VECTOR_COUNT] * taps[n % _VECTOR_COUNT] for n, total in enumerate(sums))


@trace_intrinsic
def _store_outputs(
    sums: tuple[Vector, ...], lower_bound: Vector, target: Pointer, offset: Index, pixel_stride: Index
) -> None:
    for n, total in enumerate(sums):
        pixel, vector = divmod(n, _VECTOR_COUNT)
        (target + offset).store(pixel_stride * pixel + LANE_COUNT * vector, total.maximum(lower_bound))


def convolve_rows(
    source: Float32Array, weights: Float32Array, bias: Float32Array, lower_bound: float,
    target: Float32Array, row_start: int, row_stop: int,
) -> None:  # fmt: skip
    """Compute a range of output rows of a 3 × 3 layer, or of a 2 × 2 layer with a stride of 2.

    A 3 × 3 layer may also read the three rows of `source` on each side of those that the range needs.
    """
    is_transformed = weights.shape[2] > weights.shape[1] * source.shape[2]
    convolve = winograd.convolve_tiles if is_transformed else _convolve_directly
    convolve(source, weights, bias, lower_bound, target, row_start, row_stop)


@compile_kernel
def _convolve_directly(
    source: Float32Array, weights: Float32Array, bias: Float32Array, lower_bound: float,
    target: Float32Array, row_start: int, row_stop: int,
) -> None:  # fmt: skip
    block_count, kernel_size, taps_per_row, block_size = weights.shape
    stride, border = (1, 0) if kernel_size == 3 else (2, 1)
    input_count, width, output_count = source.shape[2], target.shape[1] - 2, target.shape[2]
    pixel_stride = stride * input_count
    for y in range(row_start, row_stop):
        for block in range(block_count):
            for run_start in range(0, width, _PIXEL_COUNT):
                x = min(run_start, width - _PIXEL_COUNT)
                sums = _load_bias(bias, block * block_size)
                for dy in range(kernel_size):
                    offset = (
                        (y * stride + dy + border) * source.shape[1] + x * stride + border
                    ) * input_count
                    row_offset = (block * kernel_size + dy) * taps_per_row * block_size
                    for n in range(taps_per_row):
                        weight_offset = row_offset + n * block_size
                        sums = _add_tap(sums, source, offset + n, pixel_stride, weights, weight_offset)
                target_offset = ((y + 1) * (width + 2) + x + 1) * output_count + block * block_size
                _store_outputs(sums, lower_bound, target, target_offset, output_count)


@compile_kernel
def add_upsampled(coarse: Float32Array, fine: Float32Array) -> None:
    """Add each pixel of `coarse` to the corresponding 2 × 2 pixels of `fine`."""
    for y in range(fine.shape[0] - 2):
        for x in range(fine.shape[1] - 2):
            for channel in range(fine.shape[2]):
                fine[y + 1, x + 1, channel] += coarse[y // 2 + 1, x // 2 + 1, channel]


@compile_kernel
def pack_inputs(
    maps: Float32Array, coarse_map: Float32Array, conditions: Float32Array, packed: Float32Array
) -> None:
    """Write each 2 × 2 block of `maps` to four channels, then append `coarse_map` and `conditions`.

    Beyond the edges of the maps, their last row and column are repeated.
    """
    map_count, height, width = maps.shape
    for y in range(packed.shape[0] - 2):
        top, bottom = min(2 * y, height - 1), min(2 * y + 1, height - 1)
        for x in range(packed.shape[1] - 2):
            left, right = min(2 * x, width - 1), min(2 * x + 1, width - 1)
            for n in range(map_count):
                packed[y + 1, x + 1, 4 * n] = maps[n, top, left]
                packed[y + 1, x + 1, 4 * n + 1] = maps[n, top, right]
                packed[y + 1, x + 1, 4 * n + 2] = maps[n, bottom, left]
                packed[y + 1, x + 1, 4 * n + 3] = maps[n, bottom, right]
            packed[y + 1, x + 1, 4 * map_count] = coarse_map[top // 2, left // 2]
            for n in range(conditions.size):
                packed[y + 1, x + 1, 4 * map_count + 1 + n] = conditions[n]


@compile_kernel
def apply_gates(maps: Float32Array, gated_count: int, gates: Float32Array, result: Float32Array) -> None:
    """Write the gated sum of ``maps[:gated_count]``, plus an offset, to `result`.

    `gates` has half the resolution, with four channels for each map and then four for the offset.
    """
    for y in range(result.shape[0]):
        for x in range(result.shape[1]):
            result[y, x] = gates[y // 2 + 1, x // 2 + 1, 4 * gated_count + y % 2 * 2 + x % 2]
        for n in range(gated_count):
            for x in range(result.shape[1]):
                result[y, x] += gates[y // 2 + 1, x // 2 + 1, 4 * n + y % 2 * 2 + x % 2] * maps[n, y, x]
