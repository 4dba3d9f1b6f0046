"""The public readers: list the images at a path, select one, and return it as a lazy array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

from lowlight.core.diagnostics import emit_warnings
from lowlight.core.slices import get_full_window
from lowlight.core.stack import Stack
from lowlight.core.types import PixelArray
from lowlight.formats.auxiliary import (
    ExtensionEntry,
    FlaggedSource,
    FlagSpec,
    find_auxiliary_entries,
)
from lowlight.formats.file_array import create_file_array
from lowlight.formats.image_entry import ImageEntry, ImageInfo
from lowlight.formats.image_selection import (
    PathOrPaths,
    format_listing,
    open_entries,
    open_image,
)


def read(
    path: PathOrPaths, image: int | str | None = None, *, flags: FlagSpec = None, load: int = 0
) -> Stack:
    """Open an image lazily, with its axes, voxel size and channel names.

    Parameters
    ----------
    path : path, or list of paths
        A file, a Zarr, or the ``http(s)://`` or ``s3://`` URL of a Zarr. The files of a directory, a glob
        pattern or a list are stacked along a new first axis: a list in the given order, the others in natural
        order.
    image : int or str, optional
        The index or the name of one of the file's `contents`. By default the first.
    flags : int or str, optional
        The bits of a FITS file's DQ or MASK extension that make a pixel NaN: a mask, "all", "none", values or
        names such as "4,256" or "DO_NOT_USE,SATURATED", or with "~" first, all but those. By default, the
        bits that the mission defines as unusable, or all if the mission is unknown.
    load : int
        An image of at most this many pixels is read immediately, as a NumPy array, without importing dask.

    Returns
    -------
    Stack
        Its data is a dask array. ``metadata["notes"]`` has messages for the user about the file, and
        ``metadata["files"]`` the paths of the files that hold the image.

    Raises
    ------
    ValueError
        If the file holds no image, or is truncated or damaged.
    """
    entries, index = open_image(path, image)
    notes = []
    if image is None and sum(other.role == "image" for other in entries) > 1:
        notes.append(
            f"The file holds several images, and number {index} was read: {format_listing(entries)}."
        )
    return _create_stack(entries, index, flags, load, notes)


def read_all(path: PathOrPaths, *, flags: FlagSpec = None, load: int = 0) -> Sequence[Stack]:
    """Open every position, scene, well and field of a file, which is parsed once.

    Parameters
    ----------
    path, flags, load
        As for `read`.

    Returns
    -------
    sequence of Stack
        The `contents` whose role is ``"image"``, or all if there is none, as in a file of masks.
        Each is created when it is indexed, and an unreadable one
        raises only then. ``metadata["image_index"]`` selects the same image in `read`. `write_all` repeats
        the tables, flags and other extensions of a FITS file around these images.
    """
    entries = open_entries(path)
    indices = [index for index, entry in enumerate(entries) if entry.role == "image"]
    return _StackSequence(entries, indices or list(range(len(entries))), flags, load)


def list_input_files(path: PathOrPaths) -> tuple[Path, ...]:
    """Return the absolute path of every file that the images at `path` depend on, such as an OME-TIFF set."""
    return tuple(dict.fromkeys(file.path for entry in open_entries(path) for file in entry.files))


@dataclass(frozen=True, eq=False)
class _StackSequence(Sequence[Stack]):
    entries: list[ImageEntry]
    indices: list[int]
    flags: FlagSpec
    load: int

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, key: int) -> Stack: ...
    @overload
    def __getitem__(self, key: slice) -> Sequence[Stack]: ...
    def __getitem__(self, key: int | slice) -> Stack | Sequence[Stack]:
        if isinstance(key, slice):
            return _StackSequence(self.entries, self.indices[key], self.flags, self.load)
        stack = _create_stack(self.entries, self.indices[key], self.flags, self.load)
        if isinstance(entry := self.entries[self.indices[key]], ExtensionEntry) and entry.layout:
            stack.metadata["fits_layout"] = entry.layout
        return stack


def _create_stack(
    entries: list[ImageEntry], index: int, flags: FlagSpec, load: int, file_notes: Sequence[str] = ()
) -> Stack:
    entry = entries[index]
    entry.raise_if_unreadable()
    source, notes = entry.source, [*entry.notes, *file_notes]
    flag_entries = find_auxiliary_entries(entries, entry, "flags") if entry.role == "image" else []
    bit_masks = [item.flag_convention.parse_bits(flags) for item in flag_entries]
    for item, bits in zip(flag_entries, bit_masks, strict=True):
        if bits:
            item.raise_if_unreadable()
            convention = item.flag_convention
            source = FlaggedSource(source, item.source, bits, convention.is_inverted)
            notes.append(
                f"Pixels with {convention.describe_bits(bits)} in {item.name} are missing data (NaN)."
            )
    if entry.role == "image" and (variance_entries := find_auxiliary_entries(entries, entry, "variance")):
        notes.append(f"{variance_entries[0].name} can be named as the variance.")
    if isinstance(entry, ExtensionEntry):
        emit_warnings(messages := entry.verify_pixels())
        notes += messages
    steps = [entry.steps.get(axis) or (1.0, "") for axis in entry.axes]
    metadata = entry.metadata | {"notes": notes, "files": entry.get_info(index).files, "image_index": index}
    if entry.name:
        metadata.setdefault("image_name", entry.name)
    scale, units = zip(*steps, strict=True)
    if math.prod(source.shape) <= load:
        return Stack(source[get_full_window(source.shape)], entry.axes, scale, units, metadata)
    return Stack(create_file_array(source, entry, index, 0, bit_masks), entry.axes, scale, units, metadata)


def contents(path: PathOrPaths) -> list[ImageInfo]:
    """List the images in a file.

    Parameters
    ----------
    path : path, or list of paths
        As for `read`.

    Returns
    -------
    list of ImageInfo
        The index, name, axes, shape and dtype of each image, in file order.
    """
    return [entry.get_info(index) for index, entry in enumerate(open_entries(path))]


def read_levels(path: PathOrPaths, image: int | str | None = None) -> list[PixelArray]:
    """Open the pyramid of an image lazily.

    Parameters
    ----------
    path, image
        As for `read`.

    Returns
    -------
    list of dask arrays
        One per level, full resolution first. An image without a pyramid has one level.
    """
    entries, index = open_image(path, image)
    entry = entries[index]
    if len(entry.levels) == 1:
        return [read(path, index).data]
    return [create_file_array(source, entry, index, level, None) for level, source in enumerate(entry.levels)]
