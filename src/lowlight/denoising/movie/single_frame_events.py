"""Refinement of events that last one frame.

Patches that span several frames average such an event with frames that lack it, which distorts it and removes
some of its flux. So its frame is also denoised as a plane, and the two estimates are averaged.
"""

import math
from dataclasses import replace

import numpy as np

from lowlight.core.progress import ExecutionContext
from lowlight.core.slices import FULL_SLICES
from lowlight.core.types import Float32Array
from lowlight.networks.unet import TOTAL_STRIDE
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import Method, Tile

# An event's level exceeds this multiple of its level in both adjacent frames by one pixel's noise sigma,
# which is 5 sigmas of the level. Its weight is 1 from twice that excess.
_NEIGHBOUR_FACTOR = 2.0
# Weights are removed where their average over this Gaussian sigma in pixels is under this value, as it is at
# a peak of the noise. They are kept whole from twice that value.
_SUPPORT_SIGMA, _MIN_SUPPORT = 1.5, 0.15
# The plane estimate's share. On flashes of 25 to 500 photons, 0.5 gained 0.2 to 0.5 dB, and 0.75 less.
_PLANE_FRACTION = 0.5
# What both estimates removed is added back over this Gaussian sigma in pixels; 0.8 and 1.2 gained less.
_FLUX_SIGMA = 2.0
# The pixels around a frame's events that are denoised with them.
_MARGIN = 2 * TOTAL_STRIDE


def compute_event_weights(
    tile: Tile, level: Float32Array, variance: Float32Array, model_weight: Float32Array
) -> dict[int, Float32Array]:
    """Find the one-frame events in the output frames of the movie `tile`.

    Parameters
    ----------
    tile : Tile
        Supplies the back end and the noise's correlation.
    level, variance, model_weight : array, of the tile's shape, on its device
        The laterally smoothed counts less the long-range model, the noise variance, and the model's weight.

    Returns
    -------
    dict
        For the index of each frame with an event, a host array (1, rows, columns) of weights from 0 to 1.
    """
    backend, xp = tile.backend, tile.backend.array_namespace
    frames, last_index = range(len(level))[tile.output_slices[0]], len(level) - 1
    # Smoothing reduces correlated noise less; the sum of its autocorrelation bounds the ratio of variances.
    threshold = tile.strength * math.sqrt(max(float(tile.correlation.autocorrelation(3).sum()), 1))
    output = slice(frames.start, frames.stop)
    is_candidate = level[output] * xp.abs(level[output]) > threshold**2 * variance[output]
    weights = {}
    for offset in np.flatnonzero(backend.to_numpy(xp.any(is_candidate, axis=(1, 2)))).tolist():
        index = frames[offset]
        neighbour_level = xp.maximum(level[abs(index - 1)], level[last_index - abs(last_index - index - 1)])
        excess = level[index, None] - _NEIGHBOUR_FACTOR * xp.clip(neighbour_level, min=0)
        weight = xp.clip(excess / (threshold * xp.sqrt(variance[index])) - 1, 0, 1)
        if xp.any(weight > _MIN_SUPPORT):
            support = apply_gaussian_filter(weight, _SUPPORT_SIGMA, backend=backend)
            weight *= xp.clip(support / _MIN_SUPPORT - 1, 0, 1)
            # Where the model is hardly used, the result is the short-range denoiser's alone.
            weight *= xp.clip(2 * model_weight[index] - 1, min=0)
            if xp.any(weight > 0):
                weights[index] = backend.to_numpy(weight)
    return weights


def refine_events(
    tile: Tile, result: Float32Array, weights: dict[int, Float32Array], denoiser: Method,
    context: ExecutionContext,
) -> None:  # fmt: skip
    """Refine `result`, the denoised host `tile`, in place, at the `weights` of `compute_event_weights`."""
    for index, weight in weights.items():
        _, rows, columns = map(_expand_indices, np.nonzero(weight))
        window = (slice(index, index + 1), rows, columns)
        read_variance = tile.read_variance
        if np.ndim(read_variance):
            read_variance = np.ascontiguousarray(np.broadcast_to(read_variance, result.shape)[window])
        plane = replace(
            tile, counts=np.ascontiguousarray(tile.counts[window]), read_variance=read_variance,
            padding_mask=None, background=None, is_movie=False, output_slices=FULL_SLICES,
        )  # fmt: skip
        change = _PLANE_FRACTION * (denoiser.restore_tile(plane, context) - result[window])
        change += apply_gaussian_filter(np.nan_to_num(plane.counts - result[window] - change), _FLUX_SIGMA)
        result[window] += weight[:, rows, columns] * change


def _expand_indices(indices: np.ndarray) -> slice:
    """Return a slice that covers `indices` and `_MARGIN`, and is aligned to the network's stride."""
    start, stop = (int(index) // TOTAL_STRIDE * TOTAL_STRIDE for index in (indices.min(), indices.max()))
    return slice(max(start - _MARGIN, 0), stop + TOTAL_STRIDE + _MARGIN)
