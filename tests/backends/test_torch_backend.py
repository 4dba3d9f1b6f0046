"""The Numba kernels and the plain PyTorch operations, which share no arithmetic, give the same results."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from lowlight.backends import SearchWindow, build_patch_grid, get_backend, select_grid_shape
from lowlight.core.progress import ExecutionContext
from lowlight.deconvolution.methods.auto import AutoDeconvolver
from lowlight.deconvolution.methods.regularised import Framelet, TotalVariation
from lowlight.deconvolution.methods.richardson_lucy import RichardsonLucy, RichardsonLucyTv
from lowlight.denoising.auto import AutoDenoiser
from lowlight.denoising.bm3d import Bm3dDenoiser
from lowlight.networks import unet
from lowlight.noise.model import Correlation
from lowlight.operators.filters import compute_gaussian_taps
from lowlight.restoration import Tile

# The root-mean-square difference between backends, over the error of the CPU's result.
MAX_DISAGREEMENT = 0.02


def draw_normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def simulate_tile(shape, peak=40.0, **fields):
    """Return a tile of smooth spots with shot and read noise, and its expected counts."""
    rng = np.random.default_rng(0)
    texture = ndimage.gaussian_filter(rng.standard_normal(shape), (1, 2, 2)) ** 2
    truth = peak * texture / texture.max()
    fields = {"read_variance": 1.0} | fields
    counts = rng.poisson(truth) if fields.get("has_shot_noise", True) else truth
    counts = counts + np.sqrt(fields["read_variance"]) * rng.standard_normal(shape)
    return Tile(counts.astype(np.float32), **fields), truth


def measure_disagreement(method, tile, truth, backend):
    expected = method.restore_tile(tile, ExecutionContext())
    result = method.restore_tile(tile, ExecutionContext(device=backend.device))
    assert result.dtype == np.float32 and not np.array_equal(result, expected)
    return np.sqrt(np.mean((result - expected) ** 2) / np.mean((expected - truth) ** 2))


@pytest.mark.parametrize("shape", [(1, 5, 7), (4, 20, 900)])
def test_separable_filter_matches_numba_for_each_example_of_batch(torch_backend, shape):
    blocks, taps = draw_normal((2, *shape)), [[0.2, 0.5, 0.3], compute_gaussian_taps(3), [1, 2, 3, 4, 5]]
    result = torch_backend.apply_separable_filter(torch_backend.from_numpy(blocks), taps)
    expected = [get_backend().apply_separable_filter(block, taps) for block in blocks]
    assert_allclose(torch_backend.to_numpy(result), expected, atol=1e-5)


def test_convolution_applies_one_psf_per_example_on_periodic_grid(torch_backend):
    psfs, volumes = draw_normal((2, 3, 5, 5)), draw_normal((2, 6, 12, 14), 1)
    operator = torch_backend.create_convolution(torch_backend.from_numpy(psfs), (6, 10, 10), 1, (6, 12, 14))
    result = torch_backend.to_numpy(operator.apply_forward(torch_backend.from_numpy(volumes)))
    expected = [ndimage.convolve(volume, psf, mode="wrap") for volume, psf in zip(volumes, psfs, strict=True)]
    assert_allclose(result, np.array(expected)[..., 1:11, 2:12], atol=1e-4)


def test_batched_richardson_lucy_matches_single_examples_without_host_reads(torch_backend, monkeypatch):
    def run_updates(psf, counts):
        operator = torch_backend.create_convolution(psf, counts.shape)
        image = operator.apply_adjoint(counts) + 1
        workspace = torch_backend.create_richardson_lucy_workspace(
            operator, image, excess=counts, pedestal=counts + 1, inverse_coverage=0 * image + 0.01,
            tv_weight=0.01
        )  # fmt: skip
        for _ in range(2):
            workspace.run_update(0.25, 0.4, compute_norms=False)
        return torch_backend.to_numpy(workspace.image)

    psfs, counts = (torch_backend.from_numpy(abs(draw_normal(s))) for s in ((2, 3, 5, 5), (2, 4, 10, 10)))
    for name in ("item", "tolist", "__float__", "__bool__"):
        monkeypatch.setattr(type(counts), name, None)
    assert_allclose(run_updates(psfs, counts), list(map(run_updates, psfs, counts, strict=True)), rtol=1e-4)


@pytest.mark.parametrize(
    ("psf_shape", "shape"),
    [((1, 5, 4), (3, 60, 30)), ((1, 3, 3), (1, 28, 100)), ((3, 5, 5), (9, 10, 9)), ((1, 1, 1), (2, 1, 1))],
)
def test_normal_equations_match_numba(torch_backend, psf_shape, shape):
    psf, grid_shape = draw_normal(psf_shape) / 4, select_grid_shape(psf_shape, shape, True)
    gram_kernel, results = np.array([[[0, -1, 0], [-1, 5, -1], [0, -1, 0]]], np.float32), []
    for backend in (get_backend(), torch_backend):
        equations = backend.create_normal_equations(psf, gram_kernel, grid_shape, 3)
        sides = [backend.from_numpy(draw_normal(grid_shape, seed)) for seed in (1, 2)]
        results.append(
            [backend.to_numpy(array) for array in (equations.apply_blur(sides[0]), *equations.solve(*sides))]
        )
    assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "band_count"), [("gradient", 2), ("gradient", 3), ("framelet", 9), ("framelet", 27)]
)
@pytest.mark.parametrize("shape", [(2, 2, 16), (4, 6, 48)])
def test_prior_update_matches_numba(torch_backend, name, band_count, shape):
    results = []
    for backend in (get_backend(), torch_backend):
        bregman, total = (backend.from_numpy(np.zeros(s, np.float32)) for s in ((band_count, *shape), shape))
        for seed in range(3):
            image = backend.from_numpy(draw_normal(shape, seed))
            getattr(backend, f"update_{name}_variables")(image, bregman, 0.4, total)
        results.append(backend.to_numpy(total))
    assert_allclose(*results, atol=1e-3)


@pytest.mark.parametrize(
    ("patch_shape", "window", "shape"),
    [((1, 8, 8), SearchWindow(0, 3, 2), (2, 21, 30)), ((4, 4, 4), SearchWindow(3, 1, 1), (9, 12, 13))],
)
def test_block_matching_selects_same_groups_as_numba(torch_backend, patch_shape, window, shape):
    grid = build_patch_grid(shape, patch_shape, (2, 4, patch_shape[2] // 2), window)
    guide = np.rint(4 * draw_normal(grid.padded_shape))  # sums of integers do not depend on their order
    groups = torch_backend.match_blocks(torch_backend.from_numpy(guide), grid)
    assert_array_equal(torch_backend.to_numpy(groups), get_backend().match_blocks(guide, grid))


@pytest.mark.parametrize(("kind", "shape"), [("plane", (1, 4, 37, 75)), ("volume", (3, 6, 16, 11))])
def test_unet_matches_numba(torch_backend, kind, shape):
    maps, results = draw_normal(shape), []
    for backend in (get_backend(), torch_backend):
        inputs = backend.from_numpy(maps), backend.from_numpy(abs(maps[:, 0, ::2, ::2])), [0.2, 0.1, 0.3, 0]
        correction = unet.load_unet(kind, backend).predict_correction(*inputs, ExecutionContext(2))
        results.append(backend.to_numpy(correction))
    assert_allclose(*results, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "peak", "fields"),
    [
        ((1, 45, 50), 40, {"correlation": Correlation(0.5, 0.6, 0.2), "strength": 1.2}),
        ((1, 45, 50), 1e6, {}),
        ((1, 45, 50), 1, {"read_variance": 0.0}),
        ((2, 24, 30), 40, {"is_batch": True, "has_shot_noise": False}),
        ((3, 20, 22), 40, {"is_movie": True}),
        ((9, 20, 22), 40, {"read_variance": np.exp(draw_normal((1, 20, 22)))}),
    ],
)
def test_default_denoiser_agrees_with_numba(torch_backend, shape, peak, fields):
    tile, truth = simulate_tile(shape, peak, **fields)
    if not tile.is_batch:
        tile.counts[0, 7:9, 11] = np.nan
    assert measure_disagreement(AutoDenoiser(), tile, truth, torch_backend) < MAX_DISAGREEMENT


def test_bm3d_agrees_with_numba(torch_backend):
    assert measure_disagreement(Bm3dDenoiser(), *simulate_tile((1, 40, 44)), torch_backend) < MAX_DISAGREEMENT


@pytest.mark.parametrize(
    "method",
    [
        AutoDeconvolver(),
        RichardsonLucy(12, floor=0.0),
        RichardsonLucyTv(12, 0.02, floor=0.0),
        TotalVariation(20, 0.05, penalty=0.01, floor=0.0),
        Framelet(20, 0.05, penalty=0.01, floor=0.0),
    ],
    ids=lambda method: method.name,
)
@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ((1, 40, 50), {"saturation": 30.0, "read_variance": np.exp(draw_normal((1, 40, 50)))}),
        ((3, 20, 30), {"is_batch": True, "has_shot_noise": False}),
        ((9, 20, 30), {}),
    ],
)
def test_deconvolver_agrees_with_numba(torch_backend, method, shape, fields):
    tile, truth = simulate_tile(shape, **fields)
    psf = np.random.default_rng(1).random((3 if tile.is_volume else 1, 5, 4), np.float32)
    assert (
        measure_disagreement(replace(method, psf=psf / psf.sum()), tile, truth, torch_backend)
        < MAX_DISAGREEMENT
    )
