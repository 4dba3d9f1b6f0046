"""Lazy views of a source: its dimensions selected, reordered or reversed, or its values mapped."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from lowlight.core.slices import get_window_shape, normalise_window
from lowlight.core.types import Array, ArraySource, Window
from lowlight.formats.image_entry import make_axes_unique


@dataclass(frozen=True, eq=False)
class SourceView:
    source: ArraySource
    dims: tuple[int, ...]
    """The dimension of `source` that each dimension of the view shows."""
    indices: Mapping[int, int] = field(default_factory=dict)
    """The index along each other dimension of `source`; 0 by default."""
    reversed_dims: tuple[int, ...] = ()
    """Dimensions of `source`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape[dim] for dim in self.dims)

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def chunks(self) -> tuple[int, ...] | None:
        chunks = getattr(self.source, "chunks", None)
        return chunks and tuple(chunks[dim] for dim in self.dims)

    def __getitem__(self, window: Window) -> Array:
        window, source_shape = normalise_window(window, self.shape), self.source.shape
        if 0 in (shape := get_window_shape(window)):
            return np.empty(shape, self.dtype)
        parts = dict(zip(self.dims, window, strict=True))
        for dim in self.reversed_dims:
            parts[dim] = slice(source_shape[dim] - parts[dim].stop, source_shape[dim] - parts[dim].start)
        other_dims = [dim for dim in range(len(source_shape)) if dim not in parts]
        parts |= {dim: slice(self.indices.get(dim, 0), self.indices.get(dim, 0) + 1) for dim in other_dims}
        pixels = np.flip(self.source[tuple(parts[dim] for dim in sorted(parts))], self.reversed_dims)
        return np.ascontiguousarray(pixels.transpose(*other_dims, *self.dims)).reshape(shape)


def select_image(
    source: ArraySource, axes: str, indices: Mapping[str, int] | None = None
) -> tuple[ArraySource, str]:
    """Return a view of `source` with the plane last, and its axes.

    The axes in `indices` are fixed at those indices, and other axes of length 1 are removed.
    """
    axes, indices = make_axes_unique(axes), indices or {}
    sizes = dict(zip(axes, source.shape, strict=True))
    kept_axes = [axis for axis in axes if axis in "YX" or (sizes[axis] > 1 and axis not in indices)]
    view_axes = "".join(sorted(kept_axes, key="YXS".find))
    if view_axes == axes:
        return source, axes
    dim_indices = {axes.index(axis): index for axis, index in indices.items() if axis in axes}
    return SourceView(source, tuple(map(axes.index, view_axes)), dim_indices), view_axes


@dataclass(frozen=True, eq=False)
class LookupSource:
    """The entries of `table` at the unsigned integers of `source`."""

    source: ArraySource
    table: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype

    def __getitem__(self, window: Window) -> Array:
        return np.asarray(self.table[self.source[window]])
