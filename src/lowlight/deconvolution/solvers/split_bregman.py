"""The split Bregman solver, for the Poisson likelihood and any list of terms."""

from collections.abc import Sequence

import numpy as np

from lowlight.core.types import Float32Array
from lowlight.deconvolution.priors import Term
from lowlight.deconvolution.problem import Problem
from lowlight.operators import ConvolutionOperator


class SplitBregmanSolver:
    """Minimises f₀(Hu) + Σᵢ fᵢ(Aᵢu) over u, where f₀ is the negative log-likelihood of a `Problem`:

        f₀(d) = Σ_observed [d − max(g, 0)·log(d + p)],    p = pedestal,  g = excess + p

    With A₀ = H, split variables dᵢ = Aᵢu and Bregman variables bᵢ, each iteration computes

        u   = (Σᵢ AᵢᵀAᵢ)⁻¹ Σᵢ Aᵢᵀ(dᵢ − bᵢ)                     by FFT
        dᵢ  = argmin_d fᵢ(d) + (ρ/2)‖d − (Aᵢu + bᵢ)‖²
        bᵢ += Aᵢu − dᵢ

    Parameters
    ----------
    problem : Problem
        H must be a convolution, so that the FFT diagonalises the normal equations. Its grid must
        be that of `select_grid_shape`, with `transforms_depth` for a volume.
    terms : sequence of Term
        The pairs (fᵢ, Aᵢ) for i ≥ 1. They hold this solver's state, so they cannot be shared.
    penalty : float
        ρ, in 1/counts, for all terms.
    initial_image : ndarray, optional
        Contiguous, of shape ``problem.operator.input_shape``; it is overwritten. By default, the problem's.
    """

    def __init__(
        self,
        problem: Problem[ConvolutionOperator],
        terms: Sequence[Term],
        penalty: float,
        initial_image: Float32Array | None = None,
    ):
        operator, backend = problem.operator, problem.tile.backend
        self._problem, self._terms, self._penalty = problem, terms, penalty
        self._xp = backend.array_namespace
        self._image = problem.compute_initial_image() if initial_image is None else initial_image
        self._data_bregman = self._xp.zeros_like(problem.excess)
        couples_planes = operator.input_shape[0] > 1 and not problem.tile.is_batch
        for term in terms:
            term.initialise_variables(self._image, penalty, backend, couples_planes)
        gram_kernel = np.sum([term.compute_gram_kernel() for term in terms], axis=0)
        self._equations = backend.create_normal_equations(
            backend.to_numpy(operator.psf),
            gram_kernel if couples_planes else gram_kernel[1:2],
            operator.input_shape,
            operator.worker_count,
        )
        self._update_variables(self._equations.apply_blur(self._image), self._xp.empty_like(self._image))

    @property
    def image(self) -> Float32Array:
        """The estimate u, clipped at 0 because the iterates satisfy u ≥ 0 only in the limit."""
        image: Float32Array = self._xp.clip(self._image, 0, None)
        return image

    def run_iteration(self) -> float:
        """Solve the normal equations for u, update each term's d and b, and return the NSDE."""
        difference = self._image
        self._image, blurred = self._equations.solve(self._data_side, self._prior_side)
        difference -= self._image
        nsde = _compute_squared_norm(difference) / max(_compute_squared_norm(self._image), 1e-30)
        self._update_variables(blurred, difference)
        return nsde

    def _update_variables(self, blurred: Float32Array, buffer: Float32Array) -> None:
        """Update each d and b. `blurred` changes from Hu to d₀ − b₀, and `buffer` to the other terms' sum."""
        problem = self._problem
        problem.tile.backend.update_poisson_variables(
            blurred, self._data_bregman, problem.operator.observed_window, problem.excess, problem.pedestal,
            1 / self._penalty,
        )  # fmt: skip
        buffer[...] = 0
        for term in self._terms:
            term.update_variables(self._image, buffer)
        self._data_side, self._prior_side = blurred, buffer


def _compute_squared_norm(image: Float32Array) -> float:
    values = image.reshape(-1)
    return float(values @ values)
