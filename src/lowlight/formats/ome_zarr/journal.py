"""The list of the chunks that an interrupted job has written, and its verification against the store."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from lowlight.core.types import Array, Window
from lowlight.formats.axis_mapping import AxisMappedSource
from lowlight.formats.dtype_conversion import ConversionCounts, DtypeConverter
from lowlight.formats.ome_zarr.array import ZarrArray
from lowlight.formats.streaming.chunks import ChunkWriter, WriteChunks

_FIELD_COUNT = 4


class Journal:
    """One line per written chunk. It is not persistent for an in-memory array, which has no stable token."""

    def __init__(self, path: Path, is_persistent: bool):
        self._path, self._is_persistent = path, is_persistent
        lines = path.read_bytes().split(b"\n") if path.exists() else []
        # A line without its terminating full stop was only partly written.
        rows = [line[:-1].split() for line in lines if line.endswith(b".")]
        self.completed_chunks = {
            int(row[0]): ConversionCounts(*map(int, row[1:]))
            for row in rows
            if len(row) == _FIELD_COUNT and all(field.isdigit() for field in row)
        }

    def record_chunk(self, index: int, counts: ConversionCounts) -> None:
        if self._is_persistent:
            with self._path.open("a") as handle:
                handle.write(f"\n{index} {counts.clipped} {counts.missing} {counts.checksum}.")

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
        self.completed_chunks = {}

    def discard_damaged_chunks(self, level: ZarrArray, chunks: WriteChunks, write_chunk: ChunkWriter) -> None:
        """Keep only the chunks whose stored pixels have the recorded checksum."""
        stored_pixels = AxisMappedSource(level, write_chunk.mapping)
        compute_checksum = replace(
            write_chunk, sink=_NullSink(), converter=DtypeConverter(level.dtype, level.dtype)
        )
        intact_chunks = {}
        for index, window in enumerate(chunks):
            if counts := self.completed_chunks.get(index):
                try:
                    if compute_checksum(window, stored_pixels[window]).checksum == counts.checksum:
                        intact_chunks[index] = counts
                except ValueError, OSError:
                    continue
        self.completed_chunks = intact_chunks

    def is_last_chunk_current(self, level: ZarrArray, chunks: WriteChunks, write_chunk: ChunkWriter) -> bool:
        """Return whether the last completed chunk equals that chunk when it is computed again."""
        assert chunks.dask_array is not None
        window = next(islice(chunks, max(self.completed_chunks), None))
        expected_pixels, _ = write_chunk.converter.convert_pixels(chunks.dask_array[window].compute())
        return np.array_equal(
            AxisMappedSource(level, write_chunk.mapping)[window], expected_pixels, equal_nan=True
        )


class _NullSink:
    def __setitem__(self, window: Window, pixels: Array) -> None:
        pass
