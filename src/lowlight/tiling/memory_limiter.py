"""Keeps concurrent tiles within the memory budget, and divides the CPUs among them."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lowlight.core.parallel import get_cpu_count

_reservations_changed = threading.Condition()
_reservations: list[float] = []
_thread_state = threading.local()


def _get_thread_limit() -> int:
    """Return the thread count of this dask worker, or else the CPU count."""
    if "distributed" in sys.modules:
        with suppress(ValueError):
            return int(sys.modules["distributed"].get_worker().state.nthreads)
    return get_cpu_count()


def has_reservation() -> bool:
    """Return whether this thread is computing a tile, as it is when that tile reads another lazy result."""
    return hasattr(_thread_state, "worker_count")


@contextmanager
def reserve_memory(byte_count: float, budget: float) -> Iterator[int]:
    """Wait until a tile of `byte_count` fits in `budget` bytes, and yield its number of worker threads.

    Reservations are global to the process, as memory is, whichever scheduler starts the tiles.
    """
    if has_reservation():  # waiting for memory that this thread holds would deadlock
        yield _thread_state.worker_count
        return
    with _reservations_changed:
        _reservations_changed.wait_for(lambda: not _reservations or sum(_reservations) + byte_count <= budget)
        _reservations.append(byte_count)
        _thread_state.worker_count = max(_get_thread_limit() // len(_reservations), 1)
    try:
        yield _thread_state.worker_count
    finally:
        del _thread_state.worker_count
        with _reservations_changed:
            _reservations.remove(byte_count)
            _reservations_changed.notify_all()
