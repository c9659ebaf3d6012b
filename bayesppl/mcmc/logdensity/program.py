"""The flat arrays that represent a log density, and the memory for evaluating it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]

# The columns of `LogDensityProgram.elimination_steps`.
VARIABLE, STATE_COUNT, OUTPUT_COUNT, FACTOR_COUNT, MESSAGE_COUNT, SCOPE_SIZE = range(6)
# `LogDensityProgram.elimination_runs` has the same four counts, and these columns.
FIRST_OUTPUT, FIRST_INPUT, FIRST_CONDITIONAL = 0, 5, 6


class MetropolisMoves(NamedTuple):
    """The proposals that cross regions of zero or low density, which NUTS and steps of single counts cannot.

    Attributes:
        group_offsets: Shape (group + 1,): the first direction of each group. A proposal combines some of one group.
        proposal_counts: Shape (group,): the proposals per direction and transition.
        direction_offsets: Shape (direction + 1,): the first entry of each direction.
        entries: Shape (entry, 2): the index of a count in the position, and its integer coefficient.
        reflected_indices: The continuous values that may have a mode on each side of 0.
        initial_counts: Shape (position,): counts that satisfy the linear constraints, and NaN elsewhere.
        grid_cdf: Shape (cell + 1,), or empty: the cumulative probabilities with which a position is proposed in each
            cell of a regular grid over the logistic function of its coordinates, in row-major order.
    """

    group_offsets: NDArray[np.int64]
    proposal_counts: NDArray[np.int64]
    direction_offsets: NDArray[np.int64]
    entries: NDArray[np.int64]
    reflected_indices: NDArray[np.int64]
    initial_counts: FloatArray
    grid_cdf: FloatArray = np.zeros(0)


class LogDensityProgram(NamedTuple):
    """A log density, as array instructions that fill factor tables, and a variable elimination schedule.

    A position holds `continuous_size` unconstrained values, followed by the counts that are not marginalized.
    A cell is an entry of a log factor table or of a message.

    Attributes:
        continuous_size: The length of the gradient.
        cost: An operation count that is roughly proportional to the time of one gradient evaluation.
        initial_slots: Shape (slot,). Slots hold the position, the other inputs, and then constants and results.
        instructions: Shape (instruction, 7), in the format that the module `instructions` describes.
        coefficients: The weights of the linear instructions.
        indices: Their slots and rows.
        opcodes: Shape (scalar operation,).
        operands: Shape (scalar operation, 4): the three slots that each reads, and the one that it writes.
        term_slots: The slots that are terms of a cell.
        term_weights: Shape (term,): their coefficients.
        term_owners: Shape (term,): the index in the position of the separable count that each reads, or -1.
        is_separable: Shape (position,): whether it is a count that shares no term with another discrete variable.
        output_slots: The slots whose values are recorded with each draw.
        cell_constants: Shape (factor cell,): the constant term of each cell.
        cell_start: The first of the slots that hold the rest of each factor cell.
        cumulative_sums: Shape (addition, 2): (target, source) cells, added in order once the cells are filled.
        elimination_steps: Shape (step, 6). Each step sums out one `VARIABLE` and appends `OUTPUT_COUNT` cells. The
            last `MESSAGE_COUNT` of its factors are outputs of earlier steps.
        elimination_runs: Shape (run + 1, 7): consecutive steps with equal counts, whose outputs are merged. The last
            row holds the end offsets. The first `pair_count` steps are in no run.
        elimination_blocks: Shape (block + 1, 2): the first run of each block, within which no mantissa can overflow,
            and the first of its outputs that is read after it.
        step_inputs: The cells that the steps read, in the order (step, output cell, state, factor).
        step_scopes: Shape (entry, 2): (variable, stride) for each of the `SCOPE_SIZE` variables of each step's output.
        pair_count: The number of leading steps that sum out an independent binary variable. Their cells are adjacent.
        root_cells: The cells whose sum is the log density, apart from the terms of those steps.
        moves: The Metropolis proposals that this density requires.
    """

    continuous_size: int
    cost: int
    initial_slots: FloatArray
    instructions: NDArray[np.int64]
    coefficients: FloatArray
    indices: NDArray[np.uint32]
    opcodes: NDArray[np.uint8]
    operands: NDArray[np.uint32]
    term_slots: NDArray[np.int64]
    term_weights: FloatArray
    term_owners: NDArray[np.int64]
    is_separable: NDArray[np.bool_]
    output_slots: NDArray[np.uint32]
    cell_constants: FloatArray
    cell_start: int
    cumulative_sums: NDArray[np.uint32]
    elimination_steps: NDArray[np.int64]
    elimination_runs: NDArray[np.uint64]
    elimination_blocks: NDArray[np.int64]
    step_inputs: NDArray[np.uint32]
    step_scopes: NDArray[np.int64]
    pair_count: int
    root_cells: NDArray[np.uint32]
    moves: MetropolisMoves


class DensityWorkspace(NamedTuple):
    """The intermediate results of one evaluation. Each thread needs its own.

    Attributes:
        slots: Shape (slot,).
        slot_adjoints: Shape (slot,): the derivative of the log density with respect to each slot.
        partial_derivatives: Shape (2, slot): the derivatives of each result with respect to its first operands.
        cells: Shape (cell,): the factor tables, then the messages.
        mantissas: Shape (cell,): a factor of each message, which is 1 once it is read outside its block.
        cell_adjoints: Shape (cell,).
        conditionals: The distribution of each eliminated variable given those eliminated after it, in the order
            (step, output cell, state).
    """

    slots: FloatArray
    slot_adjoints: FloatArray
    partial_derivatives: FloatArray
    cells: FloatArray
    mantissas: FloatArray
    cell_adjoints: FloatArray
    conditionals: FloatArray


def allocate_density_workspace(program: LogDensityProgram) -> DensityWorkspace:
    state_counts, output_counts = program.elimination_steps[:, [STATE_COUNT, OUTPUT_COUNT]].T
    cell_count = len(program.cell_constants) + int(output_counts.sum())
    return DensityWorkspace(
        slots=program.initial_slots.copy(),
        slot_adjoints=np.zeros(len(program.initial_slots)),
        partial_derivatives=np.zeros((2, len(program.initial_slots))),
        cells=np.zeros(cell_count),
        mantissas=np.ones(cell_count),
        cell_adjoints=np.zeros(cell_count),
        conditionals=np.zeros(int((state_counts * output_counts).sum())),
    )
