"""The estimator of row offsets is accurate, independent of units, and finite on any plane."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from lowlight.artifacts.stripe_offsets import _approximate_log, _load_stages, estimate_row_offsets

STRIPE_SIGMA = READ_SIGMA = 1.5


def create_striped_plane(seed=0, shape=(192, 192)):
    """Return an exposure of textured cells on a dark background, with stripes, and the stripes."""
    rng = np.random.default_rng(seed)
    fields = [ndimage.gaussian_filter(rng.normal(size=shape), sigma) for sigma in (10, 2)]
    cells, texture = (field / field.std() for field in fields)
    photons = 0.5 + 10 * np.maximum(cells + 0.5, 0) * np.exp(0.3 * texture)
    offsets = rng.normal(0, STRIPE_SIGMA, shape[0])
    return rng.poisson(photons) + rng.normal(0, READ_SIGMA, shape) + offsets[:, None], offsets


def compute_mean_squared_error(stages=None):
    examples = [create_striped_plane(seed) for seed in range(6)]
    return np.mean(
        [
            np.var(estimate_row_offsets(plane, STRIPE_SIGMA, READ_SIGMA, stages) - offsets)
            for plane, offsets in examples
        ]
    )


def test_learned_weights_reduce_the_error():
    constant_stages = [
        stage._replace(output_weights=0 * stage.output_weights, output_biases=0 * stage.output_biases - 2)
        for stage in _load_stages()
    ]
    error = compute_mean_squared_error()
    assert error < 0.07 * STRIPE_SIGMA**2
    assert error < 0.75 * compute_mean_squared_error(constant_stages)


@pytest.mark.parametrize(("scale", "offset"), [(1e-20, 0), (1e20, 0), (1, 1e9)])
def test_offsets_are_independent_of_the_units(scale, offset):
    plane, _ = create_striped_plane()
    expected = estimate_row_offsets(plane, STRIPE_SIGMA, READ_SIGMA)
    actual = estimate_row_offsets(scale * plane + offset, scale * STRIPE_SIGMA, scale * READ_SIGMA)
    assert_allclose(actual / scale, expected, atol=1e-3)


@pytest.mark.parametrize("value", [np.nan, 1e5, 3e38])
def test_missing_and_extreme_pixels_do_not_bias_the_offsets(value):
    plane, offsets = create_striped_plane()
    plane[40:60, 30:50] = plane[120, 100] = value
    estimate = estimate_row_offsets(plane.astype(np.float32), STRIPE_SIGMA, READ_SIGMA)
    assert np.std(estimate - offsets) < 0.3 * STRIPE_SIGMA


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (2, 3), (40, 1), (15, 20), (49, 9)])
def test_small_planes_have_finite_offsets_with_zero_mean(shape):
    offsets = estimate_row_offsets(np.random.default_rng(0).normal(size=shape), 1, 1)
    assert offsets.shape == shape[:1]
    assert abs(offsets.mean()) < 1e-5


def test_missing_plane_has_zero_offsets():
    assert not estimate_row_offsets(np.full((32, 32), np.nan), 1, 1).any()


def test_approximate_log_is_close_to_half_the_logarithm():
    values = np.geomspace(1e-3, 1e12, 1000, dtype=np.float32)
    assert_allclose(_approximate_log(values), np.log(values) / 2, atol=0.031)
