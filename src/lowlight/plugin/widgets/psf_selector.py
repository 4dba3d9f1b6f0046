"""The fields that select a PSF, with a microscope's optics in a microscopist's terms."""

from collections.abc import Mapping, Sequence
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer

from lowlight.api.psf import optics_of
from lowlight.api.psf.metadata import get_model_name
from lowlight.core.registry import PSF_MODELS, PSF_PARAMETERS
from lowlight.plugin.layers import is_psf_layer, is_restoration_output
from lowlight.plugin.requests import DeferredCall, Placeholder
from lowlight.plugin.snapshot import LayerSnapshot
from lowlight.plugin.widgets.fields import ChoiceField, FileField, LayerField, NumberField, drop_none
from lowlight.plugin.widgets.forms import Form

_SOURCE_AUTOMATIC = "Automatic"
_SOURCE_NONE = "None"
_SOURCE_LAYER = "From a layer"
_SOURCE_FILE = "From a file"
_SOURCE_BEADS = "Beads in a layer"
_SOURCE_STARS = "Stars in a layer"
_LABEL_BY_MODEL = {name: name.replace("_", " ").capitalize() for name in PSF_MODELS} | {
    "two_photon": "Two-photon"
}
_MODEL_BY_LABEL = {label: name for name, label in _LABEL_BY_MODEL.items()}
_SOURCE_TOOLTIPS = {
    **{_LABEL_BY_MODEL[name]: summary for name, (summary, names) in PSF_MODELS.items() if "na" in names},
    _SOURCE_LAYER: "A layer that contains one PSF.",
    _SOURCE_FILE: "An image file that contains one PSF.",
    _SOURCE_BEADS: "The average of the isolated beads in a layer.",
    _SOURCE_STARS: "The average of the isolated stars in a layer, which may be the image itself.",
    **{_LABEL_BY_MODEL[name]: summary for name, (summary, names) in PSF_MODELS.items() if "na" not in names},
}
_AUTOMATIC_TOOLTIP = "The optics that the file states, else a fit to the point sources, else to the scene."

_PARAMETER_LABELS = {
    "na": "NA",
    "fwhm": "FWHM (pixels)",
    "emission": "Emission (nm)",
    "excitation": "Excitation (nm)",
    "immersion_index": "Immersion",
    "sample_index": "Mounting medium",
    "depth": "Depth (µm)",
    "pinhole": "Pinhole (AU)",
    "pinhole_spacing": "Pinhole pitch (×)",
    "sheet_thickness": "Sheet FWHM (µm)",
}
_WAVELENGTH_PARAMETERS = ("emission", "excitation")
_OPTIONAL_PARAMETERS = ("beta", "obscuration", "sample_index", "depth", "pinhole", "pinhole_spacing")
# PSF parameters that accept one value per axis or per channel.
_LIST_PARAMETERS = ("sigma", "size", "emission", "excitation", "pinhole")
# Nominal refractive indices. That of a curing mountant is after curing.
_MEDIA = {
    "immersion_index": {"Oil": 1.515, "Water": 1.333, "Glycerol": 1.47, "Silicone": 1.406, "Air": 1.0},
    "sample_index": {
        "Water or buffer": 1.333,
        "Live cells or tissue": 1.38,
        "50 % glycerol": 1.4,
        "Vectashield, 80 % glycerol": 1.45,
        "ProLong Gold or Diamond": 1.47,
        "ProLong Glass, resin": 1.52,
    },
}
_MEDIUM_FROM_FILE, _MEDIUM_OTHER = "From the file", "Other"
_MEDIUM_TOLERANCE = 0.006


def format_parameter_label(parameter: str) -> str:
    """Return the label of a PSF model's parameter, with its unit."""
    unit, name = PSF_PARAMETERS[parameter][0], parameter.replace("_", " ").capitalize()
    return _PARAMETER_LABELS.get(parameter, f"{name} ({unit})" if unit else name)


def _format_medium(parameter: str, index: float) -> str:
    names = (name for name, value in _MEDIA[parameter].items() if abs(value - index) < _MEDIUM_TOLERANCE)
    return next(names, f"index {index:.4g}").lower()


def _format_values(parameter: str, entry: float | list[float | None] | None) -> str:
    factor = 1000 if parameter in _WAVELENGTH_PARAMETERS else 1
    values = entry if isinstance(entry, list) else [entry]
    return " ".join(f"{factor * value:.4g}" for value in values if value is not None)


