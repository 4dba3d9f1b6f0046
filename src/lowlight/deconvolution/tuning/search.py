"""The search for the settings with the lowest estimated error on a sample."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.core.parallel import map_in_threads
from lowlight.core.progress import ExecutionContext
from lowlight.deconvolution.base import Deconvolver
from lowlight.deconvolution.tuning.sure import Estimate, RiskEstimator
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import Tile

# Samples are added until they contain this many voxels.
_PLANE_VOXEL_TARGET, _VOLUME_VOXEL_TARGET = 100_000, 250_000
# The error is estimated at iteration counts that grow by this factor; its minimum is much broader than that.
_CHECKPOINT_RATIO = 1.15
_MAX_CHECKS_WITHOUT_IMPROVEMENT = 2
# The fraction of the error scale that more iterations must remove to justify their time.
_MIN_RELATIVE_IMPROVEMENT = 0.004
# The error scale is the result's variance, or this fraction of the error that the iterations have removed if
# that is larger: no real PSF is known more accurately.
_MIN_ERROR_SCALE_FRACTION = 0.1
# Below this many voxels, restoring a sample takes less time than starting a thread.
_MIN_THREADED_VOXEL_COUNT = 30_000


@dataclass(frozen=True)
class TrialResult[MethodT: Deconvolver]:
    """A method with `iterations` and `nsde_history` set, and its estimated error."""

    method: MethodT
    error: float
    error_scale: float = 0.0
    """The reference for differences of `error`, which has an unknown constant offset and may be negative."""


class ParameterSearch:
    """The most detailed samples and their perturbed copies, prepared once for all trials of `method`."""

    noise_sigma: float
    """The typical noise of the samples, in counts."""

    def __init__(self, method: Deconvolver, samples: Sequence[Tile], context: ExecutionContext):
        selected: list[Tile] = []
        for tile in sorted(samples, key=_compute_detail_energy, reverse=True):
            voxel_target = _VOLUME_VOXEL_TARGET if len(tile.counts) > 1 else _PLANE_VOXEL_TARGET
            if sum(item.counts.size for item in selected) < voxel_target:
                selected.append(replace(tile, strength=1.0))
        self._worker_count = (
            context.worker_count if selected[0].counts.size >= _MIN_THREADED_VOXEL_COUNT else 1
        )
        # Samples run in parallel, on one thread each. They report a progress of 0, which allows cancellation.
        self._context = replace(context.with_progress_range(0, 0), worker_count=1)
        tiles = [method.attach_background(tile) for tile in selected]
        self._estimators = [RiskEstimator(tile, method.psf, seed) for seed, tile in enumerate(tiles)]
        perturbed_tiles = [
            replace(tile, counts=estimator.perturbed_counts)
            for tile, estimator in zip(tiles, self._estimators, strict=True)
        ]
        self._tiles = self._map_samples(method.prepare_tile, tiles + perturbed_tiles)
        variances = [np.mean(tile.compute_variance(inpaint_nan(tile.counts))) for tile in tiles]
        self.noise_sigma = math.sqrt(max(float(np.mean(variances)), 0.01))

    def run_trial[MethodT: Deconvolver](
        self, method: MethodT, checkpoints: Iterable[int], min_error_scale: float = 0.0
    ) -> TrialResult[MethodT]:
        """Iterate `method` while its estimated error decreases, and select its iteration count.

        Parameters
        ----------
        method : Deconvolver
            With every setting but `iterations` set.
        checkpoints : iterable of int
            The increasing iteration counts at which the error is estimated.
        min_error_scale : float
            For a trial that skips the first checkpoints, the `error_scale` of one that did not.
        """
        problems = self._map_samples(method.create_problem, self._tiles)
        solvers = self._map_samples(method.create_solver, problems)
        nsde_history: list[float] = []
        first_error: float | None = None
        min_error = math.inf
        best_result = TrialResult(replace(method, nsde_history=()), math.inf)
        checks_without_improvement = 0

        def advance_solver(index: int, iteration_count: int) -> Estimate:
            for _ in range(iteration_count):
                self._context.report_progress(0)
                nsde = solvers[index].run_iteration()
                if index == 0:
                    nsde_history.append(nsde)
            problem, image = problems[index], solvers[index].image
            return Estimate(problem.extract_result(image), problem.predict_counts(image))

        for checkpoint in checkpoints:
            advance = partial(advance_solver, iteration_count=checkpoint - len(nsde_history))
            risk, variance = self._estimate_risk(
                map_in_threads(advance, range(len(solvers)), self._worker_count)
            )
            error = risk + method.variance_penalty * variance
            first_error = error if first_error is None else first_error
            error_scale = max(variance, _MIN_ERROR_SCALE_FRACTION * (first_error - error), min_error_scale)
            min_error = min(min_error, error)
            is_improvement = error + _MIN_RELATIVE_IMPROVEMENT * error_scale < best_result.error
            if is_improvement or not best_result.method.nsde_history:
                best_method = replace(method, iterations=checkpoint, nsde_history=tuple(nsde_history))
                best_result, checks_without_improvement = TrialResult(best_method, error, error_scale), 0
            else:
                checks_without_improvement += 1
                if checks_without_improvement >= _MAX_CHECKS_WITHOUT_IMPROVEMENT:
                    break
        return replace(best_result, error=min_error)

    def run_until_converged[MethodT: Deconvolver](
        self, method: MethodT, tolerance: float, max_iterations: int
    ) -> MethodT:
        """Return `method` with the iteration count at which the first sample's NSDE is below `tolerance`."""
        context = replace(self._context, worker_count=self._worker_count)
        solver = method.create_solver(method.create_problem(self._tiles[0], context), context)
        history = [solver.run_iteration()]
        while len(history) < max_iterations and (len(history) < 2 or max(history[-2:]) > tolerance):
            context.report_progress(0)
            history.append(solver.run_iteration())
        return replace(method, iterations=len(history), nsde_history=tuple(history))

    def _map_samples[T, R](self, function: Callable[[T, ExecutionContext], R], items: Iterable[T]) -> list[R]:
        return map_in_threads(lambda item: function(item, self._context), items, self._worker_count)

    def _estimate_risk(self, estimates: Sequence[Estimate]) -> tuple[float, float]:
        """Sum the risk and variance over the samples; the perturbed copies are last in `estimates`."""
        sample_count = len(self._estimators)
        pairs = [
            estimator.estimate_risk(estimates[index], estimates[sample_count + index])
            for index, estimator in enumerate(self._estimators)
        ]
        risk, variance = map(math.fsum, zip(*pairs, strict=True))
        return risk, variance


def get_iteration_checkpoints(max_iterations: int, min_iterations: int = 1) -> list[int]:
    """Return geometrically spaced iteration counts from `min_iterations` to `max_iterations`."""
    checkpoints = [min_iterations]
    while checkpoints[-1] < max_iterations:
        checkpoints.append(min(math.ceil(checkpoints[-1] * _CHECKPOINT_RATIO), max_iterations))
    return checkpoints


def search_until_worse[MethodT: Deconvolver](
    baseline: TrialResult[MethodT],
    evaluate_value: Callable[[float], TrialResult[MethodT]],
    values: Iterable[float],
) -> TrialResult[MethodT]:
    """Evaluate `values` in order while the error decreases, and return the best result, or `baseline`."""
    best_result = baseline
    for value in values:
        result = evaluate_value(value)
        if not result.error < best_result.error:
            break
        best_result = result
    return best_result


def _compute_detail_energy(tile: Tile) -> float:
    """Return the energy at the scales that deconvolution changes; most of the error is where it is high."""
    counts = inpaint_nan(tile.counts[::2])
    fine, coarse = (apply_gaussian_filter(counts, sigma, backend=tile.backend) for sigma in (1, 3))
    return float(np.square(fine - coarse).sum(dtype=float))
