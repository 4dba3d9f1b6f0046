"""The order in which the evidence for a PSF is examined, on bounded samples of one channel."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import fft

from lowlight.core.slices import make_window
from lowlight.core.types import Float32Array, Shape3D
from lowlight.deconvolution.psf_fitting.profiles import MoffatProfile, Stretch
from lowlight.deconvolution.psf_fitting.scene import (
    MIN_SCALE,
    crop_trial_kernel,
    estimate_scene_profile,
    refine_scene_width,
)
from lowlight.deconvolution.psf_fitting.sources import (
    check_sources,
    estimate_source_profile,
    is_well_sampled,
    refine_source_stretch,
)
from lowlight.deconvolution.psf_fitting.spectrum import PowerSpectrum
from lowlight.restoration import Tile

# The sample for the test of a PSF, and the sample that is searched for point sources: shape and count.
_PLANE_TEST_SAMPLE, _PLANE_SEARCH_SAMPLE = ((1, 256, 256), 4), ((1, 384, 384), 16)
_VOLUME_TEST_SAMPLE, _VOLUME_SEARCH_SAMPLE = ((48, 128, 128), 2), ((48, 192, 192), 3)
# The test reads at most this fraction of the image, but at least one window, to stay cheap beside the call.
_MAX_TEST_FRACTION = 0.25
_MIN_SIDE = 24
# Stars that a Moffat profile describes have a misfit below 0.05; a defocused or trailed PSF exceeds this.
_MAX_MISFIT = 0.12


@dataclass(frozen=True, eq=False)
class Samples:
    """The samples of one channel, each read when it is first needed."""

    read_tiles: Callable[[Shape3D, int], list[Tile]]
    """Returns up to a number of tiles of about one shape."""
    voxel_count: int
    """That of the whole channel."""
    is_volume: bool
    is_sky: bool
    """Whether the image is astronomical, so that its compact sources are stars."""

    @cached_property
    def test_tiles(self) -> list[Tile]:
        """The tiles for the spectrum; none if the image is too small or has no valid pixel."""
        shape, count = _VOLUME_TEST_SAMPLE if self.is_volume else _PLANE_TEST_SAMPLE
        count = min(max(int(_MAX_TEST_FRACTION * self.voxel_count / math.prod(shape)), 1), count)
        return [_crop_to_fast_shape(tile) for tile in self._read_valid_tiles(shape, count)]

    @cached_property
    def search_tiles(self) -> list[Tile]:
        return self._read_valid_tiles(*(_VOLUME_SEARCH_SAMPLE if self.is_volume else _PLANE_SEARCH_SAMPLE))

    @cached_property
    def spectrum(self) -> PowerSpectrum:
        return PowerSpectrum(self.test_tiles)

    def _read_valid_tiles(self, shape: Shape3D, count: int) -> list[Tile]:
        tiles = self.read_tiles(shape, count)
        return [
            tile
            for tile in tiles
            if min(tile.counts.shape[1:]) >= _MIN_SIDE and np.isfinite(tile.counts).mean() > 0.25
        ]


@dataclass(frozen=True, eq=False)
class Finding:
    """What the data show about a PSF."""

    stretch: Stretch | None = None
    profile: MoffatProfile | None = None
    """The profile that is stretched, if no PSF was given."""
    source_count: int = 0
    """The number of point sources that were fitted; 0 if the evidence is the extended scene."""
    is_misfit: bool = False
    """Whether the best PSF still does not explain the data."""


def estimate_profile(samples: Samples) -> Finding | None:
    """Fit a PSF to the point sources, or else to the extended scene; None if neither determines one."""
    if samples.search_tiles and (estimate := estimate_source_profile(samples.search_tiles, samples.is_sky)):
        assert isinstance(estimate.profile, MoffatProfile)
        return Finding(
            estimate.stretch, estimate.profile, estimate.source_count, estimate.misfit > _MAX_MISFIT
        )
    if samples.test_tiles and (profile := estimate_scene_profile(samples.spectrum, samples.is_volume)):
        return Finding(Stretch.from_scales(1), profile)
    return None


def refine_width(samples: Samples, kernel: Float32Array) -> Finding:
    """Return the stretch of a YX or ZYX `kernel`, if point sources or the scene clearly reject its width."""
    if not samples.test_tiles or kernel.size == 1:
        return Finding()
    trial_kernel = crop_trial_kernel(kernel)
    if is_well_sampled(trial_kernel):
        is_consistent = check_sources(samples.test_tiles, trial_kernel, samples.is_sky)
        if is_consistent:
            return Finding()
        if is_consistent is not None and (
            estimate := refine_source_stretch(samples.search_tiles, trial_kernel, samples.is_sky)
        ):
            is_misfit = estimate.misfit > _MAX_MISFIT and (samples.is_sky or estimate.stretch is not None)
            return Finding(estimate.stretch, None, estimate.source_count, is_misfit)
    stretch = refine_scene_width(samples.test_tiles, samples.spectrum, trial_kernel)
    return Finding(
        stretch, is_misfit=stretch is not None and bool(stretch.coefficients.min() <= math.log(MIN_SCALE))
    )


def _crop_to_fast_shape(tile: Tile) -> Tile:
    """Crop `tile` to lengths with small prime factors, which an FFT transforms several times faster."""
    window = make_window((0, 0, 0), [fft.prev_fast_len(size) for size in tile.counts.shape])
    read_variance = tile.read_variance
    if np.ndim(read_variance):
        read_variance = np.broadcast_to(read_variance, tile.counts.shape)[window]
    return replace(
        tile, counts=np.ascontiguousarray(tile.counts[window]), read_variance=read_variance, background=None
    )
