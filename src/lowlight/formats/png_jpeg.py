"""PNG and JPEG, which can only be decoded whole."""

import struct
from pathlib import Path

import imagecodecs

from lowlight.core.types import Array, Window
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.input_file import InputFile, create_truncation_error, translate_decoding_errors
from lowlight.formats.limits import validate_decoded_size

_JPEG_START_OF_IMAGE, _JPEG_START_OF_SCAN, _JPEG_END_OF_IMAGE = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PNG_SAMPLE_COUNTS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
_JPEG_NOTE = "JPEG compression has altered the noise; use the camera's original file if there is one."


def read_entries(path: Path) -> list[ImageEntry]:
    source = _DecodedSource(InputFile(path))
    entry = ImageEntry(
        levels=[source],
        axes="YXS"[: len(source.shape)],
        files=(source.file,),
        metadata={"axes_source": "the image's shape"},
        notes=(_JPEG_NOTE,) if source.is_jpeg else (),
    )
    return [entry]


def _get_png_size(data: bytes) -> int:
    """Return the decoded size in bytes that the IHDR chunk declares."""
    if data[12:16] != b"IHDR":
        return 0
    width, height, bit_depth, colour_type = struct.unpack_from(">IIBB", data, 16)
    return int(width * height * _PNG_SAMPLE_COUNTS.get(colour_type, 1) * max(bit_depth // 8, 1))


def _get_jpeg_size(data: bytes) -> int:
    """Return the decoded size in bytes that the frame header declares."""
    offset = len(_JPEG_START_OF_IMAGE)
    while (offset := data.find(b"\xff", offset)) >= 0:
        marker = data[offset + 1]
        if marker in _JPEG_FRAME_MARKERS:
            bit_depth, height, width, sample_count = struct.unpack_from(">BHHB", data, offset + 4)
            return int(width * height * sample_count * (1 if bit_depth <= 8 else 2))
        offset += 1 if marker in (0, 0xFF) else 2 + int.from_bytes(data[offset + 2 : offset + 4])
    return 0


class _DecodedSource:
    """The decoded pixels of a file. It is pickled without them."""

    def __init__(self, file: InputFile):
        self.file = file
        with file.open() as handle:
            data = handle.read()
        self.is_jpeg = data.startswith(_JPEG_START_OF_IMAGE)
        # libjpeg fills a truncated image with grey. Neither marker can occur inside compressed data.
        if self.is_jpeg and data.rfind(_JPEG_END_OF_IMAGE) < data.rfind(_JPEG_START_OF_SCAN):
            raise create_truncation_error(file.path, "it ends within its pixel data")
        with translate_decoding_errors(file.path):
            validate_decoded_size(file.path, _get_jpeg_size(data) if self.is_jpeg else _get_png_size(data))
            pixels: Array = imagecodecs.jpeg_decode(data) if self.is_jpeg else imagecodecs.png_decode(data)
        self._pixels = pixels
        self.shape, self.dtype, self.resident_bytes = pixels.shape, pixels.dtype, pixels.nbytes

    def __reduce__(self) -> tuple[object, ...]:
        return _DecodedSource, (self.file,)

    def __getitem__(self, window: Window) -> Array:
        return self._pixels[window].copy()
