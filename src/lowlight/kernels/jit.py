"""The decorators that compile every Numba function, with one set of compiler options."""

from collections.abc import Callable
from contextlib import suppress
from typing import cast

import numba
from numba.core import event

from lowlight.core.diagnostics import logger
from lowlight.kernels.cache import KernelCache

# These flags allow reassociation and fused multiply-add. "nnan" is omitted, because NaN marks missing pixels.
_FASTMATH_FLAGS = {"contract", "reassoc", "arcp", "nsz", "afn"}


def _compile_function[**P, R](function: Callable[P, R], **options: bool) -> Callable[P, R]:
    # Numba's stubs omit the options that skip unused wrappers, which shorten compilation.
    decorator = numba.njit(  # type: ignore[call-overload]
        nogil=True, fastmath=_FASTMATH_FLAGS, error_model="numpy", no_cfunc_wrapper=True, **options
    )
    return cast(Callable[P, R], decorator(function))


def compile_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` on its first call, to run on one thread without the GIL.

    Parameters
    ----------
    function : callable
        A function that Numba can compile in nopython mode.

    Returns
    -------
    callable
        The compiled function. Its machine code is cached on disk if a cache directory is writable.
    """
    kernel = _compile_function(function)
    with suppress(RuntimeError):  # no cache directory is writable
        kernel._cache = KernelCache(function)  # type: ignore[attr-defined]
    return kernel


def compile_inline[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` for inlining into the kernels that call it.

    Parameters
    ----------
    function : callable
        A function that Numba can compile in nopython mode.

    Returns
    -------
    callable
        A function that kernels can call and Python code cannot.
    """
    return _compile_function(function, forceinline=True, no_cpython_wrapper=True)


class _CompilationListener(event.Listener):
    """Logs one message when the first kernel is compiled. Loading a cached kernel raises no event."""

    has_logged = False

    def on_start(self, compilation: event.Event) -> None:
        if not self.has_logged and compilation.data["dispatcher"].py_func.__module__.startswith("lowlight."):
            self.has_logged = True
            logger.info("Compiling for this processor. This takes several seconds, on the first run only.")

    def on_end(self, compilation: event.Event) -> None:
        """Ignore the end of a compilation."""


event.register("numba:compile", _CompilationListener())
