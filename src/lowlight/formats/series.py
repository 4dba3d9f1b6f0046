"""Opening one file with its format's reader, and several files as one stack."""

import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from cachetools import LRUCache

from lowlight.core.slices import get_window_shape, normalise_window
from lowlight.core.types import Array, ArraySource, Window
from lowlight.formats.embedded_metadata import apply_embedded_metadata
from lowlight.formats.image_entry import ImageEntry, make_axes_unique
from lowlight.formats.input_file import (
    FileError,
    InputFile,
    create_truncation_error,
    translate_decoding_errors,
)
from lowlight.formats.limits import validate_declared_shape
from lowlight.formats.registry import get_input_format, is_metadata_file

# A series caches enough parsed files for the depth of a tile with its halo.
_MAX_CACHED_FILES = 64
# The limit for sources that keep their decoded pixels, as PNG and JPEG do.
_MAX_CACHED_BYTES = 128 * 2**20


def open_file(path: Path, single_file: bool = False) -> list[ImageEntry]:
    """Return the images of `path`, at least one. With `single_file`, ignore the other files of its set."""
    read_entries = get_input_format(path).load_reader(single_file)
    if path.is_file() and not path.stat().st_size:
        raise create_truncation_error(path, "it is empty")
    with translate_decoding_errors(path):
        return _finish_entries(path, read_entries(path))


def open_url(url: str) -> list[ImageEntry]:
    """Return the images of the OME-Zarr at `url`, at least one."""
    from lowlight.formats.ome_zarr.reader import read_remote_entries

    with translate_decoding_errors(url):
        return _finish_entries(url, read_remote_entries(url))


def _finish_entries(path: Path | str, entries: list[ImageEntry]) -> list[ImageEntry]:
    if not entries:
        raise FileError(f"{path} holds no image")
    for entry in entries:
        for level in entry.levels:
            validate_declared_shape(path, level.shape)
    return [apply_embedded_metadata(path, entry) for entry in entries]


def open_series(paths: list[Path]) -> list[ImageEntry]:
    """Return the multi-file images that `paths` form, or else their images stacked along a new first axis."""
    # A directory of planes often also contains a preview or a report in another format.
    readers = [get_input_format(path).reader for path in paths]
    main_reader = Counter(readers).most_common(1)[0][0]
    skipped_paths = [path for path, reader in zip(paths, readers, strict=True) if reader != main_reader]
    paths = [path.absolute() for path, reader in zip(paths, readers, strict=True) if reader == main_reader]
    entries = _open_file_sets(paths) or _stack_files([path for path in paths if not is_metadata_file(path)])
    if not skipped_paths:
        return entries
    note = f"{len(skipped_paths)} file(s) of another format were skipped, such as {skipped_paths[0].name}."
    return [replace(entry, notes=(*entry.notes, note)) for entry in entries]


def _open_file_sets(paths: list[Path]) -> list[ImageEntry]:
    """Return the multi-file images of `paths`; empty if they are separate files or only part of a set."""
    entries: list[ImageEntry] = []
    covered_paths: set[Path] = set()
    for path in paths:
        if path not in covered_paths:
            entries += (new_entries := open_file(path))
            covered_paths.update(file.path for entry in new_entries for file in entry.files)
            if len(covered_paths) == 1:
                return entries if len(paths) == 1 else []
    pixel_paths = {path for path in covered_paths if not is_metadata_file(path)}
    return entries if pixel_paths <= set(paths) else []


def _stack_files(paths: list[Path]) -> list[ImageEntry]:
    files = tuple(map(InputFile, paths))
    entries, sources = [], []
    for index, entry in enumerate(open_file(paths[0], single_file=True)):
        sources.append(source := SeriesSource(files, index, entry.source.shape, entry.source.dtype))
        axes = make_axes_unique("?" + entry.axes) if "I" in entry.axes else "I" + entry.axes
        axes_source = f"{len(files)} files, one for each {axes[0]}; they do not state whether it is Z or T"
        metadata = entry.metadata | {"axes_source": axes_source}
        entries.append(replace(entry, levels=[source], axes=axes, files=files, metadata=metadata))
    # A mismatched or truncated file is nearly always the smallest or the largest, so validate those two now.
    # The others are validated when they are read.
    file_sizes = [file.size for file in files]
    for size in (min(file_sizes), max(file_sizes)):
        sources[0].get_file_source(file_sizes.index(size))
    return entries


def _get_cache_cost(source: ArraySource) -> int:
    return max(getattr(source, "resident_bytes", 0), _MAX_CACHED_BYTES // _MAX_CACHED_FILES)


class SeriesSource:
    """Image `image_index` of each of `files`, stacked along the first axis. Files are parsed on first use."""

    def __init__(
        self, files: tuple[InputFile, ...], image_index: int, image_shape: tuple[int, ...], dtype: np.dtype
    ):
        self.files, self.image_index = files, image_index
        self.shape, self.dtype = (len(files), *image_shape), dtype
        self._cache: LRUCache[int, ArraySource] = LRUCache(_MAX_CACHED_BYTES, _get_cache_cost)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return SeriesSource, (self.files, self.image_index, self.shape[1:], self.dtype)

    def __getitem__(self, window: Window) -> Array:
        window = normalise_window(window, self.shape)
        pixels = np.empty(get_window_shape(window), self.dtype)
        for file_index, block in enumerate(pixels, window[0].start):
            block[...] = self.get_file_source(file_index)[window[1:]]
        return pixels

    def get_file_source(self, file_index: int) -> ArraySource:
        with self._lock:
            source = self._cache.get(file_index)
        if source is None:
            source = self._open_file_source(self.files[file_index])
            with self._lock, suppress(ValueError):  # raised for an item that is larger than the cache
                self._cache[file_index] = source
        return source

    def _open_file_source(self, file: InputFile) -> ArraySource:
        file.check_unmodified()
        entries = open_file(file.path, single_file=True)
        entry = entries[min(self.image_index, len(entries) - 1)]
        entry.raise_if_unreadable()
        shape, dtype = tuple(entry.source.shape), entry.source.dtype
        if (shape, dtype) != (self.shape[1:], self.dtype) or self.image_index >= len(entries):
            raise FileError(
                f"{file.path} holds {dtype} {shape} but {self.files[0].path.name} holds {self.dtype} "
                f"{self.shape[1:]}, so they do not stack; select the files with a pattern like 'plane*.tif'"
            )
        return entry.source
