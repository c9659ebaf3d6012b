"""Builds the blocks of a Posterior."""

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from bayesppl.analysis.marginals import MAX_LISTED_ELEMENTS, get_element_labels, is_small_support, list_scalar_keys
from bayesppl.exact.decisions import DecisionPosterior
from bayesppl.render.blocks import Block, TextTable, format_count
from bayesppl.render.number_format import (
    format_estimate,
    format_from_log,
    format_number,
    format_number_at_scale,
    format_probabilities,
)
from bayesppl.render.state_selection import merge_other_states, select_top_states
from bayesppl.render.views.decision import build_decision_blocks
from bayesppl.render.views.scenario import build_header_blocks, format_repeats_note

if TYPE_CHECKING:
    from bayesppl.exact.posterior import MostProbable, Posterior

MAX_STATES = 30
MAX_DENOMINATOR = 10**24
QUANTILES = (0.025, 0.5, 0.975)


def build_posterior_blocks(posterior: Posterior, max_variables: int | None = None) -> list[Block]:
    if isinstance(posterior, DecisionPosterior):
        return build_decision_blocks(posterior)
    return [*build_header_blocks(posterior.scenario), *build_marginal_blocks(posterior, max_variables)]


def build_marginal_blocks(posterior: Posterior, max_variables: int | None = None) -> list[Block]:
    """Tabulate the marginals. `max_variables` limits the variables, and enables the limit of MAX_STATES states."""
    names = list(posterior)
    notes = (
        [f"{format_count(len(names) - max_variables, 'more variable')} not shown."]
        if max_variables and len(names) > max_variables
        else []
    )
    marginals = [
        (key, posterior[key]) for name in names[:max_variables] for key in list_scalar_keys(posterior.scenario, name)
    ]
    for name in names[:max_variables]:
        if (count := len(get_element_labels(posterior.scenario, name))) > MAX_LISTED_ELEMENTS:
            notes.append(
                f"{name}: the first and last {MAX_LISTED_ELEMENTS // 2} of {count:,} are shown. Ask for another by "
                "name; --json and to_frame() give them all."
            )
    state_tables = [
        (key, probabilities)
        for key, marginal in marginals
        if (probabilities := _get_state_probabilities(posterior, key, marginal))
    ]
    if max_variables:
        state_tables = [
            (key, merge_other_states(probabilities, select_top_states(probabilities, MAX_STATES)))
            for key, probabilities in state_tables
        ]
    return [
        *_build_state_table(state_tables, _get_cubature_error(posterior)),
        *_build_numeric_table(
            [(name, marginal) for name, marginal in marginals if not isinstance(marginal, Mapping)], posterior
        ),
        *_build_closed_form_table(marginals),
        *_build_undefined_notes(marginals),
        *notes,
        format_repeats_note(posterior.scenario),
        format_evidence_summary(posterior),
    ]


def _build_closed_form_table(marginals: Sequence[tuple[str, object]]) -> list[Block]:
    rows = [[key, call] for key, marginal in marginals if (call := getattr(marginal, "closed_form", None))]
    return [TextTable(["variable", "distribution"], rows, "ll")] if rows else []


def _build_undefined_notes(marginals: Sequence[tuple[str, object]]) -> list[Block]:
    probabilities = ((key, getattr(marginal, "undefined_probability", 0)) for key, marginal in marginals)
    return [
        f"{key} is undefined with probability {format_number(probability)}: its parameters are invalid there."
        + " The figures above are conditional on valid parameters." * (probability < 1)
        for key, probability in probabilities
        if probability
    ]


def build_most_probable_blocks(map_state: MostProbable) -> list[Block]:
    probability = _format_exact_or_rounded(map_state.probability, map_state.log_probability)
    table = TextTable(["variable", "state"], list(map_state.items()), "ll")
    return [f"Most probable together, with probability {probability}:", table]


def _get_cubature_error(posterior: Posterior) -> float:
    """Return the error that limits the displayed digits: that of cubature, and zero for any other method."""
    return posterior.error if posterior.method.startswith("cubature") else 0.0


def format_method(posterior: Posterior) -> str:
    if error := _get_cubature_error(posterior):
        return f"{posterior.method}, to within {error:.2g} (four standard errors)"
    return posterior.method + (f", to within {posterior.error:.0e}" if posterior.error else "")


