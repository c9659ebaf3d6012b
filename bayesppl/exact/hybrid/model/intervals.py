"""Interval arithmetic: static bounds on the values of variables and expressions."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from bayesppl.exact.hybrid.model.evaluator import ARRAY_OPERATIONS, ROW_SUM_TOLERANCE
from bayesppl.exact.hybrid.model.interval_arithmetic import INTERVAL_OPERATIONS, Enclosure
from bayesppl.exact.hybrid.model.nodes import LoweredCPD, LoweredModel
from bayesppl.spec.ir.constraints import Constraint
from bayesppl.spec.ir.evidence import IntervalEvidence
from bayesppl.spec.ir.expressions import (
    Constant,
    Expression,
    Leaf,
    NumericValue,
    Operation,
    Reference,
    StateLookup,
    evaluate_expression,
)
from bayesppl.spec.ir.external import ExternalFunction
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.operators import OPERATORS, Monotonicity
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, ExpressionCPD, ParametricCPD, iter_expressions


class Interval(NamedTuple):
    """The closed interval [low, high]."""

    low: float
    high: float


REAL_LINE = Interval(-math.inf, math.inf)
UNIT_INTERVAL = Interval(0.0, 1.0)


def _compute_hull(*values: float) -> Interval:
    return REAL_LINE if any(map(math.isnan, values)) else Interval(min(values), max(values))


# A comparison is false where an operand is undefined, which its enclosure does not cover.
_STATIC_OPERATIONS: Mapping[str, Callable[..., Enclosure]] = {
    **INTERVAL_OPERATIONS,
    **{name: lambda *_: Enclosure(0.0, 1.0) for name, operator in OPERATORS.items() if operator.is_boolean},
}

# Operators whose result is nonzero wherever these operands are.
_ZERO_DETERMINING_OPERANDS: Mapping[str, tuple[int, ...]] = {
    **dict.fromkeys(("exp", "logistic", "Phi"), ()),
    **dict.fromkeys(("/", "**", "sqrt", "abs", "neg", "tanh", "log1p", "expm1"), (0,)),
    "*": (0, 1),
    "where": (1, 2),
}


class IntervalAnalysis:
    """Conservative bounds for one model: each interval contains every possible value, and may contain more."""

    def __init__(self, model: LoweredModel, is_lazy: bool = False) -> None:
        self._model = model
        self._variable_bounds: dict[str, Interval] = {}
        for name in () if is_lazy else model.nodes:  # Topological order keeps the recursion shallow on long chains.
            self.bound_variable(name)

    def bound_variable(self, name: str) -> Interval:
        """Return bounds on all elements of a variable."""
        if name not in self._variable_bounds:
            self._variable_bounds[name] = REAL_LINE  # The bound that a sequence sees when it reads its previous row.
            self._variable_bounds[name] = self._compute_variable_bounds(name)
        return self._variable_bounds[name]

    def _compute_variable_bounds(self, name: str) -> Interval:
        if (node := self._model.nodes.get(name)) is None:  # During lowering, a sequence may read a later variable.
            return REAL_LINE
        if node.is_categorical:
            return Interval(0, len(self._model.get_domain(name)) - 1)
        if node.size and not node.unknown_mask.any():
            return Interval(float(node.known_values.min()), float(node.known_values.max()))
        return self.bound_element(name, 0) if node.plate is None else self.bound_prior(name)

    def bound_prior(self, name: str) -> Interval:
        """Return bounds on a variable that ignore its own evidence."""
        endpoints = [value for lowered_cpd in self._model.nodes[name].cpds for value in self._bound_cpd(lowered_cpd)]
        return _compute_hull(*endpoints) if endpoints else REAL_LINE

    def bound_element(self, name: str, element_index: int) -> Interval:
        """Return bounds on one element, intersected with its interval evidence."""
        prior, evidence = self.bound_prior(name), self._model.nodes[name].evidence.get(element_index)
        if isinstance(evidence, IntervalEvidence):
            return Interval(max(prior.low, evidence.low), min(prior.high, evidence.high))
        return prior

    def _bound_cpd(self, lowered_cpd: LoweredCPD) -> Interval:
        cpd = lowered_cpd.cpd
        if isinstance(cpd, DeterministicCPD):
            return self.bound_expression(cpd.expression)
        if isinstance(cpd, ParametricCPD):
            return _compute_hull(*(value for row in cpd.rows for value in self._bound_support(row)))
        return REAL_LINE

    def _bound_support(self, distribution: Distribution) -> Interval:
        (low, high), (lower_bounds, upper_bounds) = distribution.support_bounds, distribution.bound_expressions
        low = max([low, *(self.bound_expression(bound).low for bound in lower_bounds)])
        high = min([high, *(self.bound_expression(bound).high for bound in upper_bounds)])
        return Interval(low, high)

    def bound_expression(self, expression: Expression) -> Interval:
        """Return bounds on the value of `expression`."""
        with np.errstate(all="ignore"):
            enclosure = evaluate_expression(expression, self._enclose_leaf, _STATIC_OPERATIONS)
        return _compute_hull(*map(float, enclosure))

    def _enclose_leaf(self, leaf: Leaf) -> Enclosure:
        return Enclosure(*self._bound_leaf(leaf))

    def _bound_leaf(self, leaf: Leaf) -> Interval:
        if isinstance(leaf, Constant):
            return _compute_hull(float(leaf.value))
        if isinstance(leaf, StateLookup):
            return _compute_hull(*map(float, leaf.numbers))
        if leaf.reference.kind == "column":
            column = self._model.columns[leaf.reference.name]
            return Interval(float(column.min()), float(column.max())) if len(column) else UNIT_INTERVAL
        bounds = self.bound_variable(leaf.reference.name)
        if leaf.reference.kind == "total" and leaf.reference.index is not None:
            term_count = int(np.bincount(leaf.reference.index.values).max())
            return _compute_hull(0.0, bounds.low * term_count, bounds.high * term_count)
        return bounds

    def is_always_valid(self, lowered_cpd: LoweredCPD) -> bool:
        """Return True if the CPD's parameters are provably valid, for almost all values of its inputs."""
        cpd = lowered_cpd.cpd
        if not all(map(self._is_defined, lowered_cpd.selectors)):
            return False
        if isinstance(cpd, ParametricCPD):
            return all(map(self._has_valid_parameters, cpd.rows))
        if isinstance(cpd, ExpressionCPD):
            return all(map(self._is_probability_vector, cpd.rows))
        if isinstance(cpd, DeterministicCPD):
            return self._is_defined(cpd.expression)
        return True

    def is_normal_or_point_mass(self, lowered_cpd: LoweredCPD) -> bool:
        """Return True if the CPD is Normal, and a scale of zero is its only possible invalid parameter."""
        cpd, zero_scale = lowered_cpd.cpd, lowered_cpd.zero_scale
        return (
            zero_scale is not None
            and isinstance(cpd, ParametricCPD)
            and all(row.family == "Normal" and "sigma" in row.parameters for row in cpd.rows)
            and all(map(self._is_defined, iter_expressions(cpd)))
            and self.bound_expression(zero_scale[0]).low >= 0
        )

    def may_be_zero(self, expression: Expression) -> bool:
        """Return whether `expression` may be exactly zero with positive probability."""
        return not self._is_nonzero(expression) and self._has_atoms(expression)

    def _has_atoms(self, expression: Expression) -> bool:
        """Return False if `expression` is an analytic function of continuous variables, whose zeros have no mass."""
        if not isinstance(expression, Operation):
            return not self._is_continuous(expression)
        operator, operands = expression.operator, expression.operands
        is_external = isinstance(expression.name, ExternalFunction)
        if is_external or operator.is_boolean or operator.name in ("where", "floor", "min", "max"):
            return True
        if operator.name == "*":
            return any(map(self.may_be_zero, operands)) or all(map(self._has_atoms, operands))
        return all(map(self._has_atoms, operands))

    def _has_valid_parameters(self, distribution: Distribution) -> bool:
        parameters = distribution.parameters
        if all(isinstance(value, Constant) for value in parameters.values()):
            return True  # The parser has checked them.
        conditions = FAMILIES[distribution.family].iter_conditions(parameters)
        return all(map(self._is_defined, parameters.values())) and all(
            self._satisfies_constraint(condition.expression, condition.constraint) for condition in conditions
        )

    def _satisfies_constraint(self, expression: Expression, constraint: Constraint) -> bool:
        """Of the constraint's excluded points, only zero is tested. Families round non-integer counts."""
        return self._is_within_bounds(expression, constraint) and (
            0 not in constraint.excluded or self._is_nonzero(expression)
        )

    def _is_within_bounds(self, expression: Expression, constraint: Constraint) -> bool:
        if (constraint.lower, constraint.upper) == REAL_LINE:
            return True
        bounds = self.bound_expression(expression)
        return constraint.lower <= bounds.low and bounds.high <= constraint.upper

    def _is_probability_vector(self, cells: tuple[Expression, ...]) -> bool:
        return all(self._is_defined(cell) and self.bound_expression(cell).low >= 0 for cell in cells) and _sums_to_one(
            cells
        )

    def _is_defined(self, expression: Expression) -> bool:
        """Return True if every operand lies in the closure of its operator's domain."""
        if not isinstance(expression, Operation):
            return True
        if isinstance(expression.name, ExternalFunction):
            return False
        operands, last = expression.operands, expression.operands[-1]
        is_integer_power = expression.name == "**" and isinstance(last, Constant) and last.value.denominator == 1
        is_in_domain = is_integer_power or all(
            map(self._is_within_bounds, operands, expression.operator.domain, strict=True)
        )
        if expression.name in ("/", "log") and self.may_be_zero(last):
            return False
        return is_in_domain and all(map(self._is_defined, operands))

    def _is_nonzero(self, expression: Expression) -> bool:
        """Return True if `expression` is provably nonzero with probability 1."""
        bounds = self.bound_expression(expression)
        if bounds.low > 0 or bounds.high < 0 or self._is_continuous(expression):
            return True
        if not isinstance(expression, Operation):
            return False
        name, operands = expression.name, expression.operands
        if name in ("+", "-"):
            if any(map(self._is_continuous, operands)):
                return True
            is_nonnegative_sum = name == "+" and all(self.bound_expression(operand).low >= 0 for operand in operands)
            return is_nonnegative_sum and any(map(self._is_nonzero, operands))
        indices = _ZERO_DETERMINING_OPERANDS.get(name)
        return indices is not None and all(self._is_nonzero(operands[index]) for index in indices)

    def _is_continuous(self, expression: Expression) -> bool:
        """Return whether `expression` is an unobserved variable with a density."""
        if not isinstance(expression, NumericValue) or expression.reference.kind == "column":
            return False
        node = self._model.nodes[expression.reference.name]
        return (
            not node.is_integer
            and not node.is_deterministic
            and not node.has_point_masss
            and bool(node.unknown_mask.all())
        )

    def has_pole(self, expression: Expression) -> bool:
        """Return whether `expression` divides by a value that may cross zero, in which case it has no mean."""
        if not isinstance(expression, Operation):
            return False
        operator, operands = expression.operator, expression.operands
        if operator.name == "/" and self._crosses_zero(operands[1]):
            return True
        if operator.name == "**" and self.bound_expression(operands[1]).high <= -1 and self._crosses_zero(operands[0]):
            return True
        # A monotone function, such as log, changes the order of a pole, so the mean may exist.
        if operator.ast_type is None and Monotonicity.NONE not in operator.monotonicity:
            return False
        is_unbounded = any(map(math.isinf, self.bound_expression(expression)))
        return is_unbounded and any(map(self.has_pole, operands[operator.condition_count :]))

    def _crosses_zero(self, expression: Expression) -> bool:
        if isinstance(expression, Operation):
            name, operands = expression.name, expression.operands
            if name in ("abs", "*") or (name == "**" and self.bound_expression(operands[1]).low >= 1):
                return any(map(self._crosses_zero, operands))
        elif not self._is_continuous(expression):
            return False
        bounds = self.bound_expression(expression)
        return bounds.low < 0 < bounds.high


def _sums_to_one(cells: tuple[Expression, ...]) -> bool:
    """Test whether `cells` sum to 1 identically, by randomized identity testing at 256 seeded points."""
    generator = np.random.default_rng(0)
    samples: dict[Reference, np.ndarray] = {}

    def sample_leaf(leaf: Leaf) -> np.ndarray:
        if isinstance(leaf, Constant):
            return np.asarray(float(leaf.value))
        uniform = samples.setdefault(leaf.reference, generator.random(256))
        if isinstance(leaf, StateLookup):
            return np.array(leaf.numbers, dtype=float)[(uniform * len(leaf.numbers)).astype(np.intp)]
        return uniform

    total = sum(evaluate_expression(cell, sample_leaf, ARRAY_OPERATIONS) for cell in cells)
    return bool(np.all(np.abs(total - 1) <= ROW_SUM_TOLERANCE))
