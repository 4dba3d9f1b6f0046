"""The estimator of Foi, Trimeche, Katkovnik and Egiazarian (2008), for white noise that may be clipped."""

from dataclasses import replace

import numpy as np
from scipy import ndimage, special

from lowlight.core.types import Float64Array, FloatArray
from lowlight.noise.blind.model_selection import build_channel_fit
from lowlight.noise.model import Correlation
from lowlight.noise.quantisation import measure_intensity_range
from lowlight.noise.regression import (
    VarianceCurve,
    VarianceLine,
    assign_level_bins,
    compute_bin_means,
    fit_variance_line,
)
from lowlight.noise.results import ChannelFit

# The Daubechies wavelet with three vanishing moments.
_SCALING_TAPS = (
    np.array([1, 5, 10, 10, 5, 1])
    + np.sqrt(10) * np.array([1, 1, -2, -2, 1, 1])
    + np.sqrt(5 + 2 * np.sqrt(10)) * np.array([1, 3, 2, -2, -3, -1])
) / 32
_WAVELET_TAPS = np.sqrt(2) * _SCALING_TAPS[::-1] * (-1) ** np.arange(6)
_BOX_TAPS = np.full(7, 1 / 7)
# A pixel is smooth where the approximation's slope and curvature are below this many local sigmas.
_SMOOTHNESS_THRESHOLD = 1.0
_MIN_PIXEL_COUNT = 100


def fit_foi(planes: FloatArray, offset: float | None = None) -> ChannelFit:
    """Estimate the noise model from wavelet detail coefficients in smooth level sets.

    Parameters
    ----------
    planes : ndarray
        Shape (planes, rows, columns), in ADU. NaN marks missing pixels.
    offset : float, optional
        The detector's offset, in ADU.
    """
    intensity_range = measure_intensity_range(planes)
    if intensity_range is None:
        return ChannelFit(None, "foi")
    curve = measured_curve = _measure_wavelet_curve(intensity_range.normalise_values(planes.astype(float)))
    is_clipped_below = intensity_range.minimum_fraction > 1e-3
    if is_clipped_below or intensity_range.is_saturated:
        lower = intensity_range.normalise_values(intensity_range.minimum) if is_clipped_below else -np.inf
        upper = intensity_range.normalised_saturation
        for _ in range(8):
            curve = _correct_clipping(measured_curve, fit_variance_line(curve), lower, upper)
    return build_channel_fit(curve, intensity_range, Correlation(), "foi", offset)


def _filter_and_decimate(planes: FloatArray, taps: Float64Array) -> Float64Array:
    rows = ndimage.correlate1d(planes, taps, 1)[:, 3:-2:2]
    return np.asarray(ndimage.correlate1d(rows, taps, 2)[:, :, 3:-2:2])


def _apply_box_filter(planes: Float64Array) -> Float64Array:
    # The running sum of `uniform_filter` would propagate one NaN along its whole row.
    return np.asarray(ndimage.correlate1d(ndimage.correlate1d(planes, _BOX_TAPS, 1), _BOX_TAPS, 2))


def _measure_wavelet_curve(planes: FloatArray) -> VarianceCurve:
    approximation = _filter_and_decimate(planes, _SCALING_TAPS)
    detail = _filter_and_decimate(planes, _WAVELET_TAPS)
    levels, sigma = _apply_box_filter(approximation), np.sqrt(np.pi / 2) * _apply_box_filter(np.abs(detail))
    slope = np.hypot(*(ndimage.correlate1d(levels, [-0.5, 0, 0.5], axis) for axis in (1, 2)))
    # Hot pixels and edges deviate from the smoothed approximation, whose own noise is half a sigma.
    curvature = ndimage.maximum_filter(np.abs(approximation - levels), (1, 3, 3))
    smooth_mask = slope + curvature / 4 < _SMOOTHNESS_THRESHOLD * sigma
    smooth_mask &= (np.abs(detail) < 8 * sigma) & (np.abs(detail) > 1e-12)
    if (pixel_count := smooth_mask.sum()) < _MIN_PIXEL_COUNT:
        raise ValueError(
            f"image has too few smooth, noisy pixels for method 'foi' ({pixel_count}, minimum "
            f"{_MIN_PIXEL_COUNT}); use method 'blind'"
        )
    bin_indices, weights = assign_level_bins(levels[smooth_mask], _MIN_PIXEL_COUNT), np.ones(pixel_count)
    means = compute_bin_means(bin_indices, approximation[smooth_mask], weights)
    variances = compute_bin_means(bin_indices, detail[smooth_mask] ** 2, weights)
    curve = VarianceCurve(means, variances, np.sqrt(2 / np.bincount(bin_indices)), np.zeros(len(means), bool))
    return curve[np.argsort(means)]


def _correct_clipping(curve: VarianceCurve, line: VarianceLine, lower: float, upper: float) -> VarianceCurve:
    """Estimate `curve` before clipping to [`lower`, `upper`], assuming that the noise follows `line`."""
    margin = 2 * np.sqrt(curve.variances.max())
    true_means = np.linspace(curve.means[0] - margin, curve.means[-1] + margin, 400)
    sigma = np.sqrt(np.maximum(line.predict_variance(true_means), curve.variances.min()))
    # The skewness of shot noise determines how much `lower` clips: this is the first Cornish-Fisher term.
    quantiles = special.ndtri((np.arange(256) + 0.5) / 256)
    noise = quantiles + np.clip(line.gain / sigma, 0, 1)[:, None] * (quantiles**2 - 1) / 6
    samples = true_means[:, None] + sigma[:, None] * noise / noise.std(1, keepdims=True)
    samples = np.clip(samples, lower, upper)
    clipped_means = np.maximum.accumulate(samples.mean(1))
    retained_fractions = np.maximum(np.interp(curve.means, clipped_means, samples.var(1) / sigma**2), 0.05)
    return replace(
        curve,
        means=np.interp(curve.means, clipped_means, true_means),
        variances=curve.variances / retained_fractions,
        # The more a point was clipped, the more its correction depends on the assumed distribution.
        relative_errors=np.hypot(curve.relative_errors, 0.2 * (1 / retained_fractions - 1)),
    )
