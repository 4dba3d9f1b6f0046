"""The registry of file formats. A format's module, and so its library, is imported on first use.

To add a format, write a `Reader` and add one `ImageFormat` to `FORMATS`; `png_jpeg` is the shortest example.
A reader only describes the images of one file. Shared code rejects empty files, converts library errors to
`FileError`, selects an image, stacks files, builds the dask array, and declares `ImageEntry.files` as its
``input_paths``. For napari to offer the format, also add its suffixes to ``napari.yaml``.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol, cast

from lowlight.core.paths import PathLike, is_zarr_directory
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.input_file import FileError

if TYPE_CHECKING:
    from lowlight.formats.write_request import CollectionRequest, WriteRequest


class Reader(Protocol):
    def __call__(self, path: Path, /) -> list[ImageEntry]:
        """Return the images of `path` in file order. Defer reading pixels where the format allows it."""


class Writer(Protocol):
    def __call__(self, request: WriteRequest, /) -> list[str]:
        """Write `request.stack` inside ``request.stage_output``, and return the warning messages."""


class CollectionWriter(Protocol):
    def __call__(self, collection: CollectionRequest, /) -> list[str]:
        """Write two or more images inside ``collection.stage_output``, and return the warning messages."""


@dataclass(frozen=True)
class ImageFormat:
    """A file format. Functions are named as ``module:function``, relative to this package."""

    name: str
    suffixes: tuple[str, ...]
    """In lower case. Where several match a file name, the longest is used."""
    reader: str
    single_file_reader: str | None = None
    """If an image can span several files: a `Reader` that ignores the other files of the set."""
    metadata_suffixes: tuple[str, ...] = ()
    """Those of `suffixes` whose files describe a set of files and hold no pixels."""
    is_image_directory: Callable[[Path], bool] | None = None
    """If an image is a directory: recognises one by its content, whatever its name."""
    writer: str | None = None
    write_suffixes: tuple[str, ...] = ()
    collection_writer: str | None = None
    """If a file can hold several images: a `CollectionWriter`."""

    def load_reader(self, single_file: bool = False) -> Reader:
        return cast(Reader, _load_function((single_file and self.single_file_reader) or self.reader))

    def load_writer(self) -> Writer:
        assert self.writer is not None
        return cast(Writer, _load_function(self.writer))

    def load_collection_writer(self) -> CollectionWriter:
        if self.collection_writer is None:
            raise ValueError(f"{self.name} output holds one image; write several to .ome.tif or .ome.zarr")
        return cast(CollectionWriter, _load_function(self.collection_writer))


def _load_function(name: str) -> object:
    return resolve_name(f"lowlight.formats.{name}")


_FITS_SUFFIXES = (".fits", ".fit", ".fts")
_FITS_WRITE_SUFFIXES = (
    *(suffix + compression for compression in ("", ".gz", ".fz") for suffix in _FITS_SUFFIXES),
    ".fz",
)

FORMATS = (
    ImageFormat(
        "TIFF",
        (
            *(".ome.tif", ".ome.tiff", ".ome.btf", ".ome.tf8", ".companion.ome"),
            *(".tif", ".tiff", ".btf", ".tf8", ".lsm", ".stk", ".nd"),
        ),
        "tiff.reader:read_entries",
        single_file_reader="tiff.reader:read_single_file_entries",
        metadata_suffixes=(".companion.ome", ".nd"),
        writer="tiff.writer:write_tiff",
        write_suffixes=(".ome.tif", ".ome.tiff", ".tif", ".tiff"),
        collection_writer="tiff.writer:write_tiff_collection",
    ),
    ImageFormat(
        "OME-Zarr",
        (".ome.zarr", ".zarr", ".ome.zarr.zip", ".zarr.zip", ".ozx"),
        "ome_zarr.reader:read_entries",
        is_image_directory=is_zarr_directory,
        writer="ome_zarr.writer:write_ome_zarr",
        write_suffixes=(".ome.zarr", ".zarr"),
        collection_writer="ome_zarr.collection:write_ome_zarr_collection",
    ),
    ImageFormat(
        "FITS",
        (*_FITS_WRITE_SUFFIXES, *(f"{suffix}.bz2" for suffix in _FITS_SUFFIXES)),
        "fits.reader:read_entries",
        writer="fits.writer:write_fits",
        write_suffixes=_FITS_WRITE_SUFFIXES,
        collection_writer="fits.writer:write_fits_collection",
    ),
    ImageFormat("PNG", (".png",), "png_jpeg:read_entries"),
    ImageFormat("JPEG", (".jpg", ".jpeg"), "png_jpeg:read_entries"),
    ImageFormat("CZI", (".czi",), "vendors.czi:read_entries"),
    ImageFormat("ND2", (".nd2",), "vendors.nd2:read_entries"),
    ImageFormat("LIF", (".lif",), "vendors.lif:read_entries"),
    ImageFormat("OIB/OIF", (".oib", ".oif"), "vendors.olympus:read_entries"),
    ImageFormat(
        "MRC",
        (".mrc", ".mrcs", ".map", ".rec", ".st", ".mrc.gz", ".map.gz", ".mrc.bz2"),
        "vendors.mrc:read_entries",
    ),
    ImageFormat("DeltaVision", (".dv", ".r3d"), "vendors.mrc:read_entries"),
    ImageFormat("ICS", (".ics",), "vendors.ics:read_entries"),
    ImageFormat("Imaris", (".ims",), "vendors.hdf5:read_entries"),
    ImageFormat("HDF5", (".h5", ".hdf5", ".hdf"), "vendors.hdf5:read_entries"),
)
READ_SUFFIXES = tuple(suffix for image_format in FORMATS for suffix in image_format.suffixes)
WRITE_SUFFIXES = tuple(suffix for image_format in FORMATS for suffix in image_format.write_suffixes)


def is_url(path: object) -> bool:
    """Return whether `path` is an HTTP, HTTPS or S3 address, which is read as an OME-Zarr."""
    return isinstance(path, str) and re.match(r"(https?|s3)://", path, re.IGNORECASE) is not None


def get_image_suffix(path: PathLike) -> str:
    """Return the format suffix of a file name.

    Parameters
    ----------
    path : path
        It need not exist.

    Returns
    -------
    str
        The longest registered suffix, in lower case, such as ``".ome.tif"``; empty if none matches.
    """
    name = Path(path).name.lower()
    suffixes = (suffix for image_format in FORMATS for suffix in image_format.suffixes)
    return max(filter(name.endswith, suffixes), key=len, default="")


def find_directory_format(path: Path) -> ImageFormat | None:
    """Return the format of `path` if it is a directory that is itself an image, such as a Zarr."""
    matches = (item for item in FORMATS if item.is_image_directory and item.is_image_directory(path))
    return next(matches, None)


def is_metadata_file(path: Path) -> bool:
    """Return whether `path` only describes other files, as an OME companion file does."""
    suffix = get_image_suffix(path)
    return any(suffix in image_format.metadata_suffixes for image_format in FORMATS)


def get_input_format(path: Path) -> ImageFormat:
    """Return the format in which `path` is read; raise `FileError` if there is none."""
    # Most ZIP files are not images, so the suffix is not registered and only an explicit path is opened.
    suffix = get_image_suffix(path) or (".zarr.zip" if path.suffix.lower() == ".zip" else "")
    matches = (image_format for image_format in FORMATS if suffix in image_format.suffixes)
    if image_format := find_directory_format(path) or next(matches, None):
        return image_format
    *names, last_name = (image_format.name for image_format in FORMATS)
    raise FileError(f"{path} is not in a known format: use {', '.join(names)} or {last_name}")


def get_output_format(path: Path) -> ImageFormat:
    """Return the format in which `path` is written; raise `ValueError` if there is none."""
    suffix = get_image_suffix(path)
    for image_format in FORMATS:
        if suffix in image_format.write_suffixes:
            return image_format
    raise ValueError(f"{path} must end in .ome.tif, .tif, .ome.zarr or .fits, which selects the format")
