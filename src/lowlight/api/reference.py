"""Noise estimation and model scoring for an image with a reference image of the same scene."""

import math
from collections.abc import Sequence

import numpy as np

from lowlight.api.inputs import InputImage, NoiseSpec, get_pixels, resolve_noise_models
from lowlight.core.dask_source import get_array_source
from lowlight.core.stack import ImageLike
from lowlight.core.types import ArraySource, Float64Array, Window
from lowlight.core.validation import expand_per_channel, validate_float
from lowlight.noise.results import NoiseFit
from lowlight.tiling.dataset import Dataset
from lowlight.tiling.layout import Layout
lazy from lowlight.noise.paired.estimator import fit_paired_noise
lazy from lowlight.noise.paired.likelihood import compute_log_likelihoods

# One megapixel per channel gives the gain to a few parts in a thousand.
_SAMPLE_PIXEL_COUNT = 2**20
# Planes of more than twice that size are sampled in square windows of this side length.
_SAMPLE_WINDOW_SIZE = 512
_MAX_SAMPLE_WINDOW_COUNT = 256


def fit_noise_with_reference(
    image: InputImage,
    reference: ImageLike,
    method: str = "auto",
    offset: float | Sequence[float | None] | None = None,
    *,
    mask: ImageLike | None = None,
    weights: ImageLike | None = None,
) -> NoiseFit:
    """Fit each channel of `image` against `reference`. The parameters are those of `estimate_noise`."""
    dataset = image.create_dataset(mask=mask)
    layout = dataset.layout
    reference_dataset = _create_reference_dataset(image, reference, layout)
    weight_source = image.broadcast_auxiliary_array(weights, "weights")
    channel_fits = []
    for channel_index, offset_argument in enumerate(
        expand_per_channel(offset, layout.channel_count, "offset")
    ):
        channel_offset = None if offset_argument is None else validate_float(offset_argument, "offset")
        windows = _get_sample_windows(layout, channel_index)
        weight_planes = None if weight_source is None else _read_weights(dataset, weight_source, windows)
        image_planes = [dataset.read_block(window)[0] for window in windows]
        reference_planes = [reference_dataset.read_block(window)[0] for window in windows]
        channel_fits.append(
            fit_paired_noise(image_planes, reference_planes, method, channel_offset, weight_planes)
        )
    return NoiseFit(tuple(channel_fits))


def log_likelihood(
    image: ImageLike,
    reference: ImageLike,
    noise: NoiseSpec,
    axes: str | None = None,
    *,
    mask: ImageLike | None = None,
) -> float:
    """Compute the mean log-likelihood of an image under a noise model, given its noise-free reference.

    Parameters
    ----------
    image, reference : array or Stack
        In the same units, offset included. A channel larger than about one megapixel is sampled, in
        windows that depend only on the shape.
    noise : NoiseModel, list of NoiseModel, or NoiseFit
        One model, or one per channel. Its maps are used and its correlation is ignored. A pixel at the
        saturation level, or at the minimum of an image that is clipped there, contributes the probability
        of being clipped.
    axes : str, optional
        One letter per dimension of `image`.
    mask : array, optional
        True where pixels are missing.

    Returns
    -------
    float
        The mean over the pixels of the exact log-likelihood, in nats, with densities per ADU.
        Higher is better. Values are comparable only for the same `image` and `reference`.

    Examples
    --------
    >>> import numpy as np, lowlight as ll
    >>> photons = np.random.default_rng(0).uniform(0, 20, (64, 64))
    >>> true_model, other_model = ll.NoiseModel(2, read_noise=1), ll.NoiseModel(3, read_noise=1)
    >>> noisy, clean = ll.simulate(photons, true_model), 2 * photons
    >>> ll.log_likelihood(noisy, clean, true_model) > ll.log_likelihood(noisy, clean, other_model)
    True
    """
    input_image = InputImage.from_input(image, axes)
    dataset = input_image.create_dataset(mask=mask)
    layout = dataset.layout
    reference_dataset = _create_reference_dataset(input_image, reference, layout)
    window_values = [
        compute_log_likelihoods(
            dataset.read_block(window)[0],
            reference_dataset.read_block(window)[0],
            model,
            layout.get_spatial_slices(window)[1:],
        )
        for channel_index, model in enumerate(resolve_noise_models(noise, layout))
        if model is not None
        for window in _get_sample_windows(layout, channel_index)
    ]
    values = np.concatenate([np.empty(0), *window_values])
    if not values.size:
        raise ValueError(
            "image and reference have no valid pixel in common in any channel with a noise model"
        )
    return float(values.mean())


def _create_reference_dataset(image: InputImage, reference: ImageLike, layout: Layout) -> Dataset:
    """Wrap `reference`, which may omit leading dimensions so that one average applies to all frames."""
    pixels = get_pixels(reference, "reference")
    reference_shape, image_shape = tuple(pixels.shape), tuple(image.pixels.shape)
    padded_shape = (1,) * (len(image_shape) - len(reference_shape)) + reference_shape
    can_broadcast = len(reference_shape) <= len(image_shape) and all(
        reference_size == image_size or (reference_size == 1 and axis not in "YXCS")
        for reference_size, image_size, axis in zip(padded_shape, image_shape, image.axes, strict=True)
    )
    if not can_broadcast:
        raise ValueError(
            f"reference has shape {reference_shape} but image has {image_shape}; pass the same field of view"
        )
    return Dataset(get_array_source(pixels), layout)


def _get_sample_windows(layout: Layout, channel_index: int) -> list[Window]:
    """Return windows that cover the channel, or about `_SAMPLE_PIXEL_COUNT` pixels of a larger one."""
    _, row_count, column_count = layout.image_shape
    if row_count * column_count <= 2 * _SAMPLE_PIXEL_COUNT:
        shape = (1, row_count, column_count)
    else:
        shape = (1, _SAMPLE_WINDOW_SIZE, _SAMPLE_WINDOW_SIZE)
    window_size = min(shape[1], row_count) * min(shape[2], column_count)
    window_count = min(math.ceil(_SAMPLE_PIXEL_COUNT / window_size), _MAX_SAMPLE_WINDOW_COUNT)
    return layout.get_sample_windows(channel_index, shape, window_count)


def _read_weights(dataset: Dataset, source: ArraySource, windows: list[Window]) -> list[Float64Array]:
    planes = [np.asarray(dataset.read_auxiliary(source, window)[0], np.float64) for window in windows]
    if not all((np.isfinite(plane) & (plane >= 0)).all() for plane in planes):
        raise ValueError("weights must be finite and non-negative; use 0 to exclude a pixel")
    if not any(plane.any() for plane in planes):
        raise ValueError("weights are 0 in every sampled window; crop image to the region of interest")
    return planes
