"""Separable filters and padding of (depth, rows, columns) blocks."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from lowlight.backends import Backend, get_backend
from lowlight.backends.base import Taps
from lowlight.core.types import Float32Array, Float64Array


def pad_symmetric(
    block: Float32Array, margins: Sequence[tuple[int, int]], *, backend: Backend | None = None
) -> Float32Array:
    """Pad `block` by reflection, as ``np.pad(block, margins, "symmetric")`` does.

    Parameters
    ----------
    block : array
    margins : sequence of (int, int)
        The number of pixels to add before and after each axis.
    backend : Backend, optional
        The CPU backend by default.

    Returns
    -------
    array
        A contiguous copy.
    """
    return (backend or get_backend()).pad_symmetric(block, margins)


def pad_edges(
    block: Float32Array, margins: Sequence[tuple[int, int]], *, backend: Backend | None = None
) -> Float32Array:
    """Repeat the edges of `block`, as ``np.pad(block, margins, "edge")`` does; see `pad_symmetric`.

    With no margin, `block` itself is returned.
    """
    xp = (backend or get_backend()).array_namespace
    for axis, (before, after) in enumerate(margins):
        if before or after:
            indices = xp.arange(-before, block.shape[axis] + after, device=block.device)
            block = xp.take(block, xp.clip(indices, 0, block.shape[axis] - 1), axis=axis)
    return block


def apply_separable_filter(
    block: Float32Array, taps: Taps, *, backend: Backend | None = None
) -> Float32Array:
    """Correlate each axis of `block` with a 1-D filter, using symmetric padding.

    Parameters
    ----------
    block : array of float32, shape (depth, rows, columns)
    taps : sequence of three 1-D arrays
        The centred filter of each axis, of odd length. An axis with a single tap is not filtered.
    backend : Backend, optional
        The CPU backend by default.

    Returns
    -------
    array
        A new array of the shape of `block`, not necessarily contiguous.
    """
    return (backend or get_backend()).apply_separable_filter(block, taps)


@lru_cache(maxsize=64)
def compute_gaussian_taps(sigma: float) -> Float64Array:
    """Sample a Gaussian, truncated at three standard deviations and normalised to a sum of 1.

    Parameters
    ----------
    sigma : float
        The standard deviation, in pixels.

    Returns
    -------
    ndarray, shape (2 * ceil(3 * sigma) + 1,)
        A cached array, which must not be modified.
    """
    radius = math.ceil(3 * sigma)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / max(sigma, 1e-3)) ** 2)
    return np.asarray(taps / taps.sum())


def apply_gaussian_filter(
    block: Float32Array, sigma: float, depth_sigma: float = 0, *, backend: Backend | None = None
) -> Float32Array:
    """Smooth `block` with a Gaussian, using symmetric padding.

    Parameters
    ----------
    block : array of float32, shape (depth, rows, columns)
    sigma, depth_sigma : float
        The standard deviations within a plane and along the depth, in pixels.
    backend : Backend, optional
        The CPU backend by default.

    Returns
    -------
    array
        A new array of the shape of `block`, not necessarily contiguous.
    """
    taps = [compute_gaussian_taps(axis_sigma) for axis_sigma in (depth_sigma, sigma, sigma)]
    return apply_separable_filter(block, taps, backend=backend)
