"""Translation of a scalar tape into array instructions on contiguous slots.

Each long segment becomes one instruction. Its operands are read in place if they are contiguous, and are otherwise
computed by a fused affine map, which covers gathers and linear predictors. Short segments stay scalar.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesppl.mcmc.logdensity.affine import AffineExpander, AffineMap, get_row_indices
from bayesppl.mcmc.logdensity.instructions import (
    ADD_CONTIGUOUS,
    ADD_DENSE,
    ADD_DOT,
    ADD_GATHERED,
    ADD_SPARSE,
    ARRAY_OPCODES,
    BROADCAST,
    COMPARISON_OPCODES,
    DIFFERENTIATE_A,
    DIFFERENTIATE_B,
    FILL,
    SCALAR_RUN,
    SQUARE,
    TRANSCENDENTAL_OPCODES,
)
from bayesppl.mcmc.logdensity.opcodes import DIV, LOG1P_SCALED_SQUARE, MUL
from bayesppl.mcmc.logdensity.program import FloatArray
from bayesppl.mcmc.logdensity.tape import CONSTANT, INPUT, TERNARY_OPCODES, ZERO, Slots, Tape

MIN_ARRAY_LENGTH = 12
# A slot that this fraction of the rows of an affine map read is multiplied by a dense column.
MIN_COLUMN_DENSITY = 0.2
BINARY_OPCODES = (MUL, DIV, LOG1P_SCALED_SQUARE, *COMPARISON_OPCODES)
# In the units of `LogDensityProgram.cost`: for each array instruction, and for each element by kind.
DISPATCH_COST = 8
ELEMENT_COSTS = {SCALAR_RUN: 2.0, ADD_SPARSE: 1.0, ADD_GATHERED: 0.6, ADD_DENSE: 0.1, FILL: 0.1, BROADCAST: 0.1}
ELEMENT_COSTS |= dict.fromkeys(TRANSCENDENTAL_OPCODES, 1.5)
DEFAULT_ELEMENT_COST = 0.3

# How an operand is obtained: from slots that are constant or stored, or from an affine map.
type Operand = Slots | AffineMap


class _ArrayBuffer:
    """An array that is built by appending to it."""

    def __init__(self, dtype: type) -> None:
        self._parts: list[NDArray] = [np.zeros(0, dtype=dtype)]
        self.size = 0

    def append_values(self, values: NDArray) -> int:
        """Append the flattened `values`, and return their offset."""
        self._parts.append(values.flatten())
        self.size += values.size
        return self.size - values.size

    def to_array(self) -> NDArray:
        return np.concatenate(self._parts, dtype=self._parts[0].dtype, casting="unsafe")


class Vectorizer:
    """Emits the instructions that compute `root_slots` of `tape`. The tape's inputs become the first slots.

    Attributes:
        new_slots: Shape (tape slot,): the slot in the program of each stored slot of the tape.
        instructions: The rows of `LogDensityProgram.instructions`. The buffers hold its fields of the same names.
        cost: The estimated cost of the instructions.
    """

    def __init__(self, tape: Tape, root_slots: Slots) -> None:
        self._tape, self._expander = tape, AffineExpander(tape, root_slots)
        self._operand_starts: dict[bytes, int] = {}
        self.initial_slots, self.coefficients = _ArrayBuffer(np.float64), _ArrayBuffer(np.float64)
        self.indices, self.operands = _ArrayBuffer(np.uint32), _ArrayBuffer(np.uint32)
        self.opcodes = _ArrayBuffer(np.uint8)
        self.instructions: list[list[int]] = []
        self.new_slots, self.cost = np.zeros(tape.slot_count, dtype=np.int64), 0.0

        is_stored, opcodes = np.zeros(tape.slot_count, dtype=bool), tape.opcodes[: tape.slot_count]
        is_stored[root_slots] = is_stored[ZERO] = True
        steps = list(self._plan_steps(is_stored))
        for slots in (np.flatnonzero(opcodes == INPUT), np.flatnonzero(is_stored & (opcodes == CONSTANT))):
            self.new_slots[slots] = self.initial_slots.append_values(tape.values[slots]) + np.arange(len(slots))
        for slots, step in reversed(steps):
            if step is None:
                start = self._emit_scalar_run(slots)
            elif isinstance(step, AffineMap):
                start = self.emit_affine_map(step)
            else:
                start = self._emit_elementwise(slots, step)
            self.new_slots[slots] = start + np.arange(len(slots))

    def _plan_steps(self, is_stored: NDArray[np.bool_]) -> Iterator[tuple[Slots, AffineMap | list[Operand] | None]]:
        """Yield the stored slots of each segment, last first, and how to compute them. None means scalar operations.

        The slots that a step reads are added to `is_stored`.
        """
        tape, expander = self._tape, self._expander
        for segment in reversed(tape.segments):
            stored = (segment.start + is_stored[segment].nonzero()[0]).astype(np.int32)
            if not len(stored) or (opcode := tape.opcodes[segment.start]) in (INPUT, CONSTANT):
                continue
            linear = stored[expander.is_linear[stored]]
            if expander.term_counts[linear].sum() >= 2 * MIN_ARRAY_LENGTH:
                definition = expander.expand_slots(linear, is_definition=True)
                is_stored[definition.matrix.indices] = True
                yield linear, definition
                stored = stored[~expander.is_linear[stored]]
            if len(stored) >= MIN_ARRAY_LENGTH and opcode in ARRAY_OPCODES:
                arity = 3 if opcode in TERNARY_OPCODES else 2 if opcode in BINARY_OPCODES else 1
                yield stored, [self._plan_operand(slots, is_stored) for slots in tape.operands[stored, :arity].T]
            elif len(stored):
                is_stored[tape.operands[stored]] = True
                yield stored, None

    def _plan_operand(self, slots: Slots, is_stored: NDArray[np.bool_]) -> Operand:
        if self._are_constant(slots):
            return slots
        if (slots == slots[0]).all():
            is_stored[slots[0]] = True
            return slots
        operand = self._expander.expand_slots(slots)
        is_stored[operand.matrix.indices] = True
        return operand

    def _are_constant(self, slots: Slots) -> bool:
        return bool((self._tape.opcodes[slots] == CONSTANT).all())

    def _emit_instruction(self, kind: int, count: int, start: int, *arguments: int) -> None:
        self.instructions.append([kind, count, start, *arguments, *[0] * (4 - len(arguments))])
        element_count = count * (arguments[2] if kind == ADD_DENSE else 1)
        self.cost += DISPATCH_COST + element_count * ELEMENT_COSTS.get(kind, DEFAULT_ELEMENT_COST)

    def _emit_scalar_run(self, slots: Slots) -> int:
        start = self.initial_slots.append_values(np.zeros(len(slots)))
        first_operation = self.opcodes.append_values(self._tape.opcodes[slots])
        operands = self.new_slots[self._tape.operands[slots]]
        self.operands.append_values(np.column_stack([operands, start + np.arange(len(slots))]))
        if not self.instructions or self.instructions[-1][0] != SCALAR_RUN:
            self._emit_instruction(SCALAR_RUN, 0, 0, first_operation)
        self.instructions[-1][1] += len(slots)
        self.cost += ELEMENT_COSTS[SCALAR_RUN] * len(slots)
        return start

    def _emit_elementwise(self, slots: Slots, operands: list[Operand]) -> int:
        opcode, starts, flags = int(self._tape.opcodes[slots[0]]), [0, 0, 0], 0
        for index, (operand, flag) in enumerate(zip(operands, (DIFFERENTIATE_A, DIFFERENTIATE_B, 0), strict=False)):
            operand_slots = self._tape.operands[slots, index]
            if (key := operand_slots.tobytes()) not in self._operand_starts:
                self._operand_starts[key] = self._emit_operand(operand)
            starts[index] = self._operand_starts[key]
            flags |= 0 if opcode in COMPARISON_OPCODES or self._are_constant(operand_slots) else flag
        if opcode == MUL and starts[0] == starts[1]:
            opcode, flags = SQUARE, DIFFERENTIATE_A
        start = self.initial_slots.append_values(np.zeros(len(slots)))
        self._emit_instruction(opcode, len(slots), start, *starts, flags)
        return start

    def _emit_operand(self, operand: Operand) -> int:
        """Return the first of the contiguous slots that hold `operand`."""
        if isinstance(operand, AffineMap):
            offsets, matrix = operand
            slots = self.new_slots[matrix.indices]
            is_copy = (np.diff(matrix.indptr) == 1).all() and (matrix.data == 1).all() and not offsets.any()
            return int(slots[0]) if is_copy and _is_contiguous(slots) else self.emit_affine_map(operand)
        start = self.initial_slots.append_values(self._tape.values[operand])
        if not self._are_constant(operand):
            self._emit_instruction(BROADCAST, len(operand), start, 0, self.new_slots[operand[0]])
        return start

    def _sort_entries(self, matrix: sparse.csr_array) -> tuple[NDArray, NDArray, FloatArray]:
        """Return the row, the program's slot and the weight of each nonzero entry, sorted by row and slot."""
        rows, slots = get_row_indices(matrix), self.new_slots[matrix.indices]
        order = np.argsort(rows * self.initial_slots.size + slots, kind="stable")
        order = order[matrix.data[order] != 0]
        return rows[order], slots[order], matrix.data[order]

    def emit_affine_map(self, affine_map: AffineMap) -> int:
        """Return the first of the slots that hold the rows of `affine_map`, which reads stored slots of the tape.

        Dense columns come first, then dot products, then layers with one entry in most rows, then the other entries.
        """
        row_count, start = len(affine_map.offsets), self.initial_slots.append_values(affine_map.offsets)
        self._emit_instruction(FILL, row_count, start, self.coefficients.append_values(affine_map.offsets))
        rows, slots, weights = self._sort_entries(affine_map.matrix)
        columns, inverse, counts = np.unique(slots, return_inverse=True, return_counts=True)
        is_dense_column = counts >= max(MIN_ARRAY_LENGTH // 2, MIN_COLUMN_DENSITY * row_count)
        is_emitted = is_dense_column[inverse]
        if column_count := int(is_dense_column.sum()):
            dense = np.zeros((column_count, row_count))
            dense[(np.cumsum(is_dense_column) - 1)[inverse[is_emitted]], rows[is_emitted]] = weights[is_emitted]
            offsets = self.coefficients.append_values(dense), self.indices.append_values(columns[is_dense_column])
            self._emit_instruction(ADD_DENSE, row_count, start, *offsets, column_count)
        rows, slots, weights = rows[~is_emitted], slots[~is_emitted], weights[~is_emitted]

        is_emitted = np.zeros(len(rows), dtype=bool)
        for run in _find_runs(rows, slots):
            offset = self.coefficients.append_values(weights[run])
            self._emit_instruction(ADD_DOT, run.stop - run.start, start + rows[run.start], offset, slots[run.start])
            is_emitted[run] = True
        rows, slots, weights = rows[~is_emitted], slots[~is_emitted], weights[~is_emitted]

        layers = np.arange(len(rows)) - np.searchsorted(rows, rows)
        layer_count = int((np.bincount(layers) >= max(MIN_ARRAY_LENGTH, row_count / 2)).sum())
        for layer in range(layer_count):
            is_member = layers == layer
            self._emit_entries(start, rows[is_member], slots[is_member], weights[is_member])
        if (is_member := layers >= layer_count).any():
            self._emit_entries(start, rows[is_member], slots[is_member], weights[is_member])
        return start

    def _emit_entries(self, start: int, rows: NDArray, slots: NDArray, weights: FloatArray) -> None:
        count, offset = len(rows), self.coefficients.append_values(weights)
        if not _is_contiguous(rows):
            self._emit_instruction(
                ADD_SPARSE, count, start, offset, self.indices.append_values(np.stack([slots, rows]))
            )
        elif _is_contiguous(slots):
            self._emit_instruction(ADD_CONTIGUOUS, count, start + rows[0], offset, slots[0])
        else:
            self._emit_instruction(ADD_GATHERED, count, start + rows[0], offset, self.indices.append_values(slots))


def _is_contiguous(indices: NDArray) -> bool:
    return bool((np.diff(indices) == 1).all())


def _find_runs(rows: NDArray, slots: NDArray) -> list[slice]:
    """Return the long ranges of entries that have one row and contiguous slots."""
    breaks = 1 + np.flatnonzero((np.diff(rows) != 0) | (np.diff(slots) != 1))
    starts, stops = np.append(0, breaks), np.append(breaks, len(rows))
    is_long = stops - starts >= 2 * MIN_ARRAY_LENGTH
    return list(map(slice, starts[is_long].tolist(), stops[is_long].tolist(), strict=True))
