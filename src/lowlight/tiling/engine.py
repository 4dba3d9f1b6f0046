"""A restoration with fixed settings, computed tile by tile for any window."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress, product
from pathlib import Path
from typing import Protocol

import numpy as np

from lowlight.core.parallel import get_cpu_count, map_in_threads
from lowlight.core.progress import ExecutionContext, ProgressAggregator, ProgressCallback, ignore_progress
from lowlight.core.slices import (
    FULL_SLICES,
    expand_window,
    get_aligned_slices,
    get_full_window,
    get_relative_slices,
    get_window_shape,
    get_window_size,
    intersect_windows,
    normalise_window,
    split_window,
)
from lowlight.core.types import Float32Array, FloatArray, Shape3D, Window
from lowlight.noise.model import NoiseModel
from lowlight.restoration import Method, Tile, TileRequirements
from lowlight.tiling import grid
from lowlight.tiling.devices import DeviceSelection
from lowlight.tiling.layout import Layout
from lowlight.tiling.memory_limiter import has_reservation, reserve_memory
from lowlight.tiling.missing import FillRule
from lowlight.tiling.observations import Observations, convert_to_pixels, get_count_scale
from lowlight.tiling.sampling import select_sample_windows
lazy from lowlight.tiling.haze import HAZE_BYTES_PER_VOXEL

# The engine's own memory per voxel: the raw block, the counts, the result, and its masks.
_ENGINE_BYTES_PER_VOXEL = 20
# The result is float64 if float32 would round the offset by more than this fraction of a count.
_MAX_ROUNDING_STEP = 1 / 64


class ResultSource(Protocol):
    """An array source of restored pixels that can also compute their error."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[np.floating]: ...
    @property
    def chunks(self) -> tuple[int, ...]: ...
    @property
    def input_paths(self) -> tuple[Path, ...]: ...

    def __getitem__(self, window: Window, /) -> FloatArray: ...

    def compute_outputs(
        self,
        window: Window | None = None,
        progress: ProgressCallback = ignore_progress,
        use_whole_tiles: bool = True,
        with_std: bool = False,
    ) -> FloatArray:
        """See `Restoration.compute_outputs`."""


def tune_method(
    method: Method,
    observations: Observations,
    channel_index: int,
    model: NoiseModel,
    strength: float,
    context: ExecutionContext,
) -> Method:
    """Return `method` with its settings tuned on a bounded sample of one channel."""
    layout = observations.dataset.layout
    request = method.get_sample_request(bool(layout.depth_axis))
    if request is None:
        return method
    samples = [
        replace(observations.read_tile(window, model), strength=strength)
        for window in select_sample_windows(observations.dataset, channel_index, *request)
    ]
    return method.tune_parameters(samples, context)


