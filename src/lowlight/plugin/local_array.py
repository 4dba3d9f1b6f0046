"""Dask arrays that napari slices in its own process, even while a distributed Client is the default."""

from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array
from numpy.typing import DTypeLike

from lowlight.core.types import Array as NumpyArray


class _LocalArray(Array):
    """Converts to NumPy on local threads. A cluster has no access to a tile cache, and would recompute."""

    __slots__ = ()

    def __getitem__(self, index: object) -> da.Array:
        return bind_to_local_scheduler(super().__getitem__(index))  # type: ignore[no-untyped-call]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None, **_: Any) -> NumpyArray:
        return np.asarray(self.compute(scheduler="threads"), dtype)  # type: ignore[no-untyped-call]


def bind_to_local_scheduler(array: da.Array) -> da.Array:
    """Return `array` such that ``np.asarray`` of it, or of a slice of it, never uses a cluster."""
    if type(array) is not Array:  # With query planning, arrays are expressions with no graph to rebind.
        return array
    return _LocalArray(array.dask, array.name, array.chunks, meta=array._meta)  # type: ignore[no-untyped-call]
