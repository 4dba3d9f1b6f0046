"""The laterally binned deconvolution, with the whole PSF, from which the far haze of a stack follows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.core.types import Float32Array
from lowlight.operators.convolution import create_convolution
from lowlight.optics.psf_splitting import AXIAL_MARGIN, PsfSplit

# Iterations while the background is fitted, and after it is fixed. On simulated cells and tissue, 60 and 30
# lowered the error of the deconvolved stack by under 3 %.
_FREE_ITERATION_COUNT, _FIXED_ITERATION_COUNT = 28, 12
_OVERSHOOT = 0.5
# The quantiles of the smoothed counts that delimit the lower tail of their histogram.
_LOWER_QUANTILE, _UPPER_QUANTILE = 0.005, 0.2
# The width of that tail over the distance from the lower quantile to the mean is about 0.1 for a cell in an
# empty field, and 0.5 for tissue. Between these values, the limit on the background falls by up to
# `_MAX_TAIL_COUNT` tail widths.
_TAIL_RATIO_RANGE, _MAX_TAIL_COUNT = (0.12, 0.4), 6.0
# The fraction of the voxels, darkest first, whose restored level is the background.
_DARK_FRACTION = 0.05
# Relative to the mean signal. The binned counts have little noise, so the weights are chosen for convergence.
_PEDESTAL_FRACTION = 0.3
# Sources above and below the stack start at this fraction of the nearest voxel, so they get only the light
# that no source inside explains.
_MARGIN_INITIAL_FRACTION = 0.1
# In coarse pixels. Smoother residuals count as haze. At 1.2, faint spots beside a recorded nucleus were lost.
_RESIDUAL_SIGMA = 0.8
_MIN_COVERAGE = 1e-3
# In pixels. Texture is the difference of these two Gaussian filters: the scales that the coarse grid lacks.
_TEXTURE_SIGMAS = (1.0, 4.0)
# The correlation between planes above which texture counts. Noise gives about 0.02.
_MIN_TEXTURE_CORRELATION = 0.15
# The scene's minimum is this many sigmas of the texture below its mean; the near kernel halves the contrast.
_TEXTURE_DEPTH_SIGMAS = 8.0
# Texture has no effect below the first of these fractions of the coarse contrast, as beside a nucleus, and
# its whole effect above the second.
_TEXTURE_RATIO_RANGE = (0.3, 1.0)
# Inverts, to second order, the blur of the triangular binning, whose variance is 1/6 coarse pixel².
_SHARPENING_TAPS = np.array([-1 / 12, 7 / 6, -1 / 12])


@dataclass(frozen=True, eq=False)
class CoarseTile:
    """Means over triangular bins. Each array has the shape (depth, coarse rows, coarse columns)."""

    counts: Float32Array
    """Without the user's background; 0 where `weights` are."""
    weights: Float32Array
    """The observed fraction of each bin."""
    has_known_background: bool


class CoarseSolution(NamedTuple):
    """The result for a `CoarseTile`, in counts."""

    haze: Float32Array
    """F·u + (1 − a)·b, of the shape of the tile. b is 0 if the user gave a background."""
    background: float
    """The lower bound of the scene."""
    darkest_index: tuple[int, ...]
    """The index of the darkest region of the tile."""
    contrast: float
    """The mean of the tile above that region."""


