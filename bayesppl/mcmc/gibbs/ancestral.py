"""Ancestral sampling from precomputed conditional CDFs, for barren variables and for a single static block."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bayesppl.mcmc.gibbs import kernels
from bayesppl.mcmc.gibbs.factors import EmptySupportError, LogFactor
from bayesppl.mcmc.gibbs.layout import FactorLayout, compute_strides
from bayesppl.mcmc.gibbs.plans import plan_blocks, stack_rows
from bayesppl.mcmc.gibbs.rng import derive_key, draw_uniform

# CDFs with at least this many stored entries are inverted by binary search instead of a linear scan.
MIN_BINARY_SEARCH_SIZE = 8


class AncestralTables(NamedTuple):
    """Conditional CDFs in sampling order.

    Attributes:
        steps: Rows (variable, state count, offset into `cdfs`, first parent row, end parent row).
        parents: Rows (variable, stride).
        cdfs: P(state <= s | parents) for every state `s` except the last, for each parent configuration.
    """

    steps: np.ndarray
    parents: np.ndarray
    cdfs: np.ndarray


def build_ancestral_tables(
    layout: FactorLayout, order: Sequence[int], barren_factors: Mapping[int, LogFactor]
) -> AncestralTables:
    """Build the tables for the variables in `order`, followed by the barren variables.

    Args:
        layout: The factors over the non-barren variables.
        order: An elimination order of all variables in `layout`, or empty if Gibbs sweeps sample them.
        barren_factors: The factor of each barren variable, in reverse sampling order.

    Raises:
        EmptySupportError: If `order` is nonempty and the factors in `layout` have a product of zero.
    """
    sizes = layout.sizes
    plan = plan_blocks(layout, [order] if order else [])
    conditionals = [
        (
            step[kernels.VARIABLE],
            plan.digits[step[kernels.FIRST_DIGIT] :][: step[kernels.DIGIT_COUNT], 1][::-1].tolist(),
            step[kernels.CDF_OFFSET],
        )
        for step in plan.steps[::-1].tolist()
    ]
    end = int((plan.steps[:, kernels.MESSAGE_SIZE] * (plan.steps[:, kernels.SIZE] - 1)).sum())
    barren_cdfs = {v: _compute_conditional_cdfs(factor, v) for v, factor in reversed(list(barren_factors.items()))}
    cdfs = np.empty(end + sum(table.size for table in barren_cdfs.values()))
    if order:
        workspace = layout.load_tables(layout.log_values, layout.allocate_workspace(plan))
        state = np.zeros(len(sizes), np.int32)
        is_feasible, _ = kernels.get_kernel(kernels.compute_block_messages)(plan, 0, state, workspace, cdfs)
        if not is_feasible:
            raise EmptySupportError
    for variable, table in barren_cdfs.items():
        conditionals.append((variable, [other for other in barren_factors[variable].scope if other != variable], end))
        cdfs[end : end + table.size] = table
        end += table.size
    steps = []
    parents: list[tuple[int, int]] = []
    for variable, scope, offset in conditionals:
        steps.append((variable, sizes[variable], offset, len(parents), len(parents) + len(scope)))
        parents += compute_strides(scope, sizes, sizes[variable] - 1).items()
    return AncestralTables(stack_rows(steps, 5), stack_rows(parents, 2), cdfs)


def _compute_conditional_cdfs(factor: LogFactor, variable: int) -> np.ndarray:
    log_values = np.moveaxis(factor.log_values, factor.scope.index(variable), -1)
    cumulative = np.exp(log_values - log_values.max()).cumsum(axis=-1)
    return (cumulative[..., :-1] / cumulative[..., -1:]).ravel()


def sample_ancestrally(
    steps: np.ndarray,
    parents: np.ndarray,
    cdfs: np.ndarray,
    key: np.uint64,
    first_draw: int,
    states: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Numba kernel that fills `states`, with axes (variable, draw), by inverse-CDF sampling.

    The first three arguments are the fields of AncestralTables. `offsets` is a buffer with one entry per draw.
    """
    draw_count = states.shape[1]
    for step in range(len(steps)):
        variable, cdf_size, table_offset = steps[step, 0], steps[step, 1] - 1, steps[step, 2]
        for draw in range(draw_count):
            offsets[draw] = table_offset
        for parent in range(steps[step, 3], steps[step, 4]):
            parent_states, stride = states[parents[parent, 0]], parents[parent, 1]
            for draw in range(draw_count):
                offsets[draw] += parent_states[draw] * stride
        # Negative counters keep these streams distinct from those of the Gibbs sweeps.
        step_key, out = derive_key(key, -2 - step), states[variable]
        if cdf_size == 1:
            for draw in range(draw_count):
                out[draw] = draw_uniform(step_key, first_draw + draw) >= cdfs[np.uint64(offsets[draw])]
        elif cdf_size < MIN_BINARY_SEARCH_SIZE:
            for draw in range(draw_count):
                threshold, value = draw_uniform(step_key, first_draw + draw), 0
                for candidate in range(cdf_size):
                    value += threshold >= cdfs[np.uint64(offsets[draw] + candidate)]
                out[draw] = value
        else:
            for draw in range(draw_count):
                threshold, low, width = draw_uniform(step_key, first_draw + draw), offsets[draw], cdf_size
                while width > 1:
                    half = width >> 1
                    low += half * (threshold >= cdfs[np.uint64(low + half - 1)])
                    width -= half
                out[draw] = low - offsets[draw] + (threshold >= cdfs[np.uint64(low)])
