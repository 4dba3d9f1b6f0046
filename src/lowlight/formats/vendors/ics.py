"""The Image Cytometry Standard, as Huygens and DIPlib write it.

Version 1 has its pixels in an ``.ids`` file. Version 2 has them after the header, or in a file that it names.
"""

from pathlib import Path, PureWindowsPath

import numpy as np

from lowlight.formats.acquisition import Channel, Objective, build_metadata
from lowlight.formats.image_entry import ImageEntry, make_axes_unique
from lowlight.formats.input_file import CompressedInputFile, FileError, InputFile, create_truncation_error
from lowlight.formats.limits import validate_declared_shape
from lowlight.formats.raw import RawSource
from lowlight.formats.units import parse_coordinate, parse_positive_float, parse_signed_step
from lowlight.formats.views import select_image

_MAX_HEADER_BYTES = 2**24
_AXES_BY_NAME = {"x": "X", "y": "Y", "z": "Z", "t": "T", "time": "T"} | dict.fromkeys(
    ("c", "ch", "channel", "p", "probe", "tensor"), "C"
)
_MODES_BY_KEYWORD = {
    "nipkow": "SpinningDiskConfocal",
    "spinning": "SpinningDiskConfocal",
    "sted": "STED",
    "spim": "SPIM",
    "confocal": "LaserScanningConfocalMicroscopy",
    "widefield": "WideField",
}
_AIRY_RADIUS = 0.61  # in units of wavelength / NA


class _Header:
    def __init__(self, file: InputFile):
        with file.open() as handle:
            data = handle.read(_MAX_HEADER_BYTES)
        if b"ics_version" not in data[:32]:
            raise FileError(f"{file.path} holds no image: it is not an Image Cytometry Standard header")
        # The first two characters separate fields and lines. A CR there stands for CR LF.
        separator, newline = data[:1].decode("latin-1"), b"\n" if data[1:3] == b"\r\n" else data[1:2]
        self._rows: list[list[str]] = []
        self.byte_count = 0
        while (stop := data.find(newline, self.byte_count)) >= 0:
            line = data[self.byte_count : stop].decode("latin-1").strip("\r")
            self._rows.append([field.strip() for field in line.split(separator) if field])
            self.byte_count = stop + 1
            if self._rows[-1] == ["end"]:
                break

    def get_values(self, *key: str) -> list[str]:
        return next((row[len(key) :] for row in self._rows if tuple(row[: len(key)]) == key), [])

    def get_value(self, *key: str, index: int = 0) -> str:
        values = self.get_values(*key)
        return values[index] if index < len(values) else ""


def read_entries(path: Path) -> list[ImageEntry]:
    header = _Header(header_file := InputFile(path))
    # The first dimension is the bits of a pixel, and the second is the fastest.
    names = header.get_values("layout", "order")[1:]
    bit_count, *sizes = map(int, header.get_values("layout", "sizes"))
    validate_declared_shape(path, sizes)
    letters = make_axes_unique("".join(_AXES_BY_NAME.get(name.lower(), "?") for name in names))
    if not {"X", "Y"} <= set(letters):
        raise FileError(f"{path} holds no image: its dimensions are {', '.join(names)}")
    data_file, offset = _open_data_file(header_file, header)
    stored = RawSource(data_file, offset, tuple(sizes[::-1]), _parse_dtype(path, header, bit_count))
    stored.check_file_size()
    source, axes = select_image(stored, letters[::-1])
    steps, position = {}, {}
    for index, axis in enumerate(letters, 1):
        scale, origin, unit = (
            header.get_value("parameter", key, index=index) for key in ("scale", "origin", "units")
        )
        steps[axis], position[axis] = parse_signed_step(scale, unit), parse_coordinate(origin, unit)
    channel_count = sizes[letters.index("C")] if "C" in letters else 1
    objective = Objective(
        na=header.get_value("sensor", "s_params", "NumAperture")
        or header.get_value("history", "objective NA"),
        immersion_index=header.get_value("sensor", "s_params", "RefrInxLensMedium"),
        sample_index=header.get_value("sensor", "s_params", "RefrInxMedium"),
    )
    described_count = channel_count if header.get_values("sensor") else 0
    channels = [
        _parse_channel(header, index, parse_positive_float(objective.na)) for index in range(described_count)
    ]
    metadata = build_metadata(
        "the ICS header", channels, objective, position if any(position.values()) else None
    )
    files = (header_file,) if data_file.path == header_file.path else (header_file, data_file)
    return [ImageEntry(levels=[source], axes=axes, files=files, steps=steps, metadata=metadata)]


def _open_data_file(header_file: InputFile, header: _Header) -> tuple[InputFile, int]:
    """Return the file of the uncompressed pixels, and their offset."""
    path, offset = header_file.path, header.byte_count
    compression = header.get_value("representation", "compression") or "uncompressed"
    if source_name := header.get_value("source", "file"):
        path, offset = (
            path.with_name(PureWindowsPath(source_name).name),
            int(header.get_value("source", "offset") or 0),
        )
    elif header.get_value("ics_version").startswith("1"):
        candidates = (path.with_suffix(suffix) for suffix in (".ids", ".IDS", ".ids.gz", ".ids.Z"))
        path, offset = next(filter(Path.is_file, candidates), path.with_suffix(".ids")), 0
        if path.suffix != ".ids" or compression == "compress":  # the name of the file takes precedence
            compression = {".gz": "gzip", ".Z": "compress"}.get(path.suffix, "uncompressed")
    if not path.is_file():
        raise create_truncation_error(header_file.path, f"its pixel file {path.name} is missing")
    if compression not in ("uncompressed", "gzip"):
        raise FileError(
            f"{path} has the compression {compression!r}, but only gzip is read; decompress it first"
        )
    return (CompressedInputFile(path, offset), 0) if compression == "gzip" else (InputFile(path), offset)


def _parse_dtype(path: Path, header: _Header, bit_count: int) -> np.dtype:
    number_format = header.get_value("representation", "format") or "integer"
    if number_format not in ("integer", "real") or bit_count not in (8, 16, 32, 64):
        raise FileError(
            f"{path} holds no image of real numbers: its pixels are {bit_count}-bit {number_format}"
        )
    kind = (
        "f"
        if number_format == "real"
        else "i"
        if header.get_value("representation", "sign") == "signed"
        else "u"
    )
    is_big_endian = int(header.get_value("representation", "byte_order") or 1) > 1
    return np.dtype(f"{'>' if is_big_endian else '<'}{kind}{bit_count // 8}")


def _parse_channel(header: _Header, index: int, na: float | None) -> Channel:
    emission, excitation, radius, photon_count = (
        parse_positive_float(header.get_value("sensor", "s_params", key, index=index))
        for key in ("LambdaEm", "LambdaEx", "PinholeRadius", "ExPhotonCnt")
    )
    sensor_type = (
        header.get_value("sensor", "type", index=index) or header.get_value("sensor", "type")
    ).lower()
    mode = next((mode for keyword, mode in _MODES_BY_KEYWORD.items() if keyword in sensor_type), None)
    # The radius is in nm in the specimen.
    pinhole = (
        radius * na / (_AIRY_RADIUS * emission)
        if radius and na and emission and mode != "WideField"
        else None
    )
    return Channel(
        emission_nm=emission,
        excitation_nm=excitation,
        pinhole=pinhole,
        mode="MultiPhotonMicroscopy" if photon_count == 2 else mode,
    )
