"""The correction of defects in `denoise` and `deconvolve`: tiles, laziness, records and arguments."""

import json
import pickle

import dask.array as da
import numpy as np
import pytest
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll
from lowlight.api.denoise import plan_denoise
from lowlight.noise.model import PixelMaps
from lowlight.tiling import defect_source

NOISE = ll.NoiseModel(gain=2, offset=100, read_noise=3)
FULL_WINDOW = (slice(None),) * 3


def make_clean_stack(shape=(8, 96, 128)):
    return ll.simulate(np.broadcast_to(make_blobs(shape[-2:], 40), shape), NOISE, seed=0).astype(np.float32)


def make_defective_stack():
    stack, rng = make_clean_stack(), np.random.default_rng(1)
    stack += rng.normal(0, 6, (8, 96, 1)).astype(np.float32)
    stack[:, 30, 63] += 900
    stack[3, 44:52, 64] += rng.uniform(1000, 4000, 8)
    stack[5, :, 20] = 1e6
    return stack


def create_correction(image, **keywords):
    return plan_denoise(image, NOISE, strength=1, method=lambda tile: tile, **keywords).defects


@pytest.mark.parametrize("cell_side", [4608, 70])
def test_windows_agree_with_the_whole_image(cell_side, monkeypatch):
    monkeypatch.setattr(defect_source, "_MAX_CELL_SIDE", cell_side)
    correction = create_correction(make_defective_stack())
    expected = correction.source[FULL_WINDOW]
    assert expected.max() < 400
    source = pickle.loads(pickle.dumps(correction.source))
    for window in (np.s_[3:6, 47:49, 64:65], np.s_[:, :31, 5:63], np.s_[2:7, 75:, 19:22]):
        assert_array_equal(source[window], expected[window])


def test_windows_agree_after_a_scan_offset():
    stack = ll.simulate(make_blobs((2, 96, 128), 2000), NOISE, seed=0)
    stack[:, 1::2] = np.roll(stack[:, 1::2], 2, axis=2)
    correction = create_correction(stack)
    assert correction.notes == ("scan offset removed: odd rows shifted by -2 pixels along X",)
    window = np.s_[1:, 41:70, 55:90]
    assert_array_equal(correction.source[window], correction.source[FULL_WINDOW][window])


def test_bad_line_outside_the_sample_is_replaced():
    stack = make_clean_stack((200, 40, 40))
    stack[1, 20] = 1e5
    correction = create_correction(da.from_array(stack, (1, 40, 40)))
    assert not correction.notes
    assert correction.source[1:2, 18:23, 10:12].max() < 400


def detect_with_dark_sample(stack):
    dark_setting = ll.detect_defects(ll.simulate(np.zeros((8, 64, 64)), NOISE, seed=0)).setting
    return ll.detect_defects(stack, correct_defects=dark_setting).map


@pytest.mark.parametrize("radius", [12, 100])
def test_bright_planes_outside_a_dark_sample_are_unchanged(radius):
    disc = 2500 * (1 + np.tanh((radius - np.hypot(*np.ogrid[-32:32, -32:32])) / 2))
    stack = ll.simulate(np.broadcast_to(disc, (40, 64, 64)), NOISE, seed=1)
    assert np.count_nonzero(detect_with_dark_sample(stack)) == 0


def test_track_in_a_bright_plane_outside_a_dark_sample_does_not_grow_into_the_noise():
    stack = ll.simulate(np.full((8, 64, 64), 5000), NOISE, seed=1)
    stack[3, 30, 20:28] += 20_000
    is_defect = detect_with_dark_sample(stack) != 0
    assert is_defect[3, 30, 20:28].all()
    assert is_defect.sum() <= 9


def test_lazy_map_and_counts_equal_those_of_an_array():
    stack = make_defective_stack()
    expected, defects = ll.detect_defects(stack), ll.detect_defects(da.from_array(stack, 37))
    assert isinstance(defects.map, da.Array)
    assert_array_equal(defects.map.compute(), expected.map)
    assert defects.counts == expected.counts
    assert {kind: expected.counts[kind] for kind in ("hot_pixels", "bad_lines")} == {
        "hot_pixels": 8,
        "bad_lines": 96,
    }
    assert expected.counts["cosmic_rays"] == np.count_nonzero(expected.get_mask("cosmic_rays")) >= 8


def test_lazy_result_reads_a_bounded_sample_and_reports_it():
    read_indices = []

    def read_plane(block_id=None):
        read_indices.append(block_id[0])
        plane = np.random.default_rng(block_id).poisson(20, (1, 48, 48))
        plane[0, 10, 10] = 900
        return plane

    stack = da.map_blocks(read_plane, chunks=((1,) * 2000, (48,), (48,)), meta=np.empty((0, 0, 0), int))
    plan = plan_denoise(stack, ll.NoiseModel(gain=1), method=lambda tile: tile)
    assert len(read_indices) <= 40
    assert plan.record["defects"] == {
        "counts": {"hot_pixels": 16}, "inspected_pixel_count": 16 * 48**2, "pixel_count": stack.size,
    }  # fmt: skip
    assert "16 in a sample of 0.8 %" in plan.notes[0]
    read_indices.clear()
    assert plan.defects.source[777:778, :, :].max() < 50
    assert read_indices == [777]


