"""Convert a Stack to napari layer data: calibrated, positioned, and with one coloured layer per channel."""

from collections.abc import Sequence

import numpy as np
from napari import current_viewer

from lowlight.core.dask_source import get_array_source, is_dask_array
from lowlight.core.slices import get_centred_window
from lowlight.core.stack import Stack
from lowlight.core.types import Array, PixelArray
from lowlight.plugin.channels import create_channel_tags, select_channel_metadata
from lowlight.plugin.colours import DEFAULT_COLORMAPS, get_channel_entry, select_colormaps
from lowlight.plugin.contrast import compute_contrast_limits
from lowlight.plugin.geometry import LayerProperties, get_layer_geometry
from lowlight.plugin.layers import AXES_KEY, CHANNEL_KEY, unwrap_proxy
from lowlight.plugin.pyramid import build_pyramid
from lowlight.plugin.viewport import get_layer_controller

type LayerData = tuple[PixelArray | list[PixelArray], LayerProperties, str]

# The side of the central window from which the contrast limits of a lazy image are computed.
_CONTRAST_WINDOW_SIDE = 2048
# A file's display range is ignored if the pixels span less of it than this, as the image would be blank.
# Acquisition programs often store the range of the dtype.
_MIN_DISPLAYED_FRACTION = 0.1


def create_channel_layers(
    stack: Stack, name: str, stored_levels: Sequence[PixelArray] = ()
) -> list[LayerData]:
    """Return one layer per channel of `stack`. `stored_levels` is the file's own pyramid, finest first."""
    if (viewer := current_viewer()) is not None:
        get_layer_controller(unwrap_proxy(viewer))
    channel_dim, levels = stack.axes.find("C"), build_pyramid(stack, stored_levels)
    channel_count = stack.data.shape[channel_dim]
    if channel_dim < 0 or channel_count > len(DEFAULT_COLORMAPS):
        return [_create_layer(stack, name, levels)]
    layers, colormaps = [], select_colormaps(stack.metadata, channel_count)
    leading_axes = [axis for axis in stack.axes if axis not in "YXS"]
    for channel, tag in enumerate(create_channel_tags(name, channel_count, leading_axes.index("C"))):
        channel_levels = [level[(slice(None),) * channel_dim + (channel,)] for level in levels]
        channel_stack = _create_channel_stack(stack, channel, channel_levels[0])
        data, properties, layer_type = _create_layer(channel_stack, name, channel_levels)
        if channel_count > 1:
            properties["metadata"][CHANNEL_KEY] = tag
            properties |= {
                "name": f"{name} {channel_stack.metadata['channel_names'][0]}",
                "blending": "additive",
            }
            if not properties["rgb"]:
                properties["colormap"] = colormaps[channel]
        layers.append((data, properties, layer_type))
    return layers


def _create_channel_stack(stack: Stack, channel: int, pixels: PixelArray) -> Stack:
    """Return `pixels`, one channel of `stack`, with that channel's calibration and metadata."""
    dims = [dim for dim, axis in enumerate(stack.axes) if axis != "C"]
    return Stack(
        pixels,
        stack.axes.replace("C", ""),
        [stack.scale[dim] for dim in dims],
        [stack.units[dim] for dim in dims],
        select_channel_metadata(stack.metadata, channel),
    )


def _create_layer(stack: Stack, name: str, levels: Sequence[PixelArray]) -> LayerData:
    """Return one layer, transposed so that the plane is last, as napari requires."""
    is_rgb = "S" in stack.axes and stack.data.shape[stack.axes.index("S")] in (3, 4)
    trailing_axes = "YXS" if is_rgb else "YX"
    axes = "".join(axis for axis in stack.axes if axis not in trailing_axes) + trailing_axes
    order = [stack.axes.index(axis) for axis in axes]
    levels = [level if axes == stack.axes else level.transpose(order) for level in levels]
    is_8_bit_rgb = is_rgb and levels[0].dtype == np.uint8
    properties: LayerProperties = {
        "name": name,
        "rgb": is_rgb,
        "multiscale": len(levels) > 1,
        "contrast_limits": (0, 255) if is_8_bit_rgb else _select_contrast_limits(stack, levels[0], axes),
        "metadata": {**stack.metadata, AXES_KEY: axes},
        **get_layer_geometry(stack, axes[:-1] if is_rgb else axes),
    }
    if not is_rgb and "C" not in axes:
        properties["colormap"] = select_colormaps(stack.metadata, 1)[0]
    return list(levels) if len(levels) > 1 else levels[0], properties, "image"


def _select_contrast_limits(stack: Stack, data: PixelArray, axes: str) -> tuple[float, float]:
    """Return the file's display range, unless it has none that shows the pixels."""
    lower, upper = compute_contrast_limits(read_contrast_sample(data, axes))
    match get_channel_entry(stack.metadata.get("display_ranges"), 0):
        case [float() | int() as start, float() | int() as stop] if "C" not in axes and start < stop:
            if min(upper, stop) - max(lower, start) >= _MIN_DISPLAYED_FRACTION * (stop - start):
                return start, stop
    return lower, upper


def read_contrast_sample(data: PixelArray, axes: str) -> Array:
    """Return all of an in-memory image, or the centre of a lazy one."""
    if not is_dask_array(data):
        return np.asarray(data)
    window = get_centred_window(data.shape, [_CONTRAST_WINDOW_SIDE if axis in "YXS" else 1 for axis in axes])
    return get_array_source(data)[window]
