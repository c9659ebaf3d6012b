"""Phases, progress notifications and a cooperative deadline, which long computations poll with `check_deadline`.

The state is in context variables, so it applies to the calling thread only.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Called with the current phase, and the number of density evaluations in it so far.
type PhaseListener = Callable[[str, int], object]


class DeadlineExceededError(Exception):
    """A computation was stopped at its deadline. It is no BayespplError, so that no fallback method catches it."""


class PhaseTimer:
    """Measures consecutive phases against one deadline.

    Attributes:
        phase: The current phase.
        is_enforced: Whether `check_deadline` raises after the deadline.
    """

    def __init__(self, max_seconds: float, listener: PhaseListener | None) -> None:
        self._phase_start = time.monotonic()
        self.deadline, self.listener = self._phase_start + max_seconds, listener
        self.phase, self.evaluation_count, self.is_enforced = "", 0, True
        self._seconds_by_phase: dict[str, float] = {}

    def start_phase(self, phase: str) -> None:
        """End the current phase. The seconds of a phase that occurs several times are added."""
        self._seconds_by_phase, self._phase_start = self.get_phase_seconds(), time.monotonic()
        self.phase, self.evaluation_count = phase, 0
        if self.listener is not None:
            self.listener(phase, 0)

    def get_phase_seconds(self) -> dict[str, float]:
        """Return the seconds spent in each phase so far."""
        seconds = self._seconds_by_phase.get(self.phase, 0.0) + time.monotonic() - self._phase_start
        return self._seconds_by_phase | ({self.phase: seconds} if self.phase else {})


_timer: ContextVar[PhaseTimer | None] = ContextVar("timer", default=None)


@contextmanager
def time_phases(max_seconds: float = math.inf, listener: PhaseListener | None = None) -> Iterator[PhaseTimer]:
    """Set a deadline for the block. By default, the listener is that of the enclosing block."""
    outer = _timer.get()
    timer = PhaseTimer(max_seconds, listener or (outer.listener if outer else None))
    with _timer.set(timer):
        yield timer


def get_remaining_seconds() -> float:
    """Return the time until the deadline, which is negative after it, and infinite without one."""
    return math.inf if (timer := _timer.get()) is None else timer.deadline - time.monotonic()


def check_deadline(evaluation_count: int = 0) -> None:
    """Report progress of `evaluation_count` density evaluations, and raise DeadlineExceededError after the deadline."""
    if (timer := _timer.get()) is not None:
        timer.evaluation_count += evaluation_count
        if timer.listener is not None:
            timer.listener(timer.phase, timer.evaluation_count)
        if timer.is_enforced and time.monotonic() > timer.deadline:
            raise DeadlineExceededError
