"""Entry point of the `bayesppl` command: dispatches to a subcommand and maps each outcome to an exit status."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import click

from bayesppl import __version__
from bayesppl.cli import status
from bayesppl.cli.output import NoticeHandler, print_error
from bayesppl.cli.signals import SignalHandler
from bayesppl.errors import BayespplError, NoExactAnswerError

COMMANDS = (
    "solve",
    "check",
    "calibrate",
    "sample",
    "explain",
    "predict",
    "sweep",
    "bayes-factor",
    "convert",
    "examples",
)


class _LazyCommandGroup(click.Group):
    """Imports a subcommand's module only when that subcommand is requested."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module_name = cmd_name.replace("-", "_")
        return import_module(f"bayesppl.cli.commands.{module_name}").command if cmd_name in COMMANDS else None


@click.group(
    cls=_LazyCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Start with: bayesppl check office\n\n"
    "Exit status: 0 done or agree, 1 disagree, 2 bad input, 3 inconclusive or no exact answer.",
)
@click.version_option(__version__, prog_name="bayesppl")
def command_group() -> None:
    """One scenario: its exact posterior, a PyMC sample, and a verdict on whether they agree."""


def run_command(arguments: Sequence[str] | None = None) -> int:
    """Run one subcommand with `arguments` (default: `sys.argv`) and return its exit status."""
    logger, notice_handler = logging.getLogger("bayesppl"), NoticeHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(notice_handler)
    try:
        result = command_group.main(arguments, prog_name="bayesppl", standalone_mode=False)
        sys.stdout.flush()
        return result or status.SUCCESS
    except click.ClickException as error:
        error.show()
        return status.BAD_INPUT
    except BayespplError as error:
        print_error(str(error))
        return status.INCONCLUSIVE if isinstance(error, NoExactAnswerError) else status.BAD_INPUT
    except click.Abort, KeyboardInterrupt:
        print_error("interrupted")
        return status.INTERRUPTED
    except MemoryError:
        print_error("ran out of memory; ask for less at once, or lower --max-cells or --draws")
        return status.INCONCLUSIVE
    finally:
        logger.removeHandler(notice_handler)


def main() -> NoReturn:
    """Run the command line with signal handlers installed, and exit the process."""
    signal_handler = SignalHandler()
    signal_handler.install_hooks()
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        exit_status = run_command()
    except SystemExit as exit_request:
        # Click exits with 1 on a broken pipe, which here would mean "disagree".
        exit_status = status.BROKEN_PIPE if exit_request.code == 1 else exit_request.code  # type: ignore[assignment]
    except OSError as error:
        exit_status = status.BROKEN_PIPE if isinstance(error, BrokenPipeError) else status.BAD_INPUT
        if exit_status == status.BAD_INPUT:
            print_error(f"{error.filename or 'standard output'}: {error.strerror or error}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Prevents a second error at exit.
    except Exception:
        if signal_handler.last_signal:  # ctypes wraps a KeyboardInterrupt in its own exception type.
            exit_status = 128 + signal_handler.last_signal
        else:
            sys.excepthook(*sys.exc_info())
            exit_status = status.INTERNAL_ERROR
    sys.exit(exit_status)
