"""Evaluation of factors as arrays with axes (*summed variables, batch, element)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from scipy.special import expit, ndtr

from bayesppl.errors import BayespplError
from bayesppl.exact.hybrid.distributions.base import BatchDistribution, Component, PointMass
from bayesppl.exact.hybrid.distributions.families import build_distribution, get_family
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind, LoweredModel, Node, find_indices
from bayesppl.spec.ir.expressions import (
    Constant,
    Expression,
    Leaf,
    Operation,
    Reference,
    StateLookup,
    evaluate_expression,
)
from bayesppl.spec.ir.variables import (
    DeterministicCPD,
    DirichletCPD,
    Distribution,
    ExpressionCPD,
    ParametricCPD,
    TabularCPD,
)

ROW_SUM_TOLERANCE = 1e-9
# From these sizes, a matrix product evaluates a linear predictor faster than its terms do.
_MIN_MATRIX_BATCH_SIZE = 16
_MIN_MATRIX_TERM_COUNT = 3
_NEGATIVE_PROBABILITY_TOLERANCE = 1e-12
# `exp` is many times slower on arguments whose result is subnormal or underflows.
_MIN_EXP_ARGUMENT = -690.0


def _cast_result_to_float(predicate: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda *operands: predicate(*operands).astype(float)


# The NumPy implementation of each operator in `spec.ir.operators.OPERATORS`.
ARRAY_OPERATIONS: Mapping[str, Callable[..., np.ndarray]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "neg": np.negative,
    "<": _cast_result_to_float(np.less),
    "<=": _cast_result_to_float(np.less_equal),
    ">": _cast_result_to_float(np.greater),
    ">=": _cast_result_to_float(np.greater_equal),
    "==": _cast_result_to_float(np.equal),
    "!=": _cast_result_to_float(np.not_equal),
    "and": _cast_result_to_float(np.logical_and),
    "or": _cast_result_to_float(np.logical_or),
    "not": _cast_result_to_float(np.logical_not),
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "logistic": expit,
    "Phi": ndtr,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "floor": np.floor,
    "min": np.minimum,
    "max": np.maximum,
    "where": np.where,
}


def _apply_strictly(name: str, *operands: np.ndarray) -> np.ndarray:
    """Apply an operator. The result is NaN at a pole, and wherever an operand that it reads is NaN."""
    result = ARRAY_OPERATIONS[name](*operands)
    for operand in operands[:1] if name == "where" else operands:
        result = np.where(np.isnan(operand), np.nan, result)
    return np.where(operands[-1] == 0, np.nan, result) if name in ("/", "log") else result


_STRICT_OPERATIONS = {name: partial(_apply_strictly, name) for name in ARRAY_OPERATIONS}


def compute_flushed_exp(log_values: np.ndarray) -> np.ndarray:
    """Return `exp(log_values)`, with results near the underflow threshold flushed to zero for speed."""
    values = np.maximum(log_values, _MIN_EXP_ARGUMENT)
    np.exp(values, out=values)
    values *= log_values > _MIN_EXP_ARGUMENT
    return values


def compute_log_sum_exp(log_values: np.ndarray, axis: int = -1, weights: np.ndarray | None = None) -> np.ndarray:
    """Return `log(sum(weights * exp(log_values)))` along `axis`, which must be the last if `weights` is given."""
    maximum = np.max(log_values, axis=axis, keepdims=True, initial=-np.inf)
    terms = np.exp(np.fmax(log_values - maximum, _MIN_EXP_ARGUMENT))
    return np.log(terms.sum(axis=axis) if weights is None else terms @ weights) + maximum.squeeze(axis)


class InfiniteDensityError(BayespplError):
    """An observed value has an infinite density for some values of its parents, so the posterior does not exist."""

    def __init__(self, node: Node, element_index: int) -> None:
        name, value = node.name.split("\0")[0], node.known_values[element_index]
        super().__init__(
            f"{name}={value:g} has an infinite density for some of its possible parameters, so the posterior does "
            f"not exist. Observe an interval around the value, such as {{at_most: {value + 0.001:g}}}, or change "
            f"the distribution of {name}"
        )


@dataclass(frozen=True, eq=False)
class Assignment:
    """A batch of values for some of the model's unknown elements.

    Attributes:
        model: The model, which holds the values of the observed elements.
        batch_size: The length of the batch axis.
        layers: By variable, pairs of sorted element indices and their values with axes (batch, element).
    """

    model: LoweredModel
    batch_size: int = 1
    layers: Mapping[str, tuple[tuple[np.ndarray, np.ndarray], ...]] = field(default_factory=dict)

    def assign_values(self, name: str, element_indices: np.ndarray, values: np.ndarray) -> Assignment:
        """Return the assignment that also gives `values` (batch, element) to the sorted `element_indices`."""
        return replace(self, layers={**self.layers, name: (*self.layers.get(name, ()), (element_indices, values))})

    def get_values(self, name: str, element_indices: np.ndarray) -> np.ndarray:
        """Return values with axes (batch, element), either of which may have length 1. NaN if unassigned."""
        node, layers = self.model.nodes[name], self.layers.get(name, ())
        if layers and node.size == 1:
            return layers[0][1]
        values = (node.known_values if element_indices is node.all_indices else node.known_values[element_indices])[
            None
        ]
        for layer_indices, layer_values in layers:
            positions = find_indices(layer_indices, element_indices)
            values = np.where(positions >= 0, layer_values[:, positions], values)
        return values


class FactorEvaluator:
    """Evaluates one factor under an assignment.

    Args:
        factor: The factor.
        assignment: The values of its inputs.
        overrides: Arrays that replace some inputs, such as a grid of states on a leading axis.
    """

    def __init__(
        self, factor: Factor, assignment: Assignment, overrides: Mapping[Reference, np.ndarray] | None = None
    ) -> None:
        self.factor = factor
        self.assignment = assignment
        self._inputs = dict(overrides or {})

    def get_input(self, reference: Reference) -> np.ndarray:
        """Return the value of a variable or data column for each element of the factor."""
        if reference.kind == "column":
            return self.factor.columns[reference.name][None]
        if reference not in self._inputs:
            values = self.assignment.get_values(reference.name, self.factor.input_indices[reference])
            if reference.kind == "total" and reference.index is not None:
                totals = sum_by_index(values, reference.index.values, self.factor.node.size)
                values = totals[:, self.factor.element_indices]
            self._inputs[reference] = values
        return self._inputs[reference]

    def evaluate_leaf(self, leaf: Leaf) -> np.ndarray:
        """Return the value of a constant, a reference or a state lookup."""
        if isinstance(leaf, Constant):
            return np.asarray(float(leaf.value))
        value = self.get_input(leaf.reference)
        return np.array(leaf.numbers, dtype=float)[value.astype(np.intp)] if isinstance(leaf, StateLookup) else value

    def evaluate_expression(self, expression: Expression) -> np.ndarray:
        """Return the value of an expression over the factor's inputs."""
        if self.assignment.batch_size >= _MIN_MATRIX_BATCH_SIZE and isinstance(expression, Operation):
            if len(expression.operands) == 1:  # An inverse link function.
                return ARRAY_OPERATIONS[expression.name](self.evaluate_expression(expression.operands[0]))
            if (values := self._evaluate_linear_predictor(expression)) is not None:
                return values
        return evaluate_expression(expression, self.evaluate_leaf, ARRAY_OPERATIONS)

    def _evaluate_linear_predictor(self, expression: Expression) -> np.ndarray | None:
        """Evaluate a sum by one matrix product, if several terms are a scalar times a column. Otherwise return None."""
        terms = []
        while isinstance(expression, Operation) and expression.name == "+":
            expression, term = expression.operands
            terms.append(term)
        if len(terms) < _MIN_MATRIX_TERM_COUNT:
            return None
        coefficients, columns, total = [], [], np.asarray(0.0)
        for term in (*terms, expression):
            if not (isinstance(term, Operation) and term.name == "*"):
                total = total + self.evaluate_expression(term)
                continue
            left, right = sorted(map(self.evaluate_expression, term.operands), key=lambda array: array.shape[-1:])
            if left.shape == (self.assignment.batch_size, 1) and right.shape == (1, len(self.factor.element_indices)):
                coefficients.append(left)
                columns.append(right)
            else:
                total = total + left * right
        return np.hstack(coefficients) @ np.vstack(columns) + total if columns else total

    @cached_property
    def row_index(self) -> np.ndarray:
        """The CPD row of each element."""
        lowered_cpd = self.factor.lowered_cpd
        row_index: np.ndarray = np.zeros((1, 1), dtype=np.intp)
        for selector, size in zip(lowered_cpd.selectors, lowered_cpd.selector_sizes, strict=True):
            row_index = row_index * size + self.evaluate_expression(selector).astype(np.intp)
        return row_index

    def evaluate_distribution(self, distribution: Distribution) -> BatchDistribution:
        """Return `distribution` with its parameters evaluated."""
        parameters = {key: self.evaluate_expression(value) for key, value in distribution.parameters.items()}
        return build_distribution(distribution.family, parameters)

    def iterate_distributions(self) -> Iterator[Component]:
        """Yield the conditional distribution as a mixture. The weights are row masks, or the state probabilities."""
        cpd = self.factor.lowered_cpd.cpd
        if isinstance(cpd, DeterministicCPD):
            yield True, PointMass(loc=self.evaluate_expression(cpd.expression))
        elif isinstance(cpd, ParametricCPD):
            yield from self._split_zero_scale(self._iterate_rows(cpd.rows))
        else:
            for value in map(float, self.assignment.model.get_domain(self.factor.node.name)):
                yield np.exp(self.compute_log_density(np.asarray(value))), PointMass(loc=value)

    def _split_zero_scale(self, components: Iterator[Component]) -> Iterator[Component]:
        """Replace `components` by a point mass where the scale is zero. A point mass has no density factor."""
        zero_scale = self.factor.lowered_cpd.zero_scale
        if zero_scale is None or self.factor.kind is FactorKind.DENSITY:
            yield from components
            return
        scale, location = map(self.evaluate_expression, zero_scale)
        yield from ((np.logical_and(mask, scale != 0), distribution) for mask, distribution in components)
        yield scale == 0, PointMass(loc=location)

    def _iterate_rows(self, rows: Sequence[Distribution]) -> Iterator[Component]:
        if len(rows) == 1:
            yield True, self.evaluate_distribution(rows[0])
        elif len({(row.family, *row.parameters) for row in rows}) == 1:
            parameters = {
                key: self.evaluate_by_row([row.parameters[key] for row in rows]) for key in rows[0].parameters
            }
            yield True, build_distribution(rows[0].family, parameters)
        else:
            yield from ((self.row_index == index, self.evaluate_distribution(row)) for index, row in enumerate(rows))

    def evaluate_by_row(self, expressions: Sequence[Expression]) -> np.ndarray:
        """Return the value of `expressions[row_index]` for each element."""
        if len(expressions) == 1:
            return self.evaluate_expression(expressions[0])
        if all(isinstance(expression, Constant) for expression in expressions):
            return np.array([self.evaluate_expression(expression) for expression in expressions])[self.row_index]
        values = self.evaluate_expression(expressions[0])
        for index, expression in enumerate(expressions[1:], 1):
            values = np.where(self.row_index == index, self.evaluate_expression(expression), values)
        return values

    def evaluate_probabilities(self, cpd: ExpressionCPD) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the probability of each state, and the mask of where they are non-negative and sum to 1."""
        probabilities = [self.evaluate_by_row(column) for column in zip(*cpd.rows, strict=True)]
        is_valid = np.abs(sum(probabilities) - 1) <= ROW_SUM_TOLERANCE
        for probability in probabilities:
            is_valid = is_valid & (probability >= -_NEGATIVE_PROBABILITY_TOLERANCE)
        return probabilities, is_valid

    def compute_log_density(self, value: np.ndarray) -> np.ndarray:
        """Return the log conditional density of `value`, which is a state index for a categorical variable."""
        cpd = self.factor.lowered_cpd.cpd
        if isinstance(cpd, ParametricCPD) and len(cpd.rows) == 1:
            parameters = {key: self.evaluate_expression(item) for key, item in cpd.rows[0].parameters.items()}
            return get_family(cpd.rows[0].family).evaluate_log_density(parameters, value)
        if isinstance(cpd, ParametricCPD | DeterministicCPD):
            return self._merge_rows(lambda distribution: distribution.compute_log_density(value))
        state = value.astype(np.intp)
        if isinstance(cpd, TabularCPD):
            log_table = np.log(cpd.values).reshape(-1, cpd.values.shape[-1])
            if state.ndim == 2 and len(state) == 1 and self.row_index.shape[-2:] == (1, 1):
                # Avoids an index array as large as the result.
                return log_table[self.row_index[..., 0]].take(state[0], axis=-1)
            return log_table.take(self.row_index * log_table.shape[1] + state)
        if isinstance(cpd, DirichletCPD):
            state_count, sticks = cpd.prior.shape[-1], self.get_input(Reference(self.factor.lowered_cpd.table_name))
            log_table = np.log(convert_sticks_to_table(sticks, state_count))
            return log_table[np.arange(len(log_table))[:, None], self.row_index * state_count + state]
        probabilities, is_valid = self.evaluate_probabilities(cpd)
        selected = probabilities[0]
        for index, probability in enumerate(probabilities[1:], 1):
            selected = np.where(state == index, probability, selected)
        return np.log(np.where(is_valid & (selected > 0), selected, 0.0))

    def _merge_rows(self, function: Callable[[BatchDistribution], np.ndarray]) -> np.ndarray:
        """Return `function` of the distribution in each element's row."""
        merged = np.asarray(-np.inf)
        for mask, distribution in self.iterate_distributions():
            merged = function(distribution) if mask is True else np.where(mask, function(distribution), merged)
        return merged

    def compute_log_factor(self) -> np.ndarray:
        """Return the log value of the factor for each element, multiplied by its repeat count."""
        factor = self.factor
        if factor.kind is FactorKind.DENSITY:
            log_values = self.compute_log_density(self.get_input(factor.self_reference))
            self._check_finite_density(log_values)
        elif factor.kind is FactorKind.VALIDITY:
            log_values = self._compute_log_validity()
        else:
            log_values = self._compute_log_evidence_mass()
        return np.atleast_2d(log_values if factor.counts is None else log_values * factor.counts)

    def _check_finite_density(self, log_densities: np.ndarray) -> None:
        """Raise InfiniteDensityError if an observed value lies at a pole of its density, or on a point mass."""
        factor = self.factor
        if factor.node.is_integer or factor.node.is_latent:
            return
        is_infinite = log_densities == np.inf
        if factor.lowered_cpd.zero_scale is not None:
            scale, location = map(self.evaluate_expression, factor.lowered_cpd.zero_scale)
            is_infinite = is_infinite | ((scale == 0) & (location == self.get_input(factor.self_reference)))
        if is_infinite.any():
            is_infinite = np.atleast_2d(is_infinite) & ~factor.node.unknown_mask[factor.element_indices]
            if len(positions := np.nonzero(is_infinite)[-1]):
                raise InfiniteDensityError(factor.node, int(factor.element_indices[positions[0]]))

    def _compute_log_validity(self) -> np.ndarray:
        """Return 0 where the parameters are valid and no condition compares an undefined value; elsewhere -inf."""
        lowered_cpd, is_defined = self.factor.lowered_cpd, np.asarray(True)
        expressions: list[tuple[Expression, int | None]] = [(item, None) for item in lowered_cpd.selectors]
        if isinstance(cpd := lowered_cpd.cpd, DeterministicCPD):
            expressions.append((cpd.expression, None))
        elif isinstance(cpd, ParametricCPD):
            expressions += [(item, k) for k, row in enumerate(cpd.rows) for item in row.parameters.values()]
        for expression, row in expressions:
            is_nan = np.isnan(evaluate_expression(expression, self.evaluate_leaf, _STRICT_OPERATIONS))
            is_defined = is_defined & ~(is_nan if row is None else is_nan & (self.row_index == row))
        return np.where(is_defined, self._compute_log_parameter_validity(), -np.inf)

    def _compute_log_parameter_validity(self) -> np.ndarray:
        if isinstance(self.factor.lowered_cpd.cpd, TabularCPD | DirichletCPD):
            return np.zeros((1, 1))
        if isinstance(cpd := self.factor.lowered_cpd.cpd, ExpressionCPD):
            return np.log(self.evaluate_probabilities(cpd)[1].astype(float))
        return self._merge_rows(
            lambda distribution: np.log(distribution.is_valid & np.isfinite(distribution.loc), dtype=float)
        )

    def _compute_log_evidence_mass(self) -> np.ndarray:
        factor = self.factor
        if (bounds := factor.bounds) is not None:
            return self._merge_rows(lambda distribution: distribution.compute_log_mass(*bounds))
        assert factor.weights is not None
        values, weights = factor.weights
        if isinstance(cpd := factor.lowered_cpd.cpd, DeterministicCPD):
            value = np.atleast_2d(self.evaluate_expression(cpd.expression))
            positions = np.minimum(np.searchsorted(values, value), len(values) - 1)
            return np.log(weights[positions, np.arange(len(factor.element_indices))] * (values[positions] == value))
        log_mass = np.asarray(-np.inf)
        for value, weight in zip(values, weights, strict=True):
            log_mass = np.logaddexp(log_mass, self.compute_log_density(np.asarray(value)) + np.log(weight))
        return log_mass


