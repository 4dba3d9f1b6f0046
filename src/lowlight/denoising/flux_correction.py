"""Restoration of the flux that a denoiser has redistributed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lowlight.core.progress import ExecutionContext
from lowlight.core.slices import FULL_SLICES
from lowlight.core.types import Float32Array, Float64Array, Shape3D
from lowlight.operators.filters import apply_gaussian_filter, apply_separable_filter, compute_gaussian_taps
from lowlight.restoration import Method, MethodWrapper, Tile, TileRequirements

# `correct_local_flux` makes flux exact over Gaussian regions of these sigmas, in pixels and in planes.
# Denoising retains noise at that scale in any case.
_LOCAL_FLUX_SIGMA, _LOCAL_FLUX_DEPTH_SIGMA = 8.0, 2.0
# Gaussian sigma over aperture radius. A smaller value restores more noise, and a larger one less flux.
_SIGMA_PER_RADIUS = 0.45


def correct_local_flux(
    tile: Tile, counts: Float32Array, result: Float32Array, variance: Float32Array
) -> None:
    """Add the low-frequency part of ``counts - result`` to `result`, in place.

    It is distributed in proportion to `variance`, so that a bright star's noise stays off the background.

    Parameters
    ----------
    tile : Tile
        Supplies the back end, and whether planes are coupled.
    counts, result : ndarray
        The counts before and after denoising, of shape (depth, rows, columns), with no NaN.
    variance : ndarray
        The noise variance of each pixel of `counts`.
    """
    sigmas = (_LOCAL_FLUX_SIGMA, _LOCAL_FLUX_DEPTH_SIGMA * tile.is_volume)
    deficit = (counts - result) / apply_gaussian_filter(variance, *sigmas, backend=tile.backend)
    result += variance * apply_gaussian_filter(deficit, *sigmas, backend=tile.backend)


def _compute_aperture_taps(radius: float) -> Float64Array:
    """Return 2G − G∗G: a low-pass filter that is flat in the passband of an aperture of `radius` pixels."""
    gaussian = compute_gaussian_taps(_SIGMA_PER_RADIUS * radius)
    return np.asarray(2 * np.pad(gaussian, len(gaussian) // 2) - np.convolve(gaussian, gaussian))


@dataclass(frozen=True)
class FluxPreservingDenoiser(MethodWrapper[Method]):
    """Runs `method`, then restores the low frequencies of what it removed, so that aperture sums are kept.

    Parameters
    ----------
    method : Method
        The denoiser to wrap. `to_dict` returns its settings.
    radius : float
        The radius of the apertures, in pixels.
    """

    radius: float

    def get_sample_request(self, is_volume: bool) -> tuple[Shape3D, int] | None:
        return self.method.get_sample_request(is_volume)

    def tune_parameters(self, samples: Sequence[Tile], context: ExecutionContext) -> Self:
        return replace(self, method=self.method.tune_parameters(samples, context))

    def get_requirements(self, is_volume: bool) -> TileRequirements:
        requirements = self.method.get_requirements(is_volume)
        (halo_z, halo_y, halo_x), margin = (
            requirements.halo,
            2 * math.ceil(3 * _SIGMA_PER_RADIUS * self.radius),
        )
        return replace(requirements, halo=(halo_z, halo_y + margin, halo_x + margin))

    def restore_tile(self, tile: Tile, context: ExecutionContext) -> Float32Array:
        output_slices = (tile.output_slices[0], FULL_SLICES[1], FULL_SLICES[2])
        result = self.method.restore_tile(replace(tile, output_slices=output_slices), context)
        taps, residual = _compute_aperture_taps(self.radius), np.nan_to_num(tile.counts - result)
        return result + apply_separable_filter(residual, [np.ones(1), taps, taps], backend=tile.backend)
