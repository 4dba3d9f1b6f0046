"""The base class of the widgets: scrollable settings, a cancellable job, and status messages."""

import logging
from collections.abc import Callable

from magicgui import widgets
from napari.components import ViewerModel
from napari.utils.events import EventEmitter
from qtpy.QtCore import QEvent, QObject, QTimer
from qtpy.QtWidgets import QSizePolicy, QVBoxLayout, QWidget

from lowlight.api.psf import MissingOptics
from lowlight.plugin.jobs import Job
from lowlight.plugin.layers import unwrap_proxy
from lowlight.plugin.summary import format_sentence
from lowlight.plugin.widgets.fields import MessageLabel, create_button
from lowlight.plugin.widgets.forms import Form, ScrollArea, create_row
from lowlight.plugin.widgets.plot import get_error_colour
from lowlight.plugin.widgets.psf_selector import format_parameter_label
from lowlight.plugin.workers import JobRunner, start_preloading

type Subscription = tuple[EventEmitter, Callable[..., None]]

_PROGRESS_STEP_COUNT = 1000
_MAX_ERROR_LENGTH = 500


class _CloseEventFilter(QObject):
    """Calls `on_close` when `widget` closes or loses its parent, which is all that closing a dock does."""

    def __init__(self, widget: QWidget, on_close: Callable[[], None]) -> None:
        super().__init__(widget)
        self._on_close = on_close
        widget.installEventFilter(self)

    def eventFilter(self, widget: QObject, event: QEvent) -> bool:
        is_undocked = event.type() == QEvent.Type.ParentChange and widget.parent() is None
        if is_undocked or event.type() == QEvent.Type.Close:
            self._on_close()
        return False


class BaseWidget(widgets.Container[widgets.Widget]):
    """Scrollable settings above the results and a footer of buttons and messages, which never scroll.

    A subclass adds rows to `form` in `build_controls`, and implements `run_operation`.
    """

    run_button_text = "Run"
    cancel_tooltip = "Stop. No layer is added, and no file is changed."

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(labels=False)
        self.viewer = unwrap_proxy(napari_viewer)
        self.runner = JobRunner(self.native, self.show_error, self.update_controls)
        self._is_initialised = False
        self._build_frame()
        self.build_controls()
        self.body_layout.addStretch()

        self._close_filter = _CloseEventFilter(self.native, self.stop_all_jobs)
        self._subscriptions = self.get_subscriptions()
        for emitter, callback in self._subscriptions:
            emitter.connect(callback)
        self.native.destroyed.connect(self.disconnect_events)
        self._is_initialised = True
        self.handle_change()
        QTimer.singleShot(0, start_preloading)

    def _build_frame(self) -> None:
        self.form, self.status_label = Form(self.notify_change), MessageLabel()
        self.progress_bar = widgets.ProgressBar(max=_PROGRESS_STEP_COUNT)
        self.run_button = create_button(
            self.run_button_text, "Start, with the settings above.", self.run_operation
        )
        self.cancel_button = create_button("Cancel", self.cancel_tooltip, self.cancel_operation)
        self._progress_row = create_row(self.progress_bar, self.cancel_button)

        body, footer = QWidget(), QWidget()
        self.body_layout, self.footer_layout = QVBoxLayout(body), QVBoxLayout(footer)
        self.body_layout.setContentsMargins(0, 0, 4, 0)
        self.footer_layout.setContentsMargins(0, 0, 0, 0)
        self.body_layout.addWidget(self.form)
        self.footer_layout.addWidget(self.status_label)
        self.footer_layout.addWidget(self._progress_row)
        footer.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        self.scroll_area = ScrollArea(body)
        self.native.layout().addWidget(self.scroll_area)
        self.native.layout().addWidget(footer)
        self.native.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        self.native.setMinimumWidth(340)
        self.native.setStyleSheet("#hint { font-style: italic }")
        self.margins = (6, 4, 6, 6)

    def add_result_area(self, area: QWidget) -> None:
        """Put `area` between the settings and the footer, with all the height that they do not need."""
        self.native.layout().insertWidget(1, area, 1)

    def build_controls(self) -> None:
        raise NotImplementedError

    def run_operation(self) -> None:
        raise NotImplementedError

    def get_subscriptions(self) -> list[Subscription]:
        """Return the viewer events to connect for the widget's lifetime, each with its callback."""
        return [(self.viewer.events.theme, self.apply_theme)]

    def disconnect_events(self, *_: object) -> None:
        for emitter, callback in self._subscriptions:
            emitter.disconnect(callback)

    def notify_change(self) -> None:
        """Call `handle_change`, unless the controls are still being built."""
        if self._is_initialised:
            self.handle_change()

    def handle_change(self) -> None:
        """Called after any field changes."""
        self.form.update_visibility()
        self.update_controls()

    def cancel_operation(self, message: str = "Cancelled.") -> None:
        self.runner.cancel_job()
        self.set_status(message)

    def stop_all_jobs(self) -> None:
        """Cancel all background work, because the widget is being removed from the window."""
        self.cancel_operation("")

    def get_active_job(self) -> Job | None:
        """Return the job whose progress is displayed."""
        return self.runner.job

    @property
    def is_busy(self) -> bool:
        """Whether any work is running or scheduled. A script that drives the widget polls this."""
        return self.get_active_job() is not None

    def update_controls(self) -> None:
        """Update the progress display, and the enabled and visible state of the controls."""
        job = self.get_active_job()
        self._progress_row.setVisible(job is not None)
        self.run_button.enabled = self.is_ready_to_run()
        if job:
            self.set_status(job.stage or "Starting…")
            # A maximum of 0 makes the bar a busy indicator.
            self.progress_bar.max = 0 if job.progress_fraction is None else _PROGRESS_STEP_COUNT
            self.progress_bar.native.setValue(round(_PROGRESS_STEP_COUNT * (job.progress_fraction or 0)))

    def is_ready_to_run(self) -> bool:
        return self.runner.job is None

    def set_status(self, message: str) -> None:
        if message != self.status_label.text() or self.status_label.is_error or not message:
            self.status_label.set_message(message)

    def show_error(self, error: Exception) -> None:
        self.status_label.set_message(_format_error(error)[:_MAX_ERROR_LENGTH], get_error_colour(self.viewer))

    def apply_theme(self) -> None:
        if self.status_label.is_error:
            self.status_label.set_message(self.status_label.text(), get_error_colour(self.viewer))


def _format_error(error: Exception) -> str:
    """Return the status text for `error`, and log its traceback if it is unexpected."""
    if isinstance(error, MemoryError):
        return "Out of memory. Set a smaller memory budget under Expert settings."
    if isinstance(error, MissingOptics):
        channel = "" if error.channel is None else f" for channel {error.channel}"
        return f"Missing PSF parameters{channel}: {', '.join(map(format_parameter_label, error.names))}."
    if isinstance(error, ValueError | OSError):
        return format_sentence(error)
    logging.getLogger(__name__).error("Lowlight failed", exc_info=error)
    return f"Unexpected {type(error).__name__}: {error}"
