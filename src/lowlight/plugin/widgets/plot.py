"""A matplotlib figure in the theme's colours, rendered on a worker thread to keep the GUI responsive."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from napari.components import ViewerModel
from napari.utils.theme import get_theme
from numpy.typing import NDArray
from qtpy.QtCore import Qt
from qtpy.QtGui import QColor, QImage, QPixmap, QResizeEvent, QShowEvent
from qtpy.QtWidgets import QLabel, QSizePolicy

from lowlight.plugin.jobs import Job
from lowlight.plugin.workers import JobRunner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type DrawFunction = Callable[[Figure], None]

# In device-independent pixels.
_HEIGHT = 200
_MIN_WIDTH = 200
# Makes matplotlib's 10-point font about the size of napari's text.
_DPI = 80
# matplotlib's font cache and mathtext parser are not thread-safe.
_render_lock = threading.Lock()


class _RenderSettings(NamedTuple):
    draw_figure: DrawFunction
    width: int
    pixel_ratio: float
    foreground: str
    background: str


def get_theme_colour(viewer: ViewerModel, role: str) -> str:
    """Return the hexadecimal colour for `role`, such as "text", in the viewer's theme."""
    return str(getattr(get_theme(viewer.theme), role).as_hex())


def get_error_colour(viewer: ViewerModel) -> str:
    """Return a red that is legible on the theme's background. napari's is meant for icons, and too dark."""
    return "#ff8a80" if QColor(get_theme_colour(viewer, "background")).lightness() < 128 else "#b00020"


def _render_figure(settings: _RenderSettings, job: Job) -> NDArray[np.uint8]:
    """Return the figure as an RGBA array of shape (rows, columns, 4)."""
    from matplotlib import colors, lines, rcParams, spines, text
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    with _render_lock:
        job.raise_if_cancelled()
        figure = Figure(
            (settings.width / _DPI, _HEIGHT / _DPI),
            _DPI * settings.pixel_ratio,
            facecolor=settings.background,
            layout="constrained",
        )
        canvas = FigureCanvasAgg(figure)
        settings.draw_figure(figure)
        # Recolour after drawing, because rc_context would affect other plugins' figures on the GUI thread.
        for artist in figure.findobj():
            if isinstance(artist, spines.Spine):
                artist.set_edgecolor(settings.foreground)
            elif isinstance(artist, text.Text | lines.Line2D) and colors.same_color(
                artist.get_color(), rcParams["text.color"]
            ):
                artist.set_color(settings.foreground)
        for ax in figure.axes:
            ax.set_facecolor(settings.background)
            ax.tick_params(which="both", colors=settings.foreground)
        canvas.draw()  # type: ignore[no-untyped-call]
        return np.array(canvas.buffer_rgba())  # type: ignore[no-untyped-call]


class PlotLabel(QLabel):
    """A figure that is rendered when it becomes visible, and again when its width or the theme changes."""

    def __init__(self, viewer: ViewerModel, on_error: Callable[[Exception], None]) -> None:
        super().__init__()
        self.runner = JobRunner(self, on_error)
        self._viewer = viewer
        self._draw_figure: DrawFunction | None = None
        self._rendered_settings: _RenderSettings | None = None
        self.setFixedHeight(_HEIGHT)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.setAlignment(Qt.AlignmentFlag.AlignCenter)

    def set_draw_function(self, draw_figure: DrawFunction | None) -> None:
        """Display the output of ``draw_figure(figure)``, or clear the plot if it is None."""
        self._draw_figure = draw_figure
        if draw_figure is None:
            self.runner.cancel_job()
            self.clear()
        self.update_plot()

    def update_plot(self) -> None:
        if self._draw_figure is None or not self.isVisible():
            return
        settings = _RenderSettings(
            self._draw_figure,
            max(self.width(), _MIN_WIDTH),
            self.devicePixelRatioF(),
            get_theme_colour(self._viewer, "text"),
            get_theme_colour(self._viewer, "background"),
        )
        if settings != self._rendered_settings:
            self._rendered_settings = settings
            self.runner.start_job(partial(_render_figure, settings), self._show_image)

    def _show_image(self, rgba: NDArray[np.uint8]) -> None:
        height, width = rgba.shape[:2]
        pixmap = QPixmap.fromImage(QImage(rgba.data, width, height, QImage.Format.Format_RGBA8888).copy())
        pixmap.setDevicePixelRatio(self.devicePixelRatioF())
        self.setPixmap(pixmap)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.update_plot()

    def showEvent(self, event: QShowEvent) -> None:
        self.update_plot()
