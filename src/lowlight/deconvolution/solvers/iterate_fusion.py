"""The default deconvolution of extended light: Richardson-Lucy iterates, fused pixel by pixel by a U-Net.

No single iteration count or floor suits a whole scene. Faint, smooth regions are best after a few iterations
and bright detail after many; a high floor prevents rings around sources but erases dark detail. The network
selects among these candidates, so its estimate is a local combination of solutions of the data.

The same code runs in training, where every array has a leading batch dimension.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from lowlight.backends import Backend, LinearOperator, RichardsonLucyWorkspace
from lowlight.core.slices import get_aligned_slices
from lowlight.core.types import BoolArray, Float32Array
from lowlight.deconvolution.point_sources.catalogue import measure_core_variances
from lowlight.deconvolution.solvers.fusion_maps import Decoder, Iterates, encode_iterates
from lowlight.deconvolution.solvers.richardson_lucy import run_accelerated_update
from lowlight.networks.deconvolution_unet import DeconvolutionNetwork
from lowlight.operators.envelope import compute_lower_envelopes
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import DARK_VARIANCE

# The iterations for planes, and the fraction of them that runs above the low floor.
_PLANE_ITERATION_COUNT, _LOW_FLOOR_FRACTION = 38, 0.56
# The limits for a volume. Haze slows the iteration, so the count grows with the light outside the PSF's core.
_MIN_VOLUME_ITERATION_COUNT, _MAX_VOLUME_ITERATION_COUNT = 15, 48
# A voxel that contributes less than this fraction of its flux to observed pixels is not updated.
_MIN_COVERAGE = 1e-3
# The low floor is at zero variance, but at most this many sigmas below the envelope.
_MAX_FLOOR_SIGMAS = 100


def select_iteration_count(psf: Float32Array) -> int:
    """Return the number of iterations that suits a host `psf` with unit sum."""
    if len(psf) == 1:
        return _PLANE_ITERATION_COUNT
    core_fraction = float(psf.max()) * math.sqrt(math.prod(2 * np.pi * measure_core_variances(psf)))
    count = round(_MIN_VOLUME_ITERATION_COUNT / min(core_fraction, 1) ** 0.6)
    return min(count, _MAX_VOLUME_ITERATION_COUNT)


class Solution(NamedTuple):
    grid: Float32Array
    """The estimate, of the operator's input shape: it includes the light from beyond the tile."""
    std: Float32Array
    """The expected RMS error in the observed window."""
    envelope: Float32Array
    """A smooth lower envelope of the data."""
    envelope_sigma: Float32Array
    """The noise sigma at `envelope`."""


