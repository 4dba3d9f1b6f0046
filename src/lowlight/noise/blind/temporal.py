"""Noise estimation from differences of consecutive frames.

A difference contains the noise of both frames and none of their static detail. Bleaching adds a faint copy of
the scene, and motion adds local residuals. The block measurement treats both as texture and excludes them.
"""

from dataclasses import replace

import numpy as np

from lowlight.core.types import FloatArray
from lowlight.noise.blind.block_dct import HIGH_BAND, transform_blocks
from lowlight.noise.blind.model_selection import build_channel_fit
from lowlight.noise.blind.variance_curve import MIN_BLOCK_COUNT, measure_block_curve
from lowlight.noise.quantisation import measure_intensity_range
from lowlight.noise.results import ChannelFit

# With independent noise, differences at lags 2 and 1 have equal power. A running mean of four frames, or a
# recursive filter that retains 20 %, raises the ratio of the two powers above this.
_MAX_LAG_POWER_RATIO = 1.15
CORRELATED_FRAMES_WARNING = (
    "the noise of consecutive frames is correlated, as after a running average, "
    "so frame differences underestimate it"
)


def fit_temporal(frames: FloatArray, offset: float | None = None) -> ChannelFit | None:
    """Estimate the noise model and its correlation from frame differences.

    Parameters
    ----------
    frames : ndarray
        Shape (sequences, consecutive frames, rows, columns), in ADU. NaN marks missing pixels.
    offset : float, optional
        The detector's offset, in ADU.

    Returns
    -------
    ChannelFit or None
        None if the differences have too few non-constant blocks.
    """
    intensity_range = measure_intensity_range(frames)
    if intensity_range is None:
        return ChannelFit(None, "temporal")
    frames = intensity_range.normalise_values(frames)
    plane_shape = frames.shape[2:]
    # Disjoint pairs of frames have independent errors.
    first, second = frames[:, :-1:2].reshape(-1, *plane_shape), frames[:, 1::2].reshape(-1, *plane_shape)
    blocks = transform_blocks((second - first) * 0.5**0.5, level_planes=(first + second) / 2)
    if len(blocks) < MIN_BLOCK_COUNT:
        return None
    curve, correlation = measure_block_curve(blocks, intensity_range)
    fit = build_channel_fit(curve, intensity_range, correlation, "temporal", offset)
    if _has_temporal_correlation(frames[0]):
        return replace(fit, warnings=(*fit.warnings, CORRELATED_FRAMES_WARNING))
    return fit


def _has_temporal_correlation(frames: FloatArray) -> bool:
    if len(frames) < 3:
        return False
    lag_1_power, lag_2_power = (
        transform_blocks((frames[lag] - frames[0])[None]).compute_band_power(HIGH_BAND) for lag in (1, 2)
    )
    if min(len(lag_1_power), len(lag_2_power)) < 4 * MIN_BLOCK_COUNT:
        return False
    return bool(np.median(lag_2_power) > _MAX_LAG_POWER_RATIO * np.median(lag_1_power))
