"""napari's reader and writer for Lowlight's formats."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from napari.utils.notifications import show_info

import lowlight
from lowlight import formats
from lowlight.core.dask_source import compute_array_token
from lowlight.plugin.channels import get_channel_dim, merge_channels
from lowlight.plugin.contrast import drop_display_ranges
from lowlight.plugin.layer_data import LayerData, create_channel_layers
from lowlight.plugin.layers import convert_layer_to_stack

# A plate has hundreds of images, and napari slows down with each layer.
_MAX_IMAGE_COUNT = 16


def get_reader(path: str | list[str]) -> Callable[[str | list[str]], list[LayerData]] | None:
    """Return `read_layers`, or None if `path` is a directory with no supported image."""
    if isinstance(path, str) and Path(path).is_dir():
        try:
            formats.contents(path)
        except ValueError, OSError:
            return None
    return read_layers


def read_layers(path: str | list[str]) -> list[LayerData]:
    """Return a layer for each channel of each image in a file. Only the default image is visible."""
    file_name = Path(path if isinstance(path, str) else path[0]).name
    stem = file_name[: len(file_name) - len(formats.get_image_suffix(file_name))]
    images = [image for image in formats.contents(path) if image.role == "image"]
    default_stack = lowlight.read(path)
    notes: list[str] = []
    layers: list[LayerData] = []
    for image in images[:_MAX_IMAGE_COUNT]:
        name = f"{stem} {image.name or image.index}" if len(images) > 1 else stem
        try:
            stack = lowlight.read(path, image.index)
            stored_levels = formats.read_levels(path, image.index) if image.levels > 1 else ()
            image_layers = create_channel_layers(stack, name, stored_levels)
        except ValueError as error:  # The other images of the file may be intact.
            notes.append(f"{name} was skipped: {error}.")
            continue
        with suppress(ValueError):  # Raised if the image has no variance.
            metadata = drop_display_ranges(stack.metadata)
            variance = replace(stack, data=formats.read_variance(path, image.index), metadata=metadata)
            image_layers += _hide_layers(create_channel_layers(variance, f"{name} variance"))
        if compute_array_token(stack.data) == compute_array_token(default_stack.data):
            layers = image_layers + layers  # napari fits its view to the first layer.
        else:
            layers += _hide_layers(image_layers)
    if not layers or not layers[0][1].get("visible", True):
        layers = create_channel_layers(default_stack, stem) + layers
    if len(images) > 1:
        subject = f"The first {_MAX_IMAGE_COUNT}" if len(images) > _MAX_IMAGE_COUNT else "All"
        notes.append(
            f"{file_name} contains {len(images)} images. {subject} are in the layer list, and one is visible."
        )
    else:
        notes += default_stack.metadata["notes"]
    if notes:
        show_info(" ".join(notes))
    return layers


def _hide_layers(layers: list[LayerData]) -> list[LayerData]:
    return [(data, properties | {"visible": False}, layer_type) for data, properties, layer_type in layers]


def write_layers(path: str, layers: Sequence[LayerData]) -> list[str]:
    """Write one layer, or several with the same shape as the channels of one image."""
    stacks = [
        convert_layer_to_stack(SimpleNamespace(data=data, ndim=len(properties["scale"]), **properties))
        for data, properties, _ in layers
    ]
    stack = stacks[0]
    if len(stacks) > 1:
        names = [properties["name"] for _, properties, _ in layers]
        stack = merge_channels(stacks, names, get_channel_dim(layers[0][1]["metadata"], stack.axes))
    lowlight.write(path, stack, overwrite=True)  # napari's dialog has confirmed overwriting.
    return [path]
