"""Separation of a tile into bright point sources and the remaining, extended light.

No deconvolution removes the wings of a bright source to within the noise of its surroundings, least of all
with an inexact PSF, and what remains of them becomes a moat or a ring. So such sources are fitted and
subtracted, and the remainder is trusted only as far as it exceeds the error of that subtraction.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.backends import LinearOperator
from lowlight.core.types import Float32Array
from lowlight.deconvolution.point_sources.catalogue import Catalogue, measure_core_variances
from lowlight.deconvolution.point_sources.fitting import StampFitter
from lowlight.operators.filters import apply_separable_filter, compute_gaussian_taps
from lowlight.operators.peaks import Indices, find_peaks
from lowlight.restoration import DARK_VARIANCE, Tile

# The limits of a point source: the networks leave no moat around a fainter one, and deconvolve a wider one
# (variance in squared spacings) or one that fits worse more accurately than a Gaussian describes it.
_MIN_SNR, _MAX_MISFIT = 20.0, 1.5
# For a plane and for a volume, where haze hides the rest of a filament and a piece of it fits as a source.
_MAX_VARIANCES = (1.0, 0.7)
# The factors by which the limits are relaxed at each Gauss-Newton step, after the first search and after the
# second, which finds the neighbours of brighter sources. A blend fits only once both its sources are known.
_TOLERANCES = ((6, 6, 6), (3, 3, 1, 1))
# The band-pass filter of the search keeps about this fraction of a source's height.
_FILTERED_HEIGHT = 0.22
# The radius of a stamp in sigmas of the PSF's core, for a plane and a volume, and its factor if saturated.
_STAMP_RADII, _SATURATED_RADIUS_FACTOR = (5.0, 4.0), 1.8
# The relative error of the subtracted light. It covers a PSF whose width is wrong by 10 %.
_SUBTRACTION_ERROR = 0.1
# The standard error of a fitted variance is this many times the PSF's, over the signal-to-noise ratio.
_VARIANCE_ERROR = 3.0


class Separation(NamedTuple):
    """Arrays of the tile's shape and back end, in counts."""

    remainder: Float32Array
    """The counts without the sources. Under a source, saturated and missing pixels are inpainted."""
    sources: Float32Array
    """The sources as the result shows them."""
    light: Float32Array
    """The sources' part of the counts."""


def separate_point_sources(
    tile: Tile, operator: LinearOperator, psf: Float32Array, check_cancellation: Callable[[], None]
) -> Separation | None:
    """Fit and subtract the bright point sources of `tile`; None if it has none.

    `operator` is the tile's blur and `psf` its mean kernel, in host memory.
    """
    separator = _Separator(tile, operator, psf)
    for search_index, tolerances in enumerate(_TOLERANCES):
        has_candidates = separator.add_candidates(is_first_search=search_index == 0)
        for tolerance in tolerances if has_candidates else tolerances[-1:]:
            check_cancellation()
            if not separator.update_sources(tolerance):
                return None
    return separator.create_separation()


