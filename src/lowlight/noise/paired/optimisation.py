"""Quasi-Newton maximisation of the Poisson-Gaussian log-likelihood of pixel pairs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from lowlight.core.parallel import get_cpu_count, map_in_threads
from lowlight.core.types import Float64Array
from lowlight.noise.paired.likelihood_kernel import MIN_EXPECTED_PHOTONS, compute_likelihood_terms
from lowlight.noise.paired.moments import CHI_SQUARED_INCREMENT, SIGNIFICANCE_THRESHOLD, compute_pseudoinverse
from lowlight.noise.paired.pixel_pairs import PixelPairs

_PARAMETER_COUNT = 5
# Indices into a parameter vector. SCALE and SHIFT are those of `PairedVarianceFit`.
GAIN, READ_VARIANCE, OFFSET, SCALE, SHIFT = range(_PARAMETER_COUNT)

_CHUNK_PIXEL_COUNT = 2**15
_MAX_ITERATIONS, _MAX_LINE_SEARCH_STEPS = 40, 6
# Iteration stops when the next step is shorter than this many standard errors.
_CONVERGENCE_TOLERANCE = 0.1
# Above this many photons, a pixel's log-likelihood is almost quadratic in the parameters.
_QUADRATIC_PHOTON_THRESHOLD = 100


@dataclass(frozen=True, eq=False)
class LikelihoodEvaluation:
    """The log-likelihood and its derivatives at `parameters`, which is indexed by GAIN to SHIFT."""

    parameters: Float64Array
    log_likelihood: float
    score: Float64Array
    information: Float64Array
    """The weighted sum of the outer products of the per-pixel scores."""
    score_covariance: Float64Array
    """The same sum with squared weights."""

    def compute_covariance(self, free_indices: list[int]) -> Float64Array:
        """Return the sandwich covariance of all parameters, with zeros for the fixed ones."""
        block = np.ix_(free_indices, free_indices)
        inverse_information = compute_pseudoinverse(self.information[block])
        covariance = np.zeros((_PARAMETER_COUNT, _PARAMETER_COUNT))
        covariance[block] = inverse_information @ self.score_covariance[block] @ inverse_information
        return covariance

    def run_score_test(self, free_indices: list[int], tested_indices: list[int]) -> bool:
        """Return whether Rao's score test rejects the fixed values of the parameters at `tested_indices`."""
        indices = [*free_indices, *tested_indices]
        newton_step = compute_pseudoinverse(self.information[np.ix_(indices, indices)]) @ self.score[indices]
        tested_step = newton_step[len(free_indices) :]
        covariance = self.compute_covariance(indices)[np.ix_(tested_indices, tested_indices)]
        chi_squared = tested_step @ compute_pseudoinverse(covariance) @ tested_step
        return bool(
            chi_squared > SIGNIFICANCE_THRESHOLD**2 + CHI_SQUARED_INCREMENT * (len(tested_indices) - 1)
        )

    def is_read_variance_minimal(self, min_read_variance: float) -> bool:
        """Return whether the read variance is within 2 % of its lower bound."""
        return bool(self.parameters[READ_VARIANCE] <= 1.02 * min_read_variance)

    def get_unconstrained_indices(self, free_indices: list[int], min_read_variance: float) -> list[int]:
        """Return `free_indices`, without READ_VARIANCE if its lower bound is an active constraint."""
        is_constrained = self.is_read_variance_minimal(min_read_variance) and self.score[READ_VARIANCE] <= 0
        return [index for index in free_indices if not (is_constrained and index == READ_VARIANCE)]


def evaluate_likelihood(pairs: PixelPairs, parameters: Float64Array) -> LikelihoodEvaluation:
    """Sum the weighted log-likelihood and its derivatives over `pairs`, in parallel chunks."""
    gain, read_variance, offset, scale, shift = parameters

    def evaluate_chunk(start: int) -> tuple[float, Float64Array, Float64Array, Float64Array]:
        chunk = pairs[start : start + _CHUNK_PIXEL_COUNT]
        clipping_signs, mean = chunk.compute_clipping_signs(), scale * chunk.reference + shift
        # A pixel whose mean is below the offset has no signal, and its mean replaces the offset.
        has_signal, pixel_offset = mean > offset + MIN_EXPECTED_PHOTONS * gain, np.minimum(mean, offset)
        counts, photons = (chunk.image - pixel_offset) / gain, (mean - pixel_offset) / gain
        step = pairs.quantisation_step / gain
        log_likelihoods, photon_score, count_score, variance_score, step_score = compute_likelihood_terms(
            counts, photons, read_variance / gain**2, step, clipping_signs
        )
        is_density = clipping_signs == 0
        photon_score *= has_signal
        gain_score = counts * count_score + photons * photon_score + is_density
        gain_score += 2 * read_variance / gain**2 * variance_score + step * step_score
        mean_score = np.where(has_signal, photon_score, -count_score)
        offset_score = -count_score - mean_score
        scores = np.stack(
            [-gain_score, variance_score / gain, offset_score, mean_score * chunk.reference, mean_score]
        )
        scores /= gain
        weighted_scores = scores * chunk.weights
        return (
            float(chunk.weights @ (log_likelihoods - math.log(gain) * is_density)),
            weighted_scores.sum(1),
            weighted_scores @ scores.T,
            weighted_scores @ weighted_scores.T,
        )

    chunk_sums = map_in_threads(evaluate_chunk, range(0, len(pairs), _CHUNK_PIXEL_COUNT), get_cpu_count())
    log_likelihood, *derivatives = (np.sum(column, axis=0) for column in zip(*chunk_sums, strict=True))
    return LikelihoodEvaluation(parameters, float(log_likelihood), *derivatives)


