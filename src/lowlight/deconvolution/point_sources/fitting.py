"""Least-squares fits of many point sources at once, each on a stamp with its own quadratic background.

The residual comes from the tile's operator, so it is exact for blends, far wings and a varying PSF. The
Jacobian is that of an unresolved source at a pixel's centre, which all sources share.
"""

from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import NamedTuple, Self

import numpy as np

from lowlight.backends import Backend
from lowlight.core.types import Array, BoolArray, Float32Array, IntArray
from lowlight.deconvolution.point_sources.catalogue import Catalogue, measure_core_variances, select_spacings

# The relative error of the PSF in the weights of the fit.
_PSF_ERROR = 0.02
# A fit may miss by this fraction of each pixel's source light, and of the peak's, besides the noise.
_MISFIT_OF_LIGHT, _MISFIT_OF_PEAK = 0.06, 0.02
# The limits of a source's shift and variance, within which its seven taps are accurate.
_MAX_SHIFT, _VARIANCE_LIMITS = 1.5, (-1.0, 2.0)
# Wider stamps are sampled at every second or third pixel.
_MAX_STAMP_SIZE = 2500
# The number of stamp pixels that are gathered at once.
_BLOCK_SIZE = 2**19


class FitQuality(NamedTuple):
    """One value per source."""

    snr: Float32Array
    """The flux over its standard error at a fixed position and width."""
    misfit: Float32Array
    """The mean squared residual of the core, in units of what noise and an inexact PSF allow."""
    is_inside: BoolArray
    """Whether the source has stayed near its peak."""


