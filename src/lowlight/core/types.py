"""Type aliases for arrays and windows, and the protocol of an array source."""

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import dask.array as da

Array = NDArray[Any]
"""A NumPy array of any dtype."""
FloatArray = NDArray[np.floating]
Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
Complex64Array = NDArray[np.complex64]
BoolArray = NDArray[np.bool_]
IntArray = NDArray[np.integer]

type PixelArray = Array | da.Array
"""A NumPy or dask array."""

Shape3D = tuple[int, int, int]
"""Depth, rows and columns."""
Slices3D = tuple[slice, slice, slice]
"""One slice each for depth, rows and columns."""
Window = tuple[slice, ...]
"""One slice per dimension of an array."""


class ArraySource(Protocol):
    """An array that is read one window at a time.

    A source is thread-safe and picklable, so that a worker on a cluster reads its own windows. A source that
    reads files also declares them as ``input_paths``; see `lowlight.core.dask_source.get_input_paths`.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, window: Window, /) -> Array: ...
