"""The exact Poisson-Gaussian log-likelihood and its derivatives, in photoelectrons.

A pixel's count is c = k + N(0, σ²) with k ~ Poisson(λ), so p(c) = Σₖ Poisson(k; λ) N(c; k, σ²). For a clipped
or coarsely quantised pixel, the probability of the interval that contains c replaces the density.

The terms are log-concave in k, so summation starts at the largest and stops where they become negligible.
A wide sum uses every h-th term: the trapezoid rule on a near-Gaussian function has a relative error of about
exp(−2π² var / h²). The cost per pixel is therefore bounded at any photon count. Each derivative is a
weighted mean over the terms.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from lowlight.core.types import Float64Array
from lowlight.kernels.jit import compile_inline, compile_kernel

# Lower bound on λ, which keeps the log-likelihood finite for a photon detected where none is expected.
MIN_EXPECTED_PHOTONS = 1e-6
# Lower bounds on σ, in quantisation steps and in photoelectrons. The density is undefined at σ = 0.
MIN_SIGMA_STEPS, MIN_SIGMA_ELECTRONS = 0.1, 1e-3
# Above this variance, in steps², quantisation equals additive Gaussian noise to 1 part in 10⁴.
_GAUSSIAN_QUANTISATION_VARIANCE = 0.5
# Summation stops at terms below exp(−17) = 4e-8 times the largest.
_LOG_TERM_CUTOFF = 17.0
# From this variance of k onwards, the sum is strided by the standard deviation of k.
_MIN_STRIDED_VARIANCE = 36
# Represents the open end of an interval.
_UNBOUNDED = 1e30
_SQRT_TAU = math.sqrt(math.tau)


def compute_likelihood_terms(
    counts: Float64Array,
    expected_photons: Float64Array,
    read_variance: float | Float64Array,
    quantisation_step: float | Float64Array,
    clipping_signs: NDArray[np.int8],
) -> Float64Array:
    """Compute each pixel's log-likelihood and its derivatives.

    Parameters
    ----------
    counts, expected_photons : ndarray of shape (pixel_count,)
        c and λ, in photoelectrons.
    read_variance : float or ndarray
        σ², in photoelectrons², including the quantisation variance ``quantisation_step**2 / 12``.
    quantisation_step : float or ndarray
        In photoelectrons; 0 for unquantised data.
    clipping_signs : ndarray of shape (pixel_count,)
        +1 where the unclipped value is at least `counts`, −1 where it is at most `counts`, otherwise 0.

    Returns
    -------
    ndarray of shape (5, pixel_count)
        The log-likelihood, and its derivatives with respect to λ, c, σ² and `quantisation_step`.
        For an unclipped pixel the likelihood is a density per photoelectron.
    """
    terms = np.empty((5, len(counts)))
    read_variances, steps = (
        np.full(len(counts), value, float) for value in (read_variance, quantisation_step)
    )
    _fill_terms(counts, expected_photons, read_variances, steps, clipping_signs, _get_log_factorials(), terms)
    return terms


@cache
def _get_log_factorials() -> Float64Array:
    return np.array([math.lgamma(k + 1) for k in range(8192)])


@compile_kernel
def _fill_terms(
    counts: Float64Array,
    expected_photons: Float64Array,
    read_variances: Float64Array,
    steps: Float64Array,
    clipping_signs: NDArray[np.int8],
    log_factorials: Float64Array,
    terms: Float64Array,
) -> None:
    for index in range(len(counts)):
        count, variance, step = counts[index], read_variances[index], steps[index]
        mean, clipping_sign = max(expected_photons[index], MIN_EXPECTED_PHOTONS), clipping_signs[index]
        lower = upper = count
        is_interval = clipping_sign != 0 or variance < _GAUSSIAN_QUANTISATION_VARIANCE * step * step
        if is_interval:
            variance = max(variance - step * step / 12, (MIN_SIGMA_STEPS * step) ** 2)
            lower = -_UNBOUNDED if clipping_sign < 0 else count - step / 2
            upper = _UNBOUNDED if clipping_sign > 0 else count + step / 2
        variance = max(variance, MIN_SIGMA_ELECTRONS**2)
        mode = _estimate_mode(min(max(mean, lower), upper), mean, variance)
        posterior_variance = 1 / (1 / (mode + 1) + 1 / variance)
        step_derivative = 0.0
        if not is_interval and variance > 0.09 and posterior_variance < _MIN_STRIDED_VARIANCE:
            log_likelihood, posterior_mean, count_derivative, variance_derivative = _sum_by_recurrence(
                count, mean, variance, mode, log_factorials
            )
        else:
            stride = (
                1.0 if posterior_variance < _MIN_STRIDED_VARIANCE else np.floor(math.sqrt(posterior_variance))
            )
            if clipping_sign != 0:  # a half-open interval spans the full width of the Poisson distribution
                stride = max(stride, np.floor(math.sqrt(mean) / 200))
            log_likelihood, posterior_mean, lower_derivative, upper_derivative, variance_derivative = (
                _sum_in_log_domain(lower, upper, mean, variance, mode, stride, log_factorials)
            )
            count_derivative = lower_derivative + upper_derivative
            if is_interval:
                step_derivative = (upper_derivative - lower_derivative) / 2 - variance_derivative * step / 6
                if clipping_sign == 0:
                    log_likelihood -= math.log(step)
                    step_derivative -= 1 / step
        terms[0, index] = log_likelihood
        terms[1, index] = posterior_mean / mean - 1
        terms[2, index] = count_derivative
        terms[3, index] = variance_derivative
        terms[4, index] = step_derivative


@compile_inline
def _estimate_mode(count: float, mean: float, variance: float) -> float:
    """Return the approximate k of the largest term."""
    k = max(mean * (variance + count) / (mean + variance), 0.0)
    if (count - mean) ** 2 > 25 * (mean + variance):  # the Gaussian approximation fails beyond 5 σ
        for _ in range(8):
            slope = math.log(mean / (k + 0.5)) + (count - k) / variance
            k = max(k + slope / (1 / (k + 0.5) + 1 / variance), 0.0)
    return float(np.rint(min(k, 1e15)))


@compile_inline
def _compute_log_poisson(k: float, mean: float, log_mean: float, log_factorials: Float64Array) -> float:
    if k < len(log_factorials):
        return float(k * log_mean - mean - log_factorials[int(k)])
    # Stirling's series, rearranged to avoid cancellation of large terms.
    log_ratio = math.log1p((mean - k) / k) if mean > k / 2 else log_mean - math.log(k)
    return k * log_ratio - (mean - k) - 0.5 * math.log(math.tau * k) - 1 / (12 * k)


@compile_inline
def _sum_by_recurrence(
    count: float, mean: float, variance: float, mode: float, log_factorials: Float64Array
) -> tuple[float, float, float, float]:
    """Return the log of the sum, the mean of k, and the derivatives with respect to `count` and σ²."""
    # This is the common case. Each term is computed from the previous one, with no exponential in the loops.
    residual, precision = count - mode, 1 / variance
    ratio_decay, initial_ratio = math.exp(-precision), math.exp((residual - 0.5) * precision)
    total, first_moment, second_moment = 1.0, 0.0, 0.0
    term, ratio, distance = 1.0, initial_ratio * mean, 0.0
    while term > math.exp(-_LOG_TERM_CUTOFF):
        distance += 1
        term *= ratio / (mode + distance)
        ratio *= ratio_decay
        total += term
        first_moment += term * distance
        second_moment += term * distance * distance
    term, ratio, distance = 1.0, ratio_decay / (initial_ratio * mean), 0.0
    while term > math.exp(-_LOG_TERM_CUTOFF) and mode + distance > 0:
        term *= ratio * (mode + distance)
        ratio *= ratio_decay
        distance -= 1
        total += term
        first_moment += term * distance
        second_moment += term * distance * distance
    first_moment, second_moment = first_moment / total, second_moment / total
    log_sum = (
        _compute_log_poisson(mode, mean, math.log(mean), log_factorials)
        - 0.5 * residual * residual * precision
    )
    log_sum += math.log(total * math.sqrt(precision) / _SQRT_TAU)
    mean_squared_residual = residual * residual - 2 * residual * first_moment + second_moment
    return (
        log_sum,
        mode + first_moment,
        (first_moment - residual) * precision,
        0.5 * precision * (mean_squared_residual * precision - 1),
    )


@compile_inline
def _sum_in_log_domain(
    lower: float,
    upper: float,
    mean: float,
    variance: float,
    mode: float,
    stride: float,
    log_factorials: Float64Array,
) -> tuple[float, float, float, float, float]:
    """Return the log of the sum, the mean of k, and the derivatives with respect to `lower`, `upper`, σ²."""
    sigma, log_mean = math.sqrt(variance), math.log(mean)
    max_log_term, total, first_moment = -1e300, 0.0, 0.0
    lower_sum, upper_sum, log_sigma_sum = 0.0, 0.0, 0.0
    k, increment = mode, stride
    for _ in range(100_000):
        lower_z = (lower - k) / sigma
        if lower == upper:
            log_term, log_sigma_derivative = -0.5 * lower_z * lower_z, lower_z * lower_z - 1
            lower_derivative, upper_derivative = -lower_z, 0.0
        else:
            log_term, lower_derivative, upper_derivative, log_sigma_derivative = _compute_log_normal_mass(
                lower_z, (upper - k) / sigma
            )
        log_term += _compute_log_poisson(k, mean, log_mean, log_factorials)
        weight = math.exp(-abs(log_term - max_log_term))
        if log_term > max_log_term:  # rescale the sums to the new maximum
            total *= weight
            first_moment *= weight
            log_sigma_sum *= weight
            lower_sum *= weight
            upper_sum *= weight
            max_log_term, weight = log_term, 1.0
        total += weight
        first_moment += weight * (k - mode)
        log_sigma_sum += weight * log_sigma_derivative
        lower_sum += weight * lower_derivative
        upper_sum += weight * upper_derivative
        k += increment
        if k < 0 or log_term < max_log_term - _LOG_TERM_CUTOFF:
            if increment < 0 or mode < stride:
                break
            k, increment = mode - stride, -stride
    log_sum = max_log_term + math.log(total * stride / (sigma * _SQRT_TAU if lower == upper else 1.0))
    scale = 1 / (total * sigma)
    return (
        log_sum,
        mode + first_moment / total,
        lower_sum * scale,
        upper_sum * scale,
        log_sigma_sum * scale / (2 * sigma),
    )


@compile_inline
def _compute_log_normal_mass(lower_z: float, upper_z: float) -> tuple[float, float, float, float]:
    """Return log(Φ(upper_z) − Φ(lower_z)) and its derivatives with respect to both limits and log σ."""
    is_reflected = lower_z + upper_z < 0  # erfc is accurate only in the upper tail
    if is_reflected:
        lower_z, upper_z = -upper_z, -lower_z
    if lower_z > 30:
        log_mass = -0.5 * lower_z * lower_z - math.log(lower_z * _SQRT_TAU)
        lower_density, upper_density = lower_z, 0.0
    else:
        mass = max(0.5 * (math.erfc(lower_z / math.sqrt(2)) - math.erfc(upper_z / math.sqrt(2))), 1e-300)
        log_mass, scale = math.log(mass), 1 / (mass * _SQRT_TAU)
        lower_density = math.exp(-0.5 * lower_z * lower_z) * scale
        upper_density = math.exp(-0.5 * upper_z * upper_z) * scale
    log_sigma_derivative = lower_z * lower_density - upper_z * upper_density
    if is_reflected:
        return log_mass, -upper_density, lower_density, log_sigma_derivative
    return log_mass, -lower_density, upper_density, log_sigma_derivative
