"""Assembly of a `LogDensityProgram` from a tape and its factor tables."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.logdensity.affine import AffineMap
from bayesppl.mcmc.logdensity.factors import FactorTables, Scope
from bayesppl.mcmc.logdensity.program import (
    FACTOR_COUNT,
    FIRST_CONDITIONAL,
    FIRST_INPUT,
    FIRST_OUTPUT,
    MESSAGE_COUNT,
    OUTPUT_COUNT,
    STATE_COUNT,
    FloatArray,
    LogDensityProgram,
    MetropolisMoves,
)
from bayesppl.mcmc.logdensity.separable_counts import NO_COUNT, find_slot_owners
from bayesppl.mcmc.logdensity.sufficient_statistics import compress_terms
from bayesppl.mcmc.logdensity.tape import Slots, Tape
from bayesppl.mcmc.logdensity.vectorizer import Vectorizer
from bayesppl.ordering.elimination import find_elimination_order

# The cost of a leapfrog step apart from the log density.
BASE_COST = 200
# The limit on the log of the joint state count of a block of elimination steps, which bounds its mantissas.
MAX_BLOCK_LOG_STATES = 150


def assemble_program(
    tape: Tape,
    factors: FactorTables,
    output_slots: Slots,
    position_slots: Slots,
    continuous_size: int,
    max_table_size: float,
    moves: MetropolisMoves,
) -> LogDensityProgram:
    """Schedule the elimination, and translate the live part of `tape` to instructions.

    Raises:
        UnsupportedGraphError: If the elimination exceeds `factors.max_cells` in total, or `max_table_size` in one step.
    """
    ordering = find_elimination_order(factors.scopes, factors.state_counts)
    if ordering.total_size > factors.max_cells or ordering.max_table_size > max_table_size:
        raise UnsupportedGraphError(
            f"marginalization exceeds {factors.max_cells:,} cells in total or {max_table_size:,} in one table"
        )
    cell_constants, matrix = factors.build_affine_map(tape)
    owners = find_slot_owners(tape, matrix, position_slots[continuous_size:])
    terms = compress_terms(tape, matrix, is_excluded=owners[matrix.indices] >= 0)
    owners = np.pad(owners, (0, tape.slot_count - len(owners)), constant_values=NO_COUNT)
    pairs = _find_independent_pairs(factors)
    order = [*pairs, *(variable for variable in ordering.order if variable not in pairs)]
    steps, step_inputs, step_scopes, root_cells = _schedule_elimination(factors, order)
    root_cells = root_cells[(root_cells < factors.cell_count) | (root_cells >= factors.cell_count + len(pairs))]
    is_kept, factor_cells = _merge_equal_cells(factors, cell_constants, terms)
    cell_constants, terms = cell_constants[is_kept], terms[is_kept]
    new_cells = np.append(factor_cells, len(cell_constants) + np.arange(steps[:, OUTPUT_COUNT].sum())).astype(np.uint32)
    step_inputs, root_cells = new_cells[step_inputs], new_cells[root_cells]
    runs, blocks = _merge_steps(steps, step_inputs, root_cells, len(cell_constants), len(pairs))
    vectorizer = Vectorizer(tape, np.concatenate([terms.indices, output_slots]))
    cell_start = vectorizer.emit_affine_map(AffineMap(np.zeros(len(cell_constants)), terms))
    return LogDensityProgram(
        continuous_size=continuous_size,
        cost=BASE_COST + round(vectorizer.cost) + len(step_inputs),
        initial_slots=vectorizer.initial_slots.to_array(),
        instructions=np.array(vectorizer.instructions, dtype=np.int64).reshape(-1, 7),
        coefficients=vectorizer.coefficients.to_array(),
        indices=vectorizer.indices.to_array(),
        opcodes=vectorizer.opcodes.to_array(),
        operands=vectorizer.operands.to_array().reshape(-1, 4),
        term_slots=vectorizer.new_slots[terms.indices],
        term_weights=terms.data,
        term_owners=np.where(owners < 0, NO_COUNT, continuous_size + owners)[terms.indices],
        is_separable=owners[position_slots] >= 0,
        output_slots=vectorizer.new_slots[output_slots].astype(np.uint32),
        cell_constants=cell_constants,
        cell_start=cell_start,
        cumulative_sums=new_cells[np.concatenate(factors.cumulative_sums)],
        elimination_steps=steps,
        elimination_runs=runs,
        elimination_blocks=blocks,
        step_inputs=step_inputs,
        step_scopes=step_scopes,
        pair_count=len(pairs),
        root_cells=root_cells,
        moves=moves,
    )


def _find_independent_pairs(factors: FactorTables) -> dict[int, int]:
    """Return the longest run of adjacent unary tables of binary variables that have no other table, by variable."""
    table_counts = Counter(variable for scope in factors.scopes for variable in scope)
    runs: list[dict[int, int]] = [{}]
    for scope, offset in zip(factors.scopes, factors.offsets, strict=True):
        if len(scope) == 1 and table_counts[scope[0]] == 1 and factors.state_counts[scope[0]] == 2:
            runs[-1][scope[0]] = offset
        elif runs[-1]:
            runs.append({})
    return max(runs, key=len)


def _schedule_elimination(factors: FactorTables, order: Sequence[int]) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Return the four elimination fields of a `LogDensityProgram`, by bucket elimination."""
    ranks = {variable: rank for rank, variable in enumerate(order)}
    # The last bucket collects the tables with an empty scope.
    buckets: list[list[tuple[Scope, int]]] = [[] for _ in range(len(order) + 1)]

    def add_to_bucket(scope: Scope, offset: int) -> None:
        buckets[min(map(ranks.__getitem__, scope), default=-1)].append((scope, offset))

    for scope, offset in zip(factors.scopes, factors.offsets, strict=True):
        add_to_bucket(scope, offset)
    steps, step_inputs, step_scopes, cell_count = [], [np.zeros(0, dtype=np.int64)], [], factors.cell_count
    for variable, bucket in zip(order, buckets, strict=False):
        output_scope = tuple(sorted({member for scope, _ in bucket for member in scope} - {variable}))
        axes = (*output_scope, variable)
        shape = tuple(factors.state_counts[member] for member in axes)
        cell_indices = _compute_cell_indices(shape, tuple(tuple(map(axes.index, scope)) for scope, _ in bucket))
        step_inputs.append((cell_indices + np.array([offset for _, offset in bucket], dtype=np.int64)).ravel())
        message_count = sum(offset >= factors.cell_count for _, offset in bucket)
        steps.append((variable, shape[-1], math.prod(shape[:-1]), len(bucket), message_count, len(output_scope)))
        step_scopes += [(member, math.prod(shape[axis + 1 :])) for axis, member in enumerate(output_scope)]
        add_to_bucket(output_scope, cell_count)
        cell_count += math.prod(shape[:-1])
    return (
        np.array(steps, dtype=np.int64).reshape(-1, 6),
        np.concatenate(step_inputs).astype(np.uint32),
        np.array(step_scopes, dtype=np.int64).reshape(-1, 2),
        np.array([offset for _, offset in buckets[-1]], dtype=np.uint32),
    )