class _Separator:
    """The sources found so far, their light, and the residual."""

    def __init__(self, tile: Tile, operator: LinearOperator, psf: Float32Array):
        self._tile, self._operator, self._psf = tile, operator, psf
        self._backend, self._xp = tile.backend, tile.backend.array_namespace
        self._sigmas = np.sqrt(measure_core_variances(psf))
        self._saturated_mask = tile.counts >= tile.saturation
        self._has_saturation = bool(self._saturated_mask.any())
        self._counts = self._residual = tile.counts
        if self._has_saturation:
            self._counts = self._residual = self._xp.where(self._saturated_mask, math.nan, tile.counts)
        self._level = self._smooth(inpaint_nan(tile.counts, backend=tile.backend), 0.5)
        self._light = self._xp.zeros_like(self._level)
        self._variance = (
            self._light + tile.compute_variance(self._level) + DARK_VARIANCE * tile.has_shot_noise + 1e-12
        )
        self._catalogue = Catalogue.from_peaks(self._backend, psf, self._xp.nonzero(self._light[:0]))
        self._fitters: dict[bool, StampFitter] = {}

    def add_candidates(self, is_first_search: bool) -> bool:
        """Add the peaks of the counts, or later of the residual, that may be sources; return whether any."""
        xp, level, variance = self._xp, self._level, self._variance
        effective_size = float(np.linalg.norm(self._psf) / self._psf.max())
        if not is_first_search:
            level = self._smooth(inpaint_nan(self._residual, backend=self._backend), 0.5)
            variance = variance + (0.1 * _SUBTRACTION_ERROR * effective_size * self._light) ** 2
        elif self._has_saturation:  # gives a plateau one peak, at its centre
            level = level + self._smooth(self._saturated_mask * xp.abs(level), 1.5)
        contrast, threshold = level - self._smooth(level, 1.5), _FILTERED_HEIGHT * _MIN_SNR / effective_size
        is_candidate = contrast * xp.abs(contrast) > threshold**2 * variance
        peaks = find_peaks(level, is_candidate, self._catalogue.is_volume, self._backend)
        new_sources = Catalogue.from_peaks(self._backend, self._psf, self._exclude_known(peaks))
        self._catalogue = Catalogue.from_parts([self._catalogue, new_sources])
        return len(new_sources) > 0

    def update_sources(self, tolerance: float) -> bool:
        """Take a Gauss-Newton step and drop the sources beyond the limits; return whether any remain."""
        catalogue, operator, parts = self._catalogue, self._operator, []
        is_saturated = self._saturated_mask[catalogue.peaks]
        for has_wide_stamp in (False, True):
            part = catalogue.select_sources(is_saturated == has_wide_stamp)
            if len(part):
                fitter = self._get_fitter(has_wide_stamp)
                part, quality = fitter.update_sources(part, self._residual, self._variance, self._light)
                part = part.select_sources(
                    quality.is_inside
                    & (quality.snr > _MIN_SNR / tolerance**0.2)
                    & (quality.misfit < _MAX_MISFIT * tolerance)
                    & self._xp.all(
                        part.variances < _MAX_VARIANCES[catalogue.is_volume] * tolerance**0.3, axis=1
                    )
                )
            parts.append(part)
        self._catalogue = Catalogue.from_parts(parts)
        if len(self._catalogue):
            origin = tuple(part.start for part in operator.observed_window)
            self._light = operator.apply_forward(self._catalogue.render_signed(operator.input_shape, origin))
            self._residual = self._counts - self._light
        return len(self._catalogue) > 0

    def create_separation(self) -> Separation:
        """Draw the residual towards its surroundings where the subtraction's error exceeds their noise."""
        xp, tile, catalogue = self._xp, self._tile, self._catalogue
        light = xp.clip(self._light, 0, None)
        shot_variance, model_variance = tile.has_shot_noise * light, (_SUBTRACTION_ERROR * light) ** 2
        base_variance = xp.clip(self._variance - self._smooth(shot_variance, 0.5), DARK_VARIANCE, None)
        noise_variance = base_variance + shot_variance
        is_observed, residual = xp.isfinite(self._residual), xp.nan_to_num(self._residual)
        weight = (is_observed * base_variance / (noise_variance + model_variance)) ** 2 + 1e-12
        # Each wider filter counts only where the narrower ones find no trusted pixel.
        weighted, total, total_weight = residual * weight, xp.zeros_like(weight), xp.zeros_like(weight)
        for width, gain in ((1.5, 1), (3, 1e-3), (6, 1e-6))[: 2 + self._has_saturation]:
            weighted, weight = self._smooth(weighted, width), self._smooth(weight, width)
            total, total_weight = total + gain * weighted, total_weight + gain * weight
        surroundings = total / total_weight
        # The first factor leaves the noise of the background, which the denoiser expects there.
        trust = xp.sqrt(base_variance / noise_variance) * noise_variance / (noise_variance + model_variance)
        remainder = surroundings + is_observed * trust * (residual - surroundings)
        remainder = xp.where(
            is_observed | (shot_variance + model_variance > base_variance), remainder, tile.counts
        )
        snr = catalogue.fluxes * float(np.linalg.norm(self._psf)) / xp.sqrt(self._variance[catalogue.peaks])
        errors = (
            _VARIANCE_ERROR
            * self._backend.from_numpy(np.square(self._sigmas, dtype=np.float32))
            / snr[:, None]
        )
        return Separation(remainder, catalogue.render_positive(remainder.shape, errors), self._light)

    def _exclude_known(self, peaks: Indices) -> Indices:
        """Return the `peaks` that are more than two pixels from every source."""
        if not (len(self._catalogue) and len(peaks[0])):
            return peaks
        occupied = self._xp.zeros_like(self._level)
        occupied[self._catalogue.peaks] = 1
        taps = [np.ones(5 if sigma else 1) for sigma in self._sigmas]
        is_new = apply_separable_filter(occupied, taps, backend=self._backend)[peaks] < 0.5
        return tuple(index[is_new] for index in peaks)

    def _get_fitter(self, has_wide_stamp: bool) -> StampFitter:
        if has_wide_stamp not in self._fitters:
            radius = _STAMP_RADII[self._catalogue.is_volume] * _SATURATED_RADIUS_FACTOR**has_wide_stamp
            self._fitters[has_wide_stamp] = StampFitter.from_psf(self._psf, radius, self._backend)
        return self._fitters[has_wide_stamp]

    def _smooth(self, values: Float32Array, width: float) -> Float32Array:
        """Apply a Gaussian of `width` times the sigmas of the PSF's core."""
        taps = [compute_gaussian_taps(width * sigma) for sigma in self._sigmas]
        return apply_separable_filter(values, taps, backend=self._backend)
