"""Validation of the arguments that `denoise` and `deconvolve` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np

from lowlight.api.defects import DefectSpec, parse_defect_spec
from lowlight.api.inputs import InputImage, resolve_noise_models
from lowlight.api.mosaic import ColourFilter, find_colour_filter
from lowlight.backends import validate_device
from lowlight.core.progress import ProgressCallback, ignore_progress
from lowlight.core.stack import ImageLike
from lowlight.core.types import ArraySource
from lowlight.core.validation import expand_per_channel, parse_memory_budget, validate_positive
from lowlight.noise.model import NoiseModel

# In pixels. The halo grows with the radius; a wider aperture's sum is kept without `keep_flux`.
MAX_FLUX_RADIUS = 100


class SharedKeywords(TypedDict, total=False):
    """The keyword-only parameters of both `denoise` and `deconvolve`, for their overloads."""

    mask: ImageLike | None
    variance: ImageLike | None
    correct_defects: DefectSpec
    fill_missing: bool | Literal["auto"]
    mosaic: bool | str
    device: str
    memory: int | str | None
    chunks: int | Sequence[int] | None
    progress: ProgressCallback | None


@dataclass(frozen=True, eq=False)
class Request:
    """The validated arguments that both operations have."""

    image: InputImage
    """The image as the user gave it."""
    channels: InputImage
    """The image that is restored: `image`, or the lattices of a colour mosaic."""
    colour_filter: ColourFilter | None
    models: Sequence[NoiseModel | None] | None
    """One per channel of `channels`, if the user gave them."""
    variance: ArraySource | None
    background: ArraySource | None
    strength: float
    flux_radius: float | None
    """`keep_flux`, in pixels of `channels`."""
    correct_defects: object
    fill_missing: bool | Literal["auto"]
    device: str
    memory: int | None
    chunks: object
    progress: ProgressCallback
    settings: Mapping[str, object]
    """The entries of the record that are already known."""
    auxiliary_arrays: tuple[object, ...]
    """`mask`, `variance` and `background` as they were given."""

    @classmethod
    def from_arguments(
        cls,
        image: InputImage,
        *,
        noise: object = None,
        strength: object = 1,
        keep_flux: object = None,
        mask: object = None,
        variance: object = None,
        correct_defects: object = "auto",
        fill_missing: object = False,
        mosaic: object = "auto",
        device: object = "auto",
        memory: object = None,
        chunks: object = None,
        progress: ProgressCallback | None = None,
        background: object = None,
    ) -> Request:
        """Validate the arguments, which are those of `denoise` and `deconvolve`."""
        strength, budget = (
            validate_positive(strength, "strength", allow_zero=True),
            parse_memory_budget(memory),
        )
        radius = None if keep_flux is None else validate_positive(keep_flux, "keep_flux")
        if radius is not None and radius > MAX_FLUX_RADIUS:
            raise ValueError(
                f"keep_flux must be a radius of at most {MAX_FLUX_RADIUS} pixels, not {keep_flux}"
            )
        is_automatic = isinstance(fill_missing, str) and fill_missing == "auto"
        if not is_automatic and not isinstance(fill_missing, bool | np.bool_):
            raise ValueError(f"fill_missing must be True, False or 'auto', not {fill_missing!r}")
        fill_mode: bool | Literal["auto"] = "auto" if is_automatic else bool(fill_missing)
        if noise is not None and variance is not None:
            raise ValueError("give noise or variance, not both: variance replaces the noise model")
        if noise is None and variance is None and image.container:
            variance = image.container.get_variance()
        image = image.with_mask(mask)
        variance_source = image.broadcast_auxiliary_array(variance, "variance", unit_power=2)
        background_source = image.broadcast_auxiliary_array(background, "background", unit_power=1)

        colour_filter, channels = find_colour_filter(image, mosaic), image
        settings = {
            "axes": image.axes,
            "strength": strength,
            "keep_flux": radius,
            "fill_missing": fill_mode,
            "mosaic": colour_filter is not None and (colour_filter.pattern or True),
        }
        if colour_filter:
            channels = colour_filter.split_image(image)
            variance_source, background_source = map(
                colour_filter.split_source, (variance_source, background_source)
            )
            radius = radius and radius / colour_filter.mosaic.period
        parse_defect_spec(correct_defects, channels.channel_count)
        models = None if noise is None else _resolve_models(noise, image, channels, colour_filter)
        return cls(
            image, channels, colour_filter, models, variance_source, background_source, strength, radius,
            correct_defects if strength else False, fill_mode, validate_device(device), budget, chunks,
            progress or ignore_progress, settings, (mask, variance, background),
        )  # fmt: skip

    def expand_per_channel(self, value: object, name: str) -> list[Any]:
        """Return the argument `name` with one entry per channel of `channels`."""
        if self.colour_filter:
            return self.colour_filter.expand_per_lattice(value, self.image.channel_count, name)
        return expand_per_channel(value, self.image.channel_count, name)


def _resolve_models(
    noise: object, image: InputImage, channels: InputImage, colour_filter: ColourFilter | None
) -> list[NoiseModel | None]:
    """Return the given model of each channel of `channels`; one may serve all lattices."""
    noise = getattr(noise, "models", noise)
    if colour_filter is None or (isinstance(noise, list | tuple) and len(noise) == channels.channel_count):
        return resolve_noise_models(noise, channels.create_dataset().layout)
    models = resolve_noise_models(noise, image.create_dataset().layout)
    return [part for model in models for part in colour_filter.mosaic.split_noise_model(model)]
