"""Builds the blocks of a Derivation, in the order of a manual calculation."""

import math
from collections.abc import Sequence
from fractions import Fraction

from bayesppl.analysis.explain.records import Belief, Derivation
from bayesppl.analysis.probability_value import ProbabilityValue, sum_values
from bayesppl.errors import format_name_list
from bayesppl.render.blocks import Block, Heading, TextTable
from bayesppl.render.derivation_format import (
    MAX_COLUMNS,
    MAX_STATES,
    format_distribution,
    format_fractions_with_decimals,
    format_target_label,
    format_target_value,
    group_other_states,
    select_displayed_states,
)
from bayesppl.render.number_format import (
    are_short_fractions,
    format_column,
    format_decimal_distribution,
    format_from_log,
    format_moments,
    format_number,
    format_number_at_scale,
    format_signed,
)
from bayesppl.render.views.bayes_rule import build_bayes_rule_blocks


def build_derivation_blocks(derivation: Derivation, defines_terms: bool = True) -> list[Block]:
    if not derivation.steps:
        return [
            Heading(derivation.name),
            *_build_posterior_table(derivation),
            *_build_total_probability_blocks(derivation),
            *_build_sensitivity_blocks(derivation),
        ]
    if derivation.prior is None:
        note = "Without the evidence there is no exact answer, so the prior and the likelihood are not shown."
        return [
            Heading(derivation.name),
            note,
            *_build_posterior_table(derivation),
            *_build_step_blocks(derivation),
            *_build_influence_blocks(derivation),
        ]
    return [
        Heading(f"Bayes' rule for {derivation.name}"),
        *build_bayes_rule_blocks(derivation, derivation.prior, defines_terms),
        *_build_total_probability_blocks(derivation),
        *_build_step_blocks(derivation),
        *_build_influence_blocks(derivation),
        *_build_sensitivity_blocks(derivation),
    ]


def _build_posterior_table(derivation: Derivation) -> list[Block]:
    probabilities = group_other_states(derivation.posterior.states, select_displayed_states(derivation, MAX_STATES))
    rows = list(zip(probabilities, format_fractions_with_decimals(list(probabilities.values())), strict=True))
    return [
        TextTable(
            [derivation.name, "probability"], rows, "lr", [_get_bar_length(value) for value in probabilities.values()]
        ),
        f"Mean ± sd: {format_moments(derivation.posterior)}." if derivation.is_numeric else "",
    ]


def _get_bar_length(value: ProbabilityValue) -> float | None:
    return None if math.isnan(value.log) else float(value)


def _build_total_probability_blocks(derivation: Derivation) -> list[Block]:
    average = derivation.average
    if average is None:
        return []
    state, over = derivation.followed, format_name_list(average.over)
    products = [term.weight * term.conditional[state] for term in average.terms]
    *texts, answer = format_column([*products, sum_values(products)])
    rows = zip(
        [", ".join(term.states) for term in average.terms],
        format_distribution([term.weight for term in average.terms]),
        format_column(term.conditional[state] for term in average.terms),
        texts,
        strict=True,
    )
    header = [over, "probability", f"× {format_target_label(derivation)}", "= product"]
    return [
        f"As a sum over {over}{', given the evidence' if derivation.steps else ''}:",
        TextTable(header, [*rows, [format_target_label(derivation), "", "", answer]], "lrrr", has_total_row=True),
    ]


def _build_step_blocks(derivation: Derivation) -> list[Block]:
    if len(derivation.steps) < 2:
        return []
    beliefs = [*([derivation.prior] if derivation.prior else []), *(step.belief for step in derivation.steps)]
    cumulative_evidence = [ProbabilityValue.from_number(Fraction(1)), *(step.evidence for step in derivation.steps)]
    step_probabilities = format_column(
        step.evidence / before for step, before in zip(derivation.steps, cumulative_evidence, strict=False)
    )
    labels = [
        *([("(prior)", "")] if derivation.prior else []),
        *zip((s.finding for s in derivation.steps), step_probabilities, strict=True),
    ]
    header, cells = _build_belief_columns(derivation, beliefs)
    kind = "probability" if all(step.is_event for step in derivation.steps) else "weight"
    rows = [[*label, *row_cells] for label, row_cells in zip(labels, cells, strict=True)]
    return [
        f"The belief about {derivation.name} after each finding. The {kind} of a finding is given those above it.",
        TextTable(["finding", f"its {kind}", *header], rows, "l" + "r" * (len(header) + 1)),
    ]


def _build_belief_columns(derivation: Derivation, beliefs: Sequence[Belief]) -> tuple[list[str], list[list[str]]]:
    if derivation.posterior.mean is not None:
        return ["mean", "sd"], [
            [format_number_at_scale(belief.mean, belief.sd), format_number(belief.sd)] for belief in beliefs
        ]
    states = select_displayed_states(derivation, MAX_COLUMNS)
    format_values = (
        format_column
        if are_short_fractions(p for belief in beliefs for p in belief.states.values())
        else format_decimal_distribution
    )
    texts = [dict(zip(belief.states, format_values(belief.states.values()), strict=True)) for belief in beliefs]
    return states, [[row[state] for state in states] for row in texts]


def _build_influence_blocks(derivation: Derivation) -> list[Block]:
    if not derivation.influences:
        return []
    changes = [influence.change for influence in derivation.influences]
    largest = max((abs(change) for change in changes if not math.isnan(change)), default=0) or 1
    rows = [
        [influence.finding, format_target_value(derivation, influence.without), format_signed(change)]
        for influence, change in zip(derivation.influences, changes, strict=True)
    ]
    bars = [None if math.isnan(change) else abs(change) / largest for change in changes]
    return [
        f"The findings that moved {format_target_label(derivation)} most, "
        f"to {format_target_value(derivation, derivation.posterior)}, each with all the others kept:",
        TextTable(["finding", "without it", "it adds"], rows, "lrr", bars),
    ]


def _build_sensitivity_blocks(derivation: Derivation) -> list[Block]:
    if not derivation.sensitivities:
        return []
    rows = [
        [cell.path, format_from_log(math.log(cell.value)), format_signed(cell.slope), format_signed(cell.effect / 10)]
        for cell in derivation.sensitivities
    ]
    return [
        f"The table cells to which {format_target_label(derivation)} is most sensitive. The last column is about what "
        "10% higher odds in the cell would add; sweep shows the whole curve.",
        TextTable(["cell", "value", "slope", "odds +10%"], rows, "lrrr"),
    ]
