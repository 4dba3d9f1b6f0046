"""Tests that use subprocesses: signals, a terminal and a cluster."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import dask
import pytest
from numpy.testing import assert_array_equal

from lowlight.core.atomic_write import JOURNAL_NAME
from lowlight.tiling.engine import Restoration

LOWLIGHT_COMMAND = [sys.executable, "-m", "lowlight"]
RICHARDSON_LUCY_OPTIONS = "--psf box --size 3 --method richardson_lucy --background 100"
LONG_RUNNING_OPTIONS = f"{RICHARDSON_LUCY_OPTIONS} --iterations 1000000000"


def start_process(command_line, ready_pattern):
    """Start `command_line` in a subprocess, and return it when a non-empty file matches `ready_pattern`."""
    process = subprocess.Popen(
        [*LOWLIGHT_COMMAND, *command_line.split()],
        stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True,
        # A background pytest process ignores SIGINT, and a subprocess would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )  # fmt: skip
    while not any(path.stat().st_size for path in Path().glob(ready_pattern)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    return process


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_interrupts_tile_and_preserves_existing_output(
    write_noisy_image, take_snapshot, signal_number
):
    write_noisy_image("in.tif", (20, 512, 512), "QYX")  # above the eager pixel limit, so it is streamed
    Path("out.tif").write_text("existing")
    initial_files = take_snapshot()
    with start_process(
        f"deconvolve in.tif out.tif {LONG_RUNNING_OPTIONS} --gain 0.5 --overwrite",
        ".out.tif.partial/*/out.tif",
    ) as process:
        process.send_signal(signal_number)
        try:
            assert process.wait(120) == 128 + signal_number
        finally:
            process.kill()
        assert process.stderr.read().splitlines()[-1] == "error: interrupted"
    assert take_snapshot() == initial_files


def test_killed_zarr_job_resumes(run_cli, write_noisy_image, read_pixels, track_restored_windows):
    plane_count = 60
    write_noisy_image("in.tif", (plane_count, 256, 256), "QYX")
    command_line = "deconvolve in.tif {} --iterations 1 --gain 0.5 " + RICHARDSON_LUCY_OPTIONS
    with start_process(command_line.format("out.zarr"), f".out.zarr.partial/*/{JOURNAL_NAME}") as process:
        process.kill()
    assert not Path("out.zarr").exists()
    run_cli(command_line.format("uninterrupted.zarr"))
    restored_windows = track_restored_windows()
    run_cli(command_line.format("out.zarr"))
    assert 0 < len(restored_windows) < plane_count
    assert_array_equal(read_pixels("out.zarr"), read_pixels("uninterrupted.zarr"))
    assert not list(Path().glob(".*"))


def test_small_image_is_restored_without_importing_dask(write_noisy_image):
    write_noisy_image("in.tif")
    command_line = ["denoise", "in.tif", "out.tif", "--report", "out.png"]
    script = (
        f"import sys; from lowlight.cli import main; sys.exit(main({command_line}) or 'dask' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_progress_bar_goes_to_terminal_and_json_to_pipe(write_noisy_image):
    write_noisy_image("in.tif")
    master_fd, slave_fd = pty.openpty()
    command_line = [*LOWLIGHT_COMMAND, "denoise", "in.tif", "out.tif", "--json"]
    with subprocess.Popen(
        command_line, stdout=subprocess.PIPE, stderr=slave_fd, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(slave_fd)
        terminal_output = b""
        with suppress(OSError):  # raised when the subprocess closes the terminal
            while chunk := os.read(master_fd, 4096):
                terminal_output += chunk
        os.close(master_fd)
        assert process.stdout.read().startswith(b"{")
    assert b"computing" in terminal_output and b"remaining" in terminal_output


def test_scheduler_option_computes_on_workers(run_cli, write_noisy_image, read_pixels, monkeypatch):
    from distributed import LocalCluster

    write_noisy_image("in.tif", (3, 64, 64), "QYX")
    run_cli("denoise in.tif local.tif")
    monkeypatch.delattr(Restoration, "restore_windows")  # restoring in this process now raises
    with LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        stdout = run_cli(f"denoise in.tif remote.zarr --scheduler {cluster.scheduler_address}").stdout
    assert "1 workers, 2 threads" in stdout
    assert_array_equal(read_pixels("remote.zarr"), read_pixels("local.tif"))
    assert dask.base.get_scheduler() is None


def test_invalid_scheduler_address_leaves_dask_scheduler_unchanged(run_failing_cli, write_noisy_image):
    write_noisy_image("in.tif", (32, 32))
    assert "cannot connect to the dask scheduler" in run_failing_cli(
        "denoise in.tif out.tif --scheduler nonsense://x"
    )
    assert dask.base.get_scheduler() is None
