"""One execution of an elimination plan, for a batch of values of its conditioned elements."""

from collections.abc import Callable

import numpy as np

from bayesppl.exact.hybrid.distributions.base import Component, Numeric, PointMass
from bayesppl.exact.hybrid.distributions.truncated import truncate_distribution
from bayesppl.exact.hybrid.model.evaluator import (
    Assignment,
    FactorEvaluator,
    convert_sticks_to_table,
    sum_by_index,
    sum_over_elements,
)
from bayesppl.exact.hybrid.model.nodes import EMPTY_INDEX, ElementKey, Factor, FactorKind, find_indices
from bayesppl.exact.hybrid.planner.plan import EliminationPlan
from bayesppl.spec.ir.expressions import Reference
from bayesppl.utils.progress import check_deadline


def find_prediction(plan: EliminationPlan, name: str, element_index: int) -> Factor | None:
    """Return the prediction factor of `plan` that contains the element, or None if it is not predicted."""
    factors = (factor for factor in plan.factors if factor.kind is FactorKind.PREDICTION and factor.node.name == name)
    indices = np.array([element_index])
    return next((factor for factor in factors if find_indices(factor.element_indices, indices)[0] >= 0), None)


def get_input_element(factor: Factor, reference: Reference, position: int) -> ElementKey:
    """Return the element that `reference` denotes for the element at `position` in `factor`."""
    indices = factor.input_indices[reference]
    return reference.name, int(indices[min(position, len(indices) - 1)])


def broadcast_component(component: Component, batch_size: int, element_count: int) -> Component:
    """Broadcast the weight and all parameters to the axes (component, batch, element)."""
    weight, distribution = component
    shapes = (1, batch_size, element_count), np.shape(weight), *map(np.shape, distribution.parameters)
    shape = np.broadcast_shapes(*shapes)
    return np.broadcast_to(weight, shape), distribution.map_parameters(lambda array: np.broadcast_to(array, shape))


class EliminatedBatch:
    """The results of all steps of a plan.

    Args:
        plan: The plan to execute.
        assignment: A batch of values for the plan's conditioned elements.
        compute_marginals: If False, only `log_density` and `error` are available.

    Attributes:
        results: The result of each step.
        derived_marginals: For variables that the plan does not contain, a function of this batch and one element.
        log_density: The log density of the conditioned values and the evidence, with axes (batch,).
        error: The steps' estimated absolute error of `log_density`, a scalar or with axes (batch,).
    """

    def __init__(self, plan: EliminationPlan, assignment: Assignment, compute_marginals: bool) -> None:
        self._plan, self.assignment = plan, assignment
        check_deadline(assignment.batch_size)
        self.results = {step: step.eliminate_variables(assignment, compute_marginals) for step in plan.steps}
        self.derived_marginals: dict[str, Callable[[EliminatedBatch, int], list[Component]]] = {}
        log_density = np.zeros(assignment.batch_size)
        for factor in plan.plain_factors:
            log_density += sum_over_elements(FactorEvaluator(factor, assignment).compute_log_factor(), factor)
        for result in self.results.values():
            log_density += result.log_normalizer
        self.log_density = np.fmax(log_density, -np.inf)
        self.error: Numeric = sum((result.error for result in self.results.values()), 0.0)

    def compute_components(self, name: str, element_indices: np.ndarray) -> list[Component]:
        """Return the conditional posterior of peer elements. It broadcasts to (component, batch, element)."""
        plan = self._plan
        if name in self.derived_marginals:
            return self.derived_marginals[name](self, int(element_indices[0]))
        if table_shape := plan.model.nodes[name].table_shape:
            if name in plan.eliminated:
                return [self._get_marginal(name, element_indices)]
            table = convert_sticks_to_table(self.assignment.get_values(name, plan.conditioned[name]), table_shape[-1])
            return [(1.0, PointMass(loc=table[..., element_indices]))]
        if factor := find_prediction(plan, name, int(element_indices[0])):
            return self._compute_predictive(factor, find_indices(factor.element_indices, element_indices))
        if self._is_eliminated(name, element_indices):
            return [self._get_marginal(name, element_indices)]
        return [(1.0, PointMass(loc=self.assignment.get_values(name, element_indices)))]

    def compute_state_probabilities(self, name: str, element_indices: np.ndarray) -> np.ndarray:
        """Return the conditional probabilities of discrete peer elements, with axes (state, batch, element)."""
        if self._is_eliminated(name, element_indices):
            return np.asarray(self._get_marginal(name, element_indices)[0])
        domain = self._plan.model.get_domain(name)
        probabilities = np.zeros((len(domain), self.assignment.batch_size, len(element_indices)))
        for component in self.compute_components(name, element_indices):
            weight, point_mass = broadcast_component(component, *probabilities.shape[1:])
            states = np.moveaxis(point_mass.loc, 0, -1) - domain.start
            indices = np.where((states >= 0) & (states < len(domain)) & (states % 1 == 0), states, -1).astype(np.intp)
            probabilities += np.moveaxis(
                sum_by_index(np.moveaxis(np.asarray(weight), 0, -1), indices, len(domain)), -1, 0
            )
        return probabilities

    def _is_eliminated(self, name: str, element_indices: np.ndarray) -> bool:
        """Test the first element only, since peers are eliminated together."""
        return bool(find_indices(self._plan.eliminated.get(name, EMPTY_INDEX), element_indices[:1])[0] >= 0)

    def _get_marginal(self, name: str, element_indices: np.ndarray) -> Component:
        return self.results[self._plan.step_by_variable[name]].get_marginal(name, element_indices)

    def _compute_predictive(self, factor: Factor, positions: np.ndarray) -> list[Component]:
        """Return the predictive mixture of the elements at `positions` in `factor`, truncated to its bounds."""

        def select_elements(array: Numeric) -> np.ndarray:
            array = np.asarray(array)
            return array[..., positions] if array.ndim and array.shape[-1] > 1 else array

        if step := self._plan.get_factor_step(factor):
            components = self.results[step].compute_predictive(factor)
        else:
            components = FactorEvaluator(factor, self.assignment).iterate_distributions()
        if factor.bounds:
            components = [(w, truncate_distribution(base, *factor.bounds)) for w, base in components]
        return [
            (select_elements(weight * 1.0), distribution.map_parameters(select_elements))
            for weight, distribution in components
        ]
