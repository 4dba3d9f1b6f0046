"""Segments, reads and memory of a movie's restoration."""

import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lowlight as ll
from lowlight.api.denoise import plan_denoise
from lowlight.core.dask_source import create_lazy_array
from lowlight.tiling.layout import Layout
from lowlight.tiling.movie_segments import ModelCache, SegmentGrid

PHOTON_COUNTING = ll.NoiseModel(1, 0, 0)


class CountingSource:
    """Poisson noise that depends only on the frame's index, and counts the planes that are read."""

    dtype = np.dtype(np.int64)

    def __init__(self, shape):
        self.shape, self.plane_count = shape, 0

    def __getitem__(self, window):
        frames = [
            np.random.default_rng(t).poisson(9, self.shape[1:]) for t in range(self.shape[0])[window[0]]
        ]
        block = np.array(frames)[:, *window[1:]]
        self.plane_count += np.prod(block.shape[:-2])
        return block


def plan_counted_movie(shape, **keywords):
    source = CountingSource(shape)
    movie = create_lazy_array(source, (1, *shape[1:]), f"counted-{id(source)}")
    axes = "TYX" if len(shape) == 3 else "TZYX"
    plan = plan_denoise(movie, PHOTON_COUNTING, axes, correct_defects=False, **keywords)
    source.plane_count = 0
    return plan, source


@pytest.mark.parametrize("frame_count", [16, 312, 313, 577, 1000])
@pytest.mark.parametrize("temporal_window", [1, 100, 312])
def test_segment_window_contains_every_slab_with_its_halo(frame_count, temporal_window):
    segments = SegmentGrid.from_layout(Layout((frame_count, 8, 8), "TYX", "T"), temporal_window, 8)
    for slab in segments.iterate_slabs(slice(0, frame_count), 8):
        window = segments.get_window(segments.get_core(slab.start))
        assert 0 <= window.start <= max(slab.start - 8, 0)
        assert min(slab.stop + 8, frame_count) <= window.stop <= frame_count


@pytest.mark.parametrize("shape", [(100_000, 16, 16), (100_000, 8, 16, 16)])
def test_one_frame_reads_one_window_and_its_neighbours_reuse_the_model(shape):
    plan, source = plan_counted_movie(shape)
    result = plan.to_dask()
    result[2880].compute()
    assert source.plane_count == 312
    result[2880 + plan.chunks[0]].compute()
    assert source.plane_count <= 312 + 48


def test_whole_movie_is_read_a_bounded_number_of_times():
    plan, source = plan_counted_movie((900, 16, 16))
    plan.to_dask().compute()
    assert source.plane_count < 3 * 900


@pytest.mark.parametrize("frame_shape", [(256, 256), (2048, 2048), (30, 512, 512)])
def test_tiles_do_not_depend_on_the_length_of_a_movie(frame_shape):
    axes = "TYX" if len(frame_shape) == 2 else "TZYX"
    plans = [
        plan_denoise(
            da.ones((n, *frame_shape), chunks=(1, *frame_shape)), PHOTON_COUNTING, axes, correct_defects=False
        )
        for n in (1000, 10_000)
    ]
    assert plans[0].chunks == plans[1].chunks


def test_volumes_too_large_for_the_cache_share_one_fit_per_task():
    shape = (16, 24, 40, 40)
    plan, _ = plan_counted_movie(shape, memory="24MB")
    assert plan.chunks[0] == 16
    replay, _ = plan_counted_movie(shape, memory="24MB", chunks=plan.settings["chunks"])
    assert replay.chunks == plan.chunks


def test_preview_equals_the_result_of_a_whole_slab():
    plan, _ = plan_counted_movie((400, 16, 16))
    window = np.s_[288:320, 0:16, 0:16]
    assert_array_equal(plan.compute_preview(window), plan.to_dask()[window].compute())


def test_unpickled_copies_of_a_cache_share_their_models():
    class Model:
        byte_count = 1

    data, model = pickle.dumps(ModelCache(10)), Model()
    assert pickle.loads(data).get_model("key", lambda: model) is model
    assert pickle.loads(data).get_model("key", Model) is model
