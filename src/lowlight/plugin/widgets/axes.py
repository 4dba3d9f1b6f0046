"""The field that displays, describes and edits a layer's axis letters."""

from collections.abc import Sequence
from contextlib import suppress

from magicgui import widgets
from napari.layers import Layer

from lowlight.core.axes import validate_axes
from lowlight.plugin.layers import (
    AXES_KEY,
    AXES_SOURCE_DEFAULT,
    AXES_SOURCE_USER,
    get_full_resolution_data,
    get_layer_axes,
)
from lowlight.plugin.summary import format_sentence
from lowlight.plugin.widgets.fields import MessageLabel

AXES_TOOLTIP = (
    "A letter for each dimension: Y and X the plane, Z depth, T time, C channels, S the colours of RGB. "
    "Any other letter, such as Q, is a set of separate images. Files often mislabel Z and T."
)
_AXIS_DESCRIPTIONS = {"Z": "depth", "T": "time", "C": "channels", "S": "colours"}


class AxesField(widgets.LineEdit):
    """Valid axes are stored in the layer's metadata, where other widgets and scripts read them."""

    def __init__(self) -> None:
        super().__init__()
        self._layers: Sequence[Layer] = ()
        self.changed.connect(self._store_axes, max_args=0)

    def set_layers(self, layers: Sequence[Layer]) -> None:
        """Display the current axes of `layers`, which are the channels of one image."""
        self._layers = layers
        axes = get_layer_axes(layers[0]).axes if layers else ""
        if self.value.strip().upper() != axes:
            with self.changed.blocked():
                self.set_value(axes)

    def _parse_axes(self, layer: Layer) -> str:
        shape = tuple(get_full_resolution_data(layer).shape)
        return validate_axes(self.value.strip() or get_layer_axes(layer).axes, shape)

    def _store_axes(self) -> None:
        if not (layers := self._layers) or not self.value.strip():
            return
        with suppress(ValueError):
            axes = self._parse_axes(layers[0])
            for layer in layers:
                layer.metadata.update({AXES_KEY: axes, "axes_source": AXES_SOURCE_USER})
            for layer in layers:
                layer.events.metadata()

    def update_hint(self, hint: MessageLabel, unnamed_axis_advice: str, error_colour: str) -> None:
        """Show the meaning of the axes in `hint`, or their validation error."""
        if not self._layers:
            hint.set_message("")
            return
        layer = self._layers[0]
        try:
            axes = self._parse_axes(layer)
        except ValueError as error:
            hint.set_message(format_sentence(error), error_colour)
            return
        sizes = dict(zip(axes, get_full_resolution_data(layer).shape, strict=True))
        source = get_layer_axes(layer).source
        descriptions = [
            f"{_AXIS_DESCRIPTIONS.get(axis, 'separate images')} {size:,}"
            for axis, size in sizes.items()
            if axis not in "YX"
        ]
        text = ", ".join([*descriptions, f"plane {sizes['Y']} × {sizes['X']}"]).capitalize()
        if set(axes) - set("YXS"):
            text += f". Axes: {'guessed' if source == AXES_SOURCE_DEFAULT else source}"
        if source != AXES_SOURCE_USER and not set(axes) & set("ZT") and set(axes) - set("YXCS"):
            text += f". {unnamed_axis_advice}"
        hint.set_message(f"{text}.")
