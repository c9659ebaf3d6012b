"""Rewrites that make floating-point arithmetic on discrete values agree with rational arithmetic.

`3 * 0.1 <= 0.3` is true for rationals and false for floats. Where an operand is discrete, such a tie has positive
probability, so a difference within the rounding error of its terms counts as zero.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum
from fractions import Fraction
from functools import reduce

import numpy as np

from bayesppl.spec.ir.expressions import Constant, Expression, Operation, Reduction, Reference, StateLookup
from bayesppl.spec.ir.plates import ConstantArray
from bayesppl.spec.ir.variables import DeterministicCPD, Variable

_RELATIVE_TOLERANCE = Constant(Fraction(1, 10**14))
_DECIMAL_SCALE = Constant(Fraction(10**9))
_HALF, _ONE = Constant(Fraction(1, 2)), Constant(Fraction(1))


class Precision(IntEnum):
    """How a value is represented as a float, from the most exact to the least."""

    INTEGER = 0
    NEAREST = 1  # The float nearest to a rational number.
    ROUNDED = 2  # A discrete value with accumulated rounding error.
    CONTINUOUS = 3


type PrecisionLookup = Callable[[Reference], Precision]


class PrecisionTable:
    """A PrecisionLookup for the references to `variables` and to numeric `columns`."""

    def __init__(self, variables: Mapping[str, Variable], columns: Mapping[str, np.ndarray]) -> None:
        self._variables, self._columns = variables, columns
        self._derived: dict[str, Precision] = {}

    def __call__(self, reference: Reference) -> Precision:
        if reference.kind in ("row", "column"):
            return Precision.INTEGER if reference.kind == "row" else _get_array_precision(self._columns[reference.name])
        variable = self._variables[reference.name]
        if variable.states or variable.is_integer:
            return Precision.INTEGER
        if not isinstance(variable.cpd, DeterministicCPD) or variable.initial_cpd is not None:
            return Precision.CONTINUOUS
        if variable.name not in self._derived:
            self._derived[variable.name] = infer_precision(variable.cpd.expression, self)
        return self._derived[variable.name]


def _get_array_precision(values: np.ndarray) -> Precision:
    """Return the precision of constants that were read from decimal text."""
    return Precision.NEAREST if (values % 1).any() else Precision.INTEGER


def infer_precision(expression: Expression, get_precision: PrecisionLookup) -> Precision:
    """Return the precision of `expression`, given that of each reference."""
    if isinstance(expression, Constant | StateLookup):
        numbers = (expression.value,) if isinstance(expression, Constant) else expression.numbers
        return Precision.INTEGER if all(number.denominator == 1 for number in numbers) else Precision.NEAREST
    if isinstance(expression, ConstantArray):
        return _get_array_precision(expression.values)
    if isinstance(expression, Reduction):
        precision = infer_precision(expression.operand, get_precision)
        return Precision.ROUNDED if precision is Precision.NEAREST else precision
    if not isinstance(expression, Operation):
        return get_precision(expression.reference)
    operator = expression.operator
    if operator.is_boolean:
        return Precision.INTEGER
    precision = max(infer_precision(item, get_precision) for item in expression.operands[operator.condition_count :])
    if operator.name in ("where", "neg", "abs", "min", "max") or (
        operator.preserves_integers and precision is Precision.INTEGER
    ):
        return precision
    return max(precision, Precision.ROUNDED)


def _build_operation(name: str, *operands: Expression) -> Operation:
    return Operation(name, operands)


def _build_magnitude(expression: Expression) -> Expression:
    """Return `expression` with the absolute value of each term, to which its rounding error is proportional."""
    if isinstance(expression, Constant):
        return Constant(abs(expression.value))
    if isinstance(expression, Operation):
        operator, operands = expression.operator, expression.operands
        if operator.is_boolean:
            return _ONE
        if operator.name in ("+", "-", "*", "neg", "abs"):
            name = "*" if operator.name == "*" else "+"
            return reduce(lambda left, right: _build_operation(name, left, right), map(_build_magnitude, operands))
        if operator.name == "/":
            return _build_operation("/", _build_magnitude(operands[0]), _build_operation("abs", operands[1]))
        if operator.name == "where":
            return _build_operation("where", operands[0], *map(_build_magnitude, operands[1:]))
    return _build_operation("abs", expression)


def _build_tolerance(expression: Expression) -> Expression:
    # The cap keeps the tolerance of an infinite operand finite.
    return _build_operation(
        "*", _RELATIVE_TOLERANCE, _build_operation("min", _build_magnitude(expression), Constant(Fraction(10**300)))
    )


def resolve_ties(expression: Expression, get_precision: PrecisionLookup) -> Expression:
    """Return `expression` with a rounding tolerance in each comparison and `floor` of rounded discrete values."""
    if not isinstance(expression, Operation):
        return expression
    operands = tuple(resolve_ties(operand, get_precision) for operand in expression.operands)
    return resolve_outer_tie(Operation(expression.name, operands), get_precision)


def resolve_outer_tie(expression: Operation, get_precision: PrecisionLookup) -> Expression:
    """Like `resolve_ties`, for the outermost operation only."""
    name, operands = expression.name, expression.operands
    is_step = name == "floor" or (expression.operator.is_boolean and not expression.operator.condition_count)
    if not is_step or max(infer_precision(item, get_precision) for item in operands) is not Precision.ROUNDED:
        return expression
    if name == "floor":
        return _build_operation(name, _build_operation("+", operands[0], _build_tolerance(operands[0])))
    difference, tolerance = Operation("-", operands), _build_tolerance(Operation("-", operands))
    if name in ("==", "!="):
        return _build_operation("<=" if name == "==" else ">", _build_operation("abs", difference), tolerance)
    return _build_operation(name, difference, tolerance if name in ("<=", ">") else _build_operation("neg", tolerance))


def _is_rational(expression: Expression) -> bool:
    """Return whether `expression` has arithmetic operators only, so that it can equal a decimal."""
    if not isinstance(expression, Operation):
        return True
    is_arithmetic = expression.operator.preserves_integers or expression.name == "/"
    is_power = expression.name == "**" and isinstance(expression.operands[1], Constant)
    return (is_arithmetic or is_power) and all(map(_is_rational, expression.operands))


def round_to_decimal(expression: Expression, get_precision: PrecisionLookup) -> Expression:
    """Return `expression`, with a discrete value within rounding error of a 9-place decimal replaced by it."""
    if infer_precision(expression, get_precision) is not Precision.ROUNDED or not _is_rational(expression):
        return expression
    numerator = _build_operation(
        "floor", _build_operation("+", _build_operation("*", expression, _DECIMAL_SCALE), _HALF)
    )
    # A compiler may turn division by a constant into multiplication, which is not correctly rounded.
    decimal = _build_operation(
        "/",
        numerator,
        _build_operation("max", _DECIMAL_SCALE, _build_operation("neg", _build_operation("abs", numerator))),
    )
    is_tie = _build_operation(
        "<=", _build_operation("abs", _build_operation("-", decimal, expression)), _build_tolerance(expression)
    )
    return _build_operation("where", is_tie, decimal, expression)
