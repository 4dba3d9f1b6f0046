"""Selection of a noise model for a measured variance curve, with confidence intervals and warnings."""

from dataclasses import replace

import numpy as np

from lowlight.noise.blind.variance_curve import SATURATION_MARGIN_SIGMAS
from lowlight.noise.model import Correlation, NoiseModel
from lowlight.noise.quantisation import IntensityRange
from lowlight.noise.regression import VarianceCurve, VarianceLine, fit_variance_line
from lowlight.noise.results import (
    OFFSET_CONSTANT,
    OFFSET_COUNTS,
    OFFSET_GIVEN,
    OFFSET_UNKNOWN,
    Z_95,
    ChannelFit,
)

# The gain is significant at this many standard errors. On a flat field the false positive rate is 1 in 700.
_MIN_GAIN_SIGNIFICANCE = 3.0
# Counts are pure Poisson if their variance is within this fraction of the Poisson variance, beyond its error.
_POISSON_TOLERANCE = 0.04
# Points with this relative scatter about the line follow a non-linear curve.
_NONLINEAR_SCATTER_THRESHOLD = 0.15
# In squared quantisation steps. Below a sigma of about half a step, rounding no longer adds a constant 1/12.
_MIN_QUANTISED_VARIANCE = 0.3
# No tested detector or demosaicing correlates adjacent pixels this much; a Gaussian blur of 1 pixel does.
_SMOOTHING_CORRELATION_THRESHOLD = 0.76
# The texture left in a variance is at most this fraction of that in the middle band. On 96 exposures of
# 13 photographs, it raised the coverage of the gain's interval from 70 % to 97 %.
_RESIDUAL_TEXTURE_FRACTION = 0.3

NONLINEAR_WARNING = (
    "the variance does not increase linearly with the mean, which indicates gamma-encoded, stretched "
    "or otherwise processed pixels; use the raw image if it is available"
)
CONSTANT_NOISE_NOTE = (
    "the gain is not measurable, as the variance does not increase with the mean; "
    "the noise is modelled as constant"
)

type _Intervals = dict[str, tuple[float, float]]


def build_channel_fit(
    curve: VarianceCurve,
    intensity_range: IntensityRange,
    correlation: Correlation,
    method: str,
    offset: float | None = None,
) -> ChannelFit:
    """Fit constant, pure Poisson or Poisson-Gaussian noise to `curve`.

    Parameters
    ----------
    curve : VarianceCurve
        In the normalised units of `intensity_range`.
    intensity_range : IntensityRange
    correlation : Correlation
    method : str
        The estimator's name, for the result.
    offset : float, optional
        The detector's offset, in ADU.

    Returns
    -------
    ChannelFit
        In ADU.
    """
    unsaturated_curve = _exclude_full_well(curve)
    line = _fit_unclipped_line(unsaturated_curve)
    poisson_line = _fit_poisson_line(unsaturated_curve, intensity_range, line)
    min_gain = _MIN_GAIN_SIGNIFICANCE * line.gain_error
    has_gain = poisson_line is not None or line.gain > min_gain
    dark_variance, bright_variance = line.predict_variance(curve.means[[0, -1]])
    is_decreasing = line.gain < -min_gain and bright_variance < 0.7 * dark_variance

    if not has_gain:
        line = fit_variance_line(unsaturated_curve, is_constant=True)
        model, intervals, offset_source, model_warnings = _build_constant_model(line, intensity_range, offset)
    else:
        line = poisson_line or _enforce_minimum_variance(line, unsaturated_curve)
        model, intervals, offset_source, model_warnings = _build_linear_model(
            line, intensity_range, offset, is_poisson=poisson_line is not None
        )
    processing_warnings = _check_processing(curve, intensity_range, correlation, line, is_decreasing)
    is_saturated = intensity_range.is_saturated and intensity_range.maximum > model.offset
    saturation = intensity_range.maximum if is_saturated else None
    return ChannelFit(
        model=replace(model, correlation=correlation, saturation=saturation),
        method=method,
        means=intensity_range.centre + intensity_range.scale * curve.means,
        variances=intensity_range.scale**2 * curve.variances,
        intervals={name: (float(lower), float(upper)) for name, (lower, upper) in intervals.items()},
        warnings=(*processing_warnings, *model_warnings),
        offset_source=offset_source,
        notes=_check_gain_accuracy(line) if has_gain else (CONSTANT_NOISE_NOTE,),
    )


