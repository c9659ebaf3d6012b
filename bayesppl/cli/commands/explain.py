"""`bayesppl explain`: show the derivation of the exact posterior."""

import click

import bayesppl as bp
from bayesppl.cli.options import add_scenario_options
from bayesppl.cli.output import print_blocks, print_json
from bayesppl.cli.plot_options import PLOT_KINDS, add_plot_options, write_plot


@click.command("explain", short_help="The working, step by step.")
@add_scenario_options
@add_plot_options(*PLOT_KINDS)
def command(scenario: bp.Scenario, as_json: bool, plot_path: str | None, plot_kind: str | None) -> None:
    """Show how the exact answer to FILE comes about: prior, likelihood and posterior, and what it rests on.

    It explains what is asked, or else the cause of the evidence that moves most.
    """
    from bayesppl.render.views.explanation import build_explanation_blocks

    explanation = bp.explain(scenario)
    if as_json:
        print_json(explanation.to_dict())
    else:
        print_blocks(build_explanation_blocks(explanation))
    write_plot(explanation, plot_path, plot_kind)
