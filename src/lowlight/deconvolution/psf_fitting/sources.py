"""The shape of a PSF from the point sources of an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft

from lowlight.core.types import Float32Array, Float64Array
from lowlight.deconvolution.psf_fitting.population import MAX_SOURCE_COUNT, TYPICAL_WING_WEIGHT, Population
from lowlight.deconvolution.psf_fitting.profiles import (
    STRETCH_SIZE,
    KernelProfile,
    MoffatProfile,
    Profile,
    ShapeIndex,
    Stretch,
    compute_axis_scales,
)
from lowlight.deconvolution.psf_fitting.stamps import find_peaks
from lowlight.optics.point_sources import Source, compute_median_fwhm, detect_sources, select_point_sources
from lowlight.optics.profiles import compute_centre_offsets
from lowlight.restoration import Tile

_WING_WEIGHT_LIMITS = (0.01, 0.55)
# A fainter peak is not subtracted from its neighbours; a fainter source does not constrain the shape.
_MIN_NEIGHBOUR_SNR, _MIN_SOURCE_SNR = 4.5, 12.0
_MIN_SOURCE_COUNT, _MIN_ISOLATED_COUNT = 4, 3
# The number of sources of the fast test, by number of dimensions.
_TEST_SOURCE_COUNTS = {2: 10, 3: 5}
# The widths of a field's sources may differ from their median by this factor.
_MAX_FIELD_FWHM_RATIO = 1.7
# The relative scatter of widths. Crowded stars reach 0.066, and galaxies start at 0.077. The sources that the
# star finder accepts are similar by construction and must agree better, unless they are known to be stars.
_MAX_SCATTER, _MAX_ISOLATED_SCATTER, _MAX_SKY_SCATTER = 0.07, 0.03, 0.1
# A given PSF is replaced if χ² falls by this much, and a width changes by this fraction.
_MIN_COST_GAIN, _MIN_WIDTH_CHANGE = 30.0, 0.04
# The fast test has a tenth of the sources. It is more sensitive if the given PSF needs sources of more than
# this variance, in squared pixels.
_MIN_TEST_GAIN, _MIN_RESOLVED_TEST_GAIN, _RESOLVED_SOURCE_VARIANCE = 20.0, 1.5, 1.1
# Resolved sources of one size imitate a wider PSF. Unless they are known to be stars, a PSF is widened by at
# most this factor, and only if this fraction of its flux lies in wings, which a Gaussian source cannot add.
_MAX_WIDENING, _MIN_WING_FRACTION = 1.35, 0.05
_WING_RADIUS = 1.27  # in FWHMs: 3 sigmas of a Gaussian, beyond which it has 1 % of its flux
# Single sources refute a PSF if they fit it this well in χ² per pixel, and are narrower by this many standard
# errors. An uneven background gives narrow fits too, but with χ² above 2.4.
_MAX_CLEAN_COST, _MIN_NARROW_SIGNIFICANCE = 1.5, 1.8
# The squared significances of those sources must sum to this. Thirty exact point sources give about 5.
_MIN_NARROW_EVIDENCE = 14.0
_SHARP_SOURCE_COUNT, _MIN_SHARP_SNR = 30, 8.0
# The systematic error of one source's relative width, and the error at which it can confirm a PSF.
_WIDTH_ERROR, _MAX_CONFIRMING_ERROR = 0.02, 0.05
# Among many resolved objects a few have the width of any PSF, so this fraction of the sources must.
_MIN_CONFIRMING_FRACTION = 0.25
_MIN_SOURCE_FWHM = 1.5  # in pixels; a narrower single source may be a cosmic ray
# A spline represents a kernel only if its transfer function is below this near the Nyquist frequency.
_MAX_NYQUIST_TRANSFER = 0.15


@dataclass(frozen=True, eq=False)
class SourceEstimate:
    """A profile and its stretch, fitted to point sources."""

    profile: Profile
    stretch: Stretch | None
    """None if the sources do not reject the unstretched profile."""
    source_count: int
    misfit: float
    """The norm of the residual that the sources share, relative to that of a source."""


def estimate_source_profile(tiles: Sequence[Tile], is_sky: bool) -> SourceEstimate | None:
    """Fit a Moffat profile to the point sources of `tiles`; None if they hold no such population."""
    population = _find_population(tiles, None, is_sky)
    if population is None:
        return None
    limits = population.get_free_limits() | {ShapeIndex.WING_WEIGHT: _WING_WEIGHT_LIMITS}
    coefficients = population.fit_narrow_side(limits)
    profile = MoffatProfile(population.fit.profile.fwhm, float(coefficients[0, ShapeIndex.WING_WEIGHT]))
    return _create_estimate(population, profile, coefficients)


def check_sources(tiles: Sequence[Tile], kernel: Float32Array, is_sky: bool) -> bool | None:
    """Return whether the brightest point sources agree with `kernel`; None if `tiles` have no such sources.

    This is a fast score test. `refine_source_stretch` decides on a kernel that fails it.
    """
    profile = KernelProfile(kernel)
    peaks = find_peaks(tiles, profile.fwhm, _MIN_SOURCE_SNR)
    peaks = peaks.select(peaks.is_round).select(slice(_TEST_SOURCE_COUNTS[kernel.ndim]))
    if len(peaks) < _MIN_SOURCE_COUNT:
        return None
    population = Population(tiles, peaks, peaks.is_round, profile, profile.fwhm, np.zeros(len(ShapeIndex)))
    if not population.select_members(_MAX_SKY_SCATTER, _MIN_SOURCE_COUNT, iteration_count=3):
        return None
    null_limits = population.get_null_limits(is_sky)
    population.fit_shape(null_limits, iteration_count=2)
    null_solution, solution = map(population.solve_shape, (null_limits, population.get_free_limits()))
    gain = (null_solution.cost_change - solution.cost_change) / population.compute_cost_scale()
    is_resolved = null_solution.coefficients[0, ShapeIndex.SOURCE_VARIANCE] > _RESOLVED_SOURCE_VARIANCE
    min_gain = _MIN_RESOLVED_TEST_GAIN if is_resolved else _MIN_TEST_GAIN
    is_rejected = gain > min_gain and _is_significant(solution.coefficients)
    return not (is_rejected and (is_sky or _is_identifiable(profile, solution.coefficients[0])))


def refine_source_stretch(tiles: Sequence[Tile], kernel: Float32Array, is_sky: bool) -> SourceEstimate | None:
    """Fit the stretch of `kernel` to the point sources of `tiles`; None if they hold no such population.

    The null hypothesis is that `kernel` is exact and that the sources have a Gaussian size of their own.
    Wider sources reject it only by the shape of their wings, unless `is_sky` states that they are stars.
    """
    profile = KernelProfile(kernel)
    population = _find_population(tiles, profile, is_sky)
    if population is None:
        return None
    coefficients = population.fit_narrow_side(population.get_free_limits())
    estimate = _create_estimate(population, profile, coefficients)
    max_null_cost = population.compute_cost() + _MIN_COST_GAIN * population.compute_cost_scale()
    population.term_count = 1
    population.fit_shape(population.get_null_limits(is_sky), iteration_count=7)
    is_small = compute_axis_scales(coefficients[0]).max() < _MAX_WIDENING
    is_plausible = is_sky or (is_small and _is_identifiable(profile, coefficients[0]))
    if population.compute_cost() > max_null_cost and _is_significant(coefficients) and is_plausible:
        return estimate
    return SourceEstimate(profile, None, estimate.source_count, estimate.misfit)


def measure_sharpest_scale(tiles: Sequence[Tile], profile: Profile) -> float | None:
    """Return the lateral scale of `profile` that the sharpest single sources permit.

    It is below 1 if a source is clearly narrower than `profile`, 1 if many have its width, and else None.
    """
    peaks = find_peaks(tiles, profile.fwhm, _MIN_NEIGHBOUR_SNR)
    is_source = peaks.is_round & (peaks.snr > _MIN_SHARP_SNR)
    is_source &= is_source.cumsum() <= _SHARP_SOURCE_COUNT
    if not is_source.any():
        return None
    population = Population(tiles, peaks, is_source, profile, profile.fwhm, np.zeros(len(ShapeIndex)))
    population.fit_own_widths(5)
    fit, entry = population.fit, ShapeIndex.WIDTH
    widths, errors = (
        fit.shapes[:, entry],
        np.hypot((np.abs(fit.hessians[:, entry, entry]) + 1) ** -0.5, _WIDTH_ERROR),
    )
    is_clean = population.is_member & (fit.costs < _MAX_CLEAN_COST * fit.pixel_counts)
    is_clean &= np.exp(widths) * profile.fwhm[-1] > _MIN_SOURCE_FWHM
    is_narrow = is_clean & (widths < -_MIN_NARROW_SIGNIFICANCE * errors)
    if np.sum((widths / errors)[is_narrow] ** 2) > _MIN_NARROW_EVIDENCE:
        # Each width is an upper bound, so the result is on the narrow side of their mean.
        return math.exp(np.average((widths - 1.5 * errors)[is_narrow], weights=errors[is_narrow] ** -2))
    is_confirming = is_clean & (np.abs(widths) < 2 * errors) & (errors < _MAX_CONFIRMING_ERROR)
    return 1 if is_confirming.sum() >= _MIN_CONFIRMING_FRACTION * population.is_member.sum() else None


def is_well_sampled(kernel: Float32Array) -> bool:
    """Return whether `kernel` is a smooth peak at its centre, which a spline can shift and stretch."""
    if np.abs(np.unravel_index(kernel.argmax(), kernel.shape) - np.array(kernel.shape) // 2).max() > 1:
        return False
    for axis, size in enumerate(kernel.shape):
        line = np.moveaxis(kernel, axis, 0).reshape(size, -1).sum(axis=1)
        line = line if axis or kernel.ndim == 2 else kernel[:, kernel.shape[1] // 2, kernel.shape[2] // 2]
        transfer = np.abs(fft.rfft(line, max(size, 64)))
        if transfer[len(transfer) * 4 // 5 :].max() > _MAX_NYQUIST_TRANSFER * transfer[0]:
            return False
    return True


def _is_identifiable(profile: KernelProfile, shape: Float64Array) -> bool:
    """Return whether the stretch in `shape` can be distinguished from a Gaussian size of the sources."""
    plane = profile.kernel if profile.kernel.ndim == 2 else profile.kernel[len(profile.kernel) // 2]
    y, x = compute_centre_offsets(plane.shape)
    wing_flux = plane[np.hypot(y / profile.fwhm[-2], x / profile.fwhm[-1]) > _WING_RADIUS].sum()
    return bool(
        compute_axis_scales(shape).min() < 1 - _MIN_WIDTH_CHANGE
        or wing_flux > _MIN_WING_FRACTION * plane.sum()
    )


def _find_population(tiles: Sequence[Tile], profile: Profile | None, is_sky: bool) -> Population | None:
    """Return the point sources of `tiles`, set up for `profile` or else for a Moffat; None if it has none."""
    tile_indices, candidates = {}, []
    for tile_index, tile in enumerate(tiles):
        counts = np.where(tile.counts < tile.saturation, tile.counts, np.float32("nan"))
        for source in detect_sources(counts if tile.is_volume else counts[0]):
            tile_indices[id(source)] = tile_index
            candidates.append(source)
    for _ in range(2):  # the first group may be remnants of cosmic rays
        sources = select_point_sources(candidates, _MAX_FIELD_FWHM_RATIO, MAX_SOURCE_COUNT)
        if not sources:
            break
        group = [(tile_indices[id(source)], source) for source in sources]
        if population := _fit_group(tiles, group, profile, is_sky):
            return population
        max_fwhm = _MAX_FIELD_FWHM_RATIO * compute_median_fwhm(sources)[-1]
        candidates = [
            source for source in candidates if source.fwhm[-1] > max_fwhm and source.snr > sources[0].snr
        ]
        if (
            max_fwhm > 2 * _MAX_FIELD_FWHM_RATIO
        ):  # a group of this width is real, and any wider one is resolved
            break
    return None


def _fit_group(
    tiles: Sequence[Tile], group: Sequence[tuple[int, Source]], profile: Profile | None, is_sky: bool
) -> Population | None:
    """Return the population of the isolated sources in `group`, each with the index of its tile."""
    *axial_fwhm, y, x = compute_median_fwhm([source for _, source in group]).tolist()
    fwhm, shape = (*axial_fwhm, math.sqrt(y * x), math.sqrt(y * x)), np.zeros(len(ShapeIndex))
    if profile is None:
        profile, shape[ShapeIndex.WING_WEIGHT] = MoffatProfile(fwhm), TYPICAL_WING_WEIGHT
    log_ratios = np.log(np.divide((*axial_fwhm, y, x), profile.fwhm))
    shape[ShapeIndex.WIDTH] = (log_ratios[-1] + log_ratios[-2]) / 2
    shape[ShapeIndex.ELONGATION] = (log_ratios[-1] - log_ratios[-2]) / 2
    shape[ShapeIndex.AXIAL_WIDTH] = log_ratios[0] if axial_fwhm else 0

    peaks = find_peaks(tiles, fwhm, _MIN_NEIGHBOUR_SNR)
    isolated_widths = np.full(len(peaks), np.inf)
    for tile_index, source in group:
        offsets = np.abs(peaks.indices[:, -len(fwhm) :] - source.peak_index)
        is_near = (offsets <= np.maximum(source.fwhm / 2, 1)).all(axis=1) & (peaks.tile_indices == tile_index)
        isolated_widths[np.flatnonzero(is_near)[:1]] = source.fwhm.prod()
    is_isolated = np.isfinite(isolated_widths)
    # A crowded field has few isolated sources, and a field of galaxies may have only one star.
    attempts = [(peaks.is_round & (peaks.snr > _MIN_SOURCE_SNR), _MAX_SCATTER, _MIN_SOURCE_COUNT)]
    if is_sky:
        is_narrowest = is_isolated & (isolated_widths == isolated_widths.min(initial=np.inf))
        attempts += [(is_isolated, _MAX_SKY_SCATTER, 2), (is_narrowest, _MAX_SKY_SCATTER, 1)]
    else:
        attempts.append((is_isolated, _MAX_ISOLATED_SCATTER, _MIN_ISOLATED_COUNT))
    for is_source, max_scatter, min_count in attempts:
        if is_source.sum() >= min_count:
            population = Population(tiles, peaks, is_source, profile, fwhm, shape)
            if population.select_members(max_scatter, min_count, iteration_count=5):
                return population
    return None


def _create_estimate(population: Population, profile: Profile, coefficients: Float64Array) -> SourceEstimate:
    stretch, is_member = population.create_stretch(coefficients), population.is_member
    return SourceEstimate(profile, stretch, int(is_member.sum()), population.fit.measure_misfit(is_member))


def _is_significant(coefficients: Float64Array) -> bool:
    return len(coefficients) > 1 or bool(np.abs(coefficients[0, :STRETCH_SIZE]).max() > _MIN_WIDTH_CHANGE)
