"""Moment-based noise estimation against a reference: the `variance` and `cumulant` methods."""

import math
from dataclasses import dataclass, replace
from typing import overload

import numpy as np

from lowlight.core.types import BoolArray, Float64Array
from lowlight.noise.paired.pixel_pairs import PixelPairs
from lowlight.noise.results import OFFSET_GIVEN, OFFSET_UNKNOWN

OFFSET_ZERO = "the offset was set to 0, which is consistent with the data, and the read noise follows from it"
OFFSET_SKEW = "offset and read noise were separated by the skewness of the shot noise"

# Number of standard errors at which a null hypothesis (equal brightness, noise-free reference, zero offset)
# is rejected. A false positive occurs once in 2,000 fits and only reduces precision.
SIGNIFICANCE_THRESHOLD = 3.5
# Added to a chi-squared threshold per extra degree of freedom, to keep the same false positive rate.
CHI_SQUARED_INCREMENT = 3
# Lower bound on a pixel's variance relative to the mean variance, so that no pixel dominates the weights.
_MIN_RELATIVE_VARIANCE = 0.01
# An outlier's residual exceeds the sum of both terms. The photon term covers the Poisson tail at low counts.
OUTLIER_SIGMAS, _OUTLIER_PHOTONS = 7, 6
# At this distance from a clipping limit, a pixel is clipped with a probability below 0.1 %.
_CLIPPING_MARGIN_SIGMAS = 3.2


@dataclass(frozen=True, eq=False)
class PairedVarianceFit:
    """Linear models of the image's mean and variance, in ADU and ADU².

    ``mean = scale * reference + shift`` and ``variance = centre_variance + gain * (mean - centre)``.
    """

    scale: float
    shift: float
    centre: float
    centre_variance: float
    gain: float
    covariance: Float64Array
    """Covariance of (`centre_variance`, `gain`), of shape (2, 2)."""
    reference_noise_ratio: float = 0.0
    """Noise variance of the reference divided by that of the image; 0 if it is not significant."""
    is_clipped: bool = False
    """Whether nearly all pixels are within the noise of a clipping limit, which biases the variance low."""

    @property
    def gain_error(self) -> float:
        """The standard error of `gain`."""
        return math.sqrt(max(self.covariance[1, 1], 0))

    def predict_mean(self, reference: Float64Array) -> Float64Array:
        return self.scale * reference + self.shift

    @overload
    def predict_variance(self, mean: float) -> float: ...
    @overload
    def predict_variance(self, mean: Float64Array) -> Float64Array: ...
    def predict_variance(self, mean: float | Float64Array) -> float | Float64Array:
        return self.centre_variance + self.gain * (mean - self.centre)

    def predict_bounded_variance(self, mean: Float64Array) -> Float64Array:
        """Return the variance at `mean` with a positive lower bound, for use in weights."""
        return np.maximum(self.predict_variance(mean), _MIN_RELATIVE_VARIANCE * self.centre_variance)

    def compute_variance_error(self, mean: float) -> float:
        """Return the standard error of the variance at `mean`."""
        gradient = np.array([1, mean - self.centre])
        return math.sqrt(max(gradient @ self.covariance @ gradient, 0))

    def get_instrument(self, pairs: PixelPairs) -> Float64Array:
        """Return reference values that are independent of the noise in `pairs.reference`."""
        return pairs.neighbour_mean if self.reference_noise_ratio else pairs.reference

    def predict_intensity(self, pairs: PixelPairs) -> Float64Array:
        """Return each pixel's mean independently of its own noise, for weighting and selection."""
        return self.predict_mean(self.get_instrument(pairs))

    def compute_inlier_mask(self, pairs: PixelPairs) -> BoolArray:
        """Return False where the residual is too large for the model, as for hot pixels and cosmic rays."""
        mean = self.predict_mean(pairs.reference)
        sigma = np.sqrt(self.predict_bounded_variance(mean) * (1 + self.reference_noise_ratio))
        threshold = OUTLIER_SIGMAS * sigma + _OUTLIER_PHOTONS * max(self.gain, 0)
        return np.asarray(np.abs(pairs.image - np.clip(mean, *pairs.clipping_limits)) < threshold)

    def compute_unclipped_mask(self, pairs: PixelPairs) -> BoolArray:
        """Return True where the mean is far from both limits; selecting by `pairs.image` would add bias."""
        intensity = self.predict_intensity(pairs)
        margin = _CLIPPING_MARGIN_SIGMAS * np.sqrt(self.predict_bounded_variance(intensity))
        lower_limit, upper_limit = pairs.clipping_limits
        return np.asarray((intensity - margin > lower_limit) & (intensity + margin + self.gain < upper_limit))

    def select_valid_pairs(self, pairs: PixelPairs) -> PixelPairs:
        """Return the pairs whose moments are biased by neither outliers nor clipping."""
        valid_mask = self.compute_inlier_mask(pairs)
        if not self.is_clipped and pairs.has_clipping_limit:
            valid_mask &= self.compute_unclipped_mask(pairs)
        return pairs if valid_mask.all() else pairs[valid_mask]

    def compute_variance_samples(self, pairs: PixelPairs) -> Float64Array:
        """Return one unbiased sample of the image's variance per pixel, excluding the reference's noise."""
        residual = pairs.image - self.predict_mean(pairs.reference)
        return residual * (pairs.image - self.predict_intensity(pairs))


