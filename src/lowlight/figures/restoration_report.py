"""The report of a restoration: its images, its quality figures and its method."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure, SubFigure

from lowlight.api.deconvolve import DeconvolutionPlan
from lowlight.api.plan import Plan
from lowlight.api.quality import QualityReport, assess_quality
from lowlight.core.axes import CHANNEL_AXES
from lowlight.core.slices import get_centred_window, get_relative_slices
from lowlight.core.types import Array, Float32Array, FloatArray, Window
from lowlight.figures.images import (
    compute_display_range,
    draw_atoms,
    draw_defect_map,
    draw_fwhm_map,
    draw_image,
    draw_psf,
    escape_text,
)
from lowlight.figures.panels import add_image_axes, add_plot_axes, create_panel_grid, draw_comparison
from lowlight.figures.plots import (
    plot_axial_profile,
    plot_convergence,
    plot_mean_variance,
    plot_residual_histogram,
    plot_ring_correlation,
)
from lowlight.formats import row_order

# A panel displays about this many pixels per side at 1:1. Downsampling a larger crop would hide the noise.
_MAX_CROP_SIZE = 512
_MAX_SECTION_DEPTH = 128
# The error of one plane of a volume or a movie costs the restoration of all planes in its halo.
_MAX_DEEP_ERROR_CROP_SIZE = 192
_MAX_CHANNEL_COUNT = 4
_TEXT_COLUMN_COUNT = 64

type _PanelRenderer = Callable[[SubFigure], None]


def create_restoration_report(
    plan: Plan,
    title: str = "",
    read_result: Callable[[Window], Array] | None = None,
    quality: QualityReport | None = None,
) -> Figure:
    """Create a figure of the central 512 × 512 pixels of the central plane, for the first four channels.

    Each channel has a row with the input, result, residual and noise fit; for a volume, a row with an XZ
    section through the brightest pixel; and a row with the quality figures, the Fourier ring correlation, the
    error map and the defect map. A last row has the first channel's PSF, its FWHM map, the convergence and
    the dictionary atoms, if the method has any of them.

    Parameters
    ----------
    plan : Plan
    title : str
    read_result : callable, optional
        Returns a window of a result that is already computed. By default, the windows are restored.
    quality : QualityReport, optional
        The result of `assess_quality` for `plan`; by default it is computed.

    Returns
    -------
    Figure
    """
    metadata = plan.image.stack.metadata if plan.image.stack else None
    is_bottom_up = metadata is not None and row_order.is_bottom_up(metadata)
    renderer = _ChannelRenderer(plan, read_result, quality or assess_quality(plan, read_result), is_bottom_up)
    windows, method_renderers = _get_central_windows(plan), _get_method_renderers(plan, is_bottom_up)
    is_volume = plan.image.get_size("Z") > 1
    figure, panels = create_panel_grid(len(windows) * (2 + is_volume) + bool(method_renderers), 4, title)
    rows = iter(panels)
    for window in windows:
        result = renderer.draw_plane_row(next(rows), window)
        if is_volume:
            renderer.draw_section_row(next(rows), _get_section_window(plan, window, result))
        renderer.draw_quality_row(next(rows), window)
    for render_panel, panel in zip(method_renderers, panels[-1], strict=False):
        render_panel(panel)
    return figure


@dataclass(frozen=True)
class _ChannelRenderer:
    """Draws the rows of the channel in which a window lies."""

    plan: Plan
    read_result: Callable[[Window], Array] | None
    quality: QualityReport
    is_bottom_up: bool

    def draw_plane_row(self, panels: Sequence[SubFigure], window: Window) -> FloatArray:
        """Draw the plane at `window`, and return its result."""
        plan, index = self.plan, self.plan.layout.get_channel_index(window)
        before, after, residual = (block[0] for block in self._read_blocks(window))
        draw_comparison(panels, before, after, self._format_title("before", window), self.is_bottom_up)
        residual_std = np.nanstd(residual) if np.isfinite(residual).any() else np.nan
        title = f"residual, ±4 sigma (std {residual_std:.2f}); structure here is lost signal"
        draw_image(add_image_axes(panels[2]), residual, title, (-4, 4), self.is_bottom_up, "RdBu_r", gamma=1)
        if plan.fit is None:
            plot_residual_histogram(add_plot_axes(panels[3]), residual)
        else:
            plot_mean_variance(add_plot_axes(panels[3]), plan.fit.channels[index * self._lattice_count])
        return np.asarray(after)

    def draw_section_row(self, panels: Sequence[SubFigure], window: Window) -> None:
        """Draw the XZ section at `window`, which has one row."""
        before, after, residual = (block[:, 0] for block in self._read_blocks(window))
        stack, axes = self.plan.image.stack, self.plan.layout.axes
        image_axes = draw_comparison(panels, before, after, self._format_title("XZ, before", window), False)
        residual_axes = add_image_axes(panels[2])
        draw_image(residual_axes, residual, "XZ, residual, ±4 sigma", (-4, 4), False, "RdBu_r", gamma=1)
        z, x = axes.index("Z"), axes.index("X")
        for ax in (*image_axes, residual_axes):
            ax.set_aspect(
                stack.scale[z] / stack.scale[x] if stack and stack.units[z] == stack.units[x] else 1
            )
        plot_axial_profile(add_plot_axes(panels[3]), before, after, window[z].start)

    def draw_quality_row(self, panels: Sequence[SubFigure], window: Window) -> None:
        """Draw the quality figures, and the error and defects at `window`."""
        plan, layout = self.plan, self.plan.layout
        channel = self.quality.channels[layout.get_channel_index(window) * self._lattice_count]
        lines = self.quality.describe_channel(channel) if channel else ["This channel was not restored"]
        if channel and plan.mosaic:
            lines.insert(0, f"Figures of {channel.name}")
        lines.append(self.quality.describe_defects())
        paragraphs = (
            textwrap.fill(escape_text(line), _TEXT_COLUMN_COUNT, subsequent_indent="    ") for line in lines
        )
        panels[0].text(0.05, 0.93, "\n\n".join(paragraphs), va="top")
        plot_ring_correlation(add_plot_axes(panels[1]), channel)
        self._draw_error_map(panels[2], window)
        if plan.defects and plan.defects.report["counts"]:
            defect_map = layout.get_block_view(plan.defects.get_map_source()[window])[0]
            draw_defect_map(add_image_axes(panels[3]), defect_map, self.is_bottom_up)

    def _draw_error_map(self, panel: SubFigure, window: Window) -> None:
        layout = self.plan.layout
        if layout.depth_axis:
            slices = get_centred_window(layout.image_shape, (1, *[_MAX_DEEP_ERROR_CROP_SIZE] * 2))
            window = layout.replace_spatial_slices(window, slices)
        std = layout.get_block_view(self.plan.compute_preview_std(window))[0]
        maximum = max(compute_display_range(std)[1], 0) or 1
        title = ", ".join(
            [f"expected error, 0 to {maximum:.3g}", *_format_window(layout.axes, layout.shape, window)]
        )
        draw_image(add_image_axes(panel), std, title, (0, maximum), self.is_bottom_up, "viridis")

    def _read_blocks(self, window: Window) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the input, result and residual at `window`, each of shape (planes, rows, columns)."""
        plan, layout = self.plan, self.plan.layout
        result: Float32Array = np.asarray((self.read_result or plan.compute_preview)(window))
        result = result.astype(np.result_type(result.dtype, np.float32), copy=False)
        residual = plan.compute_residual(window, result, self.read_result)
        image_windows = list(layout.split_by_image(window))
        after, residual = (
            np.concatenate(
                [layout.get_block_view(array[get_relative_slices(part, window)]) for part in image_windows]
            )
            for array in (result, residual)
        )
        return np.concatenate(list(map(plan.read_input, image_windows))), after, residual

    def _format_title(self, prefix: str, window: Window) -> str:
        layout, stack = self.plan.layout, self.plan.image.stack
        names = dict(enumerate(stack.metadata.get("channel_names", ()) if stack else ()))
        index = layout.get_channel_index(window)
        channel_label = [names.get(index, f"channel {index}")] if layout.channel_count > 1 else []
        return ", ".join([prefix, *channel_label, *_format_window(layout.axes, layout.shape, window)])

    @property
    def _lattice_count(self) -> int:
        return self.plan.mosaic.lattice_count if self.plan.mosaic else 1


