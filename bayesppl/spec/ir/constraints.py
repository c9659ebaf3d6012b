"""Subsets of the real line, used for distribution parameters and operator domains."""

import math
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Constraint:
    """The closed interval `[lower, upper]` minus the points in `excluded`.

    Attributes:
        description: Completes the sentence "x must be ..." in error messages.
        lower: Lower bound, possibly `-inf`.
        upper: Upper bound, possibly `inf`.
        excluded: Isolated points outside the set. An open bound is listed here.
        is_integer: Whether the set contains integers only.
    """

    description: str
    lower: float = -math.inf
    upper: float = math.inf
    excluded: tuple[int, ...] = ()
    is_integer: bool = False

    def __contains__(self, value: Fraction | float) -> bool:
        return self.lower <= value <= self.upper and value not in self.excluded and not (self.is_integer and value % 1)


REAL = Constraint("a real number")
NONZERO = Constraint("nonzero", excluded=(0,))
POSITIVE = Constraint("positive", 0.0, excluded=(0,))
NONNEGATIVE = Constraint("non-negative", 0.0)
UNIT_INTERVAL = Constraint("in [0, 1]", 0.0, 1.0)
LEFT_OPEN_UNIT_INTERVAL = Constraint("in (0, 1]", 0.0, 1.0, excluded=(0,))
OPEN_UNIT_INTERVAL = Constraint("in (0, 1)", 0.0, 1.0, excluded=(0, 1))
INTEGER = Constraint("an integer", is_integer=True)
NONNEGATIVE_INTEGER = Constraint("a non-negative integer", 0.0, is_integer=True)
