"""The methods that run Richardson-Lucy on the raw counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from lowlight.core.progress import ExecutionContext
from lowlight.deconvolution.base import Deconvolver
from lowlight.deconvolution.problem import Problem
from lowlight.deconvolution.solvers.richardson_lucy import RichardsonLucySolver
from lowlight.deconvolution.tuning.search import (
    ParameterSearch,
    TrialResult,
    get_iteration_checkpoints,
    search_until_worse,
)
from lowlight.restoration import Tile

_MAX_ITERATIONS = 200
MAX_TV_WEIGHT = 0.1
"""Above this λ, the division by 1 − λ·div(∇u/|∇u|) is no longer a small correction."""


@dataclass(frozen=True)
class RichardsonLucy(Deconvolver):
    """Richardson-Lucy with momentum, regularised by early stopping: `strength` divides `iterations`."""

    name: ClassVar[str] = "richardson_lucy"
    solver_bytes_per_voxel: ClassVar[tuple[int, int]] = (36, 19)
    supports_batches: ClassVar[bool] = True
    supports_devices: ClassVar[bool] = True
    supports_varying_operator: ClassVar[bool] = True

    def create_solver(self, problem: Problem, context: ExecutionContext) -> RichardsonLucySolver:
        return RichardsonLucySolver(problem)

    def tune_solver_parameters(self, samples: Sequence[Tile], context: ExecutionContext) -> Self:
        method = self.search_parameters(ParameterSearch(self, samples, context)).method
        assert method.iterations is not None
        if self.iterations is not None:
            return replace(method, iterations=self.iterations, nsde_history=())
        return replace(method, iterations=max(round(method.iterations / max(samples[0].strength, 0.05)), 1))

    def search_parameters(self, search: ParameterSearch) -> TrialResult[Self]:
        """Return the settings with the lowest estimated error, at a strength of 1."""
        return search.run_trial(self, get_iteration_checkpoints(_MAX_ITERATIONS))


@dataclass(frozen=True)
class RichardsonLucyTv(RichardsonLucy):
    """Richardson-Lucy with total variation (Dey et al. 2006)."""

    name: ClassVar[str] = "richardson_lucy_tv"
    solver_bytes_per_voxel: ClassVar[tuple[int, int]] = (52, 23)

    weight: float | None = None
    """λ; `strength` multiplies it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_setting("weight", 0, MAX_TV_WEIGHT)

    def create_solver(self, problem: Problem, context: ExecutionContext) -> RichardsonLucySolver:
        assert self.weight is not None
        return RichardsonLucySolver(problem, min(self.weight * problem.tile.strength, MAX_TV_WEIGHT))

    def search_parameters(self, search: ParameterSearch) -> TrialResult[Self]:
        def evaluate_weight(weight: float) -> TrialResult[Self]:
            return search.run_trial(replace(self, weight=weight), get_iteration_checkpoints(_MAX_ITERATIONS))

        if self.weight is not None:
            return evaluate_weight(self.weight)
        weights = [min(0.01 * 3**n / search.noise_sigma, MAX_TV_WEIGHT) for n in range(5)]
        return search_until_worse(evaluate_weight(weights[0]), evaluate_weight, weights[1:])
