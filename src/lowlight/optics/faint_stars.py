"""Detection of stars that are too faint to measure one by one, but whose average gives a PSF."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from lowlight.artifacts.outliers import compute_inlier_mask
from lowlight.core.slices import get_centred_window, make_window
from lowlight.core.types import Array, Float32Array, Float64Array
from lowlight.optics.point_sources import Source, compute_median_fwhm, find_local_maxima, select_point_sources
from lowlight.optics.profiles import normalise_psf
from lowlight.optics.wing_model import fit_moffat

_FWHM_PER_SIGMA = 2.355
# The sigmas, in pixels, of the matched filters. Adjacent ones differ by 3 % at most in the SNR of a star.
_FILTER_SIGMAS = (1.5, 2.5, 4.0, 6.5)
# The local background is the image filtered with this many times the filter's sigma.
_BACKGROUND_SIGMA_RATIO = 3
# Noise reaches the first in about 1 of 100 megapixel images. A source above the second is bright enough for
# `detect_sources`, which has rejected it as saturated, blended or resolved.
_MIN_SNR, _MAX_SNR = 5.5, 30
# At an SNR of 6 a fitted FWHM has an error of about 25 %, so widths are compared within twice that.
_MAX_FWHM_RATIO = 1.5
_MIN_NEIGHBOUR_DISTANCE = 2  # in FWHMs
# The average must be as significant as one source of `detect_sources`, and come from several that agree.
_MIN_COMBINED_SNR, _MIN_STAR_COUNT = 12, 3
_MAX_CANDIDATE_COUNT = 60
# In FWHMs: the fitted region ends before the nearest neighbour.
_FIT_RADIUS = 1.5


def detect_faint_stars(plane: Array, origin: Sequence[int] = (0, 0)) -> list[Source]:
    """Detect isolated, round sources with a matched filter, and fit their widths.

    Parameters
    ----------
    plane : ndarray
        YX, in any units. NaN marks missing pixels.
    origin : sequence of int
        If `plane` is a block, the index of its first pixel in the whole image.

    Returns
    -------
    list of Source
        Those of the filter that gives the highest combined SNR.
    """
    is_valid = np.isfinite(plane)
    if not is_valid.any() or not (value_range := np.ptp(plane[is_valid])):
        return []
    signal = (np.where(is_valid, plane - np.median(plane[is_valid][::7]), 0) / value_range).astype(np.float32)
    observed = np.where(is_valid, signal, np.float32("nan"))
    groups = []
    for sigma in _FILTER_SIGMAS:
        filtered = ndimage.gaussian_filter(signal, sigma)
        filtered -= ndimage.gaussian_filter(signal, _BACKGROUND_SIGMA_RATIO * sigma, truncate=3)
        sample = filtered[is_valid][:: max(filtered.size // 20_000, 1) | 1]
        if noise := float(sample[compute_inlier_mask(sample)].std()):
            snrs = np.asarray(filtered / noise, np.float32)
            groups.append(_measure_stars(observed, snrs, sigma, origin[-2:]))
    return max(groups, key=_compute_combined_snr, default=[])


def select_faint_stars(stars: Sequence[Source]) -> list[Source]:
    """Return the `stars` that have the most common FWHM, or none if their average would be too noisy."""
    selected = select_point_sources(stars, _MAX_FWHM_RATIO)
    is_sufficient = len(selected) >= _MIN_STAR_COUNT and _compute_combined_snr(selected) >= _MIN_COMBINED_SNR
    return selected if is_sufficient else []


def fit_faint_psf(stars: Sequence[Source], shape: Sequence[int]) -> Float32Array:
    """Return the elliptical Moffat profile that fits the mean of `stars`, whose single pixels are noise.

    Parameters
    ----------
    stars : sequence of Source
        From `select_faint_stars`.
    shape : sequence of int
        The rows and columns of the result.

    Returns
    -------
    ndarray
        Centred, with unit sum.
    """
    fwhm = compute_median_fwhm(stars)
    radius = math.ceil(_FIT_RADIUS * fwhm.max())
    offsets = np.arange(-radius, radius + 1)
    mean = np.zeros((len(offsets),) * 2)
    for star in stars:
        y, x = np.add.outer(star.peak_index, offsets)
        cutout = star.image.take(y, 0, mode="clip").take(x, 1, mode="clip")
        mean += star.snr * np.nan_to_num(cutout - np.nanmedian(cutout))
    mean /= ndimage.gaussian_filter(mean, fwhm / 6)[radius, radius]
    noise = max(float(np.diff(mean).std()) / math.sqrt(2), 1e-3)
    values, weights = np.zeros((2, *np.maximum(np.array(shape) | 1, len(offsets))))
    window = get_centred_window(values.shape, mean.shape)
    values[window], weights[window] = mean, 1 / noise
    profile = fit_moffat(values, weights, fwhm)[0]
    return normalise_psf(profile[make_window(np.array(profile.shape) // 2 - np.array(shape) // 2, shape)])


def _compute_combined_snr(stars: Sequence[Source]) -> float:
    return math.hypot(*(star.snr for star in stars))


def _measure_stars(
    signal: Float32Array, snrs: Float32Array, filter_sigma: float, origin: Sequence[int]
) -> list[Source]:
    """Return the maxima of `snrs` that are faint, complete, isolated, round and match the filter."""
    stars, positions = [], find_local_maxima(snrs, _MIN_SNR)
    radius, filter_fwhm = math.ceil(4 * filter_sigma), _FWHM_PER_SIGMA * filter_sigma
    for rank, index in enumerate(positions[:_MAX_CANDIDATE_COUNT]):
        snr = float(snrs[tuple(index)])
        if snr > _MAX_SNR or (index < radius).any() or (index + radius >= signal.shape).any():
            continue
        cutout = signal[make_window(index - radius, (2 * radius + 1,) * 2)]
        if np.isnan(cutout).any():
            continue
        centre, fwhm, axis_ratio = _fit_gaussian(cutout, filter_sigma)
        if axis_ratio > _MAX_FWHM_RATIO or np.abs(np.log(fwhm / filter_fwhm)).max() > math.log(
            _MAX_FWHM_RATIO
        ):
            continue
        peak = index + np.rint(centre).astype(int)
        offsets = np.delete(positions, rank, axis=0) - peak
        if (
            np.hypot(*centre) < filter_sigma
            and (np.hypot(*(offsets / fwhm).T) > _MIN_NEIGHBOUR_DISTANCE).all()
        ):
            stars.append(
                Source(signal, tuple(peak.tolist()), snr, fwhm, offsets, tuple((peak + origin).tolist()))
            )
    return stars


def _fit_gaussian(cutout: Float32Array, initial_sigma: float) -> tuple[Float64Array, Float64Array, float]:
    """Fit a Gaussian on a tilted plane; return its offset from the centre, its FWHMs and its axis ratio."""
    from scipy.optimize import least_squares

    y, x = (np.indices(cutout.shape).reshape(2, -1) - len(cutout) // 2) / initial_sigma
    basis = np.linalg.qr(np.stack([np.ones_like(y), y, x], 1))[0]
    values = cutout.ravel() - basis @ (basis.T @ cutout.ravel())
    values /= np.linalg.norm(values)

    def compute_residuals(parameters: Float64Array) -> Float64Array:
        centre_y, centre_x, scale_y, scale_x, shear = parameters
        dy, dx = y - centre_y, x - centre_x
        profile = np.exp(-((scale_y * dy + shear * dx) ** 2 + (scale_x * dx) ** 2) / 2)
        profile -= basis @ (basis.T @ profile)
        return np.asarray(values - profile * (profile @ values) / (profile @ profile + 1e-30))

    bounds = ([-2, -2, 0.2, 0.2, -5], [2, 2, 5, 5, 5])
    fit = least_squares(
        compute_residuals, [0, 0, 1, 1, 0], bounds=bounds, xtol=1e-3, ftol=1e-5, max_nfev=20
    ).x
    matrix = np.array([[fit[2], fit[4]], [0, fit[3]]])
    fwhm = _FWHM_PER_SIGMA * initial_sigma / np.linalg.norm(matrix, axis=0)
    return initial_sigma * fit[:2], fwhm, float(np.linalg.cond(matrix))
