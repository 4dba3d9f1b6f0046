"""The Orientation tag, and the colour filter pattern, which depends on it."""

from dataclasses import replace

import numpy as np
from tifffile import TiffPage

from lowlight.core.types import ArraySource
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.views import SourceView

# By the tag's value: the stored axes to reverse, and whether to transpose them afterwards.
_ORIENTATIONS = {
    2: ("X", False), 3: ("YX", False), 4: ("Y", False),
    5: ("", True), 6: ("Y", True), 7: ("YX", True), 8: ("X", True),
}  # fmt: skip
_CFA_COLOURS = "RGBCMYW"
_CFA_SHAPE_TAG, _CFA_PATTERN_TAG = 33421, 33422


def apply_orientation(entry: ImageEntry, page: TiffPage) -> ImageEntry:
    """Return `entry` with row 0 at the top and column 0 at the left, and with its ``cfa_pattern``."""
    reversed_axes, is_transposed = _ORIENTATIONS.get(page.tags.valueof("Orientation"), ("", False))
    if pattern := _parse_cfa_pattern(page, reversed_axes, is_transposed):
        entry = replace(entry, metadata=entry.metadata | {"cfa_pattern": pattern})
    if not reversed_axes and not is_transposed:
        return entry
    exchange = str.maketrans("YX", "XY") if is_transposed else {}
    dims = tuple(map(entry.axes.index, entry.axes.translate(exchange)))
    reversed_dims = tuple(map(entry.axes.index, reversed_axes))
    levels: list[ArraySource] = [
        SourceView(level, dims, reversed_dims=reversed_dims) for level in entry.levels
    ]
    return replace(
        entry, levels=levels, steps={axis.translate(exchange): step for axis, step in entry.steps.items()}
    )


def _parse_cfa_pattern(page: TiffPage, reversed_axes: str, is_transposed: bool) -> str | None:
    codes, shape = page.tags.valueof(_CFA_PATTERN_TAG), page.tags.valueof(_CFA_SHAPE_TAG, (2, 2))
    if codes is None or page.samplesperpixel > 1 or shape[0] != shape[1]:
        return None
    codes = list(codes)
    if len(codes) != shape[0] ** 2 or max(codes) >= len(_CFA_COLOURS):
        return None
    offsets = np.arange(shape[0])
    rows, columns = (
        (size - 1 - offsets) % shape[0] if axis in reversed_axes else offsets
        for axis, size in (("Y", page.imagelength), ("X", page.imagewidth))
    )
    unit = np.reshape(codes, shape)[np.ix_(rows, columns)]
    return "".join(_CFA_COLOURS[code] for code in (unit.T if is_transposed else unit).ravel())
