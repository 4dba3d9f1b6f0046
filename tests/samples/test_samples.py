import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.signal import fftconvolve

from lowlight import samples
from lowlight.core.dask_source import get_array_source


@pytest.mark.parametrize("name", ["cells", "stars", "volume", "movie"])
def test_sample_matches_ground_truth_through_psf_and_camera(name):
    make_sample = getattr(samples, name)
    window = (
        np.s_[:, 60:100, 60:100] if name == "volume" else np.s_[:8] if name == "movie" else np.s_[100:300]
    )
    observed, mean = (np.asarray(make_sample(clean).data[window], float) for clean in (False, True))
    if psf := getattr(samples, f"{name}_psf", None):
        interior = tuple(slice(size // 2, -(size // 2)) for size in psf().data.shape)
        observed, mean = observed[interior], fftconvolve(mean, psf().data, "valid")
    z_scores = (observed - mean) / np.sqrt(samples.CAMERA.variance(mean))
    assert abs(z_scores.mean()) < 0.05
    assert z_scores.std() == pytest.approx(1, abs=0.04)


def test_seed_determines_image():
    assert_array_equal(samples.stars(seed=1).data, samples.stars(seed=1).data)
    assert (samples.stars(True, seed=1).data != samples.stars(True, seed=2).data).any()


def test_movie_is_100_gb_and_windows_match_frames():
    data = samples.movie().data
    assert data.nbytes >= 100e9 and data.shape[1:] == (256, 256)
    source = pickle.loads(pickle.dumps(get_array_source(data)))
    assert_array_equal(source[700_000:700_003, 5:9, 100:200][2], data[700_002].compute()[5:9, 100:200])
    first_frame, last_frame = samples.movie(True, frames=11).data[::10].compute()
    assert np.abs(first_frame - last_frame).max() > 10
