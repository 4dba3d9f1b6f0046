"""The public readers of variance, error and weight maps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lowlight.formats.auxiliary import (
    ExtensionEntry,
    VarianceSource,
    find_auxiliary_entries,
)
from lowlight.formats.file_array import create_file_array
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.image_selection import (
    PathOrPaths,
    find_image_index,
    format_listing,
    has_name,
    open_entries,
    open_image,
)

if TYPE_CHECKING:
    import dask.array as da


def read_variance(
    path: PathOrPaths, image: int | str | None = None, name: int | str | None = None
) -> da.Array:
    """Open the variance that a FITS file holds for one of its images, or a weight or error map of its own.

    Parameters
    ----------
    path, image
        As for `read`.
    name : int or str, optional
        The index or the name of the extension. By default the image's first variance or error, else its
        weights, else the image itself if its header or file name states that it is one of those.

    Returns
    -------
    dask array
        float64, in the image's units squared. An error (ERR, RMS) is squared, and a weight (WHT, IVAR) is
        inverted.
    """
    entries, index = open_image(path, image)
    candidates: Sequence[ImageEntry]
    candidates = extensions = find_auxiliary_entries(entries, entries[index], "variance")
    if name is not None:
        candidates = (
            [entry for entry in extensions if has_name(entry, str(name))]
            or [entry for entry in extensions if entry.kind == str(name).strip().upper()]
            or [entries[find_image_index(entries, name, path)]]
        )
        if (
            candidates[0] not in extensions
            and isinstance(name, str)
            and _is_grouped(entries, candidates[0], name)
        ):
            candidates = []
    elif not candidates and _get_variance_exponent(entries[index]):
        candidates = [entries[index]]
    if not candidates:
        kinds = "variance, error or weight (such as VAR, ERR or WHT)" if name is None else name
        raise ValueError(f"{path} has no {kinds} for that image; it holds {format_listing(entries)}")
    return _create_variance_array(entries, candidates[0])


def read_variance_maps(path: PathOrPaths) -> list[tuple[da.Array, int]]:
    """Open a file that holds the uncertainties of another file, with one map for each image of that file.

    Parameters
    ----------
    path : path, or list of paths
        As for `read`. Its pixels are variances unless a FITS header or file name states another convention.

    Returns
    -------
    list of (dask array, int)
        Each variance, and the exponent that converted the stored pixels to it: 2 for errors, -1 for weights.
    """
    entries = open_entries(path)
    maps = [entry for entry in entries if entry.role == "image"]
    maps = [next(iter(find_auxiliary_entries(entries, entry, "variance")), entry) for entry in maps]
    return [
        (_create_variance_array(entries, entry), _get_variance_exponent(entry) or 1)
        for entry in maps or [entry for entry in entries if entry.role == "variance"] or entries[:1]
    ]


def _is_grouped(entries: list[ImageEntry], entry: ImageEntry, name: str) -> bool:
    """Return whether `entry` is the uncertainty of an image, and `name` lacks the version that selects it."""
    is_owned = any(other.role == "image" and other.group_key == entry.group_key for other in entries)
    return is_owned and entry.role == "variance" and "," not in name and not name.isdecimal()


def _get_variance_exponent(entry: ImageEntry) -> int | None:
    """Return the exponent that converts `entry` to a variance; None if no convention is stated."""
    if entry.metadata.get("lowlight", {"quantity": None}).get("quantity") == "std":
        return 2
    is_stated = isinstance(entry, ExtensionEntry) and entry.has_variance_convention
    return entry.variance_exponent if is_stated else None


def _create_variance_array(entries: list[ImageEntry], entry: ImageEntry) -> da.Array:
    entry.raise_if_unreadable()
    source = VarianceSource(entry.source, _get_variance_exponent(entry) or 1)
    return create_file_array(source, entry, entries.index(entry), "variance")
