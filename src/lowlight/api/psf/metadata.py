"""PSFs as Stacks: models that take their optics from an image, and the provenance of a PSF."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from inspect import Parameter, signature
from typing import Any, NamedTuple

import numpy as np

from lowlight.api.inputs import InputImage
from lowlight.api.psf import microscopes, models
from lowlight.api.psf.origin import PER_CHANNEL_PARAMETERS, PSF_OPERATION
from lowlight.api.psf.validation import MissingOptics
from lowlight.core.axes import infer_depth_axis
from lowlight.core.metadata import Metadata
from lowlight.core.provenance import create_record
from lowlight.core.registry import PSF_MODELS
from lowlight.core.slices import make_window
from lowlight.core.stack import ImageLike, Stack
from lowlight.core.types import Float32Array
from lowlight.core.validation import expand_per_channel

_IMMERSION_INDICES = {"air": 1.0, "water": 1.333, "silicone": 1.406, "glycerol": 1.47, "oil": 1.515}
# The model of each modality that is not itself the name of one. Any other has no model.
_MODALITY_MODELS = {"": "widefield", "tirf": "widefield", "multiphoton": "two_photon", "spim": "light_sheet"}
_MICROSCOPE_NAMES = tuple(name for name, (_, parameters) in PSF_MODELS.items() if "na" in parameters)
# The models whose out-of-focus light does not decrease with defocus.
_UNSECTIONED_NAMES = ("widefield", "spinning_disk")
# In planes. A thin stack also receives light from beyond its first and last planes.
_MIN_SPANNING_RADIUS, _MAX_SPANNING_DEPTH = 12, 257

type ModelParameter = float | Sequence[float | None]
"""A number, or a list with one entry per axis or per channel."""


class AxisStep(NamedTuple):
    """The calibrated distance between pixels along one axis."""

    length: float
    unit: str


def get_stack_step(stack: Stack | None, dim: int) -> AxisStep | None:
    """Return the step of dimension `dim`, or None. It takes an index, as `axes` may relabel a file's axes."""
    length = stack.step(stack.axes[dim]) if stack else None
    return AxisStep(length, stack.units[dim]) if stack and length else None


def get_image_steps(image: InputImage, axes: str) -> list[AxisStep | None]:
    """Return the step along each of `axes`; None for an axis that is absent or uncalibrated."""
    return [get_stack_step(image.stack, image.axes.index(a)) if a in image.axes else None for a in axes]


def resolve_image(image: ImageLike | InputImage, axes: str | None) -> InputImage:
    """Validate `image`, and relabel its unnamed axis as Z unless `axes` or an `InputImage` fixes the axes."""
    if isinstance(image, InputImage):
        return image
    input_image = InputImage.from_input(image, axes)
    if axes is not None:
        return input_image
    return replace(input_image, axes=infer_depth_axis(input_image.axes, input_image.pixels.shape))


