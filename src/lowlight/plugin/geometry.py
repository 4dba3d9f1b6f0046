"""Conversion between a layer's transform and the scale, ``position`` and ``affine`` of a Stack."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from napari.settings import get_settings
from napari.utils.transforms import CompositeAffine

from lowlight.core.metadata import Affine, Metadata
from lowlight.core.stack import Stack
from lowlight.core.types import Float64Array
from lowlight.formats.row_order import is_bottom_up

if TYPE_CHECKING:
    from pint import Unit

    from lowlight.plugin.layers import LayerLike

type LayerProperties = dict[str, Any]
"""Keywords of ``add_image``, whose values have unrelated types."""

_ANGULAR_UNITS = ("arcsecond", "arcminute", "degree", "radian", "milliarcsecond")


class StackGeometry(NamedTuple):
    """A layer's transform in the units of a Stack, with one `scale` and one unit per layer dimension."""

    scale: list[float]
    units: list[str]
    metadata: Metadata
    """``position`` and ``affine``, unless they are the identity."""


def _convert_unit(unit: Unit) -> tuple[float, str]:
    """Return the size of a layer's `unit` in the corresponding unit of a Stack, and that unit."""
    if unit.dimensionality == {"[length]": 1}:
        stack_unit = "um"
    elif unit.dimensionality == {"[time]": 1}:
        stack_unit = "s"
    elif str(unit) in _ANGULAR_UNITS:
        stack_unit = "arcsec"
    else:
        return 1.0, ""
    return float((1.0 * unit).to(stack_unit).magnitude), stack_unit


def _round_values(values: Float64Array) -> list[float]:
    """Remove the rounding error of a unit conversion."""
    return [float(f"{value:.12g}") for value in values]


def _create_row_flip(ndim: int, row_dim: int, row_count: int, step: float, origin: float) -> Float64Array:
    """Return the homogeneous matrix that mirrors an image's rows about its centre. It is its own inverse."""
    flip = np.eye(ndim + 1)
    flip[row_dim, row_dim], flip[row_dim, -1] = -1, 2 * origin + (row_count - 1) * step
    return flip


def get_stack_geometry(layer: LayerLike, axes: str, shape: Sequence[int]) -> StackGeometry:
    """Return the geometry of `layer`, whose data have `axes` and `shape`, without a FITS display flip."""
    scale, translate = np.array(layer.scale, float), np.array(layer.translate, float)
    ndim, row_dim = len(scale), axes.find("Y")
    matrix = np.array(getattr(layer.affine, "affine_matrix", layer.affine), float)
    if is_bottom_up(layer.metadata) and 0 <= row_dim < ndim and matrix[row_dim, row_dim] < 0:
        matrix = _create_row_flip(ndim, row_dim, shape[row_dim], scale[row_dim], translate[row_dim]) @ matrix
    # napari rotates and shears before it translates, and a Stack's affine acts after the position.
    linear = CompositeAffine(scale=np.sign(scale), rotate=layer.rotate, shear=layer.shear).linear_matrix
    about_origin = np.eye(ndim + 1)
    about_origin[:-1, :-1], about_origin[:-1, -1] = linear, translate - linear @ translate
    factors, units = zip(*map(_convert_unit, layer.units), strict=True)
    conversion = np.array([*factors, 1])
    matrix = conversion[:, None] * (matrix @ about_origin) / conversion
    metadata = Metadata()
    if translate.any() or "position" in layer.metadata:
        stated_axes = {"Z", "Y", "X", *layer.metadata.get("position", ())}
        metadata["position"] = {
            axis: coordinate
            for axis, coordinate in zip(axes, _round_values(translate * factors), strict=False)
            if coordinate or axis in stated_axes
        }
    if not np.allclose(matrix, np.eye(ndim + 1), rtol=0, atol=1e-7):
        metadata["affine"] = Affine(axes=axes[:ndim], matrix=matrix.tolist())
    return StackGeometry(_round_values(np.abs(scale) * factors), list(units), metadata)


def get_layer_geometry(stack: Stack, layer_axes: str) -> LayerProperties:
    """Return the transform, units and labels of a layer that has the `layer_axes` of `stack`."""
    dims, ndim = [stack.axes.index(axis) for axis in layer_axes], len(layer_axes)
    position = stack.metadata.get("position", {})
    scale, translate = [stack.scale[dim] for dim in dims], [position.get(axis, 0.0) for axis in layer_axes]
    matrix = np.eye(ndim + 1)
    if affine := stack.metadata.get("affine"):
        shared_axes = [axis for axis in affine["axes"] if axis in layer_axes]
        stored_indices = [*map(affine["axes"].index, shared_axes), -1]
        indices = [*map(layer_axes.index, shared_axes), -1]
        matrix[np.ix_(indices, indices)] = np.array(affine["matrix"])[np.ix_(stored_indices, stored_indices)]
    if is_bottom_up(stack.metadata) and get_settings().application.vertical_axis_orientation == "down":
        # The transform is flipped, and not the pixels, because the WCS refers to the stored row order.
        row_dim = layer_axes.index("Y")
        row_count = stack.data.shape[dims[row_dim]]
        matrix = _create_row_flip(ndim, row_dim, row_count, scale[row_dim], translate[row_dim]) @ matrix
    return {
        "scale": scale,
        "translate": translate,
        "affine": matrix,
        "units": [stack.units[dim] or "pixel" for dim in dims],
        "axis_labels": list(layer_axes),
    }


def move_to_origin(
    properties: LayerProperties, origin: Sequence[float], steps: Sequence[float] | None = None
) -> LayerProperties:
    """Return `properties` for data that start at the pixel `origin`, and advance by `steps` pixels."""
    transform = CompositeAffine(
        scale=properties["scale"], rotate=properties["rotate"], shear=properties["shear"]
    )
    ndim = len(transform.linear_matrix)
    return properties | {
        "translate": properties["translate"] + transform.linear_matrix @ origin[:ndim],
        "scale": np.multiply(properties["scale"], steps[:ndim] if steps else 1),
    }
