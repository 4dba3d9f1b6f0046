"""Listing of the images at a path, and selection of one by its index or name."""

import os
from collections.abc import Sequence
from numbers import Integral
from typing import cast

from lowlight.core.paths import PathLike, parse_path
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.paths import list_images
from lowlight.formats.registry import is_url
from lowlight.formats.series import open_file, open_series, open_url

type PathOrPaths = PathLike | Sequence[PathLike]

_MAX_LISTED_IMAGES = 6


def open_entries(path: PathOrPaths) -> list[ImageEntry]:
    items = path if isinstance(path, list | tuple) else [cast(PathLike, path)]
    if len(items) == 1 and is_url(items[0]):
        return open_url(str(items[0]))
    if not items:
        raise ValueError("path is an empty list; name at least one file")
    paths = [image_path for item in items for image_path in list_images(item)]
    return open_file(paths[0]) if len(paths) == 1 else open_series(paths)


def open_image(path: PathOrPaths, image: int | str | None) -> tuple[list[ImageEntry], int]:
    """Return all entries of `path`, and the index of the one that `image` selects."""
    entries = open_entries(path)
    if image is None:
        # If `path` is one file of a set with several images, prefer the image that is stored in that file.
        is_local = isinstance(path, str | os.PathLike) and not is_url(path)
        file_path = parse_path(cast(PathLike, path)).absolute() if is_local else None
        ranks = [
            (entry.role != "image", all(file.path != file_path for file in entry.files)) for entry in entries
        ]
        index = ranks.index(min(ranks))
    else:
        index = find_image_index(entries, image, path)
    entries[index].raise_if_unreadable()
    return entries, index


def has_name(entry: ImageEntry, name: str) -> bool:
    """Compare names ignoring case, with or without a FITS version number."""
    entry_name, name = entry.name.casefold(), name.casefold().strip()
    return name in (entry_name, entry_name.partition(",")[0], f"{entry_name},1")


def find_image_index(entries: list[ImageEntry], image: int | str, path: PathOrPaths) -> int:
    if isinstance(image, str):
        matches = [index for index, entry in enumerate(entries) if entry.name == image]
        matches += [index for index, entry in enumerate(entries) if has_name(entry, image)]
        if matches:
            return matches[0]
        image = int(image) if image.isdecimal() else image
    is_integer = isinstance(image, Integral) and not isinstance(image, bool)
    if is_integer and -len(entries) <= int(image) < len(entries):
        return int(image) % len(entries)
    raise ValueError(f"{path} has no image {image!r}; it holds {format_listing(entries)}")


def format_listing(entries: list[ImageEntry]) -> str:
    lines = [str(entry.get_info(index)) for index, entry in enumerate(entries[:_MAX_LISTED_IMAGES])]
    if len(entries) > _MAX_LISTED_IMAGES:
        lines.append(f"and {len(entries) - _MAX_LISTED_IMAGES} more")
    return "; ".join(lines)
