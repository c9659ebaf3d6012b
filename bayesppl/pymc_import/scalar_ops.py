"""PyTensor's scalar Ops as IR expressions."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial

from bayesppl.spec.ir.expressions import Constant, Expression, Operation, StateLookup


class UntranslatableError(Exception):
    """A graph has no equivalent in the IR. The message names the operation."""


def build_constant(value: float) -> Constant:
    """Return the shortest decimal that rounds to the finite number `value`."""
    return Constant(Fraction(repr(float(value))))


ZERO, ONE, NEGATIVE_HALF = Constant(Fraction(0)), Constant(Fraction(1)), Constant(Fraction(-1, 2))


def apply_operator(name: str, *operands: Expression) -> Expression:
    """Return the operation, without identity operands and with a comparison of a state folded into its lookup."""
    match name, operands:
        case ("+", (Constant(0), other) | (other, Constant(0))) | ("*", (Constant(1), other) | (other, Constant(1))):
            return other
        case "/", (Constant(1), Operation("/", (Constant(1), other))):
            return other
        case "/", (Constant(1), Constant(value)) if value:  # Undoes the rounding of a reciprocal that PyMC took.
            return Constant(Fraction(f"{float(1 / value):.15g}"))
        case "where", (Constant(condition), first, second):
            return first if condition else second
        case "where", (_, first, second) if first == second:
            return first
        case "<" | "==", (StateLookup(reference, numbers), Constant(value)):
            flags = (number < value if name == "<" else number == value for number in numbers)
            return StateLookup(reference, tuple(map(Fraction, flags)))
    return Operation(name, operands)


def reduce_balanced(name: str, *operands: Expression) -> Expression:
    """Combine `operands` with an associative operator, in a tree of logarithmic depth."""
    if len(operands) == 1:
        return operands[0]
    middle = (len(operands) + 1) // 2
    return apply_operator(name, reduce_balanced(name, *operands[:middle]), reduce_balanced(name, *operands[middle:]))


def select_branch(selector: Expression, branches: Sequence[Expression], start: int = 0) -> Expression:
    """Return `branches[selector - start]`, as a binary search over `where`."""
    if len(branches) == 1:
        return branches[0]
    middle = len(branches) // 2
    return apply_operator(
        "where",
        apply_operator("<", selector, Constant(Fraction(start + middle))),
        select_branch(selector, branches[:middle], start),
        select_branch(selector, branches[middle:], start + middle),
    )


def invert_expression(expression: Expression) -> Expression:
    """Return 1 / `expression`."""
    return apply_operator("/", ONE, expression)


def _scale_expression(factor: float, expression: Expression) -> Expression:
    return apply_operator("*", build_constant(factor), expression)


def _build_sign(x: Expression) -> Expression:
    return apply_operator("-", apply_operator(">", x, ZERO), Operation("<", (x, ZERO)))


def _build_product(*operands: Expression) -> Expression:
    """Multiply, recognizing `abs(tau) ** -0.5 * sign(tau)`, with which PyMC converts a precision to a scale."""
    match operands:
        case (Operation("**", (Operation("abs", (precision,)), Constant(exponent))), sign):
            if exponent == NEGATIVE_HALF.value and sign == _build_sign(precision):
                return Operation("**", (precision, NEGATIVE_HALF))
    return reduce_balanced("*", *operands)


def _build_softplus(x: Expression) -> Expression:
    remainder = apply_operator("exp", apply_operator("neg", apply_operator("abs", x)))
    return apply_operator("+", apply_operator("max", x, ZERO), apply_operator("log1p", remainder))


def _build_floor_division(x: Expression, y: Expression) -> Expression:
    return apply_operator("floor", apply_operator("/", x, y))


def _build_erfc(x: Expression) -> Expression:
    return _scale_expression(2, apply_operator("Phi", _scale_expression(-math.sqrt(2), x)))


_OPERATOR_NAMES = {
    **{"Sub": "-", "TrueDiv": "/", "Pow": "**", "Neg": "neg", "Switch": "where", "Sigmoid": "logistic"},
    **{"LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NEQ": "!="},
    **{name: name.lower() for name in ("Exp", "Log", "Sqrt", "Abs", "Sin", "Cos", "Tanh", "Log1p", "Expm1", "Floor")},
}
_ASSOCIATIVE_OPERATOR_NAMES = {"Add": "+", "Maximum": "max", "Minimum": "min"}

# By the class name of the scalar Op.
SCALAR_TRANSLATIONS: Mapping[str, Callable[..., Expression]] = {
    **{op_name: partial(apply_operator, name) for op_name, name in _OPERATOR_NAMES.items()},
    **{op_name: partial(reduce_balanced, name) for op_name, name in _ASSOCIATIVE_OPERATOR_NAMES.items()},
    "Mul": _build_product,
    "Identity": lambda x: x,
    "Reciprocal": invert_expression,
    "Sqr": lambda x: apply_operator("**", x, build_constant(2)),
    "Exp2": lambda x: apply_operator("**", build_constant(2), x),
    "Log2": lambda x: _scale_expression(1 / math.log(2), apply_operator("log", x)),
    "Log10": lambda x: _scale_expression(1 / math.log(10), apply_operator("log", x)),
    "Tan": lambda x: apply_operator("/", apply_operator("sin", x), apply_operator("cos", x)),
    "Ceil": lambda x: apply_operator("neg", apply_operator("floor", apply_operator("neg", x))),
    "Clip": lambda x, low, high: apply_operator("min", apply_operator("max", x, low), high),
    "IntDiv": _build_floor_division,
    "Mod": lambda x, y: apply_operator("-", x, apply_operator("*", y, _build_floor_division(x, y))),
    "Sign": _build_sign,
    "Softplus": _build_softplus,
    "Erf": lambda x: apply_operator("-", ONE, _build_erfc(x)),
    "Erfc": _build_erfc,
}
# These are bitwise on integers, so they apply only to Boolean operands.
BOOLEAN_TRANSLATIONS: Mapping[str, Callable[..., Expression]] = {
    "AND": partial(reduce_balanced, "and"),
    "OR": partial(reduce_balanced, "or"),
    "XOR": partial(apply_operator, "!="),
    "Invert": partial(apply_operator, "not"),
}