def maximise_likelihood(
    pairs: PixelPairs, initial: LikelihoodEvaluation, free_indices: list[int], min_read_variance: float
) -> LikelihoodEvaluation:
    """Find the local maximum near `initial`, varying only the parameters at `free_indices`.

    In a bright image, the few dim pixels make the objective non-quadratic and increase the iteration count.
    Only those pixels are then evaluated in each iteration, with a quadratic approximation for the others.
    The result is accepted if the exact log-likelihood agrees with the approximation.
    """
    gain, _, offset, scale, shift = initial.parameters
    dim_threshold = max(
        (offset + _QUADRATIC_PHOTON_THRESHOLD * gain - shift) / scale,
        np.quantile(pairs.reference[::17], 0.05),
    )
    dim_mask = (pairs.reference < dim_threshold) | (pairs.compute_clipping_signs() != 0)
    if 0 < dim_mask.sum() < len(pairs) / 4:
        evaluate_surrogate = _build_surrogate(pairs[dim_mask], initial)
        approximate = _run_bfgs(evaluate_surrogate, initial, free_indices, min_read_variance)
        exact = initial if approximate is initial else evaluate_likelihood(pairs, approximate.parameters)
        if abs(exact.log_likelihood - approximate.log_likelihood) < _CONVERGENCE_TOLERANCE:
            return exact
        if exact.log_likelihood > initial.log_likelihood:
            initial = exact
    return _run_bfgs(partial(evaluate_likelihood, pairs), initial, free_indices, min_read_variance)


def _build_surrogate(
    dim_pairs: PixelPairs, initial: LikelihoodEvaluation
) -> Callable[[Float64Array], LikelihoodEvaluation]:
    """Return an objective that is exact for `dim_pairs` and quadratic about `initial` for other pixels."""
    initial_dim = evaluate_likelihood(dim_pairs, initial.parameters)
    bright_score = initial.score - initial_dim.score
    bright_information = initial.information - initial_dim.information

    def evaluate_surrogate(parameters: Float64Array) -> LikelihoodEvaluation:
        dim, displacement = evaluate_likelihood(dim_pairs, parameters), parameters - initial.parameters
        log_likelihood = dim.log_likelihood + initial.log_likelihood - initial_dim.log_likelihood
        log_likelihood += float(displacement @ (bright_score - bright_information @ displacement / 2))
        return LikelihoodEvaluation(
            parameters,
            log_likelihood,
            dim.score + bright_score - bright_information @ displacement,
            dim.information + bright_information,
            initial.score_covariance,
        )

    return evaluate_surrogate


def _run_bfgs(
    evaluate_objective: Callable[[Float64Array], LikelihoodEvaluation],
    current: LikelihoodEvaluation,
    free_indices: list[int],
    min_read_variance: float,
) -> LikelihoodEvaluation:
    """Run BFGS from the information matrix, which equals the negative Hessian if the model is correct."""
    curvature = current.information.copy()
    for _ in range(_MAX_ITERATIONS):
        parameters, step = current.parameters, np.zeros(_PARAMETER_COUNT)
        indices = current.get_unconstrained_indices(free_indices, min_read_variance)
        step[indices] = compute_pseudoinverse(curvature[np.ix_(indices, indices)]) @ current.score[indices]
        if step @ current.score < _CONVERGENCE_TOLERANCE**2:
            break
        # Limit the step so that the gain and the read variance stay positive.
        step /= max(
            1, 3 * abs(step[GAIN]) / parameters[GAIN], -1.2 * step[READ_VARIANCE] / parameters[READ_VARIANCE]
        )
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            trial_parameters = parameters + step
            trial_parameters[READ_VARIANCE] = max(trial_parameters[READ_VARIANCE], min_read_variance)
            trial, slope = evaluate_objective(trial_parameters), float(step @ current.score)
            if trial.log_likelihood > current.log_likelihood:
                break
            # Backtrack to the maximum of the interpolating parabola.
            step *= max(0.02, slope / (2 * (slope + current.log_likelihood - trial.log_likelihood)))
        else:
            break
        displacement, score_change = trial.parameters - parameters, current.score - trial.score
        if displacement @ score_change > 0:
            predicted_change = curvature @ displacement
            measured_term = np.outer(score_change, score_change) / (displacement @ score_change)
            predicted_term = np.outer(predicted_change, predicted_change) / (displacement @ predicted_change)
            curvature += measured_term - predicted_term
        improvement, current = trial.log_likelihood - current.log_likelihood, trial
        if improvement < _CONVERGENCE_TOLERANCE**2 / 2:  # the score is non-zero at a non-smooth maximum
            break
    return current
