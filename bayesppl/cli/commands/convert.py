"""`bayesppl convert`: write a scenario in another file format."""

import click

import bayesppl as bp
from bayesppl.cli.options import add_scenario_options
from bayesppl.cli.output import print_error, print_json


@click.command("convert", short_help="From one file format to another.")
@add_scenario_options
@click.argument("out")
def command(scenario: bp.Scenario, as_json: bool, out: str) -> None:
    """Write FILE as OUT, in the format of its extension: .yaml, .json, .bif, .xmlbif, .net, .xdsl or .uai."""
    bp.save(scenario, out)
    if as_json:
        print_json({"output": out, "variables": len(scenario.variables)})
    else:
        print_error(f"Wrote {out}")
