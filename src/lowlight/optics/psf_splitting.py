"""Splitting of a large 3-D PSF into a near kernel and a far part that a laterally binned grid can carry."""

import math
from dataclasses import dataclass

import numpy as np

from lowlight.core.slices import get_centred_window
from lowlight.core.types import Float32Array, Float64Array, Shape3D
from lowlight.optics.preprocessing import trim_psf

MAX_UNSPLIT_SHAPE = (33, 65, 65)
"""The largest PSF that methods use whole. Its tiles fit the default memory budget."""
NEAR_SHAPE = (25, 41, 41)
"""The largest near kernel."""
AXIAL_MARGIN = 8
"""The number of planes, before and after a stack, in which the coarse scene may have sources."""
# The taper is 1 within this fraction of the near kernel's radius, and a raised cosine beyond it.
_TAPER_START = 0.4
_BIN_FACTORS = (8, 4, 2)
# A grid carries frequencies up to this many cycles per bin. Above them, the far part is omitted.
_CUTOFF_FREQUENCY = 0.4
# The limit on that omitted part, relative to the whole PSF at the same frequencies, in RMS.
_MAX_OMITTED_RATIO = 0.2


@dataclass(frozen=True, eq=False)
class PsfSplit:
    """A PSF as ``near_fraction * near`` plus a far part. Arrays have the shape (depth, rows, columns).

    The PSF is scaled so that a source in the central plane of the stack has unit flux within the stack.
    """

    near: Float32Array
    """At full resolution, with unit sum."""
    near_fraction: float
    bin_factor: int
    """Pixels per coarse pixel, along Y and X."""
    coarse_psf: Float32Array
    """The whole PSF on the coarse grid."""
    coarse_far: Float32Array
    """Its far part, of the same shape."""


def split_psf(psf: Float32Array, image_shape: Shape3D) -> PsfSplit | None:
    """Split a large 3-D PSF with a smooth taper.

    Parameters
    ----------
    psf : ndarray
        Non-negative, of shape (depth, rows, columns).
    image_shape : tuple of int
        The (depth, rows, columns) of the stack.

    Returns
    -------
    PsfSplit or None
        None if `psf` is a plane, is at most `MAX_UNSPLIT_SHAPE`, or has a far part too sharp to bin.
    """
    if len(psf) == 1 or all(size <= limit for size, limit in zip(psf.shape, MAX_UNSPLIT_SHAPE, strict=True)):
        return None
    far = _crop_to_stack(psf, image_shape)
    # Every plane of a widefield PSF has the same flux, so its sum depends on its arbitrary depth.
    far /= np.float32(far.sum(axis=(1, 2), dtype=float) @ _compute_depth_weights(len(far), image_shape[0]))

    near_window = get_centred_window(far.shape, NEAR_SHAPE)
    z, y, x = np.ix_(*map(_compute_taper, far.shape, NEAR_SHAPE, strict=True))
    near = (far[near_window] * (z * y * x)).astype(np.float32)
    if near.max() < far.max() / 2:  # the focus is not at the centre
        return None
    far[near_window] -= near
    bin_factor = _select_bin_factor(near, far)
    if bin_factor is None:
        return None
    coarse_far = _bin_laterally(far, bin_factor)
    far[near_window] += near
    return PsfSplit(
        trim_psf(near), float(near.sum()), bin_factor, _bin_laterally(far, bin_factor), coarse_far
    )


def limit_psf_to_stack(psf: Float64Array, image_shape: Shape3D) -> Float64Array:
    """Give a PSF the scale that deconvolution gives it, for a blur that conserves flux.

    Parameters
    ----------
    psf : ndarray
        Shape (depth, rows, columns), with unit sum.
    image_shape : tuple of int
        The (depth, rows, columns) of the stack.

    Returns
    -------
    ndarray
        With unit sum: `psf` itself, or its planes within the stack's depth if `split_psf` splits it.
    """
    values = psf.astype(np.float32)
    if split_psf(values, image_shape) is None:
        return psf
    cropped = _crop_to_stack(values, image_shape)
    weights = _compute_depth_weights(len(cropped), image_shape[0])
    kernel = (cropped * weights[:, None, None])[weights > 0]
    return np.asarray(kernel / kernel.sum())


def _compute_depth_weights(psf_depth: int, stack_depth: int) -> Float64Array:
    """Return the fraction of each plane of a PSF that is within the stack, for a source at its centre."""
    return np.clip((stack_depth + 1) / 2 - np.abs(np.arange(psf_depth) - psf_depth // 2), 0, 1)


def _crop_to_stack(psf: Float32Array, image_shape: Shape3D) -> Float32Array:
    """Return a copy of `psf` with the same centre and odd sizes, without what cannot reach the stack."""
    # The haze comes from sources that are at most this far outside the stack.
    margins = (max(AXIAL_MARGIN, NEAR_SHAPE[0] // 2), *MAX_UNSPLIT_SHAPE[1:])
    max_shape = [2 * (size + margin) - 1 for size, margin in zip(image_shape, margins, strict=True)]
    padded = np.pad(psf, [(0, 1 - size % 2) for size in psf.shape])
    return padded[get_centred_window(padded.shape, max_shape)]


def _compute_taper(size: int, near_size: int) -> Float32Array:
    """Return the weights of the near kernel along an axis of the PSF that has `size` samples."""
    if size <= near_size:
        return np.ones(size, np.float32)
    distances = np.abs(np.arange(near_size) - near_size // 2) / (near_size // 2 + 1)
    phases = np.maximum(distances - _TAPER_START, 0) / (1 - _TAPER_START)
    return np.square(np.cos(math.pi / 2 * phases), dtype=np.float32)


def _select_bin_factor(near: Float32Array, far: Float32Array) -> int | None:
    """Return the largest factor whose grid carries `far`, judged on the planes closest to the focus."""
    from scipy import fft

    planes = far[get_centred_window(far.shape[:1], [min(len(far), 2 * NEAR_SHAPE[0] - 1)])]
    shape = [fft.next_fast_len(size, real=True) for size in far.shape[1:]]
    near_power, far_power = (
        sum(np.abs(fft.rfft2(plane, shape)) ** 2 for plane in part) for part in (near, planes)
    )
    frequencies = np.maximum(np.abs(fft.fftfreq(shape[0]))[:, None], fft.rfftfreq(shape[1]))
    # A PSF without any high frequency is compared with 1 % of its whole amplitude instead.
    min_power = 1e-4 * np.sum(near_power)
    for factor in _BIN_FACTORS:
        is_omitted = frequencies > _CUTOFF_FREQUENCY / factor
        omitted_power, reference_power = (
            np.sum(power, where=is_omitted) for power in (far_power, near_power)
        )
        if omitted_power <= _MAX_OMITTED_RATIO**2 * max(reference_power, min_power):
            return factor
    return None


def _bin_laterally(psf: Float32Array, factor: int) -> Float32Array:
    """Sum `psf`, of odd shape, over bins of `factor` x `factor` pixels, one of which is at its centre."""
    matrices = []
    for size in psf.shape[1:]:
        radius = math.ceil((size // 2 + 0.5) / factor - 0.5)
        distances = np.abs(np.arange(size) - size // 2 - factor * np.arange(-radius, radius + 1)[:, None])
        matrices.append(np.clip((factor + 1) / 2 - distances, 0, 1).astype(np.float32))
    return np.asarray(matrices[0] @ psf @ matrices[1].T)
