"""The header of an output image: the valid cards of its input, its calibration, and its record."""

import copy
import json
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from astropy.io import fits

from lowlight.core.provenance import Record, encode_json
from lowlight.formats.axis_mapping import AxisMapping
from lowlight.formats.embedded_metadata import encode_embedded_metadata
from lowlight.formats.fits.checksum import CHECKSUM_KEYWORDS, reserve_checksum_cards
from lowlight.formats.fits.header import (
    EMBEDDED_KEYWORD,
    STORAGE_KEYWORDS,
    WCS_KEYWORDS,
    create_image_header,
    get_card_value,
    parse_axes,
)
from lowlight.formats.fits.wcs import adapt_wcs
from lowlight.formats.write_request import WriteRequest

_HISTORY_LINE_LENGTH = 72
# A longer setting, such as a PSF, is truncated in HISTORY. The LOWLIGHT card has it in full.
_MAX_HISTORY_SETTING_LENGTH = 400
_FLUX_CAVEAT = (
    "Denoising spreads some of a faint source's flux into its surroundings and correlates the noise. "
    "For photometry of faint sources use the original image, or keep_flux with the aperture's radius."
)
# The BUNIT after each operation that changes it; empty for a dimensionless result.
_RESULT_UNITS = {"simulate": "adu", "anscombe": "", "detect_defects": ""}
# Holds the BUNIT of the input of a dimensionless result, which the inverse transform restores.
_INPUT_UNIT_KEYWORD = "LLBUNIT"


class OutputHeader(NamedTuple):
    header: fits.Header
    mapping: AxisMapping
    warnings: list[str]


def create_output_header(
    request: WriteRequest,
    dtype: np.dtype,
    is_primary: bool,
    identity_cards: Sequence[fits.Card],
    inherited_cards: Sequence[fits.Card] = (),
) -> OutputHeader:
    """Return the header of the image of `request`, with room for a checksum if its input had one.

    Parameters
    ----------
    request : WriteRequest
    dtype : dtype
        The stored type.
    is_primary : bool
    identity_cards : sequence of Card
        The cards that name the HDU, such as EXTNAME.
    inherited_cards : sequence of Card
        The cards that the primary header of the output already provides.
    """
    stack = request.stack
    source: str | fits.Header = stack.metadata.get("fits_header") or ""
    if isinstance(source, str):
        source = fits.Header.fromstring(source, sep="\n" if "\n" in source else "")
    excluded_images = {_repair_card(card).image for card in inherited_cards}
    cards = [_repair_card(card) for card in source.cards if not STORAGE_KEYWORDS.fullmatch(card.keyword)]
    # An inherited WCS is repeated, because most programs ignore INHERIT.
    cards = [
        card for card in cards if card.image not in excluded_images or WCS_KEYWORDS.fullmatch(card.keyword)
    ]
    cards, axis_order, warnings = adapt_wcs(cards, source, stack.axes, request.shape)
    shape = tuple(request.shape[stack.axes.index(axis)] for axis in axis_order)
    header = create_image_header(shape, dtype, is_primary)
    header.extend([*identity_cards, *cards], strip=False, end=True)
    if not any(WCS_KEYWORDS.fullmatch(keyword) for keyword in header):
        _add_linear_wcs(header, request, axis_order)
    if "fits_header" not in stack.metadata and stack.metadata.get("files"):
        header["ROWORDER"] = ("TOP-DOWN", "the first row is displayed at the top")
    if stack.metadata["lowlight"].get("quantity") == "std" and "HDUCLAS2" in header:
        header.update(HDUCLAS2="ERROR", HDUCLAS3="RMSE")  # ESO's classification of an extension
    _update_unit(header, stack.metadata["lowlight"], get_card_value(source, "BUNIT"))
    mapping = request.create_axis_mapping(dict(zip(parse_axes(header, shape), axis_order, strict=True)))
    _add_embedded_metadata(header, request, mapping)
    _add_history(header, stack.metadata["lowlight"])
    if any(keyword in source for keyword in CHECKSUM_KEYWORDS):
        reserve_checksum_cards(header)
    return OutputHeader(header, mapping, warnings)


