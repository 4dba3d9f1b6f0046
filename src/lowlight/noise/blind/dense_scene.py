"""The variance curve of a scene that has no flat block, such as a crowded star field.

Dense point sources are statistically the same as correlated shot noise with a large gain, and fitting them as
such erases them. They are blurred by the optics, though, and the detector's noise is not. The variance is
therefore measured at the highest spatial frequency only, and assumed to be white.
"""

from dataclasses import replace

import numpy as np

from lowlight.core.types import FloatArray
from lowlight.noise.blind.block_dct import MIDDLE_BAND, DctBlocks
from lowlight.noise.blind.model_selection import NONLINEAR_WARNING, build_channel_fit
from lowlight.noise.blind.spectrum import compute_noise_power
from lowlight.noise.model import Correlation, NoiseModel
from lowlight.noise.quantisation import MEDIAN_SQUARED_NORMAL, IntensityRange
from lowlight.noise.regression import VarianceCurve, assign_level_bins
from lowlight.noise.results import OFFSET_GIVEN, ChannelFit

DENSE_SCENE_NOTE = (
    "the scene has no flat region, so the variance was measured at the highest spatial frequency and "
    "rounded down; two frames of the scene give an accurate gain"
)
# In pixels. Sources that are fitted as correlated noise gave filter widths of 0.74 or more along both axes.
_MIN_SOURCE_WIDTH = 0.5
# Noise is nearly symmetric, and sources are positive. The minimum of a dark block was 1.6 to 2.2 sigmas below
# its mean for correlated noise, real and simulated, and 0.7 to 1.1 sigmas in crowded fields.
_MIN_NOISE_DEPTH = 1.4
# If the variance does not increase with the mean, it may be texture. On photographs of grass and gravel at
# 5000 photons it was 2 to 6 times that of the noise.
_UNBOUNDED_VARIANCE_FACTOR = 0.15
# Stars with a FWHM of 1.3 pixels raised the gain 4 to 7 times, which made results worse than their input.
_MAX_GAIN_REDUCTION = 0.8
# The upper limit of an interval is raised by this factor, because the variances were rounded down.
_UPPER_BOUND_FACTOR = 1.3
# A scene has no flat region if the lower quartile of that power is this many times the variance of the noise.
_MAX_FLAT_POWER_RATIO = 2.0
_MIN_BLOCK_COUNT = 100
_MIN_PIXEL_COUNT, _MAX_PIXEL_COUNT = 1200, 2**17
# Sixth differences along both axes have a radius of 3 pixels, and are independent about every tenth pixel.
_RADIUS, _PIXELS_PER_SAMPLE = 3, 10
# The scene's residual in sixth differences was 0.5 to 1.5 times the excess of fourth over sixth differences.
_EXTRAPOLATION_EXPONENT = 1.5


def is_source_like(correlation: Correlation) -> bool:
    """Test whether `correlation` is wide enough along both axes to be the PSF of dense sources."""
    return min(correlation.width_y, correlation.width_x) > _MIN_SOURCE_WIDTH


def is_dense_scene(blocks: DctBlocks, curve: VarianceCurve, correlation: Correlation) -> bool:
    """Test whether the scene dominates even the flattest `blocks`, to which `curve` was fitted."""
    if len(blocks) < _MIN_BLOCK_COUNT:
        return False
    if is_source_like(correlation):
        levels = blocks.average_neighbours(blocks.means)
        depths = (blocks.means - blocks.minima) / np.sqrt(blocks.powers[:, 1:].mean(1))
        return bool(np.median(depths[levels <= np.median(levels)]) < _MIN_NOISE_DEPTH)
    powers = blocks.compute_band_power(MIDDLE_BAND, compute_noise_power(correlation))
    is_flat = powers < _MAX_FLAT_POWER_RATIO * np.interp(blocks.means, curve.means, curve.variances)
    return bool(is_flat.mean() < 0.25)


