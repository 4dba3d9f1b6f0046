"""Lossless compression of a complete FITS file, with gzip or by the tiled image convention of fpack.

astropy compresses an image only as a whole, in memory, so the tiles are written here.
"""

import gzip
import math
import shutil
from pathlib import Path
from typing import IO

import numpy as np
from astropy.io import fits

from lowlight.core.progress import ProgressCallback
from lowlight.formats.fits.checksum import CHECKSUM_KEYWORDS, reserve_checksum_cards, write_header
from lowlight.formats.fits.container import copy_hdu, open_hdus, suppress_astropy_warnings
from lowlight.formats.fits.extensions import find_wcs_table_names
from lowlight.formats.fits.header import BLOCK_BYTES, create_image_header
from lowlight.formats.input_file import InputFile, ReopeningStream

# The low bytes of a pixel are noise, so a higher level adds only time.
_COMPRESSION_LEVEL = 1
# A tile is whole rows of about this many pixels: enough for deflate, and cheap to decode for one window.
_TILE_PIXELS = 2**16
_STRUCTURE_KEYWORDS = ("SIMPLE", "XTENSION", "BITPIX", "NAXIS", "EXTEND", "PCOUNT", "GCOUNT")
# Deflate adds up to this many bytes to a tile, besides 1 part in 1000.
_MAX_TILE_OVERHEAD = 64


def compress_with_gzip(source: Path, target: Path, report_progress: ProgressCallback) -> None:
    """Write `source` to `target` as a gzip stream. `report_progress` is called only to allow cancellation."""
    report_progress(1)
    with source.open("rb") as content, gzip.GzipFile(target, "wb", _COMPRESSION_LEVEL, mtime=0) as output:
        shutil.copyfileobj(content, output)


def compress_tiles(source: Path, target: Path, report_progress: ProgressCallback) -> None:
    """Write `source` to `target` with its images as GZIP_2 tiles. Floats are not quantised."""
    file = InputFile(source)
    with suppress_astropy_warnings():
        hdus = open_hdus(file)
        table_names = find_wcs_table_names(hdus)
    with target.open("w+b") as handle:
        for hdu in hdus:
            is_plain_image = hdu.is_image and not isinstance(hdu, fits.CompImageHDU)
            if is_plain_image and len(hdu.shape) > 1 and all(hdu.shape) and hdu.name not in table_names:
                _write_tiled_image(file, hdu, handle, report_progress)
            else:
                copy_hdu(file, hdu, handle)


def _write_tiled_image(
    file: InputFile, hdu: fits.ImageHDU, handle: IO[bytes], report_progress: ProgressCallback
) -> None:
    *outer_shape, row_count, column_count = hdu.shape
    itemsize = abs(hdu.header["BITPIX"]) // 8
    tile_rows = min(row_count, max(_TILE_PIXELS // column_count, 1))
    tile_count = math.prod(outer_shape) * math.ceil(row_count / tile_rows)
    is_large = 1.001 * hdu.size + _MAX_TILE_OVERHEAD * tile_count >= 2**31
    descriptors = np.zeros((tile_count, 2), ">i8" if is_large else ">i4")
    with suppress_astropy_warnings():
        header = _create_table_header(hdu, tile_rows, descriptors)
        if isinstance(hdu, fits.PrimaryHDU):  # a table cannot be the primary HDU
            primary_header = create_image_header((), np.dtype(np.uint8), is_primary=True)
            if "CHECKSUM" in header:
                reserve_checksum_cards(primary_header)
            write_header(handle, 0, primary_header, 0)
        header_offset = handle.tell()
        data_offset = header_offset + len(header.tostring())
    handle.seek(data_offset + descriptors.nbytes)
    stream, heap_bytes = ReopeningStream(file), 0
    stream.seek(hdu.fileinfo()["datLoc"])
    for index in range(tile_count):
        report_progress(1)
        first_row = index % math.ceil(row_count / tile_rows) * tile_rows
        pixels = stream.read(min(tile_rows, row_count - first_row) * column_count * itemsize)
        shuffled = np.frombuffer(pixels, np.uint8).reshape(-1, itemsize).T.tobytes()
        descriptors[index] = handle.write(gzip.compress(shuffled, _COMPRESSION_LEVEL, mtime=0)), heap_bytes
        heap_bytes += int(descriptors[index, 0])
    data_bytes = descriptors.nbytes + heap_bytes
    handle.write(bytes(-data_bytes % BLOCK_BYTES))
    end_offset = handle.tell()
    handle.seek(data_offset)
    handle.write(descriptors.tobytes())
    header.update(PCOUNT=heap_bytes, TFORM1=f"{header['TFORM1']}({descriptors[:, 0].max()})")
    with suppress_astropy_warnings():
        write_header(handle, header_offset, header, data_bytes)
    handle.seek(end_offset)


def _create_table_header(hdu: fits.ImageHDU, tile_rows: int, descriptors: np.ndarray) -> fits.Header:
    image_header, sizes = hdu.header, hdu.shape[::-1]
    header = fits.Header(
        {
            "XTENSION": "BINTABLE", "BITPIX": 8, "NAXIS": 2, "NAXIS1": 2 * descriptors.itemsize,
            "NAXIS2": len(descriptors), "PCOUNT": 0, "GCOUNT": 1, "TFIELDS": 1, "TTYPE1": "COMPRESSED_DATA",
            "TFORM1": "1QB" if descriptors.itemsize == 8 else "1PB", "ZIMAGE": True,
        }
    )  # fmt: skip
    is_primary = isinstance(hdu, fits.PrimaryHDU)
    header.update({"ZSIMPLE": True} if is_primary else {"ZTENSION": "IMAGE"})
    header.update(ZBITPIX=image_header["BITPIX"], ZNAXIS=len(sizes))
    header.update({f"ZNAXIS{number}": size for number, size in enumerate(sizes, 1)})
    header.update({"ZEXTEND": True} if is_primary else {"ZPCOUNT": 0, "ZGCOUNT": 1})
    tile_sizes = (sizes[0], tile_rows, *[1] * (len(sizes) - 2))
    header.update({f"ZTILE{number}": size for number, size in enumerate(tile_sizes, 1)})
    header["ZCMPTYPE"] = "GZIP_2"
    if image_header["BITPIX"] < 0:
        header["ZQUANTIZ"] = "NONE"
    for card in image_header.cards:
        if card.keyword.rstrip("0123456789") not in (*_STRUCTURE_KEYWORDS, *CHECKSUM_KEYWORDS):
            header.append(card, end=True)
    if any(keyword in image_header for keyword in CHECKSUM_KEYWORDS):
        reserve_checksum_cards(header)
    return header
