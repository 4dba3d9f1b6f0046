"""The images of a FITS file, with their flags and uncertainties."""

import base64
import io
import math
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from astropy.io import fits

from lowlight.core.metadata import Metadata
from lowlight.core.slices import get_window_shape, normalise_window
from lowlight.core.types import Array, ArraySource, Window
from lowlight.formats.auxiliary import ExtensionEntry, FlagConvention
from lowlight.formats.fits.checksum import compute_checksum
from lowlight.formats.fits.container import (
    copy_hdu,
    open_hdus,
    open_input_file,
    read_stored_header,
    suppress_astropy_warnings,
)
from lowlight.formats.fits.extensions import (
    Extension,
    classify_extensions,
    find_error_index,
    find_variance_exponent,
    find_wcs_table_names,
)
from lowlight.formats.fits.header import (
    BLOCK_BYTES,
    BZERO_BY_DTYPE,
    DTYPES_BY_BITPIX,
    EMBEDDED_KEYWORD,
    NAME_KEYWORD,
    STORAGE_KEYWORDS,
    WCS_KEYWORDS,
    get_card_text,
    get_card_value,
    is_colour_image,
    parse_axes,
    parse_gain,
    parse_steps,
)
from lowlight.formats.fits.missions import find_flag_convention
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.input_file import (
    FileError,
    InputFile,
    ReopeningStream,
    create_truncation_error,
    translate_decoding_errors,
)
from lowlight.formats.limits import validate_declared_shape, validate_decoded_size
from lowlight.formats.raw import RawSource

if TYPE_CHECKING:
    from lowlight.core.metadata import FitsLayout

# Verification reads every pixel when an image is opened, so a larger image is not verified.
_MAX_VERIFIED_BYTES = 2**28
# The cards of the linear transformation, of which a header uses one set.
_MATRIX_KEYWORDS = re.compile(r"(CD|PC)\d+_\d+|PC\d{6}")


def read_entries(path: Path) -> list[ImageEntry]:
    file = open_input_file(path)
    with suppress_astropy_warnings():
        hdus = open_hdus(file)
        _check_complete(file, hdus)
        extensions, table_names, wcs_tables = (
            classify_extensions(hdus),
            find_wcs_table_names(hdus),
            io.BytesIO(),
        )
        for hdu in hdus[1:]:
            if hdu.name in table_names:
                copy_hdu(file, hdu, wcs_tables)
        metadata = Metadata(axes_source="the FITS header")
        if wcs_tables.tell():
            metadata["fits_tables"] = base64.b64encode(wcs_tables.getvalue()).decode()
        entries: list[ImageEntry] = [
            _create_entry(file, hdus, extensions, index, metadata)
            for index, extension in enumerate(extensions)
            if extension.has_image
        ]
    if not entries:
        kinds = {"a 1-D array" if hdu.is_image else "a table" for hdu in hdus if hdu.size}
        raise FileError(f"{path} holds no image, only {' and '.join(sorted(kinds)) or 'a header'}")
    return entries


def _check_complete(file: InputFile, hdus: fits.HDUList) -> None:
    """Raise if more than the final padding is missing: the last HDU may hold the flags of an intact image."""
    last_hdu, location = hdus[-1], hdus[-1].fileinfo()
    is_compressed = isinstance(last_hdu, fits.CompImageHDU)
    min_data_bytes = location["datSpan"] - (BLOCK_BYTES - 1) if is_compressed else last_hdu.size
    if (missing_bytes := location["datLoc"] + min_data_bytes - file.size) > 0:
        raise create_truncation_error(file.path, f"at least {missing_bytes:,} bytes of data are missing")
    stream = ReopeningStream(file)
    stream.seek(location["datLoc"] + location["datSpan"])
    if (trailing_bytes := stream.read(8)) and b"XTENSION".startswith(trailing_bytes):
        raise create_truncation_error(file.path, "it ends in the header of an extension")


