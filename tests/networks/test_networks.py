from importlib.resources import files

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lowlight.networks import noise_cnn, unet


def read_packaged_layers(kind):
    return unet.read_layers(files("lowlight.networks") / "weights" / f"{kind}.npz")


@pytest.mark.parametrize(("kind", "input_count"), [("plane", 21), ("volume", 29)])
def test_packaged_unet_weights_have_declared_shapes(kind, input_count):
    for name, (weights, _) in read_packaged_layers(kind).items():
        size, layer_input_count, output_count = unet.LAYER_SHAPES[name]
        assert weights.shape == (size, size, layer_input_count or input_count, output_count)


def test_written_unet_layers_are_read_back_unchanged(tmp_path):
    layers = read_packaged_layers("plane")
    unet.write_layers(tmp_path / "weights.npz", layers)
    for name, (weights, bias) in unet.read_layers(tmp_path / "weights.npz").items():
        assert_array_equal(weights, layers[name][0])
        assert_array_equal(bias, layers[name][1])


def test_noise_cnn_matches_stored_pytorch_output():
    weights = noise_cnn.load_weights()
    assert_allclose(noise_cnn.predict_noise_parameters(weights["probe"]), weights["probe_answer"], rtol=1e-4)
