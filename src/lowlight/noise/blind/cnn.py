"""Noise estimation with PoGaIN's network, which predicts a and b from one noisy image scaled to 0..1."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lowlight.artifacts.padding import classify_blocks
from lowlight.core.types import Float64Array, FloatArray
from lowlight.networks.noise_cnn import PATCH_SIZE, predict_noise_parameters
from lowlight.noise.model import NoiseModel
from lowlight.noise.results import OFFSET_GIVEN, ChannelFit

OFFSET_TRAINED = "the offset was assumed to be 0, as in the network's training data"
# Training covers a from 0.6 to 200 and b from 0.005 to 0.2. Predictions outside these ranges are rejected.
_A_RANGE, _B_RANGE = (0.7, 160.0), (0.004, 0.19)
_MAX_PATCH_COUNT = 256
# The variance of mixed differences, which suppress texture, must match the prediction within this factor.
_MAX_VARIANCE_RATIO = 1.6
_OUT_OF_RANGE_MESSAGE = (
    "method cnn was trained on images scaled to 0..1, with a of 1 to 100 and b of 0.01 to 0.15, "
    "but {}; use method 'blind'"
)


def fit_cnn(blocks: Sequence[FloatArray], offset: float | None = None) -> ChannelFit:
    """Estimate the noise model with the network, and validate it against the pixels.

    Parameters
    ----------
    blocks : sequence of ndarray
        Each of shape (..., rows, columns), with values from 0 to 1 above `offset`. NaN marks missing pixels.
    offset : float, optional
        In the units of `blocks`; 0 by default.
    """
    offset_level = offset or 0
    patches = _extract_patches(blocks) - offset_level
    if not len(patches):
        if not any(np.fmax.reduce(block, None) > np.fmin.reduce(block, None) for block in blocks):
            return ChannelFit(None, "cnn")
        raise ValueError(
            f"method cnn requires {PATCH_SIZE} × {PATCH_SIZE} pixels with none missing; use method 'blind'"
        )
    means = patches.mean((1, 2))
    if means.min() < -0.05 or not 0.1 < means.max() < 1.15:
        reason = f"this image's patch means range from {means.min():.3g} to {means.max():.3g}"
        raise ValueError(_OUT_OF_RANGE_MESSAGE.format(reason))
    a, b = predict_noise_parameters(patches)
    variances = np.mean(np.diff(np.diff(patches, axis=1), axis=2) ** 2, (1, 2)) / 4
    variance_ratio = np.median(variances / (means.clip(0) / a + b * b))
    is_in_range = _A_RANGE[0] < a < _A_RANGE[1] and _B_RANGE[0] < b < _B_RANGE[1]
    if not (is_in_range and 1 / _MAX_VARIANCE_RATIO < variance_ratio < _MAX_VARIANCE_RATIO):
        raise ValueError(_OUT_OF_RANGE_MESSAGE.format("this image's noise is outside that range"))
    order = np.argsort(means)
    return ChannelFit(
        model=NoiseModel(1 / a, offset_level, b),
        method="cnn",
        means=means[order] + offset_level,
        variances=variances[order],
        offset_source=OFFSET_TRAINED if offset is None else OFFSET_GIVEN,
    )


def _extract_patches(blocks: Sequence[FloatArray]) -> Float64Array:
    """Extract up to `_MAX_PATCH_COUNT` disjoint patches that have no missing pixel and are not padding."""
    patches = [
        patch
        for block in blocks
        for plane in block.reshape(-1, *block.shape[-2:])
        if min(plane.shape) >= PATCH_SIZE
        for row in sliding_window_view(plane, (PATCH_SIZE, PATCH_SIZE))[::PATCH_SIZE, ::PATCH_SIZE]
        for patch in row
        if classify_blocks(patch.min(), patch.max()).is_varying
    ]
    return np.array(patches[:: len(patches) // (_MAX_PATCH_COUNT + 1) + 1], float)
