"""The offsets of row stripes, by generalised least squares with learned weights.

A small network predicts how well each difference between rows measures the stripes. It only sets weights:
the result is one offset per row. `training/stripe_offsets.py` trains it.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from lowlight.artifacts.stripes import compute_segment_means
from lowlight.core.types import Float64Array, FloatArray

DIFFERENCES = (
    *(((-1, 1), lag) for lag in (1, 4, 16, 48)),
    *(((1, -2, 1), lag) for lag in (1, 2, 4, 10)),
)
"""The taps of each difference between rows, and the lag between the taps."""

# These two come from a coordinate search on the training scenes, without the network. The residual's own
# square and the noise have these weights in its variance, and the mean square of its window has 1.
_RESIDUAL_WEIGHT, _NOISE_WEIGHT = 0.055, 0.23
# The time is proportional to the number of segments.
_MIN_SEGMENT_LENGTH, _MAX_SEGMENT_COUNT = 8, 48
# The squared z-score of a row's common residual that halves its weight. The network is trained with it.
_EDGE_SQUARE = 8
# Larger values, in sigmas of a segment's mean, are excluded so that their squares fit in float32.
_MAX_MAGNITUDE = 1e6
_FLOAT32_ONE_BITS = 0x3F800000


class StageWeights(NamedTuple):
    """One stage's network: a hidden layer, and one output for each of `DIFFERENCES`."""

    hidden_weights: FloatArray
    hidden_biases: FloatArray
    output_weights: FloatArray
    output_biases: FloatArray


class RowSegments(NamedTuple):
    """The statistics of a plane's row segments, in units of `stripe_sigma`."""

    means: FloatArray
    """Shape (rows, segments); 0 where a segment is missing."""
    is_valid: FloatArray
    """Shape (differences, rows, segments); 1 where a difference has all of its segments, otherwise 0."""
    noise_variance: float
    """The variance of a segment's mean in the darkest part of the plane."""
    features: FloatArray
    """The network's inputs that the stripes do not affect, of shape (features, rows, segments)."""


def estimate_row_offsets(
    plane: FloatArray, stripe_sigma: float, noise_sigma: float, stages: Sequence[StageWeights] | None = None
) -> Float64Array:
    """Estimate the offset s of each row.

    Each stage minimises Σ w (Δ(P − s))² + Σ s² / `stripe_sigma`², where P holds the means of segments of
    the rows and Δ is one of `DIFFERENCES`. The weights w are predicted from the previous stage's residuals,
    the brightness, and the variation along the rows, so that flat regions decide the offsets.

    Parameters
    ----------
    plane : ndarray
        Shape (rows, columns), with NaN at pixels to exclude.
    stripe_sigma, noise_sigma : float
        The sigma of the offsets and of a pixel's noise, both positive, in the plane's units.
    stages : sequence of StageWeights, optional
        By default the bundled ones.

    Returns
    -------
    ndarray
        One offset per row, with a mean of 0.
    """
    segments, offsets = measure_segments(plane, stripe_sigma, noise_sigma), np.zeros(len(plane))
    differences = compute_differences(segments.means) * segments.is_valid
    for stage in _load_stages() if stages is None else stages:
        features, weights = compute_features(segments, differences, offsets)
        hidden = stage.hidden_weights @ features.reshape(len(features), -1)
        hidden += stage.hidden_biases
        log_factors = stage.output_weights @ np.clip(hidden, -1, 1, out=hidden)
        log_factors += stage.output_biases
        weights *= np.exp(log_factors, out=log_factors).reshape(weights.shape)
        offsets = _solve_offsets(np.einsum("ijk->ij", weights).astype(float), np.vecdot(weights, differences))
    return offsets * stripe_sigma


@lru_cache(maxsize=8)
def _list_row_slices(row_count: int) -> list[tuple[slice, list[tuple[int, slice]]]]:
    """Return, for each of `DIFFERENCES`, the rows at which it is stored, and each tap with its rows."""
    slices = []
    for taps, lag in DIFFERENCES:
        count = max(row_count - lag * (len(taps) - 1), 0)
        parts = [(tap, slice(index * lag, index * lag + count)) for index, tap in enumerate(taps)]
        slices.append((parts[len(taps) - 2][1], parts))
    return slices


def compute_differences(values: FloatArray) -> FloatArray:
    """Return `DIFFERENCES` along the first axis of `values`, stacked; 0 where a tap is outside."""
    differences = np.zeros((len(DIFFERENCES), *values.shape), np.float32)
    for difference, (rows, parts) in zip(differences, _list_row_slices(len(values)), strict=True):
        difference[rows] = sum(tap * values[part] for tap, part in parts)
    return differences


