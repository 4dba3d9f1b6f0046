"""Parsing of a FITS header, and the classes of cards that may be invalid for a result."""

import math
import re
from typing import Any

import numpy as np
from astropy.io import fits

from lowlight.formats.image_entry import make_axes_unique
from lowlight.formats.units import AxisStep, parse_positive_float, parse_step

BLOCK_BYTES = 2880
EMBEDDED_KEYWORD = "LOWLIGHT"
NAME_KEYWORD = "LLNAME"
"""The card with the name of an image that was converted from another format."""
DTYPES_BY_BITPIX = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}
BZERO_BY_DTYPE = {"int8": -(2**7), "uint16": 2**15, "uint32": 2**31, "uint64": 2**63}
"""The BZERO with which FITS stores each integer type that has no BITPIX."""

STORAGE_KEYWORDS = re.compile(
    r"SIMPLE|XTENSION|BITPIX|NAXIS\d*|PCOUNT|GCOUNT|GROUPS|EXTEND|NEXTEND|INHERIT|BSCALE|BZERO|BLANK|END"
    r"|CHECKSUM|DATASUM|ZHECKSUM|ZDATASUM|DATAMIN|DATAMAX|EXTNAME|EXTVER|EXTLEVEL|SCIDATA|ERRDATA|QUALDATA"
    rf"|LONGSTRN|{EMBEDDED_KEYWORD}|{NAME_KEYWORD}"
)
"""Cards that describe the storage of the pixels, their statistics, or the file's other extensions."""
WCS_KEYWORDS = re.compile(
    r"(WCSAXES|(CRPIX|CRVAL|CDELT|CTYPE|CUNIT|CROTA|CRDER|CSYER|CNAME)\d+|(CD|PC|PV|PS)\d+_\d+|LONPOLE|LATPOLE)[A-Z]?"
    r"|PC\d{6}|[AB]P?_(ORDER|DMAX|\d+_\d+)|LT[VM][\d_]+|(CP|D2IM)(DIS|ERR)\d|(DP|D2IM)\d(\..*)?|D2IMEXT"
)
"""Cards that map pixel indices to sky or detector coordinates."""
PC_KEYWORDS = re.compile(r"PC\d+_\d+|PC\d{6}")

_LONGITUDE_TYPES = re.compile(r"(RA--|.LON|..LN)(-.*)?|RA")
_LATITUDE_TYPES = re.compile(r"(DEC-|.LAT|..LT)(-.*)?|DEC")
_SPECTRAL_TYPES = re.compile(r"FREQ|ENER|WAV|VRAD|VOPT|ZOPT|AWAV|VELO|BETA|FELO|LAMBDA")
# Spectral (E) and Stokes (P) axes get the letters of independent images.
_AXES_BY_TYPE = {"TIME": "T", "UTC": "T", "TAI": "T", "TT": "T", "MJD": "T", "Z": "Z", "STOKES": "P"}
_PIXEL_SCALE_KEYWORDS = ("SECPIX", "PIXSCALE", "PIXSCAL1", "PIXELSCL")
# EGAIN is first because amateur cameras use GAIN for a driver setting.
_GAIN_KEYWORDS = ("EGAIN", "ATODGAIN", "GAIN", "CCDGAIN")


def get_card_value(header: fits.Header, keyword: str, default: object = None) -> Any:
    """Return the value of a card, of any type; `default` if it is absent, blank or cannot be parsed."""
    try:
        value = header.get(keyword)
    except fits.VerifyError:
        return default
    return default if value is None else value


def get_card_text(header: fits.Header, keyword: str) -> str:
    """Return the value of a card as upper-case text; empty if it is absent."""
    return str(get_card_value(header, keyword, "")).strip().upper()


def create_image_header(shape: tuple[int, ...], dtype: np.dtype, is_primary: bool) -> fits.Header:
    """Return the mandatory cards of an image HDU."""
    header = fits.Header({"SIMPLE": True} if is_primary else {"XTENSION": "IMAGE"})
    header.update(BITPIX=8 * dtype.itemsize * (-1 if dtype.kind == "f" else 1), NAXIS=len(shape))
    header.update({f"NAXIS{number}": size for number, size in enumerate(reversed(shape), 1)})
    header.update({"EXTEND": True} if is_primary else {"PCOUNT": 0, "GCOUNT": 1})
    if dtype.name in BZERO_BY_DTYPE:
        header.update(BSCALE=1, BZERO=BZERO_BY_DTYPE[dtype.name])
    return header


