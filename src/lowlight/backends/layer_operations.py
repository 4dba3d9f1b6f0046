"""The primitives of a network that is evaluated on slabs of consecutive planes."""

from collections.abc import Sequence
from typing import Protocol

from lowlight.core.types import Float32Array


class LayerOperations[Weights, FeatureMap](Protocol):
    """Layers on slabs. `Weights` and `FeatureMap` are the backend's own layouts, and arrays are its own."""

    @property
    def slab_size(self) -> float:
        """The number of voxels that a slab should have."""

    def load_weights(self, weights: Float32Array) -> Weights:
        """Convert the host array `weights`, of shape (output, input, row, column), to this layout."""

    def pack_maps(self, maps: Sequence[Float32Array], size_multiple: int) -> FeatureMap:
        """Rearrange each 2 × 2 block of each (planes, rows, columns) map into four channels.

        Rows and columns are first padded with zeros, at the far edges, to a multiple of `size_multiple`.
        """

    def unpack_maps(self, features: FeatureMap, shape: Sequence[int]) -> Sequence[Float32Array]:
        """Invert `pack_maps`, for maps of `shape`."""

    def convolve(
        self, features: FeatureMap, weights: Weights, bias: Float32Array, use_relu: bool
    ) -> FeatureMap:
        """Apply a 3 × 3 layer with zero padding, or a 2 × 2 layer with a stride of 2, to each plane."""

    def mix_planes(
        self, before: FeatureMap | None, features: FeatureMap, after: FeatureMap | None, taps: Float32Array
    ) -> FeatureMap:
        """Correlate each channel along Z with its row of `taps`, of shape (channels, 3).

        `before` and `after` are the adjacent slabs; None stands for zeros.
        """

    def add(self, target: FeatureMap, other: FeatureMap) -> FeatureMap:
        """Return the sum, upsampling `other` if it has half the size. `target` may be overwritten."""
