"""The device of a restoration: its selection, its memory budgets, and recovery when its memory runs out."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import numpy as np

from lowlight.core.diagnostics import logger
from lowlight.core.progress import ExecutionContext, ProgressCallback
from lowlight.core.types import FloatArray, Window
from lowlight.restoration import Method, TileRequirements
from lowlight.tiling.device_check import check_device, detect_gpu_type, get_torch_backend, get_worker_id
from lowlight.tiling.layout import Layout

# "auto" keeps smaller jobs on the CPU, which finishes them in about the time that PyTorch takes to start.
_MIN_GPU_VOXEL_COUNT = 2**24
# PyTorch's temporaries and FFT plans take up to this multiple of what a method declares for the CPU.
_DEVICE_MEMORY_FACTOR = 2.5
# The fraction of the host's memory that tiles may take while they are read, transferred and converted.
_HOST_MEMORY_FRACTION = 0.3
# Larger tiles save little halo, and leave too few for reading and computing to overlap.
_MAX_TILE_BUDGET = 2**32
# A tile that does not fit is not split below this many pixels, or twice its halo: it runs on the CPU instead.
_MIN_SPLIT_LENGTH = 16

type WindowRestorer = Callable[[Sequence[Window], ProgressCallback, str], list[FloatArray]]
"""Restores image windows on a device; each result has the shape (outputs, depth, rows, columns)."""


@dataclass(frozen=True)
class DeviceSelection:
    """Where tiles run. Each process resolves it again, so a dask worker uses its own GPU, or its CPU."""

    device: str = "cpu"
    """The requested device, or "cpu" if the job gains nothing from another."""
    operation: str = "denoise"
    setting: str = "cpu"
    """The value of `device` that repeats the result."""
    memory: int | None = None
    """The budget of all concurrent tiles, in declared bytes; None if the planning process has no GPU."""
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def tile_budget(self) -> int | None:
        """The budget for the tile shape: a power of two, so that small changes in `memory` keep the grid."""
        return (
            None if self.memory is None else min(1 << int(math.log2(max(self.memory, 1))), _MAX_TILE_BUDGET)
        )

    def resolve_device(self) -> tuple[str, str]:
        """Return this process's device for `get_backend`, and what the user should be told about it."""
        device = detect_gpu_type() if self.device == "auto" else self.device
        # As plain PyTorch operations, the patch filters move too much memory to be expected to beat the CPU.
        requires_triton = self.device == "auto" and self.operation == "denoise"
        if device in (None, "cpu") or (self.device == "auto" and not _is_installed("torch")):
            return "cpu", ""
        if requires_triton and (device == "mps" or not _is_installed("triton")):
            return "cpu", ""
        assert device is not None
        status = check_device(device, self.operation)
        if status.device == "cpu" or (requires_triton and not status.has_triton):
            return "cpu", f"device {device!r} cannot be used, so the CPU is: {status.problem or 'no Triton'}"
        return status.device, status.problem and f"device {device!r} is slower: {status.problem}"

    def restore_windows(
        self, restore: WindowRestorer, windows: Sequence[Window], progress: ProgressCallback,
        layout: Layout, requirements: TileRequirements,
    ) -> list[FloatArray]:  # fmt: skip
        """Call `restore` with this process's device, on smaller parts if the device runs out of memory."""
        device, message = self.resolve_device()
        if message and get_worker_id():
            _log_once(message)
        if device == "cpu":
            return restore(windows, progress, device)
        backend = get_torch_backend(device)
        with suppress(MemoryError), backend.activate_device():
            return restore(windows, progress, device)
        backend.release_cached_memory()
        if len(windows) > 1:
            axis, halves = None, [windows[: len(windows) // 2], windows[len(windows) // 2 :]]
        elif split := _split_window(windows[0], layout, requirements):
            axis, halves = split[0], [[window] for window in split[1]]
        else:
            _log_once(
                f"device {device!r} has too little free memory for some tiles, so the CPU restores them"
            )
            return restore(windows, progress, "cpu")
        context = ExecutionContext(report_progress=progress)
        first, second = (
            self.restore_windows(
                restore,
                half,
                context.with_progress_range(n / 2, (n + 1) / 2).report_progress,
                layout,
                requirements,
            )
            for n, half in enumerate(halves)
        )
        return first + second if axis is None else [np.concatenate(first + second, 1 + axis)]


def select_device(
    device: str, operation: str, methods: Sequence[Method], voxel_count: int
) -> DeviceSelection:
    """Decide where a job runs. With "auto", PyTorch is imported only for a large job beside a GPU.

    Parameters
    ----------
    device : str
        The validated argument of `denoise` or `deconvolve`.
    operation : {"denoise", "deconvolve"}
    methods : sequence of Method
        The methods of the channels that are restored.
    voxel_count : int
        The size of the whole image.
    """
    is_automatic = device == "auto"
    if device == "cpu" or not methods or (is_automatic and voxel_count < _MIN_GPU_VOXEL_COUNT):
        return DeviceSelection()
    has_cluster = _has_cluster()
    if is_automatic and not has_cluster and not detect_gpu_type():
        return DeviceSelection()
    cpu_names = dict.fromkeys(method.to_dict()["name"] for method in methods if not method.supports_devices)
    messages = tuple(f"method {name} has no GPU implementation, so it runs on the CPU" for name in cpu_names)
    notes, warnings = (messages, ()) if is_automatic else ((), messages)
    if not any(method.supports_devices for method in methods):
        return DeviceSelection(warnings=warnings, notes=notes)
    resolved, message = DeviceSelection(device, operation).resolve_device()
    if resolved == "cpu" and has_cluster:  # its workers may have GPUs, and report for themselves
        return DeviceSelection(device, operation, device, None, warnings, notes)
    warnings += (message,) if message else ()
    if resolved == "cpu":
        if is_automatic and detect_gpu_type() == "cuda" and not _is_installed("torch"):
            notes += ("a GPU was found; install napari-lowlight[gpu] to use it",)
        return DeviceSelection(warnings=warnings, notes=notes)
    import psutil  # type: ignore[import-untyped]

    free_memory = get_torch_backend(resolved).get_free_memory()
    memory = min(free_memory / _DEVICE_MEMORY_FACTOR, _HOST_MEMORY_FRACTION * psutil.virtual_memory().total)
    setting = str(detect_gpu_type()) if is_automatic else device
    return DeviceSelection(
        device, operation, setting, int(memory), warnings, (*notes, f"running on {resolved}")
    )


@cache
def _is_installed(module_name: str) -> bool:
    return find_spec(module_name) is not None


@cache
def _log_once(message: str) -> None:
    logger.warning(message)


def _has_cluster() -> bool:
    if "distributed" in sys.modules:
        with suppress(ValueError):
            return sys.modules["distributed"].default_client() is not None
    return False


def _split_window(
    window: Window, layout: Layout, requirements: TileRequirements
) -> tuple[int, list[Window]] | None:
    """Halve an image window along the spatial axis that is longest relative to its halo, if one is long."""
    slices = layout.get_spatial_slices(window)
    ratios = [
        (part.stop - part.start) / max(2 * halo, 2 * step, _MIN_SPLIT_LENGTH)
        for part, halo, step in zip(slices, requirements.halo, requirements.alignment, strict=True)
    ]
    axis = int(np.argmax(ratios))
    if ratios[axis] <= 1:
        return None
    start, stop, step = slices[axis].start, slices[axis].stop, requirements.alignment[axis]
    middle = (start + stop + step) // 2 // step * step
    parts = [
        (*slices[:axis], part, *slices[axis + 1 :]) for part in (slice(start, middle), slice(middle, stop))
    ]
    return axis, [layout.replace_spatial_slices(window, part) for part in parts]