def _get_section_window(plan: Plan, plane_window: Window, plane: FloatArray) -> Window:
    """Return the XZ section through the brightest row of `plane`, which is the result at `plane_window`."""
    axes, window = plan.layout.axes, list(plane_window)
    row = window[axes.index("Y")].start + int(np.nan_to_num(plane, nan=-np.inf).max(axis=1).argmax())
    window[axes.index("Y")] = slice(row, row + 1)
    (window[axes.index("Z")],) = get_centred_window([plan.image.get_size("Z")], [_MAX_SECTION_DEPTH])
    return tuple(window)


def _get_central_windows(plan: Plan) -> list[Window]:
    """Return the central crop of the central plane, for each channel that a report shows."""
    layout = plan.layout
    z, y, x = get_centred_window(layout.image_shape, (1, _MAX_CROP_SIZE, _MAX_CROP_SIZE))
    return [
        layout.get_window(channel, layout.image_count // 2, (z, y, x))
        for channel in range(min(layout.channel_count, _MAX_CHANNEL_COUNT))
    ]


def _get_method_renderers(plan: Plan, is_bottom_up: bool) -> list[_PanelRenderer]:
    """Return renderers for the first channel's PSF, FWHM map, NSDE history and atoms, where they exist."""
    renderers: list[_PanelRenderer] = []
    if isinstance(plan, DeconvolutionPlan):
        kernel, nsde, stack = plan.psfs[0], plan.nsde_histories[0], plan.image.stack
        scale = [stack.scale[dim] for dim in plan.layout.spatial_dims] if stack else None
        renderers.append(lambda panel: draw_psf(panel, kernel, scale, is_bottom_up))
        if field := plan.psf_fields[0]:
            pitch = plan.mosaic.period if plan.mosaic else 1
            renderers.append(
                lambda panel: draw_fwhm_map(
                    panel.add_axes((0.15, 0.1, 0.68, 0.85)), field, is_bottom_up, pitch
                )
            )
        if nsde:
            renderers.append(
                lambda panel: plot_convergence(add_plot_axes(panel), range(1, len(nsde) + 1), nsde)
            )
    if dictionary := plan.dictionaries[0]:
        renderers.append(lambda panel: draw_atoms(add_image_axes(panel), dictionary))
    return renderers


def _format_window(axes: str, shape: tuple[int, ...], window: Window) -> list[str]:
    """Return the position of `window` along each non-channel axis that it crops."""
    return [
        f"{axis} {axis_slice.start}"
        + (f":{axis_slice.stop}" if axis_slice.stop - axis_slice.start > 1 else "")
        for axis, size, axis_slice in zip(axes, shape, window, strict=True)
        if axis not in CHANNEL_AXES and axis_slice.stop - axis_slice.start < size
    ]
