"""The inverse problem of one tile: its operator, its data and their noise."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.backends import Backend
from lowlight.core.types import BoolArray, Float32Array
from lowlight.deconvolution.background import TileWithBackground
from lowlight.operators import ConvolutionOperator, LinearOperator
from lowlight.operators.filters import apply_gaussian_filter, pad_edges

# A voxel that contributes less than this fraction of its flux to observed pixels is not updated.
_MIN_COVERAGE = 1e-3
# The pedestal is at least this many sigmas of read noise. A lower one would clip the noise of an empty
# background and bias it upwards; at 2.5 the bias is 0.002 sigma.
_PEDESTAL_SIGMAS = 2.5
_MIN_PEDESTAL = 1e-3
# Multiplicative updates cannot change a 0, so u starts at this many sigmas of the background or more.
_MIN_INITIAL_SIGMAS = 0.03
# Flux is corrected over Gaussian regions of this sigma, in pixels.
_FLUX_REGION_SIGMA = 10.0


@dataclass(frozen=True, eq=False)
class Problem[OperatorT: LinearOperator = ConvolutionOperator]:
    """Find u ≥ 0 such that `excess` + `pedestal` ~ Poisson(Hu + `pedestal`), with H the `operator`.

    u is the signal above the background, in counts. Its shape is ``operator.input_shape``, as is that of
    every `image` argument. It is larger than the tile, to include the flux that enters across the borders.
    Every array belongs to ``tile.backend``.
    """

    tile: TileWithBackground
    operator: OperatorT
    excess: Float32Array
    """The counts minus the background; NaN where they are missing or saturated."""
    pedestal: Float32Array
    """The variance of the background, read noise included, with one plane for all or one for each."""
    inverse_coverage: Float32Array
    """1 / HᵀM, with M the mask of observed pixels; 0 for voxels that are almost unobserved."""

    @classmethod
    def from_tile(cls, tile: TileWithBackground, operator: OperatorT) -> Self:
        """Create the problem of `tile`, whose counts have the shape ``operator.output_shape``."""
        xp, excess = tile.backend.array_namespace, tile.counts - tile.background
        if tile.saturation < np.inf:
            excess[tile.counts >= tile.saturation] = np.nan
        # The Poisson likelihood is also used without shot noise: the fit is unbiased for any weights.
        variance = tile.compute_variance(tile.background) * (1 if tile.has_shot_noise else _PEDESTAL_SIGMAS)
        zeros = xp.zeros_like(excess[:1])
        min_pedestal = xp.clip(_PEDESTAL_SIGMAS * xp.sqrt(zeros + tile.read_variance), _MIN_PEDESTAL, None)
        pedestal = xp.astype(xp.maximum(zeros + variance, min_pedestal), xp.float32, copy=False)
        inverse_coverage = _compute_inverse_coverage(operator, xp.isfinite(excess), tile.backend)
        return cls(tile, operator, excess, pedestal, inverse_coverage)

    def compute_initial_image(self) -> Float32Array:
        """Return Hᵀ`excess` / HᵀM, a local mean that has the correct flux wherever the tile lies."""
        excess, inverse_coverage, backend = self.excess, self.inverse_coverage, self.tile.backend
        xp = backend.array_namespace
        # The updates may never change the interior of a saturated region, so it must start bright.
        if xp.isnan(excess).any():
            excess = inpaint_nan(self.tile.counts - self.tile.background, backend=backend)
            inverse_coverage = _compute_inverse_coverage(self.operator, xp.isfinite(excess), backend)
        image = self.operator.apply_adjoint(excess)
        image *= inverse_coverage
        pedestal = self.pedestal if self.tile.is_batch else xp.min(self.pedestal, axis=0, keepdims=True)
        sigma = xp.sqrt(pad_edges(pedestal, [(0, 0), *self.operator.margins[1:]], backend=backend))
        xp.maximum(image, _MIN_INITIAL_SIGMAS * sigma, out=image)
        return image

    def compute_noise_variance(self, image: Float32Array) -> Float32Array:
        """Return the noise variance at each voxel of u, if the expected signal is `image`."""
        tile, xp = self.tile, self.tile.backend.array_namespace
        variance: Float32Array = xp.zeros_like(self.excess) + tile.compute_variance(tile.background)
        variance = pad_edges(variance, self.operator.margins, backend=tile.backend)
        total: Float32Array = xp.clip(
            variance + xp.clip(image, 0, None) * tile.has_shot_noise, _MIN_PEDESTAL, None
        )
        return total

    def predict_counts(self, image: Float32Array) -> Float32Array:
        """Return the tile's expected counts for u = `image`."""
        return self.operator.apply_forward(image) + self.tile.background

    def correct_flux(self, image: Float32Array) -> Float32Array:
        """Correct `image` in place so that H`image` has the observed flux in each large region; return it.

        A prior removes a fraction of all flux, so a deficit is restored in proportion to u. Non-negativity
        rectifies the noise of an empty background, so a surplus is removed only from the first sigma of u.
        """
        xp = self.tile.backend.array_namespace
        residual = self.excess - self.operator.apply_forward(image)
        residual[xp.isnan(residual)] = 0
        signal, deficit = image[self.operator.observed_window], self._compute_regional_flux(residual)
        faint_signal = xp.minimum(signal, xp.sqrt(self.pedestal + 1))
        signal *= 1 + xp.clip(deficit / (self._compute_regional_flux(signal) + _MIN_PEDESTAL), 0, 1)
        signal += faint_signal * xp.clip(deficit / (self._compute_regional_flux(faint_signal) + 1e-6), -1, 0)
        return image

    def extract_result(self, image: Float32Array) -> Float32Array:
        """Return the restored counts: `image` cropped to the tile, plus the background."""
        return image[self.operator.observed_window] + self.tile.unblurred_background

    def _compute_regional_flux(self, values: Float32Array) -> Float32Array:
        planes = values if self.tile.is_batch else values.sum(0)[None]
        return apply_gaussian_filter(planes, _FLUX_REGION_SIGMA, backend=self.tile.backend)


def _compute_inverse_coverage(
    operator: LinearOperator, observed_mask: BoolArray, backend: Backend
) -> Float32Array:
    coverage = operator.apply_adjoint(observed_mask)
    is_covered = coverage > _MIN_COVERAGE
    backend.array_namespace.clip(coverage, _MIN_COVERAGE, None, out=coverage)
    coverage **= -1
    coverage *= is_covered
    return coverage
