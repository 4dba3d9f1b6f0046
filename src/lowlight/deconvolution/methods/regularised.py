"""The methods that minimise the negative log-likelihood plus a prior, by split Bregman."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

from lowlight.backends import select_grid_shape
from lowlight.core.progress import ExecutionContext
from lowlight.core.types import Shape3D
from lowlight.deconvolution.base import Deconvolver
from lowlight.deconvolution.priors import FrameletNorm, GradientNorm, NonNegativity, Term
from lowlight.deconvolution.problem import Problem
from lowlight.deconvolution.solvers.split_bregman import SplitBregmanSolver
from lowlight.deconvolution.tuning.search import ParameterSearch, TrialResult, search_until_worse
from lowlight.operators import ConvolutionOperator
from lowlight.operators.convolution import create_convolution
from lowlight.restoration import Tile

# λ times the noise sigma at the start of the search: the middle of the range that photographs need.
_INITIAL_WEIGHT = 0.15
# λ/ρ in sigmas of the noise. Of 1, 3 and 10, this converged fastest on photographs.
_SHRINKAGE_THRESHOLD = 3.0
# Sufficient to rank the weights that photographs need.
_TRIAL_ITERATIONS = 30
# Photographs gain only about 0.1 dB more once the NSDE is below this.
_NSDE_TOLERANCE = 1e-6
_MAX_ITERATIONS = 150


@dataclass(frozen=True)
class RegularisedDeconvolver(Deconvolver):
    """Minimises the negative log-likelihood plus the term of `create_prior`, subject to u ≥ 0."""

    weight: float | None = None
    """λ, per count of the prior's norm; `strength` multiplies it."""
    penalty: float | None = field(default=None, kw_only=True)
    """ρ, which affects the rate of convergence but not the solution."""

    supports_batches: ClassVar[bool] = True
    supports_devices: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_setting("weight", 1e-12)
        self._validate_setting("penalty", 1e-18)

    def create_prior(self, weight: float) -> Term:
        """Return a new term for the prior, with λ = `weight`."""
        raise NotImplementedError

    def create_operator(self, tile: Tile, context: ExecutionContext) -> ConvolutionOperator:
        shape, backend = tile.counts.shape, tile.backend
        grid_shape = select_grid_shape(self.psf.shape, shape, transforms_depth=not tile.is_batch)
        return create_convolution(
            self.psf, shape, context.worker_count, grid_shape=grid_shape, backend=backend
        )

    def create_solver(self, problem: Problem, context: ExecutionContext) -> SplitBregmanSolver:
        assert self.weight is not None and self.penalty is not None
        terms = [self.create_prior(self.weight * problem.tile.strength), NonNegativity()]
        return SplitBregmanSolver(problem, terms, self.penalty)

    def get_sample_request(self, is_volume: bool) -> tuple[Shape3D, int] | None:
        return ((32, 64, 64) if is_volume else (1, 192, 192), 4) if self.needs_tuning else None

    def tune_solver_parameters(self, samples: Sequence[Tile], context: ExecutionContext) -> Self:
        search = ParameterSearch(self, samples, context)

        def evaluate_weight(weight: float, iterations: int = _TRIAL_ITERATIONS) -> TrialResult[Self]:
            return search.run_trial(self._replace_weight(weight, search.noise_sigma), [iterations])

        weight, initial_weight = self.weight, _INITIAL_WEIGHT / search.noise_sigma
        if weight is None:
            baseline: TrialResult[Self] = evaluate_weight(initial_weight)
            result = search_until_worse(
                baseline, evaluate_weight, (initial_weight / 2**n for n in range(1, 6))
            )
            if result is baseline:
                result = search_until_worse(
                    result, evaluate_weight, (initial_weight * 2**n for n in range(1, 5))
                )
            weight = result.method.weight
            assert weight is not None
        method = self._replace_weight(weight, search.noise_sigma)
        if self.iterations is None:
            method = search.run_until_converged(method, _NSDE_TOLERANCE, _MAX_ITERATIONS)
        # Early stopping also regularised the short trials, so a small weight is tested again at full length.
        if self.weight is None and weight < initial_weight / 2:
            assert method.iterations is not None
            evaluate_converged = partial(evaluate_weight, iterations=method.iterations)
            larger_weights = [weight * 2**n for n in (1, 2, 3)]
            result = search_until_worse(evaluate_converged(weight), evaluate_converged, larger_weights)
            return replace(
                result.method, nsde_history=result.method.nsde_history if method.nsde_history else ()
            )
        return method

    def _replace_weight(self, weight: float, noise_sigma: float) -> Self:
        """Return this method with `weight`, and with the matching `penalty` unless that is set."""
        return replace(
            self, weight=weight, penalty=self.penalty or weight / (_SHRINKAGE_THRESHOLD * noise_sigma)
        )


@dataclass(frozen=True)
class TotalVariation(RegularisedDeconvolver):
    """The isotropic total variation prior."""

    name: ClassVar[str] = "tv"
    solver_bytes_per_voxel: ClassVar[tuple[int, int]] = (90, 100)

    def create_prior(self, weight: float) -> Term:
        return GradientNorm(weight)


@dataclass(frozen=True)
class Framelet(RegularisedDeconvolver):
    """A sparsity prior on the high-pass bands of the B-spline framelet."""

    name: ClassVar[str] = "framelet"
    solver_bytes_per_voxel: ClassVar[tuple[int, int]] = (140, 320)

    def create_prior(self, weight: float) -> Term:
        return FrameletNorm(weight)
