"""One resolution for a whole result: every point source becomes the same round Gaussian.

A deconvolved source is narrower the brighter it is, and a bright one shows the pixel grid. Isolated point
sources are therefore measured and drawn again, and everything else is smoothed to the same width.
"""

import math
from collections.abc import Sequence

import numpy as np

from lowlight.core.types import Float32Array, Float64Array, IntArray
from lowlight.deconvolution.point_sources.catalogue import POINT_VARIANCE, measure_core_variances
from lowlight.operators.filters import apply_separable_filter

MIN_TARGET_FWHM, MAX_TARGET_FWHM = 1.5, 30.0
"""In pixels. A narrower Gaussian is too coarsely sampled to be round."""
_FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))
# Sources under this signal-to-noise ratio are only smoothed.
_MIN_SNR = 4.0
# A source is unresolved if its variance is under the first value plus the PSF's variance times the second
# value over its signal-to-noise ratio, which is about two standard errors of a measured width.
_MAX_POINT_VARIANCE, _VARIANCE_UNCERTAINTY = 0.75, 8.0


def compute_halo(target_fwhm: float) -> int:
    """Return the distance, in pixels, over which `render_at_resolution` moves light."""
    return math.ceil(3 * target_fwhm / _FWHM_PER_SIGMA)


def render_at_resolution(
    image: Float32Array, std: Float32Array, noise_sigma: Float32Array, psf: Float32Array, target_fwhm: float
) -> tuple[Float32Array, Float32Array]:
    """Return `image` and its error `std` with point sources `target_fwhm` pixels wide; flux is conserved.

    Parameters
    ----------
    image, std, noise_sigma : ndarray, shape (depth, rows, columns)
        The deconvolved counts, their error, and the noise sigma of the data.
    psf : ndarray
        With unit sum. If it has one plane, the planes of `image` are independent.
    target_fwhm : float
        Along every axis of the PSF.
    """
    variance, is_blurred = (target_fwhm / _FWHM_PER_SIGMA) ** 2, [len(psf) > 1, True, True]
    remainder, positions, fluxes = _extract_point_sources(image, noise_sigma, psf)
    kernel = _compute_smoothing_taps(variance - POINT_VARIANCE)
    taps = [kernel if flag else np.ones(1) for flag in is_blurred]
    result = np.array(apply_separable_filter(remainder, taps))
    offsets = _get_stamp_offsets([compute_halo(target_fwhm) * flag for flag in is_blurred])
    block_size = max(2**20 // len(offsets), 1)
    for start in range(0, len(fluxes), block_size):
        centres = positions[start : start + block_size, None]
        indices = np.rint(centres).astype(int) + offsets
        weights = np.exp(-0.5 * np.square(indices - centres).sum(-1) / variance)
        weights *= ((indices >= 0) & (indices < image.shape)).all(-1)
        weights *= fluxes[start : start + block_size, None] / weights.sum(1, keepdims=True)
        np.add.at(result, _get_index_arrays(indices, image.shape), weights.astype(np.float32))
    # Errors of neighbouring pixels are correlated, so their mean is an upper bound.
    return result, apply_separable_filter(std, taps)


def _extract_point_sources(
    image: Float32Array, noise_sigma: Float32Array, psf: Float32Array
) -> tuple[Float32Array, Float64Array, Float64Array]:
    """Return `image` without its isolated, unresolved sources, and their positions and fluxes."""
    from scipy import ndimage

    psf_variances = measure_core_variances(psf)
    radii = np.where(psf_variances > 0, np.ceil(np.sqrt(psf_variances) * 2 + 0.5).clip(3, 12), 0).astype(int)
    offsets = _get_stamp_offsets(radii.tolist())
    distances = np.linalg.norm(offsets / np.maximum(radii, 1), axis=1)
    offsets, is_ring = offsets[distances <= 1.05], distances[distances <= 1.05] > 1 - 1 / radii.max()
    size = 2 * radii + 1
    contrast = image - ndimage.minimum_filter(image, size)
    peaks = np.argwhere((image == ndimage.maximum_filter(image, size)) & (contrast > noise_sigma))
    indices = _get_index_arrays(peaks[:, None] + offsets, image.shape)
    # A plane through the ring is the local background.
    design = np.column_stack([np.ones(len(offsets)), offsets])
    values = image[indices].astype(float)
    stamps = values - values[:, is_ring] @ (design @ np.linalg.pinv(design[is_ring])).T
    ring_scatter = stamps[:, is_ring].std(1)
    stamps[:, is_ring] = 0
    fluxes = np.maximum(stamps.sum(1), 1e-30)
    shifts = stamps @ offsets / fluxes[:, None]
    variances = stamps @ offsets**2 / fluxes[:, None] - shifts**2
    snr = fluxes * np.linalg.norm(psf) / noise_sigma[tuple(peaks.T)]
    max_variances = _MAX_POINT_VARIANCE + _VARIANCE_UNCERTAINTY * psf_variances / np.maximum(snr, 1)[:, None]
    is_point = (
        (snr > _MIN_SNR)
        & (variances <= max_variances).all(1)
        & (np.abs(shifts) <= 1).all(1)
        & (ring_scatter < 0.1 * stamps.max(1, initial=0))
        & ((peaks >= radii) & (peaks < np.subtract(image.shape, radii))).all(1)
    )
    remainder = image.copy()
    np.subtract.at(
        remainder, tuple(index[is_point] for index in indices), stamps[is_point].astype(np.float32)
    )
    return remainder, (peaks + shifts)[is_point], fluxes[is_point]


def _compute_smoothing_taps(variance: float) -> Float64Array:
    """Return the discrete Gaussian, whose `variance` is exact even where it is under a square pixel."""
    from scipy import special

    radius = math.ceil(3 * math.sqrt(max(variance, 0))) + 1
    taps = special.ive(np.arange(-radius, radius + 1), max(variance, 0))
    return np.asarray(taps / taps.sum())


def _get_stamp_offsets(radii: Sequence[int]) -> IntArray:
    return np.asarray(np.indices([2 * radius + 1 for radius in radii]).reshape(3, -1).T - radii)


def _get_index_arrays(indices: IntArray, shape: Sequence[int]) -> tuple[IntArray, ...]:
    return tuple(np.moveaxis(indices.clip(0, np.subtract(shape, 1)), -1, 0))
