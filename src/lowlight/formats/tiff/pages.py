"""Sources for a TIFF series. Strips and tiles are indexed once, and only those in a window are decoded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tifffile import TiffFile, TiffFrame, TiffPage, TiffPageSeries

from lowlight.core.slices import (
    copy_overlap,
    get_block_window,
    get_full_window,
    get_relative_slices,
    get_window_shape,
    intersect_windows,
    iterate_block_indices,
    normalise_window,
)
from lowlight.core.types import Array, ArraySource, Window
from lowlight.formats.axis_mapping import match_singleton_dims
from lowlight.formats.input_file import (
    BinaryFile,
    InputFile,
    create_truncation_error,
    translate_decoding_errors,
)
from lowlight.formats.limits import validate_decoded_size
from lowlight.formats.raw import RawSource

type AnyPage = TiffPage | TiffFrame


@dataclass(eq=False)
class PageEncoding:
    """The encoding that the pages of one file share with the image file directory (IFD) at `ifd_offset`."""

    file: InputFile
    ifd_offset: int
    raw_dtype: np.dtype | None
    """The stored dtype, if a page is one uncompressed array."""
    segment_shape: tuple[int, ...]
    """The shape of a strip or a tile: separate samples, depth, rows, columns, interleaved samples."""
    _decode: Callable[..., tuple[object, ...]] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return PageEncoding, (self.file, self.ifd_offset, self.raw_dtype, self.segment_shape)

    def decode_segment(self, data: bytes, segment_index: int, jpeg_tables: bytes | None) -> Array:
        if self._decode is None:  # tifffile's decoder is a closure, which cannot be pickled
            with self.file.open() as handle, TiffFile(handle) as tiff:
                tiff.filehandle.seek(self.ifd_offset)
                self._decode = TiffPage(tiff, index=0).decode
        return np.asarray(self._decode(data, segment_index, jpegtables=jpeg_tables)[0])[None]


class PageLocation(NamedTuple):
    """The position in the file of each strip or tile of a page."""

    encoding: PageEncoding
    offsets: tuple[int, ...]
    byte_counts: tuple[int, ...]
    jpeg_tables: bytes | None


@dataclass(frozen=True, eq=False)
class PageSource:
    """`pages` in C order over the leading dimensions of `shape`."""

    pages: list[PageLocation]
    shape: tuple[int, ...]
    dtype: np.dtype
    page_shape: tuple[int, ...]
    """In the five dimensions of `PageEncoding.segment_shape`."""

    def __getitem__(self, window: Window) -> Array:
        window = normalise_window(window, self.shape)
        pixels = np.empty(get_window_shape(window), self.dtype)
        if not pixels.size:
            return pixels
        page_size = math.prod(self.page_shape)
        page_dim = next(dim for dim in range(len(self.shape) + 1) if math.prod(self.shape[dim:]) == page_size)
        page_indices = [0]
        for part, size in zip(window[:page_dim], self.shape, strict=False):
            pairs = product(page_indices, range(part.start, part.stop))
            page_indices = [outer_index * size + index for outer_index, index in pairs]
        inner_shape, inner_window = self.shape[page_dim:], window[page_dim:]
        # tifffile lets a writer declare any shape for a page. Such a page is read whole, and then reshaped.
        is_aligned = [n for n in inner_shape if n > 1] == [n for n in self.page_shape if n > 1]
        if is_aligned:
            page_window = match_singleton_dims(inner_window, inner_shape, self.page_shape)
        else:
            page_window = get_full_window(self.page_shape)
        blocks = pixels.reshape(
            len(page_indices), *get_window_shape(page_window if is_aligned else inner_window)
        )
        pages_and_blocks = zip((self.pages[index] for index in page_indices), blocks, strict=True)
        for file, group in groupby(pages_and_blocks, lambda pair: pair[0].encoding.file):
            with file.open() as handle, translate_decoding_errors(file.path):
                for page, block in group:
                    target = block if is_aligned else np.empty(self.page_shape, self.dtype)
                    self._read_page(handle, page, page_window, target)
                    if not is_aligned:
                        block[...] = target.reshape(inner_shape)[inner_window]
        return pixels

    def _read_page(self, handle: BinaryFile, page: PageLocation, window: Window, pixels: Array) -> None:
        encoding, segment_shape = page.encoding, page.encoding.segment_shape
        if encoding.raw_dtype is not None and len(page.offsets) == 1:
            source = RawSource(encoding.file, page.offsets[0], self.page_shape, encoding.raw_dtype)
            source.read_into(handle, window, pixels)
            return
        grid_shape = [
            math.ceil(size / step) for size, step in zip(self.page_shape, segment_shape, strict=True)
        ]
        for grid_index in iterate_block_indices(window, segment_shape):
            segment_index = 0
            for index, size in zip(grid_index, grid_shape, strict=True):
                segment_index = segment_index * size + index
            segment_window = get_block_window(grid_index, segment_shape)
            if not page.byte_counts[segment_index]:  # a sparse mosaic omits empty tiles
                pixels[get_relative_slices(intersect_windows(segment_window, window), window)] = 0
                continue
            data = bytearray(page.byte_counts[segment_index])
            encoding.file.read_into(handle, page.offsets[segment_index], data)
            segment = encoding.decode_segment(bytes(data), segment_index, page.jpeg_tables)
            copy_overlap(pixels, window, segment, segment_window)


class SourceBuilder:
    """Creates sources from tifffile's series, with one `InputFile` per path."""

    def __init__(self) -> None:
        self._files: dict[str, InputFile] = {}
        self._encodings: dict[tuple[Path, int], PageEncoding] = {}

    def get_file(self, page: AnyPage) -> InputFile:
        path = page.parent.filehandle.path
        if path not in self._files:
            self._files[path] = InputFile(Path(path))
        return self._files[path]

    def create_source(
        self, series: TiffPageSeries, pages: Sequence[AnyPage], shape: tuple[int, ...]
    ) -> ArraySource:
        """Return the source of `pages`. Raise `FileError` if their pixel data is incomplete."""
        keyframe = series.keyframe
        stored_dtype, page_size = _get_stored_dtype(keyframe), math.prod(keyframe.shaped)
        # ImageJ and MetaMorph write one IFD for a whole stack.
        if len(pages) * page_size < math.prod(shape):
            source = RawSource(self.get_file(keyframe), keyframe.dataoffsets[0], shape, stored_dtype)
            source.check_file_size()
            return source
        locations = [self._locate_page(page) for page in pages]
        encoding, first_offset = locations[0].encoding, locations[0].offsets[0]
        page_bytes = page_size * stored_dtype.itemsize
        if encoding.raw_dtype is not None and all(
            location.encoding is encoding and location.offsets == (first_offset + index * page_bytes,)
            for index, location in enumerate(locations)
        ):
            return RawSource(encoding.file, first_offset, shape, encoding.raw_dtype)
        return PageSource(locations, shape, np.dtype(stored_dtype.name), tuple(keyframe.shaped))

    def _get_encoding(self, file: InputFile, keyframe: TiffPage) -> PageEncoding:
        key = (file.path, keyframe.offset)
        if key not in self._encodings:
            if keyframe.is_tiled:
                row_count, column_count = keyframe.tilelength, keyframe.tilewidth
            else:
                row_count, column_count = keyframe.rowsperstrip, keyframe.imagewidth
            segment_shape = (1, keyframe.tiledepth, row_count, column_count, keyframe.shaped[-1])
            raw_dtype = _get_stored_dtype(keyframe) if keyframe.is_final else None
            if raw_dtype is None:
                validate_decoded_size(
                    file.path, math.prod(segment_shape) * _get_stored_dtype(keyframe).itemsize
                )
            self._encodings[key] = PageEncoding(file, keyframe.offset, raw_dtype, segment_shape)
        return self._encodings[key]

    def _locate_page(self, page: AnyPage) -> PageLocation:
        keyframe, file = page.keyframe, self.get_file(page)
        assert keyframe is not None
        encoding = self._get_encoding(file, keyframe)
        offsets, byte_counts = tuple(page.dataoffsets), tuple(page.databytecounts)
        segments = list(zip(offsets, byte_counts, strict=False))
        if not segments or not (keyframe.is_tiled or all(offset and size for offset, size in segments)):
            raise create_truncation_error(file.path, "a plane was never written")
        if encoding.raw_dtype is not None and all(
            offset + size == next_offset
            for (offset, size), next_offset in zip(segments, offsets[1:], strict=False)
        ):
            offsets, byte_counts = offsets[:1], (keyframe.nbytes,)
        if (missing_bytes := max(map(sum, zip(offsets, byte_counts, strict=False))) - file.size) > 0:
            raise create_truncation_error(
                file.path, f"at least {missing_bytes:,} bytes of pixels are missing"
            )
        return PageLocation(encoding, offsets, byte_counts, page.jpegtables)


def _get_stored_dtype(page: TiffPage) -> np.dtype:
    assert page.dtype is not None
    return np.dtype(f"{page.parent.byteorder}{page.dtype.str[1:]}")
