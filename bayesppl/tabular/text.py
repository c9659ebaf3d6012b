"""Text normalization, and tolerant matching of cell values to column names and states."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from functools import lru_cache

import numpy as np

# Missing-value markers of R, pandas, spreadsheets and databases. A state with the same name takes precedence.
MISSING_VALUE_TOKENS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "None", "NULL", "null"})

_ZERO_WIDTH_DELETIONS = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))
_TYPOGRAPHIC_TO_ASCII = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--")
_FULL_WIDTH_TO_ASCII = {code_point: code_point - 0xFEE0 for code_point in range(0xFF01, 0xFF5F)}
_NUMBER_PATTERN = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+|[0-9]+,(?![0-9]{3}$)[0-9]+)(e[+-]?[0-9]{1,3})?")
_FORMULA_ESCAPE_PATTERN = re.compile(r"^'\s*(?=[=+\-@])")
_BOOLEAN_SYNONYMS = {"true": ("1", "yes"), "false": ("0", "no")}


def convert_to_text(value: object) -> str:
    """Convert a cell value to its canonical text.

    Args:
        value: A Python, NumPy or pandas scalar.

    Returns:
        `"true"` for True, `"1"` for 1.0, `""` for None, NaN, NA and NaT, and otherwise the usual string form.
    """
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float | np.floating):
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime) else str(value)


def normalize_text(text: str) -> str:
    """Apply Unicode NFC, map full-width characters to ASCII, drop zero-width characters and collapse whitespace."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_ZERO_WIDTH_DELETIONS).translate(_FULL_WIDTH_TO_ASCII)
    return " ".join(text.split())


def make_match_key(text: str) -> str:
    """Return a key that ignores extra whitespace, letter case, typographic punctuation and formula escapes."""
    return _FORMULA_ESCAPE_PATTERN.sub("", normalize_text(text).translate(_TYPOGRAPHIC_TO_ASCII)).casefold()


def is_total_label(text: str) -> bool:
    """Return whether `text` is a typical label of a totals row."""
    return make_match_key(text).rstrip(":") in ("total", "totals", "grand total", "sum")


class NameMatcher:
    """Matches text to a fixed list of names, using the strictest comparison that gives a match.

    The comparisons are, in order: exact, whitespace-insensitive, case-insensitive, and by numeric value.

    Args:
        names: The names to match against.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.exact_indices = {name: index for index, name in enumerate(names)}
        self._indices_by_key: dict[Hashable, list[int]] = {}

    def find_candidates(self, text: str) -> list[int]:
        """Return the indices of the names that match `text`. More than one index means an ambiguous match."""
        if text in self.exact_indices:
            return [self.exact_indices[text]]
        if not self._indices_by_key:
            # Assigned only when complete, because cached matchers are shared between threads.
            indices_by_key: dict[Hashable, list[int]] = {}
            for name, index in self.exact_indices.items():
                for key in _iter_match_keys(name):
                    indices_by_key.setdefault(key, []).append(index)
            self._indices_by_key = indices_by_key
        return next((self._indices_by_key[key] for key in _iter_match_keys(text) if key in self._indices_by_key), [])


def _iter_match_keys(text: str) -> Iterator[Hashable]:
    """Yield the lookup keys of `text`, strictest first."""
    yield "whitespace", _FORMULA_ESCAPE_PATTERN.sub("", normalize_text(text))
    match_key = make_match_key(text)
    yield "case", match_key
    if _NUMBER_PATTERN.fullmatch(match_key):
        yield "value", Decimal(match_key.replace(",", "."))


@lru_cache(maxsize=4096)
def _get_state_matcher(states: tuple[str, ...]) -> NameMatcher:
    return NameMatcher(states)


def find_state_candidates(value: object, states: Sequence[str]) -> list[int]:
    """Find the states that match a cell value. `true` also matches `1` or `yes`, and `1` matches `true`.

    Args:
        value: The cell value.
        states: The state names of the variable.

    Returns:
        Indices into `states`. More than one index means an ambiguous match.
    """
    matcher, text = _get_state_matcher(tuple(states)), convert_to_text(value)
    if candidates := matcher.find_candidates(text):
        return candidates
    match_key = make_match_key(text)
    for boolean, (digit, word) in _BOOLEAN_SYNONYMS.items():
        if match_key == boolean:
            return matcher.find_candidates(digit) or matcher.find_candidates(word)
        if match_key in (digit, f"{digit}.0"):
            return matcher.find_candidates(boolean)
    return []


def match_state(value: object, states: Sequence[str]) -> int | None:
    """Find the unique state that matches a cell value.

    Args:
        value: The cell value.
        states: The state names of the variable.

    Returns:
        An index into `states`, or None if no state or several states match.
    """
    candidates = find_state_candidates(value, states)
    return candidates[0] if len(candidates) == 1 else None
