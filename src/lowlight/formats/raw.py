"""Uncompressed C-order arrays in a file, as in FITS and most TIFF, read and written by offset.

No memory map is used, because its pages would count as resident memory. Windows can be written in any order.
"""

import errno
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowlight.core.slices import get_window_shape, normalise_window
from lowlight.core.types import Array, Window
from lowlight.formats.input_file import BinaryFile, InputFile, create_truncation_error

# Copying this many bytes from the page cache costs about as much as a seek, so shorter rows are read whole.
_SHORT_ROW_BYTES = 16384


def _get_run_starts(shape: tuple[int, ...], window: Window, run_dim: int) -> list[int]:
    """Return the flat index at which each run of `window` along `run_dim` starts."""
    starts = np.array([window[run_dim].start * math.prod(shape[run_dim + 1 :])], np.int64)
    for dim, part in enumerate(window[:run_dim]):
        offsets = np.arange(part.start, part.stop, dtype=np.int64) * math.prod(shape[dim + 1 :])
        starts = np.add.outer(starts, offsets).ravel()
    return list(starts.tolist())


@dataclass(frozen=True, eq=False)
class RawSource:
    """An array that starts at the byte `offset` of `file`."""

    file: InputFile
    offset: int
    shape: tuple[int, ...]
    stored_dtype: np.dtype

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.stored_dtype.str.replace("<", "=").replace(">", "="))

    def check_file_size(self) -> None:
        """Raise `FileError` if the file ends before the array does."""
        missing_bytes = self.offset + math.prod(self.shape) * self.stored_dtype.itemsize - self.file.size
        if missing_bytes > 0:
            raise create_truncation_error(self.file.path, f"{missing_bytes:,} bytes of pixels are missing")

    def __getitem__(self, window: Window) -> Array:
        window = normalise_window(window, self.shape)
        pixels = np.empty(get_window_shape(window), self.dtype)
        if pixels.size:
            with self.file.open() as handle:
                self.read_into(handle, window, pixels)
        return pixels

    def read_into(self, handle: BinaryFile, window: Window, pixels: Array) -> None:
        """Read `window` into the contiguous array `pixels`."""
        shape, itemsize = self.shape, self.stored_dtype.itemsize
        run_dim = next(
            dim
            for dim in range(len(shape))
            if pixels.shape[dim + 1 :] == shape[dim + 1 :]
            or math.prod(shape[dim + 1 :]) * itemsize <= _SHORT_ROW_BYTES
        )
        runs = pixels.reshape(-1, *pixels.shape[run_dim:])
        has_full_rows = runs.shape[2:] == shape[run_dim + 1 :]
        row_buffer = np.empty(0 if has_full_rows else (runs.shape[1], *shape[run_dim + 1 :]), pixels.dtype)
        for start, run in zip(_get_run_starts(shape, window, run_dim), runs, strict=True):
            self.file.read_into(handle, self.offset + start * itemsize, run if has_full_rows else row_buffer)
            if not has_full_rows:
                run[...] = row_buffer[(slice(None), *window[run_dim + 1 :])]
        if not self.stored_dtype.isnative:
            pixels.byteswap(inplace=True)


@dataclass(frozen=True, eq=False)
class RawSink:
    """A writable array that starts at the byte `offset` of the existing file `path`."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    stored_dtype: np.dtype

    def __setitem__(self, window: Window, pixels: Array) -> None:
        run_dim = next(dim for dim in range(pixels.ndim) if pixels.shape[dim + 1 :] == self.shape[dim + 1 :])
        starts = _get_run_starts(self.shape, window, run_dim)
        runs = np.ascontiguousarray(pixels, self.stored_dtype).reshape(len(starts), -1).view(np.uint8)
        with self.path.open("r+b") as handle:
            for start, run in zip(starts, runs, strict=True):
                handle.seek(self.offset + start * self.stored_dtype.itemsize)
                handle.write(run.data)


def check_free_space(path: Path, byte_count: int) -> None:
    """Raise before any computation if the file system of `path` has less than `byte_count` free."""
    usage = shutil.disk_usage(path.parent)
    if usage.total and byte_count > usage.free:  # some network drives report a total size of 0
        raise OSError(
            errno.ENOSPC, f"No space for {byte_count / 1e6:,.0f} MB: {usage.free / 1e6:,.0f} MB are free"
        )


@contextmanager
def hide_magic_bytes(path: Path, byte_count: int) -> Iterator[None]:
    """Zero the first `byte_count` bytes of `path`, and restore them only if the ``with`` block succeeds.

    Other programs then reject an incomplete file instead of opening it as an image.
    """
    magic_bytes = _swap_magic_bytes(path, bytes(byte_count))
    yield
    _swap_magic_bytes(path, magic_bytes)


def _swap_magic_bytes(path: Path, new_bytes: bytes) -> bytes:
    with path.open("r+b") as handle:
        old_bytes = handle.read(len(new_bytes))
        handle.seek(0)
        handle.write(new_bytes)
    return old_bytes
