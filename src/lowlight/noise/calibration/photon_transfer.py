"""Photon transfer: a detector's noise model from dark frames and frames of a static scene."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lowlight.artifacts.outliers import find_hot_pixels
from lowlight.core.types import BoolArray, Float64Array
from lowlight.noise.calibration.frame_statistics import FrameStatistics
from lowlight.noise.calibration.pixel_maps import SATURATION_MARGIN_SIGMAS, fit_pixel_maps
from lowlight.noise.correlation import (
    check_smoothing,
    compute_error_inflation,
    fit_correlation,
    measure_lag_correlation,
)
from lowlight.noise.model import NoiseModel
from lowlight.noise.paired.alignment import crop_centre
from lowlight.noise.paired.pixel_pairs import detect_clipping_limits
from lowlight.noise.quantisation import measure_intensity_range
from lowlight.noise.regression import BinnedVariances
from lowlight.noise.results import Z_95, ChannelFit

OFFSET_DARKS = "offset and read noise were measured in the dark frames"

_METHOD_NAME = "photon_transfer"
# This many dark frames give a pixel's read noise to 10 %, about the variation between sCMOS pixels.
_MIN_DARK_FRAMES_FOR_MAPS = 50
# The gain is fitted to (pixel, illumination level) samples, subsampled to about the maximum count.
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 64, 2**20
# A variance above this multiple of the expected variance indicates a readout error or a cosmic ray.
# The noisiest sCMOS pixels are below it.
_MAX_VARIANCE_RATIO = 200
# A signal below this fraction of the typical signal is treated as unilluminated.
_MIN_SIGNAL_FRACTION = 0.02


def fit_photon_transfer(dark: FrameStatistics, flats: Sequence[FrameStatistics]) -> ChannelFit:
    """Fit flat variance − dark variance = gain × (flat mean − dark mean) over all pixels and levels.

    Parameters
    ----------
    dark : FrameStatistics
        Statistics of the dark frames of one channel, in ADU.
    flats : sequence of FrameStatistics
        One per illumination level, with the plane shape of `dark`.

    Returns
    -------
    ChannelFit
        Its model is None if no flat varies between frames, and has per-pixel maps if `dark` has at least
        50 frames.

    Raises
    ------
    ValueError
        If the frames are too small, or the flats are saturated or no brighter or noisier than the darks.
    """
    if not any(np.any(flat.variance > 0) for flat in flats):
        return ChannelFit(None, _METHOD_NAME)
    valid_mask = _compute_valid_mask(dark)
    dark_means, dark_variances = dark.mean[valid_mask], dark.variance[valid_mask]
    offset, read_variance = float(dark_means.mean()), float(dark_variances.mean())
    signal, shot_variance, degrees_of_freedom, maximum = _collect_samples(dark, flats, valid_mask)
    if len(signal) < _MIN_SAMPLE_COUNT:
        raise ValueError(
            f"darks and flats have {len(signal)} valid pixels in common, but the minimum is "
            f"{_MIN_SAMPLE_COUNT}; pass larger frames"
        )
    if signal.mean() <= 5 * signal.std() / math.sqrt(len(signal)):
        raise ValueError(
            f"flats are no brighter than darks (mean difference {signal.mean():.3g} ADU); check the order of "
            "the darks and flats arguments, and the illumination"
        )

    gain, saturation = _estimate_initial_parameters(signal, shot_variance, maximum, offset)
    for _ in range(3):
        variance = _predict_variance(gain, signal, read_variance)
        inlier_mask = np.abs(shot_variance) < _MAX_VARIANCE_RATIO * (variance + gain**2)
        if saturation is not None:
            inlier_mask &= offset + signal + SATURATION_MARGIN_SIGMAS * np.sqrt(variance) + gain < saturation
        if np.count_nonzero(inlier_mask) < _MIN_SAMPLE_COUNT:
            raise ValueError(
                f"flats are saturated: fewer than {_MIN_SAMPLE_COUNT} pixels are usable; reduce the exposure"
            )
        inlier_signal, inlier_variance = signal[inlier_mask], shot_variance[inlier_mask]
        # The weights use the binned signal, because a pixel's own mean is correlated with its noise.
        binned_signal = _bin_by_octave(inlier_signal)
        binned_variance = _predict_variance(gain, binned_signal, read_variance)
        weights = degrees_of_freedom[inlier_mask] * binned_signal / binned_variance**2
        weights /= weights @ inlier_signal
        gain = float(weights @ inlier_variance)
        if gain <= 0:
            raise ValueError(
                f"flats are no noisier than darks (fitted gain {gain:.3g}); pass raw, brighter frames"
            )

    residuals = [
        _compute_normalised_residual(flat, dark.mean, gain, read_variance, saturation) for flat in flats
    ]
    correlation = fit_correlation(residuals)
    bins = BinnedVariances.from_pixels(inlier_signal, offset + inlier_signal, read_variance + inlier_variance)
    model = NoiseModel(gain, offset, math.sqrt(read_variance), correlation, saturation)
    warning_messages = bins.check_linearity(model.variance(bins.means))
    warning_messages += check_smoothing(correlation) + _check_dark_clipping(dark)
    if max(measure_lag_correlation(residuals, 4, 0), 0) * measure_lag_correlation(residuals, 0, 4) > 0.01:
        warning_messages.append(
            "the scene in flats changes between frames, which is counted as noise; record a static scene"
        )

    inflated_z = Z_95 * compute_error_inflation(correlation)
    root_pixel_count = math.sqrt(dark_means.size)
    read_variance_error = float(dark_variances.std()) / root_pixel_count
    gain_error = float(np.linalg.norm(weights * (inlier_variance - gain * inlier_signal)))
    estimates = {  # the value and the half-width of its 95 % confidence interval
        "gain": (gain, inflated_z * gain_error),
        "offset": (offset, Z_95 * float(dark_means.std()) / root_pixel_count),
        "read_noise": (model.read_noise, inflated_z * read_variance_error / (2 * model.read_noise or 1)),
    }

    if dark.frame_count >= _MIN_DARK_FRAMES_FOR_MAPS:
        maps, map_warnings = fit_pixel_maps(dark, flats, model)
        model = replace(model, maps=maps)
        warning_messages += map_warnings
    else:
        warning_messages.append(
            f"{dark.frame_count} dark frames are too few for per-pixel maps, so one model applies to the "
            f"whole sensor; record at least {_MIN_DARK_FRAMES_FOR_MAPS}"
        )
    return ChannelFit(
        model,
        _METHOD_NAME,
        bins.means,
        bins.variances,
        {name: (value - half_width, value + half_width) for name, (value, half_width) in estimates.items()},
        tuple(warning_messages),
        OFFSET_DARKS,
    )


def _compute_valid_mask(dark: FrameStatistics) -> BoolArray:
    """Return False for pixels that are missing, hot, or have an outlying variance in the dark frames."""
    # Most of a photon counter's dark variances are 0, so a low non-zero variance bounds the scale.
    positive_variances = dark.variance[dark.variance > 0]
    min_scale = float(np.percentile(positive_variances, 10)) if positive_variances.size else 0.0
    max_variance = _MAX_VARIANCE_RATIO * max(float(np.nanpercentile(dark.variance, 90)), min_scale)
    hot_mask = find_hot_pixels(dark.mean, dark.variance, dark.maximum)
    return np.isfinite(dark.variance) & ~hot_mask & (dark.variance <= max_variance)


def _collect_samples(
    dark: FrameStatistics, flats: Sequence[FrameStatistics], valid_mask: BoolArray
) -> Float64Array:
    """Return rows of signal, shot variance, degrees of freedom and maximum, with one column per sample."""
    stride = valid_mask.size * len(flats) // _MAX_SAMPLE_COUNT | 1
    level_samples = []
    for flat in flats:
        planes = flat.mean - dark.mean, flat.variance - dark.variance, flat.frame_count - 1.0, flat.maximum
        level_samples.append(
            [np.broadcast_to(plane, valid_mask.shape)[valid_mask][::stride] for plane in planes]
        )
    samples = np.concatenate(level_samples, axis=1)
    return np.asarray(samples[:, np.isfinite(samples).all(0)])


def _predict_variance(gain: float, signal: Float64Array, read_variance: float) -> Float64Array:
    return np.asarray(gain * np.maximum(signal, _MIN_SIGNAL_FRACTION * signal.mean()) + read_variance)


def _bin_by_octave(signal: Float64Array) -> Float64Array:
    """Round `signal` to its mean times the nearest power of 2, or to 0 where it is negligible."""
    mean = signal.mean()
    min_signal = _MIN_SIGNAL_FRACTION * mean
    octave = np.rint(np.log2(signal.clip(min_signal) / mean))
    return np.where(signal > min_signal, mean * np.exp2(octave), 0)


def _estimate_initial_parameters(
    signal: Float64Array, shot_variance: Float64Array, maximum: Float64Array, offset: float
) -> tuple[float, float | None]:
    """Return an approximate gain, and the saturation level in ADU or None."""
    illuminated_mask = signal > _MIN_SIGNAL_FRACTION * np.percentile(signal, 99)
    signal = signal[illuminated_mask]
    pixel_gains = shot_variance[illuminated_mask] / signal
    pixel_gains = np.minimum(pixel_gains, 20 * np.percentile(np.abs(pixel_gains), 99))
    bins = BinnedVariances.from_pixels(signal, signal, pixel_gains)
    bin_gains = bins.variances
    gain = float(np.median(bin_gains[bin_gains >= bin_gains.max() / 4])) if pixel_gains.any() else 0
    if not gain > 0:
        raise ValueError(
            "flats are saturated, or no noisier than darks; pass raw frames below the full-well capacity"
        )
    intensity_range = measure_intensity_range(maximum)
    if (
        intensity_range is not None
        and intensity_range.is_saturated
        and intensity_range.maximum < offset + 1.5 * signal.max()
    ):
        return gain, intensity_range.maximum
    if bin_gains[-1] < gain / 2:  # no digital clipping, but the variance drops at the full-well capacity
        max_linear_signal = bins.means[bin_gains >= gain / 2].max()
        return gain, offset + float(np.percentile(signal[signal > max_linear_signal], 50))
    return gain, None


def _compute_normalised_residual(
    flat: FrameStatistics,
    dark_mean: Float64Array,
    gain: float,
    read_variance: float,
    saturation: float | None,
) -> Float64Array:
    """Return the central crop of the last residual in sigmas, with NaN at outliers and saturation."""
    mean = crop_centre(flat.mean)
    sigma = np.sqrt(gain * np.maximum(mean - crop_centre(dark_mean), gain) + read_variance)
    residual = crop_centre(flat.last_residual) / sigma
    return np.where((np.abs(residual) < 10) & (mean < (saturation or math.inf)), residual, np.nan)


def _check_dark_clipping(dark: FrameStatistics) -> list[str]:
    """Return a warning if the darks are clipped, which biases the offset high and the read noise low."""
    values = dark.first_frame[np.isfinite(dark.first_frame)]
    lower_limit, _ = detect_clipping_limits(values)
    if math.isinf(lower_limit) or np.mean(values == lower_limit) > 0.8:  # mostly zeros: a photon counter
        return []
    return [
        f"darks are clipped at {lower_limit:g}, so the read noise is underestimated; raise the camera offset"
    ]
