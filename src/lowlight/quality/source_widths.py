"""The widths and fluxes of point sources, before and after a restoration."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowlight.core.slices import expand_window, make_window
from lowlight.core.types import Float32Array, Float64Array, Window
from lowlight.optics.point_sources import Source, detect_sources, measure_fwhm, select_point_sources

# One or two compact objects of a similar size are as likely to be resolved.
_MIN_SOURCE_COUNT = 3
# Half sides, in FWHMs of the input, of the aperture and of the box whose median is the local background.
_APERTURE_RADIUS, _BACKGROUND_RADIUS = 1, 3


@dataclass(frozen=True)
class SourceMeasurement:
    """Medians over the point sources of an input. Widths are in pixels, along ZYX or YX."""

    count: int
    fwhm_before: tuple[float, ...]
    fwhm_after: tuple[float, ...]
    flux_ratio: float
    """The flux that the result predicts within one FWHM of a source, over the input's."""


def measure_sources(
    inputs: Sequence[Float32Array], results: Sequence[Float32Array], predictions: Sequence[Float32Array]
) -> SourceMeasurement | None:
    """Measure the point sources that `inputs` show; a source that only a result shows is not counted.

    Parameters
    ----------
    inputs, results, predictions : sequence of ndarray
        YX or ZYX blocks in the same units. A prediction is the result, blurred by the PSF if there is one.

    Returns
    -------
    SourceMeasurement or None
        None if there are too few point sources.
    """
    block_indices = {source: index for index, block in enumerate(inputs) for source in detect_sources(block)}
    fwhms, flux_ratios = [], []
    for source in select_point_sources(list(block_indices)):
        before, after, prediction = (
            blocks[block_indices[source]] for blocks in (inputs, results, predictions)
        )
        if np.isfinite(fwhm := _measure_restored_fwhm(after, source)).all():
            aperture = _get_box(source, _APERTURE_RADIUS)
            background = np.nanmedian(prediction[_get_box(source, _BACKGROUND_RADIUS)])
            deficit = np.nansum(before[aperture] - prediction[aperture])
            flux_ratios.append(1 - deficit / np.nansum(before[aperture] - background))
            fwhms.append([source.fwhm, fwhm])
    if len(fwhms) < _MIN_SOURCE_COUNT:
        return None
    fwhm_before, fwhm_after = map(tuple, np.median(fwhms, axis=0).tolist())
    return SourceMeasurement(len(fwhms), fwhm_before, fwhm_after, float(np.median(flux_ratios)))


def _measure_restored_fwhm(result: Float32Array, source: Source) -> Float64Array:
    core = _get_box(source, 0.3)
    if np.isnan(result[core]).any():
        return np.full(result.ndim, np.nan)
    peak_offsets = np.unravel_index(result[core].argmax(), result[core].shape)
    peak_index = [part.start + int(offset) for part, offset in zip(core, peak_offsets, strict=True)]
    return measure_fwhm(result - np.nanmedian(result[_get_box(source, _BACKGROUND_RADIUS)]), peak_index)


def _get_box(source: Source, radius: float) -> Window:
    """Return the window within `radius` FWHMs of the peak of `source`."""
    margins = np.ceil(radius * source.fwhm).astype(int).tolist()
    return expand_window(make_window(source.peak_index, [1] * source.image.ndim), margins, source.image.shape)
