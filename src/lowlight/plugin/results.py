"""A request with all its parameters resolved, from which any window of the result can be computed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import lowlight
from lowlight.api.inputs import InputImage, get_pixels, resolve_noise_models
from lowlight.api.plan import Plan
from lowlight.api.psf.estimation_request import requires_volume, split_psf_list
from lowlight.core.dask_source import compute_array_token, create_lazy_array, is_dask_array
from lowlight.core.metadata import Metadata
from lowlight.core.progress import ProgressCallback, ignore_progress
from lowlight.core.stack import Stack
from lowlight.core.types import Float32Array, PixelArray, Window
from lowlight.noise.results import NoiseFit
from lowlight.plugin.channels import insert_item, select_channel_metadata
from lowlight.plugin.layers import AXES_KEY, NOISE_MODELS_KEY
from lowlight.plugin.pyramid import is_multiscale_required
from lowlight.plugin.requests import Request, evaluate_option
from lowlight.plugin.tile_cache import TileCache, WindowFunction, read_window
lazy from lowlight.api.deconvolve import plan_deconvolve
lazy from lowlight.api.denoise import plan_denoise

if TYPE_CHECKING:
    import dask.array as da

# A layer with more voxels than this (128 MB) is computed lazily, as it is viewed.
MAX_EAGER_VOXELS = 2**25
# The voxels, without halos, to restore for a new plane of a large result: a few seconds of work.
_VIEW_VOXEL_BUDGET = 2**23
# The tile side of a multiscale result, which sets the minimum latency of a pan.
_MULTISCALE_TILE_SIDE = 1024
# The options that do not affect the defects, the noise or the PSF that are found in an image.
_METHOD_OPTIONS = ("strength", "method", "iterations", "target_fwhm", "keep_flux", "fill_missing")


@dataclass(frozen=True, eq=False)
class PreparedResult:
    """A denoising, deconvolution or simulation of all input layers that is ready to compute."""

    request: Request
    options: dict[str, Any]
    """The request's options after `evaluate_option`: files are read and PSFs are built."""
    stack: Stack
    """The input, with the axes that were used."""
    metadata: Metadata
    is_lazy: bool
    """Whether the result is too large, or its input too slow, to compute whole."""
    chunks: tuple[int, ...]
    token: str
    compute_window: WindowFunction
    compute_preview: WindowFunction
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    plan: Plan | None = None
    """None for a simulation."""
    fit: NoiseFit | None = None
    """None unless the noise was estimated."""

    @classmethod
    def from_plan(
        cls,
        request: Request,
        options: dict[str, Any],
        stack: Stack,
        plan: Plan,
        reused: PreparedResult | None,
    ) -> PreparedResult:
        """`reused` is an earlier result whose defects, noise and PSF were passed to `plan`."""
        metadata = stack.metadata.copy()
        metadata["lowlight"] = plan.record
        if request.operation == "deconvolve":  # Its peaks exceed the input's.
            metadata.pop("display_ranges", None)
        return cls(
            request,
            options,
            replace(stack, axes=plan.image.axes),
            metadata,
            is_lazy=plan.image.is_lazy or _count_layer_voxels(request) > MAX_EAGER_VOXELS,
            chunks=plan.chunks,
            token=plan.token,
            compute_window=plan.compute,
            compute_preview=plan.compute_preview,
            notes=tuple(dict.fromkeys((*(reused.notes if reused else ()), *plan.notes))),
            warnings=tuple(dict.fromkeys((*(reused.warnings if reused else ()), *plan.warnings))),
            plan=plan,
            fit=reused.fit if reused else plan.fit,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stack.data.shape)

    @property
    def has_own_contrast(self) -> bool:
        """Whether the contrast limits of the input do not suit the result."""
        return self.request.operation != "denoise"

    def list_layer_views(self) -> list[LayerView]:
        """Return the part of the result for each input layer."""
        return [LayerView(self, index) for index in range(len(self.request.source.names))]

    def retile_for_viewing(self) -> PreparedResult:
        """Return the result with tiles that make one plane fast. Default tiles can span the full depth."""
        is_small = _count_layer_voxels(self.request) <= MAX_EAGER_VOXELS
        if not self.plan or self.request.options.get("chunks") or is_small:
            return self
        if is_multiscale_required(self.shape, self.stack.axes):
            max_side, visible_pixel_count = _MULTISCALE_TILE_SIDE, (2 * _MULTISCALE_TILE_SIDE) ** 2
        else:
            max_side, visible_pixel_count = None, math.prod(self.plan.layout.image_shape[1:])
        voxel_budget = _VIEW_VOXEL_BUDGET // len(self.request.source.names)
        plan = self.plan.with_viewing_tiles(max_side, visible_pixel_count, voxel_budget)
        return self.from_plan(self.request, self.options, self.stack, plan, self)


