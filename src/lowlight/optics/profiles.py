"""Closed-form PSFs, and the rasterisation of profiles in polar coordinates."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from lowlight.core.types import Array, Float32Array, Float64Array, IntArray

# Eight subsamples between the centre and the first dark ring put a pixel's integral within 0.3 % of the peak.
_SUBSAMPLES_PER_AIRY_RADIUS = 8
# Linear interpolation of a diffraction pattern sampled this finely has an error below 0.1 % of its peak.
_RADIAL_SAMPLES_PER_AIRY_RADIUS = 48


def normalise_psf(psf: Array) -> Float32Array:
    """Return `psf`, of any shape and scale, as a contiguous float32 array with unit sum."""
    values = np.divide(psf, np.max(psf), dtype=float)
    values /= values.sum()
    return np.ascontiguousarray(values, np.float32)


def compute_centre_offsets(shape: Sequence[int]) -> tuple[Float64Array, ...]:
    """Return each axis's offsets from index ``size // 2``, in pixels, as an open mesh."""
    return np.ix_(*(np.arange(size, dtype=float) - size // 2 for size in shape))


def compute_gaussian(sigmas: Sequence[float], shape: Sequence[int]) -> Float64Array:
    """Return a Gaussian with a peak of 1 and one sigma per axis, in pixels, sampled at pixel centres."""
    axes = zip(compute_centre_offsets(shape), sigmas, strict=True)
    return np.asarray(np.exp(-0.5 * sum((offsets / sigma) ** 2 for offsets, sigma in axes)))


def compute_moffat_alpha(fwhm: float, beta: float) -> float:
    """Return α of the profile (1 + r²/α²)^−β, in the units of `fwhm`."""
    return fwhm / (2 * math.sqrt(2 ** (1 / beta) - 1))


def compute_moffat(fwhm: float, beta: float, shape: Sequence[int]) -> Float64Array:
    """Return a 2-D Moffat profile with a peak of 1 and `fwhm` in pixels, sampled at pixel centres."""
    y, x = compute_centre_offsets(shape)
    return (1 + (np.hypot(y, x) / compute_moffat_alpha(fwhm, beta)) ** 2) ** -beta


def compute_airy(radius: float, obscuration: float, shape: Sequence[int]) -> Float64Array:
    """Compute an unnormalised Airy pattern, averaged over each pixel.

    Parameters
    ----------
    radius : float
        The radius of the first dark ring of the unobscured aperture, in pixels.
    obscuration : float
        The fraction of the aperture's diameter that is blocked.
    shape : sequence of int
        The rows and columns of the result.
    """
    from scipy.special import j1, jn_zeros

    argument = np.maximum(compute_sample_radii(shape, radius) * jn_zeros(1, 1)[0] / radius, 1e-9)
    amplitude = (j1(argument) - obscuration * j1(obscuration * argument)) / argument
    return rasterise_polar_profiles(amplitude[None, None] ** 2, radius, shape).reshape(shape)


def compute_sample_radii(shape: Sequence[int], airy_radius: float, margin: float = 0.0) -> Float64Array:
    """Return evenly spaced radii that extend `margin` beyond the corners of a plane; all are in pixels."""
    step = airy_radius / _RADIAL_SAMPLES_PER_AIRY_RADIUS
    max_radius = math.hypot(*(size // 2 + 0.5 for size in shape[-2:])) + margin
    return step * np.arange(int(max_radius / step) + 3, dtype=float)


def rasterise_polar_profiles(
    profiles: Float64Array, airy_radius: float, shape: Sequence[int], orientation: float = 0.0
) -> Float64Array:
    """Average a pattern with two axes of symmetry over each pixel.

    Parameters
    ----------
    profiles : ndarray
        Of shape (planes, azimuths, radii). The azimuths are the midpoints of equal sectors of a quadrant, and
        the radii are `compute_sample_radii`.
    airy_radius : float
        In pixels.
    shape : sequence of int
        Ends with the rows and columns of the result.
    orientation : float
        The angle of azimuth 0 from X towards Y, in radians.

    Returns
    -------
    ndarray, shape (planes, rows, columns)
    """
    plane_count, azimuth_count, radius_count = profiles.shape
    subsample_count = math.ceil(_SUBSAMPLES_PER_AIRY_RADIUS / airy_radius)
    subpixel_offsets = (np.arange(subsample_count) + 0.5) / subsample_count - 0.5
    y, x = compute_centre_offsets(shape[-2:])
    if azimuth_count == 1:  # radial symmetry: a quadrant is sufficient
        y, x = np.abs(y), np.abs(x)
    rows, columns = np.arange(y.min(), y.max() + 1)[:, None], np.arange(x.min(), x.max() + 1)
    table = np.ascontiguousarray(profiles.reshape(plane_count, -1).T, np.float32)
    pixels = np.zeros((len(rows), len(columns), plane_count), np.float32)
    for dy, dx in product(subpixel_offsets, repeat=2):
        radii = np.hypot(rows + dy, columns + dx) * (_RADIAL_SAMPLES_PER_AIRY_RADIUS / airy_radius)
        azimuths = np.arccos(np.abs(np.cos(np.arctan2(rows + dy, columns + dx) - orientation)))
        sectors = azimuths * (2 * azimuth_count / math.pi) - 0.5
        for (sector, sector_weight), (radius, radius_weight) in product(
            _find_neighbours(sectors, azimuth_count), _find_neighbours(radii, radius_count)
        ):
            weight = (sector_weight * radius_weight / subsample_count**2).astype(np.float32)
            pixels += table[sector * radius_count + radius] * weight[..., None]
    planes = np.ascontiguousarray(np.moveaxis(pixels, -1, 0), float)
    return np.asarray(planes.take((y[:, 0] - y.min()).astype(int), 1).take((x[0] - x.min()).astype(int), 2))


def _find_neighbours(positions: Float64Array, count: int) -> list[tuple[IntArray, Float64Array]]:
    """Return the indices and weights that interpolate linearly at `positions` between `count` samples."""
    if count == 1:
        return [(np.zeros(positions.shape, int), np.ones(positions.shape))]
    indices = np.clip(positions, 0, count - 2).astype(int)
    fractions = np.clip(positions - indices, 0, 1)
    return [(indices, 1 - fractions), (indices + 1, fractions)]
