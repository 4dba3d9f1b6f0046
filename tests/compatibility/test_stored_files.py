"""Files from an earlier release load completely, and their recorded settings reproduce their pixels.

`generate_fixtures.py` wrote the files.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures/5cab969"
SUFFIXES = (".ome.tif", ".tif", ".ome.zarr", ".fits")
EXPLICIT_METHOD_OUTPUTS = [
    *(f"{stem}{suffix}" for stem in ("denoise_bm3d", "deconvolve_richardson_lucy") for suffix in SUFFIXES),
    "denoise_ksvd.tif",
    "deconvolve_framelet.tif",
]
# The `auto` methods, from which the dictionary methods start, may improve, so pixels are not compared.
AUTO_METHOD_OUTPUTS = ["denoise_auto.tif", "deconvolve_auto.tif", "deconvolve_tv_dictionary.tif"]
# In ADU. Rounding differs between CPUs; the noise has a standard deviation of at least 7 ADU.
PIXEL_TOLERANCE = 0.05


def load_array(name):
    with np.load(FIXTURE_DIRECTORY / "arrays.npz") as arrays:
        return arrays[name]


def replay_record(record, **overrides):
    """Run the recorded operation on the original input, and return the resulting Stack."""
    image, settings = ll.Stack(load_array("input"), "YX"), record["settings"] | overrides
    if record["operation"] == "denoise":
        return ll.denoise(image, **settings)
    return ll.deconvolve(image, load_array("psf"), **settings)


def read_record(name):
    return ll.read(FIXTURE_DIRECTORY / name).metadata["lowlight"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("noise.json", ll.NoiseModel(gain=2, offset=100, read_noise=3, saturation=4095)),
        ("noise_correlated.json", ll.NoiseModel(2, 100, 3, ll.Correlation(0.5, 0.75, 0.25))),
    ],
)
def test_noise_model_loads_with_all_parameters(name, expected):
    assert ll.NoiseModel.load(FIXTURE_DIRECTORY / name) == expected
    assert ll.load_models(FIXTURE_DIRECTORY / name) == [expected]


def test_noise_model_loads_with_its_pixel_maps():
    model = ll.NoiseModel.load(FIXTURE_DIRECTORY / "noise_with_maps.json")
    ramp = np.linspace(0, 1, 20 * 24).reshape(20, 24)
    assert (model.gain, model.offset, model.read_noise) == (2, 100, 3)
    assert_allclose(model.maps.gain, 1.9 + 0.2 * ramp, rtol=1e-6)
    assert_allclose(model.maps.offset, 99 + 2 * ramp, rtol=1e-6)
    assert_allclose(model.maps.read_noise, 2.5 + ramp, rtol=1e-6)
    assert_array_equal(model.maps.hot, ramp == 1)


def test_dictionary_loads_all_atoms_and_reproduces_its_result():
    path = FIXTURE_DIRECTORY / "dictionary.json"
    dictionary = ll.Dictionary.load(path)
    assert (len(dictionary), dictionary.patch) == (16, (1, 8, 8))
    assert json.loads(path.read_text()).items() <= dictionary.to_dict().items()
    result = replay_record(read_record("denoise_ksvd.tif"), method={"name": "ksvd", "dictionary": path})
    assert_allclose(result.data, load_array("denoise_ksvd"), atol=PIXEL_TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", EXPLICIT_METHOD_OUTPUTS + AUTO_METHOD_OUTPUTS)
def test_output_loads_with_pixels_calibration_and_record(name):
    stack, stem = ll.read(FIXTURE_DIRECTORY / name), name.partition(".")[0]
    assert_array_equal(stack.data.compute(), load_array(stem), strict=True)
    assert (stack.axes, stack.scale, stack.units) == ("YX", (0.13, 0.065), ("um", "um"))
    assert stack.metadata["channel_names"] == ["GFP"]
    assert stack.metadata["optics"] == {"na": 1.4, "emission": [0.52]}
    assert not stack.metadata["notes"]
    record, (operation, _, method_name) = stack.metadata["lowlight"], stem.partition("_")
    assert (record["format"], record["operation"]) == (1, operation)
    assert record["settings"]["method"][0]["name"] == method_name


@pytest.mark.parametrize("name", EXPLICIT_METHOD_OUTPUTS)
def test_recorded_settings_reproduce_the_pixels(name):
    record = read_record(name)
    result = replay_record(record)
    assert_allclose(result.data, load_array(name.partition(".")[0]), atol=PIXEL_TOLERANCE, rtol=0)
    replayed_method = result.metadata["lowlight"]["settings"]["method"][0]
    assert record["settings"]["method"][0].items() <= replayed_method.items()


@pytest.mark.parametrize("name", AUTO_METHOD_OUTPUTS)
def test_recorded_auto_settings_load_and_run(name):
    result, pixels = replay_record(read_record(name)).data, load_array("input")
    assert result.shape == pixels.shape and np.isfinite(result).all()
    assert result.mean() == pytest.approx(pixels.mean(), rel=0.02)
