"""The range, clipping and quantisation step of recorded pixel values."""

from dataclasses import dataclass
from typing import overload

import numpy as np

from lowlight.core.types import Array, FloatArray

# The maximum is a clipping level if at least this many pixels equal it, and this many times as many as
# equal the next lower values. In the tail of unclipped noise the histogram decreases towards the maximum.
_MIN_CLIPPED_PIXELS, _CLIPPED_COUNT_RATIO = 8, 3
_SUBSAMPLE_SIZE = 4096
# The median of the square of a standard normal variable.
MEDIAN_SQUARED_NORMAL = 0.4549


@dataclass(frozen=True)
class IntensityRange:
    """Statistics of pixel values, in the image's units.

    Attributes
    ----------
    minimum, maximum : float
    minimum_fraction : float
        The fraction of valid pixels that equal `minimum`.
    is_saturated : bool
        Whether pixels are clipped at `maximum`.
    step : float
        The smallest difference between values; near 0 if they were never rounded.
    centre, scale : float
        Robust location and scale, which `normalise_values` uses.
    """

    minimum: float
    maximum: float
    minimum_fraction: float
    is_saturated: bool
    step: float
    centre: float
    scale: float

    @property
    def normalised_saturation(self) -> float:
        """The normalised level at which pixels clip, or infinity."""
        return self.normalise_values(self.maximum) if self.is_saturated else np.inf

    @overload
    def normalise_values(self, values: float) -> float: ...
    @overload
    def normalise_values(self, values: FloatArray) -> FloatArray: ...
    def normalise_values(self, values: float | FloatArray) -> float | FloatArray:
        """Convert `values` from the image's units to values of order 1."""
        return (values - self.centre) / self.scale


def measure_intensity_range(pixels: Array) -> IntensityRange | None:
    """Measure the range, clipping and quantisation step of `pixels`.

    Parameters
    ----------
    pixels : ndarray
        Any shape. NaN marks missing pixels.

    Returns
    -------
    IntensityRange or None
        None if `pixels` has fewer than two distinct values.
    """
    values = pixels.ravel()
    minimum, maximum = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    if not minimum < maximum:
        return None
    sample = subsample_values(values)
    sample = np.sort(np.append(sample[~np.isnan(sample)], [minimum, maximum]).astype(float))
    differences = np.diff(sample)
    lower_decile, median, upper_decile = sample[[len(sample) // 10, len(sample) // 2, -1 - len(sample) // 10]]
    step = float(differences[differences > 0].min())
    return IntensityRange(
        minimum=minimum,
        maximum=maximum,
        minimum_fraction=np.count_nonzero(values == minimum) / np.count_nonzero(values == values),
        is_saturated=_is_clipped_at_maximum(values, maximum),
        step=step,
        centre=float(median),
        scale=float(upper_decile - lower_decile) or step,
    )


def subsample_values(values: Array, size: int = _SUBSAMPLE_SIZE) -> Array:
    """Return about `size` evenly spaced elements of the 1-D `values`, as a view."""
    return values[:: values.size // size | 1]


def _is_clipped_at_maximum(values: Array, maximum: float) -> bool:
    maximum_count = np.count_nonzero(values == maximum)
    if maximum_count < _MIN_CLIPPED_PIXELS:
        return False
    unclipped = values[values < maximum]
    upper_tail = unclipped[unclipped >= np.sort(subsample_values(unclipped))[-32:][0]]
    histogram = np.unique(upper_tail, return_counts=True)[1]
    return bool(maximum_count > _CLIPPED_COUNT_RATIO * histogram[-3:].mean())
