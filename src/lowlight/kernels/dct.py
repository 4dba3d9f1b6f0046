"""Orthonormal DCT and Haar transforms of short sequences of vectors, unrolled into kernels."""

import math
from collections.abc import Sequence
from functools import reduce

from lowlight.kernels.simd import Vector


def _sum_weighted(values: Sequence[Vector], weights: Sequence[float]) -> Vector:
    return reduce(Vector.__add__, (value * weight for value, weight in zip(values, weights, strict=True)))


def _evaluate_basis(frequency: int, position: int, size: int) -> float:
    return math.cos(math.pi * frequency * (2 * position + 1) / (2 * size))


def apply_dct(values: Sequence[Vector], scale: float | None = None) -> list[Vector]:
    """Compute the DCT-II of a power-of-two number of `values`.

    The sums of symmetric pairs give the even coefficients, and their differences give the odd ones.
    """
    size, half_size = len(values), len(values) // 2
    scale = scale or math.sqrt(2 / size)
    if size == 1:
        return [values[0] * (scale / math.sqrt(2))]
    even = apply_dct([values[n] + values[-1 - n] for n in range(half_size)], scale)
    differences = [values[n] - values[-1 - n] for n in range(half_size)]
    odd = [
        _sum_weighted(differences, [scale * _evaluate_basis(k, n, size) for n in range(half_size)])
        for k in range(1, size, 2)
    ]
    return [coefficient for pair in zip(even, odd, strict=True) for coefficient in pair]


def apply_inverse_dct(coefficients: Sequence[Vector], scale: float | None = None) -> list[Vector]:
    """Invert `apply_dct`."""
    size, half_size = len(coefficients), len(coefficients) // 2
    scale = scale or math.sqrt(2 / size)
    if size == 1:
        return [coefficients[0] * (scale / math.sqrt(2))]
    even = apply_inverse_dct(coefficients[::2], scale)
    odd = [
        _sum_weighted(coefficients[1::2], [scale * _evaluate_basis(k, n, size) for k in range(1, size, 2)])
        for n in range(half_size)
    ]
    first_half = [even[n] + odd[n] for n in range(half_size)]
    return first_half + [even[n] - odd[n] for n in reversed(range(half_size))]


def apply_haar(values: Sequence[Vector]) -> list[Vector]:
    """Compute the Haar transform of `values`, with the coarsest coefficient first."""
    details: list[Vector] = []
    scale = 1.0
    while len(values) > 1:
        scale /= math.sqrt(2)
        pairs = list(zip(values[::2], values[1::2], strict=True))
        details = [(a - b) * scale for a, b in pairs] + details
        values = [a + b for a, b in pairs]
    return [values[0] * scale, *details]


def apply_inverse_haar(coefficients: Sequence[Vector]) -> list[Vector]:
    """Invert `apply_haar`."""
    scale = 1 / math.sqrt(len(coefficients))
    values = [coefficients[0] * scale]
    while len(values) < len(coefficients):
        details = [coefficient * scale for coefficient in coefficients[len(values) : 2 * len(values)]]
        values = [value for a, b in zip(values, details, strict=True) for value in (a + b, a - b)]
        scale *= math.sqrt(2)
    return values
