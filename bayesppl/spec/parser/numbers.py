"""Exact parsing and serialization of decimal, fraction and percentage literals."""

import re
import sys
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

from bayesppl.errors import BayespplError
from bayesppl.spec.limits import MAX_NUMBER_LENGTH

DECIMAL_PATTERN = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
_NUMBER_PATTERN = re.compile(rf"([-+]?{DECIMAL_PATTERN})\s*(?:(%)|/\s*({DECIMAL_PATTERN}))?")
_MAX_MAGNITUDE = Fraction(sys.float_info.max) / 10**8  # The margin prevents overflow in a row sum.
_UNDERFLOW_THRESHOLD = Fraction(1, 2**1075)
_BOOLEAN_VALUES = {"yes": 1, "no": 0, "true": 1, "false": 0}


def parse_number(raw: object) -> Fraction | None:
    """Parse `0.4`, `2/5`, `40%` or `4e-1` exactly. Return None for a non-number or a value outside the float range."""
    return None if isinstance(raw, dict | list) else _parse_number_text(str(raw))


@lru_cache(maxsize=1 << 16)
def _parse_number_text(text: str) -> Fraction | None:
    match = _NUMBER_PATTERN.fullmatch(text.strip()) if len(text) <= MAX_NUMBER_LENGTH else None
    if match is None:
        return None
    numerator, percent, denominator = match.groups()
    divisor = 100 if percent else Fraction(denominator) if denominator else 1
    if not divisor:
        return None
    number = Fraction(numerator) / divisor
    return number if not number or _UNDERFLOW_THRESHOLD < abs(number) < _MAX_MAGNITUDE else None


def parse_state_values(states: Sequence[str]) -> tuple[Fraction, ...] | None:
    """Return the numeric value of each state, with yes and true as 1, or None if any state is not a number."""
    numbers = [parse_number(_BOOLEAN_VALUES.get(state.lower(), state)) for state in states]
    return None if None in numbers else tuple(number or Fraction(0) for number in numbers)


def read_number(raw: object) -> Fraction:
    """Like `parse_number`, but raise BayespplError instead of returning None."""
    number = parse_number(raw)
    if number is None:
        actual = "nothing" if raw is None else repr(raw)[:60]
        raise BayespplError(f"needs a number such as 0.4, 2/5 or 40%, but has {actual}")
    return number


def read_weight(raw: object) -> Fraction:
    """Read a non-negative number."""
    number = read_number(raw)
    if number.numerator < 0:
        raise BayespplError(f"{raw} is negative; use 0 or more")
    return number


def read_probability(raw: object) -> Fraction:
    """Read a number in [0, 1]."""
    number = read_number(raw)
    if not 0 <= number <= 1:
        raise BayespplError(f"{raw} is not a probability; use a number from 0 to 1, or a percentage such as 40%")
    return number


def serialize_number(number: Fraction | float) -> int | float | str:
    """Return an int, else a float, else the text of a fraction: the first that parses back to `number` exactly."""
    if -(2**53) < number < 2**53 and number == int(number):
        return int(number)
    if isinstance(number, float) or Fraction(repr(float(number))) == number:
        return float(number)
    return str(number)


def format_number(number: Fraction | float) -> str:
    """Format `number` with six significant digits, for messages."""
    return f"{float(number):.6g}"
