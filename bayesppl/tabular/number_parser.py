"""Locale-tolerant number parsing: `1234.5`, `1.234,5`, `1 234,5`, `40%`, `2/5`, and censoring bounds like `>1 <=2`."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from bayesppl.tabular.text import MISSING_VALUE_TOKENS, make_match_key

_BOUND_PATTERN = re.compile(r"(<=|>=|<|>|≤|≥) ?([^<>≤≥]*)")
_ASCII_OPERATORS = {"≤": "<=", "≥": ">="}
_FRACTION_PATTERN = re.compile(r"([+-]?[0-9]{1,18})/([1-9][0-9]{0,17})")
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_NON_FLOAT_CHARACTER_PATTERN = re.compile(r"[^0-9.eE+\-]")
_AMBIGUOUS_POINT_PATTERN = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
_MAX_NUMBER_LENGTH = 400


def _compile_number_pattern(decimal_mark: str, group_separator: str) -> re.Pattern[str]:
    """The groups are the sign, integer part, fractional part, exponent and percent sign."""
    integer_part = rf"[1-9][0-9]{{0,2}}(?:[{group_separator} '][0-9]{{3}})+|[0-9]+|(?=[{decimal_mark}][0-9])"
    return re.compile(rf"([+-]?)({integer_part})(?:[{decimal_mark}]([0-9]*))?(?:e([+-]?[0-9]{{1,4}}))?( ?%)?")


_PATTERN_BY_DECIMAL_MARK = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}


def parse_plain_numbers(texts: list[str]) -> NDArray[np.float64] | None:
    """Fast path for float literals and missing values (NaN).

    Returns None if any text has another syntax, or if every point could be a thousands separator.
    """
    content = "".join([text for text in texts if text not in MISSING_VALUE_TOKENS])
    if _NON_FLOAT_CHARACTER_PATTERN.search(content):
        return None
    if "." in content and all(_AMBIGUOUS_POINT_PATTERN.fullmatch(text) for text in texts if "." in text):
        return None
    try:
        return np.array([np.nan if text in MISSING_VALUE_TOKENS else float(text) for text in texts])
    except ValueError:
        return None


def split_bounds(text: str) -> list[tuple[str, str]]:
    """Split a cell into pairs of a comparison operator (empty if uncensored) and a normalized number text.

    A cell has one pair, or two if it is an interval with a lower and an upper bound in either order.
    """
    match_key = make_match_key(text)
    if _BOUND_PATTERN.match(match_key):
        bounds = [
            (_ASCII_OPERATORS.get(sign, sign), number.rstrip(" ,"))
            for sign, number in _BOUND_PATTERN.findall(match_key)
        ]
        is_complete = not match_key.endswith(",")
        if is_complete and len({sign[0] for sign, _ in bounds}) == len(bounds):
            return bounds
    return [("", match_key)]


def parse_number_candidates(number_text: str) -> dict[str, float]:
    """Map each decimal mark under which the normalized `number_text` is valid to the resulting value."""
    if number_text in _BOOLEAN_VALUES:
        return dict.fromkeys(_PATTERN_BY_DECIMAL_MARK, _BOOLEAN_VALUES[number_text])
    if fraction := _FRACTION_PATTERN.fullmatch(number_text):
        return dict.fromkeys(_PATTERN_BY_DECIMAL_MARK, int(fraction[1]) / int(fraction[2]))
    value_by_mark = {}
    for decimal_mark, pattern in _PATTERN_BY_DECIMAL_MARK.items():
        if len(number_text) <= _MAX_NUMBER_LENGTH and (match := pattern.fullmatch(number_text)):
            sign, integer_part, fractional_part, exponent, percent_sign = match.groups("")
            integer_digits = re.sub("[^0-9]", "", integer_part)
            power = int(exponent or 0) - 2 * bool(percent_sign)
            value_by_mark[decimal_mark] = float(f"{sign}{integer_digits}.{fractional_part}e{power}")
    return value_by_mark


def infer_decimal_marks(texts: Iterable[str]) -> set[str]:
    """Return the decimal marks of the texts that are valid under exactly one mark."""
    candidates = (
        parse_number_candidates(number_text)
        for text in texts
        if "," in text or "." in text
        for _, number_text in split_bounds(text)
    )
    return {mark for value_by_mark in candidates if len(value_by_mark) == 1 for mark in value_by_mark}
