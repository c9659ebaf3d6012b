"""Sum-product and max-product queries on a product of factors, with back-end selection and underflow handling."""

import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, cached_property, partial
from itertools import accumulate, product

import numpy as np

from bayesppl.errors import NoExactAnswerError
from bayesppl.exact.contraction.cutset import DEFAULT_MAX_BYTES, build_plan_within_budget
from bayesppl.exact.contraction.numba_backend import CompiledContraction, should_use_numba
from bayesppl.exact.contraction.numpy_backend import NumpyEvaluation
from bayesppl.exact.contraction.sampling import draw_cutset_states, get_state_dtype
from bayesppl.exact.contraction.semirings import (
    FLOAT_SEMIRING,
    INTEGER_SEMIRING,
    LOG_SEMIRING,
    LOG_UNDERFLOW_THRESHOLD,
    Semiring,
    compute_log,
    normalize_to_fractions,
    normalize_weights,
    scale_to_integers,
)
from bayesppl.exact.contraction.state_pruning import Domains, build_entry_mask
from bayesppl.utils.progress import check_deadline

# Cost limit for rational arithmetic, in operations on 30-bit digits (about a nanosecond each).
MAX_DIGIT_OPERATIONS = 2 * 10**10
MIN_LOG_VALUE = math.log(sys.float_info.min)
# A plan with this many multiplications tries the scaled passes before log space.
MIN_SCALED_FLOPS = 10**6
# A plan whose dense steps have this many multiplications for each entry of its tensors starts with the scaled passes.
# Below it, memory traffic dominates, and BLAS saves less than rescaling costs.
MIN_DENSE_FLOPS_PER_ENTRY = 24

# State index of each variable index.
type Assignment = Mapping[int, int]
# Maps factor values and factor indices to the log total and the marginals.
type PlanRunner = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]


@dataclass(eq=False, slots=True)
class FactorValues:
    """Numeric input of a contraction.

    Attributes:
        values: Concatenated entries of all factors, each at most 1.
        fixed_states: State of each fixed variable of the contraction.
        log_scale: Logarithm of the constant that was divided out of the factor product.
        log_overrides: Log values of the segments of `values` that may have underflowed, keyed by start offset.
    """

    values: np.ndarray
    fixed_states: Assignment
    log_scale: float = 0.0
    log_overrides: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def has_underflow(self) -> bool:
        """Whether a positive entry is too small for `values` to hold it to full precision."""
        return any(((segment < MIN_LOG_VALUE) & (segment > -np.inf)).any() for segment in self.log_overrides.values())

    def compute_log_values(self) -> np.ndarray:
        log_values = compute_log(self.values)
        for start, segment in self.log_overrides.items():
            log_values[start : start + len(segment)] = segment
        return log_values


