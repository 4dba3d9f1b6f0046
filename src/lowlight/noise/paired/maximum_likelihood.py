"""The `ml` method: maximum-likelihood noise estimation, initialised from the moment-based fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowlight.core.types import Float64Array
from lowlight.noise.paired.likelihood_kernel import MIN_SIGMA_ELECTRONS, MIN_SIGMA_STEPS
from lowlight.noise.paired.moments import (
    OFFSET_ZERO,
    SIGNIFICANCE_THRESHOLD,
    OffsetEstimate,
    PairedVarianceFit,
    compute_offset_bounds,
)
from lowlight.noise.paired.optimisation import (
    GAIN,
    OFFSET,
    READ_VARIANCE,
    SCALE,
    SHIFT,
    evaluate_likelihood,
    maximise_likelihood,
)
from lowlight.noise.paired.pixel_pairs import PixelPairs
from lowlight.noise.results import OFFSET_GIVEN, OFFSET_UNKNOWN

OFFSET_LIKELIHOOD = "offset and read noise were separated by maximum likelihood, from the noise distribution"


class _InitialEstimate(NamedTuple):
    """A starting parameter vector, and the lower bound on the read variance during its optimisation."""

    parameters: Float64Array
    min_read_variance: float


class _PhotonPeaks(NamedTuple):
    """The period (ADU), phase (the offset modulo the gain) and variance of a histogram's photon peaks."""

    gain: float
    phase: float
    read_variance: float


