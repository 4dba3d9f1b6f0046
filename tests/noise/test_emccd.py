import json
from dataclasses import replace

import numpy as np
import pytest

import lowlight as ll

EMCCD = ll.NoiseModel.from_datasheet(electrons_per_adu=5, read_noise_electrons=50, offset=100, em_gain=300)
# The file that Lowlight wrote for that camera before models had an excess noise factor.
EARLIER_FILE = {
    "format": 1,
    "gain": 119.8,
    "offset": 100.0,
    "read_noise": 10.0,
    "saturation": None,
    "correlation": {"width_y": 0.0, "width_x": 0.0, "white": 0.0},
}


@pytest.mark.parametrize("correlation", [ll.Correlation(), ll.Correlation(0.6, 0.6, 0.2)])
def test_simulate_takes_photoelectrons_for_an_emccd(correlation):
    frame = ll.simulate(np.full((256, 256), 20), replace(EMCCD, correlation=correlation))
    assert frame.mean() == pytest.approx(100 + 20 * 300 / 5, rel=0.01)
    assert frame.var() == pytest.approx(EMCCD.variance(1300), rel=0.03)


def test_emccd_model_survives_saving(tmp_path):
    EMCCD.save(tmp_path / "camera.json")
    assert ll.NoiseModel.load(tmp_path / "camera.json") == EMCCD


def test_model_file_without_excess_noise_factor_keeps_its_meaning(tmp_path):
    (tmp_path / "camera.json").write_text(json.dumps(EARLIER_FILE))
    model = ll.NoiseModel.load(tmp_path / "camera.json")
    assert model == replace(EMCCD, excess_noise_factor=1) and model.to_dict() == EARLIER_FILE
    assert ll.simulate(np.full((128, 128), 20), model).mean() == pytest.approx(100 + 20 * 119.8, rel=0.01)
    frame = ll.simulate(np.full((32, 32), 20), EMCCD)
    np.testing.assert_array_equal(ll.denoise(frame, model), ll.denoise(frame, EMCCD))


def test_excess_noise_factor_below_one_raises_value_error():
    with pytest.raises(ValueError, match="excess_noise_factor"):
        ll.NoiseModel(1, excess_noise_factor=0.5)
