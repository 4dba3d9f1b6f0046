"""Expansion of files, directory trees and patterns into the inputs of a batch."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from pathlib import Path

from lowlight.core.paths import parse_path
from lowlight.formats import get_image_suffix, is_url, list_images
from lowlight.formats.paths import get_natural_sort_key
from lowlight.formats.registry import find_directory_format, is_metadata_file

# The directory that holds the planes of an OIF file.
_MEMBER_DIRECTORY_SUFFIX = ".oif.files"


def find_inputs(
    inputs: Iterable[str], is_stacked: bool = False, excluded_directories: Collection[Path] = ()
) -> dict[str, Path]:
    """Return the source of each job, with its directory relative to the input that matched it.

    Parameters
    ----------
    inputs : iterable of str
        Files, directories, glob patterns and URLs. One that matches nothing is a source, whose job fails.
    is_stacked : bool
        Whether each of `inputs` is one source. Otherwise a directory is searched recursively.
    excluded_directories : collection of Path
        Subdirectories that are not searched, such as that of the outputs.
    """
    sources: dict[str, Path] = {}
    excluded = {directory.resolve() for directory in excluded_directories}
    for name in inputs:
        matches = [] if is_stacked or is_url(name) else list(_find_files(name, excluded))
        for source, directory in matches or [(name, Path())]:
            sources.setdefault(source, directory)
    return sources


def list_source_files(source: str | Path) -> list[Path]:
    """Return the files that are read as the stack `source`; empty if there are none."""
    try:
        return list_images(source)
    except OSError, ValueError:  # reported when the job reads `source`
        return []


def _find_files(name: str, excluded: set[Path]) -> Iterator[tuple[str, Path]]:
    root = parse_path(name)
    if root.is_dir() and not find_directory_format(root):
        paths = list(_walk_directory(root, set(excluded)))
    else:
        paths = _sort_set_files_first(list_source_files(root))
        if root.exists():
            root = root.parent
        else:
            root = Path(*takewhile(lambda part: not re.search(r"[*?[]", part), root.parts))
            nested = [item for item in excluded if root.resolve() in item.parents]
            paths = [path for path in paths if not any(map(path.resolve().is_relative_to, nested))]
    for path in paths:
        directory = Path(os.path.relpath(path.parent, root))
        yield str(path), Path() if os.pardir in directory.parts else directory


def _walk_directory(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the images of `directory`, then those of its subdirectories, each visited once."""
    visited.add(directory.resolve())
    yield from _sort_set_files_first(list_source_files(directory))
    for child in sorted(directory.iterdir(), key=get_natural_sort_key):
        is_hidden = child.name.startswith(".") or child.name.lower().endswith(_MEMBER_DIRECTORY_SUFFIX)
        if is_hidden or not child.is_dir() or child.resolve() in visited:
            continue
        if not find_directory_format(child):
            yield from _walk_directory(child, visited)
        elif not get_image_suffix(child):  # `list_images` omits a Zarr without a suffix
            yield child


def _sort_set_files_first(paths: list[Path]) -> list[Path]:
    """A file that describes a set precedes its members, which may not refer to it."""
    return sorted(paths, key=lambda path: not is_metadata_file(path))
