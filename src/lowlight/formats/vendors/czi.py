"""Zeiss CZI, through czifile. Each scene is one image, with its mosaic tiles composed."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from czifile import CziDirectoryEntryDV, CziFile, CziImage, CziSubBlockSegmentData

from lowlight.core.slices import get_window_shape
from lowlight.core.types import Array, Window
from lowlight.formats.acquisition import Channel, Objective, build_metadata, create_well, parse_colour
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.input_file import FileError, InputFile, ReopeningStream, create_truncation_error
from lowlight.formats.limits import validate_declared_shape, validate_decoded_size, validate_plane_count
from lowlight.formats.units import AxisStep, parse_float, parse_step
from lowlight.formats.vendors.frames import FrameSource, LibraryFile
from lowlight.formats.views import select_image

_IMAGE_PATH = "Metadata/Information/Image"
_SEGMENT_HEADER_BYTES = 32

type _PlaneIndex = dict[tuple[int, ...], list[CziDirectoryEntryDV]]


class _IndexedFile:
    """A `CziFile` with the subblocks of each plane, which czifile would search for in every read."""

    def __init__(self, file: InputFile):
        self.czi, self._path = CziFile(ReopeningStream.open_buffered(file), squeeze=False), file.path
        self._planes: dict[int, _PlaneIndex] = {}

    def get_planes(self, scene: int) -> _PlaneIndex:
        """Return the subblocks by their absolute coordinates along the dimensions before Y."""
        if scene not in self._planes:
            image, planes = self.czi.scenes[scene], defaultdict(list)
            leading_dims = image.dims[: image.dims.index("Y")]
            validate_plane_count(self._path, math.prod(image.shape[: len(leading_dims)]))
            for entry in image.directory_entries:
                validate_decoded_size(self._path, max(entry.size, entry.stored_size) * entry.dtype.itemsize)
                ranges = dict(zip(entry.dims, map(range, entry.start, entry.stop, strict=True), strict=True))
                for coordinates in product(*(ranges.get(dim, range(1)) for dim in leading_dims)):
                    planes[coordinates].append(entry)
            self._planes[scene] = dict(planes)
        return self._planes[scene]


@dataclass(frozen=True, eq=False)
class _PlaneReader:
    library_file: LibraryFile[_IndexedFile]
    scene: int
    coordinates: list[list[int]]
    """The absolute coordinate of each index, for each dimension before Y."""

    def __call__(self, index: tuple[int, ...], window: Window) -> Array:
        coordinates = tuple(
            values[position] for values, position in zip(self.coordinates, index, strict=True)
        )
        with self.library_file.acquire_handle() as handle:
            scene, entries = handle.czi.scenes[self.scene], handle.get_planes(self.scene).get(coordinates)
            height, width, _ = shape = get_window_shape(window)
            if not entries:
                return np.zeros(shape, scene.dtype)
            roi = (scene.bbox[0] + window[1].start, scene.bbox[1] + window[0].start, width, height)
            image = CziImage(handle.czi, tuple(entries), squeeze=False, roi=roi, pixeltype=scene.pixeltype)
            pixels = image.asarray(maxworkers=1)
        # A subblock of a line scan spans several time points.
        coordinates_by_dim = dict(zip(scene.dims, coordinates, strict=False))
        offsets = [
            coordinates_by_dim[dim] - start for dim, start in zip(image.dims[:-3], image.start, strict=False)
        ]
        return np.asarray(pixels[tuple(offsets)][..., window[2]])


def read_entries(path: Path) -> list[ImageEntry]:
    library_file = LibraryFile(InputFile(path), _IndexedFile)
    with library_file.acquire_handle() as handle:
        _check_complete(handle.czi, library_file.file)
        root = handle.czi.xml_element
        root = Element("ImageDocument") if root is None else root
        entries = [_create_entry(library_file, handle, root, scene) for scene in handle.czi.scenes]
    field_counts: Counter[tuple[str, str]] = Counter()
    for entry in entries:
        if well := entry.metadata.get("well"):
            well["field"] = field_counts[well["row"], well["column"]]
            field_counts[well["row"], well["column"]] += 1
    return entries


def _check_complete(czi: CziFile, file: InputFile) -> None:
    """czifile would scan a truncated file for its remaining subblocks, and return a smaller image."""
    for position in (czi.header.directory_position, czi.header.metadata_position):
        if position + _SEGMENT_HEADER_BYTES > file.size:
            raise create_truncation_error(file.path, "its directory or its metadata is missing")
    if last_entry := max(czi.subblock_directory, key=lambda entry: entry.file_position, default=None):
        block = last_entry.read_segment_data(czi)
        if isinstance(block, CziSubBlockSegmentData) and block.data_offset + block.data_size > file.size:
            raise create_truncation_error(file.path, "it ends within its pixel data")


def _create_entry(
    library_file: LibraryFile[_IndexedFile], handle: _IndexedFile, root: Element, scene: int
) -> ImageEntry:
    image, path = handle.czi.scenes[scene], library_file.file.path
    if image.axes[-3:] != "YXS":
        raise FileError(f"{path} holds no image: its pixels have the axes {image.axes}")
    validate_declared_shape(path, image.shape)
    planes = handle.get_planes(scene)
    coordinates = [sorted(set(values)) for values in zip(*planes, strict=True)]
    shape = (*map(len, coordinates), *image.shape[-3:])
    frames = FrameSource(_PlaneReader(library_file, scene, coordinates), shape, image.dtype, 3)
    source, axes = select_image(frames, image.axes)
    notes = []
    if missing_count := math.prod(shape[:-3]) - len(planes):
        notes.append(f"{missing_count} plane(s) were not acquired, and are read as 0.")
    steps = {
        axis: parse_step(root.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value"), "m")
        for axis in "XYZ"
    }
    steps["T"] = _parse_interval(handle.czi, image, root)
    element = root.find(f"{_IMAGE_PATH}/Dimensions/S/Scenes/Scene[@Index='{scene}']")
    element = Element("Scene") if element is None else element
    channel_indices = coordinates[image.axes.index("C")] if "C" in image.axes else [0]
    metadata = build_metadata(
        "the CZI metadata",
        [_parse_channel(root, index, image.dtype) for index in channel_indices],
        _parse_objective(root),
        _parse_position(handle.czi, image, element, steps),
    )
    row, column = (parse_float(element.findtext(f"Shape/{name}Index")) for name in ("Row", "Column"))
    if row and column:
        metadata["well"] = create_well(int(row) - 1, int(column) - 1, 0)
    name = element.get("Name") or (f"Scene {scene}" if len(handle.czi.scenes) > 1 else "")
    return ImageEntry(
        name=name,
        levels=[source],
        axes=axes,
        files=(library_file.file,),
        steps=steps,
        metadata=metadata,
        notes=tuple(notes),
    )


def _parse_interval(czi: CziFile, image: CziImage, root: Element) -> AxisStep | None:
    if image.sizes.get("T", 1) < 2:
        return None
    step = parse_step(root.findtext(f"{_IMAGE_PATH}/Dimensions/T/Positions/Interval/Increment"), "s")
    if not step and (times := czi.timestamps) is not None and len(times) == image.sizes["T"]:
        step = parse_step(np.diff(times).mean(), "s")
    return step or parse_step(image.coord_scales.get("T"), "s")


def _parse_position(
    czi: CziFile, image: CziImage, scene: Element, steps: dict[str, AxisStep | None]
) -> dict[str, object]:
    """Return the stage position of the top left tile, else the scene's centre, else its pixel offset."""
    entry = image.directory_entries[0]
    block = entry.read_segment_data(czi)
    try:
        tags = ElementTree.fromstring(block.metadata() if isinstance(block, CziSubBlockSegmentData) else "")
    except ElementTree.ParseError:
        tags = Element("METADATA")
    position: dict[str, object] = {"Z": tags.findtext("Tags/FocusPosition")}
    centre = dict(zip("XY", scene.findtext("CenterPosition", "").split(","), strict=False))
    for axis, origin in zip("XY", image.bbox, strict=False):
        pixel_size = step.size if (step := steps[axis]) else 0
        if (stage := parse_float(tags.findtext(f"Tags/Stage{axis}Position"))) is not None:
            position[axis] = stage + (origin - entry.start[entry.dims.index(axis)]) * pixel_size
        else:
            position[axis] = centre.get(axis) or origin * pixel_size or None
    return position


