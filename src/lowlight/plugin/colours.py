"""The colormap of each channel, from its file's colour, its wavelength or its dye."""

import re
import zlib

import numpy as np
from napari.utils.colormaps import Colormap, ensure_colormap

from lowlight.core.metadata import Metadata

DEFAULT_COLORMAPS = ("green", "magenta", "cyan", "yellow", "red", "blue", "bop orange", "bop purple")
"""For channels of which nothing is known. An image with more channels is one layer with a slider."""

_COLORMAP_BY_COLOUR = {
    "FFFFFF": "gray", "FF0000": "red", "00FF00": "green", "0000FF": "blue",
    "00FFFF": "cyan", "FF00FF": "magenta", "FFFF00": "yellow",
}  # fmt: skip
# The upper limit of each emission band in µm. Far red is magenta by convention, because it is invisible.
_EMISSION_BANDS = ((0.472, "blue"), (0.5, "cyan"), (0.555, "green"), (0.59, "yellow"), (0.65, "red"))
_FAR_RED_COLORMAP = "magenta"
# In µm: the typical distance of a dye's emission from its laser line.
_STOKES_SHIFT = 0.035
_DYE_PATTERNS = {
    "blue": r"dapi|hoechst|bfp|(?<!\d)405(?!\d)",
    "cyan": r"cfp|cerulean|turquoise",
    "green": r"gfp|fitc|gcamp|(?<!\d)488(?!\d)",
    "yellow": r"yfp|venus|citrine",
    "red": r"rfp|cherry|tomato|tritc|texas|cy3|(?<!\d)(555|561|568|594)(?!\d)",
    "magenta": r"cy5|(?<!\d)(633|640|647)(?!\d)",
    "gray": r"bright|trans|phase|\bdic\b",
}
_LUT_SIZE = 256


def get_channel_entry(values: object, channel: int) -> object:
    """Return the entry of a per-channel list, or None if `values` is not a list that has one."""
    return values[channel] if isinstance(values, list | tuple) and channel < len(values) else None


def select_colormaps(metadata: Metadata, channel_count: int) -> list[Colormap | str]:
    """Return each channel's colormap. A single channel is grey unless its file states a colour."""
    stated = [_get_stated_colormap(metadata, channel) for channel in range(channel_count)]
    if channel_count == 1:
        return [stated[0] or "gray"]
    if len({getattr(colormap, "name", colormap) for colormap in stated}) == 1:
        stated = [None] * channel_count  # One colour for all channels is a writer's default.
    for channel in range(channel_count):
        if stated[channel] is None and (name := _infer_colormap(metadata, channel)) not in stated:
            stated[channel] = name
    unused_names = (name for name in DEFAULT_COLORMAPS if name not in stated)
    return [colormap or next(unused_names) for colormap in stated]


def _get_stated_colormap(metadata: Metadata, channel: int) -> Colormap | str | None:
    lut, colour = (
        get_channel_entry(metadata.get(key), channel) for key in ("channel_luts", "channel_colours")
    )
    if isinstance(lut, str) and re.fullmatch(f"[0-9a-fA-F]{{{6 * _LUT_SIZE}}}", lut):
        table = np.frombuffer(bytes.fromhex(lut), np.uint8).reshape(3, _LUT_SIZE)
        return Colormap(table.T / 255, name=f"LUT {zlib.crc32(table):08x}")
    if not isinstance(colour, str) or not re.fullmatch("[0-9a-fA-F]{6}", colour) or not int(colour, 16):
        return None
    colour = colour.upper()
    return _COLORMAP_BY_COLOUR.get(colour) or Colormap(["#000000", f"#{colour}"], name=f"#{colour}")


def _infer_colormap(metadata: Metadata, channel: int) -> str | None:
    optics = metadata.get("optics", {})
    emission, excitation = (get_channel_entry(optics.get(key), channel) for key in ("emission", "excitation"))
    name = str(get_channel_entry(metadata.get("channel_names"), channel)).lower()
    dye_colormap = next((key for key, pattern in _DYE_PATTERNS.items() if re.search(pattern, name)), None)
    if not emission and not dye_colormap and optics.get("modality") != "two_photon":
        emission = excitation + _STOKES_SHIFT if isinstance(excitation, float) else None
    if not isinstance(emission, float) or not emission:
        return dye_colormap
    return next((colormap for limit, colormap in _EMISSION_BANDS if emission < limit), _FAR_RED_COLORMAP)


def get_colour_metadata(colormap: Colormap | dict[str, object]) -> Metadata:
    """Return the ``channel_colours`` of one channel, with ``channel_luts`` unless `colormap` is a ramp."""
    levels = np.linspace(0, 1, _LUT_SIZE)
    table = np.round(255 * ensure_colormap(colormap).map(levels)[:, :3]).astype(np.uint8)
    metadata = Metadata(channel_colours=[table[-1].tobytes().hex().upper()])
    if np.abs(table - levels[:, None] * table[-1]).max() > 1.5:
        metadata["channel_luts"] = [table.T.tobytes().hex()]
    return metadata
