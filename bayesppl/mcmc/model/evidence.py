"""Likelihood terms for evidence that an observed PyMC variable cannot represent."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from bayesppl.mcmc.libraries import pm, pt
from bayesppl.mcmc.model.compiled_model import CompiledModel
from bayesppl.mcmc.model.cpds import build_state_probabilities, get_value_dtype, is_deterministic
from bayesppl.mcmc.model.distributions import build_distribution_factory
from bayesppl.mcmc.model.expressions import ExpressionCompiler, make_float_constant
from bayesppl.mcmc.names import make_auxiliary_name
from bayesppl.spec.ir.evidence import (
    Evidence,
    IntervalEvidence,
    LikelihoodEvidence,
    PointEvidence,
    RepeatedEvidence,
    SetEvidence,
)
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.scenario import Scenario

# Up to this many repeated numeric observations become an observed vector. More become a count-weighted Potential.
MAX_EXPANDED_REPEATS = 1_000


def get_point_values(scenario: Scenario, variable: Variable) -> np.ndarray:
    """Return the observed value of each element, with NaN for an unobserved one. A scalar's has no axis."""
    if variable.plate is not None:
        return scenario.observations[variable.name].values
    evidence = scenario.evidence.get(variable.name)
    return np.array(evidence.value if isinstance(evidence, PointEvidence) else np.nan, dtype=np.float64)


def get_partial_evidence(scenario: Scenario, variable: Variable) -> dict[int, Evidence]:
    """Return the evidence that does not fix a value, by element index (0 for a scalar variable)."""
    if variable.plate is not None:
        return dict(scenario.observations[variable.name].partial)
    evidence = scenario.evidence.get(variable.name)
    return {} if evidence is None or isinstance(evidence, PointEvidence) else {0: evidence}


def get_evidence_mask(scenario: Scenario, variable: Variable) -> np.ndarray:
    """Return which elements of `variable` have evidence, with axes (element,)."""
    mask = ~np.isnan(get_point_values(scenario, variable)).ravel()
    mask[list(get_partial_evidence(scenario, variable))] = True
    return mask


def add_evidence_likelihood(compiled: CompiledModel, variable: Variable, evidence: Mapping[int, Evidence]) -> None:
    """Add virtual evidence: an observed Bernoulli whose probability is proportional to each element's likelihood.

    `evidence` is keyed by element index, which is 0 for a scalar variable.
    """
    value, indices = compiled.values[variable.name], np.array(sorted(evidence))
    items = [evidence[index] for index in indices.tolist()]
    if variable.plate is not None:
        value = value[indices]
    if variable.states:
        weights = np.array([compute_state_weights(item, len(variable.states)) for item in items])
        max_weights = weights.max(axis=1, keepdims=True)
        compiled.log_constant += float(np.log(max_weights).sum())
        table = _make_element_constant(weights / max_weights, value)
        probability = table[np.arange(len(items)), value] if value.ndim else table[value]
    else:
        probability = _build_interval_indicator(value, items)
    observed = np.ones(len(items), dtype=np.int64) if value.ndim else np.int64(1)
    pm.Bernoulli(make_auxiliary_name(variable.name, "seen"), p=probability, observed=observed)


def _make_element_constant(array: np.ndarray, value: pt.TensorVariable) -> pt.TensorVariable:
    """Convert `array`, with axes (element, ...), to a constant. The element axis is dropped if `value` is a scalar."""
    return make_float_constant(array if value.ndim else array[0])


def compute_state_weights(evidence: Evidence, state_count: int) -> np.ndarray:
    """Return the likelihood of each state."""
    if isinstance(evidence, LikelihoodEvidence):
        return np.array([float(weight) for weight in evidence.weights])
    assert isinstance(evidence, PointEvidence | SetEvidence), "preprocessing must convert a target into a likelihood"
    weights = np.zeros(state_count)
    weights[np.array(evidence.value if isinstance(evidence, PointEvidence) else evidence.values, dtype=np.int64)] = 1
    return weights


def _build_interval_indicator(value: pt.TensorVariable, items: Sequence[Evidence]) -> pt.TensorVariable:
    """Return 1 where an element of `value` is consistent with its entry in `items`, and 0 elsewhere."""
    unions = [convert_to_intervals(item) for item in items]
    interval_count = max(map(len, unions))
    # Axes (element, interval, lower or upper). Shorter unions are padded with their first interval.
    bounds = np.array([intervals + intervals[:1] * (interval_count - len(intervals)) for intervals in unions])
    indicators = [
        (value >= _make_element_constant(lower, value)) & (value <= _make_element_constant(upper, value))
        for lower, upper in bounds.transpose(1, 2, 0)
    ]
    return reduce(pt.or_, indicators).astype("float64")


def convert_to_intervals(evidence: Evidence) -> list[tuple[float, float]]:
    """Return closed intervals that contain the allowed values. Consecutive integers share one interval."""
    if isinstance(evidence, IntervalEvidence):
        return [(evidence.low, evidence.high)]
    if isinstance(evidence, PointEvidence):
        return [(evidence.value, evidence.value)]
    assert isinstance(evidence, SetEvidence), "likelihood evidence requires a categorical variable"
    intervals: list[tuple[float, float]] = []
    for value in sorted(evidence.values):
        if intervals and value == intervals[-1][1] + 1:
            intervals[-1] = (intervals[-1][0], value)
        else:
            intervals.append((value, value))
    return intervals


def add_repeated_observations(
    compiled: CompiledModel, variable: Variable, compiler: ExpressionCompiler, evidence: RepeatedEvidence
) -> None:
    """Add the likelihood of conditionally independent replicates of `variable`."""
    name, total = make_auxiliary_name(variable.name, "repeats"), sum(evidence.counts)
    values = np.array(evidence.values, dtype=get_value_dtype(variable))
    if variable.states:
        counts = np.zeros(len(variable.states), dtype=np.int64)
        counts[values.astype(np.int64)] = evidence.counts
        pm.Multinomial(name, n=np.int64(total), p=build_state_probabilities(variable, compiler), observed=counts)
        # The spec's likelihood is that of one ordered sequence, without the multinomial coefficient.
        compiled.log_constant -= math.lgamma(total + 1) - sum(math.lgamma(count + 1) for count in evidence.counts)
    elif is_deterministic(variable):
        is_equal = pt.eq(compiled.values[variable.name], values).astype("float64")
        pm.Bernoulli(name, p=is_equal, observed=np.ones(len(values), dtype=np.int64))
    else:
        factory = build_distribution_factory(variable, compiler)
        if total <= MAX_EXPANDED_REPEATS:
            factory.create_variable(name, observed=np.repeat(values, evidence.counts))
        else:
            pm.Potential(name, make_float_constant(evidence.counts) * factory.build_log_density(pt.constant(values)))
