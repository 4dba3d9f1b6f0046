"""Smooth lower envelopes of planes, computed on a coarse grid."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lowlight.backends import Backend
from lowlight.core.types import Float32Array
from lowlight.operators.filters import apply_gaussian_filter

_CELL_SIDE = 4


def compute_lower_envelopes(
    block: Float32Array, backend: Backend, needs_opening: bool
) -> tuple[Float32Array, Float32Array | None]:
    """Return two smooth surfaces below each plane of `block`, an array of shape (..., rows, columns).

    The first is the minimum over 36 pixels, which is wider than the wings of a star. The second, if
    `needs_opening`, is the morphological opening over 20 pixels, which follows everything that is wider.
    """
    xp, (rows, columns) = backend.array_namespace, block.shape[-2:]
    padded = backend.pad_symmetric(block, [(0, 0), (0, -rows % _CELL_SIDE), (0, -columns % _CELL_SIDE)])
    row_sums: Any = sum(padded[..., n::_CELL_SIDE, :] for n in range(_CELL_SIDE))
    cells: Any = sum(row_sums[..., n::_CELL_SIDE] for n in range(_CELL_SIDE)) / _CELL_SIDE**2

    def reduce_windows(
        values: Float32Array, combine: Callable[[Float32Array, Float32Array], Float32Array]
    ) -> Float32Array:
        """Reduce windows of 5 × 5 cells. Each pass widens them by its step."""
        values = backend.pad_symmetric(values, [(0, 0), (2, 2), (2, 2)])
        for step in (1, 2, 1):
            values = combine(values[..., step:, :], values[..., :-step, :])
            values = combine(values[..., step:], values[..., :-step])
        return values

    def interpolate_cells(values: Float32Array, sigma: float) -> Float32Array:
        values = apply_gaussian_filter(values, sigma, backend=backend)
        shape = (*values.shape[:-1], _CELL_SIDE, values.shape[-1], _CELL_SIDE)
        repeated = xp.broadcast_to(values[..., None, :, None], shape).reshape(padded.shape)
        taps = np.array([1, 2, 2, 2, 1]) / 8  # turns the repetition into linear interpolation
        return backend.apply_separable_filter(repeated[..., :rows, :columns], [(1,), taps, taps])

    minima = reduce_windows(cells, xp.minimum)
    opening = interpolate_cells(reduce_windows(minima, xp.maximum), 1.0) if needs_opening else None
    return interpolate_cells(reduce_windows(minima, xp.minimum), 2.5), opening
