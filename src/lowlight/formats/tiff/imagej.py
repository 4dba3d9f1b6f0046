"""ImageJ's TIFF: its description, its metadata tags and its calibration functions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile
from tifffile import TiffFile, TiffPageSeries

from lowlight.core.types import Array
from lowlight.formats.acquisition import INVERTED_GREY_LUT, Channel, build_metadata, create_ramp
from lowlight.formats.axis_mapping import AxisMapping
from lowlight.formats.embedded_metadata import encode_embedded_metadata
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.raw import RawSource
from lowlight.formats.tiff.series_metadata import (
    RESOLUTION_UNITS,
    DescribedSeries,
    get_axis_size,
    parse_page_lut,
    parse_resolution,
)
from lowlight.formats.units import parse_float, parse_signed_step, parse_step
from lowlight.formats.views import LookupSource
from lowlight.formats.write_request import WriteRequest

# The start of the line of ImageJ's "Info" that holds the embedded JSON.
_INFO_PREFIX = "Lowlight = "
_PAGE_DTYPES = ("uint8", "uint16", "int16", "uint32", "int32", "float32")
# ImageJ cannot open other dtypes. Their pages hold float32, and this key of the description locates the exact
# pixels at the end of the file. ImageJ omits the key and those pixels when it saves the image.
_EXACT_PIXELS_KEY = "exactpixels"
_COLOUR_MAP_TAG = 320
_SIGNED_OFFSET = 32768
_STRAIGHT_LINE = 0
# By ImageJ's number of each function: its value at x, for the coefficients c.
_CALIBRATION_FUNCTIONS: dict[object, Callable[[Array, list[float]], Array]] = {
    **dict.fromkeys(range(4), lambda x, c: np.polyval(c[::-1], x)),
    4: lambda x, c: c[0] * np.exp(c[1] * x),
    5: lambda x, c: np.where(x == 0, 0, c[0] * x ** c[1]),
    6: lambda x, c: c[0] * np.log(c[1] * x),
    7: lambda x, c: c[3] + (c[0] - c[3]) / (1 + (x / c[2]) ** c[1]),
    8: lambda x, c: np.where(x > c[0], c[1] * (x - c[0]) ** c[2] * np.exp((c[0] - x) / c[3]), 0),
    9: lambda x, c: c[0] + c[1] * np.log(x - c[2]),
    10: lambda x, c: np.where((x > c[0]) & (x < c[3]), c[2] * ((x - c[0]) / (c[3] - x)) ** (1 / c[1]), 0),
    11: lambda x, c: c[0] * np.exp(-c[1] * x) + c[2],
    12: lambda x, c: c[0] + (c[1] - c[0]) * np.exp(-((x - c[2]) ** 2) / (2 * c[3] ** 2)),
    13: lambda x, c: c[0] * (1 - np.exp(-c[1] * x)) + c[2],
    21: lambda x, c: np.log10(255 / np.maximum(x, 0.5)),  # uncalibrated optical density
}


def describe_series(tiff: TiffFile, series: TiffPageSeries) -> DescribedSeries:
    fields, page = tiff.imagej_metadata or {}, series.keyframe
    unit = fields.get("unit") or RESOLUTION_UNITS.get(page.resolutionunit)
    steps = parse_resolution(page, unit, fields.get("yunit", unit))
    if unit not in ("inch", "cm") or steps["X"]:
        # ImageJ omits a spacing of 1. Lowlight omits only an unknown one.
        spacing = fields.get("spacing", None if page.software.startswith("Lowlight") else 1)
        steps["Z"] = parse_signed_step(spacing, fields.get("zunit", fields.get("unit")))
    steps["T"] = parse_step(fields.get("finterval"), fields.get("tunit", "s"))
    # The origin is the pixel whose coordinate is 0.
    position = {
        axis: -origin * (step.size if (step := steps.get(axis)) else 1)
        for axis in "ZYX"
        if (origin := parse_float(fields.get(f"{axis.lower()}origin")))
    }
    axes_source = "ImageJ's metadata"
    if "Z" in series.axes and "T" not in series.axes and "spacing" not in fields:
        axes_source += ", which labels any stack Z unless it was set to T"
    info_lines = str(fields.get("Info", "")).splitlines()
    embedded_json = next(
        (line.removeprefix(_INFO_PREFIX) for line in info_lines if line.startswith(_INFO_PREFIX)), None
    )
    metadata = build_metadata(axes_source, _parse_channels(fields, series), position=position)
    return DescribedSeries(series, metadata, steps, embedded_json=embedded_json)


def _parse_channels(fields: Mapping[str, Any], series: TiffPageSeries) -> list[Channel]:
    count, labels = get_axis_size(series, "C"), fields.get("Labels")
    has_names = (
        isinstance(labels, list) and count > 1 and labels == labels[:count] * (len(labels) // count) != []
    )
    luts, ranges = fields.get("LUTs", []), fields.get("Ranges", ())
    luts = luts if isinstance(luts, list) else [luts]
    if len(luts) != count:
        luts = [parse_page_lut(series.keyframe)] * count
    if len(ranges) != 2 * count:
        ranges = (fields.get("min"), fields.get("max")) * count
    if series.dtype == np.int16:  # ImageJ's display range refers to its unsigned copy of the pixels
        ranges = [None if limit is None else limit - _SIGNED_OFFSET for limit in map(parse_float, ranges)]
    return [
        Channel(
            name=str(fields["Labels"][index]).partition("\n")[0] if has_names else None,
            lut=luts[index],
            display_range=ranges[2 * index : 2 * index + 2],
        )
        for index in range(count)
    ]


def apply_pixel_values(entry: ImageEntry, fields: Mapping[str, Any]) -> ImageEntry:
    """Return `entry` with its exact pixels, or with the values of its calibration function."""
    if _EXACT_PIXELS_KEY in fields and entry.source.dtype == np.float32:
        dtype_name, _, offset = str(fields[_EXACT_PIXELS_KEY]).partition("@")
        if dtype_name in ("int8", "float64"):
            dtype = np.dtype(dtype_name).newbyteorder("<")
            source = RawSource(entry.files[0], int(offset), entry.source.shape, dtype)
            source.check_file_size()
            return replace(entry, levels=[source])
    function = _CALIBRATION_FUNCTIONS.get(fields.get("cf"))
    if function is None or entry.source.dtype not in (np.uint8, np.uint16) or "S" in entry.axes:
        return entry
    coefficients = [float(fields[key]) for index in range(5) if (key := f"c{index}") in fields]
    if not coefficients and fields["cf"] != 21:
        return entry
    stored_values, notes = np.arange(np.iinfo(entry.source.dtype).max + 1.0), entry.notes
    with np.errstate(all="ignore"):
        table = function(stored_values, coefficients).astype(np.float32)
    if (fields["cf"], coefficients, len(table)) == (_STRAIGHT_LINE, [-_SIGNED_OFFSET, 1], 2 * _SIGNED_OFFSET):
        table = table.astype(np.int16)
    elif fields["cf"] != _STRAIGHT_LINE:
        notes += ("ImageJ's nonlinear calibration function was applied, which distorts the noise.",)
    metadata = entry.metadata.copy()
    if "display_ranges" in metadata:
        metadata["display_ranges"] = [
            limits and sorted(np.interp(limits, stored_values, table).tolist())
            for limits in metadata["display_ranges"]
        ]
    return replace(
        entry, levels=[LookupSource(level, table) for level in entry.levels], metadata=metadata, notes=notes
    )


def get_page_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which ImageJ can open pixels of `dtype`."""
    return dtype if dtype.name in _PAGE_DTYPES else np.dtype("<f4")


