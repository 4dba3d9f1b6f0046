"""The optional layers that show how far to trust a result: its error, residual, defects and PSF."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from napari.utils.colormaps import DirectLabelColormap

from lowlight.api.plan import Plan
from lowlight.core.dask_source import create_lazy_array
from lowlight.core.provenance import create_record
from lowlight.core.slices import get_full_window
from lowlight.core.types import Array, Float32Array, PixelArray
from lowlight.plugin.contrast import Contrast, measure_contrast
from lowlight.plugin.layer_specs import LayerSpec
from lowlight.plugin.layers import AXES_KEY
from lowlight.plugin.pyramid import is_multiscale_required
from lowlight.plugin.results import LayerView, PreparedResult
from lowlight.tiling.defect_settings import DEFECT_BITS
lazy from lowlight.api.deconvolve import DeconvolutionPlan
lazy from lowlight.optics.psf_field import PSFField, compute_node_weights
lazy from lowlight.plugin.local_array import bind_to_local_scheduler

# The kinds that affect single pixels, by label, with a colour. The others affect every pixel.
_DEFECT_LABELS = {1: ("hot_pixels", "red"), 2: ("cosmic_rays", "yellow"), 3: ("bad_lines", "cyan")}
_MAX_FWHM_MAP_SIDE = 64
_OPAQUE_PROPERTIES = {"gamma": 1, "blending": "translucent"}
# In sigmas of the noise.
_RESIDUAL_CONTRAST = Contrast((-4, 4), (-20, 20))


class Diagnostics(NamedTuple):
    """The layers to add besides the result. The fields are keywords of the functions of `lowlight.plugin`."""

    return_std: bool = False
    residual: bool = False
    show_defects: bool = False
    show_psf: bool = False


def _create_metadata(view: LayerView, operation: str) -> dict[str, Any]:
    metadata = view.get_metadata()
    metadata.pop("display_ranges", None)
    return metadata | {"lowlight": create_record(operation, {}, metadata["lowlight"])}


def create_error_spec(
    view: LayerView,
    name: str,
    data: PixelArray | list[PixelArray],
    contrast: Contrast,
    origin: list[int] | None,
) -> LayerSpec:
    """Return the layer of each pixel's expected RMS error, for the result with the suffix `name`."""
    metadata = view.get_metadata()
    metadata.pop("display_ranges", None)
    metadata["lowlight"] = metadata["lowlight"] | {"quantity": "std"}
    overrides = _OPAQUE_PROPERTIES | {"colormap": "inferno", "metadata": metadata}
    return LayerSpec("error", view.index, f"{name} error", data, overrides, contrast, origin)


def create_residual_spec(view: LayerView, name: str, data: PixelArray, origin: list[int] | None) -> LayerSpec:
    """Return the layer of the residual, in sigmas of the noise."""
    overrides = _OPAQUE_PROPERTIES | {"colormap": "gray", "metadata": _create_metadata(view, "residual")}
    return LayerSpec("residual", view.index, f"{name} residual", data, overrides, _RESIDUAL_CONTRAST, origin)


def create_input_specs(result: PreparedResult, diagnostics: Diagnostics) -> tuple[list[LayerSpec], list[str]]:
    """Return the requested layers of defects and PSFs, and a message for each kind that has none."""
    specs: list[LayerSpec] = []
    notes, plan = [], result.plan
    if diagnostics.show_defects and plan:
        specs += _create_defect_specs(result, plan)
        if not specs:
            notes.append("No single pixel was replaced, so there is no layer of defects.")
    if diagnostics.show_psf and isinstance(plan, DeconvolutionPlan):
        specs += [spec for view in result.list_layer_views() for spec in _iterate_psf_specs(view, plan)]
    return specs, notes


def _convert_bits_to_labels(bits: Array) -> Array:
    labels = np.zeros(bits.shape, np.uint8)
    for label, (kind, _) in _DEFECT_LABELS.items():
        labels[bits & DEFECT_BITS[kind] != 0] = label
    return labels


