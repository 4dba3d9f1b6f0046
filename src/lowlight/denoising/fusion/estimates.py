"""Three patch-filter estimates of a tile, in units where its noise has a sigma of 1."""

import math
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType

import numpy as np

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.backends import SearchWindow
from lowlight.core.progress import ExecutionContext
from lowlight.core.types import Float32Array
from lowlight.denoising.patch_filter import PatchFilter
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import DARK_VARIANCE, Tile

# Hard thresholding of groups, Wiener filtering of groups, and Wiener filtering of large single patches.
# The fusion network is trained on the outputs of these filters: retrain it after changing one.
_PLANE_SEARCH_WINDOW, _VOLUME_SEARCH_WINDOW = SearchWindow(0, 3, 2), SearchWindow(3, 1, 1)
_PLANE_FILTERS = (
    PatchFilter((1, 8, 8), (1, 4, 4), 2.9, _PLANE_SEARCH_WINDOW),
    PatchFilter((1, 8, 8), (1, 4, 4), 0.85, _PLANE_SEARCH_WINDOW),
    PatchFilter((1, 16, 16), (1, 4, 4), 0.9),
)
_VOLUME_FILTERS = (
    PatchFilter((4, 4, 4), (2, 4, 2), 2.9, _VOLUME_SEARCH_WINDOW),
    PatchFilter((4, 4, 4), (2, 4, 2), 0.85, _VOLUME_SEARCH_WINDOW),
    PatchFilter((8, 8, 8), (2, 4, 4), 0.9),
)
# Two or three planes give little averaging along the depth, so the last filter's patches are 16 pixels wide.
_THIN_VOLUME_FILTERS = (*_VOLUME_FILTERS[:2], PatchFilter((2, 16, 16), (1, 4, 4), 0.9))
# A pixel is down-weighted where its variance exceeds this multiple of the local variance.
_MAX_VARIANCE_RATIO = 1.5
# Gaussian sigmas in pixels: of the level at which a variance is evaluated, and of a pixel's neighbourhood.
_LEVEL_SIGMA, _NEIGHBOURHOOD_SIGMA = 1.5, 0.8


@dataclass(frozen=True, eq=False)
class PatchEstimates:
    """Estimates in stabilised units, where a value v means ``level + (v - pilot) * sigma`` counts.

    That is the Anscombe transform linearised about the pilot. Its noise has unit variance and no bias at any
    count, and it depends only on the linear mean-variance relation, which is all that one image determines.
    Arrays have the tile's shape, and are on its device.
    """

    counts: Float32Array
    """The tile's counts, with missing pixels inpainted and, given a variance map, noisy pixels smoothed."""
    level: Float32Array
    """The pilot, in counts."""
    sigma: float | Float32Array
    """The noise sigma at `level`, in counts."""
    pilot: Float32Array
    """The result of hard thresholding."""
    noisy: Float32Array
    """`counts` in stabilised units."""
    grouped: Float32Array
    """The result of Wiener filtering groups of patches."""
    large_patch: Float32Array
    """The result of Wiener filtering large single patches."""
    residual_sigma: float | Float32Array
    """The noise sigma of `noisy`: 1, unless a map gives each pixel its own variance."""

    def convert_to_counts(self, values: Float32Array) -> Float32Array:
        """Convert `values`, of the tile's shape, from stabilised units to counts."""
        return self.level + (values - self.pilot) * self.sigma


def compute_estimates(tile: Tile, context: ExecutionContext) -> PatchEstimates:
    """Run the three patch filters, each with the previous result as its pilot.

    Parameters
    ----------
    tile : Tile
    context : ExecutionContext
        Receives the progress fractions 0.3 and 0.6, which are those of the whole default denoiser.

    Returns
    -------
    PatchEstimates
    """
    xp = tile.backend.array_namespace
    counts, relative_variance = inpaint_nan(tile.counts, backend=tile.backend), None
    threshold_filter, wiener_filter, large_patch_filter = _select_filters(tile)
    if not isinstance(tile.read_variance, int | float) and tile.read_variance.ndim:
        counts, variance = _smooth_noisy_pixels(tile, counts)
        read_variance = float(np.median(tile.backend.to_numpy(tile.read_variance[..., ::4, ::4])))
        uniform_tile = replace(tile, read_variance=read_variance)
        relative_variance = variance / _estimate_variance(uniform_tile, counts)
    else:
        read_variance = float(tile.read_variance)
    apply_filter = partial(
        PatchFilter.filter_block,
        backend=tile.backend,
        variance=relative_variance,
        correlation=tile.correlation,
        strength=tile.strength,
        worker_count=context.worker_count,
    )

    sigma: float | Float32Array
    if tile.has_shot_noise:
        stabilised = 2 * xp.sqrt(xp.clip(counts + (read_variance + 3 / 8), 0, None))
        level = _invert_anscombe(apply_filter(threshold_filter, stabilised), xp)
        del stabilised  # frees its memory before the next filter allocates
        sigma = xp.sqrt(level + DARK_VARIANCE)
        pilot, level = 2 * sigma, level - read_variance
    else:
        sigma = math.sqrt(max(read_variance, 1e-12))
        pilot = apply_filter(threshold_filter, counts / sigma)
        level = pilot * sigma
    context.report_progress(0.3)
    noisy = pilot + (counts - level) / sigma
    grouped = apply_filter(wiener_filter, noisy, pilot)
    context.report_progress(0.6)
    large_patch = apply_filter(large_patch_filter, noisy, grouped)
    residual_sigma = 1.0 if relative_variance is None else xp.sqrt(relative_variance)
    return PatchEstimates(counts, level, sigma, pilot, noisy, grouped, large_patch, residual_sigma)


def _select_filters(tile: Tile) -> tuple[PatchFilter, PatchFilter, PatchFilter]:
    if not tile.is_volume:
        return _PLANE_FILTERS
    return _THIN_VOLUME_FILTERS if len(tile.counts) < 4 else _VOLUME_FILTERS


def _invert_anscombe(values: Float32Array, xp: ModuleType) -> Float32Array:
    """Apply an inverse that is exact at zero signal (`values` = √(3/2)) and asymptotically unbiased."""
    squared = values * values * (1 / 4)
    low_count_bias = 1 / (4 + 5 * xp.square(xp.square(xp.clip(squared, None, 9))))
    level: Float32Array = xp.clip(squared - 1 / 8 - low_count_bias, 0, None)
    return level


def _estimate_variance(tile: Tile, counts: Float32Array) -> Float32Array:
    """Return the positive noise variance at the smoothed `counts`; it broadcasts to their shape."""
    level = apply_gaussian_filter(counts, _LEVEL_SIGMA, backend=tile.backend)
    return tile.compute_variance(level) + (DARK_VARIANCE if tile.has_shot_noise else 1e-12)


def _smooth_noisy_pixels(tile: Tile, counts: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Shrink high-variance pixels towards their neighbours; return the counts and their smooth variance."""
    average_neighbours = partial(apply_gaussian_filter, sigma=_NEIGHBOURHOOD_SIGMA, backend=tile.backend)
    xp = tile.backend.array_namespace
    variance = xp.broadcast_to(_estimate_variance(tile, counts), counts.shape)
    weight = 1 / xp.clip(variance, 1e-6, None)
    local_weight = average_neighbours(weight)
    retained_fraction = xp.clip(_MAX_VARIANCE_RATIO * weight / local_weight, None, 1)
    local_mean = average_neighbours(counts * weight) / local_weight
    smoothed_counts = local_mean + (counts - local_mean) * retained_fraction
    return smoothed_counts, average_neighbours(retained_fraction * retained_fraction / weight)