def fit_maximum_likelihood(
    pairs: PixelPairs, moment_fit: PairedVarianceFit, offset: OffsetEstimate
) -> tuple[PairedVarianceFit, OffsetEstimate]:
    """Refine `moment_fit`, whose gain must be positive, and `offset`. Clipped pixels count as censored."""
    pairs = pairs[moment_fit.compute_inlier_mask(pairs)]
    subsample = pairs.get_subsample()
    candidates = list(_generate_initial_estimates(pairs, moment_fit, offset))
    if moment_fit.is_clipped:  # clipping alone reduces the apparent brightness and biases the offset
        default_offset = offset if offset.source == OFFSET_GIVEN else OffsetEstimate(0.0, OFFSET_ZERO)
        candidates += _generate_initial_estimates(
            pairs, replace(moment_fit, scale=1.0, shift=0.0), default_offset
        )
    parameters, min_read_variance = (
        max(candidates, key=lambda item: evaluate_likelihood(subsample, item.parameters).log_likelihood)
        if len(candidates) > 1
        else candidates[0]
    )
    if offset.source != OFFSET_GIVEN:
        # An offset within 0.1 photoelectrons of 0 is fixed at 0 unless the score test below rejects that.
        if abs(parameters[OFFSET]) < parameters[GAIN] / 10:
            parameters[OFFSET], offset = 0, OffsetEstimate(0, OFFSET_ZERO)
        else:
            offset = OffsetEstimate(0, OFFSET_UNKNOWN)

    free_indices = [GAIN, READ_VARIANCE, *([SCALE, SHIFT] if tuple(parameters[SCALE:]) != (1, 0) else [])]
    # Without clipping, the initial estimate from all pixels is more accurate than a fit to the subsample.
    if moment_fit.is_clipped:
        initial = evaluate_likelihood(subsample, parameters)
        parameters = maximise_likelihood(subsample, initial, free_indices, min_read_variance).parameters
    initial = evaluate_likelihood(pairs, parameters)
    min_offset, max_offset = compute_offset_bounds(pairs, moment_fit)
    offset_variance = initial.compute_covariance([*free_indices, OFFSET])[OFFSET, OFFSET]
    is_offset_measurable = offset_variance < (max(max_offset - min_offset, moment_fit.gain) / 4) ** 2
    if offset.source == OFFSET_UNKNOWN and is_offset_measurable:
        free_indices.append(OFFSET)
    optimum = maximise_likelihood(pairs, initial, free_indices, min_read_variance)
    for tested_indices in [[SCALE, SHIFT]] if offset.source == OFFSET_GIVEN else [[SCALE, SHIFT], [OFFSET]]:
        if tested_indices[0] not in free_indices and optimum.run_score_test(
            optimum.get_unconstrained_indices(free_indices, min_read_variance), tested_indices
        ):
            free_indices += tested_indices
            optimum = maximise_likelihood(pairs, optimum, free_indices, min_read_variance)

    gain, read_variance, offset_value, scale, shift = (float(value) for value in optimum.parameters)
    is_variance_minimal = optimum.is_read_variance_minimal(min_read_variance)
    covariance = optimum.compute_covariance(
        [index for index in free_indices if not (is_variance_minimal and index == READ_VARIANCE)]
    )
    centre_signal = moment_fit.centre - offset_value
    jacobian = np.array([[centre_signal, 1, -gain, 0, 0], [1, 0, 0, 0, 0]])  # of (centre_variance, gain)
    fit = replace(
        moment_fit,
        scale=scale,
        shift=shift,
        gain=gain,
        centre_variance=read_variance + gain * centre_signal,
        covariance=jacobian @ covariance @ jacobian.T,
    )
    if is_variance_minimal and not moment_fit.is_clipped:
        # The likelihood cannot resolve a read variance below its lower bound, but the moments can.
        moment_read_variance = moment_fit.predict_variance(offset_value)
        read_variance = min(read_variance, max(moment_read_variance, 0))
        fit = replace(moment_fit, gain=gain, centre_variance=read_variance + gain * centre_signal)
        if min_read_variance == candidates[0].min_read_variance:  # this higher bound also biases the gain
            fit, gain, read_variance = moment_fit, moment_fit.gain, moment_read_variance

    # An offset above the darkest pixels is an artefact of a non-Poisson noise distribution.
    offset_error = math.sqrt(covariance[OFFSET, OFFSET])
    is_offset_plausible = offset_value < max_offset + gain / 10 + SIGNIFICANCE_THRESHOLD * offset_error
    if OFFSET in free_indices and is_offset_measurable and is_offset_plausible:
        read_variance_error = math.sqrt(covariance[READ_VARIANCE, READ_VARIANCE])
        read_variance_error = read_variance_error or moment_fit.compute_variance_error(offset_value)
        return fit, OffsetEstimate(offset_value, OFFSET_LIKELIHOOD, offset_error, read_variance_error)
    if OFFSET in free_indices or offset.source == OFFSET_UNKNOWN:
        return fit, OffsetEstimate(offset_value - read_variance / gain, OFFSET_UNKNOWN)
    return fit, replace(offset, value=offset_value)


