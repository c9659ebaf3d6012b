"""Builds the blocks of an Explanation."""

import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bayesppl.analysis.explain.records import Explanation
from bayesppl.analysis.marginals import has_states
from bayesppl.render.blocks import Block, Heading, TextTable, format_count
from bayesppl.render.number_format import format_moments, format_number, format_probabilities
from bayesppl.render.views.derivation import build_derivation_blocks
from bayesppl.render.views.posterior import format_method
from bayesppl.render.views.scenario import build_header_blocks, format_repeats_note
from bayesppl.spec.ir.evidence import TargetEvidence

if TYPE_CHECKING:
    from bayesppl.exact.hybrid.queries.method_summary import ConjugateUpdate

MAX_MARGINALS = 10
MAX_UPDATES = 12


def build_explanation_blocks(explanation: Explanation) -> list[Block]:
    derivations = explanation.workings.values()
    return [
        *build_header_blocks(explanation.scenario),
        *_build_notes(explanation),
        *_build_update_blocks(explanation.updates),
        *(
            block
            for index, derivation in enumerate(derivations)
            for block in build_derivation_blocks(derivation, defines_terms=index == 0)
        ),
        *_build_other_marginal_blocks(explanation),
        f"Method: {format_method(explanation.posterior)}.",
    ]


def _build_notes(explanation: Explanation) -> list[Block]:
    scenario = explanation.scenario
    return [
        "" if explanation.findings else "Nothing is observed, so the answer is the prior.",
        format_repeats_note(scenario),
        "The prior is what the cases teach." if scenario.cases is not None and explanation.findings else "",
        *(
            f"The target on {name} is shown as the likelihood that brings {name} to it (Jeffrey's rule)."
            for name, evidence in scenario.evidence.items()
            if isinstance(evidence, TargetEvidence)
        ),
    ]


def _build_update_blocks(updates: Sequence[ConjugateUpdate]) -> list[Block]:
    if not updates:
        return []
    rows = [
        [
            "" if index else update.name,
            "" if index else update.family,
            parameter,
            format_number(update.prior.get(parameter), 7),
            _format_change(update.prior.get(parameter), after),
            format_number(after, 7),
        ]
        for update in updates[:MAX_UPDATES]
        for index, (parameter, after) in enumerate(update.posterior.items())
    ]
    hidden = len(updates) - MAX_UPDATES
    return [
        Heading("Conjugate update"),
        "The posterior has the prior's family, with new parameters:",
        TextTable(["variable", "family", "parameter", "prior", "change", "posterior"], rows, "lllrrr"),
        f"{format_count(hidden, 'more update')} not shown; --json gives them all." if hidden > 0 else "",
    ]


def _format_change(before: float | None, after: float) -> str:
    return "" if before is None else f"{'+' if after >= before else ''}{format_number(after - before, 7)}"


def _build_other_marginal_blocks(explanation: Explanation) -> list[Block]:
    others = [key for key in explanation.ranked_keys if key not in explanation.workings]
    if not others:
        return []
    prior, posterior = explanation.prior, explanation.posterior
    rows = [
        _build_marginal_row(key, None if prior is None else prior[key], posterior[key])
        for key in others[:MAX_MARGINALS]
    ]
    table = TextTable(["", "prior", "posterior"], rows, "lrr")
    if not explanation.findings:
        table = TextTable(["", "prior"], [row[:2] for row in rows], "lr")
    order = ", those that the evidence moved most first" if explanation.findings and prior is not None else ""
    hidden = f"{format_count(len(others) - len(rows), 'more answer')} not shown. " if len(others) > len(rows) else ""
    return [
        Heading(f"Other answers{order}"),
        table,
        f"{hidden}Ask for one, as in --ask {shlex.quote(others[0])}, to see its working.",
    ]


def _build_marginal_row(key: str, prior: Any, posterior: Any) -> list[str]:
    """Build the row of one marginal; of named states, it shows the one whose probability rose most."""
    if not has_states(posterior) and posterior.mean is None:
        return [
            f"{key}: median",
            *("-" if item is None else format_number(item.quantile(0.5)) for item in (prior, posterior)),
        ]
    if not has_states(posterior):
        return [f"{key}: mean ± sd", "-" if prior is None else format_moments(prior), format_moments(posterior)]
    state = max(posterior, key=lambda item: (round(posterior[item] - (prior or posterior)[item], 12), posterior[item]))
    return [
        f"P({key}={state})",
        "-" if prior is None else _format_state_probability(prior, state),
        _format_state_probability(posterior, state),
    ]


def _format_state_probability(marginal: Mapping[str, Any], state: str) -> str:
    return format_probabilities(marginal.values())[list(marginal).index(state)]
