"""ScanImage 3 and later. Pages cycle through channels, then a slice's frames, then slices and flyback."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from tifffile import TiffFile, TiffPageSeries, matlabstr2py, read_scanimage_metadata

from lowlight.formats.acquisition import Channel, build_metadata
from lowlight.formats.tiff.series_metadata import DescribedSeries, regroup_pages
from lowlight.formats.units import AxisStep, parse_float, parse_positive_float, parse_signed_step, parse_step

# Versions 3, 4, 5.0, 5.1, and 2016 onwards.
_KEY_PREFIX = re.compile(r"^(?:state|scanimage\.SI\d?|SI)\.", re.MULTILINE)
_FIELD_LINE = re.compile(r"^\s*([\w.]+)\s*=\s*(.*?)\s*$")


class _Fields:
    """Settings without their version's prefix. Each method takes the names of one setting, newest first."""

    def __init__(self, texts: list[str], parsed_fields: Mapping[str, object]):
        matches = (_FIELD_LINE.match(line) for text in texts for line in text.splitlines())
        self._text_values = {_KEY_PREFIX.sub("", match[1]): match[2] for match in matches if match}
        self._values = {_KEY_PREFIX.sub("", key): value for key, value in parsed_fields.items()}

    def get_value(self, *names: str) -> object:
        for name in names:
            if name in self._values:
                return self._values[name]
            if name in self._text_values:
                text = self._text_values[name]
                return matlabstr2py(text.replace(",", " ") if text.startswith("[") else text)
        return None

    def get_number(self, *names: str) -> float | None:
        return next(filter(None, (parse_positive_float(self.get_value(name)) for name in names)), None)

    def get_count(self, *names: str) -> int:
        """Return 0 for a count that is absent or infinite."""
        return int(self.get_number(*names) or 0)

    def get_numbers(self, *names: str) -> list[float]:
        values = np.array(self.get_value(*names), object).ravel()
        return [number for number in map(parse_float, values) if number is not None]


@dataclass(frozen=True)
class _Cycle:
    """The frames that are saved for one volume, or for one time point of a single plane."""

    slice_count: int = 1
    repeat_count: int = 1
    flyback_count: int = 0
    is_fast: bool = False

    @property
    def frame_count(self) -> int:
        return self.slice_count * self.repeat_count + self.flyback_count


def is_scanimage(tiff: TiffFile) -> bool:
    page = tiff.pages.first
    # A program that processes the frames may copy the settings into its own description.
    has_own_axes = tiff.is_imagej or tiff.is_ome or tiff.is_shaped
    description = page.description.replace("\r", "\n")
    return not has_own_axes and bool(page.is_scanimage or _KEY_PREFIX.search(description))


