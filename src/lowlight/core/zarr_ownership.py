"""Recognition of the Zarr directories that Lowlight wrote, which are the only ones that it may delete."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

EMBEDDED_ATTRIBUTE = "lowlight"
"""The attribute of an image's group that holds the embedded JSON."""
MEMBERS_ATTRIBUTE = "lowlight_images"
"""The attribute of a plate or a collection that lists the paths of its images."""
OME_XML_KEY = "OME/METADATA.ome.xml"

_METADATA_NAME = "zarr.json"
_FILE_BROWSER_NAMES = (".DS_Store", "Thumbs.db", "desktop.ini")


def find_foreign_entry(directory: Path) -> Path | None:
    """Return a file or directory in `directory` that Lowlight did not write; None if there is none."""
    try:
        array_keys, file_keys = _list_own_keys(directory)
    except OSError, ValueError, LookupError, TypeError, RecursionError:
        array_keys, file_keys = set(), set()
    group_keys = {parent for key in (*array_keys, *file_keys) for parent in key.parents}
    own_keys = {*array_keys, *file_keys, *group_keys, *(key / "c" for key in array_keys)}
    own_keys |= {key / _METADATA_NAME for key in (*array_keys, *group_keys)}
    for parent, directory_names, file_names in directory.walk():
        parent_key = PurePosixPath(parent.relative_to(directory).as_posix())
        holds_chunks = any(
            key.name == "c" and key.parent in array_keys for key in (parent_key, *parent_key.parents)
        )
        for name in (*directory_names, *file_names):
            is_own = name.isdecimal() if holds_chunks else parent_key / name in own_keys
            if not is_own and name not in _FILE_BROWSER_NAMES and not name.startswith("._"):
                return parent / name
    return None


def _list_own_keys(directory: Path) -> tuple[set[PurePosixPath], set[PurePosixPath]]:
    """Return the arrays, and the files other than Zarr's own, that the attributes say Lowlight wrote."""
    image_keys = _read_attributes(directory).get(MEMBERS_ATTRIBUTE)
    array_keys = set()
    for image_key in image_keys or [""]:
        attributes = _read_attributes(directory / image_key)
        if EMBEDDED_ATTRIBUTE in attributes:
            datasets = attributes["ome"]["multiscales"][0]["datasets"]
            array_keys |= {PurePosixPath(image_key, dataset["path"]) for dataset in datasets}
    return array_keys, {PurePosixPath(OME_XML_KEY)} if image_keys else set()


def _read_attributes(group_directory: Path) -> dict[str, Any]:
    return dict(json.loads((group_directory / _METADATA_NAME).read_bytes())["attributes"])
