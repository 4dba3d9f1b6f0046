"""A fast consistency check of a given noise model against the pixels."""

import numpy as np

from lowlight.core.types import FloatArray
from lowlight.noise.blind.block_dct import HIGH_BAND, LOW_BAND, MIDDLE_BAND, SLOPE_BAND, transform_blocks
from lowlight.noise.blind.spectrum import compute_noise_power
from lowlight.noise.blind.variance_curve import MIN_BLOCK_COUNT, SATURATION_MARGIN_SIGMAS
from lowlight.noise.model import Correlation

# Power above the model is noise, not texture, only if the middle-to-high band power ratio is below this.
_MAX_BAND_POWER_RATIO = 1.25
# If the correlation leaves less than this fraction of the variance in the high band, texture dominates it.
_MIN_HIGH_BAND_FRACTION = 0.01


def compute_variance_ratio(
    counts: FloatArray,
    has_shot_noise: bool,
    read_variance: float,
    correlation: Correlation,
    saturation: float,
) -> float | None:
    """Compute the ratio of measured to modelled variance, if it is clearly below 1/2 or above 2.

    Parameters
    ----------
    counts : ndarray
        Shape (planes, rows, columns), in the units of `Tile.counts`. NaN marks missing pixels.
    has_shot_noise : bool
        Whether the modelled variance includes the mean count.
    read_variance : float
        In the squared units of `counts`.
    correlation : Correlation
    saturation : float
        The clipping level in the units of `counts`, or infinity.

    Returns
    -------
    float or None
        None if the pixels are consistent with the model, or insufficient to test it.
    """
    blocks, noise_power = transform_blocks(counts), compute_noise_power(correlation)
    expected = np.maximum(has_shot_noise * blocks.means + read_variance, 1e-6)
    is_unsaturated = blocks.means + SATURATION_MARGIN_SIGMAS * np.sqrt(expected) < saturation
    valid_mask = ~blocks.has_constant_neighbour & is_unsaturated
    if valid_mask.sum() < 2 * MIN_BLOCK_COUNT:
        return None
    slope_power, low_power, middle_power, high_power = (
        blocks.compute_band_power(band * noise_power, noise_power)[valid_mask]
        for band in (SLOPE_BAND, LOW_BAND, MIDDLE_BAND, HIGH_BAND)
    )
    expected, minimum = expected[valid_mask], blocks.minima.min()
    # A block that is clipped at the minimum has at least the variance of its shot noise.
    shot_variance = has_shot_noise * (blocks.means[valid_mask] - minimum)
    lower_bound = np.where(blocks.minima[valid_mask] > minimum, expected, np.minimum(expected, shot_variance))
    flattest = np.argsort(slope_power / expected)[: len(expected) // 2]
    total_ratio = float(high_power[flattest].sum() / expected[flattest].sum())
    # A model that omits a correlation is still correct in some band, so every band must be too low.
    max_power = max(power[flattest].sum() for power in (low_power, middle_power, high_power))
    if max_power < 0.5 * lower_bound[flattest].sum():
        return total_ratio
    if np.average(noise_power, weights=HIGH_BAND) < _MIN_HIGH_BAND_FRACTION:
        return None
    ratio = min(float(np.median(high_power[flattest] / expected[flattest])), total_ratio)
    band_ratio = np.median(middle_power[flattest] / (high_power[flattest] + 1e-20))
    return ratio if ratio > 2 and band_ratio < _MAX_BAND_POWER_RATIO else None
