"""The OME-Zarr 0.5 attributes of an output."""

import numpy as np
from zarr.types import JSON

from lowlight.core.slices import make_window
from lowlight.core.types import ArraySource
from lowlight.formats.acquisition import INVERTED_GREY_LUT, parse_display_range
from lowlight.formats.axis_mapping import AxisMapping
from lowlight.formats.write_request import WriteRequest

# For each stored axis: its OME type, its unit in a Stack, and OME's name for that unit.
_AXIS_TYPES = {
    "T": ("time", "s", "second"),
    "C": ("channel", "", ""),
    **dict.fromkeys("ZYX", ("space", "um", "micrometer")),
}
_CHANNEL_COLOURS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")


def build_ome_attributes(
    request: WriteRequest, mapping: AxisMapping, level_count: int, coarsest_level: ArraySource
) -> dict[str, JSON]:
    """Return the ``ome`` attribute. Display ranges are measured on `coarsest_level`."""
    axes, scale, origin = [], [], []
    for stored_axis, group in mapping.groups.items():
        axis_type, unit, ome_unit = _AXIS_TYPES[stored_axis]
        step = request.get_step(stored_axis, unit) if group == stored_axis else None
        axes.append({"name": stored_axis.lower(), "type": axis_type} | ({"unit": ome_unit} if step else {}))
        scale.append(step or 1.0)
        # A coordinate in a unit that this format lacks, such as arcseconds, is only in the embedded JSON.
        has_origin = group == stored_axis and (step or not request.stack.step(group))
        origin.append(request.position.get(stored_axis, 0.0) if has_origin else 0.0)
    multiscale: JSON = {
        "name": request.name or "image",
        "axes": axes,
        "datasets": [_build_dataset(level, scale, origin) for level in range(level_count)],
        "type": "mean",
        "metadata": {"description": "The mean of 2 x 2 pixels of the previous level."},
    }
    attributes: dict[str, JSON] = {"version": "0.5", "multiscales": [multiscale]}
    if channels := _build_omero_channels(request, mapping, coarsest_level):
        attributes["omero"] = {"channels": channels}
    return attributes


def _build_dataset(level: int, scale: list[float], origin: list[float]) -> JSON:
    level_scale = [*scale[:-2], *(step * 2**level for step in scale[-2:])]
    # Coordinates refer to pixel centres.
    translation = [
        start + (level_step - step) / 2
        for start, level_step, step in zip(origin, level_scale, scale, strict=True)
    ]
    transforms: list[JSON] = [
        {"type": "scale", "scale": level_scale},
        {"type": "translation", "translation": translation},
    ]
    return {"path": str(level), "coordinateTransformations": transforms}


def _build_omero_channels(request: WriteRequest, mapping: AxisMapping, level: ArraySource) -> list[JSON]:
    """Return the channels if any has metadata. The format requires a colour and a display range for each."""
    channel_count = mapping.get_stored_size("C")
    stated_channels = request.get_channels(channel_count)
    if not any(
        item.name or item.colour or item.display_range or item.lut is not None for item in stated_channels
    ):
        return []
    channels: list[JSON] = []
    for index, channel in enumerate(stated_channels):
        sizes = zip(mapping.groups, level.shape[:-2], strict=False)
        starts = [index if stored_axis == "C" else size // 2 for stored_axis, size in sizes]
        plane = level[make_window((*starts, 0, 0), (*(1 for _ in starts), *level.shape[-2:]))]
        values = plane[np.isfinite(plane)]
        minimum, maximum = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
        start, end = parse_display_range(channel.display_range) or (minimum, maximum)
        window = {"min": min(minimum, start), "max": max(maximum, end), "start": start, "end": end}
        default_colour = _CHANNEL_COLOURS[index % len(_CHANNEL_COLOURS)] if channel_count > 1 else "FFFFFF"
        is_inverted = channel.lut is not None and channel.lut.tobytes().hex() == INVERTED_GREY_LUT
        colour = "FFFFFF" if is_inverted else channel.colour or default_colour
        channels.append(
            {
                "label": str(channel.name),
                "color": colour,
                "window": window,
                "active": True,
                "inverted": is_inverted,
            }
        )
    return channels
