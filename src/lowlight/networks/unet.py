"""The U-Net that fuses the default denoiser's estimates, with one gate per estimate and pixel.

Its inputs are differences in units of the noise sigma, and its output changes the grouped estimate by at most
a few sigmas. training/fusion.py trains it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np

from lowlight.backends import Backend, NetworkOperations, NetworkRuntime
from lowlight.core.progress import ExecutionContext
from lowlight.core.types import Float32Array, FloatArray

TOTAL_STRIDE = 8
"""The network halves the resolution three times, so it is equivariant only to shifts by multiples of this."""
GATED_MAP_COUNT = 3
"""The number of leading input maps that the network adds to the grouped estimate, each through a gate."""


class LayerShape(NamedTuple):
    """The size of a convolution layer. A `kernel_size` of 2 implies a stride of 2."""

    kernel_size: int
    input_count: int | None
    """None for the first layer, which has a channel for each packed input."""
    output_count: int


LAYER_SHAPES = {
    "entry": LayerShape(3, None, 32),
    "fine": LayerShape(3, 32, 32),
    "down4": LayerShape(2, 32, 64),
    "middle": LayerShape(3, 64, 64),
    "down8": LayerShape(2, 64, 64),
    "coarse1": LayerShape(3, 64, 64),
    "coarse2": LayerShape(3, 64, 64),
    "up4": LayerShape(3, 64, 32),
    "up2": LayerShape(3, 32, 32),
    "exit": LayerShape(3, 32, 4 * (GATED_MAP_COUNT + 1)),
}
"""The layers, by their names in the weight files."""


def apply_unet[Array, FeatureMap](
    operations: NetworkOperations[Array, FeatureMap], maps: Array, coarse_map: Array, conditions: Array
) -> Array:
    """Evaluate the network with `operations`. `UNet.predict_correction` describes the inputs and result."""
    apply_layer = operations.apply_layer
    entry = apply_layer("entry", operations.pack_inputs(maps, coarse_map, conditions, TOTAL_STRIDE))
    half = apply_layer("fine", entry)
    quarter = apply_layer("middle", apply_layer("down4", half))
    eighth = apply_layer("coarse2", apply_layer("coarse1", apply_layer("down8", quarter)))
    quarter = operations.add_upsampled(eighth, quarter)
    del eighth  # frees its memory before the next layer allocates
    half = operations.add_upsampled(apply_layer("up4", quarter), half)
    gates = apply_layer("exit", apply_layer("up2", half, buffer=entry), use_relu=False, buffer=half)
    return operations.apply_gates(gates, maps, GATED_MAP_COUNT)


@dataclass(frozen=True)
class UNet:
    """The network with trained weights, loaded on a backend."""

    runtime: NetworkRuntime

    def predict_correction(
        self,
        maps: Float32Array,
        photon_map: Float32Array,
        conditions: Sequence[float],
        context: ExecutionContext,
    ) -> Float32Array:
        """Predict the correction to the grouped estimate of each plane.

        Parameters
        ----------
        maps : array, shape (planes, map_count, rows, columns)
            The feature maps, in noise sigmas: 4 for a plane and 6 for a plane of a volume.
        photon_map : array, shape (planes, ceil(rows / 2), ceil(columns / 2))
            The rate at which the noise sigma increases with the signal.
        conditions : sequence of four floats
            The features that are constant over the planes.
        context : ExecutionContext

        Returns
        -------
        array, shape (planes, rows, columns)
            The correction, in noise sigmas.
        """
        return self.runtime.run_network(
            apply_unet, maps, photon_map, conditions, context.worker_count, context.report_progress
        )


def read_layers(file: Path | IO[bytes]) -> dict[str, tuple[FloatArray, FloatArray]]:
    """Read each layer's weights, of shape (row, column, input, output), and bias from an .npz `file`."""
    with np.load(file) as arrays:
        return {name: (arrays[name], arrays[f"{name}_bias"]) for name in LAYER_SHAPES}


def write_layers(path: Path, layers: dict[str, tuple[FloatArray, FloatArray]]) -> None:
    """Write `layers` to `path` as float16, in the format of `read_layers`."""
    arrays = {name: weights for name, (weights, _) in layers.items()}
    arrays |= {f"{name}_bias": bias for name, (_, bias) in layers.items()}
    float16_arrays = {name: np.ascontiguousarray(array, np.float16) for name, array in arrays.items()}
    np.savez(path, allow_pickle=False, **float16_arrays)


@cache
def load_unet(kind: Literal["plane", "volume"], backend: Backend) -> UNet:
    """Load the packaged network, once per `kind` and `backend`.

    Parameters
    ----------
    kind : {"plane", "volume"}
        Selects the weights for single planes, or for the planes of a volume or movie.
    backend : Backend
        Runs the layers.
    """
    with (files("lowlight.networks") / "weights" / f"{kind}.npz").open("rb") as file:
        return UNet(backend.load_network(read_layers(file)))
