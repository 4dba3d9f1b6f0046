"""The tests that choose, from a bounded sample, which defects of a channel are corrected."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lowlight.artifacts.bad_lines import find_bad_rows
from lowlight.artifacts.noise_floor import estimate_noise_floor
from lowlight.artifacts.scan_offset import measure_scan_offset
from lowlight.artifacts.spikes import compute_spike_density, estimate_spike_settings
from lowlight.artifacts.static_defects import (
    MIN_FRAME_COUNT,
    FrameStatistics,
    PlaneDenoiser,
    accumulate_statistics,
    estimate_pattern,
    find_static_pixels,
    measure_pattern_sigma,
)
from lowlight.artifacts.stripe_offsets import estimate_row_offsets
from lowlight.artifacts.stripes import measure_stripe_sigma
from lowlight.core.slices import get_full_window
from lowlight.core.types import Array, BoolArray, FloatArray, Window
from lowlight.noise.model import NoiseModel
from lowlight.tiling.dataset import Dataset
from lowlight.tiling.defect_corrector import MIN_STATIC_FRAME_COUNT, PlaneCorrector, StaticDefects
from lowlight.tiling.defect_settings import DEFECT_BITS, DEFECT_KINDS, ChannelDefects
from lowlight.tiling.defect_source import read_aligned_planes
from lowlight.tiling.sampling import compute_signal_score, select_sample_windows
lazy from lowlight.kernels.defect_repair import interpolate_defects

# The sample is a megapixel: it shows stripes of a tenth of the noise's sigma, and a pattern of a fifth.
_WINDOW_SHAPE, _WINDOW_COUNT = (1, 256, 256), 16
# Static offsets are averaged over this many planes, if they hold at most this many voxels.
_MAX_FRAME_COUNT, _MAX_STATIC_VOXEL_COUNT = 256, 2**26
# The statistics of a plane take about 40 bytes per pixel. A larger plane is a mosaic, not a sensor.
_MAX_STATIC_PLANE_SIZE = 2**24
# An extreme value that this fraction of the sample shares is saturation or padding.
_MIN_CLIPPED_FRACTION = 5e-4
_SPIKE_BITS = DEFECT_BITS["hot_pixels"] | DEFECT_BITS["cosmic_rays"]


def select_defect_windows(dataset: Dataset, channel_index: int) -> list[Window]:
    """Return the image windows of one shape, in a dataset of planes, on which the tests run."""
    windows = dataset.layout.get_sample_windows(channel_index, _WINDOW_SHAPE, _WINDOW_COUNT)
    if len(windows) < _WINDOW_COUNT:  # they cover the channel
        return windows
    # Defects show best on an empty background, so a search for signal is needed only if there is no noise.
    if any(compute_signal_score(dataset.read_block(window)) >= 0 for window in windows):
        return windows
    return select_sample_windows(dataset, channel_index, _WINDOW_SHAPE, _WINDOW_COUNT)


def select_channel_settings(
    dataset: Dataset,
    windows: Sequence[Window],
    kinds: frozenset[str],
    psf: Array | None = None,
    model: NoiseModel | None = None,
) -> ChannelDefects | None:
    """Test one channel for each of `kinds`.

    Parameters
    ----------
    dataset : Dataset
        Without a depth axis.
    windows : sequence of tuple of slice
        From `select_defect_windows`.
    kinds : frozenset of str
        A subset of `DEFECT_KINDS`.
    psf : ndarray, optional
        Shape (depth, rows, columns): the limit on sharpness.
    model : NoiseModel, optional
        The model that the user gave. Its gain is the amplitude of a single photon.

    Returns
    -------
    ChannelDefects or None
        None if the sample has no measurable noise, from which a defect could differ.
    """
    layout, gain = dataset.layout, model.gain or None if model else None
    planes, is_stack = _read_planes(dataset, windows, 0), layout.image_count >= MIN_FRAME_COUNT
    if (noise := estimate_noise_floor(planes, gain, is_stack)) is None:
        return None
    scan_offset = 0.0
    if "scan_offset" in kinds:
        parities = [layout.get_spatial_slices(window)[1].start % 2 for window in windows]
        row_count = planes.shape[1] - max(parities)
        aligned = np.array([plane[n : n + row_count] for plane, n in zip(planes, parities, strict=True)])
        if scan_offset := measure_scan_offset(aligned, noise.base_sigma):
            planes = _read_planes(dataset, windows, scan_offset)
            noise = estimate_noise_floor(planes, gain, is_stack) or noise
    settings = ChannelDefects(
        noise,
        estimate_spike_settings(
            planes, noise, psf, planes.size == layout.image_count * math.prod(layout.image_shape)
        ),
        scan_offset,
        clipping_levels=_find_clipping_levels(
            planes, dataset.source.dtype, noise.base_level / noise.base_sigma
        ),
        is_calibrated=bool(model and model.maps),
    )
    frames = None
    if (
        layout.image_count >= MIN_STATIC_FRAME_COUNT
        and math.prod(layout.image_shape) <= _MAX_STATIC_PLANE_SIZE
        and not settings.is_calibrated
    ):
        frames = _read_frames(dataset, windows, planes, scan_offset)
    if "stripes" in kinds:
        settings = replace(settings, stripe_sigmas=_measure_stripes(planes, frames, settings))
    if frames is None or not kinds & {"hot_pixels", "stripes", "fixed_pattern", "cosmic_rays"}:
        return settings
    return _select_static_settings(dataset, frames, settings, kinds)


def create_corrector(
    dataset: Dataset,
    channel_index: int,
    settings: ChannelDefects,
    kinds: frozenset[str],
    denoise: PlaneDenoiser,
) -> PlaneCorrector:
    """Return the corrector of one channel of a dataset of planes, with its static defects measured."""
    layout = dataset.layout
    corrector = PlaneCorrector(settings, kinds, layout.image_count)
    frame_count = min(settings.static_frame_count, layout.image_count)
    frame_corrector = replace(corrector, kinds=frozenset(DEFECT_KINDS))

    def iterate_frames() -> Iterator[tuple[FloatArray, BoolArray]]:
        for index in range(frame_count):
            image_index = (2 * index + 1) * layout.image_count // (2 * frame_count)
            window = layout.get_window(channel_index, image_index, get_full_window(layout.image_shape))
            block = read_aligned_planes(dataset, window, settings.scan_offset)
            bits = frame_corrector.correct_planes(block)
            yield block[0], bits[0] & _SPIKE_BITS != 0

    if statistics := accumulate_statistics(iterate_frames(), frame_count, settings.noise):
        return replace(corrector, static=_measure_static_defects(statistics, settings, kinds, denoise))
    return corrector


def _read_planes(dataset: Dataset, windows: Sequence[Window], scan_offset: float) -> FloatArray:
    return np.concatenate([read_aligned_planes(dataset, window, scan_offset) for window in windows])


def _read_frames(
    dataset: Dataset, windows: Sequence[Window], planes: FloatArray, scan_offset: float
) -> FloatArray:
    """Return one region of up to `_WINDOW_COUNT` different planes, in order. `planes` holds `windows`."""
    layout = dataset.layout
    slices = layout.get_spatial_slices(windows[0])
    frame_windows = {layout.replace_spatial_slices(window, slices) for window in windows}
    channel_index = layout.get_channel_index(windows[0])
    for window in layout.get_sample_windows(channel_index, layout.image_shape, _WINDOW_COUNT):
        if len(frame_windows) < _WINDOW_COUNT:
            frame_windows.add(layout.replace_spatial_slices(window, slices))
    sampled = dict(zip(windows, planes[:, None], strict=True))
    return np.concatenate([
        sampled[window] if window in sampled else read_aligned_planes(dataset, window, scan_offset)
        for window in sorted(frame_windows)
    ])  # fmt: skip


def _find_clipping_levels(planes: FloatArray, dtype: np.dtype, base_sigma_count: float) -> tuple[float, ...]:
    """Return the values of saturation and padding. `base_sigma_count` is the base level over its sigma."""
    extremes = (np.fmin.reduce(planes, axis=None), np.fmax.reduce(planes, axis=None))
    min_count = max(_MIN_CLIPPED_FRACTION * planes.size, 16)
    levels = {float(level) for level in extremes if np.count_nonzero(planes == level) >= min_count}
    if dtype.kind in "iu":
        levels.add(float(np.iinfo(dtype).max))
    if base_sigma_count > 8:
        levels.add(0.0)
    return tuple(sorted(levels))


def _measure_stripes(
    planes: FloatArray, frames: FloatArray | None, settings: ChannelDefects
) -> tuple[float, float]:
    """Return the sigmas of the row and column offsets that must be estimated in each plane."""
    if settings.is_calibrated:
        return 0.0, 0.0
    has_static_stage = frames is not None and len(frames) >= MIN_FRAME_COUNT
    varying = planes
    if frames is not None and has_static_stage:  # static stripes are measured better in the mean
        varying = (frames[1::2] / 2 - frames[:-1:2] / 2) * math.sqrt(2)
    sigmas = []
    for dim in (1, 2):
        sigma = measure_stripe_sigma(varying.swapaxes(1, dim), settings.noise.base_sigma)
        if sigma and has_static_stage:
            sigma = max(sigma, measure_stripe_sigma(planes.swapaxes(1, dim), settings.noise.base_sigma))
        sigmas.append(sigma)
    return sigmas[0], sigmas[1]


def _select_static_settings(
    dataset: Dataset, frames: FloatArray, settings: ChannelDefects, kinds: frozenset[str]
) -> ChannelDefects:
    """Return `settings` with the number of planes to read for the static defects that `frames` show."""
    layout = dataset.layout
    bits = PlaneCorrector(settings, frozenset(DEFECT_KINDS), layout.image_count).correct_planes(frames)
    spike_mask = bits & _SPIKE_BITS != 0
    statistics = accumulate_statistics(zip(frames, spike_mask, strict=True), len(frames), settings.noise)
    if statistics is None:
        return settings
    static = _measure_static_defects(statistics, settings, kinds, None)
    frame_count = _WINDOW_COUNT if static.bits.any() or spike_mask.any() or settings.spikes.density else 0
    if static.pattern_sigma or any(static.stripe_sigmas):
        frame_limit = max(_MAX_STATIC_VOXEL_COUNT // math.prod(layout.image_shape), 2 * _WINDOW_COUNT)
        frame_count = min(_MAX_FRAME_COUNT, frame_limit)
    if settings.spikes.density and len(frames) >= MIN_FRAME_COUNT:  # hot pixels imply no faint cosmic rays
        transient_count = int(np.count_nonzero(spike_mask & (static.bits & _SPIKE_BITS == 0)))
        spikes = replace(settings.spikes, density=compute_spike_density(transient_count, frames.size))
        settings = replace(settings, spikes=spikes)
    return replace(settings, static_frame_count=min(layout.image_count, frame_count))


def _measure_static_defects(
    statistics: FrameStatistics,
    settings: ChannelDefects,
    kinds: frozenset[str],
    denoise: PlaneDenoiser | None,
) -> StaticDefects:
    """Return the static defects among `kinds`. Without `denoise`, the pattern is tested but not estimated."""
    hot_mask = find_static_pixels(statistics, settings.noise, settings.spikes)
    bits = (hot_mask * DEFECT_BITS["hot_pixels"]).astype(np.uint8)
    mean, scale = statistics.mean, settings.noise.base_sigma
    noise = (
        estimate_noise_floor(mean[None], known_gain=0) if statistics.frame_count >= MIN_FRAME_COUNT else None
    )
    if noise is None:
        return StaticDefects(bits, None, (0.0, 0.0), 0.0)
    offsets, sigmas, line_mask = np.zeros_like(mean), [0.0, 0.0], np.zeros_like(hot_mask)
    for dim in range(2):  # the views make the lines of `dim` rows
        plane = mean.swapaxes(0, dim)
        sigma = measure_stripe_sigma(plane[None], max(noise.base_sigma, 1))
        is_bad = find_bad_rows(plane, noise, sigma)
        line_mask.swapaxes(0, dim)[is_bad] = True
        if sigma and "stripes" in kinds:
            valid_plane = np.where(is_bad[:, None], np.nan, plane)
            offsets.swapaxes(0, dim)[...] += estimate_row_offsets(valid_plane, sigma, noise.base_sigma)[
                :, None
            ]
            sigmas[dim] = sigma * scale
            bits |= DEFECT_BITS["stripes"]
    if kinds & {"hot_pixels", "stripes"}:
        bits[line_mask] |= DEFECT_BITS["bad_lines"]
    half_means = statistics.half_means - offsets
    interpolate_defects(half_means, np.array([hot_mask | line_mask] * 2), noise.base_sigma)
    statistics = replace(statistics, half_means=half_means)
    pattern_sigma = measure_pattern_sigma(statistics) if "fixed_pattern" in kinds else 0.0
    if pattern_sigma and denoise:
        offsets += estimate_pattern(statistics, pattern_sigma, denoise)
        bits |= DEFECT_BITS["fixed_pattern"]
    has_offsets = pattern_sigma or any(sigmas)
    return StaticDefects(
        bits, offsets if has_offsets else None, (sigmas[0], sigmas[1]), pattern_sigma * scale
    )
