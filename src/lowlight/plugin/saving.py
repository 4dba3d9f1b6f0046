"""Stream a `PreparedResult` to one file, and open that file as its layers."""

from dataclasses import replace
from pathlib import Path

import lowlight
from lowlight import formats
from lowlight.api.batch_jobs import is_fits_path
from lowlight.api.plan import Plan
from lowlight.core.dask_source import create_lazy_array, is_dask_array
from lowlight.core.progress import ProgressAggregator, ProgressCallback
from lowlight.core.stack import Stack
from lowlight.core.types import PixelArray
from lowlight.plugin.contrast import Contrast, drop_display_ranges, measure_contrast
from lowlight.plugin.diagnostic_layers import Diagnostics, create_error_spec, create_input_specs
from lowlight.plugin.layer_data import read_contrast_sample
from lowlight.plugin.layer_specs import ResultLayers
from lowlight.plugin.layers import NOISE_MODELS_KEY
from lowlight.plugin.pyramid import build_pyramid
from lowlight.plugin.requests import Request
from lowlight.plugin.result_layers import NAME_SUFFIXES, create_result_spec
from lowlight.plugin.results import LayerView, PreparedResult
from lowlight.plugin.tile_cache import ComputedSource


def get_error_path(path: Path) -> Path | None:
    """Return the file for the error of a result in `path`; None if it is the ERR extension of `path`."""
    suffix = formats.get_image_suffix(path.name)
    return None if is_fits_path(path) else path.with_name(f"{path.name[: -len(suffix)]} error{suffix}")


def validate_output_paths(request: Request, path: Path, diagnostics: Diagnostics) -> None:
    """Raise before any work if a file cannot be written. A dialog has confirmed overwriting only `path`."""
    input_paths = [file for stack in request.source.layer_stacks for file in stack.metadata.get("files", ())]
    formats.validate_image_output(path, overwrite=True, input_paths=input_paths)
    if diagnostics.return_std and (error_path := get_error_path(path)) and error_path.exists():
        raise FileExistsError(f"{error_path} already exists; choose another name")


def save_result(
    result: PreparedResult,
    path: Path,
    diagnostics: Diagnostics,
    report_progress: ProgressCallback,
    raise_if_cancelled: ProgressCallback,
) -> ResultLayers:
    """Stream the whole result to `path`, and open that file. `raise_if_cancelled` is called within tiles."""
    operation, views = result.request.operation, result.list_layer_views()
    metadata = result.metadata.copy()
    metadata.pop(NOISE_MODELS_KEY, None)
    template, error_levels = replace(result.stack, metadata=metadata), None
    if diagnostics.return_std and result.plan:
        error_levels = _write_with_error(result.plan, template, path, report_progress)
    else:
        source = ComputedSource(result.compute_window, result.shape, raise_if_cancelled)
        data = create_lazy_array(source, result.chunks, f"{operation}-file-{result.token}")
        lowlight.write(path, replace(template, data=data), overwrite=True, progress=report_progress)

    saved = lowlight.read(path)
    levels, specs = _open_levels(saved, path, template.axes), []
    for view in views:
        spec = create_result_spec(view, *_select_levels(view, levels, result.has_own_contrast))
        spec.overrides["metadata"]["files"] = saved.metadata["files"]
        specs.append(spec)
    if error_levels:
        name = NAME_SUFFIXES[operation]
        specs += [create_error_spec(view, name, *_select_levels(view, error_levels), None) for view in views]
    input_specs, notes = create_input_specs(result, diagnostics)
    return ResultLayers(specs + input_specs, notes=notes)


def _write_with_error(
    plan: Plan[Stack], template: Stack, path: Path, report_progress: ProgressCallback
) -> list[PixelArray]:
    """Write the result and its error, restoring each tile once, and return the levels of the stored error."""
    error_path = get_error_path(path)
    with plan.open_result_with_std(path.parent) as (restored, std):
        metadata = drop_display_ranges(template.metadata)
        metadata["lowlight"] = std.metadata["lowlight"]
        stacks = [
            replace(template, data=restored.data),
            replace(template, data=std.data, metadata=metadata),
        ]
        if error_path is None:
            formats.write_all(path, stacks, overwrite=True, progress=report_progress)
            error = replace(lowlight.read(path), data=formats.read_variance(path) ** 0.5)
            return build_pyramid(error)
        aggregator = ProgressAggregator(2, report_progress)
        lowlight.write(path, stacks[0], overwrite=True, progress=aggregator.create_task_callback())
        lowlight.write(error_path, stacks[1], progress=aggregator.create_task_callback())
    return _open_levels(lowlight.read(error_path), error_path, template.axes)


def _open_levels(saved: Stack, path: Path, axes: str) -> list[PixelArray]:
    """Return the levels of `saved` with the dimensions in the order of `axes`, which a format may change."""
    levels = build_pyramid(saved, formats.read_levels(path))
    if saved.axes == axes or sorted(saved.axes) != sorted(axes):
        return levels
    return [level.transpose([saved.axes.index(axis) for axis in axes]) for level in levels]


def _select_levels(
    view: LayerView, levels: list[PixelArray], has_own_limits: bool = True
) -> tuple[PixelArray | list[PixelArray], Contrast]:
    """Return the data and the contrast of one layer."""
    layer_levels = [view.select_pixels(level) for level in levels]
    sample = read_contrast_sample(layer_levels[0], view.axes)
    contrast = measure_contrast(sample, is_dask_array(layer_levels[0]), has_own_limits)
    return layer_levels if len(layer_levels) > 1 else layer_levels[0], contrast
