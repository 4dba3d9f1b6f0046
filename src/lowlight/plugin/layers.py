"""Conversion of a napari layer to a Stack, and the display properties that a result inherits from it."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Final, NamedTuple, cast

import numpy as np

from lowlight.core.axes import get_default_axes, validate_axes
from lowlight.core.stack import Stack
from lowlight.core.types import Float64Array, PixelArray
from lowlight.plugin.colours import get_colour_metadata
from lowlight.plugin.geometry import LayerProperties, get_stack_geometry

if TYPE_CHECKING:
    from napari.layers import Layer
    from pint import Unit

type LayerLike = Layer | SimpleNamespace
"""A layer, or the attributes of one as napari passes them to a writer."""

AXES_KEY: Final = "axes"
"""The key of a layer's metadata that holds its axis letters."""
NOISE_MODELS_KEY: Final = "noise_models"
"""The key of a layer's metadata that holds a list with one noise model per channel."""
CHANNEL_KEY: Final = "lowlight_channel"
"""The key of a layer's metadata that links it to the other channels of its image."""
# Values of metadata["axes_source"].
AXES_SOURCE_DEFAULT = "a guess: the layer does not name its axes"
AXES_SOURCE_USER = "your choice"

_AXIS_BY_LABEL = {
    **{letter.lower(): letter for letter in "TCZYX"},
    **dict.fromkeys(("time", "frame", "frames"), "T"),
    **dict.fromkeys(("channel", "channels", "ch"), "C"),
    **dict.fromkeys(("depth", "slice"), "Z"),
    "row": "Y",
    "column": "X",
}
# Keys of a layer's metadata that describe the layer and not the image, or that its transform replaces.
_LAYER_KEYS = (AXES_KEY, NOISE_MODELS_KEY, CHANNEL_KEY, "position", "affine")
_OUTPUT_OPERATIONS = ("denoise", "deconvolve", "residual", "detect_defects", "fitted_psf", "fwhm_map")
_GEOMETRY_PROPERTIES = ("scale", "translate", "rotate", "shear", "units", "axis_labels")
_RENDER_PROPERTIES = (
    "rgb",
    "colormap",
    "contrast_limits",
    "gamma",
    "blending",
    "interpolation2d",
    "rendering",
)


class LayerAxes(NamedTuple):
    """One letter per dimension of a layer's data, and a description of where the letters came from."""

    axes: str
    source: str


def unwrap_proxy[T](item: T) -> T:
    """Return a viewer or layer without the proxy that napari passes to plugins, which breaks ``is``."""
    return getattr(item, "__wrapped__", item)


def get_full_resolution_data(layer: LayerLike) -> PixelArray:
    return cast("PixelArray", layer.data[0] if layer.multiscale else layer.data)


def get_operation_name(layer: Layer) -> str | None:
    """Return the operation in the record of `layer`, if it has one."""
    record = layer.metadata.get("lowlight")
    return record.get("operation") if isinstance(record, dict) else None


def is_restoration_output(layer: Layer) -> bool:
    """Return whether `layer` holds a denoised or deconvolved image, or a diagnostic of one."""
    return get_operation_name(layer) in _OUTPUT_OPERATIONS


def is_psf_layer(layer: Layer) -> bool:
    """Return whether `layer` is named as a PSF."""
    return "psf" in layer.name.lower()


def get_layer_axes(layer: LayerLike) -> LayerAxes:
    """Return the first valid axes among the layer's metadata, its axis labels and the default."""
    shape = tuple(get_full_resolution_data(layer).shape)
    sample_axis = "S" if getattr(layer, "rgb", False) else ""
    candidates = [(layer.metadata.get(AXES_KEY), layer.metadata.get("axes_source", "the layer's metadata"))]
    letters = [_AXIS_BY_LABEL.get(str(label).lower(), "") for label in layer.axis_labels]
    if any(letters):
        unnamed_letters = iter(get_default_axes((1,) * (layer.ndim + 2))[:-2])
        labelled_axes = "".join(letter or next(unnamed_letters) for letter in letters)
        if not any(letters[-2:]):
            labelled_axes = labelled_axes[:-2] + "YX"
        candidates.append((labelled_axes + sample_axis, "the layer's axis labels"))
    for axes, source in candidates:
        try:
            return LayerAxes(validate_axes(axes, shape), str(source))
        except ValueError:  # For example, a projection keeps the metadata and drops a dimension.
            continue
    return LayerAxes(get_default_axes((1,) * layer.ndim) + sample_axis, AXES_SOURCE_DEFAULT)


def convert_layer_to_stack(layer: LayerLike, axes: str | None = None) -> Stack:
    """Return the full-resolution pixels of `layer`, uncopied, with its geometry, colours and metadata."""
    data, layer_axes = get_full_resolution_data(layer), get_layer_axes(layer)
    axes = validate_axes(axes, tuple(data.shape)) if axes else layer_axes.axes
    scale, units, geometry = get_stack_geometry(layer, axes, data.shape)
    metadata = {key: value for key, value in layer.metadata.items() if key not in _LAYER_KEYS} | geometry
    metadata["axes_source"] = layer_axes.source if axes == layer_axes.axes else AXES_SOURCE_USER
    if hasattr(layer, "gamma") and not set(axes) & set("CS"):  # Only an Image layer has a gamma.
        metadata.pop("channel_luts", None)
        metadata["display_ranges"] = [[float(limit) for limit in layer.contrast_limits]]
        colours = get_colour_metadata(layer.colormap)
        if "channel_colours" in metadata or colours != {"channel_colours": ["FFFFFF"]}:
            metadata |= colours
    sample_count = len(axes) - len(scale)
    return Stack(data, axes, scale + [1.0] * sample_count, units + [""] * sample_count, metadata)


def convert_world_to_data(layer: Layer, point: Iterable[float], units: Sequence[Unit] | None) -> Float64Array:
    """Return the data coordinates of a world `point` in `units`, which ``world_to_data`` does not convert."""
    coordinates = np.array([0.0] * layer.ndim + list(point))[-layer.ndim :]
    unit_pairs = zip(layer.units[::-1], (units or ())[::-1], strict=False)
    for offset, (layer_unit, world_unit) in enumerate(unit_pairs, 1):
        if layer_unit != world_unit and layer_unit.dimensionality == world_unit.dimensionality:
            coordinates[-offset] = (coordinates[-offset] * world_unit).to(layer_unit).magnitude
    return np.asarray(layer.world_to_data(coordinates))


def get_geometry_properties(layer: Layer) -> LayerProperties:
    """Return the transform, units and axis labels of `layer`."""
    properties = {name: getattr(layer, name) for name in _GEOMETRY_PROPERTIES}
    return properties | {"affine": np.array(layer.affine.affine_matrix)}


def get_display_properties(layer: Layer) -> LayerProperties:
    """Return the transform and the rendering settings of an Image layer."""
    return get_geometry_properties(layer) | {name: getattr(layer, name) for name in _RENDER_PROPERTIES}
