"""Per-pixel mean and variance over repeated frames, accumulated one frame at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lowlight.artifacts.outliers import reject_cosmic_rays
from lowlight.core.types import Float64Array, FloatArray

# With fewer frames, the variance of the remaining frames is too uncertain to identify an outlier.
_MIN_FRAMES_FOR_REJECTION = 10


@dataclass(frozen=True, eq=False)
class FrameStatistics:
    """Per-pixel statistics at one illumination level, in ADU. A pixel missing in any frame is NaN."""

    frame_count: int
    mean: Float64Array
    variance: Float64Array
    maximum: Float64Array
    first_frame: FloatArray
    last_residual: Float64Array
    """The last frame minus the mean of the others, which contains only noise if the scene is static."""

    @classmethod
    def from_frames(
        cls, frames: Iterable[FloatArray], dark: FrameStatistics | None = None
    ) -> FrameStatistics:
        """Accumulate the statistics with Welford's algorithm.

        Parameters
        ----------
        frames : iterable of ndarray
            At least two planes of one shape, in ADU, with NaN for missing pixels.
        dark : FrameStatistics, optional
            Statistics of the dark frames. If given, illumination flicker is removed from `frames`.

        Returns
        -------
        FrameStatistics
            With cosmic rays rejected if there are at least 10 frames.
        """
        frame_iterator = iter(frames)
        first_frame = next(frame_iterator)
        mean = first_frame.astype(np.float64)
        maximum, sum_of_squares, residual, frame_count = mean.copy(), np.zeros_like(mean), mean, 1
        for frame_count, frame in enumerate(frame_iterator, 2):
            np.maximum(maximum, frame, out=maximum)
            residual = frame - mean
            if dark is not None:
                _subtract_flicker(residual, mean - dark.mean, maximum)
            mean += residual / frame_count
            sum_of_squares += residual * residual * ((frame_count - 1) / frame_count)
        variance = sum_of_squares / (frame_count - 1)
        if frame_count >= _MIN_FRAMES_FOR_REJECTION:
            mean, variance = reject_cosmic_rays(mean, variance, maximum, frame_count)
        return cls(frame_count, mean, variance, maximum, first_frame, residual)


def _subtract_flicker(residual: Float64Array, signal: Float64Array, maximum: Float64Array) -> None:
    """Subtract from `residual`, in place, the component that is proportional to a significant `signal`."""
    unclipped_mask = np.isfinite(signal + residual) & (maximum < np.fmax.reduce(maximum, None))
    total_signal = np.sum(signal, where=unclipped_mask)
    if total_signal > 10 * math.sqrt(np.sum(residual * residual, where=unclipped_mask)):
        residual -= signal * (np.sum(residual, where=unclipped_mask) / total_signal)
