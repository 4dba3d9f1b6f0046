"""The default deconvolution. It has no setting to tune, so no result depends on a sample."""

import math
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.backends import LinearOperator, RichardsonLucyWorkspace
from lowlight.core.progress import ExecutionContext
from lowlight.core.slices import FULL_SLICES
from lowlight.core.types import Float32Array, Shape3D
from lowlight.deconvolution.base import Deconvolver
from lowlight.deconvolution.point_sources.catalogue import measure_core_variances
from lowlight.deconvolution.point_sources.separation import separate_point_sources
from lowlight.deconvolution.solvers.fusion_maps import describe_psf
from lowlight.deconvolution.solvers.iterate_fusion import (
    IterateFusionSolver,
    Solution,
    select_iteration_count,
)
from lowlight.deconvolution.solvers.richardson_lucy import run_accelerated_update
from lowlight.deconvolution.target_resolution import (
    MAX_TARGET_FWHM,
    MIN_TARGET_FWHM,
    compute_halo,
    render_at_resolution,
)
from lowlight.deconvolution.unsupported_regions import fill_saturated_interiors, weigh_unexplained_regions
from lowlight.denoising.auto import AutoDenoiser, denoise_device_tile
from lowlight.denoising.flux_correction import correct_local_flux
from lowlight.denoising.fusion.features import compute_conditions
from lowlight.denoising.sparse_background import smooth_sparse_background
from lowlight.denoising.spot_flux import measure_spot_deficit
from lowlight.networks.deconvolution_unet import DeconvolutionNetwork, get_total_stride, load_parameters
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import DARK_VARIANCE, Tile, TileRequirements

# The fractions of the time after denoising and after the iterations, for progress reports.
_DENOISED_FRACTION, _ITERATED_FRACTION = 0.4, 0.85
# Measured memory per voxel of the tile, besides that of the solver's grid, for a plane and for a volume.
_TILE_BYTES_PER_VOXEL = (225, 55)
# The feature maps of the slabs of a volume that are within the network at once.
_SLAB_BYTES = 40e6
# The halo of a volume over that of the other methods. At 0.6, the error on a tile border is 6 % higher.
_VOLUME_HALO_FRACTION = 0.8
# The sigma with which the restored flux of a faint spot is drawn, over the PSF's.
_SPOT_WIDTH_FRACTION = 0.6
# In pixels. It bounds the cost of the matched filter.
_MAX_SPOT_SIGMA = 4.0
# A fitted source's error is that of its width: this fraction of its image, smoothed with this sigma.
_SOURCE_ERROR, _SOURCE_ERROR_SIGMA = 0.3, 0.6
# Below this strength, the noise would be a texture that the network was not trained on.
_MIN_STRENGTH = 0.3
# In noise sigmas: fine texture that the blur hides, which even an apparently blank region may have.
_UNDETECTABLE_TEXTURE = 0.2
# Beside a bright object, a dip below the darkest data nearby is filled by up to this fraction of its light.
_MAX_SHADOW_FRACTION = 0.5


class _SolverLimits(NamedTuple):
    iteration_count: int
    min_floor: float
    """0 if a known background was subtracted, and otherwise −∞."""


