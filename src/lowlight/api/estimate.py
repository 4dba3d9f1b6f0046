"""Noise estimation, and validation of a given noise model."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lowlight.api.inputs import InputImage
from lowlight.api.mosaic import find_colour_filter
from lowlight.artifacts.sample_padding import find_sample_padding
from lowlight.core.registry import ESTIMATORS
from lowlight.core.stack import ImageLike
from lowlight.core.types import FloatArray, Shape3D, Window
from lowlight.core.validation import expand_per_channel, validate_float
from lowlight.noise.blind.dense_scene import DENSE_SCENE_NOTE, is_source_like
from lowlight.noise.blind.estimator import fit_blind
from lowlight.noise.blind.temporal import CORRELATED_FRAMES_WARNING, fit_temporal
from lowlight.noise.model import NoiseModel
from lowlight.noise.model_check import compute_variance_ratio
from lowlight.noise.results import ChannelFit, NoiseFit, add_channel_prefix
from lowlight.noise.saturation import (
    apply_saturation,
    find_plateau_saturation,
    get_dtype_saturation,
    has_bright_source,
)
from lowlight.tiling.dataset import Dataset
from lowlight.tiling.layout import Layout
from lowlight.tiling.observations import Observations
from lowlight.tiling.peak_search import read_brightest_windows
from lowlight.tiling.sampling import compute_signal_score, select_sample_windows
lazy from lowlight.api.reference import fit_noise_with_reference
lazy from lowlight.noise.blind.cnn import fit_cnn
lazy from lowlight.noise.blind.foi import fit_foi

_PAIRED_METHODS = ("variance", "cumulant", "ml")
# Eight windows of this side hold twice the pixels of a 512 × 512 plane, and give the gain to about 0.5 %.
_WINDOW_SIDE, _WINDOW_COUNT = 256, 8
# Small planes are sampled up to this many pixels (12 planes of 128 × 128), with at most 48 planes.
_SMALL_PLANE_SAMPLE_SIZE, _MAX_PLANE_COUNT = 12 * 128**2, 48
# Consecutive frames per window of a movie: two disjoint pairs.
_FRAMES_PER_WINDOW = 4
_CONSTANT_CHANNEL_WARNING = "the sampled pixels are constant or missing, so the channel is not restored"


def estimate_noise(
    image: ImageLike,
    reference: ImageLike | None = None,
    axes: str | None = None,
    method: str = "auto",
    offset: float | Sequence[float | None] | None = None,
    *,
    mask: ImageLike | None = None,
    weights: ImageLike | None = None,
) -> NoiseFit:
    """Estimate the noise model of each channel from a bounded sample.

    Parameters
    ----------
    image : array or Stack
        Raw pixels, in ADU. The estimate is robust to saturated, hot, cold, NaN and padded pixels.
    reference : array or Stack, optional
        The same scene with little or no noise.
    axes : str, optional
        One letter per dimension. ``C`` and ``S`` are channels, and ``T`` is repeated frames.
    method : {"auto", "blind", "foi", "cnn", "temporal", "variance", "cumulant", "ml"}
        The last three require a `reference`. "auto" is "ml" with a reference, "temporal" for frames with
        independent noise, and "blind" otherwise.
    offset : float or one per channel, optional
        The pixel value at zero photons, in ADU. Without it, one image determines only the line of variance
        against mean, which is sufficient for restoration. The model then has a read noise of 0, and its
        offset is the line's zero crossing.
    mask : array, optional
        True at pixels to exclude.
    weights : array, optional
        A weight for each pixel. Requires a `reference`.

    Returns
    -------
    NoiseFit
        With ``.model`` or ``.models``, ``.warnings``, ``.notes``, and the measurements and intervals in
        ``.channels``.

    Examples
    --------
    >>> import numpy as np, lowlight as ll
    >>> frame = ll.simulate(np.tile(np.linspace(1, 80, 512), (512, 1)), ll.NoiseModel(2.5, 100, 3))
    >>> round(ll.estimate_noise(frame).model.gain, 1)
    2.5
    """
    if not isinstance(method, str) or method not in ESTIMATORS:
        raise ValueError(f"method must be one of {', '.join(ESTIMATORS)}, not {method!r}")
    input_image = InputImage.from_input(image, axes)
    if reference is not None:
        if method not in ("auto", *_PAIRED_METHODS):
            raise ValueError(
                f"method {method!r} takes no reference; omit it, or use one of {', '.join(_PAIRED_METHODS)}"
            )
        return fit_noise_with_reference(input_image, reference, method, offset, mask=mask, weights=weights)
    if method in _PAIRED_METHODS:
        raise ValueError(f"method {method!r} requires a reference: a clean image of the same scene")
    if weights is not None:
        raise ValueError("weights require a reference; without one, exclude pixels with mask")
    if method == "temporal" and input_image.get_size("T") < 2:
        raise ValueError(
            f"method 'temporal' requires two or more frames along T, but the axes are {input_image.axes} "
            f"and the shape is {input_image.pixels.shape}"
        )
    input_image = input_image.with_mask(mask)
    if colour_filter := find_colour_filter(input_image):  # its pattern would be measured as noise
        input_image = colour_filter.split_planes(input_image)
    return fit_noise(input_image, None, method, offset)


def fit_noise(
    image: InputImage, mask: object = None, method: str = "auto", offset: object = None
) -> NoiseFit:
    """Estimate the noise without a reference. The defaults are what a restoration with ``noise=None`` uses.

    Parameters
    ----------
    image : InputImage
    mask, method, offset
        As in `estimate_noise`. `method` is not validated.
    """
    dataset = image.create_dataset("T" if method in ("auto", "temporal") else "", mask)
    offset = offset.tolist() if hasattr(offset, "tolist") else offset
    channel_offsets = [
        None if value is None else validate_float(value, "offset")
        for value in expand_per_channel(offset, dataset.layout.channel_count, "offset")
    ]
    channel_fits = []
    for channel, channel_offset in enumerate(channel_offsets):
        fit = _fit_channel(dataset, channel, method, channel_offset)
        if fit.model:
            fit = replace(fit, model=apply_saturation(fit.model, get_dtype_saturation(image.pixels.dtype)))
        channel_fits.append(fit if fit.model else replace(fit, warnings=(_CONSTANT_CHANNEL_WARNING,)))
    return NoiseFit(tuple(channel_fits))


def check_noise_models(
    image: InputImage, models: Sequence[NoiseModel | None], mask: object = None
) -> list[str]:
    """Compare given noise models with the variance measured in up to four windows per channel.

    Parameters
    ----------
    image : InputImage
    models : sequence of NoiseModel or None
        One per channel. A channel with None is skipped.
    mask : array, optional
        True at pixels to exclude.

    Returns
    -------
    list of str
        A warning message for each model whose variance is wrong by more than a factor of 2.
    """
    dataset, warning_messages = image.create_dataset("", mask), []
    for channel, model in enumerate(models):
        if model is None:
            continue
        windows = dataset.layout.get_sample_windows(channel, (1, 96, 96), 4)
        tiles = [Observations(dataset).read_tile(window, model) for window in windows]
        read_variance = float(np.mean([np.mean(tile.read_variance) for tile in tiles]))
        counts = np.concatenate([tile.counts for tile in tiles])
        ratio = compute_variance_ratio(
            counts, tiles[0].has_shot_noise, read_variance, model.correlation, tiles[0].saturation
        )
        if ratio is not None:
            message = (
                f"the measured variance is {ratio:.2g} times the noise model's; check the offset, and that "
                "the gain is in ADU/e⁻ and not e⁻/ADU, or omit the model to have it estimated"
            )
            warning_messages.append(add_channel_prefix(message, channel, len(models)))
    return warning_messages


def _get_sample_size(layout: Layout) -> tuple[Shape3D, int]:
    """Get the shape and the number of the windows that are read from each channel."""
    frame_count, row_count, column_count = layout.image_shape
    window_shape = (
        min(frame_count, _FRAMES_PER_WINDOW),
        min(row_count, max(_WINDOW_SIDE, _WINDOW_SIDE**2 // column_count)),
        min(column_count, max(_WINDOW_SIDE, _WINDOW_SIDE**2 // row_count)),
    )
    min_plane_count = _WINDOW_COUNT if frame_count == 1 else 12
    plane_count = max(_SMALL_PLANE_SAMPLE_SIZE // (row_count * column_count), min_plane_count)
    return window_shape, min(plane_count, _MAX_PLANE_COUNT) // window_shape[0]


def _fit_channel(dataset: Dataset, channel: int, method: str, offset: float | None) -> ChannelFit:
    """Fit the layout's sample. If that is dark, search for windows with signal and add them."""
    layout = dataset.layout
    window_shape, window_count = _get_sample_size(layout)
    windows = layout.get_sample_windows(channel, window_shape, window_count)
    blocks = [dataset.read_block(window) for window in windows]
    fit = _fit_blocks(dataset, windows[0], blocks, method, offset)
    is_complete = sum(block.size for block in blocks) * layout.channel_count == math.prod(layout.shape)
    if is_complete or _has_accurate_gain(fit) or _is_sky_sample(layout, blocks):
        return fit
    new_windows = [
        window
        for window in select_sample_windows(dataset, channel, window_shape, window_count)
        if window not in windows
    ]
    new_blocks = [dataset.read_block(window) for window in new_windows]
    if not new_blocks or (fit.model and not any(compute_signal_score(block) > 0 for block in new_blocks)):
        return fit
    # The dark blocks stay: they extend the range of levels, which a uniformly lit specimen lacks.
    return _fit_blocks(dataset, new_windows[0], new_blocks + blocks, method, offset)