def _create_entry(
    file: InputFile, hdus: fits.HDUList, extensions: Sequence[Extension], index: int, file_metadata: Metadata
) -> ExtensionEntry:
    hdu, extension, primary = hdus[index], extensions[index], hdus[0]
    header, stored_header = hdu.header.copy(), read_stored_header(file, hdu)
    source = _create_source(file, hdu, index, stored_header)
    embedded_json = get_card_value(header, EMBEDDED_KEYWORD)
    header.remove(EMBEDDED_KEYWORD, ignore_missing=True, remove_all=True)
    if index and get_card_value(header, "INHERIT", not primary.size):
        _inherit_primary_cards(header, primary.header)
    axes = parse_axes(header, source.shape)
    metadata = file_metadata | {"fits_header": header.tostring()}
    if embedded_json is None and is_colour_image(header, source.shape):
        axes = "CYX"
        metadata.update({"channel_names": ["R", "G", "B"], "channel_colours": ["FF0000", "00FF00", "0000FF"]})
    if gain := parse_gain(header):
        metadata["header_gain"] = gain
    if image_name := get_card_value(header, NAME_KEYWORD):
        metadata["image_name"] = str(image_name)
    flag_convention = FlagConvention()
    if extension.role == "flags":
        headers = [hdu.header, hdus[extension.owner_index or 0].header, primary.header]
        flag_convention = find_flag_convention(extension.kind, headers)
    exponent = extension.variance_exponent or find_variance_exponent(header, file.path.name)
    is_name_shared = sum(other.name == hdu.name for other in hdus) > 1
    location = hdu.fileinfo()
    return ExtensionEntry(
        name=f"{hdu.name},{hdu.ver}" if is_name_shared else hdu.name,
        levels=[source],
        axes=axes,
        files=(file,),
        steps=parse_steps(header, axes),
        metadata=metadata,
        embedded_json=embedded_json,
        role=extension.role,
        group_key=index if extension.owner_index is None else extension.owner_index,
        variance_exponent=exponent or 1,
        kind=extension.kind,
        has_variance_convention=exponent is not None,
        flag_convention=flag_convention,
        layout=_describe_layout(hdus, extensions, index) if extension.role == "image" else None,
        verify_pixels=partial(
            _verify_data,
            file,
            location["datLoc"],
            location["datSpan"],
            get_card_text(stored_header, "DATASUM"),
        ),
    )


def _describe_layout(hdus: fits.HDUList, extensions: Sequence[Extension], index: int) -> FitsLayout | None:
    """Return None if the image is all that the file holds, besides an empty primary HDU."""
    other_names = [
        hdu.name or f"HDU {other}"
        for other, (hdu, extension) in enumerate(zip(hdus, extensions, strict=True))
        if extension.role != "image" and (other or hdu.size)
    ]
    if not other_names and sum(extension.role == "image" for extension in extensions) == 1:
        return None
    return {
        "hdu_index": index,
        "has_error_extension": find_error_index(extensions, index) is not None,
        "other_names": list(dict.fromkeys(other_names)),
    }


def _verify_data(file: InputFile, offset: int, byte_count: int, stated_sum: str) -> list[str]:
    """Return a warning if the data unit does not have the DATASUM `stated_sum`."""
    if not stated_sum.isdecimal() or byte_count > _MAX_VERIFIED_BYTES:
        return []
    if compute_checksum(ReopeningStream(file), offset, byte_count) == int(stated_sum):
        return []
    return [
        f"The pixels of {file.path.name} do not match their checksum (DATASUM): the file is damaged, or a "
        "program changed them without updating it."
    ]


def _create_source(
    file: InputFile, hdu: fits.ImageHDU, index: int, stored_header: fits.Header
) -> ArraySource:
    header, shape = hdu.header, tuple(hdu.shape)
    stored_dtype = np.dtype(DTYPES_BY_BITPIX[header["BITPIX"]])
    source: ArraySource = RawSource(file, hdu.fileinfo()["datLoc"], shape, stored_dtype)
    if isinstance(hdu, fits.CompImageHDU):
        _validate_tiles(file.path, stored_header, shape, stored_dtype)
        source = _CompressedSource(file, index, shape, source.dtype)
    scale, zero = get_card_value(header, "BSCALE", 1), get_card_value(header, "BZERO", 0)
    blank = get_card_value(header, "BLANK")
    blank = blank if isinstance(blank, int) and stored_dtype.kind != "f" else None
    return source if (scale, zero, blank) == (1, 0, None) else _ScaledSource(source, scale, zero, blank)


