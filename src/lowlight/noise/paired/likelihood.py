"""The log-likelihood of a noise model, given an image and its noise-free reference."""

import math

import numpy as np

from lowlight.core.types import Float64Array, FloatArray, Window
from lowlight.noise.model import NoiseModel
from lowlight.noise.paired.likelihood_kernel import compute_likelihood_terms
from lowlight.noise.paired.pixel_pairs import (
    compute_clipping_signs,
    detect_clipping_limits,
    estimate_quantisation_step,
)
from lowlight.noise.simulation import get_pixel_parameters


def compute_log_likelihoods(
    image: FloatArray, reference: FloatArray, model: NoiseModel, plane_slices: Window
) -> Float64Array:
    """Compute the exact Poisson-Gaussian log-likelihood of each valid pixel.

    Parameters
    ----------
    image, reference : ndarray of shape (rows, columns)
        In ADU, offset included, with NaN for missing pixels.
    model : NoiseModel
        Its maps are used and its hot pixels are excluded. Its correlation is ignored.
    plane_slices : tuple of slice
        The rows and columns of the sensor that the planes cover, for indexing the maps.

    Returns
    -------
    ndarray of shape (valid_pixel_count,)
        In nats: a log density per ADU, or a log probability for a clipped pixel.
    """
    valid_mask = np.isfinite(image) & np.isfinite(reference)
    if model.maps:
        valid_mask &= ~model.maps.hot[plane_slices]
    if not valid_mask.any():
        return np.empty(0)
    values, mean, gain, offset, read_noise = (
        np.broadcast_to(plane, valid_mask.shape)[valid_mask].astype(np.float64)
        for plane in (image, reference, *get_pixel_parameters(model, plane_slices))
    )
    if not model.gain:  # constant noise: zero expected photons leave only the read noise
        gain, offset = np.full(len(values), model.read_noise), mean
    offset = np.minimum(offset, mean)
    lower_limit, _ = detect_clipping_limits(values)
    upper_limit = math.inf if model.saturation is None else model.saturation
    clipping_signs = compute_clipping_signs(values, (lower_limit, upper_limit))
    log_likelihoods, *_ = compute_likelihood_terms(
        (values - offset) / gain,
        (mean - offset) / gain,
        (read_noise / gain) ** 2,
        estimate_quantisation_step(values) / gain,
        clipping_signs,
    )
    return np.asarray(log_likelihoods - np.log(gain) * (clipping_signs == 0))
