"""The PSF as the average of beads or stars."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from lowlight.artifacts.outliers import compute_inlier_mask
from lowlight.core.slices import make_window
from lowlight.core.types import Float32Array, Float64Array
from lowlight.optics.point_sources import Source, compute_median_fwhm
from lowlight.optics.preprocessing import crop_zero_margins, estimate_psf_background, taper_noise
from lowlight.optics.profiles import compute_centre_offsets, normalise_psf
from lowlight.optics.wing_model import denoise_with_wing_model

# The default half-size of a measured PSF in FWHMs, by number of dimensions. At 5, a Moffat of beta 2.5 loses
# 0.5 % of its flux. A volume is wider because defocus spreads the flux laterally.
_DEFAULT_HALF_SIZES = {2: (5, 5), 3: (5, 10, 10)}
# The relative difference between the images of two bright sources, from centring and the field's variation.
_PROFILE_SCATTER = 0.03
# A pixel that exceeds the median of the brightest cutouts by this many sigmas is a neighbour or a cosmic ray.
_OUTLIER_SIGMAS, _MEDIAN_CUTOUT_COUNT = 4.0, 9
# Limits the gain of the filter that removes a bead's size to 3, near the zeros of the bead's spectrum.
_BEAD_REGULARISATION = 0.04


def compute_default_psf_shape(sources: Sequence[Source]) -> list[int]:
    """Return the odd shape, in pixels, that contains the wings of `sources` and fits their image."""
    image_shape = sources[0].image.shape
    axes = zip(_DEFAULT_HALF_SIZES[len(image_shape)], compute_median_fwhm(sources), image_shape, strict=True)
    return [min(2 * math.ceil(half_size * fwhm) + 1, size | 1) for half_size, fwhm, size in axes]


def estimate_psf(sources: Sequence[Source], shape: Sequence[int] | None = None) -> Float32Array:
    """Estimate a PSF as the mean of point sources, without its background and noise.

    In a plane, a fitted profile continues the wings below the noise.

    Parameters
    ----------
    sources : sequence of Source
        At least one.
    shape : sequence of int, optional
        In pixels. By default it is `compute_default_psf_shape`, without any margins of zeros.

    Returns
    -------
    ndarray
        YX or ZYX, centred, with unit sum.
    """
    default_shape = compute_default_psf_shape(sources)
    sizes = default_shape if shape is None else shape
    # The background is measured beyond the wings, so a small `shape` is cropped from the default one.
    psf = _average_sources(sources, np.maximum(sizes, default_shape).tolist())
    if psf.ndim == 2:
        psf = denoise_with_wing_model(psf, compute_median_fwhm(sources))
    else:
        psf = taper_noise(psf - estimate_psf_background(psf))
    psf = psf[make_window(np.array(psf.shape) // 2 - np.array(sizes) // 2, sizes)]
    return normalise_psf(crop_zero_margins(psf) if shape is None else psf)


def remove_bead_size(psf: Float32Array, diameters: Sequence[float]) -> Float32Array:
    """Deconvolve the image of a bead by a uniform sphere.

    Parameters
    ----------
    psf : ndarray
        YX or ZYX, without background. In a plane the sphere is projected along Z.
    diameters : sequence of float
        The bead's diameter along each axis, in pixels.

    Returns
    -------
    ndarray
        Non-negative, of the same shape, with unit sum.
    """
    from scipy import fft
    from scipy.special import spherical_jn

    # Symmetric padding, because the defocused planes at both ends of a volume are not dark.
    margins = [math.ceil(2 * diameter) for diameter in diameters]
    padded = np.pad(psf, [(margin, margin) for margin in margins], "symmetric")
    frequencies = np.ix_(*map(fft.fftfreq, padded.shape[:-1]), fft.rfftfreq(padded.shape[-1]))
    axes = zip(frequencies, diameters, strict=True)
    phases = np.maximum(math.pi * np.sqrt(sum((values * diameter) ** 2 for values, diameter in axes)), 1e-6)
    sphere = 3 * spherical_jn(1, phases) / phases
    gain = sphere / (sphere**2 + _BEAD_REGULARISATION * (1 - sphere) ** 2)
    restored = fft.irfftn(fft.rfftn(padded) * gain, padded.shape)[make_window(margins, psf.shape)]
    return normalise_psf(np.where(psf > 0, np.maximum(restored, 0), 0))


def _average_sources(sources: Sequence[Source], shape: Sequence[int]) -> Float64Array:
    """Return the inverse-variance mean of the sources' cutouts; NaN where no cutout has a valid pixel.

    The noise of a cutout is the scatter of its border, which includes the structure of a nebula.
    """
    fwhm = compute_median_fwhm(sources)
    cutouts = [_extract_cutout(source, shape, fwhm).astype(np.float32) for source in sources]
    y, x = compute_centre_offsets(shape)[-2:]
    border_mask = np.broadcast_to(np.hypot(y, x) > min(shape[-2:]) / 3, shape)
    peak = float(np.nanmedian([cutout[tuple(size // 2 for size in shape)] for cutout in cutouts]))
    noises = np.array(
        [
            _measure_scatter(cutout[border_mask], peak / source.snr)
            for cutout, source in zip(cutouts, sources, strict=True)
        ]
    )
    noises = np.maximum(noises, 1e-6 * peak)
    best_indices = np.argsort(noises)[:_MEDIAN_CUTOUT_COUNT]
    best_cutouts = np.ma.masked_invalid([cutouts[index] for index in best_indices])
    median, counts = np.ma.median(best_cutouts, axis=0).filled(0), best_cutouts.count(axis=0)
    median_variance = 1.57 * np.median(noises[best_indices]) ** 2 / np.maximum(counts, 1)
    profile_variance = (_PROFILE_SCATTER * median) ** 2
    weighted_sum, total_weight = np.zeros((2, *shape))
    for cutout, noise in zip(cutouts, noises, strict=True):
        variance = noise**2 + profile_variance
        limit = _OUTLIER_SIGMAS * np.sqrt(variance + median_variance) + 0.2 * np.abs(median)
        is_outlier = ndimage.maximum_filter(
            (cutout - median > limit) & (counts >= 3), (1, 3, 3)[-len(shape) :]
        )
        # Where every cutout is rejected, the small weight retains their mean.
        weights = np.isfinite(cutout) * np.where(is_outlier, 1e-6, 1) / variance
        weighted_sum += weights * np.nan_to_num(cutout)
        total_weight += weights
    average = np.full(shape, np.nan)
    np.divide(weighted_sum, total_weight, out=average, where=total_weight > 0)
    return average


def _measure_scatter(values: Float32Array, default: float) -> float:
    """Return the standard deviation of the finite inliers of `values`, or `default` if they are few."""
    values = values[np.isfinite(values)]
    return float(values[compute_inlier_mask(values)].std()) if values.size > 30 else default


def _extract_cutout(source: Source, shape: Sequence[int], fwhm: Float64Array) -> Float64Array:
    """Return the source centred in `shape`, with unit core flux; NaN off the image and near neighbours."""
    grid = compute_centre_offsets(shape)
    indices = [(offsets + index).astype(int) for offsets, index in zip(grid, source.peak_index, strict=True)]
    clipped_indices = [np.clip(index, 0, n - 1) for index, n in zip(indices, source.image.shape, strict=True)]
    cutout = source.image[tuple(clipped_indices)].astype(float)
    invalid_mask = np.isnan(cutout)
    cutout[invalid_mask] = 0
    for index, clipped_index in zip(indices, clipped_indices, strict=True):
        invalid_mask |= index != clipped_index
    y, x = grid[-2:]
    radii, neighbours = np.hypot(y, x), source.neighbour_offsets[:, -2:]
    for dy, dx in neighbours[np.hypot(*neighbours.T) < 2 * radii.max()]:
        invalid_mask |= np.hypot(y - dy, x - dx) < radii
    sky_mask = ~invalid_mask & (radii > 3 * fwhm[-2:].max())
    if cutout.ndim == 2 and sky_mask.sum() > 30:  # a galaxy or nebula adds a local gradient under each star
        design_matrix = np.stack(np.broadcast_arrays(1.0, y, x), axis=-1)
        sky_mask[sky_mask] = compute_inlier_mask(cutout[sky_mask])
        cutout -= design_matrix @ np.linalg.lstsq(design_matrix[sky_mask], cutout[sky_mask])[0]

    centroid = _measure_windowed_centroid(cutout, fwhm)
    cutout = ndimage.shift(cutout, -centroid, order=5 if cutout.ndim == 2 else 3, mode="nearest")
    core_mask = sum((offsets / width) ** 2 for offsets, width in zip(grid, fwhm, strict=True)) <= 1
    return np.where(invalid_mask, np.nan, cutout / cutout[core_mask].sum())


def _measure_windowed_centroid(cutout: Float64Array, fwhm: Float64Array) -> Float64Array:
    """Return the offset of the source from the centre of `cutout`, under a Gaussian window of `fwhm`."""
    grid, centroid = compute_centre_offsets(cutout.shape), np.zeros(cutout.ndim)
    for _ in range(6):
        axes = zip(grid, centroid, fwhm, strict=True)
        squared_radii = sum(((offsets - position) / width) ** 2 for offsets, position, width in axes)
        weighted = np.maximum(cutout, 0) * 0.5 ** (4 * squared_radii)
        # With a window of the source's own width, each estimate covers half of the remaining distance.
        centroid += 1.5 * (
            np.array([(weighted * offsets).sum() for offsets in grid]) / weighted.sum() - centroid
        )
    return centroid
