"""Accumulation of traced log-probability terms into factor tables over the marginalized discrete variables."""

import math
from collections.abc import Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.logdensity.opcodes import ADD, DIV, MUL, SELECT, SUB
from bayesppl.mcmc.logdensity.tape import CONSTANT, NEG_INF, ZERO, Slots, Tape
from bayesppl.mcmc.tracing.arrays import NO_ELEMENT, TracedArray
from bayesppl.mcmc.tracing.thresholds import ThresholdSource

type Scope = tuple[int, ...]
# (variable, side) for each variable that a term compares with thresholds. An entry on side 1 also applies to all
# higher states, and one on side 0 to all lower states.
type ThresholdSides = tuple[tuple[int, int], ...]


class FactorTables:
    """Log factor tables in one flat array of cells, each of which is a sum of tape slots.

    Args:
        state_counts: The number of states of each marginalized scalar variable.
        max_cells: The limit on the total size of the tables.

    Attributes:
        scopes: The variables of each table. The first table has an empty scope.
        offsets: The first cell of each table.
        cumulative_sums: Arrays of (target, source) cells, which extend threshold entries over their side.
    """

    def __init__(self, state_counts: Sequence[int], max_cells: int) -> None:
        self.state_counts, self.max_cells = state_counts, max_cells
        self.scopes: list[Scope] = []
        self.offsets: list[int] = []
        self.cell_count = 0
        self.cumulative_sums = [np.zeros((0, 2), dtype=np.int64)]
        self._table_offsets: dict[tuple[Scope, ThresholdSides], int] = {}
        self._entries = [(np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int32))]
        self.allocate_table(())

    def allocate_table(self, scope: Scope, sides: ThresholdSides = ()) -> int:
        """Return the first cell of the table over `scope`, which is created on first use."""
        if (scope, sides) not in self._table_offsets:
            self._table_offsets[scope, sides] = offset = self.cell_count
            shape = [self.state_counts[variable] for variable in scope]
            self.cell_count += math.prod(shape)
            if self.cell_count > self.max_cells:
                raise UnsupportedGraphError(f"the factor tables need more than {self.max_cells:,} cells")
            self.scopes.append(scope)
            self.offsets.append(offset)
            for variable, side in sides:
                cells = np.moveaxis(np.arange(offset, self.cell_count).reshape(shape), scope.index(variable), 0)
                cells = cells if side else cells[::-1]
                self.cumulative_sums.append(np.column_stack([cells[1:].ravel(), cells[:-1].ravel()]))
        return self._table_offsets[scope, sides]

    def add_term(self, term: TracedArray) -> None:
        """Add each element of the taped `term` to the table over the variables that it depends on."""
        if (term.data == ZERO).all():
            return
        axes, element_count = term.batch_axes, math.prod(term.core_shape)
        slots = term.data.reshape(*term.data.shape[: len(axes)], element_count)
        slots = np.broadcast_to(slots, (*(axis.size for axis in axes), element_count))
        element_ids = [np.broadcast_to(axis.element_ids, term.core_shape).ravel() for axis in axes]
        compared = {
            k: axis.source.element_id for k, axis in enumerate(axes) if isinstance(axis.source, ThresholdSource)
        }
        variables = [np.full(element_count, compared[k]) if k in compared else ids for k, ids in enumerate(element_ids)]
        if any((variables[k] == other).any() for k in compared for j, other in enumerate(variables) if j != k):
            raise UnsupportedGraphError("a term depends on a change point other than through one threshold per row")
        for sides in product((0, 1), repeat=len(compared)):
            states: list[NDArray] = list(np.indices(slots.shape, sparse=True)[:-1])
            selection = [slice(None)] * len(states)
            for k, side in zip(compared, sides, strict=True):
                thresholds = np.where(element_ids[k] < 0, self.state_counts[compared[k]], element_ids[k])
                states[k], selection[k] = thresholds - 1 + side, slice(side, side + 1)
            self._add_entries(slots[*selection], variables, states, tuple(zip(compared.values(), sides, strict=True)))

    def _add_entries(
        self, slots: Slots, variables: list[NDArray], states: list[NDArray], sides: ThresholdSides
    ) -> None:
        """Add `slots[*batch, element]` to the cell in which each `variables[axis][element]` has `states[axis]`."""
        is_used = slots != ZERO
        for variable, state in zip(variables, states, strict=True):
            is_used &= np.where(variable < 0, state == 0, state >= 0)
        threshold_states = [state for state in states if state.ndim == 1]
        for (compared_variable, _), state in zip(sides, threshold_states, strict=True):
            is_used &= state < self.state_counts[compared_variable]
        for (first, first_state), (second, second_state) in combinations(zip(variables, states, strict=True), 2):
            is_used &= (first != second) | (first_state == second_state)
        cells = np.zeros(1, dtype=np.int64)
        if variables:
            scopes, inverse = np.unique(np.column_stack(variables), axis=0, return_inverse=True)
            offsets, *strides = np.array([self._get_layout(row, sides) for row in scopes.tolist()])[inverse.ravel()].T
            cells = offsets + sum(stride * state for stride, state in zip(strides, states, strict=True))
        self._entries.append((np.broadcast_to(cells, is_used.shape)[is_used], slots[is_used]))

    def _get_layout(self, variables: list[int], sides: ThresholdSides) -> list[int]:
        """Return a table's first cell, then the stride of each of `variables`: 0 for repeats and `NO_ELEMENT`."""
        scope = tuple(sorted(set(variables) - {NO_ELEMENT}))
        strides, stride = {}, 1
        for variable in reversed(scope):
            strides[variable], stride = stride, stride * self.state_counts[variable]
        return [self.allocate_table(scope, sides), *(strides.pop(variable, 0) for variable in variables)]

    def build_affine_map(self, tape: Tape) -> tuple[NDArray[np.float64], sparse.csr_array]:
        """Express the cells as `constants + matrix @ slots`.

        The outermost linear operations of each term are folded into the matrix. Rows that differ only in their
        coefficients are thereby merged, as by sufficient statistics.

        Returns:
            The constants, shape (cell,), and the matrix, shape (cell, slot).
        """
        cells, slots = map(np.concatenate, zip(*self._entries, strict=True))
        weights, constants, nonlinear_entries = np.ones(len(cells)), np.zeros(self.cell_count), []
        while True:
            merged = sparse.csr_array((weights, (cells, slots)), shape=(self.cell_count, tape.slot_count)).tocoo()
            cells, slots, weights = (array[merged.data != 0] for array in (*merged.coords, merged.data))
            is_constant = tape.opcodes[slots] == CONSTANT
            constant_values = weights[is_constant] * tape.values[slots[is_constant]]
            constants += np.bincount(cells[is_constant], constant_values, self.cell_count)
            summands = _expand_linear_operations(tape, slots)
            is_nonlinear = ~is_constant
            is_nonlinear[np.concatenate([summand.indices for summand in summands])] = False
            nonlinear_entries.append((cells[is_nonlinear], slots[is_nonlinear], weights[is_nonlinear]))
            if (is_nonlinear | is_constant).all():
                break
            expanded = [(cells[k], operands, weights[k] * coefficients) for k, operands, coefficients in summands]
            cells, slots, weights = map(np.concatenate, zip(*expanded, strict=True))
        cells, slots, weights = map(np.concatenate, zip(*nonlinear_entries, strict=True))
        return constants, sparse.csr_array((weights, (cells, slots)), shape=(self.cell_count, tape.slot_count))