def _create_defect_specs(result: PreparedResult, plan: Plan) -> list[LayerSpec]:
    """Return Labels layers of the replaced pixels. A lazy one is hidden, as showing it repeats the search."""
    kinds = [kind for kind, _ in _DEFECT_LABELS.values()]
    if plan.defects is None or not (result.is_lazy or plan.defects.report["counts"].keys() & kinds):
        return []
    labels: PixelArray
    if result.is_lazy:
        labels = plan.defects.get_map().map_blocks(_convert_bits_to_labels, meta=np.empty(0, np.uint8))
    else:
        labels = _convert_bits_to_labels(plan.defects.get_map_source()[get_full_window(result.shape)])
    colours = {None: "transparent"} | {label: colour for label, (_, colour) in _DEFECT_LABELS.items()}
    specs = []
    for view in result.list_layer_views():
        data, metadata = view.select_pixels(labels), _create_metadata(view, "detect_defects")
        if view.axes.endswith("S"):  # A Labels layer has no RGB form.
            data, metadata[AXES_KEY] = data.max(axis=-1), view.axes[:-1]
        overrides = {
            "metadata": metadata,
            "colormap": DirectLabelColormap(color_dict=colours),
            "features": {"index": list(_DEFECT_LABELS), "defect": [kind.replace("_", " ") for kind in kinds]},
            "opacity": 1,
        }
        if isinstance(data, np.ndarray):
            specs.append(LayerSpec("defects", view.index, "defects", data, overrides, is_visible=True))
        else:
            levels = _add_empty_level(bind_to_local_scheduler(data), metadata[AXES_KEY])
            specs.append(LayerSpec("defects", view.index, "defects", levels, overrides))
    return specs


def _add_empty_level(labels: PixelArray, axes: str) -> PixelArray | list[PixelArray]:
    """Make a very large plane multiscale, so that napari searches for defects only when it is zoomed in."""
    if not is_multiscale_required(labels.shape, axes):
        return labels
    levels, shape = [labels], labels.shape
    while is_multiscale_required(shape, axes):
        shape = tuple(
            max(size // 2, 1) if axis in "YX" else size for axis, size in zip(axes, shape, strict=True)
        )
        levels.append(create_lazy_array(np.broadcast_to(np.uint8(0), shape), -1, f"no-defects-{shape}"))
    return levels


def _iterate_psf_specs(view: LayerView, plan: DeconvolutionPlan) -> Iterator[LayerSpec]:
    """Yield the PSFs of one layer, each followed by its FWHM map if it varies."""
    entries = view.select_entries(list(zip(plan.psfs, plan.psf_fields, strict=True)))
    period = plan.mosaic.period if plan.mosaic else 1
    for index, (kernel, field) in enumerate(entries):
        name = f"PSF {index}" if len(entries) > 1 else "PSF"
        kernel = kernel[0] if len(kernel) == 1 else kernel
        metadata = {"lowlight": create_record("fitted_psf", {}, plan.record), AXES_KEY: "ZYX"[-kernel.ndim :]}
        peak, steps = float(kernel.max()), (1, period, period)[-kernel.ndim :]
        overrides = {"colormap": "magma", "gamma": 0.5, "metadata": metadata}
        yield LayerSpec(
            "psf", view.index, name, kernel, overrides, Contrast((0, peak), (0, peak)), steps=steps
        )
        if field:
            yield _create_fwhm_spec(view, f"{name} FWHM", field, period)


def _create_fwhm_spec(view: LayerView, name: str, field: PSFField, period: int) -> LayerSpec:
    """Return the lateral FWHM in pixels, interpolated on a coarse grid that covers the layer."""
    axes = view.axes.removesuffix("S")
    sizes, field_axes = dict(zip(axes, view.shape, strict=False)), "ZYX"[-field.ndim :]
    counts = {axis: min(size, _MAX_FWHM_MAP_SIDE) if axis in "YX" else size for axis, size in sizes.items()}
    steps = {axis: sizes[axis] / count for axis, count in counts.items()}
    widths: Float32Array = period * field.compute_fwhm_map()
    for axis, nodes in zip(field_axes, field.positions, strict=True):
        coordinates = (np.arange(counts[axis]) + 0.5) * steps[axis] - 0.5
        weights = compute_node_weights(nodes * (period if axis in "YX" else 1), coordinates)
        widths = np.tensordot(widths, weights, (0, 0))
    widths = widths.transpose([field_axes.index(axis) for axis in axes if axis in field_axes])
    widths = widths[tuple(slice(None) if axis in field_axes else None for axis in axes)]
    metadata = {"lowlight": create_record("fwhm_map", {}, view.result.metadata["lowlight"]), AXES_KEY: axes}
    return LayerSpec(
        "fwhm",
        view.index,
        name,
        np.broadcast_to(widths, tuple(counts.values())),
        _OPAQUE_PROPERTIES | {"colormap": "viridis", "rgb": False, "metadata": metadata},
        measure_contrast(widths, is_sample=False),
        [(step - 1) / 2 for step in steps.values()],
        list(steps.values()),
    )
