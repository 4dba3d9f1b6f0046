"""Random sampling of detector noise."""

from collections.abc import Sequence

import numpy as np

from lowlight.core.types import Float32Array, Float64Array
from lowlight.noise.model import Correlation, NoiseModel, compute_filter_taps

# NumPy's Poisson sampler fails near 9e18, far above the count of any detector.
_MAX_PHOTONS = 1e18

type PixelParameter = float | Float32Array


def get_pixel_parameters(
    model: NoiseModel, plane_slices: tuple[slice, ...]
) -> tuple[PixelParameter, PixelParameter, PixelParameter]:
    """Get the detector parameters in a region of the sensor.

    Parameters
    ----------
    model : NoiseModel
    plane_slices : tuple of slice
        The rows and columns of the region.

    Returns
    -------
    gain, offset, read_noise : float or ndarray
        In ADU/e⁻, ADU and ADU. They have shape (rows, columns) if `model` has maps.
    """
    if maps := model.maps:
        return maps.gain[plane_slices], maps.offset[plane_slices], maps.read_noise[plane_slices]
    return model.gain, model.offset, model.read_noise


def sample_pixels(
    photons: Float64Array,
    gain: PixelParameter,
    read_noise: PixelParameter,
    seed: Sequence[int],
    excess_noise_factor: float = 1.0,
) -> Float64Array:
    """Sample independent Poisson-Gaussian pixels.

    Parameters
    ----------
    photons : ndarray
        Expected counts, in photoelectrons.
    gain, read_noise : float or ndarray
        In ADU/e⁻ and ADU, broadcastable to `photons`.
    seed : sequence of int
        Determines the sample.
    excess_noise_factor : float
        As in `NoiseModel`: `gain` includes its square.

    Returns
    -------
    ndarray
        In ADU, without the offset.
    """
    if photons.max() > _MAX_PHOTONS:
        raise ValueError(
            f"photons has a maximum of {photons.max():.3g}, above the limit of {_MAX_PHOTONS:g}; "
            "use peak to scale it to photon counts"
        )
    rng = np.random.default_rng(seed)
    electrons = rng.poisson(photons).astype(float)
    if excess_variance := excess_noise_factor**2 - 1:
        # The register's output for n electrons is gamma-distributed, with mean n and variance n (F² − 1).
        electrons = rng.gamma(electrons / excess_variance, excess_variance) / excess_noise_factor**2
    pixels = electrons * gain
    if np.any(read_noise):
        pixels += np.multiply(read_noise, rng.standard_normal(photons.shape, np.float32), dtype=float)
    return np.asarray(pixels)


def get_correlation_radius(correlation: Correlation) -> tuple[int, int]:
    """Get the radius along Y and X, in pixels, of the filter that `correlate_noise` applies."""
    if correlation.is_white:
        return 0, 0
    taps_y, taps_x = compute_filter_taps(correlation.width_y), compute_filter_taps(correlation.width_x)
    return len(taps_y) // 2, len(taps_x) // 2


def correlate_noise(noise: Float64Array, correlation: Correlation) -> Float64Array:
    """Filter white noise, preserving its variance up to the borders.

    Parameters
    ----------
    noise : ndarray
        Shape (planes, rows, columns), with zero mean.
    correlation : Correlation
        Supplies the filter widths. Its `white` fraction is not applied.
    """
    from scipy.ndimage import correlate1d

    for axis, width in ((1, correlation.width_y), (2, correlation.width_x)):
        taps = compute_filter_taps(width)
        variance_gain = correlate1d(np.ones(noise.shape[axis]), taps**2, mode="constant")
        normalisation = np.sqrt(variance_gain).reshape(-1, *[1] * (2 - axis))
        noise = correlate1d(noise, taps, axis, mode="constant") / normalisation
    return noise
