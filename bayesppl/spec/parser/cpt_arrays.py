"""Vectorized validation of conditional probability tables given as arrays, as in network files."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bayesppl.errors import BayespplError, format_unknown_name_error
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.variables import TabularCPD, Variable
from bayesppl.spec.limits import MAX_CELLS, MAX_PARENTS, check_table_size
from bayesppl.spec.parser.cpt_nesting import get_row_location
from bayesppl.spec.parser.cpt_rows import ROW_SUM_TOLERANCE, describe_invalid_row
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.parser.values import check_distinct

# The margin absorbs floating-point error in the row sum.
FLOAT_ROW_SUM_TOLERANCE = float(ROW_SUM_TOLERANCE) + 1e-12


class TableEntry(NamedTuple):
    """An unvalidated table. `weights` has axes (*parent states, state), and its rows must sum to about 1."""

    name: str
    states: Sequence[str]
    parents: Sequence[str]
    weights: np.ndarray
    line: int = 0


def build_tabular_variables(
    entries: Sequence[TableEntry], other_references: Mapping[str, Reference], origin: str
) -> list[Variable]:
    """Validate and normalize `entries`. Their parents are other entries or members of `other_references`."""
    if not entries:
        return []
    references = {**other_references, **{entry.name: Reference(entry.name, tuple(entry.states)) for entry in entries}}
    try:
        parent_lists = [_resolve_parents(entry := current_entry, references) for current_entry in entries]
    except BayespplError as error:
        raise SourceLocation(origin, entry.line, entry.name).make_error(str(error)) from None
    # Validate all cells at once: per-table NumPy calls would cost more than parsing the file.
    cells = np.concatenate([entry.weights for entry in entries], axis=None, dtype=np.float64)
    row_lengths = np.array([len(entry.states) for entry in entries])
    row_lengths = row_lengths.repeat([entry.weights.size // len(entry.states) for entry in entries])
    with np.errstate(all="ignore"):
        row_sums = np.add.reduceat(cells, row_lengths.cumsum() - row_lengths)
    if not (cells.min() >= 0 and abs(row_sums - 1).max() <= FLOAT_ROW_SUM_TOLERANCE):
        _raise_first_invalid_row(entries, parent_lists, origin)
    values = cells / row_sums.repeat(row_lengths)
    values.flags.writeable = cells.flags.writeable = False
    variables, end = [], 0
    for (name, _, _, weights, _), given in zip(entries, parent_lists, strict=True):
        start, end, shape = end, end + weights.size, weights.shape
        table = TabularCPD(given, values[start:end].reshape(shape), cells[start:end].reshape(shape))
        variables.append(Variable(name, references[name].states, table))
    return variables


def _resolve_parents(entry: TableEntry, references: Mapping[str, Reference]) -> tuple[Reference, ...]:
    name, states, parents, weights, _ = entry
    if not (name and len(states)) or "" in states:
        raise BayespplError("a variable needs a name and at least one state, and no state may be empty")
    check_distinct(states)
    check_distinct(parents)
    try:
        given = tuple([references[parent] for parent in parents])
    except KeyError as error:
        raise BayespplError(
            format_unknown_name_error("there is no parent", error.args[0], references, "The variables")
        ) from None
    shape = (*[len(parent.states) for parent in given], len(states))
    if weights.size > MAX_CELLS or len(given) > MAX_PARENTS:
        check_table_size(shape)
    if weights.shape != shape or not weights.size:
        raise BayespplError(f"its table has the shape {weights.shape}, but its parents and states need {shape}")
    return given


def _raise_first_invalid_row(
    entries: Sequence[TableEntry], parent_lists: Sequence[tuple[Reference, ...]], origin: str
) -> None:
    for entry, given in zip(entries, parent_lists, strict=True):
        rows = entry.weights.reshape(-1, len(entry.states))
        with np.errstate(all="ignore"):
            is_valid = (rows.min(axis=1) >= 0) & (abs(rows.sum(axis=1) - 1) <= FLOAT_ROW_SUM_TOLERANCE)
        for row in np.flatnonzero(~is_valid):
            location = get_row_location(SourceLocation(origin, entry.line, entry.name), given, int(row))
            raise location.make_error(describe_invalid_row(rows[row].tolist(), entry.states, "correct them"))
