import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage, signal

import lowlight as ll
from lowlight.api.deconvolve import plan_deconvolve
from lowlight.optics.psf_splitting import NEAR_SHAPE, split_psf
from lowlight.restoration import Tile
from lowlight.tiling import haze
from lowlight.tiling.layout import Layout

SHAPE, BACKGROUND, CELL_LEVEL = (31, 112, 112), 50.0, 400.0
MODEL = ll.NoiseModel(gain=1)
OPTIONS = {"method": "richardson_lucy", "iterations": 12, "correct_defects": False, "refine_psf": False}
WINDOW = tuple(slice(0, size) for size in SHAPE)


def make_psf(na=1.3):
    """Return a PSF that spans the stack, with unit flux in its central `SHAPE[0]` planes."""
    psf = np.array(ll.psf.widefield(na, 0.52, 0.13, 0.3, 1.515, shape=(61, 129, 129)))
    return psf / psf[15:46].sum()


PSF = make_psf()
Z, Y, X = np.indices(SHAPE)
RADII = np.hypot(Y - 56, X - 56)
CELL = ndimage.gaussian_filter(CELL_LEVEL * (((Z - 15) / 8) ** 2 + (RADII / 22) ** 2 < 1), 1)


def record_cell(psf=PSF):
    photons = np.maximum(signal.fftconvolve(CELL, psf, "same"), 0) + BACKGROUND
    return np.random.default_rng(0).poisson(photons).astype(np.float32)


def deconvolve_stack(image, psf=PSF, noise=MODEL, **options):
    return ll.deconvolve(image, psf, noise, **OPTIONS | options)


def compute_focal_profile(result):
    return np.array([result[13:18][np.round(RADII[13:18]) == radius].mean() for radius in range(26, 50)])


@pytest.fixture(scope="module")
def image():
    return record_cell()


@pytest.fixture(scope="module")
def result(image):
    return deconvolve_stack(image)


@pytest.mark.parametrize("shape", [(25, 41, 41), (32, 64, 64), (1, 201, 201)])
def test_small_or_planar_psf_is_not_split(shape):
    assert split_psf(np.ones(shape, np.float32), SHAPE) is None


def test_psf_with_sharp_far_part_is_not_split():
    psf = np.zeros((41, 81, 81), np.float32)
    psf[20, 40, 40] = psf[2, 5, 5] = 1
    assert split_psf(psf, SHAPE) is None


def test_near_and_far_parts_sum_to_psf():
    split = split_psf(7 * PSF, SHAPE)
    assert all(np.less_equal(split.near.shape, NEAR_SHAPE))
    assert split.coarse_psf.sum() == pytest.approx(PSF.sum(), rel=1e-4)
    assert split.near_fraction + split.coarse_far.sum() == pytest.approx(PSF.sum(), rel=1e-4)
    assert split.near_fraction * split.near.max() == pytest.approx(PSF.max(), rel=1e-3)


def test_result_has_flux_level_and_background_of_scene(result):
    assert (result - BACKGROUND).sum() == pytest.approx(CELL.sum(), rel=0.05)
    assert result[11:20][RADII[11:20] < 12].mean() == pytest.approx(CELL_LEVEL + BACKGROUND, rel=0.1)
    assert_allclose(compute_focal_profile(result)[4:], BACKGROUND, rtol=0.04)
    assert result[[1, -2]][RADII[:2] < 12].mean() < BACKGROUND + 0.1 * CELL_LEVEL


def test_psf_with_too_much_haze_leaves_no_dark_ring():
    profile = compute_focal_profile(deconvolve_stack(record_cell(make_psf(na=1.1))))
    assert (profile - np.minimum.accumulate(profile)).max() < 0.03 * BACKGROUND
    assert profile.min() > 0.93 * BACKGROUND


def test_fine_structure_that_fills_field_is_not_treated_as_background():
    rng = np.random.default_rng(2)
    scene = 1e4 * (rng.random((16, 48, 48)) < 0.02)
    padded = np.pad(scene, [(0, 0), (64, 64), (64, 64)], "wrap")
    photons = signal.fftconvolve(padded, PSF[15:46] / PSF[23:39].sum(), "same")[:, 64:-64, 64:-64]
    assert deconvolve_stack(rng.poisson(photons)).min() < 0.4 * scene.mean()


