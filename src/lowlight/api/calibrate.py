"""Detector calibration from dark frames and flat frames."""

import math
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from typing import NamedTuple, TypeGuard, cast

import numpy as np

from lowlight.api.inputs import InputImage, get_pixels
from lowlight.core.diagnostics import emit_warnings
from lowlight.core.progress import ProgressCallback
from lowlight.core.slices import get_centred_window
from lowlight.core.stack import ImageLike, Stack
from lowlight.core.types import FloatArray
from lowlight.noise.calibration.frame_statistics import FrameStatistics
from lowlight.noise.calibration.photon_transfer import fit_photon_transfer
from lowlight.noise.model import NoiseModel
from lowlight.noise.results import NoiseFit
from lowlight.tiling.dataset import Dataset
from lowlight.tiling.layout import Layout

type FrameSeries = ImageLike | Sequence[ImageLike]
"""A stack of frames, or a list of planes."""

# This many frames give a pixel's read noise to 1.6 %; a longer series is sampled evenly.
_MAX_FRAME_COUNT = 2000
# Bounds memory: the accumulators of one illumination level take 36 bytes per pixel.
_MAX_FRAME_PIXEL_COUNT = 2**26
# Illumination steps are detected in a central crop of this side length.
_STEP_CROP_SIZE = 128
# A step in the mean exceeds both this fraction of it and this many standard errors. Flicker of a few percent
# is corrected within a level; a larger step changes the variance too much.
_MIN_STEP_FRACTION, _MIN_STEP_SIGMAS = 0.08, 8


class _Frame(NamedTuple):
    dataset: Dataset
    image_index: int

    def read_plane(self, channel_index: int, crop_size: int | None = None) -> FloatArray:
        """Read one channel, or its central crop of side length `crop_size`."""
        layout = self.dataset.layout
        shape = layout.image_shape
        z, y, x = get_centred_window(shape, shape if crop_size is None else (1, crop_size, crop_size))
        window = layout.get_window(channel_index, self.image_index, (z, y, x))
        return np.asarray(self.dataset.read_block(window)[0])


def calibrate(
    darks: FrameSeries,
    flats: FrameSeries | Sequence[FrameSeries],
    axes: str | None = None,
    *,
    progress: ProgressCallback | None = None,
) -> NoiseModel | list[NoiseModel | None]:
    """Measure a detector's noise model by photon transfer.

    Parameters
    ----------
    darks : array, Stack or list of planes
        At least two unilluminated frames, in ADU. With 50 or more, the model has per-pixel maps and a
        hot-pixel mask.
    flats : array, Stack, list of planes, or a list of these
        At least two frames of a static scene at each of one or more illumination levels, recorded with the
        camera settings of `darks`. The illumination need not be uniform. Frames are read one at a time,
        at most 2,000 per level.
    axes : str, optional
        The axes of each stack. Every axis except ``Y X C S`` indexes frames.
    progress : callable, optional
        Called with the completed fraction. Raise an exception in it to cancel.

    Returns
    -------
    NoiseModel or list of NoiseModel
        One per channel if there are several. `fit_calibration` in this module also returns the measured
        points and the confidence intervals.

    Examples
    --------
    >>> import numpy as np, lowlight as ll
    >>> camera = ll.NoiseModel(gain=2, offset=100, read_noise=3)
    >>> darks = ll.simulate(np.zeros((60, 64, 64)), camera, seed=1)
    >>> flats = ll.simulate(np.full((20, 64, 64), 500), camera, seed=2)
    >>> round(fit_calibration(darks, flats).model.gain, 1)
    2.0
    """
    fit = fit_calibration(darks, flats, axes, progress=progress)
    emit_warnings(fit.warnings)
    return fit.models if len(fit.channels) > 1 else fit.model


