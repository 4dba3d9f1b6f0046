"""The base class of the widgets that work on a layer, or on all channels of its image."""

from collections.abc import Callable, Mapping
from pathlib import Path

from magicgui import widgets
from napari.layers import Layer
from napari.utils.events import Event
from qtpy.QtWidgets import QApplication, QFileDialog

from lowlight.plugin.channels import find_channel_layers
from lowlight.plugin.jobs import Job
from lowlight.plugin.layer_specs import get_source_layer
from lowlight.plugin.layers import get_operation_name, is_psf_layer, is_restoration_output
from lowlight.plugin.requests import Request
from lowlight.plugin.viewport import get_layer_controller
from lowlight.plugin.widgets.axes import AXES_TOOLTIP, AxesField
from lowlight.plugin.widgets.base import BaseWidget, Subscription
from lowlight.plugin.widgets.fields import LayerField, LayerListField, create_button
from lowlight.plugin.widgets.forms import Form, create_collapsible_section
from lowlight.plugin.widgets.plot import get_error_colour
from lowlight.plugin.widgets.result_tabs import ResultTabs

_STALE_REQUEST_MESSAGE = "Stopped, because the layer or the settings changed."


class LayerWidget(BaseWidget):
    """A subclass adds rows to `form` and `expert_form`, and implements `get_operation` and `get_options`."""

    unnamed_axis_advice = "Type Z if they are depth, or T if time"

    def build_controls(self) -> None:
        self._running_request: Request | None = None
        self._layers: list[Layer] | None = None
        self._inserted_layer: Layer | None = None
        self.expert_form = Form(self.notify_change)
        self.image = self.form.add_field(
            "Image", LayerField(self.viewer), "The input layer. It follows the selection in the layer list."
        )
        self.all_channels = self.form.add_field(
            "Channels",
            widgets.CheckBox(value=True, text="all"),
            "Process every channel of the image, each with its own noise and PSF, or only this layer.",
            lambda: len(self.list_channel_layers()) > 1,
        )
        self.axes = self.form.add_field("Axes", AxesField(), AXES_TOOLTIP)
        self.axes_hint = self.form.add_hint()
        self.copy_button = create_button(
            "Copy as Python", "Copy the equivalent Python call.", self.copy_as_python
        )
        self.expert_section = create_collapsible_section("Expert settings", self.expert_form)
        self.body_layout.addWidget(self.expert_section)
        self.result_tabs = ResultTabs(self.viewer, self.show_error)
        self.summary_label = self.result_tabs.summary_page.text_label
        self.warnings_label = self.result_tabs.summary_page.warnings_label
        self.add_result_area(self.result_tabs)
        get_layer_controller(self.viewer)
        self._select_initial_layer()

    def get_operation(self) -> str:
        """Return the name of the equivalent function in `lowlight.plugin`."""
        raise NotImplementedError

    def get_options(self) -> dict[str, object]:
        """Return the call's keywords, which may hold layers and `DeferredCall`s, or raise ValueError."""
        raise NotImplementedError

    def get_layer_keywords(self) -> Mapping[str, object]:
        """Return the call's keywords that only add layers, and so do not invalidate a running job."""
        return {}

    def get_subscriptions(self) -> list[Subscription]:
        events = self.viewer.layers.events
        layer_emitters = (events.inserted, events.removed, events.reordered, events.renamed)
        return [
            *super().get_subscriptions(),
            *((emitter, self._refresh_layer_fields) for emitter in layer_emitters),
            (self.viewer.layers.selection.events.active, self._follow_selection),
        ]

    def disconnect_events(self, *_: object) -> None:
        super().disconnect_events()
        for layer in self._layers or ():
            layer.events.disconnect(self._handle_layer_event)

    def handle_layer_change(self) -> None:
        """Clear the state that belongs to the previous input layers."""
        self.result_tabs.clear_results()
        self.set_status("" if self._layers else "Open an image, or try File > Open Sample > Lowlight.")

    def update_hints(self) -> None:
        """Update hints and suggested values from the fields."""

    def handle_settings_change(self) -> None:
        """Called after any field changes, once the hints are up to date."""

    def list_channel_layers(self) -> list[Layer]:
        layer = self.image.layer
        return [] if layer is None else find_channel_layers(self.image.list_layers(), layer)

    def get_input_layers(self) -> list[Layer]:
        """Return the layers to process: none, the selected one, or all channels of its image."""
        layers = self.list_channel_layers()
        return layers if self.all_channels.value else [item for item in layers if item is self.image.layer]

    def require_input_layers(self) -> list[Layer]:
        if not (layers := self.get_input_layers()):
            raise ValueError("Open an image first, or try File > Open Sample > Lowlight.")
        return layers

    def build_request(self) -> Request:
        layers, axes = self.require_input_layers(), self.axes.value.strip() or None
        options = {"axes": axes} | self.get_options()
        return Request.from_layers(self.get_operation(), layers, options, self.image.list_layers())

    def try_build_request(self) -> Request | None:
        """Return the request, or None if a job is running or the settings are invalid (which is shown)."""
        try:
            return None if self.runner.job else self.build_request()
        except ValueError as error:
            self.show_error(error)
            return None

    def is_request_current(self, request: Request) -> bool:
        try:
            return request == self.build_request()
        except ValueError:
            return False

    def _select_initial_layer(self) -> None:
        """Prefer raw data to a PSF or a result, then the source of the selection, then visible layers."""
        selected_layer = self.viewer.layers.selection.active
        selected_source = None if selected_layer is None else get_source_layer(selected_layer)

        def get_priority(layer: Layer) -> tuple[bool, ...]:
            is_raw_data = not is_restoration_output(layer) and not is_psf_layer(layer)
            is_result_source = layer is selected_source and is_restoration_output(selected_layer)
            return is_raw_data, is_result_source, layer.visible, layer is selected_layer

        if layers := self.image.list_layers():
            self.image.value = max(reversed(layers), key=get_priority)

    def _follow_selection(self) -> None:
        """Make the selected layer the input. A result stands for its source, and a job is not disturbed."""
        if (layer := self.viewer.layers.selection.active) is None or self.runner.job:
            return
        if layer is not self._inserted_layer:
            self._inserted_layer = None
        # A simulation is the raw data of the other widgets.
        if get_operation_name(layer) != "simulate" or self.get_operation() == "simulate":
            if (source := get_source_layer(layer)) in self.image.list_layers():
                layer = source
            elif not layer.visible and layer is self._inserted_layer:  # napari selects every new layer.
                return
        is_argument = any(field.has_layer(layer) for field in self._list_layer_fields())
        if layer in self.image.list_layers() and not is_argument and not is_psf_layer(layer):
            self.image.value = layer

    def _list_layer_fields(self) -> list[LayerField | LayerListField]:
        fields = (*self.form.fields, *self.expert_form.fields)
        return [field for field in fields if isinstance(field, LayerField | LayerListField)]

    def _refresh_layer_fields(self, event: Event) -> None:
        if event.type == "inserted":
            self._inserted_layer = event.value
        for field in self._list_layer_fields():
            with field.changed.blocked():  # Notify once, when all fields list the same layers.
                field.refresh_layers()
        self.notify_change()

    def _handle_layer_event(self, event: Event) -> None:
        if event.type in ("data", "axis_labels", "scale", "units", "metadata"):
            self.axes.set_layers(self.get_input_layers())
            self.notify_change()

    def handle_change(self) -> None:
        if (layers := self.get_input_layers()) != self._layers:
            for layer in self._layers or ():
                layer.events.disconnect(self._handle_layer_event)
            self._layers = layers
            for layer in layers:
                layer.events.connect(self._handle_layer_event)
            self.axes.set_layers(layers)
            self.handle_layer_change()
        self.all_channels.text = f"all {len(self.list_channel_layers())} of this image"
        self._update_axes_hint()
        self.update_hints()
        self.expert_form.update_visibility()
        if self._running_request and not self.is_request_current(self._running_request):
            self.cancel_operation(_STALE_REQUEST_MESSAGE)
        self.handle_settings_change()
        super().handle_change()

    def _update_axes_hint(self) -> None:
        self.axes.update_hint(self.axes_hint, self.unnamed_axis_advice, get_error_colour(self.viewer))

    def start_job[T](
        self, request: Request | None, function: Callable[[Job], T], on_result: Callable[[T], None]
    ) -> None:
        """Run `function` on a worker thread. If `request` becomes stale, `on_result` is not called."""

        def handle_result(result: T) -> None:
            self._running_request = None
            if request is None or self.is_request_current(request):
                on_result(result)
            else:
                self.set_status(_STALE_REQUEST_MESSAGE)

        self._running_request = request
        self.runner.start_job(function, handle_result)

    def cancel_operation(self, message: str = "Cancelled.") -> None:
        self._running_request = None
        super().cancel_operation(message)

    def stop_all_jobs(self) -> None:
        super().stop_all_jobs()
        self.result_tabs.cancel_jobs()

    @property
    def is_busy(self) -> bool:
        return super().is_busy or self.result_tabs.is_busy

    def is_ready_to_run(self) -> bool:
        return super().is_ready_to_run() and bool(self._layers)

    def show_error(self, error: Exception) -> None:
        if not self.runner.job:
            self._running_request = None
        super().show_error(error)

    def apply_theme(self) -> None:
        super().apply_theme()
        self._update_axes_hint()
        self.result_tabs.update_plots()

    def copy_as_python(self) -> None:
        try:
            QApplication.clipboard().setText(self.build_request().format_as_python(self.get_layer_keywords()))
        except ValueError as error:
            self.show_error(error)
        else:
            self.set_status("Copied. Paste it into napari's console or a script.")

    def prompt_for_output_path(self, title: str, default_name: str, filters: str) -> Path | None:
        """Open a save dialog, which confirms overwriting. Return None if it is cancelled."""
        input_path = self._layers[0].source.path if self._layers else None
        file_name = "".join(char if char.isalnum() or char in " ._-" else "_" for char in default_name)
        initial_path = Path(input_path).parent / file_name if input_path else Path(file_name)
        path, _ = QFileDialog.getSaveFileName(self.native, title, str(initial_path), filters)
        return Path(path) if path else None