def test_uniform_stack_keeps_its_level():
    image = 100 + 2 * np.random.default_rng(1).poisson(BACKGROUND, (16, 48, 48))
    result = deconvolve_stack(image, noise=ll.NoiseModel(gain=2, offset=100))
    assert_allclose(result.mean(axis=(1, 2)), image.mean(), rtol=0.01)


def test_given_background_is_lower_bound_of_result(image, result):
    bounded = deconvolve_stack(image, background=BACKGROUND)
    assert bounded.min() == pytest.approx(BACKGROUND, abs=0.01)
    assert bounded.mean() == pytest.approx(result.mean(), rel=0.02)


def test_lamp_flicker_is_not_amplified(image, result):
    flicker = np.zeros((SHAPE[0], 1, 1), np.float32)
    flicker[4:12] = 5
    change = (deconvolve_stack(image + flicker) - result)[4:12][RADII[4:12] > 35].mean()
    assert abs(change) < 5


def test_missing_and_saturated_voxels_do_not_change_distant_result(image, result):
    damaged = image.copy()
    damaged[:, :20, :20] = np.nan
    level = np.quantile(image, 0.998)
    restored = deconvolve_stack(np.minimum(damaged, level), noise=ll.NoiseModel(gain=1, saturation=level))
    is_distant = (RADII > 28) & (X > 40)
    assert restored[is_distant].mean() == pytest.approx(result[is_distant].mean(), rel=0.02)
    assert restored[15][RADII[15] < 12].mean() == pytest.approx(result[15][RADII[15] < 12].mean(), rel=0.2)


def test_residual_includes_haze(image, result):
    residual = plan_deconvolve(image, PSF, MODEL, **OPTIONS).compute_residual(WINDOW, result)
    assert abs(residual.mean()) < 0.1
    assert residual.std() == pytest.approx(1, abs=0.1)


def test_pickled_lazy_tiles_match_whole_result(image, result):
    lazy_result = deconvolve_stack(da.from_array(image, (31, 56, 56)), chunks=(31, 56, 112))
    tiled = pickle.loads(pickle.dumps(lazy_result)).compute()
    assert np.sqrt(np.mean((tiled - result) ** 2)) < 0.01 * CELL_LEVEL


def test_coarse_tiles_blend_to_haze_of_whole_stack(image, monkeypatch):
    wide = np.concatenate([image, image[..., ::-1], image], axis=2)
    window, windows_read = (*WINDOW[:2], slice(0, wide.shape[2])), []

    def read_tile(window, model):
        windows_read.append(window)
        return Tile(wide[window].copy())

    def create_source():
        return haze.HazeSource(read_tile, Layout(wide.shape, "ZYX", "Z"), split_psf(PSF, wide.shape))

    expected, _ = create_source().read_haze(window, MODEL)
    monkeypatch.setattr(haze, "_MAX_GRID_VOXEL_COUNT", 120_000)
    source = create_source()
    windows_read.clear()
    source.read_haze((*WINDOW[:2], slice(0, 16)), MODEL)
    assert max(item[2].stop for item in windows_read) < wide.shape[2]
    blended, _ = source.read_haze(window, MODEL)
    assert np.abs(blended - expected).max() < 0.08 * expected.max()
    windows_read.clear()
    source.read_haze(window, MODEL)
    assert not windows_read


def test_default_widefield_psf_fits_default_memory_budget():
    stack = da.zeros((60, 2048, 2048), chunks=(60, 256, 256), dtype=np.uint16)
    psf = ll.psf.widefield(1.4, 0.52, 0.065, 0.2, 1.515)
    plan = plan_deconvolve(stack, psf, MODEL, memory="1GB", **OPTIONS)
    assert plan.chunks[0] == 60
    assert min(plan.chunks[1:]) >= 128
