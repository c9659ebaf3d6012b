"""Utility tables of influence diagrams, as numeric expressions of their parents' states."""

import math
from collections.abc import Sequence
from fractions import Fraction

from bayesppl.errors import BayespplError
from bayesppl.spec.ir.expressions import Constant, Expression, Operation, Reference, StateLookup
from bayesppl.spec.ir.variables import UtilityCPD
from bayesppl.spec.limits import MAX_UTILITY_CELLS
from bayesppl.spec.parser.constant_folding import get_cardinalities


def check_utility_size(parents: Sequence[Reference]) -> None:
    """Reject a utility table over `parents` that exceeds `MAX_UTILITY_CELLS`, before it is allocated."""
    if (cell_count := math.prod(get_cardinalities(parents))) > MAX_UTILITY_CELLS:
        raise BayespplError(
            f"its utility table has {cell_count:,} cells, over the limit of {MAX_UTILITY_CELLS:,}; "
            "split it into several utilities, which are added up"
        )


def build_utility_cpd(parents: Sequence[Reference], cells: Sequence[Fraction]) -> UtilityCPD:
    """Build the utility that has one cell for each joint state of `parents`, in C order."""
    return UtilityCPD(_build_lookup(parents, list(cells)), table_parents=tuple(parents), table_cells=tuple(cells))


def _build_lookup(parents: Sequence[Reference], cells: list[Fraction]) -> Expression:
    if cells.count(cells[0]) == len(cells):
        return Constant(cells[0])
    if len(cells) == len(parents[0].states):
        return StateLookup(parents[0], tuple(cells))
    size = len(cells) // len(parents[0].states)
    branches = [_build_lookup(parents[1:], cells[start : start + size]) for start in range(0, len(cells), size)]
    return _select_branch(parents[0], branches, 0)


def _select_branch(parent: Reference, branches: list[Expression], first_state: int) -> Expression:
    """Select among the `branches` of consecutive states by bisection, which keeps the expression shallow."""
    if branches.count(branches[0]) == len(branches):
        return branches[0]
    middle = len(branches) // 2
    is_lower = tuple([Fraction(state < first_state + middle) for state in range(len(parent.states))])
    lower = _select_branch(parent, branches[:middle], first_state)
    upper = _select_branch(parent, branches[middle:], first_state + middle)
    return Operation("where", (StateLookup(parent, is_lower), lower, upper))
