"""Conversion of the units that files use to micrometres, seconds and arcseconds."""

import math
from typing import NamedTuple, SupportsFloat


class AxisStep(NamedTuple):
    """The distance between neighbouring samples along an axis."""

    size: float
    unit: str


# The SI prefixes of OME-XML and OME-Zarr, by power of ten. Symbols are case-sensitive: Mm is not mm.
_PREFIXES = {
    -24: ("y", "yocto"), -21: ("z", "zepto"), -18: ("a", "atto"), -15: ("f", "femto"), -12: ("p", "pico"),
    -9: ("n", "nano"), -6: ("uµμ", "micro"), -3: ("m", "milli"), -2: ("c", "centi"), -1: ("d", "deci"),
    0: (("",), ""), 1: (("da",), "deca"), 2: ("h", "hecto"), 3: ("k", "kilo"), 6: ("M", "mega"),
    9: ("G", "giga"), 12: ("T", "tera"), 15: ("P", "peta"), 18: ("E", "exa"), 21: ("Z", "zetta"),
    24: ("Y", "yotta"),
}  # fmt: skip
_STEPS_BY_SPELLINGS = {
    **{
        " ".join([*(f"{symbol}m" for symbol in symbols), f"{name}meter {name}metre"]): (
            float(f"1e{power + 6}"),
            "um",
        )
        for power, (symbols, name) in _PREFIXES.items()
    },
    **{
        " ".join([*(f"{symbol}s" for symbol in symbols), f"{name}second"]): (float(f"1e{power}"), "s")
        for power, (symbols, name) in _PREFIXES.items()
    },
    "å angstrom": (1e-4, "um"),
    "\\u00b5m micron": (1, "um"),
    "thou": (25.4, "um"),
    "pt": (25400 / 72, "um"),
    "li": (25400 / 12, "um"),
    "in inch": (25400, "um"),
    "ft foot": (304800, "um"),
    "yd yard": (914400, "um"),
    "mi mile": (1.609344e9, "um"),
    "\\u00b5s usec": (1e-6, "s"),
    "msec": (1e-3, "s"),
    "sec": (1, "s"),
    "min minute": (60, "s"),
    "h hr hour": (3600, "s"),
    "d day": (86400, "s"),
    "mas": (1e-3, "arcsec"),
    "arcsec": (1, "arcsec"),
    "arcmin": (60, "arcsec"),
    "deg degree": (3600, "arcsec"),
    "rad": (648000 / math.pi, "arcsec"),
}
_STEPS_BY_UNIT = {
    name: AxisStep(*step) for names, step in _STEPS_BY_SPELLINGS.items() for name in names.split()
}
_DEFAULT_UNITS = {"T": "s", "Z": "um", "Y": "um", "X": "um"}


def parse_float(value: object) -> float | None:
    """Return a metadata value as a float if it is a finite number, and otherwise None."""
    if isinstance(value, bool) or not isinstance(value, str | bytes | SupportsFloat):
        return None
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        return None
    return number if math.isfinite(number) else None


def parse_positive_float(value: object) -> float | None:
    """Return a metadata value as a float if it is a finite positive number, and otherwise None."""
    number = parse_float(value)
    return number if number and number > 0 else None


def parse_step(value: object, unit: object) -> AxisStep | None:
    """Convert `value` from `unit` to µm, s or arcsec; None if it is not positive or `unit` is unknown."""
    name, number = str(unit).strip(), parse_positive_float(value)
    spellings = (name, name.lower(), name.lower().removesuffix("s"))
    unit_step = next(filter(None, map(_STEPS_BY_UNIT.get, spellings)), None)
    return AxisStep(number * unit_step.size, unit_step.unit) if unit_step and number else None


def parse_signed_step(value: object, unit: object) -> AxisStep | None:
    """Like `parse_step`, for a format that gives the direction of a scan as the sign of its step."""
    return parse_step(abs(parse_float(value) or 0), unit)


def parse_coordinate(value: object, unit: object) -> float | None:
    """Convert `value`, of any sign, from `unit` to µm, s or arcsec; None if either is invalid."""
    number, unit_step = parse_float(value), parse_step(1, unit)
    return None if number is None or unit_step is None else number * unit_step.size


def parse_stack_step(axis: str, scale: float, unit: str) -> AxisStep | None:
    """Return the calibration of a Stack's `axis`. A `scale` other than 1 with no `unit` is in µm or s."""
    if not unit and scale != 1:
        unit = _DEFAULT_UNITS.get(axis, "")
    return parse_step(scale, unit)
