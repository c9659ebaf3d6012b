"""Numba kernels that sum out the finite variables by variable elimination, and draw them by backward sampling.

A message is stored as a log scale, which is its max-product value, times a mantissa of at least 1. Neither can
underflow, and only additions and multiplications are sequential: each block of steps takes its exponentials, and then
its logarithms, in one vectorized loop.
"""

import numpy as np
from numpy.typing import NDArray

from bayesppl.mcmc.logdensity.program import (
    FACTOR_COUNT,
    FIRST_CONDITIONAL,
    FIRST_INPUT,
    FIRST_OUTPUT,
    MESSAGE_COUNT,
    OUTPUT_COUNT,
    SCOPE_SIZE,
    STATE_COUNT,
    VARIABLE,
    DensityWorkspace,
    FloatArray,
    LogDensityProgram,
)
from bayesppl.mcmc.logdensity.vector_math import (
    compute_exp,
    compute_log,
    compute_sum,
    compute_unit_log1p,
    copy_vector,
    register_inlined,
    register_vectorized,
)

type CellIndices = NDArray[np.uint32]

# The passes over a run of steps.
MAXIMIZE, SUM, DIFFERENTIATE = range(3)
# Unsigned indices spare Numba the test for negative ones.
ZERO, ONE, TWO, THREE = map(np.uint64, range(4))


@register_vectorized
def _sum_out_pairs(pairs: FloatArray, conditionals: FloatArray, log_sums: FloatArray) -> float:
    """Store the softmax of each pair of log weights, as in a mixture of two components. Return the total log sum."""
    for k in range(len(log_sums)):
        first, second = pairs[2 * k], pairs[2 * k + 1]
        log_sums[k] = compute_exp(-abs(first - second) if first != second else 0.0)
    for k in range(len(log_sums)):
        first, second, ratio = pairs[2 * k], pairs[2 * k + 1], log_sums[k]
        remainder, reciprocal = compute_unit_log1p(ratio)
        conditionals[2 * k] = (1.0 if first > second else ratio) * reciprocal
        conditionals[2 * k + 1] = (ratio if first > second else 1.0) * reciprocal
        log_sums[k] = (first if first > second else second) + remainder
    return compute_sum(log_sums)


@register_inlined
def _process_outputs(
    kind: int,
    values: FloatArray,
    inputs: CellIndices,
    conditionals: FloatArray,
    outputs: tuple[np.uint64, np.uint64],
    counts: tuple[np.uint64, np.uint64, np.uint64],
) -> None:
    """Apply a pass to consecutive output cells. `values` holds the cells' log scales, mantissas or adjoints."""
    (first_output, output_count), (state_count, factor_count, message_count) = outputs, counts
    if kind == MAXIMIZE:
        for output in range(output_count):
            start, max_log_weight = output * state_count, -np.inf
            for offset in range(state_count):
                log_weight = -0.0  # Unlike 0.0, it is an identity that the compiler removes.
                for factor in range(factor_count):
                    log_weight += values[inputs[(start + offset) * factor_count + factor]]
                conditionals[start + offset] = log_weight
                max_log_weight = log_weight if log_weight > max_log_weight else max_log_weight
            for offset in range(state_count):
                conditionals[start + offset] -= max_log_weight
            values[first_output + output] = max_log_weight
    elif kind == SUM:
        for output in range(output_count):
            start, total = output * state_count, 0.0
            for offset in range(state_count):
                weight = conditionals[start + offset]
                for message in range(message_count):
                    weight *= values[inputs[(start + offset + ONE) * factor_count - ONE - message]]
                conditionals[start + offset] = weight
                total += weight
            values[first_output + output], reciprocal = total, 1 / total
            for offset in range(state_count):
                conditionals[start + offset] *= reciprocal
    else:
        for reverse_index in range(output_count):
            index = output_count - ONE - reverse_index
            start, output_adjoint = index * state_count, values[first_output + index]
            for offset in range(state_count):
                adjoint = output_adjoint * conditionals[start + offset]
                for factor in range(factor_count):
                    values[inputs[(start + offset) * factor_count + factor]] += adjoint


