"""Detection of counts that are conditionally independent, so that one evaluation updates all of them."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesppl.mcmc.logdensity.affine import get_row_indices
from bayesppl.mcmc.logdensity.tape import CONSTANT, INPUT, Slots, Tape

NO_COUNT, SEVERAL_COUNTS = -1, -2


def find_slot_owners(tape: Tape, terms: sparse.csr_array, count_slots: Slots) -> NDArray[np.int64]:
    """Return, for each slot, the index of the separable count that it depends on, or a negative number.

    A count is separable if each term that depends on it reads no other count and no marginalized variable.

    Args:
        tape: The tape.
        terms: Shape (cell, slot): the weight of each term. The first cell involves no marginalized variable.
        count_slots: The input slots of the counts.
    """
    owners = np.full(tape.slot_count, NO_COUNT)
    if len(count_slots) < 2:
        return owners
    owners[count_slots] = np.arange(len(count_slots))
    for segment in tape.segments[1:]:
        if segment.stop > segment.start and tape.opcodes[segment.start] not in (INPUT, CONSTANT):
            operand_owners = owners[tape.operands[segment]]
            highest = operand_owners.max(axis=1)
            is_unique = ((operand_owners == NO_COUNT) | (operand_owners == highest[:, None])).all(axis=1)
            owners[segment] = np.where(is_unique, highest, SEVERAL_COUNTS)
    is_joint = (owners[terms.indices] == SEVERAL_COUNTS) | (get_row_indices(terms) > 0)
    coupled_counts = np.flatnonzero(tape.find_ancestors(terms.indices[is_joint])[count_slots])
    return np.where(np.isin(owners, coupled_counts), SEVERAL_COUNTS, owners)
