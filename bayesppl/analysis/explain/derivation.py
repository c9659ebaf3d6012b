"""Derives one marginal: Bayes' rule, sequential updates, evidence influence and parameter sensitivity."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bayesppl.analysis.explain.binning import Binning
from bayesppl.analysis.explain.evidence_subsets import MAX_UPDATE_STEPS, EvidenceItem, SubsetSolver
from bayesppl.analysis.explain.frequencies import compute_natural_frequencies
from bayesppl.analysis.explain.influence import find_sensitive_cells, rank_by_influence
from bayesppl.analysis.explain.records import Belief, Derivation, Influence, UpdateStep
from bayesppl.analysis.explain.total_probability import expand_total_probability
from bayesppl.analysis.marginals import has_states
from bayesppl.analysis.probability_value import ProbabilityValue
from bayesppl.exact.posterior import Posterior
from bayesppl.spec.ir.evidence import TargetEvidence
from bayesppl.spec.scenario import Scenario

BeliefExtractor = Callable[[Posterior], Belief]


def build_derivation(name: str, scenario: Scenario, solver: SubsetSolver) -> Derivation:
    """Build the derivation of `name`. `scenario` is the scenario before preprocessing."""
    is_numeric = not has_states(solver.posterior[name])
    prior_marginals = solver.solve_subset(())
    extract_belief = (
        _build_numeric_extractor(name, prior_marginals, solver.posterior)
        if is_numeric
        else _build_state_extractor(name, solver)
    )
    prior, posterior = (
        None if prior_marginals is None else extract_belief(prior_marginals),
        extract_belief(solver.posterior),
    )
    evidence = solver.get_evidence_probability(solver.posterior)
    product = {state: p * evidence for state, p in posterior.states.items()}
    target_state = _select_target_state(posterior)
    is_event = all(item.is_event for item in solver.items)
    step_items = _select_step_items(solver, name, target_state)
    has_target = any(isinstance(item_evidence, TargetEvidence) for item_evidence in scenario.evidence.values())
    return Derivation(
        name=name,
        is_numeric=is_numeric,
        prior=prior,
        likelihood={state: product[state] / p for state, p in prior.states.items()} if prior else {},
        product=product,
        evidence=evidence,
        posterior=posterior,
        followed=target_state,
        frequencies=compute_natural_frequencies(prior.states, product, evidence) if prior and is_event else None,
        average=expand_total_probability(name, scenario, solver.posterior),
        steps=tuple(_iter_update_steps(solver, step_items, extract_belief)),
        influences=_compute_influences(solver, step_items, extract_belief, target_state),
        # The slopes omit that a changed cell also changes the weights fitted to `target` evidence.
        sensitivities=find_sensitive_cells(solver.posterior, name, target_state)
        if scenario.is_discrete and not has_target
        else (),
    )


def _build_numeric_extractor(name: str, prior: Posterior | None, posterior: Posterior) -> BeliefExtractor:
    support = posterior.scenario.resolve_quantity(name).variable.support
    binning = Binning.from_marginal(posterior[name], None if prior is None else prior[name], support)

    def extract_belief(conditional: Posterior) -> Belief:
        marginal: Any = conditional[name]
        return Belief(binning.compute_masses(marginal), marginal.mean, marginal.sd)

    return extract_belief


def _build_state_extractor(name: str, solver: SubsetSolver) -> BeliefExtractor:
    def extract_belief(conditional: Posterior) -> Belief:
        states = {state: ProbabilityValue.from_number(p) for state, p in conditional[name].items()}
        scenario = conditional.scenario
        may_have_underflowed = any(value.is_zero and value.exact is None for value in states.values())
        is_free = name not in scenario.evidence and name not in scenario.interventions
        if may_have_underflowed and scenario.is_discrete and is_free and conditional is solver.posterior:
            # The log evidence given each state distinguishes an exact zero from an underflow.
            _, log_evidences = solver.updater.predict_codes({name: np.arange(len(states), dtype=np.int32)}, (name,))
            for state, log in zip(list(states), log_evidences.tolist(), strict=True):
                if states[state].is_zero:
                    states[state] = ProbabilityValue(log - conditional.log_evidence)
        return Belief(states)

    return extract_belief


def _select_target_state(posterior: Belief) -> str:
    """Return the most probable state; of two states, the affirmative one (`yes`) or else the first."""
    possible = [state for state, p in posterior.states.items() if p.log > -math.inf]
    if len(posterior.states) == 2:
        return max(possible, key=lambda state: state.casefold() in ("yes", "true", "1"))
    return max(possible, key=lambda state: posterior.states[state].log)


def _select_step_items(solver: SubsetSolver, name: str, target_state: str) -> Sequence[EvidenceItem]:
    """Return the items that get their own update step: all of them in order, or the most influential."""
    if len(solver.items) <= MAX_UPDATE_STEPS:
        return solver.items
    ranked = rank_by_influence(solver, name, target_state) if solver.scenario.is_discrete else solver.items
    return ranked[: MAX_UPDATE_STEPS - 1]


def _iter_update_steps(
    solver: SubsetSolver, step_items: Sequence[EvidenceItem], extract_belief: BeliefExtractor
) -> Iterator[UpdateStep]:
    """Yield the sequential updates. An item that leaves no exact answer is merged into the next step."""
    remaining_items = [item for item in solver.items if item not in step_items]
    applied_items: list[EvidenceItem] = []
    pending: list[EvidenceItem] = []
    for group in [*([item] for item in step_items), *([remaining_items] if remaining_items else [])]:
        pending += group
        conditional = solver.solve_subset([*applied_items, *pending])
        if conditional is None:
            continue
        first, is_alone = pending[0], len(pending) == 1
        yield UpdateStep(
            first.label if is_alone else f"{len(pending):,} {'more ' if applied_items else ''}findings",
            extract_belief(conditional),
            solver.get_evidence_probability(conditional),
            all(item.is_event for item in pending),
            first.complement_label if is_alone else "otherwise",
        )
        applied_items, pending = applied_items + pending, []


def _compute_influences(
    solver: SubsetSolver, step_items: Sequence[EvidenceItem], extract_belief: BeliefExtractor, target_state: str
) -> tuple[Influence, ...]:
    if len(solver.items) < 2:
        return ()
    influences, full_belief = [], extract_belief(solver.posterior)
    for item in {entry.label: entry for entry in step_items}.values():  # Equal repeats have equal influence.
        conditional = solver.solve_subset(other for other in solver.items if other is not item)
        if conditional is not None:
            without = extract_belief(conditional)
            influences.append(Influence(item.label, without, _compute_change(without, full_belief, target_state)))
    return tuple(sorted(influences, key=lambda entry: -round(abs(np.nan_to_num(entry.change, nan=1e300)), 12)))


def _compute_change(before: Belief, after: Belief, target_state: str) -> float:
    if after.mean is None:
        start, end = float(before.states[target_state]), float(after.states[target_state])
    else:
        start, end = math.nan if before.mean is None else before.mean, after.mean
    return 0.0 if math.isclose(start, end, rel_tol=1e-12) else end - start
