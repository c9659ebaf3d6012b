"""The interval extension of each operator, elementwise over arrays.

An enclosure contains every value that the operator takes where it is defined. It is NaN where there is no such value.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from bayesppl.exact.hybrid.distributions.base import Numeric
from bayesppl.exact.hybrid.model.evaluator import ARRAY_OPERATIONS
from bayesppl.spec.ir.external import EXTERNAL_KEY
from bayesppl.spec.ir.operators import OPERATORS, Monotonicity, Operator


class Enclosure(NamedTuple):
    """The closed intervals [low, high]. The two arrays broadcast against each other."""

    low: Numeric
    high: Numeric


def build_hull(*values: Numeric) -> Enclosure:
    """Return the smallest enclosure of the `values` that are not NaN."""
    return Enclosure(reduce(np.fmin, values), reduce(np.fmax, values))


def _widen_to_real_line(enclosure: Enclosure, mask: Numeric) -> Enclosure:
    return Enclosure(np.where(mask, -np.inf, enclosure.low), np.where(mask, np.inf, enclosure.high))


def _multiply_intervals(left: Enclosure, right: Enclosure) -> Enclosure:
    return build_hull(*(np.where((x == 0) | (y == 0), 0.0, np.multiply(x, y)) for x in left for y in right))


def _divide_intervals(dividend: Enclosure, divisor: Enclosure) -> Enclosure:
    signed_infinity = np.copysign(np.inf, np.add(*divisor))
    reciprocal = build_hull(*(np.where(x == 0, signed_infinity, np.divide(1, x)) for x in divisor))
    return _multiply_intervals(dividend, _widen_to_real_line(reciprocal, (divisor.low < 0) & (divisor.high > 0)))


def _bound_absolute_value(operand: Enclosure) -> Enclosure:
    return Enclosure(np.maximum(np.maximum(operand.low, -operand.high), 0), np.maximum(-operand.low, operand.high))


def _bound_power(base: Enclosure, exponent: Enclosure) -> Enclosure:
    is_constant = exponent.low == exponent.high
    remainder = np.where(is_constant, np.mod(exponent.low, 2), np.nan)
    magnitude = _bound_absolute_value(base)
    domain_low = np.where((remainder == 1) | (base.high < 0), base.low, np.maximum(base.low, 0))
    ends = np.where(remainder == 0, magnitude.low, domain_low), np.where(remainder == 0, magnitude.high, base.high)
    has_pole = (remainder == 1) & (exponent.low < 0) & (base.low < 0) & (base.high >= 0)
    hull = build_hull(*(np.power(x, y) for x in ends for y in exponent))
    return _widen_to_real_line(hull, has_pole | (np.logical_not(is_constant) & (base.low < 0)))


def _bound_sinusoid(function: Callable[[Numeric], np.ndarray], peak: float, operand: Enclosure) -> Enclosure:
    def contains_phase(phase: float) -> np.ndarray:
        return np.floor((operand.high - phase) / math.tau) >= np.ceil((operand.low - phase) / math.tau)

    low, high = build_hull(*map(function, operand))
    return Enclosure(np.where(contains_phase(peak + math.pi), -1.0, low), np.where(contains_phase(peak), 1.0, high))


def _bound_truth(operand: Enclosure) -> Enclosure:
    return Enclosure(1.0 * ((operand.low > 0) | (operand.high < 0)), 1.0 * ((operand.low != 0) | (operand.high != 0)))


def _bound_negation(operand: Enclosure) -> Enclosure:
    low, high = _bound_truth(operand)
    return Enclosure(1 - high, 1 - low)


def _bound_inequality(left: Enclosure, right: Enclosure) -> Enclosure:
    return _bound_truth(Enclosure(np.subtract(left.low, right.high), np.subtract(left.high, right.low)))


def _bound_where(condition: Enclosure, if_true: Enclosure, if_false: Enclosure) -> Enclosure:
    is_certain, is_possible = _bound_truth(condition)
    true_values = (np.where(is_possible, x, np.nan) for x in if_true)
    return build_hull(*true_values, *(np.where(is_certain, np.nan, x) for x in if_false))


def _bound_from_declaration(operator: Operator, *operands: Enclosure) -> Enclosure:
    """Bound a monotone operator at two corners of its domain."""
    if Monotonicity.NONE in operator.monotonicity:
        return Enclosure(-np.inf, np.inf)
    ends = []
    for (low, high), domain, sign in zip(operands, operator.domain, operator.monotonicity, strict=True):
        start = low if domain.lower == -math.inf else np.minimum(np.maximum(low, domain.lower), high)
        ends.append((start, high)[::sign])
    return Enclosure(*(ARRAY_OPERATIONS[operator.name](*corner) for corner in zip(*ends, strict=True)))


# Only a non-monotone operator needs an entry of its own.
INTERVAL_OPERATIONS: Mapping[str, Callable[..., Enclosure]] = {
    **{name: partial(_bound_from_declaration, operator) for name, operator in OPERATORS.items()},
    EXTERNAL_KEY: lambda *_: Enclosure(-np.inf, np.inf),
    "*": _multiply_intervals,
    "/": _divide_intervals,
    "**": _bound_power,
    "abs": _bound_absolute_value,
    "sin": partial(_bound_sinusoid, np.sin, math.pi / 2),
    "cos": partial(_bound_sinusoid, np.cos, 0.0),
    "where": _bound_where,
    "not": _bound_negation,
    "and": lambda left, right: Enclosure(*map(np.minimum, _bound_truth(left), _bound_truth(right), strict=True)),
    "or": lambda left, right: Enclosure(*map(np.maximum, _bound_truth(left), _bound_truth(right), strict=True)),
    "!=": _bound_inequality,
    "==": lambda left, right: _bound_negation(_bound_inequality(left, right)),
}
