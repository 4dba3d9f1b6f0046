"""Conversion of pixels to the output dtype, with counts of the values that it cannot represent."""

from dataclasses import dataclass

import numpy as np

from lowlight.core.types import Array

_MAX_EXACT_FLOAT64_INTEGER = 2**53


@dataclass(frozen=True)
class ConversionCounts:
    clipped: int = 0
    missing: int = 0
    checksum: int = 0
    """The sum of the CRC-32 of the stored slabs, if the writer computes it."""

    def __add__(self, other: ConversionCounts) -> ConversionCounts:
        return ConversionCounts(
            self.clipped + other.clipped, self.missing + other.missing, self.checksum + other.checksum
        )


@dataclass(frozen=True)
class DtypeConverter:
    dtype: np.dtype
    """The requested dtype, or else that of the pixels."""
    stored_dtype: np.dtype
    """`dtype`, or a wider one if the format does not support it."""

    def convert_pixels(self, block: Array) -> tuple[Array, ConversionCounts]:
        """Return `block` as `stored_dtype`. Masked pixels are treated as NaN."""
        if np.ma.is_masked(block):
            block = np.ma.filled(block.astype(np.result_type(block.dtype, np.float32)), np.nan)
        pixels, counts = _cast_pixels(np.asarray(block), self.dtype)
        may_round = self.dtype.kind in "iu" and self.dtype.itemsize == 8 and self.stored_dtype.kind == "f"
        if may_round and max(int(pixels.max()), -int(pixels.min())) > _MAX_EXACT_FLOAT64_INTEGER:
            raise ValueError("TIFF cannot hold integers above 2**53 exactly; write OME-Zarr or FITS")
        return pixels.astype(self.stored_dtype, copy=False), counts

    def format_warnings(self, counts: ConversionCounts, pixel_count: int) -> list[str]:
        messages = []
        if counts.clipped:
            limits = np.finfo(self.dtype) if self.dtype.kind == "f" else np.iinfo(self.dtype)
            messages.append(
                f"{counts.clipped:,} of {pixel_count:,} pixels were clipped to the range of {self.dtype}, "
                f"{limits.min} to {limits.max}; a wider dtype keeps them"
            )
        if counts.missing:
            messages.append(
                f"{counts.missing:,} missing pixels were written as 0, as {self.dtype} has no NaN"
            )
        return messages


def _cast_pixels(pixels: Array, dtype: np.dtype) -> tuple[Array, ConversionCounts]:
    if np.can_cast(pixels.dtype, dtype):
        return pixels.astype(dtype, copy=False), ConversionCounts()
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            result = pixels.astype(dtype)
        overflow_mask = np.isinf(result) & np.isfinite(pixels)
        result[overflow_mask] = np.sign(pixels[overflow_mask]) * np.finfo(dtype).max
        return result, ConversionCounts(int(np.count_nonzero(overflow_mask)))
    limits, missing_count = np.iinfo(dtype), 0
    if pixels.dtype.kind == "f":
        pixels = np.rint(pixels, dtype=np.result_type(pixels.dtype, np.float32))
        nan_mask = np.isnan(pixels)
        pixels[nan_mask], missing_count = 0, int(np.count_nonzero(nan_mask))
    # `limits.max + 1` is a power of two, so the comparison with a float is exact.
    underflow_mask, overflow_mask = pixels < limits.min, pixels >= limits.max + 1
    with np.errstate(invalid="ignore"):
        result = pixels.astype(dtype)
    result[underflow_mask], result[overflow_mask] = limits.min, limits.max
    return result, ConversionCounts(int(np.count_nonzero(underflow_mask | overflow_mask)), missing_count)
