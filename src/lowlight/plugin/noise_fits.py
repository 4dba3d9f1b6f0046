"""Noise estimates and calibrations of layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

import numpy as np
from napari.layers import Layer

import lowlight
from lowlight.api.inputs import get_pixels
from lowlight.core.axes import UNNAMED_AXES
from lowlight.core.dask_source import create_lazy_array, get_array_source
from lowlight.core.progress import ProgressCallback, ignore_progress
from lowlight.core.stack import Stack
from lowlight.core.types import Array, ArraySource, Window
from lowlight.noise.results import NoiseFit
from lowlight.plugin.layers import NOISE_MODELS_KEY
from lowlight.plugin.requests import Request, evaluate_option
from lowlight.plugin.results import split_evenly
lazy from lowlight.api.calibrate import fit_calibration


@dataclass(frozen=True, eq=False)
class _CancellableSource:
    """An `ArraySource` that calls `raise_if_cancelled` before each read of `source`."""

    source: ArraySource
    raise_if_cancelled: Callable[[], None]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.source.dtype)

    def __getitem__(self, window: Window) -> Array:
        self.raise_if_cancelled()
        return self.source[window]


def measure_noise(
    request: Request,
    report_progress: ProgressCallback = ignore_progress,
    raise_if_cancelled: Callable[[], None] | None = None,
) -> NoiseFit:
    """Execute an ``estimate_noise`` or ``calibrate`` request. An estimate can be cancelled at every read."""
    options = evaluate_option(request.options)
    if request.operation == "calibrate":
        options["axes"] = _get_frame_axes(options.get("axes"), options["darks"])
        return fit_calibration(**options, progress=report_progress)
    stack = request.source.stack
    if region := options.pop("region", None):
        stack, options = region.crop_arguments(stack, options)
    if raise_if_cancelled:
        source = _CancellableSource(get_array_source(get_pixels(stack)), raise_if_cancelled)
        stack = replace(stack, data=create_lazy_array(source, -1, f"cancellable-{uuid4().hex}"))
    return lowlight.estimate_noise(stack, **options)


def _get_frame_axes(axes: str | None, darks: Stack | Array | Sequence[Array]) -> str | None:
    """Return the axes of `darks`, given their own `axes` or those of one frame."""
    if axes is None or isinstance(darks, list | tuple):
        return axes
    unused_axes = "".join(axis for axis in UNNAMED_AXES if axis not in axes.upper())
    return unused_axes[: max(get_pixels(darks, "darks").ndim - len(axes), 0)] + axes


def store_noise_models(layers: Sequence[Layer], fit: NoiseFit) -> None:
    """Store each channel's model of `fit` on its layer. The model of single-channel frames serves all."""
    models = fit.models * len(layers) if len(fit.models) == 1 else fit.models
    if len(models) % len(layers):
        raise ValueError(f"the frames have {len(models)} channels, but the image has {len(layers)}")
    for layer, layer_models in zip(layers, split_evenly(models, len(layers)), strict=True):
        layer.metadata[NOISE_MODELS_KEY] = layer_models
    for layer in layers:
        layer.events.metadata()
