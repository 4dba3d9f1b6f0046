"""The PyTorch backend, for CUDA and MPS. On the CPU it is the reference for the Numba kernels."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import array_api_compat.torch
import numpy as np
import torch
from torch import Tensor

from lowlight.backends import torch_filters, torch_patches, torch_split_bregman
from lowlight.backends.patch_grid import PatchGrid
from lowlight.backends.torch_convolution import TensorOperator, TorchConvolution, TorchRichardsonLucyWorkspace
from lowlight.backends.torch_layers import TorchLayerOperations
from lowlight.backends.torch_network import TorchNetworkRuntime
from lowlight.core.types import Array, Float32Array, FloatArray, Shape3D

# From this size, arrays pass through pinned memory on a separate stream, while the GPU computes other tiles.
_MIN_OVERLAPPED_BYTES = 2**20
# MPS and the CUDA libraries report exhausted memory as a RuntimeError; cuFFT calls it an internal error.
_OUT_OF_MEMORY_PATTERN = re.compile("out of memory|ALLOC_FAILED|CUFFT_INTERNAL_ERROR|can't allocate memory")


def _import_triton() -> None:
    """Import Triton bound to its own LLVM. It would otherwise bind to that of Mesa's OpenGL, and crash."""
    if sys.platform == "linux" and "triton" not in sys.modules:
        flags = sys.getdlopenflags()
        sys.setdlopenflags(flags | os.RTLD_DEEPBIND)
        try:
            import_module("triton")
        finally:
            sys.setdlopenflags(flags)


class TorchBackend:
    """Implements `Backend`, which documents each method, on tensors.

    Padding, filters, convolutions and Richardson-Lucy accept leading batch axes, and can be captured in a
    CUDA graph after one call with the same shapes.

    Parameters
    ----------
    device : str
        A PyTorch device, or "torch:cpu".
    use_triton : bool
        Whether to run the patch filters and Richardson-Lucy as Triton kernels, if Triton is installed.
    """

    array_namespace: ModuleType = array_api_compat.torch

    pad_symmetric = staticmethod(torch_filters.pad_symmetric)
    apply_separable_filter = staticmethod(torch_filters.apply_separable_filter)
    update_poisson_variables = staticmethod(torch_split_bregman.update_poisson_variables)
    update_non_negative_variables = staticmethod(torch_split_bregman.update_non_negative_variables)
    update_gradient_variables = staticmethod(torch_split_bregman.update_gradient_variables)
    update_framelet_variables = staticmethod(torch_split_bregman.update_framelet_variables)

    def __init__(self, device: str, use_triton: bool = False):
        self.device, self._device = device, torch.device(device.removeprefix("torch:"))
        self.use_triton = use_triton and find_spec("triton") is not None
        if self.use_triton:
            _import_triton()

    @cached_property
    def _transfer_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def from_numpy(self, array: Array) -> Tensor:
        dtype = np.dtype(np.float32) if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
        tensor = torch.from_numpy(np.require(array, dtype, ["C", "W"]))
        if self._device.type != "cuda" or tensor.nbytes < _MIN_OVERLAPPED_BYTES:
            return tensor.to(self._device)
        # NumPy copies on this thread; PyTorch would start a thread pool for each tile.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        pinned.numpy()[...] = array
        with torch.cuda.stream(self._transfer_stream):
            result = pinned.to(self._device)
        result.record_stream(torch.cuda.current_stream(self._device))
        return result

    def to_numpy(self, array: Tensor) -> Array:
        if self._device.type != "cuda" or array.nbytes < _MIN_OVERLAPPED_BYTES:
            return array.cpu().numpy()
        array, pinned = array.contiguous(), torch.empty(array.shape, dtype=array.dtype, pin_memory=True)
        self._transfer_stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._transfer_stream):
            return pinned.copy_(array).numpy()

    def get_free_memory(self) -> int:
        """Return the bytes that this process can still allocate on the device, or reuse from its cache."""
        if self._device.type == "cuda":
            cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
            return torch.cuda.mem_get_info(self._device)[0] + cached
        if self._device.type == "mps":
            return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**32

    def release_cached_memory(self) -> None:
        """Return the memory that PyTorch has cached to the driver, whose libraries allocate separately."""
        if self._device.type in ("cuda", "mps"):
            getattr(torch, self._device.type).empty_cache()

    @contextmanager
    def activate_device(self) -> Iterator[None]:
        """Make this the thread's device, as Triton requires, and raise MemoryError if its memory runs out."""
        try:
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
                yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY_PATTERN.search(str(error)):
                raise MemoryError(f"device {self.device} is out of memory") from error
            raise

    def create_convolution(
        self, psf: Float32Array | Tensor, image_shape: tuple[int, ...], worker_count: int = 1,
        grid_shape: Shape3D | None = None,
    ) -> TorchConvolution:  # fmt: skip
        return TorchConvolution(
            psf if isinstance(psf, Tensor) else self.from_numpy(psf), image_shape, grid_shape
        )

    def create_normal_equations(
        self, psf: Float32Array, gram_kernel: Float32Array, grid_shape: Shape3D, worker_count: int = 1
    ) -> torch_split_bregman.TorchNormalEquations:
        return torch_split_bregman.TorchNormalEquations(
            self.from_numpy(psf), self.from_numpy(gram_kernel), grid_shape
        )

    def create_richardson_lucy_workspace(
        self, operator: TensorOperator, image: Tensor, *, excess: Tensor, pedestal: Tensor,
        inverse_coverage: Tensor, tv_weight: float = 0.0, tv_couples_planes: bool = False,
    ) -> TorchRichardsonLucyWorkspace:  # fmt: skip
        workspace_class: Callable[..., TorchRichardsonLucyWorkspace] = TorchRichardsonLucyWorkspace
        if self.use_triton and isinstance(operator, TorchConvolution) and image.ndim == 3:
            from lowlight.backends.triton_richardson_lucy import TritonRichardsonLucyWorkspace

            workspace_class = TritonRichardsonLucyWorkspace
        return workspace_class(
            operator, image, excess=excess, pedestal=pedestal, inverse_coverage=inverse_coverage,
            tv_weight=tv_weight, tv_couples_planes=tv_couples_planes,
        )  # fmt: skip

    def match_blocks(self, guide: Tensor, grid: PatchGrid, worker_count: int = 1) -> Tensor:
        grid.validate_arrays(guide=guide)
        if not self.use_triton:
            return torch_patches.match_blocks(guide, grid)
        from lowlight.backends import triton_matching

        return triton_matching.match_blocks(guide, grid)

    def shrink_patches(
        self, noisy: Tensor, grid: PatchGrid, *, covariance: Float32Array, pilot: Tensor | None = None,
        variance: Tensor | None = None, groups: Tensor | None = None, kaiser_beta: float = 0.0,
        worker_count: int = 1,
    ) -> Tensor:  # fmt: skip
        grid.validate_arrays(noisy=noisy, pilot=pilot, variance=variance)
        accumulate = torch_patches.accumulate_shrunk_patches
        if self.use_triton:
            from lowlight.backends import triton_shrinkage

            accumulate = triton_shrinkage.accumulate_shrunk_patches
        return torch_patches.shrink_patches(
            accumulate, noisy, grid, covariance, pilot, variance, groups, kaiser_beta
        )

    def create_layer_operations(self, worker_count: int = 1) -> TorchLayerOperations:
        return TorchLayerOperations(self._device)

    def load_network(self, layers: Mapping[str, tuple[FloatArray, FloatArray]]) -> TorchNetworkRuntime:
        return TorchNetworkRuntime(layers, self._device)
