"""The criteria for hot pixels, cold pixels and cosmic rays, from the noise and the sharpness of the optics.

`lowlight.kernels.spikes` defines the neighbour ratio, which measures sharpness.
"""

from dataclasses import dataclass, replace

import numpy as np

from lowlight.artifacts.noise_floor import NoiseFloor
from lowlight.core.types import Array, BoolArray, Float64Array, FloatArray
lazy from lowlight.kernels.spike_background import SpikeCriteria
lazy from lowlight.kernels.spikes import label_spikes, measure_peaks

# Noise exceeds the first in 1 pixel of 10¹²; the second applies once a sample has shown many spikes.
_STRICT_SIGMAS, _SENSITIVE_SIGMAS = 7.0, 4.5
_MIN_POPULATION_COUNT, _MIN_POPULATION_DENSITY = 8, 1e-4
# An electron-multiplied photon exceeds this multiple of the median amplitude once in 250,000.
_MAX_PHOTON_AMPLITUDES = 18
# The ratio of a point source 1.15 pixels wide at half maximum; assumed where the image shows no peak.
_DEFAULT_SOURCE_RATIO = 0.25
# The capacitive coupling between pixels is below this.
_MIN_SPIKE_RATIO = 0.04
# Upper limits for a ratio that is learned, and one from a PSF, which keep a source 1.3 or 1.6 pixels wide.
_MAX_LEARNED_RATIO, _MAX_PSF_RATIO = 0.5, 0.6
# A peak below this ratio is about 1 pixel wide; if it is not round, it is detail that resembles a spike.
_MAX_SHARP_RATIO = 0.2
# A photograph has unblurred edges of this many sigmas, in this many rows and columns of such a sample.
_MIN_EDGE_SIGMAS, _MIN_EDGE_COUNT, _EDGE_SAMPLE_SIZE = 12, 10, 2**17
# A plateau this many sigmas bright is saturation. The radius in pixels covers its rim and a track's growth.
_MIN_PLATEAU_SIGMAS, _PLATEAU_RADIUS = 20, 10
_MIN_PEAK_COUNT, _MAX_PEAK_COUNT = 3, 4096


@dataclass(frozen=True)
class SpikeSettings:
    """What a sample shows about the spikes of a channel."""

    source_ratio: float
    """The smallest neighbour ratio of light."""
    spike_ratio: float
    """The largest neighbour ratio of a compact spike."""
    track_ratio: float
    """The largest neighbour ratio of a track."""
    density: float = 0.0
    """The fraction of pixels that are spikes if these are frequent, which lowers the threshold; else 0."""
    min_amplitude: float = 0.0
    """The amplitude of the scene's peaks, in the image's units, if they are as sharp as spikes; else 0."""
    max_length: float = 1e3
    """The length in pixels of the longest spike; 2 in a photograph, whose thin lines resemble tracks."""


