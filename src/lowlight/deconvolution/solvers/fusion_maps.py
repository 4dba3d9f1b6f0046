"""What the deconvolution's network is given, and how its outputs become an estimate.

The network is trained on exactly these maps. None depends on the level or the scale of the scene.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lowlight.backends import Backend
from lowlight.core.types import BoolArray, Float32Array
from lowlight.operators.filters import apply_gaussian_filter

# The transfer function is sampled at these frequencies, in cycles per pixel, and (Z, Y, X) directions.
_FREQUENCIES = np.array([0.025, 0.05, 0.09, 0.15, 0.25, 0.4])
_DIRECTIONS = np.array(
    [(0, 1, 0), (0, 0, 1), (0, 0.707, 0.707), (0, 0.707, -0.707), (1, 0, 0), (0.707, 0.5, 0.5)]
)


def describe_psf(psf: Float32Array) -> Float32Array:
    """Return the networks' 39 conditions for a host `psf` of shape (depth, rows, columns) with unit sum."""
    frequencies = (_DIRECTIONS[:, None] * _FREQUENCIES[:, None]).reshape(-1, 3)
    z, y, x = (
        np.exp(-2j * np.pi * np.outer(np.arange(size), axis_frequencies))
        for size, axis_frequencies in zip(psf.shape, frequencies.T, strict=True)
    )
    modulation = np.abs((((psf @ x) * y).sum(1) * z).sum(0))
    concentration = np.log([np.square(psf, dtype=float).sum(), psf.max(), psf.sum((1, 2)).max()])
    return np.concatenate([2 * np.sqrt(modulation) - 1, concentration / 3 + 1]).astype(np.float32)


class Iterates(NamedTuple):
    """The candidates and references of a tile or a slab. All have one shape, and are in photoelectrons."""

    start: Float32Array
    """The back-projection of the denoised counts."""
    early: Float32Array
    middle: Float32Array
    late: Float32Array
    alternative: Float32Array
    """For planes, the result above a high floor, which cannot ring. For a volume, `late` smoothed."""
    alternative_change: Float32Array
    """What would sharpen `alternative` further."""
    residual: Float32Array
    """The back-projection of what the denoiser removed, scaled to the variance of a pixel's noise."""
    sigma: Float32Array
    """The noise sigma at the smoothed data."""
    envelope: Float32Array
    """A smooth lower envelope of the data, which bright sources do not raise."""
    envelope_sigma: Float32Array
    observed_mask: BoolArray


type Decoder = Callable[[Sequence[Float32Array]], tuple[Float32Array, Float32Array]]
"""Converts the network's output maps to the estimate and its expected RMS error."""


def encode_iterates(
    iterates: Iterates, shot_gain: float | Float32Array, backend: Backend
) -> tuple[list[Float32Array], Decoder]:
    """Return the network's input maps for a slab, and the decoder of its outputs.

    `shot_gain` is 1 with shot noise, and 0 without.
    """
    xp = backend.array_namespace
    (
        start,
        early,
        middle,
        late,
        alternative,
        alternative_change,
        residual,
        sigma,
        envelope,
        envelope_sigma,
        _,
    ) = iterates

    def compress(values: Float32Array) -> Float32Array:
        """Return asinh(`values`), from functions that NumPy vectorises on every CPU."""
        result: Float32Array = xp.copysign(xp.log(xp.abs(values) + xp.sqrt(values * values + 1)), values)
        return result

    def remove_smooth_part(values: Float32Array, width: float) -> Float32Array:
        return values - apply_gaussian_filter(values, width, backend=backend)

    scale = xp.sqrt(sigma * sigma + apply_gaussian_filter((late - start) ** 2, 2.0, backend=backend))
    inverse_scale = 2 / scale
    steps = (late - middle, middle - early, early - start)
    fine_detail, switch = remove_smooth_part(middle, 1.0), alternative - middle
    details = (*steps, remove_smooth_part(start, 2.5), switch, alternative_change)
    maps = [
        *(compress(detail * inverse_scale) for detail in details),
        *(0.4 * compress((values - envelope) / envelope_sigma) for values in (late, start)),
        0.7 * xp.log(scale / sigma),
        2 * shot_gain / (1 + sigma),
        # Observed pixels, missing ones, and the zeros with which the network pads the maps all differ.
        iterates.observed_mask * xp.ones_like(sigma) - 0.25,
        xp.clip(0.5 * residual / sigma, -3, 3),
    ]

    def decode_outputs(outputs: Sequence[Float32Array]) -> tuple[Float32Array, Float32Array]:
        *step_gates, detail_gate, change_gate, switch_logit, offset, log_std = outputs
        change = detail_gate * fine_detail
        for gate, step in zip(step_gates, steps, strict=True):
            change = change + gate * step
        weight = 1 / (1 + xp.exp(xp.clip(-3 * switch_logit, -30, 30)))
        change = change + weight * (switch + change_gate * alternative_change - change)
        return middle + change + 0.5 * offset * scale, scale * xp.exp(xp.clip(2 * log_std - 0.7, -12, 6))

    return maps, decode_outputs
