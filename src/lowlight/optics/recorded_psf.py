"""Corrections and checks of a recorded PSF. Each appends a description of its findings to `notes`."""

import math

import numpy as np

from lowlight.core.types import Array, Float32Array, Float64Array
from lowlight.optics.point_sources import (
    compute_median_fwhm,
    detect_sources,
    measure_fwhm,
    select_point_sources,
)
from lowlight.optics.preprocessing import (
    compute_core_centroid,
    crop_zero_margins,
    estimate_psf_background,
    find_peak_index,
    taper_noise,
)
from lowlight.optics.source_averaging import estimate_psf

# A background or negative values with less than this fraction of the flux do not change a result.
_NEGLIGIBLE_FLUX_FRACTION = 0.01
# In pixels. For a smaller offset, the interpolation error exceeds the benefit of centring a bead.
_MIN_CENTRING_OFFSET = 0.15
# In pixels. A narrower PSF is undersampled, and is shifted only by whole pixels.
_MIN_SUBPIXEL_SHIFT_FWHM = 2.5
# Noise and subpixel position make the measured FWHM of stars differ from the true PSF's by up to 15 %.
_MAX_PSF_TO_STAR_FWHM_RATIO = 1.25
_MIN_STAR_COUNT = 3
_MIN_FFT_ORDER_SIZE = 5
# In FFT order the peak's neighbour at the other end has at least this fraction of its adjacent neighbour.
_MIN_WRAPPED_NEIGHBOUR_RATIO = 0.1
# The FWHM of a fainter star is underestimated, because noise determines its peak pixel.
_MIN_STAR_SNR = 40


