"""The base class of the Denoise and Deconvolve widgets."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Image, Labels

from lowlight.api.plan import Plan
from lowlight.core.atomic_write import write_atomically
from lowlight.core.registry import DICTIONARY_METHODS, MethodEntry
from lowlight.plugin import summary
from lowlight.plugin.diagnostic_layers import Diagnostics
from lowlight.plugin.requests import DeferredCall
from lowlight.plugin.results import PreparedResult
from lowlight.plugin.widgets.fields import (
    CheckBoxGrid,
    ChoiceField,
    FileField,
    LayerField,
    NumberField,
    OptionField,
    create_button,
    drop_none,
)
from lowlight.plugin.widgets.image_operation import ImageOperationWidget
from lowlight.plugin.widgets.noise_selector import NoiseSelector
from lowlight.plugin.widgets.plot import DrawFunction
from lowlight.sparse.dictionary import Dictionary, get_dictionary_paths
from lowlight.tiling.defect_settings import DEFECT_KINDS
lazy from lowlight import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFECTS_SELECTED = "Correct only…"
_DEFECT_OPTIONS = {"Correct what is found": "auto", "Correct nothing": False, _DEFECTS_SELECTED: None}
_FILL_OPTIONS = {"Default": None, "Fill with estimates": True, "Leave as NaN": False}
_MOSAIC_OPTIONS = {"Automatic": None, "Yes": True, "No": False}
_DEVICE_OPTIONS = {
    "Automatic": None,
    "CPU": "cpu",
    "NVIDIA GPU": "cuda",
    **{f"NVIDIA GPU {index}": f"cuda:{index}" for index in range(1, 4)},
    "Apple GPU": "mps",
}
_DIAGNOSTIC_LABELS = {
    "return_std": "error",
    "residual": "residual",
    "show_defects": "defects",
    "show_psf": "PSF",
}

_open_widgets: weakref.WeakValueDictionary[tuple[int, str], RestorationWidget] = weakref.WeakValueDictionary()


def find_open_widget(viewer: ViewerModel, operation: str) -> RestorationWidget | None:
    """Return the widget for `operation` that is open in `viewer`."""
    return _open_widgets.get((id(viewer), operation))


class RestorationWidget(ImageOperationWidget):
    """A subclass sets `methods`, and adds its own rows before or after those of `add_fields`."""

    methods: Mapping[str, MethodEntry]

    def add_fields(self) -> None:
        form = self.form
        _open_widgets[id(self.viewer), self.operation] = self
        self.strength = form.add_field(
            "Strength (×)",
            widgets.FloatSlider(value=1, min=0, max=3, step=0.05),
            "1 is the automatic strength. Higher is smoother, lower keeps more noise, and 0 changes nothing.",
        )
        self.noise = NoiseSelector(self.viewer, form)
        self.correct_defects = form.add_field(
            "Detector defects",
            OptionField(_DEFECT_OPTIONS),
            "Hot pixels, cosmic rays, stripes, a fixed pattern and the offset of a bidirectional scan. Each "
            "kind is corrected only where a test shows it.",
        )
        self.defect_kinds = form.add_field(
            "",
            CheckBoxGrid({kind: kind.replace("_", " ") for kind in DEFECT_KINDS}, is_checked=True),
            "The kinds of defects to search for.",
            lambda: self.correct_defects.value == _DEFECTS_SELECTED,
        )
        self.keep_flux = form.add_field(
            "Keep flux (pixels)",
            NumberField(placeholder="off"),
            "The radius of the apertures whose sums are restored, for photometry of faint sources.",
        )
        has_psf = self.operation == "deconvolve"
        self.extra_layers = form.add_field(
            "Extra layers",
            CheckBoxGrid(
                {key: text for key, text in _DIAGNOSTIC_LABELS.items() if has_psf or key != "show_psf"}
            ),
            "Error: each pixel's expected RMS error. Residual: input minus result in sigmas of the noise, in "
            "which structure is lost signal. Defects: the replaced pixels."
            + " PSF: as it was used, with a map of its FWHM if it varies."
            * has_psf,
        )
        self.residual = self.extra_layers.checkboxes["residual"]
        self._add_expert_fields()
        self._dictionaries: Sequence[Dictionary | None] = []
        self.dictionary_button = create_button(
            "Save dictionary…", "Save it for use on similar images.", self.save_dictionaries
        )
        self.footer_layout.addWidget(self.dictionary_button.native)
        self.dictionary_button.visible = False

    def _add_expert_fields(self) -> None:
        form = self.expert_form
        self.method = form.add_field(
            "Method",
            ChoiceField({name: entry.summary for name, entry in self.methods.items()}),
            "auto is the best for most images.",
        )
        self._method_hint = form.add_hint()
        self.dictionary = form.add_field(
            "Dictionary",
            FileField("*.json"),
            "A saved dictionary. Leave it empty to learn one from the image.",
            lambda: self.method.value in DICTIONARY_METHODS,
        )
        self.dictionary.line_edit.native.setPlaceholderText("learn one")
        self.mask = form.add_field(
            "Mask",
            LayerField(self.viewer, (Image, Labels), "none"),
            "Pixels that are nonzero in this layer are treated as missing.",
        )
        self.fill_missing = form.add_field(
            "Missing pixels",
            OptionField(_FILL_OPTIONS),
            "By default Denoise leaves them as NaN, and Deconvolve fills those near observed pixels.",
        )
        self.mosaic = form.add_field(
            "Colour mosaic",
            OptionField(_MOSAIC_OPTIONS),
            "Whether the image is the raw frame of a colour camera. Each colour is then restored separately.",
        )
        self.device = form.add_field(
            "Device",
            OptionField(_DEVICE_OPTIONS),
            "A GPU needs the extra “gpu”. Automatic uses one for a large image, if it agrees with the CPU.",
        )
        self.memory = form.add_field(
            "Memory (bytes)", widgets.LineEdit(), "The memory budget for the tiles, such as 2GB."
        )
        self.memory.native.setPlaceholderText("automatic")

    def get_options(self) -> dict[str, object]:
        method, defects = self.method.value, self.correct_defects.option
        if method in DICTIONARY_METHODS and self.dictionary.path != Path():
            dictionary = DeferredCall.from_file("Dictionary.load", self.dictionary.path, "the dictionary")
            method = {"name": method, "dictionary": dictionary}
        options = drop_none(
            correct_defects=self.defect_kinds.list_checked_keys() if defects is None else defects,
            keep_flux=self.keep_flux.parse_float(),
            mask=self.mask.layer,
            fill_missing=self.fill_missing.option,
            mosaic=self.mosaic.option,
            device=self.device.option,
            memory=self.memory.value.strip() or None,
        )
        return {
            "method": method,
            "strength": round(self.strength.value, 2),
            **self.noise.get_options(),
            **options,
        }

    def get_diagnostics(self) -> Diagnostics:
        return Diagnostics(**dict.fromkeys(self.extra_layers.list_checked_keys(), True))

    def stop_all_jobs(self) -> None:
        super().stop_all_jobs()
        if find_open_widget(self.viewer, self.operation) is self:
            del _open_widgets[id(self.viewer), self.operation]

    def handle_layer_change(self) -> None:
        self.dictionary_button.visible = False
        super().handle_layer_change()

    def update_hints(self) -> None:
        self._method_hint.set_message(self.methods[self.method.value].summary)
        self.noise.update_hint(self.get_input_layers())

    def get_draw_functions(self, result: PreparedResult, plan: Plan) -> dict[str, DrawFunction]:
        """Return the draw function of each plot, by the title of its tab."""
        dictionaries = [dictionary for dictionary in self._dictionaries if dictionary]
        return {"Atoms": partial(_draw_atoms, dictionaries)} if dictionaries else {}

    def describe_result(self, result: PreparedResult) -> None:
        assert result.plan
        self._dictionaries = result.plan.dictionaries
        self.dictionary_button.visible = any(self._dictionaries)
        self.result_tabs.show_results(
            summary.describe_result(result),
            result.warnings,
            summary.get_channel_names(result),
            result.plan,
            self.get_draw_functions(result, result.plan),
            summary.describe_noise(result),
        )

    def save_dictionaries(self, path: str | Path | None = None) -> None:
        """Write the dictionary to `path`, or for several channels to the paths of `get_dictionary_paths`."""
        path = path or self.prompt_for_output_path(
            "Save the dictionary", "dictionary.json", "Dictionary (*.json)"
        )
        if not path:
            return
        files = get_dictionary_paths(Path(path), self._dictionaries)
        try:
            for file in files:  # The dialog confirms overwriting only for `path` itself.
                if file.path != Path(path) and file.path.exists():
                    raise FileExistsError(f"{file.path} already exists; choose another name")
            for file in files:
                with write_atomically(file.path, overwrite=True) as temporary_path:
                    file.dictionary.save(temporary_path)
        except OSError as error:
            self.show_error(error)
        else:
            self.set_status(f"Saved {', '.join(str(file.path) for file in files)}.")


def _draw_atoms(dictionaries: Sequence[Dictionary], figure: Figure) -> None:
    axes = figure.subplots(1, len(dictionaries), squeeze=False)[0]
    for ax, dictionary in zip(axes, dictionaries, strict=True):
        figures.draw_atoms(ax, dictionary)
