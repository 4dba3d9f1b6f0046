"""The split Bregman primitives in PyTorch. `Backend` gives the formulas."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lowlight.backends.torch_convolution import compute_transfer_function, invert_spectrum
from lowlight.backends.torch_filters import SPATIAL_DIMS
from lowlight.core.types import Shape3D, Slices3D

_BAND_PASS_TAP = math.sqrt(2) / 4


class TorchNormalEquations:
    """Implements `NormalEquations`."""

    def __init__(self, psf: Tensor, gram_kernel: Tensor, grid_shape: Shape3D):
        self._dims = SPATIAL_DIMS if max(len(psf), len(gram_kernel)) > 1 else SPATIAL_DIMS[1:]
        self._shape, self._gain = grid_shape, math.prod(grid_shape[dim] for dim in self._dims)
        self._transfer = compute_transfer_function(psf, grid_shape, self._dims)
        gram_eigenvalues = compute_transfer_function(gram_kernel, grid_shape, self._dims).real
        self._inverse_eigenvalues = 1 / ((self._transfer.abs().square() + gram_eigenvalues) * self._gain)

    def apply_blur(self, image: Tensor) -> Tensor:
        spectrum = torch.fft.rfftn(image, dim=self._dims) * self._transfer
        return invert_spectrum(spectrum, self._shape, self._dims) / self._gain

    def solve(self, data_side: Tensor, prior_side: Tensor) -> tuple[Tensor, Tensor]:
        spectrum = torch.fft.rfftn(data_side, dim=self._dims) * self._transfer.conj()
        spectrum += torch.fft.rfftn(prior_side, dim=self._dims)
        spectrum *= self._inverse_eigenvalues
        image = invert_spectrum(spectrum, self._shape, self._dims)
        return image, invert_spectrum(spectrum * self._transfer, self._shape, self._dims)


def update_poisson_variables(
    blurred: Tensor,
    bregman: Tensor,
    window: Slices3D,
    excess: Tensor,
    pedestal: Tensor,
    inverse_penalty: float,
) -> None:
    """Implement `Backend.update_poisson_variables`."""
    target = blurred[window] + bregman
    t, product = (target + pedestal - inverse_penalty) / 2, (excess + pedestal).relu() * inverse_penalty
    total = (t * t + product).sqrt() + t.abs()
    # For t < 0, the quotient is the same root without the cancellation.
    split = torch.where(t >= 0, total, product / total) - pedestal
    bregman.copy_((target - split).nan_to_num())
    blurred[window] = target - 2 * bregman


def update_non_negative_variables(image: Tensor, bregman: Tensor, right_hand_side: Tensor) -> None:
    """Implement `Backend.update_non_negative_variables`."""
    right_hand_side += bregman.add_(image).abs()
    bregman.clamp_max_(0)


def compute_gradient(image: Tensor, dims: Sequence[int]) -> Tensor:
    """Return the periodic forward differences of `image` along each of `dims`, on a new leading axis."""
    return torch.stack([image.roll(-1, dim) - image for dim in dims])


def update_gradient_variables(
    image: Tensor, bregman: Tensor, threshold: float, right_hand_side: Tensor
) -> None:
    """Implement `Backend.update_gradient_variables`."""
    dims = SPATIAL_DIMS[-len(bregman) :]
    target = compute_gradient(image, dims).add_(bregman)
    torch.mul(target, threshold / target.square().sum(0).sqrt().clamp_min(threshold), out=bregman)
    for band, dim in zip(target.sub_(bregman, alpha=2), dims, strict=True):
        right_hand_side.add_(band.roll(1, dim)).sub_(band)


def apply_framelet_analysis(image: Tensor, dims: Sequence[int]) -> Tensor:
    """Return the ``3 ** len(dims)`` bands of W`image`, with the low-pass band first."""
    bands = image[None]
    for dim in reversed(dims):
        before, after = bands.roll(1, dim), bands.roll(-1, dim)
        centre_term, neighbour_term = bands / 2, (before + after) / 4
        bands = torch.cat(
            [centre_term + neighbour_term, _BAND_PASS_TAP * (after - before), centre_term - neighbour_term]
        )
    return bands


def apply_framelet_synthesis(bands: Tensor, dims: Sequence[int]) -> Tensor:
    """Apply Wᵀ, which is also the inverse of `apply_framelet_analysis`."""
    for dim in dims:
        low_pass, band_pass, high_pass = bands.chunk(3)
        even, odd = (low_pass - high_pass) / 4, _BAND_PASS_TAP * band_pass
        bands = (low_pass + high_pass) / 2 + (even + odd).roll(1, dim) + (even - odd).roll(-1, dim)
    return bands[0]


def update_framelet_variables(
    image: Tensor, bregman: Tensor, threshold: float, right_hand_side: Tensor
) -> None:
    """Implement `Backend.update_framelet_variables`."""
    dims = SPATIAL_DIMS[1:] if len(bregman) == 9 else SPATIAL_DIMS
    target = apply_framelet_analysis(image, dims).add_(bregman)
    torch.clamp(target[1:], -threshold, threshold, out=bregman[1:])
    right_hand_side += apply_framelet_synthesis(target.sub_(bregman, alpha=2), dims)
