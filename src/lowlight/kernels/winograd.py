"""A 3 × 3 layer by Winograd's minimal filtering F(4 × 4, 3 × 3) (Lavin and Gray 2016).

For each 6 × 6 input tile d and filter g, the 4 × 4 output tile is Aᵀ[(G·g·Gᵀ) ⊙ (Bᵀ·d·B)]A. Summed over the
input channels, the 36 products are 36 matrix products, with a quarter of the direct form's multiplications.
Feature maps have the layout of `lowlight.kernels.convolution_layer`.
"""

from collections.abc import Sequence

import numpy as np

from lowlight.core.types import Float32Array, FloatArray
from lowlight.kernels.jit import compile_kernel
from lowlight.kernels.simd import (
    CACHE_LINE_BYTES,
    HAS_AVX512,
    LANE_COUNT,
    Index,
    Pointer,
    Vector,
    make_vector_repeater,
    trace_intrinsic,
)

TILE_SIZE = 4
"""The side of an output tile. Tiles start at its multiples, so a range of rows that does wastes no work."""
_INPUT_SIZE = TILE_SIZE + 2
_POINT_COUNT = _INPUT_SIZE**2
# The tiles, and the output vectors per tile, that are accumulated together: as many as fit in registers.
_RUN_TILE_COUNT, VECTOR_COUNT = (6, 2) if HAS_AVX512 else (6, 1)
_SUM_COUNT, _BLOCK_SIZE = _RUN_TILE_COUNT * VECTOR_COUNT, VECTOR_COUNT * LANE_COUNT
# Tiles per batch: enough to amortise reading the weights, and few enough to stay in the L2 cache.
_BATCH_TILE_COUNT = 4 * _RUN_TILE_COUNT
_FILTER_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


def transform_weights(weights: FloatArray) -> FloatArray:
    """Return G·g·Gᵀ, of shape (6, 6, input, output), for `weights` of shape (3, 3, input, output)."""
    columns = np.tensordot(_FILTER_TRANSFORM, weights, (1, 1))
    return np.tensordot(_FILTER_TRANSFORM, columns, (1, 1))


def _apply_input_transform(d: Sequence[Vector]) -> list[Vector]:
    """Return Bᵀd."""
    a, b, c, e = d[4] + d[2] * -4, d[3] + d[1] * -4, d[4] - d[2], d[3] - d[1]
    return [c + (d[0] - d[2]) * 4, a + b, a - b, c + e * 2, c + e * -2, d[5] - d[3] + e * -4]


def _apply_output_transform(m: Sequence[Vector]) -> list[Vector]:
    """Return Aᵀm."""
    a, b, c, e = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + a + c, b + e * 2, a + c * 4, b + e * 8 + m[5]]


@trace_intrinsic
def _transform_input_row(
    source: Pointer, offset: Index, column_offsets: Pointer, buffer: Pointer, buffer_offset: Index
) -> None:
    pixels = [(source + offset).load(column_offsets.load_index(n)) for n in range(_INPUT_SIZE)]
    for n, vector in enumerate(_apply_input_transform(pixels)):
        (buffer + buffer_offset).store(LANE_COUNT * n, vector)


@trace_intrinsic
def _transform_input_column(buffer: Pointer, offset: Index, target_offset: Index, stride: Index) -> None:
    column = [(buffer + offset).load(LANE_COUNT * _INPUT_SIZE * n) for n in range(_INPUT_SIZE)]
    for n, vector in enumerate(_apply_input_transform(column)):
        (buffer + target_offset).store(stride * n, vector)


_initialise_sums = make_vector_repeater(_SUM_COUNT)


