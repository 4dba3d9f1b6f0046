"""Tests of the solvers against their objectives and formulas, and of tuning against the ground truth."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage, optimize, sparse

from lowlight.backends import get_backend
from lowlight.core.progress import ExecutionContext
from lowlight.deconvolution.background import attach_background
from lowlight.deconvolution.methods.dictionary import FrameletDictionary
from lowlight.deconvolution.methods.regularised import Framelet, TotalVariation
from lowlight.deconvolution.methods.richardson_lucy import RichardsonLucy
from lowlight.deconvolution.priors import (
    DictionaryPrior,
    FrameletNorm,
    GradientNorm,
    NonNegativity,
    PatchSchedule,
)
from lowlight.deconvolution.problem import Problem
from lowlight.deconvolution.solvers.richardson_lucy import RichardsonLucySolver
from lowlight.deconvolution.solvers.split_bregman import SplitBregmanSolver
from lowlight.operators.convolution import convolve_symmetric, create_convolution
from lowlight.restoration import Tile
from lowlight.sparse.dictionary import Dictionary

PSF = np.array([[[1, 2, 0], [2, 5, 3], [0, 1, 2]]], np.float32) / 16


def compute_gradient(image):
    return np.stack([np.roll(image, -1, axis) - image for axis in range(3) if image.shape[axis] > 1])


def compute_framelet_bands(image):
    """Return the high-pass bands of a plane."""
    taps = np.array([[1, 2, 1], [-np.sqrt(2), 0, np.sqrt(2)], [-1, 2, -1]]) / 4
    return np.array(
        [ndimage.correlate(image[0], np.outer(y, x), mode="wrap") for y in taps for x in taps][1:]
    )


def make_problem(shape=(1, 8, 14), psf=PSF):
    """Return a bright bar on an empty background, where u ≥ 0 is active, with read noise and one NaN."""
    photons = np.zeros(shape, np.float32)
    photons[:, 2:6, 4:9] = 30
    rng = np.random.default_rng(0)
    counts = (rng.poisson(convolve_symmetric(photons, psf).clip(0) + 1) + rng.standard_normal(shape)).astype(
        np.float32
    )
    counts[0, 3, 5] = np.nan
    tile = Tile(counts, read_variance=1.0, background=np.ones(shape, np.float32))
    return Problem.from_tile(attach_background(tile, psf, 0), create_convolution(psf, shape))


def build_matrix(operator, shape):
    unit_vectors = np.eye(np.prod(shape), dtype=np.float32)
    return np.array([operator(unit.reshape(shape)).ravel() for unit in unit_vectors], float).T


class Objective:
    """The negative log-likelihood plus `weight` times the norms over `band_count` bands, in float64."""

    def __init__(self, problem, prior=None, band_count=1, weight=0.0):
        observed_mask, shape = np.isfinite(problem.excess).ravel(), problem.operator.input_shape
        self.blur_matrix = build_matrix(problem.operator.apply_forward, shape)[observed_mask].clip(0)
        self.pedestal = problem.pedestal.ravel()[observed_mask].astype(float)
        self.data = np.maximum(problem.excess.ravel()[observed_mask] + self.pedestal, 0)
        self.prior = sparse.csr_array(build_matrix(prior or compute_gradient, shape))
        self.band_count, self.weight = band_count, weight

    def __call__(self, image, smoothing=1e-12):
        image = image.ravel().astype(float)
        model = self.blur_matrix @ image + self.pedestal
        bands = (self.prior @ image).reshape(self.band_count, -1)
        norms = np.sqrt((bands**2).sum(axis=0) + smoothing**2)
        value = (model - self.data * np.log(model)).sum() + self.weight * norms.sum()
        derivative = self.blur_matrix.T @ (1 - self.data / model)
        derivative += self.weight * self.prior.T @ (bands / norms).ravel()
        return value, derivative

    def find_minimum(self, initial_image):
        """Return the minimum by L-BFGS-B, with progressively less smoothing of the norm."""
        image = initial_image.ravel().astype(float)
        for smoothing in (1e-1, 1e-2, 1e-3, 1e-4):
            image = optimize.minimize(
                self, image, (smoothing,), "L-BFGS-B", jac=True, bounds=[(0, None)] * image.size,
                options={"maxiter": 700, "ftol": 1e-13},
            ).x  # fmt: skip
        return self(image)[0]


@pytest.mark.parametrize(
    ("term", "prior", "band_count"),
    [
        (GradientNorm, compute_gradient, 2),
        (FrameletNorm, compute_framelet_bands, 1),
    ],
)
def test_split_bregman_minimum_matches_lbfgs(term, prior, band_count):
    problem = make_problem()
    objective = Objective(problem, prior, band_count, 0.05)
    solver = SplitBregmanSolver(problem, [term(0.05), NonNegativity()], 0.05)
    nsde_history = [solver.run_iteration() for _ in range(1000)]
    minimum = objective.find_minimum(problem.compute_initial_image())
    assert objective(problem.compute_initial_image())[0] > minimum + 20
    assert objective(solver.image)[0] == pytest.approx(minimum, abs=0.03)
    assert nsde_history[-1] < 1e-6 * nsde_history[0]


def test_richardson_lucy_converges_to_maximum_likelihood():
    problem = make_problem()
    objective, solver = Objective(problem), RichardsonLucySolver(problem)
    for _ in range(1000):
        solver.run_iteration()
    assert objective(solver.image)[0] == pytest.approx(
        objective.find_minimum(problem.compute_initial_image()), abs=0.03
    )


@pytest.mark.parametrize("weight", [0, 0.02])
@pytest.mark.parametrize("depth", [1, 4])
def test_richardson_lucy_iteration_matches_formula(depth, weight):
    psf = np.concatenate([PSF / 4, PSF / 2, PSF / 4]) if depth > 1 else PSF
    problem = make_problem((depth, 8, 14), psf)
    operator, initial_image = problem.operator, problem.compute_initial_image()
    ratio = np.maximum(problem.excess + problem.pedestal, 0) / (
        operator.apply_forward(initial_image) + problem.pedestal
    )
    directions = compute_gradient(initial_image)
    directions /= np.linalg.norm(directions, axis=0) + 2 * len(directions) * weight * initial_image + 1e-20
    expected = initial_image * (
        1 + operator.apply_adjoint(np.nan_to_num(ratio - 1)) * problem.inverse_coverage
    )
    expected /= 1 - weight * sum(
        band - np.roll(band, 1, axis) for axis, band in enumerate(directions, 3 - len(directions))
    )
    solver = RichardsonLucySolver(problem, weight)
    nsde = solver.run_iteration()
    assert_allclose(
        solver.image[operator.observed_window], expected[operator.observed_window], rtol=1e-3, atol=1e-4
    )
    assert nsde == pytest.approx(
        np.square(solver.image - initial_image).sum() / np.square(solver.image).sum(), 1e-3
    )


def test_applying_operator_between_iterations_does_not_affect_solver():
    problem = make_problem()
    reference_solver, solver = RichardsonLucySolver(make_problem()), RichardsonLucySolver(problem)
    for _ in range(5):
        reference_solver.run_iteration(), solver.run_iteration()
        problem.predict_counts(solver.image)
    assert_allclose(solver.image, reference_solver.image, rtol=1e-6)


@pytest.mark.parametrize("peak", [30, 3000])
def test_tuned_iteration_count_is_near_optimal(peak):
    rng = np.random.default_rng(1)
    texture = ndimage.gaussian_filter(rng.standard_normal((1, 160, 160)), (0, 1.3, 1.3)) ** 2
    truth = (peak * texture / texture.max()).astype(np.float32)
    taps = np.exp(-0.5 * (np.arange(-6, 7) / 1.6) ** 2)
    psf = (np.outer(taps, taps) / taps.sum() ** 2).astype(np.float32)[None]
    tile = Tile(rng.poisson(convolve_symmetric(truth, psf)).astype(np.float32))
    method = RichardsonLucy(psf=psf).tune_parameters([tile], ExecutionContext())

    def compute_mse(iteration_count):
        return np.mean(
            (replace(method, iterations=iteration_count).restore_tile(tile, ExecutionContext()) - truth) ** 2
        )

    assert compute_mse(method.iterations) < 1.07 * min(
        map(compute_mse, (1, 2, 3, 4, 6, 9, 13, 18, 25, 35, 50))
    )


class MatrixOperator:
    """A `LinearOperator` that is not a convolution: a blur times a spatially varying sensitivity."""

    worker_count = 1

    def __init__(self, convolution):
        self.input_shape, self.output_shape = convolution.input_shape, convolution.output_shape
        self.observed_window, self.margins = convolution.observed_window, convolution.margins
        blur_matrix = build_matrix(convolution.apply_forward, self.input_shape).clip(0)
        self.matrix = np.linspace(0.5, 1.5, len(blur_matrix))[:, None] * blur_matrix

    def apply_forward(self, volume):
        return (self.matrix @ volume.ravel()).reshape(self.output_shape).astype(np.float32)

    def apply_adjoint(self, image):
        return (self.matrix.T @ image.ravel()).reshape(self.input_shape).astype(np.float32)


def test_richardson_lucy_accepts_any_linear_operator():
    convolution_problem = make_problem()
    problem = Problem.from_tile(convolution_problem.tile, MatrixOperator(convolution_problem.operator))
    objective, solver = Objective(problem), RichardsonLucySolver(problem)
    for _ in range(1000):
        solver.run_iteration()
    expected = objective.find_minimum(problem.compute_initial_image())
    assert objective(solver.image)[0] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    "method",
    [
        TotalVariation(8, 0.05, penalty=0.01),
        Framelet(8, 0.05, penalty=0.01),
        FrameletDictionary(8, 0.002, 1.6, Dictionary.dct(), penalty=0.1, start={"name": "auto"}),
    ],
    ids=lambda method: method.name,
)
def test_split_bregman_restores_batch_as_independent_planes(method):
    counts = np.random.default_rng(0).poisson([[[5]], [[80]], [[20]]], (3, 20, 24)).astype(np.float32)
    method, context = replace(method, psf=PSF, floor=0.0), ExecutionContext()
    expected = [method.restore_tile(Tile(plane[None]), context)[0] for plane in counts]
    assert method.can_batch(Tile(counts[:1]))
    assert_allclose(method.restore_tile(Tile(counts, is_batch=True), context), expected, atol=0.05)


@pytest.mark.parametrize(("schedule", "coding_count"), [((4, 2, 0.6), 16), ((2, 1, 1.0), 4)])
def test_dictionary_prior_cycles_through_every_lattice(schedule, coding_count):
    phases, schedule, image = [], PatchSchedule(*schedule), np.ones((1, 8, 8), np.float32)

    def approximate_block(block, *arguments, stride, phase):
        phases.append((phase[1] % stride[1], phase[2] % stride[2]))
        return block

    prior = DictionaryPrior(SimpleNamespace(approximate_block=approximate_block), None, image, 1, schedule)
    prior.initialise_variables(image, 1.0, get_backend(), False)
    for _ in range(coding_count * schedule.period):
        prior.apply_proximal_map(image)
    assert len(set(phases)) == len(phases) == schedule.stride**2
