"""Stein's unbiased risk estimate (SURE) of a restoration's squared error, by a Monte Carlo probe.

With G a regularised inverse of the blur, g the counts and m(g) the counts that the restoration predicts,

    E‖G(m − truth)‖² = E‖G(m − g)‖² + 2·E⟨Gw, G(m(g + εw) − m(g))⟩/ε − E‖Gw‖²

for a probe w with the covariance of the noise. Each setting is therefore run on both g and g + εw.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.core.slices import get_full_window
from lowlight.core.types import Complex64Array, Float32Array
from lowlight.operators.convolution import compute_transfer_function, create_convolution
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.restoration import Tile

# ε, in sigmas: large enough to average over the discontinuities of a thresholding denoiser.
_PERTURBATION_SCALE = 0.3
# G = H*/(|H|² + damping). A smaller value includes finer detail but more noise, which averages out over the
# many voxels of a volume. Chosen against the ground truth on 19 scenes.
_PLANE_DAMPING, _VOLUME_DAMPING = 0.0015, 0.0005
# Below this ratio of scene variance to noise variance, the damping increases. Frequencies that contain only
# noise would otherwise dominate the estimate, which cost dim scenes up to 1.2 dB.
_LOW_VARIANCE_RATIO = 7.0
# Below this read variance, in photoelectrons², single photons are resolved.
_PHOTON_COUNTING_READ_VARIANCE = 0.05


class Estimate(NamedTuple):
    """A solver's result on one sample. Both arrays have the sample's shape, and are in counts."""

    restored: Float32Array
    predicted_counts: Float32Array


class RiskEstimator:
    """Estimates the error of restorations of one sample `tile`, with a probe that `seed` determines."""

    perturbed_counts: Float32Array
    """g + εw."""

    def __init__(self, tile: Tile, psf: Float32Array, seed: int):
        self._counts = np.where(tile.counts < tile.saturation, tile.counts, np.float32("nan"))
        unobserved_mask = np.isnan(self._counts)
        probe = _draw_probe(tile, seed)
        perturbed = tile.counts + np.float32(_PERTURBATION_SCALE) * probe
        max_unsaturated = np.nextafter(np.float32(tile.saturation), np.float32(-np.inf))
        self.perturbed_counts = np.where(unobserved_mask, tile.counts, np.minimum(perturbed, max_unsaturated))

        self._fft_shape = tuple(
            fft.next_fast_len(max(size + psf_size // 4, psf_size), True)
            for size, psf_size in zip(tile.counts.shape, psf.shape, strict=True)
        )
        power = np.square(abs(compute_transfer_function(psf, self._fft_shape)))
        noise_variance = float(np.mean(np.square(probe)))
        total_variance = float(inpaint_nan(tile.counts).var())
        scene_variance = max(total_variance - noise_variance, 0.01 * noise_variance, 1e-12)
        damping = _VOLUME_DAMPING if len(psf) > 1 else _PLANE_DAMPING
        damping *= max(_LOW_VARIANCE_RATIO * noise_variance / scene_variance, 1)
        self._inverse_filter = np.sqrt(power) / (power + np.float32(damping))
        self._inverse_filter[..., 1:] *= np.float32(np.sqrt(2))  # `rfftn` omits the conjugate frequencies

        probe[unobserved_mask] = 0
        probe_spectrum = self._apply_inverse_filter(probe)
        self._probe_energy = _compute_energy(probe_spectrum)
        probe_spectrum[..., 1:] /= 2
        filtered_probe = fft.irfftn(probe_spectrum * self._inverse_filter, self._fft_shape)
        scale = np.float32(2 / _PERTURBATION_SCALE * np.prod(self._fft_shape))
        self._divergence_weights = filtered_probe[get_full_window(probe.shape)] * scale
        self._divergence_weights[unobserved_mask] = 0

    def estimate_risk(self, estimate: Estimate, perturbed_estimate: Estimate) -> tuple[float, float]:
        """Return E‖G(m − truth)‖² and the restoration's variance, both summed over pixels, in squared counts.

        `estimate` is the result for the sample's counts, and `perturbed_estimate` for `perturbed_counts`.
        """
        residual = estimate.predicted_counts - self._counts
        residual[np.isnan(residual)] = 0
        residual_energy = _compute_energy(self._apply_inverse_filter(residual))
        prediction_change = perturbed_estimate.predicted_counts - estimate.predicted_counts
        divergence = np.sum(self._divergence_weights * prediction_change, dtype=float)
        risk = (residual_energy + divergence - self._probe_energy) / np.prod(self._fft_shape)
        squared_change = np.sum(np.square(perturbed_estimate.restored - estimate.restored), dtype=float)
        return float(risk), float(squared_change / _PERTURBATION_SCALE**2)

    def _apply_inverse_filter(self, image: Float32Array) -> Complex64Array:
        """Return the spectrum of G`image`."""
        return np.asarray(fft.rfftn(image, self._fft_shape) * self._inverse_filter)


def _compute_energy(spectrum: Complex64Array) -> float:
    return float(np.square(spectrum.view(np.float32), dtype=float).sum())


def _draw_probe(tile: Tile, seed: int) -> Float32Array:
    """Draw noise with the variance and spatial correlation of the tile's noise."""
    rng = np.random.default_rng(seed)
    shape, correlation = tile.counts.shape, tile.correlation
    probe = rng.standard_normal(shape, np.float32)
    if not correlation.is_white:
        power = fft.rfft2(fft.ifftshift(correlation.autocorrelation(8))).real
        taps = fft.fftshift(fft.irfft2(np.sqrt(np.maximum(power, 0)), (17, 17))).astype(np.float32)
        noise_filter = create_convolution(taps[None], shape, backend=tile.backend)
        probe = noise_filter.apply_forward(rng.standard_normal(noise_filter.input_shape, np.float32))
    variance = tile.compute_variance(
        apply_gaussian_filter(inpaint_nan(tile.counts), 1.5, backend=tile.backend)
    )
    probe *= np.sqrt(variance)
    is_photon_counting = tile.has_shot_noise and np.max(tile.read_variance) < _PHOTON_COUNTING_READ_VARIANCE
    if is_photon_counting and correlation.is_white:
        # A small perturbation does not measure the effect of an isolated photon, so whole photons are removed
        # at random (binomial thinning).
        thinning_rate = _PERTURBATION_SCALE**2 / (1 + _PERTURBATION_SCALE**2)
        probability = np.clip(thinning_rate * tile.counts, 0, 0.5)
        normalisation = _PERTURBATION_SCALE * np.sqrt((1 - thinning_rate) * (1 - probability))
        thinning_probe = (probability - (rng.random(shape) < probability)) / normalisation
        np.copyto(probe, thinning_probe, where=variance < 1, casting="same_kind")
    return probe
