"""Bayes' rule for one quantity: as a table, in decimals, as natural frequencies and as odds."""

import math
from collections.abc import Sequence
from fractions import Fraction

from bayesppl.analysis.explain.records import Belief, Derivation, StateProbabilities
from bayesppl.analysis.marginals import join_with_and
from bayesppl.analysis.probability_value import ProbabilityValue
from bayesppl.render.blocks import Block, TextTable, format_count
from bayesppl.render.derivation_format import (
    MAX_COLUMNS,
    MAX_STATES,
    format_distribution,
    format_fractions_with_decimals,
    group_other_states,
    select_displayed_states,
)
from bayesppl.render.number_format import are_short_fractions, format_column, format_from_log, format_moments

MAX_FREQUENCY_TERMS = 5


def build_bayes_rule_blocks(derivation: Derivation, prior: Belief, defines_terms: bool) -> list[Block]:
    return [
        _build_table(derivation, prior.states),
        _format_definitions(derivation) if defines_terms else "",
        f"Mean ± sd: {format_moments(prior)} before, {format_moments(derivation.posterior)} after."
        if derivation.is_numeric
        else "",
        _format_decimal_products(derivation, prior.states),
        _format_frequencies(derivation),
        _format_odds(derivation, prior.states),
    ]


def _build_table(derivation: Derivation, prior: StateProbabilities) -> TextTable:
    states = select_displayed_states(derivation, MAX_STATES)
    before, product = group_other_states(prior, states), group_other_states(derivation.product, states)
    after = list(group_other_states(derivation.posterior.states, states).values())
    *products, evidence = format_column([*product.values(), derivation.evidence])
    likelihoods = format_column(product[state] / before[state] for state in product)
    rows = zip(
        product,
        format_distribution([before[s] for s in product]),
        likelihoods,
        products,
        format_fractions_with_decimals(after),
        strict=True,
    )
    header = [derivation.name, "prior", "× likelihood", "= product", "posterior"]
    return TextTable(header, [*rows, ["evidence", "", "", evidence, ""]], "lrrrr", has_total_row=True)


def _format_definitions(derivation: Derivation) -> str:
    unit = "range" if derivation.is_numeric else "state"
    measure = "probability" if all(step.is_event for step in derivation.steps) else "weight, or density,"
    return (
        f"The likelihood is the {measure} of what was observed, given the {unit}. "
        "The evidence is the sum of the products, and the posterior is each product divided by that sum."
    )


def _format_decimal_products(derivation: Derivation, prior: StateProbabilities) -> str:
    """Restate the table's products in decimals, if the table shows fractions."""
    columns = prior, derivation.likelihood, derivation.product
    if len(prior) > MAX_COLUMNS or not any(are_short_fractions(column.values()) for column in columns):
        return ""
    rows = [[format_from_log(column[state].log) for column in columns] for state in prior if not prior[state].is_zero]
    sums = join_with_and([f"{before} × {factor} = {product}" for before, factor, product in rows])
    return f"In decimals: {sums}, total {format_from_log(derivation.evidence.log)}."


def _format_frequencies(derivation: Derivation) -> str:
    counts = derivation.frequencies
    if counts is None:
        return ""
    states = [state for state in select_displayed_states(derivation, MAX_FREQUENCY_TERMS) if counts.cases[state]]
    evidence_labels = [step.finding for step in derivation.steps]
    evidence_text = (
        " and ".join(evidence_labels) if len(set(evidence_labels)) == len(evidence_labels) <= 2 else "all the findings"
    )
    matching_count, target_count = sum(counts.showing.values()), counts.showing[derivation.followed]
    parts = [
        f"{counts.showing[state]:,} of the {counts.cases[state]:,} with {derivation.format_label(state)}"
        for state in states
    ]
    other_count = matching_count - sum(counts.showing[state] for state in states)
    return (
        f"As natural frequencies{', rounded' if counts.is_rounded else ''}: of {format_count(counts.total, 'case')}, "
        f"{format_count(matching_count, 'shows', 'show')} {evidence_text}, "
        f"and {target_count:,} of those {'has' if target_count == 1 else 'have'} "
        f"{derivation.format_label(derivation.followed)}. "
        f"The {matching_count:,} {'is' if matching_count == 1 else 'are'} "
        f"{join_with_and([*parts, *([format_count(other_count, 'other')] if other_count else [])])}."
    )


def _format_odds(derivation: Derivation, prior: StateProbabilities) -> str:
    max_count = len(prior) if len(prior) <= MAX_COLUMNS else 2
    states = [state for state in select_displayed_states(derivation, max_count) if not prior[state].is_zero]
    if len(states) < 2 or derivation.is_numeric:
        return ""
    before, factor, after = (
        _format_ratio([column[state] for state in states])
        for column in (prior, derivation.likelihood, derivation.product)
    )
    return f"As odds, {' to '.join(states)}: {before} × {factor} = {after} (prior × likelihood ratio = posterior)."


def _format_ratio(cells: Sequence[ProbabilityValue]) -> str:
    """Format as `3:1` in integers if they are small, otherwise scaled so that the smallest term is 1."""
    smallest = min((cell for cell in cells if not cell.is_zero), key=lambda cell: cell.log)
    parts = [cell / smallest for cell in cells]
    if all(part.exact is not None for part in parts):
        scale = ProbabilityValue.from_number(
            Fraction(math.lcm(*(part.exact.denominator for part in parts if part.exact)))
        )
        integer_parts = [part * scale for part in parts]
        parts = integer_parts if are_short_fractions(integer_parts) else parts
    return ":".join(format_column(parts))
