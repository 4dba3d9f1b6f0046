"""The temporal mean of a segment, denoised as one plane or volume of the summed counts."""

from dataclasses import dataclass, replace

import numpy as np

from lowlight.core.progress import ExecutionContext
from lowlight.core.slices import FULL_SLICES
from lowlight.core.types import Float32Array
from lowlight.denoising.movie.segment import Segment
from lowlight.restoration import Method

# The weight of frames that belong to a neighbouring segment. At 1 they count twice in the average over the
# whole result; at 0 they are not used.
_MARGIN_WEIGHT = 0.4
# An average over several segments reduces the noise of their means, but not the denoiser's bias. This factor
# on its strength gains 0.3 dB in the average of three segments, and costs 0.15 dB in single frames.
_MEAN_STRENGTH = 0.82
# The mean gets a variance map if a pixel was observed in less than this fraction of the frames.
_MIN_UNIFORM_COVERAGE = 0.8


@dataclass(frozen=True, eq=False)
class TemporalMean:
    """A weighted mean over time, in host memory. Images are (depth, rows, columns), in counts."""

    frame_weights: Float32Array
    """Shape (time points,), with a sum of 1."""
    raw: Float32Array
    """The mean of the observed frames; equal to `denoised` where there is none."""
    denoised: Float32Array
    error_variance: Float32Array | None


def estimate_temporal_mean(
    segment: Segment, core: slice, denoiser: Method, context: ExecutionContext, with_std: bool
) -> TemporalMean:
    """Average `segment` with full weight on the time points `core`, and restore the mean with `denoiser`."""
    weights = np.full(len(segment.counts), _MARGIN_WEIGHT, np.float32)
    weights[core] = 1
    weights /= weights.sum()
    is_partial = core.stop - core.start < len(weights)
    raw, coverage = _compute_weighted_mean(segment, weights)
    # The mean times this effective number of frames has the variance of counts.
    frame_count = 1 / float(weights @ weights)
    read_variance = segment.read_variance[0]
    if len(segment.read_variance) > 1:
        read_variance = np.tensordot(weights * weights * frame_count, segment.read_variance, 1)
    if ((coverage > 0) & (coverage < _MIN_UNIFORM_COVERAGE)).any():
        variance = np.fmax(raw + read_variance, 0) if segment.tile.has_shot_noise else read_variance
        read_variance = read_variance + variance * (1 / np.maximum(coverage, 1 / frame_count) - 1)
    read_variance = read_variance * frame_count
    tile = replace(
        segment.tile,
        counts=raw * frame_count,
        read_variance=read_variance if read_variance.size > 1 else read_variance.item(),
        saturation=segment.tile.saturation * frame_count,
        strength=segment.tile.strength * (_MEAN_STRENGTH if is_partial else 1),
        padding_mask=None,
        background=None,
        is_movie=False,
        output_slices=FULL_SLICES,
    )
    error_variance = None
    if with_std:
        total, std = denoiser.restore_tile_with_std(tile, context)
        error_variance = np.square(std / frame_count)
    else:
        total = denoiser.restore_tile(tile, context)
    denoised = total / frame_count
    return TemporalMean(weights, np.where(np.isnan(raw), denoised, raw), denoised, error_variance)


def _compute_weighted_mean(segment: Segment, weights: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Return each voxel's mean over its observed frames, or NaN, and the sum of those frames' `weights`."""
    backend, xp = segment.backend, segment.backend.array_namespace
    device_weights = backend.from_numpy(weights)

    def average_frames(values: Float32Array) -> Float32Array:
        means = device_weights @ xp.reshape(values, (len(weights), -1))
        return backend.to_numpy(xp.reshape(means, values.shape[1:]))

    mean = average_frames(segment.counts)
    coverage = np.ones_like(mean)
    for z in np.flatnonzero(np.isnan(mean).any(axis=(1, 2))).tolist():
        plane = segment.counts[:, z]
        coverage[z] = average_frames(xp.asarray(~xp.isnan(plane), dtype=xp.float32))
        with np.errstate(invalid="ignore"):
            mean[z] = average_frames(xp.where(xp.isnan(plane), 0.0, plane)) / coverage[z]
    return mean, coverage
