"""The Triton kernels agree with the plain PyTorch operations: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lowlight.backends import SearchWindow, build_patch_grid
from lowlight.denoising.patch_filter import compute_dct_covariances
from lowlight.noise.model import Correlation
from lowlight.tiling.device_check import detect_gpu_type

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")

DEVICE = "cuda" if detect_gpu_type() == "cuda" else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def backends():
    """The backend with plain operations, and with Triton kernels."""
    from lowlight.backends.torch_backend import TorchBackend

    return TorchBackend(DEVICE), TorchBackend(DEVICE, use_triton=True)


def draw_normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("patch_shape", "window", "shape"),
    [((1, 8, 8), SearchWindow(0, 3, 2), (1, 1, 5)), ((2, 4, 4), SearchWindow(3, 1, 1), (3, 1, 3))],
)
def test_block_matching_selects_same_groups(backends, monkeypatch, patch_shape, window, shape):
    monkeypatch.setattr("lowlight.backends.triton_matching._RUN_LENGTH", 2)
    grid = build_patch_grid(shape, patch_shape, (1, patch_shape[1], patch_shape[2] // 2), window)
    guide = np.rint(4 * draw_normal(grid.padded_shape))  # sums of integers do not depend on their order
    # In a flat region the ranking is by displacement alone.
    y, x, (_, height, width) = grid.rows[0], grid.columns[0], patch_shape
    flat_guide = guide.copy()
    flat_guide[:, y - 4 : y + height + 4, x - 8 : x + width + 8] = 0
    for values in (guide, flat_guide):
        assert_array_equal(*(b.to_numpy(b.match_blocks(b.from_numpy(values), grid)) for b in backends))


@pytest.mark.parametrize("has_pilot", [False, True])
@pytest.mark.parametrize(
    ("patch_shape", "window"),
    [
        ((1, 8, 8), SearchWindow(0, 1, 1)),
        ((2, 4, 4), SearchWindow(1, 1, 1)),
        ((1, 16, 16), None),
        ((4, 8, 8), None),
    ],
)
def test_patch_shrinkage_gives_same_image(backends, patch_shape, window, has_pilot):
    step = (1, patch_shape[1], patch_shape[2] // 2)
    grid = build_patch_grid((patch_shape[0], 3, 5), patch_shape, step, window)
    noisy, pilot, variance = (backends[0].from_numpy(draw_normal(grid.padded_shape, n)) for n in range(3))
    keywords = {
        "covariance": compute_dct_covariances(Correlation(0.5, 0.6, 0.2), patch_shape, bool(window)),
        "groups": backends[0].match_blocks(noisy, grid) if window else None,
        "kaiser_beta": 1.5,
    } | ({"pilot": pilot, "variance": variance.exp()} if has_pilot else {})
    assert_allclose(*(b.to_numpy(b.shrink_patches(noisy, grid, **keywords)) for b in backends), atol=1e-4)


@pytest.mark.parametrize(("tv_weight", "pedestal_depth"), [(0, 1), (0.02, 4)])
def test_richardson_lucy_gives_same_estimate_and_norms(backends, tv_weight, pedestal_depth):
    psf, excess, results = abs(draw_normal((3, 5, 4))) / 48, 20 + 5 * draw_normal((4, 20, 25), 1), []
    excess[1, 5, 7] = np.nan
    for backend in backends:
        operator = backend.create_convolution(psf, excess.shape)
        coverage = operator.apply_adjoint(backend.from_numpy(np.isfinite(excess)))
        workspace = backend.create_richardson_lucy_workspace(
            operator, 10 + 0 * coverage, excess=backend.from_numpy(excess),
            pedestal=backend.from_numpy(1 + abs(draw_normal((pedestal_depth, 20, 25), 2))),
            inverse_coverage=(coverage > 0.05) / coverage.clamp_min(0.05),
            tv_weight=tv_weight, tv_couples_planes=True,
        )  # fmt: skip
        norms = [workspace.run_update(0.3, 0.2) for _ in range(3)]
        results.append(np.append(backend.to_numpy(workspace.image), norms))
    assert_allclose(*results, rtol=1e-3)


def test_backend_loads_after_llvm_of_opengl_driver():
    library = next(Path("/usr/lib").glob("*/libLLVM*.so.*"), None) or pytest.skip("LLVM is not installed")
    script = (
        "import ctypes, os, sys; ctypes.CDLL(sys.argv[1], os.RTLD_GLOBAL)\n"
        "from lowlight.backends.torch_backend import TorchBackend\n"
        "TorchBackend('cpu', use_triton=True)\n"
        "import triton"
    )
    assert subprocess.run([sys.executable, "-c", script, library]).returncode == 0