def is_colour_image(header: fits.Header, shape: tuple[int, ...]) -> bool:
    """Return whether an image is three colour planes, an axis that cameras rarely label."""
    if len(shape) != 3 or shape[0] != 3:
        return False
    if axis_type := get_card_text(header, "CTYPE3"):
        return axis_type in ("RGB", "COLOR", "COLOUR")
    return not any(keyword in header for keyword in ("CRVAL3", "CDELT3", "CD3_3"))


def _get_axis_types(header: fits.Header, ndim: int) -> list[str]:
    return [get_card_text(header, f"CTYPE{number}") for number in range(1, ndim + 1)]


def _find_celestial_axes(axis_types: list[str]) -> list[int]:
    """Return the zero-based FITS indices of the celestial axes; empty unless there are exactly two."""
    indices = [
        index
        for index, axis_type in enumerate(axis_types)
        if _LONGITUDE_TYPES.fullmatch(axis_type) or _LATITUDE_TYPES.fullmatch(axis_type)
    ]
    return indices if len(indices) == 2 else []


def parse_axes(header: fits.Header, shape: tuple[int, ...]) -> str:
    """Return axis letters in NumPy order. X and Y are the celestial axes, or else FITS axes 1 and 2."""
    axis_types = _get_axis_types(header, len(shape))
    letters = ["E" if _SPECTRAL_TYPES.match(name) else _AXES_BY_TYPE.get(name, "?") for name in axis_types]
    celestial_axes = _find_celestial_axes(axis_types)
    # In a slit spectrum, one celestial axis has length 1.
    is_sky_image = celestial_axes and all(shape[-1 - index] > 1 for index in celestial_axes)
    x_index, y_index = celestial_axes if is_sky_image else (0, 1)
    letters[x_index], letters[y_index] = "X", "Y"
    return make_axes_unique("".join(reversed(letters)))


def parse_steps(header: fits.Header, axes: str) -> dict[str, AxisStep | None]:
    """Return the calibration of `axes`, from CDELT and the PC matrix, or if there is no PC, from CD."""
    axis_types = _get_axis_types(header, len(axes))
    celestial_axes = _find_celestial_axes(axis_types)
    has_cd_matrix = any(re.fullmatch(r"CD\d_\d", keyword) for keyword in header)
    has_cd_matrix &= not any(map(PC_KEYWORDS.fullmatch, header))

    def get_number(keyword: str, default: float) -> float:
        value = get_card_value(header, keyword, default)
        return float(value) if isinstance(value, int | float) else default

    def get_matrix_element(row: int, column: int) -> float:
        if has_cd_matrix:
            return get_number(f"CD{row + 1}_{column + 1}", 0)
        default_scale = float(
            any(keyword.startswith((f"PC{row + 1}_", f"PC{row + 1:03}")) for keyword in header)
        )
        scale = get_number(f"CDELT{row + 1}", default_scale)
        draft_element = get_number(f"PC{row + 1:03}{column + 1:03}", row == column)
        return scale * get_number(f"PC{row + 1}_{column + 1}", draft_element)

    steps = {}
    for index, axis in enumerate(reversed(axes)):
        is_celestial = index in celestial_axes
        size = math.hypot(
            *(get_matrix_element(row, index) for row in (celestial_axes if is_celestial else [index]))
        )
        if axis in "XYZT" and not _SPECTRAL_TYPES.match(axis_types[index]):
            unit = get_card_value(header, f"CUNIT{index + 1}") or ("deg" if is_celestial else "")
            steps[axis] = parse_step(size, unit)
    # Without a WCS, cameras and PSF libraries state the pixel scale in a non-standard card.
    if not steps.get("X") and not steps.get("Y"):
        candidates = (parse_step(get_card_value(header, name), "arcsec") for name in _PIXEL_SCALE_KEYWORDS)
        steps["X"] = steps["Y"] = next(filter(None, candidates), None)
    return steps


def parse_gain(header: fits.Header) -> float | None:
    """Return the gain in e⁻/ADU, if the header states one."""
    gains = (parse_positive_float(get_card_value(header, keyword)) for keyword in _GAIN_KEYWORDS)
    return next(filter(None, gains), None)
