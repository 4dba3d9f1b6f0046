"""The options that specify a PSF, and the creation of PSFs from them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from lowlight.cli.console import Console
from lowlight.cli.parsing import declare_option, format_flag, parse_numbers
from lowlight.cli.summaries import format_shape, format_value, join_channel_lines, print_axes
from lowlight.core.axes import infer_depth_axis
from lowlight.core.registry import PSF_MODELS, PSF_PARAMETERS
lazy from lowlight.api.batch_options import EAGER_PIXEL_LIMIT, get_explicit_axes, relabel_axes
lazy from lowlight.api.deconvolve import DeconvolutionPlan
lazy from lowlight.api.psf import MissingOptics, from_beads, from_stars
lazy from lowlight.api.psf import model as create_model_psf
lazy from lowlight.api.psf.estimation_messages import describe_width
lazy from lowlight.api.psf.estimation_request import requires_volume, split_psf_list
lazy from lowlight.core.stack import Stack
lazy from lowlight.formats import get_image_suffix, read
lazy from lowlight.formats.acquisition import IMMERSION_INDICES

MEASURED_PSF_KINDS = ("beads", "stars")
AUTOMATIC_PSF = "auto"

_MICROSCOPE_MODELS = [name for name, (_, parameter_names) in PSF_MODELS.items() if "na" in parameter_names]
# The unit and meaning of each option. Every microscope has the aberrations.
_PARAMETERS = PSF_PARAMETERS | {
    "spherical_aberration": ("µm RMS", "spherical aberration"),
    "astigmatism": ("µm RMS", "the two Zernike terms of astigmatism"),
    "defocus": ("µm", "distance of the central plane from the focus"),
}
# The second flag of each refractive index, which may also be given as the name of a medium.
_MEDIUM_FLAGS = {"immersion_index": "--immersion", "sample_index": "--mounting-medium"}
_MEDIUM_NAMES = "air, water, silicone, glycerol or oil"
_PSF_NAMES = (AUTOMATIC_PSF, *PSF_MODELS, "stars")
_FITTED_ORIGINS = {"point_sources": "fitted to the point sources", "scene": "fitted to the scene"}

type ModelParameters = Mapping[str, float | list[float]]


def _describe_parameter(name: str) -> str:
    unit, description = _PARAMETERS[name]
    return f"{description}, in {unit}" if unit else description


def _find_models_with_parameter(name: str) -> list[str]:
    models = [model for model, (_, parameter_names) in PSF_MODELS.items() if name in parameter_names]
    return models or _MICROSCOPE_MODELS


def _declare_parameter_field(name: str) -> tuple[str, object, object]:
    models = _find_models_with_parameter(name)
    help_text = (
        f"{'microscopes' if models == _MICROSCOPE_MODELS else ', '.join(models)}: {_describe_parameter(name)}"
    )
    flags, metavar = [format_flag(name)], "NUMBER"
    if name in _MEDIUM_FLAGS:
        flags, metavar = [*flags, _MEDIUM_FLAGS[name]], "NUMBER|NAME"
        help_text = f"{help_text.partition(': air')[0]}, or one of {_MEDIUM_NAMES}"
    option = declare_option(f"{help_text}.", metavar, *flags, group="PSF models")
    return name, Annotated[str | None, option], field(default=None)


def _parse_parameter(name: str, text: str) -> list[float]:
    if name not in _MEDIUM_FLAGS or not text.strip().isalpha():
        return parse_numbers(text, name)
    if (index := IMMERSION_INDICES.get(text.strip().lower())) is None:
        raise ValueError(f"{_MEDIUM_FLAGS[name]} must be a refractive index, {_MEDIUM_NAMES}, not {text!r}")
    return [index]


if TYPE_CHECKING:

    class PsfModelOptions:
        """One option per model parameter. Values are text, because they may list one per axis or channel."""

else:
    PsfModelOptions = make_dataclass(
        "PsfModelOptions", map(_declare_parameter_field, _PARAMETERS), frozen=True
    )


def parse_model_parameters(options: PsfModelOptions, psf_names: Collection[str]) -> ModelParameters:
    """Parse the `options` that are set. Each must be a parameter of a model in `psf_names`."""
    parameters = {
        name: _parse_parameter(name, text) for name, text in vars(options).items() if text is not None
    }
    for name in parameters:
        model_names = _find_models_with_parameter(name)
        is_optics = AUTOMATIC_PSF in psf_names and model_names[0] in _MICROSCOPE_MODELS
        if not is_optics and set(model_names).isdisjoint(psf_names):
            raise ValueError(
                f"{format_flag(name)} requires a {' or '.join(model_names)} PSF; omit it, or use that model"
            )
    return {name: values if len(values) > 1 else values[0] for name, values in parameters.items()}


def create_psf(
    kind: str,
    image: Stack | None,
    parameters: ModelParameters,
    shape: Sequence[int] | None = None,
    bead_diameter: float | None = None,
) -> Stack:
    """Evaluate the model `kind` with the optics of `image`, or measure a PSF from its beads or stars."""
    axes = get_explicit_axes(image) if image else None
    if image and kind in MEASURED_PSF_KINDS:
        return (
            from_beads(image, axes, shape, bead_diameter=bead_diameter)
            if kind == "beads"
            else from_stars(image, axes, shape)
        )
    try:
        return create_model_psf(kind, image, axes, shape=shape, **parameters)
    except MissingOptics as error:
        missing_flags = "; ".join(
            f"{format_flag(name)} ({_describe_parameter(name)})" for name in error.names
        )
        channel_text = "" if error.channel is None else f" of channel {error.channel}"
        name = "microscope's" if kind == AUTOMATIC_PSF else kind
        raise ValueError(f"the {name} PSF{channel_text} requires {missing_flags}") from None


BeadDiameterOption = Annotated[
    float | None,
    declare_option("The beads' diameter in µm, which is removed from their PSF.", "NUMBER", group="PSF"),
]


@dataclass(frozen=True)
class PsfOptions:
    psf: Annotated[
        list[str] | None,
        declare_option(
            f"A file; a model ({', '.join(PSF_MODELS)}); stars, to average the input's stars; or auto, the "
            "default of deconvolve. Repeat it for each channel.",
            "FILE|NAME",
            "--psf",
            group="PSF",
        ),
    ] = None
    beads: Annotated[
        str | None, declare_option("Measure the PSF from this image of beads.", "FILE", group="PSF")
    ] = None
    bead_diameter: BeadDiameterOption = None

    @property
    def names(self) -> list[str]:
        """The values of ``--psf``, or else that of ``--beads``."""
        return self.psf or ([self.beads] if self.beads else [])

    @property
    def input_paths(self) -> list[str]:
        return [name for name in self.names if name and name not in _PSF_NAMES]


class PsfProvider:
    """Supplies the PSFs for each input of a batch. PSF and bead files are read once, on construction."""

    def __init__(
        self, options: PsfOptions, model_options: PsfModelOptions, is_automatic_by_default: bool = False
    ):
        if options.psf and options.beads:
            raise ValueError("--psf and --beads are mutually exclusive")
        if options.bead_diameter is not None and not options.beads:
            raise ValueError("--bead-diameter requires --beads")
        self._options, self._can_fit = options, is_automatic_by_default
        self._names = options.names or [AUTOMATIC_PSF] * is_automatic_by_default
        self._model_parameters = parse_model_parameters(model_options, self._names)
        try:
            self._file_psfs = {path: read(path, load=EAGER_PIXEL_LIMIT) for path in options.input_paths}
        except FileNotFoundError as error:
            if options.beads or all(map(get_image_suffix, options.input_paths)):
                raise
            raise ValueError(f"{error}, and is not one of {', '.join(_PSF_NAMES)}") from None
        if options.beads:
            beads = self._file_psfs[options.beads]
            self._file_psfs[options.beads] = create_psf("beads", beads, {}, None, options.bead_diameter)

    def resolve_psfs(self, console: Console, image: Stack) -> tuple[Stack, list[Stack | str]]:
        """Return `image`, with Z inferred if a PSF is 3-D, and its PSFs: none, one, or one per channel."""
        psfs = [self._resolve_psf(name, image) for name in self._names]
        for name, psf in zip(self._names, psfs, strict=True):
            if name in ("stars", self._options.beads) and isinstance(psf, Stack):
                console.print_warnings(*psf.metadata.get("notes", ()))
        if psfs and any(map(requires_volume, split_psf_list(psfs))) and not get_explicit_axes(image):
            axes = infer_depth_axis(image.axes, image.data.shape)
            if axes != image.axes:
                image = relabel_axes(image, axes, "the 3-D PSF")
                print_axes(console, image)
        return image, psfs

    def print_psfs(self, console: Console, plan: DeconvolutionPlan) -> None:
        """Print the origin, parameters and width of each channel's PSF, and add them to the JSON result."""
        records, lines = plan.settings["refine_psf"], []
        for index, (record, kernel, psf_field) in enumerate(
            zip(records, plan.psfs, plan.psf_fields, strict=True)
        ):
            kernel = kernel[0] if len(kernel) == 1 else kernel
            name = self._names[index * len(self._names) // len(records)]
            origin = f"the beads in {name}" if self._options.beads else _describe_origin(name, record)
            refinement = (
                ", refined" if record["origin"] not in _FITTED_ORIGINS and "stretch" in record else ""
            )
            width = describe_width(psf_field or kernel)
            lines.append(f"{origin}{refinement}; FWHM {width}, kernel shape {format_shape(kernel.shape)}")
        console.update_result(psf=records)
        console.print_field("psf", join_channel_lines(lines))

    def _resolve_psf(self, name: str, image: Stack) -> Stack | str:
        """Optics that are given with "auto" complete those of the file, for the model of its modality."""
        if name == AUTOMATIC_PSF and self._can_fit and not self._model_parameters:
            return name
        return self._file_psfs.get(name) or create_psf(name, image, self._model_parameters)


def describe_model(parameters: Mapping[str, Any]) -> str:
    """Return the name and parameters of a model PSF, with their units."""
    labels = {"na": "NA", "fwhm": "FWHM", "z_step": "Z step"}
    parts = [
        f"{labels.get(name, name.replace('_', ' '))} {format_value(parameters[name])} {unit}".rstrip()
        for name, (unit, _) in _PARAMETERS.items()
        if parameters.get(name)
    ]
    # A wavelength of 100 or more is in nm.
    text = re.sub(r"((?:emission|excitation) \d{3}[\d./]*) µm", r"\1 nm", ", ".join(parts))
    return f"{parameters['name'].replace('_', '-')} model ({text})"


def _describe_origin(name: str, record: Mapping[str, Any]) -> str:
    origin, parameters = record["origin"], record["parameters"]
    if origin in _FITTED_ORIGINS:
        return _FITTED_ORIGINS[origin]
    if name not in (AUTOMATIC_PSF, *PSF_MODELS):
        return "the average of the stars" if name == "stars" else name
    return describe_model(parameters) + (" from the file's optics" if origin == "metadata" else "")
