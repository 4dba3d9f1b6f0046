"""The diffraction integral of an objective: Richards and Wolf (1959), with the phase of Gibson and Lanni.

With θ the angle of a ray in the immersion, θₛ its angle in the sample, and the focus at z for a source at
depth d, the field at radius r consists of

    Eₘ(r, z) = ∫ Aₘ(θ) · Jₘ(k·nᵢ·r·sin θ) · exp(i·k·W) · sin θ dθ
    W = d·nₛ·cos θₛ − z·nᵢ·cos θ + Zernike terms

The scalar model has only A₀ = cos θ. The vectorial model, for randomly oriented dipoles or for circularly
polarised excitation, has the intensity |E₀|² + 2|E₁|² + |E₂|². The Bessel factors do not depend on z, so a
whole volume is one matrix product per order.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lowlight.core.types import Float64Array

type ComplexArray = NDArray[np.complex128]

# Azimuths per quadrant at which an astigmatic PSF is evaluated. With 16, linear interpolation between them
# has an error below 0.5 % of the peak for 0.15 waves RMS.
_AZIMUTH_COUNT = 16


@dataclass(frozen=True)
class Pupil:
    """An objective and a sample. Lengths and wavelengths are in µm."""

    na: float
    immersion_index: float
    sample_index: float
    depth: float
    """The distance of the source from the coverslip."""
    spherical_aberration: float = 0.0
    """The RMS wavefront error of the Zernike polynomial √5·(6ρ⁴ − 6ρ² + 1)."""
    astigmatism: float = 0.0
    """The RMS wavefront error of the Zernike polynomial √6·ρ²·cos 2φ."""
    is_vectorial: bool = True

    @property
    def marginal_ray_cosine(self) -> float:
        """The optical direction cosine, nᵢ·cos θ, of the marginal ray."""
        return math.sqrt(max(self.immersion_index**2 - self.na**2, 1e-12))

    def compute_axial_fwhm(self, wavelength: float) -> float:
        """Return the axial FWHM of the unaberrated focus."""
        return 0.88 * wavelength / (self.immersion_index - self.marginal_ray_cosine)

    def compute_intensity(
        self, wavelength: float, focus_positions: Float64Array, radii: Float64Array
    ) -> Float64Array:
        """Return the intensity, of shape (`focus_positions`, azimuths, `radii`).

        Without astigmatism there is one azimuth. With it they are `compute_azimuths`, from its axis.
        """
        from scipy.special import jv, roots_legendre

        wavenumber, index = 2 * math.pi / wavelength, self.immersion_index
        # The phase is smooth in the ray angle, but not in ρ. One quadrature node per radian is sufficient.
        max_defocus = np.abs(focus_positions).max() + self.depth
        max_path = max_defocus * (index - self.marginal_ray_cosine) + radii[-1] * self.na
        max_path += 10 * (abs(self.spherical_aberration) + self.astigmatism)
        nodes, weights = roots_legendre(64 + int(wavenumber * max_path))
        angles = math.asin(self.na / index) * (nodes + 1) / 2
        sines, cosines = index * np.sin(angles), index * np.cos(angles)
        # Beyond the critical angle the root is imaginary, and the amplitude decays with depth.
        sample_cosines = np.sqrt(self.sample_index**2 - sines**2 + 0j)
        squared_rho = (sines / self.na) ** 2
        path = self.depth * sample_cosines - focus_positions[:, None] * cosines
        path += self.spherical_aberration * math.sqrt(5) * (6 * squared_rho * (squared_rho - 1) + 1)
        pupil = np.exp(1j * wavenumber * path) * (weights * sines)
        amplitudes = self._compute_amplitudes(sines, cosines, sample_cosines)

        # Jacobi-Anger: exp(i·a·cos 2φ) = Σₙ iⁿ·Jₙ(a)·exp(2i·n·φ). Terms beyond |n| = a + 3 are negligible.
        astigmatic_phases = wavenumber * self.astigmatism * math.sqrt(6) * squared_rho
        max_term = math.ceil(astigmatic_phases[-1]) + 3 if self.astigmatism else 0
        terms = np.arange(-max_term, max_term + 1)
        bessels = _compute_bessel_functions(
            len(amplitudes) + 2 * max_term, wavenumber * sines[:, None] * radii
        )
        azimuths = compute_azimuths(_AZIMUTH_COUNT if self.astigmatism else 1)
        harmonics = (-1j) ** terms * np.exp(2j * azimuths[:, None] * terms)
        coefficients = jv(terms[:, None], astigmatic_phases)
        intensity = np.zeros((len(focus_positions), len(azimuths), len(radii)))
        for order, amplitude in enumerate(amplitudes):
            fields = np.empty((len(focus_positions), len(terms), len(radii)), complex)
            for term_index, total_order in enumerate(order + 2 * terms):
                sign = (-1.0) ** min(total_order, 0)  # J₋ₘ = (−1)ᵐ·Jₘ
                weighted = pupil * (sign * amplitude * coefficients[term_index])
                fields[:, term_index].real = weighted.real @ bessels[abs(total_order)]
                fields[:, term_index].imag = weighted.imag @ bessels[abs(total_order)]
            # The orders m and −m are mirror images, and are equal without astigmatism.
            mirrored_harmonics = (-1j) ** terms * np.exp(-2j * azimuths[:, None] * terms)
            matrices = (harmonics, mirrored_harmonics) if order and max_term else (harmonics,)
            for matrix in matrices:
                field = matrix @ fields if max_term else fields
                intensity += (field.real**2 + field.imag**2) / len(matrices)
        return intensity

    def _compute_amplitudes(
        self, sines: Float64Array, cosines: Float64Array, sample_cosines: ComplexArray
    ) -> list[ComplexArray]:
        """Return Aₘ for each order m. The arguments are n·sin θ and n·cos θ of each ray."""
        if not self.is_vectorial:
            return [cosines.astype(np.complex128)]
        # Fresnel's coefficients into the sample. By reciprocity they also hold for the emission.
        ratio = self.sample_index / self.immersion_index
        s_transmission = 2 * cosines / (cosines + sample_cosines)
        p_transmission = 2 * cosines / (ratio * cosines + sample_cosines / ratio)
        radial = p_transmission * sample_cosines / self.sample_index
        axial = math.sqrt(2) * p_transmission * sines / self.sample_index
        return [np.sqrt(cosines) * item for item in (s_transmission + radial, axial, s_transmission - radial)]


def compute_azimuths(count: int) -> Float64Array:
    """Return the midpoints, in radians, of `count` equal sectors of a quadrant."""
    return (np.arange(count) + 0.5) * (math.pi / 2 / count)


def _compute_bessel_functions(order_count: int, arguments: Float64Array) -> list[Float64Array]:
    """Return Jₘ(`arguments`) for m below `order_count`. Recurrences are 20 times faster than ``jv``."""
    from scipy.special import j0, j1

    if order_count == 1:
        return [j0(arguments)]
    arguments = np.maximum(arguments, 1e-12)
    functions = [j0(arguments), j1(arguments)]
    # The upward recurrence is unstable for orders above the argument. There the ratios Jₘ / Jₘ₋₁ are computed
    # downwards, as a continued fraction.
    small_mask = arguments < order_count
    small_arguments, ratio = arguments[small_mask], np.zeros(np.count_nonzero(small_mask))
    ratios = {}
    for order in range(order_count + 16, 1, -1):
        ratios[order] = ratio = small_arguments / (2 * order - small_arguments * ratio)
    for order in range(2, order_count):
        function = 2 * (order - 1) / arguments * functions[-1] - functions[-2]
        downward = functions[-1][small_mask] * ratios[order]
        function[small_mask] = np.where(small_arguments < order, downward, function[small_mask])
        functions.append(function)
    return functions
