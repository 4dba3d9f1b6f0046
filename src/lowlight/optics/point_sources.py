"""Detection and measurement of beads and stars."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lowlight.artifacts.outliers import compute_inlier_mask
from lowlight.core.slices import expand_window, make_window
from lowlight.core.types import Array, BoolArray, Float32Array, Float64Array, IntArray
from lowlight.optics.cosmic_rays import classify_cosmic_rays, is_track, remove_cosmic_rays

# In sigmas of the smoothed image. At 12, noise changes a source's measured FWHM by about 20 %.
_DETECTION_SNR = 12
_MAX_CANDIDATE_COUNT = 400
_MAX_SOURCE_COUNT = 100
# Sigmas, in pixels, of the detection filter. The second is used in a plane where the first finds fewer than
# `_MIN_SOURCE_COUNT` sources; it doubles the SNR of stars that are 8 pixels wide.
_FILTER_SIGMAS, _MIN_SOURCE_COUNT = (1.0, 2.5), 3
# Below this SNR, noise determines the peak pixel of a source that is wider than `_MIN_SMOOTHED_FWHM` pixels,
# so its FWHM is measured on the smoothed image.
_MAX_SMOOTHED_SNR, _MIN_SMOOTHED_FWHM = 60, 4.5
# The background is the median in cells of this side, in pixels: several FWHMs of a well-sampled bead.
_BACKGROUND_CELL_SIZE = 64
# A FWHM that differs from the typical one by more than this factor is a galaxy, cluster or saturated star.
_MAX_FWHM_RATIO = 1.25
# A peak is a neighbour from this fraction of a source's height, which exceeds the source's diffraction rings.
_MIN_NEIGHBOUR_HEIGHT_RATIO = 0.05
_MIN_NEIGHBOUR_DISTANCE = 2.5  # in FWHMs
# Limit on the intensity at 1.5 FWHMs, relative to the peak. A Moffat of beta 1.5 has 0.06 there; a galactic
# nucleus exceeds the limit.
_MAX_WING_RATIO = 0.15


@dataclass(frozen=True, eq=False)
class Source:
    """A compact source in an image."""

    image: Float32Array
    """The whole background-subtracted plane or volume; NaN marks missing pixels."""
    peak_index: tuple[int, ...]
    snr: float
    """The height of the smoothed peak, in sigmas of the smoothed image."""
    fwhm: Float64Array
    """Along each axis, in pixels."""
    neighbour_offsets: IntArray
    """The positions of other sources relative to `peak_index`, of shape (neighbours, ndim)."""
    position: tuple[int, ...]
    """The index of the peak in the whole image, of which `image` may be a block."""


def measure_fwhm(image: Array, peak_index: Sequence[int] | IntArray) -> Float64Array:
    """Measure the full width at half maximum of a peak along each axis.

    Parameters
    ----------
    image : ndarray
        Background-subtracted, of any number of dimensions.
    peak_index : sequence of int
        The index of the peak in `image`.

    Returns
    -------
    ndarray
        One width per axis, in pixels; NaN if the profile does not fall to half maximum within the data.
    """
    fwhm = np.zeros(image.ndim)
    for axis, index in enumerate(peak_index):
        profile = np.moveaxis(image, axis, -1)[(*peak_index[:axis], *peak_index[axis + 1 :])]
        half_maximum = profile[index] / 2
        for side in (profile[index:], profile[index::-1]):
            end = int(np.argmin(side > half_maximum))
            fwhm[axis] += end - (half_maximum - side[end]) / (side[end - 1] - side[end]) if end else np.nan
    return fwhm


def detect_sources(image: Array, origin: Sequence[int] | None = None) -> list[Source]:
    """Detect the isolated, unsaturated, compact sources in an image, without cosmic rays.

    Parameters
    ----------
    image : ndarray
        YX or ZYX, in any units. NaN marks missing pixels.
    origin : sequence of int, optional
        If `image` is a block, the index of its first pixel in the whole image.

    Returns
    -------
    list of Source
        In order of decreasing height.
    """
    missing_mask = np.isnan(image)
    if missing_mask.all() or min(image.shape) < 3 or not (value_range := np.nanmax(image) - np.nanmin(image)):
        return []
    median = np.median(image[~missing_mask][::7])
    signal = (np.where(missing_mask, 0, image - median) / value_range).astype(np.float32)
    saturated_mask = signal == signal.max()
    signal -= _estimate_smooth_background(signal)
    if signal.ndim == 3:
        signal -= _estimate_plane_backgrounds(signal)
    signal[missing_mask] = 0
    offsets = np.zeros(image.ndim, int) if origin is None else np.array(origin[-image.ndim :])
    peaks = _find_peaks(signal, missing_mask, _FILTER_SIGMAS[0])
    # Removing a cosmic ray uncovers the stars that it was a neighbour of, and fainter cosmic rays.
    for _ in range(2):
        indices = peaks.get_candidate_indices(signal)
        fwhms = np.array([measure_fwhm(signal, index) for index in indices]).reshape(-1, image.ndim)
        is_ray = classify_cosmic_rays(signal, indices, fwhms)
        if not is_ray.any():
            break
        remove_cosmic_rays(signal, indices[is_ray])
        peaks = _find_peaks(signal, missing_mask, _FILTER_SIGMAS[0], peaks.noise)
    observed = np.where(missing_mask, np.float32("nan"), signal)
    sources = _measure_sources(observed, saturated_mask, peaks, offsets)
    if len(sources) < _MIN_SOURCE_COUNT and image.ndim == 2:
        peaks = _find_peaks(signal, missing_mask, _FILTER_SIGMAS[1])
        return max(sources, _measure_sources(observed, saturated_mask, peaks, offsets), key=len)
    return sources


def select_point_sources(
    sources: Sequence[Source], max_fwhm_ratio: float = _MAX_FWHM_RATIO, max_count: int = _MAX_SOURCE_COUNT
) -> list[Source]:
    """Return the `sources` that have the most common FWHM, brightest first. Resolved objects vary in size.

    At most `max_count` are returned, and their FWHMs are within a factor `max_fwhm_ratio` of the typical one.
    """
    if not sources:
        return []
    sources = sorted(sources, key=lambda source: -source.snr)[: 2 * max_count]
    log_fwhms = np.log([source.fwhm for source in sources])
    is_similar = (np.abs(log_fwhms[:, None] - log_fwhms) < np.log(max_fwhm_ratio)).all(axis=-1)
    # Bright sources have more weight because their FWHM is more precise. Among the groups with at least half
    # of the highest score, the narrowest contains the point sources.
    scores = is_similar @ np.log([source.snr for source in sources])
    narrowest_index = np.where(scores >= scores.max() / 2, log_fwhms.mean(axis=1), np.inf).argmin()
    reference_index = np.where(is_similar[narrowest_index], scores, 0).argmax()
    return [sources[index] for index in np.flatnonzero(is_similar[reference_index])[:max_count]]


def compute_median_fwhm(sources: Sequence[Source]) -> Float64Array:
    """Return the median FWHM of `sources` along each axis, in pixels."""
    return np.asarray(np.median([source.fwhm for source in sources], axis=0))


@dataclass(frozen=True, eq=False)
class _Peaks:
    """The local maxima of a smoothed image, highest first."""

    smoothed: Float32Array
    filter_sigma: float
    noise: float
    """The standard deviation of `smoothed`."""
    positions: IntArray
    """Of shape (maxima, ndim)."""
    snrs: Float64Array

    def get_candidate_indices(self, signal: Float32Array) -> IntArray:
        """Return the index of the brightest pixel next to each significant maximum, in the same order."""
        indices = self.positions[:_MAX_CANDIDATE_COUNT][self.snrs[:_MAX_CANDIDATE_COUNT] >= _DETECTION_SNR]
        offsets = np.array(list(np.ndindex((3,) * signal.ndim))) - 1
        neighbours = np.clip(indices[:, None] + offsets, 0, np.array(signal.shape) - 1)
        brightest = signal[tuple(np.moveaxis(neighbours, -1, 0))].argmax(axis=1)
        return np.asarray(neighbours[np.arange(len(indices)), brightest])


def _find_peaks(
    signal: Float32Array, missing_mask: BoolArray, filter_sigma: float, noise: float | None = None
) -> _Peaks:
    smoothed = ndimage.gaussian_filter(signal, filter_sigma, truncate=2)
    if noise is None:
        sample = smoothed[~missing_mask][:: max(smoothed.size // 20_000, 1) | 1]
        noise = max(float(sample[compute_inlier_mask(sample)].std()), 1e-4 * float(smoothed.max()), 1e-12)
    positions = np.zeros((0, signal.ndim), int)
    if smoothed.max() > _DETECTION_SNR * noise:
        positions = find_local_maxima(smoothed, _DETECTION_SNR / 2 * noise)
    return _Peaks(
        smoothed, filter_sigma, noise, positions, smoothed[tuple(positions.T)].astype(float) / noise
    )


def _measure_sources(
    signal: Float32Array, saturated_mask: BoolArray, peaks: _Peaks, origin: IntArray
) -> list[Source]:
    """Return the `peaks` that are complete, unsaturated, compact and isolated."""
    sources, ones, filter_fwhm = [], (1,) * signal.ndim, 2.355 * peaks.filter_sigma
    for rank, index in enumerate(peaks.get_candidate_indices(signal)):
        snr, core = peaks.snrs[rank], expand_window(make_window(index, ones), ones, signal.shape)
        if (
            signal[core].size < 3**signal.ndim
            or np.isnan(signal[core]).any()
            or saturated_mask[core].sum() > 2
        ):
            continue
        fwhm, image = measure_fwhm(signal, index), signal
        if snr < _MAX_SMOOTHED_SNR and signal.ndim == 2 and np.isfinite(fwhm).all():
            squared_fwhm = measure_fwhm(peaks.smoothed, peaks.positions[rank]) ** 2 - filter_fwhm**2
            if (squared_fwhm > _MIN_SMOOTHED_FWHM**2).all():
                fwhm, index, image = np.sqrt(squared_fwhm), peaks.positions[rank], peaks.smoothed
        peak_index = tuple(map(int, index))
        if not np.isfinite(fwhm).all() or is_track(image, index, fwhm):
            continue
        if signal.ndim == 2 and _measure_wing_ratio(image, peak_index, fwhm) > _MAX_WING_RATIO:
            continue
        offsets = peaks.positions - peak_index
        lateral_distances = np.hypot(*(offsets[:, -2:] / fwhm[-2:]).T)
        # A fainter peak on the same optical axis is a side lobe of this source, or noise on its maximum.
        is_same_source = (lateral_distances < 1) & (np.arange(len(offsets)) >= rank)
        is_neighbour = ~is_same_source & (peaks.snrs > _MIN_NEIGHBOUR_HEIGHT_RATIO * snr)
        if signal.ndim == 3:
            is_neighbour &= np.abs(offsets[:, 0]) < 4 * fwhm[0]
        if not (is_neighbour & (lateral_distances < _MIN_NEIGHBOUR_DISTANCE)).any():
            position = tuple(map(int, index + origin))
            sources.append(Source(signal, peak_index, float(snr), fwhm, offsets[is_neighbour], position))
    return sources


def _estimate_smooth_background(image: Float32Array) -> Float32Array:
    """Return one background plane for all planes, interpolated between the medians of cells."""
    plane = image if image.ndim == 2 else np.median(image[:: -(-len(image) // 8)], axis=0)
    row_groups, column_groups = (
        np.array_split(np.arange(size), max(size // _BACKGROUND_CELL_SIZE, 1)) for size in plane.shape
    )
    medians = np.array(
        [
            [np.median(plane[y[0] : y[-1] + 1 : 2, x[0] : x[-1] + 1 : 2]) for x in column_groups]
            for y in row_groups
        ]
    )
    row_weights, column_weights = map(_compute_interpolation_weights, (row_groups, column_groups))
    return np.asarray(row_weights.T @ medians @ column_weights, np.float32)


def _compute_interpolation_weights(index_groups: Sequence[IntArray]) -> Float64Array:
    """Return the (groups, indices) matrix that interpolates linearly between the centres of the groups."""
    indices, centres = np.concatenate(index_groups), [group.mean() for group in index_groups]
    return np.array([np.interp(indices, centres, unit_vector) for unit_vector in np.eye(len(centres))])


def _estimate_plane_backgrounds(volume: Float32Array) -> Float32Array:
    """Return a dark cell's mean per plane; the mounting medium fluoresces on one side of the coverslip."""
    cells = [cell for band in np.array_split(volume, 3, axis=1) for cell in np.array_split(band, 3, axis=2)]
    return np.asarray(np.sort([cell.mean(axis=(1, 2)) for cell in cells], axis=0)[2, :, None, None])


def find_local_maxima(image: Float32Array, threshold: float) -> IntArray:
    """Return the indices, of shape (maxima, ndim), of the local maxima above `threshold`, highest first."""
    positions = np.argwhere((image > threshold) & (image == ndimage.maximum_filter(image, 3)))
    return positions[np.argsort(-image[tuple(positions.T)], kind="stable")[: 10 * _MAX_CANDIDATE_COUNT]]


def _measure_wing_ratio(plane: Float32Array, peak_index: tuple[int, ...], fwhm: Float64Array) -> float:
    """Return the median intensity at 1.5 FWHMs from the peak, relative to the peak."""
    angles = np.arange(8) * np.pi / 4
    ring = np.rint(np.array(peak_index)[:, None] + 1.5 * fwhm[:, None] * [np.sin(angles), np.cos(angles)])
    y, x = np.clip(ring, 0, np.array(plane.shape)[:, None] - 1).astype(int)
    return float(np.median(np.nan_to_num(plane[y, x])) / plane[peak_index])
