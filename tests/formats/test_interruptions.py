"""Ctrl-C, SIGKILL, a full disk or a worker failure loses no data and leaves no incomplete output."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lowlight import formats
from lowlight.core.atomic_write import write_atomically
from lowlight.core.dask_source import create_lazy_array, get_input_paths

OUTPUT_NAMES = ["out.ome.tif", "out.ome.zarr", "out.fits"]
parametrize_formats = pytest.mark.parametrize("name", OUTPUT_NAMES)
PIXELS = np.random.default_rng(0).random((8, 64, 64), np.float32)


def create_recording_array(pixels, name, calls, interrupt_after=None):
    """Return a lazy array that appends each plane's index to `calls`, for up to `interrupt_after` planes."""

    class Source:
        shape, dtype = pixels.shape, pixels.dtype

        def __getitem__(self, window):
            if len(calls) == interrupt_after:
                raise KeyboardInterrupt
            calls.append(window[0].start)
            return pixels[window]

    return create_lazy_array(Source(), (1, 64, 64), name)


@parametrize_formats
def test_existing_file_is_replaced_only_with_overwrite_and_atomically(tmp_path, name):
    formats.write(path := tmp_path / name, PIXELS[0])
    with pytest.raises(FileExistsError):
        formats.write(path, PIXELS)

    def cancel_write(fraction):
        if fraction > 0.3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        formats.write(path, da.from_array(PIXELS, (1, 64, 64)), overwrite=True, progress=cancel_write)
    assert_array_equal(formats.read(path).data, PIXELS[0])
    formats.write(path, PIXELS, overwrite=True)
    assert_array_equal(formats.read(path).data, PIXELS)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")
@parametrize_formats
@pytest.mark.parametrize("fault", ["kill", "full"])
def test_existing_file_survives_sigkill_and_full_disk(tmp_path, name, fault):
    formats.write(path := tmp_path / name, PIXELS[0])
    script = f"""
import os, resource, numpy as np, lowlight as ll
if {fault == "full"}:
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
pixels = np.random.default_rng(0).random((3, 1024, 1024), np.float32)
kill_process = lambda fraction: fraction > 0.1 and os.kill(os.getpid(), 9)
ll.write({str(path)!r}, pixels, overwrite=True, progress=kill_process)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == -9 if fault == "kill" else "File too large" in process.stderr
    assert_array_equal(formats.read(path).data, PIXELS[0])
    for temporary_path in tmp_path.glob(f".*/*/{name}"):
        with pytest.raises(ValueError):
            formats.read(temporary_path)
    formats.write(path, PIXELS, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "shift", "should_resume"), [("job", 0, True), ("other", 1, False), ("job", 1, False)]
)
def test_zarr_write_resumes_only_the_same_job(tmp_path, name, shift, should_resume):
    path, calls = tmp_path / "out.ome.zarr", []
    with dask.config.set(scheduler="synchronous"):
        with pytest.raises(KeyboardInterrupt, match="will resume"):
            formats.write(path, create_recording_array(PIXELS, "job", [], interrupt_after=5))
        assert not path.exists()
        formats.write(path, create_recording_array(PIXELS + shift, name, calls))
    assert (0 not in calls) == should_resume
    assert_array_equal(formats.read(path).data, PIXELS + shift)
    assert list(tmp_path.iterdir()) == [path]


@parametrize_formats
def test_input_file_is_never_overwritten(tmp_path, name):
    formats.write(path := tmp_path / name, PIXELS)
    (link := tmp_path / f"link-{name}").symlink_to(path)
    for target in (path, link):
        for image in (formats.read(path, load=PIXELS.size), formats.read(path).data[1:] + 1):
            with pytest.raises(ValueError, match="overwrite the input"):
                formats.write(target, image, overwrite=True)


DERIVED_ARRAYS = {
    "overlap": lambda array: array.rechunk(32).map_overlap(np.abs, depth=(0, 2, 2), boundary="reflect"),
    "stacked": lambda array: da.stack([da.zeros_like(array[0]), array[1]]),
    "optimised": lambda array: dask.optimize(array[1:] + 1)[0],
    "delayed": lambda array: da.from_delayed(array[0].to_delayed().item(), (64, 64), array.dtype),
    "pickled": lambda array: pickle.loads(pickle.dumps(array + 1)),
}


@pytest.mark.parametrize("derivation", DERIVED_ARRAYS)
def test_input_of_a_derived_dask_array_is_never_overwritten(tmp_path, derivation):
    formats.write(path := tmp_path / "in.tif", PIXELS)
    derived = DERIVED_ARRAYS[derivation](formats.read(path).data)
    with pytest.raises(ValueError, match="overwrite the input"):
        formats.write(path, derived, overwrite=True)


def test_every_array_from_a_file_declares_its_input_paths(tmp_path):
    paths = (tmp_path / "plane0.tif", tmp_path / "plane1.tif")
    for path in paths:
        formats.write(path, PIXELS[0])
    assert get_input_paths(formats.read(tmp_path).data) == paths
    formats.write(path := tmp_path / "pyramid.zarr", np.zeros((4, 600), np.uint8))
    assert [get_input_paths(level) for level in formats.read_levels(path)] == [(path,), (path,)]
    formats.write(path := tmp_path / "in.fits", PIXELS[0])
    assert get_input_paths(formats.read_variance(path, name=0)) == (path,)


def test_write_refuses_unrelated_directory_and_locked_output(tmp_path):
    (tmp_path / "thesis.zarr").mkdir()
    (tmp_path / "thesis.zarr/chapter.txt").write_text("words")
    with pytest.raises(IsADirectoryError):
        formats.write(tmp_path / "thesis.zarr", PIXELS, overwrite=True)
    with write_atomically(tmp_path / "out.tif") as temporary_path:
        temporary_path.write_text("first")
        with pytest.raises(OSError, match="another job"):
            formats.write(tmp_path / "out.tif", PIXELS)
    assert (tmp_path / "out.tif").read_text() == "first"


def test_cluster_write_recovers_from_worker_failure(tmp_path):
    from distributed import Client

    formats.write(tmp_path / "in.tif", PIXELS)
    original, parent_pid = formats.read(tmp_path / "in.tif").data, os.getpid()

    def exit_once(block, marker):
        """Terminate the first worker that calls this with `marker`."""
        assert os.getpid() != parent_pid
        try:
            Path(marker).touch(exist_ok=False)
        except FileExistsError:
            return block
        os._exit(1)

    class Source:
        shape, dtype = PIXELS.shape, PIXELS.dtype

        def __getitem__(self, window):
            return exit_once(PIXELS[window], tmp_path / "source") if window[0].start == 5 else PIXELS[window]

    graph = original.rechunk((2, 40, 64)).map_blocks(exit_once, tmp_path / "graph", meta=PIXELS[:0, :0, :0])
    images = {"file": original, "source": create_lazy_array(Source(), (1, 64, 64), "failing"), "graph": graph}
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        for kind, image in images.items():
            for name in OUTPUT_NAMES:
                formats.write(tmp_path / f"{kind}-{name}", image)
    assert (tmp_path / "source").exists() and (tmp_path / "graph").exists()
    for kind in images:
        for name in OUTPUT_NAMES:
            assert_array_equal(formats.read(tmp_path / f"{kind}-{name}").data, PIXELS)