def _get_state_probabilities(posterior: Posterior, key: str, marginal: Any) -> Mapping[str, Any]:
    """Return the probability of each state, or of each value of a count with a small support; otherwise empty."""
    if isinstance(marginal, Mapping):
        return marginal
    if marginal.undefined_probability == 1:
        return {}
    support = posterior.scenario.resolve_quantity(key).variable.support
    return {str(value): float(marginal.density(value)) for value in support} if is_small_support(support) else {}


def _build_state_table(marginals: Sequence[tuple[str, Mapping[str, Any]]], error: float) -> list[Block]:
    def format_cells(probabilities: Iterable[Any]) -> list[str]:
        return [format_estimate(p, error) for p in probabilities] if error else format_probabilities(probabilities)

    rows = [
        ["" if index else name, state, text]
        for name, marginal in marginals
        for index, (state, text) in enumerate(zip(marginal, format_cells(marginal.values()), strict=True))
    ]
    cells = [p for _, marginal in marginals for p in marginal.values()]
    header, bars = ["variable", "state", "probability"], [float(p) for p in cells]
    if not any(isinstance(p, Fraction) for p in cells):
        return [TextTable(header, rows, "llr", bars)] if rows else []
    exact = [[*row, _format_fraction(p)] for row, p in zip(rows, cells, strict=True)]
    too_long = any(p.denominator >= MAX_DENOMINATOR for p in cells)
    return [
        TextTable([*header, "exactly"], exact, "llrl", bars),
        "--json and to_dict() give the long fractions in full." if too_long else "",
    ]


def _format_estimates(marginal: Any, quantiles: Sequence[float], error: float) -> list[str]:
    """Format the moments and `quantiles` to the digits that hold, given the `error` of a probability."""
    error = min(error, QUANTILES[0] / 2)
    widths = (marginal.quantile([q + error for q in QUANTILES]) - marginal.quantile([q - error for q in QUANTILES])) / 2
    errors = [*(marginal.moment_errors or (0, 0)), *(widths * (not marginal.integer))]
    return list(map(format_estimate, [marginal.mean, marginal.sd, *quantiles], errors, strict=True))


def _build_numeric_table(marginals: Sequence[tuple[str, Any]], posterior: Posterior) -> list[Block]:
    header = ["variable", "mean", "sd", *(f"{100 * q:g}%" for q in QUANTILES)]
    rows, marginals = [], [(name, marginal) for name, marginal in marginals if marginal.undefined_probability < 1]
    for name, marginal in marginals:
        quantiles = [float(marginal.quantile(q)) for q in QUANTILES]
        if (marginal.moment_errors or marginal.mean is None) and (error := _get_cubature_error(posterior)):
            rows.append([name, *_format_estimates(marginal, quantiles, error)])
            continue
        spread = (quantiles[-1] - quantiles[0]) / 4
        quantile_cells = [format_number_at_scale(quantile, spread) for quantile in quantiles]
        rows.append([name, format_number_at_scale(marginal.mean, spread), format_number(marginal.sd), *quantile_cells])
    missing = any(marginal.mean is None or marginal.sd is None for _, marginal in marginals)
    note = "'none': the tails are so heavy that this moment does not exist." if missing else ""
    return [TextTable(header, rows, "lrrrrr"), note] if rows else []


def _format_fraction(p: Fraction) -> str:
    if p.denominator < MAX_DENOMINATOR:
        return str(p)
    return f"({math.floor(math.log10(p.denominator)) + 1:,} digits)"


def _format_exact_or_rounded(p: float | Fraction, logarithm: float) -> str:
    return str(p) if isinstance(p, Fraction) and p.denominator < MAX_DENOMINATOR else format_from_log(logarithm)


def format_evidence_summary(posterior: Posterior) -> str:
    scenario, evidence = posterior.scenario, ""
    if scenario.improper_names:
        evidence = "No log evidence, since a prior is improper. "
    elif scenario.evidence or scenario.factors or scenario.data is not None:
        total = _format_exact_or_rounded(posterior.evidence_probability, posterior.log_evidence)
        label = "Partition function" if scenario.factors else "Evidence"
        evidence = f"{label} {total} (log {format_number(posterior.log_evidence, 7)}). "
        if error := _get_cubature_error(posterior):
            evidence = f"Log evidence {format_estimate(posterior.log_evidence, error)}. "
    return f"{evidence}Method: {format_method(posterior)}."
