"""The Estimate noise widget."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from napari.layers import Image, Labels, Layer, Shapes

from lowlight.core.registry import ESTIMATORS
from lowlight.noise.model import save_models
from lowlight.noise.results import NoiseFit
from lowlight.plugin.channels import get_image_name
from lowlight.plugin.jobs import Job
from lowlight.plugin.layers import AXES_SOURCE_DEFAULT, AXES_SOURCE_USER, get_layer_axes
from lowlight.plugin.noise_fits import measure_noise, store_noise_models
from lowlight.plugin.summary import format_sentence
from lowlight.plugin.widgets.fields import (
    ChoiceField,
    LayerField,
    LayerListField,
    NumberField,
    create_button,
    drop_none,
)
from lowlight.plugin.widgets.forms import create_row
from lowlight.plugin.widgets.layer_widget import LayerWidget
lazy from lowlight import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SOURCE_IMAGE = "The image itself"
_SOURCE_FRAMES = "Dark and flat frames"
_SOURCE_TOOLTIPS = {
    _SOURCE_IMAGE: "Requires no other data.",
    _SOURCE_FRAMES: "A photon-transfer calibration. With enough frames it maps each pixel of an sCMOS chip.",
}


class EstimateNoiseWidget(LayerWidget):
    """Measure the gain, offset and read noise, and store them on the layer."""

    run_button_text = "Estimate"

    def _is_image_source(self) -> bool:
        return bool(self.source.value == _SOURCE_IMAGE)

    def get_operation(self) -> str:
        return "estimate_noise" if self._is_image_source() else "calibrate"

    def build_controls(self) -> None:
        super().build_controls()
        form, expert_form, viewer, is_image_source = (
            self.form,
            self.expert_form,
            self.viewer,
            self._is_image_source,
        )
        self.fit: NoiseFit | None = None
        self.source = form.add_field(
            "Measure from",
            ChoiceField(_SOURCE_TOOLTIPS),
            "In both cases the model is stored on the image layer.",
        )
        self.region = form.add_field(
            "Region",
            LayerField(viewer, Shapes, "whole image"),
            "A Shapes layer. Only pixels in its rectangles, ellipses and polygons are used, in every plane.",
            is_image_source,
        )
        self.reference = form.add_field(
            "Reference",
            LayerField(viewer, empty_label="none"),
            "The same scene with low noise, such as a mean of many frames. It makes the fit more accurate.",
            is_image_source,
        )
        self.darks = form.add_field(
            "Darks",
            LayerField(viewer, empty_label="choose…"),
            "Frames acquired without illumination.",
            lambda: not is_image_source(),
        )
        self.flats = form.add_field(
            "Flats",
            LayerListField(viewer),
            "Frames with constant illumination. Select one layer per light level.",
            lambda: not is_image_source(),
        )
        self.method = expert_form.add_field(
            "Method",
            ChoiceField(ESTIMATORS),
            "auto selects the most accurate one for the input.",
            is_image_source,
        )
        self._method_hint = expert_form.add_hint()
        self.offset = form.add_field(
            "Offset (ADU)",
            NumberField(placeholder="unknown"),
            "The mean of a dark frame. One image cannot separate it from the read noise.",
            is_image_source,
        )
        self.mask = expert_form.add_field(
            "Mask",
            LayerField(viewer, (Image, Labels), "none"),
            "Pixels that are nonzero in this layer are excluded.",
            is_image_source,
        )
        self.weights = expert_form.add_field(
            "Weights",
            LayerField(viewer, empty_label="equal"),
            "The weight of each pixel in a fit against the reference.",
            lambda: is_image_source() and self.reference.layer is not None,
        )
        self.save_button = create_button(
            "Save model…", "Write it as JSON, for use on other images.", self.save_noise_models
        )
        self.footer_layout.addWidget(self.run_button.native)
        self.footer_layout.addWidget(create_row(self.save_button, self.copy_button))

    def get_options(self) -> dict[str, object]:
        if not self._is_image_source():
            if not self.flats.value:
                raise ValueError("Select the layers that contain the flat frames.")
            darks = self.darks.require_layer("the dark frames")
            return {"darks": darks, "flats": self.flats.value, "axes": self._get_frame_axes(darks)}
        return drop_none(
            method=self.method.value,
            region=self.region.layer,
            reference=self.reference.layer,
            offset=self.offset.parse_floats(),
            mask=self.mask.layer,
            weights=None if self.reference.layer is None else self.weights.layer,
        )

    def _get_frame_axes(self, darks: Layer) -> str | None:
        """Return the axes that the user gave the image, if `darks` has none of its own and they fit it."""
        image_axes = get_layer_axes(self.require_input_layers()[0])
        is_needed = (
            image_axes.source == AXES_SOURCE_USER and get_layer_axes(darks).source == AXES_SOURCE_DEFAULT
        )
        return image_axes.axes if is_needed and len(image_axes.axes) <= darks.ndim else None

    def handle_layer_change(self) -> None:
        self.fit = None
        super().handle_layer_change()

    def update_hints(self) -> None:
        self._method_hint.set_message(ESTIMATORS[self.method.value] if self._is_image_source() else "")
        self.expert_section.setVisible(self._is_image_source())

    def update_controls(self) -> None:
        super().update_controls()
        self.save_button.enabled = self.fit is not None

    def run_operation(self) -> None:
        """Estimate the noise, show the fit, and store its models on the layer."""
        if (request := self.try_build_request()) is None:
            return

        def compute_fit(job: Job) -> tuple[NoiseFit, Sequence[str]]:
            job.begin_stage("Measuring the noise…")
            fit = measure_noise(request, job.report_progress, job.raise_if_cancelled)
            return fit, request.source.stack.metadata.get("channel_names", ())

        self.start_job(request, compute_fit, lambda outcome: self._handle_fit(*outcome))

    def _handle_fit(self, fit: NoiseFit, channel_names: Sequence[str]) -> None:
        layers = self.require_input_layers()
        store_noise_models(layers, fit)
        self.fit, channel_names = fit, channel_names if len(channel_names) == len(fit.channels) else ()
        lines = [format_sentence(line, channel_names) for line in fit.describe().splitlines()]
        if header_gain := layers[0].metadata.get("header_gain"):
            lines.append(f"The file's header states {header_gain:.4g} e⁻/ADU.")
        draw_functions = {"Plot": partial(_draw_fit, fit, channel_names or None)}
        self.result_tabs.show_results(lines, fit.warnings, channel_names, draw_functions=draw_functions)
        self.set_status("Stored on the layer, for Denoise and Deconvolve.")

    def save_noise_models(self, path: str | Path | None = None) -> None:
        """Write the models to `path`, or to a file selected in a dialog."""
        if self.fit is None or self.runner.job:
            return
        default_name, models = f"{get_image_name(self.require_input_layers())} noise.json", self.fit.models
        output_path = path or self.prompt_for_output_path(
            "Save the noise model", default_name, "Noise model (*.json)"
        )
        if output_path:
            self.start_job(
                None,
                lambda _: save_models(output_path, models),
                lambda _: self.set_status(f"Saved {output_path}."),
            )


def _draw_fit(fit: NoiseFit, channel_names: Sequence[str] | None, figure: Figure) -> None:
    figures.plot_mean_variance(figure.subplots(), fit, channel_names)
