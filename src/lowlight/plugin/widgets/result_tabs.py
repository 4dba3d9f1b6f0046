"""The tabs that describe a result: its summary, its quality report and its plots."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from napari.components import ViewerModel
from qtpy.QtCore import QSize
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QTabWidget, QVBoxLayout, QWidget

from lowlight.api.plan import Plan
from lowlight.plugin.jobs import Job
from lowlight.plugin.summary import format_sentence
from lowlight.plugin.widgets.fields import MessageLabel
from lowlight.plugin.widgets.forms import ScrollArea
from lowlight.plugin.widgets.plot import DrawFunction, PlotLabel
from lowlight.plugin.workers import JobRunner
lazy from lowlight.api.quality import QualityReport, assess_quality

# In pixels: a plot and the tab bar.
_MIN_HEIGHT = 240
# In pixels: the width in the narrowest dock, and the frame and padding around a page.
_MIN_WIDTH, _PAGE_MARGIN = 328, 20
# In pixels: the height that a longer text may take from the settings.
_MAX_TEXT_HEIGHT = 450


class TextPage(ScrollArea):
    """Warnings above lines of text."""

    def __init__(self) -> None:
        content = QWidget()
        self.content_layout = QVBoxLayout(content)
        super().__init__(content)
        self.warnings_label, self.text_label = MessageLabel(), MessageLabel()
        self.content_layout.setContentsMargins(4, 4, 4, 4)
        self.content_layout.addWidget(self.warnings_label)
        self.content_layout.addWidget(self.text_label)
        self.content_layout.addStretch()

    def set_text(
        self, lines: Sequence[str], warnings: Sequence[str] = (), channel_names: Sequence[str] = ()
    ) -> None:
        self.text_label.set_message("\n".join(lines))
        self.warnings_label.set_message(
            "\n".join(f"⚠ {format_sentence(text, channel_names)}" for text in warnings)
        )


class QualityPage(TextPage):
    """The quality report of a plan. It costs several restorations, so it is computed when it is shown."""

    def __init__(self, on_error: Callable[[Exception], None], on_report: Callable[[], None]) -> None:
        super().__init__()
        self._on_report = on_report
        self.runner = JobRunner(self, on_error, self._show_progress)
        self.report: QualityReport | None = None
        self._plan: Plan | None = None

    def set_plan(self, plan: Plan | None) -> None:
        self._plan, self.report = plan, None
        self.runner.cancel_job()
        self._start_assessment()

    def _start_assessment(self) -> None:
        if self._plan and self.isVisible() and not (self.report or self.runner.job):
            self.runner.start_job(partial(_assess_plan, self._plan), self._show_report)

    def _show_progress(self) -> None:
        if job := self.runner.job:
            self.set_text([f"Measuring the quality on a sample: {job.progress_fraction or 0:.0%}"])
        elif self.report is None:
            self.set_text([])

    def _show_report(self, report: QualityReport) -> None:
        self.report = report
        self.set_text([format_sentence(line) for line in report.describe()], report.warnings)
        self._on_report()

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        self._start_assessment()


def _assess_plan(plan: Plan, job: Job) -> QualityReport:
    return assess_quality(plan, progress=job.report_progress)


class ResultTabs(QTabWidget):
    """Hidden until there is a result. It is outside the widget's scroll area, so it stays in sight."""

    def __init__(self, viewer: ViewerModel, on_error: Callable[[Exception], None]) -> None:
        super().__init__()
        self._viewer, self._on_error = viewer, on_error
        self.plot_by_title: dict[str, PlotLabel] = {}
        self.summary_page, self.noise_page = TextPage(), TextPage()
        self.quality_page = QualityPage(on_error, self._fit_height_to_text)
        self.addTab(self.summary_page, "Summary")
        self.addTab(self.quality_page, "Quality")
        self.addTab(self.noise_page, "Noise")
        self.clear_results()

    def minimumSizeHint(self) -> QSize:
        return QSize(0, _MIN_HEIGHT)

    def sizeHint(self) -> QSize:
        return self.minimumSizeHint()

    def show_results(
        self,
        lines: Sequence[str],
        warnings: Sequence[str] = (),
        channel_names: Sequence[str] = (),
        plan: Plan | None = None,
        draw_functions: Mapping[str, DrawFunction] | None = None,
        noise_lines: Sequence[str] = (),
    ) -> None:
        """Show a summary, the quality of `plan` if there is one, and a tab for each of `draw_functions`."""
        draw_functions = draw_functions or {}
        self.summary_page.set_text(lines, warnings, channel_names)
        self.setTabText(0, "Summary ⚠" if warnings else "Summary")
        self.setTabVisible(self.indexOf(self.quality_page), plan is not None)
        self.quality_page.set_plan(plan)
        self.noise_page.set_text(noise_lines)
        self.setTabVisible(self.indexOf(self.noise_page), bool(noise_lines))
        for title in draw_functions:
            if title not in self.plot_by_title:
                self.plot_by_title[title] = PlotLabel(self._viewer, self._on_error)
                self.addTab(self.plot_by_title[title], title)
        for title, plot in self.plot_by_title.items():
            self.setTabVisible(self.indexOf(plot), title in draw_functions)
            plot.set_draw_function(draw_functions.get(title))
        self.setVisible(bool(lines or warnings))
        self._fit_height_to_text()

    def _fit_height_to_text(self) -> None:
        """Take the height from the settings that the longest page needs, so that it does not scroll."""
        pages = (self.summary_page, self.quality_page, self.noise_page)
        width = max(self.width(), _MIN_WIDTH) - _PAGE_MARGIN
        text_height = max(page.content_layout.totalHeightForWidth(width) for page in pages)
        text_height += self.tabBar().sizeHint().height() + _PAGE_MARGIN
        self.setMinimumHeight(max(_MIN_HEIGHT, min(text_height, _MAX_TEXT_HEIGHT)))

    def clear_results(self) -> None:
        self.setCurrentIndex(0)
        self.show_results([])

    def update_plots(self) -> None:
        for plot in self.plot_by_title.values():
            plot.update_plot()

    def cancel_jobs(self) -> None:
        self.quality_page.runner.cancel_job()
        for plot in self.plot_by_title.values():
            plot.runner.cancel_job()

    @property
    def is_busy(self) -> bool:
        return bool(
            self.quality_page.runner.job or any(plot.runner.job for plot in self.plot_by_title.values())
        )