def _is_sky_sample(layout: Layout, blocks: Sequence[FloatArray]) -> bool:
    """Test whether `blocks` of a single plane hold noise throughout and some signal, as on a sky."""
    is_single_plane = layout.image_count == layout.image_shape[0] == 1
    has_noise = all(np.ptp(block[0, -1]) > 0 and np.ptp(block[0, 0]) > 0 for block in blocks)
    return is_single_plane and has_noise and any(compute_signal_score(block) > 0 for block in blocks)


def _has_accurate_gain(fit: ChannelFit) -> bool:
    """Test whether `fit` has the gain to about 25 %, from levels that span more than a sigma of the noise."""
    lower, upper = fit.intervals.get("gain", (0, 0))
    return bool(upper < 1.7 * lower and np.ptp(fit.means) ** 2 > fit.variances.min())


def _fit_blocks(
    dataset: Dataset, first_window: Window, blocks: Sequence[FloatArray], method: str, offset: float | None
) -> ChannelFit:
    """Fit `blocks` without padding, and find their saturation. The first was read at `first_window`."""
    varying_blocks = [block for block in blocks if np.fmin.reduce(block, None) < np.fmax.reduce(block, None)]
    # Every estimator reports a single pixel as a constant channel.
    sample, upper_padding = _mask_padding(np.stack(varying_blocks or [blocks[0][:1, :1, :1]]))
    fit = _fit_sample(sample, method, offset)
    if fit.model is None:
        return fit
    planes = list(sample[:, 0])
    if math.prod(dataset.layout.image_shape[1:]) > 2 * sample[:, 0].size and has_bright_source(planes):
        planes += read_brightest_windows(dataset, first_window)
    level = find_plateau_saturation(planes, fit.model)
    return replace(fit, model=apply_saturation(apply_saturation(fit.model, level), upper_padding))


