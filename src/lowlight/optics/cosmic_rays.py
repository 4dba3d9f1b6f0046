"""Tests that separate cosmic rays and hot pixels from the point sources of an image, without a noise model.

An image is a background-subtracted plane or volume. In a volume, each peak is tested within its own plane.
"""

import math

import numpy as np
from scipy import ndimage

from lowlight.artifacts.outliers import is_single_pixel_spike
from lowlight.core.types import BoolArray, Float32Array, Float64Array, IntArray

# The shape of a peak is that of its connected pixels above this fraction of its height.
_SHAPE_LEVEL = 0.3
# A longer shape is a track or a spectral line. Stars with poor guiding reach a ratio of about 2.
_MAX_AXIS_RATIO = 2.8
# In pixels, across a track. Charge diffusion spreads a cosmic ray over at most two pixels.
_MAX_RAY_FWHM = 2.1
# Two pixels from the peak, diffraction leaves about 1 % of its height, and a cosmic ray none.
_MIN_WING_RATIO = 0.004
# A ray is replaced within this many pixels of its peak.
_REMOVAL_RADIUS = 8


def is_track(image: Float32Array, index: IntArray, fwhm: Float64Array) -> bool:
    """Return whether the peak at `index`, of `fwhm` pixels per axis, is one pixel wide or is elongated."""
    if not all(0 < position < size - 1 for position, size in zip(index[-2:], image.shape[-2:], strict=True)):
        return False
    if is_single_pixel_spike(image, index.tolist()):
        return True
    radius = max(math.ceil(2 * np.nan_to_num(fwhm[-2:]).max()), 5)
    patch, centre = _get_patch(image, index, radius)
    labels = ndimage.label(patch > _SHAPE_LEVEL * patch[centre], np.ones((3, 3)))[0]
    positions = np.argwhere(labels == labels[centre])
    # 1/12 is the variance of a position within a pixel.
    minor, major = np.linalg.eigvalsh(np.cov(positions.T, bias=True) + np.eye(2) / 12)
    return bool(major > _MAX_AXIS_RATIO**2 * minor)


def classify_cosmic_rays(image: Float32Array, indices: IntArray, fwhms: Float64Array) -> BoolArray:
    """Find the cosmic rays among the peaks of an image.

    A compact ray resembles an undersampled star, so the narrow peaks are judged together, by their wings.

    Parameters
    ----------
    image : ndarray
        YX or ZYX, finite.
    indices, fwhms : ndarray
        The index of each peak and its FWHM in pixels, both of shape (peaks, ndim).

    Returns
    -------
    ndarray of bool
        One entry per peak.
    """
    is_narrow = np.fmin.reduce(fwhms[:, -2:], axis=1) < _MAX_RAY_FWHM
    is_ray = np.zeros(len(indices), bool)
    is_ray[is_narrow] = [is_track(image, indices[n], fwhms[n]) for n in np.flatnonzero(is_narrow)]
    is_compact, heights = is_narrow & ~is_ray, image[tuple(indices.T)]
    if not is_compact.any():
        return is_ray
    wings = np.array([_measure_wing_level(image, index) for index in indices[is_compact]])
    # The least-squares ratio, in which the bright peaks dominate.
    if wings @ heights[is_compact] >= _MIN_WING_RATIO * heights[is_compact] @ heights[is_compact]:
        return is_ray
    # Undersampled Gaussians also have no wings, but they outnumber the tracks and are the brightest sources.
    fluxes = heights * np.nan_to_num(fwhms[:, -2:].prod(axis=1))
    if is_compact.sum() > 2 * is_ray.sum() and fluxes[is_compact].max() > fluxes[~is_narrow].max(initial=0):
        return is_ray
    return np.asarray(is_narrow)


def remove_cosmic_rays(image: Float32Array, indices: IntArray) -> None:
    """Replace, in place, the ray at each of `indices` by the local median, which keeps a star beside it."""
    for index in indices:
        patch, centre = _get_patch(image, index, _REMOVAL_RADIUS)
        median = ndimage.median_filter(patch, 5)
        excess = patch - median
        threshold = max(4 * float(np.median(np.abs(excess))), 0.01 * excess[centre])
        labels = ndimage.label((excess > threshold) & (excess > median / 2), np.ones((3, 3)))[0]
        np.copyto(patch, median, where=(labels == labels[centre]) & (labels > 0))


def _get_patch(image: Float32Array, index: IntArray, radius: int) -> tuple[Float32Array, tuple[int, int]]:
    """Return a view of the plane around `index`, and the position of `index` in it."""
    *plane_index, y, x = index.tolist()
    top, left = max(y - radius, 0), max(x - radius, 0)
    return image[tuple(plane_index)][top : y + radius + 1, left : x + radius + 1], (y - top, x - left)


def _measure_wing_level(image: Float32Array, index: IntArray) -> float:
    """Return the median two pixels from `index`, above that of the pixels 4 to 5 pixels from it."""
    patch, (y, x) = _get_patch(image, index, 5)
    rows, columns = np.indices(patch.shape)
    distances = np.maximum(np.abs(rows - y), np.abs(columns - x))
    if distances.max() < 4:
        return 0.0
    return float(np.median(patch[distances == 2]) - np.median(patch[distances >= 4]))