def _validate_tiles(path: Path, table_header: fits.Header, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Raise if a tile is beyond the limit on decompressed size, or if the table lacks tiles."""
    validate_declared_shape(path, shape)
    sizes = shape[::-1]
    tile_sizes = [
        min(max(int(get_card_value(table_header, f"ZTILE{number}", size if number == 1 else 1)), 1), size)
        for number, size in enumerate(sizes, 1)
    ]
    validate_decoded_size(path, math.prod(tile_sizes) * dtype.itemsize)
    tile_count = math.prod(math.ceil(size / step) for size, step in zip(sizes, tile_sizes, strict=True))
    if (row_count := table_header["NAXIS2"]) < tile_count:
        raise create_truncation_error(path, f"it holds {row_count:,} of {tile_count:,} compressed tiles")


def _inherit_primary_cards(header: fits.Header, primary_header: fits.Header) -> None:
    """Append the cards of the primary HDU that `header` lacks. Only an explicit INHERIT includes the WCS."""
    existing_keywords = set(header) - {"HISTORY", "COMMENT"}
    has_matrix = any(map(_MATRIX_KEYWORDS.fullmatch, header))
    for card in primary_header.cards:
        keyword = card.keyword
        is_excluded = (
            STORAGE_KEYWORDS.fullmatch(keyword)
            or (WCS_KEYWORDS.fullmatch(keyword) and "INHERIT" not in header)
            or (has_matrix and _MATRIX_KEYWORDS.fullmatch(keyword))
        )
        if keyword and keyword not in existing_keywords and not is_excluded:
            header.append(card, end=True)


class _CompressedSource:
    """A tile-compressed image. astropy's sections are not thread-safe, so each thread opens the file."""

    def __init__(self, file: InputFile, hdu_index: int, shape: tuple[int, ...], dtype: np.dtype):
        self.file, self.hdu_index, self.shape, self.dtype = file, hdu_index, shape, dtype
        self._thread_state = threading.local()

    def __reduce__(self) -> tuple[object, ...]:
        return _CompressedSource, (self.file, self.hdu_index, self.shape, self.dtype)

    def __getitem__(self, window: Window) -> Array:
        window = normalise_window(window, self.shape)
        shape = get_window_shape(window)
        if not all(shape):
            return np.empty(shape, self.dtype)
        with translate_decoding_errors(self.file.path):
            if not hasattr(self._thread_state, "hdus"):
                with suppress_astropy_warnings():
                    self._thread_state.hdus = open_hdus(self.file)
            section = self._thread_state.hdus[self.hdu_index].section
            return np.asarray(section[window], self.dtype).reshape(shape)


@dataclass(frozen=True, eq=False)
class _ScaledSource:
    """The physical values of `source`: BZERO + BSCALE * value, and NaN for BLANK."""

    source: ArraySource
    scale: float
    zero: float
    blank: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @cached_property
    def dtype(self) -> np.dtype:
        stored_dtype = self.source.dtype
        shifted_dtype = np.dtype(f"{'i' if stored_dtype.kind == 'u' else 'u'}{stored_dtype.itemsize}")
        is_sign_shift = (self.scale, self.zero, self.blank) == (
            1,
            BZERO_BY_DTYPE.get(shifted_dtype.name),
            None,
        )
        if stored_dtype.kind != "f" and is_sign_shift:
            return shifted_dtype
        return np.result_type(stored_dtype, np.float32)

    def __getitem__(self, window: Window) -> Array:
        stored_pixels = self.source[window]
        if self.dtype.kind != "f":
            return np.asarray(
                stored_pixels.view(self.dtype) ^ self.dtype.type(BZERO_BY_DTYPE[self.dtype.name])
            )
        pixels: Array = stored_pixels.astype(self.dtype)
        pixels *= self.scale
        pixels += self.zero
        if self.blank is not None:
            pixels[stored_pixels == self.blank] = np.nan
        return pixels
