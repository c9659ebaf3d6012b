"""Expands a marginal by the law of total probability."""

import math
from itertools import product

from bayesppl.analysis.explain.records import TotalProbability, TotalProbabilityTerm
from bayesppl.analysis.marginals import find_evidence_ancestors
from bayesppl.analysis.probability_value import ProbabilityValue
from bayesppl.exact.posterior import Posterior
from bayesppl.spec.ir.evidence import TargetEvidence
from bayesppl.spec.scenario import Scenario

MAX_TERMS = 12


def expand_total_probability(name: str, scenario: Scenario, posterior: Posterior) -> TotalProbability | None:
    """Expand over the variable with `target` evidence (Jeffrey's rule), or over the parents of a prediction.

    Returns None if neither applies, or if the sum has more than MAX_TERMS terms.
    """
    if not scenario.is_discrete or name in scenario.interventions:
        return None
    targets = tuple(
        key for key, evidence in scenario.evidence.items() if isinstance(evidence, TargetEvidence) and key != name
    )
    summed_names = targets or (() if name in find_evidence_ancestors(scenario) else scenario.variables[name].parents)
    axes = [scenario.variables[summed_name].states for summed_name in summed_names]
    if not summed_names or math.prod(map(len, axes)) > MAX_TERMS:
        return None
    joint = posterior.joint(*summed_names, name)
    terms = []
    for combination in product(*axes):
        cells = {state: joint.get((*combination, state), 0) for state in scenario.variables[name].states}
        weight = ProbabilityValue.from_number(sum(cells.values()))
        if not weight.is_zero:
            terms.append(
                TotalProbabilityTerm(
                    combination, weight, {state: ProbabilityValue.from_number(p) / weight for state, p in cells.items()}
                )
            )
    return TotalProbability(summed_names, tuple(terms))
