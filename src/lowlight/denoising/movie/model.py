"""The long-range model of a segment of a movie: its denoised temporal mean plus low-rank dynamics."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lowlight.backends import Backend
from lowlight.core.progress import ExecutionContext
from lowlight.core.types import Float32Array
from lowlight.denoising.movie import blocks
from lowlight.denoising.movie.low_rank import Factors, StandardisedMovie, fit_low_rank_model
from lowlight.denoising.movie.segment import Segment
from lowlight.denoising.movie.selection import interpolate_weights, select_model_weights
from lowlight.denoising.movie.temporal_mean import TemporalMean, estimate_temporal_mean
from lowlight.restoration import Method, Tile

# Frames per bin in the selection of the model, where the patch filters also average along time.
_MOVIE_BIN_LENGTH = 4
# In photoelectrons²: added to a shot noise variance, so that one photon in a dark pixel is no outlier.
DARK_VARIANCE = 0.05


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's values at the voxels of a tile, on the device."""

    counts: Float32Array
    weight: Float32Array
    """From 0, where the short-range denoiser is better alone, to 1."""
    error_variance: Float32Array | None


@dataclass(frozen=True, eq=False)
class _PlaneModel:
    """The model of one plane through time, on the device. Images are cells of one frame."""

    mean: Float32Array
    sigma: Float32Array
    """The unit of `dynamics`, in counts."""
    dynamics: Factors
    weights: Float32Array
    mean_variance: Float32Array | None
    dynamics_variance: Factors | None

    def iterate_arrays(self) -> Iterator[Float32Array]:
        for value in vars(self).values():
            if isinstance(value, Factors):
                yield from (value.footprints, value.traces)
            elif value is not None:
                yield value


@dataclass(frozen=True, eq=False)
class SegmentModel:
    """The model of each plane of a `Segment`."""

    planes: list[_PlaneModel]
    plane_shape: tuple[int, ...]
    bin_length: int
    backend: Backend

    @property
    def byte_count(self) -> int:
        return sum(array.nbytes for plane in self.planes for array in plane.iterate_arrays())

    def predict_frames(self, frames: slice) -> Prediction:
        """Evaluate the model at the segment's `frames`: several of a 2-D movie, or one of a 3-D movie."""
        backend, xp = self.backend, self.backend.array_namespace
        counts, weights, variances = [], [], []
        for plane in self.planes:
            cells = plane.mean + plane.sigma * plane.dynamics.synthesise_cells(frames, backend)
            counts.append(blocks.merge_cells(cells, self.plane_shape, backend))
            weights.append(
                interpolate_weights(plane.weights, frames, self.bin_length, self.plane_shape, backend)
            )
            if plane.mean_variance is not None and plane.dynamics_variance is not None:
                cells = plane.dynamics_variance.synthesise_cells(frames, backend)
                cells = plane.mean_variance + plane.sigma * plane.sigma * cells
                variances.append(blocks.merge_cells(cells, self.plane_shape, backend))
        return Prediction(xp.concat(counts), xp.concat(weights), xp.concat(variances) if variances else None)


def fit_segment_model(
    segment: Segment, core: slice, denoiser: Method, context: ExecutionContext, with_std: bool
) -> SegmentModel:
    """Fit the long-range model.

    Parameters
    ----------
    segment : Segment
    core : slice
        The time points of `segment` whose result the model is for.
    denoiser : Method
        Denoises the sum over time, as a plane or a volume.
    context : ExecutionContext
    with_std : bool
        Whether predictions include their error variance.
    """
    mean = estimate_temporal_mean(segment, core, denoiser, context.with_progress_range(0, 0.3), with_std)
    bin_length, depth = _MOVIE_BIN_LENGTH if segment.tile.is_movie else 1, len(mean.raw)
    planes = []
    for z in range(depth):
        context.report_progress(0.3 + 0.7 * z / depth)
        planes.append(_fit_plane(segment, z, mean, bin_length))
    return SegmentModel(planes, mean.raw.shape[1:], bin_length, segment.backend)


def compute_noise_variance(
    tile: Tile, mean: Float32Array, read_variance: Float32Array | float, backend: Backend
) -> Float32Array:
    """Return the positive noise variance at the expected counts `mean`, of its shape, on the device."""
    xp = backend.array_namespace
    variance: Float32Array = (
        xp.clip(mean + read_variance, min=0) + DARK_VARIANCE
        if tile.has_shot_noise
        else xp.zeros_like(mean) + read_variance + 1e-12
    )
    return variance


def _fit_plane(segment: Segment, z: int, temporal_mean: TemporalMean, bin_length: int) -> _PlaneModel:
    """Fit the dynamics of plane `z`, and select where its model is used."""
    tile, backend = segment.tile, segment.backend
    xp = backend.array_namespace

    def load_cells(frames: Float32Array) -> Float32Array:
        return blocks.split_into_cells(backend.from_numpy(frames), backend)

    read_variance = segment.read_variance[:, min(z, segment.read_variance.shape[1] - 1)]
    read_variance = np.broadcast_to(read_variance, (len(read_variance), *temporal_mean.raw.shape[1:]))
    inside = load_cells(np.ones_like(temporal_mean.raw[:1]))  # 0 in the padding of incomplete cells
    raw_mean, mean = load_cells(temporal_mean.raw[z, None]), load_cells(temporal_mean.denoised[z, None])
    mean_read_variance = load_cells(read_variance.mean(axis=0, keepdims=True))
    variance = compute_noise_variance(tile, mean, mean_read_variance, backend)
    sigma = xp.sqrt(variance)
    cells = blocks.split_into_cells(segment.counts[:, z], backend) - raw_mean
    cells /= sigma
    cells[xp.isnan(cells)] = 0
    variance_excess = None
    if len(read_variance) > 1:
        deviation = load_cells(np.ascontiguousarray(read_variance)) - mean_read_variance
        variance_excess = xp.mean(deviation / variance, axis=-1)[:, :, None]
    slope = float(tile.has_shot_noise) / sigma
    dynamics, dynamics_variance = fit_low_rank_model(
        StandardisedMovie(
            cells, mean / sigma, slope, variance_excess, tile.correlation, tile.strength, backend
        ),
        backend.from_numpy(temporal_mean.frame_weights),
    )

    pixel_count = xp.clip(xp.sum(inside, axis=-1, keepdims=True), min=1)

    def average_pixels(values: Float32Array) -> Float32Array:
        average: Float32Array = (values @ inside.mT) / pixel_count
        return average

    binned = raw_mean + sigma * blocks.bin_frames(cells, bin_length)
    del cells
    residual = binned - mean - sigma * dynamics.bin_frames(bin_length).synthesise_cells(slice(None), backend)
    level = average_pixels(binned)
    noise_variance = compute_noise_variance(tile, level, average_pixels(mean_read_variance), backend)
    if variance_excess is not None:
        noise_variance *= xp.clip(1 + blocks.bin_frames(variance_excess.mT, bin_length), min=1e-3)
    error_cells = dynamics_variance.bin_frames(bin_length).synthesise_cells(slice(None), backend)
    weights = select_model_weights(
        (binned - level) * inside,
        residual * inside,
        noise_variance * (tile.strength**2 / bin_length),
        (error_cells @ (variance * inside).mT) / pixel_count,
        tile.correlation,
        backend,
    )
    if temporal_mean.error_variance is None:
        return _PlaneModel(mean, sigma, dynamics, weights, None, None)
    mean_variance = load_cells(temporal_mean.error_variance[z, None])
    return _PlaneModel(mean, sigma, dynamics, weights, mean_variance, dynamics_variance)
