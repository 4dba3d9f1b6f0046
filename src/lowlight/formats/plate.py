"""The layout of a plate, from the ``metadata["well"]`` of its images."""

from collections.abc import Sequence
from typing import NamedTuple

from lowlight.core.metadata import Plate, Well
from lowlight.formats.acquisition import format_row_name

# The size of a 3456-well plate.
_STANDARD_ROWS = [format_row_name(index) for index in range(48)]
_STANDARD_COLUMNS = [str(index + 1) for index in range(72)]


class PlateLayout(NamedTuple):
    plate: Plate
    fields: dict[tuple[int, int], dict[int, int]]
    """For the row and column index of each well that has images: the image index of each field."""


def build_plate_layout(wells: Sequence[Well | None]) -> PlateLayout | None:
    """Return the layout; None unless each image is a distinct field of one plate."""
    located_wells = [well for well in wells if well]
    keys = [(str(well["row"]), str(well["column"]), int(well.get("field", 0))) for well in located_wells]
    if len(set(keys)) < len(wells) or not all(row.isalnum() and column.isalnum() for row, column, _ in keys):
        return None
    stated_plate = located_wells[0].get("plate") or Plate(name="", rows=[], columns=[])
    plate = Plate(
        name=stated_plate["name"],
        rows=_complete_names(stated_plate["rows"], [key[0] for key in keys], _STANDARD_ROWS),
        columns=_complete_names(stated_plate["columns"], [key[1] for key in keys], _STANDARD_COLUMNS),
    )
    fields: dict[tuple[int, int], dict[int, int]] = {}
    for image_index, (row, column, field) in enumerate(keys):
        fields.setdefault((plate["rows"].index(row), plate["columns"].index(column)), {})[field] = image_index
    return PlateLayout(plate, fields)


def find_standard_indices(plate: Plate) -> tuple[list[int], list[int]]:
    """Return the index on a physical plate of each row and column: B is row 1 even if A is not listed."""
    return _find_indices(plate["rows"], _STANDARD_ROWS), _find_indices(plate["columns"], _STANDARD_COLUMNS)


def _find_indices(names: list[str], standard_names: list[str]) -> list[int]:
    names = [name.upper().lstrip("0") for name in names]
    is_standard = set(names) <= set(standard_names) and len(set(names)) == len(names)
    return list(map(standard_names.index, names) if is_standard else range(len(names)))


def _complete_names(stated_names: list[str], used_names: list[str], standard_names: list[str]) -> list[str]:
    if not stated_names and set(used_names) <= set(standard_names):
        return standard_names[: max(map(standard_names.index, used_names)) + 1]
    return list(dict.fromkeys([*stated_names, *used_names]))
