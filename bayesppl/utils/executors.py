"""Ordered, bounded task submission to any `concurrent.futures.Executor`, and a Dask cluster as such an executor."""

import logging
import os
import pkgutil
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from bayesppl import __version__
from bayesppl.errors import BayespplError

if TYPE_CHECKING:
    from distributed import Client

MAX_PENDING_CALLS = 16
CONNECT_TIMEOUT_SECONDS = 5

logger = logging.getLogger("bayesppl")


def get_core_count() -> int:
    """Return the number of CPUs available to this process."""
    return os.process_cpu_count() or 1


def run_in_order[Result](
    executor: Executor | None,
    function: Callable[..., Result],
    argument_tuples: Iterable[tuple[Any, ...]],
    max_pending: int = MAX_PENDING_CALLS,
) -> Iterator[Result]:
    """Yield `function(*arguments)` for each tuple, in submission order.

    Args:
        executor: Runs the calls. None runs them sequentially in this process.
        function: Must be pure: an executor may run a call twice, as Dask does after losing a worker.
        argument_tuples: Positional arguments of each call; consumed lazily.
        max_pending: Maximum number of submitted calls whose result has not been yielded.
    """
    if executor is None:
        yield from (function(*arguments) for arguments in argument_tuples)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for arguments in argument_tuples:
            pending.append(executor.submit(function, *arguments))
            if len(pending) >= max_pending:
                yield _pop_first_result(pending)
        while pending:
            yield _pop_first_result(pending)
    finally:
        for future in pending:
            future.cancel()


def _pop_first_result[Result](pending: deque[Future[Result]]) -> Result:
    result = pending[0].result()  # The future stays in `pending` while waiting, so that Ctrl-C cancels it too.
    pending.popleft()
    return result


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Executor]:
    """Yield an executor on the Dask cluster at `address`, with Dask's logging suppressed.

    Raises:
        BayespplError: If Dask is missing, the connection fails, or a worker has another version of bayesppl.
    """
    try:
        from distributed import Client, KilledWorker
        from distributed.comm import CommClosedError
    except ImportError:
        raise BayespplError("--scheduler needs Dask: pip install 'dask[dataframe,distributed]'") from None
    with _suppress_dask_logging():
        try:
            client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            advice = "give the address that `dask scheduler` prints, such as tcp://HOST:8786"
            raise BayespplError(f"--scheduler: no Dask scheduler answers at {address} ({error}); {advice}") from None
        try:
            _check_workers(client, address)
            yield client.get_executor(pure=False)
        except KilledWorker:
            raise BayespplError(
                f"--scheduler: workers at {address} keep dying on one task; give them more memory"
            ) from None
        except CancelledError, CommClosedError:
            raise BayespplError(f"--scheduler: lost the connection to the Dask scheduler at {address}") from None
        finally:
            client.close()


@contextmanager
def _suppress_dask_logging() -> Iterator[None]:
    dask_logger = logging.getLogger("distributed")
    level = dask_logger.level
    dask_logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="distributed")
            yield
    finally:
        dask_logger.setLevel(level)


def _check_workers(client: Client, address: str) -> None:
    """Require this version of bayesppl on every worker, because tasks are pickled objects of this package."""
    versions = client.run(pkgutil.resolve_name, "bayesppl:__version__", on_error="return")
    if not versions:
        logger.warning("The cluster at %s has no workers yet; waiting for one.", address)
    for worker, version in versions.items():
        if version != __version__ and not isinstance(version, OSError):  # Dask recovers from a lost worker.
            raise BayespplError(
                f"--scheduler: worker {worker} lacks bayesppl {__version__} ({version}); install it there"
            )
