"""Conversion of the channels, objective and stage position that a file states to `Metadata`.

Readers pass values as the file has them: text, numbers or None. Invalid values are omitted.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from lowlight.core.metadata import Metadata, Optics, Well
from lowlight.core.types import Array
from lowlight.formats.units import parse_float, parse_positive_float

IMMERSION_INDICES = {"oil": 1.515, "glycerol": 1.47, "silicone": 1.406, "water": 1.333, "air": 1.0}
MODALITIES = {
    "LaserScanningConfocalMicroscopy": "confocal",
    "SpinningDiskConfocal": "spinning_disk",
    "MultiPhotonMicroscopy": "two_photon",
    "SPIM": "light_sheet",
    "SlitScanConfocal": "confocal",
    "SweptFieldConfocal": "confocal",
    "STED": "sted",
    "StructuredIllumination": "structured_illumination",
    "TIRF": "tirf",
    "TotalInternalReflection": "tirf",
    "WideField": "widefield",
    "BrightField": "brightfield",
}
"""The modality of each OME acquisition mode. Where channels differ, the first in this order applies."""
INVERTED_GREY_LUT = (bytes(range(255, -1, -1)) * 3).hex()

_IMMERSION_PATTERNS = {
    "silicone": r"\bsil",
    "oil": r"oil\b|\dx ?o\b",
    "glycerol": r"\bglyc?",
    "water": r"water|\bwi?\b|\dx ?w\b",
    "air": r"\b(air|dry)\b",
}
_MAX_NUMERICAL_APERTURE = 2.0
_AIRY_DIAMETER = 1.22  # in units of wavelength / NA


@dataclass(frozen=True, kw_only=True)
class Channel:
    name: object = None
    colour: str | None = None
    """RRGGBB; see `format_colour`."""
    lut: Array | None = None
    """uint8, of shape (3, 256). It replaces `colour`."""
    display_range: Sequence[object] | None = None
    emission_nm: object = None
    excitation_nm: object = None
    pinhole: object = None
    """In Airy units."""
    pinhole_um: object = None
    mode: str | None = None
    """An OME acquisition mode."""


@dataclass(frozen=True, kw_only=True)
class Objective:
    name: object = None
    """Supplies the other fields where they are missing, as in ``"Plan-Apochromat 63x/1.40 Oil"``."""
    na: object = None
    magnification: object = None
    immersion: object = None
    immersion_index: object = None
    sample_index: object = None


def build_metadata(
    axes_source: str,
    channels: Sequence[Channel] = (),
    objective: Objective | None = None,
    position: Mapping[str, object] | None = None,
) -> Metadata:
    """Return the metadata of one image. `position` is in µm or s, by axis letter."""
    colours_and_luts = [_split_lut(channel) for channel in channels]
    lists: dict[str, Sequence[object]] = {
        "channel_names": [str(channel.name or "") for channel in channels],
        "channel_colours": [colour for colour, _ in colours_and_luts],
        "channel_luts": [lut for _, lut in colours_and_luts],
        "display_ranges": [parse_display_range(channel.display_range) for channel in channels],
    }
    metadata = cast(Metadata, {key: values for key, values in lists.items() if any(values)})
    if optics := _build_optics(channels, objective or Objective()):
        metadata["optics"] = optics
    if coordinates := parse_position(position):
        metadata["position"] = coordinates
    return metadata | {"axes_source": axes_source}


def parse_position(position: object) -> dict[str, float]:
    """Return the entries of the mapping `position` that are finite numbers."""
    items = position.items() if isinstance(position, Mapping) else ()
    return {axis: number for axis, value in items if (number := parse_float(value)) is not None}


def parse_display_range(limits: object) -> list[float] | None:
    """Return `limits` as floats if it is an increasing pair."""
    if not isinstance(limits, Sequence | np.ndarray) or len(limits) != 2:
        return None
    low, high = map(parse_float, limits)
    return [low, high] if low is not None and high is not None and low < high else None


def parse_colour(text: object) -> str | None:
    """Return RRGGBB for RRGGBB or AARRGGBB, with or without ``#``."""
    match = re.fullmatch(r"#?(?:[0-9A-F]{2})?([0-9A-F]{6})", str(text).strip().upper())
    return match[1] if match else None


