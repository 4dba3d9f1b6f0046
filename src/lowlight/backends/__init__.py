"""Compute backends: the primitives that each method is written against, implemented once per device type."""

import re
from functools import cache
from typing import cast

from lowlight.backends.base import (
    Backend,
    ConvolutionOperator,
    LinearOperator,
    NetworkOperations,
    NetworkRuntime,
    NormalEquations,
    RichardsonLucyWorkspace,
)
from lowlight.backends.patch_grid import PatchGrid, SearchWindow, build_patch_grid
from lowlight.kernels.convolution_grid import select_grid_shape

__all__ = [
    "Backend",
    "ConvolutionOperator",
    "LinearOperator",
    "NetworkOperations",
    "NetworkRuntime",
    "NormalEquations",
    "PatchGrid",
    "RichardsonLucyWorkspace",
    "SearchWindow",
    "build_patch_grid",
    "get_backend",
    "select_grid_shape",
    "validate_device",
]

_DEVICE_PATTERN = re.compile(r"auto|cpu|mps|torch:cpu|cuda(:(0|[1-9][0-9]?))?")


def validate_device(device: object) -> str:
    """Return `device`, or raise ValueError unless it is "auto" or a name that `get_backend` accepts."""
    if not isinstance(device, str) or not _DEVICE_PATTERN.fullmatch(device):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps', not {device!r}")
    return device


def get_backend(device: str = "cpu") -> Backend:
    """Return the backend for `device`, importing its libraries on the first call.

    Parameters
    ----------
    device : str
        "cpu" is the Numba backend. "cuda", "cuda:N" and "mps" are the PyTorch backend, and "torch:cpu" runs
        that on the CPU, as a reference.

    Returns
    -------
    Backend
        The same object on every call with the same `device`.
    """
    return _create_backend(device)


@cache
def _create_backend(device: str) -> Backend:
    if validate_device(device) == "auto":
        raise ValueError("device must name one device, but is 'auto'")
    if device == "cpu":
        from lowlight.backends.numba_backend import NumbaBackend

        return NumbaBackend()
    from lowlight.backends.torch_backend import TorchBackend

    # The protocol's annotations are NumPy's: methods use only what the array API gives both types.
    return cast(Backend, TorchBackend(device, use_triton=device.startswith("cuda")))
