"""Upper bounds on factors over intervals of their latent inputs."""

from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from bayesppl.exact.hybrid.distributions.base import BatchDistribution, Numeric
from bayesppl.exact.hybrid.distributions.families import build_distribution
from bayesppl.exact.hybrid.distributions.maximization import maximize_unimodal
from bayesppl.exact.hybrid.model.interval_arithmetic import INTERVAL_OPERATIONS, Enclosure, build_hull
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind, LoweredModel
from bayesppl.spec.ir.expressions import Constant, Expression, Leaf, StateLookup, evaluate_expression
from bayesppl.spec.ir.families import FAMILIES, LOG_DENSITY
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, ExpressionCPD, ParametricCPD, TabularCPD

# Maps the name of a variable to bounds on its latent elements.
type BoundLookup = Callable[[str], tuple[Numeric, Numeric]]


class FactorBounder:
    """Bounds one factor, with each latent input anywhere within `get_bounds`. Results have axes (element,)."""

    def __init__(self, model: LoweredModel, factor: Factor, get_bounds: BoundLookup) -> None:
        self._model, self._factor, self._get_bounds = model, factor, get_bounds
        self._shape = factor.element_indices.shape

    def _bound_leaf(self, leaf: Leaf) -> Enclosure:
        if isinstance(leaf, Constant):
            return build_hull(float(leaf.value))
        if leaf.reference.kind == "column":
            return build_hull(self._factor.columns[leaf.reference.name])
        values = self._model.nodes[leaf.reference.name].known_values[self._factor.input_indices[leaf.reference]]
        is_latent = np.isnan(values)
        bounds: tuple[Numeric, Numeric]
        if isinstance(leaf, StateLookup):
            numbers = np.array(leaf.numbers, dtype=float)
            values, bounds = numbers[np.nan_to_num(values).astype(np.intp)], (numbers.min(), numbers.max())
        else:
            bounds = self._get_bounds(leaf.reference.name)
        return Enclosure(*(np.where(is_latent, bound, values) for bound in bounds))

    def bound_expression(self, expression: Expression) -> Enclosure:
        """Return an enclosure of an expression over the factor's inputs."""
        return evaluate_expression(expression, self._bound_leaf, INTERVAL_OPERATIONS)

    def _maximize_over_rows(self, bound_row: Callable[[int], np.ndarray]) -> np.ndarray:
        """Return the largest `bound_row` among the rows that the selectors can select."""
        lowered_cpd, maximum = self._factor.lowered_cpd, np.full(self._shape, -np.inf)
        selectors = list(map(self.bound_expression, lowered_cpd.selectors))
        for row, states in enumerate(np.ndindex(lowered_cpd.selector_sizes)):
            masks = ((low <= state) & (state <= high) for (low, high), state in zip(selectors, states, strict=True))
            if np.any(is_possible := reduce(np.logical_and, masks, np.True_)):
                maximum = np.fmax(maximum, np.where(is_possible, bound_row(row), -np.inf))
        return maximum

    def _maximize_over_parameters(
        self, row: Distribution, evaluate: Callable[[BatchDistribution], np.ndarray], is_probability: bool
    ) -> np.ndarray:
        """Maximize `evaluate` by coordinate ascent. A probability with several free parameters is bounded by 1."""
        if row.family == LOG_DENSITY.name:
            return np.broadcast_to(self.bound_expression(row.parameters["logp"]).high, self._shape)
        declared, boxes, point = FAMILIES[row.family].parameters, {}, {}
        for key, expression in row.parameters.items():
            constraint = declared[key].constraint
            low, high = np.clip(
                np.broadcast_arrays(*self.bound_expression(expression)), constraint.lower, constraint.upper
            )
            point[key] = np.clip(float(declared[key].example), low, high)
            if np.any(low < high):
                boxes[key] = low, high
        if is_probability and len(boxes) > 1:
            return np.zeros(self._shape)

        def evaluate_at(parameters: Mapping[str, np.ndarray]) -> np.ndarray:
            return evaluate(build_distribution(row.family, {**point, **parameters}))

        maximum = evaluate_at({})
        for key in [*boxes] * min(len(boxes), 2):
            point[key], maximum = maximize_unimodal(lambda x, key=key: evaluate_at({key: x}), *boxes[key])  # type: ignore[misc]
        return maximum

    def bound_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Bound the log probability that the factor's variable lies in [low, high]."""
        cpd = self._factor.lowered_cpd.cpd
        if isinstance(cpd, DeterministicCPD):
            bounds = self.bound_expression(cpd.expression)
            return np.log((bounds.low <= high) & (low <= bounds.high), dtype=float) + np.zeros(self._shape)
        if not isinstance(cpd, ParametricCPD) or self._factor.lowered_cpd.zero_scale is not None:
            return np.zeros(self._shape)
        return self._maximize_over_rows(
            lambda row: self._maximize_over_parameters(
                cpd.rows[row], lambda item: item.compute_log_mass(low, high), True
            )
        )

    def bound_log_likelihood(self) -> np.ndarray:
        """Bound the log factor. The density of a latent element integrates to at most 1, and has the bound 0."""
        factor, cpd = self._factor, self._factor.lowered_cpd.cpd
        if factor.kind is FactorKind.MASS and factor.bounds is not None:
            return self.bound_log_mass(*factor.bounds)
        if factor.kind is FactorKind.MASS and factor.weights is not None:
            return np.log(factor.weights[1].max(axis=0))
        if factor.kind is FactorKind.VALIDITY and isinstance(cpd, ParametricCPD):
            return self._maximize_over_rows(lambda row: self._bound_log_validity(cpd.rows[row]))
        values = factor.node.known_values[factor.element_indices]
        if factor.kind is not FactorKind.DENSITY or factor.node.is_latent:
            return np.zeros(self._shape)
        states = np.nan_to_num(values).astype(np.intp) if factor.node.is_categorical else 0
        if isinstance(cpd, DeterministicCPD):
            log_bounds = self.bound_log_mass(values, values)
        elif isinstance(cpd, ParametricCPD):
            log_bounds = self._maximize_over_rows(
                lambda row: self._maximize_over_parameters(
                    cpd.rows[row], lambda item: item.compute_log_density(values), factor.node.is_integer
                )
            )
        elif isinstance(cpd, TabularCPD):
            log_table = np.log(cpd.values).reshape(-1, cpd.values.shape[-1])
            log_bounds = self._maximize_over_rows(lambda row: log_table[row, states])
        elif isinstance(cpd, ExpressionCPD):
            log_bounds = self._maximize_over_rows(lambda row: self._bound_log_cells(cpd.rows[row], states))
        else:
            log_bounds = np.zeros(self._shape)
        return np.where(np.isnan(values), 0.0, log_bounds * (1 if factor.counts is None else factor.counts))

    def _bound_log_validity(self, row: Distribution) -> np.ndarray:
        is_possible = np.ones(self._shape, dtype=bool)
        for _, expression, constraint in FAMILIES[row.family].iter_conditions(row.parameters):
            low, high = self.bound_expression(expression)
            is_possible &= (low <= constraint.upper) & (high >= constraint.lower)
        return np.log(is_possible, dtype=float)

    def _bound_log_cells(self, cells: tuple[Expression, ...], states: np.ndarray | int) -> np.ndarray:
        table = np.array([np.broadcast_to(self.bound_expression(cell).high, self._shape) for cell in cells])
        return np.log(table[states, np.arange(table.shape[1])].clip(0, 1))
