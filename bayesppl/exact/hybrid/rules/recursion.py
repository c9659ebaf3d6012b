"""Continuous quantities that are derived from their previous row: GARCH, ARMA, exponential smoothing, growth curves.

Given its other inputs, such a quantity has one value, which a scan over the rows computes for a whole batch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from bayesppl.exact.hybrid.distributions.base import Component, PointMass
from bayesppl.exact.hybrid.model.evaluator import ARRAY_OPERATIONS, Assignment, FactorEvaluator, sum_over_elements
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind, LoweredModel, Node, convert_to_slice
from bayesppl.exact.hybrid.model.patterns import depends_on
from bayesppl.exact.hybrid.rules.base import Cost, ElementSelection, EliminationResult, EliminationRule, FactorInputs
from bayesppl.spec.ir.expressions import Expression, NumericValue, Operation
from bayesppl.spec.ir.variables import DeterministicCPD
from bayesppl.utils.progress import check_deadline

# Maps a position among a factor's elements to values that broadcast to (batch,).
type _RowFunction = Callable[[int], np.ndarray]


def _is_definition(factor: Factor) -> bool:
    return factor.kind is FactorKind.DENSITY and RecursionRule.match_variable(factor.node)


class RecursionRule(EliminationRule):
    """Substitutes the values of recursively defined quantities into the factors that read them."""

    priority = 40

    @classmethod
    def match_variable(cls, node: Node) -> bool:
        is_derived = all(isinstance(lowered_cpd.cpd, DeterministicCPD) for lowered_cpd in node.cpds)
        return is_derived and node.is_latent and not node.is_integer

    @classmethod
    def match_factors(cls, model: LoweredModel, intervals: IntervalAnalysis, factors: FactorInputs) -> list[Factor]:
        return [
            factor
            for factor, inputs in factors.items()
            if not _is_definition(factor)
            or all((factor.input_indices[reference] <= factor.element_indices).all() for reference in inputs)
        ]

    @classmethod
    def describe_method(cls, node: Node) -> str:
        return "recursion for"

    def estimate_cost(self) -> Cost:
        cell_count = sum(len(factor.element_indices) for factor in self.problem.density_factors)
        return Cost(cell_count, cell_count)

    @cached_property
    def _definitions(self) -> list[Factor]:
        """The factors that define the variables, in topological order."""
        order = {name: index for index, name in enumerate(self.problem.model.nodes)}
        return sorted(filter(_is_definition, self.problem.factors), key=lambda factor: order[factor.node.name])

    @cached_property
    def _schedule(self) -> list[tuple[int, int, int]]:
        """The steps of the scan: a row, an index into `_definitions`, and the row's position in that factor."""
        return sorted(
            (row, index, position)
            for index, factor in enumerate(self._definitions)
            for position, row in enumerate(factor.element_indices.tolist())
        )

    def compute_values(self, assignment: Assignment) -> dict[str, np.ndarray]:
        """Return the values of `problem.element_indices` by variable, with axes (batch, element)."""
        element_indices = self.problem.element_indices
        rows = {name: np.empty((indices[-1] + 1, assignment.batch_size)) for name, indices in element_indices.items()}
        steps = []
        for factor in self._definitions:
            assert isinstance(cpd := factor.lowered_cpd.cpd, DeterministicCPD)
            function = self._compile_expression(FactorEvaluator(factor, assignment), cpd.expression, rows)
            steps.append((rows[factor.node.name], function))
        check_deadline()
        for row, index, position in self._schedule:
            output, function = steps[index]
            output[row] = function(position)
        return {name: rows[name][convert_to_slice(indices)].T for name, indices in element_indices.items()}

    def _compile_expression(
        self, evaluator: FactorEvaluator, expression: Expression, rows: Mapping[str, np.ndarray]
    ) -> _RowFunction:
        """Return `expression` by row. Subexpressions that read no recursive value are evaluated now, for all rows."""
        factor = evaluator.factor
        if not depends_on(expression, self.problem.factors[factor]):
            values = np.ascontiguousarray(np.atleast_2d(evaluator.evaluate_expression(expression)).T)
            return np.broadcast_to(values, (len(factor.element_indices), values.shape[1])).__getitem__
        if isinstance(expression, NumericValue):
            source = rows[expression.reference.name]
            indices = np.broadcast_to(factor.input_indices[expression.reference], len(factor.element_indices))
            return lambda position: source[indices[position]]
        assert isinstance(expression, Operation)
        operation = ARRAY_OPERATIONS[expression.name]
        operands = [self._compile_expression(evaluator, operand, rows) for operand in expression.operands]
        return lambda position: operation(*[operand(position) for operand in operands])

    def eliminate_variables(self, assignment: Assignment, compute_marginals: bool) -> RecursionResult:
        for name, values in self.compute_values(assignment).items():
            assignment = assignment.assign_values(name, self.problem.element_indices[name], values)
        return RecursionResult(assignment, [item for item in self.problem.density_factors if not _is_definition(item)])

    def draw_variables(
        self, assignment: Assignment, members: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        return {name: values[members] for name, values in self.compute_values(assignment).items()}


class RecursionResult(EliminationResult):
    """The product of the `readers` of the recursive values, which `assignment` includes."""

    def __init__(self, assignment: Assignment, readers: Sequence[Factor]) -> None:
        self.assignment, self._readers = assignment, readers

    @cached_property
    def log_normalizer(self) -> np.ndarray:  # type: ignore[override]
        log_normalizer = np.zeros(self.assignment.batch_size)
        for factor in self._readers:
            log_normalizer += sum_over_elements(FactorEvaluator(factor, self.assignment).compute_log_factor(), factor)
        return log_normalizer

    def get_marginal(self, name: str, element_indices: np.ndarray) -> Component:
        return 1.0, PointMass(loc=self.assignment.get_values(name, element_indices))

    def compute_predictive(self, factor: Factor) -> Iterator[Component]:
        return FactorEvaluator(factor, self.assignment).iterate_distributions()

    def sum_covariances(self, selections: Sequence[ElementSelection], weights: np.ndarray) -> np.ndarray:
        return np.zeros_like(super().sum_covariances(selections, weights))
