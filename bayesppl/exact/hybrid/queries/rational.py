"""Posterior probabilities as Fractions, for models whose sums are finite and whose integrals are rational."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import product

import numpy as np

from bayesppl.errors import NoExactAnswerError
from bayesppl.exact.contraction.factor_graph import FactorGraph
from bayesppl.exact.hybrid.distributions.rational_math import build_fraction_error
from bayesppl.exact.hybrid.engine.batch import get_input_element
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.engine.decomposition import InferenceContext, QueryDecomposition, group_element_indices
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import ElementKey, Factor, LoweredModel
from bayesppl.exact.hybrid.planner.plan import EliminationPlan
from bayesppl.exact.hybrid.queries.rational_evaluator import RationalFactorEvaluator
from bayesppl.exact.hybrid.rules.base import EliminationRule

MAX_RATIONAL_TERMS = 300_000


def _is_discrete(step: EliminationRule) -> bool:
    return all(step.problem.model.nodes[name].is_integer for name in step.problem.element_indices)


def _check_rational_support(plan: EliminationPlan) -> None:
    """Raise BayespplError unless `plan`, which has no axes, can be evaluated in rational arithmetic."""
    for name in plan.latent:
        step = plan.step_by_variable.get(name)
        if step is not None and not _is_discrete(step) and not step.supports_fractions(name):
            raise build_fraction_error(f"{get_spec_name(name)} is continuous and its integral is not rational")
        support = plan.model.truncated_supports.get(name)
        if support is not None and support.stop <= IntervalAnalysis(plan.model).bound_variable(name).high:
            raise build_fraction_error(f"{get_spec_name(name)} has infinitely many values")
    if plan.combination_count * (plan.memory_cost + 20) > MAX_RATIONAL_TERMS:
        raise build_fraction_error(f"the sum has more than {MAX_RATIONAL_TERMS:,} terms")


class _RationalSum:
    """A collapsed density summed in rational arithmetic.

    Continuous elements are integrated by their steps. Eliminated discrete elements are summed on one factor graph,
    whichever rule the plan assigns to them.

    Attributes:
        normalizer: The probability of the density's evidence.
        combination_weights: The unnormalized joint table of the enumerated elements.
        state_weights: The unnormalized marginal of each eliminated discrete element.
    """

    def __init__(self, density: CollapsedDensity) -> None:
        self._density, plan = density, density.plan
        _check_rational_support(plan)
        discrete_steps = [step for step in plan.steps if _is_discrete(step)]
        self._continuous_steps = [step for step in plan.steps if step not in discrete_steps]
        self.state_weights = {
            (name, index): np.zeros(len(plan.model.get_domain(name)), dtype=object)
            for step in discrete_steps
            for name, indices in step.problem.element_indices.items()
            for index in indices.tolist()
        }
        constants = [*plan.plain_factors, *(f for step in self._continuous_steps for f in step.likelihood_factors)]
        # For each element of each factor: the factor, the element's position, and the summed elements in its scope.
        self._terms: list[tuple[Factor, int, list[ElementKey]]] = [
            (factor, position, []) for factor in constants for position in range(len(factor.element_indices))
        ]
        for step in discrete_steps:
            for factor, references in step.problem.density_factors.items():
                for position in range(len(factor.element_indices)):
                    inputs = (get_input_element(factor, reference, position) for reference in references)
                    self._terms.append((factor, position, [key for key in inputs if key in self.state_weights]))
        self._graph = self._build_graph()
        combinations = product(*(plan.model.get_domain(name) for name, _ in plan.enumerated))
        weights = [
            self._accumulate_combination(combination, dict(zip(plan.enumerated, values, strict=True)))
            for combination, values in enumerate(combinations)
        ]
        self.combination_weights = np.array(weights, dtype=object).reshape(density.enumerated_shape)
        self.normalizer = sum(weights, Fraction(0))

    def _build_graph(self) -> FactorGraph | None:
        """Return the graph of one unit factor per summed element, followed by the terms with a nonempty scope."""
        variable_indices = {element: index for index, element in enumerate(self.state_weights)}
        scopes = [[variable_indices[element] for element in scope] for _, _, scope in self._terms if scope]
        unit_scopes = [[index] for index in variable_indices.values()]
        return FactorGraph([*unit_scopes, *scopes], list(map(len, self.state_weights.values()))) if scopes else None

    def _accumulate_combination(self, combination: int, enumerated_values: Mapping[ElementKey, int]) -> Fraction:
        """Return the weight of one combination, and add its contribution to `state_weights`."""
        model = self._density.plan.model

        def evaluate_parameters(factor: Factor, position: int) -> tuple[str, Mapping[str, Fraction]]:
            return RationalFactorEvaluator(model, factor, position, enumerated_values).evaluate_parameters()

        assignment, weight = self._density.build_assignment(np.zeros((1, 0)), np.array([combination])), Fraction(1)
        for step in self._continuous_steps:
            weight *= step.compute_rational_normalizer(assignment, evaluate_parameters)
        tables = [np.full(len(weights), Fraction(1)) for weights in self.state_weights.values()]
        for factor, position, scope in self._terms:
            domains = [model.get_domain(name) for name, _ in scope]
            inputs = ({**enumerated_values, **dict(zip(scope, values, strict=True))} for values in product(*domains))
            cells = [RationalFactorEvaluator(model, factor, position, values).evaluate_factor() for values in inputs]
            if scope:
                tables.append(np.array(cells, dtype=object).reshape(list(map(len, domains))))
            else:
                weight *= cells[0]
        if self._graph is not None:
            total, marginals = self._graph.compute_rational_marginals(tables, range(len(self.state_weights)))
            weight *= total
            for state_weights, marginal in zip(self.state_weights.values(), marginals, strict=True):
                state_weights += weight * marginal
        return weight


class RationalInference:
    """Queries on `model` in rational arithmetic. Each raises BayespplError if its result is not rational.

    Attributes:
        normalizer: The probability of the evidence.
    """

    def __init__(self, model: LoweredModel) -> None:
        model = replace(model, is_rational=True)
        self._model, self._context = model, InferenceContext(model, IntervalAnalysis(model), max_axis_count=0)
        normalizers = (_RationalSum(density).normalizer for density in self._plan_densities(()))
        self.normalizer = Fraction(math.prod(normalizers))

    def _plan_densities(self, enumerated: Sequence[ElementKey]) -> list[CollapsedDensity]:
        decomposition = QueryDecomposition(self._context, {}, group_element_indices(enumerated))
        try:
            return decomposition.get_densities()
        except NoExactAnswerError:
            raise build_fraction_error("the model needs quadrature") from None

    def compute_state_probabilities(self, name: str, element_indices: np.ndarray) -> np.ndarray:
        """Return the probabilities of a discrete variable, as an object array with axes (element, state)."""
        latent_indices = element_indices[self._model.nodes[name].unknown_mask[element_indices]]
        decomposition = QueryDecomposition(self._context, {}, retained={name: latent_indices})
        try:
            densities = [density for density in decomposition.get_densities() if name in density.plan.eliminated]
        except NoExactAnswerError:
            densities = []
        marginals = {
            element: weights / rational_sum.normalizer
            for rational_sum in map(_RationalSum, densities)
            for element, weights in rational_sum.state_weights.items()
        }
        elements = [(name, index) for index in element_indices.tolist()]
        rows = [marginals[element] if element in marginals else self.compute_joint([element]) for element in elements]
        return np.array(rows, dtype=object)

    def compute_joint(self, elements: Sequence[ElementKey]) -> np.ndarray:
        """Return the joint table of discrete `elements`, as an object array with one axis per element."""
        nodes = self._model.nodes
        latent = [(name, index) for name, index in elements if nodes[name].unknown_mask[index]]
        table = np.array(Fraction(1))
        table_axes: list[ElementKey] = []
        for density in self._plan_densities(latent):
            if members := [element for element in density.plan.enumerated if element in latent]:
                rational_sum = _RationalSum(density)
                summed_axes = tuple(axis for axis, key in enumerate(density.plan.enumerated) if key not in latent)
                marginal = rational_sum.combination_weights.sum(axis=summed_axes) / rational_sum.normalizer
                table = np.multiply.outer(table, marginal)
                table_axes += members
        for name, index in set(elements) - set(latent):
            observed_value = nodes[name].known_values[index]
            indicator = [Fraction(bool(value == observed_value)) for value in self._model.get_domain(name)]
            table = np.multiply.outer(table, np.array(indicator))
            table_axes.append((name, index))
        return table.transpose(list(map(table_axes.index, elements)))
