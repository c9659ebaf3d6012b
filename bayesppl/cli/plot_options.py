"""The options `--plot FILE` and `--plot-kind`."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bayesppl.cli.options import Command, check_output_directory
from bayesppl.errors import BayespplError
from bayesppl.utils.file_io import write_atomically

if TYPE_CHECKING:
    from bayesppl.utils.display import Displayable

PLOT_EXTENSIONS = (".png", ".svg", ".pdf")
PLOT_KINDS = ("tree", "bars", "network", "influence")


def add_plot_options(*kinds: str) -> Callable[[Command], Command]:
    """Return a decorator that adds the option `plot_path` and, if `kinds` is not empty, `plot_kind`."""
    path_option = click.option(
        "--plot",
        "plot_path",
        metavar="FILE",
        callback=_check_plot_path,
        is_eager=True,
        help="Draw it: a .png, .svg or .pdf file.",
    )
    kind_option = click.option(
        "--plot-kind",
        type=click.Choice(kinds, case_sensitive=False),
        callback=_check_plot_kind,
        help="What --plot draws.",
    )
    return lambda function: path_option(kind_option(function) if kinds else function)


def write_plot(record: Displayable, path: str | None, kind: str | None = None) -> None:
    """Write the plot of `record` to `path` atomically. Does nothing if `path` is None."""
    if path is not None:
        # Render in memory: on a full disk, Matplotlib's PDF writer raises an unrelated exception.
        image_buffer = io.BytesIO()
        record.plot(kind).savefig(image_buffer, format=Path(path).suffix[1:].lower())
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(image_buffer.getvalue())


def _check_plot_path(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    if path is not None and Path(path).suffix.lower() not in PLOT_EXTENSIONS:
        raise BayespplError(f"--plot: {path} must end in one of {', '.join(PLOT_EXTENSIONS)}")
    return check_output_directory(context, option, path)


def _check_plot_kind(context: click.Context, option: click.Parameter, kind: str | None) -> str | None:
    if kind is not None and context.params["plot_path"] is None:
        raise BayespplError(f"--plot-kind needs a file to draw in; add --plot {kind}.png")
    return kind