def _compute_interval(value: float, error: float, scale: float, exponent: float = 1) -> tuple[float, float]:
    """Compute the 95 % interval of ``scale * value**exponent`` for a non-negative `value`."""
    return scale * max(value - Z_95 * error, 0) ** exponent, scale * (value + Z_95 * error) ** exponent


def _compute_gain_interval(line: VarianceLine, scale: float) -> tuple[float, float]:
    """Compute the 95 % interval of the gain, allowing for texture that the measurement did not remove."""
    lower, upper = _compute_interval(line.gain, line.gain_error, scale)
    excess_gain, missing_gain = scale * _RESIDUAL_TEXTURE_FRACTION * np.array(line.texture_gains)
    return max(lower - excess_gain, 0), upper + missing_gain


def _build_constant_model(
    line: VarianceLine, intensity_range: IntensityRange, offset: float | None
) -> tuple[NoiseModel, _Intervals, str, list[str]]:
    """Return the model, intervals, offset source and warnings for a `line` with no gain."""
    scale = intensity_range.scale
    level = intensity_range.centre + scale * line.pivot if offset is None else offset
    intervals = {"read_noise": _compute_interval(line.variance, line.variance_error, scale, 0.5)}
    return NoiseModel(0, level, scale * line.variance**0.5), intervals, OFFSET_CONSTANT, []


def _build_linear_model(
    line: VarianceLine, intensity_range: IntensityRange, offset: float | None, is_poisson: bool
) -> tuple[NoiseModel, _Intervals, str, list[str]]:
    """Return the model, intervals, offset source and warnings for a `line` with a positive gain."""
    scale = intensity_range.scale
    zero_crossing = line.pivot - line.variance / line.gain
    fitted_offset = intensity_range.minimum if is_poisson else intensity_range.centre + scale * zero_crossing
    model = NoiseModel(scale * line.gain, fitted_offset)
    offset_source = OFFSET_COUNTS if is_poisson else OFFSET_UNKNOWN
    intervals = {"gain": _compute_gain_interval(line, scale)}
    warning_messages = []
    if offset is not None:
        offset_level = intensity_range.normalise_values(offset)
        read_variance, error = line.predict_variance(offset_level), line.compute_standard_error(offset_level)
        if read_variance > -3 * error:
            read_variance = max(read_variance, 0)
            intervals["read_noise"] = _compute_interval(read_variance, error, scale, 0.5)
            # A slightly negative read variance is sampling error. The line is then rotated about its pivot
            # to cross 0 at the offset.
            gain = line.gain if read_variance else line.variance / (line.pivot - offset_level)
            model, offset_source = NoiseModel(scale * gain, offset, scale * read_variance**0.5), OFFSET_GIVEN
        else:
            warning_messages.append(
                f"the offset {offset:g} is not used, as the fitted variance is negative at that level; "
                f"it is 0 at {model.offset:.5g}"
            )
    if offset_source == OFFSET_UNKNOWN:
        half_width = scale * Z_95 * line.compute_standard_error(zero_crossing) / line.gain
        intervals["offset"] = (model.offset - half_width, model.offset + half_width)
    return model, intervals, offset_source, warning_messages


def _check_gain_accuracy(line: VarianceLine) -> tuple[str, ...]:
    """Return a note if the gain of `line` is uncertain by more than 20 %."""
    if line.gain_error <= 0.1 * line.gain:
        return ()
    return (
        "the image's intensity range is too narrow for an accurate gain, which is uncertain by "
        f"{100 * Z_95 * line.gain_error / line.gain:.0f} %; the variance within that range is accurate",
    )


