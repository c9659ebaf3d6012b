"""`bayesppl bayes-factor`: compare two scenarios by their exact marginal likelihoods."""

from typing import Any

import click

import bayesppl as bp
from bayesppl.cli.options import add_json_option, add_model_options
from bayesppl.cli.output import print_blocks, print_json


@click.command("bayes-factor", short_help="The Bayes factor of two scenarios.")
@click.argument("first")
@click.argument("second")
@add_model_options
@add_json_option
def command(first: str, second: str, as_json: bool, **overrides: Any) -> None:
    """Print how many times more probable the observations are under FIRST than under SECOND.

    Each is a spec, a network file, or the name of an example. The options apply to both.
    """
    from bayesppl.cli.scenario_loader import load_scenario
    from bayesppl.render.views.bayes_factor import build_bayes_factor_blocks

    factor = bp.compute_bayes_factor(*(load_scenario(file, ask=(), **overrides) for file in (first, second)))
    if as_json:
        print_json(factor.to_dict())
    else:
        print_blocks(build_bayes_factor_blocks(factor))
