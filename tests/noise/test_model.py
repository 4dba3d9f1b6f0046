import json
import os
from dataclasses import replace

import numpy as np
import pytest

import lowlight as ll
from lowlight.noise.model import PixelMaps, load_models, save_models

MODEL = ll.NoiseModel(2.2, 100, 3, ll.Correlation(0.5, 0.7, 0.1), 4095)


def make_model_with_maps(seed=0):
    planes = np.random.default_rng(seed).uniform(1, 2, (3, 6, 5))
    return replace(MODEL, maps=PixelMaps(*planes, planes[0] > 1.9))


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"gain": -1},
        {"gain": "2"},
        {"gain": True},
        {"offset": np.nan},
        {"read_noise": np.inf},
        {"saturation": 50},
    ],
)
def test_invalid_field_raises_value_error(invalid_fields):
    with pytest.raises(ValueError, match=next(iter(invalid_fields))):
        replace(MODEL, **invalid_fields)


def test_parameter_conversions_match_expected_values():
    assert ll.NoiseModel.from_datasheet(0.5, 1.5, 100) == ll.NoiseModel(2, 100, 3)
    assert ll.NoiseModel.from_datasheet(10, 50, em_gain=300) == ll.NoiseModel(
        59.9, 0, 5, excess_noise_factor=(2 - 1 / 300) ** 0.5
    )
    assert ll.NoiseModel.from_pogain(20, 0.1).to_pogain() == (20, 0.1)
    assert "2 ADU/e⁻ (0.5 e⁻/ADU)" in ll.NoiseModel(np.float32(2)).describe()


def test_models_and_maps_round_trip_through_files(tmp_path):
    save_models(tmp_path / "all.json", [MODEL, None, make_model_with_maps()])
    assert load_models(tmp_path / "all.json") == [MODEL, None, make_model_with_maps()]
    with pytest.raises(ValueError, match="load_models"):
        ll.NoiseModel.load(tmp_path / "all.json")


def test_missing_or_mismatched_maps_raise_error(tmp_path):
    with pytest.raises(ValueError, match="maps"):
        ll.NoiseModel.from_dict(make_model_with_maps().to_dict())
    make_model_with_maps().save(tmp_path / "a.json")
    make_model_with_maps(1).save(tmp_path / "b.json")
    (tmp_path / "b.maps.npz").replace(tmp_path / "a.maps.npz")
    with pytest.raises(ValueError, match="another calibration"):
        ll.NoiseModel.load(tmp_path / "a.json")
    with pytest.raises(FileNotFoundError, match="same directory"):
        ll.NoiseModel.load(tmp_path / "b.json")


def test_failed_save_preserves_existing_files(tmp_path, monkeypatch):
    make_model_with_maps().save(tmp_path / "a.json")
    with pytest.raises(FileExistsError):
        MODEL.save(tmp_path / "a.json", overwrite=False)

    def raise_disk_full(_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="space"):
        make_model_with_maps(1).save(tmp_path / "a.json")
    assert ll.NoiseModel.load(tmp_path / "a.json") == make_model_with_maps()
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_datasheet_json_loads_in_any_unicode_encoding(tmp_path, encoding):
    (tmp_path / "model.json").write_text(json.dumps({"electrons_per_adu": 0.5, "offset": 100}), encoding)
    assert ll.NoiseModel.load(tmp_path / "model.json") == ll.NoiseModel(2, 100)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('{"gain": 2, "ofset": 1}', "ofset"),
        ('{"gain": 2, "gain": 3}', "duplicate"),
        ('{"gain": 2,5}', "line 1"),
        ('{"offset": 1}', "requires gain"),
        ('{"format": 2, "gain": 1}', "format"),
        ("[3]", "must be a mapping"),
    ],
)
def test_invalid_json_error_names_the_cause(tmp_path, text, expected_message):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(ValueError, match=expected_message):
        ll.NoiseModel.load(tmp_path / "model.json")
