"""One pass of a patch filter over a block: a sliding DCT or, with block matching, collaborative filtering."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lowlight.backends import Backend, SearchWindow, build_patch_grid
from lowlight.core.types import Float32Array, Float64Array, Shape3D
from lowlight.noise.model import Correlation

_WHITE_NOISE = Correlation()
# Patches matched on the pilot alone share its errors, which the group then retains as signal. Matching with
# this fraction of the noise added decorrelates them; it gained 0.07 dB on photographs.
_MATCHING_NOISE_FRACTION = 0.25


@lru_cache(maxsize=64)
def compute_dct_covariances(
    correlation: Correlation, patch_shape: Shape3D, include_shifts: bool
) -> Float32Array:
    """Compute the covariance of each DCT coefficient of unit noise between two shifted patches.

    Parameters
    ----------
    correlation : Correlation
        The spatial correlation of the noise.
    patch_shape : tuple of int
    include_shifts : bool
        Whether to include every shift in (Z, Y, X) up to the patch's size, or only the zero shift.

    Returns
    -------
    ndarray
        Shape (shifts, coefficients). The first row holds the variances. It is cached: do not modify it.
    """

    def compute_lag_weights(size: int, radius: int) -> Float64Array:
        """Return each cosine's autocorrelation at each shift, of shape (shifts, frequencies, lags)."""
        basis = np.cos(np.pi * np.outer(np.arange(size), np.arange(size) + 0.5) / size)
        autocorrelations = np.array([np.correlate(row, row, "full") / (row @ row) for row in basis])
        padded = np.pad(autocorrelations, [(0, 0), (radius, radius + 1)])
        starts = range(size - 1, 2 * size if include_shifts else size)
        return np.array(
            [padded[:, start : start + 2 * radius + 1] * (start < 2 * size - 1) for start in starts]
        )

    radius = 0 if correlation.is_white else max(patch_shape)
    z_weights = compute_lag_weights(patch_shape[0], 0)[..., 0]
    y_weights, x_weights = (compute_lag_weights(size, radius) for size in patch_shape[1:])
    plane_table = np.einsum("bjm,ckm->bcjk", y_weights @ correlation.autocorrelation(radius), x_weights)
    table = np.einsum("ai,bcjk->abcijk", z_weights, plane_table).reshape(-1, math.prod(patch_shape))
    table[0] = np.maximum(table[0], 1e-4)
    return np.asarray(table, np.float32)


@dataclass(frozen=True)
class PatchFilter:
    """Shrinks the spectra of overlapping patches, and averages them with inverse-variance weights."""

    patch_shape: Shape3D
    """Powers of two up to 16, with at least 4 rows and columns. The depth is reduced to fit a thin block."""
    stride: Shape3D
    sigma_multiplier: float
    """The hard threshold in sigmas or, with a pilot, the factor on the sigma in the Wiener gain."""
    search_window: SearchWindow | None = None
    """Enables block matching; the stride along X must then be half the patch's width."""
    kaiser_beta: float = 1.5
    """The shape parameter of the Kaiser window over each patch."""

    def filter_block(
        self,
        noisy: Float32Array,
        pilot: Float32Array | None = None,
        *,
        backend: Backend,
        variance: Float32Array | None = None,
        correlation: Correlation = _WHITE_NOISE,
        strength: float = 1.0,
        worker_count: int = 1,
    ) -> Float32Array:
        """Apply hard thresholding or, given a `pilot`, Wiener filtering.

        Parameters
        ----------
        noisy : ndarray
            Shape (depth, rows, columns), with no NaN.
        pilot : ndarray, optional
            An estimate of the signal, in the shape and units of `noisy`.
        backend : Backend
        variance : ndarray, optional
            The noise variance of each pixel; 1 by default.
        correlation : Correlation
            The spatial correlation of the noise.
        strength : float
            Multiplies the noise sigma.
        worker_count : int
            The number of threads. It does not change the result.

        Returns
        -------
        ndarray
            The filtered block, with the shape of `noisy`.
        """
        grid = build_patch_grid(tuple(noisy.shape), self.patch_shape, self.stride, self.search_window)
        noisy = backend.pad_symmetric(noisy, grid.margins)
        if pilot is not None:
            pilot = backend.pad_symmetric(pilot, grid.margins)
        if variance is not None:
            variance = backend.pad_symmetric(variance, grid.margins)
        groups = None
        if self.search_window is not None:
            guide = noisy if pilot is None else pilot + _MATCHING_NOISE_FRACTION * (noisy - pilot)
            groups = backend.match_blocks(guide, grid, worker_count)
            del guide  # frees its memory before the shrinkage allocates
        unit_covariance = compute_dct_covariances(correlation, grid.patch_shape, groups is not None)
        return backend.shrink_patches(
            noisy,
            grid,
            covariance=unit_covariance * (self.sigma_multiplier * strength) ** 2,
            pilot=pilot,
            variance=variance,
            groups=groups,
            kaiser_beta=self.kaiser_beta,
            worker_count=worker_count,
        )
