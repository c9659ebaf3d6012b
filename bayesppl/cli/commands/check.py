"""`bayesppl check`: compare the exact posterior with draws."""

from typing import Any

import click
from click.core import ParameterSource

import bayesppl as bp
from bayesppl.cli import status
from bayesppl.cli.options import add_sampler_options, add_scenario_options, add_scheduler_option, check_output_directory
from bayesppl.cli.output import print_blocks, print_error, print_json, show_phases
from bayesppl.cli.plot_options import PLOT_KINDS, add_plot_options, write_plot

_INDEX_BASES: dict[str | None, Any] = {None: None, "0": 0, "1": 1, "names": "names"}
_SAMPLING_OPTIONS = ("sampler", "chains", "max_cells", "scheduler")


@click.command("check", short_help="Exact against sampled, with a verdict.")
@add_scenario_options
@add_sampler_options
@click.option("--tolerance", type=float, default=0.01, show_default=True, help="What counts as agreement.")
@click.option("--max-seconds", type=float, default=120, show_default=True, help="The limit on the total time.")
@click.option(
    "--draws-from", metavar="FILE", multiple=True, help="Judge these draws (.nc, .csv, CODA) in place of sampling."
)
@click.option(
    "--expect",
    "claims",
    multiple=True,
    metavar="NAME=CLAIM",
    help="Also test a claimed answer: 'person={Alex: 2/3}', 'bias=Beta(alpha=7, beta=5)'.",
)
@click.option("--reference", metavar="FILE", multiple=True, help="Trusted draws, which replace the exact answer.")
@click.option("--index-base", type=click.Choice(["0", "1", "names"]), help="How those draws number the states.")
@click.option(
    "--html", metavar="FILE", callback=check_output_directory, help="Also write the report as one self-contained page."
)
@add_plot_options("comparison", "pair", "densities", "running", *PLOT_KINDS)
@add_scheduler_option
def command(
    scenario: bp.Scenario,
    as_json: bool,
    tolerance: float,
    claims: tuple[str, ...],
    draws_from: tuple[str, ...],
    reference: tuple[str, ...],
    index_base: str | None,
    html: str | None,
    plot_path: str | None,
    plot_kind: str | None,
    **sampling_options: Any,
) -> int:
    """Solve FILE exactly, sample its PyMC model until the verdict is clear, and say whether the two agree.

    Exit status: 0 agree, 1 disagree, 2 bad input, 3 inconclusive or no exact answer.
    """
    from bayesppl.cli.scenario_loader import apply_claims
    from bayesppl.render.views.report import build_report_blocks

    scenario = apply_claims(scenario, claims)
    _reject_unused_options(bool(draws_from))
    if draws_from:
        report = bp.compare(scenario, draws_from, tolerance, _INDEX_BASES[index_base], reference=reference or None)
    else:
        with show_phases() as update_progress:

            def report_progress(draw_count: int, margin: float) -> None:
                # The error falls with the square root of the draws.
                completed_fraction = (tolerance / max(margin, tolerance)) ** 2
                update_progress(
                    completed_fraction, 1, f"{draw_count:,} draws" + f", within ±{margin:.2g}" * (margin < 1)
                )

            report = bp.check(
                scenario,
                tolerance=tolerance,
                reference=reference or None,
                index_base=_INDEX_BASES[index_base],
                progress=report_progress,
                **sampling_options,
            )
    if as_json:
        print_json(report.to_dict())
    else:
        print_blocks(build_report_blocks(report))
    if html is not None:
        bp.save_report(report, html)
    if report.events:
        write_plot(report, plot_path, plot_kind)
    elif plot_path is not None:
        print_error(f"{plot_path} is not written, as no draws were compared")
    return status.BY_VERDICT[report.verdict]


def _reject_unused_options(has_draws: bool) -> None:
    context = click.get_current_context()
    explicit_options = [
        name for name in context.params if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    ]
    if has_draws and (unused_options := [name for name in explicit_options if name in _SAMPLING_OPTIONS]):
        raise bp.BayespplError(
            f"--{unused_options[0].replace('_', '-')} has no use with --draws-from, which samples nothing"
        )
    if not has_draws and "index_base" in explicit_options and "reference" not in explicit_options:
        raise bp.BayespplError("--index-base is for --draws-from; name the file of draws, or leave it out")