def sum_over_elements(log_values: np.ndarray, factor: Factor) -> np.ndarray:
    """Sum `log_values` (..., element) over the elements of `factor`. A last axis of length 1 is broadcast."""
    return log_values.sum(axis=-1) * (len(factor.element_indices) if log_values.shape[-1] == 1 else 1)


def convert_sticks_to_table(sticks: np.ndarray, state_count: int) -> np.ndarray:
    """Convert stick-breaking fractions (batch, rows * (state_count - 1)) to probabilities (batch, cell)."""
    fractions = sticks.reshape(len(sticks), -1, state_count - 1)
    ones = np.ones((*fractions.shape[:2], 1))
    remainders = np.concatenate([ones, np.cumprod(1 - fractions, axis=-1)], axis=-1)
    return (remainders * np.concatenate([fractions, ones], axis=-1)).reshape(len(sticks), -1)


def sum_by_index(values: np.ndarray, indices: np.ndarray, size: int) -> np.ndarray:
    """Scatter-add `values` (..., element) at `indices` (..., element) into (..., size). Index -1 is skipped."""
    values, indices = np.broadcast_arrays(values, indices)
    outer_shape = values.shape[:-1]
    outer_size = int(np.prod(outer_shape))
    flat_indices = indices.reshape(outer_size, -1) + 1 + (size + 1) * np.arange(outer_size)[:, None]
    sums = np.bincount(flat_indices.ravel(), values.ravel(), outer_size * (size + 1))
    return sums.reshape(*outer_shape, size + 1)[..., 1:]
