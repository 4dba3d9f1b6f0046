"""The interface between the tiling engine and a restoration method."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from typing import Any, ClassVar, Self, overload

import numpy as np

from lowlight.backends import Backend, get_backend
from lowlight.core.progress import ExecutionContext
from lowlight.core.registry import MethodEntry
from lowlight.core.slices import FULL_SLICES
from lowlight.core.types import BoolArray, Float32Array, FloatArray, Shape3D, Slices3D
from lowlight.noise.model import Correlation

DARK_VARIANCE = 0.1
"""In squared photoelectrons: added to a variance, so that a pixel with no expected photon has some."""


@dataclass(frozen=True, eq=False)
class Tile:
    """A block of one channel, halo included, in units where the noise has a simple form.

    With shot noise the unit is the photoelectron, and a pixel's variance is its mean plus `read_variance`.
    Without, the unit is about one sigma and the variance is `read_variance` alone. An estimated model fixes
    only that linear relation, so zero counts need not mean zero photons.
    """

    counts: Float32Array
    """Contiguous, of shape (depth, rows, columns); a plane has depth 1. Missing pixels are NaN."""
    has_shot_noise: bool = True
    read_variance: float | Float32Array = 0.0
    """A scalar, or a finite array that broadcasts to `counts`."""
    correlation: Correlation = field(default_factory=Correlation)
    saturation: float = np.inf
    """Counts at or above this level are clipped."""
    background: Float32Array | None = None
    """The background that the user gave, of the shape of `counts`."""
    is_movie: bool = False
    """Whether depth is time."""
    is_batch: bool = False
    """Whether the planes are independent images. Each must give its single-plane result, to rounding."""
    strength: float = 1.0
    output_slices: Slices3D = FULL_SLICES
    """The part of the result that is kept; a method may leave the halo around it incomplete."""
    origin: Shape3D = (0, 0, 0)
    """The index in the image of ``counts[0, 0, 0]``."""
    device: str = "cpu"
    """The device that holds the arrays."""
    padding_mask: BoolArray | None = None
    """The NaN pixels that are constant padding in the input. The engine returns them unchanged."""

    @property
    def is_volume(self) -> bool:
        """Whether the planes are restored jointly."""
        return len(self.counts) > 1 and not self.is_batch

    @property
    def backend(self) -> Backend:
        """The back end of `device`."""
        return get_backend(self.device)

    def to_device(self, device: str) -> Self:
        """Return this tile with its arrays on `device`; `backend` then computes there."""
        if device == self.device:
            return self
        source, target = self.backend, get_backend(device)
        arrays = {name: value for name, value in vars(self).items() if getattr(value, "ndim", 0)}
        moved: dict[str, Any] = {
            name: target.from_numpy(source.to_numpy(value)) for name, value in arrays.items()
        }
        return replace(self, device=device, **moved)

    @overload
    def compute_variance(self, mean: Float32Array) -> Float32Array: ...
    @overload
    def compute_variance(self, mean: float | FloatArray) -> float | FloatArray: ...
    def compute_variance(self, mean: float | FloatArray) -> float | FloatArray:
        """Return the variance, in squared counts, of pixels whose expected count is `mean`.

        The result broadcasts to `mean`; without shot noise it is `read_variance` itself.
        """
        if not self.has_shot_noise:
            return self.read_variance
        variance: FloatArray = self.backend.array_namespace.clip(mean + self.read_variance, 0, None)
        return variance


@dataclass(frozen=True)
class TileRequirements:
    """What a method requires of the tile grid. Each triple is (depth, rows, columns), in pixels."""

    halo: Shape3D
    bytes_per_voxel: float
    """Peak working memory per voxel of the tile with its halo."""
    alignment: Shape3D = (1, 1, 1)
    """Tiles and their halos start at multiples of this."""
    grid_margin: Shape3D = (0, 0, 0)
    """How much longer than the tile with its halo a solver's grid is. It dominates a small tile's memory."""
    bytes_per_grid_voxel: float = 0
    """Peak working memory per voxel of that grid, if it can exceed what `bytes_per_voxel` gives."""
    fixed_bytes: float = 0
    """Working memory that does not depend on the tile's shape."""

    def estimate_bytes(self, shape: Iterable[int]) -> float:
        """Return the peak working memory of a tile of `shape` (depth, rows, columns), halo included."""
        sizes = tuple(shape)
        grid_size = math.prod(size + margin for size, margin in zip(sizes, self.grid_margin, strict=True))
        return self.fixed_bytes + max(
            self.bytes_per_voxel * math.prod(sizes), self.bytes_per_grid_voxel * grid_size
        )

    @classmethod
    def from_union(cls, *requirements: TileRequirements) -> TileRequirements:
        """Return the smallest requirements that satisfy several methods, run one after another."""

        def combine(triples: Iterable[Shape3D], function: Callable[[int, int], int]) -> Shape3D:
            z, y, x = (reduce(function, values) for values in zip(*triples, strict=True))
            return z, y, x

        return cls(
            combine((item.halo for item in requirements), max),
            max(item.bytes_per_voxel for item in requirements),
            combine((item.alignment for item in requirements), math.lcm),
            combine((item.grid_margin for item in requirements), max),
            max(item.bytes_per_grid_voxel for item in requirements),
            max(item.fixed_bytes for item in requirements),
        )


