"""The correlation of the noise, fitted to the power of each DCT coefficient in flat blocks.

That power is noise plus residual texture. Texture power increases ever more steeply towards low frequencies
and varies between blocks. The power of correlated noise levels off there and is the same in every block.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from lowlight.core.types import Float64Array, IntArray
from lowlight.noise.blind.block_dct import (
    BLOCK_SIZE,
    COEFFICIENT_COUNT,
    DCT_BASIS,
    DETAIL_BAND,
    MIDDLE_BAND,
    RADIAL_FREQUENCY,
)
from lowlight.noise.model import Correlation

_LAGS = np.abs(np.subtract.outer(np.arange(BLOCK_SIZE), np.arange(BLOCK_SIZE)))
# Shape (lags, coefficients). It maps correlations along one axis to the power of each coefficient.
_LAG_TO_POWER = np.einsum("ki,kj,ijl->lk", DCT_BASIS, DCT_BASIS, _LAGS[..., None] == np.arange(BLOCK_SIZE))
# Candidate texture spectra: power laws from photographs to smooth images, and the decays of a microscope.
_FREQUENCY = np.maximum(RADIAL_FREQUENCY, 1)
_TEXTURE_SPECTRA = np.array(
    [_FREQUENCY**-2, _FREQUENCY**-3, _FREQUENCY**-5, np.exp(-0.7 * _FREQUENCY), np.exp(-1.4 * _FREQUENCY)]
)
_WHITE_FRACTIONS = np.array([0, 0.004, 0.015, 0.04, 0.1])
# Candidate correlation coefficients of adjacent pixels. The coarse search uses every fourth.
_CANDIDATE_CORRELATIONS = np.linspace(0, 0.95, 77)
_COARSE_STRIDE = 4
# The model's error is this fraction of a coefficient's power plus this fraction of the mean power. The second
# term keeps the minima of a colour camera's spectrum from biasing the fit at the strong, low frequencies.
_RELATIVE_MODEL_ERROR, _MEAN_POWER_MODEL_ERROR = 0.02, 0.02
# The χ² reduction that a correlation must achieve per axis. The false positive rate is 1 in 10,000.
_MIN_CHI_SQUARED_REDUCTION = 15
# Fine texture produces an apparent correlation of up to this, times the relative excess power of the rougher
# blocks. That bound held on photographs at 10 to 400 photons.
_MAX_TEXTURE_CORRELATION = 0.8


@dataclass(frozen=True, eq=False)
class Spectrum:
    """A fitted decomposition of the power of flat blocks."""

    correlation: Correlation
    noise_power: Float64Array
    """The noise power of each coefficient, for a pixel variance of 1."""
    texture_power: Float64Array
    """The residual texture power of each coefficient, on the same scale."""


WHITE_SPECTRUM = Spectrum(Correlation(), np.ones(COEFFICIENT_COUNT), np.zeros(COEFFICIENT_COUNT))


def compute_noise_power(correlation: Correlation) -> Float64Array:
    """Compute the power of each of the 64 coefficients for noise with `correlation` and a variance of 1."""
    if correlation.is_white:
        return np.ones(COEFFICIENT_COUNT)
    max_lag = BLOCK_SIZE - 1
    lag_correlations = correlation.autocorrelation(max_lag)[max_lag:, max_lag:]
    return np.asarray(_LAG_TO_POWER.T @ lag_correlations @ _LAG_TO_POWER).ravel()


def fit_spectrum(power: Float64Array, rougher_power: Float64Array, block_count: float) -> Spectrum:
    """Fit a correlation and a texture spectrum by grid search.

    Parameters
    ----------
    power : ndarray
        Shape (64,). The mean power of the flattest blocks.
    rougher_power : ndarray
        Shape (64,). The mean power of the next flattest blocks.
    block_count : float
        The effective number of independent blocks in `power`.
    """
    power = np.maximum(power, 1e-6 * power[DETAIL_BAND].mean())
    weak_power_error = np.minimum(_MEAN_POWER_MODEL_ERROR * power[MIDDLE_BAND].mean() / power, 0.15)
    weights = DETAIL_BAND / (2 / block_count + _RELATIVE_MODEL_ERROR**2 + weak_power_error**2)
    textures = np.vstack([_TEXTURE_SPECTRA, np.maximum(rougher_power - power, 0)])
    max_texture_levels = np.append(np.full(len(_TEXTURE_SPECTRA), np.inf), 2)

    candidate_count = len(_CANDIDATE_CORRELATIONS)
    indices_y = indices_x = np.arange(0, candidate_count, _COARSE_STRIDE)
    fine_offsets = np.arange(-_COARSE_STRIDE, _COARSE_STRIDE + 1)
    for _ in ("coarse", "fine"):
        losses, noise_levels, texture_levels = _compute_losses(
            indices_y, indices_x, power, weights, textures, max_texture_levels
        )
        correlated_axis_counts = np.add.outer(np.sign(indices_y), np.sign(indices_x))
        penalties = _MIN_CHI_SQUARED_REDUCTION * correlated_axis_counts[..., None, None]
        best = np.unravel_index(np.argmin(losses + penalties), losses.shape)
        best_y, best_x = indices_y[best[0]], indices_x[best[1]]
        indices_y, indices_x = (np.clip(n + fine_offsets, 0, candidate_count - 1) for n in (best_y, best_x))

    min_correlation, max_correlation = sorted(_CANDIDATE_CORRELATIONS[[best_y, best_x]])
    excess_power = np.mean((rougher_power / power)[MIDDLE_BAND]) - 1
    if max_correlation <= max(_MAX_TEXTURE_CORRELATION * excess_power, 0):
        return WHITE_SPECTRUM
    widths, white_fraction = _get_candidate_table()[0], _WHITE_FRACTIONS[best[2]]
    # Uniform, smooth texture also gives a broad low-frequency peak over white noise. Assuming white noise
    # gives the lower, conservative variance.
    if white_fraction > 0.01 and min_correlation > 0.8:
        return WHITE_SPECTRUM
    correlation = Correlation(widths[best_y], widths[best_x], white_fraction if max_correlation > 0.3 else 0)
    texture_power = texture_levels[best] * textures[best[3]] / max(noise_levels[best], 1e-30)
    return Spectrum(correlation, compute_noise_power(correlation), texture_power)


@cache
def _get_candidate_table() -> tuple[Float64Array, Float64Array]:
    """Get the filter width of each candidate correlation, and its coefficient powers along one axis."""

    def compute_correlations(widths: Float64Array) -> Float64Array:
        taps = np.exp(-0.5 * (np.arange(-12, 13) / np.maximum(widths, 1e-3)[:, None]) ** 2)
        sums = np.stack([np.sum(taps[:, lag:] * taps[:, : 25 - lag], 1) for lag in range(BLOCK_SIZE)], 1)
        return np.asarray(sums / sums[:, :1])

    grid_widths = np.linspace(0.25, 2.3, 150)
    adjacent_correlations = compute_correlations(grid_widths)[:, 1]
    widths = np.interp(_CANDIDATE_CORRELATIONS, adjacent_correlations, grid_widths, left=0).round(3)
    return widths, compute_correlations(widths) @ _LAG_TO_POWER


def _compute_losses(
    indices_y: IntArray,
    indices_x: IntArray,
    power: Float64Array,
    weights: Float64Array,
    textures: Float64Array,
    max_texture_levels: Float64Array,
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Compute the loss, noise level and texture level per (Y width, X width, white fraction, texture)."""
    # The residual is model/power − 1, so power above the model is penalised less than power below it.
    axis_powers = _get_candidate_table()[1]
    power_y, power_x = axis_powers[indices_y], axis_powers[indices_x]
    linear_weights, quadratic_weights = weights / power, weights / power**2
    white = _WHITE_FRACTIONS[:, None]

    def project_on_filtered_noise(values: Float64Array, exponent: int = 1) -> Float64Array:
        planes = values.reshape(-1, BLOCK_SIZE, BLOCK_SIZE)
        return np.moveaxis(power_y**exponent @ planes @ power_x.T**exponent, 0, -1)[:, :, None]

    def project_on_noise(values: Float64Array) -> Float64Array:
        return np.asarray((1 - white) * project_on_filtered_noise(values) + white * values.sum(-1))

    # The 2 × 2 normal equations for the two levels: a Gram matrix and a right-hand side (rhs).
    noise_rhs, texture_rhs = project_on_noise(linear_weights), textures @ linear_weights
    noise_gram = (
        (1 - white) ** 2 * project_on_filtered_noise(quadratic_weights, 2)
        + 2 * white * project_on_noise(quadratic_weights)
        - white**2 * quadratic_weights.sum()
    )
    cross_gram, texture_gram = project_on_noise(quadratic_weights * textures), textures**2 @ quadratic_weights
    determinant = noise_gram * texture_gram - cross_gram**2 + 1e-30
    texture_levels = (noise_gram * texture_rhs - cross_gram * noise_rhs) / determinant
    texture_levels = np.clip(texture_levels, 0, max_texture_levels)
    noise_levels = np.maximum((noise_rhs - cross_gram * texture_levels) / noise_gram, 0)
    losses = (
        weights.sum()
        + noise_levels * (noise_gram * noise_levels + 2 * cross_gram * texture_levels - 2 * noise_rhs)
        + texture_levels * (texture_gram * texture_levels - 2 * texture_rhs)
    )
    return losses, noise_levels, texture_levels
