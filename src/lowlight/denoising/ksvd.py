"""K-SVD denoising (Elad and Aharon 2006) with the Anscombe transform."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from lowlight.backends import Backend
from lowlight.core.progress import ExecutionContext
from lowlight.core.types import Float32Array, Shape3D
from lowlight.denoising.variance_stabilisation import denoise_with_anscombe
from lowlight.noise.model import Correlation
from lowlight.operators.filters import apply_gaussian_filter, pad_symmetric
from lowlight.restoration import Method, Tile, TileRequirements
from lowlight.sparse.dictionary import VOLUME_PATCH, Dictionary, get_patch_shape
from lowlight.sparse.patches import PatchApproximator, StoppingCriteria, learn_dictionary

# The best of a coarse grid search on photographs at 2 to 120 photons. Stopping a pursuit on the size of
# the next coefficient gained 0.3 dB over stopping on the residual, and the second pass gained 0.25 dB.
_LEARNING_CRITERIA = StoppingCriteria(0.8, 4.0)
_FIRST_PASS_CRITERIA = StoppingCriteria(0.7, 3.4)
_SECOND_PASS_CRITERIA = StoppingCriteria(0.2, 2.0)
_RESIDUAL_FEEDBACK = np.float32(0.5)  # the fraction of the first pass's residual added to the second's input
# Features wider than this sigma, in pixels, come from a 2 x 2 binned copy, where patches are twice as wide.
_COARSE_SCALE_SIGMA = 1.5


@dataclass(frozen=True)
class KsvdDenoiser(Method):
    """Approximates each patch by the atoms of a learned dictionary whose coefficients exceed its noise."""

    name: ClassVar[str] = "ksvd"
    dictionary: Dictionary | None = None
    """Learned from the image if None. A path or a recorded dict is converted to a `Dictionary`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dictionary", Dictionary.from_setting(self.dictionary))

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "dictionary": self.dictionary and self.dictionary.to_dict()}

    def get_sample_request(self, is_volume: bool) -> tuple[Shape3D, int]:
        if self.dictionary:  # only the sample's depth is needed, to validate the patch shape
            return (VOLUME_PATCH[0], 1, 1), 1
        return ((16, 64, 64), 6) if is_volume else ((1, 256, 256), 6)

    def tune_parameters(self, samples: Sequence[Tile], context: ExecutionContext) -> Self:
        depth = len(samples[0].counts)
        if self.dictionary:
            self.dictionary.validate_depth(depth)
            return self
        images: list[Float32Array] = []
        for tile in samples:
            noisy = np.where(np.isnan(tile.counts), np.float32("nan"), _stabilise_counts(tile))
            images.append(np.divide(noisy, _compute_atom_sigma(tile.correlation, 1)))
            images.append(
                np.divide(_bin_pixels(noisy, tile.backend), _compute_atom_sigma(tile.correlation, 2))
            )
        dictionary = learn_dictionary(images, None, get_patch_shape(depth), _LEARNING_CRITERIA, context)
        return replace(self, dictionary=dictionary)

    def get_requirements(self, is_volume: bool) -> TileRequirements:
        # Two passes on binned pixels span four patches, but the effect beyond three is negligible.
        if self.dictionary and self.dictionary.patch == VOLUME_PATCH:
            return TileRequirements((6, 16, 16), bytes_per_voxel=52, alignment=(2, 4, 4), fixed_bytes=3.5e6)
        return TileRequirements((0, 32, 32), bytes_per_voxel=52, alignment=(1, 4, 4), fixed_bytes=1.5e6)

    def restore_tile(self, tile: Tile, context: ExecutionContext) -> Float32Array:
        if self.dictionary is None:
            raise ValueError("dictionary is None; call tune_parameters before restore_tile")
        approximator, backend = PatchApproximator(self.dictionary, context.worker_count), tile.backend
        first_stride = (2 if self.dictionary.patch == VOLUME_PATCH else 1, 2, 2)

        def run_two_passes(noisy: Float32Array, binning: int, stage: ExecutionContext) -> Float32Array:
            sigma = _compute_atom_sigma(tile.correlation, binning)
            noisy = noisy / sigma
            report_first_pass = stage.with_progress_range(0, 0.2).report_progress
            estimate = approximator.approximate_block(
                noisy, _FIRST_PASS_CRITERIA, stride=first_stride, report_progress=report_first_pass
            )
            estimate += _RESIDUAL_FEEDBACK * (noisy - estimate)
            report_second_pass = stage.with_progress_range(0.2, 1).report_progress
            return sigma * approximator.approximate_block(
                estimate, _SECOND_PASS_CRITERIA, report_progress=report_second_pass
            )

        def denoise_block(noisy: Float32Array) -> Float32Array:
            fine = run_two_passes(noisy, 1, context.with_progress_range(0, 0.75))
            coarse = run_two_passes(_bin_pixels(noisy, backend), 2, context.with_progress_range(0.75, 1))
            difference = (coarse - _bin_pixels(fine, backend)) / 2
            _, row_count, column_count = noisy.shape
            upsampled = difference.repeat(2, 1).repeat(2, 2)[:, :row_count, :column_count]
            return fine + apply_gaussian_filter(upsampled, _COARSE_SCALE_SIGMA, backend=backend)

        return denoise_with_anscombe(tile, denoise_block)


def _stabilise_counts(tile: Tile) -> Float32Array:
    """Return the block that `denoise_with_anscombe` passes to its denoiser."""
    blocks = []

    def record_block(block: Float32Array) -> Float32Array:
        blocks.append(block)
        return block

    denoise_with_anscombe(tile, record_block)
    return blocks[0]


def _bin_pixels(block: Float32Array, backend: Backend) -> Float32Array:
    """Return half the sum of each 2 x 2 pixels, which preserves the sigma of white noise."""
    _, row_count, column_count = block.shape
    padded = pad_symmetric(block, [(0, 0), (0, row_count % 2), (0, column_count % 2)], backend=backend)
    row_sums = padded[:, ::2] + padded[:, 1::2]
    return np.asarray((row_sums[..., ::2] + row_sums[..., 1::2]) / 2, np.float32)


def _compute_atom_sigma(correlation: Correlation, binning: int) -> np.float32:
    """Return the sigma of correlated unit noise in a smooth atom, modelled as a square of 3 binned pixels."""
    width = 3 * binning
    overlaps = 1 - np.abs(np.arange(-width, width + 1)) / width
    return np.float32(math.sqrt(overlaps @ correlation.autocorrelation(width) @ overlaps))
