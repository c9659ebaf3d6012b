"""Summation over counts that are read through sums, by convolution: many dice, wide counts and population models."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Literal

import numpy as np

from bayesppl.errors import build_no_exact_answer_error, format_name_list
from bayesppl.exact.hybrid.distributions.base import Component, Numeric, PointMass
from bayesppl.exact.hybrid.model.evaluator import Assignment
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import ElementKey, Factor, FactorKind, LoweredModel, Node
from bayesppl.exact.hybrid.rules.base import Cost, EliminationResult, EliminationRule, FactorInputs
from bayesppl.exact.hybrid.rules.convolution import Rounding, estimate_convolution_cost
from bayesppl.exact.hybrid.rules.count_graph import CountGraph, ScalarFactor, has_sum_of_inputs
from bayesppl.exact.hybrid.rules.count_tree import BeliefPropagation, SumFactor, TableFactor, count_cycle_edges

MAX_SCALAR_FACTORS = 10_000
# The interpreter's overhead for one factor, in array cells.
_FACTOR_OVERHEAD = 200
# The number of arrays of a table's size that exist at once.
_TABLE_COPY_COUNT = 4
# A larger error of the log normalizer, from underflow or an FFT, is removed by summing in log space.
_MAX_ROUNDING_ERROR = 1e-8
_MAX_LOG_SPACE_PRODUCTS = 2 * 10**9


class ConvolutionRule(EliminationRule):
    """Sums out integer variables whose factor graph is a forest once each sum is a variable of its own."""

    priority = 5

    @classmethod
    def match_variable(cls, node: Node) -> bool:
        return node.is_integer

    @classmethod
    def select_variables(
        cls, model: LoweredModel, factors: Sequence[Factor], names: Collection[str]
    ) -> Collection[str]:
        if not model.is_rational and sum(len(factor.element_indices) for factor in factors) <= MAX_SCALAR_FACTORS:
            for factor in factors:
                inputs = {reference for reference in factor.input_indices if reference.name in names}
                if len(inputs) > 1 and any(has_sum_of_inputs(item, inputs) for item in factor.lowered_cpd.expressions):
                    return names
        return ()

    @classmethod
    def match_factors(cls, model: LoweredModel, intervals: IntervalAnalysis, factors: FactorInputs) -> list[Factor]:
        return list(factors)

    @classmethod
    def describe_method(cls, node: Node) -> str:
        return "convolution over"

    @cached_property
    def graph(self) -> CountGraph:
        return CountGraph(self.problem)

    @cached_property
    def table_members(self) -> dict[tuple[int, ...], list[ScalarFactor]]:
        """The factors of each table, by scope. A factor joins a table whose scope includes its own."""
        scalars = [scalar for group in self.graph.scalar_factors.values() for scalar in group]
        members: dict[tuple[int, ...], list[ScalarFactor]] = {}
        scopes_by_variable: dict[int, list[tuple[int, ...]]] = {}
        for scalar in sorted(scalars, key=lambda scalar: -len(scalar.scope)):
            scope = scalar.scope
            if len(scope) > 1:
                scope = next((item for item in scopes_by_variable.get(scope[0], ()) if set(scope) <= set(item)), scope)
            for variable in () if scope in members else scope:
                scopes_by_variable.setdefault(variable, []).append(scope)
            members.setdefault(scope, []).append(scalar)
        return members

    def select_conditioned_elements(self) -> Sequence[ElementKey]:
        """Return the element that breaks the most cycles for its number of states."""
        graph = self.graph
        scopes = [*self.table_members, *(constraint.scope for constraint in graph.constraints)]
        if not (degrees := count_cycle_edges(len(graph.domains), scopes)):
            return ()
        scores = {
            element: (degrees[variable] - 1) / math.log(len(graph.domains[variable]) + 1)
            for element, variable in graph.variable_ids.items()
            if variable in degrees
        }
        if not scores:
            raise build_no_exact_answer_error(f"the sums of {self._format_names()} depend on each other in a cycle")
        return [max(scores, key=scores.__getitem__)]

    def _format_names(self) -> str:
        return format_name_list(dict.fromkeys(map(get_spec_name, self.problem.element_indices)))

    @cached_property
    def _sum_shapes(self) -> list[tuple[int, ...]]:
        return [constraint.shape[:2] for constraint in self.graph.constraints if isinstance(constraint, SumFactor)]

    def estimate_cost(self) -> Cost:
        sizes = {scope: math.prod(self.graph.get_shape(scope)) for scope in self.table_members}
        message_cells = 4 * sum(map(len, self.graph.domains))
        time = sum((sizes[scope] + _FACTOR_OVERHEAD) * len(members) for scope, members in self.table_members.items())
        time += sum(estimate_convolution_cost(*shape) + _FACTOR_OVERHEAD for shape in self._sum_shapes)
        return Cost(time + message_cells, sum(sizes.values()) + _TABLE_COPY_COUNT * max(sizes.values()) + message_cells)

    def _build_table(self, scope: tuple[int, ...], assignment: Assignment) -> TableFactor:
        log_table = np.zeros((*[1] * len(scope), 1, 1))
        for scalar in self.table_members[scope]:
            if scalar.factor.kind is not FactorKind.PREDICTION:
                log_table = log_table + self.graph.build_evaluator(scalar, scope, assignment).compute_log_factor()
        return TableFactor(scope, self.graph.get_shape(scope), np.moveaxis(np.fmax(log_table[..., 0], -np.inf), -1, 0))

    def eliminate_variables(self, assignment: Assignment, compute_marginals: bool) -> ConvolutionPosterior:
        tables = [self._build_table(scope, assignment) for scope in self.table_members]
        propagate = partial(BeliefPropagation, list(map(len, self.graph.domains)), [*tables, *self.graph.constraints])
        beliefs = propagate(Rounding.DOWN)
        error = np.fmax(propagate(Rounding.UP).log_normalizer - beliefs.log_normalizer, 0.0)
        if compute_marginals:
            error = np.fmax(error, beliefs.propagate_to_leaves())
        if (error > _MAX_ROUNDING_ERROR + 1e-14 * np.abs(np.nan_to_num(beliefs.log_normalizer, neginf=0))).any():
            if sum(map(math.prod, self._sum_shapes)) > _MAX_LOG_SPACE_PRODUCTS:
                raise build_no_exact_answer_error(
                    f"the evidence is impossible or lies too far in the tail of a wide sum of {self._format_names()}"
                )
            beliefs, error = propagate(Rounding.EXACT), np.zeros(1)
            if compute_marginals:
                beliefs.propagate_to_leaves()
        log_constant = sum(table.log_table for table in tables if not table.scope) + np.zeros(assignment.batch_size)
        # An error on the scale of ordinary rounding is not reported.
        return ConvolutionPosterior(self, assignment, beliefs, log_constant, error * (error > 1e-11))

    def draw_variables(
        self, assignment: Assignment, members: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        states = self.eliminate_variables(assignment, False).beliefs.draw_states(members, rng)
        return {
            name: np.column_stack([states[self.graph.variable_ids[name, index]] for index in indices.tolist()])
            + float(self.problem.model.get_domain(name).start)
            for name, indices in self.problem.element_indices.items()
        }


class ConvolutionPosterior(EliminationResult):
    """The posterior of the variables of a ConvolutionRule, as the `beliefs` of its factor graph."""

    def __init__(
        self,
        rule: ConvolutionRule,
        assignment: Assignment,
        beliefs: BeliefPropagation,
        log_constant: np.ndarray,
        error: np.ndarray,
    ) -> None:
        self._rule, self._assignment, self.beliefs = rule, assignment, beliefs
        self.log_normalizer, self.error = beliefs.log_normalizer + log_constant, error

    def get_marginal(self, name: str, element_indices: np.ndarray) -> Component:
        variables = [self._rule.graph.variable_ids[name, index] for index in element_indices.tolist()]
        marginals = np.broadcast_arrays(*(self.beliefs.compute_marginal(variable).T for variable in variables))
        domain = self._assignment.model.get_domain(name)
        return np.stack(marginals, -1), PointMass(loc=np.arange(domain.start, domain.stop, dtype=float)[:, None, None])

    def compute_predictive(self, factor: Factor) -> Iterator[Component]:
        tables = {
            scalar: (index, scope)
            for index, (scope, members) in enumerate(self._rule.table_members.items())
            for scalar in members
        }
        mixtures = [self._predict_element(item, *tables[item]) for item in self._rule.graph.scalar_factors[factor]]
        for components in zip(*mixtures, strict=True):
            weights, (first, *others) = zip(*components, strict=True)
            yield _join_elements("constant", *weights), first.map_parameters(partial(_join_elements, "edge"), *others)

    def _predict_element(self, scalar: ScalarFactor, index: int, scope: tuple[int, ...]) -> list[Component]:
        """Return the predictive mixture of one element, with axes (joint state of `scope`, batch, 1)."""
        graph, batch_size = self._rule.graph, self._assignment.batch_size
        probabilities = np.moveaxis(self.beliefs.compute_table_marginal(index), 0, -1)[..., None] if scope else 1.0

        def flatten_states(array: Numeric) -> np.ndarray:
            return np.broadcast_to(array, (*graph.get_shape(scope), batch_size, 1)).reshape(-1, batch_size, 1)

        return [
            (flatten_states(weight * probabilities), distribution.map_parameters(flatten_states))
            for weight, distribution in graph.build_evaluator(scalar, scope, self._assignment).iterate_distributions()
        ]


def _join_elements(mode: Literal["constant", "edge"], *arrays: np.ndarray) -> np.ndarray:
    """Concatenate arrays (component, batch, 1) along the last axis, after padding the first axis to one length."""
    count = max(map(len, arrays))
    return np.concatenate([np.pad(array, ((0, count - len(array)), (0, 0), (0, 0)), mode) for array in arrays], axis=-1)
