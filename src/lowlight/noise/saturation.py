"""Saturation levels that a histogram does not show: the dtype's maximum, and plateaus after flat-fielding.

Division by a flat field gives every clipped pixel its own value, so clipping is detected by shape. A clipped
source has a plateau that its flank meets at full slope. An unclipped point source has no plateau, and a
blurred uniform object has a rounded shoulder. Pixel counts in bands of height separate the three, whatever
the width of the PSF.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from lowlight.core.types import FloatArray, IntArray
from lowlight.noise.model import NoiseModel
from lowlight.noise.quantisation import MEDIAN_SQUARED_NORMAL, subsample_values

# Lower edges of the wing, the flank's two halves, the shoulder and the plateau, and the plateau's upper edge,
# as fractions of the plateau's height. ±8 % is four sigmas of a pixel response non-uniformity of 2 %.
_BAND_EDGES = np.array([0.12, 0.35, 0.5, 0.72, 0.92, 1.08])
# The plateau's area over that of shoulder and flank is under 0.17 for an unclipped star, and 0.8 for a Moffat
# profile clipped at 40 % of its peak.
_MIN_PLATEAU_AREA_RATIO, _MIN_PLATEAU_PIXELS = 0.5, 7
# The shoulder's share of shoulder and flank, for a clipped Gaussian or Moffat profile and for a blurred edge.
_CLIPPED_SHOULDER_SHARE, _BLURRED_SHOULDER_SHARE = 0.23, 0.44
_MIN_LOG_LIKELIHOOD_RATIO = 1.0
# The wing is 1.5 to 2.5 times the area of the flank for a clipped source, and equal to it for a blurred edge.
_MIN_WING_AREA_RATIO = 1.2
# A full well is at least this many times the median difference of adjacent pixels above the background.
_MIN_RELATIVE_HEIGHT = 50
# Vignetting and dust leave every plateau above this fraction of the highest one.
_MIN_FLAT_RESPONSE = 0.6
_MAX_PLATEAU_SCATTER = 0.03
# Shot noise above this fraction of the height is distinguishable from the noise of a flat field.
_MIN_DISTINCT_SHOT_NOISE = 0.009
# The saturation level, relative to the lowest plateau. It leaves a margin for plateaus too small to detect.
_LEVEL_MARGIN = 0.9
_PATCH_RADIUS, _MAX_PATCH_COUNT = 16, 16


def apply_saturation(model: NoiseModel, level: float | None) -> NoiseModel:
    """Return `model` with its saturation lowered to `level`, in ADU, if that is above its offset."""
    if level is None or not model.offset < level < (np.inf if model.saturation is None else model.saturation):
        return model
    return replace(model, saturation=level)


def get_dtype_saturation(dtype: DTypeLike) -> float | None:
    """Get the maximum of an integer `dtype` of up to 32 bits, or None: no detector fills a wider one."""
    dtype = np.dtype(dtype)
    return float(np.iinfo(dtype.str).max) if dtype.kind in "iu" and dtype.itemsize <= 4 else None


@dataclass(frozen=True, eq=False)
class _Plateau:
    """The flat top of one source. `height` and `saturation` are in ADU, above the background and absolute."""

    height: float
    saturation: float
    band_counts: IntArray
    """The number of pixels between each pair of `_BAND_EDGES`."""
    differences: FloatArray
    """Differences of adjacent pixels on the plateau."""


def find_plateau_saturation(planes: Sequence[FloatArray], model: NoiseModel) -> float | None:
    """Find a saturation level under all the plateaus of clipped sources, whose values need not be equal.

    Parameters
    ----------
    planes : sequence of ndarray
        Each of shape (rows, columns), in ADU. NaN marks missing pixels. The first supplies the background.
    model : NoiseModel
        A plateau with the shot noise that it predicts belongs to the scene.

    Returns
    -------
    float or None
        In ADU. None if no source is clipped.
    """
    background, noise_scale = _measure_background(planes[0])
    min_height = _MIN_RELATIVE_HEIGHT * noise_scale
    patches = _extract_peak_patches(planes, background, min_height)
    plateaus = [plateau for patch in patches if (plateau := _measure_plateau(patch, background))]
    if not plateaus or not _has_clipped_profile(np.sum([plateau.band_counts for plateau in plateaus], 0)):
        return None
    height = min(plateau.height for plateau in plateaus)
    differences = np.concatenate([plateau.differences for plateau in plateaus])
    variance = np.median(differences**2) / (2 * MEDIAN_SQUARED_NORMAL)
    shot_variance = model.variance(background + height)
    has_shot_noise = 2.5 * variance > shot_variance > (_MIN_DISTINCT_SHOT_NOISE * height) ** 2
    if has_shot_noise or variance > (_MAX_PLATEAU_SCATTER * height) ** 2:
        return None
    return min(plateau.saturation for plateau in plateaus)


def has_bright_source(planes: Sequence[FloatArray]) -> bool:
    """Test whether the 2-D `planes` have the dynamic range of an image in which sources may saturate."""
    background, noise_scale = _measure_background(planes[0])
    return any(
        np.fmax.reduce(plane, None) > background + _MIN_RELATIVE_HEIGHT * noise_scale for plane in planes
    )


def _measure_background(plane: FloatArray) -> tuple[float, float]:
    """Measure the median of a 2-D `plane` and the median absolute difference of its adjacent pixels."""
    values = plane.ravel()
    first, second = subsample_values(values[:-1], 512), subsample_values(values[1:], 512)
    differences = np.abs(np.subtract(first, second, dtype=float))
    is_valid = differences > 0  # neither missing nor constant
    if not is_valid.any():
        return 0.0, np.inf
    middle = np.count_nonzero(is_valid) // 2
    return float(np.sort(first[is_valid])[middle]), float(np.sort(differences[is_valid])[middle])


def _erode_plane(plane: FloatArray) -> FloatArray:
    """Return the minimum of each 2 × 2 square, which removes hot pixels and cosmic ray tracks."""
    rows = np.minimum(plane[:-1], plane[1:])
    return np.minimum(rows[:, :-1], rows[:, 1:])


def _extract_peak_patches(
    planes: Sequence[FloatArray], background: float, min_height: float
) -> Iterator[FloatArray]:
    """Yield a patch around each of the highest peaks that are at least 2 × 2 pixels."""
    peaks: list[tuple[float, int, int, int]] = []
    threshold = background + min_height
    for plane_index, plane in enumerate(planes):
        if min(plane.shape) < 8 or not np.fmax.reduce(plane, None) > threshold:
            continue
        eroded = _erode_plane(plane)
        row_maxima = np.fmax(np.fmax.reduce(eroded, 1), -np.inf)
        for _ in range(_MAX_PATCH_COUNT):
            y = int(row_maxima.argmax())
            if not (value := float(row_maxima[y])) > threshold:
                break
            x = int((eroded[y] == row_maxima[y]).argmax())
            peaks.append((value, plane_index, y, x))
            threshold = max(threshold, background + _MIN_FLAT_RESPONSE * (value - background))
            rows, columns = _get_patch_slices(y, x)
            eroded[rows, columns] = -np.inf
            row_maxima[rows] = np.fmax(np.fmax.reduce(eroded[rows], 1), -np.inf)
    for value, plane_index, y, x in sorted(peaks, reverse=True)[: 2 * _MAX_PATCH_COUNT]:
        if value >= threshold:
            yield planes[plane_index][_get_patch_slices(y, x)]


def _get_patch_slices(y: int, x: int) -> tuple[slice, ...]:
    return tuple(slice(max(index - _PATCH_RADIUS, 0), index + _PATCH_RADIUS + 1) for index in (y, x))


def _measure_plateau(patch: FloatArray, background: float) -> _Plateau | None:
    """Measure the flat top of the highest source in `patch`, or return None if it has none."""
    heights = np.subtract(patch, background, dtype=float)
    min_height = _BAND_EDGES[-2] * np.fmax.reduce(_erode_plane(heights), None)
    top_heights = np.sort(heights[heights > min_height])
    if len(top_heights) < _MIN_PLATEAU_PIXELS:
        return None
    height = float(top_heights[len(top_heights) // 2])
    band_indices = np.searchsorted(height * _BAND_EDGES, heights)
    band_counts = np.bincount(band_indices.ravel(), minlength=len(_BAND_EDGES))[1 : len(_BAND_EDGES)]
    if band_counts[-1] < max(_MIN_PLATEAU_PIXELS, _MIN_PLATEAU_AREA_RATIO * band_counts[1:-1].sum()):
        return None
    plateau = np.where(band_indices == len(_BAND_EDGES) - 1, heights, np.nan)
    differences = np.concatenate([np.diff(plateau, axis=axis).ravel() for axis in (0, 1)])
    maximum = np.fmax.reduce(patch, None)
    is_constant = np.count_nonzero(patch == maximum) > len(top_heights) / 2
    saturation = float(maximum) if is_constant else background + _LEVEL_MARGIN * height
    return _Plateau(height, saturation, band_counts, differences[~np.isnan(differences)])


def _has_clipped_profile(band_counts: IntArray) -> bool:
    wing_count, lower_flank_count, upper_flank_count, shoulder_count, _ = band_counts
    flank_count = lower_flank_count + upper_flank_count
    log_likelihood_ratio = shoulder_count * np.log(_CLIPPED_SHOULDER_SHARE / _BLURRED_SHOULDER_SHARE)
    log_likelihood_ratio += flank_count * np.log(
        (1 - _CLIPPED_SHOULDER_SHARE) / (1 - _BLURRED_SHOULDER_SHARE)
    )
    # An edge along a pixel row has few distinct heights, which may miss the shoulder's band by chance.
    is_continuous = min(lower_flank_count, upper_flank_count) > 0.25 * flank_count - 2
    has_wing = wing_count > _MIN_WING_AREA_RATIO * flank_count
    return bool(log_likelihood_ratio > _MIN_LOG_LIKELIHOOD_RATIO and is_continuous and has_wing)