def solve_coarse_tile(tile: CoarseTile, split: PsfSplit) -> CoarseSolution:
    """Fit counts = H·u + b with u ≥ 0, and return the haze that the far part F of H adds."""
    if not tile.weights.any():
        return CoarseSolution(np.zeros_like(tile.counts), 0.0, (0, 0, 0), 0.0)
    smoothed = _smooth_observed(tile.counts, tile.weights, (1, 0.7, 0.7))
    values = smoothed[tile.weights > 0]
    minimum, maximum = (0.0, 0.0) if tile.has_known_background else _estimate_background_range(values)
    solver = _CoarseSolver(tile, split.coarse_psf, (minimum + maximum) / 2)
    solver.run_iterations(_FREE_ITERATION_COUNT, (minimum, maximum))
    # A PSF that predicts too much haze lowers the fitted background, and leaves a dark ring round each
    # object. The level of the empty regions is the correct lower bound.
    dark_mask = (tile.weights > 0) & (smoothed <= np.quantile(values, _DARK_FRACTION))
    solver.raise_background(
        min(float(np.median(solver.observed_scene[dark_mask])), maximum - solver.background)
    )
    solver.run_iterations(_FIXED_ITERATION_COUNT, (solver.background, solver.background))

    haze = create_convolution(split.coarse_far, tile.counts.shape).apply_forward(solver.grid)
    for axis in (1, 2):
        haze = ndimage.correlate1d(haze, _SHARPENING_TAPS, axis, mode="nearest")
    # The near kernel would amplify what no scene explains, such as lamp flicker, by 1 / `near_fraction`.
    residual = tile.counts - solver.background - solver.operator.apply_forward(solver.grid)
    smoothed = _smooth_observed(residual, tile.weights, (0, _RESIDUAL_SIGMA, _RESIDUAL_SIGMA))
    # Odd reflection continues a gradient, which a one-sided mean would turn into a bright border.
    filled = np.where(tile.weights > 0.1, residual, smoothed)
    padded = np.pad(filled, [(0, 0), (3, 3), (3, 3)], "reflect", reflect_type="odd")
    haze += ndimage.gaussian_filter(padded, _RESIDUAL_SIGMA, axes=(1, 2), radius=3)[:, 3:-3, 3:-3]
    haze += (1 - split.near_fraction) * solver.background
    darkest_index = np.unravel_index(np.where(tile.weights > 0, smoothed, np.inf).argmin(), smoothed.shape)
    return CoarseSolution(
        haze, solver.background, tuple(map(int, darkest_index)), float(values.mean() - values.min())
    )


def lower_background_by_texture(
    solution: CoarseSolution, counts: Float32Array, near_fraction: float
) -> float:
    """Return a lower bound of the scene that allows for the structure that binning removes.

    A field that is filled with fine structure is uniform on the coarse grid, and resembles a background.

    Parameters
    ----------
    solution : CoarseSolution
    counts : ndarray
        A (depth, rows, columns) block of the darkest region at full resolution. NaN marks missing voxels.
    near_fraction : float
        The fraction of the flux of fine structure that `counts` show.
    """
    if len(counts) < 4:
        return solution.background
    filled = inpaint_nan(counts)
    fine, smooth = (ndimage.gaussian_filter(filled, sigma, axes=(1, 2)) for sigma in _TEXTURE_SIGMAS)
    texture = (fine - smooth).astype(float)
    # Clipping at 3 sigmas keeps a few spots on an empty field from counting as texture.
    limit = 4.5 * np.median(np.abs(texture))
    texture = np.clip(texture, -limit, limit)
    # Structure is correlated between neighbouring planes, noise between none, a fixed pattern between all.
    lag = len(texture) // 2
    covariance = np.mean(texture[1:] * texture[:-1]) - max(np.mean(texture[lag:] * texture[:-lag]), 0)
    covariance -= _MIN_TEXTURE_CORRELATION * np.mean(texture**2)
    sigma = float(np.sqrt(max(covariance, 0))) / near_fraction
    weight = float(np.interp(sigma / max(solution.contrast, 1e-12), _TEXTURE_RATIO_RANGE, (0, 1)))
    return max(solution.background - weight * _TEXTURE_DEPTH_SIGMAS * sigma, min(solution.background, 0))