@dataclass(frozen=True)
class AutoDeconvolver(Deconvolver):
    """Bright point sources are fitted; the rest is denoised, and deconvolved by `IterateFusionSolver`.

    `strength` multiplies the noise sigma, and divides the iteration count.
    """

    name: ClassVar[str] = "auto"
    supports_batches: ClassVar[bool] = True
    supports_devices: ClassVar[bool] = True
    supports_varying_operator: ClassVar[bool] = True
    solver_bytes_per_voxel: ClassVar[tuple[int, int]] = (24, 20)

    target_fwhm: float | None = field(default=None, kw_only=True)
    """The width of every point source in the result, in pixels; by default, what its data allow."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_setting("target_fwhm", MIN_TARGET_FWHM, MAX_TARGET_FWHM)

    @property
    def iteration_count(self) -> int:
        """`iterations`, or else the count that suits the PSF."""
        return self.iterations or select_iteration_count(self.psf)

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "iterations": self.iteration_count}

    def get_sample_request(self, is_volume: bool) -> tuple[Shape3D, int] | None:
        return None

    def get_requirements(self, is_volume: bool) -> TileRequirements:
        solver, denoiser = super().get_requirements(is_volume), AutoDenoiser().get_requirements(is_volume)
        stride, fraction = get_total_stride(len(self.psf) > 1), _VOLUME_HALO_FRACTION if is_volume else 1
        z, y, x = (max(round(fraction * a), b) for a, b in zip(solver.halo, denoiser.halo, strict=True))
        margin = compute_halo(self.target_fwhm) if self.target_fwhm else 0
        return replace(
            solver,
            halo=(z + margin * is_volume, y + margin, x + margin),
            bytes_per_voxel=solver.bytes_per_voxel + _TILE_BYTES_PER_VOXEL[is_volume],
            fixed_bytes=_SLAB_BYTES * is_volume,
            alignment=(denoiser.alignment[0], stride, stride),
        )

    def can_batch(self, plane: Tile) -> bool:
        return super().can_batch(plane) and AutoDenoiser().can_batch(plane)

    def restore_tile(self, tile: Tile, context: ExecutionContext) -> Float32Array:
        return self.restore_tile_with_std(tile, context)[0]

    def restore_tile_with_std(
        self, tile: Tile, context: ExecutionContext
    ) -> tuple[Float32Array, Float32Array]:
        background = None if tile.background is None else inpaint_nan(tile.background)
        strength = max(tile.strength, _MIN_STRENGTH)
        limits = _SolverLimits(
            math.ceil(self.iteration_count / strength), -math.inf if background is None else 0
        )
        scale = np.float32(strength**2)
        tile = _normalise_tile(tile, background, scale)
        device_tile = tile.to_device(context.device)
        result, std = map(device_tile.backend.to_numpy, self._deconvolve_tile(device_tile, limits, context))
        if self.target_fwhm:
            variance = np.full_like(result, DARK_VARIANCE) + tile.compute_variance(
                apply_gaussian_filter(result, 2)
            )
            result, std = render_at_resolution(result, std, np.sqrt(variance), self.psf, self.target_fwhm)
        if scale != 1:
            result, std = result * scale, std * scale
        return result if background is None else np.maximum(result, 0) + background, std

    def _deconvolve_tile(
        self, tile: Tile, limits: _SolverLimits, context: ExecutionContext
    ) -> tuple[Float32Array, Float32Array]:
        """Return the result and its error, as arrays of the tile's back end."""
        xp, operator = tile.backend.array_namespace, self.create_operator(tile, context)
        separation = separate_point_sources(tile, operator, self.psf, lambda: context.report_progress(0))
        extended_tile = replace(tile, counts=separation.remainder) if separation else tile
        result, variance, prediction, lower_bound = self._deconvolve_extended_light(
            extended_tile, operator, limits, context
        )
        if separation:
            result, prediction = result + separation.sources, prediction + separation.light
            sigmas = _SOURCE_ERROR_SIGMA, _SOURCE_ERROR_SIGMA * (len(self.psf) > 1)
            variance += (
                _SOURCE_ERROR * apply_gaussian_filter(separation.sources, *sigmas, backend=tile.backend)
            ) ** 2
        # The steps that restore a denoiser's flux see the result plus the residual as their data.
        counts = result + xp.nan_to_num(_mask_saturation(tile).counts - prediction)
        correct_local_flux(
            tile, counts, result, xp.full_like(result, DARK_VARIANCE) + tile.compute_variance(result)
        )
        smooth_sparse_background(tile, counts, result)
        return xp.maximum(result, lower_bound), xp.sqrt(variance)

    def _deconvolve_extended_light(
        self, tile: Tile, operator: LinearOperator, limits: _SolverLimits, context: ExecutionContext
    ) -> tuple[Float32Array, Float32Array, Float32Array, Float32Array]:
        """Return the estimate, its variance, the counts that it predicts, and its lower bound."""
        backend, xp = tile.backend, tile.backend.array_namespace
        denoised = denoise_device_tile(tile, context.with_progress_range(0, _DENOISED_FRACTION))
        masked_tile = _smooth_variance_map(_mask_saturation(tile), denoised)
        solver_context = context.with_progress_range(_DENOISED_FRACTION, _ITERATED_FRACTION)
        grid, std, envelope, noise_sigma = self._solve_tile(
            masked_tile, operator, denoised, limits, solver_context
        )
        # No pixel is below zero photons, unless the data show that the noise model's offset is wrong.
        lower_bound = xp.clip(envelope, None, 0) if tile.has_shot_noise else xp.full_like(envelope, -math.inf)
        if len(self.psf) == 1:  # in a volume, the envelope is haze
            shadow = _MAX_SHADOW_FRACTION * xp.clip(denoised - envelope, 0, None)
            lower_bound = xp.maximum(
                lower_bound, xp.minimum(grid[operator.observed_window] + shadow, envelope)
            )
        variance = std**2 + (_UNDETECTABLE_TEXTURE * noise_sigma) ** 2
        del std, noise_sigma
        sigmas = np.sqrt(measure_core_variances(self.psf)).clip(0, _MAX_SPOT_SIGMA).tolist()
        result = xp.maximum(
            fill_saturated_interiors(tile, grid[operator.observed_window], sigmas), lower_bound
        )
        grid[operator.observed_window] = result
        prediction = operator.apply_forward(grid)
        del grid
        is_plane = len(self.psf) == 1
        weight = (
            weigh_unexplained_regions(tile, denoised, prediction, envelope, self.psf[0], min(sigmas[1:]))
            if is_plane
            else None
        )
        if weight is not None:  # there the result is only denoised, and its error includes the blur
            variance += weight * (denoised - result) ** 2
            result, prediction = (
                result + weight * (denoised - result),
                prediction + weight * (denoised - prediction),
            )
            lower_bound = xp.where(weight > 0, xp.minimum(lower_bound, result), lower_bound)
        del denoised, envelope
        spot_flux = measure_spot_deficit(
            masked_tile, prediction, xp.nan_to_num(masked_tile.counts - prediction), sigmas
        )
        spot_sigmas = _SPOT_WIDTH_FRACTION * max(sigmas[1:]), _SPOT_WIDTH_FRACTION * sigmas[0]
        spots = apply_gaussian_filter(spot_flux, *spot_sigmas, backend=backend)
        return result + spots, variance + spots**2, prediction + spots, lower_bound

    def _solve_tile(
        self, tile: Tile, operator: LinearOperator, denoised: Float32Array, limits: _SolverLimits,
        context: ExecutionContext,
    ) -> Solution:  # fmt: skip
        backend, is_volume = tile.backend, len(self.psf) > 1
        conditions = np.array([*describe_psf(self.psf), *compute_conditions(tile)[:3]], np.float32)
        network = DeconvolutionNetwork(
            backend.create_layer_operations(context.worker_count), load_parameters(is_volume, backend),
            backend.from_numpy(conditions), is_volume,
        )  # fmt: skip
        iteration_numbers = count(1)

        def run_update(workspace: RichardsonLucyWorkspace, k: int) -> None:
            squared_change, squared_norm = run_accelerated_update(
                workspace, k, compute_norms=self.callback is not None
            )
            iteration = next(iteration_numbers)
            if self.callback:
                self.callback(iteration, squared_change / squared_norm)
            context.report_progress(iteration / limits.iteration_count)

        solver = IterateFusionSolver(
            backend, operator, network, tile.counts, denoised, tile.read_variance, float(tile.has_shot_noise),
            float(np.linalg.norm(self.psf)), run_update,
        )  # fmt: skip
        return solver.solve(*limits)


