"""Builds a probability tree: a branch for each state, then one for each evidence item and its complement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bayesppl.analysis.explain.records import Derivation, StateProbabilities, TotalProbability, UpdateStep
from bayesppl.analysis.probability_value import ProbabilityValue
from bayesppl.errors import BayespplError
from bayesppl.render.derivation_format import (
    format_fractions_with_decimals,
    group_other_states,
    select_displayed_states,
)

MAX_STATES = 6
MAX_LEVELS = 3


@dataclass(eq=False)
class Branch:
    """`conditional_probability` is given the ancestors, and `path_probability` is the product along the path."""

    label: str
    conditional_probability: ProbabilityValue
    path_probability: ProbabilityValue
    children: list[Branch] = field(default_factory=list)
    is_ruled_out: bool = False
    posterior: str = ""


def build_branches(derivation: Derivation) -> list[Branch]:
    """Return the root's branches. Without evidence, the tree runs from the variable's parents to its states."""
    if derivation.prior is None:
        raise BayespplError(f"{derivation.name} has no exact prior, so there is no tree to draw; try the plot 'bars'")
    if derivation.average is not None and not derivation.steps:
        return _branch_on_parents(derivation, derivation.average)
    return _branch_on_evidence(derivation, derivation.prior.states)


def _branch_on_evidence(derivation: Derivation, priors: StateProbabilities) -> list[Branch]:
    states = select_displayed_states(derivation, len(priors) if derivation.is_numeric else MAX_STATES)
    posterior = group_other_states(derivation.posterior.states, states)
    texts = dict(zip(posterior, format_fractions_with_decimals(list(posterior.values())), strict=True))
    steps = _merge_steps(derivation.steps, MAX_LEVELS if len(states) <= MAX_STATES else 1)
    joints = [
        {s: p * step.evidence for s, p in group_other_states(step.belief.states, states).items()} for step in steps
    ]
    branches = []
    for state, prior in group_other_states(priors, states).items():
        if prior.is_zero:
            continue
        leaf = Branch(derivation.format_label(state) if state in states else state, prior, prior)
        branches.append(leaf)
        for step, joint in zip(steps, joints, strict=True):
            if not leaf.path_probability.is_zero:
                leaf = _append_step(leaf, step, joint.get(state, ProbabilityValue(math.nan)))
        leaf.posterior = texts.get(state, "-")
    return branches


def _append_step(leaf: Branch, step: UpdateStep, path: ProbabilityValue) -> Branch:
    """Append the evidence item and, if it is an event, its complement; return the item's branch."""
    observed = Branch(step.finding, path / leaf.path_probability, path)
    leaf.children.append(observed)
    complement = (
        1 - observed.conditional_probability.exact
        if observed.conditional_probability.exact is not None
        else -math.expm1(min(observed.conditional_probability.log, 0))
    )
    if step.is_event and complement > (1e-12 if observed.conditional_probability.exact is None else 0):
        leaf.children.append(
            Branch(
                step.otherwise,
                ProbabilityValue.from_number(complement),
                leaf.path_probability * ProbabilityValue.from_number(complement),
                is_ruled_out=True,
            )
        )
    return observed


def _merge_steps(steps: Sequence[UpdateStep], max_count: int) -> Sequence[UpdateStep]:
    if len(steps) <= max_count:
        return steps
    is_event = all(step.is_event for step in steps)
    kept = steps[: max_count - 1] if is_event else ()
    label = "the other findings" if kept else "all findings"
    return [*kept, replace(steps[-1], finding=label, is_event=is_event, otherwise="otherwise")]


def _branch_on_parents(derivation: Derivation, average: TotalProbability) -> list[Branch]:
    states = select_displayed_states(
        derivation, 3 if len(average.terms) <= MAX_STATES else 1 + (len(derivation.product) == 2)
    )
    return [
        Branch(
            ", ".join(map("=".join, zip(average.over, term.states, strict=True))),
            term.weight,
            term.weight,
            [
                Branch(
                    derivation.format_label(state) if state in states else state, probability, term.weight * probability
                )
                for state, probability in group_other_states(term.conditional, states).items()
                if not probability.is_zero
            ],
        )
        for term in average.terms
    ]
