"""The restorations that a quality report needs: of a bounded sample, and of two halves of its photons."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import numpy as np

from lowlight.api.plan import Plan
from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.core.progress import ExecutionContext, ProgressCallback
from lowlight.core.slices import expand_window, get_relative_slices, get_window_shape
from lowlight.core.types import Array, Float32Array, IntArray, Window
from lowlight.deconvolution.base import Deconvolver
from lowlight.deconvolution.flux_restoration import FluxPreservingDeconvolver
from lowlight.noise.model import NoiseModel
from lowlight.operators.convolution import convolve_symmetric
from lowlight.optics.preprocessing import compute_support_radii
from lowlight.quality.photon_split import add_noise, create_half_tile, draw_split_noise
from lowlight.restoration import Method, Tile
from lowlight.tiling.engine import Restoration
from lowlight.tiling.layout import Layout
from lowlight.tiling.observations import Observations, get_count_scale
from lowlight.tiling.sampling import select_sample_windows

type ResultReader = Callable[[Window], Array]
"""Returns a window of a computed result, in the image's units."""

# The shape of a window for each depth axis. Smaller images get more windows, up to about the same total size,
# at which the FRC of an outer ring has a standard error of 0.01.
_WINDOW_SHAPES = {"": (1, 256, 256), "Z": (32, 128, 128), "T": (16, 112, 112)}
_SAMPLE_VOXEL_COUNT, _MAX_WINDOW_COUNT = 200_000, 16
# A prediction is used where the restored window holds all of the PSF but this fraction of its flux.
_PSF_TAIL_FRACTION = 0.02
# The step of the finite difference, in sigmas of the noise. It adds only 4 % to the noise's variance.
_PERTURBATION = 0.2


@dataclass(frozen=True, eq=False)
class Estimate:
    """A restored sample, and the input that it predicts: itself, or its blur by the PSF."""

    scene: Float32Array
    prediction: Float32Array


@dataclass(frozen=True, eq=False)
class RestoredSample:
    """Windows of one channel, concatenated to (planes, rows, columns), in counts of the whole exposure."""

    counts: Float32Array
    """NaN at missing and saturated pixels."""
    noise: Float32Array
    """The halves, scaled to the whole exposure, are ``counts + noise`` and ``counts - noise``."""
    variance: Float32Array
    result: Estimate
    reference: Estimate
    """The posterior mean: the result of `auto` at strength 1."""
    reference_std: Float32Array
    halves: tuple[Estimate, Estimate]
    window_count: int
    response: Float32Array
    """The derivative of the result's prediction in the direction of `noise`."""


@dataclass(frozen=True, eq=False)
class _PerturbedObservations(Observations):
    """Observations with a multiple of the split's noise. With a `noise_factor` of ±1 a tile is one half."""

    noise_factor: float = 1

    def read_tile(self, window: Window, model: NoiseModel) -> Tile:
        tile = super().read_tile(window, model)
        noise = draw_split_noise(tile, _compute_pixel_indices(self.dataset.layout, window))
        perturb_tile = create_half_tile if abs(self.noise_factor) == 1 else add_noise
        return perturb_tile(tile, np.float32(self.noise_factor) * noise)


