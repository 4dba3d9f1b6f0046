"""The U-Net that fuses the default deconvolution's iterates. training/deconvolution.py trains it.

Its layers are 2-D. In a volume, a three-tap filter per channel couples neighbouring planes before most 3 × 3
layers, at a small fraction of the cost of a 3-D convolution. Layers are applied to streams of slabs, so that
only a few planes of each feature map exist at a time. The PSF and the noise correlation enter through the
layers' biases.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lowlight.backends import Backend
from lowlight.backends.layer_operations import LayerOperations
from lowlight.core.types import Float32Array

INPUT_MAP_COUNT, OUTPUT_MAP_COUNT = 12, 8


class LayerShape(NamedTuple):
    """The size of a convolution layer. A `kernel_size` of 2 implies a stride of 2."""

    kernel_size: int
    input_count: int
    output_count: int


def get_total_stride(is_volume: bool) -> int:
    """Return the period, in pixels, of the lateral shifts to which the network is equivariant."""
    return 8 if is_volume else 16


def get_layer_shapes(is_volume: bool) -> dict[str, LayerShape]:
    """Return the layers by name. The number in a name is the factor by which its input is downsampled."""
    shapes = {
        "entry": LayerShape(3, 4 * INPUT_MAP_COUNT, 32),
        "encode2": LayerShape(3, 32, 32),
        "down4": LayerShape(2, 32, 64),
        "encode4": LayerShape(3, 64, 64),
        "down8": LayerShape(2, 64, 64),
        "encode8": LayerShape(3, 64, 64),
        "up8": LayerShape(3, 64, 64),
        "up4": LayerShape(3, 64, 32),
        "decode2": LayerShape(3, 32, 32),
        "exit": LayerShape(3, 32, 4 * OUTPUT_MAP_COUNT),
    }
    if not is_volume:
        shapes["down16"] = LayerShape(2, 64, 64)
        shapes["encode16"] = shapes["up16"] = LayerShape(3, 64, 64)
    return shapes


@dataclass(frozen=True)
class DeconvolutionNetwork[Weights, FeatureMap]:
    """The network, with parameters on a device.

    `parameters` holds ``weights.<layer>`` in the layout of `operations`, and as arrays ``embedding.weight``,
    ``embedding.bias``, ``biases.<layer>.weight``, ``biases.<layer>.bias`` and ``depth_taps.<layer>``.
    """

    operations: LayerOperations[Weights, FeatureMap]
    parameters: Mapping[str, Any]
    conditions: Float32Array
    """The features that are constant over the tile."""
    is_volume: bool

    def apply_network(self, inputs: Iterable[Sequence[Float32Array]]) -> Iterator[FeatureMap]:
        """Yield each slab's packed output maps, given `INPUT_MAP_COUNT` maps per slab."""
        operations, stride = self.operations, get_total_stride(self.is_volume)
        embedding = self._apply_linear("embedding", self.conditions).clip(0, None)

        def apply_layer(name: str, slabs: Iterator[FeatureMap]) -> Iterator[FeatureMap]:
            weights, bias = (
                self.parameters[f"weights.{name}"],
                self._apply_linear(f"biases.{name}", embedding),
            )
            if (taps := self.parameters.get(f"depth_taps.{name}")) is not None:
                slabs = self._mix_planes(slabs, taps)
            return map(
                partial(operations.convolve, weights=weights, bias=bias, use_relu=name != "exit"), slabs
            )

        entry = apply_layer("entry", (operations.pack_maps(maps, stride) for maps in inputs))
        half, half_skip = _fork_stream(apply_layer("encode2", entry))
        quarter, quarter_skip = _fork_stream(apply_layer("encode4", apply_layer("down4", half)))
        eighth = apply_layer("encode8", apply_layer("down8", quarter))
        if not self.is_volume:
            eighth, eighth_skip = _fork_stream(eighth)
            sixteenth = apply_layer("up16", apply_layer("encode16", apply_layer("down16", eighth)))
            eighth = self._add_skip(sixteenth, eighth_skip)
        quarter = self._add_skip(apply_layer("up8", eighth), quarter_skip)
        half = self._add_skip(apply_layer("up4", quarter), half_skip)
        return apply_layer("exit", apply_layer("decode2", half))

    def _apply_linear(self, name: str, values: Float32Array) -> Float32Array:
        result: Float32Array = values @ self.parameters[f"{name}.weight"].T + self.parameters[f"{name}.bias"]
        return result

    def _add_skip(self, coarse: Iterator[FeatureMap], skip: Iterator[FeatureMap]) -> Iterator[FeatureMap]:
        # `coarse` advances first, so its layers have read a slab of `skip` before the sum overwrites it.
        return (self.operations.add(next(skip), slab) for slab in coarse)

    def _mix_planes(self, slabs: Iterator[FeatureMap], taps: Float32Array) -> Iterator[FeatureMap]:
        before, current = None, next(slabs)
        for after in chain(slabs, [None]):
            yield self.operations.mix_planes(before, current, after, taps)
            if after is not None:
                before, current = current, after


def _fork_stream[T](items: Iterator[T]) -> tuple[Iterator[T], Iterator[T]]:
    """Return `items`, and an iterator over those already read. `itertools.tee` frees them too late."""
    queue: deque[T] = deque()

    def enqueue(item: T) -> T:
        queue.append(item)
        return item

    def dequeue() -> Iterator[T]:
        while queue:
            yield queue.popleft()

    return map(enqueue, items), dequeue()


@cache
def load_parameters(is_volume: bool, backend: Backend) -> dict[str, Any]:
    """Load the packaged parameters of a `DeconvolutionNetwork`, once per kind and backend."""
    load_weights = backend.create_layer_operations().load_weights
    path = files("lowlight.networks") / "weights" / f"deconvolve_{'volume' if is_volume else 'plane'}.npz"
    with path.open("rb") as file, np.load(file) as arrays:
        return {
            name: (load_weights if name.startswith("weights.") else backend.from_numpy)(
                values.astype(np.float32)
            )
            for name, values in arrays.items()
        }
