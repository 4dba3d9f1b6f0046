"""The mapping from the axes of a stack to those of a format that has fewer, or another order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowlight.core.slices import get_relative_slices, get_window_shape, normalise_window, split_window
from lowlight.core.types import Array, ArraySource, Window


@dataclass(frozen=True)
class AxisMapping:
    axes: str
    """The axes of the stack."""
    shape: tuple[int, ...]
    """The shape of the stack."""
    groups: dict[str, str]
    """For each stored axis, in order, the stack axes that are flattened into it, slowest first."""

    @cached_property
    def stored_order(self) -> list[int]:
        """The stack's dimensions in the order of the file."""
        return [self.axes.index(axis) for axis in "".join(self.groups.values())]

    @cached_property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(map(self.get_stored_size, self.groups))

    def get_size(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)]

    def get_stored_size(self, stored_axis: str) -> int:
        """Return the length of `stored_axis`; 1 if the file does not have it."""
        return math.prod(map(self.get_size, self.groups.get(stored_axis, "")))

    def map_window(self, window: Window) -> Iterator[tuple[Window, Window]]:
        """Split `window` into parts that are each one window of the file.

        Yields each part relative to `window`, and in the stored axes.
        """
        outer_axes = "".join(group[:-1] for group in self.groups.values())
        block_shape = [1 if axis in outer_axes else self.get_size(axis) for axis in self.axes]
        for part in split_window(window, block_shape):
            stored_window = []
            for group in self.groups.values():
                start, length = 0, 1
                for axis in group:
                    axis_slice = part[self.axes.index(axis)]
                    start = start * self.get_size(axis) + axis_slice.start
                    length = axis_slice.stop - axis_slice.start
                stored_window.append(slice(start, start + length))
            yield get_relative_slices(part, window), tuple(stored_window)


def assign_axis_groups(
    axes: str, stored_axes: str, fallback_axes: str, has_samples: bool = False
) -> dict[str, str]:
    """Return `AxisMapping.groups` for a format whose only axes before the plane are T, C and Z.

    Parameters
    ----------
    axes : str
        The axes of the stack.
    stored_axes : str
        T, C and Z in the format's order.
    fallback_axes : str
        Other stack axes are stored in the first of these that is unused, or else flattened into T.
    has_samples : bool
        Whether S is stored as interleaved samples. Otherwise it is flattened into C.
    """
    groups = {stored_axis: stored_axis if stored_axis in axes else "" for stored_axis in stored_axes}
    if "S" in axes and not has_samples:
        groups["C"] += "S"
    fallback_axis = next((axis for axis in fallback_axes if not groups[axis]), "T")
    groups[fallback_axis] = "".join(axis for axis in axes if axis not in "TCZYXS") + groups[fallback_axis]
    plane_groups = {axis: axis for axis in ("YXS" if has_samples else "YX")}
    return {stored_axis: group for stored_axis, group in groups.items() if group} | plane_groups


@dataclass(frozen=True, eq=False)
class AxisMappedSource:
    """A stored array in the axes of the original stack. `source` may omit or add axes of length 1."""

    source: ArraySource
    mapping: AxisMapping

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mapping.shape

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The chunks of `source`, if it has any, assigned to the fastest axis of each group."""
        if not hasattr(self.source, "chunks"):
            return None
        mapping, sizes = self.mapping, self.source.shape
        chunk_sizes = (chunk for chunk, size in zip(self.source.chunks, sizes, strict=True) if size > 1)
        groups = zip(mapping.groups.values(), mapping.stored_shape, strict=True)
        chunks_by_axis = {group[-1]: next(chunk_sizes) for group, size in groups if size > 1}
        return tuple(min(chunks_by_axis.get(axis, 1), mapping.get_size(axis)) for axis in mapping.axes)

    def __getitem__(self, window: Window) -> Array:
        window, stored_shape = normalise_window(window, self.shape), self.mapping.stored_shape
        pixels = np.empty(get_window_shape(window), self.dtype)
        for relative_window, stored_window in self.mapping.map_window(window):
            block = self.source[match_singleton_dims(stored_window, stored_shape, self.source.shape)]
            target = pixels[relative_window].transpose(self.mapping.stored_order)
            target[...] = block.reshape(target.shape)
        return pixels


def match_singleton_dims(window: Window, shape: tuple[int, ...], target_shape: tuple[int, ...]) -> Window:
    """Convert a window of `shape` to one of `target_shape`, which differs only in dimensions of length 1."""
    slices = (part for part, size in zip(window, shape, strict=True) if size > 1)
    return tuple(next(slices) if size > 1 else slice(0, 1) for size in target_shape)