def _parse_channel(root: Element, index: int, dtype: np.dtype) -> Channel:
    element, display = (
        items[index] if 0 <= index < len(items := root.findall(path)) else Element("Channel")
        for path in (f"{_IMAGE_PATH}/Dimensions/Channels/Channel", "Metadata/DisplaySetting/Channels/Channel")
    )
    channel = Channel(
        name=element.get("Name") or display.get("Name"),
        colour=parse_colour(display.findtext("Color") or element.findtext("Color")),
        emission_nm=element.findtext("EmissionWavelength") or display.findtext("DyeMaxEmission"),
        excitation_nm=element.findtext("ExcitationWavelength"),
        pinhole=element.findtext("PinholeSizeAiry"),
        pinhole_um=element.findtext("PinholeSize"),
        mode=element.findtext("AcquisitionMode"),
    )
    low, high = (parse_float(display.findtext(name)) for name in ("Low", "High"))
    if dtype.kind != "u" or (low is None and high is None):
        return channel
    # The limits are fractions of the dtype's range.
    return replace(channel, display_range=[limit * np.iinfo(dtype).max for limit in (low or 0, high or 1)])


def _parse_objective(root: Element) -> Objective:
    reference = root.find(f"{_IMAGE_PATH}/ObjectiveSettings/ObjectiveRef")
    objectives = root.findall("Metadata/Information/Instrument/Objectives/Objective")
    objectives = [
        item for item in objectives if reference is not None and item.get("Id") == reference.get("Id")
    ] or objectives
    element = objectives[0] if len(objectives) == 1 else Element("Objective")
    return Objective(
        name=element.get("Name") or element.findtext("Manufacturer/Model"),
        na=element.findtext("LensNA"),
        magnification=element.findtext("NominalMagnification"),
        immersion=root.findtext(f"{_IMAGE_PATH}/ObjectiveSettings/Medium") or element.findtext("Immersion"),
        immersion_index=root.findtext(f"{_IMAGE_PATH}/ObjectiveSettings/RefractiveIndex")
        or element.findtext("ImmersionRefractiveIndex"),
    )
