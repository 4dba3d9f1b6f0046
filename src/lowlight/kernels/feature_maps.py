"""Kernels on slabs of feature maps, of shape (planes, rows + 2, columns + 2, channels) with a zero border."""

from lowlight.core.types import Float32Array
from lowlight.kernels.jit import compile_kernel


@compile_kernel
def unshuffle_map(values: Float32Array, first_channel: int, features: Float32Array) -> None:
    """Write each 2 × 2 block of `values`, of shape (planes, rows, columns), to four channels."""
    for z in range(values.shape[0]):
        for y in range(values.shape[1]):
            source, target, channel = values[z, y], features[z, y // 2 + 1], first_channel + y % 2 * 2
            for x in range(values.shape[2]):
                target[(x >> 1) + 1, channel + (x & 1)] = source[x]


@compile_kernel
def shuffle_maps(features: Float32Array, maps: Float32Array) -> None:
    """Write every four channels to the 2 × 2 blocks of one of `maps`, shape (maps, planes, rows, columns)."""
    for z in range(maps.shape[1]):
        for y in range(maps.shape[2]):
            source = features[z, y // 2 + 1]
            for n in range(maps.shape[0]):
                target, channel = maps[n, z, y], 4 * n + y % 2 * 2
                for x in range(maps.shape[3]):
                    target[x] = source[(x >> 1) + 1, channel + (x & 1)]


@compile_kernel
def mix_rows(
    before: Float32Array, centre: Float32Array, after: Float32Array, taps: Float32Array, result: Float32Array
) -> None:
    """Write the sum of three planes, of shape (rows, row size), weighted by `taps` of shape (3, row size)."""
    first, second, third = taps[0], taps[1], taps[2]
    for y in range(len(result)):
        row_before, row, row_after, target = before[y], centre[y], after[y], result[y]
        for n in range(len(target)):
            target[n] = first[n] * row_before[n] + second[n] * row[n] + third[n] * row_after[n]
