"""Figures of a noise fit, of a PSF, and of two planes side by side."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from lowlight.core.stack import ImageLike
from lowlight.figures.images import draw_psf
from lowlight.figures.panels import add_plot_axes, create_panel_grid, draw_comparison
from lowlight.figures.plots import plot_mean_variance
from lowlight.noise.results import NoiseFit


def create_comparison_figure(
    before: ArrayLike, after: ArrayLike, title: str = "", is_bottom_up: bool = False
) -> Figure:
    """Create a figure of two planes side by side, with the same contrast limits.

    Parameters
    ----------
    before, after : array_like, shape (rows, columns)
        The input and the result, in the same units.
    title : str
    is_bottom_up : bool
        Whether the first row is at the bottom, as in FITS.

    Returns
    -------
    Figure
    """
    figure, panels = create_panel_grid(1, 2, title)
    draw_comparison(panels[0], before, after, "before", is_bottom_up)
    return figure


def create_noise_report(fit: NoiseFit, title: str = "", channel_names: Sequence[str] | None = None) -> Figure:
    """Create a figure with the mean-variance plot of a noise fit.

    Parameters
    ----------
    fit : NoiseFit
    title : str
    channel_names : sequence of str, optional
        The legend's labels, if there are several channels.

    Returns
    -------
    Figure
    """
    figure, panels = create_panel_grid(1, 1, title)
    plot_mean_variance(add_plot_axes(panels[0][0]), fit, channel_names)
    return figure


def create_psf_report(kernel: ImageLike, scale: Sequence[float], title: str = "") -> Figure:
    """Create a figure with the central sections of a PSF.

    Parameters
    ----------
    kernel : array_like or Stack, shape (rows, columns) or (depth, rows, columns)
    scale : sequence of float
        The step along each axis, in any one unit.
    title : str

    Returns
    -------
    Figure
    """
    figure, panels = create_panel_grid(1, 1, title)
    draw_psf(panels[0][0], kernel, scale)
    return figure
