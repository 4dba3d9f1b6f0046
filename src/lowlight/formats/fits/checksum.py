"""The cards DATASUM and CHECKSUM of the FITS standard, computed with flat memory."""

import io
from typing import IO

import numpy as np
from astropy.io import fits

from lowlight.formats.fits.header import BLOCK_BYTES

CHECKSUM_KEYWORDS = ("CHECKSUM", "DATASUM")

_READ_BYTES = 1024 * BLOCK_BYTES
_WORD_MASK = 2**32 - 1
_PUNCTUATION = frozenset(b":;<=>?@[\\]^_`")


def compute_checksum(stream: IO[bytes] | io.RawIOBase, offset: int, byte_count: int, initial: int = 0) -> int:
    """Return the ones' complement sum of `initial` and the 32-bit words in a range of `stream`."""
    stream.seek(offset)
    total = initial
    while byte_count > 0 and (block := stream.read(min(byte_count, _READ_BYTES))):
        byte_count -= len(block)
        total += int(np.frombuffer(block + bytes(-len(block) % 4), ">u4").sum(dtype=np.uint64))
    while total > _WORD_MASK:
        total = (total & _WORD_MASK) + (total >> 32)
    return total


def reserve_checksum_cards(header: fits.Header) -> None:
    """Add the cards that `write_header` fills, so that the length of `header` is final."""
    header["CHECKSUM"] = ("0" * 16, "HDU checksum")
    header["DATASUM"] = ("0", "data unit checksum")


def write_header(handle: IO[bytes], offset: int, header: fits.Header, data_bytes: int) -> None:
    """Write `header` at `offset`. If it has a checksum, that is computed from the data that follow it."""
    if any(keyword in header for keyword in CHECKSUM_KEYWORDS):
        data_offset = offset + len(header.tostring())
        data_sum = compute_checksum(handle, data_offset, data_bytes)
        for keyword, value in (("CHECKSUM", "0" * 16), ("DATASUM", str(data_sum))):
            if keyword in header:
                header[keyword] = value
        if "CHECKSUM" in header:
            text = header.tostring().encode("ascii")
            header["CHECKSUM"] = _encode_checksum(compute_checksum(io.BytesIO(text), 0, len(text), data_sum))
    handle.seek(offset)
    handle.write(header.tostring().encode("ascii"))


def _encode_checksum(total: int) -> str:
    """Return the 16 characters that make the sum of an HDU negative zero (FITS standard 4.0, appendix J)."""
    columns = []
    for byte in (~total & _WORD_MASK).to_bytes(4):
        codes = [byte // 4 + ord("0")] * 4
        codes[0] += byte % 4
        for index in (0, 2):
            while codes[index] in _PUNCTUATION or codes[index + 1] in _PUNCTUATION:
                codes[index], codes[index + 1] = codes[index] + 1, codes[index + 1] - 1
        columns.append(codes)
    text = "".join(chr(code) for row in zip(*columns, strict=True) for code in row)
    return text[-1] + text[:-1]  # the value starts in the last byte of a word
