"""The Batch widget, which applies the settings of Denoise or Deconvolve to a directory."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from magicgui import widgets
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QAbstractItemView, QHeaderView, QTableWidget, QTableWidgetItem

from lowlight.api.plan import Plan
from lowlight.core.progress import ProgressCallback
from lowlight.core.stack import Stack
from lowlight.plugin.diagnostic_layers import Diagnostics
from lowlight.plugin.jobs import Job, JobCancelledError
from lowlight.plugin.requests import evaluate_option, snapshot_options, uses_input_image
from lowlight.plugin.results import get_planner
from lowlight.plugin.summary import format_sentence
from lowlight.plugin.widgets.axes import AXES_TOOLTIP
from lowlight.plugin.widgets.base import BaseWidget
from lowlight.plugin.widgets.fields import DirectoryField, MessageLabel, OptionField
from lowlight.plugin.widgets.restoration import find_open_widget
lazy from lowlight.api.batch import BatchCancelled, BatchImage, BatchOptions, JobResult, run_batch
lazy from lowlight.api.batch_jobs import DEFECT_OUTPUT, IMAGE_OUTPUT, STD_OUTPUT, plan_batch

_FORMAT_OPTIONS = {
    "As each input": None,
    "OME-TIFF": ".ome.tif",
    "OME-Zarr": ".ome.zarr",
    "ImageJ TIFF": ".tif",
    "FITS": ".fits",
}
_COLUMN_TITLES = ("File", "Status", "Time", "Details")
_MIN_TABLE_HEIGHT = 160


@dataclass(frozen=True)
class _BatchSettings:
    """The fields at the start of a batch."""

    operation: str
    options: dict[str, object]
    diagnostics: Diagnostics
    input_directory: Path
    output_directory: Path
    suffix: str | None
    axes: str | None
    overwrite: bool


@dataclass
class _BatchState:
    """What a worker thread appends, and the GUI thread displays."""

    input_directory: Path = Path()
    sources: list[str] = field(default_factory=list)
    results: list[JobResult] = field(default_factory=list)


class BatchWidget(BaseWidget):
    """Restore every file of a directory."""

    run_button_text = "Start"
    cancel_tooltip = "Stop. Finished files are kept, and the current one leaves no partial result."

    def build_controls(self) -> None:
        form = self.form
        self._state, self._displayed_result_count = _BatchState(), 0
        self.operation = form.add_field(
            "Operation",
            OptionField({"Denoise": "denoise", "Deconvolve": "deconvolve"}),
            "The widget whose settings are applied. Each file has its own estimate of the noise and the PSF, "
            "unless that widget gives them.",
        )
        form.add_hint().set_message("Uses the settings of that widget if it is open, and else the defaults.")
        self.input_directory = form.add_field(
            "Input directory", DirectoryField(), "Every image in it and in its subdirectories is restored."
        )
        self.output_directory = form.add_field(
            "Output directory", DirectoryField(), "It mirrors the input's subdirectories and file names."
        )
        self.output_format = form.add_field(
            "Format", OptionField(_FORMAT_OPTIONS), "The format of the results. A vendor's becomes OME-TIFF."
        )
        self.axes = form.add_field("Axes", widgets.LineEdit(), AXES_TOOLTIP)
        self.axes.native.setPlaceholderText("from each file")
        self.existing_results = form.add_field(
            "Existing results",
            OptionField({"Keep, and resume": False, "Overwrite": True}),
            "Keeping them resumes a batch that was cancelled, or to which files were added.",
        )
        self.table, self.details_label = _create_table(), MessageLabel()
        self.table.currentCellChanged.connect(self._show_details)
        self.add_result_area(self.table)
        self.footer_layout.insertWidget(0, self.details_label)
        self.footer_layout.addWidget(self.run_button.native)

    def _read_settings(self) -> _BatchSettings:
        if self.input_directory.path == Path() or not self.input_directory.path.is_dir():
            raise ValueError("Select the directory that contains the images.")
        if self.output_directory.path == Path():
            raise ValueError("Select a directory for the results.")
        operation, options, diagnostics = str(self.operation.option), {}, Diagnostics()
        if (widget := find_open_widget(self.viewer, operation)) is not None:
            options = snapshot_options(widget.get_options(), widget.get_input_layers(), self.viewer.layers)
            diagnostics = widget.get_diagnostics()
        return _BatchSettings(
            operation,
            options,
            diagnostics,
            self.input_directory.path,
            self.output_directory.path,
            self.output_format.option,
            self.axes.value.strip() or None,
            bool(self.existing_results.option),
        )

    def run_operation(self) -> None:
        """Restore the files, and fill the table as they finish."""
        if self.runner.job:
            return
        try:
            settings = self._read_settings()
        except ValueError as error:
            self.show_error(error)
            return
        self._state, self._displayed_result_count = _BatchState(settings.input_directory), 0
        self.table.setRowCount(0)
        self.runner.start_job(partial(_restore_files, settings, self._state), self._show_totals)

    def cancel_operation(self, message: str = "Cancelled.") -> None:
        """Let the job end by itself, so that the table receives the interrupted file."""
        if self.runner.job:
            self.runner.job.request_cancellation()

    def stop_all_jobs(self) -> None:
        self.runner.cancel_job()

    def show_error(self, error: Exception) -> None:
        if isinstance(error, JobCancelledError):
            self._show_totals()
        else:
            super().show_error(error)

    def update_controls(self) -> None:
        super().update_controls()
        self.form.setEnabled(not self.runner.job)
        sources, results = self._state.sources[:], self._state.results[:]
        for row in range(self.table.rowCount(), len(sources)):
            self.table.insertRow(row)
            self._set_row(row, "waiting")
        for row in range(self._displayed_result_count, min(len(results), len(sources))):
            result = results[row]
            details = [result.message, *(f"⚠ {text}" for text in result.warnings), *result.notes]
            if result.image_count > 1:
                details.insert(0, f"{result.image_count} images")
            text = " ".join(format_sentence(item) for item in details if item)
            self._set_row(row, result.status, f"{result.seconds:.1f} s" * (result.status == "done"), text)
            self.table.scrollTo(self.table.model().index(row, 0))
            self._displayed_result_count = row + 1

    def _set_row(self, row: int, status: str, duration: str = "", details: str = "") -> None:
        path, directory = Path(self._state.sources[row]), self._state.input_directory
        name = str(path.relative_to(directory) if path.is_relative_to(directory) else path)
        for column, text in enumerate((name, status, duration, details)):
            self.table.setItem(row, column, QTableWidgetItem(text))

    def _show_details(self, row: int, *_: int) -> None:
        """Show the selected row in full, because its cells are narrow."""
        name, details = (self.table.item(row, column) for column in (0, 3))
        self.details_label.set_message(f"{name.text()}: {details.text()}"[:600] if name and details else "")

    def _show_totals(self, _: None = None) -> None:
        counts = Counter(result.status for result in self._state.results)
        remaining_count = len(self._state.sources) - counts.total() + counts.pop("interrupted", 0)
        totals = ", ".join(f"{count} {status}" for status, count in counts.items())
        if remaining_count or not counts:
            self.set_status(f"Cancelled: {totals or '0 done'}, {remaining_count} remaining. Start resumes.")
        else:
            self.set_status(f"Finished: {totals}.")


def _create_table() -> QTableWidget:
    table = QTableWidget(0, len(_COLUMN_TITLES))
    table.setHorizontalHeaderLabels(_COLUMN_TITLES)
    table.setEditTriggers(QAbstractItemView.EditTrigger.NoEditTriggers)
    table.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
    table.setTextElideMode(Qt.TextElideMode.ElideMiddle)
    table.setWordWrap(False)
    table.setMinimumHeight(_MIN_TABLE_HEIGHT)
    column_header, row_header = table.horizontalHeader(), table.verticalHeader()
    assert column_header is not None and row_header is not None
    row_header.hide()
    for column, mode in enumerate(("Stretch", "ResizeToContents", "ResizeToContents", "Stretch")):
        column_header.setSectionResizeMode(column, QHeaderView.ResizeMode[mode])
    return table


def _restore_files(settings: _BatchSettings, state: _BatchState, job: Job) -> None:
    """Run the batch on a worker thread, and append each outcome to `state`."""
    job.begin_stage("Listing the files…")
    directory, diagnostics = f"{settings.output_directory}/", settings.diagnostics
    outputs = {
        IMAGE_OUTPUT: directory,
        STD_OUTPUT: directory if diagnostics.return_std else None,
        DEFECT_OUTPUT: directory if diagnostics.show_defects else None,
    }
    file_jobs = plan_batch([str(settings.input_directory)], outputs, image_suffix=settings.suffix)
    state.sources = [file_job.source for file_job in file_jobs]
    per_image_options = {key: value for key, value in settings.options.items() if uses_input_image(value)}
    shared_options = evaluate_option(
        {k: v for k, v in settings.options.items() if k not in per_image_options}
    )

    def create_plan(image: BatchImage, progress: ProgressCallback) -> Plan[Stack]:
        options = shared_options | evaluate_option(per_image_options, image.stack)
        axes = image.stack.axes if settings.axes else None
        return get_planner(settings.operation)(image.stack, axes=axes, progress=progress, **options)

    def report_progress(index: int, fraction: float) -> None:
        try:
            job.report_progress((index + fraction) / len(file_jobs))
        except JobCancelledError:
            raise BatchCancelled from None

    options = BatchOptions(
        axes=settings.axes, overwrite=settings.overwrite, skip_existing=not settings.overwrite
    )
    job.begin_stage(f"File 1 of {len(file_jobs)}…")
    for result in run_batch(file_jobs, create_plan, options, report_progress):
        state.results.append(result)
        if len(state.results) < len(file_jobs):
            job.begin_stage(f"File {len(state.results) + 1} of {len(file_jobs)}…")
            job.report_progress(len(state.results) / len(file_jobs))
