"""Restoration of the flux of faint spots.

An estimator of least squared error shrinks a spot by the probability that it is noise. Where a matched filter
detects an isolated spot in the data, its amplitude is raised to the least-squares one instead.
"""

import math
from collections.abc import Sequence

import numpy as np

from lowlight.core.types import Float32Array, Float64Array
from lowlight.operators.filters import apply_gaussian_filter, compute_gaussian_taps
from lowlight.operators.peaks import find_peaks, gather_values
from lowlight.restoration import DARK_VARIANCE, Tile

# A spot is restored in part from the first significance, in sigmas, and wholly from the second.
_MIN_SIGNIFICANCE, _FULL_SIGNIFICANCE = 3.5, 4.5
# A deficit under this many sigmas is noise that was rightly removed.
_MIN_DEFICIT = 1.0
# The background is the highest of eight samples at this distance, in widths of the spot. The highest, and not
# the mean, keeps ridges and edges from counting as spots.
_RING_RADIUS = 3.5
_RING_DIRECTIONS = [(math.sin(n * math.pi / 4), math.cos(n * math.pi / 4)) for n in range(8)]
# The denoiser knows no PSF; these are the sigmas, in pixels and planes, of a spot at the Nyquist sampling.
_SPOT_SIGMA, _SPOT_DEPTH_SIGMA = 1.1, 0.9
# Flux that was only spread is still within a Gaussian aperture of this many times the width of the spot.
_APERTURE_WIDTH = 2.0


def measure_spot_deficit(
    tile: Tile, prediction: Float32Array, residual: Float32Array, sigmas: Sequence[float]
) -> Float32Array:
    """Measure the flux that a result lacks at each spot that the data show.

    Parameters
    ----------
    tile : Tile
        Supplies the noise model and the back end.
    prediction, residual : array
        The counts that the result predicts, and the observed counts minus those, with no NaN.
    sigmas : sequence of three floats
        The Gaussian width of a spot along Z, Y and X, in pixels; 0 along Z for independent planes.

    Returns
    -------
    array
        The missing flux, in counts, at the peak of each spot, and 0 elsewhere.
    """
    backend, xp = tile.backend, tile.backend.array_namespace
    taps = [compute_gaussian_taps(sigma) for sigma in sigmas]
    deficit, model = (backend.apply_separable_filter(values, taps) for values in (residual, prediction))
    variance = xp.zeros_like(model) + tile.compute_variance(model) + DARK_VARIANCE * tile.has_shot_noise
    variance_factor = _compute_variance_factor(tile, taps)
    # At the border, reflection counts pixels twice, so noise would pass for spots.
    is_candidate = xp.zeros_like(model, dtype=xp.bool)
    interior = tuple(
        slice(margin, size - margin)
        for size, margin in zip(model.shape, (round(1.4 * s) for s in sigmas), strict=True)
    )
    is_candidate[interior] = (deficit * xp.abs(deficit) > _MIN_DEFICIT**2 * variance_factor * variance)[
        interior
    ]
    data = model + deficit
    indices = find_peaks(data, is_candidate, sigmas[0] > 0, backend)
    background = xp.full_like(data[indices], -math.inf)
    ring_deficit = xp.zeros_like(background)
    for y, x in _RING_DIRECTIONS:
        offsets = (0, round(_RING_RADIUS * sigmas[1] * y), round(_RING_RADIUS * sigmas[2] * x))
        background = xp.maximum(background, gather_values(model, indices, offsets, backend))
        ring_deficit += gather_values(deficit, indices, offsets, backend) / len(_RING_DIRECTIONS)
    # What the result lacks around a spot as well is a misfit of the background.
    ring_deficit = xp.clip(ring_deficit, 0, None)
    amplitude, peak_deficit = data[indices] - background - ring_deficit, deficit[indices] - ring_deficit
    # Shot noise is skewed: the variance halfway up the spot gives a Gaussian's false alarm rate.
    peak_variance = variance[indices] + tile.has_shot_noise * (peak_deficit - amplitude / 2)
    sigma = xp.sqrt(variance_factor * xp.clip(peak_variance, 1e-12, None))
    weight = xp.clip((amplitude / sigma - _MIN_SIGNIFICANCE) / (_FULL_SIGNIFICANCE - _MIN_SIGNIFICANCE), 0, 1)
    weight *= xp.clip(2 * (peak_deficit / sigma - _MIN_DEFICIT), 0, 1)
    flux: Float32Array = xp.zeros_like(residual)
    if len(weight) and weight.any():
        # The aperture is the matched filter, smoothed further. Both are normalised to a spot of unit flux.
        extra_taps = [compute_gaussian_taps(math.sqrt(_APERTURE_WIDTH**2 - 1) * sigma) for sigma in sigmas]
        overlaps = [np.correlate(line, line, "full") for line in taps]
        matched_gain = math.prod(float(line.max()) for line in overlaps)
        aperture_gain = math.prod(
            float(np.convolve(*pair).max()) for pair in zip(overlaps, extra_taps, strict=True)
        )
        aperture_deficit = backend.apply_separable_filter(deficit, extra_taps)[indices] - ring_deficit
        # The aperture limits the flux only beyond its own noise, or the minimum would be biased low.
        aperture_deficit += 0.7 * sigma * _APERTURE_WIDTH ** (-sum(map(bool, sigmas)) / 2)
        missing_flux = xp.minimum(peak_deficit / matched_gain, aperture_deficit / aperture_gain)
        flux[indices] = weight * xp.clip(missing_flux, 0, None)
    return flux


def restore_spot_flux(tile: Tile, counts: Float32Array, result: Float32Array) -> None:
    """Raise the faint spots in `result`, the denoised `counts`, to their measured flux, in place.

    A movie is left unchanged: in each frame of a still spot, this would put the frame's noise back.
    """
    if not (tile.is_movie and tile.is_volume):
        depth_sigma, sigma = _SPOT_DEPTH_SIGMA * tile.is_volume, _SPOT_SIGMA
        flux = measure_spot_deficit(tile, result, counts - result, (depth_sigma, sigma, sigma))
        result += apply_gaussian_filter(flux, sigma, depth_sigma, backend=tile.backend)


def _compute_variance_factor(tile: Tile, taps: Sequence[Float64Array]) -> float:
    """Return the variance of the tile's noise after the filter `taps`, over its variance before."""
    radius = max(len(line) for line in taps[1:]) - 1
    rows, columns = (np.pad(np.correlate(line, line, "full"), radius + 1 - len(line)) for line in taps[1:])
    return float(taps[0] @ taps[0]) * float(rows @ tile.correlation.autocorrelation(radius) @ columns)
