"""Denoising of time courses at every time scale, from one frame to their whole length."""

from lowlight.backends import Backend
from lowlight.core.types import Float32Array

# The pilot's hard threshold. On simulated calcium transients 2.3 lost 0.3 dB, and 3.3 lost amplitude.
_THRESHOLD_SIGMAS = 3.0
# The pilot is too small, which this offsets: against 1, it keeps about 3 % more of a faint transient.
_WIENER_NOISE_FACTOR = 0.6


def denoise_traces(
    traces: Float32Array, variance: Float32Array, backend: Backend
) -> tuple[Float32Array, Float32Array]:
    """Hard-threshold the undecimated Haar transform, then Wiener-filter it with that result as the pilot.

    The Haar basis keeps steps and one-frame events sharp.

    Parameters
    ----------
    traces, variance : array, shape (count, frames)
        The noisy traces, and the positive variance of their independent noise.
    backend : Backend

    Returns
    -------
    denoised, error_variance : array, shape (count, frames)
        The estimate and its posterior variance.
    """
    xp = backend.array_namespace
    smooth, details = _apply_haar_analysis(traces, backend)
    variance, variances = _append_reflection(variance, backend), []
    for level in range(len(details)):
        variance = (variance + xp.roll(variance, 2**level, axis=-1)) / 4
        variances.append(variance)
    thresholded = [
        detail * (detail * detail > _THRESHOLD_SIGMAS**2 * variance)
        for detail, variance in zip(details, variances, strict=True)
    ]
    _, pilot_details = _apply_haar_analysis(_apply_haar_synthesis(smooth, thresholded, backend), backend)
    error_variance = variances[-1]
    for level, (pilot, variance) in enumerate(zip(pilot_details, variances, strict=True)):
        gain = pilot * pilot / (pilot * pilot + _WIENER_NOISE_FACTOR * variance)
        details[level] = details[level] * gain
        # A coefficient at index t covers the 2 ** (level + 1) frames up to t.
        error_variance = error_variance + xp.roll(gain * variance, 1 - 2**level, axis=-1)
    return _apply_haar_synthesis(smooth, details, backend), error_variance[:, : traces.shape[-1]]


def _append_reflection(traces: Float32Array, backend: Backend) -> Float32Array:
    xp = backend.array_namespace
    periodic: Float32Array = xp.concat([traces, xp.flip(traces, axis=-1)], axis=-1)
    return periodic


def _apply_haar_analysis(traces: Float32Array, backend: Backend) -> tuple[Float32Array, list[Float32Array]]:
    """Return the coarsest average and the details of each level, finest first, of the reflected `traces`."""
    smooth, details = _append_reflection(traces, backend), []
    for level in range(int(traces.shape[-1]).bit_length() - 1):
        details.append((smooth - backend.array_namespace.roll(smooth, 2**level, axis=-1)) / 2)
        smooth = smooth - details[-1]
    return smooth, details


def _apply_haar_synthesis(
    smooth: Float32Array, details: list[Float32Array], backend: Backend
) -> Float32Array:
    for level, detail in reversed(list(enumerate(details))):
        smooth = (smooth + detail + backend.array_namespace.roll(smooth - detail, -(2**level), axis=-1)) / 2
    return smooth[:, : smooth.shape[-1] // 2]
