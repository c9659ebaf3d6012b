"""`bayesppl sweep`: solve a scenario over a range of one parameter."""

from typing import TYPE_CHECKING

import click

import bayesppl as bp
from bayesppl.cli.options import add_scenario_options, add_scheduler_option
from bayesppl.cli.output import print_blocks, print_json, show_progress
from bayesppl.cli.plot_options import add_plot_options, write_plot

if TYPE_CHECKING:
    from concurrent.futures import Executor
    from fractions import Fraction

DEFAULT_STEP_COUNT = 40


@click.command("sweep", short_help="The answer as one number varies.")
@add_scenario_options
@click.option(
    "--vary",
    required=True,
    metavar="PATH=LOW:HIGH",
    help="The number and its range, as in sweater.p.Alex.red=0:1, or its values: PATH=1,10,100",
)
@click.option(
    "--steps",
    type=click.IntRange(1, 9999),
    metavar="N",
    help=f"Steps from LOW to HIGH.  [default: {DEFAULT_STEP_COUNT}]",
)
@add_plot_options()
@add_scheduler_option
def command(
    scenario: bp.Scenario, as_json: bool, vary: str, steps: int | None, plot_path: str | None, executor: Executor | None
) -> None:
    """Solve FILE exactly for a range of one of its numbers, and find where the most probable state changes."""
    from bayesppl.render.views.sweep import build_sweep_blocks

    path, values = _parse_vary_option(scenario, vary, steps)
    with show_progress("Solving") as update_progress:
        result = bp.sweep(scenario, path, values, executor, update_progress)
    if as_json:
        print_json(result.to_dict())
    else:
        print_blocks(build_sweep_blocks(result, every_row=steps is not None))
    write_plot(result, plot_path)


def _parse_vary_option(scenario: bp.Scenario, vary: str, steps: int | None) -> tuple[str, list[float]]:
    from bayesppl.spec.parser.locations import SourceLocation
    from bayesppl.spec.parser.numbers import read_number

    path, _, span = (part.strip() for part in vary.rpartition("="))
    with SourceLocation("--vary"):
        if path and "," in span and ":" not in span:
            if steps is not None:
                raise bp.BayespplError("a list of values has no use for --steps; leave it out, or write LOW:HIGH")
            return path, [float(read_number(value.strip())) for value in span.split(",")]
        if not path or span.count(":") != 1:
            raise bp.BayespplError(f"{vary!r} is not PATH=LOW:HIGH or PATH=A,B,C, as in sweater.p.Alex.red=0:1")
        low, high = sorted(read_number(end.strip()) for end in span.split(":"))
        if low == high:
            raise bp.BayespplError(f"both ends of {span} are the same; for one value, use solve --set")
    return path, _build_grid(scenario, path, low, high, steps or DEFAULT_STEP_COUNT)


def _build_grid(scenario: bp.Scenario, path: str, low: Fraction, high: Fraction, steps: int) -> list[float]:
    """Return `steps` + 1 evenly spaced values, rounded if `path` accepts only integers, as a Binomial's n does."""
    values = [low + (high - low) * step / steps for step in range(steps + 1)]
    non_integer = next((value for value in values if value.denominator > 1), None)
    if non_integer is not None and low.denominator == high.denominator == 1:
        try:
            scenario.set(path, float(non_integer))
        except bp.BayespplError:
            return [float(value) for value in sorted(set(map(round, values)))]
    return [float(value) for value in values]