def fit_dense_scene(
    planes: FloatArray, intensity_range: IntensityRange, offset: float | None, has_sources: bool
) -> ChannelFit | None:
    """Fit white noise whose variance errs on the low side, so that a restoration preserves the scene.

    Parameters
    ----------
    planes : ndarray
        Shape (planes, rows, columns), in the normalised units of `intensity_range`. NaN marks missing pixels.
    intensity_range : IntensityRange
    offset : float or None
        The detector's offset, in ADU.
    has_sources : bool
        Whether the scene consists of point sources, which may be undersampled.

    Returns
    -------
    ChannelFit or None
        None if too few pixels have a complete neighbourhood.
    """
    curve = _measure_nyquist_curve(planes, intensity_range.normalised_saturation)
    if curve is None:
        return None
    fit = build_channel_fit(curve, intensity_range, Correlation(), "blind", offset)
    if fit.model and fit.offset_source != OFFSET_GIVEN and (has_sources or not fit.model.gain):
        dark_level = intensity_range.centre + intensity_range.scale * float(curve.means[0])
        fit = replace(fit, model=_reduce_variance(fit.model, dark_level))
    # Any part of the measured variance may be the scene's, so it has only an upper bound.
    intervals = {
        name: (0.0, upper * _UPPER_BOUND_FACTOR)
        for name, (_, upper) in fit.intervals.items()
        if name != "offset"
    }
    # The scene's residual bends the curve, which is no sign of processed pixels.
    warning_messages = tuple(message for message in fit.warnings if message != NONLINEAR_WARNING)
    return replace(fit, intervals=intervals, warnings=warning_messages, notes=(DENSE_SCENE_NOTE,))


def _reduce_variance(model: NoiseModel, dark_level: float) -> NoiseModel:
    """Reduce the part of the variance of `model` that may be the scene's. `dark_level` is in ADU."""
    if not model.gain:
        return replace(model, read_noise=model.read_noise * _UNBOUNDED_VARIANCE_FACTOR**0.5)
    if not 0 < model.offset < dark_level:
        return model
    # Undersampled sources on a sky give the same line as a larger gain with an offset at the sky's level.
    factor = 1 - _MAX_GAIN_REDUCTION * (model.offset / dark_level) ** 2
    return replace(model, gain=model.gain * factor, offset=dark_level - (dark_level - model.offset) / factor)


def _measure_nyquist_curve(planes: FloatArray, saturation: float) -> VarianceCurve | None:
    """Measure the variance curve from high-order differences along both axes, below `saturation`."""
    if min(planes.shape[1:]) <= 2 * _RADIUS:
        return None
    # Planes are skipped and then cropped, to bound the cost.
    planes = planes[:: max(planes.size // (2 * _MAX_PIXEL_COUNT), 1)]
    planes = planes[:, : max(_MAX_PIXEL_COUNT // (len(planes) * planes.shape[2]), 32)]
    planes = np.where(planes < saturation, planes, np.nan).astype(np.float32)
    fourth = _apply_binomial_filter(planes, 4, np.subtract)
    sixth = _apply_binomial_filter(fourth, 2, np.subtract)
    levels = _apply_binomial_filter(planes, 4, np.add)[:, 1:-1, 1:-1] / 256
    is_valid = np.isfinite(sixth) & (sixth != 0)
    if np.count_nonzero(is_valid) < _MIN_PIXEL_COUNT:
        return None
    # The divisors are the sums of the squared taps. Adjacent differences are correlated, so half suffice.
    levels = levels[is_valid][::2].astype(float)
    powers = (
        np.stack([fourth[:, 1:-1, 1:-1][is_valid][::2] / 70, sixth[is_valid][::2] / 924], dtype=float) ** 2
    )
    bin_indices = assign_level_bins(levels, _MIN_PIXEL_COUNT // 2)
    bin_sizes = np.bincount(bin_indices)
    order = np.argsort(bin_indices.astype(np.uint8), kind="stable")
    bins = np.split(np.vstack([levels, powers]).take(order, 1), np.cumsum(bin_sizes)[:-1], 1)
    means, fourth_variances, variances = np.transpose([np.sort(rows)[:, rows.shape[1] // 2] for rows in bins])
    # White noise has the same power in both. The scene's residual shows as an excess in fourth differences.
    excess = np.log(np.maximum(fourth_variances / variances, 1))
    variances *= np.exp(-_EXTRAPOLATION_EXPONENT * excess) / MEDIAN_SQUARED_NORMAL
    # The median of squares has 2.7 times the variance of their mean.
    errors = np.hypot(np.sqrt(2 * 2.7 * _PIXELS_PER_SAMPLE / (2 * bin_sizes)), excess)
    return VarianceCurve(means, variances, errors, np.zeros(len(bins), bool))


def _apply_binomial_filter(planes: FloatArray, order: int, combine: np.ufunc) -> FloatArray:
    """Add or subtract adjacent pixels `order` times along Y and X. Each axis shrinks by `order` pixels."""
    for _ in range(order):
        planes = combine(planes[:, 1:], planes[:, :-1])
        planes = combine(planes[:, :, 1:], planes[:, :, :-1])
    return planes
