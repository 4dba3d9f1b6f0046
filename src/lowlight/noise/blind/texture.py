"""Separation of texture from noise among blocks of one intensity level.

After division by the noise spectrum, noise has the same power in every band. Texture power decreases with
frequency and is spatially clustered. Rough blocks therefore get low weights, and the remaining texture is
removed by extrapolation over the bands.
"""

from dataclasses import dataclass

import numpy as np

from lowlight.core.types import Float64Array, IntArray
from lowlight.noise.blind.block_dct import (
    HIGH_BAND,
    LOW_BAND,
    MIDDLE_BAND,
    RADIAL_FREQUENCY,
    SLOPE_BAND,
    DctBlocks,
)
from lowlight.noise.blind.spectrum import Spectrum
from lowlight.noise.regression import compute_bin_means

_AXIS_BAND = MIDDLE_BAND & (RADIAL_FREQUENCY > 4.4)
_HIGH_SUBBANDS = [HIGH_BAND & (np.clip(RADIAL_FREQUENCY // 1.5, 3, 5) == index) for index in (3, 4, 5)]
_BAND_MASKS = np.array([LOW_BAND, MIDDLE_BAND & ~_AXIS_BAND, _AXIS_BAND, *_HIGH_SUBBANDS])

# These constants were tuned together on about 200 simulated exposures of fluorescence images and photographs.
# The weight of a block's own coefficients in its roughness, relative to its neighbours'.
_OWN_ROUGHNESS_WEIGHT = 0.15
# A block's weight is 1/4 when texture is expected to add this fraction to its power.
_TEXTURE_TOLERANCE = 0.03
# The relative deviation, per band, of one level's texture profile from the image's.
_PROFILE_ERROR = 0.6
# The fraction of the high-frequency texture that may be present, undetected, in every band.
_UNDETECTED_TEXTURE_FRACTION = 0.3
# The minimum prior variance of the texture amplitude, relative to the variance of its estimate.
_MIN_PRIOR_VARIANCE_RATIO = 0.25
# The weight of the default profile, added to the measured one. 0.05 biased steep, smooth scenes by 14 %.
_DEFAULT_PROFILE_WEIGHT = 0.01
# The relative error of a fitted spectrum, at average power.
_SPECTRUM_ERROR = 0.02


@dataclass(frozen=True, eq=False)
class BandPowers:
    """The power of each block in a few bands, scaled so that pure noise gives the pixel variance."""

    powers: Float64Array
    """Shape (bands, blocks)."""
    coefficient_counts: Float64Array
    """Per band."""
    spectrum_errors: Float64Array
    """Per band, the relative error that the fitted spectrum may introduce."""
    initial_weights: Float64Array
    """Per band, the weights of `estimate_initial_variance`. They sum to 1."""
    default_profile: Float64Array
    """Per band, the power of a texture proportional to the frequency to the power −3."""
    held_out_power: Float64Array
    """Per block, the power of coefficients that are in none of the bands."""
    coarse_power: Float64Array
    """Per block, the low-frequency power that contributes to the roughness of its neighbours."""

    @classmethod
    def from_blocks(cls, blocks: DctBlocks, spectrum: Spectrum) -> BandPowers:
        """Group the coefficients of `blocks` into bands, and divide by the noise power of `spectrum`."""
        noise_power = spectrum.noise_power
        # Correlated noise is weak at high frequencies, so it must be measured at lower ones.
        is_broadband = noise_power[HIGH_BAND].mean() > 0.6
        band_masks = _BAND_MASKS[1:] if is_broadband else _BAND_MASKS
        coefficient_counts, noise_sums = band_masks.sum(1).astype(float), band_masks @ noise_power
        powers = np.einsum("bk,jk->jb", blocks.powers, (band_masks / noise_sums[:, None]).astype(np.float32))
        spectrum_errors = np.minimum(_SPECTRUM_ERROR * (1 + coefficient_counts / noise_sums), 0.15)
        spectrum_errors *= not spectrum.correlation.is_white
        texture_ratios = band_masks @ spectrum.texture_power / noise_sums
        initial_weights = 1 / (1 / coefficient_counts + 100 * spectrum_errors**2 + texture_ratios**2)
        initial_weights[: 2 * is_broadband] = 0
        default_profile = band_masks @ np.maximum(RADIAL_FREQUENCY, 1) ** -3.0 / noise_sums
        held_out_band, coarse_band = (LOW_BAND, MIDDLE_BAND) if is_broadband else (SLOPE_BAND, LOW_BAND)
        return cls(
            powers=powers.astype(float),
            coefficient_counts=coefficient_counts,
            spectrum_errors=spectrum_errors,
            initial_weights=initial_weights / initial_weights.sum(),
            default_profile=default_profile / default_profile[0],
            held_out_power=blocks.compute_band_power(held_out_band, noise_power),
            coarse_power=blocks.compute_band_power(coarse_band, noise_power),
        )

    def estimate_initial_variance(self) -> Float64Array:
        """Estimate each block's variance as a weighted mean of its bands, with no texture correction."""
        return np.asarray(np.einsum("j,jb->b", self.initial_weights, self.powers))

    def compute_roughness(self, blocks: DctBlocks, variance: Float64Array) -> Float64Array:
        """Compute a texture score per block that averages 0 for pure noise and is independent of `powers`."""
        neighbour_ratio = blocks.average_neighbours(np.minimum(self.coarse_power / variance, 20))
        own_ratio = np.minimum(self.held_out_power / variance, 100)
        return np.asarray(neighbour_ratio - 1 + _OWN_ROUGHNESS_WEIGHT * (own_ratio - 1))

    def fit_texture_profile(
        self, bin_indices: IntArray, power_ratios: Float64Array, roughness: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        """Regress `power_ratios`, of shape (bands, blocks), on `roughness` within each level bin.

        Returns a weight per block, and the texture's power per band with a maximum of 1.
        """
        weights = 1 / (1 + np.maximum(roughness, 0) ** 2 / 4)
        centred = weights * (roughness - compute_bin_means(bin_indices, roughness, weights)[bin_indices])
        covariances = np.einsum("jb,b->j", np.minimum(power_ratios, 40), centred)
        slopes = np.maximum(covariances / (np.sum(centred * roughness) + 1e-30), 0)
        excess_power = (self.initial_weights @ slopes) * np.maximum(roughness, 0)
        profile = slopes + _DEFAULT_PROFILE_WEIGHT * self.default_profile
        return 1 / (1 + (excess_power / _TEXTURE_TOLERANCE) ** 2) ** 2, profile / profile.max()

    def extrapolate_variances(
        self, level_powers: Float64Array, block_counts: Float64Array, profile: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        """Estimate each level's variance and its relative error from `level_powers` (levels, bands).

        This is generalised least squares for ``variance + amplitude * profile``, with the amplitude shrunk
        towards 0 where it is not significant. A smooth level then uses every band, and a rough level only
        the highest. `block_counts` is the effective number of blocks per level.
        """
        sampling_variance = 2 / self.coefficient_counts / block_counts[:, None]
        weights = 1 / (sampling_variance + self.spectrum_errors**2)
        contrast = profile - (weights @ profile / weights.sum(1))[:, None]
        amplitude_variance = 1 / (np.sum(weights * contrast**2, 1) + 1e-12)
        initial_variances = level_powers @ self.initial_weights
        amplitude = amplitude_variance * np.sum(weights * contrast * level_powers, 1) / initial_variances
        prior_variance = np.maximum(amplitude**2 - amplitude_variance, 0)
        prior_variance += _MIN_PRIOR_VARIANCE_RATIO * amplitude_variance
        profile_variance = prior_variance[:, None] * (_PROFILE_ERROR * profile) ** 2

        weights = 1 / (sampling_variance + self.spectrum_errors**2 + profile_variance)
        weights *= 1 - profile * (weights @ profile / (1 / prior_variance + weights @ profile**2))[:, None]
        weights /= weights.sum(1, keepdims=True)
        variances = np.maximum(np.sum(weights * level_powers, 1), 0.6 * level_powers.min(1))

        # The spectrum's error is the same at every level, so it does not contribute to their scatter.
        squared_errors = np.sum(weights**2 * (sampling_variance + profile_variance), 1)
        squared_errors += prior_variance * (weights @ profile) ** 2
        significant_amplitude = np.maximum(amplitude - np.sqrt(amplitude_variance), 0)
        undetected_texture = _UNDETECTED_TEXTURE_FRACTION * profile[-3] * significant_amplitude
        return variances, np.sqrt(squared_errors + undetected_texture**2)
