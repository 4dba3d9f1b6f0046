"""Keeps a widget's preview layer consistent with its settings and the viewport."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from magicgui import widgets
from napari.layers import Layer
from napari.utils.events import Event

from lowlight.core.progress import ProgressAggregator
from lowlight.core.slices import get_window_size, intersect_windows
from lowlight.core.types import Float32Array, Window
from lowlight.plugin.contrast import compute_contrast_limits
from lowlight.plugin.jobs import Job
from lowlight.plugin.layers import get_display_properties
from lowlight.plugin.preview import PreviewLayer
from lowlight.plugin.requests import Request
from lowlight.plugin.results import PreparedResult
from lowlight.plugin.viewport import get_current_slice, get_visible_window
from lowlight.plugin.widgets.base import Subscription
from lowlight.plugin.widgets.debouncer import Debouncer
from lowlight.plugin.workers import JobRunner

if TYPE_CHECKING:
    from lowlight.plugin.widgets.image_operation import ImageOperationWidget

# About one canvas. At a lower zoom the effect of a restoration is not visible.
_MAX_PREVIEW_VOXELS = 2**20
# The window shrinks in steps of 3 % per side, so one that was cropped exceeds this fraction of the maximum.
_CROPPED_FRACTION = 0.9


class _PreviewTarget(NamedTuple):
    request: Request
    window: Window


class PreviewController:
    """The Preview checkbox of `widget`, with its jobs and its layer."""

    def __init__(self, widget: ImageOperationWidget) -> None:
        self._widget, self._viewer = widget, widget.viewer
        self.runner = JobRunner(widget.native, self._handle_error, widget.update_controls)
        self.preview_layers: list[PreviewLayer] = []
        """One per input layer."""
        self.checkbox = widgets.CheckBox(
            text="Preview", tooltip="Apply the current settings to the visible region."
        )
        self.checkbox.changed.connect(self._handle_toggle, max_args=0)
        self._debouncer = Debouncer(widget.native)
        self._target: _PreviewTarget | None = None
        """The preview that is displayed or being computed."""

    @property
    def is_update_pending(self) -> bool:
        return self._debouncer.is_pending

    def get_subscriptions(self) -> list[Subscription]:
        dims, camera = self._viewer.dims.events, self._viewer.scene.camera.events
        view_emitters = (dims.current_step, dims.ndisplay, dims.order, camera.center, camera.zoom)
        return [
            *((emitter, self._schedule_update) for emitter in view_emitters),
            (self._viewer.layers.events.removed, self._handle_layer_removal),
        ]

    def disable_preview(self) -> None:
        self.checkbox.value = False

    def cancel_job(self) -> None:
        self._target = None
        self.runner.cancel_job()

    def handle_settings_change(self) -> None:
        if self.runner.job and self._target and not self._widget.is_request_current(self._target.request):
            self.cancel_job()
        self._schedule_update()

    def schedule_removal_if_unused(self) -> None:
        """Remove the layer of a disabled preview, unless a running job will reuse it for its result."""
        has_layers = any(preview.layer is not None for preview in self.preview_layers)
        if has_layers and not self.checkbox.value and not self._widget.runner.job:
            # Deferred, because the caller may be handling an event of the layer list during its mutation.
            self._debouncer.schedule_call(self._update_preview, delay_ms=0)

    def _handle_toggle(self) -> None:
        # The input pixels may have been edited in place, which emits no event.
        self._widget.result, self._target = None, None
        if self.checkbox.value:
            self._update_preview()
        else:
            self._debouncer.cancel()
            self.runner.cancel_job()
            self._widget.set_status("")
            self._widget.update_controls()

    def _handle_layer_removal(self, event: Event) -> None:
        for preview in self.preview_layers:
            if event.value is preview.layer:
                preview.release_layer()
                self.disable_preview()

    def remove_layers(self) -> None:
        for preview in self.preview_layers:
            preview.remove_layer()

    def _handle_error(self, error: Exception) -> None:
        self.remove_layers()  # They show the result of earlier settings.
        self._widget.show_error(error)

    def _schedule_update(self) -> None:
        if self.checkbox.value:
            self._debouncer.schedule_call(self._update_preview)

    def _update_preview(self) -> None:
        widget = self._widget
        if not self.checkbox.value:
            if not widget.runner.job:
                self.remove_layers()
            return
        if (request := widget.try_build_request()) is None:
            self._target = None
            self.remove_layers()
            return
        layers = widget.require_input_layers()
        window = get_visible_window(self._viewer, layers[0], _MAX_PREVIEW_VOXELS)
        result = widget.result if widget.result and widget.result.request == request else None
        if self._target and self._target.request == request:
            is_tuning = self.runner.job is not None and result is None  # A pan must not restart the tuning.
            if is_tuning or intersect_windows(self._target.window, window) == window:
                return
        self._target = _PreviewTarget(request, window)
        if result:
            self.runner.start_job(
                partial(self._compute_pixels, result, window),
                partial(self._show_pixels, layers, result, window),
            )
        else:
            self.runner.start_job(
                partial(widget.prepare_result, request, widget.result), self._handle_prepared
            )

    def _handle_prepared(self, result: PreparedResult) -> None:
        self._widget.set_result(result)
        self._target = None
        self._update_preview()

    def _compute_pixels(self, result: PreparedResult, window: Window, job: Job) -> list[Float32Array]:
        job.begin_stage(f"{self._widget.progress_verb} the visible region…")
        views = result.list_layer_views()
        aggregator = ProgressAggregator(len(views), job.report_progress)
        return [
            view.bind_function(result.compute_preview)(window, aggregator.create_task_callback())
            for view in views
        ]

    def _show_pixels(
        self,
        layers: Sequence[Layer],
        result: PreparedResult,
        window: Window,
        channels: Sequence[Float32Array],
    ) -> None:
        if len(self.preview_layers) != len(layers):
            self.remove_layers()
            self.preview_layers = [
                PreviewLayer(self._viewer, f"{self._widget.operation} preview") for _ in layers
            ]
        for index, (preview, layer, pixels) in enumerate(
            zip(self.preview_layers, layers, channels, strict=True)
        ):
            # The first channel covers the input, whose noise would otherwise be added to the preview.
            properties = get_display_properties(layer) | {"blending": "additive" if index else "translucent"}
            if result.has_own_contrast:
                properties["contrast_limits"] = compute_contrast_limits(pixels)
            preview.show_pixels(layer, pixels, window, properties, link_contrast=not result.has_own_contrast)
        is_near_limit = get_window_size(window) > _CROPPED_FRACTION * _MAX_PREVIEW_VOXELS
        is_cropped = is_near_limit and window != get_current_slice(self._viewer, layers[0])
        self._widget.set_status(
            "Previewing the centre of the view." if is_cropped else "Previewing. Press Run to keep it."
        )
