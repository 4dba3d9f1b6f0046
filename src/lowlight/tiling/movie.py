"""The restoration of a movie by the default denoiser, with a long-range model for each segment and tile."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import batched

import numpy as np

from lowlight.core.parallel import map_in_threads
from lowlight.core.progress import ExecutionContext
from lowlight.core.slices import make_window
from lowlight.core.types import Float32Array, Shape3D, Window
from lowlight.restoration import Method, Tile, TileRequirements
from lowlight.tiling import grid
from lowlight.tiling.engine import Restoration
from lowlight.tiling.memory_limiter import reserve_memory
from lowlight.tiling.movie_segments import SLAB_LENGTH, ModelCache, SegmentGrid, split_frames
lazy from lowlight.denoising.auto import AutoDenoiser
lazy from lowlight.denoising.flux_correction import FluxPreservingDenoiser
lazy from lowlight.denoising.movie.blocks import CELL_SIDE
lazy from lowlight.denoising.movie.low_rank import MAX_RANK
lazy from lowlight.denoising.movie.model import SegmentModel, fit_segment_model
lazy from lowlight.denoising.movie.residual import ResidualDenoiser
lazy from lowlight.denoising.movie.segment import Segment

# Peak bytes: per voxel of the one plane through time that is being fitted, besides the
# segment's own counts, and per voxel of a slab, besides those of the short-range denoiser.
_FIT_BYTES_PER_VOXEL, _RESIDUAL_BYTES_PER_VOXEL = 16, 24
# The fraction of the memory budget that cached models may take.
_CACHE_BUDGET_FRACTION = 0.25
# The pixels of all tiles with their halos, over those of the image, for the default tiles.
_HALO_OVERHEAD = 1.4
# The threads that read one segment; each holds a slab.
_MAX_READER_COUNT = 4
# Each tile reads a whole segment, so by default tiles are this much larger than `grid` would select. A frame
# of 256 × 256 is then one tile.
_DEFAULT_TILE_FACTOR = 1.4
# Slabs per tile where the cache cannot hold the models of one frame, so that each tile fits its own.
_UNCACHED_SLAB_COUNT = 3


def create_movie_restoration(restoration: Restoration) -> Restoration:
    """Return `restoration` with the long-range stage, if it applies the default denoiser to a movie."""
    if "T" not in restoration.layout.axes or not restoration.strength:
        return restoration
    movie = MovieRestoration(**{item.name: getattr(restoration, item.name) for item in fields(restoration)})
    return movie if any(movie.segment_grids) else restoration


def _get_default_denoiser(method: Method) -> AutoDenoiser | None:
    method = method.method if isinstance(method, FluxPreservingDenoiser) else method
    return method if isinstance(method, AutoDenoiser) else None


@dataclass(frozen=True, eq=False)
class MovieRestoration(Restoration):
    """A restoration whose tiles are slabs of frames (TYX) or volumes (TZYX), restored around a model."""

    def __post_init__(self) -> None:
        # The cache is created before any thread starts, and before any copy is pickled.
        if any(self.segment_grids):
            _ = self._cache

    @cached_property
    def segment_grids(self) -> list[SegmentGrid | None]:
        """Each channel's segments; None for a channel without the long-range stage."""
        denoisers = map(_get_default_denoiser, self.methods)
        return [
            SegmentGrid.from_layout(self.layout, denoiser.temporal_window, self._time_halo)
            if denoiser and model
            else None
            for denoiser, model in zip(denoisers, self.models, strict=True)
        ]

    @cached_property
    def requirements(self) -> TileRequirements:
        depth = self.layout.get_spatial_shape(self.chunks)[0]
        plane_count = min(depth + 2 * self._short_range.halo[0], self.layout.image_shape[0])
        return replace(
            self._short_range, bytes_per_voxel=self._estimate_bytes_per_pixel(plane_count) / plane_count
        )

    @cached_property
    def chunks(self) -> tuple[int, ...]:
        layout = self.layout
        tile_shape = self.requested_tile_shape or self._select_tile_shape()
        lengths = list(layout.get_chunk_shape(tile_shape))
        # Without the cache, all volumes of a segment form one task. Other tiles, such as those for viewing,
        # are requested for their latency.
        is_default = not self.requested_tile_shape or self._is_default_tile_shape(tile_shape)
        if not self._is_planar and not self._can_cache_frame and is_default:
            lengths[self._time_dim] = min(item.step for item in self.segment_grids if item)
        return tuple(map(min, lengths, self.shape, strict=True))

    def restore_tiles(
        self, tiles: Sequence[Tile], windows: Sequence[Window], context: ExecutionContext, with_std: bool
    ) -> list[Float32Array]:
        channel_index = self.layout.get_channel_index(windows[0])
        segments, method = self.segment_grids[channel_index], self.methods[channel_index]
        denoiser = _get_default_denoiser(method)
        if segments is None or denoiser is None:
            return super().restore_tiles(tiles, windows, context, with_std)
        results = [np.stack([tile.counts] * (1 + with_std)) for tile in tiles]
        known_tiles = {
            self._get_start_frame(tile, window): tile for tile, window in zip(tiles, windows, strict=True)
        }
        slabs = [
            (slab, window, result)
            for tile, window, result in zip(tiles, windows, results, strict=True)
            for slab in self._iterate_slabs(tile, segments)
        ]
        model, model_core = None, None
        for index, (slab, window, result) in enumerate(slabs):
            if np.isnan(slab.counts).all():
                continue
            slab_context = context.with_progress_range(index / len(slabs), (index + 1) / len(slabs))
            start_frame, planes = self._get_start_frame(slab, window), slab.output_slices[0]
            core = segments.get_core(start_frame + planes.start * self._is_planar)
            frames = segments.get_window(core)
            if model is None or core != model_core:
                fit_context = slab_context.with_progress_range(0, 0.3)
                model = self._get_model(core, frames, window, known_tiles, denoiser, fit_context, with_std)
                model_core, slab_context = core, slab_context.with_progress_range(0.3, 1)
            start = start_frame - frames.start
            prediction = model.predict_frames(
                slice(start, start + (len(slab.counts) if self._is_planar else 1))
            )
            slab_method: Method = ResidualDenoiser(denoiser, prediction)
            if isinstance(method, FluxPreservingDenoiser):
                slab_method = replace(method, method=slab_method)
            outputs = (
                slab_method.restore_tile_with_std(slab, slab_context)
                if with_std
                else (slab_method.restore_tile(slab, slab_context),)
            )
            offset = slab.origin[0] - tiles[0].origin[0]
            for target, output in zip(result, outputs, strict=True):
                target[offset + planes.start : offset + planes.stop] = output[planes]
        return results

    def _iterate_slabs(self, tile: Tile, segments: SegmentGrid) -> Iterator[Tile]:
        """Split `tile` along time into tiles with their own halos, each of which lies in one segment."""
        if not self._is_planar:
            yield tile
            return
        first_frame, (planes, rows, columns) = tile.origin[0], tile.output_slices
        frames = slice(first_frame + planes.start, first_frame + planes.stop)
        for slab_frames in segments.iterate_slabs(frames, self._time_halo):
            halo_frames, _, _ = grid.add_halo(
                (slab_frames, rows, columns), self.layout.image_shape, self._short_range
            )
            part = slice(halo_frames.start - first_frame, halo_frames.stop - first_frame)
            arrays = {
                name: value[part]
                for name, value in vars(tile).items()
                if isinstance(value, np.ndarray) and len(value) == len(tile.counts)
            }
            planes = slice(slab_frames.start - halo_frames.start, slab_frames.stop - halo_frames.start)
            origin = (halo_frames.start, tile.origin[1], tile.origin[2])
            yield replace(tile, output_slices=(planes, rows, columns), origin=origin, **arrays)  # type: ignore[arg-type]

    def _get_model(
        self,
        core: range,
        frames: range,
        window: Window,
        known_tiles: dict[int, Tile],
        denoiser: Method,
        context: ExecutionContext,
        with_std: bool,
    ) -> SegmentModel:
        """Return the model of `frames` at the pixels of `known_tiles`, whose keys are their first frames."""
        tile = next(iter(known_tiles.values()))
        tile_window = list(
            self.layout.replace_spatial_slices(window, make_window(tile.origin, tile.counts.shape))
        )
        noise_model = self.models[self.layout.get_channel_index(window)]
        assert noise_model is not None

        def read_frames(part: range) -> Tile:
            if part.start in known_tiles:
                return known_tiles[part.start]
            context.report_progress(0)
            part_window = list(tile_window)
            part_window[self._time_dim] = slice(part.start, part.stop)
            # The input may be a lazy result, which must not wait for the memory that this tile holds.
            with reserve_memory(0, math.inf):
                return self.read_tile(tuple(part_window), noise_model)

        def iterate_tiles() -> Iterator[tuple[int, Tile]]:
            """Yield tiles that cover `frames`, with their first indices in it."""
            known_length, max_length = (len(tile.counts), SLAB_LENGTH) if self._is_planar else (1, 1)
            parts = split_frames(frames, [range(n, n + known_length) for n in known_tiles], max_length)
            for group in batched(parts, min(context.worker_count, _MAX_READER_COUNT), strict=False):
                tiles = map_in_threads(read_frames, group, len(group))
                yield from zip((part.start - frames.start for part in group), tiles, strict=True)

        def fit_model() -> SegmentModel:
            segment = Segment.from_tiles(iterate_tiles(), len(frames), context.device)
            core_slice = slice(core.start - frames.start, core.stop - frames.start)
            return fit_segment_model(segment, core_slice, denoiser, context, with_std)

        tile_window[self._time_dim] = slice(frames.start, frames.stop)
        return self._cache.get_model((*tile_window, core, with_std, context.device), fit_model)

    def _get_start_frame(self, tile: Tile, window: Window) -> int:
        """Return the time index of the first plane of `tile`, whose output lies in `window`."""
        return tile.origin[0] if self._is_planar else int(window[self._time_dim].start)

    @property
    def _is_planar(self) -> bool:
        return self.layout.depth_axis == "T"

    @property
    def _time_dim(self) -> int:
        return self.layout.axes.index("T")

    @cached_property
    def _short_range(self) -> TileRequirements:
        """The requirements without the long-range stage, aligned to its cells."""
        cell_requirements = TileRequirements((0, 0, 0), 0, (1, CELL_SIDE, CELL_SIDE))
        return TileRequirements.from_union(self._combine_requirements(), cell_requirements)

    @property
    def _time_halo(self) -> int:
        return grid.get_aligned_halo(self._short_range)[0] if self._is_planar else 0

    @property
    def _window_length(self) -> int:
        return max(item.window_length for item in self.segment_grids if item)

    @property
    def _max_cache_bytes(self) -> float:
        return _CACHE_BUDGET_FRACTION * (
            self.memory or max(grid.DEFAULT_MEMORY, self.device.tile_budget or 0)
        )

    @property
    def _frame_model_bytes(self) -> float:
        """The size of the models of one time point of every channel and image, with their halos."""
        floats_per_pixel = 4 + MAX_RANK * (4 + self._window_length / CELL_SIDE**2)
        return _HALO_OVERHEAD * 4 * floats_per_pixel * math.prod(self.shape) / self.shape[self._time_dim]

    @property
    def _can_cache_frame(self) -> bool:
        return self._frame_model_bytes <= self._max_cache_bytes

    @cached_property
    def _cache(self) -> ModelCache:
        # A model with error variances is three times as large.
        return ModelCache(int(min(3 * self._frame_model_bytes, self._max_cache_bytes)))

    def _estimate_bytes_per_pixel(self, plane_count: int) -> float:
        """Return the peak memory per pixel of a tile of `plane_count` planes, halo included."""
        length, slab_bytes = (
            self._window_length,
            self._short_range.bytes_per_voxel + _RESIDUAL_BYTES_PER_VOXEL,
        )
        model_bytes = 4 * (4 + MAX_RANK * (4 + length / CELL_SIDE**2))
        if self._is_planar:
            slab_bytes *= min(plane_count, SLAB_LENGTH + 2 * self._time_halo)
            return 8 * plane_count + model_bytes + max(slab_bytes, (4 + _FIT_BYTES_PER_VOXEL) * length)
        # The selection of a 3-D movie's model does not bin its frames, which triples the memory of the fit.
        return plane_count * (model_bytes + 4 * length + slab_bytes) + 3 * _FIT_BYTES_PER_VOXEL * length

    def _select_tile_shape(self) -> Shape3D:
        depth, rows, columns = self.layout.image_shape
        short_range, (halo_z, halo_y, halo_x) = self._short_range, self._short_range.halo
        if not self._is_planar:
            plane_count = min(depth, 3 * halo_z)
            bytes_per_voxel = self._estimate_bytes_per_pixel(plane_count) / plane_count
            if not self._can_cache_frame:  # a task holds the input and the results of a whole segment
                bytes_per_voxel += 16 * self._window_length
            requirements = replace(short_range, bytes_per_voxel=bytes_per_voxel)
            return grid.select_tile_shape(
                (depth, rows, columns), requirements, self.memory, False, self.device.tile_budget
            )
        tile_depth = SLAB_LENGTH * (1 if self._can_cache_frame else _UNCACHED_SLAB_COUNT)
        tile_depth = depth if depth <= tile_depth + 2 * halo_z else tile_depth
        bytes_per_pixel = self._estimate_bytes_per_pixel(min(depth, tile_depth + 2 * halo_z))
        bytes_per_pixel /= 1 if self.memory or self.device.tile_budget else _DEFAULT_TILE_FACTOR
        requirements = TileRequirements((0, halo_y, halo_x), bytes_per_pixel, (1, *short_range.alignment[1:]))
        _, rows, columns = grid.select_tile_shape(
            (1, rows, columns), requirements, self.memory, False, self.device.tile_budget
        )
        return tile_depth, rows, columns

    def _is_default_tile_shape(self, tile_shape: Shape3D) -> bool:
        """Return whether `tile_shape` is the one that this restoration selects, as a recorded one is."""
        try:
            return tile_shape == self._select_tile_shape()
        except ValueError:  # no tile fits `memory`, which `chunks` overrides
            return False
