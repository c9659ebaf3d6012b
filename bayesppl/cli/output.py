"""Results to standard output; progress, notices and errors to standard error."""

import logging
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Protocol

import click

from bayesppl.cli import status
from bayesppl.render.blocks import Block, escape_unprintable
from bayesppl.render.terminal import render_blocks
from bayesppl.utils.progress import time_phases

_PROGRESS_INTERVAL_SECONDS = 10
_PHASE_DELAY_SECONDS = 0.3


def get_terminal_width() -> int:
    return min(max(shutil.get_terminal_size().columns, 40), 120)


def print_blocks(blocks: Iterable[Block]) -> None:
    _print_result(render_blocks(blocks, get_terminal_width()))


def print_error(message: str) -> None:
    print(*map(escape_unprintable, message.split("\n")), sep="\n", file=sys.stderr, flush=True)


def print_json(result: object) -> None:
    import json

    from bayesppl.analysis.json_conversion import convert_to_json

    _print_result(json.dumps(convert_to_json(result), indent=2))


def _print_result(text: str) -> None:
    """Print `text`. A broken pipe is reported when the command ends, so that its output files are still written."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        click.get_current_context().call_on_close(partial(sys.exit, status.BROKEN_PIPE))


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_error(record.getMessage())


class ProgressCallback(Protocol):
    def __call__(self, done: float, total: float | None = None, note: str = "") -> None: ...


@contextmanager
def show_progress(label: str) -> Iterator[ProgressCallback]:
    """Yield a progress callback that draws a bar on a terminal, and otherwise prints periodic lines."""
    if not sys.stderr.isatty():
        yield _build_line_reporter(label)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn(label), BarColumn(20), TextColumn("{task.fields[note]}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None, note="")

        def report_progress(done: float, total: float | None = None, note: str = "") -> None:
            bar.update(task, completed=done, total=total, note=_format_progress(done, total, note))

        yield report_progress


@contextmanager
def show_phases(is_terminal_only: bool = False) -> Iterator[ProgressCallback]:
    """Show the phase of the computation in the block, once it is slow. Yield a callback for the sampler's progress."""
    if is_terminal_only and not sys.stderr.isatty():
        yield lambda done, total=None, note="": None
        return
    with ExitStack() as stack:
        display = _PhaseDisplay(stack)
        with time_phases(listener=display.show_phase):
            yield display.show_sampling_progress


class _PhaseDisplay:
    """Starts the progress bar only after `_PHASE_DELAY_SECONDS`, so that a fast command does not import Rich."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._start_time = stack, time.monotonic()
        self._callback: ProgressCallback | None = None
        self._phase = ""
        self._sampling_progress: tuple[float, float | None, str] = 0.0, None, ""

    def show_phase(self, phase: str, evaluation_count: int) -> None:
        self._phase = phase
        if self._callback is None and time.monotonic() - self._start_time > _PHASE_DELAY_SECONDS:
            self._callback = self._stack.enter_context(show_progress(""))
        if self._callback is not None:
            done, total, note = self._sampling_progress
            detail = note or f"{evaluation_count:,} density evaluations" * bool(evaluation_count)
            self._callback(done, total, ": ".join(filter(None, [phase.capitalize(), detail])))

    def show_sampling_progress(self, done: float, total: float | None = None, note: str = "") -> None:
        self._sampling_progress = done, total, note
        self.show_phase(self._phase, 0)


def _format_progress(done: float, total: float | None, note: str) -> str:
    return note or (f"{done / total:.0%}" if total else f"{done:,.0f}")


def _build_line_reporter(label: str) -> ProgressCallback:
    """Return a rate-limited callback. Its timer starts at the first call, which excludes loading and compilation."""
    last_report_time = None

    def report_progress(done: float, total: float | None = None, note: str = "") -> None:
        nonlocal last_report_time
        now = time.monotonic()
        last_report_time = now if last_report_time is None else last_report_time
        if now - last_report_time >= _PROGRESS_INTERVAL_SECONDS:
            last_report_time = now
            print_error(": ".join(filter(None, [label, _format_progress(done, total, note)])))

    return report_progress
