"""The JSON embedded in every output: the record of settings, and metadata that the format cannot express."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, cast

from lowlight.core.axes import validate_axes
from lowlight.core.metadata import Metadata
from lowlight.core.provenance import encode_json, upgrade_record
from lowlight.core.stack import Stack
from lowlight.core.types import ArraySource
from lowlight.formats.acquisition import parse_position
from lowlight.formats.axis_mapping import AxisMappedSource, AxisMapping
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.limits import FileError, parse_json, validate_json_size
from lowlight.formats.units import AxisStep, parse_stack_step
from lowlight.version import __version__

EMBEDDED_FORMAT = 1
DISPLAY_KEYS = ("channel_colours", "channel_luts", "display_ranges")
_EMBEDDED_KEYS = (
    *("lowlight", "channel_names", "optics", "header_gain", "fits_header", "fits_tables"),
    *("position", "affine", "well", "cfa_pattern", *DISPLAY_KEYS),
)
# A format's own step that differs from the embedded one by more than this was changed by another program.
_STEP_TOLERANCE = 1e-5


class _EmbeddedDocument(TypedDict):
    format: int
    version: str
    axes: str
    shape: tuple[int, ...]
    scale: tuple[float, ...]
    units: tuple[str, ...]
    stored: dict[str, str]
    metadata: Metadata


def encode_embedded_metadata(stack: Stack, mapping: AxisMapping, excluded_keys: tuple[str, ...] = ()) -> str:
    """Return the JSON for `stack` stored with `mapping`, as one line of printable ASCII."""
    document = _EmbeddedDocument(
        format=EMBEDDED_FORMAT,
        version=__version__,
        axes=stack.axes,
        shape=mapping.shape,
        scale=stack.scale,
        units=stack.units,
        stored=mapping.groups,
        metadata=_select_metadata(stack.metadata, excluded_keys),
    )
    text = encode_json(document).replace("\x7f", "\\u007f")
    validate_json_size("stack", len(text))  # otherwise the output could not be read
    return text


def apply_embedded_metadata(path: Path | str, entry: ImageEntry) -> ImageEntry:
    """If Lowlight wrote `entry`, return it with the axes, calibration and metadata of the original stack."""
    if entry.embedded_json is None:
        return entry
    try:
        return _apply_document(entry, parse_json(path, entry.embedded_json))
    except FileError:
        raise
    except ValueError, TypeError, KeyError, AttributeError:
        note = "Lowlight's record in this file is damaged or from a newer version, and was ignored."
        return replace(entry, notes=(*entry.notes, note))


def _select_metadata(metadata: Mapping[str, object], excluded_keys: tuple[str, ...] = ()) -> Metadata:
    keys = (key for key in _EMBEDDED_KEYS if key in metadata and key not in excluded_keys)
    return cast(Metadata, {key: metadata[key] for key in keys})


def _apply_document(entry: ImageEntry, document: _EmbeddedDocument) -> ImageEntry:
    if document["format"] != EMBEDDED_FORMAT:
        raise ValueError(f"format is {document['format']!r}, expected {EMBEDDED_FORMAT}")
    shape, metadata = tuple(document["shape"]), _select_metadata(document["metadata"])
    if isinstance(metadata.get("lowlight"), dict):
        metadata["lowlight"] = upgrade_record(metadata["lowlight"])
    mapping = AxisMapping(validate_axes(document["axes"], shape), shape, document["stored"])
    # Other programs copy the JSON unchanged when they crop, reorder or calibrate an image.
    # In that case the format's own metadata takes precedence.
    expected_sizes = [pair for pair in zip(mapping.groups, mapping.stored_shape, strict=True) if pair[1] > 1]
    actual_sizes = [pair for pair in zip(entry.axes, entry.source.shape, strict=True) if pair[1] > 1]
    if expected_sizes != actual_sizes:
        return replace(entry, metadata=entry.metadata | {"lowlight": metadata["lowlight"]})
    stored_axes = {group: stored_axis for stored_axis, group in mapping.groups.items()}
    steps = {}
    for axis, scale, unit in zip(mapping.axes, document["scale"], document["units"], strict=True):
        embedded_step = parse_stack_step(axis, scale, unit)
        native_step = entry.steps.get(stored_axes.get(axis, ""))
        is_recalibrated = native_step and not (
            embedded_step and math.isclose(embedded_step.size, native_step.size, rel_tol=_STEP_TOLERANCE)
        )
        steps[axis] = native_step if is_recalibrated else AxisStep(float(scale), str(unit))
    metadata |= cast(Metadata, {key: value for key, value in entry.metadata.items() if key in DISPLAY_KEYS})
    if position := _merge_positions(metadata.get("position"), entry.metadata.get("position", {})):
        metadata["position"] = position
    return replace(
        entry,
        levels=[_map_level(source, entry.axes, mapping) for source in entry.levels],
        axes=mapping.axes,
        steps=steps,
        metadata=entry.metadata | metadata | {"axes_source": "Lowlight's record in the file"},
    )


def _merge_positions(embedded_position: object, native_position: Mapping[str, float]) -> dict[str, float]:
    """Prefer the embedded coordinates, which are exact, unless another program has moved the image."""
    position = parse_position(embedded_position)
    for axis, coordinate in native_position.items():
        if not math.isclose(position.get(axis, 0), coordinate, rel_tol=1e-9, abs_tol=1e-9):
            position[axis] = coordinate
    return position


def _map_level(source: ArraySource, source_axes: str, mapping: AxisMapping) -> ArraySource:
    """Return one pyramid level in the axes of the original stack."""
    plane_sizes = {
        group: source.shape[source_axes.index(stored_axis)]
        for stored_axis, group in mapping.groups.items()
        if group in ("Y", "X") and stored_axis in source_axes
    }
    shape = tuple(plane_sizes.get(axis, mapping.get_size(axis)) for axis in mapping.axes)
    if shape == tuple(source.shape) and mapping.stored_order == sorted(mapping.stored_order):
        return source
    return AxisMappedSource(source, replace(mapping, shape=shape))
