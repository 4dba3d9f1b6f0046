"""Command output and exit status. Results go to stdout; progress, warnings and errors go to stderr."""

import json
import logging
import os
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, TextIO

import typer

from lowlight.core.diagnostics import LowlightWarning, logger
from lowlight.core.progress import ProgressCallback, ignore_progress
from lowlight.core.provenance import encode_json
from lowlight.version import __version__

EXIT_FAILURE = 1
EXIT_USAGE = 2
JSON_FORMAT = 1
# The time between progress lines when stderr is not a terminal, as in the log of a cluster job.
LOG_INTERVAL_SECONDS = 30.0
_LABEL_WIDTH = 10
# A keyword argument that a message of the library recommends.
_KEYWORD_ADVICE = re.compile(r"\b(refine_psf|mosaic|correct_defects|fill_missing)=(True|False)\b")


def translate_keywords(message: str) -> str:
    """Replace advice such as ``mosaic=False`` in `message` by the equivalent option."""
    return _KEYWORD_ADVICE.sub(
        lambda match: f"--{match[1].replace('_', '-')} {'on' if match[2] == 'True' else 'off'}", message
    )


def print_escaped(text: str, stream: TextIO) -> None:
    """Print `text` with control characters escaped, so that file names and headers cannot inject them."""
    lines = (
        "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
        for line in text.split("\n")
    )
    try:
        print("\n".join(lines), file=stream, flush=True)
    except BrokenPipeError:  # the reader closed the pipe, as `head` does; the command continues
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _format_error(error: BaseException) -> str:
    """Return `error` and its notes as one line."""
    return translate_keywords(". ".join([_describe_error(error), *getattr(error, "__notes__", ())]))


