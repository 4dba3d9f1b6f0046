"""A sparse model of traces that jump and then relax exponentially, as indicators and bleaching do.

A trace is b + h ∗ s, with h[t] = decayᵗ and few non-zero jumps s of either sign. The jumps minimise
‖trace − b − h ∗ s‖² / 2 + Σ wₜ·|sₜ|, by FISTA; w is then lowered at the jumps found, which removes their
bias.
"""

import math

import numpy as np

from lowlight.backends import Backend
from lowlight.core.types import Float32Array
from lowlight.denoising.movie.blocks import create_zeros

# Per frame. Faster and slower decays are sparse in the Haar basis too.
_DECAY_RANGE = (0.45, 0.98)
# The initial weight w, in sigmas of a jump's least-squares estimate, and the jump that halves it.
_THRESHOLD_SIGMAS, _REWEIGHTING_SIGMAS = 2.5, 3.0
# From the Haar estimate, three times as many iterations gained under 0.1 dB.
_REWEIGHTING_COUNT, _ITERATION_COUNT = 3, 12
# The recursion of h is solved by matrix products within chunks of this many frames, and between the chunks.
_CHUNK_LENGTH = 16
# The degrees of freedom of a non-zero jump. One transient is spread over several, and the pilot's own count
# omits its choice of coefficients. At 1 most calcium traces were rejected; at 0 slow drift lost 0.1 dB.
_JUMP_PARAMETER_COUNT = 0.25
# Where the sparse model fits, this weight against the Haar estimate was best, since their errors differ.
_SPARSE_WEIGHT = 0.7
# Only traces whose differences have this kurtosis are fitted. At 10, sinusoids lost 0.5 dB.
_MIN_FRAMES_PER_JUMP = 24.0
# The decay is estimated from lags of up to 5 frames.
_MIN_FRAME_COUNT = 32


def refine_transients(
    noisy: Float32Array,
    variance: Float32Array,
    pilot: Float32Array,
    pilot_variance: Float32Array,
    backend: Backend,
) -> Float32Array:
    """Blend `pilot` with the sparse model, in the traces where that has the lower estimated risk (Cp).

    Parameters
    ----------
    noisy, variance : array, shape (count, frames)
        The traces and the variance of their noise.
    pilot, pilot_variance : array, shape (count, frames)
        The results of `denoise_traces`.
    backend : Backend

    Returns
    -------
    array, shape (count, frames)
    """
    xp = backend.array_namespace
    if noisy.shape[-1] < _MIN_FRAME_COUNT:
        return pilot
    energy = (pilot[:, 1:] - pilot[:, :-1]) ** 2
    fractions = energy / (xp.sum(energy, axis=-1, keepdims=True) + 1e-20)
    jump_mask = xp.sum(fractions * fractions, axis=-1) * noisy.shape[-1] > _MIN_FRAMES_PER_JUMP
    if not xp.any(jump_mask):
        return pilot
    refined: Float32Array = xp.asarray(pilot, copy=True)
    noisy, variance, pilot, pilot_variance = (
        rows[jump_mask] for rows in (noisy, variance, pilot, pilot_variance)
    )
    mean = xp.mean(noisy, axis=-1, keepdims=True)
    sigma = xp.sqrt(xp.mean(variance, axis=-1, keepdims=True))
    sparse, jumps = _fit_jumps((noisy - mean) / sigma, (pilot - mean) / sigma, backend)
    sparse = mean + sigma * sparse
    sparse_risk = (noisy - sparse) ** 2 / variance + 2 * _JUMP_PARAMETER_COUNT * xp.abs(xp.sign(jumps))
    pilot_risk = ((noisy - pilot) ** 2 + 2 * pilot_variance) / variance
    is_sparse = xp.sum(sparse_risk - pilot_risk, axis=-1, keepdims=True) < 0
    refined[jump_mask] = xp.where(is_sparse, pilot + _SPARSE_WEIGHT * (sparse - pilot), pilot)
    return refined


