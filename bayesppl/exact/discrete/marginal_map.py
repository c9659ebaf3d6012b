"""Marginal MAP: the most probable joint assignment of some variables, with the others summed out.

Elimination must sum before it maximizes, and this constrained order can have a much larger width: the
auxiliary variables of a noisy-or then connect all its causes. If it exceeds the budget, branch and bound on
the unconstrained plan may still prove an assignment optimal.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from heapq import heappop, heappush
from itertools import count

import numpy as np

from bayesppl.errors import NoExactAnswerError
from bayesppl.exact.contraction.semirings import compute_log
from bayesppl.exact.discrete.circuit import Circuit, Conditions
from bayesppl.exact.discrete.planner import CircuitPlanner

# Search budget, and the fixed overheads of each evaluation and each plan step, in multiplications.
MAX_SEARCH_FLOPS = 4 * 10**9
EVALUATION_OVERHEAD_FLOPS = 100_000
STEP_OVERHEAD_FLOPS = 100
# Log totals that differ by less than this are treated as equal.
LOG_TIE_TOLERANCE = 1e-12


def compute_marginal_map(
    planner: CircuitPlanner, conditions: Conditions, names: Sequence[str], fractions: bool
) -> tuple[list[int], float | Fraction]:
    """Return the MAP state index of each of `names`, and the joint probability of those states and the evidence.

    The probability is a Fraction if `fractions` is set, and a logarithm otherwise.
    """
    try:
        signature = planner.build_signature(conditions, names)._replace(maximized=frozenset(names))
        circuit = planner.get_circuit(signature) if fractions else planner.get_pruned_circuit(signature, conditions)
    except NoExactAnswerError as budget_error:
        circuit = planner.select_circuit(conditions, names)
        optimum = _BranchAndBound(circuit, conditions, names).find_optimum()
        if optimum is None:
            raise NoExactAnswerError(
                f"branch and bound did not prove any assignment optimal, and {budget_error}"
            ) from None
        states, log_total = optimum
        return states, _compute_rational_total(circuit, conditions, names, states) if fractions else log_total
    total: float | Fraction
    if fractions:
        total, assignment = circuit.contraction.compute_rational_map(
            circuit.build_rational_tables(conditions), circuit.get_fixed_states(conditions)
        )
    else:
        total, assignment = circuit.contraction.compute_map(circuit.build_factor_values(conditions))
    return [assignment.get(circuit.variable_indices[name], 0) for name in names], total


def _compute_rational_total(
    circuit: Circuit, conditions: Conditions, names: Sequence[str], states: list[int]
) -> Fraction:
    tables = circuit.build_rational_tables(conditions)
    for name, state in zip(names, states, strict=True):
        indicator = tables[circuit.variable_indices[name]]
        indicator[np.arange(len(indicator)) != state] = 0
    return circuit.contraction.compute_rational_marginals(tables, [], circuit.get_fixed_states(conditions))[0]


class _BranchAndBound:
    """Best-first branch and bound. A branch is a mask of allowed states, bounded above by its total probability."""

    def __init__(self, circuit: Circuit, conditions: Conditions, names: Sequence[str]) -> None:
        self._contraction, self._factor_values = circuit.contraction, circuit.build_factor_values(conditions)
        self._factor_indices = np.array([circuit.variable_indices[name] for name in names])
        self._value_indices = np.r_[tuple(map(circuit.get_factor_slice, self._factor_indices))]
        self._log_values = self._factor_values.compute_log_values()
        sizes = [len(circuit.variables[name].states) for name in names]
        self._state_offsets, self._state_variables = np.cumsum(sizes) - sizes, np.repeat(range(len(sizes)), sizes)
        self._evaluation_flops = (
            self._contraction.flop_count
            + EVALUATION_OVERHEAD_FLOPS
            + STEP_OVERHEAD_FLOPS * len(self._contraction.plan.steps)
        )

    def find_optimum(self) -> tuple[list[int], float] | None:
        """Return the optimal states and their log total, or None if `MAX_SEARCH_FLOPS` is exhausted first."""
        best, best_total, tie_breaker = self._state_offsets, -math.inf, count()
        branches = [(-math.inf, next(tie_breaker), np.ones(len(self._state_variables), bool))]
        for _ in range(MAX_SEARCH_FLOPS // (2 * self._evaluation_flops)):
            if not branches or -branches[0][0] <= best_total + LOG_TIE_TOLERANCE:
                return (best - self._state_offsets).tolist(), best_total
            total, probabilities = self._evaluate_branch(heappop(branches)[-1])
            candidate = np.lexsort((-probabilities, self._state_variables))[self._state_offsets]
            candidate_total, _ = self._evaluate_branch(np.bincount(candidate, minlength=len(probabilities)) > 0)
            if candidate_total > best_total:
                best, best_total = candidate, candidate_total
            for bound, allowed in self._split_branch(total + compute_log(probabilities), best_total):
                heappush(branches, (-bound, next(tie_breaker), allowed))
        return None

    def _split_branch(self, bounds: np.ndarray, best_total: float) -> list[tuple[float, np.ndarray]]:
        """Prune states whose bound is at most `best_total`, and branch on the most uncertain remaining variable."""
        allowed = bounds > best_total + LOG_TIE_TOLERANCE
        allowed_counts = np.add.reduceat(allowed, self._state_offsets, dtype=int)
        max_bounds = np.maximum.reduceat(bounds, self._state_offsets)
        if allowed_counts.max() == 1 or allowed_counts.min() == 0:  # At most the candidate just evaluated remains.
            return []
        is_branch_variable = self._state_variables == np.where(allowed_counts > 1, max_bounds, np.inf).argmin()
        indices = np.arange(len(bounds))
        return [
            (
                min(bounds[index], max_bounds.min()),
                allowed & (~is_branch_variable | (indices == index)),
            )
            for index in indices[allowed & is_branch_variable]
        ]

    def _evaluate_branch(self, allowed: np.ndarray) -> tuple[float, np.ndarray]:
        values, log_values = self._factor_values.values.copy(), self._log_values.copy()
        excluded = self._value_indices[~allowed]
        values[excluded], log_values[excluded] = 0.0, -np.inf
        return self._contraction.compute_marginals(
            replace(self._factor_values, values=values, log_overrides={0: log_values}), self._factor_indices
        )
