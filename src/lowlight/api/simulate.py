"""Simulation of a detector."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from lowlight.api.inputs import InputImage, NoiseSpec, resolve_noise_models
from lowlight.core.diagnostics import emit_warnings
from lowlight.core.slices import get_full_window
from lowlight.core.stack import ImageLike, Stack
from lowlight.core.types import Float64Array, PixelArray
from lowlight.core.validation import expand_per_channel, validate_count, validate_positive
from lowlight.noise.model import get_recorded_models
from lowlight.tiling.blockwise import CHUNK_DEPTH, CHUNK_SIDE, BlockwiseSource
from lowlight.tiling.dataset import Dataset
from lowlight.tiling.simulation import DetectorSimulator
lazy from lowlight.api.psf.preparation import normalise_exact_psf
lazy from lowlight.optics.psf_splitting import limit_psf_to_stack

_CHUNK_SHAPE = (CHUNK_DEPTH, CHUNK_SIDE, CHUNK_SIDE)
# `peak` uses the maximum of a whole image of up to this many pixels, and of a sample of this size otherwise.
_MAX_PEAK_SAMPLE_SIZE = 2**26


def simulate(
    photons: ImageLike,
    noise: NoiseSpec,
    psf: ImageLike | Sequence[ImageLike | None] | None = None,
    peak: float | None = None,
    seed: int = 0,
    *,
    axes: str | None = None,
    quantise: bool = False,
) -> PixelArray | Stack:
    """Simulate the recording of a scene: blur, shot noise, gain, read noise, offset and saturation.

    Parameters
    ----------
    photons : array or Stack
        Expected photoelectrons in each pixel. Negative values are treated as 0, and NaN is propagated.
    noise : NoiseModel or one per channel
        Its correlation, saturation, maps and excess noise factor are applied.
    psf : array or one per channel, optional
        A plane, or a volume for an image with ``Z``, on the image's grid. Its centre is index ``size // 2``,
        and it is normalised to a sum of 1. As in `deconvolve`, a volume above 33 x 65 x 65 has that sum
        within the stack's depth. The scene is padded symmetrically.
    peak : float, optional
        Scale the scene, before the blur, so that its maximum is this many photoelectrons. Above 67 million
        pixels, the maximum is that of a sample.
    seed : int
        Determines the result, which is the same for NumPy input and for dask input with any chunks.
    axes : str, optional
        One letter per dimension. By default a 3-D `psf` infers ``Z`` as in `deconvolve`: the last three
        dimensions of an array are ``ZYX``, and the last unnamed axis of a Stack without ``Z`` becomes ``Z``.
    quantise : bool
        Round to integer ADU, as an analogue-to-digital converter does. That adds 1/12 ADU² of variance.

    Returns
    -------
    array or Stack
        float32, in ADU; lazy if `photons` is.

    Examples
    --------
    >>> import numpy as np, lowlight as ll
    >>> frame = ll.simulate(np.full((256, 256), 50), ll.NoiseModel(gain=2, offset=100, read_noise=3))
    >>> round(float(frame.mean())), round(float(frame.std()))
    (200, 14)
    """
    seed, quantise = validate_count(seed, "seed", minimum=0), bool(quantise)
    peak = None if peak is None else validate_positive(peak, "peak")
    kernels = _prepare_kernels(psf)
    is_volume = any(kernel is not None and len(kernel) > 1 for kernel in kernels)
    image = InputImage.from_input(photons, axes, "photons", infer_depth=is_volume)
    if is_volume and "Z" not in image.axes:
        raise ValueError(f"psf has 3 dimensions but the axes {image.axes} have no Z; pass one plane of psf")
    dataset = image.create_dataset("Z") if is_volume else image.create_plane_dataset()
    layout = dataset.layout
    kernels = [
        None if kernel is None else limit_psf_to_stack(kernel, layout.image_shape) for kernel in kernels
    ]
    kernels = expand_per_channel(kernels, layout.channel_count, "psf")
    models = resolve_noise_models(noise, layout)
    if noise is None or any(model and not model.gain for model in models):
        raise ValueError("noise must be a NoiseModel with a gain above 0, such as NoiseModel(2, 100, 3)")

    photon_scale = 1.0 if peak is None else peak / _measure_maximum(dataset)
    if not image.is_lazy and image.pixels.dtype.kind in "if" and (image.pixels < 0).any():
        emit_warnings(["photons has negative values, which are treated as 0"])
    simulator = DetectorSimulator(dataset, models, kernels, photon_scale, seed, quantise)
    source = BlockwiseSource(layout, simulator.simulate_block, inputs=(dataset.source,))
    parameters = (models, kernels, photon_scale, seed, quantise)
    result = source.to_array(image.pixels, _CHUNK_SHAPE, "simulate", parameters)
    settings = {
        "axes": image.axes,
        "noise": get_recorded_models(models),
        "peak": peak,
        "seed": seed,
        "quantise": quantise,
    }
    result_image: PixelArray | Stack = image.wrap_result(result, image.create_record("simulate", settings))
    return result_image


def _prepare_kernels(psf: ImageLike | Sequence[ImageLike | None] | None) -> list[Float64Array | None]:
    """Normalise one PSF or a list of them. Nested lists of numbers are a single PSF."""
    if isinstance(psf, list | tuple) and all(
        item is None or np.ndim(item.data if isinstance(item, Stack) else item) > 1 for item in psf
    ):
        return [normalise_exact_psf(item) for item in psf]
    return [None if psf is None else normalise_exact_psf(cast(ImageLike, psf))]


def _measure_maximum(dataset: Dataset) -> float:
    layout = dataset.layout
    if math.prod(layout.shape) <= _MAX_PEAK_SAMPLE_SIZE:
        windows = list(layout.split_by_image(get_full_window(layout.shape)))
    else:
        window_size = math.prod(map(min, _CHUNK_SHAPE, layout.image_shape, strict=True))
        window_count = min(_MAX_PEAK_SAMPLE_SIZE // window_size // layout.channel_count + 1, 32)
        windows = [
            window
            for channel in range(layout.channel_count)
            for window in layout.get_sample_windows(channel, _CHUNK_SHAPE, window_count)
        ]
    maximum = max(float(np.fmax.reduce(dataset.read_block(window), None, initial=0)) for window in windows)
    if maximum <= 0:
        raise ValueError("photons has no positive pixel to scale to peak; omit peak for a dark frame")
    return maximum
