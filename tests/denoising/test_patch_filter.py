import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy import fft, ndimage

from lowlight import Correlation
from lowlight.backends import SearchWindow, get_backend
from lowlight.denoising.patch_filter import PatchFilter, compute_dct_covariances

BACKEND = get_backend()
FILTERS = [
    PatchFilter((1, 8, 8), (1, 3, 4), 1e-4, SearchWindow(0, 3, 2)),
    PatchFilter((4, 4, 4), (2, 4, 2), 1e-4, SearchWindow(3, 1, 1)),
    PatchFilter((1, 16, 16), (1, 4, 4), 1e-4),
    PatchFilter((8, 8, 8), (2, 4, 4), 1e-4),
]


def make_noise(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@given(st.sampled_from(FILTERS), st.tuples(st.integers(1, 11), st.integers(1, 50), st.integers(1, 50)))
def test_negligible_threshold_returns_input(patch_filter, shape):
    assert_allclose(
        patch_filter.filter_block(make_noise(shape), backend=BACKEND), make_noise(shape), atol=1e-3
    )


@pytest.mark.parametrize("patch_shape", [(1, 16, 16), (4, 8, 8), (2, 4, 4)])
def test_sliding_wiener_filter_matches_definition(patch_shape):
    shape, stride = (patch_shape[0], 20, 28), 4
    noisy, pilot = make_noise(shape), ndimage.gaussian_filter(make_noise(shape), 1) * 3
    margins = [(0, 0), *[(patch_shape[1] - stride, patch_shape[1])] * 2]
    image, padded_pilot = (np.pad(block, margins, "symmetric") for block in (noisy, pilot))
    sums, weights = np.zeros((2, *image.shape))
    for y in range(0, image.shape[1] - patch_shape[1], stride):
        for x in range(0, image.shape[2] - patch_shape[2], stride):
            window = np.s_[:, y : y + patch_shape[1], x : x + patch_shape[2]]
            power = fft.dctn(padded_pilot[window], norm="ortho") ** 2
            gain = power / (power + 0.81)
            gain[0, 0, 0] = 1
            sums[window] += fft.idctn(gain * fft.dctn(image[window], norm="ortho"), norm="ortho") / np.sum(
                gain**2
            )
            weights[window] += 1 / np.sum(gain**2)
    interior = np.s_[:, patch_shape[1] - stride : -patch_shape[1], patch_shape[2] - stride : -patch_shape[2]]
    result = PatchFilter(patch_shape, (1, stride, stride), 0.9, kaiser_beta=0).filter_block(
        noisy, pilot, backend=BACKEND
    )
    assert_allclose(result, sums[interior] / weights[interior], atol=1e-4)


def test_dct_covariances_match_simulated_noise():
    field = ndimage.gaussian_filter(make_noise((700, 700)), (0.5, 0.9))
    spectra = fft.dctn(sliding_window_view(field / field.std(), (4, 4)), axes=(2, 3), norm="ortho")
    table = compute_dct_covariances(Correlation(0.5, 0.9), (1, 4, 4), True).reshape(2, 5, 5, 4, 4)
    assert_allclose(table[0, 0, 0], np.mean(spectra**2, (0, 1)), rtol=0.03)
    assert_allclose(table[0, 1, 2], np.mean(spectra[1:, 2:] * spectra[:-1, :-2], (0, 1)), atol=0.04)


def test_result_is_independent_of_worker_count():
    patch_filter, image = (
        PatchFilter((1, 8, 8), (1, 4, 4), 2.7, SearchWindow(0, 3, 2)),
        make_noise((1, 400, 200)),
    )
    serial, parallel = (
        patch_filter.filter_block(image, backend=BACKEND, worker_count=count) for count in (1, 5)
    )
    assert_array_equal(serial, parallel)
