"""The base class of the deconvolution methods."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from lowlight.core.progress import ExecutionContext
from lowlight.core.types import Float32Array, Shape3D
from lowlight.core.validation import validate_count, validate_float
from lowlight.deconvolution.background import (
    BLOCK_SIZE,
    TileWithBackground,
    attach_background,
    estimate_channel_background,
)
from lowlight.deconvolution.node_blending import restore_by_nodes
from lowlight.deconvolution.problem import Problem
from lowlight.operators import ConvolutionOperator
from lowlight.operators.convolution import create_convolution
from lowlight.optics.preprocessing import compute_support_radii
from lowlight.optics.psf_field import PSFField
from lowlight.restoration import Method, Tile, TileRequirements

IterationCallback = Callable[[int, float], object]
"""Called with the number of the iteration, from 1, and its NSDE. It cancels the work by raising."""

# The halo spans the part of the PSF that contains all but this fraction of its flux.
_HALO_TAIL_FRACTION = 0.01
# The solver's grid is larger than the tile; the memory of that margin is computed for a tile of this shape.
_TYPICAL_TILE_SHAPE = (40, 320, 320)


class Solver(Protocol):
    """An iterative solver of a `Problem`."""

    @property
    def image(self) -> Float32Array:
        """The estimate u: the signal above the background, of shape ``problem.operator.input_shape``."""

    def run_iteration(self) -> float:
        """Update `image`, and return the normalised step difference energy, NSDE = ‖uₖ − uₖ₋₁‖² / ‖uₖ‖²."""


@dataclass(frozen=True)
class Deconvolver(Method):
    """A method that fits a blurred image to the counts. Fields with ``repr=False`` are not recorded.

    A subclass sets `name` and `solver_bytes_per_voxel`, and implements `create_solver`. It also implements
    `tune_solver_parameters`, unless the caller sets `iterations` and all of its other fields.
    """

    iterations: int | None = None
    floor: float | None = field(default=None, kw_only=True)
    """The channel's automatic background level, in the counts of a tile."""
    psf: Float32Array = field(
        default_factory=lambda: np.ones((1, 1, 1), np.float32), kw_only=True, repr=False, compare=False
    )
    """Of shape (depth, rows, columns), with unit sum."""
    psf_field: PSFField | None = field(default=None, kw_only=True, repr=False, compare=False)
    """The PSF, if it varies with position; `psf` is then its mean."""
    nsde_history: tuple[float, ...] = field(default=(), kw_only=True, repr=False, compare=False)
    """The NSDE of each iteration on the sample, if `iterations` was tuned."""
    callback: IterationCallback | None = field(default=None, kw_only=True, repr=False, compare=False)

    variance_penalty: ClassVar[float] = 0.1
    """The fraction of a result's variance that is added to its estimated error, to include fine detail."""
    supports_varying_operator: ClassVar[bool] = False
    """Whether the solver accepts any `LinearOperator`. If not, each node of `psf_field` is restored alone."""
    solver_bytes_per_voxel: ClassVar[tuple[int, int]]
    """The solver's memory per voxel of its grid, for a plane and for a volume."""

    def __post_init__(self) -> None:
        if self.iterations is not None:
            validate_count(self.iterations, "iterations")
        self._validate_setting("floor", -math.inf)

    def _validate_setting(self, name: str, minimum: float, maximum: float = math.inf) -> None:
        """Raise a ValueError unless the field `name` is None or a finite number in the inclusive range."""
        if (value := getattr(self, name)) is not None:
            validate_float(value, name, minimum, maximum)

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name} | {
            item.name: getattr(self, item.name) for item in fields(self) if item.repr
        }

    @property
    def needs_tuning(self) -> bool:
        """Whether any recorded setting is None."""
        return any(value is None for value in self.to_dict().values())

    def get_sample_request(self, is_volume: bool) -> tuple[Shape3D, int] | None:
        return ((48, 96, 96) if is_volume else (1, 256, 256), 4) if self.needs_tuning else None

    def tune_parameters(self, samples: Sequence[Tile], context: ExecutionContext) -> Self:
        method = replace(self, floor=estimate_channel_background(samples)) if self.floor is None else self
        return method.tune_solver_parameters(samples, context) if method.needs_tuning else method

    def tune_solver_parameters(self, samples: Sequence[Tile], context: ExecutionContext) -> Self:
        """Return this method with its remaining settings tuned on `samples`; `floor` is already set."""
        raise NotImplementedError

    def get_requirements(self, is_volume: bool) -> TileRequirements:
        z, y, x = (2 * radius for radius in compute_support_radii(self.psf, _HALO_TAIL_FRACTION))
        sizes = zip(self.psf.shape, _TYPICAL_TILE_SHAPE, strict=True)
        grid_ratio = math.prod(1 + (psf_size - 1) / tile_size for psf_size, tile_size in sizes)
        # Each term of a varying PSF has a spectrum and a weight map, and needs two temporary grids.
        field_bytes = 8 * (self.psf_field.term_count + 1) if self.psf_field else 0
        solver_bytes = self.solver_bytes_per_voxel[is_volume] + field_bytes
        bytes_per_voxel = 12 + solver_bytes * grid_ratio
        depth, rows, columns = (size - 1 for size in self.psf.shape)
        solver_grid = ((depth, rows, columns), 12 + solver_bytes)
        if is_volume:  # out-of-focus haze couples planes that are further apart than the PSF's depth
            halo = (z * 3 // 2, max(y, 16), max(x, 16))
            return TileRequirements(halo, bytes_per_voxel, (1, 1, 1), *solver_grid)
        halo = (0, max(y, BLOCK_SIZE), max(x, BLOCK_SIZE))
        return TileRequirements(halo, bytes_per_voxel, (1, BLOCK_SIZE, BLOCK_SIZE), *solver_grid)

    def can_batch(self, plane: Tile) -> bool:
        if not self.supports_batches or (plane.background is not None and np.isnan(plane.background).any()):
            return False
        return bool(plane.counts.max() < plane.saturation)

    def attach_background(self, tile: Tile) -> TileWithBackground:
        """Return `tile` with the user's background, or else the automatic one."""
        assert self.floor is not None
        return attach_background(tile, self.psf, self.floor)

    def prepare_tile(self, tile: Tile, context: ExecutionContext) -> TileWithBackground:
        """Return the tile that is fitted, in host memory. A subclass may also preprocess the counts."""
        return self.attach_background(tile)

    def create_operator(self, tile: Tile, context: ExecutionContext) -> ConvolutionOperator:
        """Return the blur of `tile`. If it varies with position, its `psf` is the mean kernel."""
        shape, worker_count = tile.counts.shape, context.worker_count
        if self.psf_field and self.supports_varying_operator:
            return self.psf_field.create_operator(shape, tile.origin, worker_count, backend=tile.backend)
        return create_convolution(self.psf, shape, worker_count, backend=tile.backend)

    def create_problem(self, tile: TileWithBackground, context: ExecutionContext) -> Problem:
        """Return the problem of a tile from `prepare_tile`."""
        return Problem.from_tile(tile, self.create_operator(tile, context))

    def create_solver(self, problem: Problem, context: ExecutionContext) -> Solver:
        """Return a solver of `problem`, at its initial estimate."""
        raise NotImplementedError

    def restore_tile(self, tile: Tile, context: ExecutionContext) -> Float32Array:
        if self.psf_field and not self.supports_varying_operator:

            def restore_node(part: Tile, psf: Float32Array, part_context: ExecutionContext) -> Float32Array:
                return replace(self, psf=psf, psf_field=None).restore_tile(part, part_context)

            halo = self.get_requirements(tile.is_volume).halo
            return restore_by_nodes(tile, self.psf_field, halo, restore_node, context)
        setup_context = context.with_progress_range(0, 0)
        device = context.device if self.supports_devices else "cpu"
        problem = self.create_problem(self.prepare_tile(tile, setup_context).to_device(device), setup_context)
        image = problem.correct_flux(self._solve_problem(problem, context))
        return problem.tile.backend.to_numpy(problem.extract_result(image))

    def _solve_problem(self, problem: Problem, context: ExecutionContext) -> Float32Array:
        """Return u after `iterations`. Returning frees the solver's memory before the flux correction."""
        assert self.iterations is not None
        solver = self.create_solver(problem, context.with_progress_range(0, 0))
        for iteration in range(1, self.iterations + 1):
            nsde = solver.run_iteration()
            if self.callback:
                self.callback(iteration, nsde)
            context.report_progress(iteration / self.iterations)
        return solver.image
