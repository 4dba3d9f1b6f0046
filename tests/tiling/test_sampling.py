"""The sample holds the specimen wherever it lies, and is bounded."""

import dask.array as da
import numpy as np
import pytest
from helpers import make_blobs

import lowlight as ll
from lowlight.api.deconvolve import plan_deconvolve
from lowlight.api.inputs import InputImage
from lowlight.core.slices import get_window_size, intersect_windows
from lowlight.tiling.dataset import Dataset
from lowlight.tiling.layout import Layout
from lowlight.tiling.sampling import compute_signal_score, select_sample_windows


def select_windows(image, shape=(1, 64, 64), count=4, axes=None, depth_axes=""):
    return select_sample_windows(
        InputImage.from_input(image, axes).create_dataset(depth_axes), 0, shape, count
    )


@pytest.mark.parametrize("level", [0.02, 5, 1000])
def test_noise_with_hot_pixels_and_padding_has_no_signal(level):
    block = np.random.default_rng(0).poisson(level, (2, 200, 200)).astype(np.float32)
    block[:, 20::40, 70::30], block[:, :, :43], block[:, 150:] = 60000, -1e30, np.nan
    assert compute_signal_score(block) == 0


@pytest.mark.parametrize("surround", ["sky", np.nan, 0, -1e30])
@pytest.mark.parametrize("corner", [(0, 0), (610, 40), (333, 652)])
def test_sample_finds_a_small_specimen_for_numpy_and_dask(surround, corner):
    rng = np.random.default_rng(0)
    image = rng.poisson(4, (700, 700)).astype(float) if surround == "sky" else np.full((700, 700), surround)
    specimen = tuple(slice(start, start + 48) for start in corner)
    image[specimen] = rng.poisson(make_blobs((48, 48), 200))
    windows = select_windows(image)
    assert all(get_window_size(intersect_windows(window, specimen)) for window in windows)
    assert windows == select_windows(da.from_array(image, 300))


def test_sample_of_a_volume_finds_a_thin_layer():
    photons = np.full((40, 128, 256), 4.0)
    photons[33:37, 70:110, 10:50] = make_blobs((40, 40), 200)
    (window, *_) = select_windows(np.random.default_rng(0).poisson(photons), (12, 64, 64), 2, "ZYX", "Z")
    assert photons[window].max() == photons.max()


def test_sample_of_a_full_field_is_not_searched():
    image = np.random.default_rng(0).poisson(make_blobs((300, 300)))
    assert select_windows(image) == Layout(image.shape, "YX").get_sample_windows(0, (1, 64, 64), 4)


def test_search_of_a_blank_image_is_bounded():
    class BlankSource:
        shape, dtype, read_count = (10**6, 10**4, 10**4), np.dtype(float), 0

        def __getitem__(self, window):
            self.read_count += 1
            return np.zeros((1, 32, 32))

    source = BlankSource()
    assert select_sample_windows(Dataset(source, Layout(source.shape, "QYX")), 0, (1, 32, 32), 4)
    assert source.read_count <= 60


def test_tuning_is_independent_of_empty_frames():
    psf, rng = ll.psf.gaussian(1.5), np.random.default_rng(0)
    stack = rng.poisson(5, (40, 64, 64)).astype(np.float32)
    stack[22] = ll.simulate(make_blobs((64, 64), 2000), ll.NoiseModel(1), psf=psf)
    alone, among_empty = (
        plan_deconvolve(image, psf, ll.NoiseModel(1), method="richardson_lucy").methods[0].iterations
        for image in (stack[22], stack)
    )
    assert among_empty == alone > 1
