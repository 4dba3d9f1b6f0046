"""A lazy result reads the current pixels, and knows the files that it reads."""

import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import zarr

import lowlight as ll
from lowlight.core.dask_source import create_lazy_array, get_array_source, get_input_paths

OPTIONS = {"noise": ll.NoiseModel(1), "method": lambda tile: tile}


def test_rewritten_zarr_gives_a_new_result_with_a_new_name(tmp_path):
    array, results = zarr.create_array(tmp_path, shape=(64, 64), dtype="f4"), []
    for level in (20, 500):
        array[:] = np.random.default_rng(0).poisson(level, array.shape)
        results.append(ll.denoise(da.from_zarr(tmp_path), **OPTIONS))
        assert results[-1].compute().mean() == pytest.approx(level, rel=0.05)
    assert results[0].name != results[1].name


def test_persisted_array_is_not_read_from_its_source_again():
    pixels = np.ones((4, 4))
    original = create_lazy_array(pixels, 2, "ones")
    persisted = original.persist()
    assert get_array_source(original) is pixels
    assert get_array_source(persisted) is not pixels


def test_input_paths_include_memory_maps_and_zarr_stores(tmp_path):
    memory_map = np.memmap(tmp_path / "a.raw", "f4", "w+", shape=(8, 8))
    zarr.create_array(tmp_path / "b.zarr", shape=(8, 8), dtype="f4")
    delayed_map = da.from_delayed(dask.delayed(memory_map), (8, 8), "f4")
    assert get_input_paths(np.asarray(memory_map)[2:]) == (tmp_path / "a.raw",)
    paths = get_input_paths(delayed_map + da.from_zarr(tmp_path / "b.zarr"))
    assert set(paths) == {tmp_path / "a.raw", tmp_path / "b.zarr"}


QUERY_PLANNING_SCRIPT = """
import sys, dask
dask.config.set({"array.query-planning": True})
import dask.array as da, numpy as np, lowlight as ll
from lowlight.core.dask_source import get_input_paths
pixels = np.random.default_rng(0).poisson(20, (3, 40, 40))
result = ll.denoise(da.from_array(pixels, 16) + 1, strength=0, noise=[None])
assert np.array_equal(result[1, ::-3].compute(), pixels[1, ::-3] + 1)
ll.write(sys.argv[1], result)
stored = ll.read(sys.argv[1]).data
assert np.array_equal(stored.compute(), pixels + 1) and get_input_paths(stored[1:] * 2)
"""


def test_lazy_arrays_work_with_query_planning(tmp_path):
    subprocess.run([sys.executable, "-c", QUERY_PLANNING_SCRIPT, tmp_path / "result.tif"], check=True)
