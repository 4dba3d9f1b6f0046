"""BM3D (Dabov, Foi, Katkovnik and Egiazarian 2007) with the Anscombe transform."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lowlight.backends import SearchWindow, get_backend
from lowlight.core.progress import ExecutionContext
from lowlight.core.types import Float32Array
from lowlight.denoising.patch_filter import PatchFilter
from lowlight.denoising.variance_stabilisation import denoise_with_anscombe, has_impossible_counts
from lowlight.restoration import Method, Tile, TileRequirements

# The sigma multipliers are the best of a coarse search on photographs at 2 to 120 photons.
_SEARCH_WINDOW = SearchWindow(plane_radius=0, row_block_count=3, column_block_count=2)
_THRESHOLD_FILTER = PatchFilter((1, 8, 8), (1, 3, 4), 3.0, _SEARCH_WINDOW)
_WIENER_FILTER = PatchFilter((1, 8, 8), (1, 3, 4), 0.8, _SEARCH_WINDOW)


@dataclass(frozen=True)
class Bm3dDenoiser(Method):
    """Thresholds groups of 16 similar 8 x 8 patches, then Wiener filters them, using the result as pilot."""

    name: ClassVar[str] = "bm3d"
    supports_batches: ClassVar[bool] = True
    supports_devices: ClassVar[bool] = True

    def get_requirements(self, is_volume: bool) -> TileRequirements:
        return TileRequirements((0, 64, 64), bytes_per_voxel=44, alignment=(1, 3, 4))

    def can_batch(self, plane: Tile) -> bool:
        return not has_impossible_counts(plane)

    def restore_tile(self, tile: Tile, context: ExecutionContext) -> Float32Array:
        def denoise_planes(block: Float32Array) -> Float32Array:
            result, backend = np.empty_like(block), get_backend(context.device)
            plane_count = len(block) if tile.is_batch else 1
            for z in range(0, len(block), plane_count):
                context.report_progress(z / len(block))
                noisy, estimate = backend.from_numpy(block[z : z + plane_count]), None
                for patch_filter in (_THRESHOLD_FILTER, _WIENER_FILTER):
                    estimate = patch_filter.filter_block(
                        noisy,
                        pilot=estimate,
                        backend=backend,
                        correlation=tile.correlation,
                        worker_count=context.worker_count,
                    )
                assert estimate is not None
                result[z : z + plane_count] = backend.to_numpy(estimate)
            return result

        return denoise_with_anscombe(tile, denoise_planes)