def _merge_equal_cells(
    factors: FactorTables, constants: FloatArray, terms: sparse.csr_array
) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """Return which factor cells to keep, and the new index of each, so that a chain stores its transitions once.

    Unary tables, and those with cumulative sums, keep all their cells.
    """
    originals = np.arange(factors.cell_count)
    can_merge = np.repeat([len(scope) > 1 for scope in factors.scopes], np.diff([*factors.offsets, factors.cell_count]))
    can_merge[np.concatenate(factors.cumulative_sums)] = False
    if len(cells := np.flatnonzero(can_merge)):
        # A random projection proposes the equal rows, and a comparison confirms them.
        projections = terms[cells] @ np.random.default_rng(0).random(terms.shape[1])
        keys = np.nan_to_num(constants[cells]) + 1j * projections
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        matches = cells[first_indices[inverse]]
        is_equal = (constants[cells] == constants[matches]) & ((terms[cells] != terms[matches]).sum(axis=1) == 0)
        originals[cells[is_equal]] = matches[is_equal]
    is_kept = originals == np.arange(factors.cell_count)
    return is_kept, (np.cumsum(is_kept) - 1)[originals]


def _merge_steps(
    steps: NDArray[np.int64], inputs: NDArray, root_cells: NDArray, factor_cell_count: int, pair_count: int
) -> tuple[NDArray, NDArray]:
    """Return `elimination_runs` and `elimination_blocks`."""
    counts = steps[:, [STATE_COUNT, FACTOR_COUNT, MESSAGE_COUNT]]
    sizes = np.cumprod(steps[:, [OUTPUT_COUNT, STATE_COUNT, FACTOR_COUNT]], axis=1)
    offsets = np.cumsum(np.vstack([[factor_cell_count, 0, 0], sizes]), axis=0)
    block_ids = np.cumsum(np.log(steps[:, STATE_COUNT])) // MAX_BLOCK_LOG_STATES
    starts_block, starts_run = np.ones((2, len(steps) + 1), dtype=bool)
    starts_block[pair_count + 1 : -1] = np.diff(block_ids[pair_count:]) != 0
    starts_run[1:-1] = np.diff(counts, axis=0).any(axis=1)
    starts = pair_count + np.flatnonzero((starts_run | starts_block)[pair_count:])
    runs = np.zeros((len(starts), FIRST_CONDITIONAL + 1), dtype=np.int64)
    runs[:, [FIRST_OUTPUT, FIRST_CONDITIONAL, FIRST_INPUT]] = offsets[starts]
    runs[:-1, [STATE_COUNT, FACTOR_COUNT, MESSAGE_COUNT]] = counts[starts[:-1]]
    runs[:-1, OUTPUT_COUNT] = np.diff(runs[:, FIRST_OUTPUT])

    first_runs = np.flatnonzero(starts_block[starts])
    last_reads = np.zeros(offsets[-1, 0], dtype=np.int64)
    np.maximum.at(last_reads, inputs, np.arange(len(inputs)))
    last_reads[root_cells] = len(inputs)
    first_exports = runs[first_runs, FIRST_OUTPUT]
    for block, (first, following) in enumerate(pairwise(runs[first_runs])):
        is_exported = last_reads[first[FIRST_OUTPUT] : following[FIRST_OUTPUT]] >= following[FIRST_INPUT]
        first_exports[block] += is_exported.argmax()
    return runs.astype(np.uint64), np.column_stack([first_runs, first_exports])


@lru_cache(maxsize=64)
def _compute_cell_indices(shape: tuple[int, ...], factor_axes: tuple[tuple[int, ...], ...]) -> NDArray[np.int64]:
    """Return, with axes (cell, factor), the flat index in each factor for each cell of a table of `shape`."""
    states = np.indices(shape).reshape(len(shape), -1)
    cell_indices = np.empty((states.shape[1], len(factor_axes)), dtype=np.int64)
    for factor, axes in enumerate(factor_axes):
        cell_indices[:, factor] = np.ravel_multi_index(tuple(states[list(axes)]), [shape[axis] for axis in axes])
    return cell_indices
