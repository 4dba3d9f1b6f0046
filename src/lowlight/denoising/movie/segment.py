"""The frames of one tile to which a long-range model is fitted."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np

from lowlight.artifacts.padding import find_impossible_counts
from lowlight.backends import Backend
from lowlight.core.types import BoolArray, Float32Array
from lowlight.denoising.movie.blocks import create_zeros
from lowlight.restoration import Tile


def mask_impossible_counts(tile: Tile) -> tuple[Tile, BoolArray | None]:
    """Return `tile` with NaN at counts too low for any signal, and their mask, or None if there is none."""
    if tile.has_shot_noise and (mask := find_impossible_counts(tile.counts, tile.read_variance)).any():
        return replace(tile, counts=np.where(mask, np.float32(np.nan), tile.counts)), mask
    return tile, None


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive time points of one tile."""

    counts: Float32Array
    """On the device, of shape (time points, depth, rows, columns); NaN where missing. In 2-D, depth is 1."""
    read_variance: Float32Array
    """In host memory; it has four dimensions, and broadcasts to `counts`."""
    tile: Tile
    """Any tile of the segment, in host memory, for the noise's type and correlation, and the strength."""
    backend: Backend

    @classmethod
    def from_tiles(cls, tiles: Iterable[tuple[int, Tile]], frame_count: int, device: str) -> Self:
        """Assemble a segment of `frame_count` time points on `device`.

        Each of `tiles` is a pair: the index in the segment of the tile's first time point, and a tile in host
        memory that holds frames of a 2-D movie or one volume. Frames outside the segment are ignored.
        """
        tiles = iter(tiles)
        _, first_tile = first_pair = next(tiles)
        device_tile = first_tile.to_device(device)
        depth, rows, columns = first_tile.counts.shape
        volume_shape = (1 if first_tile.is_movie else depth, rows, columns)
        backend = device_tile.backend
        counts = create_zeros((frame_count, *volume_shape), device_tile.counts, backend)
        variance_parts = []
        for start, tile in chain([first_pair], tiles):
            frames = mask_impossible_counts(tile)[0].counts.reshape(-1, *volume_shape)
            part = slice(max(-start, 0), frame_count - start)
            target = slice(max(start, 0), start + len(frames))
            counts[target] = backend.from_numpy(frames[part])
            variance = np.array(tile.read_variance, np.float32, ndmin=3, copy=None)
            variance = variance[:, None] if tile.is_movie else variance[None]
            variance = variance[part] if len(variance) > 1 else variance
            variance_parts.append((target, variance[:1] if (variance == variance[:1]).all() else variance))

        read_variance = variance_parts[0][1][:1]
        if not all(np.array_equal(variance, read_variance) for _, variance in variance_parts):
            read_variance = np.empty((frame_count, *volume_shape), np.float32)
            for target, variance in variance_parts:
                read_variance[target] = variance
        return cls(counts, read_variance, first_tile, backend)
