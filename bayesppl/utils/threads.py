"""Array computations in threads, between which NumPy releases the GIL."""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from threadpoolctl import ThreadpoolController

from bayesppl.utils.executors import get_core_count, run_in_order

_get_controller = cache(ThreadpoolController)


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function` to each item, under the caller's deadline and NumPy error settings, and with one BLAS thread."""
    if len(items) < 2:
        return list(map(function, items))
    thread_count, calls = min(len(items), get_core_count()), [(contextvars.copy_context(), item) for item in items]
    with _get_controller().limit(limits=1), ThreadPoolExecutor(thread_count) as pool:
        return list(run_in_order(pool, lambda context, item: context.run(function, item), calls, 2 * thread_count))
