"""Validation of the image and noise arguments. Each check raises ValueError before any computation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np

from lowlight.core.axes import CHANNEL_AXES, get_default_axes, infer_depth_axis, validate_axes
from lowlight.core.containers import Container, find_container, unwrap_data
from lowlight.core.dask_source import get_array_source, is_dask_array
from lowlight.core.provenance import Record, create_record
from lowlight.core.stack import Stack
from lowlight.core.types import ArraySource, PixelArray
from lowlight.core.validation import expand_per_channel
from lowlight.noise.model import NoiseModel
from lowlight.tiling.dataset import Dataset
from lowlight.tiling.grid import SMALL_PLANE_SIZE
from lowlight.tiling.layout import Layout
lazy from lowlight.noise.results import NoiseFit

type NoiseSpec = (
    NoiseModel | NoiseFit | Mapping[str, Any] | Sequence[NoiseModel | Mapping[str, Any] | None] | None
)
"""The `noise` argument: a model or its recorded dict, one of those per channel, or a fit."""


def get_pixels(image: object, name: str = "image") -> PixelArray:
    """Return the NumPy or dask array in the argument `name`, after checking that it is real and not empty."""
    data: Any = unwrap_data(image.data if isinstance(image, Stack) else image)
    if isinstance(data, str | PathLike):
        raise ValueError(f"{name} must be an array or a Stack, not a path; open it with lowlight.read first")
    pixels: PixelArray
    if is_dask_array(data) or isinstance(data, np.ma.MaskedArray | np.memmap):
        pixels = data
    elif getattr(data, "chunks", None):  # zarr or HDF5, which may not fit in memory
        import dask.array as da

        pixels = da.from_array(data, chunks=data.chunks)
    else:
        pixels = np.asarray(data)
    if pixels.dtype.kind not in "buif":
        raise ValueError(f"{name} must hold real numbers, not {pixels.dtype}")
    if any(math.isnan(size) for size in pixels.shape):
        raise ValueError(f"{name} has an unknown shape; call its compute_chunk_sizes() first")
    if 0 in pixels.shape:
        raise ValueError(f"{name} is empty: its shape is {pixels.shape}")
    return pixels


@dataclass(frozen=True, eq=False)
class InputImage:
    """A validated image argument, which keeps the input's type for the result."""

    pixels: PixelArray
    axes: str
    stack: Stack | None
    """The input if it is a Stack, or the calibration of a `container` that has one."""
    container: Container | None = None
    mask: ArraySource | None = None
    """Non-zero at missing pixels; it broadcasts to the image."""
    source: ArraySource | None = None
    """Read in place of `pixels`, which then give only the shape and dtype."""

    @classmethod
    def from_input(
        cls, image: object, axes: str | None = None, name: str = "image", *, infer_depth: bool = False
    ) -> InputImage:
        """Validate an image argument.

        Parameters
        ----------
        image : array, Stack, or an image type of astropy or xarray
        axes : str, optional
            One letter per dimension, in place of the Stack's or the default axes.
        name : str
            The argument's name, for error messages.
        infer_depth : bool
            Whether the operation needs a volume. Unless `axes` is given, an unnamed axis then becomes Z.
        """
        pixels, stack = get_pixels(image, name), image if isinstance(image, Stack) else None
        container = find_container(image)
        if axes is None:
            trailing_axes = "ZYX" if infer_depth and pixels.ndim > 2 else "YX"
            axes = stack.axes if stack else container.get_axes() if container else None
            axes = axes or get_default_axes(pixels.shape, trailing_axes)
            axes = infer_depth_axis(axes, pixels.shape) if infer_depth else axes
        axes = validate_axes(axes, pixels.shape)
        if container and (steps := container.get_steps()):
            stack = Stack(pixels, axes, [step for step, _ in steps], [unit for _, unit in steps])
        return cls(pixels, axes, stack, container)

    def with_mask(self, mask: object) -> InputImage:
        """Return this image with the argument `mask`, which may be None."""
        return self if mask is None else replace(self, mask=self.broadcast_auxiliary_array(mask, "mask"))

    def with_source(self, source: ArraySource) -> InputImage:
        """Return this image with its pixels read from `source`, which has the same shape."""
        return replace(self, source=source)

    @property
    def channel_count(self) -> int:
        return math.prod(map(self.get_size, CHANNEL_AXES))

    @property
    def is_lazy(self) -> bool:
        return is_dask_array(self.pixels)

    def get_size(self, axis: str) -> int:
        """Return the length of `axis`, or 1 if the image has no such axis."""
        return int(self.pixels.shape[self.axes.index(axis)]) if axis in self.axes else 1

    def create_dataset(self, depth_axes: str = "", mask: object = None) -> Dataset:
        """Return the pixels as a dataset whose depth is the first of `depth_axes` that is longer than 1."""
        depth_axis = next((axis for axis in depth_axes if self.get_size(axis) > 1), "")
        layout = Layout(tuple(self.pixels.shape), self.axes, depth_axis)
        return Dataset(self._pixel_source, layout, self.with_mask(mask).mask)

    @cached_property
    def _pixel_source(self) -> ArraySource:
        """One source for all datasets, which then share its cache of dask chunks."""
        return get_array_source(self.pixels) if self.source is None else self.source

    def create_plane_dataset(self) -> Dataset:
        """Return the pixels as planes; small planes are stacked as depth, so that one block holds many."""
        layout = (dataset := self.create_dataset()).layout
        if layout.batch_dim is None or math.prod(layout.image_shape) >= SMALL_PLANE_SIZE:
            return dataset
        return self.create_dataset(self.axes[layout.batch_dim])

    def broadcast_auxiliary_array(self, array: object, name: str, unit_power: int = 0) -> ArraySource | None:
        """Return the source of the optional per-pixel argument `name`, after checking that it broadcasts.

        If both have a unit, `array` is converted to the image's unit to the power `unit_power`.
        """
        if array is None:
            return None
        if self.container:
            array = self.container.convert_auxiliary(array, name, unit_power)
        pixels, shape = get_pixels(array, name), tuple(self.pixels.shape)
        if pixels.ndim == 2 and pixels.shape == (self.get_size("Y"), self.get_size("X")) != shape[-2:]:
            plane = pixels if self.axes.index("Y") < self.axes.index("X") else pixels.T
            pixels = plane[tuple(slice(None) if axis in "YX" else None for axis in self.axes)]
        size_pairs = zip(pixels.shape[::-1], shape[::-1], strict=False)
        if pixels.ndim > len(shape) or any(size not in (1, image_size) for size, image_size in size_pairs):
            raise ValueError(
                f"{name} has shape {pixels.shape}, which does not broadcast to the image's shape {shape}"
            )
        return get_array_source(pixels)

    def create_record(self, operation: str, settings: Mapping[str, object]) -> Record:
        """Return the record of `operation`, linked to the record of this image."""
        return create_record(operation, settings, self.stack.metadata.get("lowlight") if self.stack else None)

    def wrap_result(self, result: PixelArray, record: Record, std: PixelArray | None = None) -> Any:
        """Return `result` in the input's type, with `record`, and `std` if that type has an uncertainty."""
        if self.container:
            return self.container.wrap_result(result, record, std)
        if self.stack is None:
            return result
        metadata = self.stack.metadata | {"lowlight": record}
        # The input's contrast suits only a denoised image.
        if record["operation"] != "denoise" or "quantity" in record:
            metadata.pop("display_ranges", None)
        return replace(self.stack, data=result, axes=self.axes, metadata=metadata)


def resolve_noise_models(noise: object, layout: Layout) -> list[NoiseModel | None]:
    """Return one model per channel from a model, a recorded dict, a fit or a list; None if it is constant."""
    models = []
    for model in expand_per_channel(getattr(noise, "models", noise), layout.channel_count, "noise"):
        model = NoiseModel.from_dict(model) if isinstance(model, Mapping) else model
        if model is not None and not isinstance(model, NoiseModel):
            raise ValueError(f"noise must be a NoiseModel, or one per channel, not {type(model).__name__}")
        if model and model.maps and model.maps.gain.shape != layout.image_shape[1:]:
            raise ValueError(
                f"noise has maps of shape {model.maps.gain.shape} but the planes have shape "
                f"{layout.image_shape[1:]}; calibrate the same region of the sensor"
            )
        models.append(model)
    return models