def format_colour(components: Sequence[float]) -> str:
    """Return RRGGBB for red, green and blue from 0 to 255."""
    return bytes(min(max(round(value), 0), 255) for value in components[:3]).hex().upper()


def create_ramp(colour: str) -> Array:
    """Return the lookup table, uint8 of shape (3, 256), that is linear from black to `colour`."""
    return np.rint(np.outer(list(bytes.fromhex(colour)), np.arange(256) / 255)).astype(np.uint8)


def format_row_name(row_index: int) -> str:
    """Return the name of a plate's row: A to Z, then AA."""
    quotient, remainder = divmod(row_index, 26)
    return (format_row_name(quotient - 1) if quotient else "") + chr(ord("A") + remainder)


def create_well(row_index: int, column_index: int, field: int) -> Well:
    return Well(row=format_row_name(row_index), column=str(column_index + 1), field=field)


def _split_lut(channel: Channel) -> tuple[str | None, str | None]:
    """Return the colour of `channel`, and its table unless that is the ramp to the colour."""
    if channel.lut is None or channel.lut.shape != (3, 256):
        return channel.colour, None
    colour = format_colour(channel.lut[:, -1].tolist())
    if np.abs(channel.lut.astype(int) - create_ramp(colour)).max() <= 1:
        return colour, None
    return None, channel.lut.astype(np.uint8).tobytes().hex()


def _find_immersion(text: object) -> str | None:
    lower_text = str(text or "").lower()
    return next((name for name, regex in _IMMERSION_PATTERNS.items() if re.search(regex, lower_text)), None)


def _search_number(pattern: str, text: str) -> float | None:
    match = re.search(pattern, text, re.IGNORECASE)
    return parse_positive_float(match[1].replace(",", ".")) if match else None


def _build_optics(channels: Sequence[Channel], objective: Objective) -> Optics:
    name = " ".join(str(objective.name or "").split())
    na = parse_positive_float(objective.na)
    if not na or na > _MAX_NUMERICAL_APERTURE:
        na = _search_number(r"(?:\dx\w?\s*/|\bNA)[\s:]*([01][.,]\d+)", name)
    magnification = parse_positive_float(objective.magnification) or _search_number(r"([\d.]+)x", name)
    immersion = _find_immersion(objective.immersion) or _find_immersion(name)
    modes = [channel.mode for channel in channels]
    emissions = [_convert_wavelength(channel.emission_nm) for channel in channels]
    diameters = [parse_positive_float(channel.pinhole_um) for channel in channels]
    pinholes = [parse_positive_float(channel.pinhole) for channel in channels]
    for index, (mode, emission, diameter) in enumerate(zip(modes, emissions, diameters, strict=True)):
        # A disk lies in the intermediate image. A point scanner adds a magnification that files do not state.
        if mode == "SpinningDiskConfocal" and emission and diameter and na and magnification:
            pinholes[index] = pinholes[index] or diameter * na / (magnification * _AIRY_DIAMETER * emission)
    optics: dict[str, object] = {
        "na": na,
        "magnification": magnification,
        "objective": name,
        "immersion": immersion,
        "immersion_index": parse_positive_float(objective.immersion_index)
        or IMMERSION_INDICES.get(immersion or ""),
        "sample_index": parse_positive_float(objective.sample_index),
        "modality": next((modality for mode, modality in MODALITIES.items() if mode in modes), None),
        "acquisition_mode": modes,
        "emission": emissions,
        "excitation": [_convert_wavelength(channel.excitation_nm) for channel in channels],
        "pinhole": pinholes,
        "pinhole_um": diameters,
    }
    stated = {
        key: value for key, value in optics.items() if (any(value) if isinstance(value, list) else value)
    }
    return cast(Optics, stated)


def _convert_wavelength(nanometres: object) -> float | None:
    wavelength = parse_positive_float(nanometres)
    return wavelength and wavelength / 1000
