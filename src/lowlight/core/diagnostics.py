"""Warnings and log messages for the user."""

import logging
import warnings
from collections.abc import Iterable

logger = logging.getLogger("lowlight")
"""Receives an INFO record when a slow, unexpected step begins, such as compilation, and for each note."""


class LowlightWarning(UserWarning):
    """A property of the data that the user should know about; the result is still usable."""


def emit_warnings(messages: Iterable[str]) -> None:
    """Emit each message as a `LowlightWarning`, attributed to the caller of the calling public function."""
    for message in messages:
        warnings.warn(message, LowlightWarning, stacklevel=3)


def log_notes(notes: Iterable[str]) -> None:
    """Log what was recognised or corrected in an input. It needs no action, so it is not a warning."""
    for note in notes:
        logger.info(note)
