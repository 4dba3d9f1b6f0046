"""The images of an open TIFF with their metadata, for each dialect."""

import math
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile, TiffPageSeries

from lowlight.formats.acquisition import Channel, Objective, build_metadata, format_colour
from lowlight.formats.limits import validate_declared_shape, validate_plane_count
from lowlight.formats.ome_xml import parser
from lowlight.formats.tiff import imagej, metamorph, micromanager
from lowlight.formats.tiff.series_metadata import (
    RESOLUTION_UNITS,
    UNNAMED_AXIS_SOURCE,
    DescribedSeries,
    get_axis_size,
    get_page_indices,
    parse_page_lut,
    parse_resolution,
    regroup_pages,
)
from lowlight.formats.units import parse_coordinate, parse_positive_float, parse_step

BASELINE_KINDS = ("generic", "uniform")
INDEXED_KINDS = ("mmstack", "ndtiff")
"""These kinds of series have their own page index, so their chain of IFDs may end anywhere."""


def validate_declared_sizes(tiff: TiffFile, path: Path) -> None:
    """Raise for sizes beyond the limits, before tifffile allocates a list entry for each declared plane."""
    validate_declared_shape(path, tiff.pages.first.shape)
    if tiff.is_mmstack:
        summary = (tiff.micromanager_metadata or {}).get("Summary") or {}
        counts = [summary.get(key) for key in ("Channels", "Slices", "Positions", "Frames")]
        validate_plane_count(path, math.prod(int(parse_positive_float(count) or 1) for count in counts))
    elif tiff.is_ome:
        parser.validate_sizes(ElementTree.fromstring(tiff.ome_metadata or ""), path)
    elif tiff.is_imagej:
        fields = tiff.imagej_metadata or {}
        sizes = [int(parse_positive_float(fields.get(key)) or 1) for key in ("frames", "slices", "channels")]
        validate_plane_count(
            path, max(math.prod(sizes), int(parse_positive_float(fields.get("images")) or 1))
        )


def describe_images(tiff: TiffFile, all_series: list[TiffPageSeries]) -> list[DescribedSeries]:
    """Return the images that tifffile's `all_series` hold."""
    if not all_series:
        return []
    if all_series[0].kind in INDEXED_KINDS:
        return [image for series in all_series for image in micromanager.describe_positions(tiff, series)]
    if all_series[0].kind == "lsm":
        return [image for series in all_series for image in _describe_lsm_positions(tiff, series)]
    if all_series[0].kind == "ome":
        images = _describe_ome_images(tiff, all_series)
    else:
        images = [_describe_series(tiff, series) for series in _join_appended_frames(tiff, all_series)]
    if tiff.is_micromanager:
        return [micromanager.complete_calibration(tiff, image) for image in images]
    return images


def _describe_series(tiff: TiffFile, series: TiffPageSeries) -> DescribedSeries:
    if series.kind == "imagej" or (series.kind == "appended" and tiff.is_imagej):
        return imagej.describe_series(tiff, series)
    if series.kind == "stk":
        return metamorph.describe_stk_series(tiff, series)
    if series.keyframe.description.startswith("<MetaData>") and series.kind in BASELINE_KINDS:
        return metamorph.describe_metaseries(series)
    page = series.keyframe
    unit = RESOLUTION_UNITS.get(page.resolutionunit)
    steps = parse_resolution(page, unit, unit)
    if series.kind not in (*BASELINE_KINDS, "shaped", "appended"):  # such as FluoView or a slide scanner
        for axis, size in series.coord_scales.items():
            steps[axis] = parse_step(size, series.coord_units.get(axis)) or steps.get(axis)
    position = {}
    for axis in "YX":
        if steps[axis] and isinstance(ratio := page.tags.valueof(f"{axis}Position"), tuple) and ratio[1]:
            position[axis] = parse_coordinate(ratio[0] / ratio[1], unit)
    axes_source = UNNAMED_AXIS_SOURCE if set(series.axes) & set("IQ") else "the TIFF's tags"
    channels = [Channel(lut=parse_page_lut(page))] * get_axis_size(series, "C")
    return DescribedSeries(series, build_metadata(axes_source, channels, position=position), steps)


