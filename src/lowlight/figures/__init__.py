"""Matplotlib figures for the command line's reports and the widgets. Nothing here imports pyplot."""

from lowlight.figures.images import compute_display_range, draw_atoms, draw_image, draw_psf
from lowlight.figures.plots import plot_convergence, plot_mean_variance, plot_ring_correlation
from lowlight.figures.reports import (
    create_comparison_figure,
    create_noise_report,
    create_psf_report,
)
lazy from lowlight.figures.restoration_report import create_restoration_report

__all__ = [
    "compute_display_range",
    "create_comparison_figure",
    "create_noise_report",
    "create_psf_report",
    "create_restoration_report",
    "draw_atoms",
    "draw_image",
    "draw_psf",
    "plot_convergence",
    "plot_mean_variance",
    "plot_ring_correlation",
]
