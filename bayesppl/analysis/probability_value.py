"""Probabilities stored as logarithms, with an exact fraction where one is known."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

MAX_FLOAT_LOG = 709.0


@dataclass(frozen=True)
class ProbabilityValue:
    """A probability or a density. `float(value)` may underflow; `log` does not."""

    log: float
    exact: Fraction | None = None

    @classmethod
    def from_number(cls, value: float | Fraction) -> ProbabilityValue:
        return cls(compute_log(value), value if isinstance(value, Fraction) else None)

    @property
    def is_zero(self) -> bool:
        return self.log == -math.inf

    def __float__(self) -> float:
        if self.log > MAX_FLOAT_LOG:
            return math.inf
        return math.exp(self.log) if self.exact is None else float(self.exact)

    def __mul__(self, other: ProbabilityValue) -> ProbabilityValue:
        if self.exact is None or other.exact is None:
            return ProbabilityValue(self.log + other.log)
        return ProbabilityValue.from_number(self.exact * other.exact)

    def __truediv__(self, other: ProbabilityValue) -> ProbabilityValue:
        """Divide; a zero divisor gives NaN, because the conditional probability is undefined."""
        if other.is_zero:
            return ProbabilityValue(math.nan)
        if self.exact is None or other.exact is None:
            return ProbabilityValue(self.log - other.log)
        return ProbabilityValue.from_number(self.exact / other.exact)


def sum_values(values: Iterable[ProbabilityValue]) -> ProbabilityValue:
    """Sum `values` exactly if all have fractions, otherwise by log-sum-exp."""
    terms = list(values)
    exact = [term.exact for term in terms if term.exact is not None]
    if len(exact) == len(terms):
        return ProbabilityValue.from_number(sum(exact, Fraction(0)))
    if any(math.isnan(term.log) for term in terms):
        return ProbabilityValue(math.nan)
    max_log = max(term.log for term in terms)
    if max_log == -math.inf:
        return ProbabilityValue(max_log)
    return ProbabilityValue(max_log + math.log(sum(math.exp(term.log - max_log) for term in terms)))


def compute_log(value: float | Fraction) -> float:
    """Return the natural logarithm, also of a fraction outside the float range; -inf if `value` <= 0."""
    if value <= 0:
        return -math.inf
    if isinstance(value, Fraction):
        return math.log(value.numerator) - math.log(value.denominator)
    return math.log(value)
