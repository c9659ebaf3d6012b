"""`bayesppl solve`: print the exact posterior."""

from typing import TYPE_CHECKING, Any

import click

import bayesppl as bp
from bayesppl.cli.options import add_scenario_options
from bayesppl.cli.output import print_blocks, print_json, show_phases
from bayesppl.cli.plot_options import PLOT_KINDS, add_plot_options, write_plot
from bayesppl.utils.progress import time_phases

if TYPE_CHECKING:
    from bayesppl.exact.posterior import MostProbable, Posterior


@click.command("solve", short_help="The exact posterior.")
@add_scenario_options
@click.option("--fractions", is_flag=True, help="Give exact fractions.")
@click.option("--most-probable", is_flag=True, help="Add the most probable joint state of what is asked.")
@add_plot_options(*PLOT_KINDS)
def command(
    scenario: bp.Scenario,
    as_json: bool,
    fractions: bool,
    most_probable: bool,
    plot_path: str | None,
    plot_kind: str | None,
) -> None:
    """Print the exact posterior of FILE: a spec, a network file, or the name of an example."""
    from bayesppl.render.views.posterior import build_most_probable_blocks, build_posterior_blocks

    with show_phases(is_terminal_only=True), time_phases() as timer:
        timer.start_phase("solving")
        posterior = bp.solve(scenario, fractions=fractions)
        timer.start_phase("computing marginals")
        map_state = posterior.most_probable() if most_probable else None
        json_result = _build_json(posterior, map_state, fractions) if as_json else None
        blocks = [] if as_json else build_posterior_blocks(posterior)
    if as_json:
        print_json(json_result)
    else:
        print_blocks([*blocks, *([] if map_state is None else build_most_probable_blocks(map_state))])
    write_plot(posterior, plot_path, plot_kind)


def _build_json(posterior: Posterior, map_state: MostProbable | None, fractions: bool) -> dict[str, Any]:
    from fractions import Fraction

    from bayesppl.analysis.marginals import list_scalar_keys
    from bayesppl.exact.decisions import DecisionPosterior
    from bayesppl.exact.posterior import format_fraction

    result = {
        "posterior": posterior.to_dict(),
        "log_evidence": posterior.log_evidence,
        "method": posterior.method,
        "error": posterior.error,
    }
    if isinstance(posterior, DecisionPosterior):
        del result["log_evidence"]
        return {"decision": posterior.decision, "expected_utilities": posterior.expected_utilities, **result}
    if undefined_probabilities := posterior.collect_undefined_probabilities():
        result["undefined_probability"] = undefined_probabilities
    keys = (key for name in posterior for key in list_scalar_keys(posterior.scenario, name))
    if closed_forms := {key: call for key in keys if (call := getattr(posterior[key], "closed_form", None))}:
        result["closed_form"] = closed_forms
    if fractions:
        result["evidence"] = format_fraction(Fraction(posterior.evidence_probability))
    if map_state is not None:
        result["most_probable"], probability = dict(map_state), map_state.probability
        result["most_probable_probability"] = (
            format_fraction(probability) if isinstance(probability, Fraction) else probability
        )
    return result
