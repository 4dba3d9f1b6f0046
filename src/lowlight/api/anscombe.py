"""The Anscombe transform of an image and its inverse, for use with an external denoiser."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from lowlight.api.inputs import InputImage, NoiseSpec, get_pixels, resolve_noise_models
from lowlight.core.stack import ImageLike, Stack
from lowlight.core.types import FloatArray, PixelArray, Window
from lowlight.noise.anscombe import apply_anscombe, apply_inverse_anscombe, validate_inverse_method
from lowlight.noise.model import NoiseModel, get_recorded_models
from lowlight.noise.simulation import get_pixel_parameters
from lowlight.tiling.blockwise import CHUNK_DEPTH, CHUNK_SIDE, BlockwiseSource
from lowlight.tiling.dataset import Dataset
from lowlight.tiling.observations import Observations

type _BlockTransform = Callable[[Dataset, NoiseModel, Window], FloatArray]


def anscombe(image: ImageLike, noise: NoiseSpec, *, axes: str | None = None) -> PixelArray | Stack:
    """Transform the noise to Gaussian with a sigma of 1, which holds above about 4 photoelectrons.

    Parameters
    ----------
    image : array or Stack
        In ADU, with any number of dimensions.
    noise : NoiseModel or one per channel
        With maps, each pixel has its own transform, and hot pixels become NaN.
    axes : str, optional
        One letter per dimension, which identifies the channel axes.

    Returns
    -------
    array or Stack
        ``2 sqrt(max(g + 3/8 + σ², 0))`` in float32, with the pixel g and the read noise σ in photoelectrons.
        Constant noise is only divided by its sigma.

    Examples
    --------
    >>> import lowlight as ll
    >>> ll.anscombe([107.25], ll.NoiseModel(gain=2, offset=100))
    array([4.], dtype=float32)
    """
    return _transform_image("anscombe", _compute_forward_block, image, noise, axes, {})


def inverse_anscombe(
    values: ImageLike, noise: NoiseSpec, method: str = "exact", *, axes: str | None = None
) -> PixelArray | Stack:
    """Convert denoised values of `anscombe` back to ADU.

    Parameters
    ----------
    values : array or Stack
        Transformed values, with any number of dimensions.
    noise : NoiseModel or one per channel
        As passed to `anscombe`. With maps, the result has the sensor's typical gain and offset.
    method : {"exact", "closed_form", "asymptotic", "algebraic"}
        "exact" is unbiased for denoised values at any count. "algebraic" inverts the transform itself.
    axes : str, optional
        One letter per dimension, which identifies the channel axes.

    Returns
    -------
    array or Stack
        float32 in ADU, offset included.
    """
    validate_inverse_method(method)
    transform = partial(_compute_inverse_block, method)
    return _transform_image("inverse_anscombe", transform, values, noise, axes, {"method": method})


def _compute_forward_block(dataset: Dataset, model: NoiseModel, window: Window) -> FloatArray:
    tile = Observations(dataset).read_tile(window, model)
    return apply_anscombe(tile.counts, tile.read_variance) if tile.has_shot_noise else tile.counts


def _compute_inverse_block(method: str, dataset: Dataset, model: NoiseModel, window: Window) -> FloatArray:
    values = dataset.read_block(window)
    if not model.gain:
        return values * np.float64(model.read_noise) + model.offset
    gain, _, read_noise = get_pixel_parameters(model, dataset.layout.get_spatial_slices(window)[1:])
    counts = apply_inverse_anscombe(values, (read_noise / gain) ** 2, method)
    return counts * np.float64(model.gain) + model.offset


def _transform_block(
    transform: _BlockTransform, dataset: Dataset, models: Sequence[NoiseModel | None], window: Window
) -> FloatArray:
    model = models[dataset.layout.get_channel_index(window)]
    return transform(dataset, model, window) if model else dataset.read_block(window)


def _transform_image(
    operation: str,
    transform: _BlockTransform,
    image: ImageLike,
    noise: NoiseSpec,
    axes: str | None,
    settings: Mapping[str, object],
) -> PixelArray | Stack:
    if noise is None:
        raise ValueError("noise must be a NoiseModel, not None; estimate_noise(image) returns one")
    pixels = get_pixels(image)
    input_image = InputImage.from_input(pixels.reshape(1, -1) if pixels.ndim < 2 else image, axes)
    dataset = input_image.create_plane_dataset()
    models = resolve_noise_models(noise, dataset.layout)
    compute_block = partial(_transform_block, transform, dataset, models)
    source = BlockwiseSource(dataset.layout, compute_block, inputs=(dataset.source,))
    row_count = min(input_image.get_size("Y"), CHUNK_SIDE)
    tile_shape = (CHUNK_DEPTH, row_count, CHUNK_SIDE**2 // row_count)
    result = source.to_array(input_image.pixels, tile_shape, operation, (models, settings))
    if pixels.ndim < 2:
        result = result.reshape(pixels.shape)
    settings = {"axes": input_image.axes, "noise": get_recorded_models(models), **settings}
    result_image: PixelArray | Stack = input_image.wrap_result(
        result, input_image.create_record(operation, settings)
    )
    return result_image