@dataclass(frozen=True, eq=False)
class Restoration:
    """An array source of restored pixels. A channel whose model is None is passed through unchanged."""

    observations: Observations
    models: Sequence[NoiseModel | None]
    methods: Sequence[Method]
    strength: float = 1.0
    memory: int | None = None
    requested_tile_shape: Shape3D | None = None
    fill_rules: Sequence[FillRule] = ()
    """One per channel; by default no missing pixel is filled."""
    device: DeviceSelection = field(default_factory=DeviceSelection)
    reference: Restoration | None = None
    """The posterior mean from which the error is derived, if the methods do not provide it."""

    @cached_property
    def dtype(self) -> np.dtype[np.floating]:
        """float32, unless its rounding would erase signal that the input's dtype holds."""
        is_input_wider = not np.can_cast(self.observations.input_dataset.source.dtype, np.float32)
        requires_float64 = is_input_wider and any(
            abs(model.offset) * float(np.finfo(np.float32).eps) > _MAX_ROUNDING_STEP * get_count_scale(model)
            for model in self.models
            if model
        )
        return np.dtype(np.float64 if requires_float64 else np.float32)

    @property
    def layout(self) -> Layout:
        return self.observations.dataset.layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def input_paths(self) -> tuple[Path, ...]:
        return self.observations.input_paths

    @cached_property
    def requirements(self) -> TileRequirements:
        """The union of the requirements of every restored channel, so that all share one grid."""
        return self._combine_requirements()

    def _combine_requirements(self) -> TileRequirements:
        is_volume = bool(self.layout.depth_axis)
        pairs = zip(self.methods, self.models, strict=True)
        union = TileRequirements.from_union(
            TileRequirements((0, 0, 0), 0),
            *(method.get_requirements(is_volume) for method, model in pairs if model),
        )
        engine_bytes = _ENGINE_BYTES_PER_VOXEL + (HAZE_BYTES_PER_VOXEL if any(self.observations.hazes) else 0)
        return replace(
            union,
            bytes_per_voxel=engine_bytes + union.bytes_per_voxel,
            bytes_per_grid_voxel=union.bytes_per_grid_voxel and engine_bytes + union.bytes_per_grid_voxel,
        )

    @cached_property
    def chunks(self) -> tuple[int, ...]:
        """The shape of a tile, in the array's own dimensions."""
        layout = self.layout
        tile_shape = self.requested_tile_shape or grid.select_tile_shape(
            layout.image_shape,
            self.requirements,
            self.memory,
            layout.depth_axis == "T",
            self.device.tile_budget,
        )
        lengths = list(layout.get_chunk_shape(tile_shape))
        covers_image = all(n >= size for n, size in zip(tile_shape, layout.image_shape, strict=True))
        if covers_image and layout.batch_dim is not None and all(m.supports_batches for m in self.methods):
            batch_size = grid.select_batch_size(
                layout.image_shape, self.requirements, self.memory, self.device.tile_budget
            )
            lengths[layout.batch_dim] = batch_size
        return tuple(map(min, lengths, self.shape, strict=True))

    def __getitem__(self, window: Window) -> FloatArray:
        result: FloatArray = self.compute_outputs(window, use_whole_tiles=False)[0]
        return result

    def compute_outputs(
        self,
        window: Window | None = None,
        progress: ProgressCallback = ignore_progress,
        use_whole_tiles: bool = True,
        with_std: bool = False,
    ) -> FloatArray:
        """Return the result, and its error if `with_std`, stacked along a new first dimension.

        Parameters
        ----------
        window : tuple of slice, optional
            One slice per dimension of the image; by default the whole image.
        progress : callable
        use_whole_tiles : bool
            Whether the tiles of the grid are restored and cropped to the window. Otherwise only the window
            and its halo are, which is faster and differs as little as two tile grids do.
        with_std : bool
        """
        layout = self.layout
        output_window = normalise_window(window or get_full_window(self.shape), self.shape)
        outputs = np.empty((1 + with_std, *get_window_shape(output_window)), self.dtype)
        tile_windows: list[Window] = list(
            product(*map(get_aligned_slices, self.shape, self.chunks, output_window, strict=True))
            if use_whole_tiles
            else split_window(output_window, self.chunks)
        )
        aggregator = ProgressAggregator(len(tile_windows), progress)
        reference = self.reference if with_std else None

        def compute_tile(tile_window: Window) -> None:
            windows = list(layout.split_by_image(tile_window))
            report_progress = aggregator.create_task_callback()
            context = ExecutionContext(report_progress=report_progress)
            split = 0.5 if reference else 1
            blocks = self.restore_windows(
                windows, context.with_progress_range(0, split).report_progress, with_std and not reference
            )
            for image_window, block in zip(windows, blocks, strict=True):
                overlap = intersect_windows(image_window, output_window)
                if get_window_size(overlap):  # a plane of a batch may lie outside the window
                    slices = layout.get_spatial_slices(get_relative_slices(overlap, image_window))
                    for output, values in zip(outputs, block, strict=False):
                        target = layout.get_block_view(output[get_relative_slices(overlap, output_window)])
                        target[...] = values[slices]
            if reference:
                overlap = intersect_windows(tile_window, output_window)
                reference_progress = context.with_progress_range(split, 1).report_progress
                mean, std = reference.compute_outputs(overlap, reference_progress, False, True)
                slices = get_relative_slices(overlap, output_window)
                outputs[1][slices] = np.hypot(std, outputs[0][slices] - mean)
            report_progress(1)

        map_in_threads(compute_tile, tile_windows, 1 if has_reservation() else get_cpu_count())
        return outputs

    def restore_windows(
        self, windows: Sequence[Window], progress: ProgressCallback, with_std: bool = False
    ) -> list[FloatArray]:
        """Restore image windows that share one channel and the same spatial slices.

        Returns
        -------
        list of ndarray
            One per window, in the image's units, of shape (1, depth, rows, columns), or with 2 in place of 1
            if `with_std`.
        """
        restore = partial(self._restore_on_device, with_std=with_std)
        return self.device.restore_windows(restore, windows, progress, self.layout, self.requirements)

    def _restore_on_device(
        self, windows: Sequence[Window], progress: ProgressCallback, device: str, with_std: bool
    ) -> list[FloatArray]:
        layout, observations = self.layout, self.observations
        channel_index, slices = layout.get_channel_index(windows[0]), layout.get_spatial_slices(windows[0])
        model = self.models[channel_index]
        if model is None or self.strength == 0:
            blocks = (observations.input_dataset.read_block(window) for window in windows)
            return [np.stack([block, 0 * block]) if with_std else block[None] for block in blocks]
        halo_slices = grid.add_halo(slices, layout.image_shape, self.requirements)
        z, y, x = get_relative_slices(slices, halo_slices)
        byte_count = len(windows) * self.requirements.estimate_bytes(get_window_shape(halo_slices))
        # With no budget given, a larger machine runs more tiles at once; the tiles stay the same.
        budget = self.memory or grid.DEFAULT_MEMORY * max(get_cpu_count() / 4, 1)
        if device != "cpu" and self.device.memory:
            budget = min(self.device.memory, self.memory or self.device.memory)
        with reserve_memory(byte_count, budget) as worker_count:
            progress(0)
            tiles = [
                replace(
                    self.read_tile(layout.replace_spatial_slices(window, halo_slices), model),
                    output_slices=(z, y, x),
                )
                for window in windows
            ]
            has_missing_pixels = [np.isnan(tile.counts[z, y, x]).any() for tile in tiles]
            context = ExecutionContext(worker_count, progress, device)
            restored = self.restore_tiles(tiles, windows, context, with_std)
            if (flux_fraction := observations.get_flux_fraction(windows[0])) != 1:
                restored = [outputs / np.float32(flux_fraction) for outputs in restored]
            results = [convert_to_pixels(outputs[:, z, y, x], model, self.dtype) for outputs in restored]
            for index in compress(range(len(tiles)), has_missing_pixels):
                self._apply_missing_pixels(results[index], tiles[index], windows[index])
            return results

    def read_tile(self, window: Window, model: NoiseModel) -> Tile:
        """Return the tile at an image window, as the methods receive it."""
        return replace(self.observations.read_tile(window, model), strength=self.strength)

    def restore_tiles(
        self, tiles: Sequence[Tile], windows: Sequence[Window], context: ExecutionContext, with_std: bool
    ) -> list[Float32Array]:
        """Restore the `tiles` of one channel, as many as possible in one batch.

        `windows` are the image windows of their output slices. Each result is in counts, and has the shape
        ``(1 + with_std, *tile.counts.shape)``.
        """
        method = self.methods[self.layout.get_channel_index(windows[0])]

        def restore_tile(tile: Tile) -> Float32Array:
            if np.isnan(tile.counts).all():
                return np.stack([tile.counts] * (1 + with_std))
            if with_std:
                return np.stack(method.restore_tile_with_std(tile, context))
            return method.restore_tile(tile, context)[None]

        planes = {
            index: tile
            for index, tile in enumerate(tiles if len(tiles) > 1 else ())
            if not (np.ndim(tile.read_variance) or np.isnan(tile.counts).any()) and method.can_batch(tile)
        }
        results: dict[int, Float32Array] = {}
        if planes:
            outputs = restore_tile(_create_batch(list(planes.values())))
            results = dict(zip(planes, outputs.swapaxes(0, 1)[:, :, None], strict=True))
        return [
            results[index] if index in results else restore_tile(tile) for index, tile in enumerate(tiles)
        ]

    def _apply_missing_pixels(self, outputs: FloatArray, tile: Tile, window: Window) -> None:
        """Put the input's padding, and NaN at the missing pixels that are not filled, into `outputs`."""
        layout, observations = self.layout, self.observations
        rule = self.fill_rules[layout.get_channel_index(window)] if self.fill_rules else FillRule()
        slices = layout.get_spatial_slices(window)
        outer_slices = expand_window(slices, rule.margins, layout.image_shape)
        missing_mask = observations.read_missing_mask(layout.replace_spatial_slices(window, outer_slices))
        unfilled_mask = rule.find_unfilled(missing_mask)[get_relative_slices(slices, outer_slices)]
        if rule.level is not None:
            unfilled_mask |= np.isnan(outputs[0])
        for output, value in zip(outputs, rule.level or (np.nan, np.nan), strict=False):
            output[unfilled_mask] = value
        if tile.padding_mask is not None:
            padding_mask = tile.padding_mask[tile.output_slices]
            with np.errstate(over="ignore"):
                np.copyto(outputs[0], observations.input_dataset.read_block(window), where=padding_mask)
            outputs[1:, padding_mask] = 0


def _create_batch(planes: Sequence[Tile]) -> Tile:
    backgrounds = [plane.background for plane in planes if plane.background is not None]
    return replace(
        planes[0],
        counts=np.concatenate([plane.counts for plane in planes]),
        background=np.concatenate(backgrounds) if backgrounds else None,
        is_batch=True,
        output_slices=FULL_SLICES,
    )