def _exclude_full_well(curve: VarianceCurve) -> VarianceCurve:
    """Exclude levels near full-well capacity, which read noise spreads over several pixel values."""
    peak_index = np.argmax(curve.variances * (1 - 2 * curve.relative_errors))
    peak_variance, max_mean = curve.variances[peak_index], curve.means[-1]
    sigma = np.sqrt(peak_variance)
    has_full_well = curve.variances[-1] < peak_variance / 4 and max_mean - curve.means[peak_index] < 5 * sigma
    is_unsaturated = curve.means < max_mean - SATURATION_MARGIN_SIGMAS * sigma
    return curve[is_unsaturated] if has_full_well and is_unsaturated.sum() >= 4 else curve


def _fit_unclipped_line(curve: VarianceCurve) -> VarianceLine:
    """Fit a line without the points that clipping at the minimum has lowered, if the others determine it."""
    unclipped_mask = ~curve.clipped_mask
    if curve.clipped_mask.any() and np.count_nonzero(unclipped_mask) >= 4:
        line = fit_variance_line(curve[unclipped_mask])
        predicted = line.predict_variance(curve.means)
        valid_mask = unclipped_mask | (curve.variances > (1 - 2 * curve.relative_errors) * predicted)
        # If most clipped points are significantly low, all of them are biased, even those within their error.
        if np.count_nonzero(~valid_mask) > 0.5 * np.count_nonzero(curve.clipped_mask):
            valid_mask = unclipped_mask
        if line.gain_error * np.ptp(curve.means) < 0.15 * predicted.max():
            return fit_variance_line(curve[valid_mask])
    return fit_variance_line(curve)


def _fit_poisson_line(
    curve: VarianceCurve, intensity_range: IntensityRange, unconstrained_line: VarianceLine
) -> VarianceLine | None:
    """Fit a line with variance 0 at the minimum if the pixels are photon counts, even of a flat field."""
    minimum = intensity_range.normalise_values(intensity_range.minimum)
    step = intensity_range.step / intensity_range.scale
    curve = curve[curve.means > minimum]
    if not curve.clipped_mask.any():
        return None
    gain_curve = replace(curve, variances=curve.variances / (curve.means - minimum))
    gain_fit = fit_variance_line(gain_curve, is_constant=True)
    gain, gain_error = gain_fit.variance, gain_fit.variance_error
    is_consistent = gain_fit.scatter <= unconstrained_line.scatter + 0.02
    if is_consistent and abs(gain / step - 1) < _POISSON_TOLERANCE + 3 * gain_error / gain:
        return VarianceLine(step, minimum, 0, gain_error, 0, gain_fit.scatter)
    is_insignificant = unconstrained_line.gain < _MIN_GAIN_SIGNIFICANCE * unconstrained_line.gain_error
    if is_insignificant and curve.clipped_mask.all() and intensity_range.minimum_fraction > 0.7:
        return VarianceLine(gain, minimum, 0, gain_error, 0, gain_fit.scatter)
    return None


def _enforce_minimum_variance(line: VarianceLine, curve: VarianceCurve) -> VarianceLine:
    """Shift `line` up if a non-linear response makes it predict almost no noise at the lowest variance."""
    index = curve.variances.argmin()
    deficit = 0.7 * curve.variances[index] - line.predict_variance(curve.means[index])
    return replace(line, variance=line.variance + deficit) if deficit > 0 else line


def _check_processing(
    curve: VarianceCurve,
    intensity_range: IntensityRange,
    correlation: Correlation,
    line: VarianceLine,
    is_decreasing: bool,
) -> list[str]:
    """Return warning messages for signs that the pixels are not raw detector output."""
    warning_messages = []
    coefficients = correlation.autocorrelation(1)
    if min(coefficients[0, 1], coefficients[1, 0]) > _SMOOTHING_CORRELATION_THRESHOLD:
        warning_messages.append(
            "the pixels look already denoised, smoothed or upsampled; use the raw image if it is available"
        )
    if is_decreasing or line.scatter >= _NONLINEAR_SCATTER_THRESHOLD:
        warning_messages.append(NONLINEAR_WARNING)
    min_variance = _MIN_QUANTISED_VARIANCE * (intensity_range.step / intensity_range.scale) ** 2
    if np.median(curve.variances) < min_variance and not curve.clipped_mask.all():
        warning_messages.append(
            "the noise is below one grey level, so the model is approximate: the image was already denoised, "
            "or saved with too few bits"
        )
    return warning_messages
