"""The images of an OME-Zarr up to version 0.6: one image, a collection, a scene or a plate."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from lowlight.core.axes import get_default_axes
from lowlight.core.metadata import Metadata, Plate, Well
from lowlight.core.paths import is_zarr_directory
from lowlight.core.slices import get_full_window
from lowlight.core.types import Array
from lowlight.core.zarr_ownership import EMBEDDED_ATTRIBUTE, MEMBERS_ATTRIBUTE, OME_XML_KEY
from lowlight.formats.acquisition import Channel, build_metadata, create_ramp, parse_colour
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.input_file import FileError, create_truncation_error
from lowlight.formats.ome_xml.parser import OmeDocument
from lowlight.formats.ome_zarr.array import ZarrArray
from lowlight.formats.ome_zarr.stores import (
    DirectoryLocation,
    RemoteLocation,
    ZarrLocation,
    ZipLocation,
    join_keys,
)
from lowlight.formats.ome_zarr.transforms import JsonObject, get_reference, parse_geometry
from lowlight.formats.paths import get_natural_sort_key

_NEWEST_VERSION = (0, 6)
# The depth of a field below a plate: row, well, field.
_MAX_GROUP_DEPTH = 3
# Concurrent requests for the wells of a remote plate.
_REQUEST_THREAD_COUNT = 8
_MAX_TRANSFORM_SIDE = 32


class _Node(NamedTuple):
    key: str
    array_document: dict[str, Any] | None
    attributes: JsonObject

    @property
    def ome(self) -> JsonObject:
        return self.attributes.get("ome", self.attributes)  # type: ignore[no-any-return]


def read_entries(path: Path) -> list[ImageEntry]:
    if path.is_dir() and not is_zarr_directory(path):
        raise FileError(f"{path} holds no image: it is not a Zarr directory")
    location = DirectoryLocation(path) if path.is_dir() else ZipLocation(path)
    return _find_entries(location, _read_node(location, "") or _Node("", None, {}))


def read_remote_entries(url: str) -> list[ImageEntry]:
    location = RemoteLocation(url)
    if (root := _read_node(location, "")) is None:
        raise FileError(f"{url} is not a Zarr, or access was denied; other formats are read only from disk")
    return [replace(entry, url=url) for entry in _find_entries(location, root)]


def _read_node(location: ZarrLocation, key: str) -> _Node | None:
    if (document := location.read_json(key, "zarr.json")) is not None:
        return _Node(
            key, document if document["node_type"] == "array" else None, document.get("attributes") or {}
        )
    if (document := location.read_json(key, ".zarray")) is not None:
        return _Node(key, document, {})
    attributes = location.read_json(key, ".zattrs")
    if attributes is None and location.read_json(key, ".zgroup") is None:
        return None
    return _Node(key, None, attributes or {})


def _read_member(location: ZarrLocation, parent: _Node, path: str) -> _Node:
    """Return a node that the metadata of `parent` lists."""
    if (node := _read_node(location, key := join_keys(parent.key, path))) is None:
        raise create_truncation_error(location.name, f"{key} is missing")
    return node


def _validate_version(location: ZarrLocation, ome: JsonObject) -> None:
    for part in (ome, *ome.get("multiscales", ()), ome.get("plate", {}), ome.get("well", {})):
        is_ome = part is not ome or any(key in ome for key in ("multiscales", "plate", "well", "scene"))
        if is_ome and (version := part.get("version")) is not None:
            match = re.match(r"(\d+)\.(\d+)", str(version))
            if not match or (int(match[1]), int(match[2])) > _NEWEST_VERSION:
                raise FileError(
                    f"{location.name} has OME-Zarr version {version}, but the newest that can be read is "
                    f"{'.'.join(map(str, _NEWEST_VERSION))}; upgrade Lowlight, or export that version"
                )


def _find_entries(
    location: ZarrLocation, node: _Node, depth: int = 0, scene_transforms: Sequence[JsonObject] = ()
) -> list[ImageEntry]:
    if node.array_document is not None:
        return _create_plain_entries(location, node.key, node.array_document)
    ome = node.ome
    _validate_version(location, {"scene": None, **ome} if "ome" in node.attributes else ome)
    if "multiscales" in ome:
        return [_create_entry(location, node, item, scene_transforms) for item in ome["multiscales"]]
    if depth >= _MAX_GROUP_DEPTH:
        return []
    if "plate" in ome:
        entries = _find_plate_entries(location, node, depth)
    elif "well" in ome:
        fields = (_read_member(location, node, image["path"]) for image in ome["well"]["images"])
        entries = [entry for field in fields for entry in _find_entries(location, field, depth + 1)]
    else:
        entries = []
        transforms = (ome.get("scene") or {}).get("coordinateTransformations", ())
        for child in _list_children(location, node):
            own_transforms = [
                item
                for item in transforms
                if join_keys(node.key, get_reference(item, "input", "path") or "") == child.key
            ]
            entries += _find_entries(location, child, depth + 1, own_transforms)
    if "bioformats2raw.layout" in ome:
        entries = _add_ome_xml(location, node, entries)
    return entries


def _list_children(location: ZarrLocation, node: _Node) -> Iterator[_Node]:
    """Yield the members of a group. HTTP cannot list a directory, so the metadata is used where it can be."""
    paths = node.attributes.get(MEMBERS_ATTRIBUTE)
    is_collection = "bioformats2raw.layout" in node.ome
    if not paths and is_collection and (series_node := _read_node(location, join_keys(node.key, "OME"))):
        paths = series_node.ome.get("series")
    if paths:
        yield from (_read_member(location, node, path) for path in paths)
        return
    names = set(location.list_directories(node.key)) - {"labels"}
    if not names and is_collection:
        nodes = (_read_node(location, join_keys(node.key, str(index))) for index in count())
        yield from filter(None, takewhile(bool, nodes))
    if scene := node.ome.get("scene"):
        transforms = scene.get("coordinateTransformations", ())
        paths = {get_reference(item, end, "path") for item in transforms for end in ("input", "output")}
        names = (names | paths) - {None, "coordinateTransformations"}
    keys = (join_keys(node.key, name) for name in sorted(names, key=get_natural_sort_key))
    yield from filter(None, (_read_node(location, key) for key in keys))


def _find_plate_entries(location: ZarrLocation, node: _Node, depth: int) -> list[ImageEntry]:
    fields = node.ome["plate"]
    rows, columns = ([str(item["name"]) for item in fields[key]] for key in ("rows", "columns"))
    plate = Plate(name=str(fields.get("name") or ""), rows=rows, columns=columns)

    def find_well_entries(path: str) -> list[ImageEntry]:
        row, _, column = path.partition("/")
        entries = _find_entries(location, _read_member(location, node, path), depth + 1)
        return [
            replace(
                entry,
                metadata=entry.metadata | {"well": Well(row=row, column=column, field=field, plate=plate)},
            )
            for field, entry in enumerate(entries)
        ]

    paths = [well["path"] for well in fields["wells"]]
    with ThreadPoolExecutor(_REQUEST_THREAD_COUNT if isinstance(location, RemoteLocation) else 1) as pool:
        return [entry for entries in pool.map(find_well_entries, paths) for entry in entries]


def _add_ome_xml(location: ZarrLocation, node: _Node, entries: list[ImageEntry]) -> list[ImageEntry]:
    """Add the names, optics and positions of a collection's OME-XML, which lists the images in order."""
    text = location.read_document(join_keys(node.key, OME_XML_KEY))
    document = OmeDocument(ElementTree.fromstring(text or "<OME/>"))
    if len(document.images) != len(entries):
        return entries
    return [
        replace(
            entry,
            name=entry.name if "well" in entry.metadata else image.get("Name") or entry.name,
            metadata=document.parse_metadata(image) | entry.metadata,
        )
        for entry, image in zip(entries, document.images, strict=True)
    ]


