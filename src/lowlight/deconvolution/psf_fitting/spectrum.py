"""The width of a PSF from the power spectrum of an extended scene.

Above the noise, an image's spectrum is |OTF|² times the scene's, which is modelled as A·k^−γ. A blur bends
the spectrum on logarithmic axes and a power law does not, so the trivial PSF does not fit. Any blur of the
scene itself adds to the PSF's, so the fitted width is an upper bound.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import fft, ndimage

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.core.types import Array, BoolArray, Complex64Array, Float32Array, Float64Array
from lowlight.restoration import Tile

type TransferPower = Callable[[Array], Array]
"""|OTF|² as a function of the frequency in radians per pixel."""

_TAPER_FRACTION = 0.15  # of each side of a sample
_MIN_HOLE_SIDE = 5  # in pixels; a narrower hole is inpainted without an edge
# The noise floor is the power above this lateral frequency, in radians per pixel.
_NOISE_FREQUENCY = 2.8
# The spectrum ends where the signal falls below this fraction of the noise, or this many standard errors.
_MIN_SNR, _MIN_SIGNIFICANCE = 0.15, 3.0
# The ratio of the highest to the lowest fitted frequency. Over a wider range few scenes follow a power law.
_FREQUENCY_RANGE = 6
_MIN_BIN_COUNT = 5
# The scatter of the logarithm of a scene's power about its power law, from bin to bin.
_SCENE_SCATTER = 0.08
# γ of photographs, cells and galaxies is 1.7 to 3.4. That of point sources is 0, which costs this much χ².
_TYPICAL_SLOPE, _SLOPE_SIGMA, _POINT_SOURCE_PENALTY, _RISING_SLOPE_SIGMA = 2.5, 0.6, 4.0, 0.2
_SLOPES = np.arange(-3, 8, 0.05)
# The frequencies, relative to the highest, at which point sources may begin to dominate a spectrum.
_KNEE_FREQUENCIES = np.geomspace(0.15, 1.5, 14)
# The axial spectrum is measured between these fractions of the highest lateral frequency with signal. There
# the scene's own spectrum is almost flat across the axial passband.
_AXIAL_BAND = (0.4, 0.75)
# Below this fraction of the model's variance, the noise floor shows that the image was filtered or resampled.
_MIN_WHITE_NOISE_RATIO = 0.6


@dataclass(frozen=True, eq=False)
class SpectrumCurve:
    """The signal's power along one direction, in the bins where it exceeds the noise."""

    frequencies: Float64Array
    """In radians per pixel."""
    log_powers: Float64Array
    weights: Float64Array
    """The inverse variance of `log_powers`."""
    is_axial: bool = False

    def compute_costs(
        self, transfer_power: TransferPower, scales: Float64Array, *, allow_points: bool = False
    ) -> Float64Array:
        """Return χ² of the best scene spectrum, with its prior, for a PSF stretched by each of `scales`.

        With `allow_points`, the scene's spectrum may level off to the constant power of point sources.
        """
        residuals = self._compute_scene_spectra(transfer_power, scales)
        costs = residuals**2 @ self.weights
        if self.is_axial:
            return np.asarray(costs)
        log_frequencies = np.log(self.frequencies / self.frequencies[-1])
        models = -_SLOPES[None, :, None] * log_frequencies
        if allow_points:
            knees = np.log(_KNEE_FREQUENCIES)[:, None, None]
            models = np.concatenate([models, np.logaddexp(-_SLOPES[:, None] * (log_frequencies - knees), 0)])
        models -= (models @ self.weights / self.weights.sum())[..., None]
        priors = ((_SLOPES - _TYPICAL_SLOPE) / _SLOPE_SIGMA) ** 2
        flat_priors = _POINT_SOURCE_PENALTY + (np.minimum(_SLOPES, 0) / _RISING_SLOPE_SIGMA) ** 2
        priors = np.where(_SLOPES < _TYPICAL_SLOPE, np.minimum(priors, flat_priors), priors)
        model_costs = (models**2 @ self.weights + priors)[..., None] - 2 * models @ (
            residuals * self.weights
        ).T
        return np.asarray(costs + model_costs.min(axis=(0, 1)))

    def compute_slope(self, transfer_power: TransferPower) -> float:
        """Return γ of the scene, if the PSF has `transfer_power`."""
        (spectrum,) = self._compute_scene_spectra(transfer_power, np.ones(1))
        return -float(np.polyfit(np.log(self.frequencies), spectrum, 1, w=np.sqrt(self.weights))[0])

    def _compute_scene_spectra(self, transfer_power: TransferPower, scales: Float64Array) -> Float64Array:
        """Return the logarithm of the scene's power, less its mean, for each of `scales`."""
        powers = np.maximum(transfer_power(scales[:, None] * self.frequencies), 1e-30)
        spectra = self.log_powers - np.log(powers)
        return np.asarray(spectra - np.average(spectra, 1, self.weights)[:, None])


