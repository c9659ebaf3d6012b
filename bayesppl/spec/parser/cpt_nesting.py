"""Table rows nested by parent state, where `else` is the default for the unlisted states of a level."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from bayesppl.errors import format_name_list, format_unknown_name_error
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.parser.constant_folding import get_cardinalities
from bayesppl.spec.parser.locations import RawMapping, SourceLocation
from bayesppl.spec.parser.values import describe_value
from bayesppl.tabular.text import match_state

type RowReader[Row] = Callable[[object, SourceLocation], Row]
ELSE_INDEX = -1
# CPD keys whose rows are text rather than mappings of cells.
_TEXT_ROW_KINDS = ("is", "dist", "utility")


@lru_cache(maxsize=256)
def _get_state_indices(states: tuple[str, ...]) -> dict[str, int]:
    return {"else": ELSE_INDEX} | {state: index for index, state in enumerate(states)}


def index_keys_by_state(level: RawMapping, reference: Reference, location: SourceLocation) -> dict[int, object]:
    """Map the index of each state that `level` lists, and ELSE_INDEX, to the key as it is written."""
    indices = _get_state_indices(reference.states)
    keys: dict[int, object] = {}
    for key in level:
        index = indices.get(key)
        if index is None:
            index = (
                ELSE_INDEX if is_else(key) and "else" not in reference.states else match_state(key, reference.states)
            )
        if index is None and reference.kind == "column" and not any(map(is_else, level)):
            continue  # The data may lack this level. Without `else`, a misspelled key still leaves a row missing.
        if index is None:
            raise location.locate_key(level, key).make_error(
                format_unknown_name_error(f"{reference} has no state", key, reference.states, "Its states")
            )
        if index in keys:
            raise location.locate_key(level, key).make_error(
                f"{keys[index]!r} and {key!r} name the same state; remove one"
            )
        keys[index] = key
    return keys


def is_else(key: object) -> bool:
    return str(key).lower() == "else"


def is_broadcast_row(raw: object, kind: str, is_under_else: bool) -> bool:
    """Return whether `raw`, found above the innermost level, is one row for all remaining parent states."""
    if not isinstance(raw, dict):
        return is_under_else or kind != "p"
    return is_under_else and kind not in _TEXT_ROW_KINDS and not any(isinstance(cell, dict) for cell in raw.values())


def iter_raw_rows(
    raw: object, kind: str, depth: int, location: SourceLocation, is_under_else: bool
) -> Iterator[tuple[object, SourceLocation]]:
    """Yield each unparsed row with its location. This does not require the parents' states."""
    if depth == 0 or not isinstance(raw, dict) or is_broadcast_row(raw, kind, is_under_else):
        yield raw, location
        return
    for key, subtree in raw.items():
        yield from iter_raw_rows(subtree, kind, depth - 1, location.locate_key(raw, key), is_else(key))


def read_nested_rows[Row](
    raw: object,
    kind: str,
    given: Sequence[Reference],
    read_row: RowReader[Row],
    location: SourceLocation,
    is_under_else: bool = False,
    depth: int = 0,
) -> list[Row | None]:
    """Return one parsed row per joint state of `given[depth:]`, in C order, with None for a missing row."""
    if depth == len(given) or is_broadcast_row(raw, kind, is_under_else):
        with location:
            return [read_row(raw, location)] * math.prod(get_cardinalities(given[depth:]))
    parent = given[depth]
    if not isinstance(raw, dict):
        raise location.make_error(
            f"needs a row for each state of {parent} ({format_name_list(parent.states)}), but has {describe_value(raw)}"
        )
    keys = index_keys_by_state(raw, parent, location)
    rows_by_state: dict[int, list[Row | None]] = {}
    for index, key in keys.items():
        context = f"{location.context}, {'' if depth else 'given '}{parent}={key}"
        key_location = location.locate_key(raw, key, context)
        rows_by_state[index] = read_nested_rows(
            raw[key], kind, given, read_row, key_location, index == ELSE_INDEX, depth + 1
        )
    default_rows = rows_by_state.get(ELSE_INDEX) or [None] * math.prod(get_cardinalities(given[depth + 1 :]))
    return [row for index in range(len(parent.states)) for row in rows_by_state.get(index, default_rows)]


def nest_rows(rows: Sequence[object], axes: Sequence[Sequence[str]]) -> object:
    """Convert rows in C order to mappings nested by the states of each axis."""
    for states in reversed(axes):
        size = len(states)
        rows = [dict(zip(states, rows[start : start + size], strict=True)) for start in range(0, len(rows), size)]
    return rows[0]


def format_row_condition(given: Sequence[Reference], row_index: int) -> str:
    """Return the parent assignment of a row, such as `a=yes, b=no`."""
    parts = []
    for parent in reversed(given):
        row_index, index = divmod(row_index, len(parent.states))
        parts.append(f"{parent}={parent.states[index]}")
    return ", ".join(reversed(parts))


def get_row_location(location: SourceLocation, given: Sequence[Reference], row_index: int) -> SourceLocation:
    return (
        location._replace(context=f"{location.context}, given {format_row_condition(given, row_index)}")
        if given
        else location
    )


def require_all_rows[Row](rows: list[Row | None], given: Sequence[Reference], location: SourceLocation) -> list[Row]:
    """Return `rows`, or raise an error that names the first missing row."""
    present_rows = [row for row in rows if row is not None]
    if len(present_rows) < len(rows):
        other_missing_count = len(rows) - len(present_rows) - 1
        condition = format_row_condition(given, rows.index(None)) + (
            f" and {other_missing_count:,} more" if other_missing_count else ""
        )
        raise location.make_error(f"there is no row for {condition}; add it, or an `else` for the rest")
    return present_rows