@dataclass(frozen=True, eq=False)
class LayerView:
    """The part of `result` that belongs to the input layer `index`, in that layer's dimensions."""

    result: PreparedResult
    index: int

    @property
    def _channel_dim(self) -> int | None:
        return self.result.request.source.channel_dim

    def _drop_channel[T](self, items: Sequence[T]) -> tuple[T, ...]:
        return tuple(item for dim, item in enumerate(items) if dim != self._channel_dim)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._drop_channel(self.result.shape)

    @property
    def chunks(self) -> tuple[int, ...]:
        return self._drop_channel(self.result.chunks)

    @property
    def axes(self) -> str:
        return "".join(self._drop_channel(self.result.stack.axes))

    def get_metadata(self) -> dict[str, Any]:
        """Return the metadata of this part's layer."""
        metadata: dict[str, Any] = {**self.result.metadata, AXES_KEY: self.axes}
        if NOISE_MODELS_KEY in metadata:
            metadata[NOISE_MODELS_KEY] = self.select_entries(metadata[NOISE_MODELS_KEY])
        return metadata if self._channel_dim is None else select_channel_metadata(metadata, self.index)

    def select_entries[T](self, entries: Sequence[T]) -> list[T]:
        """Return this layer's part of a list with one entry per restored channel."""
        return split_evenly(entries, len(self.result.request.source.names))[self.index]

    def select_pixels[A: PixelArray](self, array: A) -> A:
        """Return this layer's part of an `array` with the dimensions of the result."""
        if self._channel_dim is None:
            return array
        pixels: Any = array[(slice(None),) * self._channel_dim + (self.index,)]
        return pixels  # type: ignore[no-any-return]

    def bind_function(self, function: WindowFunction) -> WindowFunction:
        """Convert a `function` of the result's windows to one of this layer's. It can be pickled."""
        if self._channel_dim is None:
            return function
        return partial(_compute_channel_window, function, self._channel_dim, self.index)


def _compute_channel_window(
    function: WindowFunction,
    channel_dim: int,
    channel: int,
    window: Window,
    report_progress: ProgressCallback,
) -> Float32Array:
    pixels = function(insert_item(window, channel_dim, slice(channel, channel + 1)), report_progress)
    return pixels.squeeze(channel_dim - len(window) - 1)  # A function may add leading dimensions.


def split_evenly[T](entries: Sequence[T], part_count: int) -> list[list[T]]:
    """Split `entries` into consecutive parts. An RGB layer or a colour mosaic has several entries."""
    size = len(entries) // part_count
    return [list(entries[index * size : (index + 1) * size]) for index in range(part_count)]


def _count_layer_voxels(request: Request) -> int:
    return math.prod(request.source.layer_stacks[0].data.shape)


def get_planner(operation: str) -> Callable[..., Plan]:
    """Return the function that plans `operation`, which is "denoise" or "deconvolve"."""
    return plan_denoise if operation == "denoise" else plan_deconvolve


def prepare_result(
    request: Request,
    report_progress: ProgressCallback = ignore_progress,
    previous: PreparedResult | None = None,
) -> PreparedResult:
    """Resolve the data-dependent parameters of `request`, reusing the valid ones of `previous`."""
    if previous and previous.request == request:
        return previous
    options = {
        key: previous.options[key]
        if previous and key in previous.options and previous.request.options[key] == value
        else evaluate_option(value)
        for key, value in request.options.items()
    }
    psfs = [] if options.get("psf") is None else split_psf_list(options["psf"])
    stack = request.source.infer_volume_stack() if any(map(requires_volume, psfs)) else request.source.stack
    if request.operation == "simulate":
        return _prepare_simulation(request, options, stack)
    keywords = {"progress": report_progress, "axes": request.source.user_axes} | options
    reused = previous if previous and _has_same_input_options(previous.request, request) else None
    if reused and reused.plan:
        settings = reused.plan.settings
        keywords |= {key: settings[key] for key in ("correct_defects", "refine_psf") if key in settings}
        if reused.fit:
            keywords["noise"] = reused.fit
    plan = get_planner(request.operation)(stack, **keywords)
    return PreparedResult.from_plan(request, options, stack, plan, reused)


def _has_same_input_options(first: Request, second: Request) -> bool:
    """Return whether both requests find the same defects, noise and PSF. Strength 0 searches for none."""
    first_options, second_options = (
        {key: value for key, value in request.options.items() if key not in _METHOD_OPTIONS}
        for request in (first, second)
    )
    has_strength = all(request.options.get("strength", 1) for request in (first, second))
    return has_strength and (first.source, first_options) == (second.source, second_options)


def _prepare_simulation(request: Request, options: dict[str, Any], stack: Stack) -> PreparedResult:
    """Simulate lazily, which is exact for any input because the noise does not depend on the chunks."""
    pixels = get_pixels(stack)
    scene = (
        pixels
        if is_dask_array(pixels)
        else create_lazy_array(pixels, -1, f"scene-{compute_array_token(pixels)}")
    )
    simulated = lowlight.simulate(replace(stack, data=scene), axes=request.source.user_axes, **options)
    assert isinstance(simulated, Stack) and is_dask_array(simulated.data)
    chunks = tuple(int(max(sizes)) for sizes in simulated.data.chunks)
    layout = InputImage.from_input(stack).create_dataset().layout
    metadata = simulated.metadata.copy()
    metadata.pop("display_ranges", None)
    metadata[NOISE_MODELS_KEY] = list(resolve_noise_models(options["noise"], layout))
    return PreparedResult(
        request,
        options,
        stack,
        metadata,
        is_lazy=is_dask_array(pixels) or _count_layer_voxels(request) > MAX_EAGER_VOXELS,
        chunks=chunks,
        token=simulated.data.name,
        compute_window=partial(_read_window_in_parallel, simulated.data, chunks),
        compute_preview=partial(read_window, simulated.data),
    )


def _read_window_in_parallel(
    array: da.Array, chunks: tuple[int, ...], window: Window, report_progress: ProgressCallback
) -> Float32Array:
    return TileCache(partial(read_window, array), array.shape, chunks).compute_and_read(
        window, report_progress
    )