def create_psf_stack(
    kernels: Sequence[Float32Array],
    steps: Sequence[AxisStep | None],
    settings: Mapping[str, object],
    notes: Sequence[str] = (),
) -> Stack:
    """Return a Stack of one PSF, or of one per channel padded about their centres to a common shape."""
    shape = np.max([kernel.shape for kernel in kernels], axis=0)
    data = np.zeros((len(kernels), *shape), np.float32)
    for padded, kernel in zip(data, kernels, strict=True):
        padded[make_window(shape // 2 - np.array(kernel.shape) // 2, kernel.shape)] = kernel
    scale, units = zip(*(step or AxisStep(1.0, "") for step in steps[-len(shape) :]), strict=True)
    axes = "ZYX"[-len(shape) :]
    metadata = Metadata(lowlight=create_record(PSF_OPERATION, settings))
    if notes:
        metadata["notes"] = list(notes)
    if len(kernels) == 1:
        return Stack(data[0], axes, scale, units, metadata)
    return Stack(data, "C" + axes, (1.0, *scale), ("", *units), metadata)


def optics_of(image: ImageLike | InputImage, axes: str | None = None) -> dict[str, Any]:
    """Return the parameters of the microscope models that an image's metadata and voxel size provide.

    Parameters
    ----------
    image : Stack or array
    axes : str, optional
        Overrides the image's axes. By default the last unnamed axis is ``Z``, if there is no other.

    Returns
    -------
    dict
        Lengths are in µm. Wavelengths and pinholes are lists with an entry per channel, None where the file
        has no value.
    """
    input_image = resolve_image(image, axes)
    file_optics = input_image.stack.metadata.get("optics", {}) if input_image.stack else {}
    parameter_names = {key for name in _MICROSCOPE_NAMES for key in PSF_MODELS[name][1]}
    optics = {name: value for name, value in file_optics.items() if name in parameter_names and value}
    if immersion_index := _IMMERSION_INDICES.get(str(file_optics.get("immersion")).lower()):
        optics.setdefault("immersion_index", immersion_index)
    for name, step in zip(("z_step", "pixel_size"), get_image_steps(input_image, "ZX"), strict=True):
        if step and step.unit in ("um", "") and (name == "pixel_size" or input_image.get_size("Z") > 1):
            optics[name] = step.length
    return optics


def get_model_name(image: ImageLike | InputImage) -> str:
    """Return the model for the modality in the metadata of `image`; "widefield" if it states none.

    Raises a ValueError for a modality that has no model, such as STED.
    """
    stack = resolve_image(image, None).stack
    modality = str((stack.metadata.get("optics", {}) if stack else {}).get("modality") or "")
    key = modality.lower().replace("-", "_").replace(" ", "_")
    name = _MODALITY_MODELS.get(key, key)
    if name not in _MICROSCOPE_NAMES:
        raise ValueError(
            f"the image's modality {modality!r} has no psf model; "
            f"pass a measured psf, or one of {', '.join(_MICROSCOPE_NAMES)}"
        )
    return name


def model(
    name: str,
    image: ImageLike | InputImage | None = None,
    axes: str | None = None,
    **parameters: ModelParameter | None,
) -> Stack:
    """Compute a model PSF by name, with the missing parameters taken from `image`.

    Parameters
    ----------
    name : str
        "widefield", "confocal", "spinning_disk", "two_photon", "light_sheet", "gaussian", "box", "moffat" or
        "airy"; or "auto", for the microscope that the metadata of `image` state.
    image : Stack or array, optional
        Its metadata provide the optics and voxel size. A microscope's PSF is a volume if this has ``Z``, and
        a widefield or spinning-disk PSF then spans its depth.
    axes : str, optional
        Overrides the image's axes. By default the last unnamed axis is ``Z``, if there is no other.
    **parameters
        Those of the function `name`; None is equivalent to omitting one. `emission`, `excitation` and
        `pinhole` may be lists with an entry per channel.

    Returns
    -------
    Stack
        With a ``C`` axis if the channels differ. It can be written to a file or passed to `deconvolve`.

    Raises
    ------
    MissingOptics
        A ValueError that names every missing parameter.
    """
    input_image = None if image is None else resolve_image(image, axes)
    if isinstance(name, str) and name == "auto" and input_image:
        name = get_model_name(input_image)
    if not isinstance(name, str) or name not in PSF_MODELS:
        raise ValueError(f"psf must be one of {', '.join(PSF_MODELS)}, an array or a Stack, not {name!r}")
    compute_psf, (_, parameter_names) = (
        getattr(microscopes if name in _MICROSCOPE_NAMES else models, name),
        PSF_MODELS[name],
    )
    valid_parameters = {key: item.default for key, item in signature(compute_psf).parameters.items()}
    if valid_parameters.pop("options", None):
        valid_parameters |= dict.fromkeys(microscopes.PupilOptions.__annotations__)
    arguments = {key: value for key, value in parameters.items() if value is not None}
    if unknown_names := sorted(arguments.keys() - valid_parameters.keys()):
        raise ValueError(
            f"a {name} psf has no parameter {unknown_names[0]}; it has {', '.join(valid_parameters)}"
        )
    optics = optics_of(input_image) if input_image else {}
    settings = {key: value for key, value in optics.items() if key in parameter_names}
    settings.update(arguments)

    required_names = {key for key, default in valid_parameters.items() if default is Parameter.empty}
    has_depth = "z_step" in settings or (input_image is not None and input_image.get_size("Z") > 1)
    if "z_step" in parameter_names and has_depth:
        required_names |= {"z_step", "immersion_index"}
    channel_settings = _split_by_channel(settings, input_image)
    _validate_required_parameters(channel_settings, [key for key in parameter_names if key in required_names])
    if all(item == channel_settings[0] for item in channel_settings[1:]):
        channel_settings = channel_settings[:1]

    steps = get_image_steps(input_image, "ZYX") if input_image else [None] * 3
    if "pixel_size" in parameter_names:
        if steps[1] and steps[2] and "pixel_size" not in arguments:
            # The model has square pixels, which `prepare` resamples if the image does not.
            steps[1] = steps[2]
        # The image's step takes precedence, or resampling would undo a `pixel_size` that corrects it.
        lengths = (settings.get("z_step"), settings["pixel_size"], settings["pixel_size"])
        model_steps = [AxisStep(float(length), "um") if length else None for length in lengths]
        steps = [image_step or model_step for image_step, model_step in zip(steps, model_steps, strict=True)]
    if name in _UNSECTIONED_NAMES and input_image and "z_step" in settings and "shape" not in settings:
        settings["shape"] = _compute_spanning_shape(input_image, channel_settings)
    kernels = [
        compute_psf(**{**item, "shape": settings["shape"]} if "shape" in settings else item)
        for item in channel_settings
    ]
    return create_psf_stack(kernels, steps, {"name": name, **settings})


def _compute_spanning_shape(image: InputImage, channel_settings: Sequence[Mapping[str, Any]]) -> list[int]:
    """Return the shape of a PSF that couples every plane of `image` to every other, for all channels."""
    radius = max(image.get_size("Z") - 1, _MIN_SPANNING_RADIUS)
    depth = min(2 * radius + 1, _MAX_SPANNING_DEPTH)
    widths = []
    for item in channel_settings:
        emission = microscopes.parse_wavelength(item["emission"], "emission")
        microscope = microscopes.create_microscope(
            item["na"], emission, item["pixel_size"], item["z_step"], item["immersion_index"], None, 0, {}
        )
        widths.append(microscope.compute_default_shape(emission, max_half_depth=radius * item["z_step"])[-1])
    return [depth, max(widths), max(widths)]


def _split_by_channel(settings: Mapping[str, object], image: InputImage | None) -> list[dict[str, object]]:
    """Return the settings of each channel, without those that are None."""
    lists = {
        key: np.ravel(np.array(settings[key], object)).tolist()
        for key in PER_CHANNEL_PARAMETERS
        if key in settings
    }
    channel_count = (
        image.get_size("C") * image.get_size("S") if image else max(map(len, lists.values()), default=1)
    )
    lists = {key: expand_per_channel(values, channel_count, key) for key, values in lists.items()}
    merged = [{**settings, **{key: values[n] for key, values in lists.items()}} for n in range(channel_count)]
    return [{key: value for key, value in item.items() if value is not None} for item in merged]


def _validate_required_parameters(
    channel_settings: Sequence[Mapping[str, object]], required_names: Sequence[str]
) -> None:
    """Raise `MissingOptics` for the first incomplete channel, which is named only if the channels differ."""
    missing_by_channel = [[key for key in required_names if key not in item] for item in channel_settings]
    for channel_index, missing_names in enumerate(missing_by_channel):
        if missing_names:
            is_common = all(names == missing_names for names in missing_by_channel)
            raise MissingOptics(missing_names, None if is_common else channel_index)
