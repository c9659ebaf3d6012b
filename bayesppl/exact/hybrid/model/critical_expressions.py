"""The subexpressions at whose roots an expression can jump, turn or saturate.

Between these roots an expression has no peak or window that is narrower than the distance between them.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from bayesppl.exact.hybrid.model.affine import is_affine
from bayesppl.exact.hybrid.model.derivatives import can_turn, differentiate_expression
from bayesppl.exact.hybrid.model.inlining import ONE, ZERO
from bayesppl.exact.hybrid.model.patterns import References, depends_on
from bayesppl.spec.ir.expressions import (
    Constant,
    Expression,
    Operation,
    Reference,
    has_external_function,
    iter_references,
)

SIGMOIDS = ("logistic", "tanh", "Phi", "exp", "expm1")
# A power with a larger exponent is a step at a base of 1.
_MAX_GRADUAL_EXPONENT = 8


class CriticalExpression(NamedTuple):
    """An expression whose roots are breakpoints.

    Attributes:
        root_expression: The expression.
        enclosing: The expressions whose variation near a root tells whether a quadrature rule resolves it. Empty if
            the root is a discontinuity.
    """

    root_expression: Expression
    enclosing: tuple[Expression, ...] = ()


def build_difference(left: Expression, right: Expression) -> Expression:
    """Return `left - right`."""
    return left if right == ZERO else Operation("-", (left, right))


def iterate_critical_expressions(
    expression: Expression, references: References, enclosing: tuple[Operation, ...] = ()
) -> Iterator[CriticalExpression]:
    """Yield the critical expressions of `expression` as a function of `references`."""
    if not isinstance(expression, Operation) or not depends_on(expression, references):
        return
    name, operands, chain = expression.name, expression.operands, (*enclosing, expression)
    first, last, operator = operands[0], operands[-1], expression.operator
    if name in ("<", "<=", ">", ">="):
        yield CriticalExpression(build_difference(first, last))
        if len({reference for reference in iter_references(expression) if reference in references}) == 1:
            return  # These roots delimit all that the operands contribute.
    elif name == "floor":
        yield CriticalExpression(Operation("sin", (Operation("*", (Constant(Fraction(math.pi)), first)),)))
    elif name in ("min", "max"):
        yield CriticalExpression(build_difference(first, last), chain)
    elif name in ("sin", "cos"):
        yield CriticalExpression(Operation("cos" if name == "sin" else "sin", operands), chain)
    elif name in ("abs", "**", "/"):
        yield CriticalExpression(last if name == "/" else first, chain)
    elif name == "*" and any(ref in references and depends_on(last, [ref]) for ref in iter_references(first)):
        yield from (CriticalExpression(operand, chain) for operand in operands)
    elif operator.domain[0].lower > -math.inf:
        yield CriticalExpression(build_difference(first, Constant(Fraction(operator.domain[0].lower))), chain)
    # A sigmoid that only scales a parameter has no plateau in logarithms, so it cannot hide a peak.
    elif name in SIGMOIDS and any(outer.name != "*" for outer in enclosing):
        yield CriticalExpression(first, chain)
    if name == "**" and not (isinstance(last, Constant) and abs(last.value) <= _MAX_GRADUAL_EXPONENT):
        yield CriticalExpression(build_difference(first, ONE), chain)
    yield from (CriticalExpression(item, chain) for item in _iterate_derivatives(expression, references, enclosing))
    for operand in operands:
        yield from iterate_critical_expressions(operand, references, chain)


def _is_polynomial_operation(operation: Operation, references: References) -> bool:
    last = operation.operands[-1]
    if operation.name == "**":
        return isinstance(last, Constant) and last.value.denominator == 1 and last.value > 0
    return operation.name in ("+", "-", "*", "neg") or (operation.name == "/" and not depends_on(last, references))


def _is_polynomial(expression: Expression, reference: Reference) -> bool:
    if not isinstance(expression, Operation) or not depends_on(expression, [reference]):
        return True
    return _is_polynomial_operation(expression, [reference]) and all(
        _is_polynomial(operand, reference) for operand in expression.operands
    )


def _is_saturating(operation: Operation, references: References) -> bool:
    """Return whether `operation` can be nearly constant while an operand that reads `references` varies widely."""
    name, last = operation.name, operation.operands[-1]
    if name == "**":
        return not (isinstance(last, Constant) and 0 < last.value <= _MAX_GRADUAL_EXPONENT)
    return name in (*SIGMOIDS, "min", "max") or (name == "/" and depends_on(last, references))


def can_saturate(expression: Expression, references: References, is_outermost: bool = True) -> bool:
    """Return whether `expression` can have a plateau in `references`, beside which no node need show a peak.

    An inverse link function of an affine predictor has none that matters: its likelihood is unimodal.
    """
    if not isinstance(expression, Operation) or not depends_on(expression, references):
        return False
    name, operands = expression.name, expression.operands
    is_link = is_outermost and name in (*SIGMOIDS, "/") and all(is_affine(item, references) for item in operands)
    if _is_saturating(expression, references) and not is_link:
        return True
    is_scaling = name == "*" and not all(depends_on(operand, references) for operand in operands)
    return any(can_saturate(operand, references, is_outermost and is_scaling) for operand in operands)


def _iterate_derivatives(
    operation: Operation, references: References, enclosing: tuple[Operation, ...]
) -> Iterator[Expression]:
    """Yield the derivative in each reference that occurs several times, so that `operation` can turn.

    These are the derivatives of a maximal polynomial, and of any other function below a saturating operator.
    """
    occurrences = [reference for reference in iter_references(operation) if reference in references]
    for reference in dict.fromkeys(occurrences):
        if occurrences.count(reference) < 2 or is_affine(operation, [reference]):
            continue
        if _is_polynomial(operation, reference):
            is_required = not enclosing or not _is_polynomial_operation(enclosing[-1], references)
            is_required = is_required or not _is_polynomial(enclosing[-1], reference)
        else:
            is_required = any(_is_saturating(outer, [reference]) for outer in enclosing)
            is_required = is_required and can_turn(operation, reference) and not can_turn(enclosing[-1], reference)
        if is_required and (derivative := differentiate_expression(operation, reference)) is not None:
            yield derivative


def split_root_factors(expression: Expression) -> list[Expression]:
    """Return simpler expressions whose sign changes include those of `expression`."""
    if isinstance(expression, Operation):
        name, operands = expression.name, expression.operands
        if name in ("*", "/"):
            return [item for operand in operands for item in split_root_factors(operand)]
        if name in ("neg", "abs", "**", "sqrt", "tanh", "expm1"):
            return split_root_factors(operands[0])
        for left, right in (operands, operands[::-1]) if name == "-" else ():
            if isinstance(left, Operation) and left.name == "abs":  # Both branches may be affine, and so cheaper.
                branches = (Operation(sign, (left.operands[0], right)) for sign in "+-")
                return [item for branch in branches for item in split_root_factors(branch)]
    return [] if has_external_function(expression) else [expression]  # Intervals cannot isolate its roots.