def _fit_jumps(
    noisy: Float32Array, pilot: Float32Array, backend: Backend
) -> tuple[Float32Array, Float32Array]:
    """Return the model and its jumps, for `noisy` traces of zero mean and unit noise, starting at `pilot`."""
    xp = backend.array_namespace

    def compute_covariance(lag: int) -> Float32Array:
        covariance: Float32Array = xp.sum(noisy[:, lag:] * pilot[:, :-lag], axis=-1, keepdims=True)
        return covariance

    near, far = (compute_covariance(lag) + compute_covariance(lag + 1) for lag in (1, 4))
    decay = xp.clip(xp.clip(far / xp.clip(near, min=1e-6), min=0) ** (1 / 3), *_DECAY_RANGE)
    response = _ExponentialFilter(decay, noisy.shape[-1], backend)
    response_norm, step = 1 / xp.sqrt(1 - decay * decay), (1 - decay) ** 2
    threshold = initial_threshold = _THRESHOLD_SIGMAS * response_norm * step
    jumps = xp.concat([pilot[:, :1], pilot[:, 1:] - decay * pilot[:, :-1]], axis=-1)
    for _ in range(_REWEIGHTING_COUNT):
        extrapolated, negative_threshold = jumps, -threshold
        for iteration in range(_ITERATION_COUNT):
            residual = noisy - response.apply(extrapolated)
            residual -= xp.mean(residual, axis=-1, keepdims=True)
            updated = extrapolated + step * response.apply(residual, is_adjoint=True)
            updated -= xp.minimum(xp.maximum(updated, negative_threshold), threshold)
            extrapolated, jumps = updated + iteration / (iteration + 3) * (updated - jumps), updated
        magnitude = xp.abs(jumps + xp.roll(jumps, 1, axis=-1) + xp.roll(jumps, -1, axis=-1))
        threshold = initial_threshold / (1 + magnitude * response_norm / _REWEIGHTING_SIGMAS)
    model = response.apply(jumps)
    return model - xp.mean(model, axis=-1, keepdims=True), jumps


class _ExponentialFilter:
    """The recursion y[t] = decay·y[t − 1] + x[t] on `length` frames, for a `decay` of shape (count, 1)."""

    def __init__(self, decay: Float32Array, length: int, backend: Backend):
        def compute_powers(exponents: np.ndarray) -> Float32Array:
            """Return decay ** `exponents`, and 0 for negative exponents and for negligible powers."""
            powers = decay[:, :, None] ** backend.from_numpy(np.abs(exponents).astype(np.float32))
            mask = (powers > 1e-6) * backend.from_numpy((exponents >= 0).astype(np.float32))
            return powers * mask

        offsets, chunk_indices = np.arange(_CHUNK_LENGTH), np.arange(math.ceil(length / _CHUNK_LENGTH))
        self._within_chunks = compute_powers(offsets - offsets[:, None])
        self._between_chunks = compute_powers(
            _CHUNK_LENGTH * (chunk_indices[:, None] - chunk_indices - 1) + 1
        )
        self._backend, self._length = backend, length
        self._buffer = create_zeros((len(decay), len(chunk_indices) * _CHUNK_LENGTH), decay, backend)

    def apply(self, values: Float32Array, is_adjoint: bool = False) -> Float32Array:
        """Filter `values` (count, length); the adjoint runs backwards in time."""
        xp, within, between = self._backend.array_namespace, self._within_chunks, self._between_chunks
        self._buffer[:, : self._length] = values
        chunks = xp.reshape(self._buffer, (len(values), -1, _CHUNK_LENGTH))
        if is_adjoint:
            within, between = within.mT, between.mT
        entry, end = (-1, 0) if is_adjoint else (0, -1)
        carry = between @ (chunks @ within[:, :, end, None])
        chunks[:, :, entry] += carry[:, :, 0]
        filtered: Float32Array = xp.reshape(chunks @ within, (len(values), -1))
        self._buffer[:, self._length :] = 0
        return filtered[:, : self._length]
