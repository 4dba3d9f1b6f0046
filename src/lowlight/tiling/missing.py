"""Which pixels of a tile are padding, and which missing pixels come back estimated."""

from dataclasses import dataclass

import numpy as np

from lowlight.artifacts.padding import find_constant_padding
from lowlight.core.types import BoolArray, Float32Array, Shape3D
from lowlight.restoration import Tile

# No detector has this signal-to-noise ratio, and the square of a larger count overflows sums in float32.
_MAX_COUNT = 1e15
# A repeated maximum of this many times the next value is a fill value. A saturated plateau has an edge.
_MIN_FILL_VALUE_RATIO, _MIN_FILL_VALUE_COUNT = 1000, 32
# In photoelectrons². Rounding to whole counts hides read noise up to about this variance.
_MAX_DARK_VARIANCE = 0.1
# The PSF ties a missing pixel to the pixels at which it has at least this fraction of its peak.
_MIN_PSF_FRACTION = 0.1
# In pixels. Inpainting, and the halo of every method, reach this far into a hole.
_MAX_FILL_DISTANCE = 8


def find_padding(tile: Tile) -> BoolArray | None:
    """Return the mask of the constant borders that stitching or registration add, or None."""
    counts = tile.counts
    minimum, maximum = np.fmin.reduce(counts, axis=None), np.fmax.reduce(counts, axis=None)
    if np.isnan(minimum):
        return None
    padding_mask: BoolArray | None = None
    if max(-minimum, maximum) > _MAX_COUNT:
        padding_mask = np.abs(counts) > _MAX_COUNT
    elif _MIN_FILL_VALUE_RATIO < maximum < tile.saturation:
        is_maximum = counts == maximum
        is_repeated = np.count_nonzero(is_maximum) >= _MIN_FILL_VALUE_COUNT
        if is_repeated and not (counts[~is_maximum] > maximum / _MIN_FILL_VALUE_RATIO).any():
            padding_mask = is_maximum
    if padding_mask is not None:
        counts = np.where(padding_mask, np.float32("nan"), counts)
    if minimum == maximum < tile.saturation and counts.size >= _MIN_FILL_VALUE_COUNT:
        # A photon counter may record nothing in a whole tile; any other constant lacks the noise of data.
        is_dark = (
            tile.has_shot_noise and abs(minimum) < 0.5 and np.max(tile.read_variance) < _MAX_DARK_VARIANCE
        )
        return None if is_dark else ~np.isnan(tile.counts)
    border_mask = find_constant_padding(counts, tile.compute_variance)
    if border_mask is None or _has_isolated_events(border_mask):
        return padding_mask
    return border_mask if padding_mask is None else border_mask | padding_mask


def _has_isolated_events(minimum_mask: BoolArray) -> bool:
    """Return whether most pixels above the minimum are beside it, as single photons on zeros are."""
    edge_count = np.count_nonzero(minimum_mask[..., 1:] & ~minimum_mask[..., :-1])
    return bool(2 * edge_count > minimum_mask.size - np.count_nonzero(minimum_mask))


def compute_fill_radii(psf: Float32Array) -> Shape3D:
    """Return the distance along each axis, in pixels, over which `psf` ties a pixel to its neighbours."""
    indices = np.argwhere(psf >= _MIN_PSF_FRACTION * psf.max())
    z, y, x = (int(extent + 1) // 2 for extent in np.ptp(indices, axis=0))
    return z, y, x


@dataclass(frozen=True)
class FillRule:
    """Decides from the mask alone which missing pixels are estimated, so that every tiling agrees."""

    radii: Shape3D = (0, 0, 0)
    """A hole stays missing where a box of these radii, in pixels, fits in it. With 0, nothing is filled."""
    level: tuple[float, float] | None = None
    """If given, every hole is filled: far from any observed pixel, with this value and standard deviation."""

    @property
    def margins(self) -> Shape3D:
        """The part of the mask around a pixel that its decision depends on."""
        z, y, x = (2 * radius for radius in self.radii)
        return (z, y, x) if self.level is None else (0, _MAX_FILL_DISTANCE, _MAX_FILL_DISTANCE)

    def find_unfilled(self, missing_mask: BoolArray) -> BoolArray:
        """Return the pixels of `missing_mask` at which the method's estimate is not used."""
        if not any(self.margins):
            return missing_mask
        from scipy.ndimage import maximum_filter, minimum_filter

        # Pixels beyond the image are unobserved too, so a missing border of any width stays missing.
        radii = self.radii if self.level is None else self.margins
        size = [2 * radius + 1 for radius in radii]
        padded = np.pad(missing_mask, [(radius, radius) for radius in radii], constant_values=True)
        interior = minimum_filter(padded, size, mode="nearest")
        unfilled = maximum_filter(interior, size, mode="constant") if self.level is None else interior
        return np.asarray(unfilled[tuple(slice(radius, -radius or None) for radius in radii)])
