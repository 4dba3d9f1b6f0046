"""The record of settings that is stored with each result."""

import json
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from lowlight.version import __version__

RECORD_FORMAT = 1
# The values that switch off what the first release did not do.
_EARLIER_SETTINGS: dict[str, dict[str, Any]] = {
    "denoise": {"correct_defects": False, "fill_missing": False, "mosaic": False},
    "deconvolve": {"refine_psf": False, "correct_defects": False, "fill_missing": False, "mosaic": False},
}


class Record(TypedDict):
    """The entry ``metadata["lowlight"]`` of a result."""

    format: int
    version: str
    operation: str
    settings: dict[str, Any]
    """The keywords that repeat `operation`."""
    defects: NotRequired[Mapping[str, Any]]
    """The numbers of corrected and of inspected pixels."""
    quantity: NotRequired[str]
    """Is "std" if the pixels are the error map of the result, and not the result."""
    previous: NotRequired[Record]
    """The record of the input, if Lowlight produced it."""


def create_record(operation: str, settings: Mapping[str, object], previous: Record | None = None) -> Record:
    """Return the record of the public function `operation`, called with the keywords `settings`."""
    record = Record(format=RECORD_FORMAT, version=__version__, operation=operation, settings=dict(settings))
    if previous:
        record["previous"] = previous.copy()
    return record


def upgrade_record(record: Record) -> Record:
    """Return a stored record with the keywords that its release lacked, set as that release behaved."""
    defaults = _EARLIER_SETTINGS.get(str(record.get("operation")))
    if defaults is None or not isinstance(record.get("settings"), dict):
        return record
    upgraded = record.copy()
    upgraded["settings"] = defaults | record["settings"]
    return upgraded


def encode_json(value: object, indent: int | None = None) -> str:
    """Return ASCII JSON for `value`, which may hold arrays, objects with ``to_dict``, and callables."""

    def convert_object(item: object) -> object:
        if hasattr(item, "to_dict"):
            return item.to_dict()
        if hasattr(item, "tolist"):
            return item.tolist()
        return getattr(item, "__qualname__", None) or str(item)

    return json.dumps(value, default=convert_object, indent=indent)