def _join_appended_frames(tiff: TiffFile, all_series: list[TiffPageSeries]) -> list[TiffPageSeries]:
    """Join each run of equal, unnamed frames. The description of an appended frame covers only itself."""
    first = all_series[0]
    if (
        first.kind == "imagej"
        and len(all_series) == 1
        and len(first) < len(tiff.pages)
        and not first.is_truncated
    ):
        pages = [page.aspage() for page in tiff.pages]
        if not len(pages) % len(first) and all(page.shape == first.keyframe.shape for page in pages):
            shape, axes = (len(pages) // len(first), *first.shape), "I" + first.axes
            return [TiffPageSeries(pages, shape, first.dtype, axes, kind="appended")]

    def get_frame_key(series: TiffPageSeries) -> object:
        is_frame = series.kind == "shaped" and not series.name and len(series.levels) == 1
        is_frame &= series.shape == series.keyframe.shape or series.axes == "CYX"
        return (
            (series.shape, series.dtype, series.axes) if is_frame and not series.is_truncated else id(series)
        )

    joined_series = []
    for _, group in groupby(all_series, get_frame_key):
        series, *others = frames = list(group)
        if others:
            frame_pages = [page for frame in frames for page in frame]
            shape = (len(frames), *series.shape)
            series = TiffPageSeries(frame_pages, shape, series.dtype, "I" + series.axes, kind="appended")
        joined_series.append(series)
    return joined_series


def _describe_ome_images(tiff: TiffFile, all_series: list[TiffPageSeries]) -> list[DescribedSeries]:
    document = parser.OmeDocument(ElementTree.fromstring(tiff.ome_metadata or ""))
    elements = document.images
    if len(elements) != len(all_series):  # tifffile skips an image that has no planes
        elements_by_name = {element.get("Name"): element for element in elements}
        elements = [elements_by_name.get(series.name, elements[0]) for series in all_series]
    images = []
    for series, element in zip(all_series, elements, strict=True):
        channels = [Channel(lut=parse_page_lut(series.keyframe))] * get_axis_size(series, "C")
        metadata = build_metadata("", channels) | document.parse_metadata(element)
        steps, embedded_json = parser.parse_steps(element), document.find_embedded_json(element)
        images.append(DescribedSeries(series, metadata, steps, embedded_json=embedded_json))
    return images


def _describe_lsm_positions(tiff: TiffFile, series: TiffPageSeries) -> list[DescribedSeries]:
    """Return one image per position (P) and mosaic tile (M)."""
    fields = tiff.lsm_metadata or {}
    steps = {axis: parse_step(fields.get(f"VoxelSize{axis}"), "m") for axis in "XYZ"}
    steps["T"] = parse_step(fields.get("TimeIntervall"), "s")
    count, display = get_axis_size(series, "C"), fields.get("ChannelColors") or {}
    names, colours = (
        values if len(values := display.get(key, ())) == count else [None] * count
        for key in ("ColorNames", "Colors")
    )
    channels = [
        Channel(name=name, colour=colour and format_colour(colour), mode="LaserScanningConfocalMicroscopy")
        for name, colour in zip(names, colours, strict=True)
    ]
    objective = Objective(name=(fields.get("ScanInformation") or {}).get("Objective"))

    def describe_position(indices: dict[str, int]) -> DescribedSeries:
        metres = np.array([fields.get(f"Origin{axis}", 0) for axis in "XYZ"], float)
        for axis, key in (("P", "Positions"), ("M", "TilePositions")):
            if (offsets := fields.get(key)) is not None and len(offsets) > indices.get(axis, 0):
                metres += offsets[indices.get(axis, 0)]
        position = dict(zip("XYZ", 1e6 * metres, strict=True)) if metres.any() else None
        return DescribedSeries(
            series, build_metadata("the LSM metadata", channels, objective, position), steps
        )

    split_axes = "".join(axis for axis in series.axes[:2] if axis in "MP")
    if not split_axes or not series.axes.startswith(split_axes):
        return [describe_position({})]
    page_indices, axes = get_page_indices(series)
    images = []
    for index in np.ndindex(series.shape[: len(split_axes)]):
        indices = dict(zip(split_axes, index, strict=True))
        name = " ".join(f"{axis}{number}" for axis, number in indices.items())
        pages = regroup_pages(series, page_indices[index], axes[len(split_axes) :], name)
        images.append(replace(describe_position(indices), series=pages))
    return images
