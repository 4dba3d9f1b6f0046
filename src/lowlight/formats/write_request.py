"""The arguments of a format's writers."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import numpy as np

from lowlight.core.atomic_write import stage_output
from lowlight.core.progress import ProgressCallback
from lowlight.core.stack import Stack
from lowlight.core.types import Array
from lowlight.formats.acquisition import Channel, parse_colour, parse_display_range, parse_position
from lowlight.formats.axis_mapping import AxisMapping
from lowlight.formats.dtype_conversion import DtypeConverter
from lowlight.formats.units import parse_positive_float, parse_stack_step


@dataclass(frozen=True, eq=False)
class WriteRequest:
    """The validated arguments of `write`."""

    path: Path
    stack: Stack
    dtype: np.dtype
    overwrite: bool
    input_paths: tuple[Path, ...]
    """The files that the pixels are computed from, if their sources declare them."""
    report_progress: ProgressCallback

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.stack.data.shape))

    @property
    def pixel_count(self) -> int:
        return math.prod(self.shape)

    def stage_output(self, job_id: str | None = None) -> AbstractContextManager[Path]:
        """Provide the temporary path to write to. Only a job with a reproducible `job_id` can resume."""
        return stage_output(self.path, self.overwrite, job_id or uuid4().hex)

    def create_axis_mapping(self, groups: dict[str, str]) -> AxisMapping:
        return AxisMapping(self.stack.axes, self.shape, groups)

    def create_converter(self, fallback_dtypes: Mapping[str, str]) -> DtypeConverter:
        """`fallback_dtypes` maps each dtype that the format does not support to the one stored instead."""
        return DtypeConverter(self.dtype, np.dtype(fallback_dtypes.get(self.dtype.name, self.dtype)))

    def get_step(self, axis: str, unit: str) -> float | None:
        """Return the step along `axis` in `unit`; None if the axis is absent or has no such calibration."""
        dim = self.stack.axes.find(axis) if len(axis) == 1 else -1
        step = parse_stack_step(axis, self.stack.scale[dim], self.stack.units[dim]) if dim >= 0 else None
        return step.size if step and step.unit == unit else None

    @property
    def name(self) -> str:
        return remove_control_characters(self.stack.metadata.get("image_name") or "")

    @property
    def position(self) -> dict[str, float]:
        return parse_position(self.stack.metadata.get("position"))

    def get_channels(self, channel_count: int) -> list[Channel]:
        """Return the valid metadata of each channel. A list of another length is ignored."""
        fields: dict[str, object] = {**(self.stack.metadata.get("optics") or {}), **self.stack.metadata}

        def get_value(key: str, index: int) -> object:
            values = fields.get(key)
            return (
                values[index] if isinstance(values, list | tuple) and len(values) == channel_count else None
            )

        return [
            Channel(
                name=remove_control_characters(get_value("channel_names", index) or ""),
                colour=parse_colour(get_value("channel_colours", index)),
                lut=_parse_lut(get_value("channel_luts", index)),
                display_range=parse_display_range(get_value("display_ranges", index)),
                emission_nm=_convert_to_nanometres(get_value("emission", index)),
                excitation_nm=_convert_to_nanometres(get_value("excitation", index)),
                pinhole_um=parse_positive_float(get_value("pinhole_um", index)),
                mode=str(get_value("acquisition_mode", index) or ""),
            )
            for index in range(channel_count)
        ]


@dataclass(frozen=True, eq=False)
class CollectionRequest:
    """The validated arguments of `write_all`. Iterate over it once, writing each image before the next."""

    path: Path
    count: int
    overwrite: bool
    requests: Iterator[WriteRequest]

    def __iter__(self) -> Iterator[WriteRequest]:
        return self.requests

    def stage_output(self, job_id: str | None = None) -> AbstractContextManager[Path]:
        """Provide the temporary path to write to. Only a job with a reproducible `job_id` can resume."""
        return stage_output(self.path, self.overwrite, job_id or uuid4().hex)


def remove_control_characters(text: object) -> str:
    """Replace the characters that XML forbids with spaces."""
    return "".join(char if char.isprintable() else " " for char in str(text))


def _parse_lut(text: object) -> Array | None:
    if not isinstance(text, str) or not re.fullmatch(r"[0-9A-Fa-f]{1536}", text):
        return None
    return np.frombuffer(bytes.fromhex(text), np.uint8).reshape(3, 256)


def _convert_to_nanometres(micrometres: object) -> float | None:
    wavelength = parse_positive_float(micrometres)
    return wavelength and round(1000 * wavelength, 6)
