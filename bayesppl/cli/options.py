"""Decorators that add the options shared by several subcommands."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from bayesppl.errors import BayespplError

Command = Callable[..., Any]


def _compose_decorators(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply_decorators(function: Command) -> Command:
        for option in reversed(options):
            function = option(function)
        return function

    return apply_decorators


add_json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")

add_model_options = _compose_decorators(
    click.option("--observe", multiple=True, metavar="X=a", help="Add evidence; nothing after = clears it."),
    click.option("--do", multiple=True, metavar="X=a", help="Cut X from its parents and set it."),
    click.option(
        "--set", "edits", multiple=True, metavar="PATH=VALUE", help="Change a number or a prior: sweater.p.Alex.red=0.5"
    ),
    click.option("--data", metavar="FILE", help="Measurements that share parameters."),
    click.option("--cases", metavar="FILE", help="Past cases to learn tables from."),
)

_add_scenario_arguments = _compose_decorators(
    click.argument("file"),
    add_model_options,
    click.option("--ask", multiple=True, metavar="X", help="Report X, in place of what the spec asks."),
    add_json_option,
)

add_sampler_options = _compose_decorators(
    click.option(
        "--sampler",
        type=click.Choice(["block", "pymc"], case_sensitive=False),
        default="block",
        show_default=True,
        help="BlockGibbs and NUTS, or PyMC's stock steps.",
    ),
    click.option(
        "--chains",
        type=click.IntRange(min=1),
        default=4,
        show_default=True,
        metavar="N",
        help="How many chains to run.",
    ),
    click.option("--seed", type=click.IntRange(min=0), metavar="N", help="The same seed gives the same draws."),
    click.option("--max-cells", type=click.IntRange(min=1), metavar="N", help="The largest table a block may build."),
)


def check_output_directory(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """Click callback that rejects a `path` whose directory does not exist, before any computation starts."""
    if path is not None and not Path(path).parent.is_dir():
        raise BayespplError(f"{option.opts[0]}: there is no directory {Path(path).parent}")
    return path


def add_scenario_options(function: Command) -> Command:
    """Add the argument FILE and the options that modify a scenario; `function` receives `scenario` and `as_json`."""

    @wraps(function)
    def run_with_scenario(file: str, **options: Any) -> Any:
        from bayesppl.cli.scenario_loader import load_scenario

        overrides = {name: options.pop(name) for name in ("observe", "do", "ask", "edits", "data", "cases")}
        return function(scenario=load_scenario(file, **overrides), **options)

    return _add_scenario_arguments(run_with_scenario)


def add_scheduler_option(function: Command) -> Command:
    """Add `--scheduler`; `function` receives `executor`, which is None without that option."""

    @click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address.")
    @wraps(function)
    def run_with_executor(scheduler: str | None, **options: Any) -> Any:
        if scheduler is None:
            return function(executor=None, **options)
        from bayesppl.utils.executors import connect_to_scheduler

        with connect_to_scheduler(scheduler) as executor:
            return function(executor=executor, **options)

    return run_with_executor
