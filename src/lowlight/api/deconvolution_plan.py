"""The plan of a deconvolution: its PSFs, and its residual, which needs the result to be blurred again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from lowlight.api.plan import Plan
from lowlight.core.slices import expand_window, get_relative_slices
from lowlight.core.types import Float32Array, Window
lazy from lowlight.deconvolution.base import Deconvolver
lazy from lowlight.deconvolution.flux_restoration import FluxPreservingDeconvolver
lazy from lowlight.operators.convolution import convolve_symmetric
lazy from lowlight.optics.psf_field import PSFField


class DeconvolutionPlan[ResultT = Any](Plan[ResultT]):
    """The plan of a deconvolution."""

    @property
    def methods(self) -> Sequence[Deconvolver]:
        methods = (m.method if isinstance(m, FluxPreservingDeconvolver) else m for m in super().methods)
        return cast("list[Deconvolver]", list(methods))

    @property
    def psfs(self) -> list[Float32Array]:
        """Each channel's PSF, or the near kernel of a large one, of shape (depth, rows, columns)."""
        return [method.psf for method in self.methods]

    @property
    def psf_fields(self) -> list[PSFField | None]:
        """Each channel's PSF if it varies with position; its entry of `psfs` is then the mean."""
        return [method.psf_field for method in self.methods]

    @property
    def nsde_histories(self) -> list[tuple[float, ...]]:
        """Each channel's NSDE per iteration on the sample; empty if the iteration count was not tuned."""
        return [method.nsde_history for method in self.methods]

    def _compute_residual(
        self, window: Window, restored: Float32Array, read_result: Callable[[Window], Float32Array]
    ) -> Float32Array:
        """Return the input minus the re-blurred result. The blur needs the result around `window`."""
        layout = self._restoration.layout
        z, y, x = (int(size) // 2 for size in np.max([psf.shape for psf in self.psfs], axis=0))
        outer_window = expand_window(window, layout.get_chunk_shape((z, y, x), default=0), layout.shape)
        if outer_window != window:
            restored = read_result(outer_window)
        blurred = np.array(restored, np.float32)
        for image_window in layout.split_by_image(outer_window):
            method = self.methods[layout.get_channel_index(image_window)]
            z, y, x = (part.start for part in layout.get_spatial_slices(image_window))
            apply_blur = (
                partial(method.psf_field.apply_blur, origin=(z, y, x))
                if method.psf_field
                else partial(convolve_symmetric, psf=method.psf)
            )
            block = layout.get_block_view(blurred[get_relative_slices(image_window, outer_window)])
            valid_mask = np.isfinite(block)
            if valid_mask.any():
                # Centred and normalised, so that any physical scale fits in float32.
                mean, value_range = block[valid_mask].mean(), np.ptp(block[valid_mask]) or 1
                signal = apply_blur(np.where(valid_mask, (block - mean) / value_range, 0))
                weight = np.maximum(apply_blur(valid_mask.astype(np.float32)), 1e-3)
                np.copyto(block, mean + value_range * signal / weight, where=valid_mask)
        return super()._compute_residual(
            window, blurred[get_relative_slices(window, outer_window)], read_result
        )
