"""What the parser of a TIFF dialect returns, and the tags that all dialects share."""

from dataclasses import dataclass, field

import numpy as np
from tifffile import PHOTOMETRIC, TiffPage, TiffPageSeries

from lowlight.core.metadata import Metadata
from lowlight.core.types import Array
from lowlight.formats.acquisition import create_ramp
from lowlight.formats.units import AxisStep, parse_step

RESOLUTION_UNITS = {2: "inch", 3: "cm"}
UNNAMED_AXIS_SOURCE = "the TIFF's pages; it does not state whether they are Z or T"
# A pixel size above this, given in inches or centimetres, is a print resolution (1200 dpi is 21 µm).
_MAX_SPECIMEN_PIXEL_UM = 20.0


@dataclass(frozen=True, eq=False)
class DescribedSeries:
    series: TiffPageSeries
    metadata: Metadata
    steps: dict[str, AxisStep | None] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    embedded_json: str | None = None


def get_axis_size(series: TiffPageSeries, axis: str) -> int:
    return int(series.shape[series.axes.index(axis)]) if axis in series.axes else 1


def regroup_pages(series: TiffPageSeries, page_indices: Array, axes: str, name: str = "") -> TiffPageSeries:
    """Return the pages of `series` at `page_indices`, whose `axes` of length 1 are removed."""
    sizes = {axis: size for axis, size in zip(axes, page_indices.shape, strict=True) if size > 1}
    keyframe, pages = series.keyframe, [series[index] for index in page_indices.ravel().tolist()]
    shape, axes = (*sizes.values(), *keyframe.shape), "".join(sizes) + keyframe.axes
    return TiffPageSeries(pages, shape, series.dtype, axes, name=name, kind=series.kind)


def get_page_indices(series: TiffPageSeries) -> tuple[Array, str]:
    """Return the index of each page in the shape of the leading dimensions, and their axes."""
    dim_count = len(series.shape) - len(series.keyframe.shape)
    return np.arange(len(series)).reshape(series.shape[:dim_count]), series.axes[:dim_count]


def parse_resolution(page: TiffPage, x_unit: object, y_unit: object) -> dict[str, AxisStep | None]:
    steps = {}
    for axis, unit in (("X", x_unit), ("Y", y_unit)):
        ratio = page.tags.valueof(f"{axis}Resolution")
        step = parse_step(ratio[1] / ratio[0], unit) if isinstance(ratio, tuple) and ratio[0] else None
        is_print_resolution = step and unit in ("inch", "cm") and step.size > _MAX_SPECIMEN_PIXEL_UM
        steps[axis] = None if is_print_resolution else step
    return steps


def parse_page_lut(page: TiffPage) -> Array | None:
    """Return the lookup table of the ColorMap tag, or the inverted one of a MinIsWhite page."""
    colour_map = page.colormap
    if colour_map is not None and colour_map.shape == (3, 256):
        return np.asarray(colour_map >> 8 if colour_map.max() > 255 else colour_map, np.uint8)
    return create_ramp("FFFFFF")[:, ::-1] if page.photometric == PHOTOMETRIC.MINISWHITE else None