@dataclass(frozen=True)
class StampFitter:
    """The design of the stamps. Its arrays belong to `backend`, with one row per pixel of a stamp."""

    backend: Backend
    psf_peak: float
    """The largest value of the PSF, by which `design` is divided."""
    axes: list[int]
    """The axes along which the PSF blurs."""
    offsets: tuple[IntArray, ...]
    design: Float32Array
    """The derivatives by the flux, the first moments and the second moments, then the background's terms."""
    products: Float32Array
    """The outer product of each row of `design` with itself, flattened."""
    core_weights: Float32Array
    """1 within half the stamp's radius, where the misfit is measured."""

    @classmethod
    def from_psf(cls, psf: Float32Array, radius: float, backend: Backend) -> Self:
        """Design stamps for a host `psf` that reach `radius` times the sigma of its core from its peak."""
        axes = [0, 1, 2][len(psf) == 1 :]
        radii = np.maximum(radius * np.sqrt(measure_core_variances(psf)), 0.7 * radius) * [len(psf) > 1, 1, 1]
        steps = np.ones(3, int)
        while np.prod(2 * radii // steps + 1) > 2 * _MAX_STAMP_SIZE:
            steps[np.argmax(radii / steps)] += 1
        half_counts = (radii // steps).astype(int)
        offsets = (np.indices(2 * half_counts + 1).reshape(3, -1).T - half_counts) * steps
        scaled = offsets[:, axes] / radii[axes]
        is_inside = np.linalg.norm(scaled, axis=1) <= 1
        offsets, scaled = offsets[is_inside], scaled[is_inside]
        margins = np.ceil(radii).astype(int) + select_spacings(psf)
        padded = np.pad(psf / psf.max(), margins[:, None]).astype(float)

        def sample_psf(step: IntArray | int = 0) -> Array:
            return np.asarray(padded[tuple((offsets + step + margins + np.array(psf.shape) // 2).T)])

        units = np.diag(select_spacings(psf))[axes]
        columns = [
            sample_psf(),
            *((sample_psf(-unit) - sample_psf(unit)) / 2 for unit in units),
            *((sample_psf(-unit) + sample_psf(unit)) / 2 - sample_psf() for unit in units),
            np.ones(len(offsets)),
            *scaled.T,
            *(first * second for first, second in combinations_with_replacement(scaled.T, 2)),
        ]
        design = np.stack(columns, 1).astype(np.float32)
        products = (design[:, :, None] * design[:, None]).reshape(len(design), -1)
        core_weights = (np.linalg.norm(scaled, axis=1) <= 0.6).astype(np.float32)
        design_array, products_array, core_array = map(backend.from_numpy, (design, products, core_weights))
        indices = tuple(
            backend.array_namespace.asarray(line, device=design_array.device) for line in offsets.T
        )
        return cls(backend, float(psf.max()), axes, indices, design_array, products_array, core_array)

    def update_sources(
        self, catalogue: Catalogue, residual: Float32Array, variance: Float32Array, light: Float32Array
    ) -> tuple[Catalogue, FitQuality]:
        """Take one Gauss-Newton step.

        `residual` is the counts minus the sources' `light`, NaN where a pixel is not observed, and `variance`
        is that of their noise.
        """
        xp, block_size = self.backend.array_namespace, max(_BLOCK_SIZE // len(self.design), 1)
        blocks = [
            self._fit_stamps(
                tuple(index[start : start + block_size, None] for index in catalogue.peaks),
                residual,
                variance,
                light,
            )
            for start in range(0, len(catalogue), block_size)
        ]
        steps, information, misfit = (xp.concat(parts) for parts in zip(*blocks, strict=True))
        steps, axes, count = steps / self.psf_peak, self.axes, len(self.axes)
        fluxes = catalogue.fluxes + steps[:, 0]
        old_fluxes, new_fluxes = catalogue.fluxes[:, None], xp.clip(fluxes, 1e-6, None)[:, None]
        old_shifts = catalogue.shifts[:, axes]
        shifts, variances = xp.zeros_like(catalogue.shifts), xp.zeros_like(catalogue.shifts)
        new_shifts = (old_fluxes * old_shifts + steps[:, 1 : 1 + count]) / new_fluxes
        second_moments = (
            old_fluxes * (catalogue.variances[:, axes] + old_shifts**2) + steps[:, 1 + count : 1 + 2 * count]
        )
        shifts[:, axes] = xp.clip(new_shifts, -_MAX_SHIFT, _MAX_SHIFT)
        variances[:, axes] = xp.clip(second_moments / new_fluxes - shifts[:, axes] ** 2, *_VARIANCE_LIMITS)
        quality = FitQuality(
            fluxes * self.psf_peak * xp.sqrt(information),
            misfit,
            xp.all(xp.abs(new_shifts) < _MAX_SHIFT, axis=1),
        )
        return replace(catalogue, fluxes=fluxes, shifts=shifts, variances=variances), quality

    def _fit_stamps(
        self, peaks: tuple[IntArray, ...], residual: Float32Array, variance: Float32Array, light: Float32Array
    ) -> tuple[Float32Array, Float32Array, Float32Array]:
        """Return each stamp's coefficients, the information on its source's height, and its misfit."""
        xp, size = self.backend.array_namespace, self.design.shape[1]
        flat_indices, is_observed = xp.zeros_like(peaks[0]), xp.ones_like(peaks[0], dtype=xp.bool)
        for index, offset, length in zip(peaks, self.offsets, residual.shape, strict=True):
            position = index + offset if offset.any() else index
            flat_indices = flat_indices * length + position
            is_observed = is_observed & (position >= 0) & (position < length)
        flat_indices *= is_observed
        values, variances, lights = (array.reshape(-1)[flat_indices] for array in (residual, variance, light))
        is_observed &= xp.isfinite(values)
        values = xp.nan_to_num(values)
        weights = is_observed / (variances + (_PSF_ERROR * lights) ** 2)
        normal = xp.asarray((weights @ self.products).reshape(-1, size, size), dtype=xp.float64)
        # A relative ridge keeps stamps that are mostly unobserved solvable.
        normal += xp.eye(size, dtype=xp.float64, device=normal.device) * (1e-6 * normal + 1e-30)
        gradient = xp.asarray((weights * values) @ self.design, dtype=xp.float64)
        coefficients = xp.asarray(xp.linalg.solve(normal, gradient[..., None])[..., 0], dtype=xp.float32)
        source_count = 1 + 2 * len(self.axes)
        lights = xp.clip(lights + coefficients[:, :source_count] @ self.design[:, :source_count].T, 0, None)
        allowed = (
            variances
            + (_MISFIT_OF_LIGHT * lights) ** 2
            + (_MISFIT_OF_PEAK * xp.max(lights * is_observed, axis=1, keepdims=True)) ** 2
        )
        core_weights = is_observed * self.core_weights
        errors = core_weights * (values - coefficients @ self.design.T) ** 2 / allowed
        misfit = xp.sum(errors, axis=1) / xp.clip(xp.sum(core_weights, axis=1), 1, None)
        return coefficients, (is_observed / variances) @ self.products[:, 0], misfit