def _mask_padding(blocks: FloatArray) -> tuple[FloatArray, float | None]:
    """Set the padding of `blocks` to NaN in place. Return them, and the value of padding above the signal."""
    upper_padding = None
    for is_upper in (False, True):
        # A sentinel such as -1e30 may surround an image that has a border of zeros.
        while (padding_mask := find_sample_padding(blocks, is_upper)) is not None:
            upper_padding = float(blocks[padding_mask].min()) if is_upper else None
            blocks[padding_mask] = np.nan
    return blocks, upper_padding


def _fit_sample(blocks: FloatArray, method: str, offset: float | None) -> ChannelFit:
    """Fit `blocks`, of shape (windows, frames, rows, columns)."""
    planes = blocks.reshape(-1, *blocks.shape[2:])
    if method == "cnn":
        return fit_cnn(list(blocks), offset)
    if method == "foi":
        return fit_foi(planes, offset)
    if len(blocks[0]) > 1:
        fit = fit_temporal(blocks, offset)
        if fit and method == "auto" and fit.model and is_source_like(fit.model.correlation):
            # Dense sources that move between frames leave a residual everywhere.
            blind_fit = fit_blind(planes[::2], offset)
            fit = blind_fit if DENSE_SCENE_NOTE in blind_fit.notes else fit
        if fit and (method == "temporal" or CORRELATED_FRAMES_WARNING not in fit.warnings):
            return fit
        if method == "temporal":
            raise ValueError(
                "the frames are too small or too similar for method 'temporal'; use method 'blind'"
            )
    return fit_blind(planes, offset)
