"""Noise estimation from the flattest blocks of single images."""

from dataclasses import replace

import numpy as np

from lowlight.core.types import FloatArray
from lowlight.noise.blind.block_dct import BLOCK_SIZE, DctBlocks, transform_blocks
from lowlight.noise.blind.dense_scene import fit_dense_scene, is_dense_scene, is_source_like
from lowlight.noise.blind.interlacing import (
    align_alternate_lines,
    find_interlaced_axis,
    split_alternate_lines,
)
from lowlight.noise.blind.model_selection import build_channel_fit
from lowlight.noise.blind.variance_curve import MIN_BLOCK_COUNT, measure_block_curve, measure_difference_curve
from lowlight.noise.model import Correlation
from lowlight.noise.quantisation import measure_intensity_range
from lowlight.noise.results import ChannelFit

# A small sample is split on up to four shifted grids, up to about the cost of one 512 × 512 plane. That
# reduced the error of the gain by 20 %. The blocks overlap: four grids equal about 1.4 independent ones.
_MAX_SHIFTED_PIXELS = 320_000
_GRID_SHIFTS = ((0, 0), (4, 4), (0, 4), (4, 0))
# JPEG blocks are detected if differences across every eighth row and column exceed the others by this factor.
_JPEG_DIFFERENCE_RATIO = 1.2
_JPEG_WARNING = "the pixels show the 8 × 8 blocks of JPEG compression, which alters noise; use the raw image"
_INTERLACED_NOTE = "alternate lines differ, as in a bidirectional scan; the estimate allows for that"


def fit_blind(planes: FloatArray, offset: float | None = None) -> ChannelFit:
    """Estimate the noise model and its correlation from the DCT of 8 × 8 blocks.

    Parameters
    ----------
    planes : ndarray
        Shape (planes, rows, columns), in ADU. NaN marks missing pixels.
    offset : float, optional
        The detector's offset, in ADU.
    """
    intensity_range = measure_intensity_range(planes)
    if intensity_range is None:
        return ChannelFit(None, "blind")
    normalised = intensity_range.normalise_values(planes)
    grid_count = max(count for count in (1, 2, 4) if count == 1 or count * planes.size <= _MAX_SHIFTED_PIXELS)
    has_jpeg_blocks = _has_jpeg_blocks(normalised[0])
    normalised, blocks, notes = _transform_aligned_blocks(normalised, grid_count)
    if len(blocks) < MIN_BLOCK_COUNT * grid_count:
        curve = measure_difference_curve(normalised, intensity_range)
        fit = build_channel_fit(curve, intensity_range, Correlation(), "blind", offset)
    else:
        curve, correlation = measure_block_curve(blocks, intensity_range, redundancy=grid_count**0.75)
        is_dense = is_dense_scene(blocks, curve, correlation)
        dense_fit = (
            fit_dense_scene(normalised, intensity_range, offset, is_source_like(correlation))
            if is_dense
            else None
        )
        fit = dense_fit or build_channel_fit(curve, intensity_range, correlation, "blind", offset)
    warning_messages = (*fit.warnings, _JPEG_WARNING) if has_jpeg_blocks else fit.warnings
    return replace(fit, warnings=warning_messages, notes=(*notes, *fit.notes))


def _transform_aligned_blocks(planes: FloatArray, grid_count: int) -> tuple[FloatArray, DctBlocks, list[str]]:
    """Return `planes` without interlacing, their blocks, and a note if they were interlaced."""
    blocks, notes = transform_blocks(_stack_shifted_copies(planes, grid_count)), []
    # Lines that still differ after alignment have a varying offset, or are of a colour mosaic in both axes.
    for remove_interlacing in (align_alternate_lines, split_alternate_lines, split_alternate_lines):
        if len(blocks) < 4 * MIN_BLOCK_COUNT * grid_count or not (axis := find_interlaced_axis(blocks)):
            break
        planes, notes = remove_interlacing(planes, axis), [_INTERLACED_NOTE]
        blocks = transform_blocks(_stack_shifted_copies(planes, grid_count))
    return planes, blocks, notes


def _stack_shifted_copies(planes: FloatArray, grid_count: int) -> FloatArray:
    if grid_count == 1:
        return planes
    copies = np.full((grid_count, *planes.shape), np.nan, planes.dtype)
    for target, (shift_y, shift_x) in zip(copies, _GRID_SHIFTS, strict=False):
        shifted = planes[:, shift_y:, shift_x:]
        target[:, : shifted.shape[1], : shifted.shape[2]] = shifted
    return copies.reshape(-1, *planes.shape[1:])


def _has_jpeg_blocks(plane: FloatArray) -> bool:
    if min(plane.shape) < 12 * BLOCK_SIZE:
        return False
    for rows in (plane[:257, :256], plane[:256, :257].T):
        differences = np.fmin(np.abs(np.diff(rows, axis=0)), 1).mean(1)
        periods = differences[: len(differences) // BLOCK_SIZE * BLOCK_SIZE].reshape(-1, BLOCK_SIZE)
        # The median over the periods is robust to a few real edges.
        phase_differences = np.sort(np.median(periods, axis=0))
        if not phase_differences[-1] > _JPEG_DIFFERENCE_RATIO * phase_differences[-2]:
            return False
    return True
