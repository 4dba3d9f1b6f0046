"""The methods that add a learned dictionary to the split Bregman objective (Shi, Fang et al. 2014)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from lowlight.core.progress import ExecutionContext
from lowlight.core.registry import DECONVOLVERS
from lowlight.core.slices import FULL_SLICES
from lowlight.core.types import Float32Array, Shape3D
from lowlight.deconvolution.background import TileWithBackground
from lowlight.deconvolution.methods.auto import AutoDeconvolver
from lowlight.deconvolution.methods.regularised import Framelet, RegularisedDeconvolver, TotalVariation
from lowlight.deconvolution.priors import DictionaryPrior, PatchSchedule
from lowlight.deconvolution.problem import Problem
from lowlight.deconvolution.solvers.split_bregman import SplitBregmanSolver
from lowlight.deconvolution.tuning.search import ParameterSearch, TrialResult, search_until_worse
from lowlight.operators.filters import apply_gaussian_filter, pad_symmetric
from lowlight.restoration import Tile, TileRequirements, resolve_method
from lowlight.sparse.dictionary import VOLUME_PATCH, Dictionary, DictionarySetting, get_patch_shape
from lowlight.sparse.patches import PatchApproximator, StoppingCriteria, learn_dictionary

# The next five constants are from a grid search on blurred photographs at 30 to 600 photons. Halving or
# doubling any but the threshold changes the result by less than 0.1 dB, so only the threshold is tuned.
_PRIOR_WEIGHT = 0.01  # λ·σ: a fifteenth of what the prior needs without a dictionary
_PENALTY = 2.0  # ρ·σ²
_PATCH_WEIGHT = 4.0  # η·ΣRᵀR·σ²
_INITIAL_THRESHOLD = 1.6
_LEARNING_CRITERIA = StoppingCriteria(tolerance=0.1, threshold=3.5)
_CHECKPOINTS = (8, 12, 18, 26, 40)
# A cold start, from the blurred counts, is far from the solution: it needs larger steps and more iterations.
_COLD_START_PENALTY, _COLD_START_CHECKPOINTS = 0.5, (30, 45, 70, 100, 150)
# From the result of `auto`, coding 1/32 of the patches per iteration was as good as 1/4, on photographs.
_PLANE_SCHEDULE, _VOLUME_SCHEDULE = PatchSchedule(4, 2, 0.6), PatchSchedule(2, 4, 1.0)
_COLD_START_SCHEDULE = PatchSchedule(2, 1, 1.0)
# The greedy pursuit amplifies rounding errors, and the last bit of a normalised PSF depends on its original
# scale. Rounding its mantissas to this many bits removes that dependence.
_PSF_MANTISSA_BITS = 10
# The noise variance is computed from the initial image after smoothing with this sigma, in pixels.
_VARIANCE_SMOOTHING_SIGMA = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class _InitialisedTile(TileWithBackground):
    initial_counts: Float32Array
    """The result of ``auto``, computed once for all trials on a sample."""


@dataclass(frozen=True)
class DictionaryDeconvolver(RegularisedDeconvolver):
    """Minimises the negative log-likelihood, plus the term of `create_prior`, plus a `DictionaryPrior`.

    The objective is not convex, so the result depends on the initial image. That is the result of ``auto``,
    from which the dictionary is also learned.
    """

    threshold: float | None = None
    """The smallest coefficient for which an atom is added, in noise sigmas; `strength` multiplies it."""
    dictionary: DictionarySetting = None
    """A `Dictionary`, or the path of a saved one. By default it is learned from the image."""
    patch_weight: float = field(default=_PATCH_WEIGHT, kw_only=True)
    """η times the number of patches that contain a pixel, times the noise variance at that pixel."""
    start: Mapping[str, object] | Literal[False] | None = field(default=None, kw_only=True)
    """The settings of ``auto`` for the initial image, or False to start from the counts."""

    supports_devices: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_setting("threshold", 0)
        self._validate_setting("patch_weight", 0)
        if self.start is not None and self.start is not False:
            if not isinstance(self.start, Mapping) or self.start.get("name") != AutoDeconvolver.name:
                raise ValueError(f"start must be False or the recorded settings of auto, not {self.start!r}")
            _resolve_auto(self.start)  # validates the settings
        object.__setattr__(self, "dictionary", Dictionary.from_setting(self.dictionary))
        mantissas, exponents = np.frexp(self.psf / self.psf.max())
        psf = np.ldexp(np.rint(mantissas * 2**_PSF_MANTISSA_BITS), exponents - _PSF_MANTISSA_BITS)
        object.__setattr__(self, "psf", np.asarray(psf / psf.sum(dtype=float), np.float32))

    def to_dict(self) -> dict[str, Any]:
        dictionary = self.dictionary.to_dict() if isinstance(self.dictionary, Dictionary) else None
        return super().to_dict() | {"dictionary": dictionary}

    def get_sample_request(self, is_volume: bool) -> tuple[Shape3D, int] | None:
        if self.needs_tuning:
            return (48, 96, 96) if is_volume else (1, 256, 256), 4
        return (VOLUME_PATCH[0], 1, 1), 1  # only the depth is needed, to validate the patch shape

    def tune_parameters(self, samples: Sequence[Tile], context: ExecutionContext) -> Self:
        if isinstance(self.dictionary, Dictionary):
            self.dictionary.validate_depth(len(samples[0].counts))
        return super().tune_parameters(samples, context)

    def tune_solver_parameters(self, samples: Sequence[Tile], context: ExecutionContext) -> Self:
        method = replace(self, start=self._create_initialiser().to_dict())
        if self.dictionary is None:
            method = replace(method, dictionary=method._learn_dictionary(samples, context))
        is_cold_start = self.start is False
        method = replace(method, start=False) if is_cold_start else method
        search = ParameterSearch(method, samples, context)
        method = replace(
            method,
            weight=self.weight or _PRIOR_WEIGHT / search.noise_sigma,
            penalty=self.penalty
            or (_COLD_START_PENALTY if is_cold_start else _PENALTY) / search.noise_sigma**2,
        )
        if not method.needs_tuning:
            return method
        default_checkpoints = _COLD_START_CHECKPOINTS if is_cold_start else _CHECKPOINTS
        checkpoints = [self.iterations] if self.iterations else default_checkpoints

        def evaluate_threshold(threshold: float) -> TrialResult[Self]:
            return search.run_trial(replace(method, threshold=threshold), checkpoints)

        if self.threshold is not None:
            return evaluate_threshold(self.threshold).method
        threshold = _INITIAL_THRESHOLD * (math.sqrt(_PENALTY / _COLD_START_PENALTY) if is_cold_start else 1)
        baseline: TrialResult[Self] = evaluate_threshold(threshold)
        result: TrialResult[Self] = search_until_worse(
            baseline, evaluate_threshold, (threshold * 1.5**n for n in (1, 2))
        )
        if result is baseline:
            result = search_until_worse(baseline, evaluate_threshold, [threshold / 1.5])
        return result.method

    def get_requirements(self, is_volume: bool) -> TileRequirements:
        solver = super().get_requirements(is_volume)
        patches = TileRequirements(solver.halo, solver.bytes_per_voxel + 40, (1 + is_volume, 2, 2))
        return TileRequirements.from_union(
            solver, patches, self._create_initialiser().get_requirements(is_volume)
        )

    def can_batch(self, plane: Tile) -> bool:
        return super().can_batch(plane) and (not self.start or self._create_initialiser().can_batch(plane))

    def prepare_tile(self, tile: Tile, context: ExecutionContext) -> TileWithBackground:
        tile = self.attach_background(tile)
        if not self.start:
            return tile
        plain_tile = Tile(**{item.name: getattr(tile, item.name) for item in fields(Tile)})
        background = None if tile.has_automatic_background else tile.background
        plain_tile = replace(plain_tile, background=background, output_slices=FULL_SLICES)
        initial_counts = self._create_initialiser().restore_tile(plain_tile, context)
        return _InitialisedTile(**vars(tile), initial_counts=initial_counts)

    def create_solver(self, problem: Problem, context: ExecutionContext) -> SplitBregmanSolver:
        assert self.weight is not None and self.penalty is not None and self.threshold is not None
        assert isinstance(self.dictionary, Dictionary)
        strength, initial_image = problem.tile.strength, _compute_initial_image(problem)
        schedule = _VOLUME_SCHEDULE if self.dictionary.patch == VOLUME_PATCH else _PLANE_SCHEDULE
        dictionary_prior = DictionaryPrior(
            PatchApproximator(self.dictionary, context.worker_count),
            StoppingCriteria(_LEARNING_CRITERIA.tolerance, self.threshold * strength),
            _estimate_noise_variance(problem, initial_image),
            self.patch_weight,
            schedule if self.start else _COLD_START_SCHEDULE,
        )
        terms = [self.create_prior(self.weight * strength), dictionary_prior]
        return SplitBregmanSolver(problem, terms, self.penalty, initial_image)

    def _create_initialiser(self) -> AutoDeconvolver:
        """Return the method that computes the initial image."""
        return replace(_resolve_auto(self.start) if self.start else AutoDeconvolver(), psf=self.psf)

    def _learn_dictionary(self, samples: Sequence[Tile], context: ExecutionContext) -> Dictionary:
        images, variances = [], []
        for tile in samples:
            problem = self.create_problem(self.prepare_tile(replace(tile, strength=1.0), context), context)
            image, window = _compute_initial_image(problem), problem.operator.observed_window
            images.append(np.where(np.isnan(problem.excess), np.float32("nan"), image[window]))
            variances.append(_estimate_noise_variance(problem, image)[window])
        patch_shape = get_patch_shape(len(samples[-1].counts))
        return learn_dictionary(images, variances, patch_shape, _LEARNING_CRITERIA, context)


@dataclass(frozen=True)
class TvDictionary(DictionaryDeconvolver, TotalVariation):
    """Total variation and a learned dictionary, after Ma et al. (2013)."""

    name: ClassVar[str] = "tv_dictionary"


@dataclass(frozen=True)
class FrameletDictionary(DictionaryDeconvolver, Framelet):
    """The framelet prior and a learned dictionary."""

    name: ClassVar[str] = "framelet_dictionary"


def _resolve_auto(settings: Mapping[str, object]) -> AutoDeconvolver:
    method = resolve_method(settings, DECONVOLVERS)
    assert isinstance(method, AutoDeconvolver)
    return method


def _compute_initial_image(problem: Problem) -> Float32Array:
    """Return the initial u, on the grid of `problem`."""
    if not isinstance(problem.tile, _InitialisedTile):
        return problem.compute_initial_image()
    signal = np.maximum(problem.tile.initial_counts - problem.tile.unblurred_background, 0)
    return pad_symmetric(signal, problem.operator.margins)


def _estimate_noise_variance(problem: Problem, image: Float32Array) -> Float32Array:
    smoothed = apply_gaussian_filter(image, _VARIANCE_SMOOTHING_SIGMA, backend=problem.tile.backend)
    return problem.compute_noise_variance(smoothed)