@dataclass(frozen=True)
class OffsetEstimate:
    """An offset in ADU and its `ChannelFit.offset_source`. The standard errors are 0 unless it was fitted."""

    value: float
    source: str
    error: float = 0.0
    read_variance_error: float = 0.0


def compute_pseudoinverse(matrix: Float64Array) -> Float64Array:
    """Return the pseudo-inverse of `matrix`, equilibrated so that its rows may have any relative scale."""
    row_scales = np.sqrt(np.abs(np.diag(matrix)))
    row_scales = np.where(row_scales > 0, row_scales, 1)
    scales = np.outer(row_scales, row_scales)
    return np.asarray(np.linalg.pinv(matrix / scales, rcond=1e-13) / scales)


def fit_variance(pairs: PixelPairs) -> PairedVarianceFit:
    """Regress the squared residuals on the reference by iteratively reweighted least squares."""
    subsample = pairs.get_subsample()
    fit = PairedVarianceFit(
        scale=1, shift=0, centre=0, centre_variance=math.inf, gain=0, covariance=np.zeros((2, 2))
    )
    for _ in range(5):  # each iteration lowers the variance and so rejects more hot pixels
        fit = _update_fit(fit, subsample)
    for _ in range(2):
        fit = _update_fit(fit, pairs)
    return fit


def _update_fit(fit: PairedVarianceFit, pairs: PixelPairs) -> PairedVarianceFit:
    """Run one reweighting iteration; an infinite `fit.centre_variance` marks the first."""
    if math.isinf(fit.centre_variance):
        precision = pairs.weights
    else:
        unclipped_count = (
            np.count_nonzero(fit.compute_unclipped_mask(pairs)) if pairs.has_clipping_limit else len(pairs)
        )
        fit = replace(fit, is_clipped=bool(unclipped_count < len(pairs) / 8))
        pairs = fit.select_valid_pairs(pairs)
        precision = pairs.weights / fit.predict_bounded_variance(fit.predict_intensity(pairs))
    fit = _update_reference_noise(_update_brightness(fit, pairs, precision), pairs, precision)
    intensity = fit.predict_intensity(pairs)
    weights = pairs.weights
    if math.isfinite(fit.centre_variance):
        variance = fit.predict_bounded_variance(intensity)
        weights = weights / (variance * (2 * variance + fit.gain**2))  # 1 / var(squared residual)
    centre, (centre_variance, gain), covariance = _fit_instrumented_line(
        fit.compute_variance_samples(pairs), fit.predict_mean(pairs.reference), intensity, weights
    )
    # The weighted centre is among the darkest pixels, but the lower bound on the variance must be relative
    # to the variance at the unweighted mean.
    jacobian = np.array([[1, intensity.mean() - centre], [0, 1]])
    if gain * jacobian[0, 1] > 0:
        centre = float(intensity.mean())
        centre_variance += gain * jacobian[0, 1]
        covariance = jacobian @ covariance @ jacobian.T
    return replace(
        fit,
        centre=centre,
        centre_variance=max(float(centre_variance), 1e-100),
        gain=float(gain),
        covariance=covariance,
    )


