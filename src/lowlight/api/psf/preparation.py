"""Conversion of a `psf` argument to the kernel that deconvolution or simulation uses."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lowlight.api.inputs import InputImage, get_pixels
from lowlight.api.psf.metadata import AxisStep, get_image_steps, get_stack_step, model
from lowlight.api.psf.origin import get_psf_settings, is_model_description
from lowlight.api.psf.sampling_check import check_voxel_size
from lowlight.api.psf.validation import MAX_VOXEL_COUNT, expand_per_axis, validate_psf_size
from lowlight.core.axes import CHANNEL_AXES
from lowlight.core.registry import PSF_MODELS
from lowlight.core.stack import ImageLike, Stack
from lowlight.core.types import Float32Array, Float64Array
from lowlight.optics.profiles import normalise_psf
lazy from lowlight.optics.preprocessing import crop_zero_margins, resample_psf
lazy from lowlight.optics.recorded_psf import (
    centre_fft_order,
    check_psf_background,
    check_psf_width,
    clean_recorded_psf,
    select_psf_centre,
)

type PsfLike = ImageLike | str | Mapping[str, Any]
"""An array, a Stack, the name of a model, or the recorded name and parameters of one."""

# Pixel sizes within this relative difference are treated as equal, because file headers round them.
_PIXEL_SIZE_TOLERANCE = 0.01
_MAX_RESAMPLING_FACTOR = 32
# The sample of the image whose point sources are compared with the PSF.
_WIDTH_CHECK_SAMPLE_SHAPE = (1, 512, 512)


def is_volume(psf: PsfLike | Sequence[PsfLike]) -> bool:
    """Return whether `psf`, or any PSF in a list, is 3-D. It is False for a model's name."""
    if is_model_description(psf):
        return "z_step" in psf or np.size(psf.get("sigma", psf.get("size", 1))) == 3
    if isinstance(psf, list | tuple) and any(
        hasattr(item, "shape") or isinstance(item, Stack | Mapping) for item in psf
    ):
        return any(is_volume(item) for item in psf)
    return not isinstance(psf, str) and len(_get_spatial_dims(psf, get_pixels(psf, "psf").shape)) > 2


def requires_depth(psf: PsfLike) -> bool:
    """Return whether `psf` makes an image's unnamed axis Z: it is 3-D, or names a microscope model."""
    if isinstance(psf, str):
        return psf in PSF_MODELS and "z_step" in PSF_MODELS[psf][1]
    return is_volume(psf)


