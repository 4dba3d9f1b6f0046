import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

from lowlight.backends import SearchWindow, build_patch_grid, get_backend
from lowlight.backends.numba_feature_maps import FeatureMap
from lowlight.backends.numba_network import NumbaNetworkOperations
from lowlight.kernels.convolution_layer import pack_parameters


def test_importing_backends_operators_and_networks_does_not_load_numba():
    script = """
import sys
from lowlight import backends
from lowlight.networks import noise_cnn, unet
from lowlight.operators import convolution, filters
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_unknown_device_raises_value_error():
    with pytest.raises(ValueError, match=r"device must be .*, not 'tpu'"):
        get_backend("tpu")


@pytest.mark.parametrize(
    ("size", "input_count", "output_count"), [(3, 21, 32), (3, 32, 16), (3, 5, 64), (2, 32, 64)]
)
def test_layer_matches_correlation_with_bias_and_relu(size, input_count, output_count):
    rng, border = np.random.default_rng(0), [(1, 1), (1, 1), (0, 0)]
    inputs = np.pad(rng.standard_normal((10, 22, input_count), np.float32), border)
    weights = rng.standard_normal((size, size, input_count, output_count))
    bias = rng.standard_normal(output_count)
    windows = sliding_window_view(inputs, (size, size), (0, 1))
    windows = windows if size == 3 else windows[1:-1:2, 1:-1:2]
    expected = np.maximum(np.einsum("yxcij,ijco->yxo", windows, weights) + bias, 0)
    operations = NumbaNetworkOperations({"layer": pack_parameters(weights, bias)}, worker_count=3)
    outputs = operations.apply_layer("layer", FeatureMap(inputs, width=22))
    assert_allclose(outputs.values[..., :output_count], np.pad(expected, border), atol=2e-4)


@pytest.mark.parametrize(
    ("patch_shape", "window", "shape"),
    [((1, 8, 8), SearchWindow(0, 3, 2), (1, 60, 90)), ((4, 4, 4), SearchWindow(3, 1, 1), (6, 60, 90))],
)
def test_block_matching_returns_nearest_patches_in_order(patch_shape, window, shape):
    grid = build_patch_grid(shape, patch_shape, (2, 4, patch_shape[2] // 2), window)
    guide = np.random.default_rng(0).standard_normal(grid.padded_shape, np.float32)
    patches, (_, y_radius, x_radius), y = sliding_window_view(guide, patch_shape), window.radius, grid.rows[3]
    groups = get_backend().match_blocks(guide, grid, worker_count=2)
    for x, group in zip(grid.columns[:8], groups[0, 3, :8], strict=True):
        distances = np.square(patches - patches[0, y, x]).sum((3, 4, 5))
        candidates = distances[:, y - y_radius : y + y_radius + 1, x - x_radius : x + x_radius]
        assert group[0] == y * guide.shape[2] + x
        assert len(set(group)) == 16
        expected = np.sort(candidates, axis=None)[:16]
        assert_allclose(distances[np.unravel_index(group, guide.shape)], expected, rtol=0.01)


def test_unpadded_guide_raises_value_error():
    grid = build_patch_grid((1, 20, 20), (1, 8, 8), (1, 4, 4), SearchWindow(0, 1, 1))
    with pytest.raises(ValueError, match="guide must have the padded shape"):
        get_backend().match_blocks(np.zeros(grid.image_shape, np.float32), grid)


@pytest.mark.parametrize("tv_weight", [0, 0.02])
@pytest.mark.parametrize(("shape", "psf_shape"), [((1, 20, 30), (1, 5, 5)), ((4, 20, 30), (3, 5, 4))])
def test_fused_richardson_lucy_matches_update_through_generic_operator(shape, psf_shape, tv_weight):
    rng, backend = np.random.default_rng(0), get_backend()
    psf = rng.random(psf_shape, np.float32)
    convolution = backend.create_convolution(psf / psf.sum(), shape)
    members = "input_shape output_shape observed_window margins worker_count apply_forward apply_adjoint"
    generic_operator = SimpleNamespace(**{name: getattr(convolution, name) for name in members.split()})
    excess = rng.poisson(20, shape).astype(np.float32)
    excess[0, 5, 7] = np.nan
    coverage = convolution.apply_adjoint(np.isfinite(excess))
    fused, generic = (
        backend.create_richardson_lucy_workspace(
            operator,
            np.full(operator.input_shape, 10, np.float32),
            excess=excess,
            pedestal=np.ones((1, *shape[1:]), np.float32),
            inverse_coverage=(coverage > 1e-2) / np.maximum(coverage, 1e-2),
            tv_weight=tv_weight,
            tv_couples_planes=shape[0] > 1,
        )
        for operator in (convolution, generic_operator)
    )
    for _ in range(4):
        assert_allclose(fused.run_update(0.3, 0.2), generic.run_update(0.3, 0.2), rtol=1e-4)
    assert_allclose(fused.image, generic.image, rtol=1e-4)
    assert fused.image[convolution.observed_window].mean() == pytest.approx(20, rel=0.1)
