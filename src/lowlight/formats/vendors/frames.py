"""Lazy sources over a library that reads one frame at a time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Protocol

import numpy as np

from lowlight.core.slices import get_window_shape, normalise_window
from lowlight.core.types import Array, Window
from lowlight.formats.input_file import InputFile, translate_decoding_errors


class LibraryFile[T]:
    """A library's object for `file`, which its images share. It is pickled closed, and reopened on use."""

    def __init__(self, file: InputFile, open_file: Callable[[InputFile], T]):
        self.file, self._open_file = file, open_file
        self._handle: T | None = None
        self._lock = threading.RLock()
        self._frame_key: object = None
        self._frame: Array = np.empty(0)

    def __reduce__(self) -> tuple[object, ...]:
        return LibraryFile, (self.file, self._open_file)

    @contextmanager
    def acquire_handle(self) -> Iterator[T]:
        """Provide the object under a lock, because none of the libraries is thread-safe."""
        self.file.check_unmodified()
        with self._lock, translate_decoding_errors(self.file.path):
            if self._handle is None:
                self._handle = self._open_file(self.file)
            yield self._handle

    def read_cached_frame(self, key: object, read_frame: Callable[[T], Array]) -> Array:
        """Return ``read_frame(handle)``. The last frame is kept, because all tiles of a frame request it."""
        with self.acquire_handle() as handle:
            if key != self._frame_key:
                self._frame, self._frame_key = read_frame(handle), key
            return self._frame


class FrameReader(Protocol):
    def __call__(self, index: tuple[int, ...], window: Window, /) -> Array:
        """Return `window` of the frame at `index` of the leading dimensions."""


@dataclass(frozen=True, eq=False)
class FrameSource:
    """An array whose last `frame_ndim` dimensions are one frame."""

    read_frame: FrameReader
    shape: tuple[int, ...]
    dtype: np.dtype
    frame_ndim: int

    def __getitem__(self, window: Window) -> Array:
        window, leading_ndim = normalise_window(window, self.shape), len(self.shape) - self.frame_ndim
        pixels = np.empty(get_window_shape(window), self.dtype)
        if pixels.size:
            indices = product(*(range(part.start, part.stop) for part in window[:leading_ndim]))
            for index, frame in zip(indices, pixels.reshape(-1, *pixels.shape[leading_ndim:]), strict=True):
                frame[...] = self.read_frame(index, window[leading_ndim:])
        return pixels
