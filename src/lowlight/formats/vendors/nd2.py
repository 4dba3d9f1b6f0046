"""Nikon ND2, through nd2. Each stage position is one image."""

import math
import weakref
from dataclasses import dataclass
from pathlib import Path

import nd2
import numpy as np
from nd2.structures import Channel as ND2Channel
from nd2.structures import FrameMetadata, Metadata, NETimeLoop, TimeLoop, XYPosLoop

from lowlight.core.types import Array, Window
from lowlight.formats.acquisition import Channel, Objective, build_metadata, format_colour
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.input_file import (
    InputFile,
    ReopeningStream,
    create_truncation_error,
    format_incomplete_note,
)
from lowlight.formats.limits import validate_declared_shape, validate_decoded_size
from lowlight.formats.units import AxisStep, parse_step
from lowlight.formats.vendors.frames import FrameSource, LibraryFile
from lowlight.formats.views import select_image

_FRAME_AXES = "CYXS"
# The first flag in this order that a channel has determines its mode.
_MODES_BY_FLAG = {
    "multiphoton": "MultiPhotonMicroscopy",
    "laserScanConfocal": "LaserScanningConfocalMicroscopy",
    "spinningDiskConfocal": "SpinningDiskConfocal",
    "sweptFieldConfocalPinhole": "SweptFieldConfocal",
    "sweptFieldConfocalSlit": "SweptFieldConfocal",
    "SIM": "StructuredIllumination",
    "TIRF": "TIRF",
    "brightfield": "BrightField",
    "fluorescence": "WideField",
}


class _OpenFile:
    """nd2 warns if a file is garbage-collected while it is open."""

    def __init__(self, file: InputFile):
        # Given a path, nd2 would map the file, and every page that was read would count as resident memory.
        self.nd2_file = nd2.ND2File(ReopeningStream.open_buffered(file))
        weakref.finalize(self, self.nd2_file.close)


@dataclass(frozen=True, eq=False)
class _FrameReader:
    library_file: LibraryFile[_OpenFile]
    loop_shape: tuple[int, ...]
    frame_shape: tuple[int, ...]

    def __call__(self, index: tuple[int, ...], window: Window) -> Array:
        frame_index = _get_frame_index(index, self.loop_shape)
        frame = self.library_file.read_cached_frame(
            frame_index, lambda handle: handle.nd2_file.read_frame(frame_index)
        )
        return frame.reshape(self.frame_shape)[window]


def _get_frame_index(index: tuple[int, ...], loop_shape: tuple[int, ...]) -> int:
    return int(np.ravel_multi_index(index, loop_shape)) if loop_shape else 0


def _count_frames(file: nd2.ND2File) -> int:
    """Return the number of frames before the first that is missing, for which nd2 would return zeros."""
    declared_count = file.attributes.sequenceCount
    # nd2 has no public list of the frames. A legacy file has none at all.
    stored_indices = getattr(file._rdr, "_frame_offsets", range(declared_count))
    return next((index for index in range(declared_count) if index not in stored_indices), declared_count)


