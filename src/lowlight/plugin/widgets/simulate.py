"""The Simulate noise widget."""

from magicgui import widgets

from lowlight.plugin.widgets.fields import NumberField, drop_none
from lowlight.plugin.widgets.image_operation import ImageOperationWidget
from lowlight.plugin.widgets.noise_selector import NoiseSelector
from lowlight.plugin.widgets.psf_selector import PsfSelector


class SimulateWidget(ImageOperationWidget):
    """Simulate a photon-limited recording of a clean image."""

    operation = "simulate"
    progress_verb = "Simulating"

    def add_fields(self) -> None:
        self.peak = self.form.add_field(
            "Peak (photons)",
            NumberField(20, placeholder="the layer is in photons"),
            "The expected photoelectrons in the brightest pixel. If empty, the layer is not rescaled.",
        )
        self.noise = NoiseSelector(self.viewer, self.form, is_simulation=True)
        self.psf = PsfSelector(self.viewer, self.form, is_optional=True)
        self.seed = self.expert_form.add_field("Seed", NumberField(0), "The same seed gives the same noise.")
        self.quantise = self.expert_form.add_field(
            "Quantise",
            widgets.CheckBox(text="round to whole ADU"),
            "Simulate the analogue-to-digital converter.",
        )

    def get_options(self) -> dict[str, object]:
        options = drop_none(
            peak=self.peak.parse_float(), seed=self.seed.parse_integer(), quantise=self.quantise.value or None
        )
        return self.noise.get_options() | self.psf.get_options(self.get_input_layers()) | options

    def update_hints(self) -> None:
        self.psf.update_hints(self.get_input_layers())