@dataclass(frozen=True)
class IterateFusionSolver:
    """Estimates the scene of one tile. Arrays are in photoelectrons, and have the operator's output shape."""

    backend: Backend
    operator: LinearOperator
    network: DeconvolutionNetwork[Any, Any]
    counts: Float32Array
    """NaN where a pixel is missing or saturated."""
    denoised: Float32Array
    """With missing pixels inpainted, and saturated ones at their value."""
    read_variance: float | Float32Array
    """It broadcasts to `counts`, and is smooth."""
    shot_gain: float | Float32Array
    """1 with shot noise, and 0 without."""
    psf_norm: float | Float32Array
    """The Euclidean norm of the PSF."""
    run_update: Callable[[RichardsonLucyWorkspace, int], object] = run_accelerated_update
    """Runs iteration k above one floor. A caller may wrap it to report progress."""

    def solve(self, iteration_count: int, min_floor: float = -math.inf) -> Solution:
        """Return the solution from `iteration_count` Richardson-Lucy iterations in all.

        `min_floor` is a known lower bound of the scene, such as a background that was subtracted.
        """
        backend, xp = self.backend, self.backend.array_namespace
        start = self._back_project(self.denoised)
        level = apply_gaussian_filter(start, 1.5, backend=backend)
        envelope, opening = compute_lower_envelopes(level, backend, not self.network.is_volume)
        sigma, envelope_sigma = self._compute_sigma(level), self._compute_sigma(envelope)
        del level
        depth = xp.clip(envelope_sigma + _MAX_FLOOR_SIGMAS * (1 - self.shot_gain), 1, _MAX_FLOOR_SIGMAS)
        low_count = iteration_count if opening is None else math.ceil(_LOW_FLOOR_FRACTION * iteration_count)
        (early, middle, late), grid = self._run_iterations(
            start,
            xp.clip(envelope - envelope_sigma * depth, min_floor, None),
            envelope_sigma,
            [math.ceil(low_count * fraction) for fraction in (0.2, 0.5, 1)],
        )
        del depth
        if opening is None:
            alternative = apply_gaussian_filter(late, 0.7, 0.5, backend=backend)
            alternative_change = late - alternative
        else:
            high_count = iteration_count - low_count
            floor = xp.clip(opening - 0.2 * envelope_sigma, min_floor, None)
            (previous, alternative), _ = self._run_iterations(
                start, floor, 0.4 * envelope_sigma, [high_count // 2, high_count]
            )
            alternative_change = alternative - previous
        residual = (
            self.operator.apply_adjoint(xp.nan_to_num(self.counts - self.denoised))[self._window]
            / self.psf_norm
        )
        iterates = Iterates(
            start, early, middle, late, alternative, alternative_change, residual, sigma, envelope,
            envelope_sigma, self._observed_mask,
        )  # fmt: skip
        return Solution(grid, self._fuse_iterates(iterates, grid[self._window]), envelope, envelope_sigma)

    @cached_property
    def _window(self) -> tuple[EllipsisType, slice, slice, slice]:
        return (..., *self.operator.observed_window)

    @cached_property
    def _observed_mask(self) -> BoolArray:
        mask: BoolArray = self.backend.array_namespace.isfinite(self.counts)
        return mask

    @cached_property
    def _inverse_coverage(self) -> Float32Array:
        xp = self.backend.array_namespace
        coverage = self.operator.apply_adjoint(self._observed_mask * xp.ones_like(self.counts))
        inverse: Float32Array = (coverage > _MIN_COVERAGE) / xp.clip(coverage, _MIN_COVERAGE, None)
        return inverse

    def _compute_sigma(self, mean: Float32Array) -> Float32Array:
        xp = self.backend.array_namespace
        variance = xp.clip(self.shot_gain * mean + self.read_variance, 1e-8, None)
        sigma: Float32Array = xp.sqrt(variance + DARK_VARIANCE * self.shot_gain)
        return sigma

    def _back_project(self, values: Float32Array) -> Float32Array:
        xp, projection = self.backend.array_namespace, self.operator.apply_adjoint(values)[self._window]
        if self._observed_mask.all():
            return projection * self._inverse_coverage[self._window]
        coverage = self.operator.apply_adjoint(xp.ones_like(values))[self._window]
        result: Float32Array = projection / xp.clip(coverage, _MIN_COVERAGE, None)
        return result

    def _run_iterations(
        self, start: Float32Array, floor: Float32Array, sigma: Float32Array, checkpoints: Sequence[int]
    ) -> tuple[list[Float32Array], Float32Array]:
        """Iterate above `floor`; return the iterates at `checkpoints`, and the last one on the whole grid.

        `sigma` is the scale of the initial signal and of the pedestal.
        """
        backend, operator, xp = self.backend, self.operator, self.backend.array_namespace
        excess = xp.where(self._observed_mask, self.denoised, math.nan)
        excess -= operator.apply_forward(backend.pad_symmetric(floor, operator.margins))
        workspace = backend.create_richardson_lucy_workspace(
            operator, backend.pad_symmetric(xp.maximum(start - floor, 0.3 * sigma), operator.margins),
            excess=excess, pedestal=1.5 * sigma, inverse_coverage=self._inverse_coverage,
        )  # fmt: skip
        iterates = []
        for first, last in zip([0, *checkpoints], checkpoints, strict=False):
            for k in range(first + 1, last + 1):
                self.run_update(workspace, k)
            iterates.append(workspace.image[self._window] + floor)
        grid = workspace.image
        del workspace
        grid += backend.pad_symmetric(floor, operator.margins)
        return iterates, grid

    def _fuse_iterates(self, iterates: Iterates, result: Float32Array) -> Float32Array:
        """Write the network's estimate to `result`, slab by slab, and return its error."""
        operations = self.network.operations
        depth, rows, columns = self.counts.shape[-3:]
        slabs = get_aligned_slices(depth, max(int(min(operations.slab_size / (rows * columns), depth)), 1))
        decoders: deque[Decoder] = deque()

        def generate_maps() -> Iterator[Sequence[Float32Array]]:
            for planes in slabs:
                slab = Iterates._make(values[..., planes, :, :] for values in iterates)
                maps, decoder = encode_iterates(slab, self.shot_gain, self.backend)
                decoders.append(decoder)
                yield maps

        std: Float32Array = self.backend.array_namespace.empty_like(self.counts)
        for planes, outputs in zip(slabs, self.network.apply_network(generate_maps()), strict=True):
            maps = operations.unpack_maps(outputs, (planes.stop - planes.start, rows, columns))
            result[..., planes, :, :], std[..., planes, :, :] = decoders.popleft()(maps)
        return std
