"""Reading blocks of an image, with its missing pixels as NaN."""

from dataclasses import dataclass

import numpy as np

from lowlight.core.slices import get_window_shape
from lowlight.core.types import Array, ArraySource, FloatArray, Shape3D, Window
from lowlight.tiling.layout import Layout


def read_broadcast(source: ArraySource, window: Window) -> Array:
    """Return a window of an image from a `source` that broadcasts to that image."""
    pairs = zip(source.shape, window[len(window) - len(source.shape) :], strict=True)
    pixels = np.asanyarray(source[tuple(slice(0, 1) if size == 1 else part for size, part in pairs)])
    shape = get_window_shape(window)
    return pixels if pixels.shape == shape else np.broadcast_to(pixels, shape)


@dataclass(frozen=True, eq=False)
class Dataset:
    """A source of pixels with its layout, and an optional mask that is non-zero at missing pixels."""

    source: ArraySource
    layout: Layout
    mask: ArraySource | None = None

    def read_auxiliary(self, source: ArraySource, window: Window) -> Array:
        """Return the (depth, rows, columns) block at an image window of a source that broadcasts to it."""
        return self.layout.get_block_view(read_broadcast(source, window))

    def read_block(self, window: Window) -> FloatArray:
        """Return a new (depth, rows, columns) block at an image window, with NaN at missing pixels.

        It is float32, or float64 if float32 would round a value.
        """
        raw = self.read_auxiliary(self.source, window)
        block = np.array(raw, np.result_type(raw.dtype.newbyteorder("="), np.float32), order="C")
        if raw.dtype.kind == "f":
            block[np.isinf(block)] = np.nan
        if np.ma.is_masked(raw):
            block[np.ma.getmaskarray(raw)] = np.nan
        if self.mask is not None:
            block[self.read_auxiliary(self.mask, window) != 0] = np.nan
        if block.dtype != np.float32:  # equal values must round equally from here on, whatever their dtype
            with np.errstate(over="ignore"):
                float32_block = block.astype(np.float32)
            if np.array_equal(float32_block, block, equal_nan=True):
                return float32_block
        return block

    def read_samples(self, channel_index: int, shape: Shape3D, count: int) -> list[FloatArray]:
        """Return the blocks at `Layout.get_sample_windows`."""
        windows = self.layout.get_sample_windows(channel_index, shape, count)
        return [self.read_block(window) for window in windows]
