"""FFT convolution and the Richardson-Lucy update in PyTorch. Tensors may have leading batch axes."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from lowlight.backends.torch_filters import SPATIAL_DIMS
from lowlight.core.types import Shape3D
from lowlight.kernels.constants import MIN_INTENSITY
from lowlight.kernels.convolution_grid import ConvolutionGrid, select_grid_shape


class TensorOperator(Protocol):
    """The methods of a `LinearOperator`, on tensors."""

    def apply_forward(self, volume: Tensor) -> Tensor: ...
    def apply_adjoint(self, image: Tensor) -> Tensor: ...


def compute_transfer_function(kernel: Tensor, grid_shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    """Return the real FFT along `dims` of a centred `kernel`, wrapped onto a periodic grid."""
    for dim in dims:
        size, length = kernel.shape[dim], grid_shape[dim]
        shape = list(kernel.shape)
        shape[dim] = length
        indices = torch.arange(-(size // 2), size - size // 2, device=kernel.device) % length
        kernel = kernel.new_zeros(shape).index_add_(dim, indices, kernel)
    spectrum: Tensor = torch.fft.rfftn(kernel, dim=dims)
    return spectrum


def invert_spectrum(spectrum: Tensor, grid_shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    """Return the inverse real FFT without its normalisation, which would take another pass."""
    image: Tensor = torch.fft.irfftn(spectrum, [grid_shape[dim] for dim in dims], dims, norm="forward")
    return image.contiguous()


class TorchConvolution(ConvolutionGrid):
    """Implements `ConvolutionOperator`, for any `grid_shape`. Leading axes of `psf` index the examples."""

    worker_count = 1

    def __init__(self, psf: Tensor, image_shape: Sequence[int], grid_shape: Shape3D | None = None):
        psf_shape, image_shape = psf.shape[-3:], image_shape[-3:]
        self._dims = SPATIAL_DIMS if psf_shape[0] > 1 else SPATIAL_DIMS[1:]
        grid_shape = grid_shape or select_grid_shape(psf_shape, image_shape, psf_shape[0] > 1)
        super().__init__(psf_shape, image_shape, grid_shape)
        self.psf = psf
        gain = math.prod(grid_shape[dim] for dim in self._dims)
        self._transfer = compute_transfer_function(psf / gain, grid_shape, self._dims)
        self._adjoint_transfer = self._transfer.conj_physical()

    def convolve_grid(self, volume: Tensor, is_adjoint: bool = False) -> Tensor:
        """Return the periodic convolution of the whole grid with the PSF or, if `is_adjoint`, its mirror."""
        spectrum = torch.fft.rfftn(volume, dim=self._dims)
        spectrum = spectrum * (self._adjoint_transfer if is_adjoint else self._transfer)
        return invert_spectrum(spectrum, self.input_shape, self._dims)

    def apply_forward(self, volume: Tensor) -> Tensor:
        return self.convolve_grid(volume)[..., *self.observed_window]

    def apply_adjoint(self, image: Tensor) -> Tensor:
        padding = [margin for pair in reversed(self.margins) for margin in pair]
        return self.convolve_grid(functional.pad(image.float(), padding), is_adjoint=True)


class TorchRichardsonLucyWorkspace:
    """Implements `RichardsonLucyWorkspace`; see `Backend.create_richardson_lucy_workspace`."""

    def __init__(
        self, operator: TensorOperator, image: Tensor, *, excess: Tensor, pedestal: Tensor,
        inverse_coverage: Tensor, tv_weight: float = 0.0, tv_couples_planes: bool = False,
    ):  # fmt: skip
        self.image = self._extrapolated = image
        self._operator, self._inverse_coverage = operator, inverse_coverage
        self._excess, self._pedestal = excess, pedestal
        self._tv_weight, self._tv_couples_planes = tv_weight, tv_couples_planes

    def run_update(
        self, momentum: float, overshoot: float, compute_norms: bool = True
    ) -> tuple[float, float]:
        previous, extrapolated = self.image, self._extrapolated
        predicted = self._operator.apply_forward(extrapolated).relu()
        residual = ((self._excess - predicted) / (predicted + self._pedestal)).clamp_min(-1).nan_to_num()
        image = torch.addcmul(
            extrapolated, extrapolated, self._operator.apply_adjoint(residual) * self._inverse_coverage
        )
        del predicted, residual  # frees their memory before the extrapolation allocates
        if self._tv_weight:
            image = image * self._compute_tv_factors()
        self.image = image = image.clamp_min(MIN_INTENSITY)
        total = momentum + overshoot
        increment = total * (image - torch.lerp(previous, extrapolated, overshoot / (total or 1)))
        self._extrapolated = torch.where(
            increment > 0, image + increment, image * image / (image - increment)
        )
        if not compute_norms:
            return math.nan, math.nan
        return float((image - previous).square().sum()), float(image.square().sum())

    def _compute_tv_factors(self) -> Tensor:
        """Return 1/(1 − λ·div(∇y/|∇y|)), with the boundaries of the CPU's `compute_tv_factors`."""
        weight, width, planes = self._tv_weight, self.image.shape[-1], self._extrapolated.flatten(-2)
        centre = planes[..., :-width]
        differences = [planes[..., 1 : centre.shape[-1] + 1] - centre, planes[..., width:] - centre]
        if self._tv_couples_planes:
            differences.append(centre.diff(dim=-2, append=centre[..., -1:, :]))
        magnitude = torch.stack(differences).square().sum(0).sqrt()
        scale = weight / (magnitude + 2 * len(differences) * weight * centre)
        divergence = torch.zeros_like(planes)
        for difference, (dim, shift) in zip(differences, ((-1, 1), (-1, width), (-2, 1)), strict=False):
            normal, length = functional.pad(difference * scale, (0, width)), planes.shape[dim] - shift
            divergence += normal
            divergence.narrow(dim, shift, length).sub_(normal.narrow(dim, 0, length))
        return (1 - divergence).clamp_min(0.5).reciprocal().reshape(self._extrapolated.shape)
