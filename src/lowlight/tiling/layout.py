"""The mapping from an array with any axes to channels of independent (depth, rows, columns) images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowlight.core.axes import CHANNEL_AXES
from lowlight.core.slices import get_window_shape, make_window, split_window
from lowlight.core.types import Array, Shape3D, Window

# Irrational increments of a low-discrepancy sequence, for the image index, depth, rows and columns.
_SEQUENCE_INCREMENTS = np.sqrt([5 / 4, 2, 3, 7]) + np.array([0.5, 0, 0, 0])


def _get_sequence_cells(grid_shape: list[int], point_count: int) -> list[tuple[int, ...]]:
    """Return the distinct cells of an additive recurrence from the centre, where the specimen usually is."""
    points = (0.5 + np.arange(point_count)[:, None] * _SEQUENCE_INCREMENTS) % 1
    return list(dict.fromkeys(map(tuple, (points * grid_shape).astype(int).tolist())))


def select_grid_cells(grid_shape: list[int], count: int) -> list[tuple[int, ...]]:
    """Return up to `count` cells of a grid of images, depth, rows and columns; any prefix is uniform."""
    cells = _get_sequence_cells(grid_shape, 4 * count)
    if math.prod(grid_shape) <= count:
        cells = list(dict.fromkeys([*cells, *np.ndindex(*grid_shape)]))
    return cells[:count]


@dataclass(frozen=True)
class Layout:
    """The role of each dimension of an array.

    An *image window* has one slice per dimension of the array, and lies in one image of one channel.
    *Spatial slices* are its slices for depth, rows and columns; without a depth axis, depth is ``0:1``.
    """

    shape: tuple[int, ...]
    axes: str
    depth_axis: str = ""
    """The letter of the axis that is restored jointly with the plane, if any."""

    @cached_property
    def spatial_dims(self) -> tuple[int, ...]:
        """The dimensions of a tile, in the order depth (if any), Y, X."""
        return tuple(self.axes.index(axis) for axis in self.depth_axis + "YX")

    @cached_property
    def image_shape(self) -> Shape3D:
        """The shape of one image."""
        return self.get_spatial_shape(self.shape)

    @cached_property
    def _channel_dims(self) -> list[int]:
        return [dim for dim, axis in enumerate(self.axes) if axis in CHANNEL_AXES]

    @cached_property
    def _image_dims(self) -> list[int]:
        return [dim for dim in range(len(self.axes)) if dim not in (*self.spatial_dims, *self._channel_dims)]

    @property
    def batch_dim(self) -> int | None:
        """The last dimension of independent planes, if there is one."""
        dims = [dim for dim in self._image_dims if self.shape[dim] > 1]
        return dims[-1] if dims and not self.depth_axis else None

    @property
    def channel_count(self) -> int:
        return math.prod(self.shape[dim] for dim in self._channel_dims)

    @property
    def image_count(self) -> int:
        """The number of independent images in each channel."""
        return math.prod(self.shape[dim] for dim in self._image_dims)

    def get_spatial_shape(self, lengths: tuple[int, ...]) -> Shape3D:
        """Return the depth, rows and columns among `lengths`, which has one entry per dimension."""
        depth, rows, columns = (1, *(lengths[dim] for dim in self.spatial_dims))[-3:]
        return depth, rows, columns

    def get_chunk_shape(self, tile_shape: Shape3D, default: int = 1) -> tuple[int, ...]:
        """Return `tile_shape` with one entry per dimension; non-spatial dimensions get `default`."""
        lengths = dict(zip(self.spatial_dims[::-1], tile_shape[::-1], strict=False))
        return tuple(lengths.get(dim, default) for dim in range(len(self.shape)))

    def get_channel_index(self, window: Window) -> int:
        """Return the channel that an image window lies in."""
        channel_index = 0
        for dim in self._channel_dims:
            channel_index = channel_index * self.shape[dim] + window[dim].start
        return channel_index

    def get_spatial_slices(self, window: Window) -> Window:
        """Return the three spatial slices of `window`."""
        return (slice(0, 1), *(window[dim] for dim in self.spatial_dims))[-3:]

    def replace_spatial_slices(self, window: Window, slices: Window) -> Window:
        """Return the window at the spatial `slices` of the same image and channel as `window`."""
        replacements = dict(zip(self.spatial_dims[::-1], slices[::-1], strict=False))
        return tuple(replacements.get(dim, part) for dim, part in enumerate(window))

    def get_window(self, channel_index: int, image_index: int, slices: Window) -> Window:
        """Return the image window at the spatial `slices` of one image of one channel."""
        window = [slice(0, 1)] * len(self.shape)
        for dims, flat_index in ((self._channel_dims, channel_index), (self._image_dims, image_index)):
            for dim in reversed(dims):
                flat_index, index = divmod(flat_index, self.shape[dim])
                window[dim] = slice(index, index + 1)
        return self.replace_spatial_slices(tuple(window), slices)

    def split_by_image(self, window: Window) -> Iterator[Window]:
        """Split `window`, whose slices have an explicit start and stop, into image windows."""
        lengths = enumerate(get_window_shape(window))
        return split_window(window, [max(n, 1) if dim in self.spatial_dims else 1 for dim, n in lengths])

    def get_block_view(self, pixels: Array) -> Array:
        """Return the pixels of an image window as a view of shape (depth, rows, columns)."""
        other_dims = [dim for dim in range(len(self.axes)) if dim not in self.spatial_dims]
        block: Array = pixels.transpose(*other_dims, *self.spatial_dims)[(0,) * len(other_dims)]
        return block if self.depth_axis else block[None]

    def get_sample_windows(self, channel_index: int, shape: Shape3D, count: int) -> list[Window]:
        """Return up to `count` disjoint image windows of about `shape`, distributed over a channel.

        They depend only on the array's shape.
        """
        sizes = [min(size, limit) for size, limit in zip(shape, self.image_shape, strict=True)]
        cell_counts = [limit // size for size, limit in zip(sizes, self.image_shape, strict=True)]
        grid_shape = [self.image_count, *cell_counts]
        total_count = math.prod(grid_shape)
        if total_count <= count:
            cells = list(np.ndindex(*grid_shape))
            sizes = [limit // n for limit, n in zip(self.image_shape, cell_counts, strict=True)]
            if total_count * math.prod(sizes) > count * math.prod(shape):  # full coverage exceeds the budget
                sizes = [min(requested, size) for requested, size in zip(shape, sizes, strict=True)]
        else:
            cells = _get_sequence_cells(grid_shape, 4 * count)[:count]
        windows = []
        for image_index, *cell in cells:
            starts = [
                max((2 * index + 1) * limit // (2 * cell_count) - size // 2, 0)
                for index, cell_count, limit, size in zip(
                    cell, cell_counts, self.image_shape, sizes, strict=True
                )
            ]
            windows.append(self.get_window(channel_index, image_index, make_window(starts, sizes)))
        return windows