def _create_plain_entries(location: ZarrLocation, key: str, document: dict[str, Any]) -> list[ImageEntry]:
    if len(document["shape"]) < 2 or not all(document["shape"]):
        return []
    source = ZarrArray(location, key, document)
    metadata = Metadata(axes_source="the array's shape, as this Zarr has no OME metadata")
    return [
        ImageEntry(
            name=key,
            levels=[source],
            axes=get_default_axes(source.shape),
            files=location.files,
            metadata=metadata,
        )
    ]


def _create_entry(
    location: ZarrLocation, node: _Node, multiscale: JsonObject, scene_transforms: Sequence[JsonObject]
) -> ImageEntry:
    embedded_json = node.attributes.get(EMBEDDED_ATTRIBUTE)

    def open_array(array_node: _Node) -> ZarrArray:
        if array_node.array_document is None:
            raise FileError(f"{location.name} is damaged: {array_node.key} is not an array")
        return ZarrArray(
            location, array_node.key, array_node.array_document, is_dense=embedded_json is not None
        )

    def read_parameters(path: str) -> Array:
        array = open_array(_read_member(location, node, path))
        return array[get_full_window([min(size, _MAX_TRANSFORM_SIDE) for size in array.shape[:2]])]

    first_path, *coarser_paths = (dataset["path"] for dataset in multiscale["datasets"])
    coarser_nodes = filter(None, (_read_node(location, join_keys(node.key, path)) for path in coarser_paths))
    levels = list(map(open_array, (_read_member(location, node, first_path), *coarser_nodes)))
    shape = levels[0].shape
    geometry = parse_geometry(multiscale, len(shape), scene_transforms, read_parameters)
    omero_channels = (node.ome.get("omero") or {}).get("channels", ())
    if len(omero_channels) != (shape[geometry.axes.index("C")] if "C" in geometry.axes else 1):
        omero_channels = ()
    # The format requires a colour and a range, so Lowlight's may be defaults. Its JSON has the real ones.
    channels = [
        Channel(name=item.get("label")) if embedded_json else _parse_channel(item) for item in omero_channels
    ]
    metadata = build_metadata("the OME-Zarr metadata", channels) | geometry.metadata
    return ImageEntry(
        name=node.key or str(multiscale.get("name") or "").strip("/"),
        levels=levels,
        axes=geometry.axes,
        files=location.files,
        steps=geometry.steps,
        metadata=metadata,
        notes=geometry.notes,
        embedded_json=embedded_json,
    )


def _parse_channel(fields: JsonObject) -> Channel:
    colour, window = parse_colour(fields.get("color")), fields.get("window") or {}
    return Channel(
        name=fields.get("label"),
        colour=colour,
        lut=create_ramp(colour or "FFFFFF")[:, ::-1] if fields.get("inverted") else None,
        display_range=(window.get("start"), window.get("end")),
    )
