"""Arithmetic on windows. A window has one slice per dimension, with an explicit start and stop and step 1."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from lowlight.core.types import Array, Slices3D, Window

FULL_SLICES: Slices3D = (slice(None), slice(None), slice(None))


def make_window(starts: Iterable[int], sizes: Iterable[int]) -> Window:
    """Return the window of shape `sizes` whose first index is `starts`."""
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def get_full_window(shape: Sequence[int]) -> Window:
    """Return the window that covers an array of `shape`."""
    return tuple(slice(0, size) for size in shape)


def get_centred_window(shape: Sequence[int], sizes: Sequence[int]) -> Window:
    """Return the window of shape `sizes` at the centre of an array of `shape`, clipped to the array."""
    sizes = [min(size, limit) for size, limit in zip(sizes, shape, strict=True)]
    return make_window(((limit - size) // 2 for size, limit in zip(sizes, shape, strict=True)), sizes)


def normalise_window(window: Window, shape: Sequence[int]) -> Window:
    """Return `window` with None and negative bounds resolved for an array of `shape`."""
    bounds = (part.indices(size)[:2] for part, size in zip(window, shape, strict=True))
    return tuple(slice(start, max(start, stop)) for start, stop in bounds)


def get_window_shape(window: Window) -> tuple[int, ...]:
    """Return the length of each slice of `window`."""
    return tuple(part.stop - part.start for part in window)


def get_window_size(window: Window) -> int:
    """Return the number of elements in `window`."""
    return math.prod(get_window_shape(window))


def offset_window(window: Window, offsets: Iterable[int]) -> Window:
    """Return `window` translated by one offset per dimension."""
    pairs = zip(window, offsets, strict=True)
    return tuple(slice(part.start + offset, part.stop + offset) for part, offset in pairs)


def get_relative_slices(inner: Window, outer: Window) -> Window:
    """Return `inner` in the coordinates of an array that holds `outer`."""
    return offset_window(inner, (-part.start for part in outer))


def intersect_windows(first: Window, second: Window) -> Window:
    """Return the intersection of two windows; a dimension in which they are disjoint has length 0."""
    bounds = ((max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return tuple(slice(start, max(start, stop)) for start, stop in bounds)


def expand_window(
    window: Window, margins: Iterable[int | tuple[int, int]], shape: Sequence[int] | None = None
) -> Window:
    """Return `window` with a margin, or a pair (before, after), added to each dimension.

    If `shape` is given, the result is clipped to an array of that shape.
    """
    pairs = (margin if isinstance(margin, tuple) else (margin, margin) for margin in margins)
    expanded = tuple(
        slice(part.start - before, part.stop + after)
        for part, (before, after) in zip(window, pairs, strict=True)
    )
    return expanded if shape is None else intersect_windows(expanded, get_full_window(shape))


def copy_overlap(target: Array, target_window: Window, source: Array, source_window: Window) -> None:
    """Copy the elements that two arrays share, given the window that each holds of one larger array."""
    overlap = intersect_windows(target_window, source_window)
    if get_window_size(overlap):
        values = source[get_relative_slices(overlap, source_window)]
        target[get_relative_slices(overlap, target_window)] = values


def split_window(window: Window, block_shape: Sequence[int]) -> Iterator[Window]:
    """Split `window` into blocks of `block_shape`, counted from its first index; the last may be smaller."""
    return product(
        *(
            [slice(start, min(start + step, part.stop)) for start in range(part.start, part.stop, step)]
            for part, step in zip(window, block_shape, strict=True)
        )
    )


def get_aligned_slices(size: int, step: int, part: slice = slice(None)) -> list[slice]:
    """Return the blocks of length `step`, in an axis of length `size`, that `part` intersects."""
    start, stop, _ = part.indices(size)
    return [slice(index, min(index + step, size)) for index in range(start - start % step, stop, step)]


def iterate_block_indices(window: Window, block_shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Iterate over the indices of the blocks that `window` intersects, in a grid of `block_shape`."""
    pairs = zip(window, block_shape, strict=True)
    return product(*(range(part.start // step, math.ceil(part.stop / step)) for part, step in pairs))


def get_block_window(
    index: Sequence[int], block_shape: Sequence[int], shape: Sequence[int] | None = None
) -> Window:
    """Return the window of the block at `index` in a grid of `block_shape`, clipped to `shape` if given."""
    window = make_window((n * step for n, step in zip(index, block_shape, strict=True)), block_shape)
    return window if shape is None else intersect_windows(window, get_full_window(shape))


def grow_block_shape(
    unit: Sequence[int], shape: Sequence[int], dims: Iterable[int], pixel_count: float
) -> tuple[int, ...]:
    """Repeat the shape `unit` along each of `dims` in turn, up to about `pixel_count` and within `shape`."""
    block_shape = list(unit)
    for dim in dims:
        repeat_count = max(int(pixel_count // math.prod(block_shape)), 1)
        block_shape[dim] = min(block_shape[dim] * repeat_count, shape[dim])
    return tuple(block_shape)
