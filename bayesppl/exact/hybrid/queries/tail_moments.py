"""Moments of an element that can grow with an unbounded count faster than the count's own second moment.

The terms of each moment are summed in logarithms, far beyond the support that suffices for probabilities.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.engine.batch import broadcast_component, find_prediction
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.model.affine import is_affine
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import ElementKey
from bayesppl.exact.hybrid.planner.plan import EliminationPlan
from bayesppl.exact.hybrid.quadrature.grid import QuadratureGrid
from bayesppl.exact.hybrid.queries.axis_functions import list_latent_inputs
from bayesppl.exact.hybrid.queries.lazy_marginal import Moments
from bayesppl.spec.ir.variables import ParametricCPD, iter_expressions

# At this multiple of a sufficient support, an exponential tail is below the reciprocal of any squared float.
_EXTENSION_FACTOR = 32
_MAX_CELLS = 30_000_000
# The moments of a value within this magnitude are as accurate as probabilities.
_MAX_SAFE_MAGNITUDE = 1e3
_LOG_TOLERANCE = math.log(1e-11)
# Over the last half of a series, the log ratio of the last third to the first in the harmonic series, rounded down.
_HARMONIC_LOG_RATIO = -0.47
# Terms whose logarithms are more concave than this may still turn down.
_MIN_SECOND_DIFFERENCE = -1.0
# Families whose mean and standard deviation grow at most linearly in each parameter.
_LINEAR_FAMILIES = frozenset({"Normal", "HalfNormal", "Laplace", "Logistic", "Poisson", "Binomial", "Uniform"})


def find_amplified_counts(plan: EliminationPlan, intervals: IntervalAnalysis, target: ElementKey) -> list[ElementKey]:
    """Return the truncated counts in which `target` is not known to be bounded or linear."""
    names = [
        name
        for name, support in plan.model.truncated_supports.items()
        if support.stop <= intervals.bound_variable(name).high
    ]
    if not names or max(map(abs, intervals.bound_variable(target[0]))) <= _MAX_SAFE_MAGNITUDE:
        return []
    is_linear = {target[0]: True}  # By ancestor: whether every path from it to the target is linear.
    for factor in reversed(plan.factors):
        if factor.node.name in is_linear:
            cpd = factor.lowered_cpd.cpd
            has_linear_family = not isinstance(cpd, ParametricCPD) or all(
                row.family in _LINEAR_FAMILIES and "tau" not in row.parameters for row in cpd.rows
            )
            inputs = [ref for ref in factor.lowered_cpd.variables if ref.name in plan.latent]
            is_path_linear = is_linear[factor.node.name] and has_linear_family
            for reference in inputs:
                is_step_linear = all(is_affine(expression, [reference]) for expression in iter_expressions(cpd))
                is_linear[reference.name] = is_linear.get(reference.name, True) and is_path_linear and is_step_linear
    prediction = find_prediction(plan, *target)
    direct_inputs = list_latent_inputs(plan, prediction, target[1]) if prediction else []
    return [
        (name, index)
        for name in names
        if name != target[0] and not is_linear.get(name, True)
        for index in plan.latent[name].tolist()
        if len(plan.latent[name]) == 1 or (name, index) in direct_inputs
    ]


def complete_moments(
    density: CollapsedDensity, grid: QuadratureGrid, count: ElementKey, target: ElementKey, moments: Moments
) -> Moments:
    """Correct the `moments` of `target` for the values of `count` beyond its truncated support.

    Returns:
        The mean and the standard deviation, with None for one whose series diverges.

    Raises:
        NoExactAnswerError: If a series neither converges nor diverges within the range of floats and the cost limit.
    """
    grid, size = grid.prune_points(), len(density.plan.model.get_domain(count[0]))
    # Under quadrature, the series is examined at the heaviest point and at the extremes of each axis.
    indices = np.unique([grid.weights.argmax(), *grid.points.argmin(axis=0), *grid.points.argmax(axis=0)])
    log_weights, means, sds = _tabulate_terms(
        _extend_support(density.plan, count, len(indices)), grid.points[indices], count, target
    )
    log_weights += np.log(grid.weights[indices] / grid.weights.max())[:, None, None]
    log_sizes = np.log(np.hypot(means, np.where(sds < np.inf, sds, 0.0)))
    mean, sd = moments
    for order in (1, 2)[: sum(moment is not None for moment in moments)]:
        log_terms = logsumexp(np.where(log_weights > -np.inf, log_weights + order * log_sizes, -np.inf), axis=2)
        is_finite = np.logical_and.accumulate((log_terms < np.inf).all(axis=0))
        if not _is_convergent(log_terms := log_terms[:, is_finite], count, target):
            return mean if order == 2 else None, None
        if not logsumexp(log_terms[:, size:]) > logsumexp(log_terms) + _LOG_TOLERANCE:
            continue
        if density.plan.axes:
            raise _build_series_error(count, target)
        weights, values, spreads = (array[:, is_finite] for array in (log_weights, means, sds))
        is_possible = weights > -np.inf
        weights, values, spreads = weights[is_possible], values[is_possible], spreads[is_possible]
        if order == 1:
            mean = float((np.sign(values) * np.exp(weights + np.log(np.abs(values)))).sum())
        else:
            sd = float(np.exp(logsumexp(weights + 2 * np.log(np.hypot(values - mean, spreads))) / 2))
    return mean, sd if sd is not None and sd < math.inf else None


def _build_series_error(count: ElementKey, target: ElementKey) -> Exception:
    return build_no_exact_answer_error(
        f"the moments of {get_spec_name(target[0])} depend on values of {get_spec_name(count[0])} too large to sum"
    )


def _is_convergent(log_terms: np.ndarray, count: ElementKey, target: ElementKey) -> bool:
    """Decide from the last half of `log_terms` (point, value) whether the series converges at every point."""
    width = log_terms.shape[1] // 6
    if not width:
        raise _build_series_error(count, target)
    first, middle, last = logsumexp(log_terms[:, -3 * width :].reshape(len(log_terms), 3, width), axis=2).T
    rise, second_difference = last - first, last - 2 * middle + first
    # The logarithms of a power law are convex. Those of a slow geometric decay, which converges, are linear.
    is_harmonic = (rise >= _HARMONIC_LOG_RATIO) & (second_difference >= -rise / 10)
    if (is_harmonic | ((rise > -1e-9) & (second_difference > _MIN_SECOND_DIFFERENCE))).any():
        return False
    if (last > logsumexp(log_terms) + _LOG_TOLERANCE).any():
        raise _build_series_error(count, target)
    return True


def _extend_support(plan: EliminationPlan, count: ElementKey, point_count: int) -> CollapsedDensity:
    """Return the density that enumerates `count` over the largest extended support within the cost limit."""
    name, domain, factor = count[0], plan.model.get_domain(count[0]), _EXTENSION_FACTOR
    while True:
        supports = plan.model.truncated_supports | {name: range(domain.start, domain.start + factor * len(domain))}
        extended = replace(plan, model=replace(plan.model, truncated_supports=supports))
        extended = extended.condition_on([(name, np.array([count[1]]))])
        if factor == 1 or extended.time_cost * point_count <= _MAX_CELLS:
            return CollapsedDensity(extended)
        factor //= 2


def _tabulate_terms(density: CollapsedDensity, points: np.ndarray, count: ElementKey, target: ElementKey) -> np.ndarray:
    """Return the log probability, mean and sd of each component of `target`, with axes (3, point, count, component)."""
    tables = []
    for batch in density.iterate_batches(points, True, 4):
        rows, log_density = [], batch.log_density
        for component in batch.compute_components(target[0], np.array([target[1]])):
            weight, distribution = broadcast_component(component, len(log_density), 1)
            means, variances = distribution.compute_moments()
            rows.append(np.broadcast_arrays(log_density[:, None] + np.log(weight * 1.0), means, np.sqrt(variances)))
        tables.append(np.concatenate(rows, axis=1)[..., 0].swapaxes(1, 2))
    table = np.concatenate(tables, axis=1).reshape(3, len(points), *density.enumerated_shape, -1)
    table = np.moveaxis(table, 2 + density.plan.enumerated.index(count), 2)
    table = table.reshape(*table.shape[:3], -1)
    table[0] = np.fmax(table[0], -np.inf)
    table[0] -= logsumexp(table[0], axis=(1, 2), keepdims=True)
    return table
