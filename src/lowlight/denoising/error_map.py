"""The expected error of the default denoiser, bias included.

The error is small where the result is smooth, and approaches the noise where it has fine structure. A
perceptron with one hidden layer maps local energies to it; training/error_map.py fits its weights.
"""

import math
from collections.abc import Mapping
from functools import cache, partial
from importlib.resources import files

import numpy as np

from lowlight.core.types import Float32Array
from lowlight.denoising.fusion.features import compute_conditions
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import DARK_VARIANCE, Tile

# Energies are in units of the noise variance. This offset bounds their logarithms.
_MIN_ENERGY = 1e-4
# The training tiles have noise models that are up to 20 % wrong; real estimates are better than that.
_CALIBRATION = 0.88
# Pixels per evaluation of the perceptron, which bounds the memory of its hidden layer.
_BLOCK_SIZE = 2**16


def compute_error_features(
    tile: Tile, counts: Float32Array, result: Float32Array
) -> tuple[list[Float32Array], Float32Array]:
    """Return the perceptron's inputs, and the noise sigma; see `estimate_error` for the parameters."""
    xp, smooth = tile.backend.array_namespace, partial(apply_gaussian_filter, backend=tile.backend)
    depth_sigma = 0.8 * tile.is_volume
    variance = (
        tile.compute_variance(result) + DARK_VARIANCE * tile.has_shot_noise + 1e-12 * xp.ones_like(result)
    )
    sigma = xp.sqrt(variance)
    fine_energy = (result - smooth(result, 1.0, depth_sigma)) ** 2 / variance
    coarse_energy = (result - smooth(result, 3.0)) ** 2 / variance
    residual = (counts - result) / sigma
    energies = [
        *(smooth(fine_energy, width) for width in (0.8, 2.5, 8)),
        *(smooth(coarse_energy, width) for width in (1.2, 6)),
        smooth(smooth(residual, 1.3, depth_sigma) ** 2, 1.0),
    ]
    features = [xp.log(energy + _MIN_ENERGY) / 3 + 1 for energy in energies]
    features += [2 * xp.log(smooth(residual**2, 4.0) + 0.05), 2 * tile.has_shot_noise / (1 + sigma)]
    return features, sigma


def compute_error_conditions(tile: Tile) -> Float32Array:
    """Return the perceptron's inputs that are constant over `tile`."""
    depth = min(len(tile.counts), 8) if tile.is_volume else 1
    return np.array([*compute_conditions(tile), np.log(depth) / 2], np.float32)


def apply_perceptron(
    weights: Mapping[str, Float32Array], features: Float32Array, conditions: Float32Array
) -> Float32Array:
    """Return the logarithm of the error in noise sigmas, for `features` of shape (pixels, features)."""
    hidden = features @ weights["features"] + (conditions @ weights["conditions"] + weights["hidden_bias"])
    result: Float32Array = hidden.clip(0, None) @ weights["output"] + weights["output_bias"]
    return result


@cache
def _load_weights() -> dict[str, Float32Array]:
    with (
        (files("lowlight.networks") / "weights" / "error_map.npz").open("rb") as file,
        np.load(file) as arrays,
    ):
        return dict(arrays)


def estimate_error(tile: Tile, counts: Float32Array, result: Float32Array) -> Float32Array:
    """Estimate the RMS error of each pixel of a denoised tile.

    Parameters
    ----------
    tile : Tile
        Supplies the noise model and the back end.
    counts, result : array
        The counts before and after denoising, of the tile's shape, with no NaN.

    Returns
    -------
    array
        In counts. At a missing pixel it is at least the noise sigma.
    """
    backend, xp = tile.backend, tile.backend.array_namespace
    features, sigma = compute_error_features(tile, counts, result)
    weights = {name: backend.from_numpy(values) for name, values in _load_weights().items()}
    conditions = backend.from_numpy(compute_error_conditions(tile))
    columns = [values.reshape(-1) for values in features]
    blocks = (
        xp.stack([column[start : start + _BLOCK_SIZE] for column in columns], 1)
        for start in range(0, len(columns[0]), _BLOCK_SIZE)
    )
    log_error = xp.concatenate([apply_perceptron(weights, block, conditions) for block in blocks])
    # No pixel is worse than its own measurement, which also bounds the extrapolation at bright sources.
    error = sigma * xp.exp(xp.clip(log_error + math.log(_CALIBRATION), None, 0.1)).reshape(result.shape)
    std: Float32Array = xp.where(xp.isnan(tile.counts), xp.maximum(error, sigma), error)
    return std
