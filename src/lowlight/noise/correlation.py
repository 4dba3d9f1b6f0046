"""Spatial correlation of residuals, which are images minus their expected values."""

import math
from collections.abc import Sequence

import numpy as np

from lowlight.core.types import FloatArray
from lowlight.noise.model import Correlation, compute_lag_correlations

# A smaller correlation coefficient is treated as 0: it changes no denoiser's result measurably.
_MIN_CORRELATION = 0.02
# Demosaicing correlates adjacent pixels by up to 0.6. This filter width, in pixels, gives 0.7.
_SMOOTHING_WIDTH_THRESHOLD = 0.84
_CANDIDATE_WIDTHS = np.arange(0, 3, 0.02)


def measure_lag_correlation(planes: Sequence[FloatArray], lag_y: int, lag_x: int) -> float:
    """Measure the correlation coefficient of residuals at one lag.

    Parameters
    ----------
    planes : sequence of ndarray
        2-D residuals with zero mean. NaN marks missing pixels.
    lag_y, lag_x : int
        Non-negative, in pixels.

    Returns
    -------
    float
        0 if the coefficient is below 0.02 or within four standard errors of 0.
    """
    product_sum = power_sum = null_variance = 0.0
    for plane in planes:
        row_count, column_count = plane.shape
        if row_count > lag_y and column_count > lag_x:
            values = np.nan_to_num(plane)
            shifted, unshifted = values[lag_y:, lag_x:], values[: row_count - lag_y, : column_count - lag_x]
            products = shifted * unshifted
            product_sum += products.sum()
            null_variance += np.vdot(products, products)
            power_sum += np.sum((shifted * shifted + unshifted * unshifted) / 2, where=products != 0)
    is_significant = abs(product_sum) > max(4 * math.sqrt(null_variance), _MIN_CORRELATION * power_sum)
    return float(product_sum / power_sum) if is_significant else 0.0


def fit_correlation(planes: Sequence[FloatArray]) -> Correlation:
    """Fit the Gaussian filter widths that reproduce the correlation of adjacent residuals.

    Parameters
    ----------
    planes : sequence of ndarray
        2-D residuals with zero mean. NaN marks missing pixels.
    """
    coefficients = [max(measure_lag_correlation(planes, *lag), 0) for lag in ((1, 0), (0, 1))]
    if not any(coefficients):
        return Correlation()
    table = [compute_lag_correlations(width, 1)[0] for width in _CANDIDATE_WIDTHS]
    widths = [float(np.interp(value, table, _CANDIDATE_WIDTHS)) if value else 0.0 for value in coefficients]
    return Correlation(*widths)


def check_smoothing(correlation: Correlation) -> list[str]:
    """Return a warning message if `correlation` is wider than any detector produces."""
    if min(correlation.width_y, correlation.width_x) < _SMOOTHING_WIDTH_THRESHOLD:
        return []
    return ["the noise is strongly correlated: the pixels look already denoised, interpolated or compressed"]


def compute_error_inflation(correlation: Correlation) -> float:
    """Compute the factor by which `correlation` increases the standard error of a variance estimate."""
    return float(np.linalg.norm(correlation.autocorrelation(8)))
