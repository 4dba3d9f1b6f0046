"""Validation that a reference is registered to an image and shows the same scene."""

import math

import numpy as np

from lowlight.core.slices import get_centred_window, get_full_window, intersect_windows, offset_window
from lowlight.core.types import Float64Array, FloatArray

SCENE_MISMATCH_MESSAGE = (
    "reference does not match image: their difference contains scene structure, not only noise; "
    "pass the same field of view, in the same orientation and on a linear intensity scale"
)
# Side length in pixels of the central crop on which the checks run.
_CROP_SIZE = 256
# A shift is significant if correcting it reduces the mean squared residual by this fraction. Uncorrected,
# it would be counted as noise, mostly at edges, where it also biases the gain.
_MIN_ERROR_REDUCTION = 0.04


def crop_centre(plane: FloatArray) -> Float64Array:
    """Return a float64 copy of the central `_CROP_SIZE` × `_CROP_SIZE` pixels of `plane`."""
    return plane[get_centred_window(plane.shape, (_CROP_SIZE, _CROP_SIZE))].astype(np.float64)


def validate_alignment(image: FloatArray, reference: FloatArray) -> None:
    """Raise ValueError if shifting the plane `reference` significantly improves its fit to `image`."""
    image_crop, reference_crop = crop_centre(image), crop_centre(reference)
    valid_mask = np.isfinite(image_crop) & np.isfinite(reference_crop)
    if (
        min(image_crop.shape) < 16
        or np.count_nonzero(valid_mask) < 256
        or not np.ptp(reference_crop[valid_mask])
    ):
        return
    # Clipping keeps hot pixels from dominating the cross-correlation. The regressions exclude the clipped
    # pixels instead: in a bright image, the clipping error at the scene's extremes would exceed the noise.
    clipped_image = np.clip(image_crop, *np.percentile(image_crop[valid_mask], (0.2, 99.8)))
    masked_image = np.where(image_crop == clipped_image, image_crop, np.nan)
    integer_shift = _estimate_integer_shift(clipped_image, reference_crop)
    shift = (
        integer_shift
        if _is_shift_significant(masked_image, reference_crop, integer_shift)
        else _estimate_subpixel_shift(masked_image, reference_crop)
    )
    if shift:
        raise ValueError(
            f"reference is misaligned with image; shift it by about {shift[0]:+.2g} pixels in Y and "
            f"{shift[1]:+.2g} in X (scipy.ndimage.shift), then crop both"
        )


def _fit_linear_model(image: Float64Array, *regressors: Float64Array) -> tuple[float, Float64Array, int]:
    """Regress `image` on `regressors` and a constant; return residual variance, coefficients, pixel count."""
    samples = np.stack([plane.ravel() for plane in (image, *regressors)])
    samples = samples[:, np.isfinite(samples).all(0)]
    if samples.shape[1] < 64:
        return math.inf, np.zeros(len(regressors)), 1
    covariance = np.cov(samples)
    coefficients = np.linalg.lstsq(covariance[1:, 1:], covariance[0, 1:], rcond=None)[0]
    return float(covariance[0, 0] - coefficients @ covariance[0, 1:]), coefficients, samples.shape[1]


def _is_reduction_significant(unshifted_error: float, shifted_error: float, pixel_count: int) -> bool:
    return shifted_error < unshifted_error * (1 - _MIN_ERROR_REDUCTION - 40 / pixel_count)


def _estimate_integer_shift(image: Float64Array, reference: Float64Array) -> tuple[int, int]:
    """Return the (Y, X) shift at the peak of the band-pass filtered cross-correlation."""
    row_count, column_count = image.shape
    taper = np.outer(np.hanning(row_count), np.hanning(column_count))
    image_spectrum, reference_spectrum = (
        np.fft.rfft2(np.nan_to_num(plane - np.nanmean(plane)) * taper) for plane in (image, reference)
    )
    squared_frequency = np.fft.fftfreq(row_count)[:, None] ** 2 + np.fft.rfftfreq(column_count) ** 2
    cross_spectrum = image_spectrum * reference_spectrum.conj()
    cross_correlation = np.fft.irfft2(
        cross_spectrum * np.sqrt(squared_frequency) * np.exp(-20 * squared_frequency), image.shape
    )
    peak_index = np.unravel_index(cross_correlation.argmax(), cross_correlation.shape)
    shift_y, shift_x = (
        (int(index) + size // 2) % size - size // 2
        for index, size in zip(peak_index, image.shape, strict=True)
    )
    return shift_y, shift_x


def _is_shift_significant(image: Float64Array, reference: Float64Array, shift: tuple[int, int]) -> bool:
    """Test an integer `shift`; raise ValueError if it improves the fit but the scenes still differ."""
    if shift == (0, 0):
        return False
    full_window = get_full_window(image.shape)
    target_window = intersect_windows(full_window, offset_window(full_window, shift))
    source_window = offset_window(target_window, (-distance for distance in shift))
    overlap = image[target_window]
    shifted_error, _, pixel_count = _fit_linear_model(overlap, reference[source_window])
    unshifted_error, _, _ = _fit_linear_model(overlap, reference[target_window])
    if not _is_reduction_significant(unshifted_error, shifted_error, pixel_count):
        return False
    # A matching reference predicts a pixel better than the image's own pixel 4 columns away does.
    if shifted_error > np.nanmean(np.diff(overlap[::4, ::4]) ** 2) / 2:
        raise ValueError(SCENE_MISMATCH_MESSAGE)
    return True


def _estimate_subpixel_shift(image: Float64Array, reference: Float64Array) -> tuple[float, float] | None:
    """Return the (Y, X) shift from a regression on the gradient of `reference`, if it is significant."""
    gradients = np.gradient(reference)
    shifted_error, (scale, y_coefficient, x_coefficient), pixel_count = _fit_linear_model(
        image, reference, *gradients
    )
    masked_image = np.where(np.isfinite(gradients).all(0), image, np.nan)  # the same pixels in both fits
    unshifted_error, _, _ = _fit_linear_model(masked_image, reference)
    if scale > 0 and _is_reduction_significant(unshifted_error, shifted_error, pixel_count):
        return round(-y_coefficient / scale, 2), round(-x_coefficient / scale, 2)
    return None
