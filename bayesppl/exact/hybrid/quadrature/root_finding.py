"""Roots of critical functions: all roots along one coordinate, and common roots of several functions."""

from collections.abc import Callable

import numpy as np

# The interval count at which root isolation stops: a constant, or this multiple of the problem count.
_MAX_INTERVALS, _MAX_INTERVALS_PER_PROBLEM = 100_000, 64
_MAX_ROOTS_PER_PROBLEM = 2_000
_RELATIVE_WIDTH = 2e-15
_NEWTON_ITERATION_COUNT = 30

# Maps function indices, lower ends and upper ends to a mask.
type IntervalTest = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def isolate_roots(
    may_cross_zero: IntervalTest,
    count: int,
    start: float,
    end: float,
    has_sign_change: IntervalTest | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Enclose every sign change of `count` functions on [start, end], by subdivision.

    Args:
        may_cross_zero: False only for an interval that provably has no sign change.
        count: The number of functions.
        start: The lower limit.
        end: The upper limit.
        has_sign_change: Whether the signs at the two ends differ. If given, it replaces `may_cross_zero` once that
            retains too many intervals, as it does around a multiple root.

    Returns:
        The function index and the two ends of each enclosure, or None if there are too many.
    """
    problems, low, high = np.arange(count), np.full(count, start), np.full(count, end)
    while len(problems) and (high - low > _RELATIVE_WIDTH * np.maximum(np.abs(low), 1)).any():
        if len(problems) > max(_MAX_INTERVALS, _MAX_INTERVALS_PER_PROBLEM * count):
            if has_sign_change is None:
                return None
            may_cross_zero, has_sign_change = has_sign_change, None
        part_count = int(np.clip(2_000 // len(problems), 2, 64))
        edges = low[:, None] + (high - low)[:, None] * np.linspace(0, 1, part_count + 1)
        edges[:, -1] = high
        problems, low, high = np.repeat(problems, part_count), edges[:, :-1].ravel(), edges[:, 1:].ravel()
        is_retained = may_cross_zero(problems, low, high) & (low < high)
        problems, low, high = problems[is_retained], low[is_retained], high[is_retained]
    is_separated = (np.diff(problems) > 0) | (low[1:] - high[:-1] > 100 * _RELATIVE_WIDTH * (1 + np.abs(low[1:])))
    is_first, is_last = np.append(True, is_separated)[: len(low)], np.append(is_separated, True)[: len(low)]
    if is_first.sum() > _MAX_ROOTS_PER_PROBLEM * count:
        return None
    return problems[is_first], low[is_first], high[is_last]


def solve_by_newton(
    compute_residuals: Callable[[np.ndarray], np.ndarray], starts: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Solve square systems by Newton's method with finite differences.

    Args:
        compute_residuals: Maps points (system, unknown) to residuals (system, equation).
        starts: The starting points, with axes (system, unknown).
        scales: The typical magnitude of a step in each unknown.

    Returns:
        The solutions; NaN where the iteration does not converge or the Jacobian is singular.
    """
    points, identity = starts.copy(), np.eye(starts.shape[1])
    for _ in range(_NEWTON_ITERATION_COUNT):
        residuals, steps = compute_residuals(points), 1e-6 * (scales + np.abs(points))
        jacobians = np.stack([compute_residuals(points + steps * unit) - residuals for unit in identity], axis=-1)
        is_regular = np.abs(np.linalg.det(jacobians)) > 1e-7 * np.linalg.norm(jacobians, axis=-1).prod(axis=-1)
        jacobians[~is_regular] = identity
        updates = np.where(is_regular[:, None], np.linalg.solve(jacobians, residuals[..., None])[..., 0], np.nan)
        points -= updates * steps
        if not (is_moving := (np.abs(updates) > 1e-6).any(axis=1)).any():
            break
    points[is_moving] = np.nan
    return points