def prepare(
    psf: PsfLike,
    image: ImageLike | InputImage,
    oversampling: float | Sequence[float] = 1,
    channel: int = 0,
    *,
    check_width: bool = True,
) -> tuple[Float32Array, list[str]]:
    """Compute the kernel that `deconvolve` uses for one channel of an image.

    An array is treated as exact, and is only normalised. A Stack is treated as a recording: its background
    and noise are removed, it is centred if it is a bead, and it is resampled to the image's pixels.

    Parameters
    ----------
    psf : array, Stack, str or dict
        The name of a microscope model takes its optics from the image's metadata. A dict is a recorded model.
    image : Stack or array
        With a 3-D PSF or a name, its last unnamed axis is ``Z``, if there is no other.
    oversampling : float or sequence of float
        PSF pixels per image pixel, for Y and X or for each axis. It overrides the files' pixel sizes.
    channel : int
        The index of the image's channel.
    check_width : bool
        Whether to compare a 2-D PSF with the point sources of a sample of the image.

    Returns
    -------
    kernel : ndarray
        float32, YX or ZYX, on the image's pixel grid, with unit sum.
    notes : list of str
        A message for each change to the PSF, and for each likely mistake.
    """
    if psf is None:
        raise ValueError("psf is missing; pass an array, a Stack, or a model from lowlight.psf")
    if not isinstance(image, InputImage):
        image = InputImage.from_input(image, infer_depth=requires_depth(psf))
    if isinstance(psf, str) and psf in PSF_MODELS:
        psf = model(psf, image)
    elif is_model_description(psf):
        psf = model(**psf).data
    settings = get_psf_settings(psf)
    stack = psf if isinstance(psf, Stack) else None
    values, psf_steps = _extract_channel(psf, image, channel)
    ndim = values.ndim
    factors = [1.0, *expand_per_axis(oversampling, "psf_oversampling", sorted({2, ndim}))][-ndim:]
    notes: list[str] = []
    centre: list[float] | None = None

    if settings is None:
        values = centre_fft_order(values, notes)
    if settings is not None:
        check_voxel_size(settings, channel, factors, notes)
    elif stack is None and values.min() < 0:  # negative values show that the array is a recording
        values = clean_recorded_psf(values, notes, is_bead=False)
    elif stack is None:
        check_psf_background(values, notes)
    else:
        has_sky_units = any(
            step and step.unit == "arcsec" for step in (*psf_steps, *get_image_steps(image, "YX"))
        )
        is_bead = ndim == 3 or not (has_sky_units or "fits_header" in stack.metadata)
        values = clean_recorded_psf(values, notes, is_bead=is_bead)
        centre = select_psf_centre(values, notes, is_bead=is_bead, is_recorded=bool(notes))
    centre = centre or [float(size // 2) for size in values.shape]
    if stack and all(factor == 1 for factor in factors):
        factors = _compute_resampling_factors(psf_steps, get_image_steps(image, "ZYX"[-ndim:]), notes)
    if any(factor != 1 for factor in factors) or centre != [size // 2 for size in values.shape]:
        values = _resample_to_image(values, factors, centre, notes)

    kernel = normalise_psf(values)
    if ndim == 2 and image.get_size("Z") > 1:
        notes.append("The PSF is a plane, so each plane along Z is deconvolved independently.")
    elif ndim == 2 and check_width:
        (block,) = image.create_dataset().read_samples(channel, _WIDTH_CHECK_SAMPLE_SHAPE, 1)
        check_psf_width(kernel, block[0], notes)
    return kernel, notes


def normalise_exact_psf(psf: ImageLike | None) -> Float64Array | None:
    """Validate a YX or ZYX `psf`, and return it as (depth, rows, columns) with unit sum; None for None."""
    if psf is None:
        return None
    kernel = np.asarray(get_pixels(psf, "psf"), float)
    if kernel.ndim not in (2, 3):
        raise ValueError(f"psf must be a plane or a volume, not of shape {kernel.shape}")
    if not np.isfinite(kernel).all() or kernel.sum() <= 0:
        raise ValueError("psf must be finite and have a positive sum")
    return np.asarray(kernel.reshape(-1, *kernel.shape[-2:]) / kernel.sum())


def _get_spatial_dims(psf: object, shape: tuple[int, ...]) -> list[int]:
    """Return the spatial dimensions of `psf`, ending with Y and X."""
    if not isinstance(psf, Stack):
        return [dim for dim, size in enumerate(shape) if size > 1 or dim >= len(shape) - 2]
    depth_dims = [n for n, axis in enumerate(psf.axes) if axis not in "YX" + CHANNEL_AXES and shape[n] > 1]
    return [*depth_dims, psf.axes.index("Y"), psf.axes.index("X")]


def _validate_spatial_shape(shape: tuple[int, ...], spatial_dims: Sequence[int], image: InputImage) -> None:
    if len(spatial_dims) not in (2, 3):
        raise ValueError(f"psf has shape {shape}, but must be a plane (YX) or a volume (ZYX)")
    if len(spatial_dims) == 3 and image.get_size("Z") == 1:
        if len(image.axes) > 2 and "Z" not in image.axes:
            raise ValueError(
                f"psf has 3 dimensions but the image's axes {image.axes} have no Z; "
                "label its depth Z in axes, or pass one plane of psf"
            )
        raise ValueError("psf has 3 dimensions but image has 2; pass one plane of psf")
    if math.prod(shape[dim] for dim in spatial_dims) > MAX_VOXEL_COUNT:
        raise ValueError(f"psf has shape {shape}, which is too large; crop it about its centre")


def _extract_channel(
    psf: PsfLike, image: InputImage, channel_index: int
) -> tuple[Float64Array, list[AxisStep | None]]:
    """Validate `psf`, and return one channel as YX or ZYX with a maximum of 1, and the step of each axis."""
    pixels = get_pixels(psf, "psf")
    spatial_dims = _get_spatial_dims(psf, pixels.shape)
    _validate_spatial_shape(pixels.shape, spatial_dims, image)
    channel_dims = [dim for dim in range(pixels.ndim) if dim not in spatial_dims]
    channel_shape = [pixels.shape[dim] for dim in channel_dims]
    channel_count, expected_count = math.prod(channel_shape), image.get_size("C") * image.get_size("S")
    index = np.unravel_index(channel_index if channel_count == expected_count else 0, channel_shape)
    channels = pixels.transpose(*channel_dims, *spatial_dims)
    values = np.ma.filled(np.ma.asarray(np.asanyarray(channels[index]), float), np.nan)
    # Identical channels are accepted: they are a greyscale image that was saved as RGB.
    if channel_count not in (1, expected_count) and not (np.asarray(channels) == values).all():
        raise ValueError(
            f"psf has {channel_count} channels but image has {expected_count}; pass one, or one per channel"
        )
    if invalid_count := np.count_nonzero(~np.isfinite(values)):
        raise ValueError(
            f"psf has {invalid_count} NaN or infinite values; replace them, with 0 if far from its centre"
        )
    if values.max() <= 0:
        raise ValueError("psf is empty: it has no positive value")
    stack = psf if isinstance(psf, Stack) else None
    return values / values.max(), [get_stack_step(stack, dim) for dim in spatial_dims]


def _compute_resampling_factors(
    psf_steps: Sequence[AxisStep | None], image_steps: Sequence[AxisStep | None], notes: list[str]
) -> list[float]:
    """Return the PSF pixels per image pixel along each axis; 1 where either is uncalibrated."""
    factors = []
    for axis, psf_step, image_step in zip("ZYX"[-len(psf_steps) :], psf_steps, image_steps, strict=True):
        factor = 1.0
        if psf_step and image_step:
            if len({psf_step.unit, image_step.unit} - {""}) > 1:
                notes.append(
                    f"Along {axis} the PSF is in {psf_step.unit} and the image in {image_step.unit}: "
                    "not resampled."
                )
            else:
                factor = image_step.length / psf_step.length
        factors.append(1.0 if abs(factor - 1) <= _PIXEL_SIZE_TOLERANCE else factor)
    return factors


def _resample_to_image(
    psf: Float64Array, factors: Sequence[float], centre: Sequence[float], notes: list[str]
) -> Float64Array:
    factors_text = " x ".join(f"{factor:.4g}" for factor in factors)
    if not all(1 / _MAX_RESAMPLING_FACTOR <= factor <= _MAX_RESAMPLING_FACTOR for factor in factors):
        raise ValueError(
            f"an image pixel would span {factors_text} pixels of psf; "
            "check the pixel sizes and psf_oversampling"
        )
    validate_psf_size([math.ceil(size / factor) for size, factor in zip(psf.shape, factors, strict=True)])
    if any(factor != 1 for factor in factors):
        notes.append(
            f"The PSF was resampled to the image's pixels, each of which spans {factors_text} PSF pixels."
        )
    return crop_zero_margins(resample_psf(psf, factors, centre))
