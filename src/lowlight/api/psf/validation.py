"""Validation of the arguments of PSFs."""

import math
from collections.abc import Sequence

import numpy as np

from lowlight.core.registry import PSF_PARAMETERS
from lowlight.core.validation import validate_positive

type PsfShape = int | Sequence[int]
"""One size for Y and X, or a size for each of (Y, X) or (Z, Y, X)."""

MAX_VOXEL_COUNT = 2**26
"""A larger PSF results from a wrong unit, or is an image that was passed as the PSF."""
_MAX_SIDE_LENGTH = 2049


class MissingOptics(ValueError):
    """A model requires the parameters `names`, for one `channel`, or for every channel if that is None."""

    def __init__(self, names: Sequence[str], channel: int | None = None):
        super().__init__(tuple(names), channel)
        self.names, self.channel = tuple(names), channel

    def __str__(self) -> str:
        parameters = [
            f"{name} ({', '.join(filter(None, PSF_PARAMETERS[name][::-1]))})" for name in self.names
        ]
        channel_text = "" if self.channel is None else f" of channel {self.channel}"
        pronoun = "them" if len(parameters) > 1 else "it"
        return f"the psf{channel_text} needs {', '.join(parameters)}; pass {pronoun} by keyword"


def expand_per_axis(
    value: float | Sequence[float], name: str, valid_lengths: Sequence[int] = (2, 3)
) -> list[float]:
    """Return one positive number per axis; a single number applies to Y and X."""
    values = [validate_positive(item, name) for item in np.ravel(value).tolist()]
    values = values * 2 if len(values) == 1 else values
    if len(values) not in valid_lengths:
        lengths_text = " or ".join(map(str, valid_lengths))
        raise ValueError(f"{name} must be one number, or one for each of {lengths_text} axes, not {value!r}")
    return values


def resolve_shape(
    shape: PsfShape | None, default_shape: Sequence[int], name: str = "shape"
) -> tuple[int, ...]:
    """Return `default_shape` with its last axes replaced by `shape`, after validating the sizes."""
    sizes: list[float] = list(default_shape)
    if shape is not None:
        requested_sizes = expand_per_axis(shape, name, sorted({2, len(default_shape)}))
        sizes[-len(requested_sizes) :] = requested_sizes
    if any(size != int(size) for size in sizes):
        raise ValueError(f"{name} must be whole numbers of pixels, not {shape!r}")
    validate_psf_size(sizes)
    return tuple(map(int, sizes))


def validate_psf_size(sizes: Sequence[float]) -> None:
    """Raise a ValueError if a PSF with these `sizes`, in pixels, is too large to compute."""
    if math.prod(sizes) > MAX_VOXEL_COUNT or max(sizes) > _MAX_SIDE_LENGTH:
        raise ValueError(
            f"a psf of {' x '.join(f'{size:.0f}' for size in sizes)} pixels is too large; "
            "check the units of its parameters, or pass a smaller shape"
        )


def validate_airy_radius(airy_radius: float, hint: str) -> None:
    if not 0.1 <= airy_radius <= 200:
        raise ValueError(f"the psf's first dark ring would have a radius of {airy_radius:.3g} pixels; {hint}")
