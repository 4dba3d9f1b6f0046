"""Smoothing of the background of sparse photon counts, as in X-ray images.

A patch of such a background holds one or two photons, so patch filters turn random clusters into blobs, which
deconvolution turns into filaments. Here the background is averaged over many more photons, wherever it has no
significant feature.
"""

import math
from functools import partial

import numpy as np

from lowlight.backends import Backend
from lowlight.core.types import Float32Array
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import Tile

# The background is smoothed where its level, in photons per pixel, is below this, and is replaced entirely
# where its level is below half of it. Above it, a patch holds enough photons.
_MAX_SPARSE_LEVEL = 0.3
# In photoelectrons². Above it, single photons are not resolved and the Poisson test does not apply.
_MAX_READ_VARIANCE = 0.15
# Gaussian sigmas in pixels: of the background, whose filter must fit in the halo, and of the features tested.
_BACKGROUND_SIGMA, _FEATURE_SIGMAS = 20.0, (1.0, 2.0, 4.0, 8.0)
# A feature is partly preserved from this significance in sigmas, and entirely from half a sigma more. At each
# width, the maximum of a blank plane of 300 × 300 pixels exceeds it in under 1 % of exposures.
_MIN_SIGNIFICANCES = (6.0, 5.4, 4.8, 4.0)
# The blurred feature mask is multiplied by this, to keep all of a feature whose peak alone is significant.
_DILATION_GAIN = 12
# Where features cover this fraction of the surroundings, a marginal one is more likely real, and the
# thresholds are lower by this many sigmas. One source has that coverage up to about 30 pixels away.
_MIN_FEATURE_COVERAGE, _MAX_THRESHOLD_REDUCTION = 0.004, 1.5


def smooth_sparse_background(tile: Tile, counts: Float32Array, result: Float32Array) -> None:
    """Smooth the sparse, featureless regions of `result` in place. Volumes are left unchanged.

    Parameters
    ----------
    tile : Tile
        Supplies the noise model and the back end.
    counts, result : array of the tile's back end
        The counts before and after restoration, in photoelectrons, of the tile's shape, with no NaN.
    """
    backend, read_variance = tile.backend, tile.read_variance
    xp = backend.array_namespace
    max_read_variance = float(xp.amax(read_variance) if getattr(read_variance, "ndim", 0) else read_variance)
    if tile.has_shot_noise and not tile.is_volume and max_read_variance <= _MAX_READ_VARIANCE:
        for z in np.flatnonzero(backend.to_numpy(xp.amin(result, axis=(1, 2))) <= _MAX_SPARSE_LEVEL).tolist():
            result[z : z + 1] = _smooth_plane(counts[z : z + 1], result[z : z + 1], backend)


def _smooth_plane(counts: Float32Array, result: Float32Array, backend: Backend) -> Float32Array:
    xp, apply_filter = backend.array_namespace, partial(apply_gaussian_filter, backend=backend)
    background = apply_filter(counts, _BACKGROUND_SIGMA)
    if background.min() > _MAX_SPARSE_LEVEL:
        return result
    local_means = [apply_filter(counts, sigma) for sigma in _FEATURE_SIGMAS]
    areas = [backend.from_numpy(_compute_filter_area(counts.shape[1:], sigma)) for sigma in _FEATURE_SIGMAS]
    threshold_reduction: float | Float32Array = 0.0
    for _ in range(2):  # the first estimate of the background still includes the sources' flux
        background_mask = xp.ones_like(background)
        for sigma, threshold, local_mean, area in zip(
            _FEATURE_SIGMAS, _MIN_SIGNIFICANCES, local_means, areas, strict=True
        ):
            significance = _compute_significance(local_mean * area, background * area, backend)
            significance += threshold_reduction
            if significance.max() > threshold:
                feature_mask = xp.clip(2 * (significance - threshold), 0, 1)
                # The mask is dilated to twice the feature's width, to include its wings.
                dilated_mask = xp.clip(_DILATION_GAIN * apply_filter(feature_mask, max(sigma, 1.5)), 0, 1)
                background_mask = xp.minimum(background_mask, 1 - dilated_mask)
        if background_mask.min() == 1:
            break
        weight = background_mask + 1e-3
        local_weight = apply_filter(weight, _BACKGROUND_SIGMA)
        background = apply_filter(counts * weight, _BACKGROUND_SIGMA) / local_weight
        threshold_reduction = _MAX_THRESHOLD_REDUCTION * xp.clip(
            (1 - local_weight) / _MIN_FEATURE_COVERAGE, 0, 1
        )
    blend_weight = background_mask * xp.clip(2 - background * (2 / _MAX_SPARSE_LEVEL), 0, 1)
    # Each pair of pixels exchanges flux in proportion to the filter and to both weights, which keeps the
    # total flux and a constant level exactly. A pixel's shares sum to about its `blend_weight`.
    weight = blend_weight / xp.sqrt(apply_filter(blend_weight, _BACKGROUND_SIGMA) + 1e-6)
    exchange = apply_filter(weight * result, _BACKGROUND_SIGMA) - result * apply_filter(
        weight, _BACKGROUND_SIGMA
    )
    smoothed: Float32Array = result + weight * exchange
    return smoothed


def _compute_filter_area(plane_shape: tuple[int, ...], sigma: float) -> Float32Array:
    """Compute the number of independent pixels that a Gaussian of `sigma` averages, at each pixel.

    Symmetric padding counts the pixels near a border twice, which halves that number, twice at a corner.
    """
    lengths = []
    for size in plane_shape:
        distances = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.5
        lengths.append(
            np.minimum(2 * math.sqrt(math.pi) * sigma / (1 + np.exp(-((distances / sigma) ** 2))), size)
        )
    return np.asarray(np.outer(*(length.astype(np.float32) for length in lengths))[None])


def _compute_significance(observed: Float32Array, expected: Float32Array, backend: Backend) -> Float32Array:
    """Return how many sigmas the `observed` photon counts differ from `expected`, by the Poisson deviance."""
    xp = backend.array_namespace
    observed, expected = (xp.clip(count, 0, None) + 0.1 for count in (observed, expected))
    deviance = 2 * (observed * xp.log(observed / expected) - observed + expected)
    significance: Float32Array = xp.sqrt(xp.clip(deviance, 0, None))
    return significance
