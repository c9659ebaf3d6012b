"""Diagnosis of zero-probability evidence in a discrete network."""

from typing import TYPE_CHECKING

from bayesppl.errors import ImpossibleEvidenceError, NoExactAnswerError, format_name_list
from bayesppl.exact.conflicts import find_minimal_conflict
from bayesppl.exact.discrete.circuit import Conditions
from bayesppl.exact.discrete.marginals import is_impossible
from bayesppl.exact.discrete.planner import CircuitPlanner

if TYPE_CHECKING:
    from bayesppl.spec.scenario import Scenario


def build_impossible_evidence_error(planner: CircuitPlanner, scenario: Scenario) -> ImpossibleEvidenceError:
    """Build an error that names a minimal conflicting subset of the evidence and the relevant interventions."""

    def is_conflict(names: list[str]) -> bool:
        evidence = {name: scenario.evidence[name] for name in names}
        try:
            return is_impossible(planner, Conditions(evidence, scenario.interventions))
        except NoExactAnswerError:
            # Removing evidence can increase the cost. Keeping the item yields a valid, possibly larger, conflict.
            return False

    prefix = f"{scenario.origin}: " if scenario.origin else ""
    if scenario.factors and is_conflict([]):
        return ImpossibleEvidenceError(
            f"{prefix}the product of the factors is 0 at every assignment, even without evidence; change a zero",
            (),
        )
    conflict = find_minimal_conflict(list(scenario.evidence), is_conflict)
    evidence_text = format_name_list(map(scenario.format_evidence, conflict))
    ancestors = planner.find_ancestors(conflict, scenario.interventions)
    interventions = [
        f"{name}={scenario.variables[name].states[int(state)]}"
        for name, state in scenario.interventions.items()
        if name in ancestors
    ]
    intervention_text = f" after do {format_name_list(interventions)}" if interventions else ""
    problem, subset = ("cannot happen", "it") if len(conflict) == 1 else ("cannot happen together", "one of them")
    return ImpossibleEvidenceError(
        f"{prefix}the evidence is impossible: {evidence_text} {problem}{intervention_text}. "
        f"Drop or change {subset}, or replace the zero in the tables that rules this out",
        tuple(conflict),
    )
