import os

import dask.array as da
import numpy as np
import pytest
from distributed import Client
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll

POISSON_MODEL = ll.NoiseModel(gain=1)


@pytest.fixture(scope="module")
def client():
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        yield client


@pytest.fixture
def counts():
    return np.random.default_rng(0).poisson(make_blobs((6, 64, 64))).astype(np.uint16)


def test_cluster_result_matches_local_result_for_file_and_persisted_input(client, counts, tmp_path):
    expected = ll.denoise(counts)
    ll.write(tmp_path / "in.ome.tif", ll.Stack(counts, "QYX"))
    assert_array_equal(ll.denoise(ll.read(tmp_path / "in.ome.tif")).data.compute(), expected)
    persisted = client.persist(da.from_array(counts, (2, 40, 40)) + 0)
    assert_array_equal(ll.denoise(persisted).compute(), expected)


def test_computation_recovers_from_worker_failure(client, counts, tmp_path):
    marker_path = tmp_path / "exited"

    def exit_on_first_call(tile):
        try:
            marker_path.touch(exist_ok=False)
        except FileExistsError:
            return tile
        os._exit(1)

    result = ll.denoise(da.from_array(counts), POISSON_MODEL, method=exit_on_first_call).compute()
    assert marker_path.exists()
    assert_allclose(result, ll.denoise(counts, POISSON_MODEL, method=lambda tile: tile))
