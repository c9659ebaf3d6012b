"""Parsing of one table row of probabilities, counts or pseudo-counts, keyed by state."""

from collections.abc import Callable, Sequence
from fractions import Fraction

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.parser.cpt_nesting import ELSE_INDEX, index_keys_by_state
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.parser.numbers import format_number, read_number, read_weight
from bayesppl.spec.parser.values import read_mapping

ROW_SUM_TOLERANCE = Fraction(1, 1000)
_ZERO = Fraction(0)


def read_cells[Cell](
    raw: object, variable: Reference, read_cell: Callable[[object], Cell], location: SourceLocation
) -> list[Cell | None]:
    """Return one cell per state, with None where the row has neither that state nor `else`."""
    row = read_mapping(raw, f"{{{variable.states[0]}: 0.4}}")
    cells = {}
    for index, key in index_keys_by_state(row, variable, location).items():
        try:
            cells[index] = read_cell(row[key])
        except BayespplError as error:
            raise location.locate_key(row, key).make_error(f"{key}: {error}") from None
    default_cell = cells.get(ELSE_INDEX)
    return [cells.get(index, default_cell) for index in range(len(variable.states))]


def describe_invalid_row(cells: Sequence[Fraction | float | None], states: Sequence[str], remedy: str = "") -> str:
    """Return the error message for cells that are not a probability vector."""
    specified_cells = {state: cell for state, cell in zip(states, cells, strict=True) if cell is not None}
    for state, cell in specified_cells.items():
        if not 0 <= cell < float("inf"):
            return f"{state}: {format_number(cell)} is not a probability; use a number from 0 to 1"
    total = sum(specified_cells.values())
    omitted_states = [state for state in states if state not in specified_cells]
    cell_list = format_name_list(f"{state} {format_number(cell)}" for state, cell in specified_cells.items())
    remedy = remedy or _suggest_remedy(total, omitted_states)
    return f"probabilities add up to {format_number(total)}, not 1 ({cell_list}); {remedy}"


def _suggest_remedy(total: Fraction | float, omitted_states: Sequence[str]) -> str:
    if total > 1:
        return "correct them, or use `counts` for unnormalized weights"
    if omitted_states:
        return f"only one state may be omitted, but {format_name_list(omitted_states)} are missing"
    return "correct them, or add a state in `states` to take the remainder"


def complete_probabilities(cells: Sequence[Fraction | None], states: Sequence[str]) -> list[Fraction]:
    """Fill one omitted cell with the remainder, or several with 0, and check the sum against ROW_SUM_TOLERANCE."""
    specified_cells = [cell for cell in cells if cell is not None]
    remainder = 1 - sum(filter(None, specified_cells), _ZERO)
    has_one_omitted = len(specified_cells) == len(cells) - 1
    if any(cell.numerator < 0 for cell in specified_cells) or (
        abs(remainder) > ROW_SUM_TOLERANCE and not (has_one_omitted and remainder > 0)
    ):
        raise BayespplError(describe_invalid_row(cells, states))
    omitted_value = max(remainder, _ZERO) if has_one_omitted else _ZERO
    return [omitted_value if cell is None else cell for cell in cells]


def normalize_row(row: Sequence[Fraction]) -> list[Fraction]:
    total = sum(row, _ZERO)
    return [cell / total for cell in row]


def read_probabilities(raw: object, variable: Reference, location: SourceLocation) -> list[Fraction]:
    """Read a row of `p` and normalize it exactly."""
    return normalize_row(complete_probabilities(read_cells(raw, variable, read_number, location), variable.states))


def read_counts(raw: object, variable: Reference, location: SourceLocation) -> list[Fraction]:
    """Read a row of `counts`. Omitted states count 0, and the scalar 1 is a uniform row."""
    if not isinstance(raw, dict):
        if read_number(raw) != 1:
            raise BayespplError(
                f"needs a count for each state, as in {{{variable.states[0]}: 3}}, or 1 for a uniform row"
            )
        return [Fraction(1)] * len(variable.states)
    counts = [cell or _ZERO for cell in read_cells(raw, variable, read_weight, location)]
    if not any(counts):
        raise BayespplError("every count is 0; make one positive, or use `dirichlet` for an uncertain table")
    return counts


def read_all_cells(
    raw: object, variable: Reference, read_cell: Callable[[object], Fraction], location: SourceLocation
) -> list[Fraction]:
    """Read a row in which no state may be omitted."""
    cells = read_cells(raw, variable, read_cell, location)
    if None in cells:
        missing = format_name_list(state for state, cell in zip(variable.states, cells, strict=True) if cell is None)
        raise BayespplError(f"there is no number for {missing}; add it, or an `else` for the rest")
    return [cell or _ZERO for cell in cells]


def read_pseudo_counts(raw: object, variable: Reference, location: SourceLocation) -> list[Fraction]:
    """Read a row of `dirichlet`. A scalar applies to every state."""
    return read_all_cells(
        raw if isinstance(raw, dict) else dict.fromkeys(variable.states, raw), variable, _read_pseudo_count, location
    )


def _read_pseudo_count(raw: object) -> Fraction:
    number = read_number(raw)
    if number <= 0:
        raise BayespplError(f"a pseudo-count must be positive, not {raw}; 1 is the flat prior")
    return number
