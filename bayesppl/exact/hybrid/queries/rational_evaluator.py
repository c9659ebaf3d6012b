"""Evaluation of expressions and factors in rational arithmetic, one element at a time."""

import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import partial

import numpy as np

from bayesppl.exact.hybrid.distributions.families import get_family
from bayesppl.exact.hybrid.distributions.rational_math import (
    build_fraction_error,
    compute_rational_power,
    raise_irrational_error,
    require_integer,
)
from bayesppl.exact.hybrid.engine.batch import get_input_element
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import ElementKey, Factor, FactorKind, LoweredModel
from bayesppl.exact.hybrid.model.pruning import get_evidence_weights
from bayesppl.spec.ir.expressions import Constant, Expression, Leaf, Reference, StateLookup, evaluate_expression
from bayesppl.spec.ir.operators import OPERATORS
from bayesppl.spec.ir.variables import DeterministicCPD, DirichletCPD, ExpressionCPD, ParametricCPD, TabularCPD

# The value of every continuous latent element, as `EliminationRule.compute_rational_normalizer` requires.
_REFERENCE_VALUE = Fraction(1, 2)

_IMPLEMENTATIONS: Mapping[str, Callable[..., Fraction | bool]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": compute_rational_power,
    "neg": operator.neg,
    "abs": operator.abs,
    "where": lambda condition, if_true, if_false: if_true if condition else if_false,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "not": operator.not_,
    "and": lambda left, right: bool(left and right),
    "or": lambda left, right: bool(left or right),
    "floor": lambda operand: Fraction(operand // 1),
    "min": min,
    "max": max,
    **dict.fromkeys(("exp", "log", "sqrt", "logistic", "Phi"), raise_irrational_error),
    **dict.fromkeys(("sin", "cos", "tanh", "log1p", "expm1"), raise_irrational_error),
}


def _apply_predicate(predicate: Callable[..., Fraction | bool], *operands: Fraction) -> Fraction:
    return Fraction(bool(predicate(*operands)))


# The rational implementation of each declared operator, by `Operator.name`.
OPERATIONS: Mapping[str, Callable[..., Fraction]] = {
    name: partial(_apply_predicate, function) if OPERATORS[name].is_boolean else function  # type: ignore[misc]
    for name, function in _IMPLEMENTATIONS.items()
}


def _convert_to_fraction(number: float) -> Fraction:
    """Return a fraction with a small denominator within 2 ulp of `number`, or else its shortest decimal form."""
    approximation = Fraction(number).limit_denominator(10_000)
    return approximation if abs(approximation - number) <= 2 * math.ulp(number) else Fraction(repr(float(number)))


class RationalFactorEvaluator:
    """One element of a factor. Its methods raise BayespplError where the result is not rational.

    Args:
        model: The lowered model.
        factor: The factor.
        position: The position of the element in `factor.element_indices`.
        values: The values of the discrete latent inputs.
    """

    def __init__(self, model: LoweredModel, factor: Factor, position: int, values: Mapping[ElementKey, int]) -> None:
        self._model, self._factor, self._position, self._values = model, factor, position, values

    def _get_input(self, reference: Reference) -> Fraction:
        if reference.kind == "column":
            return _convert_to_fraction(self._factor.columns[reference.name][self._position])
        name, index = element = get_input_element(self._factor, reference, self._position)
        if element in self._values:
            return Fraction(self._values[element])
        value = self._model.nodes[name].known_values[index]
        return _REFERENCE_VALUE if math.isnan(value) else _convert_to_fraction(value)

    def _evaluate_leaf(self, leaf: Leaf) -> Fraction:
        if isinstance(leaf, Constant):
            return leaf.value
        value = self._get_input(leaf.reference)
        return leaf.numbers[int(value)] if isinstance(leaf, StateLookup) else value

    def _evaluate_expression(self, expression: Expression) -> Fraction:
        try:
            return evaluate_expression(expression, self._evaluate_leaf, OPERATIONS)
        except ZeroDivisionError:
            name = get_spec_name(self._factor.node.name)
            raise build_fraction_error(f"an expression for {name} divides by zero") from None

    def _compute_row_index(self) -> int:
        lowered_cpd = self._factor.lowered_cpd
        indices = [int(self._evaluate_expression(selector)) for selector in lowered_cpd.selectors]
        return int(np.ravel_multi_index(indices, lowered_cpd.selector_sizes)) if indices else 0

    def evaluate_parameters(self) -> tuple[str, dict[str, Fraction]]:
        """Return the family name and the parameters of a parametric factor."""
        cpd = self._factor.lowered_cpd.cpd
        assert isinstance(cpd, ParametricCPD)
        row = cpd.rows[self._compute_row_index()]
        return row.family, {name: self._evaluate_expression(value) for name, value in row.parameters.items()}

    def _compute_mass(self, value: Fraction) -> Fraction:
        """Return the conditional probability that the element equals `value`."""
        cpd = self._factor.lowered_cpd.cpd
        if isinstance(cpd, DeterministicCPD):
            return Fraction(self._evaluate_expression(cpd.expression) == value)
        if isinstance(cpd, TabularCPD):
            weights = cpd.weights.reshape(-1, cpd.values.shape[-1])[self._compute_row_index()].tolist()
            row = [_convert_to_fraction(cell) if isinstance(cell, float) else Fraction(cell) for cell in weights]
            return row[int(value)] / sum(row)
        if isinstance(cpd, DirichletCPD):  # All stick-breaking fractions have the reference value.
            return _REFERENCE_VALUE ** min(int(value) + 1, cpd.prior.shape[-1] - 1)
        if isinstance(cpd, ExpressionCPD):
            row = list(map(self._evaluate_expression, cpd.rows[self._compute_row_index()]))
            return row[int(value)] if min(row) >= 0 and sum(row) == 1 else Fraction(0)
        family_name, parameters = self.evaluate_parameters()
        if (mass := get_family(family_name).compute_rational_mass(value, **parameters)) is None:
            raise build_fraction_error(f"{get_spec_name(self._factor.node.name)} has a {family_name} distribution")
        return mass

    def evaluate_factor(self) -> Fraction:
        """Return the value of the factor."""
        factor, position = self._factor, self._position
        if factor.kind is FactorKind.DENSITY:
            count = 1 if factor.counts is None else require_integer(factor.counts[position])
            return self._compute_mass(self._get_input(factor.self_reference)) ** count
        if factor.weights is not None:
            values = factor.weights[0][factor.weights[1][:, position] != 0]
            weights = get_evidence_weights(factor.node, int(factor.element_indices[position]))
            terms = (weights[value] * self._compute_mass(_convert_to_fraction(value)) for value in values)
            return sum(terms, Fraction(0))
        if factor.bounds is not None and isinstance(factor.lowered_cpd.cpd, DeterministicCPD):
            low, high = (bound[position] for bound in factor.bounds)
            return Fraction(bool(low <= self._evaluate_expression(factor.lowered_cpd.cpd.expression) <= high))
        if factor.kind is FactorKind.VALIDITY and factor.node.support:
            return sum((self._compute_mass(Fraction(value)) for value in factor.node.support), Fraction(0))
        raise build_fraction_error(f"{get_spec_name(factor.node.name)} has infinitely many values")