class PsfSelector:
    """The fields for a PSF. With `is_optional` the default is no PSF, and otherwise an automatic one."""

    def __init__(self, viewer: ViewerModel, form: Form, is_optional: bool = False) -> None:
        default = {_SOURCE_NONE: "No blur."} if is_optional else {_SOURCE_AUTOMATIC: _AUTOMATIC_TOOLTIP}
        self.source = form.add_field(
            "PSF", ChoiceField(default | _SOURCE_TOOLTIPS), "The source of the point spread function."
        )
        self.hint = form.add_hint()
        self.layer = form.add_field(
            "PSF layer",
            LayerField(viewer, empty_label="choose…"),
            "The layer that contains the PSF, the beads or the stars.",
            lambda: self.source.value in (_SOURCE_LAYER, _SOURCE_BEADS, _SOURCE_STARS),
        )
        self.file = form.add_field(
            "PSF file", FileField(), _SOURCE_TOOLTIPS[_SOURCE_FILE], lambda: self.source.value == _SOURCE_FILE
        )
        self.bead_diameter = form.add_field(
            "Bead diameter (µm)",
            NumberField(placeholder="negligible"),
            "The size of the beads, which is removed from their average.",
            lambda: self.source.value == _SOURCE_BEADS,
        )
        self.media: dict[str, ChoiceField] = {}
        self.parameters = {name: self._add_parameter_field(form, name) for name in PSF_PARAMETERS}
        self._is_user_edited = False
        for field in (self.source, self.layer, *self.parameters.values()):
            field.changed.connect(self._mark_user_edited, max_args=0, priority=1)

    @property
    def is_image_source(self) -> bool:
        """Whether the PSF is an existing image, in a layer or a file."""
        return self.source.value in (_SOURCE_LAYER, _SOURCE_FILE)

    def _mark_user_edited(self) -> None:
        self._is_user_edited = True

    def _add_parameter_field(self, form: Form, name: str) -> NumberField:
        (unit, description), label = PSF_PARAMETERS[name], format_parameter_label(name)
        unit = "nm" if name in _WAVELENGTH_PARAMETERS else unit
        tooltip = f"The {description}" + (f", in {unit}." if unit else ".")
        if name in _LIST_PARAMETERS:
            item = "axis" if unit == "pixels" else "channel"
            tooltip += f" Enter one value, or one per {item} separated by spaces."
        if name in _MEDIA:
            tooltips = {medium: f"Refractive index {index}" for medium, index in _MEDIA[name].items()}
            choices = {_MEDIUM_FROM_FILE: "The value in the metadata.", **tooltips, _MEDIUM_OTHER: tooltip}
            self.media[name] = form.add_field(
                label, ChoiceField(choices), tooltip, lambda: name in self._get_parameter_names()
            )
            return form.add_field(
                "Refractive index",
                NumberField(),
                tooltip,
                lambda: name in self._get_parameter_names() and self.media[name].value == _MEDIUM_OTHER,
            )
        return form.add_field(
            label, NumberField(placeholder="required"), tooltip, lambda: name in self._get_parameter_names()
        )

    def _get_parameter_names(self) -> tuple[str, ...]:
        model_name = _MODEL_BY_LABEL.get(self.source.value)
        return PSF_MODELS[model_name][1] if model_name else ()

    def update_hints(self, layers: Sequence[Layer]) -> None:
        """Show the optics in the metadata of the channels `layers` in the hint and in the empty fields."""
        stacks = [LayerSnapshot.from_layers([layer]).infer_volume_stack() for layer in layers]
        channel_optics = [optics_of(stack, stack.axes) for stack in stacks]
        optics: dict[str, Any] = {key: value for item in channel_optics for key, value in item.items()}
        for name in _LIST_PARAMETERS & optics.keys():
            optics[name] = [value for item in channel_optics for value in item.get(name, [None])]
        for name, field in self.parameters.items():
            if name in self.media:
                self._set_default_medium_text(name, optics.get(name))
            elif text := _format_values(name, optics.get(name)):
                field.native.setPlaceholderText(f"{text}, from the file")
            elif name == "z_step" and layers and layers[0].ndim < 3:
                field.native.setPlaceholderText("not required for a plane")
            else:
                field.native.setPlaceholderText("default" if name in _OPTIONAL_PARAMETERS else "required")
        hint = ""
        if layers and self.source.value == _SOURCE_AUTOMATIC:
            try:
                hint = _describe_optics(get_model_name(stacks[0]), optics)
            except ValueError:
                hint = "This kind of microscope has no model, so the PSF is fitted to the image."
        self.hint.set_message(hint)

    def _set_default_medium_text(self, name: str, index: float | None) -> None:
        text = "same as the immersion" if name == "sample_index" else "not in the file"
        self.media[name].native.setItemText(
            0, f"{_format_medium(name, index)}, from the file" if index else text
        )

    def select_default_source(self, layers: Sequence[Layer]) -> None:
        """Select a layer that is named as the PSF of `layers`, unless the user has edited a PSF field."""
        if not layers or self._is_user_edited:
            return
        image = layers[0]
        psf_layers = [
            layer
            for layer in self.layer.list_layers()
            if is_psf_layer(layer) and layer not in layers and not is_restoration_output(layer)
        ]
        # A layer such as "stars PSF" belongs to the layer "stars", and to no other.
        other_names = {
            f"{layer.name} psf".lower() for layer in self.layer.list_layers() if layer not in layers
        }
        psf_layers = [layer for layer in psf_layers if layer.name.lower() not in other_names]
        psf_layers.sort(key=lambda layer: (layer.name.startswith(image.name), layer.ndim == image.ndim))
        with self.source.changed.blocked(), self.layer.changed.blocked():
            self.source.value = _SOURCE_LAYER if psf_layers else _SOURCE_AUTOMATIC
            self.layer.value = psf_layers[-1] if psf_layers else None

    def get_options(self, layers: Sequence[Layer]) -> dict[str, object]:
        """Return the keyword `psf` for the input `layers`, unless there is no PSF."""
        source = self.source.value
        if source == _SOURCE_NONE:
            return {}
        if source == _SOURCE_AUTOMATIC:
            return {"psf": "auto"}
        if source == _SOURCE_LAYER:
            if self.layer.layer in layers:
                raise ValueError("The PSF layer is the image itself; select another, or Stars or Beads.")
            return {"psf": self.layer.require_layer("the PSF")}
        if source == _SOURCE_FILE:
            return {"psf": DeferredCall.from_file("read", self.file.path, "the PSF")}
        if source in (_SOURCE_BEADS, _SOURCE_STARS):
            object_type = "beads" if source == _SOURCE_BEADS else "stars"
            layer = self.layer.require_layer(f"the {object_type}")
            diameter = self.bead_diameter.parse_float() if source == _SOURCE_BEADS else None
            image = Placeholder.INPUT_IMAGE if layer in layers else layer
            return {
                "psf": DeferredCall(f"psf.from_{object_type}", (image,), drop_none(bead_diameter=diameter))
            }
        parameters = drop_none(**{name: self._parse_parameter(name) for name in self._get_parameter_names()})
        return {
            "psf": DeferredCall("psf.model", (_MODEL_BY_LABEL[source], Placeholder.INPUT_IMAGE), parameters)
        }

    def _parse_parameter(self, name: str) -> float | list[float] | None:
        if name in self.media and self.media[name].value != _MEDIUM_OTHER:
            return _MEDIA[name].get(self.media[name].value)
        return self.parameters[name].parse_floats()


def _describe_optics(model_name: str, optics: Mapping[str, Any]) -> str:
    """Return what an automatic PSF is based on."""
    wavelength = "excitation" if model_name == "two_photon" else "emission"
    required_names = [
        name for name in PSF_MODELS[model_name][1] if name not in (*_OPTIONAL_PARAMETERS, "z_step")
    ]
    if "z_step" not in optics:
        required_names.remove("immersion_index")
    missing_names = [name for name in required_names if not _format_values(name, optics.get(name))]
    if "na" in missing_names:
        return "No optics in the file: the PSF is fitted to the image."
    if missing_names:
        labels = ", ".join(map(format_parameter_label, missing_names))
        return f"The file lacks {labels}: the PSF is fitted to the image. Select a microscope to enter them."
    index = optics.get("immersion_index")
    objective = f"NA {optics['na']:.3g}" + (f" {_format_medium('immersion_index', index)}" if index else "")
    wavelengths = _format_values(wavelength, optics[wavelength]).replace(" ", ", ")
    return f"From the file: {_LABEL_BY_MODEL[model_name].lower()}, {objective}, {wavelengths} nm."
