"""The condition under which a variable's parameters are valid. PyMC gives the joint density zero elsewhere."""

import math
from collections.abc import Iterator
from fractions import Fraction

from bayesppl.pymc_import.scalar_ops import ONE, ZERO, apply_operator, build_constant, reduce_balanced
from bayesppl.spec.ir.expressions import Expression, Operation, StateLookup, iter_references
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.variables import Distribution, ExpressionCPD, ParametricCPD, Variable

_ROW_SUM_TOLERANCE = build_constant(1e-5)


def build_validity_condition(variable: Variable) -> Expression | None:
    """Return the condition for each element of a univariate variable, or None if it reads no variable."""
    cpd, conditions = variable.cpd, list[Expression]()
    if isinstance(cpd, ExpressionCPD):
        for cells in cpd.rows:
            error = Operation("abs", (Operation("-", (reduce_balanced("+", *cells), ONE)),))
            conditions += [Operation("<=", (error, _ROW_SUM_TOLERANCE)), *(Operation(">=", (x, ZERO)) for x in cells)]
    elif isinstance(cpd, ParametricCPD):
        for index, row in enumerate(cpd.rows):
            for condition in _iter_row_conditions(row):
                for selector in cpd.given:  # A mixture has one.
                    is_other = tuple(Fraction(k != index) for k in range(len(cpd.rows)))
                    condition = Operation("or", (StateLookup(selector, is_other), condition))  # noqa: PLW2901
                conditions.append(condition)
    conditions = [condition for condition in conditions if any(iter_references(condition))]
    return reduce_balanced("and", *conditions) if conditions else None


def _iter_row_conditions(row: Distribution) -> Iterator[Expression]:
    for _, expression, constraint in FAMILIES[row.family].iter_conditions(row.parameters):
        references = list(iter_references(expression))
        if not references or any(reference.kind == "previous" for reference in references):
            continue
        for operator, bound in ((">", constraint.lower), ("<", constraint.upper)):
            if math.isfinite(bound):
                name = operator if bound in constraint.excluded else f"{operator}="
                yield apply_operator(name, expression, build_constant(bound))
        if math.isinf(constraint.lower):  # False only for an undefined value.
            yield Operation(">", (expression, build_constant(-1e300)))
