"""The images of a TIFF file or a set of files: `dialects` describes them, and `pages` reads them."""

import logging
import math
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, Unpack
from xml.etree import ElementTree

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from lowlight.formats.image_entry import ImageEntry, make_axes_unique
from lowlight.formats.input_file import FileError, InputFile, create_truncation_error, format_incomplete_note
from lowlight.formats.limits import validate_declared_shape
from lowlight.formats.ome_xml.parser import has_external_planes
from lowlight.formats.raw import RawSource
from lowlight.formats.registry import is_metadata_file
from lowlight.formats.tiff import scanimage
from lowlight.formats.tiff.dialects import (
    BASELINE_KINDS,
    INDEXED_KINDS,
    describe_images,
    validate_declared_sizes,
)
from lowlight.formats.tiff.imagej import apply_pixel_values
from lowlight.formats.tiff.metamorph import read_nd_entries
from lowlight.formats.tiff.orientation import apply_orientation
from lowlight.formats.tiff.pages import AnyPage, SourceBuilder
from lowlight.formats.tiff.series_metadata import DescribedSeries

_CONTIGUOUS_KINDS = ("imagej", "shaped", "stk", "nih")
# Up to this many bytes after the pixels of a single plane are metadata, not the start of more planes.
_MAX_TRAILER_BYTES = 4096
# Beyond this size the offsets of ScanImage before 2016 overflow, and tifffile must extrapolate them.
# Extrapolation can lose the last page, so smaller files follow their chain of IFDs.
_SCANIMAGE_OVERFLOW_BYTES = 2**31


class _OpenOptions(TypedDict, total=False):
    omexml: str
    is_ome: bool
    is_mmstack: bool
    is_ndtiff: bool
    is_stk: bool
    is_scanimage: bool


def read_entries(path: Path) -> list[ImageEntry]:
    if is_metadata_file(path):
        return read_nd_entries(path) if path.suffix.lower() == ".nd" else _read_companion_entries(path)
    with _open_tiff(path) as tiff:
        root = None if tiff.is_mmstack else _parse_ome_xml(tiff)
        reference = None if root is None else root.find("{*}BinaryOnly")
        if reference is None:
            return _create_entries(tiff, path)
        metadata_path = path.with_name(Path(reference.get("MetadataFile", "metadata")).name)
        if metadata_path == path or not metadata_path.is_file():
            note = f"This is one file of a set whose metadata is in {metadata_path.name}, which is missing."
            return [replace(entry, notes=(*entry.notes, note)) for entry in _create_entries(tiff, path)]
    if is_metadata_file(metadata_path):
        return _read_companion_entries(metadata_path)
    with _open_tiff(metadata_path) as tiff:
        return _create_entries(tiff, metadata_path)


def read_single_file_entries(path: Path) -> list[ImageEntry]:
    """Return only the planes that are stored in `path`, even if it is part of a set."""
    with _open_tiff(path, is_mmstack=False, is_ndtiff=False) as tiff:
        root = _parse_ome_xml(tiff)
        if root is None or not has_external_planes(root, path):
            return _create_entries(tiff, path)
    # Prairie View's OME files also have MetaMorph (STK) tags, whose values are invalid.
    with _open_tiff(path, is_mmstack=False, is_ndtiff=False, is_ome=False, is_stk=False) as tiff:
        return _create_entries(tiff, path)


def _parse_ome_xml(tiff: TiffFile) -> ElementTree.Element | None:
    return ElementTree.fromstring(tiff.ome_metadata or "") if tiff.is_ome else None


def _read_companion_entries(path: Path) -> list[ImageEntry]:
    root = ElementTree.parse(path).getroot()
    file_names = [Path(uuid.get("FileName", "")).name for uuid in root.iterfind(".//{*}UUID")]
    if not file_names:
        return []
    root.attrib.pop("UUID", None)  # tifffile would use the companion file's UUID as that of the TIFF
    with _open_tiff(path.with_name(file_names[0]), omexml=ElementTree.tostring(root, "unicode")) as tiff:
        return [
            replace(entry, files=(*entry.files, InputFile(path))) for entry in _create_entries(tiff, path)
        ]


@contextmanager
def _open_tiff(path: Path, **options: Unpack[_OpenOptions]) -> Iterator[TiffFile]:
    """Open `path` with this thread's tifffile log suppressed. Relevant messages become errors."""
    thread_id, log_messages = threading.get_ident(), []

    def capture_record(record: logging.LogRecord) -> bool:
        if record.thread == thread_id:
            log_messages.append(record.getMessage())
        return record.thread != thread_id

    if path.stat().st_size < _SCANIMAGE_OVERFLOW_BYTES:
        options["is_scanimage"] = False
    logger = logging.getLogger("tifffile")
    logger.addFilter(capture_record)
    try:
        with TiffFile(path, **options) as tiff:
            if not tiff.pages:
                raise create_truncation_error(path, "it has no image file directory")
            # IFDs and metadata are often last in the file. Only the log reports a truncated description.
            if any("TiffTag 270 " in message and "offset" in message for message in log_messages):
                raise create_truncation_error(path, "its ImageDescription tag is incomplete")
            yield tiff
    finally:
        logger.removeFilter(capture_record)