def estimate_spike_settings(
    planes: FloatArray, noise: NoiseFloor, psf: Array | None = None, is_complete: bool = False
) -> SpikeSettings:
    """Learn the limit on sharpness and the frequency of spikes from a sample.

    Parameters
    ----------
    planes : ndarray
        Contiguous, of shape (planes, rows, columns), with NaN at missing pixels.
    noise : NoiseFloor
    psf : ndarray, optional
        Shape (depth, rows, columns), at any scale. It sets the limit, unless the image's peaks are sharper.
    is_complete : bool
        Whether `planes` are the whole channel, so that no settings are needed if they have no spike.
    """
    settings = SpikeSettings(_DEFAULT_SOURCE_RATIO, _MIN_SPIKE_RATIO, 0.8 * _DEFAULT_SOURCE_RATIO)
    ratios, _, is_round = _measure_resolved_peaks(planes, noise, settings)
    ratios = np.sort(ratios[is_round])
    has_peaks = len(ratios) >= _MIN_PEAK_COUNT
    if psf is not None:
        ratio = min(_compute_psf_ratio(psf), ratios[len(ratios) // 4] if has_peaks else 1)
        # The square is the ratio of a Gaussian PSF that is 30 % narrower.
        ratio = float(min(max(ratio**2, min(0.8 * ratio, _DEFAULT_SOURCE_RATIO)), _MAX_PSF_RATIO))
        settings = SpikeSettings(ratio, max(1.2 * ratio - 0.36, 0.16 * ratio), 0.7 * ratio)
    elif has_peaks:
        ratio = float(np.clip(0.85 * ratios[len(ratios) // 10], 0.1, _MAX_LEARNED_RATIO))
        settings = SpikeSettings(ratio, max(0.8 * ratio - 0.24, 0.02), max(0.8 * ratio - 0.16, 0.0))
    labels = find_spikes(planes, noise, settings)
    if labels is None and is_complete:
        return settings

    scene = planes if labels is None else np.where(labels, np.nan, planes)
    ratios, amplitudes, is_round = _measure_resolved_peaks(scene, noise, settings)
    is_photograph = all(
        _count_edge_positions(scene.swapaxes(dim, 2), noise) >= _MIN_EDGE_COUNT for dim in (1, 2)
    )
    if is_photograph:
        settings = replace(settings, max_length=2.0)
        labels = find_spikes(planes, noise, settings)
    count = 0 if labels is None else int(np.count_nonzero(labels))
    sharp_count = np.count_nonzero((ratios < _MAX_SHARP_RATIO) & ~is_round) * (psf is None)
    if count >= sharp_count and (density := compute_spike_density(count, planes.size)):
        return replace(settings, density=density)
    # Rare spikes in a sharp scene are its own finest detail, unless they are brighter than the rest.
    if is_photograph:
        low, high = np.nanquantile(scene[:, ::3, ::3], (0.01, 0.999))
        return replace(
            settings, min_amplitude=float(high) - max(float(low), 2 * noise.base_level - float(high))
        )
    if sharp_count >= max(_MIN_PEAK_COUNT, count / 2):
        return replace(settings, min_amplitude=float(np.quantile(amplitudes, 0.9)))
    return settings


def compute_spike_density(spike_count: int, pixel_count: int) -> float:
    """Return `SpikeSettings.density` for `spike_count` spikes among `pixel_count` pixels."""
    is_frequent = spike_count >= max(_MIN_POPULATION_COUNT, _MIN_POPULATION_DENSITY * pixel_count)
    return spike_count / pixel_count if is_frequent else 0.0


def _measure_resolved_peaks(
    planes: FloatArray, noise: NoiseFloor, settings: SpikeSettings
) -> tuple[Float64Array, Float64Array, BoolArray]:
    """Return the neighbour ratios and amplitudes of peaks wider than spikes, and which are round."""
    peaks = np.empty((_MAX_PEAK_COUNT, 6))
    planes, criteria, unit = _prepare_arguments(planes, noise, settings)
    peaks = peaks[: measure_peaks(planes, criteria, peaks)]
    neighbours, amplitudes, sigmas = peaks[:, :4].reshape(-1, 2, 2), peaks[:, 4], peaks[:, 5]
    ratios = neighbours.mean(2).min(1)
    is_resolved = ratios > _MIN_SPIKE_RATIO + 2.5 * sigmas / amplitudes
    # For a round Gaussian at any subpixel position, opposite neighbours have one product in both directions.
    products = np.maximum(neighbours[is_resolved], 0).prod(2)
    return ratios[is_resolved], unit * amplitudes[is_resolved], products.min(1) > products.max(1) / 2


def _count_edge_positions(planes: FloatArray, noise: NoiseFloor) -> int:
    """Count the columns at which some row steps between two plateaus within one pixel."""
    rows = planes[:, :: max(planes.size // _EDGE_SAMPLE_SIZE, 1)].astype(float)
    steps = np.abs(np.diff(rows))
    z, y, x = np.nonzero(steps[..., 3:-3] > _MIN_EDGE_SIGMAS * noise.base_sigma)
    nearby = steps[z[:, None], y[:, None], x[:, None] + np.arange(7)]
    left, step, right = nearby[:, :3].sum(1), nearby[:, 3], nearby[:, 4:].sum(1)
    # A constant plateau is padding or saturation.
    return len(set(x[(np.maximum(left, right) < 0.6 * step) & (np.minimum(left, right) > 0)].tolist()))


def find_spikes(planes: FloatArray, noise: NoiseFloor, settings: SpikeSettings) -> Array | None:
    """Label the spikes in each plane.

    Parameters
    ----------
    planes : ndarray
        Contiguous, of shape (planes, rows, columns), with NaN at missing pixels.
    noise : NoiseFloor
    settings : SpikeSettings

    Returns
    -------
    ndarray of uint8 or None
        The labels of `lowlight.kernels.spikes`, with the shape of `planes`; None if there is no spike.
    """
    labels = np.zeros(planes.shape, np.uint8)
    if not label_spikes(*_prepare_arguments(planes, noise, settings)[:2], labels):
        return None
    for z in np.flatnonzero(labels.any((1, 2))):
        _clear_saturated_sources(planes[z], labels[z], noise)
    return labels if labels.any() else None


def _clear_saturated_sources(plane: FloatArray, labels: Array, noise: NoiseFloor) -> None:
    """Clear the labels around bright plateaus of 3 x 3 equal pixels, whose clipped rims are sharp."""
    is_run = (plane[:, 1:-1] == plane[:, :-2]) & (plane[:, 1:-1] == plane[:, 2:])
    centre = plane[1:-1, 1:-1]
    is_plateau = (
        is_run[1:-1] & is_run[:-2] & is_run[2:] & (centre == plane[:-2, 1:-1]) & (centre == plane[2:, 1:-1])
    )
    is_plateau &= centre > noise.base_level + _MIN_PLATEAU_SIGMAS * noise.base_sigma
    if is_plateau.any():
        from scipy.ndimage import maximum_filter

        labels[maximum_filter(np.pad(is_plateau, 1), 2 * _PLATEAU_RADIUS + 1)] = 0


def _prepare_arguments(
    planes: FloatArray, noise: NoiseFloor, settings: SpikeSettings
) -> tuple[FloatArray, SpikeCriteria, float]:
    """Return float32 planes with their criteria and unit, so that the kernels are compiled for one dtype."""
    if planes.dtype == np.float32:
        return planes, _create_criteria(noise, settings), 1.0
    unit = noise.base_sigma
    planes = np.clip((planes - noise.base_level) / unit, -1e30, 1e30).astype(np.float32)
    noise = NoiseFloor(
        0.0, 1.0, noise.gain / unit, noise.skew_amplitude / unit, noise.photon_amplitude / unit
    )
    return (
        planes,
        _create_criteria(noise, replace(settings, min_amplitude=settings.min_amplitude / unit)),
        unit,
    )


def _create_criteria(noise: NoiseFloor, settings: SpikeSettings) -> SpikeCriteria:
    sigma_count = _SENSITIVE_SIGMAS if settings.density else _STRICT_SIGMAS
    ratio_sigma_count = 3.0
    if settings.density:  # a doubtful peak is then probably a spike, unless sources are as sharp
        ratio_sigma_count = 0.0 if settings.track_ratio > 0.15 else 2.0
    return SpikeCriteria(
        base_level=noise.base_level,
        base_variance=noise.base_sigma**2,
        gain=noise.gain,
        sigma_count=sigma_count,
        tail_amplitude=noise.skew_amplitude * sigma_count**2 / 6,  # the Cornish-Fisher term of the quantile
        min_amplitude=max(_MAX_PHOTON_AMPLITUDES * noise.photon_amplitude, settings.min_amplitude),
        source_ratio=settings.source_ratio,
        ratio_sigma_count=ratio_sigma_count,
        spike_ratio=settings.spike_ratio,
        track_ratio=settings.track_ratio,
        max_length=settings.max_length,
        max_similar_count=3 + 8000 * settings.density,
    )


def _compute_psf_ratio(psf: Array) -> float:
    """Return the smallest neighbour ratio among the pixels above a fifth of the PSF's maximum."""
    padded = np.pad(np.asarray(psf, float).reshape(-1, *psf.shape[-2:]), ((0, 0), (1, 1), (1, 1)))
    centre = padded[:, 1:-1, 1:-1]
    sums = np.minimum(padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1], padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:])
    is_bright = centre > centre.max() / 5
    return max(float(np.min(sums[is_bright] / centre[is_bright])) / 2, 0)
