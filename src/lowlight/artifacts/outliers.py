"""Detection of outliers: hot pixels, cold pixels and cosmic rays."""

from collections.abc import Sequence

import numpy as np

from lowlight.core.types import Array, BoolArray, Float32Array, Float64Array

# Sigma clipping: 4 sigmas rejects 1 in 16,000 Gaussian values.
_CLIPPING_SIGMAS = 4
_CLIPPING_ITERATION_COUNT = 5
# A pixel this many sigmas below all its neighbours is a detector defect.
_COLD_PIXEL_SIGMAS = 8.0
# Planes are searched for cold pixels in slabs of about this many voxels, which bounds the temporary arrays.
_SLAB_VOXEL_COUNT = 2**18
# A hot pixel's dark level differs from the median by more than both of these: a multiple of the central 95 %
# range of the dark levels (about 10 sigmas of the fixed pattern), and a multiple of the read noise.
_HOT_PIXEL_RANGES, _HOT_PIXEL_SIGMAS = 2.5, 6
# A cosmic ray raises one frame by more than this many sigmas of the other frames.
_COSMIC_RAY_SIGMAS = 10
# The neighbours of a hot pixel or cosmic ray have less than this fraction of its value; those of a star
# 1.1 pixels wide have more.
_MAX_SPIKE_NEIGHBOUR_RATIO = 0.1


def compute_inlier_mask(values: Array) -> BoolArray:
    """Select the inliers of a sample by iterative sigma clipping.

    It uses the standard deviation, because the median absolute deviation of mostly equal counts is 0.

    Parameters
    ----------
    values : ndarray
        Finite values of any shape, in any units.

    Returns
    -------
    ndarray of bool
        True for inliers, with the shape of `values`.
    """
    inlier_mask = np.ones(values.shape, bool)
    for _ in range(_CLIPPING_ITERATION_COUNT):
        mean, sigma = values[inlier_mask].mean(), values[inlier_mask].std()
        next_mask = np.abs(values - mean) <= _CLIPPING_SIGMAS * sigma
        if not next_mask.any() or np.ptp(values[next_mask]) == 0:
            break
        inlier_mask = next_mask
    return inlier_mask


def replace_cold_pixels(
    counts: Float32Array, read_variance: float | Float32Array, has_shot_noise: bool, psf_peak: float
) -> Float32Array:
    """Raise each pixel that is too dark for any blurred scene to the minimum of its four neighbours.

    One such pixel would lower the background estimate for many blocks around it.

    Parameters
    ----------
    counts : ndarray
        Shape (depth, rows, columns), in photoelectrons if `has_shot_noise`. Border pixels are not tested.
    read_variance : float or ndarray
        The signal-independent variance, in squared units of `counts`. It broadcasts to `counts`.
    has_shot_noise : bool
        Whether the variance also includes the expected count.
    psf_peak : float
        The maximum of the PSF, normalised to unit sum.

    Returns
    -------
    ndarray
        A corrected copy of `counts`.
    """
    corrected = counts.copy()
    read_variances = np.broadcast_to(read_variance, counts.shape)
    slab_depth = max(_SLAB_VOXEL_COUNT // counts[0].size, 1)
    for z in range(0, len(counts), slab_depth):
        slab = corrected[z : z + slab_depth]
        interior = slab[:, 1:-1, 1:-1]
        neighbour_minimum = np.minimum(
            np.minimum(slab[:, :-2, 1:-1], slab[:, 2:, 1:-1]),
            np.minimum(slab[:, 1:-1, :-2], slab[:, 1:-1, 2:]),
        )
        slab_read_variance = read_variances[z : z + slab_depth, 1:-1, 1:-1].astype(np.float32)
        variance = np.maximum(neighbour_minimum * has_shot_noise + slab_read_variance, 1)
        # A zero pixel in the scene lowers the blurred image by the fraction `psf_peak` of the local signal.
        scene_deficit = 2 * psf_peak * np.maximum(variance, neighbour_minimum)
        max_deficit = _COLD_PIXEL_SIGMAS * np.sqrt(variance) + scene_deficit
        np.copyto(interior, neighbour_minimum, where=neighbour_minimum - interior > max_deficit)
    return corrected


def find_hot_pixels(mean: Float64Array, variance: Float64Array, maximum: Float64Array) -> BoolArray:
    """Find pixels whose dark level is an outlier relative to both the read noise and the fixed pattern.

    Parameters
    ----------
    mean, variance, maximum : ndarray
        Each pixel's statistics over the dark frames, in ADU, ADU² and ADU. NaN marks missing pixels.

    Returns
    -------
    ndarray of bool
        A mask with the shape of `mean`. It includes levels far below the median.
    """
    lower_quantile, median, upper_quantile = np.nanpercentile(mean, (2.5, 50, 97.5))
    read_noise = np.sqrt(np.nanpercentile(variance, 90))
    threshold = max(_HOT_PIXEL_RANGES * (upper_quantile - lower_quantile), _HOT_PIXEL_SIGMAS * read_noise)
    if not read_noise:  # in a photon counter, a single dark count is not a defect
        threshold = max(threshold, np.min(maximum - median, where=maximum > median, initial=np.inf))
    return np.asarray(np.abs(mean - median) > threshold)


def reject_cosmic_rays(
    mean: Float64Array, variance: Float64Array, maximum: Float64Array, frame_count: int
) -> tuple[Float64Array, Float64Array]:
    """Remove each pixel's maximum from its statistics if it is far above the pixel's other frames.

    Parameters
    ----------
    mean, variance, maximum : ndarray
        Each pixel's mean, unbiased variance and maximum over the frames, in ADU, ADU² and ADU.
    frame_count : int
        The number of frames, at least 3.

    Returns
    -------
    mean, variance : ndarray
        The statistics without the cosmic rays.
    """
    excess = maximum - mean
    remaining_squares = variance * (frame_count - 1) - excess * excess * frame_count / (frame_count - 1)
    remaining_variance = np.maximum(remaining_squares / (frame_count - 2), 0)
    # A single photon also differs from a pixel's other frames; the sensor's mean variance excludes that case.
    min_variance = frame_count * np.nanmean(variance.ravel()[::7]) / 4
    is_cosmic_ray = excess * excess > _COSMIC_RAY_SIGMAS**2 * np.maximum(remaining_variance, min_variance)
    return (
        np.where(is_cosmic_ray, mean - excess / (frame_count - 1), mean),
        np.where(is_cosmic_ray, remaining_variance, variance),
    )


def is_single_pixel_spike(image: Array, index: Sequence[int]) -> bool:
    """Test whether a peak is too narrow along Y or X to be a point source.

    Parameters
    ----------
    image : ndarray
        A background-subtracted plane or volume, in any units.
    index : sequence of int
        The index of the peak, at least one pixel from the border in Y and X.

    Returns
    -------
    bool
        True for a hot pixel or cosmic ray.
    """
    *plane_index, y, x = index
    plane = image[tuple(plane_index)]
    neighbour_mean = min(plane[y - 1, x] + plane[y + 1, x], plane[y, x - 1] + plane[y, x + 1]) / 2
    return bool(neighbour_mean < _MAX_SPIKE_NEIGHBOUR_RATIO * plane[y, x])
