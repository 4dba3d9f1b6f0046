"""MRC2014, through mrcfile, and its ancestor in light microscopy, DeltaVision. Both hold one raw array."""

import struct
import warnings
from pathlib import Path

import numpy as np
from mrcfile.mrcinterpreter import MrcInterpreter
from mrcfile.utils import data_dtype_from_header

from lowlight.formats.acquisition import Channel, Objective, build_metadata
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.input_file import CompressedInputFile, FileError, InputFile, ReopeningStream
from lowlight.formats.limits import validate_declared_shape
from lowlight.formats.raw import RawSource
from lowlight.formats.units import parse_coordinate, parse_step
from lowlight.formats.views import select_image

_HEADER_BYTES = 1024
_FIRST_VOLUME_STACK_SPACE_GROUP = 401
_IMOD_STAMP = 1146047817
_DELTAVISION_BYTE_ORDERS = {b"\xa0\xc0": "<", b"\xc0\xa0": ">"}
_DELTAVISION_DTYPES = {0: "u1", 1: "i2", 2: "f4", 5: "i2", 6: "u2", 7: "i4"}
_DELTAVISION_AXES = {0: "CTZ", 1: "TZC", 2: "TCZ"}
# The header identifies the objective only by softWoRx's number. These are the usual ones, all by Olympus.
_DELTAVISION_OBJECTIVES = {
    10002: "100x/1.40 oil", 10003: "100x/1.35 oil", 10005: "100x/1.35 oil", 10007: "100x/1.40 oil",
    10205: "20x/0.75 air", 10403: "40x/1.35 oil", 10404: "40x/0.85 air", 10602: "60x/1.40 oil",
    10603: "60x/1.20 water", 10612: "60x/1.42 oil", 10613: "60x/1.45 oil", 10614: "60x/1.49 oil",
}  # fmt: skip
_MAX_DELTAVISION_CHANNELS = 5
# Indices of the floats that the extended header has for each plane.
_TIME_FIELD, _STAGE_FIELDS, _EXCITATION_FIELD, _FIELD_COUNT = 1, slice(2, 5), 10, 12


def read_entries(path: Path) -> list[ImageEntry]:
    file = CompressedInputFile(path) if path.suffix.lower() in (".gz", ".bz2") else InputFile(path)
    header = _read_bytes(file, 0, _HEADER_BYTES)
    byte_order = _DELTAVISION_BYTE_ORDERS.get(header[96:98])
    return [
        _create_deltavision_entry(file, header, byte_order) if byte_order else _create_mrc_entry(file, header)
    ]


def _read_bytes(file: InputFile, offset: int, byte_count: int) -> bytes:
    buffer = bytearray(byte_count)
    with file.open() as handle:
        file.read_into(handle, offset, buffer)
    return bytes(buffer)


def _create_source(
    file: InputFile, extended_bytes: int, shape: tuple[int, ...], dtype: np.dtype
) -> RawSource:
    validate_declared_shape(file.path, shape)
    if dtype.kind not in "uif" or not all(shape) or extended_bytes < 0:
        raise FileError(f"{file.path} holds no image of real numbers: it declares {dtype.name} {shape}")
    source = RawSource(file, _HEADER_BYTES + extended_bytes, shape, dtype)
    source.check_file_size()
    return source


