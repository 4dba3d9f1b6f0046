"""Compute the layers of a `PreparedResult`. Only `get_initial_window` accesses the viewer."""

import time
from collections.abc import Sequence
from functools import partial

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer

from lowlight.api.inputs import get_pixels
from lowlight.api.plan import Plan
from lowlight.core.progress import ProgressAggregator, ProgressCallback, ignore_progress
from lowlight.core.slices import get_full_window
from lowlight.core.types import Float32Array, PixelArray, Window
from lowlight.plugin.contrast import Contrast, measure_contrast
from lowlight.plugin.diagnostic_layers import (
    Diagnostics,
    create_error_spec,
    create_input_specs,
    create_residual_spec,
)
from lowlight.plugin.jobs import compilation_log
from lowlight.plugin.layer_specs import LayerSpec, ResultLayers
from lowlight.plugin.pyramid import create_binned_levels, is_multiscale_required
from lowlight.plugin.results import LayerView, PreparedResult
from lowlight.plugin.tile_cache import TileCache, WindowFunction
from lowlight.plugin.viewport import get_current_slice, get_visible_window
from lowlight.tiling.error_map import RESULT_INDEX, STD_INDEX

NAME_SUFFIXES = {"denoise": "denoised", "deconvolve": "deconvolved", "simulate": "noisy"}
# In seconds per new block of planes. Above this, scrolling appears frozen.
MAX_SLICE_LATENCY = 3.0
# The maximum that compilation adds to the first block. A slow block below it is timed again.
_MAX_COMPILATION_SECONDS = 20.0
# The part of a multiscale plane that is computed before its layer is added: about one canvas.
_MAX_INITIAL_VOXELS = 2**21

type Pixels = TileCache | Float32Array
"""The pixels of one layer: computed on demand, or in memory."""


def get_initial_window(viewer: ViewerModel, source: Layer) -> Window:
    """Return the window that napari will first read from a result aligned with `source`."""
    if is_multiscale_required(source.level_shapes[0][-2:].tolist(), "YX"):
        return get_visible_window(viewer, source, _MAX_INITIAL_VOXELS)
    return get_current_slice(viewer, source)


def compute_layers(
    result: PreparedResult,
    window: Window,
    diagnostics: Diagnostics = Diagnostics(),  # noqa: B008
    report_progress: ProgressCallback = ignore_progress,
) -> ResultLayers:
    """Compute all of an eager result, or the tiles of a lazy one that intersect the layers' `window`."""
    result = result.retile_for_viewing()
    views, name = result.list_layer_views(), NAME_SUFFIXES[result.request.operation]
    is_multiscale = is_multiscale_required(result.shape, result.stack.axes)
    create_outputs = _create_lazy_outputs if result.is_lazy else _compute_eager_outputs
    restored, errors = create_outputs(
        result, result.plan if diagnostics.return_std else None, report_progress
    )
    caches = [pixels for pixels in restored if isinstance(pixels, TileCache)]
    latency = _compute_and_measure_latency(caches, window, report_progress)

    def select_data(pixels: Pixels) -> tuple[PixelArray, list[int] | None]:
        """Return the data and origin of a diagnostic, which has no coarse levels to display."""
        if not isinstance(pixels, TileCache):
            return pixels, None
        visible_pixels = pixels.compute_and_read(window, report_progress)
        return (
            (visible_pixels, [part.start for part in window]) if is_multiscale else (pixels.to_dask(), None)
        )

    specs = []
    for view, pixels in zip(views, restored, strict=True):
        data = pixels.to_dask() if isinstance(pixels, TileCache) else pixels
        levels = (
            [data, *_create_coarse_levels(view, data, window, report_progress)] if is_multiscale else data
        )
        specs.append(
            create_result_spec(view, levels, _measure_contrast(pixels, window, result.has_own_contrast))
        )
    for view, pixels in zip(views, errors, strict=False):
        data, origin = select_data(pixels)
        specs.append(create_error_spec(view, name, data, _measure_contrast(pixels, window), origin))
    if diagnostics.residual and result.plan:
        for view, pixels in zip(views, restored, strict=True):
            specs.append(create_residual_spec(view, name, *select_data(_create_residual(view, pixels))))
    input_specs, notes = create_input_specs(result, diagnostics)
    if is_multiscale and result.plan:
        notes.append("Zoomed out, the layer shows the binned input; zoom in to see the result.")
        if len(specs) > len(views):
            notes.append("The error and the residual cover only the part of this plane that was in view.")
    return ResultLayers(specs + input_specs, latency, notes, caches)


def create_result_spec(view: LayerView, data: PixelArray | list[PixelArray], contrast: Contrast) -> LayerSpec:
    name = NAME_SUFFIXES[view.result.request.operation]
    return LayerSpec(
        "result", view.index, name, data, {"metadata": view.get_metadata()}, contrast, is_visible=True
    )


def _measure_contrast(pixels: Pixels, window: Window, has_own_limits: bool = True) -> Contrast:
    """Measure all of `pixels`, or the cached tiles that intersect `window`."""
    if isinstance(pixels, TileCache):
        return measure_contrast(pixels[pixels.expand_to_tiles(window)], True, has_own_limits)
    return measure_contrast(pixels, False, has_own_limits)


