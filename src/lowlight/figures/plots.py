"""Line plots and histograms. Colours come from matplotlib's rcParams, so that a widget can theme them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lowlight.core.types import FloatArray
from lowlight.figures.images import escape_text
from lowlight.noise.results import ChannelFit, NoiseFit
lazy from lowlight.quality.ring_correlation import FRC_THRESHOLD

if TYPE_CHECKING:
    from lowlight.api.quality_report import ChannelQuality

# Use a log axis if the largest variance exceeds the fitted line's maximum by this factor, as bright stars
# can. On a linear axis the line would then occupy under a fifth of the height.
_LOG_SCALE_RATIO = 5


def plot_mean_variance(
    ax: Axes, fit: NoiseFit | ChannelFit, channel_names: Sequence[str] | None = None
) -> None:
    """Plot each channel's measured variance (ADU²) against the mean (ADU), with the fitted line.

    Parameters
    ----------
    ax : Axes
    fit : NoiseFit or ChannelFit
        Channels without a model or without measurements are omitted.
    channel_names : sequence of str, optional
        The legend's labels, if there are several channels.
    """
    channels = fit.channels if isinstance(fit, NoiseFit) else (fit,)
    lines, labels = [], []
    for index, channel in enumerate(channels):
        model, means = channel.model, channel.means
        if model is None or not means.size:
            continue
        ax.plot(means, channel.variances, ".", color=f"C{index}", alpha=0.6, markersize=5)
        mean_range = np.array([np.nanmin(means), np.nanmax(means)])
        lines += ax.plot(mean_range, model.variance(mean_range), color=f"C{index}", linewidth=1.2)
        name = channel_names[index] if channel_names and index < len(channel_names) else f"channel {index}"
        gain = f"{model.gain:.3g} ADU/e⁻ = {1 / model.gain:.3g} e⁻/ADU" if model.gain else "constant noise"
        labels.append(f"{escape_text(name)}: {gain}" if len(channels) > 1 else gain)
    if lines:
        ax.legend(lines, labels, loc="upper left", frameon=False, fontsize="small")
        ax.set_ylim(bottom=0)
    else:
        ax.text(0.5, 0.5, "no noise was measured", ha="center", transform=ax.transAxes)
    ax.set(xlabel="mean (ADU)", ylabel="variance (ADU²)")
    ax.locator_params(nbins=5)
    ax.ticklabel_format(scilimits=(-3, 4))
    if lines and ax.dataLim.ymax > _LOG_SCALE_RATIO * max(
        np.asarray(line.get_ydata()).max() for line in lines
    ):
        ax.set_yscale("log")
        ax.autoscale()


def plot_residual_histogram(ax: Axes, residual: FloatArray) -> None:
    """Plot the distribution of `residual`, in noise sigmas, with the standard normal density."""
    counts, edges = np.histogram(residual[np.isfinite(residual)], 40, (-5, 5))
    ax.stairs(counts / (counts.sum() or 1) / np.diff(edges), edges, fill=True, alpha=0.6, label="residual")
    sigmas = np.linspace(-5, 5, 101)
    ax.plot(sigmas, np.exp(-(sigmas**2) / 2) / np.sqrt(2 * np.pi), color="C1", label="noise model")
    ax.set(xlabel="sigmas", ylabel="density")
    ax.legend(loc="upper left", frameon=False, fontsize="small")


def plot_convergence(ax: Axes, iterations: Sequence[int], nsde: Sequence[float]) -> None:
    """Plot the normalised step difference energy (NSDE) against the iteration, on a log axis.

    Parameters
    ----------
    ax : Axes
    iterations : sequence of int
        The iteration of each value. A new line starts wherever it does not increase.
    nsde : sequence of float
        One value per element of `iterations`. Values that are not positive are omitted.
    """
    points = np.column_stack([iterations, nsde]).astype(float)
    points = points[points[:, 1] > 0]
    for run_points in np.split(points, np.flatnonzero(np.diff(points[:, 0]) <= 0) + 1):
        ax.plot(*run_points.T, ".-", markersize=3, linewidth=1.2)
    ax.set(xlabel="iteration", ylabel="NSDE", yscale="log")
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def plot_ring_correlation(ax: Axes, quality: ChannelQuality | None) -> None:
    """Plot a channel's Fourier ring correlation before and after its restoration, with the threshold.

    Parameters
    ----------
    ax : Axes
    quality : ChannelQuality or None
        An entry of `QualityReport.channels`.
    """
    ax.set(xlabel="cycles per pixel", ylabel="Fourier ring correlation", ylim=(-0.05, 1.05))
    if not (frc := quality and quality.ring_correlation):
        ax.text(0.5, 0.5, "not measurable", ha="center", transform=ax.transAxes)
        return
    ax.plot(frc.frequencies, frc.before, color="C0", label="before")
    ax.plot(frc.frequencies, frc.after, color="C1", label="after")
    ax.plot(frc.frequencies, frc.unvalidated, ":", color="C1", label="after, with what the prior adds")
    ax.axhline(FRC_THRESHOLD, color="grey", linewidth=0.8, label="1/7")
    ax.legend(loc="best", frameon=False, fontsize="small")


def plot_axial_profile(ax: Axes, before: FloatArray, after: FloatArray, first_plane: int = 0) -> None:
    """Plot two (planes, columns) sections along the column of the maximum of `after`, where ghosts show."""
    column = np.unravel_index(np.nan_to_num(after, nan=-np.inf).argmax(), after.shape)[1]
    for label, section in (("before", before), ("after", after)):
        ax.plot(first_plane + np.arange(len(section)), section[:, column], ".-", markersize=3, label=label)
    ax.set(xlabel="Z", ylabel="value along the brightest column")
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.ticklabel_format(scilimits=(-3, 4))
    ax.legend(loc="upper right", frameon=False, fontsize="small")
