"""The Richardson-Lucy update with its pointwise steps fused into two Triton kernels, for CUDA."""

import math

import triton
import triton.language as tl
from torch import Tensor

from lowlight.backends.torch_convolution import TorchConvolution, TorchRichardsonLucyWorkspace
from lowlight.kernels import constants

_BLOCK_SIZE = 2048
_MIN_INTENSITY = tl.constexpr(constants.MIN_INTENSITY)


class TritonRichardsonLucyWorkspace(TorchRichardsonLucyWorkspace):
    """Implements `RichardsonLucyWorkspace` for a `TorchConvolution`, with no batch axis."""

    def __init__(
        self, operator: TorchConvolution, image: Tensor, *, excess: Tensor, pedestal: Tensor,
        inverse_coverage: Tensor, tv_weight: float = 0.0, tv_couples_planes: bool = False,
    ):  # fmt: skip
        super().__init__(
            operator, image.contiguous(), excess=excess.contiguous(), pedestal=pedestal.contiguous(),
            inverse_coverage=inverse_coverage.contiguous(), tv_weight=tv_weight,
            tv_couples_planes=tv_couples_planes,
        )  # fmt: skip
        self._convolution, self._extrapolated = operator, self.image.clone()

    def run_update(
        self, momentum: float, overshoot: float, compute_norms: bool = True
    ) -> tuple[float, float]:
        convolution, size = self._convolution, self.image.numel()
        block_count = math.ceil(size / _BLOCK_SIZE)
        grid = convolution.convolve_grid(self._extrapolated)
        _compute_relative_residual[(block_count,)](
            grid, self._excess, self._pedestal, size, self._pedestal.numel(), *convolution.input_shape[1:],
            *(window.start for window in convolution.observed_window), *convolution.output_shape, _BLOCK_SIZE,
        )  # fmt: skip
        grid, norms = convolution.convolve_grid(grid, is_adjoint=True), grid.new_empty(2, block_count)
        _update_estimate[(block_count,)](
            grid, self._inverse_coverage, self._compute_tv_factors() if self._tv_weight else None, self.image,
            self._extrapolated, norms, float(momentum), float(overshoot), size, _BLOCK_SIZE,
        )  # fmt: skip
        change, energy = norms.sum(1).tolist() if compute_norms else (math.nan, math.nan)
        return change, energy


@triton.jit(
    do_not_specialize=["pedestal_size", "grid_height", "front", "top", "left", "depth", "height", "width"]
)
def _compute_relative_residual(
    grid, excess, pedestal, size, pedestal_size, grid_height, grid_width, front, top, left, depth, height,
    width, block_size: tl.constexpr,
):  # fmt: skip
    """Replace Hy in `grid` with r − 1 at the observed pixels, and with 0 elsewhere."""
    indices = tl.program_id(0) * block_size + tl.arange(0, block_size)
    rows = indices // grid_width
    z, y, x = rows // grid_height - front, rows % grid_height - top, indices % grid_width - left
    is_inside = (z >= 0) & (z < depth) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    plane_pixels = y * width + x
    pixels = z * height * width + plane_pixels
    observed = tl.load(excess + pixels, is_inside, 0.0)
    offset = tl.load(
        pedestal + tl.where(pedestal_size > height * width, pixels, plane_pixels), is_inside, 1.0
    )
    predicted = tl.maximum(tl.load(grid + indices, indices < size, 0.0), 0.0)
    residual = tl.maximum((observed - predicted) / (predicted + offset), -1.0)
    tl.store(grid + indices, tl.where(is_inside & (observed == observed), residual, 0.0), indices < size)


@triton.jit
def _update_estimate(
    back_projection, inverse_coverage, tv_factors, image, extrapolated, norms, momentum, overshoot, size,
    block_size: tl.constexpr,
):  # fmt: skip
    """Update u (`image`) and y (`extrapolated`), and store this block's ‖Δu‖² and ‖u‖² in `norms`."""
    indices = tl.program_id(0) * block_size + tl.arange(0, block_size)
    mask = indices < size
    u, y = tl.load(image + indices, mask, 0.0), tl.load(extrapolated + indices, mask, 0.0)
    correction = tl.load(back_projection + indices, mask, 0.0) * tl.load(
        inverse_coverage + indices, mask, 0.0
    )
    updated = y * (1 + correction)
    if tv_factors is not None:
        updated *= tl.load(tv_factors + indices, mask, 0.0)
    updated = tl.maximum(updated, _MIN_INTENSITY)
    step = updated - u
    increment = momentum * step + overshoot * (updated - y)
    tl.store(image + indices, updated, mask)
    decreased = updated * updated / (updated + tl.abs(increment))
    tl.store(extrapolated + indices, tl.where(increment > 0, updated + increment, decreased), mask)
    tl.store(norms + tl.program_id(0), tl.sum(tl.where(mask, step * step, 0.0), 0))
    tl.store(norms + tl.num_programs(0) + tl.program_id(0), tl.sum(tl.where(mask, updated * updated, 0.0), 0))
