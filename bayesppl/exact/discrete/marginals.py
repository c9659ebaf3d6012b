"""Probability of the evidence, and single-variable posterior marginals."""

import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from bayesppl.errors import NoExactAnswerError
from bayesppl.exact.contraction.cutset import MAX_FLOP_COUNT
from bayesppl.exact.contraction.semirings import compute_fraction_log
from bayesppl.exact.discrete.circuit import Circuit, Conditions
from bayesppl.exact.discrete.planner import CircuitPlanner

# Cost of planning one step, in multiplications.
PLANNING_FLOPS_PER_STEP = 50_000


class Marginals(NamedTuple):
    """Result of a marginal query. `spans[name]` holds the variable's states and its range in `probabilities`."""

    spans: Mapping[str, tuple[tuple[str, ...], int, int]]
    probabilities: list[float | Fraction]
    log_evidence: float
    rational_evidence: Fraction | None
    flop_count: int


def evaluate_circuit(
    circuit: Circuit, conditions: Conditions, factor_indices: np.ndarray, fractions: bool, use_numba: bool = False
) -> tuple[float, Fraction | None, np.ndarray]:
    """Return the log evidence, the rational evidence (None unless `fractions`) and the concatenated marginals."""
    if fractions:
        tables, fixed_states = circuit.build_rational_tables(conditions), circuit.get_fixed_states(conditions)
        total, probabilities = circuit.contraction.compute_rational_marginals(
            tables, factor_indices.tolist(), fixed_states
        )
        return compute_fraction_log(total), total, probabilities
    log_total, probabilities = circuit.contraction.compute_marginals(
        circuit.build_factor_values(conditions), factor_indices, use_numba
    )
    return log_total, None, probabilities


def compute_marginals(
    planner: CircuitPlanner,
    conditions: Conditions,
    names: Sequence[str] | None,
    fractions: bool,
    use_numba: bool = False,
) -> Marginals:
    """Compute the marginals of at least `names`, or of all variables if `names` is None."""
    try:
        if fractions:  # Rational arithmetic costs far more than planning, so always prune the network.
            circuit = planner.get_circuit(
                planner.build_signature(conditions, planner.variables if names is None else names)
            )
        else:
            circuit = planner.select_circuit(conditions, names)
    except NoExactAnswerError as budget_error:
        circuits = _build_separate_circuits(
            planner, conditions, planner.variables if names is None else names, budget_error
        )
        return _merge_marginals(
            [_compute_circuit_marginals(circuit, conditions, fractions, use_numba) for circuit in circuits]
        )
    return _compute_circuit_marginals(circuit, conditions, fractions, use_numba)


def _compute_circuit_marginals(circuit: Circuit, conditions: Conditions, fractions: bool, use_numba: bool) -> Marginals:
    log_evidence, rational_evidence, probabilities = evaluate_circuit(
        circuit, conditions, circuit.indicator_factors, fractions, use_numba
    )
    if not (conditions.evidence or circuit.table_factors):  # The total is exactly 1; remove the rounding error.
        log_evidence = 0.0
    return Marginals(
        circuit.spans, probabilities.tolist(), log_evidence, rational_evidence, circuit.contraction.flop_count
    )


def _build_separate_circuits(
    planner: CircuitPlanner,
    conditions: Conditions,
    names: Collection[str],
    budget_error: NoExactAnswerError,
) -> list[Circuit]:
    """Build one circuit for each queried sink variable, or raise `budget_error` if that also exceeds the budget.

    An unobserved sink connects its parents only in a circuit that contains it, so separate circuits can have
    a much smaller treewidth.
    """
    parents = [
        parent for name in names if name not in conditions.interventions for parent in planner.variables[name].parents
    ]
    ancestors = planner.find_ancestors(
        [*parents, *conditions.evidence, *planner.factor_variables], conditions.interventions
    )
    sinks = [name for name in names if name not in ancestors]
    if len(sinks) < 2:
        raise budget_error from None
    circuits, flop_count = [], 0
    for name in reversed(sinks):
        circuits.append(planner.get_circuit(planner.build_signature(conditions, [name])))
        contraction = circuits[-1].contraction
        flop_count += contraction.flop_count + PLANNING_FLOPS_PER_STEP * len(contraction.plan.steps)
        if flop_count / len(circuits) * len(sinks) > MAX_FLOP_COUNT:
            raise budget_error from None
    return circuits


def _merge_marginals(results: list[Marginals]) -> Marginals:
    spans, probabilities = {}, list[float | Fraction]()
    for result in results:
        for name, (states, start, end) in result.spans.items():
            if name not in spans:
                spans[name] = states, len(probabilities), len(probabilities) + len(states)
                probabilities += result.probabilities[start:end]
    return results[0]._replace(
        spans=spans, probabilities=probabilities, flop_count=sum(result.flop_count for result in results)
    )


def is_impossible(planner: CircuitPlanner, conditions: Conditions) -> bool:
    """Return whether the evidence in `conditions` has probability zero."""
    log_evidence, _, _ = evaluate_circuit(
        planner.select_circuit(conditions, ()), conditions, np.arange(0), fractions=False
    )
    return log_evidence == -math.inf
