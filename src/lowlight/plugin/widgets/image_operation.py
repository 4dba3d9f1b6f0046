"""The base class of widgets that output an image: Preview, Run, Compare and Save to file."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from magicgui import widgets
from napari.layers import Layer
from napari.settings import get_settings

from lowlight.core.slices import get_window_size
from lowlight.plugin import layer_specs, result_layers, results, saving, viewport
from lowlight.plugin.channels import get_image_name
from lowlight.plugin.comparison import Comparison, start_comparison
from lowlight.plugin.diagnostic_layers import Diagnostics
from lowlight.plugin.jobs import Job
from lowlight.plugin.layer_specs import ResultLayers
from lowlight.plugin.layers import get_full_resolution_data, get_operation_name
from lowlight.plugin.requests import Request
from lowlight.plugin.result_layers import NAME_SUFFIXES
from lowlight.plugin.results import PreparedResult
from lowlight.plugin.widgets.base import Subscription
from lowlight.plugin.widgets.debouncer import Debouncer
from lowlight.plugin.widgets.fields import create_button
from lowlight.plugin.widgets.forms import create_row
from lowlight.plugin.widgets.layer_widget import LayerWidget
from lowlight.plugin.widgets.preview_controller import PreviewController

_FILE_FILTERS = "OME-TIFF, OME-Zarr, ImageJ TIFF or FITS, by the suffix (*.ome.tif *.ome.zarr *.tif *.fits)"


class _PendingConfirmation(NamedTuple):
    request: Request
    on_confirm: Callable[[], None]


class ImageOperationWidget(LayerWidget):
    """A subclass adds its rows in `add_fields`, and may override `describe_result`."""

    operation: str
    progress_verb: str

    def build_controls(self) -> None:
        super().build_controls()
        self.result: PreparedResult | None = None
        """The last prepared result. Previews reuse its parameters while they are valid."""
        self._result_debouncer = Debouncer(self.native)
        self._confirmation: _PendingConfirmation | None = None
        self._is_saving = False
        self._comparison: Comparison | None = None

        self.add_fields()
        self._preview = PreviewController(self)
        self.preview_checkbox = self._preview.checkbox
        self.compare_checkbox = widgets.CheckBox(
            text="Compare", tooltip="Show the input and its latest result side by side."
        )
        self.compare_checkbox.changed.connect(self._toggle_comparison, max_args=0)
        self.save_button = create_button(
            "Save to file…", "Write the whole result, then open it.", self.save_result
        )
        self.async_button = create_button(
            "Turn on asynchronous slicing",
            "napari then loads planes in the background, for every layer, and stores this preference.",
            self._enable_async_slicing,
        )
        self.proceed_button = create_button(
            "Add anyway", "Add the layer, and accept the delays.", self._accept_confirmation
        )
        self._confirmation_row = create_row(self.async_button, self.proceed_button)
        self.footer_layout.addWidget(self._confirmation_row)
        self.footer_layout.addWidget(
            create_row(self.preview_checkbox, self.compare_checkbox, self.run_button)
        )
        self.footer_layout.addWidget(create_row(self.save_button, self.copy_button))

    def add_fields(self) -> None:
        raise NotImplementedError

    def get_operation(self) -> str:
        return self.operation

    def get_diagnostics(self) -> Diagnostics:
        return Diagnostics()

    def get_layer_keywords(self) -> Mapping[str, object]:
        return {key: True for key, value in self.get_diagnostics()._asdict().items() if value}

    def describe_result(self, result: PreparedResult) -> None:
        """Show the parameters and warnings of `result`."""
        self.result_tabs.show_results([], result.warnings)

    def get_subscriptions(self) -> list[Subscription]:
        events = self.viewer.layers.events
        return [
            *super().get_subscriptions(),
            *self._preview.get_subscriptions(),
            # The cells of the grid depend on the indices of the layers.
            *((emitter, self._end_comparison) for emitter in (events.inserting, events.removed)),
        ]

    def _find_latest_results(self) -> list[Layer]:
        """Return the topmost result of this operation for each input layer; none if any has no result."""
        result_by_source = {
            layer_specs.get_source_layer(layer): layer
            for layer in self.viewer.layers
            if get_operation_name(layer) == self.operation and "quantity" not in layer.metadata["lowlight"]
        }
        sources = self.get_input_layers()
        return (
            [result_by_source[source] for source in sources]
            if result_by_source.keys() >= set(sources)
            else []
        )

    def _toggle_comparison(self) -> None:
        comparison, self._comparison = self._comparison, None
        if comparison:
            comparison.restore_view()
        if self.compare_checkbox.value and (outputs := self._find_latest_results()):
            self._preview.disable_preview()
            self._preview.remove_layers()
            self._comparison = start_comparison(self.viewer, self.get_input_layers(), outputs)
            self.set_status("The input is on the left, and the result on the right.")
        elif comparison and not self.runner.job:
            self.set_status("")

    def _end_comparison(self) -> None:
        if self._comparison:
            self.compare_checkbox.value = False

    def handle_layer_change(self) -> None:
        self.result = None
        self._end_comparison()
        self._preview.cancel_job()
        self._result_debouncer.cancel()
        super().handle_layer_change()
        self._preview.disable_preview()

    def handle_settings_change(self) -> None:
        if self._confirmation and not self.is_request_current(self._confirmation.request):
            self._confirmation = None
            self.set_status("")
        self._preview.handle_settings_change()

    def is_request_current(self, request: Request) -> bool:
        if self._is_saving:  # The file records its own settings, so only different pixels invalidate it.
            arrays = [id(get_full_resolution_data(layer)) for layer in self.get_input_layers()]
            return arrays == [id(stack.data) for stack in request.source.layer_stacks]
        return super().is_request_current(request)

    def get_active_job(self) -> Job | None:
        return self.runner.job or self._preview.runner.job

    @property
    def is_busy(self) -> bool:
        return super().is_busy or self._preview.is_update_pending or self._result_debouncer.is_pending

    def stop_all_jobs(self) -> None:
        super().stop_all_jobs()
        self._result_debouncer.cancel()
        self._end_comparison()
        self._preview.remove_layers()

    def update_controls(self) -> None:
        super().update_controls()
        self._is_saving = self._is_saving and self.runner.job is not None
        self.save_button.enabled = self.preview_checkbox.enabled = self.run_button.enabled
        self.compare_checkbox.enabled = bool(
            self._comparison or (self.run_button.enabled and self._find_latest_results())
        )
        self._confirmation_row.setVisible(self._confirmation is not None)
        self._preview.schedule_removal_if_unused()
        # A save can take hours, and an accidental mouse wheel event on a field must not cancel it.
        for form in (self.form, self.expert_form):
            form.setEnabled(not self._is_saving)

    def cancel_operation(self, message: str = "Cancelled.") -> None:
        self._confirmation = None
        self._preview.disable_preview()
        super().cancel_operation(message)

    def prepare_result(self, request: Request, previous: PreparedResult | None, job: Job) -> PreparedResult:
        """Tune the parameters of `request` as a stage of `job`. Runs on a worker thread."""
        job.begin_stage("Tuning the parameters…")
        result = results.prepare_result(request, job.raise_if_cancelled, previous)
        job.begin_stage(f"{self.progress_verb}…")
        return result

    def set_result(self, result: PreparedResult) -> None:
        if result is not self.result:
            self.result = result
            self.describe_result(result)

    def _set_result_later(self, result: PreparedResult) -> None:
        """Describe `result` after the new layer is painted; together they block the GUI for 0.5 s."""
        self._result_debouncer.schedule_call(partial(self.set_result, result))

    def _end_preview(self) -> PreparedResult | None:
        """Disable the preview and any pending confirmation, and return the preview's result for reuse."""
        preview_result = self.result if self.preview_checkbox.value else None
        self._confirmation = None
        self._preview.disable_preview()
        return preview_result

    def run_operation(self) -> None:
        """Compute the result and add it as a layer."""
        if (request := self.try_build_request()) is None:
            return
        previous, layer, diagnostics = (
            self._end_preview(),
            self.require_input_layers()[0],
            self.get_diagnostics(),
        )
        window = result_layers.get_initial_window(self.viewer, layer)

        def compute_layers(job: Job) -> tuple[PreparedResult, ResultLayers]:
            result = self.prepare_result(request, previous, job)
            return result, result_layers.compute_layers(result, window, diagnostics, job.report_progress)

        def handle_layers(outcome: tuple[PreparedResult, ResultLayers]) -> None:
            result, layers = outcome
            self._set_result_later(result)
            latency = layers.slice_latency
            if latency > result_layers.MAX_SLICE_LATENCY and not viewport.is_async_slicing_enabled():
                reason = f"napari would freeze for about {latency:.0f} s at each new part that you view."
                self._request_confirmation(request, reason, partial(self._add_layers, request, layers))
            else:
                self._add_layers(request, layers)

        def start_computation() -> None:
            self.start_job(request, compute_layers, handle_layers)

        is_3d_view = len(viewport.get_displayed_dimensions(self.viewer, layer)) > 2
        if is_3d_view and get_window_size(window) > results.MAX_EAGER_VOXELS:
            gigabytes = 4 * get_window_size(window) / 1e9
            reason = f"The 3-D view needs all {gigabytes:.1f} GB of this volume at once."
            self._request_confirmation(request, reason, start_computation)
            self.async_button.visible = False
        else:
            start_computation()

    def _request_confirmation(self, request: Request, reason: str, on_confirm: Callable[[], None]) -> None:
        self._confirmation = _PendingConfirmation(request, on_confirm)
        self.async_button.visible = True
        self.set_status(f"{reason} Save to file avoids that: it writes the result once, and opens it.")
        self.update_controls()

    def _accept_confirmation(self) -> None:
        confirmation, self._confirmation = self._confirmation, None
        if confirmation and self.is_request_current(confirmation.request):
            confirmation.on_confirm()
        self.update_controls()

    def _enable_async_slicing(self) -> None:
        get_settings().experimental.async_ = True
        self._accept_confirmation()

    def _add_layers(self, request: Request, layers: ResultLayers) -> None:
        window = result_layers.get_initial_window(self.viewer, self.require_input_layers()[0])

        def compute_visible_tiles(job: Job) -> None:
            job.begin_stage(f"{self.progress_verb} the visible planes…")
            result_layers.compute_visible_tiles(layers.caches, window, job.report_progress)

        if not all(cache.has_window(window) for cache in layers.caches):  # A slider moved during the job.
            self.start_job(request, compute_visible_tiles, lambda _: self._add_layers(request, layers))
            return
        outputs, notes = self._insert_layers(layers)
        subject = f"“{outputs[0].name}”" if len(outputs) == 1 else f"{len(outputs)} channels"
        lazy_note = " Planes are computed as you view them." if layers.slice_latency else ""
        self.set_status(" ".join([f"Added {subject}.{lazy_note}", *notes]))

    def _insert_layers(self, layers: ResultLayers) -> tuple[list[Layer], list[str]]:
        """Add `layers` to the viewer, and return the results and the messages for the status."""
        was_comparing = self._comparison is not None
        self._end_comparison()
        sources, previews = self.require_input_layers(), self._preview.preview_layers
        outputs = layer_specs.add_layers(self.viewer, sources, layers, previews)["result"]
        self.compare_checkbox.value = was_comparing
        has_hidden_layers = not all(spec.is_visible for spec in layers.specs)
        return outputs, layers.notes + ["Click the eye of an extra layer to see it."] * has_hidden_layers

    def save_result(self, path: str | Path | None = None) -> None:
        """Stream the whole result to `path`, or to a file selected in a dialog, and open it."""
        if (request := self.try_build_request()) is None:
            return
        previous, sources, diagnostics = (
            self._end_preview(),
            self.require_input_layers(),
            self.get_diagnostics(),
        )
        if path is None:
            suffix = ".fits" if "fits_header" in sources[0].metadata else ".ome.tif"
            default_name = f"{get_image_name(sources)} {NAME_SUFFIXES[self.operation]}{suffix}"
            path = self.prompt_for_output_path("Save the result", default_name, _FILE_FILTERS)
        if path is None:
            return
        output_path = Path(path)

        def write_file(job: Job) -> tuple[PreparedResult, ResultLayers]:
            saving.validate_output_paths(request, output_path, diagnostics)
            result = self.prepare_result(request, previous, job)
            job.begin_stage(f"Writing {output_path.name}…")
            layers = saving.save_result(
                result, output_path, diagnostics, job.report_progress, job.raise_if_cancelled
            )
            return result, layers

        def handle_layers(outcome: tuple[PreparedResult, ResultLayers]) -> None:
            result, layers = outcome
            self._set_result_later(result)
            self.set_status(" ".join([f"Saved {output_path}.", *self._insert_layers(layers)[1]]))

        self._is_saving = True
        self.start_job(request, write_file, handle_layers)
