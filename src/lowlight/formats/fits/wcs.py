"""The world coordinate cards of an output whose axes differ from those of its input's header."""

import re
from collections.abc import Mapping

from astropy.io import fits

from lowlight.formats.fits.header import PC_KEYWORDS, WCS_KEYWORDS, get_card_value, parse_axes

# The groups are the name, an axis number, a second axis number or a parameter, and the alternative's letter.
_AXIS_KEYWORD = re.compile(
    r"(CRPIX|CRVAL|CDELT|CTYPE|CUNIT|CROTA|CRDER|CSYER|CNAME|CD|PC|PV|PS|LTV|LTM)(\d\d?)(?:_(\d+))?([A-Z]?)"
)
_MATRIX_NAMES = ("CD", "PC", "LTM")


def adapt_wcs(
    cards: list[fits.Card], header: fits.Header, axes: str, shape: tuple[int, ...]
) -> tuple[list[fits.Card], str, list[str]]:
    """Return the `cards` of `header` that are valid for a stack, its stored axis order, and warning messages.

    An axis keeps its coordinates if its length is unchanged. The index of a plane that was cut from a cube is
    unknown, so the cards of the cube's third axis are removed.
    """
    cards = _remove_overridden_cd_matrix(cards)
    input_ndim = get_card_value(header, "NAXIS", 0)
    input_shape = tuple(get_card_value(header, f"NAXIS{number}") for number in range(input_ndim, 0, -1))
    if input_shape == shape:
        return cards, axes, []
    axis_order = "".join(axis for axis in axes if axis not in "YX") + "YX"
    other_cards = [card for card in cards if not WCS_KEYWORDS.fullmatch(card.keyword)]
    if input_ndim < 2 or len(other_cards) == len(cards):
        return cards, axis_order, []
    sizes = dict(zip(axes, shape, strict=True))
    input_sizes = dict(zip(parse_axes(header, input_shape)[::-1], input_shape[::-1], strict=True))
    # Stacking files adds axes before those of each file, whose letters may then change.
    if shape[-input_ndim:] == input_shape:
        return cards, axes, []
    numbers, cropped_axes = {}, []
    for number, (axis, size) in enumerate(input_sizes.items(), 1):
        if sizes.get(axis) == size:
            numbers[number] = len(axes) - axis_order.index(axis)
        elif axis in sizes:
            cropped_axes.append(axis)
        elif size == 1:  # the coordinate of a degenerate axis is still valid
            numbers[number] = max((len(axes), *numbers.values())) + 1
    renumbered = None if {"Y", "X"} & set(cropped_axes) else _renumber_axes(cards, numbers, len(axes))
    if renumbered is not None and not cropped_axes:
        return renumbered, axis_order, []
    scope = "" if renumbered is None else f" along {', '.join(cropped_axes)}"
    message = (
        f"the WCS was left out{scope}, as it describes an image of shape {input_shape} and this one is "
        f"{shape}; to keep it, correct CRPIXn and NAXISn in metadata['fits_header']"
    )
    return renumbered or other_cards, axis_order, [message]


def _remove_overridden_cd_matrix(cards: list[fits.Card]) -> list[fits.Card]:
    """The standard forbids CD together with PC. wcslib, and so astropy, then uses PC."""
    if not any(PC_KEYWORDS.fullmatch(card.keyword) for card in cards):
        return cards
    return [card for card in cards if not re.fullmatch(r"CD\d+_\d+", card.keyword)]


def _renumber_axes(cards: list[fits.Card], numbers: Mapping[int, int], ndim: int) -> list[fits.Card] | None:
    """Keep the axes in `numbers`. Return None if their coordinates depend on the index of another axis."""
    result, axis_count = [], max(ndim, *numbers.values())
    for card in cards:
        if re.fullmatch("WCSAXES[A-Z]?", card.keyword):
            continue
        keyword = re.sub(r"^PC0*(\d+?)00(\d)$", r"PC\1_\2", card.keyword)  # PC001002, of the draft standard
        if not (match := _AXIS_KEYWORD.fullmatch(keyword)):
            result.append(card)
            continue
        name, row, column, alternative = match.groups()
        if int(row) not in numbers:
            continue
        if column and name in _MATRIX_NAMES:
            if int(column) not in numbers:
                if card.value:
                    return None
                continue
            column = str(numbers[int(column)])
        keyword = f"{name}{numbers[int(row)]}{f'_{column}' if column else ''}{alternative}"
        result.append(fits.Card(keyword, card.value, card.comment))
    return [fits.Card("WCSAXES", axis_count), *result]
