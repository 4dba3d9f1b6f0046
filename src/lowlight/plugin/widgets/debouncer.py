"""A superqt debouncer that reports whether a call is pending."""

from collections.abc import Callable

from qtpy.QtCore import QObject
from superqt.utils import QSignalDebouncer

# Long enough that a slider drag or a pan requests one preview, and that a new layer is painted first.
DEBOUNCE_MS = 60


class Debouncer(QSignalDebouncer):
    """Calls the last scheduled callback once no other has been scheduled for its delay."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent=parent)
        self._callback: Callable[[], None] | None = None
        self.triggered.connect(self._run_callback)

    @property
    def is_pending(self) -> bool:
        return self._callback is not None

    def schedule_call(self, callback: Callable[[], None], delay_ms: int = DEBOUNCE_MS) -> None:
        self._callback = callback
        self.setTimeout(delay_ms)
        self.throttle()

    def cancel(self) -> None:
        self._callback = None
        super().cancel()

    def _run_callback(self) -> None:
        callback, self._callback = self._callback, None
        if callback:
            callback()
