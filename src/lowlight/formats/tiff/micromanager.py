"""Micro-Manager's image stacks and NDTiff. Each stage position is one image."""

from contextlib import suppress
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

from tifffile import TiffFile, TiffPage, TiffPageSeries

from lowlight.formats.acquisition import Channel, build_metadata
from lowlight.formats.ome_xml.parser import parse_steps
from lowlight.formats.tiff.pages import AnyPage
from lowlight.formats.tiff.series_metadata import (
    DescribedSeries,
    get_axis_size,
    get_page_indices,
    regroup_pages,
)
from lowlight.formats.units import AxisStep, parse_float, parse_signed_step, parse_step

_POSITION_AXIS = "R"


def describe_positions(tiff: TiffFile, series: TiffPageSeries) -> list[DescribedSeries]:
    if _POSITION_AXIS not in series.axes:
        return [_describe_position(tiff, series)]
    page_indices, axes = get_page_indices(series)
    images, position_count = [], get_axis_size(series, _POSITION_AXIS)
    for index in range(position_count):
        indices = page_indices.take(index, axes.index(_POSITION_AXIS))
        if any(series[page_index] is not None for page_index in indices.ravel().tolist()):
            pages = regroup_pages(series, indices, axes.replace(_POSITION_AXIS, ""), f"Pos{index}")
            images.append(_describe_position(tiff, pages))
    if len(images) < position_count:
        note = f"Only {len(images)} of {position_count} positions were acquired, or have their files."
        images = [replace(image, notes=(note,)) for image in images]
    return images


def complete_calibration(tiff: TiffFile, image: DescribedSeries) -> DescribedSeries:
    """Add the steps that Micro-Manager states elsewhere than in the metadata that `image` was read from."""
    steps = _parse_steps(tiff, image.series, _read_plane_fields(image.series.keyframe))
    return replace(image, steps=image.steps | {axis: step for axis, step in steps.items() if step})


def _get_summary(tiff: TiffFile) -> dict[str, Any]:
    return dict((tiff.micromanager_metadata or {}).get("Summary") or {})


def _read_plane_fields(page: AnyPage | None) -> dict[str, Any]:
    """Return the JSON of `page`. tifffile has closed the other files of a set, so the file is reopened."""
    if page is None or not page.offset:
        return {}
    with TiffFile(page.parent.filehandle.path) as tiff:
        tiff.filehandle.seek(page.offset)
        fields = TiffPage(tiff, index=0).tags.valueof("MicroManagerMetadata")
    return fields if isinstance(fields, dict) else {}


def _describe_position(tiff: TiffFile, series: TiffPageSeries) -> DescribedSeries:
    summary, plane = _get_summary(tiff), _read_plane_fields(next(filter(None, series), None))
    series.name = str(plane.get("PositionName") or series.name) if series.name else ""
    count = get_axis_size(series, "C")
    names, colours, minima, maxima = (
        values if isinstance(values := summary.get(key), list) and len(values) == count else [None] * count
        for key in ("ChNames", "ChColors", "ChContrastMin", "ChContrastMax")
    )
    channels = [
        Channel(
            name=name,
            colour=f"{argb & 0xFFFFFF:06X}" if isinstance(argb, int) else None,
            display_range=limits,
        )
        for name, argb, *limits in zip(names, colours, minima, maxima, strict=True)
    ]
    position = {
        axis: plane.get(f"{axis}PositionUm", plane.get(f"{axis}Position_um_Intended")) for axis in "ZYX"
    }
    metadata = build_metadata("Micro-Manager's metadata", channels, position=position)
    return DescribedSeries(series, metadata, _parse_steps(tiff, series, plane))


def _parse_steps(tiff: TiffFile, series: TiffPageSeries, plane: dict[str, Any]) -> dict[str, AxisStep | None]:
    summary = _get_summary(tiff)
    pixel_size = parse_step(summary.get("PixelSize_um"), "um") or parse_step(plane.get("PixelSizeUm"), "um")
    steps = {"X": pixel_size, "Y": pixel_size, "Z": parse_signed_step(summary.get("z-step_um"), "um")}
    steps["T"] = parse_step(summary.get("Interval_ms"), "ms") or _measure_interval(series, plane)
    if any(axis in series.axes and not step for axis, step in steps.items()) and tiff.is_ome:
        with suppress(ElementTree.ParseError):
            if (image := ElementTree.fromstring(tiff.ome_metadata or "").find("{*}Image")) is not None:
                steps = {axis: steps[axis] or step for axis, step in parse_steps(image).items()} or steps
    return steps


def _measure_interval(series: TiffPageSeries, first_plane: dict[str, Any]) -> AxisStep | None:
    """Return the mean interval of an acquisition that ran as fast as possible, whose Interval_ms is 0."""
    start = parse_float(first_plane.get("ElapsedTime-ms"))
    if "T" not in series.axes or start is None or series.kind not in ("mmstack", "ndtiff"):
        return None
    page_indices, axes = get_page_indices(series)
    first_indices = page_indices.swapaxes(0, axes.index("T")).reshape(get_axis_size(series, "T"), -1)[:, 0]
    pages = [page for index in first_indices.tolist() if (page := series[index]) is not None and page.offset]
    end = parse_float(_read_plane_fields(pages[-1]).get("ElapsedTime-ms")) if len(pages) > 1 else None
    return None if end is None else parse_step((end - start) / (len(pages) - 1), "ms")
