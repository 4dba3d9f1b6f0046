"""The PSF of each kind of fluorescence microscope, composed from the intensity of `diffraction.Pupil`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lowlight.core.types import Float64Array
from lowlight.optics.diffraction import Pupil, compute_azimuths
from lowlight.optics.profiles import compute_centre_offsets, compute_sample_radii, rasterise_polar_profiles

WIDEFIELD_AXIAL_EXTENT = 32
"""The default half-depth, in axial FWHMs, of a PSF without optical sectioning. Every plane has the same flux,
so the PSF must span the stack: at 10, the haze that it omits leaves a ring round a nucleus."""
SECTIONED_AXIAL_EXTENT = 4
"""The default half-depth, in axial FWHMs, of a confocal or two-photon PSF."""
# Default half-width, in Airy radii. An Airy pattern has 98 % of its flux within 8.
_WIDEFIELD_LATERAL_EXTENT, _SECTIONED_LATERAL_EXTENT = 8, 4
# Limit on tan θ of the defocus cone. The steeper rays of an oil objective contribute little intensity.
_MAX_CONE_SLOPE = 1.5
# 34 MB in float32.
_MAX_DEFAULT_SHAPE = (129, 257, 257)
# The crosstalk between the pinholes of a spinning disk is smooth, and is computed at every 4th radius.
_CROSSTALK_RADIUS_STRIDE = 4


@dataclass(frozen=True)
class Microscope:
    """An objective, a sample and a voxel size. Lengths and wavelengths are in µm.

    Each PSF is unnormalised, and is YX or ZYX of the given `shape`.
    """

    na: float
    immersion_index: float
    sample_index: float
    depth: float
    """The distance of the source from the coverslip."""
    pixel_size: float
    z_step: float | None
    """If None, a PSF is the plane of best focus."""
    spherical_aberration: float = 0.0
    """The RMS wavefront error."""
    defocus: float = 0.0
    """The distance along Z of the central plane from the plane of best focus."""
    astigmatism: tuple[float, float] = (0.0, 0.0)
    """The RMS wavefront errors of the terms in cos 2φ and sin 2φ, with φ measured from X towards Y."""
    is_vectorial: bool = True

    @cached_property
    def pupil(self) -> Pupil:
        return Pupil(
            self.na, self.immersion_index, self.sample_index, self.depth, self.spherical_aberration,
            math.hypot(*self.astigmatism), self.is_vectorial,
        )  # fmt: skip

    def compute_airy_radius(self, wavelength: float) -> float:
        """Return the radius of the first dark ring, in pixels."""
        return 0.61 * wavelength / self.na / self.pixel_size

    def compute_widefield_psf(self, emission: float, shape: Sequence[int]) -> Float64Array:
        """Return the intensity at the wavelength `emission`."""
        return self._compute_intensity_power(emission, 1, shape)

    def compute_two_photon_psf(self, excitation: float, shape: Sequence[int]) -> Float64Array:
        """Return the squared intensity of the laser; a non-descanned detector collects all emission."""
        return self._compute_intensity_power(excitation, 2, shape)

    def compute_light_sheet_psf(
        self, emission: float, thickness: float, shape: Sequence[int]
    ) -> Float64Array:
        """Return the widefield PSF times a Gaussian sheet in the central plane, of FWHM `thickness`."""
        psf = self.compute_widefield_psf(emission, shape)
        if self.z_step is not None:
            psf *= 0.5 ** ((2 * self.z_step * compute_centre_offsets(shape)[0] / thickness) ** 2)
        return psf

    def compute_confocal_psf(
        self, emission: float, excitation: float, pinhole: float, shape: Sequence[int]
    ) -> Float64Array:
        """Return the excitation times the emission that passes a pinhole of diameter `pinhole` Airy units."""
        return self._compute_pinhole_psf(emission, excitation, pinhole, None, shape)

    def compute_spinning_disk_psf(
        self, emission: float, excitation: float, pinhole: float, spacing: float, shape: Sequence[int]
    ) -> Float64Array:
        """Return the confocal PSF plus the emission that passes other pinholes, `spacing` diameters apart."""
        return self._compute_pinhole_psf(emission, excitation, pinhole, spacing, shape)

    def compute_default_shape(
        self, wavelength: float, *, is_sectioned: bool = False, max_half_depth: float = math.inf
    ) -> tuple[int, ...]:
        """Return the odd shape, YX or ZYX in pixels, that contains a PSF.

        If `is_sectioned`, defocused planes are dark. Otherwise the shape contains the defocus cone, up to
        `max_half_depth` µm from the focus.
        """
        lateral_extent = _SECTIONED_LATERAL_EXTENT if is_sectioned else _WIDEFIELD_LATERAL_EXTENT
        radius, half_depth = lateral_extent * self.compute_airy_radius(wavelength), abs(self.defocus)
        if self.z_step is not None:
            axial_extent = SECTIONED_AXIAL_EXTENT if is_sectioned else WIDEFIELD_AXIAL_EXTENT
            extent = axial_extent * self.pupil.compute_axial_fwhm(wavelength) + self._focal_spread / 2
            half_depth += min(extent, max_half_depth, self.z_step * (_MAX_DEFAULT_SHAPE[0] // 2))
        if not is_sectioned:
            radius = max(radius, self.compute_cone_radius(half_depth))
        half_sizes = [radius, radius] if self.z_step is None else [half_depth / self.z_step, radius, radius]
        limits = zip(half_sizes, _MAX_DEFAULT_SHAPE[-len(half_sizes) :], strict=True)
        return tuple(min(2 * math.ceil(half_size) + 1, max_size) for half_size, max_size in limits)

    def compute_cone_radius(self, defocus: float) -> float:
        """Return the radius, in pixels, of the light of a source that is `defocus` µm from the focus."""
        return defocus * min(self.na / self.pupil.marginal_ray_cosine, _MAX_CONE_SLOPE) / self.pixel_size

    @property
    def _focal_spread(self) -> float:
        """The distance between the paraxial focus and that of the steep rays."""
        zernike_spread = (
            24 * math.sqrt(5) * abs(self.spherical_aberration) * self.immersion_index / self.na**2
        )
        return self.depth * abs(self.immersion_index / self.sample_index - 1) + zernike_spread

    def _compute_focus_positions(self, shape: Sequence[int], wavelength: float) -> Float64Array:
        """Return z of each plane. The central one is the brightest, so `depth` does not shift a result."""
        best_focus = self.depth * self.immersion_index / self.sample_index
        if spread := self._focal_spread:
            pupil, fwhm = replace(self.pupil, astigmatism=0.0), self.pupil.compute_axial_fwhm(wavelength)
            for search_radius, step in ((4 * spread + fwhm, fwhm / 4), (fwhm / 4, fwhm / 100)):
                candidates = best_focus + np.arange(-search_radius, search_radius, step)
                best_focus = candidates[pupil.compute_intensity(wavelength, candidates, np.zeros(1)).argmax()]
        return (
            best_focus + self.defocus + (self.z_step or 0.0) * compute_centre_offsets(shape[:-2] or (1,))[0]
        )

    def _compute_intensity_power(self, wavelength: float, power: int, shape: Sequence[int]) -> Float64Array:
        airy_radius = self.compute_airy_radius(wavelength)
        radii = compute_sample_radii(shape, airy_radius) * self.pixel_size
        intensity = self.pupil.compute_intensity(
            wavelength, self._compute_focus_positions(shape, wavelength), radii
        )
        return self._rasterise_profiles(intensity**power, airy_radius, shape)

    def _compute_pinhole_psf(
        self, emission: float, excitation: float, pinhole: float, spacing: float | None, shape: Sequence[int]
    ) -> Float64Array:
        airy_radius = self.compute_airy_radius(min(emission, excitation))
        pinhole_radius = pinhole * self.compute_airy_radius(emission)
        pinhole_distance = 2 * pinhole_radius * (spacing or 0)
        focus_positions = self._compute_focus_positions(shape, excitation)
        radii = compute_sample_radii(shape, airy_radius, pinhole_radius + 1.5 * pinhole_distance)
        intensity = self.pupil.compute_intensity(emission, focus_positions, radii * self.pixel_size)
        radius_count = len(compute_sample_radii(shape, airy_radius))
        if spacing or pinhole_radius > 4 * radii[1]:
            detection = _integrate_over_disc(intensity, radii, pinhole_radius)[..., :radius_count]
        else:  # a smaller pinhole is treated as a point
            detection = intensity[..., :radius_count]
        if spacing:
            detection += _compute_crosstalk(intensity, radii, pinhole_radius, pinhole_distance)[
                ..., :radius_count
            ]
        illumination = self.pupil.compute_intensity(
            excitation, focus_positions, radii[:radius_count] * self.pixel_size
        )
        return self._rasterise_profiles(illumination * detection, airy_radius, shape)

    def _rasterise_profiles(
        self, profiles: Float64Array, airy_radius: float, shape: Sequence[int]
    ) -> Float64Array:
        orientation = math.atan2(self.astigmatism[1], self.astigmatism[0]) / 2
        return rasterise_polar_profiles(profiles, airy_radius, shape, orientation).reshape(shape)


def _integrate_over_disc(profiles: Float64Array, radii: Float64Array, disc_radius: float) -> Float64Array:
    """Convolve `profiles`, of shape (planes, azimuths, `radii`), with a disc.

    The result for a harmonic cos 2nφ is the integral of that harmonic over each circle's arc in the disc.
    """
    from scipy.sparse import coo_array

    # Only circles within `disc_radius` of the disc's centre intersect it.
    reach = math.ceil(disc_radius / radii[1]) + 1
    outputs, inputs = np.nonzero(
        np.tri(len(radii), k=reach, dtype=bool) ^ np.tri(len(radii), k=-reach, dtype=bool)
    )
    circle_radii, disc_offsets = radii[inputs], radii[outputs]
    numerators = circle_radii**2 + disc_offsets**2 - disc_radius**2
    half_angles = np.arccos(np.clip(numerators / np.maximum(2 * circle_radii * disc_offsets, 1e-18), -1, 1))
    arc_lengths = circle_radii * half_angles
    # The arcs of each disc sum to its exact area.
    arc_lengths *= math.pi * disc_radius**2 / np.maximum(np.bincount(outputs, arc_lengths), 1e-18)[outputs]
    orders = 2 * np.arange(profiles.shape[1])
    basis = np.cos(compute_azimuths(len(orders))[:, None] * orders)
    harmonics = np.linalg.inv(basis) @ profiles
    for index, order in enumerate(orders):
        weights = arc_lengths * np.sinc(order * half_angles / math.pi)
        harmonics[:, index] = (coo_array((weights, (outputs, inputs))) @ harmonics[:, index].T).T
    return np.asarray(np.maximum(basis @ harmonics, 0))


def _compute_crosstalk(
    intensity: Float64Array, radii: Float64Array, pinhole_radius: float, pinhole_distance: float
) -> Float64Array:
    """Return the flux through the other pinholes of a hexagonal array, averaged over the disk's rotation.

    The six nearest pinholes form an annulus. Beyond their cells the transmission is the fill factor.
    """
    stride = _CROSSTALK_RADIUS_STRIDE
    profiles, coarse_radii = intensity.mean(axis=1, keepdims=True)[..., ::stride], radii[::stride]
    cell_area = math.sqrt(3) / 2 * pinhole_distance**2
    inner_flux, outer_flux, cell_flux = (
        _integrate_over_disc(profiles, coarse_radii, radius)
        for radius in (
            pinhole_distance - pinhole_radius,
            pinhole_distance + pinhole_radius,
            math.sqrt(7 * cell_area / math.pi),
        )
    )
    # Every plane has the same flux, and the plane in focus loses the least beyond `radii`.
    total_flux = 2 * math.pi * radii[1] * (intensity.mean(axis=1) @ radii).max()
    crosstalk = 1.5 * pinhole_radius / pinhole_distance * np.maximum(outer_flux - inner_flux, 0)
    crosstalk += math.pi * pinhole_radius**2 / cell_area * np.maximum(total_flux - cell_flux, 0)
    return np.array([[np.interp(radii, coarse_radii, plane[0])] for plane in crosstalk])
