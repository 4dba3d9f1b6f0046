"""The grid of square panels from which every figure is built."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from numpy.typing import ArrayLike

from lowlight.figures.images import compute_display_range, draw_image, escape_text

_DPI = 100
_PANEL_INCHES = 5.4
_TITLE_INCHES = 0.5
# The fraction of the way from the input's lower display limit to the result's at which the shared range
# starts. Just below 1, so that the restored background is not black.
_LOWER_LIMIT_FRACTION = 0.85


def create_panel_grid(row_count: int, column_count: int, title: str) -> tuple[Figure, list[list[SubFigure]]]:
    """Return a figure with a heading, and its rows of panels."""
    # Margins are fixed because a layout engine renders the figure twice.
    body_inches = row_count * _PANEL_INCHES
    figure = Figure((column_count * _PANEL_INCHES, body_inches + _TITLE_INCHES), _DPI)
    heading, body = figure.subfigures(2, 1, False, height_ratios=[_TITLE_INCHES, body_inches]).flat
    heading.text(0.5, 0.4, escape_text(title), ha="center", va="center", fontsize="x-large")
    return figure, body.subfigures(row_count, column_count, squeeze=False).tolist()


def add_image_axes(panel: SubFigure) -> Axes:
    return panel.add_axes((0.025, 0.005, 0.95, 0.95))


def add_plot_axes(panel: SubFigure) -> Axes:
    return panel.add_axes((0.15, 0.1, 0.81, 0.85))


def draw_comparison(
    panels: Sequence[SubFigure], before: ArrayLike, after: ArrayLike, before_title: str, is_bottom_up: bool
) -> tuple[Axes, Axes]:
    """Draw `before` and `after` in the first two `panels`, with the same contrast limits."""
    before_low, before_high = compute_display_range(before)
    after_low, after_high = compute_display_range(after)
    low = min(before_low + _LOWER_LIMIT_FRACTION * (after_low - before_low), after_low)
    limits = (low, max(before_high, after_high))
    before_axes, after_axes = map(add_image_axes, panels[:2])
    draw_image(before_axes, before, before_title, limits, is_bottom_up)
    draw_image(after_axes, after, "after", limits, is_bottom_up)
    return before_axes, after_axes
