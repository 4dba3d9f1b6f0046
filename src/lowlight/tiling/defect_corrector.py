"""The correction of planes of one channel, with every global choice fixed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowlight.artifacts.bad_lines import MIN_STEP_SIGMAS, find_bad_rows
from lowlight.artifacts.spikes import find_spikes
from lowlight.artifacts.stripe_offsets import estimate_row_offsets
from lowlight.core.types import Array, BoolArray, Float32Array, FloatArray, Window
from lowlight.tiling.defect_settings import DEFECT_BITS, ChannelDefects
lazy from lowlight.kernels.defect_repair import interpolate_defects, screen_for_steps
lazy from lowlight.kernels.spikes import COLD_PIXEL, LONE_SPIKE, TRACK

INTERPOLATED_BITS = DEFECT_BITS["hot_pixels"] | DEFECT_BITS["cosmic_rays"] | DEFECT_BITS["bad_lines"]
MIN_STATIC_FRAME_COUNT = 4
"""With fewer planes, a hot pixel cannot be told from a cosmic ray by its persistence."""


class LineDefects(NamedTuple):
    """The defects of the rows and columns of one plane. Each pair holds rows, then columns."""

    is_bad: tuple[BoolArray, BoolArray]
    offsets: tuple[Float32Array | FloatArray, Float32Array | FloatArray]


type LineProvider = Callable[[int], list[tuple[Window, LineDefects]]]
"""Maps the index of a plane in a block to regions of that plane, each with its line defects."""


@dataclass(frozen=True, eq=False)
class StaticDefects:
    """The defects that all planes of a channel share."""

    bits: Array
    """Shape (rows, columns): the `DEFECT_BITS` of each pixel."""
    offsets: Float32Array | None
    """The sum of the static stripes and the fixed pattern, in units of the noise's `base_sigma`."""
    stripe_sigmas: tuple[float, float]
    pattern_sigma: float
    """Like `stripe_sigmas`, in the image's units."""


