"""Guards that keep a variable with no evidence at or below it from acting as evidence.

PyMC gives zero density to invalid parameters, which would remove those values of the parents. A guarded CPD has valid
placeholder parameters there, so it integrates to 1 everywhere, and a flag marks the value as undefined.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce
from itertools import product

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.mcmc.model.expressions import UndefinedFlag
from bayesppl.mcmc.model.value_ranges import RangeAnalysis
from bayesppl.spec.ir.constraints import INTEGER, NONNEGATIVE, NONZERO, Constraint
from bayesppl.spec.ir.expressions import (
    Constant,
    Expression,
    NumericValue,
    Operation,
    Reduction,
    Reference,
    StateLookup,
    Sum,
)
from bayesppl.spec.ir.families import FAMILIES, TRUNCATION_KEYS
from bayesppl.spec.ir.plates import ConstantArray
from bayesppl.spec.ir.variables import (
    ConditionalDistribution,
    DeterministicCPD,
    Distribution,
    ExpressionCPD,
    ParametricCPD,
    Variable,
    iter_expressions,
)

FALSE, TRUE = Constant(Fraction(0)), Constant(Fraction(1))
ROW_SUM_TOLERANCE = Constant(Fraction(1, 10**6))


def build_operation(name: str, *operands: Expression | float) -> Operation:
    return Operation(name, tuple(Constant(Fraction(x)) if isinstance(x, float | int) else x for x in operands))


def build_disjunction(conditions: Iterable[Expression]) -> Expression:
    """Return a balanced tree, since a table may have more conditions than the recursion limit."""
    terms = [condition for condition in dict.fromkeys(conditions) if condition != FALSE]
    if len(terms) < 2:
        return terms[0] if terms else FALSE
    return build_operation("or", build_disjunction(terms[::2]), build_disjunction(terms[1::2]))


def build_violation(expression: Expression, constraint: Constraint) -> Expression:
    """Return the condition that `expression` is outside `constraint`."""
    bounds = (("<", constraint.lower), (">", constraint.upper), *(("==", value) for value in constraint.excluded))
    conditions = [build_operation(name, expression, bound) for name, bound in bounds if math.isfinite(bound)]
    if constraint.is_integer:
        conditions.append(build_operation("!=", expression, build_operation("floor", expression)))
    return build_disjunction(conditions)


def _clip_to_constraint(expression: Expression, constraint: Constraint) -> Expression:
    """Remove rounding errors at the bounds, which the spec's comparisons tolerate and PyMC's do not."""
    for name, bound in (("max", constraint.lower), ("min", constraint.upper)):
        if math.isfinite(bound) and not isinstance(expression, Constant):
            expression = build_operation(name, expression, bound)
    return expression


def _collect_summands(expression: Expression, sign: int, summands: dict[Expression, Fraction]) -> None:
    if isinstance(expression, Operation) and expression.name in ("+", "-"):
        _collect_summands(expression.operands[0], sign, summands)
        _collect_summands(expression.operands[1], sign if expression.name == "+" else -sign, summands)
    elif isinstance(expression, Constant):
        summands[TRUE] += sign * expression.value
    else:
        summands[expression] += sign


def is_normalized(cells: Iterable[Expression]) -> bool:
    """Return whether `cells` cancel symbolically to a sum of 1."""
    summands: dict[Expression, Fraction] = defaultdict(Fraction, {TRUE: Fraction(-1)})
    for cell in cells:
        _collect_summands(cell, 1, summands)
    return not any(summands.values())


@dataclass(frozen=True)
class GuardBuilder:
    """Builds the guarded CPDs and the undefined conditions of one variable.

    Attributes:
        variable: The variable.
        analysis: Proves conditions, which are then omitted.
        undefined_names: The inputs that may be undefined.
        barren_mask: The elements to guard, with axes (element,); None for all.
    """

    variable: Variable
    analysis: RangeAnalysis
    undefined_names: Container[str] = ()
    barren_mask: np.ndarray | None = None

    def build_undefined_condition(self, cpd: ConditionalDistribution) -> Expression:
        """Return the condition that `cpd` has invalid parameters or reads an undefined value; FALSE if it cannot."""
        conditions = [*map(self._build_flag, cpd.given)]
        if isinstance(cpd, ParametricCPD | ExpressionCPD):
            row_states = product(*(range(len(parent.states)) for parent in cpd.given))
            for row_index, states in enumerate(row_states):
                condition = self._build_row_violation(cpd.rows[row_index])
                for parent, state in zip(cpd.given, states, strict=True) if condition != FALSE else ():
                    indicator = StateLookup(parent, tuple(Fraction(k == state) for k in range(len(parent.states))))
                    condition = build_operation("and", indicator, condition)
                conditions.append(condition)
        else:
            conditions += map(self._build_domain_violation, iter_expressions(cpd))
        return self._restrict_to_barren(build_disjunction(conditions))

    def build_guarded_variable(self) -> Variable:
        """Return the variable with CPDs that are valid for all values of the parents of its barren elements."""
        initial_cpd = self.variable.initial_cpd and self._guard_cpd(self.variable.initial_cpd)
        return replace(self.variable, cpd=self._guard_cpd(self.variable.cpd), initial_cpd=initial_cpd)

    def _build_flag(self, reference: Reference) -> Expression:
        is_undefined = reference.kind in ("variable", "previous") and reference.name in self.undefined_names
        return UndefinedFlag(reference) if is_undefined else FALSE

    def _restrict_to_barren(self, condition: Expression) -> Expression:
        if condition == FALSE or self.barren_mask is None or self.barren_mask.all():
            return condition
        if not self.barren_mask.any():
            return FALSE
        names, shape = zip(*((plate.name, plate.size) for plate in self.variable.plates), strict=True)
        mask = ConstantArray(names, self.barren_mask.reshape(shape).astype(np.float64))
        return build_operation("and", mask, condition)

    def _build_operand_violation(self, operation: Operation) -> Expression:
        if self.analysis.is_in_domain(operation):
            return FALSE
        operands = [*map(self._guard_expression, operation.operands)]
        if operation.name != "**":
            return build_disjunction(map(build_violation, operands, operation.operator.domain, strict=True))
        base, exponent = operands
        is_complex = build_operation("and", build_violation(base, NONNEGATIVE), build_violation(exponent, INTEGER))
        is_pole = build_operation("and", build_violation(base, NONZERO), build_violation(exponent, NONNEGATIVE))
        return build_operation("or", is_complex, is_pole)

    def _build_domain_violation(self, expression: Expression) -> Expression:
        """Return the condition that `expression` is undefined. `where` reads only the selected branch."""
        if isinstance(expression, NumericValue | StateLookup):
            return self._build_flag(expression.reference)
        if isinstance(expression, Reduction):
            condition = self._build_domain_violation(expression.operand)
            return FALSE if condition == FALSE else Sum(condition, expression.plate)
        if not isinstance(expression, Operation):
            return FALSE
        conditions = [*map(self._build_domain_violation, expression.operands)]
        if expression.name == "where" and conditions[1:] != [FALSE, FALSE]:
            conditions[1:] = [build_operation("where", self._guard_expression(expression.operands[0]), *conditions[1:])]
        return build_disjunction([*conditions, self._build_operand_violation(expression)])

    def _build_row_violation(self, row: Distribution | tuple[Expression, ...]) -> Expression:
        if isinstance(row, Distribution):
            expressions = tuple(row.parameters.values())
            requirements = [condition[1:] for condition in FAMILIES[row.family].iter_conditions(row.parameters)]
        else:
            expressions, requirements = row, [(cell, NONNEGATIVE) for cell in row]
        conditions = [*map(self._build_domain_violation, expressions)] + [
            build_violation(self._guard_expression(expression), constraint)
            for expression, constraint in requirements
            if not self.analysis.compute_range(expression).satisfies_constraint(constraint)
        ]
        if not isinstance(row, Distribution) and not is_normalized(row):
            deviation = build_operation("-", reduce(partial(build_operation, "+"), map(self._guard_expression, row)), 1)
            conditions.append(build_operation(">", build_operation("abs", deviation), ROW_SUM_TOLERANCE))
        return build_disjunction(conditions)

    def _guard_expression(self, expression: Expression) -> Expression:
        """Replace operands outside an operator's domain by 1, since their NaN would also reach the gradient."""
        if not isinstance(expression, Operation):
            return expression
        operands = tuple(map(self._guard_expression, expression.operands))
        if (condition := self._restrict_to_barren(self._build_operand_violation(expression))) != FALSE:
            operands = tuple(build_operation("where", condition, TRUE, operand) for operand in operands)
        return Operation(expression.name, operands)

    def _guard_cpd(self, cpd: ConditionalDistribution) -> ConditionalDistribution:
        if isinstance(cpd, DeterministicCPD):
            return replace(cpd, expression=self._guard_expression(cpd.expression))
        if isinstance(cpd, ParametricCPD):
            return replace(cpd, rows=tuple(map(self._guard_distribution, cpd.rows)))
        if isinstance(cpd, ExpressionCPD):
            return replace(cpd, rows=tuple(map(self._guard_probabilities, cpd.rows)))
        return cpd

    def _guard_probabilities(self, cells: tuple[Expression, ...]) -> tuple[Expression, ...]:
        if (condition := self._restrict_to_barren(self._build_row_violation(cells))) == FALSE:
            return cells
        uniform, unit_interval = Constant(Fraction(1, len(cells))), replace(NONNEGATIVE, upper=1.0)
        return tuple(
            build_operation("where", condition, uniform, _clip_to_constraint(cell, unit_interval))
            for cell in map(self._guard_expression, cells)
        )

    def _guard_distribution(self, row: Distribution) -> Distribution:
        if (condition := self._restrict_to_barren(self._build_row_violation(row))) == FALSE:
            return row
        placeholder, declarations = self._build_placeholder(row), FAMILIES[row.family].parameters
        if self._build_row_violation(placeholder) != FALSE:
            raise BayespplError(
                f"{self.variable.name}: the parameters of {row.family} may be invalid, and it cannot be sampled "
                "without changing its parents; give them priors that keep the parameters valid"
            )
        parameters = dict(row.parameters)
        for name, argument in row.parameters.items():
            if argument != placeholder.parameters[name]:
                clipped = _clip_to_constraint(self._guard_expression(argument), declarations[name].constraint)
                parameters[name] = build_operation("where", condition, placeholder.parameters[name], clipped)
        return replace(row, parameters=parameters)

    def _build_placeholder(self, row: Distribution) -> Distribution:
        """Return a valid distribution within the support of `row`, which samplers and transforms rely on."""
        family, support = FAMILIES[row.family], self.variable.support
        low, high = (support[0], support[-1]) if support else row.support_bounds
        joint_names = [set(joint.parameter_names) for joint in family.joint_constraints]
        joint_names = [names for names in joint_names if names <= row.parameters.keys()]
        bound_names = [bound for bound in family.support if isinstance(bound, str)]
        values = {name: Fraction(family.parameters[name].example) for name in row.parameters}
        if family.is_discrete:
            values |= {name: Fraction(min(max(values[name], low), high)) for name in bound_names}
        elif len(bound_names) == 2:
            lower, upper = (values[name] for name in bound_names)
            start = Fraction(low if math.isfinite(low) else high - 1 if math.isfinite(high) else lower)
            scale = (Fraction(high) - start if math.isfinite(high) else 1) / (upper - lower)
            moved_names = set(bound_names).union(*(names for names in joint_names if names.intersection(bound_names)))
            values |= {name: start + scale * (values[name] - lower) for name in moved_names}
        coupled_names = set().union(
            *(names for names in joint_names if not all(isinstance(row.parameters[name], Constant) for name in names))
        )
        if any(names & coupled_names and names - coupled_names for names in joint_names):
            coupled_names = set().union(*joint_names)
        coupled_names -= set(TRUNCATION_KEYS)  # Constant truncation bounds define the support.
        parameters = {
            name: argument if isinstance(argument, Constant) and name not in coupled_names else Constant(values[name])
            for name, argument in row.parameters.items()
        }
        return replace(row, parameters=parameters)
