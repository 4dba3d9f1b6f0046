"""The kernel cache never runs stale machine code, and its failures never stop a job."""

import errno
import importlib
import sys
from pathlib import Path

import pytest

from lowlight.kernels import cache

SOURCES = {
    "__init__": "",
    "settings": "OFFSET = 100\n",
    "inner": "from lowlight.kernels.jit import compile_inline\n\n"
    "@compile_inline\ndef scale_value(x):\n    return 2 * x\n",
    "outer": "from lowlight.kernels.jit import compile_kernel\n"
    "from cached_package.inner import scale_value\nfrom cached_package.settings import OFFSET\n\n"
    "@compile_kernel\ndef compute_value(x):\n    return scale_value(x) + OFFSET\n",
}


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    directory = tmp_path / "cached_package"
    directory.mkdir()
    for name, source in SOURCES.items():
        (directory / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    return directory


def run_kernel():
    """Import the package as a new process would; return the result and whether the kernel was cached."""
    for name in [name for name in sys.modules if name.startswith("cached_package")]:
        del sys.modules[name]
    cache._read_source.cache_clear()
    cache._list_imports.cache_clear()
    kernel = importlib.import_module("cached_package.outer").compute_value
    return kernel(1), bool(kernel.stats.cache_hits)


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_kernel_is_compiled_again_only_after_a_dependency_changes(package_directory):
    assert run_kernel() == (102, False)
    replace_text(package_directory / "settings.py", "\n", "\nunrelated = 1\n")
    assert run_kernel() == (102, True)
    replace_text(package_directory / "inner.py", "2 * x", "3 * x")
    assert run_kernel() == (103, False)
    replace_text(package_directory / "settings.py", "100", "200")
    assert run_kernel() == (203, False)
    assert len(list(package_directory.rglob("*.nbc"))) == 1


@pytest.mark.parametrize("retained_fraction", [0, 0.5])
def test_truncated_entry_is_replaced(package_directory, retained_fraction):
    run_kernel()
    (path,) = package_directory.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    assert [run_kernel(), run_kernel()] == [(102, False), (102, True)]


def test_full_disk_stops_no_job_and_revives_no_stale_entry(package_directory, monkeypatch):
    def fail_to_write(path, contents):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    run_kernel()
    replace_text(package_directory / "inner.py", "2 * x", "3 * x")
    monkeypatch.setattr(Path, "write_bytes", fail_to_write)
    assert [run_kernel(), run_kernel()] == [(103, False), (103, False)]
    assert not list(package_directory.rglob("*.tmp"))


def test_dependencies_are_the_transitively_imported_kernel_modules():
    dependencies = set(cache.list_dependencies("lowlight.kernels.patch_shrinkage"))
    assert {"lowlight.kernels.dct", "lowlight.kernels.simd_values", "lowlight.kernels.jit"} <= dependencies
    assert not {"lowlight.kernels.fft", "lowlight.core.types"} & dependencies
