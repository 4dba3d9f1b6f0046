"""Denoising of what the long-range model does not predict: motion, and events too brief to be a component.

With x the counts, L the prediction, w its weight and V(·) the noise variance, the short-range denoiser gets

    y = P + (x − L)·g,    P = L + w·(smooth(L) − L),    g = √(V(P) / V(L))

which has the noise of the carrier P, an image that lacks the predicted detail. The result is L plus the
significant part of (denoised y − P) / g. For w = 0, y is x and the result is the short-range denoiser's.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lowlight.core.progress import ExecutionContext
from lowlight.core.types import Float32Array
from lowlight.denoising.movie.model import Prediction, compute_noise_variance
from lowlight.denoising.movie.segment import mask_impossible_counts
from lowlight.denoising.movie.single_frame_events import compute_event_weights, refine_events
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import Method, Tile

# The carrier's Gaussian sigmas in pixels and frames. The short-range denoiser must restore it without error:
# 3 pixels lost 1.3 dB on a textured scene, and steps in time lost 0.5 dB.
_CARRIER_SIGMA, _CARRIER_DEPTH_SIGMA = 6.0, 2.5
# Variances below this are not scaled up as if they were Gaussian, so one photon stays under 2 sigmas.
_MIN_SCALED_VARIANCE = 0.3
# An event's own shot noise is added to both variances of g, which would otherwise imprint the static detail
# on it. It is the residual, smoothed over `_EVENT_SIGMA` pixels, above three sigmas of that average.
_EVENT_SIGMA, _EVENT_THRESHOLD, _EVENT_VARIANCE_FACTOR = 1.5, 0.57, 4.0
# Half of the denoised residual is kept where its RMS over a Gaussian of `_ENERGY_SIGMA` pixels is
# `_GATE_SIGMAS`. Under that it is mostly noise that the filters left; more begins to erode faint flashes.
_ENERGY_SIGMA, _GATE_SIGMAS = 2.0, 0.16
# What the gate removes is added back over this Gaussian sigma in pixels, which keeps each frame's flux.
_FLUX_SIGMA = 12.0
# Factors on the model's error variance, and on the short-range denoiser's where the gate removes its result.
# With them, 63 to 73 % of errors were within one sigma on still, active, bleaching and drifting scenes.
_MODEL_ERROR_FACTOR, _REMOVED_ERROR_FACTOR = 0.8, 0.05


@dataclass(frozen=True, eq=False)
class ResidualDenoiser(Method):
    """Restores the one tile that `prediction` covers, with `denoiser` as the short-range method."""

    denoiser: Method
    prediction: Prediction

    def restore_tile(self, tile: Tile, context: ExecutionContext) -> Float32Array:
        return self._restore_outputs(tile, context, with_std=False)[0]

    def restore_tile_with_std(
        self, tile: Tile, context: ExecutionContext
    ) -> tuple[Float32Array, Float32Array]:
        counts, std = self._restore_outputs(tile, context, with_std=True)
        return counts, std

    def _restore_outputs(self, tile: Tile, context: ExecutionContext, with_std: bool) -> list[Float32Array]:
        valid_tile, impossible_mask = mask_impossible_counts(tile)
        device_tile = valid_tile.to_device(context.device)
        backend, xp = device_tile.backend, device_tile.backend.array_namespace
        smooth = partial(apply_gaussian_filter, backend=backend)
        compute_variance = partial(
            compute_noise_variance, tile, read_variance=device_tile.read_variance, backend=backend
        )
        predicted, weight = self.prediction.counts, self.prediction.weight
        variance = compute_variance(predicted)
        carrier = predicted + weight * (
            smooth(predicted, _CARRIER_SIGMA, _CARRIER_DEPTH_SIGMA * tile.is_movie) - predicted
        )
        carrier_variance = compute_variance(carrier)
        min_variance = xp.clip(carrier_variance, max=_MIN_SCALED_VARIANCE)
        deviation, event_variance = device_tile.counts - predicted, 0.0
        level = smooth(xp.where(xp.isnan(deviation), 0.0, deviation), _EVENT_SIGMA)
        event_weights = compute_event_weights(device_tile, level, variance, weight) if tile.is_movie else {}
        if tile.has_shot_noise:
            event_variance = _EVENT_VARIANCE_FACTOR * xp.clip(
                level - _EVENT_THRESHOLD * xp.sqrt(variance), min=0
            )
        gain = xp.sqrt(
            (carrier_variance + event_variance) / (xp.maximum(variance, min_variance) + event_variance)
        )
        counts = backend.to_numpy(carrier + deviation * gain)
        residual_tile = replace(tile, counts=np.ascontiguousarray(counts))
        outputs = (
            self.denoiser.restore_tile_with_std(residual_tile, context)
            if with_std
            else (self.denoiser.restore_tile(residual_tile, context),)
        )
        refine_events(
            residual_tile, outputs[0], event_weights, self.denoiser, context.with_progress_range(1, 1)
        )

        # Only the output planes are complete, and no later step couples planes.
        planes = tile.output_slices[0]
        predicted, weight, variance, gain = predicted[planes], weight[planes], variance[planes], gain[planes]
        residual = (backend.from_numpy(outputs[0][planes]) - carrier[planes]) / gain
        energy = smooth(residual * residual / variance, _ENERGY_SIGMA) / (_GATE_SIGMAS * tile.strength) ** 2
        removed_fraction = weight / (1 + energy * energy)
        removed = removed_fraction * residual
        result = predicted + residual - removed + weight * smooth(removed, _FLUX_SIGMA)
        outputs[0][planes] = backend.to_numpy(result)
        if with_std:
            assert self.prediction.error_variance is not None
            short_range_variance = (backend.from_numpy(outputs[-1][planes]) / gain) ** 2
            error_variance = (1 - removed_fraction * (1 - _REMOVED_ERROR_FACTOR)) * short_range_variance
            error_variance += _MODEL_ERROR_FACTOR * weight * self.prediction.error_variance[planes]
            outputs[-1][planes] = backend.to_numpy(xp.sqrt(error_variance))
        if impossible_mask is not None:
            np.copyto(outputs[0], tile.counts, where=impossible_mask)
        return list(outputs)
