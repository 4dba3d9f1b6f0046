"""Tests of a residual and of the noise model, each against a realisation of the modelled noise.

Arrays have the shape (planes, rows, columns) and are in counts. Missing pixels of the input are NaN.
"""

import math

import numpy as np

from lowlight.core.types import Float32Array
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.quality.ring_correlation import compute_laplacian

# The sigmas, in pixels, of the Gaussian filters with which structure is searched for.
_STRUCTURE_SCALES = (1.0, 2.0, 4.0)
# A misfit below this fraction of the local signal is ignored: at a bright source it is many sigmas, and yet
# smaller than the error of any measured PSF.
_SIGNAL_TOLERANCE = 0.03
# In squared counts: keeps the weight of an empty background finite.
_MIN_VARIANCE = 0.05
# Standard errors that are subtracted from a ratio of powers.
_SIGNIFICANCE = 3
# In sigmas. Clipping keeps sharp sources from dominating the power at high frequencies.
_MAX_DIFFERENCE = 4
# White noise has the same relative power in both bands, within this factor; a scene has less in the higher.
_MAX_BAND_RATIO = 1.12


def compute_tolerance(signal: Float32Array, rendering_fwhm: float) -> Float32Array:
    """Return the misfit that is ignored at each pixel.

    Parameters
    ----------
    signal : ndarray
        The prediction above the background, with no NaN.
    rendering_fwhm : float
        The width in pixels with which the method draws a point source, or 0. Its prediction is then wider
        than the data by design; twice the resulting misfit is allowed.
    """
    widening = np.float32((rendering_fwhm / 2.355) ** 2) * compute_laplacian(signal)
    return np.asarray(np.hypot(_SIGNAL_TOLERANCE * signal, widening), np.float32)


def measure_std(residual: Float32Array, variance: Float32Array, tolerance: Float32Array) -> float:
    """Return the RMS of `residual` in noise sigmas, with little weight where `tolerance` exceeds them."""
    weights = (variance + 1.0) / (variance + 1.0 + np.square(tolerance, dtype=float)) ** 2
    return math.sqrt(np.nansum(weights * residual**2) / np.sum(weights * variance))


def measure_structure(
    residual: Float32Array,
    noise: Float32Array,
    variance: Float32Array,
    signal: Float32Array,
    rendering_fwhm: float = 0,
) -> float:
    """Return the significant power of the smoothed `residual` beyond that of `noise`, relative to the latter.

    Parameters
    ----------
    residual : ndarray
        The input minus the prediction.
    noise : ndarray
        A realisation of the modelled noise.
    variance : ndarray
        The variance of the noise.
    signal, rendering_fwhm
        As in `compute_tolerance`.

    Returns
    -------
    float
        The highest value at any of the scales; 0 if the residual is no stronger than noise.
    """
    valid_mask = np.isfinite(residual)
    arrays = [np.where(valid_mask, array, np.float32(0)) for array in (residual, noise, variance)]
    excesses = [0.0]
    for sigma in _STRUCTURE_SCALES:
        smooth_residual, smooth_noise, smooth_variance = (
            apply_gaussian_filter(array, sigma)[valid_mask].astype(float) for array in arrays
        )
        tolerance = compute_tolerance(apply_gaussian_filter(signal, sigma), rendering_fwhm)[valid_mask]
        area = 4 * np.pi * sigma**2
        weights = 1 / ((smooth_variance + _MIN_VARIANCE) / area + np.square(tolerance, dtype=float))
        residual_power, noise_power = (np.mean(weights * a**2) for a in (smooth_residual, smooth_noise))
        standard_error = math.sqrt(2 * area / weights.size)
        excesses.append((residual_power - noise_power) / max(noise_power, 1) - _SIGNIFICANCE * standard_error)
    return float(max(excesses))


def measure_noise_ratio(counts: Float32Array, noise: Float32Array, variance: Float32Array) -> float | None:
    """Return the variance of white noise in `counts` over that of `noise`, a realisation of its model.

    It is measured at the highest frequencies, and shrunk towards 1 by its sampling error. It is None if the
    power there exceeds the model's and is not white: the scene has detail up to the sampling limit.
    """
    weights = 1 / (apply_gaussian_filter(np.nan_to_num(variance), 1.5) + _MIN_VARIANCE)
    ratios = []
    for row_order, column_order in ((2, 2), (4, 0), (0, 4)):
        gain = math.comb(2 * row_order, row_order) * math.comb(2 * column_order, column_order)
        y, x = row_order // 2, column_order // 2
        band_weights = weights[:, y : weights.shape[1] - y, x : weights.shape[2] - x] / gain
        count_power, noise_power = (
            np.minimum(
                np.diff(np.diff(a, row_order, 1), column_order, 2) ** 2 * band_weights, _MAX_DIFFERENCE**2
            )
            for a in (counts, noise)
        )
        valid_mask = np.isfinite(count_power)
        if not noise_power[valid_mask].any():
            return None
        ratios.append(float(count_power[valid_mask].mean() / noise_power[valid_mask].mean()))
    ratio = ratios[0]
    if ratio > 1 and np.mean(ratios[1:]) > _MAX_BAND_RATIO * ratio:
        return None
    # A band holds a quarter of the frequencies, and in a dark image only the pixels with a photon count.
    effective_count = np.minimum(variance[np.isfinite(counts)], 1).sum() / 4
    margin = math.exp(min(_SIGNIFICANCE * math.sqrt(4 / max(effective_count, 1)), 10))
    return float(np.clip(1, ratio / margin, ratio * margin))
