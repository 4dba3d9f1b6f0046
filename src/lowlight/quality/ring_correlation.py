"""Lateral resolution by Fourier ring correlation (FRC), validated on held-out photons.

The FRC of two restored halves also counts whatever the method's prior puts into both. So each restored half
is also correlated with the other raw half, whose noise no prior can predict. If r and s are the correlations
of a restored and of a raw half with the scene, that held-out correlation is r·s and the FRC of the raw halves
is s², which gives r²: the FRC that two restorations would have if they shared nothing but the scene.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.core.types import Float32Array, Float64Array

FRC_THRESHOLD = 1 / 7
"""The customary threshold for halves: the whole exposure then has a correlation of 0.5 with the scene."""
MIN_SIDE = 24
"""A smaller plane has too few rings, in pixels."""
# A ring is at least this many Fourier samples wide, which exceeds the main lobe of the taper.
_MIN_RING_WIDTH, _MAX_RING_COUNT = 2, 24
_TAPER_FRACTION = 0.25
# A held-out correlation counts from this many standard errors, and from the correlation of the halves that a
# 6 % error of the noise variance causes.
_MIN_SIGNIFICANCE, _MIN_HELD_OUT_CORRELATION = 2.5, 0.03

type _Spectrum = NDArray[np.complex64]


@dataclass(frozen=True)
class RingCorrelation:
    """The FRC of an input and of its restoration; each tuple has one value per ring."""

    frequencies: tuple[float, ...]
    """In cycles per pixel."""
    before: tuple[float, ...]
    after: tuple[float, ...]
    """The part of `unvalidated` that the held-out photons confirm."""
    unvalidated: tuple[float, ...]
    """The FRC of the two restored halves."""


def compute_ring_correlation(
    raw_halves: Sequence[Float32Array],
    restored_halves: Sequence[Float32Array],
    predicted_halves: Sequence[Float32Array],
    variance: Float32Array,
) -> RingCorrelation:
    """Compute the FRC before and after a restoration, summed over planes.

    Parameters
    ----------
    raw_halves, restored_halves, predicted_halves : pair of ndarray, shape (planes, rows, columns)
        The two half exposures, their restorations, and those blurred by the PSF if there is one.
        Missing pixels are NaN. Rows and columns number at least `MIN_SIDE`.
    variance : ndarray, shape (planes, rows, columns)
        The noise variance up to a factor, 0 at missing pixels.
    """
    rings = _Rings(*variance.shape[1:])
    raw, restored, predicted = (
        [inpaint_nan(half) for half in halves] for halves in (raw_halves, restored_halves, predicted_halves)
    )
    raw_spectra, restored_spectra, predicted_spectra = (
        [rings.compute_spectrum(half) for half in halves] for halves in (raw, restored, predicted)
    )
    raw_frc, restored_frc = rings.correlate(*raw_spectra), rings.correlate(*restored_spectra)
    held_out = np.mean(list(map(rings.correlate, predicted_spectra, raw_spectra[::-1], strict=True)), axis=0)

    def validate_frc(frc: Float64Array, held_out: Float64Array, half: Float32Array) -> tuple[float, ...]:
        # Only the noise of the held-out half, a fraction 1 − s² of its power, gives a chance correlation.
        standard_error = rings.compute_standard_error(half, variance) * np.sqrt(np.clip(1 - raw_frc, 0, 1))
        min_correlation = np.maximum(_MIN_SIGNIFICANCE * standard_error, _MIN_HELD_OUT_CORRELATION)
        # Where s² is too small to measure, r² reaches the threshold only if r·s is significant.
        confirmed = np.maximum(held_out, 0) ** 2 / np.maximum(raw_frc, min_correlation**2 / FRC_THRESHOLD)
        return tuple(np.minimum(frc, confirmed).tolist())

    return RingCorrelation(
        tuple(rings.frequencies.tolist()),
        validate_frc(raw_frc, raw_frc, raw[0]),
        validate_frc(restored_frc, held_out, predicted[0]),
        tuple(restored_frc.tolist()),
    )


def find_resolution(frequencies: Sequence[float], frc: Sequence[float]) -> float | None:
    """Return the period in pixels at which `frc` falls below `FRC_THRESHOLD` for two consecutive rings.

    It is 2, the sampling limit, if the curve never falls, and None if it starts below the threshold.
    """
    is_below = np.array(frc) < FRC_THRESHOLD
    indices = np.flatnonzero(is_below & np.append(is_below[1:], True))
    if not indices.size:
        return 2.0
    if not (index := int(indices[0])):
        return None
    # Interpolated between square roots, because the curves fall about exponentially.
    lower, upper = np.sqrt(np.maximum([frc[index], frc[index - 1]], 0))
    return 1 / float(
        np.interp(FRC_THRESHOLD**0.5, [lower, upper], [frequencies[index], frequencies[index - 1]])
    )


class _Rings:
    """The rings of equal width, up to the Nyquist frequency, in the spectrum of a plane."""

    def __init__(self, row_count: int, column_count: int):
        self._count = min(min(row_count, column_count) // (2 * _MIN_RING_WIDTH), _MAX_RING_COUNT)
        radii = np.hypot(fft.fftfreq(row_count)[:, None], fft.rfftfreq(column_count))
        self._indices = np.minimum(2 * self._count * radii, self._count).astype(int).ravel()
        self._taper = np.outer(_compute_taper(row_count), _compute_taper(column_count)).astype(np.float32)
        self.frequencies = (np.arange(self._count) + 0.5) / (2 * self._count)

    def compute_spectrum(self, planes: Float32Array) -> _Spectrum:
        """Return the spectrum of each plane's Laplacian, whose flatter spectrum leaks less between rings."""
        return np.asarray(fft.rfft2(compute_laplacian(planes) * self._taper), np.complex64)

    def correlate(self, first: _Spectrum, second: _Spectrum) -> Float64Array:
        """Return the correlation coefficient of two spectra in each ring; 0 where one has no power."""
        cross, first_power, second_power = (
            self._sum_rings((a * b.conj()).real.sum(axis=0, dtype=float))
            for a, b in ((first, second), (first, first), (second, second))
        )
        norm = np.sqrt(first_power * second_power)
        return np.asarray(cross / np.where(norm > 0, norm, np.inf))

    def compute_standard_error(self, planes: Float32Array, variance: Float32Array) -> Float64Array:
        """Return the standard deviation of each ring's correlation between `planes` and noise of `variance`.

        It is higher if the detail of `planes` lies where the noise is strong, as that of bright spots does.
        """
        detail, noise = (
            (compute_laplacian(planes) * self._taper).astype(float) ** 2,
            variance * self._taper**2,
        )
        scale = detail.mean() * noise.mean()
        concentration = max((detail * noise).mean() / scale, 1) if scale > 0 else 1
        real_value_counts = 2 * len(planes) * self._sum_rings(np.ones(self._indices.size))
        return np.asarray(np.sqrt(concentration / real_value_counts))

    def _sum_rings(self, values: Float64Array) -> Float64Array:
        return np.asarray(np.bincount(self._indices, values.ravel(), self._count)[: self._count], float)


def compute_laplacian(planes: Float32Array) -> Float32Array:
    """Return the five-point Laplacian of each of `planes`."""
    padded = np.pad(planes, [(0, 0), (1, 1), (1, 1)], "edge")
    return np.diff(padded[:, 1:-1], 2, axis=2) + np.diff(padded[:, :, 1:-1], 2, axis=1)


def _compute_taper(size: int) -> Float64Array:
    """Return a Tukey window."""
    edge_distances = np.minimum(np.arange(size), np.arange(size)[::-1]) / size
    return np.asarray(np.sin(np.pi * np.minimum(edge_distances / _TAPER_FRACTION, 0.5)) ** 2)
