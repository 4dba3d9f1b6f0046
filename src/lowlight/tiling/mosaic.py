"""Colour mosaics: each position of the filter's repeat unit is a lattice, restored as one channel."""

import math
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from lowlight.core.dask_source import get_input_paths
from lowlight.core.progress import ProgressCallback, ignore_progress
from lowlight.core.slices import get_full_window, get_relative_slices, get_window_shape, normalise_window
from lowlight.core.types import Array, ArraySource, FloatArray, Window
from lowlight.noise.model import NoiseModel, PixelMaps
from lowlight.tiling.dataset import read_broadcast
from lowlight.tiling.engine import ResultSource

LATTICE_AXIS = "S"
"""The last axis of the lattice image, which indexes the repeat unit row by row."""


@dataclass(frozen=True)
class Mosaic:
    """The mapping between an image of `shape` and `axes` and its lattices, whose pitch is `period`."""

    shape: tuple[int, ...]
    axes: str
    period: int = 2

    @property
    def plane_dims(self) -> tuple[int, int]:
        return self.axes.index("Y"), self.axes.index("X")

    @property
    def lattice_count(self) -> int:
        return self.period**2

    @property
    def lattice_shape(self) -> tuple[int, ...]:
        """The shape of the lattice image. A lattice with one pixel fewer repeats its last pixel."""
        return tuple(part.stop for part in self.get_lattice_window(get_full_window(self.shape)))

    def get_lattice_window(self, window: Window) -> Window:
        """Return the window of the lattice image that covers a window of the image."""
        slices = list(window)
        for dim in self.plane_dims:
            slices[dim] = slice(window[dim].start // self.period, math.ceil(window[dim].stop / self.period))
        return *slices, slice(0, self.lattice_count)

    def split_lattices(self, source: ArraySource, lattice_window: Window) -> Array:
        """Return a window of the lattice image of `source`, which broadcasts to the image."""
        period, window, lattices = self.period, list(lattice_window[:-1]), []
        for dim in self.plane_dims:
            # One more period is read at the start, for a last pixel that must be repeated.
            start, stop = max(window[dim].start - 1, 0) * period, window[dim].stop * period
            window[dim] = slice(start, min(stop, self.shape[dim]))
        pixels = read_broadcast(source, tuple(window))
        for phases in list(product(range(period), repeat=2))[lattice_window[-1]]:
            lattice = pixels
            for dim, phase in zip(self.plane_dims, phases, strict=True):
                indices = np.arange(lattice_window[dim].start, lattice_window[dim].stop) * period + phase
                indices[indices >= self.shape[dim]] -= period
                lattice = lattice.take(indices - window[dim].start, dim)
            lattices.append(lattice)
        stack = np.ma.stack if np.ma.isMaskedArray(pixels) else np.stack
        return np.asanyarray(stack(lattices, -1))

    def merge_lattices(self, lattices: FloatArray, window: Window) -> FloatArray:
        """Return the image in `window`, given the lattice image in its `get_lattice_window`."""
        outer_window = list(window)
        for dim in self.plane_dims:
            start = window[dim].start // self.period * self.period
            outer_window[dim] = slice(start, start + lattices.shape[dim] * self.period)
        pixels = np.empty(get_window_shape(tuple(outer_window)), lattices.dtype)
        for index, phases in enumerate(product(range(self.period), repeat=2)):
            slices = [slice(None)] * pixels.ndim
            for dim, phase in zip(self.plane_dims, phases, strict=True):
                slices[dim] = slice(phase, None, self.period)
            pixels[tuple(slices)] = lattices[..., index]
        return pixels[get_relative_slices(window, tuple(outer_window))]

    def sample_psf(self, psf: FloatArray) -> FloatArray:
        """Return a 2-D or 3-D PSF at the lattices' pitch, unbinned: the pixels keep their size."""
        y, x = (slice(size // 2 % self.period, None, self.period) for size in psf.shape[-2:])
        # An odd size keeps the centre at index size // 2 after sampling.
        padded = np.pad(psf, [(0, 0)] * (psf.ndim - 2) + [(0, 1 - size % 2) for size in psf.shape[-2:]])
        return padded[..., y, x] / padded[..., y, x].sum()

    def split_noise_model(self, model: NoiseModel | None) -> list[NoiseModel | None]:
        """Return the model of each lattice; they differ if `model` has per-pixel maps."""
        if model is None or model.maps is None:
            return [model] * self.lattice_count
        plane = Mosaic(model.maps.gain.shape, "YX", self.period)
        window = get_full_window(plane.lattice_shape)
        maps = {name: plane.split_lattices(values, window) for name, values in vars(model.maps).items()}
        return [
            replace(model, maps=PixelMaps(**{name: values[..., index] for name, values in maps.items()}))
            for index in range(self.lattice_count)
        ]


@dataclass(frozen=True, eq=False)
class LatticeSource:
    """The lattice image of `source`, which broadcasts to the image of `mosaic`."""

    source: ArraySource
    mosaic: Mosaic

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mosaic.lattice_shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.source.dtype

    @property
    def input_paths(self) -> tuple[Path, ...]:
        return get_input_paths(self.source)

    def __getitem__(self, window: Window) -> Array:
        return self.mosaic.split_lattices(self.source, normalise_window(window, self.shape))


@dataclass(frozen=True, eq=False)
class MosaicResult:
    """The result of the restoration of the `lattices`, interleaved again."""

    lattices: ResultSource
    mosaic: Mosaic

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mosaic.shape

    @property
    def dtype(self) -> np.dtype[np.floating]:
        return self.lattices.dtype

    @property
    def chunks(self) -> tuple[int, ...]:
        return tuple(
            min(length * self.mosaic.period if dim in self.mosaic.plane_dims else length, size)
            for dim, (length, size) in enumerate(zip(self.lattices.chunks[:-1], self.shape, strict=True))
        )

    @property
    def input_paths(self) -> tuple[Path, ...]:
        return self.lattices.input_paths

    def __getitem__(self, window: Window) -> FloatArray:
        result: FloatArray = self.compute_outputs(window, use_whole_tiles=False)[0]
        return result

    def compute_outputs(
        self,
        window: Window | None = None,
        progress: ProgressCallback = ignore_progress,
        use_whole_tiles: bool = True,
        with_std: bool = False,
    ) -> FloatArray:
        """See `Restoration.compute_outputs`."""
        window = normalise_window(window or get_full_window(self.shape), self.shape)
        lattice_window = self.mosaic.get_lattice_window(window)
        outputs = self.lattices.compute_outputs(lattice_window, progress, use_whole_tiles, with_std)
        return np.stack([self.mosaic.merge_lattices(output, window) for output in outputs])
