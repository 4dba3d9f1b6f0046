"""The planning that `denoise` and `deconvolve` share, in three stages.

1. `Request.from_arguments` validates the shared arguments, and splits a colour mosaic into channels.
2. `prepare_input` corrects detector defects, and fixes each channel's noise model.
3. `create_plan` tunes each channel's method, and selects the tiles.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from lowlight.api.defects import DefectCorrection, plan_defect_correction
from lowlight.api.plan import Plan
from lowlight.api.request import Request
from lowlight.core.dask_source import compute_array_token, has_stable_token, is_dask_array
from lowlight.core.parallel import get_cpu_count
from lowlight.core.progress import ExecutionContext, ProgressCallback, ignore_progress
from lowlight.core.stack import Stack
from lowlight.core.types import Array, ArraySource, Shape3D
from lowlight.noise.model import NoiseModel, get_recorded_models
from lowlight.restoration import Method
from lowlight.tiling.dataset import Dataset
from lowlight.tiling.devices import select_device
from lowlight.tiling.engine import Restoration, tune_method
from lowlight.tiling.missing import FillRule
from lowlight.tiling.observations import Observations
from lowlight.tiling.sampling import select_sample_windows
from lowlight.version import __version__
lazy from lowlight.api.estimate import check_noise_models, fit_noise
lazy from lowlight.noise.results import NoiseFit

__all__ = ["PreparedInput", "Request", "create_plan", "prepare_input"]

# Levels and variances are medians over this many windows of this shape.
_LEVEL_SAMPLE = ((1, 256, 256), 8)
# In sigmas. Counts further than this from the offset lose more than 1 % of a sigma in float32.
_MAX_LEVEL_SIGMAS = 2**17


@dataclass(frozen=True, eq=False)
class PreparedInput:
    """The pixels that are restored, with their noise, and what the user must be told about them."""

    request: Request
    observations: Observations
    models: Sequence[NoiseModel | None]
    tile_shape: Shape3D | None
    defects: DefectCorrection | None
    fit: NoiseFit | None
    settings: Mapping[str, object]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def prepare_input(request: Request, depth_axes: str, psfs: Sequence[Array] | None = None) -> PreparedInput:
    """Plan the correction of defects, and fix the noise models of the corrected pixels.

    Parameters
    ----------
    request : Request
    depth_axes : str
        The axes that may be restored jointly with the plane, in order of preference.
    psfs : sequence of ndarray, optional
        Each channel's given PSF, of shape (depth, rows, columns). Anything sharper is a defect.
    """
    image, tile_shape = request.channels, _parse_chunks(request, depth_axes)
    notes = [request.colour_filter.note] if request.colour_filter else []
    raw_dataset = image.create_dataset(depth_axes)
    defects = plan_defect_correction(
        request.image, request.correct_defects, request.models, psfs=psfs, colour_filter=request.colour_filter
    )
    settings = {**request.settings, "correct_defects": defects.setting if defects else False}
    if defects:
        image = image.with_source(defects.source)
        notes += defects.notes
    dataset = image.create_dataset(depth_axes)
    observations = Observations(
        dataset, request.variance, request.background, raw_dataset, masks_padding=True
    )

    fit, warnings = None, []
    models: Sequence[NoiseModel | None]
    if request.variance is not None:
        models = [_create_unit_model(dataset, request.variance, n) for n in range(image.channel_count)]
    else:
        if request.models is None:
            fit = fit_noise(image)
            models, warnings = fit.models, list(fit.warnings)
            notes += fit.notes
        else:
            models, warnings = request.models, check_noise_models(image, request.models)
        models = [model and _centre_model(model, dataset, n) for n, model in enumerate(models)]
        settings["noise"] = get_recorded_models(models)
    return PreparedInput(
        request, observations, models, tile_shape, defects, fit, settings, tuple(notes), tuple(warnings)
    )


def create_plan[P: Plan](
    plan_class: type[P],
    operation: str,
    prepared: PreparedInput,
    methods: Sequence[Method],
    get_reference_method: Callable[[int], Method],
    *,
    fill_radii: Sequence[Shape3D] | None = None,
    finalise_method: Callable[[Method], Method] = lambda method: method,
    finalise_restoration: Callable[[Restoration], Restoration] = lambda restoration: restoration,
) -> P:
    """Tune the methods, and return the plan.

    Parameters
    ----------
    plan_class : type
    operation : str
        The public function's name, for the record.
    prepared : PreparedInput
    methods : sequence of Method
        One per channel.
    get_reference_method : callable
        Returns a channel's `auto` method, from which the error of any other method is derived.
    fill_radii : sequence of tuple of int, optional
        Each channel's `FillRule.radii`, for ``fill_missing="auto"``.
    finalise_method : callable, optional
        Applied to each tuned method, for what must not affect tuning.
    finalise_restoration : callable, optional
        Replaces the restoration by one that also uses pixels beyond a tile's halo.
    """
    request, observations, models = prepared.request, prepared.observations, prepared.models
    fill_rules = [
        _create_fill_rule(
            request, observations.dataset, index, fill_radii[index] if fill_radii else (0, 0, 0)
        )
        for index in range(len(models))
    ]

    active_methods = [
        method for method, model in zip(methods, models, strict=True) if model and request.strength
    ]
    device = select_device(
        request.device, operation, active_methods, math.prod(observations.dataset.layout.shape)
    )

    def tune_methods(methods: Sequence[Method], strength: float, progress: ProgressCallback) -> list[Method]:
        context = ExecutionContext(get_cpu_count(), progress)
        return [
            tune_method(method, observations, index, model, strength, context)
            if model and strength
            else method
            for index, (method, model) in enumerate(zip(methods, models, strict=True))
        ]

    def create_restoration(
        methods: Sequence[Method], strength: float, tile_shape: Shape3D | None
    ) -> Restoration:
        return finalise_restoration(
            Restoration(
                observations, models, methods, strength, request.memory, tile_shape, fill_rules, device
            )
        )

    def create_reference() -> Restoration:
        reference_methods = [get_reference_method(index) for index in range(len(models))]
        return create_restoration(tune_methods(reference_methods, 1, ignore_progress), 1, prepared.tile_shape)

    tuned_methods = tune_methods(methods, request.strength, request.progress)
    restoration = create_restoration(
        list(map(finalise_method, tuned_methods)), request.strength, prepared.tile_shape
    )
    settings = {
        **prepared.settings,
        "method": [method.to_dict() for method in tuned_methods],
        "device": device.setting,
    }
    record = request.image.create_record(operation, settings)
    if prepared.defects:
        record["defects"] = prepared.defects.report
    splits = [haze.split for haze in observations.hazes if haze]
    plan = plan_class(
        request.image,
        restoration,
        record,
        tuple(dict.fromkeys((*prepared.warnings, *device.warnings))),
        tuple(dict.fromkeys((*prepared.notes, *device.notes))),
        prepared.fit,
        prepared.defects,
        request.colour_filter.mosaic if request.colour_filter else None,
        create_reference,
        _compute_token(request, settings, restoration.chunks, models, tuned_methods, splits),
    )
    plan.settings["chunks"] = list(plan.chunks)
    return plan


def _compute_token(request: Request, *parameters: object) -> str:
    """Return a token that repeats for the same files and `parameters`, so that an interrupted job resumes."""
    pixels = request.image.pixels
    if not has_stable_token(pixels):
        return compute_array_token(pixels)
    from dask.tokenize import tokenize

    arrays = [array.data if isinstance(array, Stack) else array for array in request.auxiliary_arrays]
    tokens = [compute_array_token(array) if is_dask_array(array) else array for array in (pixels, *arrays)]
    return tokenize(__version__, tokens, parameters)


def _parse_chunks(request: Request, depth_axes: str) -> Shape3D | None:
    """Return the tile shape for one length, or one per dimension of the image or of a tile."""
    chunks, layout = request.chunks, request.image.create_dataset(depth_axes).layout
    if chunks is None:
        return None
    spatial_dims = layout.spatial_dims
    lengths: list[Any] = list(chunks) if isinstance(chunks, list | tuple) else [chunks] * len(spatial_dims)
    if len(lengths) == len(layout.shape):
        lengths = [lengths[dim] for dim in spatial_dims]
    if len(lengths) != len(spatial_dims) or not all(isinstance(n, Integral) and int(n) > 0 for n in lengths):
        raise ValueError(
            f"chunks must be a positive integer for each of the axes {layout.axes}, not {chunks}"
        )
    depth, rows, columns = (1, *map(int, lengths))[-3:]
    period = request.colour_filter.mosaic.period if request.colour_filter else 1
    return depth, -(-rows // period), -(-columns // period)


def _create_unit_model(dataset: Dataset, variance: ArraySource, channel_index: int) -> NoiseModel:
    """Return the units for a variance map: constant noise of the median variance, about the median level."""
    windows = select_sample_windows(dataset, channel_index, *_LEVEL_SAMPLE)
    levels = np.concatenate([dataset.read_block(window).ravel() for window in windows])
    variances = np.concatenate([dataset.read_auxiliary(variance, w).ravel() for w in windows]).astype(float)
    valid_mask = np.isfinite(levels) & np.isfinite(variances) & (variances > 0)
    if not valid_mask.any():
        raise ValueError(
            "variance must be positive where the image has pixels; it is the square of the error"
        )
    return NoiseModel(
        0, float(np.median(levels[valid_mask])), float(np.sqrt(np.median(variances[valid_mask])))
    )


def _centre_model(model: NoiseModel, dataset: Dataset, channel_index: int) -> NoiseModel:
    """Move the arbitrary offset of constant noise to the data, if float32 counts could not hold them."""
    if model.gain or model.maps or np.can_cast(dataset.source.dtype, np.float32):
        return model
    level, spread = _measure_level(dataset, channel_index)
    is_far = abs(level - model.offset) > _MAX_LEVEL_SIGMAS * model.read_noise > spread
    return replace(model, offset=level) if is_far else model


def _measure_level(dataset: Dataset, channel_index: int) -> tuple[float, float]:
    """Return the median and standard deviation of a channel's sample, or zeros if it is all missing."""
    windows = select_sample_windows(dataset, channel_index, *_LEVEL_SAMPLE)
    values = np.concatenate([dataset.read_block(window).ravel() for window in windows]).astype(float)
    values = values[np.isfinite(values)]
    return (float(np.median(values)), float(values.std())) if values.size else (0.0, 0.0)


def _create_fill_rule(request: Request, dataset: Dataset, channel_index: int, radii: Shape3D) -> FillRule:
    if request.fill_missing is True:
        return FillRule(level=_measure_level(dataset, channel_index))
    return FillRule(radii) if request.fill_missing else FillRule()
