"""State selection and number formatting shared by the tables and plots of a derivation."""

import math
from collections.abc import Sequence

from bayesppl.analysis.explain.records import Belief, Derivation, StateProbabilities
from bayesppl.analysis.probability_value import ProbabilityValue, sum_values
from bayesppl.render.blocks import format_count
from bayesppl.render.number_format import (
    are_short_fractions,
    format_column,
    format_decimal_distribution,
    format_number_at_scale,
)
from bayesppl.render.state_selection import select_top_ranked

MAX_STATES = 12
MAX_COLUMNS = 3


def select_displayed_states(derivation: Derivation, max_count: int) -> list[str]:
    """Return the `max_count` most probable states, by posterior and then by prior, in their original order."""
    posterior, prior = derivation.posterior.states, (derivation.prior or derivation.posterior).states
    known = [state for state in posterior if not (math.isnan(posterior[state].log) and math.isnan(prior[state].log))]
    return select_top_ranked(
        known, lambda state: (_get_sort_key(posterior[state]), _get_sort_key(prior[state])), max_count
    )


def group_other_states(column: StateProbabilities, states: Sequence[str]) -> dict[str, ProbabilityValue]:
    """Return the entries of `states`, followed by the sum of any others."""
    others = [value for state, value in column.items() if state not in states and not math.isnan(value.log)]
    merged_entry = {f"({format_count(len(others), 'other state')})": sum_values(others)} if others else {}
    return {state: column[state] for state in states} | merged_entry


def format_target_label(derivation: Derivation) -> str:
    if derivation.posterior.mean is not None:
        return f"the mean of {derivation.name}"
    return f"P({derivation.format_label(derivation.followed)})"


def format_target_value(derivation: Derivation, belief: Belief) -> str:
    if derivation.posterior.mean is not None:
        return format_number_at_scale(belief.mean, belief.sd)
    return format_decimal_distribution(belief.states.values())[list(belief.states).index(derivation.followed)]


def format_distribution(cells: Sequence[ProbabilityValue]) -> list[str]:
    return format_column(cells) if are_short_fractions(cells) else format_decimal_distribution(cells)


def format_fractions_with_decimals(cells: Sequence[ProbabilityValue]) -> list[str]:
    """Format as `2/3 = 0.6667` if the fractions are short, otherwise as decimals."""
    if not are_short_fractions(cells):
        return format_decimal_distribution(cells)
    return [
        a if a == b else f"{a} = {b}"
        for a, b in zip(format_column(cells), format_decimal_distribution(cells), strict=True)
    ]


def _get_sort_key(value: ProbabilityValue) -> float:
    return -math.inf if math.isnan(value.log) else value.log
