"""Symbolic derivatives of expressions, and a structural test for the operations that can have a turning point."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import reduce

from bayesppl.exact.hybrid.model.inlining import ONE, ZERO, build_sum
from bayesppl.exact.hybrid.model.patterns import References, depends_on
from bayesppl.spec.ir.expressions import Constant, Expression, Operation, Reference


def _apply_operator(name: str, *operands: Expression) -> Expression:
    return Operation(name, operands)


def _multiply_factors(*factors: Expression) -> Expression:
    if ZERO in factors:
        return ZERO
    return reduce(lambda left, right: Operation("*", (left, right)), [x for x in factors if x != ONE] or [ONE])


def _build_logistic_density(x: Expression) -> Expression:
    return _multiply_factors(_apply_operator("logistic", x), _apply_operator("logistic", _apply_operator("neg", x)))


def _build_normal_density(x: Expression) -> Expression:
    exponent = _multiply_factors(Constant(Fraction(-1, 2)), _apply_operator("**", x, Constant(Fraction(2))))
    return _multiply_factors(Constant(Fraction(math.tau**-0.5)), _apply_operator("exp", exponent))


# The derivative of each smooth unary operator, as a function of its operand.
_UNARY_DERIVATIVES: Mapping[str, Callable[[Expression], Expression]] = {
    **dict.fromkeys(("exp", "expm1"), lambda x: _apply_operator("exp", x)),
    "log": lambda x: _apply_operator("/", ONE, x),
    "log1p": lambda x: _apply_operator("/", ONE, _apply_operator("+", ONE, x)),
    "sqrt": lambda x: _apply_operator("/", Constant(Fraction(1, 2)), _apply_operator("sqrt", x)),
    "abs": lambda x: _apply_operator("where", _apply_operator("<", x, ZERO), Constant(Fraction(-1)), ONE),
    "sin": lambda x: _apply_operator("cos", x),
    "cos": lambda x: _apply_operator("neg", _apply_operator("sin", x)),
    "logistic": _build_logistic_density,
    "tanh": lambda x: _multiply_factors(Constant(Fraction(4)), _build_logistic_density(_apply_operator("+", x, x))),
    "Phi": _build_normal_density,
}


def differentiate_expression(expression: Expression, reference: Reference) -> Expression | None:
    """Return the derivative in `reference` between the jumps and kinks, or None if an operator has no known one."""
    if not depends_on(expression, [reference]):
        return ZERO
    if not isinstance(expression, Operation):
        return ONE
    name, operands = expression.name, expression.operands
    if expression.operator.is_boolean or name == "floor":
        return ZERO
    slopes = [slope for item in operands if (slope := differentiate_expression(item, reference)) is not None]
    if len(slopes) < len(operands):
        return None
    first, last = operands[0], operands[-1]
    match name:
        case "+" | "-" | "neg":
            return Operation(name, tuple(slopes))
        case "*":
            return _sum_terms(_multiply_factors(slopes[0], last), _multiply_factors(slopes[1], first))
        case "/" if slopes[1] == ZERO:
            return _apply_operator("/", slopes[0], last)
        case "/":
            numerator = _apply_operator("-", _multiply_factors(slopes[0], last), _multiply_factors(slopes[1], first))
            return _apply_operator("/", numerator, _apply_operator("**", last, Constant(Fraction(2))))
        case "**":
            exponent = Constant(last.value - 1) if isinstance(last, Constant) else _apply_operator("-", last, ONE)
            power = first if exponent == ONE else _apply_operator("**", first, exponent)
            return _sum_terms(
                _multiply_factors(last, slopes[0], power),
                _multiply_factors(slopes[1], _apply_operator("log", first), expression),
            )
        case "where":
            return _apply_operator("where", first, *slopes[1:])
        case "min" | "max":
            return _apply_operator("where", _apply_operator("<" if name == "min" else ">", first, last), *slopes)
    return _multiply_factors(slopes[0], _UNARY_DERIVATIVES[name](first)) if name in _UNARY_DERIVATIVES else None


def _sum_terms(*terms: Expression) -> Expression:
    return build_sum([term for term in terms if term != ZERO] or [ZERO])


def _collect_nonlinear_terms(expression: Expression, references: References) -> set[Expression]:
    """Return the subexpressions of which `expression` is an affine function, among those that read `references`."""
    if not depends_on(expression, references):
        return set()
    if isinstance(expression, Operation):
        name, terms = expression.name, [_collect_nonlinear_terms(item, references) for item in expression.operands]
        if name in ("+", "-", "neg") or (name == "*" and not all(terms)) or (name == "/" and not terms[1]):
            return set().union(*terms)
    return {expression}


def can_turn(operation: Operation, reference: Reference) -> bool:
    """Return whether `operation` combines operands that read `reference` so that it can turn where none of them does.

    A sum or a quotient of affine functions of one subexpression cannot, as in `exp(x) / (1 + exp(x))`.
    """
    operands = operation.operands[operation.operator.condition_count :]
    if operation.name == "where" or sum(depends_on(operand, [reference]) for operand in operands) < 2:
        return False
    terms = set().union(*(_collect_nonlinear_terms(operand, [reference]) for operand in operands))
    return operation.name not in ("+", "-", "/") or len(terms) > 1
