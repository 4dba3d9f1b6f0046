"""Measurement of variance against mean, excluding the contribution of texture."""

import numpy as np

from lowlight.core.types import BoolArray, Float64Array, FloatArray
from lowlight.noise.blind.block_dct import (
    BLOCK_SIZE,
    DETAIL_BAND,
    HIGH_BAND,
    LOW_BAND,
    MIDDLE_BAND,
    SLOPE_BAND,
    DctBlocks,
)
from lowlight.noise.blind.spectrum import WHITE_SPECTRUM, Spectrum, fit_spectrum
from lowlight.noise.blind.texture import BandPowers
from lowlight.noise.model import Correlation
from lowlight.noise.quantisation import IntensityRange
from lowlight.noise.regression import (
    VarianceCurve,
    assign_level_bins,
    compute_bin_means,
    interpolate_median_power,
)

MIN_BLOCK_COUNT = 12
# Levels within this many sigmas of saturation lose over 2 % of their variance, and are excluded.
SATURATION_MARGIN_SIGMAS = 2.3
# A pixel is hot or cold beyond this many sigmas plus as many photons, since low counts have a long tail.
_OUTLIER_SIGMAS = 5
# For noise of any correlation, the quartiles of the power of flat blocks differ by less than this factor.
# In crowded star fields and drawings they differ by more.
_MAX_QUARTILE_RATIO = 2.3


def measure_block_curve(
    blocks: DctBlocks, intensity_range: IntensityRange, redundancy: float = 1
) -> tuple[VarianceCurve, Correlation]:
    """Measure the variance curve and the correlation from DCT blocks.

    Parameters
    ----------
    blocks : DctBlocks
        At least `MIN_BLOCK_COUNT`, in the normalised units of `intensity_range`.
    intensity_range : IntensityRange
    redundancy : float
        The number of overlapping blocks that are equivalent to one independent block.
    """
    means = blocks.means
    minimum = intensity_range.normalise_values(intensity_range.minimum)
    saturation = intensity_range.normalised_saturation
    unpadded_mask = _restrict_mask(np.ones(len(blocks), bool), ~blocks.has_constant_neighbour, 0.3)
    signal = np.maximum(means - blocks.minima[unpadded_mask].min(), 1e-10)

    def select_valid_blocks(variance: Float64Array) -> BoolArray:
        # variance / signal is the gain for sparse counts, and is small otherwise.
        sigma = np.sqrt(variance)
        is_inlier = blocks.max_residuals < _OUTLIER_SIGMAS * (sigma + variance / signal)
        is_unsaturated = means + SATURATION_MARGIN_SIGMAS * sigma < saturation
        return _restrict_mask(_restrict_mask(unpadded_mask, is_inlier), is_unsaturated)

    # Hot pixels move their blocks to otherwise empty level bins, in which they would set the median.
    inlier_mask = _restrict_mask(unpadded_mask, ~blocks.has_outlier, 0.3)
    detail_variance = interpolate_median_power(means, blocks.compute_band_power(DETAIL_BAND), inlier_mask)
    valid_mask = select_valid_blocks(detail_variance)
    spectrum = _estimate_spectrum(blocks, valid_mask, redundancy)
    bands = BandPowers.from_blocks(blocks, spectrum)
    block_variances = bands.estimate_initial_variance()
    for _ in range(2):  # Each iteration rejects outliers that larger ones had masked.
        variance = interpolate_median_power(means, block_variances, valid_mask)
        variance = np.where(means > means[valid_mask].max(), detail_variance, variance)
        valid_mask = select_valid_blocks(variance)

    # A block's own mean is noisy, and binning on it would reduce the slope by up to 3 %. The mean of its
    # neighbours is independent of its noise, and is used wherever the two agree.
    tolerance = 3 * np.sqrt(variance * spectrum.noise_power[0]) / BLOCK_SIZE
    levels = np.clip(blocks.average_neighbours(means), means - tolerance, means + tolerance)
    variance = interpolate_median_power(levels, block_variances, valid_mask)
    roughness = bands.compute_roughness(blocks, variance)[valid_mask]
    bin_indices, powers = assign_level_bins(levels[valid_mask]), bands.powers[:, valid_mask]
    weights, texture_profile = bands.fit_texture_profile(
        bin_indices, powers / variance[valid_mask], roughness
    )
    relative_error = np.sqrt(2 * bands.initial_weights**2 @ (1 / bands.coefficient_counts))
    max_variance_ratio = 1 + 8 * relative_error + variance / signal**2
    weights *= np.where(block_variances < max_variance_ratio * variance, 1, 1e-6)[valid_mask]

    level_powers = np.stack([compute_bin_means(bin_indices, power, weights) for power in powers], 1)
    effective_counts = np.bincount(bin_indices, weights) ** 2 / np.bincount(bin_indices, weights**2)
    variances, relative_errors = bands.extrapolate_variances(
        np.maximum(level_powers, 1e-20), np.maximum(effective_counts / redundancy, 1), texture_profile
    )
    bin_means = compute_bin_means(bin_indices, means[valid_mask], weights)
    clipped_fractions = compute_bin_means(bin_indices, blocks.minima[valid_mask] <= minimum + 1e-5, weights)
    clipped_mask = (clipped_fractions > 0.5) & (bin_means - minimum < 5 * np.sqrt(variances))
    texture_ratios = np.maximum(level_powers[:, 0] / variances - 1, 0)
    curve = VarianceCurve(bin_means, variances, relative_errors, clipped_mask, texture_ratios)
    return curve[np.argsort(bin_means)], spectrum.correlation


