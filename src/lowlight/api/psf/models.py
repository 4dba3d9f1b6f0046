"""Closed-form PSF models. Each returns a float32 array with unit sum."""

import math
from collections.abc import Sequence

import numpy as np

from lowlight.api.psf.origin import record_parameters
from lowlight.api.psf.validation import PsfShape, expand_per_axis, resolve_shape, validate_airy_radius
from lowlight.core.types import Float32Array
from lowlight.core.validation import validate_positive
from lowlight.optics.profiles import (
    compute_airy,
    compute_gaussian,
    compute_moffat,
    compute_moffat_alpha,
    normalise_psf,
)

# A Moffat is truncated where this fraction of its flux remains, or at 8 FWHMs if that is smaller.
_MOFFAT_TAIL_FRACTION = 0.002


@record_parameters
def gaussian(sigma: float | Sequence[float], shape: PsfShape | None = None) -> Float32Array:
    """A Gaussian, sampled at the pixels' centres.

    Parameters
    ----------
    sigma : float or sequence of float
        In pixels: the full width at half maximum over 2.355. Three numbers, (Z, Y, X), give a volume.
    shape : int or tuple of int, optional
        By default it extends 4 sigmas from the centre.
    """
    sigmas = expand_per_axis(sigma, "sigma")
    default_shape = _compute_odd_sizes(*(4 * axis_sigma for axis_sigma in sigmas))
    return normalise_psf(compute_gaussian(sigmas, resolve_shape(shape, default_shape)))


@record_parameters
def box(size: int | Sequence[int]) -> Float32Array:
    """A uniform kernel of `size` pixels a side. Three numbers, (Z, Y, X), give a volume."""
    ndim = len(expand_per_axis(size, "size"))
    return normalise_psf(np.ones(resolve_shape(size, [1] * ndim, "size")))


@record_parameters
def moffat(fwhm: float, beta: float = 2.5, shape: PsfShape | None = None) -> Float32Array:
    """A star seen through the atmosphere, (1 + r²/α²)^−β, sampled at the pixels' centres.

    Parameters
    ----------
    fwhm : float
        Full width at half maximum, in pixels.
    beta : float
        Above 1. A smaller value gives broader wings; a large value approaches a Gaussian.
    shape : int or tuple of int, optional
        By default it contains 99.8 % of the flux, but extends at most 8 FWHMs from the centre.
    """
    fwhm, beta = validate_positive(fwhm, "fwhm"), validate_positive(beta, "beta")
    if not 1 < beta <= 1000:
        raise ValueError(
            f"beta must be above 1 and at most 1000, not {beta}; 2.5 to 4.8 is typical of seeing"
        )
    alpha = compute_moffat_alpha(fwhm, beta)
    tail_radius = math.sqrt(_MOFFAT_TAIL_FRACTION ** (1 / (1 - max(beta, 1.5))) - 1) * alpha
    default_shape = _compute_odd_sizes(min(tail_radius, 8 * fwhm)) * 2
    return normalise_psf(compute_moffat(fwhm, beta, resolve_shape(shape, default_shape)))


@record_parameters
def airy(radius: float, obscuration: float = 0.0, shape: PsfShape | None = None) -> Float32Array:
    """Diffraction at a circular aperture, averaged over each pixel.

    Parameters
    ----------
    radius : float
        The first dark ring of the clear aperture in pixels: 1.22 λ/D for a telescope, 0.61 λ/NA for a lens.
    obscuration : float
        The fraction of the diameter that a secondary mirror blocks.
    shape : int or tuple of int, optional
        By default it extends 8 radii from the centre.
    """
    radius = validate_positive(radius, "radius")
    obscuration = validate_positive(obscuration, "obscuration", allow_zero=True)
    if obscuration >= 1:
        raise ValueError(f"obscuration must be a fraction of the diameter, below 1, not {obscuration}")
    validate_airy_radius(radius, "radius is in pixels")
    default_shape = _compute_odd_sizes(8 * radius) * 2
    return normalise_psf(compute_airy(radius, obscuration, resolve_shape(shape, default_shape)))


def _compute_odd_sizes(*radii: float) -> list[int]:
    return [2 * math.ceil(radius) + 1 for radius in radii]