class PowerSpectrum:
    """The mean power of tiles of one shape, in bins of axial and lateral frequency."""

    def __init__(self, tiles: Sequence[Tile]):
        self._bins = FrequencyBins(tiles[0].counts.shape)
        self.first_transform = compute_tapered_transform(tiles[0].counts)
        transforms = [self.first_transform, *(compute_tapered_transform(tile.counts) for tile in tiles[1:])]
        self._powers = self._bins.average(
            np.mean([item.real**2 + item.imag**2 for item in transforms], axis=0)
        )
        # The taper correlates adjacent frequencies, which leaves about 2/3 of them independent.
        self._counts = self._bins.counts * len(tiles) * 2 / 3
        is_noise = (self._bins.lateral_frequencies > _NOISE_FREQUENCY) * self._counts
        floor = max(
            float((self._powers * is_noise).sum() / max(is_noise.sum(), 1)), 1e-7 * self._powers.max(), 1e-30
        )
        tile = tiles[0]
        variances = (np.broadcast_to(item.compute_variance(item.counts), item.counts.shape) for item in tiles)
        variance = float(np.mean([np.nanmean(values[:, ::3, ::3]) for values in variances]))
        self.has_white_noise = tile.correlation.is_white and floor > _MIN_WHITE_NOISE_RATIO * variance
        """Whether the noise of one pixel cannot be predicted from its neighbours."""
        self._noise = np.full(self._powers.shape[1], floor)
        if not tile.correlation.is_white:
            autocorrelation = tile.correlation.autocorrelation(12).sum(axis=0)
            shape = np.cos(self._bins.lateral_frequencies[:, None] * np.arange(-12, 13)) @ autocorrelation
            self._noise = np.maximum(self._noise, variance * shape)
        self._snr = self._powers / self._noise - 1

    def get_lateral_curve(self) -> SpectrumCurve | None:
        """Return the spectrum of a plane, or of a volume's projection; None if it has too little signal."""
        frequencies = self._bins.lateral_frequencies
        stop = self._find_signal_end(self._snr[0], self._counts[0], start=3)
        is_used = (np.arange(len(frequencies)) < stop) & (self._counts[0] > 0)
        is_used &= (frequencies > frequencies[stop - 1] / _FREQUENCY_RANGE) & (self._snr[0] > 0)
        if is_used.sum() < _MIN_BIN_COUNT:
            return None
        snr, counts = self._snr[0, is_used], self._counts[0, is_used]
        return SpectrumCurve(
            frequencies[is_used], np.log(snr * self._noise[is_used]), _compute_weights(snr, counts)
        )

    def get_axial_curve(self) -> SpectrumCurve | None:
        """Return the spectrum along Z of a volume's fine lateral detail; None if it has too little signal."""
        band_counts = self._get_band_counts()
        if band_counts is None:
            return None
        counts = band_counts.sum(axis=1)
        snr = (self._snr * band_counts).sum(axis=1) / counts
        stop = self._find_signal_end(snr, counts, start=0)
        if stop < _MIN_BIN_COUNT - 2:
            return None
        weights = _compute_weights(snr[:stop], counts[:stop])
        return SpectrumCurve(self._bins.axial_frequencies[:stop], np.log(snr[:stop]), weights, is_axial=True)

    def get_kernel_powers(self, kernel: Float32Array) -> tuple[TransferPower, TransferPower]:
        """Return the transfer power of a YX or ZYX `kernel` that matches the lateral and the axial curve."""
        block = kernel.reshape(-1, *kernel.shape[-2:])
        size = fft.next_fast_len(max(2 * max(block.shape[1:]), 64))
        bins = FrequencyBins((1, size, size), exclude_axes=False)
        planes = fft.rfft2(block, (size, size))
        lateral = bins.average(np.abs(planes.sum(axis=0, keepdims=True)) ** 2)[0]
        frequencies, axial = np.linspace(0, np.pi, 33), np.ones(33)
        if len(block) > 1 and (band_counts := self._get_band_counts()) is not None:
            band = self._bins.lateral_frequencies[band_counts[0] > 0]
            radii = bins.radii
            lines = planes[:, (radii >= band[0]) & (radii <= band[-1] + 2 * np.pi / size)]
            # The scene's power falls with the lateral frequency.
            line_weights = (
                radii[(radii >= band[0]) & (radii <= band[-1] + 2 * np.pi / size)] ** -_TYPICAL_SLOPE
            )
            transform = np.exp(-1j * frequencies[:, None] * np.arange(len(block))).astype(np.complex64)
            axial = np.abs(transform @ lines) ** 2 @ line_weights
            # The taper along Z spreads each frequency over its neighbours.
            taper = _compute_taper(self._bins.shape[0])
            leakage = (
                np.abs(np.exp(-1j * np.arange(-32, 33)[:, None] * np.pi / 32 * np.arange(len(taper))) @ taper)
                ** 2
            )
            axial = np.convolve(np.pad(axial, (64, 32), "reflect"), leakage, "valid")[32:]
        return _create_interpolator(bins.lateral_frequencies, lateral), _create_interpolator(
            frequencies, axial
        )

    def compute_whitening_filter(self) -> Float32Array:
        """Return the gains for `first_transform` that whiten the signal and remove the noise."""
        snr = np.maximum(self._snr, 0)
        gains = snr / (3 + snr) / np.sqrt(np.maximum(self._powers, self._noise))
        return np.asarray(
            gains.astype(np.float32)[self._bins.axial_indices[:, None, None], self._bins.lateral_indices]
        )

    def _get_band_counts(self) -> Float64Array | None:
        curve = self.get_lateral_curve() if len(self._snr) > 1 else None
        if curve is None:
            return None
        fractions = self._bins.lateral_frequencies / curve.frequencies[-1]
        return np.asarray(self._counts * ((fractions >= _AXIAL_BAND[0]) & (fractions <= _AXIAL_BAND[1])))

    def _find_signal_end(self, snr: Float64Array, counts: Float64Array, start: int) -> int:
        threshold = np.maximum(
            _MIN_SNR if self.has_white_noise else 1, _MIN_SIGNIFICANCE / np.sqrt(counts + 1e-9)
        )
        is_noise = np.append((snr < threshold) & (counts > 0), True)
        is_noise[:start] = False
        return int(is_noise.argmax())


