"""The division of a movie into segments, each with one long-range model, and the cache of those models.

Segments depend only on the movie's shape and the method's `temporal_window`, so any tile grid gives the same
models.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from uuid import uuid4

from lowlight.tiling.layout import Layout
lazy from lowlight.denoising.movie.model import SegmentModel

SLAB_LENGTH = 32
"""The frames of a 2-D movie that the short-range denoiser restores at once, besides its halo."""
# Shorter movies are left to the short-range denoiser, which spans 8 frames in 2-D and 1 time point in 3-D.
_MIN_FRAME_COUNT, _MIN_VOLUME_COUNT = 16, 4
# A deep 3-D movie has at least this many time points per segment, although they exceed `temporal_window`.
_MIN_VOLUME_WINDOW = 16


@dataclass(frozen=True)
class SegmentGrid:
    """Each `step` time points share one model, which is fitted to the `window_length` around them."""

    frame_count: int
    window_length: int
    step: int

    @classmethod
    def from_layout(cls, layout: Layout, temporal_window: int, halo: int) -> SegmentGrid | None:
        """Return the grid, or None if `layout` has too few time points or `temporal_window` is 0.

        `temporal_window` is in planes. `halo` is the short-range denoiser's, in frames of a 2-D movie.
        """
        if "T" not in layout.axes or not layout.depth_axis or not temporal_window:
            return None
        frame_count, is_planar = layout.shape[layout.axes.index("T")], layout.depth_axis == "T"
        if frame_count < (_MIN_FRAME_COUNT if is_planar else _MIN_VOLUME_COUNT):
            return None
        if is_planar:
            window_length = max(temporal_window, SLAB_LENGTH + 2 * halo)
            step = (window_length - 2 * halo) // SLAB_LENGTH * SLAB_LENGTH
        else:
            window_length = step = max(temporal_window // layout.image_shape[0], _MIN_VOLUME_WINDOW)
        if frame_count <= window_length:
            window_length = step = frame_count
        return cls(frame_count, window_length, step)

    def get_core(self, frame_index: int) -> range:
        """Return the time points that share the model of `frame_index`."""
        start = frame_index // self.step * self.step
        return range(start, min(start + self.step, self.frame_count))

    def get_window(self, core: range) -> range:
        """Return the time points to which the model of `core` is fitted."""
        start = core.start - (self.window_length - self.step) // 2
        start = min(max(start, 0), self.frame_count - self.window_length)
        return range(start, start + self.window_length)

    def iterate_slabs(self, frames: slice, halo: int) -> Iterator[slice]:
        """Split `frames` of a 2-D movie into slabs, each of which lies in one segment."""
        if self.frame_count <= SLAB_LENGTH + 2 * halo:
            yield frames
            return
        for start in range(frames.start // SLAB_LENGTH * SLAB_LENGTH, frames.stop, SLAB_LENGTH):
            yield slice(max(start, frames.start), min(start + SLAB_LENGTH, frames.stop))


def split_frames(frames: range, known_parts: Sequence[range], max_length: int) -> Iterator[range]:
    """Cover `frames` in order, with the `known_parts` that overlap it and others of up to `max_length`."""
    index = frames.start
    while index < frames.stop:
        stop = min(
            index + max_length, frames.stop, *(part.start for part in known_parts if part.start > index)
        )
        part = next((part for part in known_parts if index in part), range(index, stop))
        yield part
        index = part.stop


class ModelCache:
    """The most recently used models, up to `byte_limit`. Threads that need the same model fit it once."""

    def __init__(self, byte_limit: int, token: str | None = None):
        from cachetools import LRUCache, cached

        self._byte_limit, self._token = byte_limit, token or uuid4().hex
        models: LRUCache[Hashable, SegmentModel] = LRUCache(byte_limit, lambda model: model.byte_count)
        self._get_model = cached(models, lambda key, _: key, condition=threading.Condition())(
            lambda _, fit_model: fit_model()
        )

    def __reduce__(self) -> tuple[Callable[[int, str], ModelCache], tuple[int, str]]:
        return _get_worker_cache, (self._byte_limit, self._token)

    def get_model(self, key: Hashable, fit_model: Callable[[], SegmentModel]) -> SegmentModel:
        """Return the model of `key`, from `fit_model` if it is not cached."""
        model: SegmentModel = self._get_model(key, fit_model)
        return model


@lru_cache(maxsize=1)
def _get_worker_cache(byte_limit: int, token: str) -> ModelCache:
    """Return one cache for all copies of a restoration in a process; a dask worker unpickles one per task."""
    return ModelCache(byte_limit, token)
