"""Thread pools for serial kernels that release the GIL."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], worker_count: int) -> list[R]:
    """Return ``[function(item) for item in items]``, computed on up to `worker_count` threads.

    The first exception is re-raised, and cancels the items that have not started.
    """
    items = list(items)
    if worker_count < 2 or len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(worker_count, thread_name_prefix="lowlight") as pool:
        return list(pool.map(function, items))
