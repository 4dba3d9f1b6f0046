"""The linear operators of deconvolution, compared with SciPy and with their adjoints."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import fft, signal

from lowlight.operators.convolution import (
    compute_transfer_function,
    convolve_symmetric,
    convolve_valid_float64,
    create_convolution,
)

shapes = st.tuples(st.integers(1, 5), st.integers(2, 70), st.integers(2, 120))
psf_shapes = st.tuples(st.integers(1, 7), st.integers(1, 9), st.integers(1, 9))


def draw_normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compute_inner_product(a, b):
    return np.vdot(a.astype(float), b.astype(float))


@given(shapes, psf_shapes)
def test_convolution_matches_scipy_valid_convolution(shape, psf_shape):
    psf = draw_normal(psf_shape)
    operator = create_convolution(psf, shape)
    volume = draw_normal(operator.input_shape, 1)
    expected = signal.fftconvolve(volume.astype(float), psf, "valid")[tuple(map(slice, shape))]
    assert_allclose(operator.apply_forward(volume), expected, atol=1e-4)


@given(shapes, psf_shapes)
def test_convolution_adjoint_preserves_inner_product(shape, psf_shape):
    operator = create_convolution(draw_normal(psf_shape), shape)
    volume, image = draw_normal(operator.input_shape, 1), draw_normal(shape, 2)
    expected = compute_inner_product(volume, operator.apply_adjoint(image))
    assert compute_inner_product(operator.apply_forward(volume), image) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("psf_shape", [(1, 4, 6), (3, 5, 5), (2, 3, 4)])
def test_psf_centre_is_at_half_its_size(psf_shape):
    psf = np.zeros(psf_shape, np.float32)
    psf[tuple(size // 2 for size in psf_shape)] = 1
    image = draw_normal((4, 20, 30))
    assert_allclose(convolve_symmetric(image, psf), image, atol=1e-5)


def test_transfer_function_matches_convolution_operator():
    psf = draw_normal((3, 4, 5))
    operator = create_convolution(psf, (4, 20, 30))
    volume = draw_normal(operator.input_shape, 1)
    periodic = fft.irfftn(compute_transfer_function(psf, volume.shape) * fft.rfftn(volume), volume.shape)
    assert_allclose(periodic[operator.observed_window], operator.apply_forward(volume), atol=1e-4)


@pytest.mark.parametrize(("shape", "psf_shape"), [((1, 700, 700), (1, 9, 9)), ((12, 190, 200), (5, 9, 9))])
def test_convolution_is_independent_of_worker_count(shape, psf_shape):
    serial, threaded = (create_convolution(draw_normal(psf_shape), shape, count) for count in (1, 3))
    assert threaded.worker_count == 3
    image = draw_normal(shape, 1)
    expected = serial.apply_forward(serial.apply_adjoint(image))
    assert_array_equal(threaded.apply_forward(threaded.apply_adjoint(image)), expected)


def test_float64_convolution_preserves_background_beside_bright_source():
    padded, kernel = np.full((1, 40, 40), 0.01), np.full((1, 3, 5), 1 / 15)
    padded[0, 20, 20] = 1e8
    expected = signal.convolve(padded, kernel, "valid", "direct")
    assert_allclose(convolve_valid_float64(padded, kernel), expected, rtol=1e-5)


def test_deeper_grid_does_not_change_convolution():
    psf, image = draw_normal((3, 4, 5)), draw_normal((9, 20, 30), 1)
    minimal = create_convolution(psf, image.shape)
    deeper = create_convolution(psf, image.shape, grid_shape=(14, *minimal.input_shape[1:]))
    volume = deeper.apply_adjoint(image)
    assert_array_equal(volume, np.pad(minimal.apply_adjoint(image), [(0, 3), (0, 0), (0, 0)]))
    assert_array_equal(deeper.apply_forward(volume), minimal.apply_forward(volume[:11]))
