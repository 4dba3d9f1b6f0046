"""Blockwise simulation of a detector, with results that do not depend on the block boundaries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from lowlight.core.slices import expand_window, get_aligned_slices, get_relative_slices
from lowlight.core.types import BoolArray, Float64Array, FloatArray, Window
from lowlight.noise.model import NoiseModel
from lowlight.noise.simulation import (
    correlate_noise,
    get_correlation_radius,
    get_pixel_parameters,
    sample_pixels,
)
from lowlight.tiling.blockwise import CHUNK_DEPTH
from lowlight.tiling.dataset import Dataset
lazy from lowlight.operators.convolution import convolve_valid_float64

# Each cell of this grid has its own random stream and its own FFT, so a pixel's value does not depend on the
# requested window. Changing the grid changes the output for a given seed.
_CELL_SHAPE = (CHUNK_DEPTH, 256, 256)


@dataclass(frozen=True, eq=False)
class DetectorSimulator:
    """Simulates the recording of a scene, one image window at a time.

    Parameters
    ----------
    dataset : Dataset
        The scene.
    models : sequence of NoiseModel or None
        One per channel. A channel with None is returned unchanged.
    kernels : sequence of ndarray or None
        One PSF per channel, of shape (depth, rows, columns) and with a sum of 1. None means no blur.
    photon_scale : float
        Expected photoelectrons per unit of `dataset`.
    seed : int
    quantise : bool
        Whether to round to integer ADU.
    """

    dataset: Dataset
    models: Sequence[NoiseModel | None]
    kernels: Sequence[Float64Array | None]
    photon_scale: float
    seed: int
    quantise: bool

    def simulate_block(self, window: Window) -> FloatArray:
        """Return the pixels of an image window, in ADU, with shape (depth, rows, columns)."""
        layout = self.dataset.layout
        channel, slices = layout.get_channel_index(window), layout.get_spatial_slices(window)
        model = self.models[channel]
        if model is None:
            return self.dataset.read_block(window)
        support = expand_window(slices, (0, *get_correlation_radius(model.correlation)), layout.image_shape)
        axis_slices = list(map(get_aligned_slices, layout.image_shape, _CELL_SHAPE, support, strict=True))
        cells = list(product(*axis_slices))
        region = tuple(slice(parts[0].start, parts[-1].stop) for parts in axis_slices)
        photons, missing_mask = self._compute_photons(window, region, cells, self.kernels[channel])

        def sample_region(stream_index: int) -> Float64Array:
            pixels = np.empty(photons.shape)
            for cell in cells:
                gain, _, read_noise = get_pixel_parameters(model, cell[1:])
                origin = [part.start for part in layout.replace_spatial_slices(window, cell)]
                cell_slices, cell_seed = get_relative_slices(cell, region), [stream_index, *origin, self.seed]
                pixels[cell_slices] = sample_pixels(
                    photons[cell_slices], gain, read_noise, cell_seed, model.excess_noise_factor
                )
            return pixels

        gain, offset, _ = get_pixel_parameters(model, region[1:])
        pixels = sample_region(0)
        if not model.correlation.is_white:
            mean, white_fraction = gain / model.excess_noise_factor**2 * photons, model.correlation.white
            pixels = mean + math.sqrt(1 - white_fraction) * correlate_noise(pixels - mean, model.correlation)
            if white_fraction:
                pixels += math.sqrt(white_fraction) * (sample_region(1) - mean)
        pixels += offset
        if self.quantise:
            np.rint(pixels, out=pixels)
        if model.saturation is not None:
            np.minimum(pixels, model.saturation, out=pixels)
        pixels[missing_mask] = np.nan
        return pixels[get_relative_slices(slices, region)]

    def _compute_photons(
        self, window: Window, region: Window, cells: Sequence[Window], kernel: Float64Array | None
    ) -> tuple[Float64Array, BoolArray]:
        """Compute the expected photons in `region`, and the mask of its missing pixels."""
        layout = self.dataset.layout
        kernel_shape = (1, 1, 1) if kernel is None else kernel.shape
        margins = [((size - 1) // 2, size // 2) for size in kernel_shape]
        padded_region = expand_window(region, margins)
        input_region = expand_window(region, margins, layout.image_shape)
        scene = self.dataset.read_block(layout.replace_spatial_slices(window, input_region))
        missing_mask = np.isnan(scene[get_relative_slices(region, input_region)])
        photons = np.multiply(np.fmax(scene, 0), self.photon_scale, dtype=float)
        if kernel is None:
            return photons, missing_mask
        pad_widths = [
            (inner.start - outer.start, outer.stop - inner.stop)
            for inner, outer in zip(input_region, padded_region, strict=True)
        ]
        padded, blurred = np.pad(photons, pad_widths, "symmetric"), np.empty(missing_mask.shape)
        for cell in cells:
            cell_input = padded[get_relative_slices(expand_window(cell, margins), padded_region)]
            blurred[get_relative_slices(cell, region)] = convolve_valid_float64(cell_input, kernel)
        return blurred, missing_mask
