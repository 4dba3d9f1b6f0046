"""Denoising of a measured 2-D PSF, whose wings continue below the noise as a fitted Moffat profile.

Wings that end where they meet the noise leave a ring of unexplained light round each bright star, which
deconvolution turns into false sources.
"""

import math

import numpy as np
from scipy import ndimage

from lowlight.artifacts.outliers import compute_inlier_mask
from lowlight.core.types import Float64Array
from lowlight.optics.preprocessing import WING_FILTER_SIGMAS, compute_taper_weights
from lowlight.optics.profiles import compute_centre_offsets

# The relative error with which a Moffat profile describes a real PSF.
_MODEL_ERROR = 0.03
# The mean and sigma of the prior on 1/β, which decides only for faint stars. Seeing has a β of 2.5 to 4.8.
_INVERSE_BETA_PRIOR = (0.28, 0.1)
# From a Gaussian to the r⁻³ wings of diffraction.
_INVERSE_BETA_RANGE = (1e-3, 1 / 1.5)


def denoise_with_wing_model(psf: Float64Array, fwhm: Float64Array) -> Float64Array:
    """Return an elliptical Moffat profile fitted to `psf`, plus the significant part of the residual.

    Parameters
    ----------
    psf : ndarray
        YX, centred, on a constant background. NaN marks missing pixels.
    fwhm : ndarray
        The approximate FWHM along Y and X, in pixels.

    Returns
    -------
    ndarray
        Non-negative, without the background, in the units of `psf`.
    """
    valid_mask, peak = np.isfinite(psf), float(np.nanmax(psf))
    values = np.nan_to_num(psf) / peak
    radii = np.hypot(*compute_centre_offsets(psf.shape))
    border_mask = valid_mask & (radii >= np.median(radii[valid_mask]))

    def measure_noise(residual: Float64Array) -> float:
        border = residual[border_mask]
        return max(float(border[compute_inlier_mask(border)].std()), 1e-6)

    # The structure of a nebula is correlated over a ring, so a ring's pixels count as about one sample.
    variance = measure_noise(values) ** 2 * (1 + radii) + (_MODEL_ERROR * values) ** 2
    model, background = fit_moffat(values, valid_mask / np.sqrt(variance), fwhm)
    residual, correction = np.where(valid_mask, values - model - background, 0), np.zeros(psf.shape)
    for sigma in (0.0, *WING_FILTER_SIGMAS):
        residual = ndimage.gaussian_filter(residual, sigma)
        noise = math.hypot(measure_noise(residual), float(np.median(residual[border_mask])))
        weights = compute_taper_weights(np.abs(residual) / noise)
        # A significant region that is detached from the star is a neighbour.
        labels = ndimage.label((weights > 0) | (correction != 0) | (model > min(5 * noise, 0.1)))[0]
        extracted = np.where(labels == labels[len(psf) // 2, psf.shape[1] // 2], weights * residual, 0)
        correction, residual = correction + extracted, residual - extracted
    return np.maximum(model + correction, 0) * peak


def fit_moffat(values: Float64Array, weights: Float64Array, fwhm: Float64Array) -> tuple[Float64Array, float]:
    """Return the Moffat profile and the constant that fit `values`, whose peak is about 1."""
    from scipy.optimize import least_squares

    y, x = compute_centre_offsets(values.shape)

    def compute_profile(parameters: Float64Array) -> Float64Array:
        height, log_fwhm_y, log_fwhm_x, shear, inverse_beta, _ = parameters
        squared_radii = 4 * (((y - shear * x) / math.exp(log_fwhm_y)) ** 2 + (x / math.exp(log_fwhm_x)) ** 2)
        return np.asarray(height * (1 + (2**inverse_beta - 1) * squared_radii) ** (-1 / inverse_beta))

    def compute_residuals(parameters: Float64Array) -> Float64Array:
        prior = (parameters[4] - _INVERSE_BETA_PRIOR[0]) / _INVERSE_BETA_PRIOR[1]
        return np.append(weights * (compute_profile(parameters) + parameters[5] - values), prior)

    log_fwhm = np.log(fwhm)
    fit = least_squares(
        compute_residuals,
        [1, *log_fwhm, 0, _INVERSE_BETA_PRIOR[0], 0],
        bounds=(
            [0.1, *log_fwhm - 1, -2, _INVERSE_BETA_RANGE[0], -1],
            [3, *log_fwhm + 1, 2, _INVERSE_BETA_RANGE[1], 1],
        ),
        loss="soft_l1",
        x_scale="jac",
        max_nfev=40,
    )
    return compute_profile(fit.x), float(fit.x[5])
