"""A low-rank model of each block of a movie: a few spatial footprints, each with its own trace in time.

Components are detected as the principal components that exceed the noise's largest. Traces and footprints are
then fitted to the movie in turn, by least squares, and denoised.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from lowlight.backends import Backend
from lowlight.core.types import BoolArray, Float32Array
from lowlight.denoising.movie import blocks
from lowlight.denoising.movie.blocks import BLOCK_SIDE
from lowlight.denoising.movie.traces import denoise_traces
from lowlight.denoising.movie.transients import refine_transients
from lowlight.denoising.patch_filter import compute_dct_covariances
from lowlight.noise.model import Correlation

# Components per block. Crowded cells needed 4; slow drift uses the rest.
MAX_RANK = 6
# Components are detected in this many of a block's lowest spatial frequencies, and in about this many bins of
# frames. That lowers the noise's largest eigenvalue, and CUDA batches eigendecompositions up to 32 × 32.
_SEARCH_COEFFICIENT_COUNT, _SEARCH_BIN_COUNT = 32, 64
# A footprint's Wiener gains come from its own energy, averaged over this Gaussian sigma in DCT coefficients
# or pixels, less these multiples of the noise's energy. All were tuned on simulated cells, to 0.1 dB.
_ENERGY_SIGMA, _SPECTRUM_NOISE_FACTOR, _SUPPORT_NOISE_FACTOR = 1.3, 1.0, 2.2
# The least variance of a frame, relative to the mean over time, in the traces and in the detection of
# components. It bounds the weight of dark frames.
_MIN_RELATIVE_VARIANCE, _MIN_SEARCH_VARIANCE = 0.1, 0.5
# Added to the diagonal of a Gram matrix, relative to it, so that collinear components stay bounded.
_RIDGE = 1e-4
# A footprint scales the mean if that explains this fraction of its detail's energy, which is taken to be at
# least this many noise variances. A fraction of 0.6 also caught active cells, which lost 2 % of amplitude.
_MIN_PROPORTIONAL_FRACTION, _MIN_DETAIL_ENERGY = 0.8, 30.0
# A trace is a brief event if its participation ratio is under this many frames, and under a quarter of the
# segment. It exceeds `MAX_RANK`, because the components mix the flashes of a block. It gained 1.1 dB on them.
_MIN_EVENT_FRAMES = 8
_EPSILON = 1e-12


@dataclass(frozen=True, eq=False)
class Factors:
    """A movie as a sum over blocks and components, on the device."""

    footprints: Float32Array
    """Shape (block rows, block columns, components, 256), with the blend window applied."""
    traces: Float32Array
    """Shape (block rows, block columns, components, frames)."""

    def synthesise_cells(self, frames: slice, backend: Backend) -> Float32Array:
        """Return the movie's `frames` as cells."""
        return blocks.synthesise_cells(self.footprints, self.traces[..., frames], backend)

    def bin_frames(self, bin_length: int) -> Factors:
        """Return the factors of the averages of each `bin_length` frames."""
        return Factors(self.footprints, blocks.bin_frames(self.traces.mT, bin_length).mT)


@dataclass(frozen=True, eq=False)
class StandardisedMovie:
    """A movie less its temporal mean, in units of each pixel's RMS noise over time; 0 where it is missing."""

    cells: Float32Array
    mean: Float32Array
    """Cells of one frame: the denoised temporal mean, in the same units."""
    variance_slope: Float32Array
    """Cells of one frame: the increase of a pixel's variance per unit of its value (shot noise)."""
    variance_excess: Float32Array | None
    """Shape (cell rows, cell columns, 1, frames): each frame's deviation from the mean of a variance map."""
    correlation: Correlation
    strength: float
    backend: Backend

    def compute_noise_spectrum(self) -> Float32Array:
        """Compute, in host memory, the noise variance of each DCT coefficient of a block."""
        variances = compute_dct_covariances(self.correlation, (1, BLOCK_SIDE, BLOCK_SIDE), False)
        return np.asarray(variances[0] * self.strength**2, np.float32)


