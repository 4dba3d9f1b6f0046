"""The automatic background: the highest level that is nowhere above the true scene.

Non-negativity suppresses ringing only at the background level. A background below the sky therefore leaves a
dark ring around every star, and one above the darkest true pixel erases that pixel. A flat sky appears as a
sharp lower edge in the histogram of the smoothed counts. If the histogram has a gradual lower tail instead,
the sharp scene has lower values than the blurred one, and the background is extrapolated below that tail.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.artifacts.outliers import replace_cold_pixels
from lowlight.core.types import Float32Array, FloatArray
from lowlight.operators.convolution import convolve_symmetric
from lowlight.operators.filters import apply_gaussian_filter, compute_gaussian_taps, pad_symmetric
from lowlight.restoration import Tile

BLOCK_SIZE = 32
"""The side, in pixels, of the blocks in which the background is estimated locally."""
_SMOOTHING_SIGMA = 2.0  # in pixels
# The quantiles that delimit the lower tail of the histogram. Per block, the minimum replaces the lower one.
_LOWER_QUANTILE, _UPPER_QUANTILE = 0.01, 0.2
# The width of that tail for pure noise, in sigmas.
_NOISE_TAIL_WIDTH = 1.6
# The background is this many tail widths below the upper quantile. 3 gained nothing on photographs, and was
# worse on stars.
_TAIL_EXTRAPOLATION = 2.0
# Noise moves no smoothed value further than this many sigmas from its mean.
_MAX_NOISE_SIGMAS = 4.5


@dataclass(frozen=True, eq=False, kw_only=True)
class TileWithBackground(Tile):
    """A tile whose background is set, by the user or automatically."""

    background: Float32Array = field()  # `field()` removes the inherited default
    """The level that is subtracted from the counts before the fit. It broadcasts to `counts`."""
    unblurred_background: Float32Array
    """The level that is added to the result. An automatic one is part of the scene, so the PSF blurs it."""
    has_automatic_background: bool


def attach_background(tile: Tile, psf: Float32Array, channel_level: float) -> TileWithBackground:
    """Correct the cold pixels of a tile, and set its background.

    Parameters
    ----------
    tile : Tile
        Its own background, if any, takes precedence. A `TileWithBackground` is returned unchanged.
    psf : ndarray
        Of shape (depth, rows, columns), with unit sum.
    channel_level : float
        The result of `estimate_channel_background`, in counts.
    """
    if isinstance(tile, TileWithBackground):
        return tile
    counts = replace_cold_pixels(tile.counts, tile.read_variance, tile.has_shot_noise, float(psf.max()))
    tile = replace(tile, counts=counts)
    if tile.background is not None:
        unblurred = blurred = inpaint_nan(tile.background)
    else:
        unblurred = blurred = estimate_local_background(tile, channel_level)
        is_varying = np.ptp(unblurred, axis=(1, 2), keepdims=True) > 0
        if is_varying.any():
            convolved = convolve_symmetric(unblurred, psf.sum(axis=0, keepdims=True), backend=tile.backend)
            blurred = np.where(is_varying, convolved, unblurred)
    return TileWithBackground(
        **vars(replace(tile, background=blurred)),
        unblurred_background=unblurred,
        has_automatic_background=tile.background is None,
    )


def estimate_channel_background(samples: Sequence[Tile]) -> float:
    """Return one background level, in counts, for the channel from which `samples` were taken."""
    values = np.concatenate([_smooth_counts(tile)[np.isfinite(tile.counts[:, ::2, ::2])] for tile in samples])
    if not values.size:
        return 0.0
    return float(_estimate_level(samples[0], *np.quantile(values, (_LOWER_QUANTILE, _UPPER_QUANTILE))))


def estimate_local_background(tile: Tile, channel_level: float) -> Float32Array:
    """Return the background of `tile` in counts: one plane, or one per plane of a batch.

    It equals `channel_level`, but is lower where the scene is darker than the sample was. In a plane it also
    follows a brighter smooth sky. In a volume it does not, because a smooth component there is out-of-focus
    haze, which the PSF models.
    """
    values, side = _smooth_counts(tile), BLOCK_SIZE // 2
    values = values.min(axis=0, keepdims=True) if tile.is_volume else values
    margins = [(0, 0), *((0, -size % side) for size in values.shape[1:])]
    values = pad_symmetric(values, margins, backend=tile.backend)
    row_count, column_count = (size // side for size in values.shape[1:])
    blocks = values.reshape(-1, row_count, side, column_count, side).swapaxes(2, 3)
    blocks = np.sort(blocks.reshape(-1, row_count, column_count, side**2))
    minima, upper_quantiles = blocks[..., 0], blocks[..., int(_UPPER_QUANTILE * side**2)]
    block_levels = _estimate_level(tile, minima, upper_quantiles)

    sigma = _compute_smoothed_sigma(tile, upper_quantiles)
    noise = np.minimum(sigma, (upper_quantiles - minima) + 1e-6)
    # Noise alone puts the upper quantile below the background; a minimum over planes adds to that.
    tolerance = 3 if tile.is_volume else 1
    lowering_weights = np.maximum(
        np.clip((channel_level - upper_quantiles) / noise - tolerance, 0, 1),
        np.clip((channel_level - minima) / sigma - _MAX_NOISE_SIGMAS, 0, 1),
    )
    raised_levels = channel_level if tile.is_volume else np.maximum(block_levels, channel_level)
    levels = raised_levels + lowering_weights * (np.minimum(block_levels, channel_level) - raised_levels)

    levels = np.pad(levels, [(0, 0), (1, 1), (1, 1)], "edge")
    levels = np.lib.stride_tricks.sliding_window_view(levels, (3, 3), (1, 2)).min(axis=(3, 4))
    transposed = _interpolate_blocks(levels.astype(np.float32).swapaxes(1, 2), tile.counts.shape[2])
    return _interpolate_blocks(transposed.swapaxes(1, 2), tile.counts.shape[1])


def _smooth_counts(tile: Tile) -> Float32Array:
    """Return every second row and column of the smoothed counts."""
    return apply_gaussian_filter(inpaint_nan(tile.counts), _SMOOTHING_SIGMA, backend=tile.backend)[
        :, ::2, ::2
    ]


def _compute_smoothed_sigma(tile: Tile, mean: FloatArray) -> FloatArray:
    """Return the standard deviation of `_smooth_counts` where its expectation is `mean`."""
    taps = compute_gaussian_taps(_SMOOTHING_SIGMA)
    tap_correlation = np.correlate(taps, taps, "full")
    variance_factor = tap_correlation @ tile.correlation.autocorrelation(len(taps) - 1) @ tap_correlation
    read_variance = np.median(np.ravel(tile.read_variance)[::7])
    # The lower limit is one photon within the filter, the smallest level that sparse counts can resolve.
    variance = np.maximum(mean * tile.has_shot_noise + read_variance, variance_factor)
    return np.asarray(np.sqrt(variance_factor * variance))


def _estimate_level(tile: Tile, lower_quantile: FloatArray, upper_quantile: FloatArray) -> FloatArray:
    """Extrapolate the background from two quantiles. It is below the upper one for any noise model."""
    sigma = _compute_smoothed_sigma(tile, upper_quantile)
    excess_variance = (upper_quantile - lower_quantile) ** 2 - (_NOISE_TAIL_WIDTH * sigma) ** 2
    level: FloatArray = upper_quantile - _TAIL_EXTRAPOLATION * np.sqrt(np.maximum(excess_variance, 0))
    if tile.has_shot_noise:  # at least 0 photons, unless the counts show that the model's offset is wrong
        level = np.maximum(level, np.minimum(2 * (lower_quantile + _MAX_NOISE_SIGMAS * sigma), 0))
    return level


def _interpolate_blocks(levels: Float32Array, size: int) -> Float32Array:
    """Interpolate axis 1 of `levels` linearly, from the centres of blocks to `size` pixels."""
    positions = np.clip((np.arange(size) + 0.5) / BLOCK_SIZE - 0.5, 0, levels.shape[1] - 1)
    indices = positions.astype(int)
    before, after = levels.take(indices, 1), levels.take(np.minimum(indices + 1, levels.shape[1] - 1), 1)
    return np.asarray(before + (after - before) * (positions - indices).astype(np.float32)[:, None])
