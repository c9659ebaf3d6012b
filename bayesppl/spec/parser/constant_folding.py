"""Constant folding, and evaluation of expressions over finite inputs in exact rational arithmetic where possible."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from itertools import product

from bayesppl.errors import BayespplError
from bayesppl.spec.ir.expressions import (
    Constant,
    Expression,
    Leaf,
    Reference,
    StateLookup,
    evaluate_expression,
    has_array_leaves,
    iter_leaves,
    iter_references,
)
from bayesppl.spec.ir.variables import ConditionalDistribution, collect_inputs, iter_expressions
from bayesppl.spec.limits import MAX_PARENTS
from bayesppl.spec.parser.numbers import parse_number

Number = Fraction | float
Assignment = Mapping[str, int]

MAX_ASSIGNMENTS = 100_000
_MAX_POWER_BITS = 3_000


def _compute_power(base: Number, exponent: Number) -> Number:
    """Return an exact power if the exponent is an integer and the result fits _MAX_POWER_BITS, else a float."""
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        bit_count = max(base.numerator.bit_length(), base.denominator.bit_length())
        if bit_count * abs(exponent) <= _MAX_POWER_BITS:
            return base**exponent.numerator
    return math.pow(base, exponent)


def _propagate_nan(function: Callable[..., Number | bool]) -> Callable[..., Number]:
    """Wrap `function` to return NaN where it is undefined, since an enclosing `where` may discard the result."""

    def apply_function(*operands: Number) -> Number:
        try:
            result = math.nan if any(operand != operand for operand in operands) else function(*operands)
        except ArithmeticError, ValueError:
            return math.nan
        return Fraction(result) if isinstance(result, bool) else result

    return apply_function


_STRICT_OPERATIONS: dict[str, Callable[..., Number | bool]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "neg": operator.neg},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne, "not": operator.not_},
    **{"**": _compute_power, "exp": math.exp, "log": math.log, "sqrt": math.sqrt, "abs": abs},
    "logistic": lambda x: math.exp(min(x, 0)) / (1 + math.exp(-abs(x))),
    **{"sin": math.sin, "cos": math.cos, "tanh": math.tanh, "log1p": math.log1p, "expm1": math.expm1},
    **{"Phi": lambda x: math.erfc(-x / math.sqrt(2)) / 2, "floor": lambda x: Fraction(x // 1), "min": min, "max": max},
}
# The logical connectives and `where` ignore an undefined operand that does not affect the result.
OPERATIONS: dict[str, Callable[..., Number]] = {
    **{name: _propagate_nan(function) for name, function in _STRICT_OPERATIONS.items()},
    "and": lambda left, right: Fraction(0) if not (left and right) else (left + right) * 0 + 1,
    "or": lambda left, right: Fraction(1) if abs(left) > 0 or abs(right) > 0 else left + right,
    "where": lambda condition, then, otherwise: (
        condition if condition != condition else then if condition else otherwise
    ),
}


def evaluate_assignment(expression: Expression, assignment: Assignment) -> Fraction:
    """Evaluate `expression` at an assignment of state indices to input names. A non-finite result is an error."""

    def evaluate_leaf(node: Leaf) -> Number:
        if isinstance(node, Constant):
            return node.value
        index = assignment[node.reference.name]
        return node.numbers[index] if isinstance(node, StateLookup) else Fraction(node.reference.states[index])

    value = evaluate_expression(expression, evaluate_leaf, OPERATIONS)
    if isinstance(value, Fraction) and max(abs(value.numerator), value.denominator).bit_length() > 1000:
        value = _propagate_nan(float)(value)
    number = parse_number(value)
    if number is None:
        states = {item.name: item.states[assignment[item.name]] for item in iter_references(expression)}
        condition = " given " + ", ".join(f"{name}={state}" for name, state in states.items()) if states else ""
        raise BayespplError(
            f"the expression has no finite value{condition}; look for a division by zero, or a log or root outside "
            "its domain" + (", and give that case a value with `where`" if states else "")
        )
    return number


def fold_constant(expression: Expression) -> Expression:
    """Return a Constant if all leaves of `expression` are constants, else `expression` unchanged."""
    is_constant = all(isinstance(leaf, Constant) for leaf in iter_leaves(expression))
    return Constant(evaluate_assignment(expression, {})) if is_constant else expression


def can_fold(cpd: ConditionalDistribution) -> bool:
    """Return whether `cpd` reads only distinct finite variables, with at most MAX_ASSIGNMENTS joint assignments."""
    inputs = collect_inputs(cpd)
    return (
        all(reference.kind == "variable" and reference.states for reference in inputs)
        and len({reference.name for reference in inputs}) == len(inputs) <= MAX_PARENTS
        and math.prod(get_cardinalities(inputs)) <= MAX_ASSIGNMENTS
        and not any(map(has_array_leaves, iter_expressions(cpd)))
    )


def get_cardinalities(inputs: Sequence[Reference]) -> tuple[int, ...]:
    """Return the number of states of each input."""
    return tuple([len(reference.states) for reference in inputs])


def enumerate_assignments(inputs: Sequence[Reference]) -> list[Assignment]:
    """Return every joint assignment of state indices to `inputs`, in C order."""
    names = [reference.name for reference in inputs]
    return [dict(zip(names, states, strict=True)) for states in product(*map(range, get_cardinalities(inputs)))]
