"""Conversion between an image's own units and the counts of a `Tile`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lowlight.core.dask_source import get_input_paths
from lowlight.core.types import ArraySource, BoolArray, Float32Array, FloatArray, Window
from lowlight.noise.model import NoiseModel
from lowlight.restoration import Tile
from lowlight.tiling.dataset import Dataset
from lowlight.tiling.missing import find_padding
lazy from lowlight.tiling.haze import HazeSource


def get_count_scale(model: NoiseModel) -> float:
    """Return the size of one count of a tile, in the image's units."""
    return model.gain or model.read_noise


@dataclass(frozen=True, eq=False)
class Observations:
    """An image with its per-pixel auxiliary arrays."""

    dataset: Dataset
    variance: ArraySource | None = None
    """Replaces the variance of the noise models, which then only set the units."""
    background: ArraySource | None = None
    raw_dataset: Dataset | None = None
    """The input, if `dataset` is a corrected copy of it."""
    masks_padding: bool = False
    """Whether constant padding is NaN in a tile."""
    hazes: Sequence[HazeSource | None] = ()
    """Each channel's far haze, which is subtracted from its tiles."""

    @property
    def input_dataset(self) -> Dataset:
        """The pixels as the user gave them."""
        return self.raw_dataset or self.dataset

    @property
    def input_paths(self) -> tuple[Path, ...]:
        sources = (self.input_dataset.source, self.dataset.mask, self.variance, self.background)
        return tuple(path for source in sources for path in get_input_paths(source))

    def read_tile(self, window: Window, model: NoiseModel) -> Tile:
        """Return the tile at an image window. With maps, each pixel's own gain and offset are applied."""
        dataset, scale = self.dataset, get_count_scale(model)
        z, y, x = dataset.layout.get_spatial_slices(window)
        pixels = dataset.read_block(window)
        read_variance: float | Float32Array = (model.read_noise / scale) ** 2
        level = self._get_saturation_level(model)
        saturation = (level - model.offset) / scale
        saturated_mask = pixels >= level if level < np.inf else None
        with np.errstate(over="ignore"):  # a fill value such as -1e30 may overflow
            if model.maps:
                gain = model.maps.gain[y, x] if model.gain else scale
                pixels -= model.maps.offset[y, x]
                pixels /= gain
                read_variance = np.square(model.maps.read_noise[y, x] / gain, dtype=np.float32)[None]
                pixels[:, model.maps.hot[y, x]] = np.nan
            else:
                pixels -= model.offset
                pixels /= scale
            counts = pixels.astype(np.float32, copy=False)
        if saturated_mask is not None:  # rounding must not move a saturated pixel below the level
            saturation = float(np.float32(saturation))
            np.maximum(counts, saturation, out=counts, where=saturated_mask)
        if self.variance is not None:
            variance = dataset.read_auxiliary(self.variance, window).astype(float)
            read_variance = (variance / scale**2).astype(np.float32, order="C")
            invalid_mask = ~(np.isfinite(read_variance) & (read_variance >= 0))
            counts[invalid_mask] = np.nan
            read_variance[invalid_mask] = 1
        background = None
        if self.background is not None:
            levels = dataset.read_auxiliary(self.background, window).astype(float)
            background = ((levels - model.offset) / scale).astype(np.float32, order="C")
        tile = Tile(
            counts,
            model.gain > 0,
            read_variance,
            model.correlation,
            saturation,
            background,
            is_movie=dataset.layout.depth_axis == "T",
            origin=(z.start, y.start, x.start),
        )
        if self.masks_padding and (padding_mask := find_padding(tile)) is not None:
            counts[padding_mask] = np.nan
            tile = replace(tile, padding_mask=padding_mask)
        haze = self._get_haze(window)
        return haze.subtract_haze(tile, window, model) if haze else tile

    def get_flux_fraction(self, window: Window) -> float:
        """Return the fraction of the scene's flux that the tile at an image window holds; 1 without haze."""
        haze = self._get_haze(window)
        return haze.split.near_fraction if haze else 1.0

    def _get_haze(self, window: Window) -> HazeSource | None:
        return self.hazes[self.dataset.layout.get_channel_index(window)] if self.hazes else None

    def read_missing_mask(self, window: Window) -> BoolArray:
        """Return where the input has no value at an image window. Defects and padding are not included."""
        missing_mask: BoolArray = np.isnan(self.input_dataset.read_block(window))
        if self.variance is not None:
            variance = self.dataset.read_auxiliary(self.variance, window)
            missing_mask |= ~(np.isfinite(variance) & (variance >= 0))
        return missing_mask

    def _get_saturation_level(self, model: NoiseModel) -> float:
        """Return the level at which pixels clip, in the image's units: at most the maximum of their dtype."""
        dtype = self.input_dataset.source.dtype
        dtype_maximum = float(np.iinfo(dtype).max) if dtype.kind in "iu" and dtype.itemsize <= 4 else np.inf
        return dtype_maximum if model.saturation is None else min(model.saturation, dtype_maximum)


def convert_to_pixels(outputs: Float32Array, model: NoiseModel, dtype: np.dtype[np.floating]) -> FloatArray:
    """Convert restored counts, and their error if `outputs` has a second entry, to the image's units."""
    pixels: FloatArray = outputs * dtype.type(get_count_scale(model))
    pixels[0] += dtype.type(model.offset)
    return pixels