def _generate_initial_estimates(
    pairs: PixelPairs, fit: PairedVarianceFit, offset: OffsetEstimate
) -> Iterator[_InitialEstimate]:
    """Yield an estimate without resolved photon peaks first, then any with resolved peaks."""

    def build_estimate(
        gain: float, read_variance: float, offset_value: float, min_read_variance: float
    ) -> _InitialEstimate:
        parameters = [gain, max(read_variance, min_read_variance), offset_value, fit.scale, fit.shift]
        return _InitialEstimate(np.array(parameters), min_read_variance)

    gain, step = fit.gain, pairs.quantisation_step
    quantisation_variance = step**2 / 12
    is_offset_fixed = offset.source in (OFFSET_GIVEN, OFFSET_ZERO)

    # If the data have no photon peaks, the model must have none, or they would fit random fluctuations. At k
    # photons the peaks carry more information on the gain than the variance does until their amplitude
    # falls to 1 / (4πk).
    photons = max(fit.centre_variance / gain**2, 1)
    unresolved_bound = quantisation_variance + gain**2 * math.log(4 * math.pi * photons) / (2 * math.pi**2)
    offset_value = offset.value
    if not is_offset_fixed:
        offset_value += max(unresolved_bound - fit.predict_variance(offset_value), 0) / gain
    yield build_estimate(gain, fit.predict_variance(offset_value), offset_value, unresolved_bound)

    resolved_bound = 1.01 * max(
        quantisation_variance + (MIN_SIGMA_STEPS * step) ** 2, (MIN_SIGMA_ELECTRONS * gain) ** 2
    )
    is_photon_counter = step and abs(gain - step) < 0.01 * gain + SIGNIFICANCE_THRESHOLD * fit.gain_error
    if is_photon_counter:
        offset_value = offset.value
        if not is_offset_fixed:
            minimum = float(pairs.image.min())
            offset_value = minimum - step * round(fit.predict_variance(minimum) / gain / step)
        yield build_estimate(step, 0, offset_value, resolved_bound)
    if peaks := _detect_photon_peaks(pairs, fit):
        gain, phase, read_variance = peaks
        yield build_estimate(gain, read_variance, offset.value, resolved_bound)
        if offset.source != OFFSET_GIVEN:
            peak_index = round((fit.centre + (read_variance - fit.centre_variance) / gain - phase) / gain)
            for index in (peak_index - 1, peak_index, peak_index + 1):
                yield build_estimate(gain, read_variance, phase + gain * index, resolved_bound)


def _detect_photon_peaks(pairs: PixelPairs, fit: PairedVarianceFit) -> _PhotonPeaks | None:
    """Measure the periodic peaks of the histogram; return None if single photons are not resolved."""
    # With resolved photons, the likelihood has a local maximum wherever some model peaks coincide with
    # histogram peaks. The global maximum is at the histogram's dominant period, of amplitude exp(−2π²σ²).
    values, step = pairs.image[pairs.compute_clipping_signs() == 0], pairs.quantisation_step
    if not values.size or step > 2 * fit.gain:
        return None
    bin_width, origin = fit.gain / 32, values.min()
    if step:  # bins that are incommensurate with the quantisation step would alias into spurious peaks
        bin_width = step * round(bin_width / step) if bin_width > step else step / round(step / bin_width)
    values = values[values < origin + 2**15 * bin_width]  # about the first 1,000 photon peaks
    histogram = np.bincount(np.rint((values - origin) / bin_width).astype(np.intp))
    fft_size = 2 ** max(14, (32 * len(histogram)).bit_length())
    gain_tolerance = min(0.6 if fit.is_clipped else 0.2 + 6 * fit.gain_error / fit.gain, 0.6)
    first_index, last_index = (
        round(fft_size * bin_width / fit.gain * factor) for factor in (1 - gain_tolerance, 1 + gain_tolerance)
    )
    if step:  # exclude the frequency of the quantisation itself
        last_index = min(last_index, round(0.9 * fft_size * bin_width / step))
    amplitudes = np.abs(np.fft.rfft(histogram, fft_size)[first_index : last_index + 1])
    interior = amplitudes[1:-1]  # a dark background adds a slope, whose end point is not a local maximum
    local_maxima = np.where((interior >= amplitudes[:-2]) & (interior >= amplitudes[2:]), interior, 0)
    if local_maxima.max(initial=0) < 4 * math.sqrt(len(values)):
        return None
    peak_index = int(local_maxima.argmax()) + 1
    left, centre, right = amplitudes[peak_index - 1 : peak_index + 2]
    fractional_index = 0.5 * (left - right) / min(left - 2 * centre + right, -1e-300)
    gain = fft_size * bin_width / (first_index + peak_index + fractional_index)
    coefficient = np.exp(2j * np.pi / gain * (values[:: len(values) // 2**16 | 1] - origin)).mean()
    read_variance = -math.log(min(abs(coefficient), 1)) * gain**2 / (2 * np.pi**2)
    return _PhotonPeaks(gain, origin + gain * np.angle(coefficient) / (2 * np.pi), read_variance)
