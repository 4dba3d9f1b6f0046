import math
import threading

import dask.array as da
import numpy as np
import pytest
from helpers import make_blobs
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import lowlight as ll
from lowlight.api.denoise import plan_denoise
from lowlight.core.dask_source import create_lazy_array, get_array_source, get_input_paths
from lowlight.restoration import TileRequirements
from lowlight.tiling import grid
from lowlight.tiling.layout import Layout

UNIT_GAUSSIAN_MODEL = ll.NoiseModel(gain=0, read_noise=1)
POISSON_MODEL = ll.NoiseModel(gain=1)


def apply_mean_filter(tile):
    return ndimage.uniform_filter(tile, 5)


class RecordingSource:
    """A source of Poisson noise of any size that records the windows that are read."""

    dtype = np.dtype(np.int64)

    def __init__(self, shape):
        self.shape, self.windows = shape, []

    def __getitem__(self, window):
        self.windows.append(window)
        return np.random.default_rng(window[0].start).poisson(20, [part.stop - part.start for part in window])

    @property
    def read_pixel_count(self):
        return sum(math.prod(part.stop - part.start for part in window) for window in self.windows)


@given(st.permutations("TCZYX"), st.tuples(*[st.integers(2, 9)] * 3))
def test_tiled_result_matches_untiled_result_for_any_axis_order(order, tile):
    image = np.random.default_rng(0).standard_normal((2, 2, 6, 11, 13))
    expected = ndimage.uniform_filter(image, (1, 1, 5, 5, 5))
    permutation = ["TCZYX".index(axis) for axis in order]
    result = ll.denoise(
        image.transpose(permutation), UNIT_GAUSSIAN_MODEL, "".join(order), apply_mean_filter, chunks=tile
    )
    assert_allclose(result, expected.transpose(permutation), atol=1e-5)


@given(st.tuples(*[st.integers(1, 9)] * 3), st.lists(st.integers(0, 9), min_size=6, max_size=6))
def test_dask_source_reads_any_window(chunks, corners):
    array = np.arange(9**3).reshape(9, 9, 9)
    window = tuple(slice(min(a, b), max(a, b)) for a, b in zip(corners[:3], corners[3:], strict=True))
    assert_array_equal(get_array_source(da.from_array(array, chunks) + 1)[window], array[window] + 1)


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 3000), st.integers(1, 3000)),
    st.integers(1, 12),
    st.booleans(),
)
def test_sample_windows_are_bounded_and_disjoint(shape, count, is_volume):
    windows = Layout(shape, "ZYX", "Z" * is_volume).get_sample_windows(0, (4, 256, 256), count)
    assert 1 <= len(windows) <= count
    assert (
        sum(math.prod(part.stop - part.start for part in window) for window in windows) <= count * 4 * 256**2
    )
    for n, window in enumerate(windows):
        assert all(0 <= part.start < part.stop <= size for part, size in zip(window, shape, strict=True))
        for other in windows[:n]:
            assert any(a.stop <= b.start or b.stop <= a.start for a, b in zip(window, other, strict=True))


@given(
    st.tuples(st.integers(1, 3000), *[st.integers(1, 100_000)] * 2), st.integers(10**8, 10**10), st.booleans()
)
def test_tile_shape_satisfies_budget_and_alignment(image_shape, memory, is_movie):
    requirements = TileRequirements((8, 24, 24), 100, (2, 8, 8))
    tile = grid.select_tile_shape(image_shape, requirements, memory, is_movie)
    assert grid.estimate_tile_bytes(tile, image_shape, requirements) <= memory
    assert all(
        n == size or n % step == 0
        for n, size, step in zip(tile, image_shape, requirements.alignment, strict=True)
    )


@pytest.mark.parametrize(
    ("shape", "axes", "chunks"), [((200, 260), "YX", (72, 96)), ((40, 72, 72), "ZYX", (20, 40, 40))]
)
def test_auto_denoiser_tiled_result_matches_untiled_result(shape, axes, chunks):
    truth = make_blobs(shape)
    noisy = np.random.default_rng(0).poisson(truth)
    untiled = ll.denoise(noisy, POISSON_MODEL, axes)
    tiled = ll.denoise(da.from_array(noisy, 31), POISSON_MODEL, axes, chunks=chunks)
    assert tiled.chunksize == chunks
    assert np.std(tiled.compute() - untiled) < 0.06 * np.std(untiled - truth)


def test_dask_result_equals_numpy_result():
    noisy = np.random.default_rng(0).poisson(make_blobs((20, 64, 64)))
    assert_array_equal(ll.denoise(da.from_array(noisy, (7, 20, 33))).compute(), ll.denoise(noisy))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "bm3d", "keep_flux": 3},
        {"psf": ll.psf.gaussian(1.2), "method": "richardson_lucy_tv", "background": 0.5},
        {"psf": ll.psf.gaussian(1.2), "method": "auto"},
    ],
)
def test_batched_plane_matches_single_plane_result(options):
    camera = ll.NoiseModel(1, saturation=70)
    frames = ll.simulate(
        make_blobs((7, 50, 70)) * np.array([1, 1, 1, 1, 3, 0.002, 0.5])[:, None, None], camera
    )
    frames[1, 9, 9], frames[2, :8], frames[3] = np.nan, -50, np.nan
    restore = ll.deconvolve if "psf" in options else ll.denoise
    batched = restore(ll.Stack(frames, "QYX"), noise=camera, **options)
    settings = batched.metadata["lowlight"]["settings"]
    assert settings["chunks"] == [7, 50, 70]
    assert_array_equal(restore(da.from_array(frames), **options | settings)[4], batched.data[4])
    for frame, plane in zip(frames[:, None], batched.data, strict=True):
        assert_allclose(restore(frame, **options | settings)[0], plane, atol=0.01)