def measure_difference_curve(planes: FloatArray, intensity_range: IntensityRange) -> VarianceCurve:
    """Measure the variance curve of images that are too small, too narrow or too incomplete for blocks.

    It uses second differences of the valid pixels, flattened along the longer axis. `planes` has shape
    (planes, rows, columns), in the normalised units of `intensity_range`.
    """
    lines = planes if planes.shape[2] >= planes.shape[1] else planes.swapaxes(1, 2)
    pixels = lines[np.isfinite(lines)].astype(float)
    if len(pixels) < 8:
        mean, variance = pixels.mean(keepdims=True), pixels.var(keepdims=True)
        return VarianceCurve(mean, variance, np.ones(1), np.zeros(1, bool))
    squares = np.diff(pixels, 2)[1:-1] ** 2 / 6
    local_means = np.convolve(pixels, np.ones(5) / 5, "valid")
    bin_indices = assign_level_bins(local_means, 100)
    weights = np.ones(len(bin_indices))
    # Edges and hot pixels are clipped near 3.5 sigmas, unless most differences are 0, as in sparse counts.
    medians = np.array([np.median(squares[bin_indices == index]) for index in range(bin_indices.max() + 1)])
    squares = np.minimum(squares, np.where(medians > 0, 27 * medians, np.inf)[bin_indices])
    variances = np.maximum(compute_bin_means(bin_indices, squares, weights), 1e-3 * squares.mean() + 1e-20)
    bin_means = compute_bin_means(bin_indices, local_means, weights)
    clipped_mask = compute_bin_means(bin_indices, pixels[2:-2] <= pixels.min(), weights) > 0.05
    # Adjacent differences share pixels, which halves the effective sample size.
    curve = VarianceCurve(bin_means, variances, np.sqrt(4 / np.bincount(bin_indices)), clipped_mask)
    is_unsaturated = bin_means + 2 * np.sqrt(variances) < intensity_range.normalised_saturation
    return curve[is_unsaturated] if is_unsaturated.any() else curve


def _restrict_mask(mask: BoolArray, condition: BoolArray, min_fraction: float = 0) -> BoolArray:
    """Return ``mask & condition``, or `mask` if that keeps too few blocks or less than `min_fraction`."""
    restricted = mask & condition
    return restricted if restricted.sum() >= max(MIN_BLOCK_COUNT, min_fraction * mask.sum()) else mask


def _estimate_spectrum(blocks: DctBlocks, valid_mask: BoolArray, redundancy: float) -> Spectrum:
    """Fit the flattest quarter of the blocks, ranked by their neighbours and by unfitted coefficients."""
    flat_count = int(valid_mask.sum()) // 4
    if flat_count < MIN_BLOCK_COUNT:
        return WHITE_SPECTRUM
    fine_power = blocks.compute_band_power(MIDDLE_BAND | HIGH_BAND)
    variance = interpolate_median_power(blocks.means, fine_power, valid_mask)
    coarse_power = blocks.compute_band_power(LOW_BAND | MIDDLE_BAND)
    roughness = 0.3 * np.log1p(blocks.compute_band_power(SLOPE_BAND) / variance)
    roughness += blocks.average_neighbours(np.log1p(coarse_power / variance))
    # A level that consists only of texture is flat relative to its own median, so low variances rank first.
    roughness += 0.5 * np.log(np.maximum(variance / np.median(variance[valid_mask]) / 3, 1))
    order = np.argsort(np.where(valid_mask, roughness, np.inf))
    power_ratios = np.sort((fine_power / variance)[order[:flat_count]])
    if power_ratios[3 * flat_count // 4] > _MAX_QUARTILE_RATIO * power_ratios[flat_count // 4]:
        return WHITE_SPECTRUM
    flat_power, rougher_power = (
        np.einsum("bk,b->k", blocks.powers[indices], (1 / flat_count / variance[indices]).astype(np.float32))
        for indices in (order[:flat_count], order[flat_count : 2 * flat_count])
    )
    return fit_spectrum(flat_power.astype(float), rougher_power.astype(float), flat_count / redundancy)