def measure_segments(plane: FloatArray, stripe_sigma: float, noise_sigma: float) -> RowSegments:
    """Return the statistics of `plane` that all stages share. See `estimate_row_offsets`."""
    row_count, column_count = plane.shape
    stripe_sigma, noise_sigma = float(stripe_sigma), float(noise_sigma)  # np.float64 would promote float32
    segment_count = min(max(column_count // _MIN_SEGMENT_LENGTH, 1), _MAX_SEGMENT_COUNT)
    length = column_count // segment_count
    means = compute_segment_means(plane, segment_count)
    pixels = plane[:, : length * segment_count].reshape(row_count, segment_count, length)
    with np.errstate(over="ignore", invalid="ignore"):
        deviations = (pixels - means[..., None].astype(plane.dtype)) / noise_sigma
        variances = np.einsum("ijk,ijk->ij", deviations, deviations) / max(length - 1, 1)
    variances = np.minimum(np.where(np.isnan(variances), 1, variances), _MAX_MAGNITUDE).astype(np.float32)
    mean_sigma, finite_means = noise_sigma / length**0.5, means[np.isfinite(means)]
    means -= np.median(finite_means) if finite_means.size else 0
    is_present = np.abs(means) < _MAX_MAGNITUDE * mean_sigma
    levels = np.where(is_present, means / mean_sigma, 0).astype(np.float32)
    is_valid = np.zeros((len(DIFFERENCES), *means.shape), np.float32)
    for mask, (rows, parts) in zip(is_valid, _list_row_slices(row_count), strict=True):
        mask[rows] = np.all([is_present[part] for _, part in parts], axis=0)
    steps = np.pad(np.diff(levels, axis=1) ** 2 * (is_present[:, 1:] & is_present[:, :-1]), ((0, 0), (1, 1)))
    steps = (steps[:, 1:] + steps[:, :-1]) / 4
    noise_variance = (mean_sigma / stripe_sigma) ** 2
    features = [
        2 * _approximate_log(0.3 + variances),
        4 * _approximate_log(0.1 + _average_rows(variances)),
        _approximate_log(0.5 + steps),
        _approximate_log(0.1 + _average_rows(steps)),
        *(
            np.full_like(levels, np.log(value) / 2)
            for value in (noise_variance, length / 8, segment_count / 32)
        ),
    ]
    return RowSegments(levels * noise_variance**0.5, is_valid, noise_variance, np.array(features))


def compute_features(
    segments: RowSegments, differences: FloatArray, offsets: Float64Array
) -> tuple[FloatArray, FloatArray]:
    """Return the network's inputs, and the weights that its outputs scale, given the current `offsets`.

    `differences` are those of `segments.means`, and `offsets` is in the same units. Both results have the
    shape (features or differences, rows, segments).
    """
    count, sigma = len(DIFFERENCES), segments.noise_variance**0.5
    features = np.empty((2 * count + 3 + len(segments.features), *segments.means.shape), np.float32)
    weights, shared_squares = np.empty_like(differences), np.empty((count, len(offsets), 1), np.float32)
    fitted = compute_differences(offsets)[..., None]
    for index, (taps, _) in enumerate(DIFFERENCES):  # one at a time, so that the arrays stay in the cache
        is_valid, variance = segments.is_valid[index], sum(tap**2 for tap in taps) * segments.noise_variance
        residuals = (differences[index] - fitted[index]) * is_valid * variance**-0.5
        squares = np.square(residuals)
        variances = _average_rows(squares) + _RESIDUAL_WEIGHT * squares + _NOISE_WEIGHT
        precisions = is_valid / variances
        # A residual that all segments share is a straight edge, and does not average out over them.
        row_precisions = np.maximum(np.einsum("ij->i", precisions), 1e-30)
        shared_squares[index, :, 0] = np.vecdot(precisions, residuals) ** 2 / row_precisions
        weights[index] = precisions / ((1 + shared_squares[index] / _EDGE_SQUARE) * variance)
        features[index], features[count + index] = _approximate_log(variances), _approximate_log(1 + squares)
    levels = (segments.means - offsets[:, None].astype(np.float32)) / sigma
    smooth_levels = _average_rows(levels)
    contrasts = np.array([smooth_levels - np.quantile(smooth_levels[::8], 0.05), levels - smooth_levels])
    features[2 * count : 2 * count + 2] = np.copysign(2 * _approximate_log(1 + abs(contrasts) / 2), contrasts)
    features[2 * count + 2] = _approximate_log(1 + shared_squares.mean(0))
    features[2 * count + 3 :] = segments.features
    return features, weights


def _approximate_log(values: FloatArray) -> FloatArray:
    """Return log(values) / 2 for positive float32 `values`, interpolated linearly between powers of 2.

    That is an affine function of their bit patterns, and several times as fast as `np.log`.
    """
    logarithms: FloatArray = (values.view(np.int32) - _FLOAT32_ONE_BITS).astype(np.float32)
    logarithms *= math.log(2) / 2**24
    return logarithms


def _average_rows(values: FloatArray) -> FloatArray:
    """Return the moving average of 9 rows, without a running sum's cancellation error."""
    padded = values.take(np.arange(-4, len(values) + 4), axis=0, mode="clip")
    triples = padded[:-2] + padded[1:-1] + padded[2:]
    return (triples[:-6] + triples[3:-3] + triples[6:]) / 9


def _solve_offsets(row_weights: Float64Array, targets: FloatArray) -> Float64Array:
    """Solve the normal equations, given the sums of w and of w ΔP, each of shape (differences, rows)."""
    from scipy.linalg import solveh_banded

    row_count = row_weights.shape[1]
    band_count = max(lag * (len(taps) - 1) for taps, lag in DIFFERENCES) + 1
    bands, right_hand_side = np.zeros((band_count, row_count)), np.zeros(row_count)
    bands[0] = 1
    for weights, target, (rows, parts) in zip(row_weights, targets, _list_row_slices(row_count), strict=True):
        for index, (tap, part) in enumerate(parts):
            right_hand_side[part] += tap * target[rows]
            for other_tap, other_part in parts[index:]:
                bands[other_part.start - part.start, part] += tap * other_tap * weights[rows]
    return np.asarray(solveh_banded(bands[:row_count], right_hand_side, lower=True, check_finite=False))


@cache
def _load_stages() -> list[StageWeights]:
    with (
        (files("lowlight.networks") / "weights" / "stripe_offsets.npz").open("rb") as file,
        np.load(file) as archive,
    ):
        return [
            StageWeights(*arrays) for arrays in zip(*(archive[n] for n in StageWeights._fields), strict=True)
        ]
