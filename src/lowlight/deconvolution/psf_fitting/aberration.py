"""Aberrations of a microscope, from the asymmetry that they give a volume.

An unaberrated PSF is point-symmetric, so its transfer function is real. Spherical aberration and astigmatism
add a phase, which no symmetric blur of the scene can imitate. Removing that phase leaves the energy of the
image unchanged and concentrates its bright features, so it raises their skewness. The derivative of the
skewness detects an aberration at the cost of three FFTs; held-out pixels then determine its amount.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from scipy import fft

from lowlight.core.types import Complex64Array, Float32Array, Float64Array
from lowlight.deconvolution.psf_fitting.held_out import HeldOutTest
from lowlight.deconvolution.psf_fitting.profiles import crop_kernel
from lowlight.deconvolution.psf_fitting.scene import MAX_TRIAL_VOLUME_SHAPE
from lowlight.deconvolution.psf_fitting.spectrum import PowerSpectrum
from lowlight.operators.convolution import compute_transfer_function
from lowlight.optics.psf_field import measure_kernel_fwhm
from lowlight.restoration import Tile

UNIT_WAVEFRONT_ERROR = 0.1
"""In wavelengths, RMS."""

_PROBE_KERNEL_SHAPE = (17, 25, 25)
_PROBE_AMOUNT = 0.5
_MIN_PLANE_COUNT = 12
# The phase is used where the transfer function exceeds this fraction of its maximum along the axial
# frequency, and above this lateral frequency in cycles per pixel. Elsewhere it shows the kernel's truncation.
_MIN_TRANSFER_FRACTION, _MIN_FREQUENCY = 0.3, 0.05
# A less skewed volume has no compact features whose asymmetry could be measured.
_MIN_SKEWNESS = 0.25
# The relative gain of skewness per unit of aberration. Simulated cells with an exact PSF reach 0.02.
_MIN_ASYMMETRY = 0.03
_AMOUNTS = (0.7, 1.4, 2.2, 3.2, 4.5, 6.0)
# With 25 iterations the fitted depth is a quarter too small, since a narrower PSF converges sooner.
_CHECKPOINTS = (30, 50)
_MIN_ERROR_GAIN = 100.0


class AberrationModel(Protocol):
    """A PSF with adjustable spherical aberration and two astigmatisms, in units of `UNIT_WAVEFRONT_ERROR`."""

    @property
    def astigmatic_shift(self) -> float:
        """The distance in planes from the focus to a line focus, for one unit of astigmatism."""

    def create_trial_kernel(self, amounts: Float64Array, shape: Sequence[int]) -> Float32Array:
        """Return the ZYX kernel of `shape` with the three `amounts` added."""


def measure_asymmetries(
    spectrum: PowerSpectrum, shape: Sequence[int], kernel: Float32Array, model: AberrationModel
) -> Float64Array:
    """Return the relative gain of skewness per unit of each aberration, for the first tile of `spectrum`."""
    probe_shape = np.minimum(_PROBE_KERNEL_SHAPE, kernel.shape).tolist()

    def compute_otf(volume: Float32Array) -> Complex64Array:
        return compute_transfer_function(crop_kernel(crop_kernel(volume, probe_shape), shape), tuple(shape))

    otf = compute_otf(kernel)
    magnitudes = np.abs(otf)
    is_used = magnitudes > _MIN_TRANSFER_FRACTION * magnitudes.max(axis=0)
    lateral_frequencies = fft.rfftfreq(shape[2]) + 1j * fft.fftfreq(shape[1])[:, None]
    is_used &= np.abs(lateral_frequencies) > _MIN_FREQUENCY
    inverse_phase = np.conj(otf) / np.maximum(magnitudes, 1e-12)
    transform = spectrum.first_transform * spectrum.compute_whitening_filter() * inverse_phase * is_used
    image = fft.irfftn(transform, shape)
    squares = image * image
    if np.mean(squares * image) <= _MIN_SKEWNESS * np.mean(squares) ** 1.5:
        return np.zeros(3)
    # By Parseval's theorem, Σu³ is the sum of these products, and a phase −φ changes it by 3·Σφ·Im.
    products = (transform * np.conj(fft.rfftn(squares)))[is_used]
    gains = 3 * products.imag / products.real.sum()

    def measure_gain(unit: Float64Array) -> float:
        probe_otf = compute_otf(model.create_trial_kernel(_PROBE_AMOUNT * unit, probe_shape))
        return float(np.angle((probe_otf * inverse_phase)[is_used]) @ gains / _PROBE_AMOUNT)

    # An astigmatic kernel is slow to compute, so its phase is first approximated by a shift of the focus
    # that depends on the lateral direction.
    directions = np.exp(2j * np.angle(lateral_frequencies))
    phases = (2 * np.pi * model.astigmatic_shift * fft.fftfreq(shape[0])[:, None, None] * directions)[is_used]
    may_be_astigmatic = abs(phases @ gains) > _MIN_ASYMMETRY
    return np.array([measure_gain(unit) if unit[0] or may_be_astigmatic else 0 for unit in np.eye(3)])


def fit_aberrations(
    tiles: Sequence[Tile], spectrum: PowerSpectrum, kernel: Float32Array, model: AberrationModel
) -> tuple[Float64Array, float] | None:
    """Return the aberrations that `kernel` lacks and the Z at which they apply; None without evidence."""
    shape, create_kernel = tiles[0].counts.shape, model.create_trial_kernel
    if shape[0] < _MIN_PLANE_COUNT or not spectrum.has_white_noise:
        return None
    asymmetries = measure_asymmetries(spectrum, shape, kernel, model)
    directions = [asymmetries * (1, 0, 0), asymmetries * (0, 1, 1)]
    directions = [item / norm for item in directions if (norm := np.linalg.norm(item)) > _MIN_ASYMMETRY]
    if not directions:
        return None
    amounts = np.zeros(3)
    kernel = create_kernel(amounts, MAX_TRIAL_VOLUME_SHAPE)
    test = HeldOutTest(tiles, measure_kernel_fwhm(kernel)[-1])
    error = test.compute_error(kernel, _CHECKPOINTS)
    for direction in directions:

        def compute_error(
            amount: float, start: Float64Array = amounts, direction: Float64Array = direction
        ) -> float:
            return test.compute_error(
                create_kernel(start + amount * direction, MAX_TRIAL_VOLUME_SHAPE), _CHECKPOINTS
            )

        amount, trial_error = _search_amount(compute_error, error)
        # Any wider PSF predicts a smooth scene better, so the opposite aberration must be clearly worse.
        if (
            trial_error < error - _MIN_ERROR_GAIN
            and trial_error < compute_error(-amount) - 2 * _MIN_ERROR_GAIN
        ):
            amounts, error = amounts + amount * direction, trial_error
    return (amounts, test.centre_plane) if amounts.any() else None


def _search_amount(compute_error: Callable[[float], float], initial_error: float) -> tuple[float, float]:
    """Increase the amount until the error rises; return the minimum of the parabola, and the lowest error."""
    amounts, errors = [0.0], [initial_error]
    for amount in _AMOUNTS:
        amounts.append(amount)
        errors.append(compute_error(amount))
        if errors[-1] > errors[-2]:
            if len(errors) < 3:
                return 0.0, initial_error
            curvature, slope, _ = np.polyfit(amounts[-3:], errors[-3:], 2)
            return float(-slope / (2 * curvature)), errors[-2]
    return amounts[-1], errors[-1]