class FrequencyBins:
    """Bins of the ``rfftn`` of a (depth, rows, columns) block, by |axial| frequency and lateral ring."""

    def __init__(self, shape: Sequence[int], exclude_axes: bool = True):
        depth, rows, columns = self.shape = tuple(shape)
        step = max(0.05 if min(rows, columns) < 320 else 0.025, 2 * math.pi / min(rows, columns))
        self.radii = 2 * np.pi * np.hypot(fft.fftfreq(rows)[:, None], fft.rfftfreq(columns))
        self.lateral_indices = np.rint(self.radii / step).astype(np.intp)
        self.axial_indices = np.minimum(np.arange(depth), depth - np.arange(depth))
        self.axial_frequencies = 2 * np.pi * np.arange(depth // 2 + 1) / depth
        self._mask = np.ones(self.radii.shape)
        if exclude_axes:  # stripes and bad columns of a detector have their power there
            self._mask[0] = self._mask[:, 0] = 0
        self._ring_counts = np.bincount(self.lateral_indices.ravel(), self._mask.ravel())
        ring_radii = self._sum_rings(self.radii) / np.maximum(self._ring_counts, 1)
        self.lateral_frequencies = np.where(
            self._ring_counts > 0, ring_radii, step * np.arange(len(ring_radii))
        )
        self.counts = np.bincount(self.axial_indices)[:, None] * self._ring_counts

    def average(self, values: Array) -> Float64Array:
        """Return the mean of `values` in each bin, of shape (axial frequencies, lateral frequencies)."""
        sums = np.zeros(self.counts.shape)
        for index, plane in zip(self.axial_indices, values, strict=True):
            sums[index] += self._sum_rings(plane)
        return np.asarray(sums / np.maximum(self.counts, 1))

    def _sum_rings(self, plane: Array) -> Float64Array:
        return np.bincount(self.lateral_indices.ravel(), (plane * self._mask).ravel()).astype(float)


def compute_tapered_transform(counts: Float32Array) -> Complex64Array:
    """Return the ``rfftn`` of the tapered `counts`, scaled so that white noise has its variance as power."""
    taper = reduce(np.multiply, np.ix_(*map(_compute_taper, counts.shape)))
    values = inpaint_nan(counts)
    if values is not counts:
        taper = taper * _compute_hole_taper(np.isnan(counts).mean(axis=0) > 0.5)
    weights = taper + np.float32(1e-12)
    means = (values * weights).sum(axis=(1, 2), keepdims=True) / weights.sum(axis=(1, 2), keepdims=True)
    norm = math.sqrt(max(float(np.vdot(taper, taper)), 1))
    return np.asarray(fft.rfftn((values - means) * taper) / np.float32(norm))


def _compute_hole_taper(missing_mask: BoolArray) -> Float32Array:
    """Return weights that fall smoothly to 0 at the wide holes of a plane, whose edges would look sharp."""
    holes = ndimage.binary_opening(missing_mask, np.ones((_MIN_HOLE_SIDE,) * 2, bool))
    if not holes.any():
        return np.ones(holes.shape, np.float32)
    distances = ndimage.distance_transform_edt(~holes) / (_TAPER_FRACTION * min(holes.shape))
    return np.asarray(np.sin(np.pi / 2 * np.minimum(distances, 1)) ** 2, np.float32)


def _compute_taper(size: int) -> Float32Array:
    """Return a Tukey window, which is 1 for a `size` of 1."""
    distances = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.5
    return np.asarray(
        np.sin(np.pi / 2 * np.minimum(distances / (_TAPER_FRACTION * size), 1)) ** 2, np.float32
    )


def _compute_weights(snr: Float64Array, counts: Float64Array) -> Float64Array:
    return 1 / ((1 + 1 / snr) ** 2 / counts + _SCENE_SCATTER**2)


def _create_interpolator(frequencies: Float64Array, powers: Float64Array) -> TransferPower:
    # Below this level a kernel's transform shows only its truncation and rounding.
    log_powers = np.log(np.maximum(powers, 1e-12 * powers.max()))
    return lambda values: np.exp(np.interp(values**2, frequencies**2, log_powers))
