"""Per-pixel maps of offset, read noise and gain.

Per-pixel estimates are noisy. Each is shrunk towards the sensor-wide value according to the ratio of its
sampling variance to the true variance between pixels, so that a map from few frames is never worse than a
scalar.
"""

from collections.abc import Sequence

import numpy as np

from lowlight.artifacts.outliers import find_hot_pixels
from lowlight.core.types import BoolArray, Float64Array
from lowlight.noise.calibration.frame_statistics import FrameStatistics
from lowlight.noise.model import NoiseModel, PixelMaps

# A pixel is excluded from a fit if its mean is within this many standard deviations of saturation.
SATURATION_MARGIN_SIGMAS = 3.5
# Illumination is assumed to be uniform within a window of this side length, in pixels.
_ILLUMINATION_WINDOW_SIZE = 15


def fit_pixel_maps(
    dark: FrameStatistics, flats: Sequence[FrameStatistics], model: NoiseModel
) -> tuple[PixelMaps, list[str]]:
    """Return the maps of a sensor whose scalar parameters are `model`, and any warning messages."""
    defect_mask = find_hot_pixels(dark.mean, dark.variance, dark.maximum) | ~np.isfinite(dark.variance)
    relative_gain, dead_mask, has_gain_variation = _estimate_relative_gain(dark, flats, model, ~defect_mask)
    defect_mask |= dead_mask
    offset_deviation, _ = _shrink_deviations(
        dark.mean - model.offset, dark.variance / dark.frame_count, ~defect_mask, is_heavy_tailed=True
    )
    read_noise = np.full(defect_mask.shape, model.read_noise)
    if model.read_noise:
        # For any true variance, the log of a sample variance has variance 2 / dof and bias −1 / dof.
        degrees_of_freedom = dark.frame_count - 1
        relative_variance = np.maximum(dark.variance / model.read_noise**2, 1 / dark.frame_count)
        log_variance = np.log(relative_variance) + 1 / degrees_of_freedom
        mean_log_variance = log_variance[~defect_mask].mean()
        log_deviation, _ = _shrink_deviations(
            log_variance - mean_log_variance, 2 / degrees_of_freedom, ~defect_mask, is_heavy_tailed=True
        )
        read_noise *= np.exp((mean_log_variance + log_deviation) / 2)
    gain = model.gain * np.where(defect_mask, 1, relative_gain)
    offset = model.offset + offset_deviation
    maps = PixelMaps(
        gain.astype(np.float32), offset.astype(np.float32), read_noise.astype(np.float32), defect_mask
    )
    if has_gain_variation:
        return maps, []
    return maps, ["flats show no significant gain variation between pixels, so the gain map is uniform"]


def _shrink_deviations(
    deviations: Float64Array,
    sampling_variance: float | Float64Array,
    valid_mask: BoolArray,
    *,
    is_heavy_tailed: bool,
) -> tuple[Float64Array, bool]:
    """Return the empirical Bayes estimate of `deviations`, and False if it is set to 0 as insignificant."""
    sampling_variance = np.broadcast_to(sampling_variance, valid_mask.shape)
    excess_variance = (deviations * deviations - sampling_variance)[valid_mask]
    prior_variance = float(excess_variance.mean())
    if prior_variance <= 3 * excess_variance.std() / np.sqrt(excess_variance.size) and not is_heavy_tailed:
        return np.zeros(valid_mask.shape), False
    total_variance = np.maximum(sampling_variance + max(prior_variance, 0), 1e-300)
    shrinkage = deviations * sampling_variance / total_variance
    if is_heavy_tailed:  # keep each pixel within 2 standard errors of its own estimate
        shrinkage = np.clip(shrinkage, -2 * np.sqrt(sampling_variance), 2 * np.sqrt(sampling_variance))
    return np.where(valid_mask, deviations - shrinkage, 0), True


def _estimate_relative_gain(
    dark: FrameStatistics, flats: Sequence[FrameStatistics], model: NoiseModel, valid_mask: BoolArray
) -> tuple[Float64Array, BoolArray, bool]:
    """Return pixel gain / sensor gain, the dead-pixel mask, and whether the gain varies significantly."""
    # The variance gives a pixel's gain with a relative error of √(2 / frame_count). Its response relative to
    # its neighbours is far more precise, but includes quantum efficiency and scene texture. Regressing the
    # former on the latter gives the fraction of the response that is due to gain.
    from scipy.ndimage import uniform_filter

    precision, gain_deviation, total_signal, expected_signal = np.zeros((4, *valid_mask.shape))
    for flat in flats:
        signal = flat.mean - dark.mean
        variance = model.gain * np.maximum(signal, model.gain) + dark.variance
        upper_bound = flat.mean + SATURATION_MARGIN_SIGMAS * np.sqrt(variance)
        level_mask = valid_mask & (upper_bound < (model.saturation or np.inf))
        signal, variance = np.where(level_mask, signal, 0), np.where(level_mask, variance, 1)
        weight = level_mask / (
            2 * variance**2 / (flat.frame_count - 1)
            + model.gain**2 * variance / flat.frame_count
            + ~level_mask
        )
        shot_variance = model.gain * signal
        variance_residual = np.where(level_mask, flat.variance - dark.variance - shot_variance, 0)
        precision += weight * shot_variance * shot_variance
        gain_deviation += weight * shot_variance * variance_residual
        total_signal += flat.frame_count * signal
        local_mean = uniform_filter(signal, _ILLUMINATION_WINDOW_SIZE)
        valid_fraction = uniform_filter(1.0 * level_mask, _ILLUMINATION_WINDOW_SIZE).clip(1e-3)
        expected_signal += level_mask * flat.frame_count * local_mean / valid_fraction

    bright_mask = valid_mask & (expected_signal > 100 * model.gain)
    response = np.divide(total_signal, expected_signal, out=np.ones(valid_mask.shape), where=bright_mask) - 1
    unresponsive_mask = response < -0.95
    # Only isolated pixels are dead: an unresponsive line or area is a shadow.
    dead_mask = unresponsive_mask & (uniform_filter(1.0 * unresponsive_mask, 3, mode="nearest") < 0.25)
    measured_mask = bright_mask & ~unresponsive_mask & (precision > 1)
    if np.count_nonzero(measured_mask) < 64:
        return np.ones(valid_mask.shape), dead_mask, False

    sampling_variance = 1 / np.where(measured_mask, precision, 1)
    gain_deviation *= sampling_variance
    response[~measured_mask] = 0
    response_power = np.sum(precision * response**2)
    gain_fraction = np.sum(precision * response * gain_deviation) / response_power if response_power else 0
    gain_fraction = min(gain_fraction, 1) if gain_fraction * np.sqrt(response_power) > 3 else 0
    residual, is_residual_significant = _shrink_deviations(
        gain_deviation - gain_fraction * response, sampling_variance, measured_mask, is_heavy_tailed=False
    )
    relative_gain = np.maximum(1 + gain_fraction * response + residual, 0.1)
    return relative_gain, dead_mask, is_residual_significant or gain_fraction > 0
