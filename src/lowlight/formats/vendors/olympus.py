"""Olympus FluoView OIF and OIB, through oiffile. Each plane is a TIFF whose name holds its indices."""

import math
import re
import weakref
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from oiffile import OifFile, SettingsFile
from tifffile import TiffFile

from lowlight.core.types import Array, Window
from lowlight.formats.acquisition import Channel, Objective, build_metadata
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.input_file import InputFile, create_truncation_error, format_incomplete_note
from lowlight.formats.limits import validate_decoded_size
from lowlight.formats.units import AxisStep, parse_coordinate, parse_float, parse_signed_step, parse_step
from lowlight.formats.vendors.frames import FrameSource, LibraryFile
from lowlight.formats.views import select_image

# Such as s_C001Z002.tif. The overview of a line scan, s_C001-R001.tif, does not match.
_PLANE_NAME = re.compile(r"_((?:[A-Z]\d+)+)\.tif$")
_AXIS_ORDER = "TLZC"
# Two-photon excitation is at about twice the wavelength of one-photon excitation, so well above the emission.
_MIN_MULTIPHOTON_RATIO = 1.2

type _Settings = Mapping[str, Any]


class _OpenFile:
    def __init__(self, file: InputFile):
        self.oif, self._path = OifFile(file.path), file.path
        weakref.finalize(self, self.oif.close)

    def read_plane(self, name: str) -> Array:
        with self.oif.open_file(name) as handle, TiffFile(handle) as tiff:
            validate_decoded_size(self._path, tiff.pages.first.nbytes)
            return tiff.pages.first.asarray()

    def read_settings(self, name: str) -> _Settings:
        try:
            return SettingsFile(self.oif.open_file(name), name)
        except FileNotFoundError:
            return {}


@dataclass(frozen=True, eq=False)
class _PlaneReader:
    library_file: LibraryFile[_OpenFile]
    names: dict[tuple[int, ...], str]

    def __call__(self, index: tuple[int, ...], window: Window) -> Array:
        name = self.names[index]
        return self.library_file.read_cached_frame(name, lambda handle: handle.read_plane(name))[window]


def read_entries(path: Path) -> list[ImageEntry]:
    library_file = LibraryFile(InputFile(path), _OpenFile)
    with library_file.acquire_handle() as handle:
        groups: defaultdict[tuple[str, str], dict[tuple[int, ...], str]] = defaultdict(dict)
        for name in handle.oif.glob("*.tif"):
            if match := _PLANE_NAME.search(name):
                numbers = {axis: int(number) for axis, number in re.findall(r"([A-Z])(\d+)", match[1])}
                axes = "".join(sorted(numbers, key=_AXIS_ORDER.find))
                groups[name[: match.start()], axes][tuple(numbers[axis] for axis in axes)] = name
        ordered_groups = sorted(groups.items(), key=lambda item: (-len(item[1]), item[0]))
        return [_create_entry(library_file, handle, axes, names) for (_, axes), names in ordered_groups]


