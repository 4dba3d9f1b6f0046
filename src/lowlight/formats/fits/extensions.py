"""The role of each HDU of a file, and the science image that it belongs to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from astropy.io import fits

from lowlight.formats.fits.header import get_card_text
from lowlight.formats.image_entry import ImageRole

# The exponent that converts each kind of uncertainty to a variance.
_VARIANCE_EXPONENTS = {
    **dict.fromkeys(("VAR", "VARIANCE", "STAT"), 1),
    **dict.fromkeys(("ERR", "ERRS", "ERROR", "ERRORS", "SIGMA", "RMS", "NOISE", "STD", "STDDEV"), 2),
    **dict.fromkeys(("UNC", "UNCERT", "UNCERTAINTY"), 2),
    **dict.fromkeys(("IVAR", "INVVAR", "IVM", "WHT", "WGT", "WEIGHT", "WEIGHTS", "WTMAP"), -1),
}
# The same for the card UTYPE of astropy, and HDUCLAS3 of ESO.
_CLASS_EXPONENTS = {
    **{"VARIANCEUNCERTAINTY": 1, "STDDEVUNCERTAINTY": 2, "INVERSEVARIANCE": -1},
    **{"MSE": 1, "RMSE": 2, "INVMSE": -1, "INVRMSE": -2},
}
_PRODUCT_KEYWORDS = ("PRODTYPE", "IMTYPE", "EXTTYPE", "BTYPE")
_FLAG_KINDS = ("DQ", "PIXELDQ", "MASK", "MSK", "DQMASK", "BPM", "FLAG", "FLAGS", "FLG", "QUAL", "QUALITY")
_SCIENCE_KINDS = ("SCI", "SCIENCE", "DATA", "FLUX", "IMAGE", "PRIMARY", "COMPRESSED")
# The terms of JWST's variance, such as VAR_POISSON.
_VARIANCE_TERMS = ("POISSON", "RNOISE", "FLAT")
# Images of something other than the scene.
_ANCILLARY_NAMES = re.compile(
    r"(.*[._])?(AREA|CON|CTX|CONTEXT|EXP|EXPMAP|EXPOSURE|COVERAGE|NEXP|TIME|SAMP|GROUPDQ|WAVE|WAVELENGTH|PSF"
    r"|BKG|BACKGROUND|ZODI|SEG|SEGMAP|OBJMASK)"
)
_WCS_TABLE_NAMES = ("WCSDVARR", "D2IMARR")


@dataclass(frozen=True)
class Extension:
    """The classification of one HDU."""

    role: ImageRole
    kind: str = ""
    """The word of the name that states the role."""
    detector: tuple[str, ...] = ()
    """The other words of the name, such as CHIP and 2."""
    variance_exponent: int | None = None
    has_image: bool = False
    owner_index: int | None = None
    """The index of the HDU of the science image that this one describes; its own for a science image."""


def find_wcs_table_names(hdus: fits.HDUList) -> set[str]:
    """Return the names of the extensions that may hold WCS distortion or coordinate tables."""
    cards = (card for hdu in hdus for card in hdu.header.cards)
    return {*_WCS_TABLE_NAMES, *(str(c.value) for c in cards if re.fullmatch(r"PS\d+_0[A-Z]?", c.keyword))}


def classify_extensions(hdus: fits.HDUList) -> list[Extension]:
    """Return one `Extension` per HDU. Tables and images that are not of the scene have the role "other"."""
    table_names = find_wcs_table_names(hdus)
    extensions = [
        _classify_image(hdu) if hdu.is_image and hdu.name not in table_names else Extension("other")
        for hdu in hdus
    ]
    candidates = [index for index, item in enumerate(extensions) if item.role == "image"]
    # A pipeline that names its science images SCI gives the others any name.
    has_sci = any(extensions[index].kind == "SCI" for index in candidates)
    science_indices = [
        index
        for index in candidates
        if not _ANCILLARY_NAMES.fullmatch(hdus[index].name.upper())
        and (extensions[index].kind in _SCIENCE_KINDS or not has_sci)
    ] or candidates
    for index, item in enumerate(extensions):
        if index in science_indices:
            extensions[index] = replace(item, owner_index=index)
        elif item.role == "image":
            extensions[index] = replace(item, role="other")
        elif item.role != "other":
            extensions[index] = replace(
                item, owner_index=_find_owner(hdus, extensions, index, science_indices)
            )
    return extensions


def find_error_index(extensions: Sequence[Extension], science_index: int) -> int | None:
    """Return the index of the ERR extension of a science image, if it has one."""
    indices = (
        n for n, item in enumerate(extensions) if (item.kind, item.owner_index) == ("ERR", science_index)
    )
    return next(indices, None)


def find_variance_exponent(header: fits.Header, file_name: str) -> int | None:
    """Return the exponent of a file that is itself an uncertainty, from its product type or its name."""
    product_types = (get_card_text(header, keyword) for keyword in _PRODUCT_KEYWORDS)
    words = (*product_types, *reversed(re.findall("[A-Z]+", file_name.upper())))
    return next(filter(None, map(_VARIANCE_EXPONENTS.get, words)), None)


def _classify_image(hdu: fits.ImageHDU) -> Extension:
    header, words = hdu.header, re.findall(r"[A-Z]+|\d+", hdu.name.upper())
    has_image = len(hdu.shape) > 1 and all(hdu.shape)
    auxiliary_words = [word for word in words if word in _VARIANCE_EXPONENTS or word in _FLAG_KINDS]
    kind = next(iter(auxiliary_words[::-1] or (word for word in words if word in _SCIENCE_KINDS)), "")
    detector = tuple(word for word in words if word not in (kind, *_SCIENCE_KINDS, *_VARIANCE_TERMS))
    stated_class = get_card_text(header, "HDUCLAS2")
    exponent = (
        _CLASS_EXPONENTS.get(get_card_text(header, "UTYPE"))
        or _CLASS_EXPONENTS.get(get_card_text(header, "HDUCLAS3"))
        or _VARIANCE_EXPONENTS.get(kind)
    )
    role: ImageRole = "image" if has_image else "other"
    if kind in _FLAG_KINDS or stated_class == "QUALITY":
        role = "flags"
    elif exponent:
        role = "variance"
    return Extension(role, kind, detector, exponent, has_image)


def _find_owner(
    hdus: fits.HDUList, extensions: Sequence[Extension], index: int, science_indices: Sequence[int]
) -> int | None:
    """Match the name in SCIDATA, else the version and detector; the nearest earlier image is preferred."""
    hdu, detector = hdus[index], extensions[index].detector
    ranked_indices = sorted(science_indices, key=lambda other: (other > index, abs(other - index)))
    same_version = [other for other in ranked_indices if max(hdus[other].ver, 1) == max(hdu.ver, 1)]
    stated_name = get_card_text(hdu.header, "SCIDATA")
    matches = (
        [other for other in same_version if stated_name and hdus[other].name.upper() == stated_name]
        or [other for other in same_version if extensions[other].detector == detector]
        or ([] if detector else same_version)
    )
    return next(iter(matches), None)
