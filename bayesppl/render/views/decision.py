"""Builds the blocks of a DecisionPosterior."""

from typing import TYPE_CHECKING

from bayesppl.errors import format_name_list
from bayesppl.render.blocks import Block, TextTable
from bayesppl.render.number_format import format_number
from bayesppl.render.views.scenario import build_header_blocks

if TYPE_CHECKING:
    from bayesppl.exact.decisions import DecisionPosterior

MAX_TERMS = 6
SIGNIFICANT_DIGITS = 7


def build_decision_blocks(posterior: DecisionPosterior) -> list[Block]:
    """Tabulate the expected utility of each option, and its terms if there are a few."""
    scenario, decision, expected_utilities = posterior.scenario, posterior.decision, posterior.expected_utilities
    weights = posterior.utility_weights if 1 < len(posterior.utility_weights) <= MAX_TERMS else {}
    columns = [name if weight == 1 else f"{format_number(weight)} × {name}" for name, weight in weights.items()]
    rows = []
    for option, total in expected_utilities.items():
        means = [total, *(weight * posterior.options[option][name].mean for name, weight in weights.items())]
        rows.append([option, *(format_number(mean, SIGNIFICANT_DIGITS) for mean in means)])
    best = max(expected_utilities, key=expected_utilities.__getitem__)
    excluded = [option for option in scenario.variables[decision].states if option not in expected_utilities]
    return [
        *build_header_blocks(scenario),
        TextTable([decision, "expected utility", *columns], rows, "lr" + "r" * len(columns)),
        f"The evidence is impossible under {format_name_list(excluded)}." if excluded else "",
        f"Set {decision} with `do`, as in --do {decision}={best}, for the posterior of each variable.",
    ]
