"""The inputs of the fusion network. None depends on the scale of the image's values."""

from typing import cast

import numpy as np

from lowlight.core.types import Float32Array
from lowlight.denoising.fusion.estimates import PatchEstimates
from lowlight.networks.unet import GATED_MAP_COUNT as GATED_MAP_COUNT
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import Tile

# Estimates differ by a fraction of a sigma; this factor scales their differences to about 1.
_DIFFERENCE_SCALE = 3.0
# Features are clipped to this magnitude, which bounds the network's correction at outliers.
_MAX_FEATURE_MAGNITUDE = 12.0


def compute_feature_maps(estimates: PatchEstimates, tile: Tile) -> Float32Array:
    """Compute the network's full-resolution inputs.

    Parameters
    ----------
    estimates : PatchEstimates
        The estimates of `tile`.
    tile : Tile

    Returns
    -------
    ndarray
        Shape (depth, maps, rows, columns), in noise sigmas. The first `GATED_MAP_COUNT` maps, which the
        network gates and adds, are the noisy data, the pilot and the large-patch estimate, each minus the
        grouped estimate. The fourth is the high-pass of the grouped estimate. A volume has two more: the
        first map of the adjacent planes, and the second difference of the grouped estimate along the depth.
    """
    xp, grouped = tile.backend.array_namespace, estimates.grouped
    scale = 1 / (estimates.residual_sigma * tile.strength)
    shape = (len(grouped), 6 if tile.is_volume else 4, *grouped.shape[1:])
    maps: Float32Array = xp.empty(shape, dtype=xp.float32, device=grouped.device)

    def compress_range(values: Float32Array) -> Float32Array:
        compressed: Float32Array = values / xp.sqrt(1 + abs(values))
        return compressed

    residual = xp.multiply(estimates.noisy - grouped, scale, out=maps[:, 0])
    xp.multiply(estimates.pilot - grouped, scale * _DIFFERENCE_SCALE, out=maps[:, 1])
    xp.multiply(estimates.large_patch - grouped, scale * _DIFFERENCE_SCALE, out=maps[:, 2])
    maps[:, 3] = compress_range((grouped - apply_gaussian_filter(grouped, 3, backend=tile.backend)) * scale)
    if tile.is_volume:
        previous_planes = abs(xp.arange(len(grouped), device=grouped.device) - 1)
        next_planes = len(grouped) - 1 - xp.flip(previous_planes, axis=0)
        xp.multiply(residual[previous_planes] + residual[next_planes], 0.7, out=maps[:, 4])
        maps[:, 5] = compress_range((2 * grouped - grouped[previous_planes] - grouped[next_planes]) * scale)
    xp.clip(maps, -_MAX_FEATURE_MAGNITUDE, _MAX_FEATURE_MAGNITUDE, out=maps)
    return maps


def compute_photon_map(estimates: PatchEstimates, tile: Tile) -> Float32Array:
    """Compute how fast the noise sigma grows with the signal, at half resolution.

    Parameters
    ----------
    estimates : PatchEstimates
        The estimates of `tile`.
    tile : Tile

    Returns
    -------
    ndarray
        Shape (depth, ceil(rows / 2), ceil(columns / 2)); dimensionless, and 0 without shot noise.
    """
    pilot = estimates.pilot[:, ::2, ::2]
    return cast(Float32Array, 2 / (1 + pilot / 2) if tile.has_shot_noise else 0 * pilot)


def compute_conditions(tile: Tile) -> list[float]:
    """Compute the network's scalar inputs.

    Parameters
    ----------
    tile : Tile

    Returns
    -------
    list of float
        Twice the noise's lag-1 correlation along Y and along X, half the logarithm of its power at zero
        frequency, and 1 if depth is time or else 0.
    """
    autocorrelation = tile.correlation.autocorrelation(4)
    return [
        2 * float(autocorrelation[5, 4]),
        2 * float(autocorrelation[4, 5]),
        float(np.log(autocorrelation.sum())) / 2,
        float(tile.is_movie),
    ]