def centre_fft_order(psf: Float64Array, notes: list[str]) -> Float64Array:
    """Return a YX or ZYX `psf`, shifted to the centre along each axis across whose ends its peak wraps.

    A one-sided kernel, whose peak is at one end and whose other end is dark, is returned unchanged.
    """
    peak_index = np.unravel_index(psf.argmax(), psf.shape)
    wrapped_axes = []
    for axis, (index, size) in enumerate(zip(peak_index, psf.shape, strict=True)):
        if size >= _MIN_FFT_ORDER_SIZE and index in (0, size - 1):
            profile = np.moveaxis(psf, axis, -1)[(*peak_index[:axis], *peak_index[axis + 1 :])]
            excess = (profile[::-1] if index else profile) - profile[size // 2]
            if excess[0] > 0 and excess[-1] > max(_MIN_WRAPPED_NEIGHBOUR_RATIO * excess[1], 0):
                wrapped_axes.append(axis)
    # Z alone may be in FFT order, but a peak that wraps along only one of Y and X is a hot pixel.
    lateral_axes = {axis for axis in (psf.ndim - 2, psf.ndim - 1) if psf.shape[axis] >= _MIN_FFT_ORDER_SIZE}
    if not wrapped_axes or lateral_axes & set(wrapped_axes) not in (set(), lateral_axes):
        return psf
    location = "in a corner" if len(wrapped_axes) > 1 else "at the border"
    notes.append(f"The PSF's peak was {location}, as in FFT order, and was moved to the centre.")
    return np.fft.fftshift(psf, wrapped_axes)


def clean_recorded_psf(psf: Float64Array, notes: list[str], *, is_bead: bool) -> Float64Array:
    """Remove the background and noise of a recorded PSF.

    Parameters
    ----------
    psf : ndarray
        YX or ZYX, with a maximum of 1.
    notes : list of str
        Receives a message for each change.
    is_bead : bool
        Whether `psf` is an image of beads. Several beads are averaged.

    Returns
    -------
    ndarray
        Non-negative and unnormalised, with at most the shape of `psf`.
    """
    background = estimate_psf_background(psf)
    negative_flux, positive_flux, total_flux = -psf[psf < 0].sum(), psf[psf > 0].sum(), psf.sum()
    if negative_flux > positive_flux and not background:
        raise ValueError(
            f"psf must be predominantly positive, but its negative values sum to {-negative_flux:.3g} "
            f"and its positive values to {positive_flux:.3g} (relative to the peak)"
        )
    if max(abs(background) * psf.size, 10 * negative_flux) <= _NEGLIGIBLE_FLUX_FRACTION * total_flux:
        if negative_flux > 1e-6 * total_flux:
            notes.append("The PSF's few negative values were set to 0.")
        return np.maximum(psf, 0)
    if is_bead and len(beads := select_point_sources(detect_sources(psf))) > 1:
        notes.append(f"The PSF file contains several beads; {len(beads)} of them were averaged.")
        return estimate_psf(beads).astype(float)
    background_fraction = background * psf.size / total_flux
    if background_fraction >= _NEGLIGIBLE_FLUX_FRACTION / 2:
        notes.append(
            f"The PSF's background, {background_fraction:.0%} of its sum, was subtracted, "
            "and the noise in its wings was removed."
        )
    else:
        notes.append("The noise in the PSF's wings was removed.")
    return crop_zero_margins(taper_noise(psf - background))


def check_psf_background(psf: Float64Array, notes: list[str]) -> None:
    """Append a message to `notes` if `psf`, a YX or ZYX array that is used unchanged, has a background."""
    background_fraction = estimate_psf_background(psf) * psf.size / psf.sum()
    if background_fraction > 10 * _NEGLIGIBLE_FLUX_FRACTION:
        notes.append(
            f"The PSF is an array, so it is used unchanged, although {background_fraction:.0%} of its sum "
            "appears to be background; pass it as a Stack to subtract the background."
        )


def select_psf_centre(
    psf: Float64Array, notes: list[str], *, is_bead: bool, is_recorded: bool
) -> list[float]:
    """Select the position that becomes the centre of the kernel.

    Parameters
    ----------
    psf : ndarray
        YX or ZYX, without background.
    notes : list of str
        Receives a message if the peak is off centre.
    is_bead : bool
        A bead is centred. The offset of a telescope's PSF is astrometric, and is preserved.
    is_recorded : bool
        Only a recorded, well-sampled PSF benefits from a subpixel shift.

    Returns
    -------
    list of float
        One coordinate per axis, in pixels.
    """
    centre, centroid = np.array(psf.shape, float) // 2, compute_core_centroid(psf)
    if centroid is None:
        return list(centre)
    can_interpolate = is_recorded & (measure_fwhm(psf, find_peak_index(psf)) >= _MIN_SUBPIXEL_SHIFT_FWHM)
    offsets = centroid - centre
    # Adding 0.0 converts −0.0 to 0.0 for the message.
    offsets = np.where(can_interpolate, offsets, np.trunc(offsets + 0.25 * np.sign(offsets))) + 0.0
    offsets[np.abs(offsets) <= _MIN_CENTRING_OFFSET] = 0
    offset_text = ", ".join(f"{axis} {n:+.1f}" for axis, n in zip("ZYX"[-psf.ndim :], offsets, strict=True))
    if is_bead and offsets.any():
        notes.append(f"The PSF was off centre by {offset_text} pixels, and was centred.")
        return list(centre + offsets)
    if np.abs(offsets).max() >= 1:
        notes.append(
            f"The PSF is off centre by {offset_text} pixels. "
            "The offset is preserved, so sources shift in the opposite direction."
        )
    return list(centre)


def check_psf_width(psf: Float32Array, plane: Array, notes: list[str]) -> None:
    """Report a PSF that is wider than the point sources of its image, which is physically impossible.

    Parameters
    ----------
    psf : ndarray
        YX, on the pixel grid of `plane`.
    plane : ndarray
        A YX sample of the image, in any units. NaN marks missing pixels.
    notes : list of str
        Receives the message.
    """
    stars = select_point_sources([source for source in detect_sources(plane) if source.snr > _MIN_STAR_SNR])
    if len(stars) < _MIN_STAR_COUNT:
        return
    padded = np.pad(psf, 1)
    peak_index = [int(index) for index in np.unravel_index(padded.argmax(), padded.shape)]
    psf_fwhm = math.sqrt(measure_fwhm(padded, peak_index).prod())
    star_fwhm = math.sqrt(compute_median_fwhm(stars).prod())
    if psf_fwhm > _MAX_PSF_TO_STAR_FWHM_RATIO * star_fwhm:
        notes.append(
            f"The PSF is {psf_fwhm:.1f} pixels wide at half maximum, but the image's point sources are "
            f"{star_fwhm:.1f}, so they will have dark rings; check the PSF's pixel size and oversampling."
        )
