"""Filling of missing pixels from their neighbours."""

from lowlight.backends import Backend, get_backend
from lowlight.core.types import Float32Array
from lowlight.operators.filters import apply_gaussian_filter

# Gaussian (sigma, depth_sigma) in pixels, applied cumulatively; the first fills a pixel from its own plane.
_FILTER_SIGMAS = ((1, 0), (1, 1), (4, 0))
# A smaller total weight of valid neighbours is too inexact to divide by in float32.
_MIN_WEIGHT = 1e-4


def inpaint_nan(block: Float32Array, *, backend: Backend | None = None) -> Float32Array:
    """Replace each NaN by a Gaussian-weighted mean of the nearest valid pixels (normalised convolution).

    Pixels with no valid pixel within the widest filter get the mean of the block, or 0 if all are NaN.

    Parameters
    ----------
    block : ndarray
        Shape (depth, rows, columns), in any units.
    backend : Backend, optional
        The backend of `block`; the CPU by default.

    Returns
    -------
    ndarray
        A filled copy, or `block` itself if it has no NaN.
    """
    xp = (backend or get_backend()).array_namespace
    missing_mask = xp.isnan(block)
    if not missing_mask.any():
        return block
    result: Float32Array = xp.where(missing_mask, 0.0, block)
    sums, weights = xp.asarray(result, copy=True), xp.astype(~missing_mask, xp.float32)
    for sigma, depth_sigma in _FILTER_SIGMAS:
        sums = apply_gaussian_filter(sums, sigma, depth_sigma, backend=backend)
        weights = apply_gaussian_filter(weights, sigma, depth_sigma, backend=backend)
        fill_mask = missing_mask & (weights > _MIN_WEIGHT)
        result[fill_mask] = sums[fill_mask] / weights[fill_mask]
        missing_mask &= ~fill_mask
        if not missing_mask.any():
            return result
    result[missing_mask] = 0 if missing_mask.all() else result[~missing_mask].mean()
    return result