class Contraction:
    """A planned product of factors.

    Marginals are returned as one flat array, concatenated in the order of `factor_indices`. They are all zero if
    the total is zero.

    Args:
        scopes: Variable indices of each factor.
        sizes: Cardinality of each variable.
        max_bytes: Memory budget; cutset conditioning is applied above it.
        fixed: Variables whose state is supplied in each call.
        last: Variables that `compute_map` maximizes.
        domains: The only states of some variables at which the product can be positive; see `find_domains`.
            Gradients at the other states are not computed.
        max_size: Limit on the total clique size of the min-fill order.

    Raises:
        NoExactAnswerError: If no plan fits the memory and time budgets.
    """

    def __init__(
        self,
        scopes: Sequence[Sequence[int]],
        sizes: Sequence[int],
        max_bytes: int = DEFAULT_MAX_BYTES,
        fixed: Collection[int] = (),
        last: Collection[int] = (),
        domains: Domains | None = None,
        max_size: float = math.inf,
    ) -> None:
        self.scopes, self.sizes, self._domains = scopes, sizes, domains or {}
        free_sizes = list(sizes)
        for variable, states in self._domains.items():
            free_sizes[variable] = len(states)
        for variable in fixed:
            free_sizes[variable] = 1
        self.plan, self.cutset = build_plan_within_budget(scopes, free_sizes, max_bytes, last, max_size)
        self.is_unconditioned = not (fixed or self.cutset or domains)
        self.run_count = math.prod(free_sizes[variable] for variable in self.cutset)
        self.flop_count = self.run_count * self.plan.flop_count
        factor_sizes = self.plan.tensor_sizes[: len(scopes)] if self.is_unconditioned else map(math.prod, self.shapes)
        self.factor_offsets = [0, *accumulate(factor_sizes)]

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple([self.sizes[variable] for variable in scope]) for scope in self.scopes]

    @cached_property
    def compiled_plan(self) -> CompiledContraction:
        return CompiledContraction(self.plan)

    def split_tables(self, values: np.ndarray, factor_indices: Sequence[int]) -> list[np.ndarray]:
        """Split the flat array `values` into one table for each factor in `factor_indices`."""
        tables, start = [], 0
        for factor in factor_indices:
            end = start + self.factor_offsets[factor + 1] - self.factor_offsets[factor]
            tables.append(values[start:end].reshape(self.shapes[factor]))
            start = end
        return tables

    def compute_marginals(
        self, factor_values: FactorValues, factor_indices: np.ndarray, use_numba: bool = False
    ) -> tuple[float, np.ndarray]:
        """Return the log total and the marginals, recomputed with rescaling or in log space after underflow.

        `use_numba` forces the compiled back end, even if its load time is not yet amortized.
        """
        use_numba = use_numba or should_use_numba(self.plan, self.run_count)
        values, fixed_states = factor_values.values, factor_values.fixed_states
        can_rescale = self.plan.flop_count >= MIN_SCALED_FLOPS and not factor_values.has_underflow
        run_plan: PlanRunner
        if not (can_rescale and use_numba and self._is_dense):
            run_plan = (
                self.compiled_plan.compute_marginals if use_numba else partial(self._run_in_numpy, FLOAT_SEMIRING)
            )
            log_total, marginals = self._sum_over_cutset(values, fixed_states, factor_indices, run_plan)
            if log_total >= LOG_UNDERFLOW_THRESHOLD:
                return log_total + factor_values.log_scale, marginals
            use_numba = use_numba or should_use_numba(self.plan, self.run_count, log_space=True)
        if can_rescale and use_numba:
            with suppress(FloatingPointError):
                run_plan = self.compiled_plan.compute_scaled_marginals
                log_total, marginals = self._sum_over_cutset(values, fixed_states, factor_indices, run_plan)
                return log_total + factor_values.log_scale, marginals
        run_plan = (
            partial(self.compiled_plan.compute_marginals, log_space=True)
            if use_numba
            else partial(self._run_in_numpy, LOG_SEMIRING)
        )
        log_values = factor_values.compute_log_values()
        log_total, marginals = self._sum_over_cutset(log_values, fixed_states, factor_indices, run_plan)
        return log_total + factor_values.log_scale, marginals

    @cached_property
    def _is_dense(self) -> bool:
        return self.compiled_plan.dense_flop_count >= MIN_DENSE_FLOPS_PER_ENTRY * sum(self.plan.tensor_sizes)

    def compute_rational_marginals(
        self, tables: Sequence[np.ndarray], factor_indices: Sequence[int], fixed_states: Assignment
    ) -> tuple[Fraction, np.ndarray]:
        """Return the exact total and marginals, given one table of Fractions for each factor."""
        integers, denominator = self._convert_to_integers(tables, self.count_entries(factor_indices))
        total, weights = 0, np.zeros(self.count_entries(factor_indices), dtype=object)
        for states in self._iterate_assignments(fixed_states):
            evaluation = NumpyEvaluation(self.plan, self._slice_factors(integers, states), INTEGER_SEMIRING)
            total += evaluation.total[0]
            weights[self._find_consistent_indices(factor_indices, states)] += _concatenate_tables(
                evaluation.compute_unnormalized_marginals(factor_indices), object
            )
        marginals = [normalize_to_fractions(table) for table in self.split_tables(weights, factor_indices)]
        return Fraction(total, denominator), _concatenate_tables(marginals, object)

    def compute_log_gradients(self, factor_values: FactorValues) -> np.ndarray:
        """Return the log gradient of the total with respect to every factor entry, excluding `log_scale`."""
        log_values, all_factors = factor_values.compute_log_values(), range(len(self.scopes))
        gradients = np.full(len(log_values), -np.inf)
        for states in self._iterate_assignments(factor_values.fixed_states):
            evaluation = NumpyEvaluation(self.plan, self._slice_factors(log_values, states), LOG_SEMIRING)
            conditional_gradients = evaluation.compute_gradients(all_factors)
            indices = self._find_consistent_indices(all_factors, states)
            gradients[indices] = np.logaddexp(gradients[indices], _concatenate_tables(conditional_gradients))
        return gradients

    def draw_states(self, factor_values: FactorValues, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Draw from the normalized product, whose total must be positive. Return each variable's states (draw,)."""
        values = factor_values.values, factor_values.compute_log_values()
        states = [np.empty(count, get_state_dtype(size)) for size in self.sizes]
        for draws, assignment, positions in draw_cutset_states(
            self.plan,
            self._iterate_assignments(factor_values.fixed_states),
            lambda assignment, log_space: self._slice_factors(values[log_space], assignment),
            count,
            rng,
        ):
            for variable, variable_states in enumerate(states):
                domain = [assignment[variable]] if variable in assignment else self._get_domain(variable)
                variable_states[draws] = np.array(domain)[positions.get(variable, 0)]
        return states

    def compute_map(self, factor_values: FactorValues) -> tuple[float, Assignment]:
        """Maximize the log total over the `last` variables; return the maximum and the maximizing assignment."""
        log_total, states = self._maximize_total(
            factor_values.compute_log_values(), factor_values.fixed_states, LOG_SEMIRING
        )
        return float(log_total) + factor_values.log_scale, states

    def compute_rational_map(
        self, tables: Sequence[np.ndarray], fixed_states: Assignment
    ) -> tuple[Fraction, Assignment]:
        """Return the result of `compute_map` as an exact total, given one table of Fractions for each factor."""
        integers, denominator = self._convert_to_integers(tables, 1)
        total, states = self._maximize_total(integers, fixed_states, INTEGER_SEMIRING)
        return Fraction(int(total), denominator), states

    def _maximize_total(
        self, values: np.ndarray, fixed_states: Assignment, semiring: Semiring
    ) -> tuple[float, Assignment]:
        def maximize_conditional(states: Assignment) -> tuple[float, Assignment]:
            evaluation = NumpyEvaluation(self.plan, self._slice_factors(values, states), semiring, maximize=True)
            positions = dict.fromkeys(self._domains, 0) | evaluation.decode_argmax()
            optimum = {variable: self._get_domain(variable)[position] for variable, position in positions.items()}
            return evaluation.total[0], {**optimum, **states}

        return max(
            map(maximize_conditional, self._iterate_assignments(fixed_states)), key=lambda candidate: candidate[0]
        )

    def _sum_over_cutset(
        self,
        values: np.ndarray,
        fixed_states: Assignment,
        factor_indices: np.ndarray,
        run_plan: PlanRunner,
    ) -> tuple[float, np.ndarray]:
        if self.is_unconditioned:
            return run_plan(values, factor_indices)
        log_total, marginals = -math.inf, np.zeros(self.count_entries(factor_indices))
        for states in self._iterate_assignments(fixed_states):
            log_weight, conditional_marginals = run_plan(self._slice_values(values, states), factor_indices)
            if log_weight > -math.inf:
                previous_log_total, log_total = log_total, float(np.logaddexp(log_total, log_weight))
                marginals *= math.exp(previous_log_total - log_total)
                indices = self._find_consistent_indices(factor_indices, states)
                marginals[indices] += conditional_marginals * math.exp(log_weight - log_total)
        if self.cutset and log_total > -math.inf:  # Renormalize, so that a certain state is exactly 1.
            marginals = _concatenate_tables(
                [table / table.sum() for table in self.split_tables(marginals, factor_indices.tolist())]
            )
        return log_total, marginals

    def _run_in_numpy(
        self, semiring: Semiring, values: np.ndarray, factor_indices: np.ndarray
    ) -> tuple[float, np.ndarray]:
        evaluation = NumpyEvaluation(self.plan, self._split_factors(values), semiring)
        log_total = evaluation.total[0] if semiring is LOG_SEMIRING else compute_log(evaluation.total[0])
        unnormalized = evaluation.compute_unnormalized_marginals(factor_indices.tolist())
        return float(log_total), _concatenate_tables([normalize_weights(weights, semiring) for weights in unnormalized])

    def _convert_to_integers(self, tables: Sequence[np.ndarray], output_count: int) -> tuple[np.ndarray, int]:
        integers, denominators = scale_to_integers(tables)
        bit_lengths = [
            max(int(table.max()), scale).bit_length() for table, scale in zip(integers, denominators, strict=True)
        ]
        self.check_rational_cost(bit_lengths, output_count)
        return _concatenate_tables(integers, object), math.prod(denominators)

    def check_rational_cost(self, bit_lengths: Sequence[int], output_count: int) -> None:
        """Raise NoExactAnswerError if rational evaluation would exceed `MAX_DIGIT_OPERATIONS`.

        `bit_lengths` bounds the integers in each factor; `output_count` is the number of Fractions to reduce.
        """
        digits = [count / 30 for count in bit_lengths] + [0] * (self.plan.leaf_count - len(bit_lengths))
        total_digits, operation_count = sum(digits), 0.0
        for left, right, batch, rows, inner, columns in self.plan.steps:
            digits.append(digits[left] + digits[right])
            # The digit count of a gradient is that of all factors outside the step's subtree.
            term_cost = 150 + digits[left] * digits[right] + (total_digits - digits[-1]) * (digits[-1] + 2)
            operation_count += batch * rows * inner * columns * term_cost
        if self.run_count * operation_count + 3 * (output_count + 1) * total_digits**2 > MAX_DIGIT_OPERATIONS:
            raise NoExactAnswerError(
                f"rational arithmetic exceeds the cost limit: {self.flop_count:,} products of integers with up to "
                f"{sum(bit_lengths) * 3 // 10:,} digits. Leave out `fractions` to get the same answer in floating point"
            )

    def _iterate_assignments(self, fixed_states: Assignment) -> Iterator[Assignment]:
        for states in product(*map(self._get_domain, self.cutset)):
            check_deadline()
            yield {**fixed_states, **dict(zip(self.cutset, states, strict=True))}

    def _get_domain(self, variable: int) -> Sequence[int]:
        return self._domains.get(variable) or range(self.sizes[variable])

    def count_entries(self, factors: Sequence[int] | np.ndarray) -> int:
        return sum(self.factor_offsets[factor + 1] - self.factor_offsets[factor] for factor in factors)

    def _find_consistent_indices(self, factors: Sequence[int] | np.ndarray, states: Assignment) -> np.ndarray | slice:
        """Return the indices of the entries that `states` and the domains allow, in the concatenation of `factors`."""
        if not (states or self._domains):
            return slice(None)
        domains = {**self._domains, **{variable: (state,) for variable, state in states.items()}}
        build_mask, shapes = cache(build_entry_mask), self.shapes
        masks = [
            build_mask(shapes[factor], tuple(map(domains.get, self.scopes[factor])))
            for factor in np.asarray(factors).tolist()
        ]
        return np.flatnonzero(_concatenate_tables(masks, bool))

    def _slice_values(self, values: np.ndarray, states: Assignment) -> np.ndarray:
        return values[self._find_consistent_indices(range(len(self.scopes)), states)]

    def _slice_factors(self, values: np.ndarray, states: Assignment) -> list[np.ndarray]:
        return self._split_factors(self._slice_values(values, states))

    def _split_factors(self, values: np.ndarray) -> list[np.ndarray]:
        factor_sizes = self.plan.tensor_sizes[: len(self.scopes)]
        return [
            values[end - count : end, None] for count, end in zip(factor_sizes, accumulate(factor_sizes), strict=True)
        ]


def _concatenate_tables(tables: Sequence[np.ndarray], dtype: type = float) -> np.ndarray:
    return np.concatenate(tables, axis=None, dtype=dtype) if len(tables) else np.empty(0, dtype)
