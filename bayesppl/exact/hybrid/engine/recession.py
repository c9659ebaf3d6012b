"""Directions of recession of a likelihood that reads some elements through linear predictors.

Along such a direction each predictor is constant, or moves to a side on which its factor has a positive limit. The
first case is collinearity, and the second is separation.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR
from bayesppl.exact.hybrid.model.affine import AffineForm, extract_affine
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator
from bayesppl.exact.hybrid.model.nodes import ElementKey, Factor
from bayesppl.spec.ir.expressions import Expression, Leaf, NumericValue, Operation, Reference
from bayesppl.spec.ir.variables import iter_expressions

_PROBE_DISTANCES = np.array([1e40, 1e80])
_MAX_LOG_DECAY = 1e-3
_RANK_TOLERANCE = 1e-12


def find_recession_direction(
    factors: Sequence[Factor], assignment: Assignment, axes: Sequence[ElementKey], bounds: np.ndarray
) -> np.ndarray | None:
    """Return a mask of the `axes` that move along a ray on which the product of `factors` has a positive limit.

    Args:
        factors: The factors, whose product must be positive at `assignment`.
        assignment: One value for each latent element, which is the origin of the ray.
        axes: The elements that may move. Their own densities must be constant.
        bounds: Their supports, with axes (axis, 2).

    Returns:
        A mask with axes (axis,), or None if no direction is found.
    """
    columns = {name: np.full(assignment.model.nodes[name].size, -1) for name, _ in axes}
    for column, (name, index) in enumerate(axes):
        columns[name][index] = column
    # A row of a matrix may decrease only where the first mask is true, and increase only where the second one is.
    constraints = [(np.eye(len(axes)), *np.isinf(bounds).T)]
    for factor in factors:
        constraints += _iterate_constraints(FactorEvaluator(factor, assignment), columns, len(axes))
    matrix, may_decrease, may_increase = map(np.concatenate, zip(*constraints, strict=True))
    if not np.isfinite(matrix).all():
        return None
    for axis in (0, 1):
        matrix = matrix / np.maximum(np.abs(matrix).max(axis=axis, keepdims=True), np.finfo(float).tiny)
    inequalities = np.vstack([matrix[may_increase & ~may_decrease], -matrix[may_decrease & ~may_increase]])
    direction = _find_cone_member(matrix[~may_decrease & ~may_increase], inequalities)
    return None if direction is None else np.abs(direction) > 1e-6 * np.abs(direction).max()


def _iterate_constraints(
    evaluator: FactorEvaluator, columns: Mapping[str, np.ndarray], axis_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each predictor's matrix (element, axis), and the masks of where it may decrease and increase."""
    factor, size = evaluator.factor, len(evaluator.factor.element_indices)
    lowered_cpd = factor.lowered_cpd
    moving = {
        item: columns[item.name][factor.input_indices[item]] for item in lowered_cpd.variables if item.name in columns
    }
    expressions = (*lowered_cpd.selectors, *iter_expressions(lowered_cpd.cpd)) if moving else ()
    predictors = dict(pair for item in expressions for pair in _iterate_predictors(evaluator, item, moving))
    for form in predictors.values():
        matrix, slopes = np.zeros((size, axis_count + 1)), {}
        for reference in moving.keys() & form.keys():
            slopes[reference] = np.broadcast_to(form[reference], (1, size))[0] * (moving[reference] >= 0)
            matrix[np.arange(size), moving[reference]] += slopes[reference]
        # A factor with several predictors must keep all of them constant.
        is_probed = len(predictors) == 1
        lower, upper = (_has_positive_limit(evaluator, slopes, sign) & is_probed for sign in (-1, 1))
        yield matrix[:, :-1], lower, upper


def _iterate_predictors(
    evaluator: FactorEvaluator, expression: Expression, moving: Mapping[Reference, np.ndarray]
) -> Iterator[tuple[Expression, AffineForm]]:
    """Yield the maximal subexpressions that are affine in `moving` and not constant."""

    def convert_leaf(leaf: Leaf) -> AffineForm:
        if isinstance(leaf, NumericValue) and leaf.reference in moving:
            return {leaf.reference: 1.0, None: 0.0}
        return {None: evaluator.evaluate_leaf(leaf)}

    if (form := extract_affine(expression, convert_leaf)) is None:
        assert isinstance(expression, Operation)
        for operand in expression.operands:
            yield from _iterate_predictors(evaluator, operand, moving)
    elif not moving.keys().isdisjoint(form):
        yield expression, form


def _has_positive_limit(evaluator: FactorEvaluator, slopes: Mapping[Reference, np.ndarray], sign: int) -> np.ndarray:
    """Return for each element whether its factor stays positive as its predictor goes to `sign` times infinity."""
    overrides = {
        reference: evaluator.get_input(reference) + sign * _PROBE_DISTANCES[:, None] * np.sign(slope)
        for reference, slope in slopes.items()
    }
    log_values = FactorEvaluator(evaluator.factor, evaluator.assignment, overrides).compute_log_factor()
    near, far = np.broadcast_to(log_values, (2, len(evaluator.factor.element_indices)))
    return (far > LOG_DENSITY_FLOOR) & (far > near - _MAX_LOG_DECAY)


def _compute_null_space(matrix: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the null space, as columns. The rows of `matrix` must have norms near 1 or 0."""
    padded = np.vstack([matrix, np.zeros((matrix.shape[1],) * 2)])
    _, singular_values, right_vectors = np.linalg.svd(padded, full_matrices=False)
    return right_vectors[singular_values <= _RANK_TOLERANCE * singular_values.max(initial=1.0)].T


def _find_cone_member(equalities: np.ndarray, inequalities: np.ndarray) -> np.ndarray | None:
    """Return a nonzero `x` with `equalities @ x == 0` and `inequalities @ x >= 0`, or None."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    if (basis := _compute_null_space(np.vstack([equalities, inequalities]))).size:
        return basis[:, 0]
    if not (basis := _compute_null_space(equalities)).size:
        return None
    # Any solution can be scaled until its largest margin is 1, so the optimum is either 0 or at least 1.
    margins = np.unique(inequalities, axis=0) @ basis
    result = milp(-margins.sum(axis=0), constraints=LinearConstraint(margins, 0, 1), bounds=Bounds())
    return basis @ result.x if result.success and result.fun < -0.5 else None
