"""MetaMorph: STK files, MetaSeries TIFF, and the ``.nd`` file that describes a set of either."""

import csv
import re
from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import TiffFile, TiffPageSeries
from tifffile.tifffile import metaseries_description_metadata

from lowlight.core.metadata import Metadata
from lowlight.formats.acquisition import Channel, Objective, build_metadata
from lowlight.formats.axis_mapping import AxisMappedSource, AxisMapping
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.input_file import InputFile, create_truncation_error
from lowlight.formats.limits import validate_plane_count
from lowlight.formats.series import SeriesSource, open_file
from lowlight.formats.tiff.series_metadata import UNNAMED_AXIS_SOURCE, DescribedSeries, regroup_pages
from lowlight.formats.units import parse_float, parse_signed_step, parse_step
from lowlight.formats.views import select_image

_AXES_SOURCE = "MetaMorph's metadata"
# The axes of a MetaSeries file are inferred from this many pages: more than the planes of one time point.
_MAX_INSPECTED_PAGES = 512
# A smaller change of focus between pages, in µm, is drift of the encoder and not a Z step.
_MIN_Z_STEP = 0.02


def describe_stk_series(tiff: TiffFile, series: TiffPageSeries) -> DescribedSeries:
    fields = tiff.stk_metadata or {}
    unit = fields.get("CalibrationUnits") if fields.get("SpatialCalibration", 1) else None
    steps = {axis: parse_step(fields.get(f"{axis}Calibration"), unit) for axis in "XY"}
    steps["Z"] = parse_signed_step(np.median(fields.get("ZDistance", 0)), "um")
    times = fields.get("DatetimeCreated")
    if times is not None and len(times) > 1:
        steps["T"] = parse_step(np.diff(times).mean() / np.timedelta64(1, "s"), "s")
    position = dict(zip("XY", np.ravel(fields.get("StagePosition", ()))[:2].tolist(), strict=False))
    if np.any(fields.get("AbsoluteZValid", 0)):
        position["Z"] = np.ravel(fields.get("AbsoluteZ", np.nan))[0]
    channel = Channel(emission_nm=np.ravel(fields.get("Wavelengths", 0))[0])
    axes_source = UNNAMED_AXIS_SOURCE if "I" in series.axes else _AXES_SOURCE
    return DescribedSeries(series, build_metadata(axes_source, [channel], position=position), steps)


def describe_metaseries(series: TiffPageSeries) -> DescribedSeries:
    """Each page states its illumination, focus and time, from which the axes follow."""
    pages = (series[index] for index in range(min(len(series), _MAX_INSPECTED_PAGES)))
    planes = [_parse_plane_info(page.aspage().description) for page in pages if page is not None]
    first = planes[0]
    is_calibrated = first.get("spatial-calibration-state", True)
    unit = first.get("spatial-calibration-units") if is_calibrated else None
    steps = {axis: parse_step(first.get(f"spatial-calibration-{axis.lower()}"), unit) for axis in "XY"}

    settings = [plane.get("_IllumSetting_") for plane in planes]
    channel_count = len(set(settings))
    if len(series) % channel_count or settings[channel_count:] != settings[: len(settings) - channel_count]:
        channel_count = 1
    depths = [parse_float(plane.get("z-position")) or 0 for plane in planes[::channel_count]]
    increments, frame_count = np.diff(depths), len(series) // channel_count
    slice_count = 1
    if increments.size and abs(increments[0]) >= _MIN_Z_STEP:
        is_regular = np.abs(increments - increments[0]) < abs(increments[0]) / 2
        run_length = frame_count if is_regular.all() else int(is_regular.argmin()) + 1
        # Each volume must restart at the first depth.
        if not frame_count % run_length and np.ptp(depths[::run_length]) < abs(increments[0]) / 2:
            slice_count = run_length
            steps["Z"] = parse_signed_step(increments[: run_length - 1].mean(), "um")
    times = [plane.get("acquisition-time-local") for plane in planes[:: channel_count * slice_count]]
    if len(times) > 1 and isinstance(times[0], datetime) and isinstance(times[-1], datetime):
        steps["T"] = parse_step((times[-1] - times[0]).total_seconds() / (len(times) - 1), "s")
    page_indices = np.arange(len(series)).reshape(-1, slice_count, channel_count)
    has_time = steps.get("T") or slice_count > 1 or len(page_indices) == 1
    metadata = build_metadata(
        _AXES_SOURCE if has_time else UNNAMED_AXIS_SOURCE,
        [
            Channel(name=plane.get("_IllumSetting_"), emission_nm=plane.get("wavelength"))
            for plane in planes[:channel_count]
        ],
        Objective(
            name=first.get("_MagSetting_"), na=first.get("_MagNA_"), immersion_index=first.get("_MagRI_")
        ),
        {
            "Z": first.get("z-position"),
            "Y": first.get("stage-position-y"),
            "X": first.get("stage-position-x"),
        },
    )
    return DescribedSeries(regroup_pages(series, page_indices, "TZC" if has_time else "IZC"), metadata, steps)


