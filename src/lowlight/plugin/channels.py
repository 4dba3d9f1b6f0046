"""The layers that are the channels of one image, and conversion between them and a Stack with a C axis."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from napari.layers import Image, Layer

from lowlight.core.dask_source import is_dask_array
from lowlight.core.provenance import create_record
from lowlight.core.stack import Stack
from lowlight.plugin.colours import get_channel_entry
from lowlight.plugin.layers import CHANNEL_KEY, get_full_resolution_data, get_layer_axes

_PER_CHANNEL_KEYS = ("channel_names", "channel_colours", "channel_luts", "display_ranges")


class ChannelTag(NamedTuple):
    """The entry `CHANNEL_KEY` of a layer's metadata."""

    image_id: str
    """The same for all channels of one image."""
    image_name: str
    channel: int
    channel_dim: int
    """The position of ``C`` among the axes of the image."""


def create_channel_tags(image_name: str, channel_count: int, channel_dim: int) -> list[ChannelTag]:
    image_id = uuid4().hex
    return [ChannelTag(image_id, image_name, channel, channel_dim) for channel in range(channel_count)]


def get_channel_tag(metadata: Mapping[str, object]) -> ChannelTag | None:
    tag = metadata.get(CHANNEL_KEY)
    return tag if isinstance(tag, ChannelTag) else None


def get_image_name(layers: Sequence[Layer]) -> str:
    """Return the name of the image whose channels are `layers`."""
    tag = get_channel_tag(layers[0].metadata)
    return tag.image_name if tag and len(layers) > 1 else str(layers[0].name)


def find_channel_layers(candidates: Iterable[Layer], layer: Layer) -> list[Layer]:
    """Return `layer` and the other channels of its image among `candidates`, in the file's order.

    The additive layers that another plugin read from one file, with one shape and position, are channels too.
    """
    shape, tag = get_full_resolution_data(layer).shape, get_channel_tag(layer.metadata)
    if "C" in get_layer_axes(layer).axes:
        return [layer]
    images = [
        other
        for other in candidates
        if isinstance(other, Image) and get_full_resolution_data(other).shape == shape
    ]
    if tag:
        layer_by_channel = {tag.channel: layer}  # A duplicated layer has the tag of its original.
        for other in images:
            if (other_tag := get_channel_tag(other.metadata)) and other_tag.image_id == tag.image_id:
                layer_by_channel.setdefault(other_tag.channel, other)
        return [layer_by_channel[channel] for channel in sorted(layer_by_channel)]
    siblings = [
        other
        for other in images
        if other.source.path
        and other.source == layer.source
        and np.array_equal(other.translate, layer.translate)
    ]
    # napari makes every channel but the first additive.
    is_composite = layer in siblings and all(other.blending == "additive" for other in siblings[1:])
    return siblings if is_composite else [layer]


def find_matching_channels(
    candidates: Iterable[Layer], layer: Layer, channels: Sequence[Layer]
) -> list[Layer] | None:
    """Return the channel of the image of `layer` for each of `channels`; None if it lacks one."""
    siblings = find_channel_layers(candidates, layer)
    if len(siblings) == len(channels):
        return siblings
    layer_by_channel = {tag.channel: item for item in siblings if (tag := get_channel_tag(item.metadata))}
    tags = [get_channel_tag(item.metadata) for item in channels]
    matches = [layer_by_channel[tag.channel] for tag in tags if tag and tag.channel in layer_by_channel]
    return matches if len(matches) == len(channels) else None


def select_channel_metadata(metadata: Mapping[str, Any], channel: int) -> dict[str, Any]:
    """Return `metadata` with each per-channel list reduced to the entry of `channel`."""
    selected = dict(metadata) | {
        key: [get_channel_entry(metadata[key], channel)] for key in _PER_CHANNEL_KEYS if key in metadata
    }
    selected["channel_names"] = [str(selected.get("channel_names", [""])[0] or f"channel {channel}")]
    selected["optics"] = {
        key: value[channel : channel + 1] if isinstance(value, list) else value
        for key, value in metadata.get("optics", {}).items()
    }
    return selected


def validate_channels(stacks: Sequence[Stack]) -> None:
    """Raise a ValueError unless `stacks` can be the channels of one image."""
    if "C" in stacks[0].axes or len({(stack.axes, stack.data.shape) for stack in stacks}) > 1:
        shapes = ", ".join(f"{stack.axes} {stack.data.shape}" for stack in stacks)
        raise ValueError(
            f"several layers become channels, so they need one shape and no C axis, not {shapes}; "
            "use each separately"
        )


def get_channel_dim(layer_metadata: Mapping[str, object], axes: str) -> int:
    """Return where ``C`` is inserted into `axes`: where the file had it, or else before the plane."""
    tag, plane_dim = get_channel_tag(layer_metadata), min(axes.index("Y"), axes.index("X"))
    return min(tag.channel_dim, plane_dim) if tag else plane_dim


def insert_item[T](items: Sequence[T], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index:])


def merge_channels(stacks: Sequence[Stack], layer_names: Sequence[str], channel_dim: int) -> Stack:
    """Return `stacks` as the channels of one Stack, which is lazy if any of them is."""
    import dask.array as da

    validate_channels(stacks)
    first, arrays = stacks[0], [stack.data for stack in stacks]
    is_lazy = any(map(is_dask_array, arrays))
    return Stack(
        da.stack(list(map(da.asarray, arrays)), channel_dim) if is_lazy else np.stack(arrays, channel_dim),
        "".join(insert_item(first.axes, channel_dim, "C")),
        insert_item(first.scale, channel_dim, 1),
        insert_item(first.units, channel_dim, ""),
        _merge_metadata([stack.metadata for stack in stacks], layer_names),
    )


def _join_lists(mappings: Sequence[Mapping[str, object]], key: str) -> list[object]:
    return [get_channel_entry(mapping.get(key), 0) for mapping in mappings]


def _merge_metadata(entries: Sequence[Mapping[str, Any]], layer_names: Sequence[str]) -> dict[str, object]:
    metadata = dict(entries[0]) | {
        key: values for key in _PER_CHANNEL_KEYS if any(values := _join_lists(entries, key))
    }
    names = metadata.get("channel_names", ())
    if not all(names) or len(set(names)) < len(entries):
        metadata["channel_names"] = list(layer_names)
    records = [entry.get("lowlight") for entry in entries]
    if any(record is not records[0] for record in records):
        metadata["lowlight"] = create_record("merge", {"channels": records})
    if files := [path for entry in entries for path in entry.get("files", ())]:
        metadata["files"] = tuple(dict.fromkeys(files))
    channel_optics = [entry.get("optics", {}) for entry in entries]
    metadata["optics"] = {
        key: _join_lists(channel_optics, key) if isinstance(value, list) else value
        for optics in reversed(channel_optics)
        for key, value in optics.items()
    }
    return metadata
