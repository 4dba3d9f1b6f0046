"""A user's denoiser of unit Gaussian noise, as a method."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from lowlight.core.progress import ExecutionContext
from lowlight.core.types import Float32Array
from lowlight.core.validation import validate_count
from lowlight.denoising.variance_stabilisation import denoise_with_anscombe
from lowlight.restoration import Method, Tile, TileRequirements


@dataclass(frozen=True)
class CallableDenoiser(Method):
    """Applies `function` between the Anscombe transform and its exact unbiased inverse.

    Parameters
    ----------
    function : callable
        Receives a float32 plane, or a volume if the image has Z or T, with Gaussian noise of sigma 1, and
        returns it denoised. It may be called from several threads.
    halo, depth_halo : int
        The radius of the function's receptive field within a plane and across planes, in pixels; 0 or more.
    """

    name: ClassVar[str] = "custom"
    function: Callable[[Float32Array], ArrayLike]
    halo: int = 32
    depth_halo: int = 8

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(f"the function of method must be callable, not {self.function!r}")
        for name in ("halo", "depth_halo"):
            object.__setattr__(self, name, validate_count(getattr(self, name), name, minimum=0))

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """Create the denoiser from a user's or a recorded dict.

        Parameters
        ----------
        settings : mapping
            Has the key "function", and optionally "halo", "depth_halo" and "name". The name is ignored.
        """
        setting_names = [item.name for item in fields(cls)]
        if unknown_names := sorted(settings.keys() - {"name", *setting_names}, key=str):
            raise ValueError(
                f"a callable method has no setting {unknown_names[0]!r}; it has: {', '.join(setting_names)}"
            )
        return cls(**{name: settings[name] for name in setting_names if name in settings})

    def get_requirements(self, is_volume: bool) -> TileRequirements:
        return TileRequirements(
            (self.depth_halo if is_volume else 0, self.halo, self.halo), bytes_per_voxel=48
        )

    def restore_tile(self, tile: Tile, context: ExecutionContext) -> Float32Array:
        def call_function(block: Float32Array) -> Float32Array:
            argument = block if len(block) > 1 else block[0]
            result = np.asarray(self.function(argument), np.float32)
            if result.shape != argument.shape:
                raise ValueError(f"method must return its tile's shape {argument.shape}, not {result.shape}")
            return result.reshape(block.shape)

        return denoise_with_anscombe(tile, call_function)
