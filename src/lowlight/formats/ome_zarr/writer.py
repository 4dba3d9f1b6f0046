"""Writing OME-Zarr 0.5 with a pyramid. A journal of the completed chunks lets an interrupted job resume."""

import json
import math
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import numpy as np
import zarr
from zarr.codecs import BloscCodec
from zarr.types import JSON

from lowlight.core.atomic_write import JOURNAL_NAME
from lowlight.core.dask_source import compute_array_token, create_lazy_array
from lowlight.core.progress import ProgressCallback
from lowlight.core.types import Array, Window
from lowlight.core.zarr_ownership import EMBEDDED_ATTRIBUTE
from lowlight.formats.axis_mapping import AxisMapping, assign_axis_groups
from lowlight.formats.dtype_conversion import DtypeConverter
from lowlight.formats.embedded_metadata import encode_embedded_metadata
from lowlight.formats.input_file import InputFile, compute_digest
from lowlight.formats.ome_zarr.array import ZarrArray, get_unused_fill_value
from lowlight.formats.ome_zarr.attributes import build_ome_attributes
from lowlight.formats.ome_zarr.journal import Journal
from lowlight.formats.streaming.chunks import ChunkWriter, WriteChunks
from lowlight.formats.streaming.executor import stream_chunks
from lowlight.formats.write_request import WriteRequest

_FALLBACK_DTYPES = {"bool": "uint8", "float16": "float32"}
# Viewers work best with chunks up to this wide.
_MAX_CHUNK_SIDE = 1024
# Small planes are grouped into chunks of up to this many pixels.
_CHUNK_PIXELS = 2**18
# The coarsest level is small enough for a viewer to load whole.
_MAX_COARSEST_SIDE = 512
# The fraction of the progress that is assigned to the pyramid, which only reads the computed level.
_PYRAMID_PROGRESS_FRACTION = 0.05


def write_ome_zarr(request: WriteRequest) -> list[str]:
    writer = ImageWriter(request, compute_input_fingerprint)
    with request.stage_output(writer.job_id) as path:
        return writer.write_image(path)


def compute_input_fingerprint(path: Path) -> str:
    return InputFile(path).compute_fingerprint() if path.exists() else ""


class ImageWriter:
    """Writes one image. Its `job_id` is equal for two requests only if they give the same store."""

    def __init__(self, request: WriteRequest, compute_fingerprint: Callable[[Path], str]):
        stack = request.stack
        self.request, self.converter = request, request.create_converter(_FALLBACK_DTYPES)
        self.mapping = request.create_axis_mapping(assign_axis_groups(stack.axes, "TCZ", "TZ"))
        self._stored_axes = "".join(self.mapping.groups)
        self._chunks = WriteChunks(stack.data, self.mapping, is_regular=True)
        self._is_lazy = self._chunks.dask_array is not None
        self._alignment = _choose_zarr_chunk_shape(self.mapping, self._chunks.shape)
        self._embedded_json = encode_embedded_metadata(stack, self.mapping)
        inputs = [compute_array_token(stack.data), sorted(map(compute_fingerprint, request.input_paths))]
        layout = [self._embedded_json, self.converter, self._chunks.shape, self._alignment]
        self.job_id = compute_digest([*inputs, *layout])

    def write_image(self, path: Path) -> list[str]:
        """Write the group `path`, resuming from the journal beside it, and return the warning messages."""
        request, level_shapes = self.request, [self.mapping.stored_shape]
        while max((shape := level_shapes[-1])[-2:]) > _MAX_COARSEST_SIDE:
            level_shapes.append((*shape[:-2], *(math.ceil(size / 2) for size in shape[-2:])))

        def scale_progress(start: float, weight: float) -> ProgressCallback:
            return lambda fraction: request.report_progress(min(start + weight * fraction, 1))

        journal = Journal(path.with_name(JOURNAL_NAME), is_persistent=self._is_lazy)
        level = self._open_first_level(path, journal)
        pyramid_weight = _PYRAMID_PROGRESS_FRACTION if level_shapes[1:] else 0
        counts = stream_chunks(
            self._chunks,
            self._create_chunk_writer(level),
            scale_progress(0, 1 - pyramid_weight),
            write_on_workers=True,
            completed_chunks=journal.completed_chunks,
            on_chunk_written=journal.record_chunk,
        )
        _validate_chunk_count(path / "0", level, request.path)
        for index, shape in enumerate(level_shapes[1:], 1):
            weight = pyramid_weight / (len(level_shapes) - 1)
            report_progress = scale_progress(1 - pyramid_weight + (index - 1) * weight, weight)
            source = _DownsampledSource(level, shape, level.dtype)
            level = _write_level(source, path / str(index), self._stored_axes, report_progress, self._is_lazy)
        # The attributes are written last, because without them no program opens the directory as an image.
        ome_attributes = build_ome_attributes(request, self.mapping, len(level_shapes), level)
        write_group(path, {"ome": ome_attributes, EMBEDDED_ATTRIBUTE: self._embedded_json})
        return self.converter.format_warnings(counts, request.pixel_count)

    def _create_chunk_writer(self, level: ZarrArray) -> ChunkWriter:
        return ChunkWriter(level, self.mapping, self.converter, self._alignment, has_checksum=self._is_lazy)

    def _open_first_level(self, path: Path, journal: Journal) -> ZarrArray:
        """Return the array of an interrupted job if any of its chunks is intact, and otherwise a new one."""
        if journal.completed_chunks:
            with suppress(ValueError, TypeError, KeyError):  # the array's metadata is lost or damaged
                level = ZarrArray.from_output(path / "0")
                write_chunk = self._create_chunk_writer(level)
                journal.discard_damaged_chunks(level, self._chunks, write_chunk)
                # A dask array from another library keeps its name when its files change.
                if journal.completed_chunks and (
                    self.request.input_paths
                    or journal.is_last_chunk_current(level, self._chunks, write_chunk)
                ):
                    return level
        journal.clear()
        shutil.rmtree(path, ignore_errors=True)
        axes = self.request.stack.axes
        chunk_shape = tuple(self._alignment[axes.index(group[-1])] for group in self.mapping.groups.values())
        return _create_array(
            path / "0", self.mapping.stored_shape, chunk_shape, self.converter.stored_dtype, self._stored_axes
        )


