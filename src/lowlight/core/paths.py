"""Validation and classification of file system paths."""

import os
from pathlib import Path

type PathLike = str | os.PathLike[str]

_ZARR_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray")


def parse_path(path: PathLike) -> Path:
    """Convert a path argument to a `Path`, expanding ``~``.

    Parameters
    ----------
    path : str or os.PathLike
        A local path. It need not exist.

    Raises
    ------
    ValueError
        If `path` is empty, a URL, or of another type.
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(f"path must be the name of a file, not {path!r:.60}")
    if "://" in os.fspath(path):
        raise ValueError(
            f"{path} is a URL, but a path on disk is required; only an OME-Zarr input can be remote"
        )
    # Only the text shows that "./~name" is literal, and an unknown user is part of a file's name.
    text = os.fspath(path)
    expanded_path = Path(os.path.expanduser(text))  # noqa: PTH111
    # A relative Path drops "./", so it would be expanded if it were parsed again.
    is_ambiguous = os.path.expanduser(expanded_path) != str(expanded_path)  # noqa: PTH111
    return expanded_path.absolute() if is_ambiguous else expanded_path


def is_zarr_directory(path: Path) -> bool:
    """Return whether `path` is a Zarr group or array, in Zarr format 2 or 3."""
    return any((path / name).is_file() for name in _ZARR_METADATA_NAMES)
