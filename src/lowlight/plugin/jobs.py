"""Cancellation and progress of background work. This module does not import Qt."""

import logging
import threading
import time

from lowlight.core.diagnostics import logger


class JobCancelledError(Exception):
    """Raised from a progress callback to abort cancelled work."""


class _LastMessageHandler(logging.Handler):
    """Stores the last INFO message of the ``lowlight`` logger, which reports the start of compilation."""

    message = ""
    timestamp = -1.0

    def emit(self, record: logging.LogRecord) -> None:
        self.message, self.timestamp = record.getMessage(), time.monotonic()


compilation_log = _LastMessageHandler(logging.INFO)
logger.addHandler(compilation_log)
if not logger.isEnabledFor(logging.INFO):
    logger.setLevel(logging.INFO)


def raise_if_exiting() -> None:
    """Raise `JobCancelledError` during interpreter shutdown, which would otherwise wait for the work."""
    if not threading.main_thread().is_alive():
        raise JobCancelledError


class Job:
    """The state that a function on a worker thread shares with the GUI thread."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self.is_finished = False
        self.progress_fraction: float | None = None
        """The completed fraction of the current stage, or None while it is indeterminate."""
        self._stage = ""
        self._last_report_time = time.monotonic()

    @property
    def stage(self) -> str:
        """The status text of the current stage, or the compilation message if that is more recent."""
        return compilation_log.message if compilation_log.timestamp > self._last_report_time else self._stage

    def request_cancellation(self) -> None:
        self.is_cancelled = True

    def raise_if_cancelled(self, fraction: float = 0) -> None:
        """A `ProgressCallback` that checks for cancellation and ignores `fraction`."""
        raise_if_exiting()
        if self.is_cancelled:
            raise JobCancelledError

    def begin_stage(self, stage: str) -> None:
        """Start a stage with indeterminate progress and the status text `stage`."""
        self.raise_if_cancelled()
        self._stage, self.progress_fraction, self._last_report_time = stage, None, time.monotonic()

    def report_progress(self, fraction: float) -> None:
        """A `ProgressCallback` that checks for cancellation and stores `fraction`."""
        self.raise_if_cancelled()
        self.progress_fraction, self._last_report_time = fraction, time.monotonic()
