"""Dictionary learning and sparse approximation on the overlapping, mean-subtracted patches of a block."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from lowlight.core.parallel import map_in_threads
from lowlight.core.progress import ExecutionContext, ProgressCallback, ignore_progress
from lowlight.core.slices import make_window
from lowlight.core.types import Float32Array, IntArray, Shape3D
from lowlight.kernels.separable_filter import correlate_in_place
from lowlight.kernels.simd import allocate_aligned
from lowlight.kernels.sparse_patches import (
    MAX_PATCH_ATOM_COUNT,
    PATCH_SIZE,
    RUN_LENGTH,
    aggregate_patches,
    extract_patches,
)
from lowlight.operators.filters import pad_symmetric
from lowlight.sparse.dictionary import Dictionary
from lowlight.sparse.ksvd import learn_atoms
from lowlight.sparse.omp import SparseCoder

_PATCHES_PER_CHUNK = 2048  # so that a chunk stays in the L2 cache
_BAND_ROW_COUNT = 16  # more than a patch's height, so that alternate bands do not overlap
_MAX_TRAINING_PATCH_COUNT = 40_000  # bounds the time of learning
_LEARNING_ITERATION_COUNT = 30  # as in Shi et al.; 0.15 dB better than 10
_KAISER_BETA = 2.0  # of the window over each patch


class StoppingCriteria(NamedTuple):
    """When the pursuit of a patch stops. Both fields are in noise sigmas."""

    tolerance: float
    """The RMS residual at which no more atoms are added."""
    threshold: float = 0.0
    """The minimum coefficient for which an atom is added."""

    @property
    def min_error_reduction(self) -> float:
        """The squared threshold, relative to the squared residual of a patch at the tolerance."""
        return self.threshold**2 / (PATCH_SIZE * self.tolerance**2)


class _PatchExtractor:
    """Reads the patches of a contiguous block, each addressed by the flat index of its corner."""

    def __init__(self, image: Float32Array, variance: Float32Array | None, patch_shape: Shape3D):
        self._image, (_, row_count, column_count) = image, image.shape
        z, y, x = np.ogrid[: patch_shape[0], : patch_shape[1], : patch_shape[2] : RUN_LENGTH]
        self.run_offsets = ((z * row_count + y) * column_count + x).ravel()
        self._noise_energy = None if variance is None else np.array(variance, np.float32, order="C")
        if self._noise_energy is not None:
            correlate_in_place(self._noise_energy, [np.ones(size) for size in patch_shape])

    def compute_corners(self, planes: IntArray, rows: IntArray, columns: IntArray) -> IntArray:
        _, row_count, column_count = self._image.shape
        return np.ravel((planes[:, None, None] * row_count + rows[:, None]) * column_count + columns)

    def extract_signals(self, corners: IntArray) -> tuple[Float32Array, Float32Array]:
        """Return the mean-subtracted patches, and their means."""
        signals, means = np.empty((len(corners), PATCH_SIZE), np.float32), np.empty(len(corners), np.float32)
        extract_patches(self._image.reshape(-1), corners, self.run_offsets, signals, means)
        return signals, means

    def get_noise_energy(self, corners: IntArray) -> np.float32 | Float32Array:
        """Return the variance summed over each patch."""
        return (
            np.float32(PATCH_SIZE) if self._noise_energy is None else self._noise_energy.reshape(-1)[corners]
        )


def learn_dictionary(
    images: Sequence[Float32Array],
    variances: Sequence[Float32Array] | None,
    patch_shape: Shape3D,
    criteria: StoppingCriteria,
    context: ExecutionContext,
) -> Dictionary:
    """Run K-SVD on a bounded random sample of the patches of `images`, starting from the DCT dictionary.

    Parameters
    ----------
    images : sequence of ndarray
        Blocks of shape (depth, rows, columns). Patches that contain NaN are excluded.
    variances : sequence of ndarray, or None
        The noise variance of each pixel of each image, in the image's squared units. None means 1.
    patch_shape : tuple of int
        `PLANE_PATCH` or `VOLUME_PATCH`.
    criteria : StoppingCriteria
    context : ExecutionContext

    Returns
    -------
    Dictionary
    """
    tolerance = PATCH_SIZE * criteria.tolerance**2
    rng, signal_sets = np.random.default_rng(0), [np.empty((0, PATCH_SIZE), np.float32)]
    for image, variance in zip_longest(images, variances or ()):
        corner_counts = [length - size + 1 for length, size in zip(image.shape, patch_shape, strict=True)]
        if min(corner_counts) < 1:
            continue
        extractor = _PatchExtractor(np.ascontiguousarray(image, np.float32), variance, patch_shape)
        corners = extractor.compute_corners(*(np.arange(count) for count in corner_counts))
        corners = np.sort(rng.permutation(corners)[: 4 * _MAX_TRAINING_PATCH_COUNT // len(images)])
        sigmas = np.sqrt(extractor.get_noise_energy(corners) / PATCH_SIZE).reshape(-1, 1)
        signals, _ = extractor.extract_signals(corners)
        signals /= sigmas
        signal_sets.append(signals[np.einsum("ij,ij->i", signals, signals) > tolerance])
    signals = np.concatenate(signal_sets)
    signals = signals[np.sort(rng.permutation(len(signals))[:_MAX_TRAINING_PATCH_COUNT])]
    atoms = learn_atoms(
        signals, Dictionary.dct(patch_shape).atoms, _LEARNING_ITERATION_COUNT, MAX_PATCH_ATOM_COUNT,
        tolerance, criteria.min_error_reduction, context,
    )  # fmt: skip
    return Dictionary(atoms.reshape(-1, *patch_shape))


class PatchApproximator:
    """Reconstructs blocks from the sparse codes of their patches: Σ wᵢRᵢᵀDαᵢ / Σ wᵢRᵢᵀRᵢ.

    A patch with fewer atoms retains less noise, so its weight wᵢ is 1 / (1 + its number of atoms).

    Parameters
    ----------
    dictionary : Dictionary
    worker_count : int
        The number of threads. It does not change the result.
    """

    def __init__(self, dictionary: Dictionary, worker_count: int = 1):
        self._patch_shape, self._worker_count = dictionary.patch, worker_count
        self._coder = SparseCoder(dictionary.atoms)
        self._tapers = [np.kaiser(size, _KAISER_BETA) for size in self._patch_shape]
        self._window = allocate_aligned(PATCH_SIZE)
        self._window[:] = np.einsum("i,j,k->ijk", *self._tapers).ravel()
        self._weight_by_count = (1 / (1 + np.arange(MAX_PATCH_ATOM_COUNT + 1))).astype(np.float32)

    def approximate_block(
        self,
        block: Float32Array,
        criteria: StoppingCriteria,
        variance: Float32Array | None = None,
        stride: Shape3D = (1, 1, 1),
        phase: Shape3D = (0, 0, 0),
        report_progress: ProgressCallback = ignore_progress,
    ) -> Float32Array:
        """Replace each patch of `block` by its sparse approximation, and average the overlaps.

        Parameters
        ----------
        block : ndarray
            Shape (depth, rows, columns), with no NaN.
        criteria : StoppingCriteria
        variance : ndarray, optional
            The noise variance of each pixel, in squared units of `block`; 1 by default.
        stride : tuple of int
            The distance between patches along each axis in pixels, at most the patch's size.
        phase : tuple of int
            The offset of the lattice of patches, in pixels, modulo `stride`.
        report_progress : callable

        Returns
        -------
        ndarray
            The approximation, with the shape of `block`.
        """
        margins = [(size - 1, size - 1) for size in self._patch_shape]
        image = pad_symmetric(block, margins)
        padded_variance = None if variance is None else pad_symmetric(variance, margins)
        extractor = _PatchExtractor(image, padded_variance, self._patch_shape)
        del padded_variance  # the extractor holds a copy
        planes, rows, columns = (
            np.arange(start % step, length + size - 1, step) if size > 1 else np.arange(length)
            for start, step, length, size in zip(phase, stride, block.shape, self._patch_shape, strict=True)
        )
        # Consecutive patches must not overlap: loading partly stored vectors stalls store forwarding.
        columns = columns[np.argsort(columns % 8, kind="stable")]
        sums = np.zeros(image.shape, np.float32)
        # A weight is stored at its patch's last pixel, so `correlate_in_place` spreads it over the patch.
        weights = np.zeros((len(image) + self._patch_shape[0], *image.shape[1:]), np.float32)
        shifted_weights = weights.reshape(-1)[int(extractor.run_offsets[-1]) + RUN_LENGTH - 1 :]
        bands = np.split(rows, range(_BAND_ROW_COUNT, len(rows), _BAND_ROW_COUNT))
        completed_bands: list[IntArray] = []

        def approximate_band(band: IntArray) -> None:
            band_corners = extractor.compute_corners(planes, band, columns)
            for corners in np.array_split(band_corners, math.ceil(len(band_corners) / _PATCHES_PER_CHUNK)):
                report_progress(len(completed_bands) / len(bands))
                signals, means = extractor.extract_signals(corners)
                tolerances = extractor.get_noise_energy(corners) * np.float32(criteria.tolerance**2)
                code = self._coder.encode_signals(
                    signals, MAX_PATCH_ATOM_COUNT, tolerances, criteria.min_error_reduction
                )
                aggregate_patches(
                    self._coder.atoms, *code, signals, means, corners, extractor.run_offsets, self._window,
                    self._weight_by_count, sums, shifted_weights,
                )  # fmt: skip
            completed_bands.append(band)

        # Alternate bands run concurrently: their patches do not overlap, so the summation order is fixed.
        for parity in (0, 1):
            map_in_threads(approximate_band, bands[parity::2], self._worker_count)
        correlate_in_place(weights, self._tapers)
        interior = make_window((before for before, _ in margins), block.shape)
        return sums[interior] / weights[interior]
