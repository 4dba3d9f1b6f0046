import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import lowlight as ll
from lowlight.core.provenance import encode_json
from lowlight.sparse.dictionary import get_dictionary_paths

NOISE, PSF = ll.NoiseModel(gain=1), ll.psf.gaussian(1.2)
Y, X = np.mgrid[:96, :96]
SCENE = 30 + 40 * (np.sin(0.5 * (X + 0.6 * Y)) > 0) * (Y < 60) + 60 * (np.hypot(Y - 70, X - 50) < 16)
RESTORERS = {
    "ksvd": (ll.denoise, SCENE),
    "tv_dictionary": (partial(ll.deconvolve, psf=PSF), ndimage.convolve(SCENE * 1.0, PSF)),
    "framelet_dictionary": (partial(ll.deconvolve, psf=PSF), ndimage.convolve(SCENE * 1.0, PSF)),
}


def simulate_counts(photons):
    return np.random.default_rng(0).poisson(photons).astype(np.uint16)


def compute_rmse(image, ground_truth=SCENE):
    return np.sqrt(np.mean((image - ground_truth) ** 2))


@pytest.mark.parametrize("name", RESTORERS)
def test_dictionary_method_lowers_rmse_preserves_flux_and_replays_from_record(name, tmp_path):
    restore_image, photons = RESTORERS[name]
    noisy = simulate_counts(photons)
    result = restore_image(ll.Stack(noisy, "YX"), noise=NOISE, method=name)
    assert compute_rmse(result.data) < 0.7 * compute_rmse(noisy)
    assert result.data.mean() == pytest.approx(noisy.mean(), rel=0.01)

    record = json.loads(encode_json(result.metadata["lowlight"]))
    assert_array_equal(restore_image(noisy, **record["settings"]), result.data)
    (learned_dictionary,) = ll.Dictionary.recorded(record)
    learned_dictionary.save(tmp_path / "atoms.json")
    assert_array_equal(
        restore_image(noisy, noise=NOISE, method={"name": name, "dictionary": tmp_path / "atoms.json"}),
        result.data,
    )
    assert compute_rmse(
        restore_image(noisy, **record["settings"] | {"chunks": 32}), result.data
    ) < 0.1 * compute_rmse(noisy)


def test_learned_dictionary_has_lower_rmse_than_dct():
    noisy = simulate_counts(SCENE)
    dct_result = ll.denoise(noisy, NOISE, method={"name": "ksvd", "dictionary": ll.Dictionary.dct()})
    assert compute_rmse(ll.denoise(noisy, NOISE, method="ksvd")) < 0.9 * compute_rmse(dct_result)


def test_dictionary_term_lowers_rmse_of_framelet_prior():
    restore_image, photons = RESTORERS["framelet_dictionary"]
    combined_result = restore_image(
        simulate_counts(photons), noise=NOISE, method={"name": "framelet_dictionary", "start": False}
    )
    assert compute_rmse(combined_result) < compute_rmse(
        restore_image(simulate_counts(photons), noise=NOISE, method="framelet")
    )


def test_volume_uses_3d_patches():
    volume = np.stack([np.roll(SCENE[40:80, 20:60], z, axis=1) for z in range(10)])
    result = ll.denoise(ll.Stack(simulate_counts(volume), "ZYX"), NOISE, method="ksvd")
    assert ll.Dictionary.recorded(result.metadata["lowlight"])[0].patch == (4, 4, 4)
    assert compute_rmse(result.data, volume) < 0.5 * compute_rmse(simulate_counts(volume), volume)


@pytest.mark.parametrize("name", RESTORERS)
def test_mismatched_patch_shape_raises_value_error(name):
    with pytest.raises(ValueError, match=r"patches of 4 x 4 x 4.*8 x 8"):
        RESTORERS[name][0](
            simulate_counts(SCENE),
            noise=NOISE,
            method={"name": name, "dictionary": ll.Dictionary.dct((4, 4, 4))},
        )


@pytest.mark.parametrize("name", ["ksvd", "tv_dictionary"])
@pytest.mark.parametrize("shape", [(5, 7), (1, 200)])
def test_image_smaller_than_patch_keeps_dct_dictionary(name, shape):
    result = RESTORERS[name][0](ll.Stack(simulate_counts(np.full(shape, 30)), "YX"), noise=NOISE, method=name)
    (dictionary,) = ll.Dictionary.recorded(result.metadata["lowlight"])
    assert_allclose(dictionary.atoms, ll.Dictionary.dct().atoms, atol=0.01)
    assert result.data.mean() == pytest.approx(30, rel=0.1)


def test_saved_dictionary_loads_exactly(tmp_path):
    dictionary = ll.Dictionary(np.random.default_rng(1).normal(size=(100, 8, 8)))
    dictionary.save(tmp_path / "atoms.json")
    assert_array_equal(ll.Dictionary.load(tmp_path / "atoms.json").atoms, dictionary.atoms)
    assert_allclose(np.linalg.norm(dictionary.atoms, axis=1), 1, rtol=1e-6)
    assert dictionary.render_mosaic().shape == (91, 91)


@pytest.mark.parametrize(
    "overrides",
    [{"format": 2}, {"patch": [1, 4, 4]}, {"patch": "big"}, {"atoms": "AAAA"}, {"atoms": 5}, {"atoms": ""}],
)
def test_corrupt_file_raises_value_error_with_path(tmp_path, overrides):
    path = tmp_path / "atoms.json"
    path.write_text(json.dumps(ll.Dictionary.dct().to_dict() | overrides))
    with pytest.raises(ValueError, match=r"atoms\.json is not a usable"):
        ll.Dictionary.load(path)


def test_published_method_names_are_available():
    dictionary = ll.Dictionary.dct()
    assert ll.Dictionary.of(dictionary.to_dict()) == dictionary
    assert_array_equal(dictionary.picture(), dictionary.render_mosaic())
    with pytest.raises(ValueError, match="volume or movie"):
        dictionary.check(8)


def test_dictionary_paths_include_channel_index_only_for_several_channels():
    dictionary = ll.Dictionary.dct()
    assert get_dictionary_paths("atoms.json", [dictionary]) == [(0, Path("atoms.json"), dictionary)]
    assert get_dictionary_paths("output/atoms.json", [dictionary, None, dictionary]) == [
        (0, Path("output/atoms.0.json"), dictionary),
        (2, Path("output/atoms.2.json"), dictionary),
    ]
    assert get_dictionary_paths("atoms.json", [None]) == []
