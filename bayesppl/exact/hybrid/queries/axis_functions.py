"""Elements that are functions of the quadrature axes: an axis, a table cell or a deterministic variable."""

from functools import partial

import numpy as np

from bayesppl.exact.hybrid.engine.batch import find_prediction, get_input_element
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.model.evaluator import FactorEvaluator, convert_sticks_to_table
from bayesppl.exact.hybrid.model.nodes import ElementKey, Factor, find_indices, slice_factor
from bayesppl.exact.hybrid.model.patterns import find_breakpoint_expressions, is_piecewise_monotone
from bayesppl.exact.hybrid.planner.plan import EliminationPlan
from bayesppl.exact.hybrid.queries.pushforward import AxisFunction
from bayesppl.spec.ir.expressions import Expression
from bayesppl.spec.ir.variables import DeterministicCPD


def list_latent_inputs(plan: EliminationPlan, factor: Factor, element_index: int) -> list[ElementKey]:
    """Return the unobserved inputs of one element of `factor`."""
    position = int(find_indices(factor.element_indices, np.array([element_index]))[0])
    inputs = (get_input_element(factor, reference, position) for reference in factor.input_indices)
    return [(name, index) for name, index in inputs if plan.model.nodes[name].unknown_mask[index]]


def list_pushforward_inputs(plan: EliminationPlan, name: str, element_index: int) -> list[ElementKey]:
    """Return the latent inputs of a deterministic element whose only continuous inputs are one or more axes.

    The list is empty for any other element, including one that an eliminated continuous input makes smooth.
    """
    factor = find_prediction(plan, name, element_index)
    if factor is None or not isinstance(factor.lowered_cpd.cpd, DeterministicCPD):
        return []
    if plan.get_eliminated_inputs(factor, is_integer=False):
        return []
    inputs = list_latent_inputs(plan, factor, element_index)
    return inputs if any(element in plan.axes for element in inputs) else []


def build_axis_function(density: CollapsedDensity, name: str, element_index: int) -> AxisFunction | None:
    """Return the element as a function of the axes of `density`, or None if the axes do not determine it."""
    plan, axes = density.plan, density.plan.axes
    if (table_shape := plan.model.nodes[name].table_shape) and name in plan.conditioned:
        row, state = divmod(element_index, table_shape[1])
        stick_count = table_shape[1] - 1
        stick_axes = [axes.index((name, row * stick_count + stick)) for stick in range(min(state + 1, stick_count))]
        return AxisFunction(stick_axes, partial(_evaluate_table_cell, density, name, element_index))
    if (name, element_index) in axes:
        axis = axes.index((name, element_index))
        return AxisFunction([axis], partial(np.take, indices=axis, axis=1))
    if axes and density.is_recursive(name, element_index):
        function = partial(_evaluate_element, density, name, element_index)
        return AxisFunction(range(len(axes)), function, is_piecewise_monotone=False)
    inputs = list_pushforward_inputs(plan, name, element_index)
    if not inputs or not set(inputs) <= set(axes):
        return None
    factor = find_prediction(plan, name, element_index)
    assert factor is not None and isinstance(factor.lowered_cpd.cpd, DeterministicCPD)
    expression = factor.lowered_cpd.cpd.expression
    factor = slice_factor(plan.model, factor, find_indices(factor.element_indices, np.array([element_index])))
    conditioned_inputs = [reference for reference in factor.input_indices if reference.name in plan.conditioned]
    return AxisFunction(
        sorted(map(axes.index, inputs)),
        partial(_evaluate_at_points, density, factor, expression),
        [partial(_evaluate_at_points, density, factor, item) for item in find_breakpoint_expressions(expression)],
        is_piecewise_monotone(expression, conditioned_inputs),
    )


def _evaluate_element(density: CollapsedDensity, name: str, element_index: int, points: np.ndarray) -> np.ndarray:
    values = density.evaluate_from_axes(points, name, np.array([element_index]))
    assert values is not None
    return values[:, 0]


def _evaluate_at_points(
    density: CollapsedDensity, factor: Factor, expression: Expression, points: np.ndarray
) -> np.ndarray:
    values = FactorEvaluator(factor, density.build_assignment(points)).evaluate_expression(expression)
    return np.broadcast_to(values, (len(points), 1))[:, 0]


def _evaluate_table_cell(density: CollapsedDensity, name: str, cell: int, points: np.ndarray) -> np.ndarray:
    sticks = density.build_assignment(points).get_values(name, density.plan.conditioned[name])
    return convert_sticks_to_table(sticks, density.plan.model.nodes[name].table_shape[1])[:, cell]
