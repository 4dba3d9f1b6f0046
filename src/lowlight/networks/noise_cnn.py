"""PoGaIN's network, which estimates the noise parameters a and b from one noisy image scaled to 0..1.

The network computes features of patches and averages them over the image. It is small, so inference uses
NumPy on every backend. training/cnn.py trains it.
"""

from functools import cache
from importlib.resources import files
from typing import NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lowlight.core.types import Float32Array, FloatArray

WEIGHTS_FORMAT = 1
PATCH_SIZE = 32
"""The height and width of an input patch, in pixels."""
# Patches per batch in inference, which bounds the memory of the unfolded convolutions.
_BATCH_SIZE = 16


class LayerShape(NamedTuple):
    """A 3 × 3 convolution or a dense layer, optionally followed by a ReLU and then batch normalisation."""

    is_convolution: bool
    input_count: int
    output_count: int
    has_relu: bool = True
    has_batch_norm: bool = True


LAYER_SHAPES = (
    LayerShape(True, 1, 16),
    LayerShape(True, 16, 32),
    LayerShape(True, 32, 64),
    LayerShape(False, 64, 16),
    LayerShape(False, 16, 4, has_batch_norm=False),
    LayerShape(False, 4, 2, has_relu=False, has_batch_norm=False),
)
"""The layers in order. Their indices are the suffixes of the names in the weight file."""


class LayerOperations[Array](Protocol):
    """The operations from which the network is composed, in the implementation's own array layout."""

    def apply_layer(self, index: int, values: Array) -> Array:
        """Apply the layer ``LAYER_SHAPES[index]``."""

    def apply_max_pool(self, values: Array) -> Array:
        """Take the maximum of each 2 × 2 block of pixels."""

    def average_pixels(self, values: Array) -> Array:
        """Average each channel of each patch."""


def extract_features[Array](operations: LayerOperations[Array], patches: Array) -> Array:
    """Compute one feature vector for each of the single-channel `patches`."""
    values = patches
    for index, shape in enumerate(LAYER_SHAPES):
        if shape.is_convolution:
            values = operations.apply_max_pool(operations.apply_layer(index, values))
    return operations.average_pixels(values)


def predict_log_parameters[Array](operations: LayerOperations[Array], mean_features: Array) -> Array:
    """Compute log a and log b from an image's mean features. Logarithms suit a, which spans two decades."""
    values = mean_features
    for index, shape in enumerate(LAYER_SHAPES):
        if not shape.is_convolution:
            values = operations.apply_layer(index, values)
    return values


class NumpyOperations:
    """Implements `LayerOperations` for arrays of shape (patch, row, column, channel)."""

    def __init__(self, weights: dict[str, Float32Array]):
        self._weights = weights

    def apply_layer(self, index: int, values: Float32Array) -> Float32Array:
        shape, weights, leading_shape = LAYER_SHAPES[index], self._weights, values.shape[:-1]
        if shape.is_convolution:
            padded = np.pad(values, ((0, 0), (1, 1), (1, 1), (0, 0)))
            values = sliding_window_view(padded, (3, 3), (1, 2)).reshape(-1, 9 * shape.input_count)
        values = values @ weights[f"weight{index}"] + weights[f"bias{index}"]
        if shape.has_relu:
            values = np.maximum(values, 0)
        if shape.has_batch_norm:
            values = values * weights[f"scale{index}"] + weights[f"shift{index}"]
        return values.reshape(*leading_shape, -1)

    def apply_max_pool(self, values: Float32Array) -> Float32Array:
        patch_count, height, width, _ = values.shape
        return np.asarray(values.reshape(patch_count, height // 2, 2, width // 2, 2, -1).max((2, 4)))

    def average_pixels(self, values: Float32Array) -> Float32Array:
        return np.asarray(values.mean((1, 2)))


@cache
def load_weights() -> dict[str, Float32Array]:
    """Load the packaged weights, with a `probe` input and PyTorch's `probe_answer` to it."""
    with (files("lowlight.networks") / "weights" / "noise_cnn.npz").open("rb") as file:
        arrays = dict(np.load(file, allow_pickle=False))
    if arrays["format"] != WEIGHTS_FORMAT:
        raise ValueError(
            f"noise_cnn.npz has format {arrays['format']}, but this version requires {WEIGHTS_FORMAT}; "
            "reinstall Lowlight"
        )
    return arrays


def predict_noise_parameters(patches: FloatArray) -> tuple[float, float]:
    """Estimate the Poisson-Gaussian noise parameters of one image.

    Parameters
    ----------
    patches : ndarray, shape (patch_count, PATCH_SIZE, PATCH_SIZE)
        Patches of the image, scaled to 0..1.

    Returns
    -------
    a, b : float
        A pixel of mean x has the variance x / a + b².
    """
    operations = NumpyOperations(load_weights())
    inputs = patches[..., None].astype(np.float32)
    batches = [inputs[start : start + _BATCH_SIZE] for start in range(0, len(inputs), _BATCH_SIZE)]
    features = np.concatenate([extract_features(operations, batch) for batch in batches])
    a, b = np.exp(predict_log_parameters(operations, features.mean(0)))
    return float(a), float(b)
