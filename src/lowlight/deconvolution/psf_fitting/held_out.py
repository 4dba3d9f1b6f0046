"""The error with which a restoration predicts pixels that it was not given."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.core.slices import make_window
from lowlight.core.types import Float32Array, Window
from lowlight.deconvolution.background import TileWithBackground, estimate_channel_background
from lowlight.deconvolution.problem import Problem
from lowlight.deconvolution.psf_fitting.profiles import FWHM_PER_SIGMA
from lowlight.deconvolution.solvers.richardson_lucy import RichardsonLucySolver
from lowlight.operators.convolution import create_convolution
from lowlight.restoration import Tile

# The side of a window of a plane in FWHMs, its limits in pixels, and the number of windows.
_WINDOW_FWHM_COUNT, _WINDOW_SIDE_LIMITS, _WINDOW_COUNT = 9, (40, 96), 6
_VOLUME_WINDOW_SHAPE = (40, 64, 64)
# The prediction of the pixels this close to a window's side is an extrapolation, and is not scored.
_BORDER_WIDTH = 3
# The variance includes this fraction of the signal, squared, so that one bright source does not decide.
_MODEL_ERROR = 0.02
_FOLD_COUNT = 4


class HeldOutTest:
    """Compares PSFs on the most detailed windows of `tiles`, with a quarter of the pixels held out.

    A PSF that is too wide or has the wrong shape cannot reproduce sharp structure with a non-negative scene.
    One that is too narrow reproduces the noise. The noise must be white.

    Parameters
    ----------
    tiles : sequence of Tile
        Planes or volumes of one channel.
    fwhm : float
        The approximate lateral FWHM of the PSFs, in pixels.
    """

    def __init__(self, tiles: Sequence[Tile], fwhm: float):
        is_volume = tiles[0].is_volume
        side = int(np.clip(_WINDOW_FWHM_COUNT * fwhm, *_WINDOW_SIDE_LIMITS))
        shape = np.minimum(_VOLUME_WINDOW_SHAPE if is_volume else (1, side, side), tiles[0].counts.shape)
        count = 1 if is_volume else _WINDOW_COUNT
        candidates = [item for tile in tiles for item in _find_windows(tile, shape.tolist(), fwhm, count)]
        selected = sorted(candidates, key=lambda item: -item[0])[:count]
        self.centre_plane = (
            selected[0][1].origin[0] + (selected[0][2][0].start + selected[0][2][0].stop - 1) / 2
        )
        """The Z coordinate of the centre of the most detailed window, in pixels of the image."""
        blocks, variances = [], []
        for _, tile, window in selected:
            block = tile.counts[window]
            blocks.append(np.where(block < tile.saturation, block, np.float32("nan")))
            read_variance = np.broadcast_to(tile.read_variance, tile.counts.shape)[window]
            mean = np.maximum(ndimage.gaussian_filter(inpaint_nan(block), 1), 0)
            variances.append(
                mean * tile.has_shot_noise + read_variance + 0.3 + (_MODEL_ERROR * (mean - mean.min())) ** 2
            )

        # Each fold of a plane is one more plane of a batch. A volume has enough pixels in one fold.
        fold_count = 1 if is_volume else _FOLD_COUNT
        self._counts = np.concatenate(blocks * fold_count)
        z, y, x = np.ix_(*map(np.arange, self._counts.shape))
        is_held_out = (y % 2 * 2 + x % 2) == (z if is_volume else z // len(blocks)) % _FOLD_COUNT
        is_scored = is_held_out & np.isfinite(self._counts)
        interior = slice(_BORDER_WIDTH, -_BORDER_WIDTH)
        self._weights = np.zeros(self._counts.shape, np.float32)
        self._weights[:, interior, interior] = (is_scored / np.concatenate(variances * fold_count))[
            :, interior, interior
        ]
        background = np.full((1, *shape[1:]), estimate_channel_background(tiles), np.float32)
        self._tile = TileWithBackground(
            np.where(is_held_out, np.float32("nan"), self._counts), tiles[0].has_shot_noise,
            float(np.median(tiles[0].read_variance)), background=background, unblurred_background=background,
            has_automatic_background=True, is_batch=not is_volume,
        )  # fmt: skip

    def compute_error(self, kernel: Float32Array, checkpoints: Sequence[int]) -> float:
        """Return the lowest χ² of the held-out pixels, for Richardson-Lucy with a YX or ZYX `kernel`.

        `checkpoints` are the increasing iteration counts at which χ² is computed, until it rises.
        """
        psf = np.ascontiguousarray(kernel.reshape(-1, *kernel.shape[-2:]))
        problem = Problem.from_tile(self._tile, create_convolution(psf, self._counts.shape))
        solver, min_error, iteration_count = RichardsonLucySolver(problem), np.inf, 0
        for checkpoint in checkpoints:
            for _ in range(checkpoint - iteration_count):
                solver.run_iteration()
            residuals = np.nan_to_num(self._counts - problem.predict_counts(solver.image))
            error, iteration_count = float(np.sum(self._weights * residuals**2, dtype=float)), checkpoint
            if error >= min_error:
                break
            min_error = error
        return min_error


def _find_windows(
    tile: Tile, shape: Sequence[int], fwhm: float, count: int
) -> list[tuple[float, Tile, Window]]:
    """Return up to `count` almost disjoint windows of `shape`, each with the energy of its detail."""
    counts, sigma = inpaint_nan(tile.counts), fwhm / FWHM_PER_SIGMA
    smoothed = ndimage.gaussian_filter(counts, sigma, axes=(1, 2))
    detail = smoothed - ndimage.gaussian_filter(smoothed, 1.3 * sigma, axes=(1, 2))
    energy = detail**2 / (tile.compute_variance(smoothed) + 0.3) * np.isfinite(tile.counts)
    energy = ndimage.uniform_filter(energy, [max(size * 2 // 3, 1) for size in shape])
    energy = energy[make_window([size // 2 for size in shape], np.subtract(counts.shape, shape) + 1)]
    windows = []
    for _ in range(count):
        start = np.unravel_index(energy.argmax(), energy.shape)
        if energy[start] < -1:
            break
        windows.append((float(energy[start]), tile, make_window(map(int, start), shape)))
        reach = [max(size * 4 // 5, 1) for size in shape]
        energy[
            tuple(slice(max(n - size + 1, 0), n + size) for n, size in zip(start, reach, strict=True))
        ] = -2
    return windows