def _fit_instrumented_line(
    response: Float64Array, regressor: Float64Array, instrument: Float64Array, weights: Float64Array
) -> tuple[float, Float64Array, Float64Array]:
    """Return the weighted mean of `regressor`, (value at that mean, slope), and their covariance."""
    total_weight = weights.sum()
    centre, intercept = weights @ regressor / total_weight, weights @ response / total_weight
    # `instrument` replaces `regressor` wherever noise in `regressor` would attenuate the slope.
    slope_weights = weights * (instrument - weights @ instrument / total_weight)
    cross_moment = slope_weights @ (regressor - centre) if np.ptp(instrument) > 0 else 0.0
    slope_weights *= 1 / cross_moment if cross_moment else 0.0
    slope = slope_weights @ (response - intercept)
    residual = response - intercept - slope * (regressor - centre)
    influence = np.stack([weights * residual / total_weight, slope_weights * residual])
    return float(centre), np.array([intercept, slope]), influence @ influence.T


def _update_brightness(
    fit: PairedVarianceFit, pairs: PixelPairs, precision: Float64Array
) -> PairedVarianceFit:
    """Fit `scale` and `shift`, or reset them to (1, 0) if the difference is not significant."""
    centre, coefficients, covariance = _fit_instrumented_line(
        pairs.image - pairs.reference, pairs.reference, fit.get_instrument(pairs), precision
    )
    chi_squared = coefficients @ compute_pseudoinverse(covariance) @ coefficients
    if chi_squared < SIGNIFICANCE_THRESHOLD**2 + CHI_SQUARED_INCREMENT:
        return replace(fit, scale=1.0, shift=0.0)
    intercept, slope = coefficients
    return replace(fit, scale=float(1 + slope), shift=float(intercept - slope * centre))


def _update_reference_noise(
    fit: PairedVarianceFit, pairs: PixelPairs, precision: Float64Array
) -> PairedVarianceFit:
    """Fit `reference_noise_ratio`: reference noise is anticorrelated with the residual, texture is not."""
    residual = pairs.image - fit.predict_mean(pairs.reference)
    weighted_residual = precision * residual
    products = -fit.scale * weighted_residual * (pairs.reference - pairs.neighbour_mean)
    reference_power, total_power = products.sum(), weighted_residual @ residual
    if reference_power <= (SIGNIFICANCE_THRESHOLD + 1) * math.sqrt(products @ products):
        return replace(fit, reference_noise_ratio=0.0)
    image_power = max(total_power - reference_power, 1e-3 * total_power)
    return replace(fit, reference_noise_ratio=float(reference_power / image_power))