def test_record_repeats_the_correction_without_new_tests():
    stack = make_defective_stack()
    correction = create_correction(stack)
    setting = json.loads(json.dumps(correction.setting, allow_nan=False))
    replay = create_correction(stack, correct_defects=setting)
    assert_array_equal(replay.source[FULL_WINDOW], correction.source[FULL_WINDOW])
    assert "stripes" in ll.detect_defects(make_clean_stack(), correct_defects=setting).counts


def test_clean_image_gives_the_result_without_correction():
    image = make_clean_stack((96, 96))
    assert_array_equal(ll.denoise(image), ll.denoise(image, correct_defects=False))


def test_noise_is_estimated_from_the_corrected_pixels():
    clean = make_clean_stack((192, 192))
    image = clean.copy()
    image[::7, ::31] += 3000
    image += np.random.default_rng(2).normal(0, 10, 192).astype(np.float32)
    variances = [plan_denoise(each).noise_models[0] for each in (image, clean)]
    variances = [model.gain * (clean.mean() - model.offset) + model.read_noise**2 for model in variances]
    assert variances[0] == pytest.approx(variances[1], rel=0.08)


def test_deconvolve_turns_no_cosmic_ray_into_a_source():
    image = make_clean_stack((64, 64))
    image[30, 30:33] += [900, 3000, 1500]
    psf = np.outer(*[np.exp(-0.5 * (np.arange(-6, 7) / 1.5) ** 2)] * 2)
    keywords = {"noise": NOISE, "method": "richardson_lucy", "iterations": 5, "refine_psf": False}
    assert ll.deconvolve(image, psf, **keywords).max() < 250
    assert ll.deconvolve(image, psf, correct_defects=False, **keywords).max() > 500


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        (["hot_pixels"], {"hot_pixels", "bad_lines"}),
        (["cosmic_rays"], {"cosmic_rays"}),
        (["stripes"], {"stripes", "bad_lines"}),
        (["scan_offset"], set()),
    ],
)
def test_list_restricts_the_kinds(kinds, expected):
    defects = ll.detect_defects(make_defective_stack(), correct_defects=kinds)
    assert set(defects.counts) == expected
    assert bool(defects.map[0, 30, 63] & 3) == ("hot_pixels" in kinds)


def test_calibration_maps_are_not_subtracted_twice():
    offset = (100 + np.random.default_rng(3).normal(0, 6, 128) + np.zeros((96, 1))).astype(np.float32)
    maps = PixelMaps(np.full_like(offset, 2), offset, np.full_like(offset, 3), np.zeros(offset.shape, bool))
    stack = make_clean_stack() + offset - 100
    assert "stripes" in ll.detect_defects(stack).counts
    assert not ll.detect_defects(stack, noise=ll.NoiseModel(2, 100, 3, maps=maps)).counts


def test_map_follows_the_axes_and_is_written_as_a_file(tmp_path):
    pixels = np.moveaxis(make_clean_stack((2, 96, 128)), 0, -1).copy()
    pixels[40, 50, 1] = 5000
    defects = ll.detect_defects(ll.Stack(pixels, "YXC"))
    assert np.argwhere(defects.map.data).tolist() == [[40, 50, 1]]
    ll.write(tmp_path / "map.ome.zarr", defects.map)
    written = ll.read(tmp_path / "map.ome.zarr")
    assert written.data.dtype == np.uint8
    assert written.data.sum().compute() == ll.Defects.bits["hot_pixels"]


def test_map_of_a_colour_mosaic_is_interleaved():
    photons = make_blobs((128, 128), 100) * np.tile([[1, 3], [3, 0.5]], (64, 64))
    image = ll.simulate(photons, NOISE, seed=0)
    image[41, 70] = 9000
    assert np.argwhere(ll.detect_defects(image, mosaic="RGGB").map).tolist() == [[41, 70]]


@pytest.mark.parametrize("scale", [1e-18, 1e25])
def test_correction_is_independent_of_the_units(scale):
    stack = make_defective_stack()
    corrected = plan_denoise(
        stack * np.float32(scale), ll.NoiseModel(0, 0, 8 * scale), method=lambda tile: tile
    ).defects.source[FULL_WINDOW]
    assert_allclose(corrected / scale, create_correction(stack).source[FULL_WINDOW], atol=0.05)


@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (1, 200), (9, 9, 9), (20, 3, 300)])
@pytest.mark.parametrize("value", [None, 7.0, np.nan])
def test_tiny_constant_and_missing_images_have_no_defects(shape, value):
    image = np.random.default_rng(4).normal(size=shape) if value is None else np.full(shape, value)
    assert not ll.detect_defects(image, "TYX"[-len(shape) :]).counts


@pytest.mark.parametrize(
    "value", ["dust", ["hot_pixels", 3], None, 1, {"kinds": ["stripes"], "channels": [{"noise": 1}]}]
)
def test_invalid_argument_is_named(value):
    with pytest.raises(ValueError, match="correct_defects"):
        ll.denoise(np.ones((16, 16)), correct_defects=value)
