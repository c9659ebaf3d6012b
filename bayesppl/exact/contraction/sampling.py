"""Independent draws from a normalized product of factors, by backward sampling on its contraction tree.

The steps are visited in reverse. Each one draws the axes that it summed out, given the axes of its result.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from bayesppl.exact.contraction.numpy_backend import NumpyEvaluation
from bayesppl.exact.contraction.plan import ContractionPlan
from bayesppl.exact.contraction.semirings import (
    FLOAT_SEMIRING,
    LOG_SEMIRING,
    UNDERFLOW_THRESHOLD,
    Semiring,
    compute_log,
    normalize_weights,
)

_MAX_CHUNK_CELLS = 2**21
# Up to this many states, one comparison per state is faster than a binary search.
_MAX_LINEAR_SEARCH_STATES = 24


def get_state_dtype(state_count: int) -> np.dtype:
    """Return the smallest signed integer type that holds `state_count`."""
    return np.min_scalar_type(-state_count - 1)


def draw_categorical(weights: np.ndarray, columns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw state indices by inverting cumulative weights. A state of weight zero is never drawn.

    Args:
        weights: Non-negative weights with axes (state, column). They need not be normalized.
        columns: The column of each draw, with any axes.
        rng: The source of randomness.

    Returns:
        State indices with the axes of `columns`.
    """
    cumulative = np.cumsum(weights, axis=0)
    cumulative /= np.where(cumulative[-1] > 0, cumulative[-1], 1)
    levels, state_count = rng.random(columns.shape), len(weights)
    if state_count <= _MAX_LINEAR_SEARCH_STATES:
        states = np.zeros(columns.shape, np.int8)
        for thresholds in cumulative[:-1]:
            states += levels >= thresholds.take(columns)
        return states.astype(np.intp)
    # NumPy orders complex numbers lexicographically, so one search covers all columns.
    keys = (np.arange(weights.shape[1])[:, None] + 1j * np.nan_to_num(cumulative.T)).ravel()
    positions = keys.searchsorted(columns + 1j * levels, side="right") - columns * state_count
    return np.minimum(positions, state_count - 1)


def draw_from_columns(
    compute_weights: Callable[[np.ndarray], np.ndarray],
    shape: tuple[int, int],
    columns: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Like `draw_categorical`, for a table of `shape` that is computed in chunks, and only where it is needed.

    `compute_weights` maps sorted column indices to their weights (state, column). `columns` has axes (draw,).
    """
    state_count, column_count = shape
    chunk_size = max(1, _MAX_CHUNK_CELLS // state_count)
    if column_count <= min(len(columns), chunk_size):
        return draw_categorical(compute_weights(np.arange(column_count)), columns, rng)
    order = np.argsort(columns, kind="stable")
    sorted_columns = columns[order]
    is_first = np.diff(sorted_columns, prepend=-1) > 0
    distinct, ranks = sorted_columns[is_first], np.cumsum(is_first) - 1
    states = np.empty(len(columns), np.intp)
    for start in range(0, len(distinct), chunk_size):
        draws = slice(*ranks.searchsorted([start, start + chunk_size]))
        weights = compute_weights(distinct[start : start + chunk_size])
        states[order[draws]] = draw_categorical(weights, ranks[draws] - start, rng)
    return states


def draw_plan_states(
    plan: ContractionPlan, evaluation: NumpyEvaluation, cases: np.ndarray, rng: np.random.Generator
) -> dict[int, np.ndarray]:
    """Draw one joint state for each entry of `cases` (draw,), which indexes the case axis of `evaluation`.

    Returns:
        The states (draw,) by variable index. A variable of cardinality 1 in `plan` is left out.
    """
    states: dict[int, np.ndarray] = {}
    for result in reversed(range(plan.leaf_count, len(plan.axes))):
        step = plan.steps[result - plan.leaf_count]
        if step.inner == 1:
            continue
        entries = np.zeros(len(cases), np.intp)
        for axis in plan.axes[result]:
            entries *= plan.sizes[axis]
            entries += states[axis]
        left, right = evaluation.get_operands(step)
        inner_states = _draw_inner_states(left, right, evaluation.semiring, entries, cases, rng)
        inner_axes = [axis for axis in plan.layouts[step.left] if axis not in states]
        for axis in reversed(inner_axes[1:]):
            inner_states, remainder = np.divmod(inner_states, plan.sizes[axis])
            states[axis] = remainder.astype(get_state_dtype(plan.sizes[axis]))
        states[inner_axes[0]] = inner_states.astype(get_state_dtype(plan.sizes[inner_axes[0]]))
    return {plan.order[axis]: axis_states for axis, axis_states in states.items()}


def _draw_inner_states(
    left: np.ndarray,
    right: np.ndarray,
    semiring: Semiring,
    entries: np.ndarray,
    cases: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw the inner index of a step, given the flat index `entries` into its result (batch, row, column)."""
    case_count = max(left.shape[3], right.shape[3])
    left, right = (np.broadcast_to(operand, (*operand.shape[:3], case_count)) for operand in (left, right))
    result_shape = (*left.shape[:2], *right.shape[2:])

    def compute_weights(columns: np.ndarray) -> np.ndarray:
        batch, row, column, case = np.unravel_index(columns, result_shape)
        terms = semiring.multiply(left[batch, row, :, case], right[batch, :, column, case])
        return normalize_weights(np.ascontiguousarray(terms.T), semiring)

    columns = entries * case_count + cases if case_count > 1 else entries
    return draw_from_columns(compute_weights, (left.shape[2], int(np.prod(result_shape))), columns, rng)


def draw_cutset_states(
    plan: ContractionPlan,
    assignments: Iterable[Mapping[int, int]],
    slice_factors: Callable[[Mapping[int, int], bool], Sequence[np.ndarray]],
    count: int,
    rng: np.random.Generator,
) -> Iterable[tuple[np.ndarray, Mapping[int, int], dict[int, np.ndarray]]]:
    """Draw an assignment of the conditioned variables by its total, then the variables of `plan` given it.

    Args:
        plan: The plan, which is evaluated once for the total of each assignment and again for its draws.
        assignments: The joint states of the conditioned variables.
        slice_factors: Returns the factors (entry, 1) under an assignment, as logarithms if its flag is set.
        count: The number of draws.
        rng: The source of randomness.

    Yields:
        For each assignment that was drawn: the indices of its draws, the assignment, and `draw_plan_states`.
    """

    def evaluate_plan(assignment: Mapping[int, int]) -> NumpyEvaluation:
        evaluation = NumpyEvaluation(plan, slice_factors(assignment, False), FLOAT_SEMIRING)
        if UNDERFLOW_THRESHOLD < evaluation.total[0] < np.inf:
            return evaluation
        del evaluation  # Two sets of tensors could exceed the memory budget.
        return NumpyEvaluation(plan, slice_factors(assignment, True), LOG_SEMIRING)

    def compute_log_total(assignment: Mapping[int, int]) -> np.ndarray:
        evaluation = evaluate_plan(assignment)
        return evaluation.total if evaluation.semiring is LOG_SEMIRING else compute_log(evaluation.total)

    assignments, choices = list(assignments), np.zeros(count, np.intp)
    if len(assignments) > 1:
        weights = normalize_weights(np.array(list(map(compute_log_total, assignments))), LOG_SEMIRING)
        choices = draw_categorical(weights, choices, rng)
    for choice in np.flatnonzero(np.bincount(choices)).tolist():
        draws, assignment = np.flatnonzero(choices == choice), assignments[choice]
        yield draws, assignment, draw_plan_states(plan, evaluate_plan(assignment), np.zeros_like(draws), rng)
