"""`bayesppl sample`: draw from the PyMC model and summarize the draws."""

from typing import Any

import click

import bayesppl as bp
from bayesppl.cli import status
from bayesppl.cli.options import add_sampler_options, add_scenario_options, add_scheduler_option
from bayesppl.cli.output import get_terminal_width, print_blocks, print_error, print_json, show_progress


@click.command("sample", short_help="Draws and their summary, also with no exact answer.")
@add_scenario_options
@click.option(
    "--draws", type=click.IntRange(min=1), default=1000, show_default=True, metavar="N", help="For each chain."
)
@add_sampler_options
@click.option("--prior", is_flag=True, help="Ignore `observe` and the observed columns of the data.")
@click.option("--log-likelihood", is_flag=True, help="Add each observation's log likelihood to the saved draws.")
@click.option("--posterior-predictive", is_flag=True, help="Add replicates of the observations to the saved draws.")
@click.option("--output", metavar="FILE", help="Save the draws, as .nc, .csv, .tsv or .parquet.")
@add_scheduler_option
def command(scenario: bp.Scenario, as_json: bool, output: str | None, seed: int | None, **sampling_options: Any) -> int:
    """Sample the PyMC model of FILE, and print ArviZ's summary.

    After Ctrl-C the draws so far are saved beside --output, with `.partial` before the extension.
    """
    import secrets

    from bayesppl.mcmc import storage, summary
    from bayesppl.render.views.summary import build_summary_blocks

    if output is not None:
        storage.check_output_path(output)
    seed = secrets.randbelow(2**31) if seed is None else seed
    with show_progress("Sampling") as update_progress:
        draws = bp.sample(scenario, seed=seed, progress=update_progress, **sampling_options)
    group = storage.get_draws_group(draws)
    is_partial = group.sizes["draw"] < sampling_options["draws"]
    if output is not None:
        path = storage.make_partial_path(output) if is_partial else output
        storage.save_draws(draws, path)
        if is_partial:
            print_error(f"the partial draws are in {path}; {output} was not written")
    frame = summary.summarize(scenario, draws)
    run_metadata = {
        "prior": sampling_options["prior"],
        "chains": group.sizes["chain"],
        "draws": group.sizes["draw"],
        "seed": seed,
        "sampler": group.attrs["sampler"],
        "divergences": group.attrs["divergences"],
    }
    if as_json:
        print_json(
            {
                "posterior": summary.compute_nested_estimates(scenario, draws),
                "summary": frame.to_dict("index"),
                **run_metadata,
            }
        )
    else:
        print_blocks(build_summary_blocks(frame, run_metadata, get_terminal_width()))
    return status.INTERRUPTED if is_partial else status.SUCCESS
