"""Alignment of alternate lines, which a bidirectional scan displaces against each other.

The displacement copies the scene's gradient to the highest frequency across the lines, where it would be
measured as noise.
"""

import numpy as np

from lowlight.core.types import FloatArray
from lowlight.noise.blind.block_dct import BLOCK_SIZE, DctBlocks

# The power at the highest frequency across the lines is at most that at half of it, for any scene and any
# noise. A mean contrast of the two above this, by this many standard errors, indicates interlacing.
_MIN_CONTRAST, _MIN_SIGNIFICANCE = 0.01, 4
# For noise, the contrast of two sums of two squared coefficients is uniform from −1 to 1.
_CONTRAST_SIGMA = 3**-0.5
# The offset is searched up to this many pixels, in steps of the reciprocal of the second number.
_MAX_OFFSET, _STEPS_PER_PIXEL = 32, 20


def find_interlaced_axis(blocks: DctBlocks) -> int | None:
    """Find the axis of (planes, rows, columns) along which alternate lines differ, if there is one."""
    powers = blocks.powers.reshape(-1, BLOCK_SIZE, BLOCK_SIZE)
    # The blocks with the steepest quarter of slopes show the displacement most.
    slope_powers = powers[:, 0, 1] + powers[:, 1, 0]
    steep_indices = np.argpartition(slope_powers, -(len(powers) // 4))[-(len(powers) // 4) :]
    powers = powers[steep_indices]
    for axis, lines in ((1, powers), (2, powers.swapaxes(1, 2))):
        # Stripes have their power at frequency 0 along the line, which is omitted.
        highest, middle = lines[:, 7, 1:3].sum(1), lines[:, 4, 1:3].sum(1)
        # Each block's contrast is from −1 to 1, so that a few bright blocks cannot dominate.
        contrast = (highest - middle) / (highest + middle + np.float32(1e-30))
        if contrast.mean() > _MIN_CONTRAST + _MIN_SIGNIFICANCE * _CONTRAST_SIGMA / np.sqrt(len(contrast)):
            return axis
    return None


def align_alternate_lines(planes: FloatArray, axis: int) -> FloatArray:
    """Return `planes` (planes, rows, columns) with the odd lines along `axis` aligned to the even lines.

    Each plane has its own offset, as sample windows start on either parity. The fraction of a pixel is a
    phase shift, which keeps the spectrum of the noise. Pixels shifted in from outside are NaN.
    """
    aligned = planes.copy()
    for plane in np.moveaxis(aligned, axis, 1):
        length, missing_mask = plane.shape[1], np.isnan(plane)
        if missing_mask.all():
            continue
        filled = np.where(missing_mask, 0, plane).astype(float)
        spectra = np.fft.rfft(np.hstack([filled, filled[:, ::-1]]))
        offset = _measure_offset(plane)
        phases = np.exp(2j * np.pi * offset * np.fft.rfftfreq(2 * length))
        shifted = np.fft.irfft(spectra[1::2] * phases)[:, :length]
        source_indices = np.arange(length) + round(offset)
        is_outside = (source_indices < 0) | (source_indices >= length)
        is_missing = is_outside | missing_mask[1::2].take(source_indices, 1, mode="clip")
        plane[1::2] = np.where(is_missing, np.nan, shifted)
    return aligned


def _measure_offset(plane: FloatArray) -> float:
    """Measure the displacement of the odd rows, in pixels, by cross-correlating gradients along the rows."""
    gradients = np.nan_to_num(plane[:, 2:] - plane[:, :-2]).astype(float)
    max_gradient = np.quantile(np.abs(gradients), 0.995)  # of the scene, not of hot pixels
    length = plane.shape[1] + _MAX_OFFSET
    spectra = np.fft.rfft(gradients.clip(-max_gradient, max_gradient), length)
    # The mean of the rows on both sides cancels the displacement that an oblique structure has.
    cross_spectrum = np.sum(spectra[1:-1:2] * (spectra[:-2:2] + spectra[2::2]).conj(), 0)
    correlations = np.fft.irfft(cross_spectrum, length * _STEPS_PER_PIXEL)
    steps = np.arange(-_MAX_OFFSET * _STEPS_PER_PIXEL, _MAX_OFFSET * _STEPS_PER_PIXEL + 1)
    steps = steps[np.abs(steps) < len(correlations) // 2]
    return float(steps[correlations[steps].argmax()] / _STEPS_PER_PIXEL)


def split_alternate_lines(planes: FloatArray, axis: int) -> FloatArray:
    """Return the even and odd lines along `axis` of `planes` (planes, rows, columns) as separate planes."""
    lines = np.moveaxis(planes, axis, 1)
    return np.moveaxis(np.concatenate([lines[:, :-1:2], lines[:, 1::2]]), 1, axis)
