"""Expansion of a directory or a glob pattern to image files."""

import glob
import os
import re
from pathlib import Path

from lowlight.core.paths import PathLike, parse_path
from lowlight.formats.registry import find_directory_format, get_image_suffix


def get_natural_sort_key(path: PathLike) -> list[str | int]:
    """Return a key that sorts plane2 before plane10."""
    parts = re.split(r"(\d+)", os.fspath(path).lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def list_images(path: PathLike) -> list[Path]:
    """List the image files that `path` refers to.

    Parameters
    ----------
    path : path
        A file, a Zarr, a directory or a glob pattern.

    Returns
    -------
    list of Path
        A file or a Zarr itself; otherwise the image files that are not hidden, in natural order. Never empty.
    """
    path = parse_path(path)
    if path.is_file() or find_directory_format(path):
        return [path]
    if path.is_dir():
        candidates = list(path.iterdir())
    elif re.search(r"[*?[]", str(path)):
        candidates = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    else:
        raise FileNotFoundError(f"{path} does not exist")
    image_paths = sorted(filter(_is_visible_image, sorted(candidates)), key=get_natural_sort_key)
    if not image_paths and path.is_dir():
        raise ValueError(
            f"{path} holds no image files; pass the directory that does, or a pattern like '*/*.tif'"
        )
    if not image_paths:
        raise FileNotFoundError(f"no image file matches {path}")
    return image_paths


def _is_visible_image(path: Path) -> bool:
    # Hidden files include the "._name.tif" that macOS creates on network drives.
    if path.name.startswith(".") or not get_image_suffix(path):
        return False
    return not path.is_dir() or find_directory_format(path) is not None
