"""Recovery of one omitted table row from the variable's marginal distribution."""

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.variables import TabularCPD, Variable
from bayesppl.spec.parser.cpt_nesting import format_row_condition
from bayesppl.spec.parser.cpt_rows import normalize_row
from bayesppl.spec.parser.numbers import format_number


def solve_missing_row(
    rows: Sequence[list[Fraction] | None],
    marginal: Sequence[Fraction],
    child: Reference,
    given: Sequence[Reference],
    parents: Sequence[Variable | None],
) -> list[list[Fraction]]:
    """Return `rows` with its single None replaced by the row that yields `marginal` (law of total probability)."""
    weights = _compute_row_probabilities(given, parents)
    missing_indices = [index for index, row in enumerate(rows) if row is None]
    if len(missing_indices) != 1:
        raise BayespplError(f"`marginal` determines one row, but {len(missing_indices)} are omitted; omit exactly one")
    row_weight, condition = weights[missing_indices[0]], format_row_condition(given, missing_indices[0])
    if not row_weight:
        raise BayespplError(f"{condition} has probability 0, so `marginal` does not determine its row; specify the row")
    partial_marginal = sum(
        weight * np.array(normalize_row(row)) for weight, row in zip(weights, rows, strict=True) if row
    )
    lower_bounds = np.broadcast_to(partial_marginal, len(marginal)).tolist()
    for state, target, lower in zip(child.states, marginal, lower_bounds, strict=True):
        if not lower <= target <= lower + row_weight:
            raise BayespplError(
                f"no row for {condition} gives {state} the marginal {format_number(target)}; given the other rows, "
                f"it must lie between {format_number(lower)} and {format_number(lower + row_weight)}"
            )
    solved_row = [(target - lower) / row_weight for target, lower in zip(marginal, lower_bounds, strict=True)]
    return [row or solved_row for row in rows]


def _compute_row_probabilities(given: Sequence[Reference], parents: Sequence[Variable | None]) -> list[Fraction]:
    """Return the prior probability of each joint assignment of independent root parents, in C order."""
    if not given:
        raise BayespplError("`marginal` needs `given`; for a variable with no parents, write `p`")
    priors = []
    for reference, parent in zip(given, parents, strict=True):
        if parent is None or parent.inputs or not isinstance(parent.cpd, TabularCPD):
            raise BayespplError(
                f"`marginal` needs parents with a fixed table and no parents of their own, unlike {reference}; "
                "specify the missing row"
            )
        priors.append(parent.cpd.fractions)
    return reduce(np.multiply.outer, priors).ravel().tolist()