def _create_entries(tiff: TiffFile, path: Path) -> list[ImageEntry]:
    validate_declared_sizes(tiff, path)
    if scanimage.is_scanimage(
        tiff
    ):  # its chain of IFDs may end with the offset of a page that was never written
        return [_create_entry(tiff, scanimage.describe_series(tiff), SourceBuilder(), path)]
    all_series = [series for series in tiff.series if math.prod(series.shape)]
    if not any(series.kind in INDEXED_KINDS for series in all_series):
        _check_complete(tiff, all_series, path)
    # Skip thumbnails.
    all_series = [series for series in all_series if not series.keyframe.is_reduced] or all_series
    builder = SourceBuilder()
    return [_create_entry(tiff, image, builder, path) for image in describe_images(tiff, all_series)]


def _check_complete(tiff: TiffFile, all_series: list[TiffPageSeries], path: Path) -> None:
    """Raise for a truncated file, which tifffile would read as a smaller image."""
    if not tiff.is_lsm:  # its offsets overflow beyond 4 GB
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        next_offset = tiff.filehandle.read(tiff.tiff.offsetsize)
        if len(next_offset) < tiff.tiff.offsetsize or struct.unpack(tiff.tiff.offsetformat, next_offset)[0]:
            raise create_truncation_error(path, f"it ends after {len(tiff.pages)} page(s)")
    first_page = tiff.pages.first
    # A program that extracts one plane may copy the description; that file ends shortly after the plane.
    if tiff.is_imagej and all_series and all_series[0].kind in BASELINE_KINDS and first_page.is_final:
        expected_count = (tiff.imagej_metadata or {}).get("images", 1)
        trailer_bytes = tiff.filehandle.size - (first_page.dataoffsets[0] + first_page.nbytes)
        if len(tiff.pages) < expected_count and trailer_bytes > _MAX_TRAILER_BYTES:
            raise create_truncation_error(path, f"it is too small for its {expected_count} planes")


def _create_entry(tiff: TiffFile, image: DescribedSeries, builder: SourceBuilder, path: Path) -> ImageEntry:
    series = image.series
    axes, shape, keyframe = make_axes_unique(series.axes.upper()), tuple(series.shape), series.keyframe
    validate_declared_shape(path, shape)
    pages, notes = _list_pages(series), list(image.notes)
    present_pages = [page for page in pages if page is not None]
    entry = ImageEntry(
        name=series.name,
        levels=[],
        axes=axes,
        files=tuple(dict.fromkeys(map(builder.get_file, present_pages))),
        steps=image.steps,
        metadata=image.metadata,
        embedded_json=image.embedded_json,
    )
    try:
        if "Y" not in axes or "X" not in axes or keyframe.dtype is None:
            raise FileError(
                f"{path} holds no image: its pixels have the axes {axes} and the type {keyframe.dtype}"
            )
        missing_count = len(pages) - len(present_pages)
        # An aborted acquisition lacks only its last pages.
        if series.kind in INDEXED_KINDS and missing_count and pages.index(None) == len(present_pages):
            step_count = len(present_pages) * shape[0] // len(pages)
            if step_count:
                notes.append(format_incomplete_note(axes[0], step_count, shape[0]))
                present_pages = present_pages[: step_count * len(pages) // shape[0]]
                shape, missing_count = (step_count, *shape[1:]), 0
        if missing_count:
            raise create_truncation_error(
                path, f"{missing_count} of its {len(pages)} planes, or the files that hold them, are missing"
            )
        levels = [builder.create_source(series, present_pages, shape)]
        for level in series.levels[1:]:
            if level.axes == series.axes and None not in (level_pages := _list_pages(level)):
                present_pages = [page for page in level_pages if page is not None]
                levels.append(builder.create_source(level, present_pages, tuple(level.shape)))
    except FileError as error:
        placeholder = RawSource(builder.get_file(keyframe), 0, shape, np.dtype(keyframe.dtype))
        return replace(entry, levels=[placeholder], error=FileError(*error.args))
    if series.kind in BASELINE_KINDS and _has_colour_table(keyframe):
        notes.append(
            "The pixels are indices into a colour table, not intensities; convert the file to grey or RGB."
        )
    if keyframe.photometric == PHOTOMETRIC.MINISWHITE and image.embedded_json is None:
        notes.append(
            "The file displays 0 as white. The values are read as stored, with an inverted lookup table."
        )
    entry = replace(entry, levels=levels, notes=tuple(notes))
    if tiff.is_imagej and series.kind in ("imagej", "appended"):
        entry = apply_pixel_values(entry, tiff.imagej_metadata or {})
    return apply_orientation(entry, keyframe)


def _list_pages(series: TiffPageSeries) -> Sequence[AnyPage | None]:
    """Return the pages of `series`, None where missing; only the first if the pixel data is contiguous."""
    if series.kind in _CONTIGUOUS_KINDS and series.dataoffset is not None:
        return [series.keyframe]
    return list(series)


def _has_colour_table(page: TiffPage) -> bool:
    """Return whether `page` has a palette whose brightness is not monotonic."""
    if page.photometric != PHOTOMETRIC.PALETTE or page.colormap is None:
        return False
    increments = np.diff(np.trim_zeros(page.colormap.sum(axis=0, dtype=np.int64), "b"))
    return bool((increments < 0).any() and (increments > 0).any())
