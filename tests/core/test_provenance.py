"""A record from the first release replays without the defaults that came later."""

import numpy as np
from helpers import make_blobs
from numpy.testing import assert_allclose

import lowlight as ll
from lowlight.core.provenance import create_record, upgrade_record


def test_earlier_record_replays_without_defect_correction():
    image = np.random.default_rng(0).poisson(make_blobs((64, 64)))
    image[20, 30] = 5000
    record = upgrade_record(create_record("denoise", {"noise": [ll.NoiseModel(0, 0, 4).to_dict()]}))
    assert_allclose(ll.denoise(image, method=lambda tile: tile, **record["settings"]), image, atol=0.01)


def test_current_record_is_unchanged():
    image = ll.Stack(np.random.default_rng(0).poisson(make_blobs((32, 32))), "YX")
    record = ll.denoise(image, method=lambda tile: tile, fill_missing=True).metadata["lowlight"]
    assert upgrade_record(record) == record
