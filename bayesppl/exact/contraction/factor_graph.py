"""Partition function and marginals of an arbitrary discrete factor graph, vectorized over independent cases."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from bayesppl.errors import NoExactAnswerError
from bayesppl.exact.contraction.cutset import DEFAULT_MAX_BYTES
from bayesppl.exact.contraction.numpy_backend import NumpyEvaluation
from bayesppl.exact.contraction.sampling import draw_plan_states
from bayesppl.exact.contraction.semirings import (
    FLOAT_SEMIRING,
    LOG_SEMIRING,
    UNDERFLOW_THRESHOLD,
    compute_log,
    normalize_weights,
)
from bayesppl.exact.contraction.sum_product import Contraction

MAX_CHUNK_BYTES = 2**25
# Unlike CPDs, arbitrary factors can amplify an underflowed term by up to the number of joint states.
MAX_LINEAR_STATE_COUNT = 1e60


class FactorGraph:
    """A factor graph that is planned once and evaluated for many sets of non-negative tables.

    Each marginal sums to 1, or is all zero if the total is zero. `flop_count` is the cost of one case.

    Args:
        scopes: Variable indices of each factor.
        sizes: Cardinality of each variable.

    Raises:
        NoExactAnswerError: If the plan does not fit in `DEFAULT_MAX_BYTES` without cutset conditioning.
    """

    def __init__(self, scopes: Sequence[Sequence[int]], sizes: Sequence[int]) -> None:
        self._contraction = Contraction(scopes, sizes)
        if self._contraction.cutset:
            raise NoExactAnswerError(
                "the treewidth of the discrete variables is too large to sum them out within "
                f"{DEFAULT_MAX_BYTES / 1e9:g} GB; use `sample`"
            )
        self._plan = self._contraction.plan
        self._shapes = self._contraction.shapes
        self._allows_linear_space = sum(map(math.log, sizes)) < math.log(MAX_LINEAR_STATE_COUNT)
        self.flop_count = self._plan.flop_count

    def compute_marginals(
        self, tables: Sequence[np.ndarray], factor_indices: Sequence[int] = (), log_space: bool = False
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Compute the log partition function and the factor marginals of each case.

        Args:
            tables: One array for each factor, with shape (case, *scope). A case axis of length 1 is broadcast.
            factor_indices: Factors whose marginals are returned.
            log_space: Whether `tables` hold logarithms.

        Returns:
            Log totals with shape (case,), and one marginal with shape (case, *scope) for each requested factor.
        """
        case_count = max(map(len, tables), default=1)
        log_totals = np.empty(case_count)
        marginals = [np.empty((case_count, *self._shapes[factor])) for factor in factor_indices]
        for chunk, evaluation, log_total in self._iterate_evaluations(tables, log_space):
            log_totals[chunk] = log_total
            unnormalized = evaluation.compute_unnormalized_marginals(factor_indices)
            for marginal, weights in zip(marginals, unnormalized, strict=True):
                marginal.reshape(case_count, -1)[chunk] = normalize_weights(weights, evaluation.semiring).T
        return log_totals, marginals

    def draw_states(self, log_tables: Sequence[np.ndarray], cases: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw joint states from the normalized product of the factors.

        Args:
            log_tables: Logarithms of the `tables` of `compute_marginals`.
            cases: The case of each draw, with axes (draw,).
            rng: The source of randomness.

        Returns:
            State indices with axes (variable, draw).
        """
        states = np.zeros((len(self._contraction.sizes), len(cases)), np.intp)
        is_broadcast = all(len(table) == 1 for table in log_tables)
        for chunk, evaluation, _ in self._iterate_evaluations(log_tables, log_space=True):
            draws = np.flatnonzero(is_broadcast | ((cases >= chunk.start) & (cases < chunk.stop)))
            for variable, drawn in draw_plan_states(self._plan, evaluation, cases[draws] - chunk.start, rng).items():
                states[variable, draws] = drawn
        return states

    def compute_rational_marginals(
        self, tables: Sequence[np.ndarray], factor_indices: Sequence[int] = ()
    ) -> tuple[Fraction, list[np.ndarray]]:
        """Return the exact total and the requested marginals of one case, given tables of Fractions."""
        total, probabilities = self._contraction.compute_rational_marginals(tables, factor_indices, {})
        return total, self._contraction.split_tables(probabilities, factor_indices)

    def _iterate_evaluations(
        self, tables: Sequence[np.ndarray], log_space: bool
    ) -> Iterator[tuple[slice, NumpyEvaluation, np.ndarray]]:
        """Yield each chunk of cases, its forward pass, and its log totals."""
        chunk_size = max(1, MAX_CHUNK_BYTES // self._plan.peak_bytes)
        for start in range(0, max(map(len, tables), default=1), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_tables = [table[chunk] if len(table) > 1 else table for table in tables]
            factors = [np.ascontiguousarray(table.reshape(len(table), -1).T, dtype=float) for table in chunk_tables]
            yield chunk, *self._contract_chunk(factors, log_space)

    def _contract_chunk(self, factors: list[np.ndarray], log_space: bool) -> tuple[NumpyEvaluation, np.ndarray]:
        if self._allows_linear_space:
            maxima = [factor.max(axis=0) for factor in factors]
            if log_space:
                log_scales = [np.where(maximum > -np.inf, maximum, 0) for maximum in maxima]
                scaled = [np.exp(factor - scale) for factor, scale in zip(factors, log_scales, strict=True)]
            else:
                scales = [np.where(maximum > 0, maximum, 1) for maximum in maxima]
                scaled = [factor / scale for factor, scale in zip(factors, scales, strict=True)]
                log_scales = list(map(np.log, scales))
            evaluation = NumpyEvaluation(self._plan, scaled, FLOAT_SEMIRING)
            if evaluation.total.min() > UNDERFLOW_THRESHOLD:
                return evaluation, np.log(evaluation.total) + sum(log_scales)
        evaluation = NumpyEvaluation(
            self._plan, factors if log_space else list(map(compute_log, factors)), LOG_SEMIRING
        )
        return evaluation, evaluation.total
