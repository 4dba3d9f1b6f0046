"""The dask array of an image in a file: its name, its chunks and its input paths."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

import numpy as np

from lowlight.core.dask_source import create_lazy_array
from lowlight.core.slices import grow_block_shape
from lowlight.core.types import Array, ArraySource, Window
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.input_file import compute_digest

if TYPE_CHECKING:
    import dask.array as da

# Chunks affect only code that uses dask directly, such as a viewer. Restorations read from the source.
_MAX_CHUNK_SIDE = 4096
_MIN_CHUNK_PIXELS, _MAX_CHUNK_PIXELS = 2**16, 2**24
# Entries of a Zarr directory hashed into an array's name. Scanning all could take minutes on a network drive.
_MAX_FINGERPRINT_ENTRIES = 2000


def create_file_array(source: ArraySource, entry: ImageEntry, *name_parts: object) -> da.Array:
    """Return a dask array over `source`. `name_parts` distinguish it from other arrays of the same files."""
    fingerprints = (file.compute_fingerprint(_MAX_FINGERPRINT_ENTRIES) for file in entry.files)
    # Remote chunks can change without any change to the metadata, so no name can be reused.
    remote_token = [uuid4().hex] if entry.url else []
    digest = compute_digest([*fingerprints, *remote_token, entry.axes, source.shape, *name_parts])
    file_source = FileSource(source, tuple(file.path for file in entry.files))
    return create_lazy_array(file_source, _choose_chunk_shape(source, entry.axes), f"read-{digest}")


def _choose_chunk_shape(source: ArraySource, axes: str) -> tuple[int, ...]:
    sizes = zip(axes, source.shape, strict=True)
    plane_shape = [min(size, _MAX_CHUNK_SIDE) if axis in "YXS" else 1 for axis, size in sizes]
    # With one plane per dask chunk, a stored chunk of several planes would be decoded once for each.
    stored_chunks = getattr(source, "chunks", None) or plane_shape
    aligned_shape = [
        size if axis in "YXS" else stored_size
        for axis, size, stored_size in zip(axes, plane_shape, stored_chunks, strict=True)
    ]
    unit_shape = aligned_shape if math.prod(aligned_shape) <= _MAX_CHUNK_PIXELS else plane_shape
    return grow_block_shape(unit_shape, source.shape, reversed(range(len(axes))), _MIN_CHUNK_PIXELS)


@dataclass(frozen=True, eq=False)
class FileSource:
    """A reader's source with its `input_paths`. It wraps every source, so a reader cannot omit them."""

    source: ArraySource
    input_paths: tuple[Path, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    def __getitem__(self, window: Window) -> Array:
        return self.source[window]
