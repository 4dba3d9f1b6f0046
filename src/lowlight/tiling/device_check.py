"""Finding a GPU, and checking once per process that it computes what the CPU does."""

import getpass
import os
import platform
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from lowlight.backends import get_backend
from lowlight.core.progress import ExecutionContext
from lowlight.core.registry import DECONVOLVERS, DENOISERS
from lowlight.restoration import Method, Tile, resolve_method

if TYPE_CHECKING:
    from lowlight.backends.torch_backend import TorchBackend

MAX_DISAGREEMENT = 0.02
"""The largest RMS difference from the CPU's result, as a fraction of that result's own error."""
# NVIDIA's driver on Linux, under WSL and on Windows, and AMD's, which PyTorch also presents as "cuda".
_DRIVER_PATHS = (
    "/dev/nvidiactl",
    "/usr/lib/wsl/lib/libcuda.so.1",
    os.path.expandvars(r"%SystemRoot%\System32\nvcuda.dll"),
    "/dev/kfd",
)
_check_lock = threading.Lock()


class DeviceStatus(NamedTuple):
    """The outcome of `check_device`."""

    device: str
    """The name for `get_backend`; "cpu" if the GPU cannot be used."""
    problem: str = ""
    """One line on why the GPU, or its Triton kernels, cannot be used."""
    has_triton: bool = False


def get_torch_backend(device: str) -> TorchBackend:
    """Return the backend of a `device` other than "cpu"."""
    return cast("TorchBackend", get_backend(device))


@cache
def detect_gpu_type() -> str | None:
    """Return "cuda" or "mps" if this machine has such a driver, without importing PyTorch."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return "mps"
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return "cuda" if not is_hidden and any(Path(path).exists() for path in _DRIVER_PATHS) else None


def get_worker_id() -> str | None:
    """Return the identifier of the dask worker that runs this thread, if one does."""
    if "distributed" in sys.modules:
        with suppress(ValueError):
            return str(sys.modules["distributed"].get_worker().id)
    return None


@cache
def _claim_worker_slot(worker_id: str) -> tuple[int, object]:
    """Return the lowest index that no other live worker on this host holds, and the lock that holds it."""
    import locket

    for index in count():
        lock = locket.lock_file(
            Path(tempfile.gettempdir(), f"lowlight-{getpass.getuser()}-gpu{index}.lock"), timeout=0
        )
        with suppress(locket.LockError):
            lock.acquire()
            return index, lock
    raise AssertionError


def select_gpu_index(worker_id: str | None, gpu_count: int) -> int:
    """Return the GPU of a dask worker, so that the workers on a host share its GPUs evenly."""
    # dask-cuda already lists each worker's own GPU first.
    if worker_id is None or gpu_count < 2 or "dask_cuda" in sys.modules:
        return 0
    return _claim_worker_slot(worker_id)[0] % gpu_count


def check_device(device: str, operation: str) -> DeviceStatus:
    """Return whether `device` can run an `operation`, "denoise" or "deconvolve". This imports PyTorch."""
    with _check_lock:
        return _check_device(device, operation, get_worker_id())


@cache
def _check_device(device: str, operation: str, worker_id: str | None) -> DeviceStatus:
    try:
        if device == "cuda":
            import torch

            torch.cuda.init()  # type: ignore[no-untyped-call]
            device = f"cuda:{select_gpu_index(worker_id, torch.cuda.device_count())}"
        backend = get_torch_backend(device)
        backend.array_namespace.ones(1, device=device.removeprefix("torch:")).item()
    except ImportError as error:
        return DeviceStatus("cpu", f"{_describe_error(error)}; install napari-lowlight[gpu]")
    except Exception as error:  # a broken driver raises RuntimeError, OSError or AssertionError
        return DeviceStatus("cpu", _describe_error(error))
    problem = _find_disagreement(device, operation)
    if problem and backend.use_triton:  # Triton needs a C compiler, and supports fewer GPUs than PyTorch
        backend.use_triton, triton_problem = False, problem
        if not (problem := _find_disagreement(device, operation)):
            return DeviceStatus(device, f"its Triton kernels failed ({triton_problem})")
    return DeviceStatus("cpu", problem) if problem else DeviceStatus(device, "", backend.use_triton)


def _describe_error(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")


def _iterate_test_cases(operation: str) -> Iterator[tuple[Method, Tile, np.ndarray]]:
    """Yield a method, a small tile and its expected counts, for a plane and for a volume."""
    for shape in ((1, 48, 48), (8, 24, 24)):
        z, y, x = np.indices(shape)
        truth = 5 + 30 * (np.sin(x / 3 + z / 4) * np.cos(y / 4) > 0.2)
        tile = Tile(np.random.default_rng(0).poisson(truth).astype(np.float32))
        if operation == "denoise":
            yield resolve_method("auto", DENOISERS), tile, truth
            continue
        psf = np.einsum("i,j,k->ijk", [1, 4, 1] if tile.is_volume else [6], [1, 4, 1], [1, 4, 1]) / 216
        for settings in ({"name": "richardson_lucy", "iterations": 4}, {"name": "auto"}):
            method = resolve_method(settings | {"psf": psf.astype(np.float32)}, DECONVOLVERS)
            yield method.tune_parameters([tile], ExecutionContext()), tile, truth


def _find_disagreement(device: str, operation: str) -> str:
    """Return how `device` fails on the test cases, or "" if it agrees with the CPU."""
    for method, tile, truth in _iterate_test_cases(operation):
        expected = method.restore_tile(tile, ExecutionContext())
        try:
            with get_torch_backend(device).activate_device():
                result = method.restore_tile(tile, ExecutionContext(device=device))
        except Exception as error:  # the errors of compilers and drivers have no common base class
            return _describe_error(error)
        disagreement = np.linalg.norm(result - expected) / np.linalg.norm(expected - truth)
        if not disagreement <= MAX_DISAGREEMENT:
            return f"its result on a test tile differs from the CPU's by {disagreement:.0%} of the error"
    return ""
