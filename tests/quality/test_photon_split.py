import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lowlight as ll
from lowlight.quality.photon_split import create_half_tile, draw_split_noise

SHAPE = (1, 300, 300)
INDICES = np.arange(300 * 300).reshape(SHAPE)


def split_tile(tile):
    noise = draw_split_noise(tile, INDICES)
    return create_half_tile(tile, noise), create_half_tile(tile, -noise)


@pytest.mark.parametrize(
    ("mean", "read_noise"), [(0.2, 0), (5, 0), (64, 0), (3000, 0), (0.2, 0.3), (0.2, 3), (5, 1), (200, 10)]
)
def test_halves_are_uncorrelated_and_follow_their_noise_model(mean, read_noise):
    rng = np.random.default_rng(0)
    counts = (rng.poisson(mean, SHAPE) + rng.normal(0, read_noise, SHAPE)).astype(np.float32)
    first, second = split_tile(ll.Tile(counts, read_variance=float(read_noise**2)))
    assert abs(np.corrcoef(first.counts.ravel(), second.counts.ravel())[0, 1]) < 0.015
    assert first.counts.var() == pytest.approx(first.compute_variance(mean / 2), rel=0.03)
    assert first.counts + second.counts == pytest.approx(counts, abs=1e-3)


def test_halves_of_photon_counts_are_photon_counts():
    counts = np.random.default_rng(0).poisson(2, SHAPE).astype(np.float32)
    for half in split_tile(ll.Tile(counts)):
        assert_array_equal(half.counts, np.rint(half.counts).clip(0))


def test_halves_follow_a_variance_map():
    variance = np.broadcast_to(np.float32([1, 25]).repeat(150), SHAPE)
    counts = (40 + np.sqrt(variance) * np.random.default_rng(0).standard_normal(SHAPE)).astype(np.float32)
    first, _ = split_tile(ll.Tile(counts, has_shot_noise=False, read_variance=variance))
    assert [part.var() for part in np.split(first.counts, 2, axis=2)] == pytest.approx([0.5, 12.5], rel=0.03)


def test_split_noise_has_the_correlation_of_the_model():
    correlation = ll.Correlation(0, 1.0, 0.3)
    noise = draw_split_noise(ll.Tile(np.full(SHAPE, 30, np.float32), correlation=correlation), INDICES)[0]
    covariances = [np.mean(noise * np.roll(noise, 1, axis)) / 30 for axis in (0, 1)]
    assert covariances == pytest.approx([0, correlation.autocorrelation(1)[1, 0]], abs=0.03)


def test_split_keeps_missing_and_saturated_pixels():
    counts = np.minimum(np.random.default_rng(0).poisson(100, SHAPE), 110).astype(np.float32)
    counts[0, 5] = np.nan
    for half in split_tile(ll.Tile(counts, saturation=110.0)):
        assert_array_equal(np.isnan(half.counts), np.isnan(counts))
        assert_array_equal(half.counts >= half.saturation, counts >= 110)


def test_overlapping_tiles_are_split_alike():
    counts, crop = np.random.default_rng(0).poisson(9, SHAPE).astype(np.float32), np.s_[:, 40:90, 70:200]
    assert_array_equal(
        draw_split_noise(ll.Tile(counts[crop]), INDICES[crop]),
        draw_split_noise(ll.Tile(counts), INDICES)[crop],
    )