def _compute_eager_outputs(
    result: PreparedResult, std_plan: Plan | None, report_progress: ProgressCallback
) -> tuple[list[Pixels], list[Pixels]]:
    """Return each layer's result, and its error if there is a `std_plan`."""
    window, views = get_full_window(result.shape), result.list_layer_views()
    if std_plan is None:
        pixels = result.compute_window(window, report_progress)
        return [view.select_pixels(pixels) for view in views], []
    pixels, std = std_plan.compute_with_std(window, report_progress)
    return [view.select_pixels(pixels) for view in views], [view.select_pixels(std) for view in views]


def _create_lazy_outputs(
    result: PreparedResult, std_plan: Plan | None, _: ProgressCallback
) -> tuple[list[Pixels], list[Pixels]]:
    """Return caches in place of the arrays of `_compute_eager_outputs`."""
    views = result.list_layer_views()
    restored: list[Pixels] = []
    errors: list[Pixels] = []
    for view in views:
        if std_plan is None:
            function = view.bind_function(result.compute_window)
            restored.append(TileCache(function, view.shape, view.chunks, 1 / len(views)))
            continue
        # Both layers read one cache of pairs, so that each tile is restored once.
        function, fraction = (
            partial(_compute_pair, view.bind_function(partial(_stack_outputs, std_plan))),
            1 / len(views),
        )
        pairs = TileCache(function, (2, *view.shape), (2, *view.chunks), fraction / 2)
        for caches, index in ((restored, RESULT_INDEX), (errors, STD_INDEX)):
            caches.append(
                TileCache(partial(_read_output, pairs, index), view.shape, view.chunks, fraction / 4)
            )
    return restored, errors


def _stack_outputs(plan: Plan, window: Window, report_progress: ProgressCallback) -> Float32Array:
    return np.stack(plan.compute_with_std(window, report_progress))


def _compute_pair(
    function: WindowFunction, window: Window, report_progress: ProgressCallback
) -> Float32Array:
    return function(window[1:], report_progress)[window[0]]


def _read_output(
    pairs: TileCache, index: int, window: Window, report_progress: ProgressCallback
) -> Float32Array:
    return np.array(pairs.read_window((slice(index, index + 1), *window), report_progress)[0])


def _create_residual(view: LayerView, restored: Pixels) -> Pixels:
    assert view.result.plan
    channel_dim = view.result.request.source.channel_dim
    function = view.bind_function(partial(_read_residual, view.result.plan, channel_dim, restored))
    if isinstance(restored, TileCache):
        return TileCache(function, view.shape, view.chunks, 1 / len(view.result.request.source.names))
    return function(get_full_window(view.shape), ignore_progress)


def _read_residual(
    plan: Plan, channel_dim: int | None, restored: Pixels, window: Window, report_progress: ProgressCallback
) -> Float32Array:
    """Return the residual in a `window` of the plan, which lies in the channel of `restored`."""
    report_progress(0)
    pixels = np.array(restored[tuple(part for dim, part in enumerate(window) if dim != channel_dim)])
    return plan.compute_residual(
        window, pixels if channel_dim is None else np.expand_dims(pixels, channel_dim)
    )


def compute_visible_tiles(
    caches: Sequence[TileCache], window: Window, report_progress: ProgressCallback
) -> None:
    """Compute the tiles of all `caches` that intersect `window`."""
    aggregator = ProgressAggregator(len(caches), report_progress)
    for cache in caches:
        cache.compute_tiles(window, aggregator.create_task_callback())


def _compute_and_measure_latency(
    caches: Sequence[TileCache], window: Window, report_progress: ProgressCallback
) -> float:
    """Compute `window`, and return the expected seconds for another view; 0 if all tiles are cached."""

    def measure_duration(window: Window) -> float:
        start_time = time.monotonic()
        compute_visible_tiles(caches, window, report_progress)
        return time.monotonic() - start_time

    if not caches:
        return 0.0
    latency = measure_duration(window)
    may_include_compilation = (
        compilation_log.message and MAX_SLICE_LATENCY < latency < _MAX_COMPILATION_SECONDS
    )
    if may_include_compilation and (neighbours := caches[0].get_neighbour_windows(window)):
        latency = measure_duration(neighbours[0])
    return 0.0 if caches[0].is_complete else latency


def _create_coarse_levels(
    view: LayerView, data: PixelArray, window: Window, report_progress: ProgressCallback
) -> list[PixelArray]:
    """Return the coarse levels. A restoration conserves flux, so its binned input approximates them."""
    import dask.array as da

    plan, source = view.result.plan, view.result.request.source
    if plan and (stored_levels := source.coarse_levels[view.index]):
        return [da.asarray(level).astype(np.float32) for level in stored_levels]
    levels = create_binned_levels(get_pixels(source.layer_stacks[view.index]) if plan else data, view.axes)
    coarsest_plane = tuple(
        slice(0, size) if axis in "YX" else part
        for axis, part, size in zip(view.axes, window, levels[-1].shape, strict=True)
    )
    levels[-1].compute_tiles(coarsest_plane, report_progress)
    return [level.to_dask() for level in levels]
