"""The data quality bits of missions and pipelines. Many of them describe a pixel whose value is valid."""

from astropy.io import fits

from lowlight.formats.auxiliary import FlagConvention
from lowlight.formats.fits.header import get_card_text, get_card_value

# In order of bit, from the lowest.
_JWST_BIT_NAMES = (
    "DO_NOT_USE SATURATED JUMP_DET DROPOUT OUTLIER PERSISTENCE AD_FLOOR CHARGELOSS UNRELIABLE_ERROR "
    "NON_SCIENCE DEAD HOT WARM LOW_QE RC TELEGRAPH NONLINEAR BAD_REF_PIXEL NO_FLAT_FIELD NO_GAIN_VALUE "
    "NO_LIN_CORR NO_SAT_CHECK UNRELIABLE_BIAS UNRELIABLE_DARK UNRELIABLE_SLOPE UNRELIABLE_FLAT OPEN ADJ_OPEN "
    "FLUX_ESTIMATED MSA_FAILED_OPEN OTHER_BAD_PIXEL REFERENCE_PIXEL"
)
_JWST_BITS = {name: 1 << index for index, name in enumerate(_JWST_BIT_NAMES.split())}
_HST_WARM_PIXEL, _WFC3_IR_BLOB, _WFC3_IR_REJECTED_COSMIC_RAY = 64, 512, 8192
# STAR, SUSPECT, FIXED, NEAREDGE and TAPEBUMP of the Dark Energy Survey.
_DES_VALID_BITS = 32 | 2048 | 4096 | 8192 | 16384
_MANGA_DO_NOT_USE, _EUCLID_INVALID, _GEMINI_NONLINEAR = 1024, 1, 2
# The mask planes of the LSST pipelines (Rubin, HSC) and of SPHEREx that leave a pixel valid.
_VALID_MASK_PLANES = (
    *("DETECTED", "DETECTED_NEGATIVE", "SOURCE", "NOT_DEBLENDED", "BRIGHT_OBJECT", "INEXACT_PSF", "CLIPPED"),
    *("REJECTED", "SENSOR_EDGE", "EDGE", "SUSPECT", "CROSSTALK", "INJECTED", "INJECTED_CORE", "FULLSAMPLE"),
)
_MASK_PLANE_PREFIX = "MP_"


def find_flag_convention(kind: str, headers: list[fits.Header]) -> FlagConvention:
    """Return the convention of a flag extension. Unless a mission is recognised, every bit is a defect.

    Parameters
    ----------
    kind : str
        The word of the extension's name that marks it as flags, such as DQ.
    headers : list of Header
        Those of the flags, their science image and the primary HDU. The first to have a card states it.
    """

    def get_text(keyword: str) -> str:
        return next(filter(None, (get_card_text(header, keyword) for header in headers)), "")

    if get_card_text(headers[0], "HDUCLAS3") == "MASKONE":
        return FlagConvention(is_inverted=True)
    if planes := _parse_mask_planes(headers[0]):
        return FlagConvention(~sum({planes.get(name, 0) for name in _VALID_MASK_PLANES}), planes)
    telescope, instrument = get_text("TELESCOP"), get_text("INSTRUME")
    named_bits = _JWST_BITS if telescope in ("JWST", "ROMAN") else {}
    # The cards in which HST and ESO state the bits that make a pixel unusable.
    stated_values = (get_card_value(header, key) for key in ("SDQFLAGS", "QUALMASK") for header in headers)
    bits = next((value for value in stated_values if isinstance(value, int) and 0 < value < 2**63), -1)
    if kind in ("MASK", "BPM") and instrument != "MANGA":  # such as the boolean mask of a CCDData
        return FlagConvention(bits)
    if named_bits:
        bits = _JWST_BITS["DO_NOT_USE"] | _JWST_BITS["NON_SCIENCE"]
    elif instrument == "WFC3" and get_text("DETECTOR") == "IR":
        bits &= ~(_HST_WARM_PIXEL | _WFC3_IR_BLOB | _WFC3_IR_REJECTED_COSMIC_RAY)
    elif instrument in ("ACS", "WFC3"):
        bits &= ~_HST_WARM_PIXEL
    elif instrument == "DECAM" and kind == "MSK":
        bits = ~_DES_VALID_BITS
    elif instrument == "MANGA":
        bits = _MANGA_DO_NOT_USE
    elif telescope == "EUCLID":
        bits = _EUCLID_INVALID
    elif telescope.startswith("GEMINI"):
        bits = ~_GEMINI_NONLINEAR
    return FlagConvention(bits, named_bits)


def _parse_mask_planes(header: fits.Header) -> dict[str, int]:
    """Return the bit of each card MP_NAME, whose value is the index of that bit."""
    indices = {
        key.upper().removeprefix(_MASK_PLANE_PREFIX): get_card_value(header, key)
        for key in header
        if key.upper().startswith(_MASK_PLANE_PREFIX)
    }
    return {name: 1 << index for name, index in indices.items() if isinstance(index, int) and 0 <= index < 63}
