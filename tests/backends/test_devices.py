"""The selection of a device, and what happens when it is missing, wrong or short of memory."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

import lowlight as ll
from lowlight.api.denoise import plan_denoise
from lowlight.tiling import device_check, devices

CAMERA, DEVICE = ll.NoiseModel(1, 0, 1), "torch:cpu"
PSF = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256
FIXED_METHOD = {"name": "richardson_lucy", "iterations": 5, "floor": 0.0}


@pytest.fixture(autouse=True)
def forget_device_checks():
    device_check._check_device.cache_clear()
    devices._log_once.cache_clear()


@pytest.fixture
def checked_backend(torch_backend, monkeypatch):
    """A backend that passes the agreement check without the time that it takes."""
    monkeypatch.setattr(device_check, "_find_disagreement", lambda device, operation: "")
    return torch_backend


def simulate_image(shape=(40, 48)):
    rng = np.random.default_rng(0)
    truth = 10 + 300 * ndimage.gaussian_filter(rng.standard_normal(shape), 2) ** 2
    return rng.poisson(truth) + rng.standard_normal(shape), truth


def deconvolve_image(image, **keywords):
    return ll.deconvolve(image, PSF, CAMERA, method=FIXED_METHOD, **keywords)


def test_auto_imports_no_pytorch_without_gpu_or_for_small_job():
    script = """
import sys
from lowlight.denoising.auto import AutoDenoiser
from lowlight.tiling import devices
for gpu_type, voxel_count in ((None, 10**9), ("cuda", 10**6)):
    devices.detect_gpu_type = lambda: gpu_type
    assert devices.select_device("auto", "denoise", [AutoDenoiser()], voxel_count).device == "cpu"
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "CUDA", None, 0])
def test_invalid_device_raises_value_error(device):
    with pytest.raises(ValueError, match=f"device must be .* not {device!r}"):
        ll.denoise(np.zeros((8, 8)), device=device)


def test_auto_takes_gpu_that_agrees_for_large_job(torch_backend, monkeypatch):
    monkeypatch.setattr(devices, "detect_gpu_type", lambda: DEVICE)
    monkeypatch.setattr(devices, "_MIN_GPU_VOXEL_COUNT", 1000)
    image, truth = simulate_image()
    result, expected = deconvolve_image(ll.Stack(image, "YX")), deconvolve_image(image, device="cpu")
    assert 0 < np.linalg.norm(result.data - expected) < 0.02 * np.linalg.norm(expected - truth)
    assert_array_equal(ll.deconvolve(image, PSF, **result.metadata["lowlight"]["settings"]), result.data)


def test_missing_gpu_gives_one_line_and_cpu_result(torch_backend):
    image = simulate_image()[0]
    with pytest.warns(ll.LowlightWarning, match="device 'cuda:99' cannot be used") as caught:
        result = ll.denoise(image, CAMERA, device="cuda:99")
    assert ["\n" in str(item.message) for item in caught if item.category is ll.LowlightWarning] == [False]
    assert_array_equal(result, ll.denoise(image, CAMERA, device="cpu"))


def test_device_that_computes_wrongly_is_refused(torch_backend, monkeypatch):
    shrink_patches = torch_backend.shrink_patches
    monkeypatch.setattr(torch_backend, "shrink_patches", lambda *a, **k: 1.01 * shrink_patches(*a, **k))
    plan = plan_denoise(simulate_image()[0], CAMERA, device=DEVICE)
    assert "differs from the CPU's" in plan.warnings[-1] and plan.settings["device"] == "cpu"


def test_failing_triton_kernels_are_replaced_by_plain_operations(torch_backend, monkeypatch):
    monkeypatch.setattr(torch_backend, "use_triton", True)
    monkeypatch.setitem(sys.modules, "lowlight.backends.triton_matching", None)
    monkeypatch.delattr("lowlight.backends.triton_matching", raising=False)
    plan = plan_denoise(simulate_image()[0], CAMERA, device=DEVICE)
    assert "its Triton kernels failed" in plan.warnings[-1] and plan.settings["device"] == DEVICE


def test_method_without_gpu_implementation_says_so():
    plan = plan_denoise(simulate_image()[0], CAMERA, method=lambda block: block, device="cuda")
    assert "has no GPU implementation" in plan.warnings[-1] and plan.settings["device"] == "cpu"


@pytest.mark.parametrize(
    ("shape", "max_size", "is_device_used"),
    [((96, 256), 22000, True), ((8, 24, 24), 2000, True), ((40, 48), 0, False)],
)
def test_out_of_memory_shrinks_work(checked_backend, monkeypatch, caplog, shape, max_size, is_device_used):
    create_convolution, accepted = checked_backend.create_convolution, []

    def create_limited_convolution(psf, image_shape, *arguments):
        accepted.append(np.prod(tuple(image_shape)) <= max_size)
        if not accepted[-1]:
            raise sys.modules["torch"].OutOfMemoryError("CUDA out of memory")
        return create_convolution(psf, image_shape, *arguments)

    monkeypatch.setattr(checked_backend, "create_convolution", create_limited_convolution)
    (image, truth), fractions = simulate_image(shape), []
    result = deconvolve_image(image, device=DEVICE, progress=fractions.append)
    expected = deconvolve_image(image, chunks=128)
    assert np.linalg.norm(result - expected) < 0.02 * np.linalg.norm(expected - truth)
    assert not accepted[0] and any(accepted) == is_device_used == (
        "too little free memory" not in caplog.text
    )
    assert fractions == sorted(fractions) and fractions[-1] == 1


def test_tiles_shrink_to_free_memory(checked_backend, monkeypatch):
    image, sizes = np.broadcast_to(np.float32(0), (4096, 4096)), []
    for free_memory in (2**33, 2**29):
        monkeypatch.setattr(checked_backend, "get_free_memory", lambda size=free_memory: size)
        with warnings.catch_warnings(action="ignore"):
            sizes.append(np.prod(plan_denoise(image, CAMERA, correct_defects=False, device=DEVICE).chunks))
    assert sizes[1] * 170 < 2**29 < sizes[0] * 170 * 2


def test_progress_callback_cancels_work_on_device(checked_backend):
    def cancel_midway(fraction):
        if 0 < fraction < 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ll.denoise(simulate_image()[0], CAMERA, device=DEVICE, progress=cancel_midway)


def test_dask_workers_take_different_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    indices = [
        device_check.select_gpu_index(name, 2) for name in ("first", "second", "third", "second", None)
    ]
    for name in ("first", "second", "third"):
        device_check._claim_worker_slot(name)[1].release()
    assert indices == [0, 1, 0, 1, 0]
