"""`keep_flux` for deconvolution: restoration of the aperture sums that a prior has redistributed."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lowlight.core.progress import ExecutionContext
from lowlight.core.slices import FULL_SLICES
from lowlight.core.types import Float32Array
from lowlight.deconvolution.base import Deconvolver
from lowlight.operators.convolution import compute_transfer_function, convolve_symmetric
from lowlight.optics.preprocessing import compute_support_radii
from lowlight.restoration import MethodWrapper, Tile, TileRequirements

# The inverse filter's regularisation. It amplifies no frequency of the residual more than 2.4 times.
_REGULARISATION = 0.05
# Gaussian sigma over aperture radius. From 0.3 to 0.45, this left the least error in a spread point source.
_SIGMA_PER_RADIUS = 0.4
# The inverse filter is truncated at twice the radius that holds all but this fraction of the PSF's flux.
_TAIL_FRACTION = 0.1
# The residual, and the grid and spectra of its convolution.
_BYTES_PER_VOXEL = 24


@dataclass(frozen=True)
class FluxPreservingDeconvolver(MethodWrapper[Deconvolver]):
    """Runs the tuned `method`, then adds the deconvolved low frequencies of the residual.

    With A the low-pass filter of an aperture of `radius` pixels and H the blur, the result is
    u + A·H*(1 + ε)/(|H|² + ε)·(counts − Hu). Its aperture sums are nearly linear in the counts.
    """

    radius: float

    @cached_property
    def kernel(self) -> Float32Array:
        """The filter of the residual, with unit sum."""
        psf, sigma = self.method.psf, _SIGMA_PER_RADIUS * self.radius
        margins = (0, math.ceil(4 * sigma), math.ceil(4 * sigma))
        radii = [2 * r + m for r, m in zip(compute_support_radii(psf, _TAIL_FRACTION), margins, strict=True)]
        shape = tuple(max(2 * radius + 1, size | 1) for radius, size in zip(radii, psf.shape, strict=True))
        transfer = compute_transfer_function(psf, shape)
        squared_frequency = np.fft.fftfreq(shape[1])[:, None] ** 2 + np.fft.rfftfreq(shape[2]) ** 2
        gaussian = np.exp(-2 * (np.pi * sigma) ** 2 * squared_frequency)
        inverse = transfer.conj() / (np.abs(transfer) ** 2 + _REGULARISATION)
        kernel = np.fft.fftshift(np.fft.irfftn(gaussian * inverse, shape, (0, 1, 2)))
        kernel = kernel[tuple(slice(n // 2 - r, n // 2 + r + 1) for n, r in zip(shape, radii, strict=True))]
        return np.ascontiguousarray(kernel / kernel.sum(), np.float32)

    def get_requirements(self, is_volume: bool) -> TileRequirements:
        requirements = self.method.get_requirements(is_volume)
        z, y, x = (halo + size // 2 for halo, size in zip(requirements.halo, self.kernel.shape, strict=True))
        return replace(
            requirements, halo=(z, y, x), bytes_per_voxel=requirements.bytes_per_voxel + _BYTES_PER_VOXEL
        )

    def restore_tile(self, tile: Tile, context: ExecutionContext) -> Float32Array:
        result = self.method.restore_tile(replace(tile, output_slices=FULL_SLICES), context)
        background = np.float32(0) if tile.background is None else np.nan_to_num(tile.background)
        signal, psf_field = np.nan_to_num(result - background), self.method.psf_field
        blurred = (
            psf_field.apply_blur(signal, origin=tile.origin)
            if psf_field
            else convolve_symmetric(signal, self.method.psf)
        )
        predicted = blurred + background
        residual = np.where(tile.counts < tile.saturation, tile.counts - predicted, np.float32(0))
        return result + convolve_symmetric(residual, self.kernel)
