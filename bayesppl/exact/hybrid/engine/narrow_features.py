"""Guards against narrow features of a density that neither a mode search nor random points would find.

A model writes such a feature with a comparison, an absolute value, a power or a quotient, so it lies at or between
the roots of their operands.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.engine.coordinates import CoordinateMap
from bayesppl.exact.hybrid.model.evaluator import FactorEvaluator
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import Factor, slice_factor
from bayesppl.exact.hybrid.model.patterns import find_breakpoint_expressions
from bayesppl.spec.ir.expressions import Expression, Operation, iter_references
from bayesppl.spec.ir.variables import DeterministicCPD, iter_expressions

_MAX_SAMPLED_ELEMENTS = 32
_SCAN_POINT_COUNT = 64
_BISECTION_COUNT = 60
_COMBINED_START_COUNT = 64


def _iterate_expressions(density: CollapsedDensity) -> Iterator[tuple[Factor, Expression]]:
    for factor in density.deduplicated.plan.factors:
        for expression in (*factor.lowered_cpd.selectors, *iter_expressions(factor.lowered_cpd.cpd)):
            yield factor, expression


def _is_function_of_axes(density: CollapsedDensity, expression: Expression) -> bool:
    plan = density.plan
    latent = {ref.name for ref in iter_references(expression) if ref.kind != "column" and ref.name in plan.latent}
    return bool(latent) and not any(name in plan.eliminated or plan.model.nodes[name].is_integer for name in latent)


def find_breakpoint_starts(density: CollapsedDensity, coordinate_map: CoordinateMap, center: np.ndarray) -> np.ndarray:
    """Return coordinates (start, axis) at and between the breakpoints on the axis-parallel lines through `center`.

    Further starts combine the breakpoints of several axes.
    """

    def evaluate_breakpoint(factor: Factor, expression: Expression, coordinates: np.ndarray) -> np.ndarray:
        assignment = density.build_assignment(coordinate_map.constrain_points(coordinates)[0])
        values = FactorEvaluator(factor, assignment).evaluate_expression(expression)
        return np.broadcast_to(values, (len(coordinates), np.shape(values)[-1])) > 0

    rng = np.random.default_rng(0)
    lines = np.tile(center, (len(center), _SCAN_POINT_COUNT + 1, 1))
    for index, axis in enumerate(coordinate_map.start_axes):
        lines[index, :, index] = np.sort([*axis.draw_start_coordinates(rng, _SCAN_POINT_COUNT), center[index]])
    roots: list[list[float]] = [[] for _ in center]
    for factor, expression in _iterate_expressions(density):
        for candidate in filter(partial(_is_function_of_axes, density), find_breakpoint_expressions(expression)):
            count = len(factor.element_indices)
            sample = slice_factor(density.plan.model, factor, np.arange(0, count, 1 + count // _MAX_SAMPLED_ELEMENTS))
            is_positive = partial(evaluate_breakpoint, sample, candidate)
            signs = is_positive(lines.reshape(-1, len(center))).reshape(*lines.shape[:2], -1)
            axes, positions, elements = np.nonzero(signs[:, 1:] != signs[:, :-1])
            low, high = lines[axes, positions], lines[axes, positions + 1]
            for _ in range(_BISECTION_COUNT if len(axes) else 0):
                middle = (low + high) / 2
                is_below = is_positive(middle)[np.arange(len(axes)), elements] == signs[axes, positions, elements]
                low, high = np.where(is_below[:, None], middle, low), np.where(is_below[:, None], high, middle)
            for axis_index, point in zip(axes, low, strict=True):
                roots[axis_index].append(point[axis_index])
    starts, combined = [np.zeros((0, len(center)))], np.tile(center, (_COMBINED_START_COUNT, 1))
    for index, distinct in enumerate(map(np.unique, roots)):
        if len(distinct):
            coordinates = np.append(distinct, (distinct[1:] + distinct[:-1]) / 2)
            starts.append(np.where(np.arange(len(center)) == index, coordinates[:, None], center))
            combined[:, index] = rng.choice(coordinates, _COMBINED_START_COUNT)
    return np.unique(np.vstack([*starts, combined]), axis=0) if len(starts) > 1 else starts[0]


def _iterate_conditions(expression: Expression) -> Iterator[Expression]:
    if isinstance(expression, Operation):
        yield from expression.operands[: expression.operator.condition_count]
        if expression.operator.is_boolean:
            yield expression
        else:
            for operand in expression.operands[expression.operator.condition_count :]:
                yield from _iterate_conditions(operand)


def find_unvisited_branch(density: CollapsedDensity, points: np.ndarray) -> str | None:
    """Return a variable with a condition on several axes that has one outcome at all `points`, or None.

    `find_breakpoint_starts` covers a condition on a single axis. An observed condition has zero density on its other
    branch, so it hides nothing.
    """
    assignment = density.build_assignment(points)
    for factor, expression in _iterate_expressions(density):
        if isinstance(factor.lowered_cpd.cpd, DeterministicCPD):
            continue
        for condition in _iterate_conditions(expression):
            references = set(iter_references(condition))
            if (
                _is_function_of_axes(density, condition)
                and sum(reference.name in density.plan.conditioned for reference in references) > 1
            ):
                count = len(factor.element_indices)
                positions = np.arange(0, count, 1 + count // _MAX_SAMPLED_ELEMENTS)
                evaluator = FactorEvaluator(slice_factor(density.plan.model, factor, positions), assignment)
                outcomes = evaluator.evaluate_expression(condition) != 0
                if (outcomes == outcomes[0]).all():
                    return get_spec_name(factor.node.name)
    return None
