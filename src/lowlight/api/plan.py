"""A restoration with every setting fixed, which front ends describe and then run."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from lowlight.api.defects import DefectCorrection
from lowlight.api.inputs import InputImage
from lowlight.core.dask_source import create_lazy_array
from lowlight.core.progress import ProgressCallback, ignore_progress
from lowlight.core.provenance import Record
from lowlight.core.slices import get_relative_slices, normalise_window
from lowlight.core.types import Float32Array, FloatArray, PixelArray, Shape3D, Window
from lowlight.noise.model import NoiseModel
from lowlight.restoration import Method
from lowlight.tiling.engine import Restoration, ResultSource
from lowlight.tiling.error_map import RESULT_INDEX, STD_INDEX, CachedOutput, PairedOutputs
from lowlight.tiling.layout import Layout
from lowlight.tiling.mosaic import LatticeSource, Mosaic, MosaicResult
from lowlight.tiling.observations import get_count_scale
lazy from lowlight.noise.results import NoiseFit
lazy from lowlight.sparse.dictionary import Dictionary

if TYPE_CHECKING:
    import dask.array as da

# In squared counts: keeps the residual of an empty background finite.
_MIN_VARIANCE = 0.01


@dataclass(frozen=True, eq=False)
class Plan[ResultT = Any]:
    """A restoration with no tile computed yet. `ResultT` is the type of the input, and so of the result.

    For a colour mosaic, each list that has one entry per channel has one per lattice.
    """

    image: InputImage
    _restoration: Restoration
    record: Record
    """The entry ``metadata["lowlight"]`` of the result."""
    warnings: tuple[str, ...]
    """What the user can act on."""
    notes: tuple[str, ...]
    """What was recognised or corrected in the input."""
    fit: NoiseFit | None
    """None unless the noise was estimated."""
    defects: DefectCorrection | None
    """None if `correct_defects` is off. Its ``get_map()`` is the lazy map of the corrected pixels."""
    mosaic: Mosaic | None
    _create_reference: Callable[[], Restoration]
    token: str
    """Differs between plans whose results might differ."""

    @property
    def operation(self) -> str:
        return self.record["operation"]

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that repeat the call."""
        return self.record["settings"]

    @cached_property
    def layout(self) -> Layout:
        return Layout(self._source.shape, self.image.axes, self._restoration.layout.depth_axis)

    @cached_property
    def _source(self) -> ResultSource:
        return self._merge_lattices(self._restoration)

    @property
    def restoration(self) -> Restoration:
        """The source of the restored tiles; for a colour mosaic, of its lattices."""
        return self._restoration

    @cached_property
    def reference_restoration(self) -> Restoration:
        """The posterior mean, which provides the error: `restoration` itself, or `auto` at strength 1."""
        restoration = self._restoration
        # At another strength even `auto` is not the posterior mean.
        if restoration.strength == 1 and all(method.provides_std for method in restoration.methods):
            return restoration
        return self._create_reference()

    @cached_property
    def _source_with_std(self) -> ResultSource:
        if self.reference_restoration is self._restoration:
            return self._source
        return self._merge_lattices(replace(self._restoration, reference=self.reference_restoration))

    def get_lattice_source(self, read_result: Callable[[Window], Float32Array]) -> LatticeSource:
        """Return the lattices of the colour mosaic whose windows `read_result` returns."""
        assert self.mosaic is not None
        return LatticeSource(_CallableSource(read_result, self.layout.shape), self.mosaic)

    def _merge_lattices(self, restoration: Restoration) -> ResultSource:
        return MosaicResult(restoration, self.mosaic) if self.mosaic else restoration

    @property
    def noise_models(self) -> Sequence[NoiseModel | None]:
        """Each channel's model; None for a constant channel."""
        return self._restoration.models

    @property
    def has_variance_map(self) -> bool:
        """Whether a per-pixel variance replaces the noise models, which then only set the units."""
        return self._restoration.observations.variance is not None

    @property
    def methods(self) -> Sequence[Method]:
        """Each channel's tuned method."""
        return self._restoration.methods

    @property
    def chunks(self) -> tuple[int, ...]:
        """The shape of a tile, in the image's own dimensions."""
        return self._source.chunks

    @property
    def tile_count(self) -> int:
        return math.prod(math.ceil(n / step) for n, step in zip(self.layout.shape, self.chunks, strict=True))

    @property
    def halo(self) -> Shape3D:
        (z, y, x), period = self._restoration.requirements.halo, self.mosaic.period if self.mosaic else 1
        return z, y * period, x * period

    @property
    def dictionaries(self) -> list[Dictionary | None]:
        """Each channel's dictionary, if its method has one."""
        return Dictionary.recorded(self.record)

    @property
    def background_levels(self) -> list[float | None]:
        """Each channel's automatic background in the image's units, if its method has one."""
        floors = (settings.get("floor") for settings in self.get_method_settings())
        return [
            floor * get_count_scale(model) + model.offset if model and floor is not None else None
            for floor, model in zip(floors, self.noise_models, strict=True)
        ]

    def get_method_settings(self) -> list[dict[str, Any]]:
        """Return the name and settings of each channel's method."""
        return [method.to_dict() for method in self.methods]

    def with_viewing_tiles(self, max_side: int | None, plane_size: int, voxel_budget: int) -> Self:
        """Return this plan with tiles that make one plane fast to compute.

        Parameters
        ----------
        max_side : int or None
            The maximum number of rows and columns of a tile.
        plane_size : int
            The number of pixels of a plane that are displayed at once.
        voxel_budget : int
            The number of voxels, without halos, that displaying a new plane may compute.
        """
        depth, rows, columns = self.layout.get_spatial_shape(self._restoration.chunks)
        if max_side:
            max_side //= self.mosaic.period if self.mosaic else 1
            rows, columns = min(rows, max_side), min(columns, max_side)
        halo, step = self.halo[0], self._restoration.requirements.alignment[0]
        # A tile deeper than its two halos adds more latency for one plane than it saves in scrolling.
        plane_count = min(voxel_budget // plane_size, 2 * halo or depth)
        depth = min(depth, math.ceil(max(plane_count, halo, 1) / step) * step)
        restoration = replace(self._restoration, requested_tile_shape=(depth, rows, columns))
        record = self.record | {
            "settings": self.settings | {"chunks": list(self._merge_lattices(restoration).chunks)}
        }
        token = f"{self.token}-{'-'.join(map(str, restoration.chunks))}"
        return replace(self, _restoration=restoration, record=record, token=token)

    def to_dask(self) -> da.Array:
        """Return the result as a dask array with one task per tile, whatever the input's type."""
        return create_lazy_array(self._source, self.chunks, f"{self.operation}-{self.token}")

    def to_dask_with_std(self) -> tuple[da.Array, da.Array]:
        """Return the result and its error as dask arrays. Computed together, they share one task per tile."""
        name = f"{self.operation}-with-std-{self.token}"
        outputs = create_lazy_array(PairedOutputs(self._source_with_std), (2, *self.chunks), name)
        return outputs[RESULT_INDEX], outputs[STD_INDEX]

    def read_input(self, window: Window) -> FloatArray:
        """Return the input's (depth, rows, columns) block at an image window, with NaN at missing pixels."""
        return self.image.create_dataset(self.layout.depth_axis).read_block(window)

    def compute(
        self, window: Window | None = None, progress: ProgressCallback = ignore_progress
    ) -> Float32Array:
        """Return the result, or a `window` of it (one slice per dimension), in memory."""
        return cast("Float32Array", self._source.compute_outputs(window, progress)[RESULT_INDEX])

    def compute_with_std(
        self, window: Window | None = None, progress: ProgressCallback = ignore_progress
    ) -> tuple[Float32Array, Float32Array]:
        """Return the result of `compute`, and each pixel's expected RMS error in the image's units."""
        result, std = self._source_with_std.compute_outputs(window, progress, with_std=True)
        return result, std

    def compute_preview(self, window: Window, progress: ProgressCallback = ignore_progress) -> Float32Array:
        """Return `window` restored from its own halo alone, without completing the tiles that it touches."""
        outputs = self._source.compute_outputs(window, progress, use_whole_tiles=False)
        return cast("Float32Array", outputs[RESULT_INDEX])

    def compute_preview_std(
        self, window: Window, progress: ProgressCallback = ignore_progress
    ) -> Float32Array:
        """Return the expected RMS error of `compute_preview`, in the image's units."""
        outputs = self._source_with_std.compute_outputs(window, progress, False, with_std=True)
        return cast("Float32Array", outputs[STD_INDEX])

    def compute_residual(
        self,
        window: Window,
        restored: Float32Array,
        read_result: Callable[[Window], Float32Array] | None = None,
    ) -> Float32Array:
        """Return the input minus the result, in sigmas of the noise. Structure in it is lost signal.

        Parameters
        ----------
        window : tuple of slice
            One slice per dimension.
        restored : ndarray
            The result in `window`, in the image's units.
        read_result : callable, optional
            Returns the result in another window, for plans that need the neighbourhood of `window`.
        """
        window = normalise_window(window, self.layout.shape)
        if self.mosaic is None:
            return self._compute_residual(window, restored, read_result or self.compute_preview)
        # The lattices' window may extend a pixel beyond `window`, so `restored` does not suffice.
        lattices = self.get_lattice_source(read_result or self.compute_preview)
        lattice_window = self.mosaic.get_lattice_window(window)
        residual = self._compute_residual(lattice_window, lattices[lattice_window], lattices.__getitem__)
        return cast("Float32Array", self.mosaic.merge_lattices(residual, window))

    def _compute_residual(
        self, window: Window, restored: Float32Array, read_result: Callable[[Window], Float32Array]
    ) -> Float32Array:
        """Return `compute_residual` for a window of the restoration's own layout."""
        layout = self._restoration.layout
        residual = np.zeros(restored.shape, np.float32)
        for image_window in layout.split_by_image(window):
            if model := self.noise_models[layout.get_channel_index(image_window)]:
                slices = get_relative_slices(image_window, window)
                tile = self._restoration.observations.read_tile(image_window, model)
                pixels = layout.get_block_view(restored[slices]).astype(float)
                counts = (pixels - model.offset) / get_count_scale(model)
                counts *= self._restoration.observations.get_flux_fraction(image_window)
                sigma = np.sqrt(np.maximum(tile.compute_variance(counts), _MIN_VARIANCE))
                layout.get_block_view(residual[slices])[...] = (tile.counts - counts) / sigma
        return residual

    def get_result(self, progress: ProgressCallback | None = None) -> ResultT:
        """Return the result as the input's type; it is computed now unless the input is lazy.

        If the input has an uncertainty, as a `CCDData` may, the result has its own.
        """
        if self.image.container and self.image.container.get_variance() is not None:
            return self.get_result_with_std(progress)[0]
        data = self.to_dask() if self.image.is_lazy else self.compute(progress=progress or ignore_progress)
        return cast("ResultT", self.image.wrap_result(data, self.record))

    def get_result_with_std(self, progress: ProgressCallback | None = None) -> tuple[ResultT, ResultT]:
        """Return the result and its error as the input's type, from one computation."""
        if self.image.is_lazy:
            return self._wrap_outputs(*self.to_dask_with_std())
        return self._wrap_outputs(*self.compute_with_std(progress=progress or ignore_progress))

    @contextmanager
    def open_result_with_std(
        self, directory: str | PathLike[str] | None = None
    ) -> Iterator[tuple[ResultT, ResultT]]:
        """Yield the result and its error, both lazy, to be written one after the other.

        Each tile is restored once: the output that is not being read is kept in a temporary directory
        inside `directory`, which needs 4 free bytes per pixel and is removed on exit.
        """
        from tempfile import TemporaryDirectory

        with TemporaryDirectory(prefix=".lowlight-", dir=directory, ignore_cleanup_errors=True) as path:
            result, std = (
                create_lazy_array(
                    CachedOutput(self._source_with_std, index, Path(path)),
                    self.chunks,
                    f"{self.operation}-output-{index}-{self.token}",
                )
                for index in (RESULT_INDEX, STD_INDEX)
            )
            yield self._wrap_outputs(result, std)

    def _wrap_outputs(self, result: PixelArray, std: PixelArray) -> tuple[ResultT, ResultT]:
        std_record = self.record.copy()
        std_record["quantity"] = "std"
        return self.image.wrap_result(result, self.record, std), self.image.wrap_result(std, std_record)


@dataclass(frozen=True, eq=False)
class _CallableSource:
    """An array source of `shape` whose windows `read_window` returns."""

    read_window: Callable[[Window], Float32Array]
    shape: tuple[int, ...]
    dtype = np.dtype(np.float32)

    def __getitem__(self, window: Window) -> Float32Array:
        return self.read_window(window)
