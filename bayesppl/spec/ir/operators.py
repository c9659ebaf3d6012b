"""The single declaration of every operator and function of the expression language.

Each back end has one implementation table keyed by `Operator.name`, and a test compares its keys with `OPERATORS`.
"""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from bayesppl.spec.ir.constraints import NONNEGATIVE, NONZERO, POSITIVE, REAL, Constraint


class Monotonicity(IntEnum):
    """Weak monotonicity in one operand, for all values of the other operands. The value is the sign of the slope."""

    DECREASING = -1
    NONE = 0
    INCREASING = 1


@dataclass(frozen=True)
class Operator:
    """An operator or function on real numbers. True is 1, false is 0, and any nonzero operand counts as true.

    Attributes:
        name: The value of `Operation.name`. For a function, also its name in a spec.
        arity: The number of operands.
        domain: One constraint per operand. The result is defined wherever all of them hold. `**` is also defined
            for a zero base with a non-negative exponent, and for a negative base with an integer exponent.
        monotonicity: One entry per operand, valid on `domain`.
        preserves_integers: Whether integer operands, conditions aside, give an integer result.
        is_boolean: Whether the result is always 0 or 1.
        condition_count: The number of leading operands that are only tested for truth.
        ast_type: The Python syntax node of a prefix or infix operator; None for a function.
    """

    name: str
    arity: int
    domain: tuple[Constraint, ...]
    monotonicity: tuple[Monotonicity, ...]
    preserves_integers: bool = False
    is_boolean: bool = False
    condition_count: int = 0
    ast_type: type[ast.unaryop | ast.operator | ast.cmpop | ast.boolop] | None = None


_DECREASING, _NONE, _INCREASING = Monotonicity


def _declare_comparison(name: str, ast_type: type[ast.cmpop], *monotonicity: Monotonicity) -> Operator:
    return Operator(name, 2, (REAL, REAL), monotonicity, preserves_integers=True, is_boolean=True, ast_type=ast_type)


def _declare_connective(name: str, ast_type: type[ast.boolop | ast.unaryop], arity: int) -> Operator:
    return Operator(
        name,
        arity,
        (REAL,) * arity,
        (_NONE,) * arity,
        preserves_integers=True,
        is_boolean=True,
        condition_count=arity,
        ast_type=ast_type,
    )


OPERATORS: Mapping[str, Operator] = {
    operator.name: operator
    for operator in (
        Operator("+", 2, (REAL, REAL), (_INCREASING, _INCREASING), preserves_integers=True, ast_type=ast.Add),
        Operator("-", 2, (REAL, REAL), (_INCREASING, _DECREASING), preserves_integers=True, ast_type=ast.Sub),
        Operator("*", 2, (REAL, REAL), (_NONE, _NONE), preserves_integers=True, ast_type=ast.Mult),
        Operator("/", 2, (REAL, NONZERO), (_NONE, _NONE), ast_type=ast.Div),
        Operator("**", 2, (POSITIVE, REAL), (_NONE, _NONE), ast_type=ast.Pow),
        Operator("neg", 1, (REAL,), (_DECREASING,), preserves_integers=True, ast_type=ast.USub),
        _declare_comparison("<", ast.Lt, _DECREASING, _INCREASING),
        _declare_comparison("<=", ast.LtE, _DECREASING, _INCREASING),
        _declare_comparison(">", ast.Gt, _INCREASING, _DECREASING),
        _declare_comparison(">=", ast.GtE, _INCREASING, _DECREASING),
        _declare_comparison("==", ast.Eq, _NONE, _NONE),
        _declare_comparison("!=", ast.NotEq, _NONE, _NONE),
        _declare_connective("and", ast.And, 2),
        _declare_connective("or", ast.Or, 2),
        _declare_connective("not", ast.Not, 1),
        Operator("exp", 1, (REAL,), (_INCREASING,)),
        Operator("log", 1, (POSITIVE,), (_INCREASING,)),
        Operator("sqrt", 1, (NONNEGATIVE,), (_INCREASING,)),
        Operator("abs", 1, (REAL,), (_NONE,), preserves_integers=True),
        Operator("logistic", 1, (REAL,), (_INCREASING,)),
        Operator("Phi", 1, (REAL,), (_INCREASING,)),
        Operator("sin", 1, (REAL,), (_NONE,)),
        Operator("cos", 1, (REAL,), (_NONE,)),
        Operator("tanh", 1, (REAL,), (_INCREASING,)),
        Operator("log1p", 1, (Constraint("greater than -1", -1.0, excluded=(-1,)),), (_INCREASING,)),
        Operator("expm1", 1, (REAL,), (_INCREASING,)),
        Operator("floor", 1, (REAL,), (_INCREASING,), preserves_integers=True),
        Operator("min", 2, (REAL, REAL), (_INCREASING, _INCREASING), preserves_integers=True),
        Operator("max", 2, (REAL, REAL), (_INCREASING, _INCREASING), preserves_integers=True),
        Operator(
            "where",
            3,
            (REAL, REAL, REAL),
            (_NONE, _INCREASING, _INCREASING),
            preserves_integers=True,
            condition_count=1,
        ),
    )
}
