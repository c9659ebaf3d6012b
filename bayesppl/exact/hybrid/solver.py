"""Entry point of exact inference for scenarios that are not plain discrete networks."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bayesppl.errors import (
    BayespplError,
    ImpossibleEvidenceError,
    NoExactAnswerError,
    build_no_exact_answer_error,
    format_name_list,
)
from bayesppl.exact.conflicts import find_minimal_conflict
from bayesppl.exact.hybrid.engine.decomposition import group_element_indices
from bayesppl.exact.hybrid.engine.propriety import (
    check_improper_priors_have_evidence,
    check_tail_decay,
    draw_interior_points,
)
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import CASE_PLATE, REPLICATE_PLATE, get_spec_name, lower_scenario
from bayesppl.exact.hybrid.model.nodes import EMPTY_INDEX, ElementKey, LoweredModel
from bayesppl.exact.hybrid.posterior import HybridPosterior, RationalPosterior
from bayesppl.exact.hybrid.queries.dispatcher import QueryDispatcher
from bayesppl.exact.hybrid.queries.impossible_atoms import exclude_impossible_atoms
from bayesppl.exact.hybrid.queries.joint_propriety import check_joint_tail_decay
from bayesppl.spec.scenario import Scenario


@np.errstate(all="ignore")
def solve_hybrid(scenario: Scenario, fractions: bool = False, evaluates_queries: bool = True) -> HybridPosterior:
    """Compute the posterior of a scenario with numeric variables, plates or uncertain tables.

    Args:
        scenario: The model, the evidence and the queries.
        fractions: Whether state probabilities and the evidence probability are `Fraction`s.
        evaluates_queries: Whether to evaluate the scenario's queries now, which raises their errors early.

    Returns:
        The posterior.

    Raises:
        ImpossibleEvidenceError: If the evidence provably has probability zero.
        NoExactAnswerError: If no elimination plan is within the limits, or quadrature does not converge.
        BayespplError: If the model has no valid assignment, or `fractions` is set and the result is not rational.
    """
    posterior_class = RationalPosterior if fractions else HybridPosterior
    posterior = posterior_class(scenario)
    if posterior.log_normalizer == -math.inf and (scenario := exclude_impossible_atoms(scenario)).impossible_atoms:
        posterior = posterior_class(scenario)
    if math.isnan(posterior.log_normalizer) or posterior.log_normalizer == math.inf:
        raise build_no_exact_answer_error("the density of the evidence overflows floating point")
    if not posterior.log_normalizer > -math.inf:
        raise _diagnose_zero_evidence(scenario)
    if evaluates_queries:
        posterior.evaluate_queries()
    return posterior


@np.errstate(all="ignore")
def check_proper_posterior(scenario: Scenario) -> None:
    """Raise BayespplError if the posterior is found to be improper. This plans the model, but integrates nothing."""
    with suppress(NoExactAnswerError):
        model = lower_scenario(scenario)
        check_improper_priors_have_evidence(model)
        check_joint_tail_decay(model)
    with suppress(NoExactAnswerError):
        model = lower_scenario(scenario)
        dispatcher = QueryDispatcher(model, {})
        for density in dispatcher.evidence_decomposition.get_densities():
            if not any(model.nodes[name].improper_mask.any() for name in density.plan.latent):
                continue
            check_tail_decay(density, dispatcher.context.intervals)
            # Each rule checks its own variables when it runs.
            density.compute_log_density(draw_interior_points(density, dispatcher.context.intervals))


def _diagnose_zero_evidence(scenario: Scenario) -> BayespplError:
    """Return the error for evidence of zero probability, naming a minimal conflicting subset."""
    model = lower_scenario(scenario)
    observed = [
        (name, element_index)
        for name, node in model.nodes.items()
        for element_index in sorted({*np.flatnonzero(~node.unknown_mask).tolist(), *node.evidence})
        if node.cpds and node.plate != REPLICATE_PLATE
    ]

    def is_conflicting(elements: Sequence[ElementKey]) -> bool:
        try:
            return not QueryDispatcher(_restrict_evidence(model, elements), {}).log_normalizer > -math.inf
        except NoExactAnswerError:  # A subset can be intractable. Retaining the observation keeps the conflict valid.
            return False

    origin = f"{scenario.origin}: " if scenario.origin else ""
    if is_conflicting([]):
        return BayespplError(
            f"{origin}no values satisfy the model even without evidence; "
            "check for a parameter that is always invalid, or a row of `p` that never sums to 1"
        )
    element_by_id = {str(element): element for element in observed}
    conflict_ids = find_minimal_conflict(
        list(element_by_id),
        lambda element_ids: is_conflicting([element_by_id[element_id] for element_id in element_ids]),
    )
    conflict = [element_by_id[element_id] for element_id in conflict_ids]
    keys = tuple(dict.fromkeys(_format_element_key(scenario, model, element) for element in conflict))
    evidence_text = format_name_list(
        key if key.startswith("the cases") else scenario.format_evidence(key) for key in keys
    )
    if not _is_provably_impossible(_restrict_evidence(model, conflict), conflict):
        return build_no_exact_answer_error(
            f"quadrature found no values at which {evidence_text} has positive density; the evidence may be impossible"
        )
    problem, remedy = ("cannot happen", "it") if len(keys) == 1 else ("cannot happen together", "one of them")
    message = (
        f"{origin}the evidence is impossible: {evidence_text} {problem}. Drop or change {remedy}, or change the model"
    )
    return ImpossibleEvidenceError(message, keys)


def _restrict_evidence(model: LoweredModel, elements: Sequence[ElementKey]) -> LoweredModel:
    """Return `model` with evidence on `elements` only."""
    retained_indices, nodes = group_element_indices(elements), dict(model.nodes)
    for name, node in model.nodes.items():
        if node.cpds:
            element_indices, known_values = retained_indices.get(name, EMPTY_INDEX), np.full(node.size, np.nan)
            known_values[element_indices] = node.known_values[element_indices]
            evidence = {
                element_index: node.evidence[element_index]
                for element_index in element_indices.tolist()
                if element_index in node.evidence
            }
            nodes[name] = replace(node, known_values=known_values, evidence=evidence)
    return replace(model, nodes=nodes)


def _is_provably_impossible(model: LoweredModel, conflict: Sequence[ElementKey]) -> bool:
    """Return whether an observed value is out of bounds or the zero is exact. Quadrature alone proves nothing."""
    intervals = IntervalAnalysis(model)
    for name, element_index in conflict:
        (low, high), value = intervals.bound_element(name, element_index), model.nodes[name].known_values[element_index]
        if low > high or value < low or value > high:
            return True
    return not any(density.plan.axes for density in QueryDispatcher(model, {}).evidence_decomposition.get_densities())


def _format_element_key(scenario: Scenario, model: LoweredModel, element: ElementKey) -> str:
    name = get_spec_name(element[0])
    if model.nodes[element[0]].plate == CASE_PLATE:
        return f"the cases' values of {name}"
    return f"{name}[{scenario.get_element_labels(name)[element[1]]}]" if scenario.variables[name].plate else name