def write_group(path: Path, attributes: dict[str, JSON]) -> None:
    path.mkdir(parents=True, exist_ok=True)
    document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    (path / "zarr.json").write_text(json.dumps(document, indent=2))


def _delete_temporary_files(array_path: Path) -> None:
    """Delete the files that zarr had not yet renamed to chunks when the job was killed."""
    for directory, _, names in (array_path / "c").walk():
        for name in names:
            if not name.isdecimal():
                (directory / name).unlink()


def _validate_chunk_count(array_path: Path, level: ZarrArray, output_path: Path) -> None:
    """Raise if chunks have disappeared, as on a purged scratch disk, before the store replaces an output."""
    expected_count = math.prod(
        math.ceil(size / step) for size, step in zip(level.shape, level.chunks, strict=True)
    )
    _delete_temporary_files(array_path)
    if missing_count := expected_count - sum(len(names) for *_, names in (array_path / "c").walk()):
        raise OSError(
            f"{missing_count} chunk(s) of {output_path} were lost while it was written; run the job again"
        )


def _choose_zarr_chunk_shape(mapping: AxisMapping, write_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a divisor of `write_shape`, in stack order: concurrent writes to one Zarr chunk lose pixels."""
    chunk_shape = [1] * len(write_shape)
    for dim in reversed(mapping.stored_order):
        axis, length = mapping.axes[dim], write_shape[dim]
        if axis in "CS" or axis not in mapping.groups.values():
            continue
        max_length = _MAX_CHUNK_SIDE if axis in "YX" else max(_CHUNK_PIXELS // math.prod(chunk_shape), 1)
        if length == mapping.shape[dim]:
            chunk_shape[dim] = math.ceil(length / math.ceil(length / max_length))
            continue
        divisors = [size for size in range(1, length + 1) if length % size == 0]
        chunk_shape[dim] = max(size for size in divisors if size <= max_length)
        # Prefer a chunk wider than `max_length` to many very narrow ones.
        if axis in "YX" and chunk_shape[dim] < min(length, max_length / 4):
            chunk_shape[dim] = min(size for size in divisors if size > max_length)
    return tuple(chunk_shape)


def _create_array(
    path: Path, shape: tuple[int, ...], chunk_shape: tuple[int, ...], dtype: np.dtype, stored_axes: str
) -> ZarrArray:
    zarr.create_array(
        path,
        shape=shape,
        chunks=chunk_shape,
        dtype=dtype,
        fill_value=get_unused_fill_value(dtype),
        # Noise is incompressible. Byte shuffling lets the fastest codec compress the high-order bytes.
        compressors=BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"),
        dimension_names=list(stored_axes.lower()),
        zarr_format=3,
        overwrite=True,
    )
    return ZarrArray.from_output(path)


@dataclass(frozen=True, eq=False)
class _DownsampledSource:
    """The means of 2 x 2 pixels of `finer_level`, ignoring NaN. An odd last row or column is repeated."""

    finer_level: ZarrArray
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, window: Window) -> Array:
        plane_window = (slice(2 * part.start, 2 * part.stop) for part in window[-2:])
        block = self.finer_level[(*window[:-2], *plane_window)]
        padding = [(0, 0)] * (block.ndim - 2) + [(0, size % 2) for size in block.shape[-2:]]
        block = np.pad(block, padding, "edge") if any(after for _, after in padding) else block
        phases = [block[..., y::2, x::2] for y in (0, 1) for x in (0, 1)]
        with np.errstate(invalid="ignore", over="ignore"):
            mean: Array = phases[0].astype(np.result_type(self.dtype, np.float32))
            for phase in phases[1:]:
                mean += phase
            mean /= 4
            if (nan_mask := np.isnan(mean)).any():
                values = np.array([phase[nan_mask] for phase in phases])
                mean[nan_mask] = np.nansum(values, axis=0) / np.count_nonzero(~np.isnan(values), axis=0)
        return mean


def _write_level(
    source: _DownsampledSource, path: Path, stored_axes: str, report_progress: ProgressCallback, is_lazy: bool
) -> ZarrArray:
    """Write one pyramid level, on the current dask scheduler if `is_lazy`."""
    shape, dtype = source.shape, source.dtype
    mapping = AxisMapping(stored_axes, shape, {axis: axis for axis in stored_axes})
    chunk_shape = (*source.finer_level.chunks[:-2], *(min(size, _MAX_COARSEST_SIDE) for size in shape[-2:]))
    level = _create_array(path, shape, chunk_shape, dtype, stored_axes)
    data = create_lazy_array(source, chunk_shape, f"downsample-{uuid4().hex}") if is_lazy else source
    chunks = WriteChunks(data, mapping, is_regular=True, unit_shape=chunk_shape)
    write_chunk = ChunkWriter(level, mapping, DtypeConverter(dtype, dtype), chunk_shape)
    stream_chunks(chunks, write_chunk, report_progress, write_on_workers=True)
    return level
