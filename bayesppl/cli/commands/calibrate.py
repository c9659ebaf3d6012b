"""`bayesppl calibrate`: simulation-based calibration of a built-in sampler."""

from typing import Any

import click

import bayesppl as bp
from bayesppl.cli import status
from bayesppl.cli.options import add_sampler_options, add_scenario_options, add_scheduler_option
from bayesppl.cli.output import print_blocks, print_json, show_progress
from bayesppl.cli.plot_options import add_plot_options, write_plot


@click.command("calibrate", short_help="Test the sampler on simulated data.")
@add_scenario_options
@add_sampler_options
@click.option("--tolerance", type=float, default=0.1, show_default=True, help="The allowed error in coverage.")
@click.option("--max-seconds", type=float, default=600, show_default=True, help="Stop simulating after this long.")
@click.option("--replicates", type=click.IntRange(min=1), metavar="N", help="Simulate at most this many data sets.")
@click.option("--draws", type=int, default=200, show_default=True, metavar="N", help="The initial draws per chain.")
@add_plot_options()
@add_scheduler_option
def command(scenario: bp.Scenario, as_json: bool, tolerance: float, plot_path: str | None, **options: Any) -> int:
    """Simulate data from the prior of FILE, sample each posterior, and test whether the true values rank uniformly.

    No exact answer is needed. Exit status: 0 agree, 1 disagree, 2 bad input, 3 inconclusive.
    """
    from bayesppl.render.views.calibration import build_calibration_blocks

    with show_progress("Calibrating") as update_progress:

        def report_progress(replicate_count: int, within: float) -> None:
            update_progress((tolerance / max(within, tolerance)) ** 2, 1, f"{replicate_count:,} replicates")

        report = bp.calibrate_sampler(scenario, tolerance=tolerance, progress=report_progress, **options)
    if as_json:
        print_json(report.to_dict())
    else:
        print_blocks(build_calibration_blocks(report))
    write_plot(report, plot_path)
    return status.BY_VERDICT[report.verdict]