class SampleRestorer:
    """Restores the sample of each channel of a plan; for a colour mosaic, of each lattice."""

    def __init__(self, plan: Plan, read_result: ResultReader | None):
        self._plan, self._read_result = plan, read_result
        self.restoration = restoration = plan.restoration
        self._reference = plan.reference_restoration
        half_restoration = replace(restoration, methods=list(map(_halve_background, restoration.methods)))
        self._halves = [_perturb_restoration(half_restoration, sign) for sign in (1, -1)]
        self._perturbed = _perturb_restoration(restoration, _PERTURBATION)

    def get_deconvolver(self, channel_index: int) -> Deconvolver | None:
        """Return the channel's method if it has a PSF."""
        method = self._plan.methods[channel_index]
        return method if isinstance(method, Deconvolver) else None

    def restore_sample(
        self, channel_index: int, model: NoiseModel, context: ExecutionContext
    ) -> RestoredSample:
        """Return the restored sample of a channel whose noise is `model`."""
        dataset, layout = self.restoration.observations.dataset, self.restoration.layout
        shape = _WINDOW_SHAPES[layout.depth_axis]
        window_size = math.prod(map(min, shape, layout.image_shape, strict=True))
        count = min(max(_SAMPLE_VOXEL_COUNT // window_size, 1), _MAX_WINDOW_COUNT)
        windows = select_sample_windows(dataset, channel_index, shape, count)
        blocks = [
            self._restore_window(
                window, model, context.with_progress_range(index / len(windows), (index + 1) / len(windows))
            )
            for index, window in enumerate(windows)
        ]
        counts, noise, variance, std, response, *pairs = (
            np.concatenate(parts) for parts in zip(*blocks, strict=True)
        )
        result, reference, first, second = map(Estimate, pairs[::2], pairs[1::2], strict=True)
        return RestoredSample(
            counts, noise, variance, result, reference, std, (first, second), len(windows), response
        )

    def _restore_window(
        self, window: Window, model: NoiseModel, context: ExecutionContext
    ) -> list[Float32Array]:
        """Return the counts, noise, variance, std and response, then each scene with its prediction."""
        restoration, layout = self.restoration, self.restoration.layout
        deconvolver = self.get_deconvolver(layout.get_channel_index(window))
        window, inner_slices = _add_blur_margin(layout, window, deconvolver)
        tile = restoration.observations.read_tile(window, model)
        scale = get_count_scale(model) / restoration.observations.get_flux_fraction(window)

        def convert_to_counts(pixels: Array, offset: float = model.offset) -> Float32Array:
            return np.asarray((layout.get_block_view(pixels).astype(float) - offset) / scale, np.float32)

        def get_progress(stage_index: int) -> ProgressCallback:
            return context.with_progress_range(stage_index / 5, (stage_index + 1) / 5).report_progress

        reference, std = self._reference.compute_outputs(window, get_progress(0), False, with_std=True)
        if self._read_result:
            result = self._read_restored_window(self._read_result, window)
        elif self._reference is restoration:
            result = reference
        else:
            result = restoration.compute_outputs(window, get_progress(1), False)[0]
        scenes = [convert_to_counts(result), convert_to_counts(reference)] + [
            2 * convert_to_counts(half.compute_outputs(window, get_progress(2 + index), False)[0])
            for index, half in enumerate(self._halves)
        ]
        pairs = [array for scene in scenes for array in (scene, _predict_counts(scene, deconvolver, tile))]
        if deconvolver:  # the halves give a lower bound, which saves one deconvolution
            response = (pairs[5] - pairs[7]) / 2
        else:
            perturbed = convert_to_counts(self._perturbed.compute_outputs(window, get_progress(4), False)[0])
            response = (perturbed - scenes[0]) / np.float32(_PERTURBATION)
        valid_mask = (tile.counts < tile.saturation) & np.isfinite(scenes).all(axis=0)
        arrays = [
            np.where(valid_mask, tile.counts, np.nan),
            draw_split_noise(tile, _compute_pixel_indices(layout, window)),
            np.where(valid_mask, tile.compute_variance(pairs[3]), 0),
            convert_to_counts(std, 0),
            response,
            *pairs,
        ]
        return [array[inner_slices].astype(np.float32) for array in arrays]

    def _read_restored_window(self, read_result: ResultReader, window: Window) -> Array:
        """Return the computed result at a window of the restoration's layout."""
        if self._plan.mosaic is None:
            return np.asarray(read_result(window))
        return self._plan.get_lattice_source(read_result)[window]


def _perturb_restoration(restoration: Restoration, noise_factor: float) -> Restoration:
    values = {item.name: getattr(restoration.observations, item.name) for item in fields(Observations)}
    return replace(restoration, observations=_PerturbedObservations(**values, noise_factor=noise_factor))


def _add_blur_margin(
    layout: Layout, window: Window, deconvolver: Deconvolver | None
) -> tuple[Window, Window]:
    """Return the window to restore for the sample `window`, and the spatial slices in it that are measured.

    The blur of a restored window is wrong at its borders, the image's included. A short axis keeps half of
    its length. The shapes do not depend on the position of `window`.
    """
    radii = compute_support_radii(deconvolver.psf, _PSF_TAIL_FRACTION) if deconvolver else (0, 0, 0)
    outer_slices, margins = [], []
    for part, radius, size in zip(layout.get_spatial_slices(window), radii, layout.image_shape, strict=True):
        margin = min(radius, (part.stop - part.start) // 4)
        length = min(part.stop - part.start + margin, size)
        start = min(max(part.start - margin // 2, 0), size - length)
        outer_slices.append(slice(start, start + length))
        margins.append(-margin)
    outer = tuple(outer_slices)
    return layout.replace_spatial_slices(window, outer), get_relative_slices(
        expand_window(outer, margins), outer
    )


def _predict_counts(scene: Float32Array, deconvolver: Deconvolver | None, tile: Tile) -> Float32Array:
    if deconvolver is None or np.isnan(scene).all():
        return scene
    if deconvolver.psf_field:
        return deconvolver.psf_field.apply_blur(inpaint_nan(scene), tile.origin)
    return convolve_symmetric(inpaint_nan(scene), deconvolver.psf)


def _compute_pixel_indices(layout: Layout, window: Window) -> IntArray:
    """Return the flat index of each pixel of an image window, as a (depth, rows, columns) block."""
    indices = np.zeros(get_window_shape(window), np.int64)
    for dim, coordinates in enumerate(np.ix_(*(np.arange(part.start, part.stop) for part in window))):
        indices += coordinates * math.prod(layout.shape[dim + 1 :])
    return layout.get_block_view(indices)


def _halve_background(method: Method) -> Method:
    """Return `method` for half of the photons: its tuned background level is in counts."""
    if isinstance(method, FluxPreservingDeconvolver):
        return replace(method, method=_halve_background(method.method))  # type: ignore[arg-type]
    if isinstance(method, Deconvolver) and method.floor is not None:
        return replace(method, floor=method.floor / 2)
    return method
