"""The flags and uncertainties that accompany an image, and their conversion to NaN and to a variance."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np

from lowlight.core.types import Array, ArraySource, Window
from lowlight.formats.image_entry import ImageEntry, ImageRole

if TYPE_CHECKING:
    from lowlight.core.metadata import FitsLayout

ALL_FLAGS = -1

type FlagSpec = int | str | None
"""The argument `flags` of `read`."""


@dataclass(frozen=True)
class FlagConvention:
    """The meaning of the values of a flag image."""

    missing_bits: int = ALL_FLAGS
    """The bits that make a pixel missing by default."""
    named_bits: Mapping[str, int] = field(default_factory=dict)
    is_inverted: bool = False
    """Whether 0 marks a missing pixel, and any other value a valid one."""

    def parse_bits(self, flags: FlagSpec) -> int:
        """Return the bit mask that the argument `flags` selects, as a signed 64-bit integer."""
        if isinstance(flags, Integral) and -(2**63) <= int(flags) < 2**63:
            return int(flags)
        text = "auto" if flags is None else str(flags).strip().lower()
        if (bits := {"auto": self.missing_bits, "all": ALL_FLAGS, "none": 0}.get(text)) is not None:
            return bits
        bits = 0
        for word in re.split(r"\s*[,+|]\s*|\s+", text.removeprefix("~").strip()):
            if word.upper() in self.named_bits:
                bits |= self.named_bits[word.upper()]
            elif re.fullmatch(r"-?\d{1,18}|0x[0-9a-f]{1,15}", word):
                bits |= int(word, 16 if "x" in word else 10)
            else:
                names = f", or names out of {', '.join(self.named_bits)}" if self.named_bits else ""
                raise ValueError(
                    f"flags must be auto, all, none or bit values such as 4,256{names}, not {flags!r}"
                )
        return ~bits if text.startswith("~") else bits

    def describe_bits(self, bits: int) -> str:
        """Return the words that complete "pixels with ..." for the mask `bits`."""
        if bits == ALL_FLAGS:
            return "any flag"
        names = {bit: name for name, bit in self.named_bits.items()}
        listed_bits = (1 << index for index in range(63) if (~bits if bits < 0 else bits) >> index & 1)
        listing = ", ".join(names.get(bit, str(bit)) for bit in listed_bits)
        return f"any flag except {listing}" if bits < 0 else f"any of the flags {listing}"


@dataclass(frozen=True, eq=False, kw_only=True)
class ExtensionEntry(ImageEntry):
    """An image of a file whose images describe each other, as those of FITS do."""

    kind: str = ""
    """The word of `name` that states the role, such as ERR for CHIP2.ERR."""
    has_variance_convention: bool = False
    """Whether the header or the file name states `variance_exponent`."""
    flag_convention: FlagConvention = FlagConvention()
    layout: FitsLayout | None = None
    verify_pixels: Callable[[], list[str]] = list
    """Compares the pixels with their checksum, and returns the warning messages."""


def find_auxiliary_entries(
    entries: Sequence[ImageEntry], image: ImageEntry, role: ImageRole
) -> list[ExtensionEntry]:
    """Return the entries of `role` that describe each pixel of `image`. Weights are last."""
    matches = (
        entry
        for entry in entries
        if isinstance(entry, ExtensionEntry)
        and entry is not image
        and (entry.role, entry.group_key, entry.source.shape) == (role, image.group_key, image.source.shape)
    )
    return sorted(matches, key=lambda entry: entry.variance_exponent < 0)


@dataclass(frozen=True, eq=False)
class FlaggedSource:
    """`source` as floats, with NaN where `flags` has a bit of `bit_mask` set."""

    source: ArraySource
    flags: ArraySource
    bit_mask: int
    is_inverted: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(self.source.dtype, np.float32)

    def __getitem__(self, window: Window) -> Array:
        flags = self.flags[window]
        if self.is_inverted:
            flags = ~(flags > 0)
        elif flags.dtype.kind == "f":
            flags = np.nan_to_num(np.ceil(np.abs(flags)), nan=ALL_FLAGS, posinf=ALL_FLAGS)
        elif flags.dtype.kind == "i":  # sign extension would set bits that the file does not have
            flags = flags.view(f"u{flags.dtype.itemsize}")
        return np.where(flags.astype(np.int64) & self.bit_mask, self.dtype.type(np.nan), self.source[window])


@dataclass(frozen=True, eq=False)
class VarianceSource:
    """`source` raised to `exponent`; NaN where it is negative, which marks a pixel as invalid."""

    source: ArraySource
    exponent: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)  # the square of an error of 1e-23 erg/s/cm² underflows float32

    def __getitem__(self, window: Window) -> Array:
        values = self.source[window].astype(self.dtype)
        with np.errstate(divide="ignore", over="ignore"):
            return np.where(values < 0, np.nan, values**self.exponent)