def fit_low_rank_model(movie: StandardisedMovie, frame_weights: Float32Array) -> tuple[Factors, Factors]:
    """Return the factors of the denoised `movie`, and of its error variance.

    `frame_weights` are those of the mean that was subtracted from `movie`; they sum to 1.
    """
    backend, xp = movie.backend, movie.backend.array_namespace
    footprints, active_mask = _detect_components(movie)
    traces, _, relative_variance = _fit_traces(movie, footprints, active_mask, is_final=False)
    footprints, footprint_variance = _fit_footprints(movie, traces, relative_variance, active_mask)
    traces, trace_variance, _ = _fit_traces(movie, footprints, active_mask, is_final=True)
    traces = traces - traces @ frame_weights[:, None]
    traces, trace_variance = _remove_brief_events(traces, trace_variance, backend)
    error_footprints = xp.concat([footprints * footprints, footprint_variance], axis=-2)
    error_traces = xp.concat([trace_variance, traces * traces], axis=-2)
    return (
        Factors(blocks.apply_blend_window(footprints, backend), traces),
        Factors(blocks.apply_blend_window(error_footprints, backend), error_traces),
    )


def _detect_components(movie: StandardisedMovie) -> tuple[Float32Array, BoolArray]:
    """Return each block's leading principal components, and the mask of those above the noise."""
    backend, xp = movie.backend, movie.backend.array_namespace
    frequencies = np.hypot(*np.indices((BLOCK_SIDE, BLOCK_SIDE))).ravel()
    indices = np.argsort(frequencies, kind="stable")[:_SEARCH_COEFFICIENT_COUNT]
    basis = blocks.compute_dct_basis(BLOCK_SIDE)[indices]
    sigmas = np.sqrt(movie.compute_noise_spectrum()[indices, None])
    bin_length = max(movie.cells.shape[-2] // _SEARCH_BIN_COUNT, 1)
    binned = blocks.bin_frames(movie.cells, bin_length)
    coefficients = blocks.project_on_footprints(
        binned, backend.from_numpy(np.asarray(basis / sigmas, np.float32)), backend
    )
    # Bright frames are noisier; unweighted, their noise would be detected as components.
    variance_excess = (binned @ movie.variance_slope.mT).mT / blocks.CELL_SIDE**2
    if movie.variance_excess is not None:
        variance_excess += blocks.bin_frames(movie.variance_excess.mT, bin_length).mT
    relative_variance = 1 + sum(blocks.get_quadrant_cells(variance_excess)) / 4
    coefficients /= xp.sqrt(xp.clip(relative_variance, min=_MIN_SEARCH_VARIANCE))
    eigenvalues, eigenvectors = xp.linalg.eigh(coefficients @ coefficients.mT)
    # The upper edge of the Marchenko-Pastur distribution.
    max_noise_eigenvalue = (math.sqrt(len(indices)) + math.sqrt(binned.shape[-2])) ** 2 / bin_length
    active_mask = eigenvalues[..., -MAX_RANK:] > max_noise_eigenvalue
    footprints = eigenvectors[..., -MAX_RANK:].mT @ backend.from_numpy(basis * sigmas)
    return footprints * active_mask[..., None] / _compute_norms(footprints, backend), active_mask


def _fit_traces(
    movie: StandardisedMovie, footprints: Float32Array, active_mask: BoolArray, is_final: bool
) -> tuple[Float32Array, Float32Array, Float32Array]:
    """Return the denoised traces of `footprints`, their error variance, and their relative noise variance."""
    backend, xp = movie.backend, movie.backend.array_namespace
    filters = _compute_pseudoinverse(footprints, backend)
    traces = blocks.project_on_footprints(movie.cells, filters, backend)
    filter_spectra = filters[active_mask] @ backend.from_numpy(blocks.compute_dct_basis(BLOCK_SIDE)).mT
    noise_spectrum = backend.from_numpy(movie.compute_noise_spectrum())
    mean_variance = xp.sum(filter_spectra * filter_spectra * noise_spectrum, axis=-1, keepdims=True)

    # A trace's noise follows the brightness of its pixels in each frame.
    pixel_weights = (filters / _compute_norms(filters, backend)) ** 2
    slope = blocks.join_quadrants(blocks.get_quadrant_cells(movie.variance_slope), backend)
    relative_variance = 1 + ((pixel_weights * slope) @ footprints.mT) @ traces
    if movie.variance_excess is not None:
        relative_variance += sum(blocks.get_quadrant_cells(movie.variance_excess)) / 4
    relative_variance = xp.clip(relative_variance, min=_MIN_RELATIVE_VARIANCE)
    variance = mean_variance * relative_variance[active_mask] + _EPSILON

    denoised, error_variance = denoise_traces(traces[active_mask], variance, backend)
    if is_final:
        denoised = refine_transients(traces[active_mask], variance, denoised, error_variance, backend)
    denoised = denoised - xp.mean(denoised, axis=-1, keepdims=True)
    traces, error_variance = (
        _scatter_rows(rows, active_mask, backend) for rows in (denoised, error_variance)
    )
    return traces, error_variance, relative_variance


def _fit_footprints(
    movie: StandardisedMovie, traces: Float32Array, relative_variance: Float32Array, active_mask: BoolArray
) -> tuple[Float32Array, Float32Array]:
    """Return the denoised least-squares footprints of `traces`, of norm 1, and their error variance."""
    backend, xp = movie.backend, movie.backend.array_namespace
    basis = backend.from_numpy(blocks.compute_dct_basis(BLOCK_SIDE))
    smoothing = backend.from_numpy(_compute_smoothing_matrix())
    noise_spectrum = backend.from_numpy(movie.compute_noise_spectrum())
    filters = _compute_pseudoinverse(traces, backend)
    noise_sigma = _compute_norms(filters * xp.sqrt(relative_variance), backend)
    noisy = blocks.project_on_traces(movie.cells, filters / noise_sigma, backend)

    spectra = noisy[active_mask] @ basis.mT
    proportional_spectra = _project_on_mean(movie, spectra, active_mask)
    spectra = spectra - proportional_spectra
    energy = (spectra * spectra / noise_spectrum) @ smoothing
    spectrum_gain = xp.clip(1 - _SPECTRUM_NOISE_FACTOR / (energy + _EPSILON), min=0)
    footprints = (spectrum_gain * spectra) @ basis
    variance = xp.mean(spectrum_gain * spectrum_gain * noise_spectrum, axis=-1, keepdims=True)
    energy = (footprints * footprints) @ smoothing
    support_gain = xp.clip(1 - _SUPPORT_NOISE_FACTOR * variance / (energy + _EPSILON), min=0)
    footprints = footprints * support_gain + proportional_spectra @ basis

    squared_norms = xp.sum(footprints * footprints, axis=-1, keepdims=True)
    # Under a norm of one sigma, a footprint is what the filters left of noise.
    scale = (squared_norms > 1) / xp.sqrt(squared_norms + _EPSILON)
    error_variance = xp.mean(spectrum_gain * noise_spectrum, axis=-1, keepdims=True) * support_gain * scale**2
    return (
        _scatter_rows(footprints * scale, active_mask, backend),
        _scatter_rows(error_variance, active_mask, backend),
    )


def _project_on_mean(movie: StandardisedMovie, spectra: Float32Array, active_mask: BoolArray) -> Float32Array:
    """Return the part of each footprint's DCT that is proportional to the mean's detail, where it dominates.

    Bleaching and flicker scale the mean, whose detail is known more precisely than their footprint's.
    """
    backend, xp = movie.backend, movie.backend.array_namespace
    noise_spectrum = movie.compute_noise_spectrum()
    basis = backend.from_numpy(blocks.compute_dct_basis(BLOCK_SIDE))
    mean_spectra = blocks.join_quadrants(blocks.get_quadrant_cells(movie.mean), backend) @ basis.mT
    mean_spectra[..., 0] = 0
    mean_spectra = mean_spectra / _compute_norms(mean_spectra, backend)
    mean_spectra = xp.broadcast_to(mean_spectra, (*active_mask.shape, len(basis)))[active_mask]
    projection = xp.sum(spectra * mean_spectra, axis=-1, keepdims=True)
    energy = xp.sum(spectra[:, 1:] ** 2, axis=-1, keepdims=True) - float(noise_spectrum[1:].sum())
    energy = xp.clip(energy, min=_MIN_DETAIL_ENERGY * float(noise_spectrum[0]))
    is_proportional = projection * projection > _MIN_PROPORTIONAL_FRACTION * energy
    proportional_spectra: Float32Array = is_proportional * projection * mean_spectra
    return proportional_spectra


def _remove_brief_events(
    traces: Float32Array, error_variance: Float32Array, backend: Backend
) -> tuple[Float32Array, Float32Array]:
    """Replace the traces whose energy lies in a few frames by their baseline, and their error by 0.

    Their footprints are as noisy as those frames, which the short-range denoiser restores better. The
    baseline stays, because it cancels the event's share of the temporal mean.
    """
    xp, energy = backend.array_namespace, traces * traces
    fractions = energy / (xp.sum(energy, axis=-1, keepdims=True) + _EPSILON)
    is_brief = xp.sum(fractions * fractions, axis=-1, keepdims=True) > 1 / min(
        _MIN_EVENT_FRAMES, traces.shape[-1] / 4
    )
    is_baseline = fractions < 1 / traces.shape[-1]
    baseline_count = xp.sum(is_baseline, axis=-1, keepdims=True, dtype=xp.float32)
    baseline = xp.sum(traces * is_baseline, axis=-1, keepdims=True) / (baseline_count + _EPSILON)
    return xp.where(is_brief, baseline, traces), error_variance * ~is_brief


@cache
def _compute_smoothing_matrix() -> Float32Array:
    """Compute the matrix that smooths flattened block images, multiplied from the right, by a Gaussian."""
    indices = np.arange(BLOCK_SIDE)
    weights = np.exp(-0.5 * ((indices[:, None] - indices) / _ENERGY_SIGMA) ** 2)
    weights[weights < 1e-4] = 0  # subnormal products would slow the multiplication
    weights /= weights.sum(axis=0)
    return np.kron(weights, weights).astype(np.float32)


def _compute_norms(vectors: Float32Array, backend: Backend) -> Float32Array:
    xp = backend.array_namespace
    norms: Float32Array = xp.sqrt(xp.sum(vectors * vectors, axis=-1, keepdims=True) + 1e-30)
    return norms


def _compute_pseudoinverse(vectors: Float32Array, backend: Backend) -> Float32Array:
    """Return the filters whose products with a signal are its least-squares weights on the rows `vectors`."""
    norms = _compute_norms(vectors, backend)
    unit_vectors, ridge = vectors / norms, backend.from_numpy(np.eye(MAX_RANK, dtype=np.float32) * _RIDGE)
    # The factor undoes the ridge's bias on orthogonal rows, which would be significant at high counts.
    inverse = backend.array_namespace.linalg.inv(unit_vectors @ unit_vectors.mT + ridge) * (1 + _RIDGE)
    filters: Float32Array = (inverse @ unit_vectors) / norms
    return filters


def _scatter_rows(rows: Float32Array, mask: BoolArray, backend: Backend) -> Float32Array:
    """Return an array of shape (*mask.shape, n) that holds `rows` (count, n) at `mask`, and 0 elsewhere."""
    result = blocks.create_zeros((*mask.shape, rows.shape[-1]), rows, backend)
    result[mask] = rows
    return result
