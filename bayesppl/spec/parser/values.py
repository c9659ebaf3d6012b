"""Validation of raw spec values: names, states, mappings and keywords."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from bayesppl.errors import BayespplError, format_unknown_name_error
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.limits import MAX_NESTING_DEPTH
from bayesppl.spec.parser.locations import LocatedDict, RawMapping, SourceLocation
from bayesppl.tabular.text import convert_to_text, match_state


def read_name(raw: object, expected: str = "a name") -> str:
    """Convert a non-empty scalar to text. `expected` describes the value in the error message."""
    if raw is None or isinstance(raw, dict | list) or not (text := raw if type(raw) is str else convert_to_text(raw)):
        raise BayespplError(f"needs {expected}, but has {describe_value(raw)}")
    return text


def read_names(raw: object) -> tuple[str, ...]:
    """Read one name or a list of distinct names."""
    names = tuple(read_name(item) for item in (raw if isinstance(raw, list) else [raw]))
    check_distinct(names)
    return names


def check_distinct(names: Sequence[str]) -> None:
    """Raise BayespplError for the first duplicate in `names`."""
    if len(set(names)) < len(names):
        seen: set[str] = set()
        for name in names:
            if name in seen:
                raise BayespplError(f"{name!r} is listed twice; remove one")
            seen.add(name)


def describe_value(raw: object) -> str:
    """Return a short description of `raw` for an error message."""
    if isinstance(raw, dict | list):
        return "a mapping" if isinstance(raw, dict) else "a list"
    return "nothing" if raw is None or (isinstance(raw, str) and not raw) else repr(raw)[:60]


def find_state(variable: Variable | Reference, raw: object) -> int:
    """Return the index of the state that `raw` matches, or raise an error with a suggestion."""
    index = match_state(raw, variable.states)
    if index is None:
        raise BayespplError(
            format_unknown_name_error(f"{variable.name} has no state", raw, variable.states, "Its states")
        )
    return index


def find_name(raw: object, names: Collection[str]) -> str:
    """Return the variable name that `raw` matches, case-insensitively if there is no exact match."""
    name = read_name(raw)
    if name in names:
        return name
    choices = tuple(names)
    index = match_state(raw, choices)
    if index is None:
        raise BayespplError(format_unknown_name_error("there is no variable", name, choices, "The variables"))
    return choices[index]


def read_mapping(raw: object, example: str) -> RawMapping:
    if not isinstance(raw, dict):
        raise BayespplError(f"needs a mapping such as {example}, but has {describe_value(raw)}")
    return raw


def read_keywords(raw: object, keywords: Collection[str], location: SourceLocation, example: str) -> LocatedDict:
    """Read a mapping whose keys are in `keywords`, case-insensitively. Entries whose value is None are dropped."""
    with location:
        mapping = read_mapping(raw, example)
    fields = LocatedDict()
    for key, value in mapping.items():
        keyword, key_location = str(key).lower(), location.locate_key(mapping, key)
        if keyword not in keywords:
            raise key_location.make_error(format_unknown_name_error("there is no key", key, keywords, "The keys here"))
        if keyword in fields:
            raise key_location.make_error(f"{keyword!r} is given twice; remove one")
        if value is not None:
            fields[keyword], fields.lines[keyword] = value, key_location.line
    return fields


def copy_raw_value(raw: object, depth: int = 0) -> object:
    """Deep-copy `raw` into plain dicts and lists, so that later mutation by the caller has no effect."""
    if raw is None or isinstance(raw, str | int | float | LocatedDict | PurePath):
        return raw
    if depth > MAX_NESTING_DEPTH:
        raise BayespplError(f"the spec nests deeper than the limit of {MAX_NESTING_DEPTH} levels; is it recursive?")
    if isinstance(raw, tuple) and hasattr(raw, "_fields"):  # A TableEntry.
        return raw
    if isinstance(raw, np.ndarray):
        return raw.tolist()
    if hasattr(raw, "items"):
        _reject_integer_indexed_series(raw)
        return {key: copy_raw_value(value, depth + 1) for key, value in raw.items()}
    if isinstance(raw, Iterable) and not isinstance(raw, bytes):
        return [copy_raw_value(item, depth + 1) for item in raw]
    return raw


def _reject_integer_indexed_series(raw: Any) -> None:
    """Under `repeated`, such a Series would be read as counts keyed by row index rather than as values."""
    if getattr(raw, "ndim", None) == 1 and hasattr(raw, "index") and raw.index.dtype.kind in "iu":
        raise BayespplError(
            "a Series with an integer index is ambiguous; "
            "give series.tolist() for its values, or series.to_dict() to keep the labels"
        )