def _normalise_tile(tile: Tile, background: Float32Array | None, scale: np.float32) -> Tile:
    """Return `tile` without `background`, in units of `scale` counts; that scales its variance."""
    counts, read_variance, saturation = tile.counts, tile.read_variance, tile.saturation
    if background is not None:
        is_saturated, counts = counts >= saturation, counts - background
        # Saturated pixels stay the highest ones, at one level.
        saturation = float(np.nanmax(counts)) + 1 if is_saturated.any() else math.inf
        counts[is_saturated] = saturation
        level = background if np.ptp(background) else cast(Float32Array, background.max())
        read_variance = tile.compute_variance(level)
    if scale != 1:
        counts, read_variance = counts / scale, cast(Float32Array, read_variance / scale)
        saturation = float(np.float32(saturation) / scale)
    return replace(
        tile, counts=counts, read_variance=read_variance if np.ndim(read_variance) else float(read_variance),
        saturation=saturation, background=None, strength=1.0, output_slices=FULL_SLICES,
    )  # fmt: skip


def _smooth_variance_map(tile: Tile, denoised: Float32Array) -> Tile:
    """Return `tile` with a smooth read variance; pixels noisier than that are drawn towards `denoised`."""
    if isinstance(tile.read_variance, float):
        return tile
    xp = tile.backend.array_namespace
    own_variance = xp.full_like(denoised, DARK_VARIANCE) + tile.read_variance
    local_variance = 1 / apply_gaussian_filter(1 / own_variance, 1.5, backend=tile.backend)
    shot_variance = tile.has_shot_noise * xp.clip(denoised, 0, None)
    weight = xp.clip(xp.sqrt((shot_variance + local_variance) / (shot_variance + own_variance)), None, 1)
    counts = denoised + weight * (tile.counts - denoised)
    return replace(tile, counts=counts, read_variance=xp.clip(local_variance - DARK_VARIANCE, 0, None))


def _mask_saturation(tile: Tile) -> Tile:
    xp = tile.backend.array_namespace
    return replace(tile, counts=xp.where(tile.counts >= tile.saturation, math.nan, tile.counts))
