"""Behaviour that depends on import order, which is already fixed in the process of the other tests."""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import lowlight

BENCHMARK_PATH = Path(__file__).parents[2] / "benchmarks" / "plugin.py"


def test_widgets_run_on_samples_in_fresh_process():
    process = subprocess.run([sys.executable, BENCHMARK_PATH, "--quick"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "first denoised plane" in process.stdout


def test_widgets_work_with_pyqt():
    """A process has one Qt binding, so a few tests that reach every widget are repeated in another."""
    if importlib.util.find_spec("PyQt6") is None:  # Importing it would change the binding that qtpy selects.
        pytest.skip("PyQt6 is not installed")
    test_names = ("compare_shows and False", "stay_in_sight", "long_layer", "cancelled_batch", "stores_plots")
    selection = " or ".join((*test_names, "qt_binding"))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        selection,
        Path(__file__).parent,
    ]
    environment = os.environ | {"QT_API": "pyqt6", "PYTEST_QT_API": "pyqt6"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0 and "6 passed" in process.stdout, process.stdout + process.stderr


def test_qt_binding_is_the_requested_one(qapp):
    import qtpy

    assert type(qapp).__module__.startswith(qtpy.API_NAME)
    assert os.environ.get("PYTEST_QT_API", "pyside6") == qtpy.API


def test_only_lowlight_modules_are_imported_lazily():
    """A lazy import of a library that imports itself, as dask.array does, can overflow Python's stack."""
    packages = {
        (getattr(node, "module", None) or node.names[0].name).split(".")[0]
        for path in Path(lowlight.__file__).parent.rglob("*.py")
        for node in ast.parse(path.read_bytes()).body
        if getattr(node, "is_lazy", False)
    }
    assert packages == {"lowlight"}
