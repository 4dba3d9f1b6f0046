"""The terms of a split Bregman objective. Each is a function f(Au), with a split variable d = Au."""

from typing import NamedTuple

import numpy as np

from lowlight.backends import Backend
from lowlight.core.types import Float32Array
lazy from lowlight.sparse.patches import PatchApproximator, StoppingCriteria


class Term:
    """A function f(Au). Here A = I, and a subclass implements `apply_proximal_map`.

    A subclass with another A overrides `get_band_count`, `compute_gram_kernel` and `update_variables`.
    """

    penalty: float
    """ρ."""

    def initialise_variables(
        self, image: Float32Array, penalty: float, backend: Backend, couples_planes: bool
    ) -> None:
        """Set b = 0, for a u like `image`, whose planes are independent images unless `couples_planes`."""
        self.penalty, self._backend, self._axis_count = penalty, backend, 2 + couples_planes
        xp, shape = backend.array_namespace, (self.get_band_count(), *image.shape)
        self._bregman: Float32Array = xp.zeros(shape, dtype=xp.float32, device=image.device)

    def get_band_count(self) -> int:
        """Return the number of elements of Au per voxel."""
        return 1

    def compute_gram_kernel(self) -> Float32Array:
        """Return the convolution kernel of AᵀA, of shape (3, 3, 3)."""
        return np.pad(np.ones((1, 1, 1), np.float32), 1)

    def apply_proximal_map(self, target: Float32Array) -> Float32Array:
        """Return the d that minimises f(d) + (ρ/2)‖d − `target`‖², as a new array."""
        raise NotImplementedError

    def update_variables(self, image: Float32Array, right_hand_side: Float32Array) -> None:
        """With u = `image`, set d = prox(Au + b) and b += Au − d, and add Aᵀ(d − b) to `right_hand_side`."""
        bregman = self._bregman[0]
        bregman += image
        split = self.apply_proximal_map(bregman)
        bregman -= split
        right_hand_side += split
        right_hand_side -= bregman


class NonNegativity(Term):
    """The constraint u ≥ 0."""

    def update_variables(self, image: Float32Array, right_hand_side: Float32Array) -> None:
        self._backend.update_non_negative_variables(image, self._bregman[0], right_hand_side)


class GradientNorm(Term):
    """λ·Σ|∇u|, the isotropic total variation, with λ = `weight`. Its proximal map shrinks |d| by λ/ρ."""

    def __init__(self, weight: float):
        self.weight = weight

    def get_band_count(self) -> int:
        return self._axis_count

    def compute_gram_kernel(self) -> Float32Array:
        kernel = np.zeros((3, 3, 3), np.float32)
        for line in (kernel[1, 1], kernel[1, :, 1], kernel[:, 1, 1])[: self._axis_count]:
            line += np.array([-1, 2, -1], np.float32)
        return kernel

    def update_variables(self, image: Float32Array, right_hand_side: Float32Array) -> None:
        threshold = float(self.weight / self.penalty)
        self._backend.update_gradient_variables(image, self._bregman, threshold, right_hand_side)


class FrameletNorm(Term):
    """λ‖Wu‖₁ over the high-pass framelet bands, with λ = `weight`: d = soft(Wu + b, λ/ρ), and WᵀW = I."""

    def __init__(self, weight: float):
        self.weight = weight

    def get_band_count(self) -> int:
        return int(3**self._axis_count)

    def update_variables(self, image: Float32Array, right_hand_side: Float32Array) -> None:
        threshold = float(self.weight / self.penalty)
        self._backend.update_framelet_variables(image, self._bregman, threshold, right_hand_side)


class PatchSchedule(NamedTuple):
    """Which patches a `DictionaryPrior` codes, and when."""

    stride: int
    """The distance between patches within a plane, 2 or 4; along Z it is 2."""
    period: int
    """The number of iterations for which one coding is used."""
    update_fraction: float
    """The weight of a new coding in the running mean of the patches' approximation."""


class DictionaryPrior(Term):
    """u ≥ 0, plus Σᵢ (η/2)‖Rᵢu − Dαᵢ‖² + μᵢ‖αᵢ‖₀, where Rᵢ extracts patch i. Its proximal map is

        αᵢ = OMP(D, Rᵢ·target)
        d  = max(0, [ρ·target + η·Σ RᵢᵀDαᵢ] / [ρ + η·Σ RᵢᵀRᵢ])

    Only a lattice of patches is coded at a time. It shifts between codings, whose results are averaged.

    Parameters
    ----------
    approximator : PatchApproximator
        Holds the dictionary D.
    criteria : StoppingCriteria
        Of the pursuit, in sigmas of the noise. With `variance`, it determines μᵢ.
    variance : ndarray
        The noise variance at each voxel of u, in squared counts.
    weight : float
        η·Σ RᵢᵀRᵢ times `variance`.
    schedule : PatchSchedule
    """

    def __init__(
        self,
        approximator: PatchApproximator,
        criteria: StoppingCriteria,
        variance: Float32Array,
        weight: float,
        schedule: PatchSchedule,
    ):
        self._approximator, self._criteria, self._variance = approximator, criteria, variance
        self._weights = np.float32(weight) / variance
        self._schedule, self._iteration_count = schedule, 0

    def apply_proximal_map(self, target: Float32Array) -> Float32Array:
        coding_index, age = divmod(self._iteration_count, self._schedule.period)
        self._iteration_count += 1
        if coding_index == age == 0:
            self._approximation = self._code_patches(target, coding_index)
        elif age == 0:
            change = self._code_patches(target, coding_index) - self._approximation
            self._approximation += self._schedule.update_fraction * change
        patch_fraction = self._weights / (self._weights + np.float32(self.penalty))
        result: Float32Array = np.maximum(target + patch_fraction * (self._approximation - target), 0)
        return result

    def _code_patches(self, target: Float32Array, k: int) -> Float32Array:
        """Return the approximation of `target` by lattice `k`. Each lattice is shifted by half a stride."""
        stride = self._schedule.stride
        y, x = (stride // 2 * (k // n) + (stride // 2 - 1) * (k // (4 * n)) for n in (1, 2))
        return self._approximator.approximate_block(
            target, self._criteria, self._variance, stride=(2, stride, stride), phase=(k // 4 + k, y, x)
        )
