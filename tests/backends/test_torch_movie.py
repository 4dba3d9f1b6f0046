"""The long-range stage of a movie on the PyTorch back end."""

import numpy as np
import pytest
from scipy import ndimage

from lowlight.core.progress import ExecutionContext
from lowlight.denoising.auto import AutoDenoiser
from lowlight.denoising.movie.model import fit_segment_model
from lowlight.denoising.movie.residual import ResidualDenoiser
from lowlight.denoising.movie.segment import Segment
from lowlight.restoration import Tile


@pytest.mark.parametrize("has_variance_map", [False, True])
def test_movie_stage_agrees_with_the_default_backend(torch_backend, has_variance_map):
    rng = np.random.default_rng(0)
    scene = 3 + 20 * ndimage.gaussian_filter(rng.random((20, 27)), 1.5)
    photons = scene * (1 + np.exp(-(np.arange(40) % 20) / 6))[:, None, None]
    counts = rng.poisson(photons).astype(np.float32)
    counts[3:20, :4] = np.nan
    read_variance = rng.uniform(0, 1, counts.shape).astype(np.float32) if has_variance_map else 0.0
    tile = Tile(counts, read_variance=read_variance, is_movie=True)

    def restore_movie(device):
        context, frames = ExecutionContext(device=device), slice(0, len(counts))
        segment = Segment.from_tiles([(0, tile)], len(counts), device)
        model = fit_segment_model(segment, frames, AutoDenoiser(), context, with_std=True)
        assert model.byte_count > 0
        method = ResidualDenoiser(AutoDenoiser(), model.predict_frames(frames))
        return method.restore_tile_with_std(tile, context)

    (expected, expected_std), (result, std) = map(restore_movie, ("cpu", torch_backend.device))
    assert np.std(result - expected) < 0.05 * np.std(expected - photons)
    assert np.std(std - expected_std) < 0.05 * expected_std.mean()
