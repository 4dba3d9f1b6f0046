"""The default denoiser."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lowlight.core.progress import ExecutionContext
from lowlight.core.types import Float32Array
from lowlight.denoising.error_map import estimate_error
from lowlight.denoising.flux_correction import correct_local_flux
from lowlight.denoising.fusion.denoiser import fuse_estimates
from lowlight.denoising.fusion.estimates import compute_estimates
from lowlight.denoising.sparse_background import smooth_sparse_background
from lowlight.denoising.spot_flux import restore_spot_flux
from lowlight.denoising.variance_stabilisation import denoise_valid_pixels, has_impossible_counts
from lowlight.networks.unet import TOTAL_STRIDE
from lowlight.restoration import Method, Tile, TileRequirements


@dataclass(frozen=True)
class AutoDenoiser(Method):
    """Three patch filters, each the pilot of the next, fused by a small U-Net and then corrected for flux."""

    name: ClassVar[str] = "auto"
    supports_batches: ClassVar[bool] = True
    supports_devices: ClassVar[bool] = True

    temporal_window: int = 312
    """The planes to which `lowlight.tiling.movie` fits each model of a movie; 0 disables that stage."""

    def __post_init__(self) -> None:
        if type(self.temporal_window) is not int or self.temporal_window < 0:
            raise ValueError(f"temporal_window must be an int of at least 0, not {self.temporal_window!r}")

    def get_requirements(self, is_volume: bool) -> TileRequirements:
        if is_volume:
            return TileRequirements(
                (8, 24, 24), bytes_per_voxel=90, alignment=(2, TOTAL_STRIDE, TOTAL_STRIDE)
            )
        return TileRequirements((0, 64, 64), bytes_per_voxel=170, alignment=(1, TOTAL_STRIDE, TOTAL_STRIDE))

    def can_batch(self, plane: Tile) -> bool:
        return not has_impossible_counts(plane)

    def restore_tile(self, tile: Tile, context: ExecutionContext) -> Float32Array:
        return denoise_valid_pixels(tile, lambda valid_tile: _denoise_host_tile(valid_tile, context))

    def restore_tile_with_std(
        self, tile: Tile, context: ExecutionContext
    ) -> tuple[Float32Array, Float32Array]:
        result, device_tile = self.restore_tile(tile, context), tile.to_device(context.device)
        backend = device_tile.backend
        counts = backend.from_numpy(np.where(np.isnan(tile.counts), result, tile.counts))
        return result, backend.to_numpy(estimate_error(device_tile, counts, backend.from_numpy(result)))


def _denoise_host_tile(tile: Tile, context: ExecutionContext) -> Float32Array:
    device_tile = tile.to_device(context.device)
    return device_tile.backend.to_numpy(denoise_device_tile(device_tile, context))


def denoise_device_tile(tile: Tile, context: ExecutionContext) -> Float32Array:
    """Return the denoised counts of a `tile` that is on its device, as an array of its back end."""
    xp, estimates = tile.backend.array_namespace, compute_estimates(tile, context)
    result = fuse_estimates(estimates, tile, context.with_progress_range(0.7, 1))
    restore_spot_flux(tile, estimates.counts, result)
    sigma = estimates.sigma * estimates.residual_sigma
    variance = xp.broadcast_to(
        xp.asarray(sigma * sigma, dtype=xp.float32, device=result.device), result.shape
    )
    correct_local_flux(tile, estimates.counts, result, variance)
    smooth_sparse_background(tile, estimates.counts, result)
    return result
