"""Plan search within a budget. Cutset conditioning trades time for memory until the plan fits.

No tensor is allocated.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from decimal import Decimal

from bayesppl.errors import NoExactAnswerError
from bayesppl.exact.contraction.plan import ContractionPlan, build_plan, rebuild_plan
from bayesppl.ordering.annealing import FLOPS_PER_ENTRY, anneal_tree
from bayesppl.ordering.elimination import MAX_SEARCH_OPERATIONS, find_elimination_order
from bayesppl.ordering.min_fill import INTRACTABLE_SIZE

DEFAULT_MAX_BYTES = 1_500_000_000
MAX_FLOP_COUNT = 10**11
# Fixed overhead of one step for each cutset assignment, in multiplications.
STEP_OVERHEAD_FLOPS = 3000
# A plan below this cost, in multiplications, is evaluated in less time than Numba takes to load the annealing kernel.
MIN_ANNEALED_COST = 10**9
# Annealing improves a costly plan faster than min-fill restarts, so they stop early.
MAX_RESTART_OPERATIONS = 20_000
MAX_ANNEALING_MOVES = 5 * 10**7
MAX_CUTSET_ANNEALING_MOVES = 5 * 10**6
# A plan near the memory budget gets a search that is this many times as long, to leave room or to avoid a cutset.
NEAR_BUDGET_SEARCH_FACTOR = 3
BYTE_UNITS = ("bytes", "kB", "MB", "GB", "TB", "PB")


def build_plan_within_budget(
    scopes: Sequence[Sequence[int]],
    sizes: Sequence[int],
    max_bytes: int,
    last: Collection[int] = (),
    max_size: float = math.inf,
) -> tuple[ContractionPlan, list[int]]:
    """Build a contraction plan whose peak memory is at most `max_bytes`.

    Args:
        scopes: Variable indices of each factor.
        sizes: Cardinality of each variable.
        max_bytes: Memory budget for the plan's tensors.
        last: Variables that are eliminated after all others.
        max_size: Limit on the total clique size of the min-fill order, for a caller that has a cheaper alternative.

    Returns:
        The plan and the cutset variables. The plan must be evaluated once for each assignment of the cutset.

    Raises:
        NoExactAnswerError: If `max_size` is reached, or no cutset found satisfies `max_bytes` and `MAX_FLOP_COUNT`.
    """
    if 1 in sizes:
        scopes = [[variable for variable in scope if sizes[variable] > 1] for scope in scopes]
    operation_limit = MAX_SEARCH_OPERATIONS if last else MAX_RESTART_OPERATIONS
    order, total_size, max_table_size = find_elimination_order(scopes, sizes, last, operation_limit, max_size)
    if total_size >= min(max_size, 10 * MAX_FLOP_COUNT if last else INTRACTABLE_SIZE):
        raise _build_budget_error(8 * max_table_size, total_size, max_bytes)
    plan = build_plan(scopes, sizes, order, last)
    is_annealed = not last and plan.flop_count + FLOPS_PER_ENTRY * sum(plan.tensor_sizes) >= MIN_ANNEALED_COST
    if is_annealed:
        plan = _anneal_plan(plan, sizes, 1, MAX_ANNEALING_MOVES)
        if max_bytes / 2 < plan.peak_bytes < 2 * max_bytes:
            plan = _anneal_plan(plan, sizes, NEAR_BUDGET_SEARCH_FACTOR, MAX_ANNEALING_MOVES)
    unconditioned_plan, sizes, run_count, cutset = plan, list(sizes), 1, []
    while plan.peak_bytes > max_bytes:
        variable = _select_cutset_variable(plan, last)
        if variable is None or run_count * (plan.flop_count + STEP_OVERHEAD_FLOPS * len(plan.steps)) > MAX_FLOP_COUNT:
            raise _build_budget_error(unconditioned_plan.peak_bytes, unconditioned_plan.flop_count, max_bytes)
        cutset.append(variable)
        run_count *= sizes[variable]
        sizes[variable] = 1
        if is_annealed:
            plan = rebuild_plan(plan, [step[:2] for step in plan.steps], sizes)
            plan = _anneal_plan(plan, sizes, run_count, MAX_CUTSET_ANNEALING_MOVES)
        else:
            plan = build_plan(scopes, sizes, order, last)
    if run_count * plan.flop_count > MAX_FLOP_COUNT:
        raise _build_budget_error(unconditioned_plan.peak_bytes, unconditioned_plan.flop_count, max_bytes)
    return plan, cutset


def _anneal_plan(plan: ContractionPlan, sizes: Sequence[int], run_count: int, max_moves: int) -> ContractionPlan:
    children = anneal_tree([step[:2] for step in plan.steps], plan.axes, plan.sizes, run_count, max_moves)
    return rebuild_plan(plan, children, sizes)


def _select_cutset_variable(plan: ContractionPlan, last: Collection[int]) -> int | None:
    """Return the variable whose tensors have the largest total size.

    If `last` is not empty, only its variables are eligible, because a sum cannot be moved outside a maximum.
    """
    total_sizes: Counter[int] = Counter()
    for axes, tensor_size in zip(plan.axes, plan.tensor_sizes, strict=True):
        for axis in axes:
            total_sizes[plan.order[axis]] += tensor_size
    return max(
        (variable for variable in total_sizes if not last or variable in last),
        key=total_sizes.__getitem__,
        default=None,
    )


def _build_budget_error(required_bytes: int, flop_count: int, max_bytes: int) -> NoExactAnswerError:
    return NoExactAnswerError(
        "the treewidth is too large for exact inference: the best plan found needs at least "
        f"{_format_byte_count(required_bytes)} of memory and {Decimal(flop_count):.0e} multiplications, and cutset "
        f"conditioning cannot bring that within {_format_byte_count(max_bytes)} and {Decimal(MAX_FLOP_COUNT):.0e}. "
        "List fewer variables in `ask`, or use `sample`"
    )


def _format_byte_count(byte_count: int) -> str:
    unit_index = int(math.log10(max(byte_count, 1))) // 3
    if unit_index >= len(BYTE_UNITS):
        return f"{Decimal(byte_count):.0e} bytes"
    return f"{round(byte_count / 1000**unit_index, 1):g} {BYTE_UNITS[unit_index]}"
