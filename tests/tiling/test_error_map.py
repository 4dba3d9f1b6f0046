"""`return_std`: one computation per tile gives the result and its error, for any method."""

from dataclasses import dataclass, field

import dask
import dask.array as da
import numpy as np
import pytest
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll
from lowlight.api.denoise import plan_denoise

CAMERA = ll.NoiseModel(2, 100, 2)
IMAGE = ll.simulate(make_blobs((2, 64, 64)), CAMERA)


@dataclass(frozen=True)
class CountingMethod(ll.Method):
    """Returns its input with the noise's sigma, and lists the tiles that it restores."""

    origins: list = field(default_factory=list, repr=False)

    def get_requirements(self, is_volume):
        return ll.TileRequirements((0, 0, 0), 8)

    def restore_tile_with_std(self, tile, context):
        self.origins.append(tile.origin)
        return tile.counts, np.sqrt(np.abs(tile.counts))

    def to_dict(self):
        return {}


def test_std_is_in_the_image_units_without_offset_and_missing_with_the_result():
    mask = np.eye(64, dtype=bool)
    result, std = ll.denoise(
        ll.Stack(IMAGE, "QYX"), CAMERA, method=CountingMethod(), mask=mask, return_std=True
    )
    assert_allclose(std.data, np.where(mask, np.nan, 2 * np.sqrt(np.abs(result.data - 100) / 2)), atol=0.01)
    assert std.metadata["lowlight"]["quantity"] == "std" and "quantity" not in result.metadata["lowlight"]


def test_lazy_result_and_std_share_their_tiles():
    method = CountingMethod()
    outputs = dask.compute(
        *ll.denoise(da.from_array(IMAGE), CAMERA, method=method, chunks=32, return_std=True)
    )
    assert len(method.origins) == 8
    assert_array_equal(outputs, ll.denoise(IMAGE, CAMERA, method=method, return_std=True))


def test_writing_result_then_std_restores_each_tile_once(tmp_path):
    method, paths = CountingMethod(), [tmp_path / "result.tif", tmp_path / "std.tif"]
    plan = plan_denoise(ll.Stack(IMAGE, "QYX"), CAMERA, method=method, chunks=32)
    with plan.open_result_with_std(tmp_path) as outputs:
        for path, output in zip(paths, outputs, strict=True):
            ll.write(path, output)
    assert len(method.origins) == 8
    assert sorted(tmp_path.iterdir()) == paths
    assert_array_equal([ll.read(path).data for path in paths], plan.compute_with_std())


@pytest.mark.parametrize("options", [{"method": lambda tile: tile}, {"keep_flux": 2}, {"strength": 0}])
def test_std_of_another_method_adds_its_distance_from_auto(options):
    mean, auto_std = ll.denoise(IMAGE, CAMERA, return_std=True)
    result, std = ll.denoise(IMAGE, CAMERA, return_std=True, **options)
    assert_array_equal(result, ll.denoise(IMAGE, CAMERA, **options))
    assert_allclose(std, np.hypot(auto_std, result - mean), rtol=1e-3)


def test_std_of_another_deconvolver_adds_its_distance_from_auto():
    options = {"psf": ll.psf.gaussian(1.2), "noise": CAMERA, "refine_psf": False, "return_std": True}
    mean, auto_std = ll.deconvolve(IMAGE[0], **options)
    result, std = ll.deconvolve(IMAGE[0], method="richardson_lucy", iterations=3, **options)
    assert_allclose(std, np.hypot(auto_std, result - mean), rtol=1e-3)