def describe_series(tiff: TiffFile) -> DescribedSeries:
    page = tiff.pages.first
    header_fields = {}
    with suppress(TypeError, ValueError):  # only versions from 2016 have a header
        header_fields = read_scanimage_metadata(tiff.filehandle)[0]
    fields = _Fields([page.software, page.description], header_fields)
    tiff.pages.useframes = True
    pages = list(tiff.pages)
    series = TiffPageSeries(pages, (len(pages), *page.shape), page.dtype, "I" + page.axes, kind="scanimage")
    channels = _parse_channels(fields)
    average_count = _parse_average_count(fields)
    cycle = _parse_cycle(fields, average_count)
    frame_count = len(pages) // len(channels)
    # A long acquisition is split into files that can start anywhere in a volume.
    first_frame = 0
    if fields.get_count("hScan2D.logFramesPerFile", "loggingFramesPerFile", "acq.framesPerFile"):
        frame_number = fields.get_count("frameNumberAcquisition", "frameNumbers") or 1
        first_frame = -((frame_number - 1) // average_count) % cycle.frame_count
    volume_count = max(frame_count - first_frame + cycle.flyback_count, 0) // cycle.frame_count
    slice_count = cycle.slice_count if volume_count else (frame_count - first_frame) // cycle.repeat_count
    if slice_count < 1:  # less than one slice, so the frames are a time series
        cycle, first_frame, volume_count, slice_count = _Cycle(), 0, frame_count, 1
    if not frame_count:
        raise ValueError(f"it has {len(pages)} pages for {len(channels)} channels")
    volumes, slices, repeats, channel_indices = np.indices(
        (max(volume_count, 1), slice_count, cycle.repeat_count, len(channels)), sparse=True
    )
    frames = first_frame + volumes * cycle.frame_count + slices * cycle.repeat_count + repeats
    page_indices = frames * len(channels) + channel_indices

    notes = []
    if (unused_count := frame_count - frames.size - volume_count * cycle.flyback_count) > 0:
        notes.append(f"{unused_count} frame(s) of an incomplete volume were not read.")
    if is_multi_roi := fields.get_value("hRoiManager.mroiEnable"):
        notes.append("Each frame holds ScanImage's regions of interest, one below the other.")
    steps = {} if is_multi_roi else _parse_pixel_size(fields, page.imagelength, page.imagewidth)
    steps["Z"] = _parse_z_step(fields)
    steps["T"] = _parse_interval(fields, cycle, volume_count > 1, average_count)
    stage = fields.get_numbers("hMotors.samplePosition", "hMotors.motorPosition", "motorPosition")
    stage = stage or [number for axis in "XYZ" for number in fields.get_numbers(f"motor.abs{axis}Position")]
    metadata = build_metadata(
        "ScanImage's metadata", channels, position=dict(zip("XYZ", stage, strict=False))
    )
    axes = "TZRC" if volume_count > 1 else "RZTC"
    return DescribedSeries(regroup_pages(series, page_indices, axes), metadata, steps, tuple(notes))


def _parse_channels(fields: _Fields) -> list[Channel]:
    numbers = [int(number) for number in fields.get_numbers("hChannels.channelSave", "channelsSave")]
    numbers = numbers or [number for number in range(1, 5) if fields.get_value(f"acq.savingChannel{number}")]
    numbers = numbers or list(range(1, min(fields.get_count("acq.numberOfChannelsSave") or 1, 4) + 1))
    names = fields.get_value("hChannels.channelName")
    names_by_number = dict(enumerate(names, 1)) if isinstance(names, list) else {}
    return [Channel(name=names_by_number.get(number, f"Channel {number}")) for number in numbers]


def _parse_average_count(fields: _Fields) -> int:
    """Return the number of scanned frames whose mean is one saved frame."""
    names = ("hScan2D.logAverageFactor", "acqNumAveragedFrames", "acq.numAvgFramesSave")
    if not (count := fields.get_count(*names)) and fields.get_value("acq.averaging"):
        count = fields.get_count("acq.numberOfFrames")
    return count or 1


def _parse_cycle(fields: _Fields, average_count: int) -> _Cycle:
    slice_count = fields.get_count(
        "hStackManager.actualNumSlices", "hStackManager.numSlices", "stackNumSlices", "acq.numberOfZSlices"
    )
    if fields.get_value("hStackManager.enable") in (False, 0) or slice_count < 2:
        return _Cycle()
    mode = fields.get_value("hStackManager.stackMode")
    is_fast = "fast" in str(mode) if mode else bool(fields.get_value("hFastZ.enable", "fastZEnable"))
    if not is_fast:
        repeat_count = fields.get_count("hStackManager.framesPerSlice", "acqNumFrames", "acq.numberOfFrames")
        return _Cycle(slice_count, max(repeat_count // average_count, 1))
    scanned_count = fields.get_count("hStackManager.numFramesPerVolume") or slice_count
    total_count = fields.get_count("hStackManager.numFramesPerVolumeWithFlyback", "hFastZ.numFramesPerVolume")
    if not total_count and fields.get_value("hFastZ.discardFlybackFrames", "fastZDiscardFlybackFrames") != 0:
        total_count = scanned_count + fields.get_count(
            "hFastZ.numDiscardFlybackFrames", "fastZNumDiscardFrames"
        )
    repeat_count = max(scanned_count // slice_count // average_count, 1)
    return _Cycle(slice_count, repeat_count, max(total_count - scanned_count, 0), is_fast=True)


def _parse_pixel_size(fields: _Fields, height: int, width: int) -> dict[str, AxisStep | None]:
    corners = fields.get_numbers("hRoiManager.imagingFovUm")
    if len(corners) != 8:
        return {}
    first, second, _, fourth = np.reshape(corners, (4, 2))
    extent_x, extent_y = (float(np.linalg.norm(corner - first)) for corner in (second, fourth))
    return {"X": parse_step(extent_x / width, "um"), "Y": parse_step(extent_y / height, "um")}


def _parse_z_step(fields: _Fields) -> AxisStep | None:
    increments = np.diff(list(dict.fromkeys(fields.get_numbers("hStackManager.zs"))))
    if increments.size:  # arbitrary depths have no step
        return (
            parse_signed_step(increments.mean(), "um")
            if np.allclose(increments, increments[0], 0.01)
            else None
        )
    names = (
        "hStackManager.actualStackZStepSize",
        "hStackManager.stackZStepSize",
        "stackZStepSize",
        "acq.zStepSize",
    )
    return next(filter(None, (parse_signed_step(fields.get_value(name), "um") for name in names)), None)


def _parse_interval(fields: _Fields, cycle: _Cycle, has_volumes: bool, average_count: int) -> AxisStep | None:
    rate = fields.get_number("hRoiManager.scanFrameRate", "scanFrameRate", "acq.frameRate")
    period = 1 / rate if rate else fields.get_number("hRoiManager.scanFramePeriod", "scanFramePeriod") or 0
    if cycle.slice_count == 1 or not has_volumes:
        return parse_step(period * average_count, "s")
    if not cycle.is_fast:  # the time that the motor takes is not stated
        return None
    volume_rate = fields.get_number("hRoiManager.scanVolumeRate")
    return parse_step(1 / volume_rate if volume_rate else period * average_count * cycle.frame_count, "s")