@dataclass(frozen=True)
class Method:
    """A way to restore a tile. Its fields are its settings; those left None are tuned on the data.

    A subclass is a frozen dataclass that sets `name` and implements `get_requirements` and `restore_tile`.
    """

    name: ClassVar[str] = "custom"
    supports_batches: ClassVar[bool] = False
    """Whether `restore_tile` accepts a batch. On one small plane, Python's overhead exceeds the kernels'."""
    supports_devices: ClassVar[bool] = False
    """Whether `restore_tile` transfers its NumPy tile to ``context.device``, and computes there."""

    def get_sample_request(self, is_volume: bool) -> tuple[Shape3D, int] | None:
        """Return the shape and number of the tiles for `tune_parameters`, or None if nothing needs tuning."""
        return None

    def tune_parameters(self, samples: Sequence[Tile], context: ExecutionContext) -> Self:
        """Return this method with every setting fixed. Stopping rules run only here, so that tiles match."""
        return self

    def get_requirements(self, is_volume: bool) -> TileRequirements:
        """Return the halo and memory for tiles with depth if `is_volume`, or else for planes."""
        raise NotImplementedError

    def can_batch(self, plane: Tile) -> bool:
        """Return whether `plane`, which has no missing pixel and no noise map, may be part of a batch."""
        return self.supports_batches

    def restore_tile(self, tile: Tile, context: ExecutionContext) -> Float32Array:
        """Return the restored counts, of the shape of ``tile.counts``, with estimates at missing pixels."""
        raise NotImplementedError

    def restore_tile_with_std(
        self, tile: Tile, context: ExecutionContext
    ) -> tuple[Float32Array, Float32Array]:
        """Return the result of `restore_tile` and each pixel's expected RMS error, both in counts.

        It is optional: without it, the error is derived from that of the `auto` method.
        """
        raise NotImplementedError

    @property
    def provides_std(self) -> bool:
        """Whether `restore_tile_with_std` is implemented."""
        return type(self).restore_tile_with_std is not Method.restore_tile_with_std

    def to_dict(self) -> dict[str, Any]:
        """Return the name and settings, in the form that `resolve_method` accepts."""
        return {"name": self.name} | {item.name: getattr(self, item.name) for item in fields(self)}


@dataclass(frozen=True)
class MethodWrapper[MethodT: Method](Method):
    """A step that follows `method`. It has that method's capabilities, and is recorded as that method."""

    method: MethodT

    @property
    def supports_batches(self) -> bool:  # type: ignore[override]
        return self.method.supports_batches

    @property
    def supports_devices(self) -> bool:  # type: ignore[override]
        return self.method.supports_devices

    def can_batch(self, plane: Tile) -> bool:
        return self.method.can_batch(plane)

    def to_dict(self) -> dict[str, Any]:
        return self.method.to_dict()


type MethodSpec = str | Mapping[str, Any] | Method
"""A registered name, a recorded dict of the name and settings, or an instance."""


def resolve_method(method: object, registry: Mapping[str, MethodEntry]) -> Method:
    """Return the method that a `MethodSpec` describes; names are looked up in `registry`."""
    if isinstance(method, Method):
        return method
    if isinstance(method, type) and issubclass(method, Method):
        return method()
    settings = dict(method) if isinstance(method, Mapping) else {"name": method}
    name = settings.pop("name", None)
    if not isinstance(name, str) or name not in registry:
        raise ValueError(f"method must be one of {', '.join(registry)}, or a Method, not {name!r}")
    method_class = registry[name].load_class()
    assert issubclass(method_class, Method)
    setting_names = [item.name for item in fields(method_class) if item.init]
    if unknown_names := sorted(settings.keys() - setting_names):
        raise ValueError(
            f"method {name} has no setting {unknown_names[0]!r}; it has: {', '.join(setting_names) or 'none'}"
        )
    return method_class(**settings)
