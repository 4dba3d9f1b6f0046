"""Progress reporting, and the resources with which a tile is computed."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

ProgressCallback = Callable[[float], None]
"""Called with the completed fraction of the work, from 0 to 1. It cancels the work by raising."""


def ignore_progress(fraction: float) -> None:
    """Discard a progress report."""


@dataclass(frozen=True)
class ExecutionContext:
    """How a method may run. Nothing in it changes the result beyond rounding."""

    worker_count: int = 1
    """The number of threads that the method may use."""
    report_progress: ProgressCallback = ignore_progress
    device: str = "cpu"
    """The device to which a method with `supports_devices` transfers its tile."""

    def with_progress_range(self, start: float, stop: float) -> ExecutionContext:
        """Return the context of a stage that covers the fractions `start` to `stop` of the work."""
        return replace(
            self, report_progress=lambda fraction: self.report_progress(start + (stop - start) * fraction)
        )


class ProgressAggregator:
    """Averages the progress of concurrent tasks. Once the callback raises, every report raises."""

    def __init__(self, task_count: int, callback: ProgressCallback):
        self._task_count, self._callback, self._completed = task_count, callback, 0.0
        self._lock = threading.Lock()
        self._exception: BaseException | None = None

    def create_task_callback(self) -> ProgressCallback:
        """Return the progress callback of one task."""
        task_fraction = 0.0

        def report_progress(fraction: float) -> None:
            nonlocal task_fraction
            with self._lock:
                if self._exception:
                    raise self._exception
                self._completed += max(fraction - task_fraction, 0)
                task_fraction = max(fraction, task_fraction)
                try:
                    self._callback(min(self._completed / self._task_count, 1))
                except BaseException as exception:
                    self._exception = exception
                    raise

        return report_progress
