"""`LayerOperations` on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowlight.backends.numba_feature_maps import FeatureMap, allocate_input_map, apply_convolution
from lowlight.core.types import Float32Array
from lowlight.kernels import convolution_layer, feature_maps
from lowlight.kernels.simd import allocate_aligned


@dataclass(frozen=True)
class NumbaLayerOperations:
    """Implements `LayerOperations`, which documents each method."""

    worker_count: int = 1

    # Large enough to amortise Python's overhead, and small enough for a slab's maps to stay in the cache.
    slab_size = 70_000

    def load_weights(self, weights: Float32Array) -> Float32Array:
        packed, _ = convolution_layer.pack_parameters(weights.transpose(2, 3, 1, 0), np.zeros(len(weights)))
        return packed

    def pack_maps(self, maps: Sequence[Float32Array], size_multiple: int) -> FeatureMap:
        features = allocate_input_map(maps[0].shape, 4 * len(maps), size_multiple)
        for index, values in enumerate(maps):
            feature_maps.unshuffle_map(np.ascontiguousarray(values, np.float32), 4 * index, features.values)
        return features

    def unpack_maps(self, features: FeatureMap, shape: Sequence[int]) -> Sequence[Float32Array]:
        maps = np.empty((features.values.shape[-1] // 4, *shape), np.float32)
        feature_maps.shuffle_maps(features.values, maps)
        return list(maps)

    def convolve(
        self, features: FeatureMap, weights: Float32Array, bias: Float32Array, use_relu: bool
    ) -> FeatureMap:
        return apply_convolution(features, weights, bias, use_relu, self.worker_count)

    def mix_planes(
        self, before: FeatureMap | None, features: FeatureMap, after: FeatureMap | None, taps: Float32Array
    ) -> FeatureMap:
        values = features.values
        planes = [
            np.zeros_like(values[0]) if before is None else before.values[-1],
            *values,
            np.zeros_like(values[0]) if after is None else after.values[0],
        ]
        rows = [plane.reshape(len(plane), -1) for plane in planes]
        result, row_taps = allocate_aligned(*values.shape, zero_fill=False), np.tile(taps.T, values.shape[2])
        for z, plane in enumerate(result):
            feature_maps.mix_rows(rows[z], rows[z + 1], rows[z + 2], row_taps, plane.reshape(rows[z].shape))
        return FeatureMap(result, features.width)

    def add(self, target: FeatureMap, other: FeatureMap) -> FeatureMap:
        if other.width == target.width:
            np.add(target.values, other.values, out=target.values)
        else:
            for coarse, fine in zip(other.values, target.values, strict=True):
                convolution_layer.add_upsampled(coarse, fine)
        return target
