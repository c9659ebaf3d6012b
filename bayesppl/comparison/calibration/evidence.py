"""The observation process: the evidence that a scenario would have, had its variables taken other values."""

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from bayesppl.spec.ir.evidence import Evidence, IntervalEvidence, LikelihoodEvidence, PointEvidence, SetEvidence
from bayesppl.spec.ir.variables import ParametricCPD, Variable
from bayesppl.spec.scenario import Scenario


def get_element_evidence(scenario: Scenario, variable: Variable) -> tuple[np.ndarray, Mapping[int, Evidence]]:
    """Return the observed values, with axis (element,) and NaN for none, and the other evidence by element index."""
    if variable.plate:
        observations = scenario.observations[variable.name]
        return observations.values, observations.partial
    evidence = scenario.evidence.get(variable.name)
    if isinstance(evidence, PointEvidence):
        return np.array([evidence.value], float), {}
    return np.array([np.nan]), {} if evidence is None else {0: evidence}


def is_censoring(scenario: Scenario, variable: Variable, evidence: Evidence) -> bool:
    """Return whether a value outside `evidence` is observed exactly, as a survival time is before its cutoff."""
    if isinstance(evidence, SetEvidence):
        return not variable.states
    is_childless = variable.name not in scenario.network.child_by_parent and variable.initial_cpd is None
    is_measurement = bool(variable.plate) and is_childless and isinstance(variable.cpd, ParametricCPD)
    return isinstance(evidence, IntervalEvidence) and is_measurement


def simulate_partial_evidence(
    scenario: Scenario, variable: Variable, evidence: Evidence, value: float, rng: np.random.Generator
) -> Evidence:
    """Return `evidence` if the simulated `value` produces it, and otherwise the evidence that it produces instead.

    The outcomes partition the sample space, so the likelihood of each is the one that its record states.
    """
    if isinstance(evidence, LikelihoodEvidence):
        probabilities = [Fraction(weight) / max(evidence.weights) for weight in evidence.weights]
        is_produced = rng.random() < probabilities[int(value)]
        return evidence if is_produced else LikelihoodEvidence(tuple(1 - item for item in probabilities))
    assert isinstance(evidence, SetEvidence | IntervalEvidence)
    if value in evidence.values if isinstance(evidence, SetEvidence) else evidence.low <= value <= evidence.high:
        return evidence
    if is_censoring(scenario, variable, evidence):
        return PointEvidence(value)
    if isinstance(evidence, SetEvidence):
        return SetEvidence(tuple(state for state in range(len(variable.states)) if state not in evidence.values))
    if value < evidence.low:
        return IntervalEvidence(high=evidence.low - 1 if variable.is_integer else math.nextafter(evidence.low, value))
    return IntervalEvidence(low=evidence.high + 1 if variable.is_integer else math.nextafter(evidence.high, value))
