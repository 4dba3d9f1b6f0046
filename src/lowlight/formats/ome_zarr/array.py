"""A Zarr array, as a source and a sink."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.errors import ChunkNotFoundError
from zarr.storage import StorePath
from zarr.types import AnyArray

from lowlight.core.diagnostics import emit_warnings
from lowlight.core.slices import normalise_window
from lowlight.core.types import Array, Window
from lowlight.formats.input_file import create_truncation_error, translate_decoding_errors
from lowlight.formats.limits import validate_declared_shape, validate_decoded_size
from lowlight.formats.ome_zarr.stores import DirectoryLocation, ZarrLocation


def get_unused_fill_value(dtype: np.dtype) -> float:
    """Return the fill value of an output, which no one would assign to a whole chunk.

    Zarr deletes a chunk that equals the fill value. With the usual 0, a frame that a user has blanked could
    not be told from one that was lost in a copy.
    """
    return float(np.finfo(np.float32).min) if dtype.kind == "f" else min(np.iinfo(dtype).max - 1, 2**31 - 2)


class ZarrArray:
    """A picklable handle to an array.

    Parameters
    ----------
    location : ZarrLocation
    key : str
        The path of the array in `location`.
    document : dict
        The content of its ``zarr.json`` or ``.zarray``.
    is_dense : bool
        Whether every chunk was written, so that a missing chunk is reported.
    """

    def __init__(self, location: ZarrLocation, key: str, document: dict[str, Any], is_dense: bool = False):
        self.location, self.key, self.document, self.is_dense = location, key, document, is_dense
        validate_declared_shape(location.name, document["shape"])
        self.shape, self.dtype = tuple(self._array.shape), np.dtype(self._array.dtype.name)
        self.chunks = tuple(self._array.chunks)
        validate_decoded_size(location.name, math.prod(self.chunks) * self.dtype.itemsize)

    @classmethod
    def from_output(cls, path: Path) -> ZarrArray:
        """Open the writable array that Lowlight has created at `path`."""
        location = DirectoryLocation(path, is_input=False)
        return cls(location, "", location.read_json("", "zarr.json"), is_dense=True)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_array"}

    @cached_property
    def _array(self) -> AnyArray:
        if isinstance(self.location, DirectoryLocation) and not Path(self.location.name, self.key).is_dir():
            raise create_truncation_error(
                self.location.name, "it is missing, or not accessible from this machine"
            )
        path = StorePath(self.location.store, self.location.get_store_key(self.key))
        config = {"write_empty_chunks": True, "read_missing_chunks": not self.is_dense}
        return zarr.Array.from_dict(path, self.document).with_config(config)  # type: ignore[arg-type]

    def __getitem__(self, window: Window) -> Array:
        window, name = normalise_window(window, self.shape), self.location.name
        for file in self.location.files:  # the chunks of a deleted or replaced Zarr would be read as zeros
            file.check_unmodified()
        with translate_decoding_errors(name):
            try:
                return np.asarray(self._array[window], self.dtype)
            except ChunkNotFoundError:
                if self._array.fill_value == get_unused_fill_value(self.dtype):
                    raise create_truncation_error(
                        name, f"a chunk of its array {self.key} is missing"
                    ) from None
            # Earlier versions wrote the fill value 0.
            emit_warnings(
                [f"{name} has chunks that were blanked or lost, which are read as {self._array.fill_value}"]
            )
            return np.asarray(self._array.with_config({"read_missing_chunks": True})[window], self.dtype)

    def __setitem__(self, window: Window, pixels: Array) -> None:
        self._array[window] = pixels
