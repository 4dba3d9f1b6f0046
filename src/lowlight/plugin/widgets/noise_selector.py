"""The fields that select the source of a noise model."""

from collections.abc import Callable, Sequence

from napari.components import ViewerModel
from napari.layers import Layer

from lowlight.plugin.layers import NOISE_MODELS_KEY
from lowlight.plugin.requests import DeferredCall
from lowlight.plugin.widgets.fields import ChoiceField, FileField, LayerField, NumberField, drop_none
from lowlight.plugin.widgets.forms import Form

_SOURCE_AUTOMATIC = "Automatic"
_SOURCE_ESTIMATE = "Estimate afresh"
_SOURCE_CAMERA = "Camera values"
_SOURCE_FILE = "From a file"
_SOURCE_VARIANCE = "Variance layer"

_NOISE_TOOLTIPS = {
    _SOURCE_AUTOMATIC: "The model that Estimate noise stored on the layer, or an estimate from the image.",
    _SOURCE_ESTIMATE: "An estimate from the image, ignoring any model stored on the layer.",
    _SOURCE_CAMERA: "Gain, offset and read noise from a data sheet.",
    _SOURCE_FILE: "A model saved by Estimate noise, or by the command line.",
    _SOURCE_VARIANCE: "The variance of each pixel, such as the VAR image of a FITS file.",
}


class NoiseSelector:
    """The fields for a noise model. With `is_simulation`, it lists only image-independent sources."""

    def __init__(self, viewer: ViewerModel, form: Form, is_simulation: bool = False) -> None:
        sources = (_SOURCE_CAMERA, _SOURCE_FILE) if is_simulation else _NOISE_TOOLTIPS
        self.source = form.add_field(
            "Noise",
            ChoiceField({source: _NOISE_TOOLTIPS[source] for source in sources}),
            "The source of the noise model.",
        )
        self._hint = form.add_hint()

        def create_source_predicate(source: str) -> Callable[[], bool]:
            return lambda: bool(self.source.value == source)

        is_camera = create_source_predicate(_SOURCE_CAMERA)
        self.gain = form.add_field(
            "Gain (e⁻/ADU)",
            NumberField(0.5 if is_simulation else None),
            "Electrons per ADU, as on a data sheet and in a FITS header.",
            is_camera,
        )
        self.offset = form.add_field(
            "Offset (ADU)", NumberField(100 if is_simulation else 0), "The mean of a dark frame.", is_camera
        )
        self.read_noise = form.add_field(
            "Read noise (e⁻)",
            NumberField(1.5 if is_simulation else 0),
            "The standard deviation of a dark pixel, in electrons.",
            is_camera,
        )
        self.em_gain = form.add_field(
            "EM gain (×)", NumberField(placeholder="none"), "The multiplication gain of an EMCCD.", is_camera
        )
        self.saturation = form.add_field(
            "Saturation (ADU)", NumberField(placeholder="none"), "The level at which pixels clip.", is_camera
        )
        self.file = form.add_field(
            "Model file",
            FileField("*.json"),
            _NOISE_TOOLTIPS[_SOURCE_FILE],
            create_source_predicate(_SOURCE_FILE),
        )
        self.variance = form.add_field(
            "Variance (ADU²)",
            LayerField(viewer, empty_label="choose…"),
            _NOISE_TOOLTIPS[_SOURCE_VARIANCE],
            create_source_predicate(_SOURCE_VARIANCE),
        )

    def update_hint(self, layers: Sequence[Layer]) -> None:
        has_stored_model = any(NOISE_MODELS_KEY in layer.metadata for layer in layers)
        is_used = has_stored_model and self.source.value == _SOURCE_AUTOMATIC
        self._hint.set_message("Uses the model stored on the layer." if is_used else "")

    def get_options(self) -> dict[str, object]:
        source = self.source.value
        if source == _SOURCE_CAMERA:
            keywords = drop_none(
                electrons_per_adu=self.gain.parse_float(),
                read_noise_electrons=self.read_noise.parse_float(),
                offset=self.offset.parse_float(),
                em_gain=self.em_gain.parse_float(),
                saturation=self.saturation.parse_float(),
            )
            return {"noise": DeferredCall("NoiseModel.from_datasheet", (), keywords)}
        if source == _SOURCE_FILE:
            return {"noise": DeferredCall.from_file("load_models", self.file.path, "the noise model")}
        if source == _SOURCE_VARIANCE:
            return {"variance": self.variance.require_layer("the variance")}
        return {"noise": None} if source == _SOURCE_ESTIMATE else {}