def estimate_offset(
    valid_pairs: PixelPairs, fit: PairedVarianceFit, given_offset: float | None
) -> OffsetEstimate:
    """Estimate the offset from the third cumulant, gain² (mean − offset), unless `given_offset` is set."""
    if given_offset is not None:
        return OffsetEstimate(given_offset, OFFSET_GIVEN)
    if fit.gain <= 0:
        return OffsetEstimate(0.0, OFFSET_ZERO)
    mean = fit.predict_mean(valid_pairs.reference)
    variance = fit.predict_bounded_variance(fit.predict_intensity(valid_pairs))
    weights = valid_pairs.weights / (variance * (variance + fit.gain**2) ** 2)
    weights /= weights.sum()
    residual = valid_pairs.image - mean
    # The cubic Hermite polynomial is the minimum-variance estimator of the third cumulant.
    signal = residual * (residual * residual - 3 * variance) / fit.gain**2
    offset, mean_signal = float(weights @ (mean - signal)), float(weights @ signal)
    offset_residual = mean - signal - offset
    sampling_error = float(np.linalg.norm(weights * offset_residual))
    error = math.hypot(sampling_error, 2 * mean_signal * fit.gain_error / fit.gain)

    min_offset, max_offset = compute_offset_bounds(valid_pairs, fit)
    bound_tolerance = SIGNIFICANCE_THRESHOLD * fit.compute_variance_error(0) / fit.gain
    tolerance = SIGNIFICANCE_THRESHOLD * error
    if abs(offset) < tolerance and min_offset < bound_tolerance and max_offset > -bound_tolerance:
        return OffsetEstimate(0.0, OFFSET_ZERO)
    if not (
        error < (max_offset - min_offset) / 4 and min_offset - tolerance < offset < max_offset + tolerance
    ):
        return OffsetEstimate(min_offset, OFFSET_UNKNOWN)

    # The read variance is the fitted variance minus κ₃ / gain. A bright outlier raises both terms, so their
    # errors partly cancel, and the gain's error propagates as it does at the mean offset + 2 mean_signal.
    variance_weights = valid_pairs.weights / (variance * (2 * variance + fit.gain**2))
    centre = np.average(mean, weights=variance_weights)
    centred_mean = mean - centre
    leverage = (offset + 2 * mean_signal - centre) / (variance_weights @ centred_mean**2)
    influence = (
        variance_weights
        * (1 / variance_weights.sum() + leverage * centred_mean)
        * (fit.compute_variance_samples(valid_pairs) - variance)
    )
    read_variance_error = float(np.linalg.norm(influence + fit.gain * weights * offset_residual))
    return OffsetEstimate(min(max(offset, min_offset), max_offset), OFFSET_SKEW, error, read_variance_error)


def compute_offset_bounds(pairs: PixelPairs, fit: PairedVarianceFit) -> tuple[float, float]:
    """Return the offset that implies zero read noise, and the one that implies zero minimum signal."""
    min_offset = fit.centre - fit.centre_variance / fit.gain
    darkest_intensity = float(np.percentile(fit.predict_intensity(pairs.get_subsample()), 1))
    return min_offset, max(min_offset, darkest_intensity)


def fit_cumulants(
    valid_pairs: PixelPairs, fit: PairedVarianceFit, offset: OffsetEstimate
) -> PairedVarianceFit:
    """Fit the variance model to the second and third cumulants of the image.

    With r the residual and x the signal, κ₃(image) − κ₃(x) = E r³ + 3 cov(r², x) + 3 cov(r, x²), which equals
    gain² mean(x) + 3 gain var(x). The last covariance and 3 E[r var(r)] have zero expectation, so omitting
    them only reduces the sampling error. A fitted offset is derived from E r³, so that term is then omitted.
    """
    weights = valid_pairs.weights / valid_pairs.weights.sum()
    mean = fit.predict_mean(valid_pairs.reference)
    centre = float(weights @ mean)
    residual, centred_mean = valid_pairs.image - mean, mean - centre
    squared_residual = residual * residual
    noise_variance, signal_variance = float(weights @ squared_residual), float(weights @ centred_mean**2)
    cumulant_samples = 3 * (squared_residual - noise_variance) * centred_mean
    signal: Float64Array = np.zeros(len(valid_pairs))
    if offset.source in (OFFSET_GIVEN, OFFSET_ZERO):
        cumulant_samples += residual * (squared_residual - 3 * fit.predict_variance(mean))
        signal = mean - offset.value
    mean_signal, excess_cumulant = max(float(weights @ signal), 0), float(weights @ cumulant_samples)
    root_discriminant = math.sqrt(max(9 * signal_variance**2 + 4 * mean_signal * excess_cumulant, 0))
    if root_discriminant == 0:
        return replace(fit, gain=0.0)
    # The larger root of the quadratic, in the form that avoids cancellation.
    gain = 2 * excess_cumulant / (3 * signal_variance + root_discriminant)
    cumulant_residual = cumulant_samples - 3 * gain * centred_mean**2 - gain**2 * signal
    influence = weights * np.stack(
        [squared_residual - noise_variance - gain * centred_mean, cumulant_residual / root_discriminant]
    )
    if gain * mean_signal > noise_variance:  # negative read variance: set it to 0 and take the gain from κ₂
        gain = noise_variance / mean_signal
    return replace(
        fit, centre=centre, centre_variance=noise_variance, gain=gain, covariance=influence @ influence.T
    )