class _Summand(NamedTuple):
    """The slots at `indices` have `coefficients * operands` as one of their summands."""

    indices: NDArray[np.intp]
    operands: Slots
    coefficients: NDArray[np.float64] | float


def _expand_linear_operations(tape: Tape, slots: Slots) -> list[_Summand]:
    """Decompose those of `slots` that are linear combinations of other slots."""
    opcodes, (a, b, condition) = tape.opcodes[slots], tape.operands[slots].T
    a_value, b_value = tape.values[a], tape.values[b]  # NaN unless constant.
    sums, differences = np.flatnonzero(opcodes == ADD), np.flatnonzero(opcodes == SUB)
    scaled_by_a = np.flatnonzero((opcodes == MUL) & np.isfinite(a_value))
    scaled_by_b = np.flatnonzero((opcodes == MUL) & np.isfinite(b_value))
    quotients = np.flatnonzero((opcodes == DIV) & np.isfinite(1 / b_value))
    # where(condition, -inf, x) equals x + where(condition, -inf, 0), and many rows share the second summand.
    invalid_if = np.flatnonzero((opcodes == SELECT) & (a == NEG_INF) & (b != ZERO))
    valid_if = np.flatnonzero((opcodes == SELECT) & (b == NEG_INF) & (a != ZERO))
    return [
        _Summand(sums, a[sums], 1.0),
        _Summand(sums, b[sums], 1.0),
        _Summand(differences, a[differences], 1.0),
        _Summand(differences, b[differences], -1.0),
        _Summand(scaled_by_a, b[scaled_by_a], a_value[scaled_by_a]),
        _Summand(scaled_by_b, a[scaled_by_b], b_value[scaled_by_b]),
        _Summand(quotients, a[quotients], 1 / b_value[quotients]),
        _Summand(invalid_if, b[invalid_if], 1.0),
        _Summand(invalid_if, tape.record_operation(SELECT, NEG_INF, ZERO, condition[invalid_if]), 1.0),
        _Summand(valid_if, a[valid_if], 1.0),
        _Summand(valid_if, tape.record_operation(SELECT, ZERO, NEG_INF, condition[valid_if]), 1.0),
    ]