def _describe_error(error: BaseException) -> str:
    """Return the message for `error`, and print its traceback if its type is unexpected."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, MemoryError):
        return "out of memory; pass a smaller --memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, ValueError | OSError | ImportError):
        return " ".join(str(error).split()) + (" (--overwrite)" if isinstance(error, FileExistsError) else "")
    traceback.print_exception(error)
    return f"{type(error).__name__}, which is a bug in Lowlight; please report it with the traceback above"


@dataclass
class InputResult:
    """The result of a command for one input: an element of "results" in the JSON output."""

    source: str
    status: Literal["done", "failed", "skipped", "interrupted"] = "interrupted"
    warnings: list[str] = field(default_factory=list)
    details: dict[str, object] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    images: list[dict[str, object]] = field(default_factory=list)
    """The details of each image of a multi-image input. Those of the first are also at the top level."""

    def to_dict(self) -> dict[str, object]:
        entry = {"input": self.source, "status": self.status, "warnings": self.warnings}
        details = (self.images[0] | {"images": self.images} if self.images else {}) | self.details
        return entry | details | ({"outputs": self.outputs} if self.outputs else {})


@dataclass
class Console:
    """Collects one result per input, and prints the results incrementally as text or at the end as JSON."""

    json: Annotated[bool, typer.Option("--json", help="Print only the results, as JSON.")] = False
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")] = False

    def __post_init__(self) -> None:
        self._results: list[InputResult] = []
        self._current_result = InputResult("")  # receives the warnings that precede the first input
        self._warning_prefix = ""
        self._image_index: int | None = None
        self._image_prefix = ""
        self._received_signal = 0

    def run_command(self, command_name: str, command: Callable[[], None]) -> int:
        """Call `command`, print its error and summary, and return the exit status."""
        error_message, exit_status = None, 0
        try:
            with self._redirect_diagnostics(), self._handle_signals():
                command()
        except KeyboardInterrupt as error:
            error_message, exit_status = _format_error(error), 128 + (self._received_signal or signal.SIGINT)
        except Exception as error:
            error_message, exit_status = _format_error(error), EXIT_FAILURE
        if error_message:
            print_escaped(f"error: {error_message}", sys.stderr)
        status_counts = Counter(result.status for result in self._results)
        if len(self._results) > 1:
            self.print_line(", ".join(f"{count} {status}" for status, count in status_counts.items()))
        if self.json:
            self._print_json(command_name, error_message)
        return exit_status or (EXIT_FAILURE if status_counts["failed"] else 0)

    @contextmanager
    def track_input(self, source: str, batch_position: str = "") -> Iterator[None]:
        """Start the result for `source`. An exception in the block is reported and suppressed."""
        result = self._current_result = InputResult(source)
        self._results.append(result)
        self.select_image(None)
        self._warning_prefix = f"{source}: " if batch_position and (self.quiet or self.json) else ""
        self.print_line(f"{batch_position} {source}".lstrip())
        try:
            yield
            if result.status != "skipped":
                result.status = "done"
        except Exception as error:
            self._raise_if_interrupted()
            message = _format_error(error)
            result.status, result.details["error"] = "failed", message
            prefix = f"{source}: " if batch_position and source not in message else ""
            print_escaped(f"error: {prefix}{message}", sys.stderr)
        self._raise_if_interrupted()

    def update_result(self, **details: object) -> None:
        """Add `details` to the JSON object of the current input, or of its selected image."""
        result = self._current_result
        (result.details if self._image_index is None else result.images[self._image_index]).update(details)

    def select_image(self, index: int | None, label: str = "") -> None:
        """Attribute later details, warnings and outputs to an image of the input; if None, to the input."""
        self._image_index, self._image_prefix = index, f"{label}: " if label else ""
        if index == len(self._current_result.images):
            self._current_result.images.append({})

    def skip_input(self, reason: str) -> None:
        self._current_result.status = "skipped"
        self.update_result(reason=reason)
        self.print_field("skipped", reason)

    def report_output(self, kind: str, path: Path) -> None:
        """Print that `path` was written, and list it in "outputs" under the key `kind`."""
        key = kind if self._image_index is None else f"{kind}.image{self._image_index}"
        self._current_result.outputs[key] = str(path)
        self.print_field("wrote", path)

    def print_line(self, text: str) -> None:
        if not (self.json or self.quiet):
            print_escaped(text, sys.stdout)

    def print_field(self, label: str, value: object) -> None:
        """Print `label` and `value` in two columns; `value` may have several lines."""
        for index, line in enumerate(str(value).split("\n")):
            self.print_line(f"  {'' if index else label:{_LABEL_WIDTH}}{line}")

    def print_warnings(self, *messages: str) -> None:
        """Print and store each of `messages`, once per input."""
        for message in (self._image_prefix + translate_keywords(text) for text in messages):
            if message not in self._current_result.warnings:
                self._current_result.warnings.append(message)
                print_escaped(f"  {'note':{_LABEL_WIDTH}}{self._warning_prefix}{message}", sys.stderr)

    @contextmanager
    def track_progress(self, label: str) -> Iterator[ProgressCallback]:
        """Yield a callback that shows the completed fraction and the remaining time.

        After a termination signal, the callback raises KeyboardInterrupt in any thread that calls it.
        """
        with ExitStack() as exit_stack:
            update_display: ProgressCallback
            if self.quiet:
                update_display = ignore_progress
            elif sys.stderr.isatty():
                update_display = exit_stack.enter_context(_show_progress_bar(label))
            else:
                update_display = _create_progress_logger(label)

            def report_progress(fraction: float) -> None:
                self._raise_if_interrupted()
                update_display(fraction)

            yield report_progress

    def _print_json(self, command_name: str, error_message: str | None) -> None:
        document = {
            "format": JSON_FORMAT,
            "version": __version__,
            "command": command_name,
            "error": error_message,
            "results": self._results,
        }
        # NaN and infinity are not valid JSON: decoding replaces them with null.
        valid_document = json.loads(encode_json(document), parse_constant=lambda _: None)
        print_escaped(json.dumps(valid_document, indent=2), sys.stdout)

    def _raise_if_interrupted(self) -> None:
        if self._received_signal:
            raise KeyboardInterrupt

    @contextmanager
    def _redirect_diagnostics(self) -> Iterator[None]:
        """Print Lowlight's warnings and log records through this console, and ignore other warnings."""

        def print_log_record(record: logging.LogRecord) -> bool:
            if not self.quiet:
                print_escaped(record.getMessage(), sys.stderr)
            return False

        with warnings.catch_warnings(action="ignore"), ExitStack() as exit_stack:
            warnings.simplefilter("always", LowlightWarning)
            warnings.showwarning = lambda message, *_, **__: self.print_warnings(str(message))
            exit_stack.callback(logger.setLevel, logger.level)
            exit_stack.callback(logger.removeFilter, print_log_record)
            logger.setLevel(logging.INFO)
            logger.addFilter(print_log_record)
            yield

    @contextmanager
    def _handle_signals(self) -> Iterator[None]:
        """Convert termination signals to KeyboardInterrupt, except ignored ones (SIGHUP under nohup)."""

        def raise_interrupt(signal_number: int, frame: object) -> None:
            self._received_signal = signal_number
            raise KeyboardInterrupt

        with ExitStack() as exit_stack:
            if threading.current_thread() is threading.main_thread():
                for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                    signal_number = getattr(signal, name, None)
                    if signal_number and signal.getsignal(signal_number) is not signal.SIG_IGN:
                        previous_handler = signal.signal(signal_number, raise_interrupt)
                        exit_stack.callback(signal.signal, signal_number, previous_handler)
            yield


@contextmanager
def _show_progress_bar(label: str) -> Iterator[ProgressCallback]:
    from rich import progress
    from rich.console import Console as RichConsole

    columns = (
        progress.TextColumn("  {task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("remaining"),
    )
    with progress.Progress(
        *columns, console=RichConsole(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4, speed_estimate_period=600,
    ) as progress_bar:  # fmt: skip
        task_id = progress_bar.add_task(label, total=1)
        yield lambda fraction: progress_bar.update(task_id, completed=fraction)


def _create_progress_logger(label: str) -> ProgressCallback:
    start_time = last_log_time = time.monotonic()
    initial_fraction: float | None = None  # above 0 for a resumed job

    def log_progress(fraction: float) -> None:
        nonlocal initial_fraction, last_log_time
        now = time.monotonic()
        if initial_fraction is None:
            initial_fraction = fraction
        if now - last_log_time >= LOG_INTERVAL_SECONDS and fraction > initial_fraction:
            last_log_time = now
            seconds = (now - start_time) * (1 - fraction) / (fraction - initial_fraction)
            remaining_time = timedelta(seconds=round(seconds))
            print_escaped(f"  {label}: {fraction:.1%}, {remaining_time} remaining", sys.stderr)

    return log_progress
