"""The points at which the expressions or mixture likelihoods of a density can have a narrow mode, in any dimension."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bayesppl.exact.hybrid.engine.coordinates import CoordinateMap
from bayesppl.exact.hybrid.model.critical_expressions import SIGMOIDS, CriticalExpression
from bayesppl.exact.hybrid.model.interval_arithmetic import Enclosure
from bayesppl.exact.hybrid.model.nodes import FactorKind
from bayesppl.exact.hybrid.planner.plan import EliminationPlan
from bayesppl.exact.hybrid.quadrature.critical_functions import (
    CriticalFunction,
    collect_critical_functions,
    has_critical_operators,
)
from bayesppl.exact.hybrid.quadrature.mode_search import Mode
from bayesppl.spec.ir.expressions import Operation

_MAX_PROBLEM_COUNT = 256
_SIGMOID_LEVELS = np.arange(-36, 37, 1.5)
_MAX_ITERATION_COUNT = 40
# In standard deviations of the mode: the starting offset, which avoids a stationary point, and the difference step.
_START_OFFSET, _DIFFERENCE_STEP = 0.1, 1e-6
_MAX_STEP, _MIN_STEP = 4.0, 1e-9


def find_critical_points(plan: EliminationPlan, coordinate_map: CoordinateMap, mode: Mode) -> np.ndarray:
    """Return coordinates (point, axis) near `mode` at the roots and the common roots of the critical functions."""
    counts = {name for name in plan.latent if plan.model.nodes[name].is_integer}
    factors = [
        factor
        for factor in plan.factors
        if factor.kind in (FactorKind.DENSITY, FactorKind.MASS)
        and (any(reference.name in counts for reference in factor.input_indices) or has_critical_operators(factor))
    ]
    supports = [Enclosure(axis.low, axis.high) for axis in coordinate_map.axes]
    center = coordinate_map.constrain_points(mode.center[None])[0][0]
    functions = collect_critical_functions(plan.model, factors, plan.axes, supports, center)
    systems = dict.fromkeys(_iterate_systems([function for function in functions if not function.is_jump]))
    points = [_solve_system(system, coordinate_map, mode, np.zeros(1)) for system in systems]
    for function in functions:  # A likelihood can peak anywhere on the flank of a sigmoid.
        enclosing = function.critical.enclosing
        if enclosing and isinstance(sigmoid := enclosing[-1], Operation) and sigmoid.name in SIGMOIDS:
            operand = replace(function, critical=CriticalExpression(sigmoid.operands[0], enclosing))
            points.append(_solve_system([operand], coordinate_map, mode, _SIGMOID_LEVELS))
    return np.vstack([np.zeros((0, len(center))), *points])


def _iterate_systems(functions: Sequence[CriticalFunction]) -> Iterator[tuple[CriticalFunction, ...]]:
    """Yield each function alone, and the functions within each enclosing expression."""
    groups: dict[object, list[CriticalFunction]] = {}
    for function in functions:
        yield (function,)
        for expression in function.critical.enclosing:
            groups.setdefault((expression, *function.axes.items()), []).append(function)
    yield from map(tuple, groups.values())


def _solve_system(
    system: Sequence[CriticalFunction], coordinate_map: CoordinateMap, mode: Mode, levels: np.ndarray
) -> np.ndarray:
    """Solve `system` = level for each term and level, by Gauss-Newton steps of least Mahalanobis length from `mode`."""
    rng, axis_count = np.random.default_rng(0), len(mode.center)
    terms = rng.permutation(max(function.term_count for function in system))[: _MAX_PROBLEM_COUNT // len(levels)]
    terms, levels = np.repeat(terms, len(levels)), np.tile(levels, len(terms))
    z_scores = _START_OFFSET * rng.standard_normal((len(terms), axis_count))
    offsets = _DIFFERENCE_STEP * np.eye(axis_count + 1, axis_count, -1)[:, None]
    active = np.arange(len(terms))
    for _ in range(_MAX_ITERATION_COUNT):
        coordinates = mode.center + (z_scores[active] + offsets) @ mode.cholesky.T
        points = coordinate_map.constrain_points(coordinates.reshape(-1, axis_count))[0]
        values = list(points.T.reshape(axis_count, axis_count + 1, -1))
        # With axes (term, function, offset).
        residuals = (
            np.array(
                [f.evaluate_terms(f.critical.root_expression, values, terms[active] % f.term_count) for f in system]
            ).transpose(2, 0, 1)
            - levels[active, None, None]
        )
        jacobians = (residuals[..., 1:] - residuals[..., :1]) / _DIFFERENCE_STEP
        norms = np.linalg.norm(jacobians, axis=-1, keepdims=True)
        jacobians, distances = (
            np.nan_to_num(array / norms, posinf=0, neginf=0) for array in (jacobians, residuals[..., :1])
        )
        steps = (np.linalg.pinv(jacobians, rcond=1e-5) @ distances)[..., 0]
        lengths, limits = np.linalg.norm(steps, axis=1), _MAX_STEP + np.linalg.norm(z_scores[active], axis=1)
        z_scores[active] -= np.nan_to_num(steps * np.fmin(1, limits / lengths)[:, None])
        if not len(active := active[lengths > _MIN_STEP]):
            break
    return np.asarray(mode.center + z_scores @ mode.cholesky.T)
