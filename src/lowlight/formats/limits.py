"""Limits on what a file may declare. They are checked before the memory is allocated."""

import json
import math
from collections.abc import Sequence
from typing import Any

# Nine days of frames at 20 Hz, or 1.6 m of 0.1 µm pixels. dask keeps one integer per chunk of each axis.
MAX_AXIS_LENGTH = 2**24
# TIFF readers keep an object per plane.
MAX_PLANE_COUNT = 2**24
# A whole cleared mouse brain at 0.3 µm has 2**44 voxels.
MAX_PIXEL_COUNT = 2**46
MAX_DIMENSION_COUNT = 16
# A strip, tile, chunk, frame, PNG or JPEG is decoded whole.
MAX_DECODED_BYTES = 2**31
# Beyond MAX_DECODED_BYTES, a gzip or bzip2 stream may expand by this factor. Noisy pixels reach about 10.
MAX_COMPRESSION_RATIO = 100
# Parsing needs up to 30 times this in memory. The record of a PSF of 128**3 voxels needs 45 MB.
MAX_JSON_BYTES = 2**26


class FileError(ValueError):
    """An input file is invalid. The message is one line and contains the path."""


def validate_declared_shape(path: object, shape: Sequence[int]) -> None:
    """Raise `FileError` if the file `path` declares an image `shape` that is beyond the limits."""
    shape = tuple(map(int, shape))
    if len(shape) > MAX_DIMENSION_COUNT:
        raise FileError(f"{path} declares {len(shape)} dimensions; the limit is {MAX_DIMENSION_COUNT}")
    if min(shape, default=0) < 0:
        raise FileError(f"{path} is damaged: it declares the shape {shape}")
    if max(shape, default=0) > MAX_AXIS_LENGTH or math.prod(shape) > MAX_PIXEL_COUNT:
        raise FileError(
            f"{path} declares the shape {shape}; the limit is {MAX_AXIS_LENGTH:,} per axis and "
            f"{MAX_PIXEL_COUNT:,} pixels"
        )


def validate_plane_count(path: object, plane_count: int) -> None:
    """Raise `FileError` if the file `path` declares more separately stored planes than the limit."""
    if plane_count > MAX_PLANE_COUNT:
        raise FileError(f"{path} declares {plane_count:,} planes; the limit is {MAX_PLANE_COUNT:,}")


def validate_decoded_size(path: object, byte_count: int) -> None:
    """Raise `FileError` if a block of the file `path` decompresses to more than the limit."""
    if byte_count > MAX_DECODED_BYTES:
        raise FileError(
            f"{path} declares a block that decompresses to {byte_count:,} bytes; the limit is "
            f"{MAX_DECODED_BYTES:,}: save it with smaller tiles or chunks, or without compression"
        )


def validate_json_size(path: object, byte_count: int) -> None:
    """Raise `FileError` if a JSON document of the file `path` is longer than the limit."""
    if byte_count > MAX_JSON_BYTES:
        raise FileError(f"{path} has {byte_count:,} bytes of JSON metadata; the limit is {MAX_JSON_BYTES:,}")


def parse_json(path: object, text: str | bytes) -> Any:
    """Parse the JSON `text` of the file `path`. Raise `ValueError` if it is invalid or beyond the limit."""
    validate_json_size(path, len(text))
    try:
        return json.loads(text)
    except RecursionError:
        raise FileError(f"{path} has JSON metadata that is nested too deeply") from None
