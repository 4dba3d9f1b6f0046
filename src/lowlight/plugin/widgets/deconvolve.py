"""The Deconvolve widget."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from magicgui import widgets

from lowlight.api.plan import Plan
from lowlight.core.registry import DECONVOLVERS
from lowlight.core.types import Float32Array
from lowlight.formats.row_order import is_bottom_up
from lowlight.optics.psf_field import PSFField
from lowlight.plugin.results import PreparedResult
from lowlight.plugin.summary import get_channel_names
from lowlight.plugin.widgets.fields import LayerField, NumberField, drop_none
from lowlight.plugin.widgets.plot import DrawFunction
from lowlight.plugin.widgets.psf_selector import PsfSelector
from lowlight.plugin.widgets.restoration import RestorationWidget
lazy from lowlight import figures
lazy from lowlight.api.deconvolve import DeconvolutionPlan
lazy from lowlight.figures.images import escape_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class DeconvolveWidget(RestorationWidget):
    """Remove blur and noise."""

    operation = "deconvolve"
    progress_verb = "Deconvolving"
    methods = DECONVOLVERS
    unnamed_axis_advice = "Type Z if they are depth: the planes are then deconvolved together"

    def add_fields(self) -> None:
        form, expert_form = self.form, self.expert_form
        self.psf = PsfSelector(self.viewer, form)
        self.oversampling = form.add_field(
            "Oversampling (×)",
            NumberField(placeholder="from the pixel sizes"),
            "The number of PSF pixels per image pixel.",
            lambda: self.psf.is_image_source,
        )
        self.refine_psf = form.add_field(
            "Refine PSF",
            widgets.CheckBox(value=True, text="where the data reject it"),
            "Change the PSF only where the image clearly contradicts it. The summary says by how much.",
        )
        self.target_fwhm = form.add_field(
            "Target FWHM (px)",
            NumberField(placeholder="automatic"),
            "The width of a point source in the result, the same for bright and faint ones.",
            lambda: self.method.value == "auto",
        )
        super().add_fields()
        self.iterations = expert_form.add_field(
            "Iterations", NumberField(placeholder="automatic"), "Overrides the automatic iteration count."
        )
        self.background_layer = expert_form.add_field(
            "Background",
            LayerField(self.viewer, empty_label="one level"),
            "The background, which is the lower bound of the result: a constant level, or a layer.",
        )
        self.background = expert_form.add_field(
            "Level (ADU)",
            NumberField(placeholder="automatic"),
            "The background in the image's own units, offset included.",
            lambda: self.background_layer.layer is None,
        )

    def get_options(self) -> dict[str, object]:
        background_layer = self.background_layer.layer
        options = drop_none(
            iterations=self.iterations.parse_integer(),
            background=self.background.parse_float() if background_layer is None else background_layer,
            refine_psf=None if self.refine_psf.value else False,
            target_fwhm=self.target_fwhm.parse_float() if self.method.value == "auto" else None,
            psf_oversampling=self.oversampling.parse_float() if self.psf.is_image_source else None,
        )
        return self.psf.get_options(self.get_input_layers()) | super().get_options() | options

    def update_hints(self) -> None:
        if not self.runner.job:
            self.psf.select_default_source(self.get_input_layers())
        self.psf.update_hints(self.get_input_layers())
        super().update_hints()

    def get_draw_functions(self, result: PreparedResult, plan: Plan) -> dict[str, DrawFunction]:
        assert isinstance(plan, DeconvolutionPlan)
        steps = [step for axis in "ZYX" if (step := result.stack.step(axis))]
        names = get_channel_names(result)
        draw_functions: dict[str, DrawFunction] = {
            "PSF": partial(_draw_psfs, plan.psfs, names, steps if len(steps) == 3 else None)
        }
        if fields := [field for field in plan.psf_fields if field]:
            draw_functions["FWHM"] = partial(_draw_fwhm_maps, fields, is_bottom_up(result.stack.metadata))
        if any(plan.nsde_histories):
            draw_functions["Convergence"] = partial(_draw_convergence, plan.nsde_histories)
        return draw_functions | super().get_draw_functions(result, plan)


def _draw_psfs(
    kernels: Sequence[Float32Array], names: Sequence[str], scale: Sequence[float] | None, figure: Figure
) -> None:
    unique_kernels = list({kernel.tobytes(): kernel for kernel in kernels}.values())
    subfigures = figure.subfigures(1, len(unique_kernels), squeeze=False)[0]
    for index, (subfigure, kernel) in enumerate(zip(subfigures, unique_kernels, strict=True)):
        subfigure.set_facecolor(figure.get_facecolor())
        figures.draw_psf(subfigure, kernel, scale)
        if len(names) == len(unique_kernels) > 1:
            subfigure.suptitle(escape_text(names[index]), fontsize="medium")


def _draw_fwhm_maps(fields: Sequence[PSFField], is_bottom_up: bool, figure: Figure) -> None:
    """Draw the FWHM of each field against depth if it varies only with depth, and else across the plane."""
    for ax, field in zip(figure.subplots(1, len(fields), squeeze=False)[0], fields, strict=True):
        widths = field.compute_fwhm_map()
        if field.ndim == 3 and widths[0].size == 1:
            ax.plot(field.positions[0], widths.ravel(), ".-", label="lateral")
            ax.plot(field.positions[0], field.compute_fwhm_map("Z").ravel(), ".-", label="axial")
            ax.set(xlabel="plane", ylabel="FWHM (pixels)")
            ax.legend(frameon=False)
        else:
            plane = np.reshape(widths, (-1, *widths.shape[-2:])).mean(axis=0)
            image = ax.imshow(plane, origin="lower" if is_bottom_up else "upper", interpolation="bilinear")
            ax.set(title="FWHM across the image", xticks=[], yticks=[])
            figure.colorbar(image, ax=ax, label="pixels")


def _draw_convergence(nsde_histories: Sequence[Sequence[float]], figure: Figure) -> None:
    iterations = [index + 1 for history in nsde_histories for index in range(len(history))]
    figures.plot_convergence(
        figure.subplots(), iterations, [nsde for history in nsde_histories for nsde in history]
    )
