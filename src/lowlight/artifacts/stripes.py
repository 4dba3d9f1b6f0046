"""Stripes: an independent offset in each row. Transpose the planes to treat their columns.

This module tests for them, and `stripe_offsets` estimates them. `training/stripes.py` fits `STRIPE_CRITERIA`.
"""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from lowlight.artifacts.bad_lines import MIN_LINE_LENGTH, compute_valid_median
from lowlight.core.types import Float64Array, FloatArray


class StripeStatistics(NamedTuple):
    """Statistics of the row profiles of the four quarters of a sample, or the limits on them."""

    sign_correlation: float
    """The mean correlation between the signs of two quarters' fourth differences; 0 for noise."""
    uniformity: float
    """The smallest of those correlations over their mean; 1 for stripes, and 0 for a line that ends."""
    quintile_ratio: float
    """The last quintile of the offsets' magnitudes over the first; 5 if they are Gaussian."""
    variance_ratio: float
    """The offsets' variance in second differences over that in high ones; above 1 for blurred lines."""


class StripeCriteria(NamedTuple):
    """The test for stripes."""

    high_order: int
    """The order of the high differences."""
    limits: StripeStatistics
    """Lower limits on the first two statistics, and upper limits on the others."""


STRIPE_CRITERIA = StripeCriteria(
    high_order=4,
    limits=StripeStatistics(sign_correlation=0.057, uniformity=0.32, quintile_ratio=9.6, variance_ratio=1.2),
)

_MAD_TO_SIGMA = 1.4826
# The signs of fourth differences of white noise have the autocorrelation r = 2 arcsin(ρ) / π, with
# ρ = (-56, 28, -8, 1) / 70. That multiplies the variance of their mean product by 1 + 2 Σ r².
_SIGN_VARIANCE_FACTOR = 1.84
# A variance from the median of n magnitudes has a relative error of 2.33 / √n, and a ratio √2 times that.
_VARIANCE_RATIO_ERROR = 3.3
# Offsets that exceed the noise by an order of magnitude are taken for a scene of bars.
_MAX_STRIPE_SIGMAS = 10


def measure_stripe_sigma(
    planes: FloatArray, noise_sigma: float, criteria: StripeCriteria = STRIPE_CRITERIA
) -> float:
    """Test for offsets that are constant along each row and uncorrelated between rows.

    Parameters
    ----------
    planes : ndarray
        Shape (planes, rows, columns), with NaN at missing pixels.
    noise_sigma : float
        The noise of a pixel, in the planes' units.
    criteria : StripeCriteria

    Returns
    -------
    float
        The sigma of the offsets, or 0 if the test does not show stripes.
    """
    limits = criteria.limits
    measurement = measure_stripe_statistics(planes, criteria.high_order, limits.sign_correlation)
    if measurement is None:
        return 0.0
    statistics, sigma = measurement
    is_striped = (
        statistics.uniformity >= limits.uniformity
        and statistics.quintile_ratio <= limits.quintile_ratio
        and statistics.variance_ratio <= limits.variance_ratio
        and sigma < _MAX_STRIPE_SIGMAS * noise_sigma
    )
    return sigma if is_striped else 0.0


def measure_stripe_statistics(
    planes: FloatArray, high_order: int, min_correlation: float
) -> tuple[StripeStatistics, float] | None:
    """Return the statistics of `planes`, and the offsets' sigma.

    The result is None unless the sign correlation exceeds `min_correlation` by 5 standard errors, and the
    quarters share a positive variance. `variance_ratio` is reduced by its standard error.
    """
    if min(planes.shape[1:]) < MIN_LINE_LENGTH:
        return None
    low = np.diff(compute_segment_means(planes, 4), 2, axis=1)
    high = np.diff(low, high_order - 2, axis=1).reshape(-1, 4)
    signs = np.sign(np.nan_to_num(np.diff(low, 2, axis=1))).reshape(-1, 4)
    low = low.reshape(-1, 4)
    pairs = tuple(zip(*combinations(range(4), 2), strict=True))
    counts, products = (np.abs(signs).T @ np.abs(signs))[pairs], (signs.T @ signs)[pairs]
    is_measured = counts >= max(counts.max() / 4, MIN_LINE_LENGTH - high_order)
    if np.count_nonzero(is_measured) < 3:
        return None
    correlations = products[is_measured] / counts[is_measured]
    correlation = float(correlations.mean())
    if correlation <= max(min_correlation + 5 * math.sqrt(_SIGN_VARIANCE_FACTOR / counts.sum()), 0):
        return None
    low_variance = _measure_common_variance(low) / math.comb(4, 2)
    high_variance = _measure_common_variance(high) / math.comb(2 * high_order, high_order)
    if not (low_variance > 0 and high_variance > 0):
        return None
    magnitudes = np.abs(compute_valid_median(low))
    weak, strong = np.quantile(magnitudes[magnitudes > 0], (0.2, 0.8))
    variance_ratio = low_variance / high_variance / math.exp(_VARIANCE_RATIO_ERROR / math.sqrt(counts.max()))
    statistics = StripeStatistics(
        correlation, correlations.min() / correlation, strong / weak, variance_ratio
    )
    return statistics, math.sqrt((low_variance + high_variance) / 2)


def compute_segment_means(planes: FloatArray, segment_count: int) -> Float64Array:
    """Return the means, without NaN, of `segment_count` equal segments of each row."""
    length = planes.shape[-1] // segment_count
    segments = planes[..., : length * segment_count].reshape(*planes.shape[:-1], segment_count, length)
    means: Float64Array = segments.mean(-1, dtype=float)
    if (is_incomplete := np.isnan(means)).any():
        incomplete = segments[is_incomplete]
        counts = np.count_nonzero(~np.isnan(incomplete), axis=-1)
        means[is_incomplete] = np.nansum(incomplete, -1, float) / np.where(
            2 * counts > length, counts, np.nan
        )
    return means


def _measure_common_variance(profiles: Float64Array) -> float:
    """Return a robust covariance between the columns of `profiles`, of shape (rows, 4)."""
    first, second = profiles[:, (0, 1, 0, 2)], profiles[:, (2, 3, 1, 3)]
    is_valid = (first != 0) & (second != 0)
    common, separate = (compute_valid_median(np.abs(first + sign * second)[is_valid]) for sign in (1, -1))
    return float(_MAD_TO_SIGMA**2 * (common**2 - separate**2) / 4)
