"""Binning of measurements by intensity, and robust linear regression of variance on mean."""

from dataclasses import dataclass, replace
from typing import overload

import numpy as np

from lowlight.core.types import Array, BoolArray, Float64Array, FloatArray, IntArray

_BIN_COUNT = 32
# A point's weight is halved at this many standard errors from the line.
_HALF_WEIGHT_DISTANCE = 4.0
# Excess scatter is mostly texture, which only increases the variance. Above the line a point's weight is
# therefore halved at only this multiple of the scatter, which biases the line towards the lower points.
_HALF_WEIGHT_SCATTER_ABOVE = 0.7
# Points that scatter more than their errors share an extra relative error: the smallest of these that fits.
_SCATTER_CANDIDATES = np.array([0, 0.005, 0.01, 0.015, 0.02, 0.03, 0.045, 0.07, 0.1, 0.15, 0.25, 0.4])
# A variance is off the line if its relative deviation, beyond three standard errors, exceeds this.
_MAX_RELATIVE_DEVIATION = 0.12


def assign_level_bins(levels: FloatArray, min_bin_size: int = 6) -> IntArray:
    """Return a bin index, increasing with level, for each of the 1-D `levels`.

    Sparsely populated levels get bins with fewer members, down to about `min_bin_size`.
    """
    order = np.argsort(levels)
    sorted_levels, count = levels[order], len(levels)
    interquartile_range = sorted_levels[count * 3 // 4] - sorted_levels[count // 4] or 1
    positions = np.arcsinh((sorted_levels - sorted_levels[count // 2]) / interquartile_range)
    position_range = positions[-1] - positions[0] or 1
    increments = 0.5 / count + 0.5 * np.diff(positions, prepend=positions[0]) / position_range
    bin_coordinates = np.cumsum(np.minimum(increments * _BIN_COUNT, 1 / min_bin_size))
    bin_count = max(int(bin_coordinates[-1]), 1)
    bin_indices = np.empty(count, np.intp)
    bin_indices[order] = np.minimum(bin_coordinates * (bin_count / bin_coordinates[-1]), bin_count - 1)
    return bin_indices


def compute_bin_means(bin_indices: IntArray, values: Array, weights: Float64Array) -> Float64Array:
    """Compute the mean of `values` in each bin, weighted by `weights`."""
    return np.asarray(np.bincount(bin_indices, weights * values) / np.bincount(bin_indices, weights))


def interpolate_median_power(
    levels: Float64Array, powers: Float64Array, valid_mask: BoolArray
) -> Float64Array:
    """Interpolate the binned medians of ``powers[valid_mask]`` at `levels`, assuming no curve shape."""
    min_power = 1e-12 * np.median(powers) + 1e-20
    valid_levels, valid_powers = levels[valid_mask], np.maximum(powers[valid_mask], min_power)
    bin_indices = assign_level_bins(valid_levels)
    bin_sizes = np.bincount(bin_indices)
    median_indices = np.cumsum(bin_sizes) - bin_sizes // 2 - 1
    order = np.argsort(bin_indices * 256 + np.log(valid_powers))
    return np.interp(levels, np.sort(valid_levels)[median_indices], valid_powers[order[median_indices]])


@dataclass(frozen=True, eq=False)
class VarianceCurve:
    """Variances measured at several means, sorted by mean: the input of `fit_variance_line`."""

    means: Float64Array
    variances: Float64Array
    relative_errors: Float64Array
    """The standard error of each variance, divided by that variance."""
    clipped_mask: BoolArray
    """True where so many pixels equal the image minimum that clipping may have reduced the variance."""
    texture_ratios: Float64Array | None = None
    """The power of texture in the lowest band that was measured, divided by each variance."""

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, index: BoolArray | IntArray) -> VarianceCurve:
        return replace(
            self, **{name: values[index] for name, values in vars(self).items() if values is not None}
        )


@dataclass(frozen=True)
class VarianceLine:
    """The line ``variance + gain * (mean - pivot)``. The errors of `variance` and `gain` are independent."""

    gain: float
    pivot: float
    variance: float
    gain_error: float
    variance_error: float
    scatter: float
    """The relative deviation of the points from the line, beyond what their errors explain."""
    texture_gains: tuple[float, float] = (0.0, 0.0)
    """How much the curve's texture would raise `gain` at bright levels, and lower it at dark ones."""

    @overload
    def predict_variance(self, mean: float) -> float: ...
    @overload
    def predict_variance(self, mean: Float64Array) -> Float64Array: ...
    def predict_variance(self, mean: float | Float64Array) -> float | Float64Array:
        """Evaluate the line at `mean`."""
        return self.variance + self.gain * (mean - self.pivot)

    def compute_standard_error(self, mean: float) -> float:
        """Compute the standard error of the line at `mean`."""
        return float(np.hypot(self.variance_error, self.gain_error * (mean - self.pivot)))


def fit_variance_line(curve: VarianceCurve, is_constant: bool = False) -> VarianceLine:
    """Fit a line to `curve` by iteratively reweighted least squares; `is_constant` fixes the gain at 0.

    This is maximum likelihood for points that follow the line. The initial estimate is the best line
    through two points, so that a few outliers cannot dominate.
    """
    means, variances, errors = curve.means, curve.variances, curve.relative_errors
    is_constant = is_constant or len(means) < 3 or means[0] == means[-1]
    predicted, scatter = _fit_two_point_line(curve, is_constant), 0.0
    for _ in range(6):
        predicted = np.maximum(predicted, variances.min() / 2)
        residuals = variances / predicted - 1
        scatter = _estimate_scatter(residuals, errors)
        scatter_factor = np.where(residuals > 0, _HALF_WEIGHT_SCATTER_ABOVE, _HALF_WEIGHT_DISTANCE)
        squared_cutoff = (_HALF_WEIGHT_DISTANCE * errors) ** 2 + (scatter_factor * scatter) ** 2
        robust_weights = 1 / (1 + (residuals**2 / squared_cutoff) ** 2)
        weights = robust_weights / ((errors**2 + scatter**2) * predicted**2)
        total_weight = weights.sum()
        pivot, variance = weights @ means / total_weight, weights @ variances / total_weight
        leverage = np.inf if is_constant else weights @ (means - pivot) ** 2 + 1e-300
        gain = weights @ ((means - pivot) * (variances - variance)) / leverage
        predicted = variance + gain * (means - pivot)
    gain_error = np.inf if is_constant else float(leverage) ** -0.5
    line = VarianceLine(float(gain), float(pivot), float(variance), gain_error, total_weight**-0.5, scatter)
    if curve.texture_ratios is None:
        return line
    changes = weights * (means - pivot) / leverage * curve.texture_ratios * variances
    return replace(
        line, texture_gains=(float(changes[changes > 0].sum()), float(-changes[changes < 0].sum()))
    )


def _fit_two_point_line(curve: VarianceCurve, is_constant: bool) -> Float64Array:
    """Return the variances predicted by the line through two points that has the lowest robust loss."""
    means, variances = curve.means, curve.variances
    stride = len(means) // 16 + 1
    anchor_means, anchor_variances = means[::stride], variances[::stride]
    run = np.subtract.outer(anchor_means, anchor_means)
    rise = np.subtract.outer(anchor_variances, anchor_variances)
    gains = np.divide(rise, run, out=np.zeros(run.shape), where=(run != 0) & (not is_constant))
    predictions = anchor_variances[:, None, None] + gains[..., None] * (means - anchor_means[:, None, None])
    predictions = predictions.reshape(-1, len(means))
    squared_errors = curve.relative_errors**2 + 0.05**2
    log_ratios = np.log(np.maximum(predictions / variances, 1e-3))
    losses = np.log1p(log_ratios**2 / squared_errors) / squared_errors**0.5
    return np.asarray(predictions[losses.sum(1).argmin()])


def _estimate_scatter(residuals: Float64Array, errors: Float64Array) -> float:
    chi_squared = np.minimum(residuals**2 / (errors**2 + _SCATTER_CANDIDATES[:, None] ** 2), 6).mean(1)
    is_consistent = np.append(chi_squared[:-1] < 1 + 1.5 / np.sqrt(len(residuals)), True)
    return float(_SCATTER_CANDIDATES[np.argmax(is_consistent)])


@dataclass(frozen=True, eq=False)
class BinnedVariances:
    """Variance against mean, from pixels whose expected values come from a reference or other frames."""

    means: Float64Array
    variances: Float64Array
    errors: Float64Array
    """The standard error of each variance, in the units of `variances`."""

    @classmethod
    def from_pixels(
        cls, levels: Float64Array, means: Float64Array, squared_residuals: Float64Array, bin_count: int = 32
    ) -> BinnedVariances:
        """Average the 1-D `means` and `squared_residuals` in bins uniform in the square root of `levels`."""
        roots = np.sqrt(levels - levels.min())
        bins_per_unit = bin_count / roots.max() if roots.max() else 0
        bin_indices = (roots * bins_per_unit).astype(np.intp).clip(max=bin_count - 1)
        bin_sizes = np.bincount(bin_indices)
        is_populated = bin_sizes >= min(100, int(bin_sizes.max()))
        bin_sizes = bin_sizes[is_populated]
        bin_means, variances, fourth_moments = (
            np.bincount(bin_indices, values)[is_populated] / bin_sizes
            for values in (means, squared_residuals, squared_residuals * squared_residuals)
        )
        errors = np.sqrt(np.maximum(fourth_moments - variances * variances, 0) / bin_sizes)
        return cls(bin_means, variances, errors)

    def check_linearity(self, expected_variances: Float64Array) -> list[str]:
        """Return a warning message if several variances are far from `expected_variances`."""
        scale = np.maximum(np.abs(expected_variances), 0.1 * self.variances.mean())
        deviations = (np.abs(self.variances - expected_variances) - 3 * self.errors) / scale
        if np.count_nonzero(deviations > _MAX_RELATIVE_DEVIATION) < max(2, len(deviations) / 5):
            return []
        return [
            "the variance does not follow a straight line in the mean, so the model fits poorly; the "
            "pixels may be gamma-encoded, compressed or already denoised: use the raw data"
        ]