def read_entries(path: Path) -> list[ImageEntry]:
    library_file = LibraryFile(InputFile(path), _OpenFile)
    with library_file.acquire_handle() as handle:
        file = handle.nd2_file
        loops = {axis: size for axis, size in file.sizes.items() if axis not in _FRAME_AXES}
        frame_shape = tuple(file.sizes.get(axis, 1) for axis in _FRAME_AXES)
        validate_declared_shape(path, (*loops.values(), *frame_shape))
        validate_decoded_size(path, math.prod(frame_shape) * file.dtype.itemsize)
        notes = []
        if (frame_count := _count_frames(file)) < (declared_count := math.prod(loops.values())):
            axis, size = next(iter(loops.items()), ("T", 1))
            loops[axis] = frame_count * size // declared_count
            if not loops[axis]:
                raise create_truncation_error(path, f"it has {frame_count} of its {declared_count} frames")
            notes.append(format_incomplete_note(axis, loops[axis], size))
        loop_shape = tuple(loops.values())
        reader = _FrameReader(library_file, loop_shape, frame_shape)
        frames = FrameSource(reader, (*loop_shape, *frame_shape), np.dtype(file.dtype.name), len(frame_shape))
        try:
            channels = (file.metadata.channels or []) if isinstance(file.metadata, Metadata) else []
        except UnboundLocalError:  # nd2 0.12 raises it for a channel that has no fluorescent probe
            channels = []
            notes.append("The pixel size, channels and optics of this file could not be read.")
        steps = _parse_steps(file, channels, loops)
        points = next((loop.parameters.points for loop in file.experiment if isinstance(loop, XYPosLoop)), [])
        entries = []
        for index in range(loops.get("P", 1)):
            source, axes = select_image(frames, "".join(loops) + _FRAME_AXES, {"P": index})
            frame = _read_frame_metadata(file, loops, {"P": index})
            stage = frame.channels[0].position.stagePositionUm if frame else None
            position = stage and {"Z": stage.z, "Y": stage.y, "X": stage.x}
            metadata = build_metadata(
                "the ND2 metadata", list(map(_parse_channel, channels)), _parse_objective(channels), position
            )
            name = (index < len(points) and points[index].name) or (
                f"Position {index}" if "P" in loops else ""
            )
            entries.append(
                ImageEntry(
                    name=name,
                    levels=[source],
                    axes=axes,
                    files=(library_file.file,),
                    steps=steps,
                    metadata=metadata,
                    notes=tuple(notes),
                )
            )
    return entries


def _read_frame_metadata(
    file: nd2.ND2File, loops: dict[str, int], indices: dict[str, int]
) -> FrameMetadata | None:
    index = _get_frame_index(tuple(indices.get(axis, 0) for axis in loops), tuple(loops.values()))
    try:
        metadata = file.frame_metadata(index)
    except KeyError, IndexError, UnboundLocalError:  # an exported file may lack coordinates or times
        return None
    return metadata if isinstance(metadata, FrameMetadata) and metadata.channels else None


def _parse_steps(
    file: nd2.ND2File, channels: list[ND2Channel], loops: dict[str, int]
) -> dict[str, AxisStep | None]:
    steps: dict[str, AxisStep | None] = {}
    if channels:
        volume = channels[0].volume
        for axis, size, is_calibrated in zip(
            "XYZ", volume.axesCalibration, volume.axesCalibrated, strict=True
        ):
            steps[axis] = parse_step(abs(size), "um") if is_calibrated else None
    if (last_index := loops.get("T", 1) - 1) > 0:
        # The requested period is 0 for "no delay", and is exceeded whenever a time point takes longer.
        first, last = (_read_frame_metadata(file, loops, {"T": index}) for index in (0, last_index))
        if first and last:
            duration = last.channels[0].time.relativeTimeMs - first.channels[0].time.relativeTimeMs
            steps["T"] = parse_step(duration / last_index, "ms")
        for loop in file.experiment:
            if not steps.get("T") and isinstance(loop, TimeLoop | NETimeLoop):
                period = loop.parameters if isinstance(loop, TimeLoop) else loop.parameters.periods[0]
                steps["T"] = parse_step(period.periodMs, "ms")
    return steps


def _parse_channel(channel: ND2Channel) -> Channel:
    fields, microscope = channel.channel, channel.microscope
    mode = next((mode for flag, mode in _MODES_BY_FLAG.items() if flag in microscope.modalityFlags), None)
    return Channel(
        name=fields.name,
        colour=format_colour(fields.color),
        emission_nm=fields.emissionLambdaNm,
        excitation_nm=fields.excitationLambdaNm,
        pinhole_um=microscope.pinholeDiameterUm if "Confocal" in (mode or "") else None,
        mode=mode,
    )


def _parse_objective(channels: list[ND2Channel]) -> Objective | None:
    if not channels:
        return None
    microscope = channels[0].microscope
    return Objective(
        name=microscope.objectiveName,
        na=microscope.objectiveNumericalAperture,
        magnification=microscope.objectiveMagnification,
        immersion_index=microscope.immersionRefractiveIndex,
    )
