"""A joint Gauss-Newton fit of a profile to stamps around compact sources."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import fft

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.core.types import Array, BoolArray, Float64Array, IntArray
from lowlight.deconvolution.psf_fitting.profiles import (
    FWHM_PER_SIGMA,
    Profile,
    ShapeIndex,
    apply_inverse_stretch,
)
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import Tile

# The variance includes this fraction of a source's own signal, squared: no profile is more accurate.
_MODEL_ERROR = 0.01
# The degrees of freedom of the Student's t likelihood that limits the effect of undetected neighbours.
_DEGREES_OF_FREEDOM = 8
# The step of the finite differences, in pixels and in wing weight.
_DIFFERENCE_STEP = 1e-3
# Limits on one update: of a position in pixels, and of an entry of the shape vector.
_MAX_POSITION_STEP, _MAX_SHAPE_STEP = 0.6, 0.3
# A peak is elongated if its principal curvatures differ by more than this factor, as on a fibre or an edge.
_MAX_CURVATURE_RATIO = 2.5


@dataclass(frozen=True, eq=False)
class Peaks:
    """Local maxima of a list of tiles, by decreasing significance."""

    tile_indices: IntArray
    indices: IntArray
    """Of shape (peaks, 3): the voxel of each in its tile."""
    snr: Float64Array
    is_round: BoolArray
    """Whether each is round and unsaturated."""

    def __len__(self) -> int:
        return len(self.snr)

    def select(self, selection: Array | slice) -> Peaks:
        """Return the peaks at an index array, a mask or a slice."""
        return Peaks(
            self.tile_indices[selection],
            self.indices[selection],
            self.snr[selection],
            self.is_round[selection],
        )


def find_peaks(tiles: Sequence[Tile], fwhm: Sequence[float], min_snr: float) -> Peaks:
    """Find the local maxima of `tiles`, after a band-pass filter matched to `fwhm` (YX or ZYX)."""
    sigmas = np.array((0, *fwhm)[-3:]) / FWHM_PER_SIGMA * 0.8
    # The filter is the difference of Gaussians of σ and 2σ, whose noise gain has a closed form.
    ndim = len(fwhm)
    noise_gain = (1 + 2.0**-ndim - 2 * 2.5 ** (-ndim / 2)) / np.prod(
        np.maximum(2 * math.sqrt(math.pi) * sigmas, 1)
    )
    parts = []
    for tile_index, tile in enumerate(tiles):
        counts = inpaint_nan(tile.counts)
        smoothed = apply_gaussian_filter(counts, sigmas[-1], sigmas[0])
        detail = smoothed - apply_gaussian_filter(counts, 2 * sigmas[-1], 2 * sigmas[0])
        snr = detail / np.sqrt(noise_gain * (tile.compute_variance(smoothed) + 0.1), dtype=np.float32)
        margin = np.array((ndim - 2, 1, 1))
        indices = np.argwhere(snr > min_snr)
        indices = indices[((indices >= margin) & (indices < counts.shape - margin)).all(axis=1)]
        for step in np.argwhere(np.ones(2 * margin + 1)) - margin:
            indices = indices[detail[tuple(indices.T)] >= detail[tuple((indices + step).T)]]
        z, y, x = indices.T
        yy = 2 * detail[z, y, x] - detail[z, y - 1, x] - detail[z, y + 1, x]
        xx = 2 * detail[z, y, x] - detail[z, y, x - 1] - detail[z, y, x + 1]
        yx = (
            detail[z, y + 1, x + 1]
            + detail[z, y - 1, x - 1]
            - detail[z, y + 1, x - 1]
            - detail[z, y - 1, x + 1]
        ) / 4
        is_round = np.hypot(yy - xx, 2 * yx) < (yy + xx) * (_MAX_CURVATURE_RATIO - 1) / (
            _MAX_CURVATURE_RATIO + 1
        )
        is_round &= tile.counts[z, y, x] < tile.saturation
        parts.append(
            (np.full(len(indices), tile_index), indices, snr[tuple(indices.T)].astype(float), is_round)
        )
    peaks = Peaks(*map(np.concatenate, zip(*parts, strict=True)))
    return peaks.select(np.argsort(-peaks.snr, kind="stable"))


class StampFit:
    """The state of a fit of ``flux · (profile * Gaussian) + a plane`` to the pixels around each of `peaks`.

    Each source has its own flux, position, background and shape vector, and is subtracted from the stamps of
    its neighbours. After `linearise`, χ² of source n for a change d of its shape is, up to a constant,
    ``d @ hessians[n] @ d − 2 * gradients[n] @ d``, with its other parameters at their optimum.

    Parameters
    ----------
    tiles : sequence of Tile
        Of one shape.
    peaks : Peaks
    profile : Profile
    radii : sequence of int
        The half-size of a stamp along each axis of `profile`, in pixels.
    shape : ndarray
        The initial shape vector; see `ShapeIndex`. The source variances and the wing weight must stay equal
        for all sources.
    """

    hessians: Float64Array
    gradients: Float64Array
    costs: Float64Array
    """The robust χ² of each stamp."""

    def __init__(
        self, tiles: Sequence[Tile], peaks: Peaks, profile: Profile, radii: Sequence[int], shape: Float64Array
    ):
        self.profile, ndim = profile, len(radii)
        self.shapes = np.tile(shape, (len(peaks), 1))
        self.positions = (
            np.array([tile.origin for tile in tiles])[peaks.tile_indices, 1:] + peaks.indices[:, 1:] + 0.0
        )
        """The (y, x) of each source in the image."""
        self._grid = np.ix_(*(np.arange(-radius, radius + 1.0) for radius in radii))
        self._stamp_shape = tuple(2 * radius + 1 for radius in radii)
        offsets = np.argwhere(np.ones((1, *self._stamp_shape)[-3:])) - (0, *radii)[-3:]
        voxels, tile_shape = peaks.indices[:, None] + offsets, tiles[0].counts.shape
        is_inside = ((voxels >= 0) & (voxels < tile_shape)).all(axis=-1)
        flat_indices = np.ravel_multi_index(tuple(np.moveaxis(voxels, -1, 0)), tile_shape, "clip")
        self._counts, self._read_variances = np.zeros((2, *flat_indices.shape))
        for tile_index, tile in enumerate(tiles):
            rows = peaks.tile_indices == tile_index
            self._counts[rows] = tile.counts.ravel()[flat_indices[rows]]
            self._read_variances[rows] = np.broadcast_to(tile.read_variance, tile_shape).flat[
                flat_indices[rows]
            ]
        self._is_valid = is_inside & (self._counts < tiles[0].saturation)
        self._counts[~self._is_valid] = 0
        self._has_shot_noise = tiles[0].has_shot_noise
        pixel_keys = np.where(
            is_inside, flat_indices + peaks.tile_indices[:, None] * math.prod(tile_shape), -1
        )
        self._pixel_indices = np.unique(pixel_keys, return_inverse=True)[1].reshape(pixel_keys.shape)

        self._background_basis = np.vstack(
            [np.ones(len(offsets)), offsets[:, -ndim:].T / np.array(radii)[:, None]]
        )
        if ndim == 3:  # haze makes the background of a volume peak at the focus
            self._background_basis = np.vstack([self._background_basis, self._background_basis[1] ** 2])
        self._backgrounds = np.zeros((len(peaks), len(self._background_basis)))
        sorted_counts = np.sort(np.where(self._is_valid, self._counts, np.inf), axis=1)
        self._backgrounds[:, 0] = sorted_counts[np.arange(len(peaks)), self._is_valid.sum(axis=1) // 3]
        self._amplitudes = np.maximum(self._counts[:, len(offsets) // 2] - self._backgrounds[:, 0], 1)
        self._shifts = np.zeros((len(peaks), ndim))
        self._iteration_count = 0

    @property
    def pixel_counts(self) -> IntArray:
        """The number of valid pixels of each stamp."""
        return np.asarray(self._is_valid.sum(axis=1))

    def linearise(self, update_variances: bool = False) -> None:
        """Compute `hessians`, `gradients` and `costs`. Costs are comparable for equal variances."""
        basis = self._compute_basis()
        self._sources = basis[:, 0] * self._amplitudes[:, None]
        total = np.bincount(self._pixel_indices.ravel(), self._sources.ravel())[self._pixel_indices]
        prediction = total + self._backgrounds @ self._background_basis
        if update_variances:
            variances = np.maximum(prediction, 0) * self._has_shot_noise + self._read_variances + 0.1
            self._weights = self._is_valid / (variances + (_MODEL_ERROR * total) ** 2)
        self._residuals = self._counts - prediction
        squares = self._weights * self._residuals**2 / _DEGREES_OF_FREEDOM
        self.costs = (_DEGREES_OF_FREEDOM + 1) * np.log1p(squares).sum(axis=1)
        # The first residuals are those of the initial guess, not outliers.
        weights = self._weights / (1 + squares) if self._iteration_count > 1 else self._weights
        self._iteration_count += 1

        basis[:, 1:] *= self._amplitudes[:, None, None]
        background = np.broadcast_to(self._background_basis, (len(basis), *self._background_basis.shape))
        jacobian = np.concatenate([background, basis, self._residuals[:, None]], axis=1)
        products = (jacobian * weights[:, None]) @ jacobian.swapaxes(1, 2)
        count = len(self._background_basis) + 1 + len(self._grid)
        local = products[:, :count, :count] * (1 + 1e-6 * np.eye(count)) + 1e-12 * np.eye(count)
        self._local_solutions = np.linalg.solve(local, products[:, :count, count:])
        reduced = products[:, count:, count:] - products[:, count:, :count] @ self._local_solutions
        self.hessians, self.gradients = reduced[:, :-1, :-1], reduced[:, :-1, -1]

    def update(self, shapes: Float64Array) -> None:
        """Move towards `shapes`, of shape (sources, entries), and update every other parameter to match."""
        steps = shapes - self.shapes
        is_shared = np.arange(len(ShapeIndex)) >= ShapeIndex.SOURCE_VARIANCE
        steps = np.where(is_shared, steps, np.clip(steps, -_MAX_SHAPE_STEP, _MAX_SHAPE_STEP))
        local = self._local_solutions[..., -1] - (self._local_solutions[..., :-1] @ steps[..., None])[..., 0]
        count = len(self._background_basis)
        self.shapes += steps
        self._backgrounds += local[:, :count]
        self._amplitudes = np.clip(
            self._amplitudes + local[:, count], self._amplitudes / 3, 3 * self._amplitudes
        )
        self._shifts += np.clip(local[:, count + 1 :], -_MAX_POSITION_STEP, _MAX_POSITION_STEP)
        limits = np.array(self._stamp_shape) / 4
        self._shifts = np.clip(self._shifts, -limits, limits)

    def measure_misfit(self, selection: Array) -> float:
        """Return the norm of the residual that the selected sources share, relative to that of a source."""
        amplitudes = self._amplitudes[selection, None]
        residuals = (self._residuals * self._is_valid)[selection] / amplitudes
        # Products of different sources' residuals have no contribution from noise or from neighbours.
        weights = np.sqrt(amplitudes[:, 0])
        products, pair_weights = (
            residuals @ residuals.T,
            np.outer(weights, weights) * (1 - np.eye(len(weights))),
        )
        energy = np.average(((self._sources[selection] / amplitudes) ** 2).sum(axis=1), weights=weights)
        return math.sqrt(max((products * pair_weights).sum() / max(pair_weights.sum(), 1e-30), 0) / energy)

    def _compute_basis(self) -> Float64Array:
        """Return each unit source and its derivatives by position and shape: (sources, terms, pixels)."""
        ndim = len(self._grid)
        per_source = (slice(None), slice(None), *(None,) * ndim)
        shapes, wing_weight = self.shapes.T[per_source], float(self.shapes[0, ShapeIndex.WING_WEIGHT])
        offsets = [axis - shift for axis, shift in zip(self._grid, self._shifts.T[per_source], strict=True)]

        def evaluate(points: Sequence[Array], weight: float = wing_weight) -> Array:
            return self.profile.evaluate(apply_inverse_stretch(points, shapes), weight)

        values = evaluate(offsets)
        slopes = [
            (values - evaluate([axis + _DIFFERENCE_STEP * (n == dim) for n, axis in enumerate(offsets)]))
            / _DIFFERENCE_STEP
            for dim in range(ndim)
        ]
        (y, x), (slope_y, slope_x), zeros = offsets[-2:], slopes[-2:], np.zeros_like(values)
        wing_slope = (
            (evaluate(offsets, wing_weight + _DIFFERENCE_STEP) - values) / _DIFFERENCE_STEP
            if wing_weight
            else zeros
        )
        terms = [
            values, *slopes, x * slope_x + y * slope_y, x * slope_x - y * slope_y, x * slope_y + y * slope_x,
            offsets[0] * slopes[0] if ndim == 3 else zeros, zeros, zeros, wing_slope,
        ]  # fmt: skip
        basis = np.stack(terms, axis=1)
        # The gains of half the second derivative, which is the derivative of a blur by its variance.
        curvature_gains = [-((np.pi * np.arange(size) / size) ** 2) / 2 for size in self._stamp_shape]
        entries = [ShapeIndex.AXIAL_SOURCE_VARIANCE, ShapeIndex.SOURCE_VARIANCE, ShapeIndex.SOURCE_VARIANCE][
            -ndim:
        ]
        for dim, entry in enumerate(entries):
            if variance := self.shapes[0, entry]:
                basis = _filter_axis(basis, dim - ndim, np.exp(variance * curvature_gains[dim]))
        for dim, entry in enumerate(entries):
            basis[:, 1 + ndim + entry] += _filter_axis(basis[:, 0], dim - ndim, curvature_gains[dim])
        return basis.reshape(*basis.shape[:2], -1)


def _filter_axis(values: Array, axis: int, gains: Float64Array) -> Array:
    """Filter `values` along `axis`, with symmetric boundaries and one gain per DCT coefficient."""
    size = values.shape[axis]
    transform = _compute_dct_matrix(size)
    matrix = transform.T * gains @ transform
    return np.asarray((values.swapaxes(axis, -1) @ matrix).swapaxes(axis, -1))


@cache
def _compute_dct_matrix(size: int) -> Float64Array:
    return np.asarray(fft.dct(np.eye(size), axis=0, norm="ortho"))
