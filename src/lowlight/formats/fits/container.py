"""Access to the HDUs of a FITS file, which may be compressed with gzip or bzip2."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from lowlight.formats.input_file import CompressedInputFile, InputFile, ReopeningStream

_COMPRESSION_MAGIC_BYTES = (b"\x1f\x8b", b"BZh")
_COPY_BYTES = 2**22
_WARNING_FILTER_LOCK = threading.RLock()


def open_input_file(path: Path) -> InputFile:
    """Return the content of `path`. Compression is recognised from the content, whatever the suffix."""
    file = InputFile(path)
    with file.open() as handle:
        is_compressed = handle.read(3).startswith(_COMPRESSION_MAGIC_BYTES)
    return CompressedInputFile(path) if is_compressed else file


@contextmanager
def suppress_astropy_warnings() -> Iterator[None]:
    """Hide warnings about non-standard headers. The lock is needed because filters are process-wide."""
    with _WARNING_FILTER_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)
        yield


def open_hdus(file: InputFile) -> fits.HDUList:
    """Parse every header of `file`. No handle stays open."""
    return fits.open(ReopeningStream(file), memmap=False, do_not_scale_image_data=True, lazy_load_hdus=False)


def read_stored_header(file: InputFile, hdu: fits.ImageHDU) -> fits.Header:
    """Return the header as it is stored: for a tile-compressed image, that of its table."""
    if not isinstance(hdu, fits.CompImageHDU):
        return hdu.header
    location, stream = hdu.fileinfo(), ReopeningStream(file)
    stream.seek(location["hdrLoc"])
    return fits.Header.fromstring(stream.read(location["datLoc"] - location["hdrLoc"]))


def copy_hdu(file: InputFile, hdu: fits.ImageHDU, target: IO[bytes]) -> None:
    """Write the bytes of `hdu` at the position of `target`, and complete any missing padding."""
    location, stream = hdu.fileinfo(), ReopeningStream(file)
    stop = location["datLoc"] + location["datSpan"]
    padding = b" " if isinstance(hdu, fits.TableHDU) else b"\0"
    for start in range(stream.seek(location["hdrLoc"]), stop, _COPY_BYTES):
        byte_count = min(stop - start, _COPY_BYTES)
        target.write(stream.read(byte_count).ljust(byte_count, padding))
