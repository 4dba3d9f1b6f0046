"""Operations on a PSF array: background, noise, centroid, resampling and cropping.

A PSF is YX or ZYX, and its centre is index ``size // 2`` of each axis.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from lowlight.artifacts.outliers import compute_inlier_mask
from lowlight.core.slices import expand_window, make_window
from lowlight.core.types import Array, Float32Array, Float64Array

# A smaller array is a hand-written kernel, with no border from which to measure a background.
_MIN_RECORDED_SIZE = 9
# The taper rises from 0 to 1 between these signal-to-noise ratios. Noise exceeds 2.5 too rarely to form
# connected regions.
_TAPER_START_SNR, _TAPER_END_SNR = 2.5, 5.0
WING_FILTER_SIGMAS = (1.0, 2.0, 4.0)
"""Sigmas, in pixels, of the successive Gaussian filters that detect progressively fainter wings."""
# If clipped noise adds less than this fraction of the flux, clipping is more accurate than tapering.
_MAX_CLIPPED_NOISE_FRACTION = 0.005
# Tails with this fraction of the flux along an axis add computation but do not change a deconvolution.
_NEGLIGIBLE_TAIL_FRACTION = 1e-4


def find_peak_index(psf: Array) -> tuple[int, ...]:
    """Return the index of the maximum of `psf`, ignoring hot pixels."""
    candidates = psf
    if min(psf.shape[-2:]) >= _MIN_RECORDED_SIZE:
        opened = ndimage.grey_opening(psf, (1, 2, 2)[-psf.ndim :])
        candidates = np.where(ndimage.maximum_filter(opened, 3) == opened.max(), psf, -np.inf)
    return tuple(int(index) for index in np.unravel_index(candidates.argmax(), psf.shape))


def estimate_psf_background(psf: Float64Array) -> float:
    """Estimate the constant background of a PSF from the border of the planes near its focus.

    Diffraction and seeing both produce wings that decay approximately as r⁻³, so the border is fitted with
    such wings plus a constant. The median would count the wings as background.

    Parameters
    ----------
    psf : ndarray
        YX or ZYX, in any units. NaN marks unobserved pixels.

    Returns
    -------
    float
        The background in the units of `psf`; 0 for a small or broad kernel.
    """
    if min(psf.shape[-2:]) < _MIN_RECORDED_SIZE:
        return 0.0
    peak_index = find_peak_index(np.nan_to_num(psf))
    focal_planes = psf[max(peak_index[0] - 2, 0) : peak_index[0] + 3] if psf.ndim == 3 else psf
    radii, valid_mask = _compute_lateral_radii(focal_planes.shape, peak_index), np.isfinite(focal_planes)
    border_mask = valid_mask & (radii >= np.median(radii[valid_mask]))
    values, wings = focal_planes[border_mask], (radii[border_mask] / radii[border_mask].min()) ** -3.0
    inlier_mask = compute_inlier_mask(values)
    values, wings = values[inlier_mask], wings[inlier_mask]
    mean = float(values.mean())
    slope = max(float(np.mean((wings - wings.mean()) * (values - mean)) / max(wings.var(), 1e-12)), 0.0)
    if psf[peak_index] - mean <= 5 * max(slope, values.std()):  # a broad kernel, not a peak on a background
        return 0.0
    return max(mean - slope * float(wings.mean()), min(mean, 0.0))


def compute_taper_weights(snr: Float64Array) -> Float64Array:
    """Return the fraction, from 0 to 1, of a value with the signal-to-noise ratio `snr` that is retained."""
    return np.clip((snr - _TAPER_START_SNR) / (_TAPER_END_SNR - _TAPER_START_SNR), 0, 1)


def taper_noise(psf: Float64Array) -> Float64Array:
    """Taper a background-subtracted PSF to zero where it falls to the noise level. NaN marks missing pixels.

    Clipping at zero would keep half of the noise as flux. Instead, the signal above the noise is extracted,
    and the residual is smoothed to detect fainter wings, at each of several scales.
    """
    valid_mask, psf = np.isfinite(psf), np.nan_to_num(psf)
    if -psf[psf < 0].sum() <= _MAX_CLIPPED_NOISE_FRACTION * psf.sum():
        return np.maximum(psf, 0)
    peak_index = find_peak_index(psf)
    radii = _compute_lateral_radii(psf.shape, peak_index)
    border_mask = valid_mask & (radii >= np.quantile(radii[valid_mask], 0.75))
    signal, residual = np.zeros_like(psf), psf
    for sigma in (0.0, *WING_FILTER_SIGMAS):
        residual = ndimage.gaussian_filter(residual, sigma)
        border = residual[border_mask]
        # The RMS about zero, not about the mean, also includes the error of the background estimate.
        noise = max(math.sqrt(np.mean(border[compute_inlier_mask(border)] ** 2)), 1e-9 * psf[peak_index])
        weights = compute_taper_weights(residual / noise)
        weights[peak_index] = 1
        labels = ndimage.label((weights > 0) | (signal > 0))[0]
        extracted = np.where(labels == labels[peak_index], weights * residual, 0)
        signal, residual = signal + extracted, residual - extracted
    return np.maximum(signal, 0)


def compute_core_centroid(psf: Float64Array) -> Float64Array | None:
    """Return the centroid of the part above half maximum; None if it is fragmented or touches the border."""
    peak_index = find_peak_index(psf)
    excess = np.maximum(psf - psf[peak_index] / 2, 0)
    labels = ndimage.label(excess, np.ones((3,) * psf.ndim))[0]
    core = np.where(labels == labels[peak_index], excess, 0)
    if core.sum() <= 0.8 * excess.sum() or core[..., [0, -1], :].any() or core[..., [0, -1]].any():
        return None
    return np.array(ndimage.center_of_mass(core))


def resample_psf(psf: Float64Array, factors: Sequence[float], centre: Sequence[float]) -> Float64Array:
    """Resample a PSF so that each output pixel holds the flux of the area that it covers.

    Parameters
    ----------
    psf : ndarray
        YX or ZYX.
    factors : sequence of float
        Input pixels per output pixel, for each axis.
    centre : sequence of float
        The position, in input pixels, that becomes the centre of the result.

    Returns
    -------
    ndarray
        Non-negative, and of odd size along each axis that was resampled.
    """
    from scipy.interpolate import CubicSpline

    for axis, (factor, position) in enumerate(zip(factors, centre, strict=True)):
        size = psf.shape[axis]
        if factor == 1 and position == size // 2:
            continue
        radius = math.ceil((max(position, size - 1 - position) + 0.5) / factor - 0.5)
        edges = np.clip(position + 0.5 + factor * (np.arange(-radius, radius + 2) - 0.5), 0, size)
        # Interpolating the cumulative sum of the identity gives one small matrix that resamples every line.
        cumulative_weights = CubicSpline(np.arange(size + 1), np.tri(size + 1, size, -1))(edges)
        psf = np.moveaxis(np.tensordot(np.diff(cumulative_weights, axis=0), psf, (1, axis)), 0, axis)
    return np.where(psf > 1e-9 * psf.max(), psf, 0)


def crop_zero_margins(psf: Float64Array) -> Float64Array:
    """Crop the margins of zeros from a YX or ZYX `psf`, symmetrically so that its centre is preserved."""
    radii = []
    for axis, size in enumerate(psf.shape):
        nonzero_indices = np.flatnonzero(psf.any(axis=tuple(n for n in range(psf.ndim) if n != axis)))
        radii.append(int(np.abs(nonzero_indices - size // 2).max()))
    return _crop_about_centre(psf, radii)


def compute_support_radii(psf: Float32Array, tail_fraction: float) -> list[int]:
    """Measure the extent of a PSF along each axis.

    Parameters
    ----------
    psf : ndarray
        Non-negative, of any number of dimensions.
    tail_fraction : float
        The maximum fraction of the flux that lies beyond the radius, along each axis separately.

    Returns
    -------
    list of int
        One distance from the centre per axis, in pixels.
    """
    radii = []
    for axis, size in enumerate(psf.shape):
        profile = np.moveaxis(psf, axis, 0).reshape(size, -1).sum(axis=1, dtype=float)
        enclosed_flux = np.bincount(abs(np.arange(size) - size // 2), profile).cumsum()
        radii.append(int(np.searchsorted(enclosed_flux, (1 - tail_fraction) * enclosed_flux[-1])))
    return radii


def trim_psf(psf: Float32Array) -> Float32Array:
    """Crop the negligible tails of a PSF, and normalise it.

    Parameters
    ----------
    psf : ndarray
        Non-negative, YX or ZYX.

    Returns
    -------
    ndarray
        Contiguous float32 of shape (depth, rows, columns), with unit sum.
    """
    block = psf.reshape(-1, *psf.shape[-2:])
    block = _crop_about_centre(block, compute_support_radii(block, _NEGLIGIBLE_TAIL_FRACTION))
    return np.ascontiguousarray(block / block.sum(dtype=float), np.float32)


def _crop_about_centre(psf: Array, radii: Sequence[int]) -> Array:
    centre_window = make_window((size // 2 for size in psf.shape), (1,) * psf.ndim)
    return psf[expand_window(centre_window, radii)]


def _compute_lateral_radii(shape: Sequence[int], peak_index: Sequence[int]) -> Float64Array:
    """Return each voxel's distance, within its plane, from the optical axis through `peak_index`."""
    y, x = np.arange(shape[-2])[:, None] - peak_index[-2], np.arange(shape[-1]) - peak_index[-1]
    return np.broadcast_to(np.hypot(y, x), shape)
