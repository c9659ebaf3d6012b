"""Exact arithmetic on Fractions, with limits on the size of the results."""

import math
from fractions import Fraction
from typing import NoReturn

from bayesppl.errors import BayespplError

MAX_RATIONAL_COUNT = 20_000


def build_fraction_error(cause: str) -> BayespplError:
    """Return the error for a query with `fractions=True` that has no rational result because of `cause`."""
    return BayespplError(f"fractions: {cause}, so the answer is not given as a fraction; ask without fractions")


def raise_irrational_error(*_: Fraction) -> NoReturn:
    """Implement an operator whose result is irrational in general, by raising BayespplError."""
    raise build_fraction_error("an expression has a root, a logarithm or another irrational function")


def require_integer(count: Fraction | float) -> int:
    """Convert `count` to int. Raise BayespplError if it is fractional or exceeds MAX_RATIONAL_COUNT in magnitude."""
    if count % 1 or not -MAX_RATIONAL_COUNT <= count <= MAX_RATIONAL_COUNT:
        raise build_fraction_error(f"a count or a power is not a whole number up to {MAX_RATIONAL_COUNT:,}")
    return int(count)


def compute_rational_power(base: Fraction, exponent: Fraction) -> Fraction:
    """Return `base ** exponent`. Raise BayespplError unless `exponent` is an integer."""
    if exponent.denominator != 1:
        raise_irrational_error()
    return base ** require_integer(exponent)


def compute_rational_rising_factorial(a: Fraction, k: Fraction | float) -> Fraction:
    """Return a (a + 1) ... (a + k - 1)."""
    numerators = range(a.numerator, a.numerator + require_integer(k) * a.denominator, a.denominator)
    return Fraction(math.prod(numerators), a.denominator ** len(numerators))