def _create_mrc_entry(file: InputFile, header_bytes: bytes) -> ImageEntry:
    with warnings.catch_warnings():  # files from before 2014 lack the format's identifier
        warnings.simplefilter("ignore", RuntimeWarning)
        header = MrcInterpreter(ReopeningStream.open_buffered(file), permissive=True, header_only=True).header
    dtype, byte_order = data_dtype_from_header(header), header.mode.dtype.byteorder
    stamp, flags = struct.unpack_from(f"{byte_order}2i", header_bytes, 152)
    if dtype == np.int8 and stamp == _IMOD_STAMP and not flags & 1:
        dtype = np.dtype(np.uint8)
    numbers = [int(number) for number in (header.maps, header.mapr, header.mapc)]
    axes = "".join("XYZ"[number - 1] for number in numbers) if sorted(numbers) == [1, 2, 3] else "ZYX"
    section_count, volume_depth = int(header.nz), int(header.mz)
    is_volume_stack = header.ispg >= _FIRST_VOLUME_STACK_SPACE_GROUP and volume_depth > 0
    depth = volume_depth if is_volume_stack and not section_count % volume_depth else section_count
    shape = (section_count // max(depth, 1), depth, int(header.ny), int(header.nx))
    stored = _create_source(file, int(header.nsymbt), shape, dtype)
    is_image_stack = file.path.suffix.lower() in (".mrcs", ".st") or (header.ispg == 0 and volume_depth <= 1)
    source, image_axes = select_image(stored, "Q" + (axes.replace("Z", "I") if is_image_stack else axes))
    starts = dict(zip(axes, (header.nzstart, header.nystart, header.nxstart), strict=True))
    steps, position = {}, {}
    for axis in "ZYX":
        name = axis.lower()
        size = float(header.cella[name]) / max(int(header[f"m{name}"]), 1)
        steps[axis] = parse_step(size, "angstrom")
        position[axis] = parse_coordinate(float(header.origin[name]) or int(starts[axis]) * size, "angstrom")
    metadata = build_metadata("the MRC header", position=position if any(position.values()) else None)
    return ImageEntry(levels=[source], axes=image_axes, files=(file,), steps=steps, metadata=metadata)


def _create_deltavision_entry(file: InputFile, header: bytes, byte_order: str) -> ImageEntry:
    def unpack(layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(byte_order + layout, header, offset)

    width, height, plane_count, mode = unpack("4i", 0)
    (extended_bytes,), (integer_count, float_count), (lens,) = (
        unpack("i", 92),
        unpack("2h", 128),
        unpack("h", 162),
    )
    (time_count, sequence), (channel_count, *wavelengths) = unpack("2h", 180), unpack("6h", 196)
    sizes = {"T": max(time_count, 1), "C": max(channel_count, 1)}
    sizes["Z"], remainder = divmod(plane_count, sizes["T"] * sizes["C"])
    if mode not in _DELTAVISION_DTYPES or remainder:
        raise FileError(
            f"{file.path} cannot be read: it declares pixel type {mode}, and {plane_count} planes for "
            f"{time_count} time points of {channel_count} wavelengths"
        )
    axes = _DELTAVISION_AXES.get(sequence, "CTZ")
    plane_grid = tuple(sizes[axis] for axis in axes)
    stored = _create_source(
        file, extended_bytes, (*plane_grid, height, width), np.dtype(byte_order + _DELTAVISION_DTYPES[mode])
    )
    record_bytes = 4 * (integer_count + float_count)

    def read_plane_fields(**indices: int) -> list[float]:
        if float_count < _FIELD_COUNT or integer_count < 0 or record_bytes * plane_count > extended_bytes:
            return [0.0] * _FIELD_COUNT
        index = int(np.ravel_multi_index([indices.get(axis, 0) for axis in axes], plane_grid))
        data = _read_bytes(file, _HEADER_BYTES + index * record_bytes + 4 * integer_count, 4 * _FIELD_COUNT)
        return list(struct.unpack(f"{byte_order}{_FIELD_COUNT}f", data))

    steps = {axis: parse_step(size, "um") for axis, size in zip("XYZ", unpack("3f", 40), strict=True)}
    first_fields, last_fields = read_plane_fields(), read_plane_fields(T=sizes["T"] - 1)
    steps["T"] = parse_step(
        (last_fields[_TIME_FIELD] - first_fields[_TIME_FIELD]) / max(sizes["T"] - 1, 1), "s"
    )
    channels = [
        Channel(
            name=wavelength or None,
            emission_nm=wavelength,
            excitation_nm=read_plane_fields(C=index)[_EXCITATION_FIELD],
            mode="WideField",
        )
        for index, wavelength in enumerate(
            wavelengths[: sizes["C"]] if sizes["C"] <= _MAX_DELTAVISION_CHANNELS else ()
        )
    ]
    stage = first_fields[_STAGE_FIELDS]
    position = dict(zip("XYZ", stage, strict=True)) if any(stage) else None
    metadata = build_metadata(
        "the DeltaVision header", channels, Objective(name=_DELTAVISION_OBJECTIVES.get(lens)), position
    )
    source, image_axes = select_image(stored, axes + "YX")
    return ImageEntry(levels=[source], axes=image_axes, files=(file,), steps=steps, metadata=metadata)