@dataclass(frozen=True, eq=False)
class PlaneCorrector:
    """Corrects the `kinds` of defect in planes whose scan offset is already removed."""

    settings: ChannelDefects
    kinds: frozenset[str]
    plane_count: int
    """The number of planes in the channel."""
    static: StaticDefects | None = None

    def analyse_lines(self, plane: FloatArray) -> LineDefects:
        """Return the bad lines and the stripes of a whole plane, of shape (rows, columns)."""
        noise, (row_sigma, column_sigma) = self.settings.noise, self.settings.stripe_sigmas
        is_bad = find_bad_rows(plane, noise, row_sigma), find_bad_rows(plane.T, noise, column_sigma)
        row_offsets, column_offsets = (np.zeros(size) for size in plane.shape)
        if row_sigma or column_sigma:
            is_excluded = is_bad[0][:, None] | is_bad[1] | self._find_clipped_pixels(plane)
            plane = np.where(is_excluded, np.nan, plane)
            if row_sigma:
                row_offsets = estimate_row_offsets(plane, row_sigma, noise.base_sigma)
            if column_sigma:
                column_offsets = estimate_row_offsets(plane.T, column_sigma, noise.base_sigma)
        return LineDefects(is_bad, (row_offsets, column_offsets))

    def correct_planes(
        self, planes: FloatArray, region: Window | None = None, get_lines: LineProvider | None = None
    ) -> Array:
        """Correct planes in place.

        Parameters
        ----------
        planes : ndarray
            Contiguous, of shape (planes, rows, columns), with NaN at missing pixels.
        region : tuple of slice, optional
            The rows and columns of the image that `planes` holds; by default all.
        get_lines : callable, optional
            By default the lines of `planes` themselves are analysed.

        Returns
        -------
        ndarray of uint8
            The `DEFECT_BITS` of each pixel.
        """
        bits = np.zeros(planes.shape, np.uint8)
        static, noise, full_region = self.static, self.settings.noise, (slice(None), slice(None))
        has_stripes = any(self.settings.stripe_sigmas)
        has_offsets = has_stripes or (static is not None and static.offsets is not None)
        is_clipped = self._find_clipped_pixels(planes) if has_offsets else np.False_
        clipped_values = planes[is_clipped]
        line_plane_indices = np.flatnonzero(self._select_line_planes(planes)).tolist()
        for z in line_plane_indices:
            for part, lines in get_lines(z) if get_lines else [(full_region, self.analyse_lines(planes[z]))]:
                bits[z][part][lines.is_bad[0]] = bits[z][part][:, lines.is_bad[1]] = DEFECT_BITS["bad_lines"]
                if has_stripes:
                    planes[z][part] -= lines.offsets[0].astype(planes.dtype)[:, None]
                    planes[z][part] -= lines.offsets[1].astype(planes.dtype)
        if has_stripes:
            bits |= DEFECT_BITS["stripes"]
        if static is not None:
            bits |= static.bits[region or full_region]
            if static.offsets is not None:
                planes -= static.offsets[region or full_region] * planes.dtype.type(noise.base_sigma)
        if has_offsets:
            planes[is_clipped] = clipped_values
            bits[is_clipped] &= INTERPOLATED_BITS
        has_lines = bool(line_plane_indices) or static is not None
        has_spikes = self._label_spikes(planes, bits, has_lines)
        if static is not None and "hot_pixels" not in self.kinds:  # they only kept hot pixels from being rays
            bits &= ~np.uint8(DEFECT_BITS["hot_pixels"])
        if has_spikes or has_lines:
            interpolate_defects(planes, bits & INTERPOLATED_BITS != 0, noise.base_sigma)
            bits[np.isnan(planes)] = 0
        return bits

    def _find_clipped_pixels(self, planes: FloatArray) -> BoolArray:
        is_clipped = np.zeros(planes.shape, bool)
        for level in self.settings.clipping_levels:
            is_clipped |= planes == level
        return is_clipped

    def _select_line_planes(self, planes: FloatArray) -> BoolArray:
        """Return which planes need the analysis of their lines, for which the whole plane must be read."""
        is_selected = np.full(len(planes), any(self.settings.stripe_sigmas))
        if (
            not is_selected.any()
            and self.kinds & {"hot_pixels", "stripes"}
            and not self.settings.is_calibrated
        ):
            noise, factor = self.settings.noise, (MIN_STEP_SIGMAS / 2) ** 2
            screen_for_steps(
                planes, (noise.base_level, factor * noise.base_sigma**2, factor * noise.gain), is_selected
            )
        return is_selected

    def _label_spikes(self, planes: FloatArray, bits: Array, has_lines: bool) -> bool:
        """Add the bits of hot pixels and cosmic rays to `bits`, and return whether there is any spike."""
        if not self.kinds & {"hot_pixels", "cosmic_rays"}:
            return False
        if has_lines and (is_line := bits & DEFECT_BITS["bad_lines"] != 0).any():
            planes = np.where(is_line, np.nan, planes)
        labels = find_spikes(planes, self.settings.noise, self.settings.spikes)
        if labels is None:
            return False
        hot_bit, ray_bit = (
            DEFECT_BITS[kind] * (kind in self.kinds) for kind in ("hot_pixels", "cosmic_rays")
        )
        label_bits = np.zeros(4, np.uint8)
        label_bits[TRACK], label_bits[COLD_PIXEL] = ray_bit, hot_bit * (not self.settings.is_calibrated)
        # In a stack, a spike that is not static lasts one frame. In a single plane it may be of either kind.
        label_bits[LONE_SPIKE] = ray_bit if self.plane_count >= MIN_STATIC_FRAME_COUNT else hot_bit or ray_bit
        if self.plane_count >= MIN_STATIC_FRAME_COUNT and self.static is None:
            label_bits[LONE_SPIKE] = ray_bit or hot_bit
        indices = np.flatnonzero(labels)
        indices = indices[bits.flat[indices] & DEFECT_BITS["hot_pixels"] == 0]
        bits.flat[indices] |= label_bits[labels.flat[indices]]
        return True