def _iterate_records(record: Record | None) -> Iterator[Record]:
    """Yield `record` and those of the operations before it, newest first."""
    while isinstance(record, dict):
        yield record
        record = record.get("previous")


def _update_unit(header: fits.Header, last_record: Record, input_unit: str | None) -> None:
    """Set BUNIT according to the last operation that changed the unit of the pixels."""
    operations = (record.get("operation") for record in _iterate_records(last_record))
    operation = next((name for name in operations if name in (*_RESULT_UNITS, "inverse_anscombe")), None)
    if operation is None:
        return
    input_unit = input_unit or get_card_value(header, _INPUT_UNIT_KEYWORD)
    unit = _RESULT_UNITS.get(operation, input_unit)
    for keyword in (_INPUT_UNIT_KEYWORD, *["BUNIT"] * (not unit)):
        header.remove(keyword, ignore_missing=True, remove_all=True)
    if unit:
        header["BUNIT"] = unit
    elif input_unit:
        header[_INPUT_UNIT_KEYWORD] = (input_unit, "BUNIT of the input")


def _repair_card(card: fits.Card) -> fits.Card:
    """Return a standard-conforming copy of `card`, or a COMMENT with its text if it cannot be repaired."""
    try:
        repaired = copy.copy(card)
        repaired.verify("silentfix+exception")
        fits.Card.fromstring(repaired.image.encode("ascii")).verify("exception")
    except fits.VerifyError, ValueError:
        original = copy.copy(card)
        original.verify("warn")  # `image` would try to repair a card that has not been verified
        return fits.Card("COMMENT", replace_non_ascii(original.image).rstrip())
    return repaired


def replace_non_ascii(text: str) -> str:
    return "".join(char if " " <= char <= "~" else "?" for char in text)


def _add_linear_wcs(header: fits.Header, request: WriteRequest, axis_order: str) -> None:
    for number, axis in enumerate(reversed(axis_order), 1):
        for unit in ("um", "s", "arcsec"):
            if step := request.get_step(axis, unit):
                axis_type = "TIME" if axis == "T" else axis
                values = {"CTYPE": axis_type, "CUNIT": unit, "CDELT": step, "CRPIX": 1.0, "CRVAL": 0.0}
                header.update({f"{keyword}{number}": value for keyword, value in values.items()})


def _add_embedded_metadata(header: fits.Header, request: WriteRequest, mapping: AxisMapping) -> None:
    text = encode_embedded_metadata(request.stack, mapping, excluded_keys=("fits_header", "fits_tables"))
    # A space, a quote and an ampersand are special at the end of a continued card. In compact JSON they
    # occur only inside strings, where they can be escaped.
    text = json.dumps(json.loads(text), separators=(",", ":"))
    header["LONGSTRN"] = "OGIP 1.0"
    header[EMBEDDED_KEYWORD] = text.translate({ord(char): f"\\u{ord(char):04x}" for char in " '&\x7f"})


def _add_history(header: fits.Header, last_record: Record) -> None:
    """Append HISTORY for each operation, oldest first, except earlier ones that `header` already lists."""
    existing_text = "".join("".join(header.get("HISTORY", [])).split())
    operations = list(map(_format_history, _iterate_records(last_record)))
    for index, lines in reversed(list(enumerate(operations))):
        if index == 0 or "".join("".join(lines).split()) not in existing_text:
            for line in lines:
                header.append(("HISTORY", line), end=True)


def _format_history(record: Record) -> list[str]:
    paragraphs = [f"Lowlight {record.get('version')}: {record.get('operation')}"]
    for key, setting in record.get("settings", {}).items():
        text = encode_json(setting)
        ellipsis = "..." if len(text) > _MAX_HISTORY_SETTING_LENGTH else ""
        paragraphs.append(f"  {key} = {text[:_MAX_HISTORY_SETTING_LENGTH]}{ellipsis}")
    if record.get("quantity") == "std":
        paragraphs.append("These pixels are the expected RMS error of the result, bias included.")
    elif record.get("operation") == "denoise":
        paragraphs.append(_FLUX_CAVEAT)
    return [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(replace_non_ascii(paragraph), _HISTORY_LINE_LENGTH, break_on_hyphens=False)
    ]
