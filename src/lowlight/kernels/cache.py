"""The disk cache of compiled kernels.

Numba's own cache hashes only a kernel's file, so it runs stale machine code after a change in a function that
the kernel inlines, and it raises on a full disk or a truncated file. Here each entry is one file that starts
with a checksum of its contents and of the kernel's dependencies. Any entry that fails it is compiled again.
"""

import hashlib
import pickle
import re
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import llvmlite
import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

# Lazy imports and imports inside functions are omitted: a kernel cannot use the names that they bind.
_IMPORT_PATTERN = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)
_COMPILER_PATTERN = re.compile(r"compile_kernel|compile_inline|trace_intrinsic|kernels\.simd")
_CHECKSUM_SIZE = hashlib.sha256().digest_size


@cache
def _read_source(module_name: str) -> str:
    """Return the source of a module without importing it, or "" if `module_name` is not a module."""
    package_name, *parts = module_name.split(".")
    path = Path(getattr(sys.modules.get(package_name), "__file__", None) or "")
    if parts:
        path = path.parent.joinpath(*parts)
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return path.read_text("utf-8") if path.is_file() else ""


@cache
def _list_imports(module_name: str) -> frozenset[str]:
    """Return the dotted names that a module imports from its own top-level package."""
    names: set[str] = set()
    for parent, imported in _IMPORT_PATTERN.findall(_read_source(module_name)):
        children = re.findall(r"[\w.]+", imported)
        names.update([parent, *(f"{parent}.{child}" for child in children)] if parent else children)
    return frozenset(name for name in names if name.startswith(module_name.partition(".")[0] + "."))


def _defines_compiled_code(module_name: str) -> bool:
    source = _read_source(module_name)
    return bool(source) and (".kernels." in module_name or bool(_COMPILER_PATTERN.search(source)))


def list_dependencies(module_name: str) -> list[str]:
    """Return `module_name` and the modules of compiled code that it imports, directly or indirectly."""
    dependencies, pending = set[str](), {module_name}
    while pending:
        dependencies |= pending
        imported = {name for dependency in pending for name in _list_imports(dependency)}
        pending = set(filter(_defines_compiled_code, imported)) - dependencies
    return sorted(dependencies)


def _describe_constant(value: object) -> str:
    """Return the value of a global that Numba would compile into a kernel, or "" for any other object."""
    if isinstance(value, tuple):
        return ",".join(map(_describe_constant, value))
    if isinstance(value, np.ndarray):
        return value.tobytes().hex()
    return repr(value) if isinstance(value, int | float | np.generic) else ""


class _EntryFiles:
    """Replaces Numba's index and data files, whose two writes can leave an index that names stale code."""

    def __init__(self, directory: Path, function: Callable[..., object]):
        self._directory, self._prefix = directory, f"{function.__module__}.{function.__name__}"
        # The sources are read on import, so that an upgrade under a running process cannot mislabel its code.
        self._sources = {name: _read_source(name) for name in list_dependencies(function.__module__)}
        if not self._sources[function.__module__]:
            raise RuntimeError(f"cannot cache {self._prefix}: its source is not readable")

    @cached_property
    def _fingerprint(self) -> bytes:
        """A hash of the compiler, the sources, and their constants, which any other module may define."""
        constants = [
            (name, description)
            for module_name in self._sources
            for name, value in sorted(getattr(sys.modules.get(module_name), "__dict__", {}).items())
            if name.isupper() and (description := _describe_constant(value))
        ]
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        return hashlib.sha256(repr((versions, self._sources, constants)).encode()).digest()

    def _get_path(self, key: object) -> Path:
        """Return the file of one signature and processor. A new version of the kernel overwrites it."""
        digest = hashlib.sha256(repr((key, sys.implementation.cache_tag)).encode()).hexdigest()
        return self._directory / f"{self._prefix}.{digest[:16]}.nbc"

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._fingerprint + payload).digest()

    def load(self, key: object) -> object:
        """Return the entry of `key`, or None if it is missing, stale, truncated or unreadable."""
        with suppress(OSError):
            contents = self._get_path(key).read_bytes()
            checksum, payload = contents[:_CHECKSUM_SIZE], contents[_CHECKSUM_SIZE:]
            if checksum == self._compute_checksum(payload):
                return pickle.loads(payload)
        return None

    def save(self, key: object, entry: object) -> None:
        """Write the entry of `key` atomically."""
        path, payload = self._get_path(key), dumps(entry)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex[:8]}.tmp")
        try:
            temporary_path.write_bytes(self._compute_checksum(payload) + payload)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


class KernelCache(FunctionCache):
    """The cache of one kernel, in the directory that Numba selects. RuntimeError if none is writable."""

    def __init__(self, function: Callable[..., object]):
        super().__init__(function)  # type: ignore[no-untyped-call]
        self._cache_file = _EntryFiles(Path(self.cache_path), function)  # type: ignore[assignment]

    def _index_key(self, signature: object, codegen: object) -> object:
        # Numba's key includes a hash of the bytecode, which would leave one file for each past version.
        key = super()._index_key(signature, codegen)  # type: ignore[no-untyped-call]
        signature, processor, (_, closure_hash) = key
        return signature, processor, closure_hash

    def save_overload(self, sig: object, data: object) -> None:
        """Save a compiled kernel. If the disk is full or read-only, the next process compiles it again."""
        with suppress(OSError):
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]