class _CoarseSolver:
    """Richardson-Lucy with momentum, as in `RichardsonLucySolver`, which also fits a uniform background.

    u is 0 beyond `AXIAL_MARGIN` planes from the tile: the haze of distant planes is almost uniform, and would
    be indistinguishable from the background.
    """

    def __init__(self, tile: CoarseTile, psf: Float32Array, background: float):
        self.tile, self.background = tile, background
        self.operator = create_convolution(psf, tile.counts.shape)
        self.grid = np.zeros(self.operator.input_shape, np.float32)
        margin, planes = min(AXIAL_MARGIN, len(psf) // 2), self.operator.observed_window[0]
        self._planes = slice(planes.start - margin, planes.stop + margin)
        coverage = self.operator.apply_adjoint(tile.weights)[self._planes]
        self._inverse_coverage = (coverage > _MIN_COVERAGE) / np.maximum(coverage, _MIN_COVERAGE)
        excess = np.where(tile.weights > 0, tile.counts - background, np.float32(0))
        mean_excess = float(np.abs(excess).sum() / np.count_nonzero(tile.weights))
        self._pedestal = max(_PEDESTAL_FRACTION * mean_excess, 1e-6)
        # A saturated source must start bright, as its neighbours do.
        excess = np.where(tile.weights > 0, excess, ndimage.maximum_filter(excess, 3))
        initial = np.maximum(excess, 0) + 0.01 * self._pedestal
        padded = np.pad(initial, [(margin, margin), *self.operator.margins[1:]], "edge")
        self.grid[self._planes] = _MARGIN_INITIAL_FRACTION * padded
        self.grid[planes] = padded[margin : len(padded) - margin]

    @property
    def observed_scene(self) -> Float32Array:
        """A view of u within the tile."""
        return self.grid[self.operator.observed_window]

    def raise_background(self, increment: float) -> None:
        """Move `increment` counts from each voxel of u to the background."""
        scene = self.grid[self._planes]
        np.maximum(scene - increment, 0.1 * scene, out=scene)
        self.background += increment

    def run_iterations(self, count: int, background_range: tuple[float, float]) -> None:
        """Update u, and the background within `background_range`, `count` times."""
        counts, weights, (minimum, maximum) = self.tile.counts, self.tile.weights, background_range
        extrapolated = self.grid[self._planes]
        scene = extrapolated.copy()
        for k in range(1, count + 1):
            blurred = np.maximum(self.operator.apply_forward(self.grid), 0)
            residual, precision = counts - blurred, weights / (blurred + self._pedestal)
            if minimum < maximum and k > 3:  # the first iterations correct the flux of the initial estimate
                mean = float(np.sum(precision * residual, dtype=float) / precision.sum(dtype=float))
                self.background = min(max(mean, minimum), maximum)
            gradient = self.operator.apply_adjoint(
                np.maximum((residual - self.background) * precision, -weights)
            )
            updated = extrapolated * np.maximum(1 + gradient[self._planes] * self._inverse_coverage, 1e-3)
            updated += 1e-6 * self._pedestal
            step = k / (k + 3) * (updated - scene) + _OVERSHOOT * (k + 1) / (k + 3) * (updated - extrapolated)
            np.multiply(
                updated, (updated + np.maximum(step, 0)) / (updated - np.minimum(step, 0)), out=extrapolated
            )
            scene = updated
        extrapolated[...] = scene


def _estimate_background_range(values: Float32Array) -> tuple[float, float]:
    """Return the limits of the background from the smoothed counts.

    Blur only raises the darkest level. A narrow lower tail shows that this level is an empty field.
    """
    lower, upper = map(float, np.quantile(values, (_LOWER_QUANTILE, _UPPER_QUANTILE)))
    tail_ratio = (upper - lower) / max(float(values.mean()) - lower, 1e-12)
    tail_count = float(np.interp(tail_ratio, _TAIL_RATIO_RANGE, (0, _MAX_TAIL_COUNT)))
    return max(lower - tail_count * (upper - lower), min(lower, 0)), lower


def _smooth_observed(values: Float32Array, weights: Float32Array, sigmas: tuple[float, ...]) -> Float32Array:
    """Return the weighted Gaussian mean of `values`."""
    smoothed_weights = np.maximum(ndimage.gaussian_filter(weights, sigmas), _MIN_COVERAGE)
    return np.asarray(ndimage.gaussian_filter(values * weights, sigmas) / smoothed_weights)
