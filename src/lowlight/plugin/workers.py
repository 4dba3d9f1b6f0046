"""Run jobs on superqt workers, and deliver their results on the GUI thread."""

import atexit
import gc
import logging
import threading
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
from qtpy.QtCore import QObject, QThreadPool, QTimer
from superqt.utils import FunctionWorker

from lowlight.plugin.jobs import Job
lazy from lowlight.operators.filters import apply_gaussian_filter

# The interval between updates of the progress display: about one frame at 60 Hz.
_REFRESH_INTERVAL_MS = 15
# Above the number of runners in five open widgets, so that a long save never delays a preview or a plot.
_MAX_THREAD_COUNT = 64
# The stack size of Python's threads on macOS, where Qt's default of 512 kB is too small for LAPACK.
_STACK_BYTES = 16 * 2**20
_PRELOADED_MODULES = (
    "lowlight.denoising.auto",
    "lowlight.deconvolution.methods.auto",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
)

_running_workers: dict[int, FunctionWorker[object]] = {}


@cache
def get_thread_pool() -> QThreadPool:
    """Return the plugin's thread pool. Qt's global pool has one thread per core, shared with napari."""
    pool = QThreadPool()
    pool.setMaxThreadCount(_MAX_THREAD_COUNT)
    pool.setStackSize(_STACK_BYTES)
    atexit.register(pool.waitForDone)  # Jobs cancel themselves at shutdown, so the wait is short.
    return pool


def _run_job(function: Callable[[Job], object], job: Job) -> object:
    threading.current_thread().name = "lowlight-job"
    try:
        job.raise_if_cancelled()
        return function(job)
    finally:
        job.is_finished = True


class _JobWorker(FunctionWorker[object]):
    def __init__(self, function: Callable[[Job], object], job: Job) -> None:
        super().__init__(_run_job, function, job)

    def run(self) -> None:
        # The base method sets the process-wide warning filter "always" while it runs, and napari would then
        # show every library's DeprecationWarning as a notification.
        try:
            self.returned.emit(self.work())
        except Exception as error:
            self.errored.emit(error)
        self.signals.finished.emit()


def _start_worker(worker: FunctionWorker[object]) -> None:
    """Start `worker`, and keep its signals alive until the GUI thread has received them."""
    _running_workers[id(worker)] = worker
    worker.signals.finished.connect(partial(_running_workers.pop, id(worker)))
    get_thread_pool().start(worker)


class JobRunner(QObject):
    """Runs one job at a time. A new job cancels the current one, whose result is discarded.

    A job starts only after the previous worker has finished, so rapid changes do not oversubscribe the CPU.
    Deleting `parent` cancels the job, and Qt then disconnects the worker's signals from the runner.

    Parameters
    ----------
    parent : QObject
        The owner of the runner.
    on_error : callable
        Receives an exception raised by a job or by its `on_result` callback.
    on_update : callable
        Called when a job starts or ends, and periodically while it runs.
    """

    def __init__(
        self,
        parent: QObject,
        on_error: Callable[[Exception], None],
        on_update: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(parent)
        self.job: Job | None = None
        """The job whose result is awaited."""
        self._on_error, self._on_update = on_error, on_update
        self._on_result: Callable[[Any], None] | None = None
        self._queued_function: Callable[[Job], object] | None = None
        self._running_jobs: list[Job] = []
        self._refresh_timer = QTimer(self)
        self._refresh_timer.setInterval(_REFRESH_INTERVAL_MS)
        self._refresh_timer.timeout.connect(self._notify_update)
        # The slot must not reference `self`, or the parent could never be garbage-collected.
        parent.destroyed.connect(partial(_cancel_jobs, self._running_jobs))

    def start_job[T](self, function: Callable[[Job], T], on_result: Callable[[T], None]) -> None:
        """Call ``function(job)`` on a worker thread, then `on_result` on the GUI thread."""
        self._discard_job()
        self.job, self._queued_function, self._on_result = Job(), function, on_result
        self._start_queued_job()
        self._refresh_timer.start()
        self._on_update()

    def cancel_job(self) -> None:
        if self.job:
            self._discard_job()
            self._on_update()

    def _discard_job(self) -> None:
        if self.job:
            self.job.request_cancellation()
            if self._queued_function:
                self.job.is_finished = True
        self.job = self._queued_function = self._on_result = None
        self._refresh_timer.stop()

    def _start_queued_job(self) -> None:
        if self._running_jobs or not (self.job and self._queued_function):
            return
        worker = _JobWorker(self._queued_function, self.job)
        worker.returned.connect(self._handle_result)
        worker.errored.connect(self._handle_error)
        self._queued_function = None
        self._running_jobs.append(self.job)
        _start_worker(worker)

    def _handle_result(self, result: object) -> None:
        self._finish_job(self._on_result, result)

    def _handle_error(self, error: Exception) -> None:
        self._finish_job(self._on_error, error)

    def _finish_job[T](self, callback: Callable[[T], None] | None, outcome: T) -> None:
        """Deliver the outcome of the worker that ended, unless its job was cancelled or replaced."""
        if self._running_jobs.pop() is not self.job or callback is None:
            self._start_queued_job()
            return
        self.job = self._on_result = None
        self._refresh_timer.stop()
        try:
            callback(outcome)
        except Exception as error:
            self._on_error(error)
        self._on_update()

    def _notify_update(self) -> None:
        self._on_update()


def _cancel_jobs(jobs: list[Job], *_: object) -> None:
    for job in jobs:
        job.request_cancellation()


@cache
def start_preloading() -> None:
    """Import the modules that a run needs in the background, once per process.

    This shortens the first run by a second, and moves out of it the garbage collection that the newly
    allocated objects trigger.
    """
    worker = _JobWorker(_preload_modules, Job())
    worker.errored.connect(partial(logging.getLogger(__name__).debug, "Preloading failed: %r"))
    _start_worker(worker)


def _preload_modules(job: Job) -> None:
    for module_name in _PRELOADED_MODULES:
        job.raise_if_cancelled()
        import_module(module_name)
    # Numba imports most of its modules when the first kernel is called.
    apply_gaussian_filter(np.zeros((1, 8, 8), np.float32), 1)
    gc.collect()
