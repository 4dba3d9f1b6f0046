"""A list of point sources, and its two images: the input of the blur, and what the result shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowlight.backends import Backend
from lowlight.core.types import BoolArray, Float32Array, Float64Array
from lowlight.operators.peaks import Indices

RADIUS = 3
"""A source is drawn within this many spacings of its peak."""
_OFFSETS = np.arange(-RADIUS, RADIUS + 1)
# Maps the moments 0 to 6 of a profile to the taps that have them.
_TAPS_PER_MOMENT = np.linalg.inv(np.vander(_OFFSETS, increasing=True)).astype(np.float32)
# A PSF of this sigma, in spacings, still smooths the gaps between the taps.
_SIGMA_PER_SPACING = 1.8
POINT_VARIANCE = 0.45
"""In square pixels: the narrowest Gaussian that is round on the pixel grid. Results draw a point so wide."""


@dataclass(frozen=True)
class Catalogue:
    """Sources that are Gaussian along each axis. Arrays belong to `backend`, with one row per source."""

    backend: Backend
    is_volume: bool
    spacings: Sequence[int]
    """The unit of length along (Z, Y, X), in pixels; see `select_spacings`."""
    peaks: Indices
    """The voxel at which each source is anchored."""
    fluxes: Float32Array
    shifts: Float32Array
    """From the peak, in `spacings` along (Z, Y, X)."""
    variances: Float32Array
    """In squared `spacings`. A negative one means that the source is narrower than the PSF."""

    @classmethod
    def from_peaks(cls, backend: Backend, psf: Float32Array, peaks: Indices) -> Catalogue:
        """Return a source of zero flux at each of `peaks`, to be blurred by the host `psf`."""
        zeros = backend.from_numpy(np.zeros((len(peaks[0]), 3), np.float32))
        return cls(backend, len(psf) > 1, select_spacings(psf), peaks, zeros[:, 0], zeros, zeros)

    @classmethod
    def from_parts(cls, parts: Sequence[Catalogue]) -> Catalogue:
        """Concatenate catalogues."""
        backend, concatenate = parts[0].backend, parts[0].backend.array_namespace.concat
        peaks = tuple(map(concatenate, zip(*(part.peaks for part in parts), strict=True)))
        columns = zip(*((part.fluxes, part.shifts, part.variances) for part in parts), strict=True)
        return cls(backend, parts[0].is_volume, parts[0].spacings, peaks, *map(concatenate, columns))

    def __len__(self) -> int:
        return len(self.fluxes)

    def select_sources(self, mask: BoolArray) -> Catalogue:
        peaks = tuple(index[mask] for index in self.peaks)
        return replace(
            self,
            peaks=peaks,
            fluxes=self.fluxes[mask],
            shifts=self.shifts[mask],
            variances=self.variances[mask],
        )

    def render_signed(self, shape: tuple[int, ...], origin: tuple[int, ...]) -> Float32Array:
        """Return the image whose blur is the sources' light, on a grid where the tile starts at `origin`.

        Its taps have a Gaussian's moments up to the sixth, also for a variance of 0 or less. They are signed.
        """
        xp = self.backend.array_namespace
        moments = [xp.ones_like(self.shifts), self.shifts]
        for order in range(1, 2 * RADIUS):
            moments.append(self.shifts * moments[-1] + order * self.variances * moments[-2])
        return self._render_profiles(
            xp.stack(moments, axis=-1) @ self.backend.from_numpy(_TAPS_PER_MOMENT),
            self.spacings,
            shape,
            origin,
        )

    def render_positive(self, shape: tuple[int, ...], variance_errors: Float32Array) -> Float32Array:
        """Return the sources as the result shows them, in a tile of `shape`.

        A source is wider than a point only as far as that exceeds `variance_errors`, the standard errors.
        """
        xp = self.backend.array_namespace
        spacings = self.backend.from_numpy(np.array(self.spacings, np.float32))
        excess = xp.clip(self.variances * spacings**2 - POINT_VARIANCE, 0, None)
        variances = (
            POINT_VARIANCE + excess**3 / (excess**2 + variance_errors**2 + 1e-12) + 0.3 * variance_errors
        )
        radius = RADIUS * max(self.spacings)
        distances = (
            xp.arange(-radius, radius + 1, device=spacings.device) - (self.shifts * spacings)[..., None]
        )
        profiles = xp.asarray(xp.exp(-0.5 * distances**2 / variances[..., None]), dtype=xp.float32)
        return self._render_profiles(
            profiles / xp.sum(profiles, axis=-1, keepdims=True), (1, 1, 1), shape, (0, 0, 0)
        )

    def _render_profiles(
        self, profiles: Float32Array, spacings: Sequence[int], shape: tuple[int, ...], origin: tuple[int, ...]
    ) -> Float32Array:
        """Sum the outer products of `profiles`, shape (sources, 3, taps), within `shape`."""
        xp, radius = self.backend.array_namespace, profiles.shape[-1] // 2
        values, flat_indices = self.fluxes[:, None], xp.zeros_like(self.peaks[0][:, None])
        for axis, size in enumerate(shape):
            indices = self.peaks[axis][:, None] + origin[axis]
            if axis or self.is_volume:
                offsets = spacings[axis] * xp.arange(-radius, radius + 1, device=profiles.device)
                taps = profiles[:, axis] * ((indices + offsets >= 0) & (indices + offsets < size))
                indices = xp.clip(indices + offsets, 0, size - 1)
                values = (values[:, :, None] * taps[:, None]).reshape(len(self), -1)
            flat_indices = (flat_indices[:, :, None] * size + indices[:, None]).reshape(len(self), -1)
        # Summing over the distinct voxels only is faster than a histogram of the whole grid.
        voxels, inverse = xp.unique_inverse(flat_indices.reshape(-1))
        image: Float32Array = xp.zeros(math.prod(shape), dtype=xp.float32, device=profiles.device)
        image[voxels] = xp.asarray(xp.bincount(inverse, values.reshape(-1)), dtype=xp.float32)
        return image.reshape(shape)


def select_spacings(psf: Float32Array) -> list[int]:
    """Return the distance between a source's taps along each axis, in pixels.

    It grows with the PSF's width, so that the taps can absorb the same relative error of any PSF.
    """
    return [
        min(max(round(math.sqrt(variance) / _SIGMA_PER_SPACING), 1), 4)
        for variance in measure_core_variances(psf)
    ]


def measure_core_variances(psf: Float32Array) -> Float64Array:
    """Return, per axis, the variance of the Gaussian with the area and height of the profile at the peak.

    It is 0 along Z for a `psf` of one plane.
    """
    z, y, x = np.unravel_index(psf.argmax(), psf.shape)
    areas = [profile.sum() / psf.max() for profile in (psf[:, y, x], psf[z, :, x], psf[z, y, :])]
    return np.asarray(np.square(areas) / (2 * np.pi) * [len(psf) > 1, 1, 1], float)
