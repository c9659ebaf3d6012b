"""Interval analysis of the spec's expressions, which proves that most parameters need no guard."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bayesppl.spec.ir.constraints import Constraint
from bayesppl.spec.ir.expressions import Constant, Expression, Operation, Reduction, StateLookup
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.plates import ConstantArray
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, ParametricCPD, Variable
from bayesppl.spec.ir.zero_scale import split_zero_scale
from bayesppl.spec.scenario import Scenario

_INCREASING_FUNCTIONS: Mapping[str, Callable[[ArrayLike], np.ndarray]] = {
    **{"exp": np.exp, "logistic": special.expit, "Phi": special.ndtr, "log": np.log, "sqrt": np.sqrt},
    **{"tanh": np.tanh, "log1p": np.log1p, "expm1": np.expm1},
}
_POSITIVE_FUNCTIONS = ("exp", "logistic", "Phi")


class ValueRange(NamedTuple):
    """Bounds on a value.

    Attributes:
        low: Inclusive lower bound.
        high: Inclusive upper bound.
        is_integer: Whether the value is always an integer.
        is_diffuse: Whether every single value has probability zero.
        is_nonzero: Whether 0 has probability zero for another reason.
    """

    low: float = -math.inf
    high: float = math.inf
    is_integer: bool = False
    is_diffuse: bool = False
    is_nonzero: bool = False

    def may_equal(self, value: float) -> bool:
        """Return whether `value` may have positive probability."""
        return self.low <= value <= self.high and not self.is_diffuse and not (value == 0 and self.is_nonzero)

    def satisfies_constraint(self, constraint: Constraint) -> bool:
        """Return whether the value lies in `constraint` with probability 1."""
        is_within = constraint.lower <= self.low and self.high <= constraint.upper
        has_type = self.is_integer or not constraint.is_integer
        return is_within and has_type and not any(map(self.may_equal, constraint.excluded))


def has_point_mass(row: Distribution) -> bool:
    """Return whether a distribution of a continuous variable gives some value positive probability."""
    return FAMILIES[row.family].point_mass is not None


def _measure_values(values: ArrayLike | Sequence[Fraction]) -> ValueRange:
    array = np.asarray(values, dtype=np.float64)
    low, high = float(array.min(initial=math.inf)), float(array.max(initial=-math.inf))
    return ValueRange(low, high, bool((array == array.round()).all()), is_nonzero=bool(array.all()))


def _merge_ranges(ranges: Sequence[ValueRange]) -> ValueRange:
    return ValueRange(
        min(item.low for item in ranges),
        max(item.high for item in ranges),
        all(item.is_integer for item in ranges),
        all(item.is_diffuse for item in ranges),
        not any(item.may_equal(0) for item in ranges),
    )


def _add_ranges(a: ValueRange, b: ValueRange) -> ValueRange:
    is_positive = min(a.low, b.low) >= 0 and not (a.may_equal(0) and b.may_equal(0))
    is_diffuse = a.is_diffuse or b.is_diffuse
    return ValueRange(a.low + b.low, a.high + b.high, a.is_integer and b.is_integer, is_diffuse, is_positive)


def _multiply_ranges(a: ValueRange, b: ValueRange) -> ValueRange:
    corners = [x * y if x and y else 0.0 for x in a[:2] for y in b[:2]]
    is_nonzero = not a.may_equal(0) and not b.may_equal(0)
    is_diffuse = is_nonzero and (a.is_diffuse or b.is_diffuse)
    return ValueRange(min(corners), max(corners), a.is_integer and b.is_integer, is_diffuse, is_nonzero)


def _negate_range(a: ValueRange) -> ValueRange:
    return a._replace(low=-a.high, high=-a.low)


def _invert_range(a: ValueRange) -> ValueRange:
    if a.low < 0 < a.high:
        return ValueRange(is_diffuse=a.is_diffuse, is_nonzero=True)
    low, high = 1 / a.high if a.high else -math.inf, 1 / a.low if a.low else math.inf
    return ValueRange(low, high, is_diffuse=a.is_diffuse, is_nonzero=True)


def _compute_absolute_range(a: ValueRange) -> ValueRange:
    return a._replace(low=max(0.0, a.low, -a.high), high=max(-a.low, a.high), is_nonzero=not a.may_equal(0))


def _compute_power_range(base: ValueRange, exponent: ValueRange) -> ValueRange:
    if exponent.low == exponent.high and exponent.low % 2 == 0:
        base = _compute_absolute_range(base)
    if base.low < 0:
        return ValueRange()
    corners = np.float_power.outer(base[:2], exponent[:2])
    is_integer = base.is_integer and exponent.is_integer and exponent.low >= 0
    is_diffuse = base.is_diffuse and not exponent.may_equal(0)
    return ValueRange(float(corners.min()), float(corners.max()), is_integer, is_diffuse, not base.may_equal(0))


def _apply_operator(operation: Operation, operands: Sequence[ValueRange]) -> ValueRange:
    a, b = operands[0], operands[-1]
    match operation.name:
        case "+" | "-":
            return _add_ranges(a, b if operation.name == "+" else _negate_range(b))
        case "*" | "/":
            return _multiply_ranges(a, b if operation.name == "*" else _invert_range(b))
        case "**":
            return _compute_power_range(a, b)
        case "neg":
            return _negate_range(a)
        case "abs":
            return _compute_absolute_range(a)
        case "where" if operation.operands[0] == operation.operands[1]:
            return _merge_ranges([a._replace(is_nonzero=True), b])
        case "where":
            return _merge_ranges(operands[1:])
        case "min" | "max":
            select = min if operation.name == "min" else max
            return _merge_ranges(operands)._replace(low=select(a.low, b.low), high=select(a.high, b.high))
        case "floor":
            return ValueRange(float(np.floor(a.low)), float(np.floor(a.high)), is_integer=True)
        case "sin" | "cos":
            return ValueRange(-1.0, 1.0, is_diffuse=a.is_diffuse)
        case name if name in _INCREASING_FUNCTIONS:
            low, high = _INCREASING_FUNCTIONS[name](np.maximum(a[:2], operation.operator.domain[0].lower)).tolist()
            is_nonzero = name in _POSITIVE_FUNCTIONS or not a.may_equal(1 if name == "log" else 0)
            return ValueRange(low, high, is_diffuse=a.is_diffuse, is_nonzero=is_nonzero)
    return ValueRange(0.0, 1.0, is_integer=True) if operation.operator.is_boolean else ValueRange()


class RangeAnalysis:
    """Bounds the expressions of a scenario over its prior.

    Args:
        scenario: The scenario. Its interventions are applied, and its evidence is not.
        zero_names: Variables that are assumed to be 0.
    """

    def __init__(self, scenario: Scenario, zero_names: Iterable[str] = ()) -> None:
        self.scenario = scenario
        fixed_values = {**scenario.interventions, **dict.fromkeys(zero_names, 0)}
        self._ranges = {name: _measure_values(value) for name, value in fixed_values.items()}
        for name, variable in scenario.variables.items():
            if name not in self._ranges and not variable.states:
                self._ranges[name] = self._compute_variable_range(variable)

    def compute_range(self, expression: Expression) -> ValueRange:
        """Return bounds on `expression` that hold wherever it is defined."""
        if isinstance(expression, Constant):
            value = float(expression.value)
            return ValueRange(value, value, value.is_integer())
        if isinstance(expression, Operation):
            with np.errstate(all="ignore"):
                result = _apply_operator(expression, [*map(self.compute_range, expression.operands)])
            return result if result.low <= result.high else ValueRange()  # A bound can be NaN.
        if isinstance(expression, Reduction):
            term, size = self.compute_range(expression.operand), expression.plate.size
            return _add_ranges(term, term)._replace(low=size * term.low, high=size * term.high)
        if isinstance(expression, ConstantArray | StateLookup):
            return _measure_values(expression.numbers if isinstance(expression, StateLookup) else expression.values)
        reference, data = expression.reference, self.scenario.data
        if data is not None and reference.kind in ("row", "column"):
            return _measure_values(range(data.row_count) if reference.kind == "row" else data.numbers[reference.name])
        return self._ranges.get(reference.name, ValueRange())

    def is_in_domain(self, operation: Operation) -> bool:
        """Return whether the operands of `operation` lie in its domain with probability 1."""
        domain = operation.operator.domain
        if not any(constraint.excluded or constraint.lower > -math.inf for constraint in domain):
            return True
        ranges = [*map(self.compute_range, operation.operands)]
        if operation.name == "**":
            base, exponent = ranges
            return (base.low >= 0 or exponent.is_integer) and (exponent.low >= 0 or not base.may_equal(0))
        return all(map(ValueRange.satisfies_constraint, ranges, domain, strict=True))

    def may_have_zero_scale(self, cpd: ParametricCPD) -> bool:
        """Return whether the scale of `cpd` may be zero with positive probability."""
        split = split_zero_scale(cpd)
        return split is not None and self.compute_range(split.scale).may_equal(0)

    def _compute_variable_range(self, variable: Variable) -> ValueRange:
        ranges = []
        for cpd in filter(None, (variable.initial_cpd, variable.cpd)):
            if isinstance(cpd, DeterministicCPD):
                ranges.append(self.compute_range(cpd.expression))
            elif isinstance(cpd, ParametricCPD):
                is_diffuse = not (
                    variable.is_integer or self.may_have_zero_scale(cpd) or any(map(has_point_mass, cpd.rows))
                )
                ranges += [ValueRange(*row.support_bounds, variable.is_integer, is_diffuse) for row in cpd.rows]
            else:
                ranges.append(ValueRange(is_integer=variable.is_integer))
        result, support = _merge_ranges(ranges), variable.support
        return result._replace(low=support[0], high=support[-1]) if support else result