@pytest.mark.parametrize(
    ("shape", "axes", "window", "max_pixel_count"),
    [
        ((100_000, 100_000), "YX", np.s_[50_000:50_010, 50_000:50_010], 2200**2),
        ((100_000, 64, 64), "TYX", np.s_[50_000], 48 * 64**2),
        ((100_000, 64, 64), "QYX", np.s_[50_000], 64**2),
    ],
)
def test_lazy_result_reads_one_sample_and_one_tile(shape, axes, window, max_pixel_count):
    source = RecordingSource(shape)
    result = ll.denoise(
        create_lazy_array(source, -1, f"counted-{axes}"), POISSON_MODEL, axes, lambda tile: tile
    )
    assert source.read_pixel_count < 4e6
    source.windows.clear()
    assert result[window].compute().mean() == pytest.approx(20, abs=2)
    assert len(source.windows) <= 2  # defects are corrected in blocks of a bounded size
    assert source.read_pixel_count <= max_pixel_count


def test_lazy_result_name_depends_on_settings():
    image = create_lazy_array(np.random.default_rng(0).poisson(make_blobs((64, 64))), -1, "blobs")
    mask = np.eye(64, dtype=bool)
    options = [
        {},
        {"strength": 2},
        {"method": "bm3d"},
        {"keep_flux": 3},
        {"mask": mask},
        {"mask": mask[::-1]},
    ]
    names = [ll.denoise(image, POISSON_MODEL, **option).name for option in [*options, {}]]
    assert len(set(names)) == len(options)


def test_memory_budget_limits_concurrent_tiles():
    running, max_running, lock = [0], [0], threading.Lock()

    def count_concurrent_calls(tile):
        with lock:
            running[0] += 1
            max_running[0] = max(max_running[0], running[0])
        result = ndimage.median_filter(tile, 3)
        with lock:
            running[0] -= 1
        return result

    image = da.random.default_rng(0).standard_normal((16, 200, 200))
    ll.denoise(
        image, UNIT_GAUSSIAN_MODEL, method=count_concurrent_calls, chunks=(200, 200), memory=4_000_000
    ).compute(num_workers=8)
    assert max_running[0] == 1


def test_nested_lazy_results_do_not_deadlock_on_small_budget():
    image = np.random.default_rng(0).standard_normal((150, 150))
    options = {"noise": UNIT_GAUSSIAN_MODEL, "method": apply_mean_filter, "chunks": 50, "memory": 1_000_000}
    nested = ll.denoise(ll.denoise(da.from_array(image), **options), **options)
    assert_allclose(nested.compute(), apply_mean_filter(apply_mean_filter(image)), atol=1e-5)


def test_progress_increases_to_one_and_can_cancel():
    image, fractions = np.random.default_rng(0).standard_normal((40, 32, 32)), []
    ll.denoise(image, UNIT_GAUSSIAN_MODEL, method=apply_mean_filter, progress=fractions.append)
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    calls = []

    def cancel_computation(fraction):
        if fraction > 0.1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ll.denoise(
            image,
            UNIT_GAUSSIAN_MODEL,
            method=lambda tile: calls.append(1) or tile,
            progress=cancel_computation,
        )
    assert len(calls) < 40


def test_preview_matches_result_and_residual_has_unit_sigma():
    plan = plan_denoise(np.random.default_rng(0).poisson(make_blobs((2, 300, 300))), POISSON_MODEL)
    window = np.s_[1:2, 101:190, 85:230]
    preview = plan.compute_preview(window)
    assert np.std(preview - plan.compute(window)) < 0.03
    assert plan.compute_residual(window, preview).std() == pytest.approx(0.97, abs=0.05)


def test_tile_origin_locates_counts_in_image():
    class RowIndexMethod(ll.Method):
        def get_requirements(self, is_volume):
            return ll.TileRequirements((0, 5, 5), 8)

        def restore_tile(self, tile, context):
            return (np.indices(tile.counts.shape)[1] + tile.origin[1]).astype(np.float32)

    image = np.random.default_rng(0).standard_normal((50, 40))
    result = ll.denoise(image, UNIT_GAUSSIAN_MODEL, method=RowIndexMethod(), chunks=16)
    assert_array_equal(result, np.indices(image.shape)[0])


def test_lazy_result_declares_input_paths_of_image_and_mask(tmp_path):
    paths = [tmp_path / "image.ome.tif", tmp_path / "mask.ome.tif"]
    ll.write(paths[0], np.random.default_rng(0).poisson(9, (32, 32)).astype(np.uint16))
    ll.write(paths[1], np.eye(32, dtype=np.uint8))
    result = ll.denoise(ll.read(paths[0]).data + 1, POISSON_MODEL, mask=ll.read(paths[1]))
    assert set(get_input_paths(result[3:] * 2)) == set(paths)
