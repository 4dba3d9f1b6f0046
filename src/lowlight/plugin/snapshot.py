"""The state of a layer, or of the channels of an image, that a worker thread may use."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from napari.layers import Layer

from lowlight.core.axes import infer_depth_axis
from lowlight.core.stack import Stack
from lowlight.core.types import PixelArray
from lowlight.plugin.channels import get_channel_dim, insert_item, merge_channels, validate_channels
from lowlight.plugin.layers import AXES_SOURCE_USER, convert_layer_to_stack


@dataclass(frozen=True)
class LayerSnapshot:
    """The state of layers at the start of a job, so that worker threads never access a layer.

    Two snapshots are equal if they give the same result: the names and the contrast are not compared.
    """

    identity: tuple[object, ...]
    channel_dim: int | None
    """The dimension of `stack` that indexes the layers; None for a single layer."""
    names: tuple[str, ...] = field(compare=False)
    layer_stacks: tuple[Stack, ...] = field(compare=False)
    coarse_levels: tuple[list[PixelArray], ...] = field(compare=False)
    """For each layer, its multiscale levels after the first."""

    @classmethod
    def from_layers(
        cls, layers: Sequence[Layer], axes: str | None = None, channel_dim: int | None = None
    ) -> Self:
        """Snapshot one layer, or several as channels. `axes` are those of each layer."""
        stacks = [convert_layer_to_stack(layer, axes) for layer in layers]
        for layer, stack in zip(layers, stacks, strict=True):
            if layer.source.path:  # Protects the file from being overwritten, whichever plugin read it.
                stack.metadata.setdefault("files", (layer.source.path,))
        if len(layers) > 1:
            validate_channels(stacks)
            if channel_dim is None:
                channel_dim = get_channel_dim(layers[0].metadata, stacks[0].axes)
        return cls(
            tuple(
                (layer.unique_id, id(stack.data), stack.axes, stack.scale, stack.units)
                for layer, stack in zip(layers, stacks, strict=True)
            ),
            channel_dim if len(layers) > 1 else None,
            tuple(layer.name for layer in layers),
            tuple(stacks),
            tuple(list(layer.data)[1:] if layer.multiscale else [] for layer in layers),
        )

    @cached_property
    def stack(self) -> Stack:
        """The image. Several layers are copied into it, so the GUI thread uses `layer_stacks`."""
        if self.channel_dim is None:
            return self.layer_stacks[0]
        return merge_channels(self.layer_stacks, self.names, self.channel_dim)

    @property
    def user_axes(self) -> str | None:
        """The axes of `stack` if the user set them. As the `axes` of a function, they disable Z inference."""
        first = self.layer_stacks[0]
        if first.metadata["axes_source"] != AXES_SOURCE_USER:
            return None
        if self.channel_dim is None:
            return first.axes
        return "".join(insert_item(first.axes, self.channel_dim, "C"))

    def infer_volume_stack(self) -> Stack:
        """Return `stack` with Z inferred, unless the user set the axes."""
        return replace(
            self.stack, axes=self.user_axes or infer_depth_axis(self.stack.axes, self.stack.data.shape)
        )
