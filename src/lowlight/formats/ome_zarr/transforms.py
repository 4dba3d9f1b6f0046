"""The axes and coordinate transformations of a multiscale image, in OME-Zarr 0.1 to 0.6."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowlight.core.metadata import Affine, Metadata
from lowlight.core.types import Array
from lowlight.formats.image_entry import make_axes_unique
from lowlight.formats.units import AxisStep, parse_step

type JsonObject = Mapping[str, Any]
"""Attributes as the file has them. They are not validated: `open_file` reports errors in using them."""

_AXES_BY_TYPE = {"time": "T", "channel": "C"}


class Geometry(NamedTuple):
    axes: str
    steps: dict[str, AxisStep | None]
    metadata: Metadata
    notes: tuple[str, ...]


class _UnsupportedTransformError(Exception):
    pass


def get_reference(transform: JsonObject, end: str, field: str) -> str | None:
    """Return the ``name`` or ``path`` of the `end` of `transform`. Drafts of 0.6 have a string for either."""
    reference = transform.get(end)
    return reference.get(field) if isinstance(reference, Mapping) else reference


def parse_geometry(
    multiscale: JsonObject,
    ndim: int,
    scene_transforms: Sequence[JsonObject],
    read_array: Callable[[str], Array],
) -> Geometry:
    """Return the geometry of the first level. `read_array` reads parameters that are stored by path."""
    systems = {system["name"]: system["axes"] for system in multiscale.get("coordinateSystems", ())}
    transforms = list(multiscale["datasets"][0].get("coordinateTransformations") or ())
    shared_transforms = multiscale.get("coordinateTransformations") or ()
    if systems:
        name = get_reference(transforms[0], "output", "name") if transforms else None
        name = name if name in systems else next(iter(systems))
        specs, visited_names = systems[name], {name}
        # Follow the first chain of transformations from the array's own system.
        while chain := [
            item
            for item in shared_transforms
            if get_reference(item, "input", "name") == name
            and get_reference(item, "output", "name") in systems.keys() - visited_names
        ]:
            transforms.append(chain[0])
            visited_names.add(name := get_reference(chain[0], "output", "name"))
        output_specs = systems[name]
    else:
        # Before version 0.4, axes were strings or implicit.
        specs = multiscale.get("axes") or list("tczyx"[-ndim:])
        output_specs = specs = [spec if isinstance(spec, dict) else {"name": spec} for spec in specs]
        transforms += shared_transforms
    if len(specs) != ndim:
        raise ValueError(f"it declares {len(specs)} axes for an array of {ndim} dimensions")
    axes, notes = _parse_axes(specs), []

    # Leading transformations that only scale and translate become the steps and the position.
    aligned, remainder = np.eye(ndim + 1), np.eye(ndim + 1)
    for transform in _flatten_sequences([*transforms, *scene_transforms[:1]]):
        try:
            remainder = _build_matrix(transform, ndim, read_array) @ remainder
        except _UnsupportedTransformError:
            notes.append(f"The coordinate transformation {transform.get('type')!r} was not applied.")
            output_specs = specs
            break
        linear = remainder[:-1, :-1]
        if np.array_equal(linear, np.diag(np.diag(linear))) and (np.diag(linear) > 0).all():
            aligned, remainder = remainder @ aligned, np.eye(ndim + 1)
    units = [spec.get("unit") for spec in (output_specs if len(output_specs) == ndim else specs)]
    scale = np.diag(aligned)[:-1]
    steps = {axis: parse_step(size, unit) for axis, size, unit in zip(axes, scale, units, strict=True)}
    if unitless_axes := [
        axis for axis, size in zip(axes, scale, strict=True) if size != 1 and not steps[axis]
    ]:
        notes.append(
            f"The scale of {', '.join(unitless_axes)} has no known unit, so it is treated as uncalibrated."
        )
    # From the file's units to those of the stack, which are pixels on an uncalibrated axis.
    factors = np.array([*(step.size if step else 1 for step in steps.values()), 1]) / np.diag(aligned)
    metadata = Metadata()
    if position := {
        axis: value for axis, value in zip(axes, (aligned[:, -1] * factors).tolist(), strict=False) if value
    }:
        metadata["position"] = {
            axis: position.get(axis, 0.0) for axis in axes if axis in position or axis in "ZYX"
        }
    if not np.array_equal(remainder, np.eye(ndim + 1)):
        dims = [dim for dim, axis in enumerate(axes) if axis != "C"]
        matrix = (factors[:, None] * remainder / factors)[np.ix_([*dims, ndim], [*dims, ndim])]
        metadata["affine"] = Affine(axes=axes.replace("C", ""), matrix=matrix.tolist())
    return Geometry(axes, steps, metadata, tuple(notes))


def _flatten_sequences(transforms: Sequence[JsonObject]) -> list[JsonObject]:
    return [
        item
        for transform in transforms
        for item in (
            _flatten_sequences(transform["transformations"])
            if transform.get("type") == "sequence"
            else [transform]
        )
    ]


def _build_matrix(transform: JsonObject, ndim: int, read_array: Callable[[str], Array]) -> Array:
    """Return the homogeneous matrix of `transform`, which must map `ndim` dimensions to as many."""
    kind, matrix = str(transform.get("type")), np.eye(ndim + 1)
    shapes = dict.fromkeys(("scale", "translation", "mapAxis"), (ndim,)) | {
        "rotation": (ndim, ndim),
        "affine": (ndim, ndim + 1),
    }
    if kind == "identity":
        return matrix
    if kind not in shapes:
        raise _UnsupportedTransformError
    values = np.asarray(transform[kind] if kind in transform else read_array(transform["path"]), float)
    if values.shape != shapes[kind]:
        raise _UnsupportedTransformError
    if kind == "scale":
        matrix[:-1, :-1] = np.diag(
            np.where(values == 0, 1, values)
        )  # some writers give 0 for an unknown step
    elif kind == "translation":
        matrix[:-1, -1] = values
    elif kind == "mapAxis":
        matrix[:-1] = matrix[values.astype(int)]
    else:
        matrix[:-1, : len(values[0])] = values
    return matrix


def _parse_axes(axis_specs: Sequence[JsonObject]) -> str:
    """Return each axis's name if it is one of TCZYX, and otherwise a letter for its type."""
    spatial_letters = iter("XYZ")
    letters = []
    for spec in reversed(axis_specs):
        name, axis_type = str(spec.get("name")).upper(), str(spec.get("type"))
        is_spatial = axis_type in ("space", "array")
        type_letter = next(spatial_letters, "?") if is_spatial else _AXES_BY_TYPE.get(axis_type, "?")
        letters.append(name if name in set("TCZYX") else type_letter)
    return make_axes_unique("".join(reversed(letters)))
