"""Contrast limits, and the range of the slider that sets them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lowlight.core.metadata import Metadata

# The sample for contrast limits: about 260 values then lie beyond each percentile.
_CONTRAST_SAMPLE_SIZE = 2**18
_CONTRAST_PERCENTILES = (0.1, 99.9)
# The slider of a lazy layer spans this many times the range of the planes that are known.
_LAZY_RANGE_FACTOR = 4


class Contrast(NamedTuple):
    """What the pixels of a new layer require of its contrast controls."""

    limits: tuple[float, float] | None
    """None if the limits of the source layer apply."""
    value_range: tuple[float, float]
    """The least that the slider must span."""


def drop_display_ranges(metadata: Metadata) -> Metadata:
    """Return a copy of `metadata` for pixels that the display ranges of its image do not suit."""
    metadata = metadata.copy()
    metadata.pop("display_ranges", None)
    return metadata


def compute_contrast_limits(pixels: ArrayLike) -> tuple[float, float]:
    """Return percentile contrast limits, which are robust to a few hot pixels or bright stars."""
    values = np.asarray(pixels)
    values = values.flat[:: max(values.size // _CONTRAST_SAMPLE_SIZE, 1) | 1].astype(float)
    values = values[np.isfinite(values)]
    if not values.size:
        return 0.0, 1.0
    lower, upper = np.percentile(values, _CONTRAST_PERCENTILES)
    if upper <= lower:
        lower, upper = values.min(), values.max()
    return float(lower), float(upper if upper > lower else lower + (abs(lower) or 1))


def measure_contrast(pixels: ArrayLike, is_sample: bool, has_own_limits: bool = True) -> Contrast:
    """Return the contrast for a layer of `pixels`, which are only a part of it if `is_sample`."""
    values, limits = np.asarray(pixels), compute_contrast_limits(pixels)
    is_finite = np.isfinite(values)
    lower = float(values.min(initial=limits[0], where=is_finite))
    upper = float(values.max(initial=limits[1], where=is_finite))
    if is_sample:
        upper = lower + _LAZY_RANGE_FACTOR * (upper - lower)
    return Contrast(limits if has_own_limits else None, (lower, upper))
