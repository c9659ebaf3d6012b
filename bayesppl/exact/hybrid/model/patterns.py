"""Structural pattern matching on expressions: comparisons, branches, power products and breakpoints."""

import math
from collections.abc import Collection, Iterator, Mapping
from fractions import Fraction
from itertools import product
from typing import NamedTuple

from bayesppl.exact.hybrid.model.affine import is_affine
from bayesppl.exact.hybrid.model.inlining import ONE, build_operation
from bayesppl.spec.ir.expressions import Constant, Expression, NumericValue, Operation, Reference, iter_references
from bayesppl.spec.ir.operators import Monotonicity, Operator

type References = Collection[Reference]
# Pairs of a `where` condition and its outcome.
type Guards = tuple[tuple[Expression, bool], ...]
# For each variable v, the exponents of v and of 1 - v.
type Powers = dict[Reference, tuple[Fraction, Fraction]]

MAX_BRANCHES = 256
# The exponent of each operand, for the operators that are products of powers.
_OPERAND_EXPONENTS: Mapping[str, tuple[Fraction | int, ...]] = {"*": (1, 1), "/": (1, -1), "sqrt": (Fraction(1, 2),)}
# Operators without declared monotonicity that are monotone in each operand between the zeros of these operands.
_BREAKPOINT_OPERANDS: Mapping[str, tuple[int, ...]] = {"*": (), "/": (1,), "**": (0,), "abs": (0,)}


def depends_on(expression: Expression, references: References) -> bool:
    """Return whether `expression` reads any of `references`."""
    return any(reference in references for reference in iter_references(expression))


def iterate_dependent_operations(expression: Expression, references: References) -> Iterator[Operation]:
    """Yield the operations in `expression` that read any of `references`, outermost first."""
    if isinstance(expression, Operation) and depends_on(expression, references):
        yield expression
        for operand in expression.operands:
            yield from iterate_dependent_operations(operand, references)


def _is_inequality(operator: Operator) -> bool:
    return operator.is_boolean and Monotonicity.NONE not in operator.monotonicity


def _get_inequality(expression: Expression) -> Operation | None:
    """Return the condition of a boolean variable's state index, if that condition is a single inequality."""
    if not isinstance(expression, Operation) or expression.name != "where":
        return None
    condition = expression.operands[0]
    return condition if isinstance(condition, Operation) and _is_inequality(condition.operator) else None


def _order_operands(inequality: Operation) -> tuple[Expression, ...]:
    """Return the operands of `inequality` as (larger, smaller)."""
    is_greater = inequality.operator.monotonicity[0] is Monotonicity.INCREASING
    return inequality.operands if is_greater else inequality.operands[::-1]


def extract_comparison(expression: Expression) -> Expression | None:
    """Given the state index of a boolean inequality, return the difference of its sides that is positive if true."""
    inequality = _get_inequality(expression)
    return None if inequality is None else Operation("-", _order_operands(inequality))


class Threshold(NamedTuple):
    """A comparison of one variable with a constant.

    Attributes:
        reference: The variable.
        constant: The boundary between the lower and the upper region.
        is_true_above: Whether the comparison holds in the upper region.
        is_boundary_above: Whether `constant` itself belongs to the upper region.
    """

    reference: Reference
    constant: Fraction
    is_true_above: bool
    is_boundary_above: bool

    def get_lower_region_bound(self, is_integer: bool) -> float:
        """Return the x at which the variable's CDF equals the probability of the lower region."""
        return float(math.ceil(self.constant) - 1 if is_integer and self.is_boundary_above else self.constant)


def extract_threshold(expression: Expression) -> Threshold | None:
    """Given the state index of a boolean variable, match a comparison of one variable with a constant."""
    if (inequality := _get_inequality(expression)) is None:
        return None
    operands, is_inclusive = _order_operands(inequality), "=" in inequality.name
    for is_true_above, (variable, bound) in ((True, operands), (False, operands[::-1])):
        if isinstance(variable, NumericValue) and variable.reference.kind == "variable" and isinstance(bound, Constant):
            return Threshold(variable.reference, bound.value, is_true_above, is_true_above == is_inclusive)
    return None


def split_branches(expression: Expression, references: References) -> list[tuple[Guards, Expression]] | None:
    """Split `expression` into guarded branches, in which no `where` encloses one of `references`.

    Returns None if a condition reads one of `references`, or if an operand has more than MAX_BRANCHES branches.
    """
    if not isinstance(expression, Operation) or not depends_on(expression, references):
        return [((), expression)]
    operand_branches = []
    for operand in expression.operands:
        branches = split_branches(operand, references)
        if branches is None or len(branches) > MAX_BRANCHES:
            return None
        operand_branches.append(branches)
    if expression.name == "where":
        if depends_on(condition := expression.operands[0], references):
            return None
        sides = zip((True, False), operand_branches[1:], strict=True)
        return [(((condition, outcome), *guards), value) for outcome, side in sides for guards, value in side]
    return [
        (sum((guards for guards, _ in choice), ()), build_operation(expression.name, *(value for _, value in choice)))
        for choice in product(*operand_branches)
    ]


def extract_powers(expression: Expression, references: References) -> Powers | None:
    """Match a product of powers of v and 1 - v for v in `references`, times a factor that reads none of them."""
    if not depends_on(expression, references):
        return {}
    if isinstance(expression, NumericValue):
        return {expression.reference: (Fraction(1), Fraction(0))}
    if not isinstance(expression, Operation):
        return None
    name, operands = expression.name, expression.operands
    if name == "-" and operands[0] == ONE and isinstance(operands[1], NumericValue):
        return {operands[1].reference: (Fraction(0), Fraction(1))}
    exponents = _OPERAND_EXPONENTS.get(name)
    if name == "**" and isinstance(operands[1], Constant):
        exponents = (operands[1].value,)
    if exponents is None:
        return None
    powers: Powers = {}
    for operand, exponent in zip(operands, exponents, strict=False):
        if (operand_powers := extract_powers(operand, references)) is None:
            return None
        for reference, (power, complement_power) in operand_powers.items():
            previous = powers.get(reference, (0, 0))
            powers[reference] = (previous[0] + exponent * power, previous[1] + exponent * complement_power)
    return powers


def is_piecewise_monotone(expression: Expression, references: References) -> bool:
    """Return True if `expression` is provably monotone in each of `references` between its breakpoints."""
    occurrences = [reference.name for reference in iter_references(expression) if reference in references]
    if len(occurrences) == len(set(occurrences)) and _has_known_breakpoints(expression):
        return True
    return is_affine(expression, references)


def _has_known_breakpoints(expression: Expression) -> bool:
    if not isinstance(expression, Operation):
        return True
    operator = expression.operator
    is_monotone = Monotonicity.NONE not in operator.monotonicity[operator.condition_count :]
    is_known = is_monotone or operator.is_boolean or operator.name in _BREAKPOINT_OPERANDS
    return is_known and all(map(_has_known_breakpoints, expression.operands))


def find_breakpoint_expressions(expression: Expression) -> list[Expression]:
    """Return the expressions at whose zeros `expression` may jump or change direction, innermost first."""
    if not isinstance(expression, Operation):
        return []
    operands = expression.operands
    breakpoints = [inner for operand in operands for inner in find_breakpoint_expressions(operand)]
    if _is_inequality(expression.operator):
        breakpoints.append(Operation("-", operands))
    breakpoints += [operands[index] for index in _BREAKPOINT_OPERANDS.get(expression.name, ())]
    return [candidate for candidate in dict.fromkeys(breakpoints) if not isinstance(candidate, Constant)]
