"""Network inference on the CPU, one plane at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lowlight.backends.base import NetworkDefinition
from lowlight.backends.numba_feature_maps import FeatureMap, allocate_input_map, apply_convolution
from lowlight.core.parallel import map_in_threads
from lowlight.core.progress import ProgressCallback, ignore_progress
from lowlight.core.types import Float32Array, FloatArray
from lowlight.kernels import convolution_layer


@dataclass(frozen=True)
class NumbaNetworkOperations:
    """Implements `NetworkOperations` for layers from `convolution_layer.pack_parameters`."""

    layers: Mapping[str, tuple[Float32Array, Float32Array]]
    worker_count: int

    def pack_inputs(
        self, maps: Float32Array, coarse_map: Float32Array, conditions: Float32Array, size_multiple: int
    ) -> FeatureMap:
        packed = allocate_input_map(maps.shape[1:], 4 * len(maps) + 1 + len(conditions), size_multiple)
        convolution_layer.pack_inputs(maps, coarse_map, conditions, packed.values)
        packed.values[:, 1 + packed.width :] = 0
        return packed

    def apply_layer(
        self, name: str, inputs: FeatureMap, *, use_relu: bool = True, buffer: FeatureMap | None = None
    ) -> FeatureMap:
        weights, bias = self.layers[name]
        return apply_convolution(inputs, weights, bias, use_relu, self.worker_count, buffer)

    def add_upsampled(self, coarse: FeatureMap, fine: FeatureMap) -> FeatureMap:
        convolution_layer.add_upsampled(coarse.values, fine.values)
        return fine

    def apply_gates(self, gates: FeatureMap, maps: Float32Array, gated_count: int) -> Float32Array:
        result = np.empty(maps.shape[1:], np.float32)
        convolution_layer.apply_gates(maps, gated_count, gates.values, result)
        return result


class NumbaNetworkRuntime:
    """Implements `NetworkRuntime`."""

    def __init__(self, layers: Mapping[str, tuple[FloatArray, FloatArray]]):
        self._layers = {name: convolution_layer.pack_parameters(*layer) for name, layer in layers.items()}

    def run_network(
        self, network: NetworkDefinition, maps: Float32Array, coarse_map: Float32Array,
        conditions: Sequence[float], worker_count: int = 1,
        report_progress: ProgressCallback = ignore_progress,
    ) -> Float32Array:  # fmt: skip
        operations = NumbaNetworkOperations(self._layers, max(worker_count // max(len(maps), 1), 1))
        result = np.empty((len(maps), *maps.shape[2:]), np.float32)

        def run_plane(z: int) -> None:
            report_progress(z / len(maps))
            result[z] = network(operations, maps[z], coarse_map[z], np.array(conditions, np.float32))

        map_in_threads(run_plane, range(len(maps)), worker_count)
        return result
