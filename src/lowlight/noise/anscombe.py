"""The generalised Anscombe transform and its inverses (Mäkitalo and Foi 2013), in photoelectrons."""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
from numpy.typing import ArrayLike

from lowlight.core.registry import INVERSES
from lowlight.core.types import Array, Float32Array, Float64Array, FloatArray, IntArray

# The exact inverse is a parabola plus a correction below 1/4, tabulated against z − z₀, where z₀ is the
# expected transform of zero photons. With 256 entries per unit the nearest entry is within 0.001 photon.
# Beyond 16 units (74 photons) the correction is constant.
_ENTRIES_PER_UNIT, _TABLE_SIZE = 256, 4096
# For a read noise map, tables are interpolated on this grid of sigmas. Larger sigmas share the last table.
_SIGMA_STEP, _SIGMA_COUNT = 1 / 16, 65

type _CorrectionLookup = Callable[[int | IntArray], np.float32 | FloatArray]


def apply_anscombe(counts: float | Array, read_variance: float | FloatArray) -> Float32Array:
    """Apply the generalised Anscombe transform, which stabilises the noise variance at about 1.

    Parameters
    ----------
    counts : ndarray
        In photoelectrons. NaN is propagated.
    read_variance : float or ndarray
        In photoelectrons², broadcastable to `counts`.

    Returns
    -------
    ndarray
        ``2 sqrt(max(counts + 3/8 + read_variance, 0))``, as float32.
    """
    values = np.asarray(np.add(counts, read_variance + 3 / 8, dtype=np.float32))
    np.sqrt(np.maximum(values, 0, out=values), out=values)
    values *= 2
    return values


def apply_inverse_anscombe(
    values: ArrayLike, read_variance: float | FloatArray, method: str = "exact"
) -> Float32Array:
    """Convert denoised values of `apply_anscombe` to expected counts.

    Parameters
    ----------
    values : array_like
        NaN is propagated.
    read_variance : float or ndarray
        In photoelectrons², broadcastable to `values`.
    method : {"exact", "closed_form", "asymptotic", "algebraic"}
        "exact" extrapolates linearly below the transform of zero photons, so that an empty background
        stays unbiased.

    Returns
    -------
    ndarray
        In photoelectrons, as float32.
    """
    validate_inverse_method(method)
    z, variance = np.asarray(values, np.float32), np.asarray(read_variance, np.float32)
    if method == "exact":
        return _apply_exact_inverse(z, variance)
    if method == "closed_form":
        min_z = np.float32(np.sqrt(3 / 2))
        z = np.maximum(z, min_z)
        counts = z * z / 4 + (min_z / 4 + (5 * min_z / 8 / z - 11 / 8) / z) / z - 1 / 8 - variance
        return np.asarray(np.maximum(counts, 0))
    bias = 1 / 8 if method == "asymptotic" else 3 / 8
    return np.asarray(np.square(np.maximum(z, 0)) / 4 - bias - variance)


def validate_inverse_method(method: object) -> None:
    """Raise ValueError unless `method` is the name of an inverse transform."""
    if not isinstance(method, str) or method not in INVERSES:
        raise ValueError(f"method must be one of {', '.join(INVERSES)}, not {method!r}")


def compute_expected_anscombe(photons: ArrayLike, read_variance: float) -> Float64Array:
    """Compute the expectation of `apply_anscombe` under Poisson-Gaussian noise.

    Parameters
    ----------
    photons : array_like
        1-D expected counts, in photoelectrons, up to 100.
    read_variance : float
        In photoelectrons².

    Returns
    -------
    ndarray
        The same shape as `photons`.
    """
    rates, counts = np.asarray(photons, float)[:, None], np.arange(200)
    probabilities = np.cumprod(np.concatenate([np.exp(-rates), rates / counts[1:]], axis=1), axis=1)
    centres = counts[:, None] + 3 / 8 + read_variance
    if read_variance < 1e-6:
        return np.asarray(probabilities @ (2 * np.sqrt(centres[:, 0])))
    # Substituting u = sqrt(x) makes the integrand smooth at 0, so the midpoint rule converges rapidly.
    half_width = 7 * np.sqrt(read_variance)
    lower, upper = np.sqrt(np.maximum(centres - half_width, 0)), np.sqrt(centres + half_width)
    u = lower + (upper - lower) * (np.arange(32) + 0.5) / 32
    density = np.exp(-0.5 * (u * u - centres) ** 2 / read_variance) / np.sqrt(2 * np.pi * read_variance)
    return np.asarray(probabilities @ np.mean(4 * u * u * density * (upper - lower), axis=1))


def _compute_correction_table(read_variance: float) -> tuple[float, Float32Array]:
    """Compute z₀, and the table of corrections that the exact inverse adds to (z² − z₀²)/4."""
    photons = np.linspace(0, 10, 101) ** 2
    z = compute_expected_anscombe(photons, read_variance)
    distances = np.arange(_TABLE_SIZE) / _ENTRIES_PER_UNIT
    corrections = np.interp(distances, z - z[0], photons - (z * z - z[0] ** 2) / 4)
    return float(z[0]), corrections.astype(np.float32)


_get_correction_table = lru_cache(maxsize=32)(_compute_correction_table)


@cache
def _get_sigma_grid_tables() -> tuple[Float64Array, Float64Array, Float32Array]:
    """Get σ², z₀²/4 − σ² and the concatenated correction tables for the grid of sigmas."""
    variances = (np.arange(_SIGMA_COUNT) * _SIGMA_STEP) ** 2
    zero_levels, tables = zip(*map(_compute_correction_table, variances), strict=True)
    return variances, np.square(zero_levels) / 4 - variances, np.concatenate(tables)


def _create_correction_lookup(read_variance: Float32Array) -> tuple[FloatArray, _CorrectionLookup]:
    """Return z₀ and a function from table index to correction, both per pixel for a variance map."""
    if read_variance.size == 1:
        zero_level, table = _get_correction_table(read_variance.item())
        return np.asarray(zero_level, np.float32), table.take

    variances, excesses, tables = _get_sigma_grid_tables()
    sigma = np.sqrt(read_variance)
    excess = np.interp(sigma, np.sqrt(variances), excesses).astype(np.float32)
    fraction, table_index = np.modf(np.minimum(sigma / _SIGMA_STEP, _SIGMA_COUNT - 1.001))
    table_start = table_index.astype(np.intp) * _TABLE_SIZE

    def interpolate_correction(index: int | IntArray) -> FloatArray:
        lower = tables.take(table_start + index)
        return np.asarray(lower + fraction * (tables.take(table_start + index + _TABLE_SIZE) - lower))

    return 2 * np.sqrt(read_variance + excess), interpolate_correction


def _apply_exact_inverse(z: Float32Array, read_variance: Float32Array) -> Float32Array:
    zero_level, get_correction = _create_correction_lookup(read_variance)
    distance = z - zero_level
    # fmin and fmax map NaN to a valid index; the parabola term propagates the NaN to the result.
    index = np.fmax(np.fmin(distance * _ENTRIES_PER_UNIT + 0.5, _TABLE_SIZE - 1), 0).astype(np.intp)
    slope_at_zero = zero_level / 2 + _ENTRIES_PER_UNIT * get_correction(1)
    slope = np.where(distance < 0, slope_at_zero, (z + zero_level) / 4)
    return np.asarray(distance * slope + get_correction(index), np.float32)
