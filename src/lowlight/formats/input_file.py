"""Input files, with the size and modification time that they had when first opened.

No handle stays open between reads. A stack of ten thousand files therefore holds no descriptors, a source can
be pickled, and a replaced file raises an error instead of being read at stale offsets.
"""

import bz2
import gzip
import hashlib
import io
import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Buffer, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from lowlight.formats import limits
from lowlight.formats.limits import FileError as FileError

type BinaryFile = io.FileIO | io.BufferedRandom

_MAX_REASON_LENGTH = 200
_COPY_BYTES = 2**20


def create_truncation_error(path: Path | str, reason: str) -> FileError:
    return FileError(f"{path} is truncated or incomplete: {reason}; copy or export it again")


def format_incomplete_note(axis: str, complete_count: int, declared_count: int) -> str:
    return f"The acquisition is incomplete: {complete_count} of {declared_count} steps of {axis} were read."


@contextmanager
def translate_decoding_errors(path: Path | str) -> Iterator[None]:
    """Convert any exception that a library raises for the corrupt file `path` to a `FileError`."""
    try:
        yield
    except FileError, MemoryError, ImportError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH] or type(error).__name__
        raise FileError(
            f"{path} cannot be read: it is truncated, damaged or of another format ({reason})"
        ) from error


class InputFile:
    """A file, or the root directory of a Zarr."""

    def __init__(self, path: Path):
        self.path = path.absolute()
        status = self.path.stat()
        self.size = status.st_size
        self._initial_status = (status.st_size, status.st_mtime_ns)

    def check_unmodified(self, status: os.stat_result | None = None) -> None:
        """Raise if the size or modification time has changed. `status` defaults to that of the path."""
        status = status or self.path.stat()
        if (status.st_size, status.st_mtime_ns) != self._initial_status:
            raise FileError(f"{self.path} has changed or been truncated since it was opened; read it again")

    @contextmanager
    def open(self) -> Iterator[BinaryFile]:
        with self.path.open("rb", buffering=0) as handle:
            self.check_unmodified(os.fstat(handle.fileno()))
            yield handle

    def read_into(self, handle: BinaryFile, offset: int, buffer: Buffer) -> None:
        """Fill the contiguous `buffer` from the byte `offset` of a `handle` that `open` returned."""
        remaining = memoryview(buffer).cast("B")
        handle.seek(offset)
        while remaining:
            if not (byte_count := handle.readinto(remaining)):
                raise create_truncation_error(self.path, "it ends within its pixel data")
            remaining = remaining[byte_count:]

    def compute_fingerprint(self, max_entry_count: int | None = None) -> str:
        """Return a digest that changes with the content. `max_entry_count` limits the scan of a directory."""
        entries = islice(_walk_directory(self.path), max_entry_count) if self.path.is_dir() else ()
        return compute_digest([str(self.path), self._initial_status, *entries])


def _walk_directory(directory: Path) -> Iterator[tuple[str, int, int]]:
    """Yield the path, size and modification time of each entry, breadth first."""
    pending_directories = deque([str(directory)])
    while pending_directories:
        for entry in sorted(os.scandir(pending_directories.popleft()), key=lambda entry: entry.name):
            status = entry.stat()
            yield entry.path, status.st_size, status.st_mtime_ns
            if entry.is_dir(follow_symlinks=False):
                pending_directories.append(entry.path)


def compute_digest(values: Iterable[object]) -> str:
    """Return a 128-bit hexadecimal hash of the ``repr`` of `values`."""
    return hashlib.blake2b(ascii(list(values)).encode(), digest_size=16).hexdigest()


class CompressedInputFile(InputFile):
    """The content of the gzip or bzip2 stream that starts at the byte `offset` of a file.

    Neither format can seek, so each process decompresses the stream to a temporary file.
    """

    def __init__(self, path: Path, offset: int = 0):
        super().__init__(path)
        self._offset = offset
        self.__setstate__({})
        with self.open() as handle:
            self.size = handle.seek(0, os.SEEK_END)

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("path", "size", "_initial_status", "_offset")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._lock = threading.Lock()
        self._decompressed: BinaryFile | None = None

    @contextmanager
    def open(self) -> Iterator[BinaryFile]:
        with self._lock:
            if self._decompressed is None:
                decompressed = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, decompressed.close)
                with super().open() as compressed, translate_decoding_errors(self.path):
                    self._decompress(compressed, decompressed)
                self._decompressed = decompressed
            yield self._decompressed

    def _decompress(self, compressed: BinaryFile, target: BinaryFile) -> None:
        max_size = max(limits.MAX_DECODED_BYTES, limits.MAX_COMPRESSION_RATIO * self._initial_status[0])
        compressed.seek(self._offset)
        is_bzip2 = compressed.read(3) == b"BZh"
        compressed.seek(self._offset)
        zeros = bytes(_COPY_BYTES)
        with bz2.open(compressed) if is_bzip2 else gzip.open(compressed) as content:
            while block := content.read(_COPY_BYTES):
                if target.tell() + len(block) > max_size:
                    raise FileError(
                        f"{self.path} decompresses to more than the limit of {max_size:,} bytes; "
                        "if that is expected, decompress it first"
                    )
                if block == zeros:  # a sparse file needs no disk space for these
                    target.seek(len(block), os.SEEK_CUR)
                else:
                    target.write(block)
        target.truncate()


class ReopeningStream(io.RawIOBase):
    """A stream that reopens its `InputFile` for each read, for libraries that keep their streams open."""

    mode = "rb"

    def __init__(self, file: InputFile):
        self._file, self._position = file, 0

    @classmethod
    def open_buffered(cls, file: InputFile) -> io.BufferedReader:
        """Return a stream for a library that parses with many small reads."""
        return io.BufferedReader(cls(file))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = int(offset) + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")[: max(self._file.size - self._position, 0)]
        with self._file.open() as handle:
            self._file.read_into(handle, self._position, target)
        self._position += len(target)
        return len(target)
