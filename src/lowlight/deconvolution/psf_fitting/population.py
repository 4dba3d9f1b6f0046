"""A population of point sources that share one shape, or a shape that is a polynomial of position."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lowlight.core.types import BoolArray, Float64Array
from lowlight.deconvolution.psf_fitting.profiles import (
    FWHM_PER_SIGMA,
    STRETCH_SIZE,
    Profile,
    ShapeIndex,
    Stretch,
    compute_polynomial_terms,
)
from lowlight.deconvolution.psf_fitting.stamps import Peaks, StampFit
from lowlight.restoration import Tile

type Limits = Mapping[ShapeIndex, tuple[float, float]]
"""The lower and upper limit of each entry of the shape vector that is fitted."""

MAX_SOURCE_COUNT = 200
TYPICAL_WING_WEIGHT = 0.25
# The largest variance, in squared pixels, that a point source may have of its own. A Gaussian of σ = 0.7 is
# about the narrowest that a pixel grid represents at any position, with 9 % of its amplitude left at the
# Nyquist frequency, so a PSF that leaves this much is the safe side of what the stars permit.
_MAX_SOURCE_VARIANCE = 0.49
# For undersampled sources that limit is this fraction of their variance.
_MAX_SOURCE_VARIANCE_FRACTION = 0.2
# The source variance is this many standard errors above its fit, which makes the PSF narrower.
_SOURCE_VARIANCE_MARGIN = 3.0
# Weak priors, as (mean, sigma), for what one faint star does not determine.
_PRIORS = {
    ShapeIndex.ELONGATION: (0, 0.05),
    ShapeIndex.DIAGONAL_ELONGATION: (0, 0.05),
    ShapeIndex.WING_WEIGHT: (TYPICAL_WING_WEIGHT, 0.1),
}
# The half-size of a stamp in FWHMs, by number of dimensions, and the limit on the pixels of all stamps.
_STAMP_EXTENTS, _MAX_STAMP_PIXEL_COUNT, _MIN_STAMP_COUNT = {2: 2.6, 3: 1.5}, 250_000, 8
_NEIGHBOUR_REACH = 1.4  # in half-sizes of a stamp
# The systematic error of one source's relative width, and the largest error at which the source is used.
_MIN_WIDTH_ERROR, _MAX_WIDTH_ERROR = 0.01, 0.08
_MIN_SOURCE_FWHM = 1.0  # in pixels; anything narrower is a defect
_MIN_BRIGHT_COUNT = 10
# The number of polynomial terms, and the sources that they need.
_MIN_SOURCE_COUNTS = {3: 15, 6: 36}
# A variation is used if it lowers χ² by this much per coefficient and spans this fraction of the width.
_MIN_VARIATION_GAIN, _MIN_VARIATION = 8.0, 0.08
_WIDTH_ENTRIES = np.array([ShapeIndex.WIDTH, ShapeIndex.AXIAL_WIDTH])


class ShapeSolution(NamedTuple):
    """The minimum of a population's linearised χ²."""

    coefficients: Float64Array
    """Of shape (polynomial terms, shape entries)."""
    errors: Float64Array
    """The standard errors of the constant terms."""
    cost_change: float


