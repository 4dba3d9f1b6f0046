"""Writing FITS: one image in the primary HDU, or several with the other HDUs of their input."""

import base64
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
from astropy.io import fits

from lowlight.core.progress import ProgressCallback, ignore_progress
from lowlight.core.types import Array, Window
from lowlight.formats.fits.cards import create_output_header, replace_non_ascii
from lowlight.formats.fits.checksum import write_header
from lowlight.formats.fits.compression import compress_tiles, compress_with_gzip
from lowlight.formats.fits.container import open_hdus, suppress_astropy_warnings
from lowlight.formats.fits.header import (
    BLOCK_BYTES,
    BZERO_BY_DTYPE,
    DTYPES_BY_BITPIX,
    NAME_KEYWORD,
    create_image_header,
)
from lowlight.formats.fits.template import Template
from lowlight.formats.input_file import InputFile
from lowlight.formats.raw import RawSink, check_free_space, hide_magic_bytes
from lowlight.formats.streaming.chunks import ChunkWriter, WriteChunks
from lowlight.formats.streaming.executor import stream_chunks
from lowlight.formats.write_request import CollectionRequest, WriteRequest

_FALLBACK_DTYPES = {"bool": "uint8", "float16": "float32"}
_COMPRESSORS = {".gz": compress_with_gzip, ".fz": compress_tiles}


@dataclass(frozen=True, eq=False)
class _ShiftedSink(RawSink):
    """Subtracts BZERO, which is half the range of the dtype, by flipping the most significant bit."""

    def __setitem__(self, window: Window, pixels: Array) -> None:
        shifted = pixels ^ pixels.dtype.type(BZERO_BY_DTYPE[pixels.dtype.name])
        super().__setitem__(window, shifted.view(self.stored_dtype.newbyteorder("=")))


def write_fits(request: WriteRequest) -> list[str]:
    with request.stage_output() as path:
        return _write_file(path, [request], is_collection=False)


def write_fits_collection(collection: CollectionRequest) -> list[str]:
    """Write each image as an extension. An error map is the ERR extension of the image before it."""
    with collection.stage_output() as path:
        return _write_file(path, collection, is_collection=True)


def _write_file(path: Path, requests: Iterable[WriteRequest], is_collection: bool) -> list[str]:
    compress = _COMPRESSORS.get(path.suffix.lower())
    plain_path = path.with_name("uncompressed") if compress else path
    with plain_path.open("w+b") as handle:
        writer = _FileWriter(plain_path, handle, is_collection)
        messages = [message for part in map(writer.append_image, requests) for message in part]
        writer.finish_file()
    if compress:
        compress(plain_path, path, writer.report_progress)
    return messages


class _FileWriter:
    """Appends HDUs to an uncompressed file. Between calls, `handle` is at the end of the file."""

    def __init__(self, path: Path, handle: IO[bytes], is_collection: bool):
        self._path, self._handle, self._is_collection = path, handle, is_collection
        self._template: Template | None = None
        self._version = 0
        self._wcs_tables: dict[str, None] = {}
        # The image that an error map would describe.
        self._is_after_image = False
        self._template_index: int | None = None
        self.report_progress: ProgressCallback = ignore_progress

    def append_image(self, request: WriteRequest) -> list[str]:
        """Write the image of `request`, and return the warning messages."""
        is_error_map = request.stack.metadata["lowlight"].get("quantity") == "std"
        if is_error_map and self._is_after_image and request.dtype.kind != "f":
            request = replace(request, dtype=np.dtype(np.float32))
        self.report_progress = request.report_progress
        converter = request.create_converter(_FALLBACK_DTYPES)
        dtype = converter.stored_dtype
        with suppress_astropy_warnings():
            if is_error_map and self._is_after_image:
                identity_cards = self._start_error_map()
            else:
                identity_cards = self._start_image(request, is_error_map)
            inherited_cards: Sequence[fits.Card] = ()
            if self._template and self._template_index:
                inherited_cards = self._template.get_inherited_cards(self._template_index)
            is_primary = not self._handle.tell()
            header, mapping, messages = create_output_header(
                request, dtype, is_primary, identity_cards, inherited_cards
            )
            header_offset = self._handle.tell()
            data_offset = header_offset + self._handle.write(header.tostring().encode("ascii"))
        self._is_after_image = not is_error_map
        if "fits_tables" in request.stack.metadata and not messages and self._template_index is None:
            self._wcs_tables[request.stack.metadata["fits_tables"]] = None

        data_bytes = request.pixel_count * dtype.itemsize
        check_free_space(self._path, data_bytes)
        self._handle.flush()  # the sink writes through handles of its own
        self._handle.truncate(data_offset + data_bytes + -data_bytes % BLOCK_BYTES)
        sink_class = _ShiftedSink if dtype.name in BZERO_BY_DTYPE else RawSink
        stored_dtype = np.dtype(DTYPES_BY_BITPIX[header["BITPIX"]])
        sink = sink_class(self._path, data_offset, mapping.stored_shape, stored_dtype)
        with hide_magic_bytes(self._path, len(b"SIMPLE")):
            counts = stream_chunks(
                WriteChunks(request.stack.data, mapping),
                ChunkWriter(sink, mapping, converter),
                request.report_progress,
            )
        with suppress_astropy_warnings():
            write_header(self._handle, header_offset, header, data_bytes)
        self._handle.flush()
        self._handle.seek(0, os.SEEK_END)
        return messages + converter.format_warnings(counts, request.pixel_count)

    def finish_file(self) -> None:
        for tables in self._wcs_tables:
            self._handle.write(base64.b64decode(tables))
        if self._template is None:
            return
        with suppress_astropy_warnings():
            self._template.finish_file(self._handle)
            self._handle.flush()
            primary, *extensions = open_hdus(InputFile(self._path))
            if primary.header.get("NEXTEND", len(extensions)) != len(extensions):
                primary.header["NEXTEND"] = len(extensions)
                write_header(self._handle, 0, primary.header, primary.size)

    def _start_image(self, request: WriteRequest, is_error_map: bool) -> list[fits.Card]:
        """Write the HDUs that precede an image, and return the cards that name it."""
        if not self._handle.tell() and not is_error_map:
            self._template = Template.from_request(request)
        self._version += 1
        self._template_index = self._template.find_image(request) if self._template else None
        if self._template and self._template_index is not None:
            self._template.start_image(self._handle, self._template_index)
            return self._template.get_identity_cards(self._template_index)
        if not self._is_collection:
            return []
        if not self._handle.tell():
            write_header(self._handle, 0, create_image_header((), np.dtype(np.uint8), is_primary=True), 0)
        cards = [fits.Card("EXTNAME", "ERR" if is_error_map else "SCI"), fits.Card("EXTVER", self._version)]
        return cards + [fits.Card(NAME_KEYWORD, replace_non_ascii(request.name))] * bool(request.name)

    def _start_error_map(self) -> list[fits.Card]:
        """Write the HDUs that precede the error map of the last image, and return the cards that name it."""
        if self._template is None or self._template_index is None:
            return [fits.Card("EXTNAME", "ERR"), fits.Card("EXTVER", self._version)]
        if (index := self._template.start_error_map(self._handle, self._template_index)) is not None:
            return self._template.get_identity_cards(index)
        return self._template.create_error_cards(self._template_index)
