"""Noise estimation for one channel against a reference: input checks, method selection and reporting."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowlight.core.types import Float64Array, FloatArray
from lowlight.noise.correlation import (
    check_smoothing,
    compute_error_inflation,
    fit_correlation,
    measure_lag_correlation,
)
from lowlight.noise.model import Correlation, NoiseModel
from lowlight.noise.paired.alignment import SCENE_MISMATCH_MESSAGE, crop_centre, validate_alignment
from lowlight.noise.paired.moments import (
    OUTLIER_SIGMAS,
    SIGNIFICANCE_THRESHOLD,
    OffsetEstimate,
    PairedVarianceFit,
    estimate_offset,
    fit_cumulants,
    fit_variance,
)
from lowlight.noise.paired.pixel_pairs import PixelPairs, find_second_minimum
from lowlight.noise.regression import BinnedVariances
from lowlight.noise.results import OFFSET_CONSTANT, OFFSET_UNKNOWN, Z_95, ChannelFit
lazy from lowlight.noise.paired.maximum_likelihood import fit_maximum_likelihood

_MIN_PIXEL_COUNT = 256
# Residuals with a higher correlation at a lag of 4 pixels contain scene structure.
_MAX_RESIDUAL_CORRELATION = 0.3
# A second frame has a reference-to-image noise variance ratio of 1; a ratio above this indicates that the
# arguments are swapped.
_MAX_NOISE_RATIO = 3
# The alignment and correlation checks use a subset of the planes with about this many pixels in total.
_CHECK_PIXEL_COUNT = 2**17


class _MethodResult(NamedTuple):
    """The output of one method; `method` may differ from the requested one."""

    fit: PairedVarianceFit
    offset: OffsetEstimate
    method: str
    warning_messages: list[str]


def fit_paired_noise(
    images: Sequence[FloatArray],
    references: Sequence[FloatArray],
    method: str = "auto",
    offset: float | None = None,
    weights: Sequence[FloatArray] | None = None,
) -> ChannelFit:
    """Fit the noise model of one channel from planes of the same scene with little or no noise.

    Parameters
    ----------
    images, references : sequence of ndarray
        Corresponding planes of shape (rows, columns), with NaN for missing pixels. `images` is in ADU;
        `references` may be on any linear intensity scale.
    method : {"auto", "variance", "cumulant", "ml"}
    offset : float, optional
        The detector offset in ADU. It is estimated by default.
    weights : sequence of ndarray, optional
        Non-negative per-pixel weights, one plane per image. A weight of 0 excludes the pixel.

    Returns
    -------
    ChannelFit
        Its model is None if the valid pixels of `images` are constant or there are none.

    Raises
    ------
    ValueError
        If there are too few pixels, `references` do not match `images`, or `offset` is too high.
    """
    pairs = PixelPairs.from_planes(images, references, weights)
    if not len(pairs) or not np.ptp(pairs.image):
        return ChannelFit(None, method)
    if len(pairs) < _MIN_PIXEL_COUNT:
        raise ValueError(
            f"image and reference have {len(pairs)} valid pixels in common; the minimum is {_MIN_PIXEL_COUNT}"
        )
    if np.array_equal(pairs.image, pairs.reference):
        raise ValueError("image and reference are identical; pass a noisy image and its noise-free reference")
    check_planes = _select_check_planes(images, references, weights)
    for image, reference in check_planes[:4]:
        validate_alignment(image, reference)

    pairs = _remove_zero_count_limit(pairs)
    fit = fit_variance(pairs)
    if fit.reference_noise_ratio > _MAX_NOISE_RATIO or fit.centre_variance < 1e-12 * pairs.image.var():
        raise ValueError(
            f"image must be noisier than reference, but its residual variance is {fit.centre_variance:.3g} "
            f"and the reference-to-image noise variance ratio is {fit.reference_noise_ratio:.3g} "
            f"(maximum {_MAX_NOISE_RATIO}); check the order of the image and reference arguments"
        )
    if offset is not None and offset > fit.centre + 3 * math.sqrt(fit.centre_variance):
        raise ValueError(
            f"offset {offset:g} exceeds the image's mean of {fit.centre:.5g}; pass offset in ADU"
        )
    residuals = [
        _compute_normalised_residual(image, reference, fit, pairs.clipping_limits)
        for image, reference in check_planes
    ]
    correlation_y, correlation_x = (measure_lag_correlation(residuals, *lag) for lag in ((4, 0), (0, 4)))
    if max(correlation_y, 0) * correlation_x > _MAX_RESIDUAL_CORRELATION**2:
        raise ValueError(SCENE_MISMATCH_MESSAGE)
    correlation = fit_correlation(residuals)

    valid_pairs = fit.select_valid_pairs(pairs)
    bins = BinnedVariances.from_pixels(
        fit.predict_intensity(valid_pairs),
        fit.predict_mean(valid_pairs.reference),
        fit.compute_variance_samples(valid_pairs),
    )
    warning_messages = [] if fit.is_clipped else bins.check_linearity(fit.predict_variance(bins.means))
    warning_messages += check_smoothing(correlation) + _check_reference(fit, check_planes[0][1])

    result = _run_method(method, pairs, valid_pairs, fit, offset, correlation)
    if result.method != "ml" and len(valid_pairs) < len(pairs) / 2:
        warning_messages.append(
            f"only the {len(valid_pairs) / len(pairs):.0%} of pixels that are clear of clipping were fitted, "
            f"so the gain applies to means of {bins.means[0]:.4g} to {bins.means[-1]:.4g} ADU; "
            "omit reference to measure all levels"
        )
    channel_fit = _build_channel_fit(result, pairs.clipping_limits[1], correlation)
    return replace(
        channel_fit,
        means=bins.means,
        variances=bins.variances,
        warnings=(*warning_messages, *result.warning_messages, *channel_fit.warnings),
    )


def _select_check_planes(
    images: Sequence[FloatArray], references: Sequence[FloatArray], weights: Sequence[FloatArray] | None
) -> list[tuple[FloatArray, FloatArray]]:
    """Return evenly spaced (image, reference) planes, with NaN in the reference where the weight is 0."""
    plane_count = max(_CHECK_PIXEL_COUNT // images[0].size, min(len(images), 2))
    return [
        (
            images[index],
            references[index] if weights is None else np.where(weights[index] > 0, references[index], np.nan),
        )
        for index in range(0, len(images), math.ceil(len(images) / plane_count))
    ]


def _remove_zero_count_limit(pairs: PixelPairs) -> PixelPairs:
    """Remove the lower clipping limit if it is the zero count of a photon counter."""
    lower_limit, upper_limit = pairs.clipping_limits
    if math.isinf(lower_limit):
        return pairs
    unclipped_pairs = replace(pairs, clipping_limits=(-math.inf, upper_limit))
    fit = fit_variance(unclipped_pairs.get_subsample())
    # A zero count is also a frequent minimum, but it has no variance and the next value is one photon higher.
    max_variance = 0.1 * fit.gain**2 + SIGNIFICANCE_THRESHOLD * fit.compute_variance_error(lower_limit)
    gap = find_second_minimum(pairs.image) - lower_limit
    is_zero_count = fit.predict_variance(lower_limit) < max_variance and gap > 0.6 * fit.gain
    return unclipped_pairs if is_zero_count else pairs


def _compute_normalised_residual(
    image: FloatArray, reference: FloatArray, fit: PairedVarianceFit, clipping_limits: tuple[float, float]
) -> Float64Array:
    """Return the central crop of the residual in standard deviations, with NaN at outliers and clipping."""
    mean = fit.predict_mean(crop_centre(reference))
    residual = (crop_centre(image) - mean) / np.sqrt(fit.predict_bounded_variance(mean))
    lower_limit, upper_limit = clipping_limits
    valid_mask = (np.abs(residual) < OUTLIER_SIGMAS) & (lower_limit < mean) & (mean < upper_limit)
    return np.where(valid_mask, residual, np.nan)


def _check_reference(fit: PairedVarianceFit, reference: FloatArray) -> list[str]:
    """Return warning messages about the brightness and the noise of `reference`."""
    warning_messages = []
    if abs(fit.scale - 1) > 0.02 and not fit.is_clipped:
        warning_messages.append(
            "reference differs from image in brightness and was rescaled to "
            f"{fit.scale:.4g} × reference {fit.shift:+.4g}"
        )
    if fit.reference_noise_ratio > 0.01:
        warning_messages.append(
            f"reference contains noise equivalent to a mean of {1 / fit.reference_noise_ratio:.0f} frames; "
            "the fit corrects for it"
        )
    elif min(reference.shape) >= 32:
        # Diagonal differences of white noise have equal power at every lag; those of a scene grow with it.
        plane = fit.predict_mean(crop_centre(reference)) / math.sqrt(fit.centre_variance)
        fine_scale, coarse_scale = (
            np.nanmedian(
                np.abs(plane[lag:, lag:] - plane[lag:, :-lag] - plane[:-lag, lag:] + plane[:-lag, :-lag])
            )
            for lag in (1, 2)
        )
        noise_ratio = (fine_scale / (2 * 0.6745)) ** 2  # 0.6745 is the median of |N(0, 1)|
        if 0.04 < noise_ratio < 1.2 and coarse_scale < 1.15 * fine_scale:
            warning_messages.append(
                "reference appears noisy; if it is an average that includes image, the gain is "
                f"about {noise_ratio / (1 + noise_ratio):.0%} too low: exclude image from the average"
            )
    return warning_messages


def _run_method(
    method: str,
    pairs: PixelPairs,
    valid_pairs: PixelPairs,
    variance_fit: PairedVarianceFit,
    given_offset: float | None,
    correlation: Correlation,
) -> _MethodResult:
    """Run `method`, falling back to `variance_fit` where its assumptions do not hold."""
    offset = estimate_offset(valid_pairs, variance_fit, given_offset)
    result = _MethodResult(variance_fit, offset, "variance", [])
    if variance_fit.reference_noise_ratio:
        if method in ("cumulant", "ml"):
            result.warning_messages.append(
                f"method {method} requires a noise-free reference, so method variance was used"
            )
    elif method == "cumulant":
        result = _run_cumulant_method(valid_pairs, variance_fit, offset, given_offset)
    elif method == "ml" or (method == "auto" and (correlation.is_white or variance_fit.is_clipped)):
        initial_fit = variance_fit
        if not _is_gain_measurable(variance_fit) and given_offset is not None:
            # A uniform reference gives no slope, but the third cumulant gives the gain if the offset is set.
            initial_fit = fit_cumulants(valid_pairs, variance_fit, offset)
        if _is_gain_measurable(initial_fit):
            ml_fit, ml_offset = fit_maximum_likelihood(pairs, initial_fit, offset)
            # The likelihood assumes Poisson shot noise; the moment-based fit is valid without it.
            gain_tolerance = 0.02 * initial_fit.gain
            gain_tolerance += 5 * initial_fit.gain_error * compute_error_inflation(correlation)
            if variance_fit.is_clipped or abs(ml_fit.gain - initial_fit.gain) < gain_tolerance:
                return _MethodResult(ml_fit, ml_offset, "ml", [])
            if method == "ml":
                message = (
                    "the shot noise is not Poisson-distributed; method variance gives a gain of "
                    f"{variance_fit.gain:.4g}, which is more suitable for denoising"
                )
                return _MethodResult(ml_fit, ml_offset, "ml", [message])
    if variance_fit.is_clipped:
        result.warning_messages.append(
            "most pixels are within the noise of a clipping limit, which biases every method except ml"
        )
    return result


def _run_cumulant_method(
    valid_pairs: PixelPairs,
    variance_fit: PairedVarianceFit,
    offset: OffsetEstimate,
    given_offset: float | None,
) -> _MethodResult:
    warning_messages = []
    if given_offset is None and not _is_gain_measurable(variance_fit):
        warning_messages.append(
            "reference is too uniform to estimate the offset, on which this gain depends; specify offset"
        )
    fit = fit_cumulants(valid_pairs, variance_fit, offset)
    if offset.error:
        read_variance_error = math.hypot(fit.gain * offset.error, fit.compute_variance_error(offset.value))
        offset = replace(offset, read_variance_error=read_variance_error)
    elif offset.source == OFFSET_UNKNOWN and fit.gain > 0:
        offset = replace(offset, value=fit.centre - fit.centre_variance / fit.gain)
    return _MethodResult(fit, offset, "cumulant", warning_messages)


def _is_gain_measurable(fit: PairedVarianceFit) -> bool:
    return fit.gain > 3 * fit.gain_error > 0


def _build_channel_fit(result: _MethodResult, upper_limit: float, correlation: Correlation) -> ChannelFit:
    """Convert `result` to a noise model with 95 % confidence intervals and warnings about its precision."""
    fit, offset, error_inflation = result.fit, result.offset, compute_error_inflation(correlation)

    def compute_interval(value: float, error: float) -> tuple[float, float]:
        half_width = Z_95 * error_inflation * error
        return value - half_width, value + half_width

    def compute_sigma_interval(variance: float, error: float) -> tuple[float, float]:
        lower, upper = compute_interval(variance, error)
        return math.sqrt(max(lower, 0)), math.sqrt(max(upper, 0))

    def build_model(gain: float, offset_value: float, read_variance: float) -> NoiseModel:
        saturation = upper_limit if offset_value < upper_limit < math.inf else None
        return NoiseModel(gain, offset_value, math.sqrt(max(read_variance, 0)), correlation, saturation)

    if not _is_gain_measurable(fit):
        message = "the gain is not measurable: the variance does not increase over the range of reference"
        if fit.gain < -5 * error_inflation * fit.gain_error:
            message += "; it decreases, as in gamma-encoded data"
        variance_error = fit.compute_variance_error(fit.centre)
        return ChannelFit(
            build_model(0, fit.centre, fit.centre_variance),
            result.method,
            intervals={"read_noise": compute_sigma_interval(fit.centre_variance, variance_error)},
            warnings=(message,),
            offset_source=OFFSET_CONSTANT,
        )

    read_variance = fit.predict_variance(offset.value)
    intervals = {"gain": compute_interval(fit.gain, fit.gain_error)}
    warning_messages = []
    if offset.source == OFFSET_UNKNOWN:
        read_variance = 0
    elif offset.error:
        intervals["offset"] = compute_interval(offset.value, offset.error)
        intervals["read_noise"] = compute_sigma_interval(read_variance, offset.read_variance_error)
    else:
        variance_error = fit.compute_variance_error(offset.value)
        intervals["read_noise"] = compute_sigma_interval(read_variance, variance_error)
        tolerance = max(SIGNIFICANCE_THRESHOLD * error_inflation * variance_error, 0.02 * fit.centre_variance)
        if read_variance < -tolerance:
            warning_messages.append(
                f"offset {offset.value:g} is too low: the fitted variance is 0 at "
                f"{offset.value - read_variance / fit.gain:.5g}; omit offset to estimate it"
            )
    if Z_95 * error_inflation * fit.gain_error > 0.2 * fit.gain:
        warning_messages.append(
            "reference has too small an intensity range, or too few pixels, to estimate the gain within 20 %"
        )
    return ChannelFit(
        build_model(fit.gain, offset.value, read_variance),
        result.method,
        intervals=intervals,
        warnings=tuple(warning_messages),
        offset_source=offset.source,
    )