class Population:
    """The fit of a common shape to the member sources. Every other peak has its own widths.

    Parameters
    ----------
    tiles : sequence of Tile
    peaks : Peaks
    is_source : ndarray of bool
        The peaks that may be members. The others are only subtracted from their neighbours.
    profile : Profile
    fwhm : sequence of float
        The approximate FWHM of the sources along each axis, in pixels.
    shape : ndarray
        The initial shape vector.
    """

    def __init__(
        self, tiles: Sequence[Tile], peaks: Peaks, is_source: BoolArray, profile: Profile,
        fwhm: Sequence[float], shape: Float64Array,
    ):  # fmt: skip
        self._fwhm, self._initial_shape = fwhm, shape
        radii = [max(math.ceil(_STAMP_EXTENTS[len(fwhm)] * width), 4) for width in fwhm]
        count = max(_MAX_STAMP_PIXEL_COUNT // math.prod(2 * radius + 1 for radius in radii), _MIN_STAMP_COUNT)
        source_indices = np.flatnonzero(is_source)[: min(count // 2, MAX_SOURCE_COUNT)]
        is_neighbour, reach = np.zeros(len(peaks), bool), np.multiply((0, *radii)[-3:], _NEIGHBOUR_REACH)
        for index in source_indices:
            is_near = (np.abs(peaks.indices - peaks.indices[index]) <= reach).all(axis=1)
            is_neighbour |= is_near & (peaks.tile_indices == peaks.tile_indices[index])
        is_neighbour[source_indices] = False
        indices = np.concatenate([source_indices, np.flatnonzero(is_neighbour)])[:count]
        self.fit = StampFit(tiles, peaks.select(indices), profile, radii, shape)
        self.is_member, self.term_count = np.arange(len(indices)) < len(source_indices), 1
        self._bounds = np.zeros((2, 2))

    def fit_own_widths(self, iteration_count: int) -> None:
        """Fit the lateral and axial width of each source alone."""
        for _ in range(iteration_count):
            self.fit.linearise(update_variances=True)
            self.fit.update(self._solve_own_widths(self.fit.shapes))

    def select_members(self, max_scatter: float, min_count: int, iteration_count: int) -> bool:
        """Fit each source's width, select the polynomial and the sources that agree with it.

        Returns whether at least `min_count` sources and half of all agree, with a relative scatter below
        `max_scatter`.
        """
        fit = self.fit
        self.fit_own_widths(iteration_count)
        lateral = slice(ShapeIndex.AXIAL_WIDTH)
        covariances = np.linalg.inv(fit.hessians[:, lateral, lateral] + np.eye(3))
        values = fit.shapes[:, lateral].copy()
        values[:, 1:] += (covariances @ fit.gradients[:, lateral, None])[:, 1:, 0]
        errors = np.sqrt(np.abs(np.diagonal(covariances, axis1=1, axis2=2)) + _MIN_WIDTH_ERROR**2)
        is_candidate = self.is_member & (errors[:, 0] < _MAX_WIDTH_ERROR)
        is_candidate &= np.exp(values[:, 0]) * fit.profile.fwhm[-1] > _MIN_SOURCE_FWHM
        if is_candidate.sum() < min_count:
            return False
        positions, values, errors = fit.positions[is_candidate], values[is_candidate], errors[is_candidate]
        self._bounds = np.array([positions.min(axis=0), positions.max(axis=0)])
        prediction, scatter = self._select_polynomial(positions, values, errors)
        residuals = np.abs(values - prediction)
        is_inlier = (residuals < 2.5 * np.hypot(errors, np.minimum(scatter, max_scatter))).all(axis=1)
        self.is_member = is_candidate.copy()
        self.is_member[is_candidate] = is_inlier
        # Blends make faint stars scatter as much as faint galaxies, but only bright galaxies are much wider.
        bright = slice(max(len(values) // 4, _MIN_BRIGHT_COUNT))
        bright_scatter = np.quantile(residuals[bright, 0], 2 / 3) - np.median(errors[bright, 0])
        is_uniform = scatter.max() < max_scatter and bright_scatter < 1.5 * max_scatter
        return bool(is_uniform and is_inlier.sum() >= max(min_count, len(values) / 2))

    def get_free_limits(self) -> dict[ShapeIndex, tuple[float, float]]:
        """Return the limits for any stretch of the profile, with sources that are almost points."""
        variances = _MAX_SOURCE_VARIANCE_FRACTION * (np.array(self._fwhm) / FWHM_PER_SIGMA) ** 2
        variances = np.minimum(variances, _MAX_SOURCE_VARIANCE)
        limits = {
            ShapeIndex.WIDTH: (-1.5, 1.5),
            ShapeIndex.ELONGATION: (-0.5, 0.5),
            ShapeIndex.SOURCE_VARIANCE: (0.0, float(variances[-1])),
        }
        if len(self._fwhm) == 2:
            return limits | {ShapeIndex.DIAGONAL_ELONGATION: (-0.5, 0.5)}
        return limits | {
            ShapeIndex.AXIAL_WIDTH: (-1.5, 1.5),
            ShapeIndex.AXIAL_SOURCE_VARIANCE: (0.0, float(variances[0])),
        }

    def get_null_limits(self, is_sky: bool) -> Limits:
        """Return the limits for the unstretched profile. Only stars are known to be unresolved."""
        return {
            entry: (0, 0) if entry < STRETCH_SIZE else (0, upper if is_sky else 100)
            for entry, (_, upper) in self.get_free_limits().items()
        }

    def solve_shape(self, limits: Limits) -> ShapeSolution:
        """Return the coefficients that minimise the members' linearised χ² within `limits`."""
        from scipy.optimize import lsq_linear

        fit, entry_count = self.fit, len(ShapeIndex)
        terms = compute_polynomial_terms(fit.positions[self.is_member], self._bounds, self.term_count)
        hessians, gradients, shapes = (x[self.is_member] for x in (fit.hessians, fit.gradients, fit.shapes))
        size = self.term_count * entry_count
        hessian = np.einsum("ns,nt,npq->sptq", terms, terms, hessians).reshape(size, size)
        target = (terms.T @ (gradients + (hessians @ shapes[..., None])[..., 0])).ravel()
        for entry, (mean, sigma) in _PRIORS.items():
            hessian[entry, entry] += sigma**-2
            target[entry] += mean * sigma**-2
        bounds = np.zeros((2, self.term_count, entry_count))
        bounds[:, 0] = shapes[0]
        for entry, entry_limits in limits.items():
            bounds[:, 0, entry] = entry_limits
            if entry < STRETCH_SIZE and entry_limits[0] < entry_limits[1]:
                bounds[:, 1:, entry] = [[-0.5], [0.5]]
        lower, upper = bounds.reshape(2, size)
        is_free = lower < upper
        solution, errors = np.where(is_free, 0, lower), np.zeros(size)
        free_hessian = hessian[np.ix_(is_free, is_free)]
        factor = np.linalg.cholesky(free_hessian + np.diag(1e-6 * np.abs(free_hessian.diagonal()) + 1e-3))
        right_side = np.linalg.solve(factor, (target - hessian @ solution)[is_free])
        solution[is_free] = lsq_linear(factor.T, right_side, (lower[is_free], upper[is_free]), "bvls").x
        errors[is_free] = np.linalg.norm(np.linalg.inv(factor), axis=0)
        coefficients = solution.reshape(self.term_count, entry_count)
        steps = terms @ coefficients - shapes
        change = np.einsum("np,npq,nq", steps, hessians, steps) - 2 * np.vdot(steps, gradients)
        return ShapeSolution(coefficients, errors[:entry_count], float(change))

    def fit_shape(
        self, limits: Limits, iteration_count: int, update_variances: bool = False
    ) -> ShapeSolution:
        """Iterate the fit within `limits`, and leave it linearised at the solution."""
        fit = self.fit
        terms = compute_polynomial_terms(fit.positions, self._bounds, self.term_count)
        fit.linearise(update_variances)
        for _ in range(iteration_count):
            solution = self.solve_shape(limits)
            shapes = terms @ solution.coefficients
            own_shapes = shapes.copy()
            own_shapes[:, _WIDTH_ENTRIES] = fit.shapes[:, _WIDTH_ENTRIES]
            fit.update(np.where(self.is_member[:, None], shapes, self._solve_own_widths(own_shapes)))
            fit.linearise(update_variances)
        return solution

    def fit_narrow_side(self, limits: Limits) -> Float64Array:
        """Return the coefficients for the largest source variance that the data and `limits` permit."""
        solution, fixed_limits = self.fit_shape(limits, 5, update_variances=True), dict(limits)
        for entry in limits.keys() & {ShapeIndex.SOURCE_VARIANCE, ShapeIndex.AXIAL_SOURCE_VARIANCE}:
            margin = _SOURCE_VARIANCE_MARGIN * math.sqrt(self.compute_cost_scale()) * solution.errors[entry]
            variance = min(solution.coefficients[0, entry] + margin, limits[entry][1])
            fixed_limits[entry] = (variance, variance)
        return self.fit_shape(fixed_limits, 3).coefficients

    def compute_cost(self) -> float:
        """Return the robust χ² of the members."""
        return float(self.fit.costs[self.is_member].sum())

    def compute_cost_scale(self) -> float:
        """Return the members' χ² per pixel, or 1 if it is lower."""
        return max(self.compute_cost() / int(self.fit.pixel_counts[self.is_member].sum()), 1)

    def create_stretch(self, coefficients: Float64Array) -> Stretch:
        return Stretch(coefficients[:, :STRETCH_SIZE], self._bounds if len(coefficients) > 1 else None)

    def _select_polynomial(
        self, positions: Float64Array, values: Float64Array, errors: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        """Set `term_count` to the most terms that are significant; return their prediction and scatter."""
        prediction, scatter = _fit_robust_polynomial(np.ones((len(values), 1)), values, errors)
        for term_count, source_count in _MIN_SOURCE_COUNTS.items():
            if len(values) >= source_count:
                terms = compute_polynomial_terms(positions, self._bounds, term_count)
                trial, trial_scatter = _fit_robust_polynomial(terms, values, errors)
                squares = (values - np.array([prediction, trial])) ** 2 / (errors**2 + trial_scatter**2)
                cost, trial_cost = np.minimum(squares, 9).sum(axis=(1, 2))
                min_gain = _MIN_VARIATION_GAIN * values.shape[1] * (term_count - self.term_count)
                # A field that already varies is worth a smaller improvement.
                min_range = _MIN_VARIATION / (2 if self.term_count > 1 else 1)
                if cost - trial_cost > min_gain and np.ptp(trial - prediction, axis=0).max() > min_range:
                    prediction, scatter, self.term_count = trial, trial_scatter, term_count
        return prediction, scatter

    def _solve_own_widths(self, shapes: Float64Array) -> Float64Array:
        """Return `shapes` with each source's widths at their optimum, within a factor of 3 of the start."""
        fit, entries = self.fit, _WIDTH_ENTRIES
        gradients = fit.gradients - (fit.hessians @ (shapes - fit.shapes)[..., None])[..., 0]
        # The damping keeps the width of a faint peak from following its noise.
        hessians = fit.hessians[:, entries[:, None], entries] + 10 * np.eye(2)
        values = shapes[:, entries] + np.linalg.solve(hessians, gradients[:, entries, None])[..., 0]
        result, start = shapes.copy(), self._initial_shape[entries]
        result[:, entries] = np.clip(values, start - math.log(3), start + math.log(3))
        return result


def _fit_robust_polynomial(
    terms: Float64Array, values: Float64Array, errors: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Fit each column of `values`; return the predictions, and each column's scatter beyond `errors`."""
    prediction = np.tile(np.median(values, axis=0), (len(values), 1))
    for _ in range(1 if terms.shape[1] == 1 else 6):
        residuals = values - prediction
        scale = np.hypot(errors, 1.48 * np.median(np.abs(residuals), axis=0))
        for column, weights in enumerate(1 / np.hypot(scale, residuals).T):
            solution = np.linalg.lstsq(terms * weights[:, None], values[:, column] * weights)[0]
            prediction[:, column] = terms @ solution
    variance = (1.48 * np.median(np.abs(values - prediction), axis=0)) ** 2 - np.median(errors, axis=0) ** 2
    return prediction, np.sqrt(np.maximum(variance, 0))