def fit_calibration(
    darks: FrameSeries,
    flats: FrameSeries | Sequence[FrameSeries],
    axes: str | None = None,
    *,
    progress: ProgressCallback | None = None,
) -> NoiseFit:
    """Measure a detector's noise model by photon transfer, and return the full fit.

    Parameters
    ----------
    darks, flats, axes, progress
        As for `calibrate`.

    Returns
    -------
    NoiseFit
        Each channel's model, measured variances (ADU²) against means (ADU), 95 % confidence intervals and
        warning messages. The warnings are not emitted.
    """
    dark_frames = _list_frames(darks, axes, "darks")
    is_series_list = isinstance(flats, list | tuple) and not _is_plane_list(flats)
    flat_series = cast("Sequence[FrameSeries]", flats if is_series_list else [flats])
    levels = [
        level
        for series in flat_series
        for level in _split_by_illumination(_list_frames(series, axes, "flats"))
    ]
    if not levels:
        raise ValueError("flats is an empty list; pass at least 2 illuminated frames")
    all_frames = [frame for frames in (dark_frames, *levels) for frame in frames]
    layout = dark_frames[0].dataset.layout
    _validate_frame_shapes(all_frames, layout)
    read_counter, total_read_count = count(1), layout.channel_count * len(all_frames)

    def read_planes(frames: Sequence[_Frame], channel_index: int) -> Iterator[FloatArray]:
        for frame in frames:
            yield frame.read_plane(channel_index)
            if progress is not None:
                progress(next(read_counter) / total_read_count)

    channel_fits = []
    for channel_index in range(layout.channel_count):
        dark = FrameStatistics.from_frames(read_planes(dark_frames, channel_index))
        if not np.isfinite(dark.mean).any():
            raise ValueError("darks has no pixel that is valid in every frame; remove the empty frames")
        channel_fits.append(
            fit_photon_transfer(
                dark,
                [FrameStatistics.from_frames(read_planes(level, channel_index), dark) for level in levels],
            )
        )
    if all(channel_fit.model is None for channel_fit in channel_fits):
        raise ValueError("flats do not vary between frames: they are saturated, or copies of one frame")
    return NoiseFit(tuple(channel_fits))


def _is_plane_list(series: FrameSeries | Sequence[FrameSeries]) -> TypeGuard[Sequence[ImageLike]]:
    """Return whether `series` is a non-empty list or tuple of single frames."""
    if not isinstance(series, list | tuple) or not series:
        return False
    return all(
        not isinstance(item, list | tuple)
        and (
            InputImage.from_input(item).create_dataset().layout.image_count == 1
            if isinstance(item, Stack)
            else get_pixels(item).ndim == 2
        )
        for item in series
    )


def _list_frames(series: FrameSeries, axes: str | None, name: str) -> list[_Frame]:
    if _is_plane_list(series):
        frames = [_Frame(InputImage.from_input(plane, name=name).create_dataset(), 0) for plane in series]
    else:
        dataset = InputImage.from_input(series, axes, name=name).create_dataset()
        image_count = dataset.layout.image_count
        stride = math.ceil(image_count / _MAX_FRAME_COUNT)
        frames = [_Frame(dataset, index) for index in range(0, image_count, stride)]
    if len(frames) < 2:
        raise ValueError(
            f"{name} has 1 frame, but a variance requires at least 2; check axes, or record more frames"
        )
    return frames


def _validate_frame_shapes(frames: Sequence[_Frame], dark_layout: Layout) -> None:
    plane_shape = dark_layout.image_shape[1:]
    for frame in frames:
        layout = frame.dataset.layout
        if (layout.image_shape, layout.channel_count) != (dark_layout.image_shape, dark_layout.channel_count):
            raise ValueError(
                f"the first dark frame has {dark_layout.channel_count} channel(s) of shape {plane_shape}, "
                f"but another frame has {layout.channel_count} of shape {layout.image_shape[1:]}; "
                "record darks and flats from the same region of the sensor"
            )
    if math.prod(plane_shape) > _MAX_FRAME_PIXEL_COUNT:
        raise ValueError(
            f"frames of shape {plane_shape} exceed {_MAX_FRAME_PIXEL_COUNT:,} pixels; crop darks and flats"
        )


def _split_by_illumination(frames: list[_Frame]) -> list[list[_Frame]]:
    """Split `frames` at steps in the mean, since one stack often contains a whole exposure series."""
    means, step_errors = np.zeros((2, len(frames)))
    previous_plane = None
    for index, frame in enumerate(frames):
        plane = frame.read_plane(0, _STEP_CROP_SIZE).astype(float)
        valid_values = plane[np.isfinite(plane)]
        means[index] = valid_values.mean() if valid_values.size else 0
        if previous_plane is not None and previous_plane.shape == plane.shape and valid_values.size:
            step_errors[index] = np.sqrt(np.nansum((plane - previous_plane) ** 2)) / valid_values.size
        previous_plane = plane
    steps = np.abs(np.diff(means))
    step_mask = (steps > _MIN_STEP_FRACTION * np.abs(means[1:])) & (
        steps > _MIN_STEP_SIGMAS * step_errors[1:]
    )
    boundaries = [0, *(np.flatnonzero(step_mask) + 1), len(frames)]
    levels = [frames[start:stop] for start, stop in pairwise(boundaries) if stop - start > 1]
    if not levels:
        raise ValueError(
            "flats has no 2 consecutive frames with equal illumination; record at least 2 at each level"
        )
    return levels