@register_vectorized
def _process_run(
    kind: int, run: NDArray[np.uint64], values: FloatArray, all_inputs: CellIndices, all_conditionals: FloatArray
) -> None:
    """Apply a pass to a row of `LogDensityProgram.elimination_runs`. Constant counts let LLVM unroll the loops."""
    inputs, conditionals = all_inputs[run[FIRST_INPUT] :], all_conditionals[run[FIRST_CONDITIONAL] :]
    outputs, counts = (run[FIRST_OUTPUT], run[OUTPUT_COUNT]), (run[STATE_COUNT], run[FACTOR_COUNT], run[MESSAGE_COUNT])
    if counts == (TWO, THREE, ONE):  # A hidden chain of two states.
        _process_outputs(kind, values, inputs, conditionals, outputs, (TWO, THREE, ONE))
    elif counts[1:] == (THREE, ONE):
        _process_outputs(kind, values, inputs, conditionals, outputs, (counts[0], THREE, ONE))
    elif counts[1:] == (ONE, ZERO):  # A mixture.
        _process_outputs(kind, values, inputs, conditionals, outputs, (counts[0], ONE, ZERO))
    else:
        _process_outputs(kind, values, inputs, conditionals, outputs, counts)


@register_vectorized
def eliminate_variables(program: LogDensityProgram, workspace: DensityWorkspace) -> float:
    """Return the log of the sum over all states, given the factor cells, and store the messages and conditionals."""
    cells, mantissas, conditionals = workspace.cells, workspace.mantissas, workspace.conditionals
    runs, blocks, inputs, logdensity = program.elimination_runs, program.elimination_blocks, program.step_inputs, 0.0
    if program.pair_count:
        log_sums = cells[len(program.cell_constants) :][: program.pair_count]
        logdensity = _sum_out_pairs(cells[inputs[0] :], conditionals, log_sums)
    for block in range(len(blocks) - 1):
        first_run, stop_run = blocks[block, 0], blocks[block + 1, 0]
        for run in range(first_run, stop_run):
            _process_run(MAXIMIZE, runs[run], cells, inputs, conditionals)
        weights = conditionals[runs[first_run, FIRST_CONDITIONAL] : runs[stop_run, FIRST_CONDITIONAL]]
        for k in range(len(weights)):  # NaN is the difference of two -inf, in a row that has no possible state.
            weights[k] = compute_exp(weights[k] if weights[k] < 0 else 0.0)
        for run in range(first_run, stop_run):
            _process_run(SUM, runs[run], mantissas, inputs, conditionals)
        messages, factors = cells[: runs[stop_run, FIRST_OUTPUT]][blocks[block, 1] :], mantissas[blocks[block, 1] :]
        for k in range(len(messages)):
            messages[k], factors[k] = messages[k] + compute_log(factors[k]), 1.0
    for root in program.root_cells:
        logdensity += cells[root]
    return logdensity


def differentiate_elimination(program: LogDensityProgram, workspace: DensityWorkspace) -> None:
    """Fill `workspace.cell_adjoints` with the probability of each cell under the last `eliminate_variables`."""
    adjoints, conditionals, runs = workspace.cell_adjoints, workspace.conditionals, program.elimination_runs
    adjoints[:] = 0.0
    for root in program.root_cells:
        adjoints[root] = 1.0
    for run in range(len(runs) - 2, -1, -1):
        _process_run(DIFFERENTIATE, runs[run], adjoints, program.step_inputs, conditionals)
    if program.pair_count:
        copy_vector(adjoints[program.step_inputs[0] :], conditionals[: 2 * program.pair_count])


def sample_discrete_states(
    program: LogDensityProgram, workspace: DensityWorkspace, rng: np.random.Generator, states: NDArray[np.int32]
) -> None:
    """Draw the marginalized variables jointly into `states`, given the position of the last `compute_logdensity`."""
    steps, scopes, conditionals = program.elimination_steps, program.step_scopes, workspace.conditionals
    step_offset, scope_offset = len(conditionals), len(scopes)
    for step in range(program.pair_count):
        states[steps[step, VARIABLE]] = rng.random() < conditionals[2 * step + 1]
    for step in range(len(steps) - 1, program.pair_count - 1, -1):
        state_count = steps[step, STATE_COUNT]
        step_offset -= state_count * steps[step, OUTPUT_COUNT]
        row_offset, remaining_mass, selected_state = step_offset, rng.random(), 0
        for _ in range(steps[step, SCOPE_SIZE]):
            scope_offset -= 1
            row_offset += states[scopes[scope_offset, 0]] * scopes[scope_offset, 1]
        for state in range(state_count):
            if conditionals[row_offset + state] > 0 and remaining_mass >= 0:
                selected_state, remaining_mass = state, remaining_mass - conditionals[row_offset + state]
        states[steps[step, VARIABLE]] = selected_state


HELPERS = (differentiate_elimination, sample_discrete_states)
