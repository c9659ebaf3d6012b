"""Fusion of a tape's linear operations into sparse matrices."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesppl.mcmc.logdensity.opcodes import ADD, DIV, MUL, SUB
from bayesppl.mcmc.logdensity.program import FloatArray
from bayesppl.mcmc.logdensity.tape import CONSTANT, ZERO, Slots, Tape


class AffineMap(NamedTuple):
    """`offsets + matrix @ slots`, where `matrix` has shape (row, slot) and no entry for a constant slot."""

    offsets: FloatArray
    matrix: sparse.csr_array


class AffineExpander:
    """Expresses slots as affine functions of the slots that are worth storing.

    A segment of linear operations is inlined into its readers unless that would repeat much of its work.

    Args:
        tape: The tape. Slots that are recorded later cannot be expanded.
        root_slots: The slots that are read from outside the tape.

    Attributes:
        is_linear: Shape (slot,): whether the slot is a linear combination of its operands with finite coefficients.
        term_counts: Shape (slot,): the number of terms in the expansion of each linear slot.
    """

    def __init__(self, tape: Tape, root_slots: Slots) -> None:
        size = tape.slot_count
        opcodes, (a, b, _) = tape.opcodes[:size], tape.operands[:size].T
        self._values, self._is_constant = tape.values[:size], opcodes == CONSTANT
        a_value, b_value = self._values[a], self._values[b]  # NaN unless constant.
        is_finite = ~self._is_constant | np.isfinite(self._values)
        is_sum = ((opcodes == ADD) | (opcodes == SUB)) & is_finite[a] & is_finite[b]
        is_scaled_by_a = (opcodes == MUL) & np.isfinite(a_value)
        with np.errstate(divide="ignore", over="ignore"):
            factors = np.where(is_scaled_by_a, a_value, np.where(opcodes == DIV, 1 / b_value, b_value))
        self.is_linear = is_sum | (((opcodes == MUL) | (opcodes == DIV)) & np.isfinite(factors) & (factors != 0))
        self._first, self._first_weights = np.where(is_scaled_by_a, b, a), np.where(is_sum, 1.0, factors)
        self._second, self._second_weights = np.where(is_sum, b, ZERO), np.where(opcodes == SUB, -1.0, 1.0)

        is_live = tape.find_ancestors(root_slots)
        use_counts = np.bincount(np.concatenate([tape.operands[:size][is_live].ravel(), root_slots]), minlength=size)
        self._is_inlined, self.term_counts = np.zeros(size, dtype=bool), np.zeros(size, dtype=np.int64)
        inlined_counts, is_candidate = (~self._is_constant).astype(np.int64), self.is_linear & is_live
        for segment in tape.segments:
            if len(slots := segment.start + is_candidate[segment].nonzero()[0]):
                self.term_counts[slots] = terms = (
                    inlined_counts[self._first[slots]] + inlined_counts[self._second[slots]]
                )
                if 2 * (use_counts[slots] - 1) @ (terms - 1) <= use_counts[slots].sum():
                    self._is_inlined[slots], inlined_counts[slots] = True, terms

    def expand_slots(self, slots: Slots, is_definition: bool = False) -> AffineMap:
        """Return one row for each of `slots`. With `is_definition`, these linear slots are expanded even if stored."""
        row_count = len(slots)
        rows, weights, entries, offsets = np.arange(row_count), np.ones(row_count), [], np.zeros(row_count)
        is_expanded = self._is_inlined[slots] | is_definition
        while len(slots):
            is_constant = self._is_constant[slots]
            offsets += np.bincount(rows[is_constant], (weights * self._values[slots])[is_constant], row_count)
            is_stored = ~(is_constant | is_expanded)
            entries.append((rows[is_stored], slots[is_stored], weights[is_stored]))
            rows, slots, weights = rows[is_expanded], slots[is_expanded], weights[is_expanded]
            has_second = self._second[slots] != ZERO
            rows = np.concatenate([rows, rows[has_second]])
            weights = np.concatenate(
                [weights * self._first_weights[slots], (weights * self._second_weights[slots])[has_second]]
            )
            slots = np.concatenate([self._first[slots], self._second[slots[has_second]]])
            is_expanded = self._is_inlined[slots]
        rows, slots, weights = map(np.concatenate, zip(*entries, strict=True))
        return AffineMap(offsets, sparse.csr_array((weights, (rows, slots)), shape=(row_count, len(self._values))))


def get_row_indices(matrix: sparse.csr_array) -> NDArray[np.intp]:
    """Return the row of each stored entry of `matrix`."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
