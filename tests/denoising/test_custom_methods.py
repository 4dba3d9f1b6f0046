from dataclasses import dataclass, replace
from typing import ClassVar

import dask.array as da
import numpy as np
import pytest
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import lowlight as ll

CAMERA = ll.NoiseModel(gain=2.0, offset=100, read_noise=2.5)


def simulate_noisy_image(shape):
    return ll.simulate(make_blobs(shape), CAMERA)


def apply_wide_filter(plane):
    return ndimage.uniform_filter(plane, 2 * 96 + 1)


def apply_deep_filter(volume):
    return ndimage.uniform_filter1d(volume, 2 * 12 + 1, axis=0)


@dataclass(frozen=True)
class BoxDenoiser(ll.Method):
    name: ClassVar[str] = "box"
    radius: int | None = None

    def get_sample_request(self, is_volume):
        return ((1, 32, 32), 2) if self.radius is None else None

    def tune_parameters(self, samples, context):
        assert all(isinstance(sample, ll.Tile) for sample in samples)
        return replace(self, radius=3)

    def get_requirements(self, is_volume):
        return ll.TileRequirements((0, self.radius or 0, self.radius or 0), bytes_per_voxel=8)

    def restore_tile(self, tile, context):
        assert isinstance(context, ll.ExecutionContext)
        return ndimage.uniform_filter(tile.counts, 2 * self.radius + 1, axes=(1, 2))


@pytest.mark.parametrize(
    ("function", "halos", "shape", "chunks"),
    [
        (apply_wide_filter, {"halo": 96}, (320, 320), (64, 64)),
        (apply_deep_filter, {"halo": 0, "depth_halo": 12}, (48, 16, 16), (8, 16, 16)),
    ],
)
def test_sufficient_halo_makes_tiled_result_match_untiled_result(function, halos, shape, chunks):
    noisy, axes = simulate_noisy_image(shape), "ZYX"[-len(shape) :]
    expected = ll.denoise(noisy, CAMERA, axes, function, chunks=shape)
    tiled = ll.denoise(noisy, CAMERA, axes, {"function": function, **halos}, chunks=chunks)
    assert_allclose(tiled, expected, atol=1e-3)
    assert np.abs(ll.denoise(noisy, CAMERA, axes, function, chunks=chunks) - expected).max() > 0.1


def test_recorded_settings_keep_halo_and_reproduce_result():
    noisy = simulate_noisy_image((320, 320))
    method = {"function": apply_wide_filter, "halo": 96, "depth_halo": 4}
    result = ll.denoise(ll.Stack(noisy, "YX"), CAMERA, method=method, chunks=64)
    settings = result.metadata["lowlight"]["settings"]
    assert settings["method"] == [{"name": "custom", **method}]
    replayed = ll.denoise(ll.Stack(noisy, "YX"), **settings)
    assert replayed.metadata["lowlight"]["settings"]["method"] == settings["method"]
    assert_array_equal(replayed.data, result.data)


@pytest.mark.parametrize("name", ["halo", "depth_halo"])
@pytest.mark.parametrize("value", [-1, 2.5, True, "8", None])
def test_invalid_halo_raises_value_error(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be an integer"):
        ll.denoise(simulate_noisy_image((16, 16)), CAMERA, method={"function": np.copy, name: value})


def test_unknown_callable_setting_raises_value_error():
    with pytest.raises(ValueError, match="no setting 'radius'"):
        ll.denoise(simulate_noisy_image((16, 16)), CAMERA, method={"function": np.copy, "radius": 8})


@pytest.mark.parametrize("convert_array", [np.asarray, da.from_array])
def test_method_subclass_is_tiled_with_its_halo(convert_array):
    noisy = simulate_noisy_image((96, 96))
    result = ll.denoise(convert_array(noisy), CAMERA, method=BoxDenoiser(radius=5), chunks=32)
    assert_allclose(result, ndimage.uniform_filter(noisy.astype(float), 11), atol=1e-3)


def test_method_subclass_is_tuned_and_recorded():
    noisy = simulate_noisy_image((96, 96))
    result = ll.denoise(ll.Stack(noisy, "YX"), CAMERA, method=BoxDenoiser(), chunks=32)
    assert result.metadata["lowlight"]["settings"]["method"] == [{"name": "box", "radius": 3}]
    assert_allclose(result.data, ndimage.uniform_filter(noisy.astype(float), 7), atol=1e-3)
