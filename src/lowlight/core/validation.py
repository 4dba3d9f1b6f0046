"""Validation of arguments. Each function raises a ValueError that names the argument and its value."""

import math
import re
from numbers import Integral, Real
from typing import Any, cast

import numpy as np

# The square of any accepted number is finite.
_MAX_MAGNITUDE = 1e150


def validate_float(value: object, name: str, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return `value` as a finite float from `minimum` to `maximum`, both inclusive."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not abs(cast("float", value)) < _MAX_MAGNITUDE
    ):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    if not minimum <= float(value) <= maximum:
        valid_range = f"{minimum:g} or more" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
        raise ValueError(f"{name} must be {valid_range}, not {value}")
    return float(value)


def validate_positive(value: object, name: str, allow_zero: bool = False) -> float:
    """Return `value` as a finite float above 0, or from 0 if `allow_zero`."""
    number = validate_float(value, name)
    if number < 0 or (number == 0 and not allow_zero):
        raise ValueError(f"{name} must be {'0 or more' if allow_zero else 'above 0'}, not {value}")
    return number


def validate_count(value: object, name: str, minimum: int = 1) -> int:
    """Return `value` as an int of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer, {minimum} or more, not {value!r}")
    return int(value)


def validate_flag(value: object, name: str) -> bool:
    """Return `value` as a bool, if it is one."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def parse_memory_budget(memory: object) -> int | None:
    """Return a budget in bytes from a number or from a string such as "2GB"; None stays None."""
    if isinstance(memory, str):
        match = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:e\d+)?)\s*(?:([kmgt])(i)?)?b?\s*", memory.lower())
        if not match:
            raise ValueError(f"memory must be a number of bytes or a size such as '2GB', not {memory!r}")
        number, prefix, binary_infix = match.groups()
        memory = float(number) * (1024 if binary_infix else 1000) ** " kmgt".index(prefix or " ")
    return None if memory is None else int(validate_positive(memory, "memory"))


def expand_per_channel(value: object, channel_count: int, name: str) -> list[Any]:
    """Return one value per channel. A list or tuple must have one entry, or `channel_count` entries."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, channel_count):
        raise ValueError(f"{name} has {len(values)} entries but the image has {channel_count} channel(s)")
    return values * (channel_count // len(values))
