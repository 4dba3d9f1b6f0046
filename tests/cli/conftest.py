import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from helpers import make_blobs

import lowlight as ll
from lowlight.api.quality import assess_quality
from lowlight.cli import main, restoration_output
from lowlight.tiling.engine import Restoration


@dataclass
class CommandOutcome:
    exit_status: int
    stdout: str
    stderr: str

    @property
    def results(self):
        def reject_constant(constant):
            raise AssertionError(f"{constant} is not valid JSON")

        return json.loads(self.stdout, parse_constant=reject_constant)["results"]

    def get_error_line(self):
        """Assert that the command failed with exactly one error line, and return that line."""
        (line,) = [line for line in self.stderr.splitlines() if not line.startswith(("  note", "Compiling"))]
        assert self.exit_status != 0
        assert line.startswith("error: ")
        return line


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(capsys):
    """Run a command line in this process. With `check`, assert that it succeeds."""

    def run_command_line(command_line, *extra_arguments, check=True):
        outcome = CommandOutcome(main([*command_line.split(), *extra_arguments]), *capsys.readouterr())
        assert not check or outcome.exit_status == 0, outcome.stderr
        return outcome

    return run_command_line


@pytest.fixture
def run_failing_cli(run_cli):
    """Run a command line that must fail, and return its error line."""
    return lambda *arguments: run_cli(*arguments, check=False).get_error_line()


@pytest.fixture
def write_noisy_image():
    """Write an image with a gain of 0.5 e⁻/ADU and an offset of 100, and return the ground truth in ADU."""

    def write_image(path, shape=(96, 96), axes="YX", seed=0, **stack_keywords):
        photons = make_blobs(shape, seed=seed)
        pixels = 2 * np.random.default_rng(seed).poisson(photons) + 100
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        ll.write(path, ll.Stack(pixels.astype(np.uint16), axes, **stack_keywords))
        return 2 * photons + 100

    return write_image


@pytest.fixture
def read_pixels():
    return lambda path: np.asarray(ll.read(path).data)


@pytest.fixture
def take_snapshot():
    """Return the contents of every file under the working directory, including hidden files."""
    return lambda: {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def track_restored_windows(monkeypatch):
    """Return a list that receives the windows of each later restoration, except of quality samples."""

    def start_tracking():
        calls, restore_windows = [], Restoration.restore_windows

        def record_call(restoration, windows, *arguments):
            calls.append(windows)
            return restore_windows(restoration, windows, *arguments)

        def assess_untracked(*arguments):
            call_count, report = len(calls), assess_quality(*arguments)
            del calls[call_count:]
            return report

        monkeypatch.setattr(restoration_output, "assess_quality", assess_untracked)
        monkeypatch.setattr(Restoration, "restore_windows", record_call)
        return calls

    return start_tracking