def _parse_plane_info(description: str) -> dict[str, Any]:
    if not description.startswith("<MetaData>"):
        return {}
    return dict(metaseries_description_metadata(description).get("PlaneInfo", {}))


def read_nd_entries(path: Path) -> list[ImageEntry]:
    """Return one image per stage position. Wavelengths with other planes or time points are separate."""
    rows = csv.reader(path.read_text("latin-1").splitlines(), skipinitialspace=True)
    fields = {row[0]: row[1].strip() for row in rows if len(row) > 1}
    stage_count, wave_count, time_count = (
        int(fields[count]) if fields.get(switch) == "TRUE" else 1
        for switch, count in (
            ("DoStage", "NStagePositions"),
            ("DoWave", "NWavelengths"),
            ("DoTimelapse", "NTimePoints"),
        )
    )
    validate_plane_count(path, stage_count * wave_count * time_count)
    name_pattern = re.compile(
        re.escape(path.stem) + r"(?:_w(\d).*?)?(?:_s(\d+))?(?:_t(\d+))?\.(?:tiff?|stk)", re.IGNORECASE
    )
    paths: defaultdict[tuple[int, int], dict[int, Path]] = defaultdict(dict)
    for file_path in path.parent.iterdir():
        if (match := name_pattern.fullmatch(file_path.name)) and "_thumb" not in file_path.name[
            len(path.stem) :
        ]:
            wave, stage, time = (int(number or 1) for number in match.groups())
            paths[stage, wave][time] = file_path
    entries = []
    for stage in range(1, stage_count + 1):
        groups: defaultdict[object, dict[int, ImageEntry]] = defaultdict(dict)
        for wave in range(1, wave_count + 1):
            if not (paths_by_time := paths[stage, wave]):
                raise create_truncation_error(path, f"wavelength {wave} of position {stage} has no files")
            entry = open_file(paths_by_time[min(paths_by_time)], single_file=True)[0]
            groups[entry.source.shape, entry.source.dtype, *sorted(paths_by_time)][wave] = entry
        for first_entries in groups.values():
            times = sorted(paths[stage, next(iter(first_entries))])
            if len(set(np.diff(times).tolist())) > 1:
                raise create_truncation_error(path, f"time points of position {stage} are missing")
            files = tuple(InputFile(paths[stage, wave][time]) for time in times for wave in first_entries)
            entry = _combine_files(fields, files, first_entries)
            notes = (
                (f"{len(times)} of {time_count} time points have files.",) if len(times) < time_count else ()
            )
            name = fields.get(f"Stage{stage}", "")
            entries.append(replace(entry, name=name, files=(*files, InputFile(path)), notes=notes))
    return entries


def _combine_files(
    fields: dict[str, str], files: tuple[InputFile, ...], first_entries: dict[int, ImageEntry]
) -> ImageEntry:
    """Return `files`, in the order time, wavelength, as one image. `first_entries` is by wavelength."""
    first = next(iter(first_entries.values()))
    file_axes, steps = first.axes, dict(first.steps)
    if file_axes[0] != "Y":
        has_depth = fields.get("DoZSeries") == "TRUE"
        file_axes = ("Z" if has_depth else "I") + file_axes[1:]
        steps["Z"] = parse_signed_step(fields.get("ZStepSize"), "um") or steps.get("Z")
    time_count = len(files) // len(first_entries)
    steps["T"] = None
    if (
        time_count > 1
        and (start := _read_time(files[0].path))
        and (end := _read_time(files[-len(first_entries)].path))
    ):
        steps["T"] = parse_step((end - start).total_seconds() / (time_count - 1), "s")
    groups = {"file": "TC"} | {axis: axis for axis in file_axes}
    mapping = AxisMapping("TC" + file_axes, (time_count, len(first_entries), *first.source.shape), groups)
    series_source = SeriesSource(files, 0, first.source.shape, first.source.dtype)
    source, axes = select_image(AxisMappedSource(series_source, mapping), mapping.axes)
    metadata = first.metadata | Metadata(axes_source=_AXES_SOURCE)
    metadata["channel_names"] = [fields.get(f"WaveName{wave}", "") for wave in first_entries]
    emissions = [
        entry.metadata.get("optics", {}).get("emission", [None])[0] for entry in first_entries.values()
    ]
    if any(emissions):
        metadata["optics"] = metadata.get("optics", {}) | {"emission": emissions}
    return ImageEntry(levels=[source], axes=axes, files=files, steps=steps, metadata=metadata)


def _read_time(path: Path) -> datetime | None:
    with TiffFile(path) as tiff:
        time = _parse_plane_info(tiff.pages.first.description).get("acquisition-time-local")
        if (times := (tiff.stk_metadata or {}).get("DatetimeCreated")) is not None:
            time = times[0].astype("datetime64[us]").item()
    return time if isinstance(time, datetime) else None
