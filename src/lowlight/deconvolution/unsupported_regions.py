"""Regions in which the data do not support a deconvolution, and what replaces it there."""

import math

import numpy as np
from scipy import ndimage

from lowlight.core.types import Float32Array
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import DARK_VARIANCE, Tile

# A residual beyond this many noise sigmas plus this fraction of the local contrast is not the PSF's error.
_MISFIT_SIGMAS, _MISFIT_FRACTION = 4.0, 0.3
# A PSF whose core or finest structure has a smaller sigma, in pixels, can explain any feature.
_MIN_RINGING_SIGMA = 1.2
# Where less than this fraction of the neighbourhood is unsaturated, the data do not constrain a voxel.
_MIN_UNSATURATED_FRACTION = 0.1
# In pixels: how far the edges of a saturated region are continued. Further inside, it is at the saturation.
_FILL_SIGMA = 12.0


def weigh_unexplained_regions(
    tile: Tile, denoised: Float32Array, prediction: Float32Array, envelope: Float32Array, psf: Float32Array,
    psf_sigma: float,
) -> Float32Array | None:  # fmt: skip
    """Return a weight that is 1 around features sharper than the PSF allows, or None if there is none.

    Such a feature, like an overscan edge or a missed cosmic ray, has no blurred explanation, and the attempt
    at one rings. `prediction` is the estimate blurred again, and `envelope` the data's lower envelope.
    `psf` is a plane in host memory, and `psf_sigma` the width of its core in pixels.
    """
    backend, xp = tile.backend, tile.backend.array_namespace
    if min(psf_sigma, _measure_structure_sigma(psf)) < _MIN_RINGING_SIGMA:
        return None
    residual = xp.where(tile.counts < tile.saturation, denoised - prediction, 0)
    sharp_residual = residual - apply_gaussian_filter(residual, psf_sigma, backend=backend)
    noise_sigma = xp.sqrt(xp.full_like(denoised, DARK_VARIANCE) + tile.compute_variance(denoised))
    # The contrast of the neighbourhood counts too: the dark side of a true edge converges slowly.
    contrast = xp.abs(denoised - envelope)
    contrast = xp.maximum(contrast, apply_gaussian_filter(contrast, 1.5 * psf_sigma, backend=backend))
    is_unexplained = xp.abs(sharp_residual) > _MISFIT_SIGMAS * noise_sigma + _MISFIT_FRACTION * contrast
    if not is_unexplained.any():
        return None
    # One pixel gives a weight of 1 to twice this sigma, beyond which the rings are in the noise.
    sigma = 2 * psf_sigma
    density = apply_gaussian_filter(is_unexplained * xp.ones_like(denoised), sigma, backend=backend)
    weight: Float32Array = xp.clip(2 * math.pi * sigma**2 * math.e**2 * density - 0.1, 0, 1)
    return weight


def _measure_structure_sigma(psf: Float32Array) -> float:
    """Return the sigma of the Gaussian with the curvature of `psf`; it is small for holes and hard edges."""
    curvature = ndimage.laplace(np.pad(psf, 1), mode="constant")
    return math.sqrt(math.sqrt(2) * float(np.linalg.norm(psf) / np.linalg.norm(curvature)))


def fill_saturated_interiors(tile: Tile, image: Float32Array, sigmas: list[float]) -> Float32Array:
    """Return `image` with the inside of wide saturated regions continued from their edges.

    The iteration changes only the voxels that light unsaturated pixels, so it would draw a rim. `sigmas` are
    the widths of the PSF's core along Z, Y and X.
    """
    backend, xp = tile.backend, tile.backend.array_namespace
    is_saturated = tile.counts >= tile.saturation
    if not is_saturated.any():
        return image
    fraction = apply_gaussian_filter(
        xp.ones_like(image) * ~is_saturated, max(sigmas[1:]), sigmas[0], backend=backend
    )
    is_interior = is_saturated & (fraction < _MIN_UNSATURATED_FRACTION)
    edge_weight = xp.ones_like(image) * (is_saturated & ~is_interior)
    total, weight = (
        apply_gaussian_filter(values, _FILL_SIGMA, sigmas[0], backend=backend)
        for values in (edge_weight * image, edge_weight)
    )
    filled = total / (weight + 1e-6)
    result: Float32Array = xp.where(is_interior, xp.clip(filled, tile.saturation, None), image)
    return result
