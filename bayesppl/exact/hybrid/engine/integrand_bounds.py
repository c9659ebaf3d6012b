"""Upper bounds on the integrand of a single axis over intervals, for the factors that can hide a narrow peak."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from bayesppl.exact.hybrid.distributions.families import build_distribution
from bayesppl.exact.hybrid.distributions.maximization import maximize_unimodal
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.model.critical_expressions import can_saturate
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator, sum_over_elements
from bayesppl.exact.hybrid.model.factor_bounds import FactorBounder
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind, LoweredModel
from bayesppl.exact.hybrid.model.patterns import depends_on
from bayesppl.exact.hybrid.planner.plan import EliminationPlan
from bayesppl.exact.hybrid.quadrature.transforms import AxisTransform
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.variables import Distribution, ExpressionCPD, ParametricCPD

_MAX_CHUNK_CELLS = 2**18

# Bounds the log factor of each element, without its repeat count. The result has axes (interval, element).
type ElementBound = Callable[[FactorBounder], np.ndarray]


def _build_parametric_bound(model: LoweredModel, factor: Factor, row: Distribution, key: str) -> ElementBound:
    """Return the bound of a likelihood that is unimodal in `key`, the only parameter that reads the axis."""
    evaluator = FactorEvaluator(factor, Assignment(model))
    constants = {name: evaluator.evaluate_expression(item) for name, item in row.parameters.items() if name != key}
    values, constraint = (
        factor.node.known_values[factor.element_indices],
        FAMILIES[row.family].parameters[key].constraint,
    )

    def compute_log_likelihood(argument: np.ndarray) -> np.ndarray:
        distribution = build_distribution(row.family, {**constants, key: argument})
        if factor.bounds is not None:
            return distribution.compute_log_mass(*factor.bounds)
        return distribution.compute_log_density(values)

    maximizers = maximize_unimodal(compute_log_likelihood, constraint.lower, constraint.upper)[0]
    return lambda bounder: compute_log_likelihood(np.clip(maximizers, *bounder.bound_expression(row.parameters[key])))


def _bound_observed_cells(factor: Factor, cpd: ExpressionCPD, bounder: FactorBounder) -> np.ndarray:
    states = factor.node.known_values[factor.element_indices]
    cells = (np.where(states == k, bounder.bound_expression(cell).high, 0) for k, cell in enumerate(cpd.rows[0]))
    return np.log(np.clip(sum(cells), 0, 1))


def _build_element_bound(plan: EliminationPlan, factor: Factor) -> ElementBound | None:
    """Return the bound of evidence that reads only the axis, through an expression that can saturate; else None."""
    cpd, name = factor.lowered_cpd.cpd, plan.axes[0][0]
    references: list[Reference] = [ref for ref in factor.lowered_cpd.variables if ref.name in plan.latent]
    is_observed = factor.kind is FactorKind.DENSITY and not factor.node.unknown_mask[factor.element_indices].any()
    if (
        not (is_observed or (factor.kind is FactorKind.MASS and factor.bounds is not None))
        or factor.lowered_cpd.selectors
        or any(reference.name != name or reference.kind == "total" for reference in references)
        or len(plan.latent[name]) > 1
        or not any(can_saturate(item, references) for item in factor.lowered_cpd.expressions)
    ):
        return None
    if isinstance(cpd, ExpressionCPD) and is_observed:
        return partial(_bound_observed_cells, factor, cpd)
    if not isinstance(cpd, ParametricCPD):
        return None
    keys = [key for key, item in cpd.rows[0].parameters.items() if depends_on(item, references)]
    return _build_parametric_bound(plan.model, factor, cpd.rows[0], keys[0]) if len(keys) == 1 else None


class IntegrandBound:
    """The integrand of a plan with one axis, as a product of bounded factors and a remainder.

    Interval arithmetic bounds the former. The remainder, which holds the prior and the eliminated variables, is
    resolved by the panels and their breakpoints, and is taken at the higher end of each interval.

    Attributes:
        element_count: The number of elements of the bounded factors.
    """

    def __init__(self, plan: EliminationPlan, axis: AxisTransform) -> None:
        bounds = {factor: _build_element_bound(plan, factor) for factor in plan.plain_factors}
        self._bounds = {factor: bound for factor, bound in bounds.items() if bound is not None}
        self._plan, self._axis = plan, axis
        self._remainder = CollapsedDensity(replace(plan, factors=[f for f in plan.factors if f not in self._bounds]))
        self.element_count = sum(len(factor.element_indices) for factor in self._bounds)

    def bound_intervals(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log integrand at the coordinates `edges` (interval, part + 1), and a bound on each part."""
        values = self._axis.to_value(edges)
        remainder = self._remainder.compute_log_density(values.reshape(-1, 1)).reshape(edges.shape)
        remainder = remainder + self._axis.compute_log_jacobian(edges)
        remainder = np.where(remainder < np.inf, remainder, -np.inf)
        ends = np.sort(np.stack([values[:, :-1].ravel(), values[:, 1:].ravel()], axis=1))
        log_factors = np.concatenate(
            [self._sum_log_factors(chunk) for chunk in self._split_rows(values.reshape(-1, 1))]
        )
        log_bounds = np.concatenate([self._sum_log_bounds(chunk) for chunk in self._split_rows(ends)])
        return (
            np.fmax(remainder + log_factors.reshape(edges.shape), -np.inf),
            np.maximum(remainder[:, :-1], remainder[:, 1:]) + log_bounds.reshape(len(edges), -1),
        )

    def _split_rows(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.array_split(rows, min(1 + len(rows) * self.element_count // _MAX_CHUNK_CELLS, len(rows)))

    def _sum_log_factors(self, points: np.ndarray) -> np.ndarray:
        assignment, total = self._remainder.build_assignment(points), np.zeros(len(points))
        for factor in self._bounds:
            total += sum_over_elements(FactorEvaluator(factor, assignment).compute_log_factor(), factor)
        return total

    def _sum_log_bounds(self, ends: np.ndarray) -> np.ndarray:
        total = np.zeros(len(ends))
        for factor, bound_elements in self._bounds.items():
            log_bounds = bound_elements(FactorBounder(self._plan.model, factor, lambda _: (ends[:, :1], ends[:, 1:])))
            total += sum_over_elements(log_bounds * (1 if factor.counts is None else factor.counts), factor)
        return total
