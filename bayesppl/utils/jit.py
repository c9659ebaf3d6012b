"""Numba kernels that are compiled on first use, cached on disk, and release the GIL."""

import inspect
import logging
import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

type Kernel = Callable[..., Any]

_kernels: dict[Kernel, Kernel] = {}
_registered_helpers: set[Kernel] = set()
_lock = threading.Lock()


def compile_kernel(function: Kernel, helpers: Sequence[Kernel] = (), **options: object) -> Kernel:
    """Return the memoized Numba dispatcher of `function`.

    Args:
        function: Python function to compile in nopython mode.
        helpers: Plain Python functions that `function` calls, directly or indirectly.
        **options: Keyword arguments of `numba.njit`. `cache` and `nogil` default to True.
    """
    if function not in _kernels:
        with _lock:
            if function not in _kernels:
                _kernels[function] = _build_dispatcher(function, helpers, options)
    return _kernels[function]


def is_kernel_loaded(function: Kernel) -> bool:
    """Return whether this process has already imported Numba and created the dispatcher of `function`."""
    return function in _kernels


def _build_dispatcher(function: Kernel, helpers: Sequence[Kernel], options: dict[str, object]) -> Kernel:
    import numba
    from numba.extending import register_jitable

    _register_compile_listener()
    options = {"nogil": True, **options}
    for helper in set(helpers) - _registered_helpers:
        register_jitable(**options)(helper)
        _registered_helpers.add(helper)
    # Numba invalidates its cache only when the function's own file changes, and keys it by the qualified name.
    if helper_paths := sorted({*map(inspect.getfile, helpers)} - {inspect.getfile(function)}):
        checksum = zlib.crc32(b"".join(Path(path).read_bytes() for path in helper_paths))
        function.__qualname__ += f"_{checksum:08x}"
    dispatcher = numba.njit(function, **options | {"cache": False})
    if options.get("cache", True):
        # Numba raises RuntimeError if neither the package directory nor the user's cache directory is writable.
        with suppress(RuntimeError):
            dispatcher._cache = _define_cache_class()(function)
    return dispatcher


@cache
def _define_cache_class() -> type:
    from numba.core.caching import FunctionCache

    class BestEffortCache(FunctionCache):
        """Disk cache that treats an unreadable file as a miss and ignores a failed write."""

        def load_overload(self, signature: object, target_context: object) -> object:
            try:
                return super().load_overload(signature, target_context)
            except Exception:  # Unpickling a truncated file can raise any exception type.
                with suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, signature: object, compile_result: object) -> None:
            with suppress(Exception):  # Saving reads the index first, which may still be corrupt.
                super().save_overload(signature, compile_result)

    return BestEffortCache


@cache
def _register_compile_listener() -> None:
    from numba.core import event

    class CompileListener(event.Listener):
        """Logs one notice at the first compilation. Numba emits the event only after a cache miss."""

        has_logged = False

        def on_start(self, compile_event: event.Event) -> None:
            if not self.has_logged and compile_event.data["dispatcher"].py_func in _kernels:
                self.has_logged = True
                logging.getLogger("bayesppl").info("compiling kernels; later runs reuse them")

        def on_end(self, compile_event: event.Event) -> None:
            """Required by `Listener`; the end of a compilation is not reported."""

    event.register("numba:compile", CompileListener())
