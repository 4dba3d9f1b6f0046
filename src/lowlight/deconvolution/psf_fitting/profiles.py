"""Continuous PSF profiles, and the stretch that adapts one to an image."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import product
from typing import Any, Protocol, Self

import numpy as np
from scipy import ndimage

from lowlight.core.types import Array, Float32Array, Float64Array
from lowlight.optics.preprocessing import resample_psf
from lowlight.optics.profiles import compute_centre_offsets, normalise_psf
from lowlight.optics.psf_field import PSFField, measure_kernel_fwhm

FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))
# A Moffat kernel extends this many FWHMs, plus this many per unit of 1/β, which holds 99.5 % of the flux.
_CORE_EXTENT, _WING_EXTENT = 1.5, 8.0
_MAX_VOLUME_EXTENT = 2.5  # in FWHMs; the wings of a volume cost more than they correct
# Adjacent nodes of a field differ by at most this fraction in width, so that their mean is within 1 % of
# the kernel between them.
_MAX_NODE_STEP = 0.1
_MAX_NODE_COUNT = 9


class ShapeIndex(IntEnum):
    """The entries of a shape vector. The first four are a stretch."""

    WIDTH = 0
    """The logarithm of the lateral scale."""
    ELONGATION = 1
    """The logarithm of the extra scale along X, and of the inverse scale along Y."""
    DIAGONAL_ELONGATION = 2
    """The same along the diagonals."""
    AXIAL_WIDTH = 3
    """The logarithm of the scale along Z."""
    SOURCE_VARIANCE = 4
    """The lateral variance of the source itself, in squared pixels."""
    AXIAL_SOURCE_VARIANCE = 5
    WING_WEIGHT = 6
    """1/β of a Moffat profile."""


STRETCH_SIZE = ShapeIndex.AXIAL_WIDTH + 1


class Profile(Protocol):
    """A PSF that can be evaluated between pixels."""

    @property
    def fwhm(self) -> tuple[float, ...]:
        """The FWHM along each axis, YX or ZYX, in pixels."""

    def evaluate(self, offsets: Sequence[Array], wing_weight: float) -> Array:
        """Return the intensity, with a peak of about 1, at `offsets` from the centre (one array per axis)."""

    def create_kernel(self, stretch: Float64Array, max_scales: Sequence[float]) -> Float32Array:
        """Return the normalised kernel for `stretch`, in a shape that holds `max_scales` per axis."""


@dataclass(frozen=True)
class MoffatProfile:
    """(1 + r²/α²)^−β with β = 1 / `wing_weight`, which is a Gaussian for a `wing_weight` of 0."""

    fwhm: tuple[float, ...]
    wing_weight: float = 0.0

    def evaluate(self, offsets: Sequence[Array], wing_weight: float) -> Array:
        squared_radii = sum((2 * axis / width) ** 2 for axis, width in zip(offsets, self.fwhm, strict=True))
        weight = max(wing_weight, 1e-6)
        return np.asarray(np.exp(-np.log1p((2**weight - 1) * squared_radii) / weight))

    def create_kernel(self, stretch: Float64Array, max_scales: Sequence[float]) -> Float32Array:
        extent = _CORE_EXTENT + _WING_EXTENT * self.wing_weight
        extent = min(extent, _MAX_VOLUME_EXTENT) if len(self.fwhm) == 3 else extent
        shape = [
            2 * math.ceil(extent * w * scale) + 1 for w, scale in zip(self.fwhm, max_scales, strict=True)
        ]
        offsets = apply_inverse_stretch(compute_centre_offsets(shape), stretch)
        return normalise_psf(self.evaluate(offsets, self.wing_weight))

    def compute_transfer_power(self, frequencies: Array, axis: int = -1) -> Array:
        """Return |OTF|² at `frequencies` in radians per pixel along `axis`, for a plane or a Gaussian."""
        from scipy.special import gamma, kv

        if not self.wing_weight:
            return np.asarray(np.exp(-((frequencies * self.fwhm[axis] / FWHM_PER_SIGMA) ** 2)))
        order = 1 / self.wing_weight - 1
        argument = np.maximum(frequencies * self.fwhm[axis] / 2 / math.sqrt(2**self.wing_weight - 1), 1e-6)
        return np.asarray((2 * (argument / 2) ** order * kv(order, argument) / gamma(order)) ** 2)


@dataclass(frozen=True, eq=False)
class KernelProfile:
    """The cubic spline through a YX or ZYX `kernel`."""

    kernel: Float32Array

    @cached_property
    def fwhm(self) -> tuple[float, ...]:
        return tuple(measure_kernel_fwhm(self.kernel).tolist())

    @cached_property
    def _coefficients(self) -> Float64Array:
        return np.asarray(ndimage.spline_filter(np.pad(self.kernel / self.kernel.max(), 2), mode="mirror"))

    def evaluate(self, offsets: Sequence[Array], wing_weight: float) -> Array:
        pairs = zip(offsets, self._coefficients.shape, strict=True)
        coordinates = np.broadcast_arrays(*(axis + size // 2 for axis, size in pairs))
        return np.asarray(ndimage.map_coordinates(self._coefficients, coordinates, prefilter=False))

    def create_kernel(self, stretch: Float64Array, max_scales: Sequence[float]) -> Float32Array:
        sizes = zip(self.kernel.shape, max_scales, strict=True)
        shape = [2 * math.ceil(size // 2 * scale) + 1 for size, scale in sizes]
        if self.kernel.ndim == 2:
            offsets = apply_inverse_stretch(compute_centre_offsets(shape), stretch)
            return normalise_psf(np.maximum(self.evaluate(offsets, 0), 0))
        # A volume may have 10⁷ voxels, so it is stretched one axis at a time, with no diagonal elongation.
        factors, centre = 1 / compute_axis_scales(stretch), np.array(self.kernel.shape) // 2
        resampled = resample_psf(self.kernel.astype(float), factors.tolist(), centre.tolist())
        return normalise_psf(resize_about_centre(resampled, shape))


def resize_about_centre(kernel: Array, shape: Sequence[int]) -> Array:
    """Crop `kernel`, or pad it with zeros, to `shape`. Index ``size // 2`` stays the centre."""
    result = np.zeros(shape, kernel.dtype)
    common_shape = np.minimum(kernel.shape, shape)
    source, target = (
        tuple(
            slice(n // 2 - size // 2, n // 2 - size // 2 + size)
            for n, size in zip(sizes, common_shape, strict=True)
        )
        for sizes in (kernel.shape, shape)
    )
    result[target] = kernel[source]
    return result


def crop_kernel(kernel: Array, max_shape: Sequence[int]) -> Float32Array:
    """Return the central part of `kernel`, of at most the last entries of `max_shape`, with unit sum."""
    shape = np.minimum(kernel.shape, max_shape[-kernel.ndim :])
    return normalise_psf(resize_about_centre(kernel, shape.tolist()))


def compute_axis_scales(stretch: Float64Array) -> Float64Array:
    """Return the scale of `stretch` along Z, Y and X."""
    width, elongation, _, axial_width = stretch[:STRETCH_SIZE]
    return np.exp([axial_width, width - elongation, width + elongation])


def apply_inverse_stretch(offsets: Sequence[Array], stretch: Array) -> list[Array]:
    """Map `offsets` in the image to offsets in the profile. Each row of `stretch` broadcasts to them."""
    width, elongation, diagonal, axial_width = stretch[:STRETCH_SIZE]
    magnitude = np.hypot(elongation, diagonal) + 1e-12
    scale = np.exp(-width)
    even, odd = scale * np.cosh(magnitude), scale * np.sinh(magnitude) / magnitude
    *z, y, x = offsets
    return [
        *(axis * np.exp(-axial_width) for axis in z),
        (even + odd * elongation) * y - odd * diagonal * x,
        (even - odd * elongation) * x - odd * diagonal * y,
    ]


def compute_polynomial_terms(positions: Float64Array, bounds: Float64Array, term_count: int) -> Float64Array:
    """Return the first `term_count` of 1, y, x, y², yx, x² for each row of `positions` (y, x in pixels).

    y and x run from −1 to 1 across `bounds`, whose rows are the minimum and the maximum position.
    """
    y, x = (2 * (positions - bounds[0]) / np.maximum(bounds[1] - bounds[0], 1) - 1).T
    return np.stack([np.ones_like(y), y, x, y * y, y * x, x * x][:term_count], axis=1)


@dataclass(frozen=True, eq=False)
class Stretch:
    """A stretch that is a polynomial of the lateral position."""

    coefficients: Float64Array
    """One row per term of `compute_polynomial_terms`, and one column per stretch entry of `ShapeIndex`."""
    bounds: Float64Array | None = None
    """The minimum and maximum (y, x) of the sources that were fitted; None for a constant stretch."""

    @classmethod
    def from_scales(cls, lateral_scale: float, axial_scale: float = 1.0) -> Self:
        return cls(np.log([[lateral_scale, 1, 1, axial_scale]]))

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """Return the stretch that `to_dict` recorded."""
        coefficients = np.array(settings["coefficients"], float)
        bounds = np.array(settings["bounds"], float) if len(coefficients) > 1 else None
        if (
            coefficients.shape not in [(count, STRETCH_SIZE) for count in (1, 3, 6)]
            or not (np.abs(coefficients).sum(axis=0) < 3).all()
            or (bounds is not None and (bounds.shape != (2, 2) or not np.isfinite(bounds).all()))
        ):
            raise ValueError(f"stretch has invalid coefficients or bounds: {dict(settings)}")
        return cls(coefficients, bounds)

    def to_dict(self) -> dict[str, Any]:
        settings = {"coefficients": self.coefficients.round(5).tolist()}
        return settings if self.bounds is None else settings | {"bounds": self.bounds.round(1).tolist()}

    def create_psf(self, profile: Profile) -> Float32Array | PSFField:
        """Return the stretched `profile`: a YX or ZYX kernel, or a field if the stretch varies."""
        ndim = len(profile.fwhm)
        if self.bounds is None:
            return profile.create_kernel(self.coefficients[0], _compute_max_scales(self.coefficients)[-ndim:])
        fine_grid = self._evaluate_on_grid(
            [np.linspace(start, stop, _MAX_NODE_COUNT) for start, stop in self.bounds.T]
        )
        nodes = []
        for axis, (start, stop) in enumerate(self.bounds.T):
            path_length = np.abs(np.diff(fine_grid, axis=axis)).sum(axis=(axis, 2)).max()
            count = min(math.ceil(path_length / _MAX_NODE_STEP) + 1, _MAX_NODE_COUNT)
            nodes.append(np.linspace(start, stop, count if stop > start else 1))
        stretches = self._evaluate_on_grid(nodes).reshape(-1, STRETCH_SIZE)
        max_scales = _compute_max_scales(stretches)[-ndim:]
        kernels = np.array([profile.create_kernel(stretch, max_scales) for stretch in stretches])
        positions = [np.zeros(1), *nodes][-ndim:]
        return PSFField(kernels.reshape(*map(len, positions), *kernels.shape[1:]), positions)

    def _evaluate_on_grid(self, nodes: Sequence[Float64Array]) -> Float64Array:
        assert self.bounds is not None
        terms = compute_polynomial_terms(np.array(list(product(*nodes))), self.bounds, len(self.coefficients))
        return (terms @ self.coefficients).reshape(*map(len, nodes), STRETCH_SIZE)


def _compute_max_scales(stretches: Float64Array) -> list[float]:
    return list(np.max([compute_axis_scales(stretch) for stretch in stretches], axis=0).tolist())
