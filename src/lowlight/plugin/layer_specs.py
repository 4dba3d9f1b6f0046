"""Layers that were computed on a worker thread, and their addition to a viewer."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer

from lowlight.core.types import PixelArray
from lowlight.plugin.channels import create_channel_tags, get_channel_dim, get_image_name
from lowlight.plugin.contrast import Contrast
from lowlight.plugin.geometry import LayerProperties, move_to_origin
from lowlight.plugin.layers import AXES_KEY, CHANNEL_KEY, get_display_properties, get_geometry_properties
from lowlight.plugin.preview import PreviewLayer
from lowlight.plugin.tile_cache import TileCache
from lowlight.plugin.viewport import get_layer_controller

type LayerKind = Literal["result", "error", "residual", "defects", "psf", "fwhm"]

_source_by_output: weakref.WeakKeyDictionary[Layer, weakref.ref[Layer]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """A layer to add above its source."""

    kind: LayerKind
    source_index: int
    name_suffix: str
    data: PixelArray | list[PixelArray]
    """A list holds multiscale levels."""
    overrides: LayerProperties
    """The properties that differ from the source's."""
    contrast: Contrast | None = None
    origin: Sequence[float] | None = None
    """The coordinates in the source of the first pixel, unless they are 0."""
    steps: Sequence[float] | None = None
    """The size of a pixel in pixels of the source, unless it is 1."""
    is_visible: bool = False


@dataclass(frozen=True)
class ResultLayers:
    """Layers whose visible part is already computed, so that adding them does not block."""

    specs: list[LayerSpec]
    """One result per source, followed by the diagnostic layers."""
    slice_latency: float = 0.0
    """The seconds for which napari will block when a slider moves to uncached planes."""
    notes: list[str] = field(default_factory=list)
    caches: list[TileCache] = field(default_factory=list)
    """The sources of the lazy results."""


def get_source_layer(layer: Layer) -> Layer | None:
    """Return the layer from which `add_layers` derived `layer`, if that still exists."""
    reference = _source_by_output.get(layer)
    return reference() if reference else None


def add_layers(
    viewer: ViewerModel, sources: Sequence[Layer], layers: ResultLayers, previews: Sequence[PreviewLayer] = ()
) -> dict[LayerKind, list[Layer]]:
    """Add `layers` with the current names, transforms and rendering of `sources`, and return them by kind.

    The layers of `previews` are reused, because napari blocks for a garbage collection on every removal.
    """
    controller = get_layer_controller(viewer)
    if any(source.blending == "additive" for source in sources):
        for layer in viewer.layers:  # Otherwise the canvas adds the input and earlier results to the result.
            if layer in sources or get_source_layer(layer) in sources:
                layer.visible = False
    _link_channels(sources, layers.specs)
    added_layers: dict[LayerKind, list[Layer]] = {}
    for spec in layers.specs:
        source = sources[spec.source_index]
        preview = previews[spec.source_index] if spec.source_index < len(previews) else None
        layer = _add_hidden_layer(viewer, source, spec, preview)
        _source_by_output[layer] = weakref.ref(source)
        if spec.contrast:
            _set_contrast_range(layer, source, spec.contrast)
        if spec.is_visible:
            controller.show_unless_blocking(layer)
        added_layers.setdefault(spec.kind, []).append(layer)
    viewer.layers.selection.active = added_layers["result"][-1]
    controller.prefetch_neighbours()
    return added_layers


def _link_channels(sources: Sequence[Layer], specs: Sequence[LayerSpec]) -> None:
    """Tag the layers of each kind as the channels of one image, if there is one per source."""
    for kind in {spec.kind for spec in specs} if len(sources) > 1 else ():
        channels = [spec for spec in specs if spec.kind == kind]
        if len(channels) == len(sources):
            name = f"{get_image_name(sources)} {channels[0].name_suffix}"
            channel_dim = get_channel_dim(sources[0].metadata, channels[0].overrides["metadata"][AXES_KEY])
            for spec, tag in zip(
                channels, create_channel_tags(name, len(channels), channel_dim), strict=True
            ):
                spec.overrides["metadata"] = spec.overrides["metadata"] | {CHANNEL_KEY: tag}


def _add_hidden_layer(
    viewer: ViewerModel, source: Layer, spec: LayerSpec, preview: PreviewLayer | None
) -> Layer:
    """Add the layer hidden, because a visible one computes a plane before it has the slider positions."""
    if spec.kind == "psf":
        properties = _get_kernel_geometry(source, np.shape(spec.data), spec.steps)
    else:
        properties = (get_geometry_properties if spec.kind == "defects" else get_display_properties)(source)
        if spec.origin:
            properties = move_to_origin(properties, spec.origin, spec.steps)
    properties |= spec.overrides
    properties |= {"name": f"{source.name} {spec.name_suffix}", "multiscale": isinstance(spec.data, list)}
    if spec.contrast and spec.contrast.limits:
        properties["contrast_limits"] = spec.contrast.limits
    if spec.kind == "defects":
        return viewer.add_labels(spec.data, cache=False, visible=False, **properties)
    if spec.kind == "result" and preview and preview.layer is not None and not properties["multiscale"]:
        return preview.convert_to_result(spec.data, properties)
    return viewer.add_image(spec.data, cache=False, visible=False, **properties)


def _get_kernel_geometry(
    source: Layer, shape: Sequence[int], steps: Sequence[float] | None
) -> LayerProperties:
    """Return the transform that centres a kernel of `shape` on `source`, with the same orientation."""
    ndim, source_shape = len(shape), source.level_shapes[0]
    scale = (source.scale * np.sign(np.diag(source.affine.linear_matrix)))[-ndim:]
    scale = np.where(scale, scale, source.scale[-ndim:]) * (steps or 1)
    centre = np.array(source.data_to_world(source_shape // 2))[-ndim:]
    return {
        "scale": scale,
        "translate": centre - scale * (np.array(shape) // 2),
        "units": source.units[-ndim:],
        "rgb": False,
    }


def _set_contrast_range(layer: Layer, source: Layer, contrast: Contrast) -> None:
    bounds = [*contrast.value_range, *layer.contrast_limits]
    if contrast.limits is None:
        bounds += source.contrast_limits_range
    layer.contrast_limits_range = (min(bounds), max(bounds))
