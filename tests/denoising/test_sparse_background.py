import numpy as np
import pytest
from scipy import ndimage

import lowlight as ll
from lowlight.denoising.sparse_background import smooth_sparse_background
from lowlight.restoration import Tile


def smooth_counts(counts):
    counts = counts.astype(np.float32)[None]
    result = ndimage.gaussian_filter(counts, (0, 1, 1))
    smooth_sparse_background(Tile(counts), counts, result)
    return result[0]


@pytest.mark.parametrize("level", [0.01, 0.03, 0.1])
def test_denoised_blank_sky_has_no_blobs(level):
    result = ll.denoise(np.random.default_rng(0).poisson(level, (192, 192)))
    assert 0.3 * level < result.min() and result.max() < 2 * level


def test_blank_sky_has_no_features_at_the_borders():
    rng = np.random.default_rng(0)
    assert max(smooth_counts(rng.poisson(0.05, (48, 48))).max() for _ in range(60)) < 0.1


def test_compact_source_and_total_flux_are_preserved():
    counts = np.random.default_rng(0).poisson(0.01, (128, 128))
    counts[63:65, 63:65] += 2
    result = smooth_counts(counts)
    assert result[60:68, 60:68].sum() == pytest.approx(counts[60:68, 60:68].sum(), rel=0.1)
    assert result.sum() == pytest.approx(counts.sum(), rel=1e-5)


def test_marginal_source_is_preserved_only_near_a_significant_one():
    counts = np.zeros((128, 256))
    counts[3::7, 3::7] = 1
    counts[63:65, 64:66] = counts[63:65, 197:199] = 1
    counts[63, 64] = counts[63, 197] = 2
    counts[62:66, 40:44] = 3
    result = smooth_counts(counts)
    assert result[63, 64] > 0.4 and result[63, 197] < 0.1


def test_torch_backend_matches_the_default_backend():
    pytest.importorskip("torch")
    counts = np.random.default_rng(0).poisson(0.02, (1, 96, 96)).astype(np.float32)
    counts[0, 40:43, 40:43] += 2
    tile = Tile(counts, read_variance=np.full_like(counts, 0.01)).to_device("torch:cpu")
    result = tile.backend.from_numpy(ndimage.gaussian_filter(counts, (0, 1, 1)))
    smooth_sparse_background(tile, tile.counts, result)
    np.testing.assert_allclose(tile.backend.to_numpy(result)[0], smooth_counts(counts[0]), atol=1e-4)