@trace_intrinsic(vector_count=_SUM_COUNT)
def _add_products(
    sums: tuple[Vector, ...], buffer: Pointer, offset: Index, weights: Pointer, weight_offset: Index
) -> tuple[Vector, ...]:
    """Add the products of one input channel of a run of tiles with a block of weights."""
    taps = [(weights + weight_offset).load(LANE_COUNT * n) for n in range(VECTOR_COUNT)]
    inputs = [(buffer + offset).load_broadcast(LANE_COUNT * tile) for tile in range(_RUN_TILE_COUNT)]
    return tuple(total + inputs[n // VECTOR_COUNT] * taps[n % VECTOR_COUNT] for n, total in enumerate(sums))


@trace_intrinsic
def _store_products(sums: tuple[Vector, ...], buffer: Pointer, offset: Index) -> None:
    for n, total in enumerate(sums):
        (buffer + offset).store(_POINT_COUNT * LANE_COUNT * n, total)


@trace_intrinsic
def _transform_output_column(buffer: Pointer, offset: Index) -> None:
    column = [(buffer + offset).load(LANE_COUNT * _INPUT_SIZE * n) for n in range(_INPUT_SIZE)]
    for n, vector in enumerate(_apply_output_transform(column)):
        (buffer + offset).store(LANE_COUNT * _INPUT_SIZE * n, vector)


@trace_intrinsic
def _transform_output_row(
    buffer: Pointer, offset: Index, bias: Pointer, channel: Index, lower_bound: Vector,
    target: Pointer, target_offset: Index, column_offsets: Pointer,
) -> None:  # fmt: skip
    """Store four pixels, from right to left: those beyond the map's width share its last column's offset."""
    row = _apply_output_transform([(buffer + offset).load(LANE_COUNT * n) for n in range(_INPUT_SIZE)])
    for n in reversed(range(TILE_SIZE)):
        pixel = (row[n] + bias.load(channel)).maximum(lower_bound)
        (target + target_offset).store(column_offsets.load_index(n), pixel)


@compile_kernel
def convolve_tiles(
    source: Float32Array, weights: Float32Array, bias: Float32Array, lower_bound: float,
    target: Float32Array, row_start: int, row_stop: int,
) -> None:  # fmt: skip
    """Compute a range of output rows, for a `source` of at least 16 channels.

    `weights` holds, for each block of output channels, the array (36 points, input channels, block).
    """
    height, width, input_count = source.shape[0] - 2, source.shape[1] - 2, source.shape[2]
    output_count, tiles_per_row = target.shape[2], (width + TILE_SIZE - 1) // TILE_SIZE
    # The transformed inputs have the axes (point, vector of channels, tile, lane). One more vector per point
    # keeps the points of a tile from mapping to one cache set.
    vector_count, vector_stride = (input_count + LANE_COUNT - 1) // LANE_COUNT, _BATCH_TILE_COUNT * LANE_COUNT
    point_stride, tile_stride = vector_count * vector_stride + LANE_COUNT, _POINT_COUNT * _BLOCK_SIZE
    buffer = np.zeros(_POINT_COUNT * point_stride + (_BATCH_TILE_COUNT + 1) * tile_stride, np.float32)
    inputs = int(CACHE_LINE_BYTES - np.int64(buffer.ctypes.data) % CACHE_LINE_BYTES) % CACHE_LINE_BYTES // 4
    products, column_offsets = inputs + _POINT_COUNT * point_stride, np.empty(_INPUT_SIZE, np.int64)
    last_channel = input_count - LANE_COUNT  # the last vector overlaps the previous one, to stay in bounds
    tile_stop = (row_stop + TILE_SIZE - 1) // TILE_SIZE * tiles_per_row if row_stop > row_start else 0
    for batch_start in range(row_start // TILE_SIZE * tiles_per_row, tile_stop, _BATCH_TILE_COUNT):
        tile_count = min(_BATCH_TILE_COUNT, tile_stop - batch_start)
        for tile in range(tile_count):
            tile_row, tile_column = divmod(batch_start + tile, tiles_per_row)
            for n in range(_INPUT_SIZE):
                column_offsets[n] = min(tile_column * TILE_SIZE + n, width + 1) * input_count
            for vector in range(vector_count):
                for n in range(_INPUT_SIZE):
                    offset = min(tile_row * TILE_SIZE + n, height + 1) * (width + 2) * input_count
                    offset += min(vector * LANE_COUNT, last_channel)
                    row_offset = products + n * _INPUT_SIZE * LANE_COUNT
                    _transform_input_row(source, offset, column_offsets, buffer, row_offset)
                for n in range(_INPUT_SIZE):
                    offset = inputs + n * point_stride + vector * vector_stride + tile * LANE_COUNT
                    stride = _INPUT_SIZE * point_stride
                    _transform_input_column(buffer, products + n * LANE_COUNT, offset, stride)
        for block in range(len(weights)):
            for point in range(_POINT_COUNT):
                for tile in range(0, tile_count, _RUN_TILE_COUNT):
                    sums = _initialise_sums(0.0)
                    for vector in range(vector_count):
                        channel = min(vector * LANE_COUNT, last_channel)
                        offset = inputs + point * point_stride + vector * vector_stride + tile * LANE_COUNT
                        weight_offset = ((block * _POINT_COUNT + point) * input_count + channel) * _BLOCK_SIZE
                        for n in range(vector * LANE_COUNT - channel, LANE_COUNT):
                            sums = _add_products(
                                sums, buffer, offset + n, weights, weight_offset + n * _BLOCK_SIZE
                            )
                    _store_products(sums, buffer, products + tile * tile_stride + point * LANE_COUNT)
            for tile in range(tile_count):
                tile_row, tile_column = divmod(batch_start + tile, tiles_per_row)
                top = tile_row * TILE_SIZE
                for n in range(TILE_SIZE):
                    column_offsets[n] = min(tile_column * TILE_SIZE + n + 1, width) * output_count
                for vector in range(VECTOR_COUNT):
                    offset = products + tile * tile_stride + vector * _POINT_COUNT * LANE_COUNT
                    channel = block * _BLOCK_SIZE + vector * LANE_COUNT
                    for n in range(_INPUT_SIZE):
                        _transform_output_column(buffer, offset + n * LANE_COUNT)
                    for y in range(max(top, row_start), min(top + TILE_SIZE, row_stop)):
                        _transform_output_row(
                            buffer, offset + (y - top) * _INPUT_SIZE * LANE_COUNT, bias, channel, lower_bound,
                            target, (y + 1) * (width + 2) * output_count + channel, column_offsets,
                        )  # fmt: skip
