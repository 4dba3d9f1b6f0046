"""Imaris and plain HDF5, through pyfive."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import pyfive

from lowlight.core.axes import get_default_axes
from lowlight.core.slices import get_window_shape, normalise_window
from lowlight.core.types import Array, ArraySource, Window
from lowlight.formats.acquisition import Channel, Objective, build_metadata, format_colour
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.input_file import InputFile, ReopeningStream
from lowlight.formats.limits import parse_json, validate_decoded_size
from lowlight.formats.raw import RawSource
from lowlight.formats.units import AxisStep, parse_coordinate, parse_float, parse_step
from lowlight.formats.vendors.frames import FrameSource, LibraryFile
from lowlight.formats.views import select_image

_MAX_GROUP_DEPTH = 8
_CONTIGUOUS_LAYOUT, _UNALLOCATED_ADDRESS = 1, 2**64 - 1
_IMARIS_LEVEL = "DataSet/ResolutionLevel {}"
_IMARIS_MODES = {
    "spinning": "SpinningDiskConfocal",
    "photon": "MultiPhotonMicroscopy",
    "confocal": "LaserScanningConfocalMicroscopy",
    "widefield": "WideField",
}


class _OpenFile:
    def __init__(self, file: InputFile):
        self._file = file
        self.root = pyfive.File(ReopeningStream.open_buffered(file))
        self._datasets: dict[str, pyfive.Dataset] = {}

    def get_dataset(self, key: str) -> pyfive.Dataset:
        """Return a dataset, which is kept because it holds the index of its chunks."""
        if key not in self._datasets:
            self._datasets[key] = dataset = self.root[key]
            validate_decoded_size(self._file.path, math.prod(dataset.chunks or ()) * dataset.dtype.itemsize)
        return self._datasets[key]

    def get_raw_source(self, key: str) -> RawSource | None:
        """Return the source of a contiguous dataset. pyfive would pad a truncated one with zeros."""
        dataset = self.get_dataset(key)
        if dataset.id.layout_class != _CONTIGUOUS_LAYOUT or dataset.id.data_offset == _UNALLOCATED_ADDRESS:
            return None
        offset = int(self.root.userblock_size + dataset.id.data_offset)
        source = RawSource(self._file, offset, tuple(map(int, dataset.shape)), dataset.dtype)
        source.check_file_size()
        return source


@dataclass(frozen=True, eq=False)
class _DatasetSource:
    library_file: LibraryFile[_OpenFile]
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] | None

    def __getitem__(self, window: Window) -> Array:
        window = normalise_window(window, self.shape)
        if 0 in (shape := get_window_shape(window)):
            return np.empty(shape, self.dtype)
        with self.library_file.acquire_handle() as handle:
            return np.array(handle.get_dataset(self.key)[window], self.dtype).reshape(shape)


@dataclass(frozen=True, eq=False)
class _ImarisVolumeReader:
    library_file: LibraryFile[_OpenFile]
    level: int

    def __call__(self, index: tuple[int, ...], window: Window) -> Array:
        key = f"{_IMARIS_LEVEL.format(self.level)}/TimePoint {index[0]}/Channel {index[1]}/Data"
        with self.library_file.acquire_handle() as handle:
            source = handle.get_raw_source(key)
            return np.asarray((handle.get_dataset(key) if source is None else source)[window])


def read_entries(path: Path) -> list[ImageEntry]:
    library_file = LibraryFile(InputFile(path), _OpenFile)
    with library_file.acquire_handle() as handle:
        if "DataSet" in handle.root and "ResolutionLevel 0" in handle.root["DataSet"]:
            return [_create_imaris_entry(library_file, handle)]
        keys = _find_image_keys(handle.root, "")
        entries = [_create_plain_entry(library_file, handle, key) for key in keys]
    # Tables of coordinates or times often precede the image.
    return sorted(entries, key=lambda entry: -math.prod(entry.source.shape))


def _decode_text(value: object) -> str:
    """Return an attribute as text. Imaris stores an array of single characters."""
    parts = np.ravel(np.asarray(value)).tolist()
    return b"".join(part if isinstance(part, bytes) else str(part).encode() for part in parts).decode(
        errors="replace"
    )


def _find_image_keys(group: pyfive.Group, prefix: str) -> Iterator[str]:
    for name in group:
        key, member = f"{prefix}{name}", group[name]
        if isinstance(member, pyfive.Dataset):
            shape = member.shape or ()
            if sum(size > 1 for size in shape) >= 2 and all(shape) and member.dtype.kind in "uif":
                yield key
        elif isinstance(member, pyfive.Group) and key.count("/") < _MAX_GROUP_DEPTH:
            yield from _find_image_keys(member, f"{key}/")


def _create_plain_entry(library_file: LibraryFile[_OpenFile], handle: _OpenFile, key: str) -> ImageEntry:
    dataset = handle.get_dataset(key)
    shape, attributes = tuple(map(int, dataset.shape)), dataset.attrs
    source: ArraySource = handle.get_raw_source(key) or _DatasetSource(
        library_file, key, shape, np.dtype(dataset.dtype.name), dataset.chunks
    )
    letters = _decode_text(attributes.get("DIMENSION_LABELS", attributes.get("axes", ""))).upper()
    if "axistags" in attributes:  # ilastik and VIGRA
        tags = parse_json(library_file.file.path, _decode_text(attributes["axistags"]))
        letters = "".join(tag["key"] for tag in tags["axes"]).upper()
    if len(letters) == len(shape) and {"Y", "X"} <= set(letters):
        (source, axes), axes_source = select_image(source, letters), "the dataset's attributes"
    else:
        axes, axes_source = get_default_axes(shape), "the dataset's shape"
    # Fiji's HDF5 plug-in gives Z, Y and X.
    sizes = np.ravel(attributes.get("element_size_um", ())).tolist()
    steps = {axis: parse_step(size, "um") for axis, size in zip("XYZ", reversed(sizes), strict=False)}
    if len(sizes) == len(axes) == 3 and "Z" not in axes and axes.endswith("YX") and axes[0] not in "TC":
        axes = "ZYX"
    return ImageEntry(
        name=key,
        levels=[source],
        axes=axes,
        files=(library_file.file,),
        steps=steps,
        metadata={"axes_source": axes_source},
    )


def _read_attributes(root: pyfive.File, key: str) -> dict[str, str]:
    try:
        return {name: _decode_text(value).rstrip("\0") for name, value in root[key].attrs.items()}
    except KeyError:
        return {}


def _count_members(group: pyfive.Group, prefix: str) -> int:
    return sum(name.startswith(prefix) for name in group)


def _create_imaris_entry(library_file: LibraryFile[_OpenFile], handle: _OpenFile) -> ImageEntry:
    root, image = handle.root, _read_attributes(handle.root, "DataSetInfo/Image")
    time_count = _count_members(root[_IMARIS_LEVEL.format(0)], "TimePoint")
    channel_count = _count_members(root[f"{_IMARIS_LEVEL.format(0)}/TimePoint 0"], "Channel")
    sources: list[FrameSource] = []
    for level in range(_count_members(root["DataSet"], "ResolutionLevel")):
        key = f"{_IMARIS_LEVEL.format(level)}/TimePoint 0/Channel 0"
        dataset, attributes = handle.get_dataset(f"{key}/Data"), _read_attributes(root, key)
        # Datasets are padded to whole chunks.
        sizes = [
            min(int(attributes.get(f"ImageSize{axis}") or (not level and image.get(axis)) or size), size)
            for axis, size in zip("ZYX", dataset.shape, strict=True)
        ]
        if sources and sizes[0] != sources[0].shape[2]:  # a pyramid's levels may differ only in Y and X
            break
        reader = _ImarisVolumeReader(library_file, level)
        sources.append(
            FrameSource(reader, (time_count, channel_count, *sizes), np.dtype(dataset.dtype.name), 3)
        )
    levels, all_axes = zip(*(select_image(source, "TCZYX") for source in sources), strict=True)

    steps: dict[str, AxisStep | None] = {
        "T": _parse_imaris_interval(_read_attributes(root, "DataSetInfo/TimeInfo"), time_count)
    }
    position = {}
    for index, (axis, size) in enumerate(zip("XYZ", reversed(sources[0].shape), strict=False)):
        low, high = (
            parse_coordinate(image.get(f"Ext{end}{index}"), image.get("Unit", "um")) for end in ("Min", "Max")
        )
        if low is not None and high is not None:  # the extent is that of the voxels' edges
            steps[axis], position[axis] = (
                parse_step(abs(high - low) / size, "um"),
                low + (high - low) / size / 2,
            )
    channel_fields = [
        image | _read_attributes(root, f"DataSetInfo/Channel {index}") for index in range(channel_count)
    ]
    fields = channel_fields[0]
    objective = Objective(
        na=fields.get("NumericalAperture"),
        magnification=fields.get("LensPower"),
        immersion_index=fields.get("RefractionIndexImmersion"),
        sample_index=fields.get("RefractionIndexEmbedding"),
    )
    channels = [_parse_imaris_channel(fields, image.get("Name")) for fields in channel_fields]
    metadata = build_metadata("the Imaris metadata", channels, objective, position)
    return ImageEntry(
        levels=levels, axes=all_axes[0], files=(library_file.file,), steps=steps, metadata=metadata
    )


def _parse_imaris_interval(fields: Mapping[str, str], time_count: int) -> AxisStep | None:
    with suppress(KeyError, ValueError, ZeroDivisionError):
        first, last = (datetime.fromisoformat(fields[f"TimePoint{number}"]) for number in (1, time_count))
        return parse_step((last - first).total_seconds() / (time_count - 1), "s")
    return None


def _parse_imaris_channel(fields: Mapping[str, str], image_name: str | None) -> Channel:
    components = [255 * (parse_float(value) or 0) for value in fields.get("Color", "").split()]
    mode_text = re.sub(r"\W", "", fields.get("MicroscopeMode", "").lower())
    name = fields.get("Name")
    return Channel(
        name=None if name in (image_name, "(name not specified)") else name,
        colour=format_colour(components) if len(components) >= 3 else None,
        display_range=fields.get("ColorRange", "").split(),
        emission_nm=fields.get("LSMEmissionWavelength", "").removesuffix("nm"),
        excitation_nm=fields.get("LSMExcitationWavelength", "").removesuffix("nm"),
        pinhole_um=fields.get("LSMPinhole", "").removesuffix("um"),
        mode=next((mode for keyword, mode in _IMARIS_MODES.items() if keyword in mode_text), None),
    )