def _create_entry(
    library_file: LibraryFile[_OpenFile],
    handle: _OpenFile,
    axes: str,
    names_by_number: dict[tuple[int, ...], str],
) -> ImageEntry:
    file, main = library_file.file, handle.oif.mainfile
    numbers = [sorted(set(values)) for values in zip(*names_by_number, strict=True)]
    ordered_names = [name for _, name in sorted(names_by_number.items())]
    shape, notes = list(map(len, numbers)), []
    sections = {
        fields.get("AxisCode"): fields
        for name, fields in main.items()
        if re.fullmatch(r"Axis \d+ Parameters Common", name)
    }
    # An aborted acquisition lacks only its last planes.
    declared_count = max(
        int(parse_float(sections.get(axes[0], {}).get("MaxSize")) or 0) * (axes[0] != "C"), shape[0]
    )
    shape[0] = len(ordered_names) // math.prod(shape[1:])
    names = {
        index: names_by_number.get(
            tuple(values[position] for values, position in zip(numbers, index, strict=True)), ""
        )
        for index in np.ndindex(*shape)
    }
    has_gaps = any(
        axis in "TZ" and values[-1] != len(values) for axis, values in zip(axes, numbers, strict=True)
    )
    if not names or not all(names.values()) or has_gaps:
        raise create_truncation_error(file.path, "some of its planes are missing")
    if shape[0] < declared_count:
        notes.append(format_incomplete_note(axes[0], shape[0], declared_count))
    plane = handle.read_plane(ordered_names[0])
    frames = FrameSource(_PlaneReader(library_file, names), (*shape, *plane.shape), plane.dtype, plane.ndim)
    source, image_axes = select_image(frames, axes + "YXS"[: plane.ndim])

    plane_settings = handle.read_settings(ordered_names[0].removesuffix("tif") + "pty")
    sizes = {**main.get("Reference Image Parameter", {}), **plane_settings.get("Image Parameters", {})}
    steps = {
        axis: parse_step(sizes.get(f"{name}ConvertValue"), sizes.get(f"{name}Unit"))
        for axis, name in (("X", "Width"), ("Y", "Height"))
    }
    steps = {
        axis: step for axis, step in steps.items() if step and step.unit == "um"
    }  # a line scan's rows are time
    steps |= {
        axis: _parse_axis_step(sections.get(axis, {}), unit) for axis, unit in (("Z", "nm"), ("T", "ms"))
    }
    acquisition = plane_settings.get("Acquisition Parameters Common", {})
    objective = Objective(
        name=acquisition.get("ObjectiveLens Name"),
        na=acquisition.get("ObjectiveLens NAValue"),
        magnification=acquisition.get("Magnification"),
    )
    position = {
        "Z": parse_coordinate(plane_settings.get("Axis 3 Parameters", {}).get("AbsPositionValue"), "nm")
    }
    for fields in plane_settings.values():
        if isinstance(fields, Mapping) and "AbsPositionValueX" in fields:
            unit = fields.get("AbsPositionUnitName", "um")
            position |= {axis: parse_coordinate(fields.get(f"AbsPositionValue{axis}"), unit) for axis in "YX"}
    channel_numbers = numbers[axes.index("C")][: shape[axes.index("C")]] if "C" in axes else [1]
    channels = [_parse_channel(handle, number, acquisition) for number in channel_numbers]
    member_files = [] if handle.oif.is_oib else [InputFile(file.path.parent / name) for name in ordered_names]
    return ImageEntry(
        levels=[source],
        axes=image_axes,
        files=(file, *member_files),
        steps=steps,
        metadata=build_metadata("the FluoView metadata", channels, objective, position),
        notes=tuple(notes),
    )


def _parse_axis_step(fields: _Settings, default_unit: str) -> AxisStep | None:
    start, end, count = (
        parse_float(fields.get(key)) or 0 for key in ("StartPosition", "EndPosition", "MaxSize")
    )
    unit = fields.get("PixUnit") or default_unit
    return parse_signed_step(
        (end - start) / (count - 1) if count > 1 and end != start else fields.get("Interval"), unit
    )


def _parse_channel(handle: _OpenFile, number: int, acquisition: _Settings) -> Channel:
    fields = handle.oif.mainfile.get(f"Channel {number} Parameters", {})
    dye = fields.get("DyeName")
    emission, excitation = (
        parse_float(fields.get(f"{kind}Wavelength")) for kind in ("Emission", "Excitation")
    )
    is_multiphoton = emission and excitation and excitation > _MIN_MULTIPHOTON_RATIO * emission
    lut_name = next(handle.oif.glob(f"*_LUT{number}.lut"), None)
    table = handle.read_settings(lut_name).get("ColorLUTData") if lut_name else None
    return Channel(
        name=fields.get("CH Name") if dye in (None, "None", "(null)") else dye,
        # Entries are blue, green, red and alpha.
        colour=None if table is None else table[:, 2::-1].max(axis=0).tobytes().hex().upper(),
        emission_nm=emission,
        excitation_nm=excitation,
        pinhole_um=parse_coordinate(acquisition.get("PinholeDiameter"), "nm"),
        mode="MultiPhotonMicroscopy" if is_multiphoton else "LaserScanningConfocalMicroscopy",
    )