def add_exact_pixels(description: str, dtype: np.dtype, offset: int) -> str:
    """Return `description` with the location of the exact pixels. Its length does not depend on `offset`."""
    return f"{description}{_EXACT_PIXELS_KEY}={dtype.name}@{offset:020}\n"


def build_description(request: WriteRequest, mapping: AxisMapping) -> str:
    steps = {axis: request.get_step(axis, "um") for axis in "ZYX"}
    if not (steps["X"] and steps["Y"]):
        steps |= {"X": None, "Y": None}
    channels = request.get_channels(mapping.get_stored_size("C"))
    fields: dict[str, object] = {
        # "unit" applies to all three axes unless "zunit" is given.
        "unit": "um" if steps["X"] else None,
        "zunit": None if bool(steps["Z"]) == bool(steps["X"]) else "um" if steps["Z"] else "pixel",
        "spacing": steps["Z"],
        "finterval": request.get_step("T", "s"),
        "mode": "composite" if len(channels) > 1 and any(channel.colour for channel in channels) else None,
    }
    for axis, coordinate in request.position.items():
        if axis in steps and coordinate:
            fields[f"{axis.lower()}origin"] = -coordinate / (steps[axis] or 1)
    if ranges := _get_ranges(request, channels):
        fields |= {"min": ranges[0], "max": ranges[1]}
    options: dict[str, Any] = {key: value for key, value in fields.items() if value is not None}
    return tifffile.imagej_description(mapping.stored_shape, axes="".join(mapping.groups), **options)


def build_tags(request: WriteRequest, mapping: AxisMapping) -> list[tuple[object, ...]]:
    """Return the tags with the embedded JSON and each channel's name, lookup table and display range."""
    channels = request.get_channels(mapping.get_stored_size("C"))
    fields: dict[str, object] = {"Info": _INFO_PREFIX + encode_embedded_metadata(request.stack, mapping)}
    if any(names := [channel.name for channel in channels]):
        fields["Labels"] = names * math.prod(map(mapping.get_stored_size, "TZ"))
    if len(channels) > 1 and (ranges := _get_ranges(request, channels)):
        fields["Ranges"] = ranges
    tags: list[tuple[object, ...]] = []
    if "S" not in mapping.groups and any(channel.colour or channel.lut is not None for channel in channels):
        luts = [create_ramp(item.colour or "FFFFFF") if item.lut is None else item.lut for item in channels]
        if len(luts) > 1:
            fields["LUTs"] = luts
        elif luts[0].tobytes().hex() != INVERTED_GREY_LUT:  # which MinIsWhite already states
            tags.append((_COLOUR_MAP_TAG, "H", 768, (luts[0].astype(np.uint16) << 8).ravel().tolist(), True))
    return [*tags, *tifffile.imagej_metadata_tag(fields, "<")]


def _get_ranges(request: WriteRequest, channels: list[Channel]) -> list[float]:
    """Return the minimum and maximum of each channel in turn; empty unless every channel has them."""
    offset = _SIGNED_OFFSET if request.dtype == np.int16 else 0
    limits = [parse_float(limit) or 0 for channel in channels for limit in channel.display_range or ()]
    return [limit + offset for limit in limits] if len(limits) == 2 * len(channels) else []
