"""Derivative-free BFGS maximization from many starting points at once, and the curvature at a maximum.

The inverse Hessian is stored as a factor whose columns are the finite-difference directions. Each column is
rescaled to unit curvature in each iteration, so the method is invariant to the scale of each coordinate.
"""

import numpy as np

from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR
from bayesppl.exact.hybrid.quadrature.mode_search import LogDensity

# The finite-difference step, in approximate standard deviations.
_DIFFERENCE_STEP = 0.1
_STEP_LENGTHS = np.array([1 / 256, 1 / 32, 1 / 8, 0.4, 1.0, 2.0, 6.0, 30.0])
_MIN_GAIN = 1e-3
_MAX_STALLED_ITERATIONS = 4
# After the minimum, a search stops if its recent gains, extrapolated, leave it this far below the best.
_MIN_ITERATIONS = 8
_EXTRAPOLATED_ITERATIONS = 30
_MAX_GAP = 40.0


def _evaluate_points(log_density: LogDensity, points: np.ndarray) -> np.ndarray:
    """Evaluate `log_density` on `points` with any leading axes; -inf outside the support."""
    values = log_density(points.reshape(-1, points.shape[-1])).reshape(points.shape[:-1])
    return np.where(values > LOG_DENSITY_FLOOR, values, -np.inf)


def maximize_log_density(log_density: LogDensity, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find a local maximum from each of `starts`, which have axes (start, axis) and positive density.

    Returns:
        The maxima (start, axis); their log densities (start,); and factors (start, axis, direction) of the
            approximate inverse Hessians.
    """
    points, values = starts.copy(), _evaluate_points(log_density, starts)
    factors = np.eye(starts.shape[1]) * (0.3 + 0.03 * np.abs(starts))[:, None]
    steps, gradients = np.zeros_like(points), np.zeros_like(points)
    stall_counts = np.zeros(len(points), dtype=int)
    mean_gains = np.zeros(len(points))
    for iteration in range(80 + 4 * starts.shape[1]):
        if not len(active := np.flatnonzero(stall_counts < _MAX_STALLED_ITERATIONS)):
            break
        gradient, scales = _differentiate_columns(log_density, points[active], values[active], factors[active])
        factor, gradient = _update_factors(
            factors[active] * scales[:, None], steps[active] / scales, gradients[active] * scales, gradient * scales
        )
        trial_steps = _STEP_LENGTHS[:, None] * gradient[:, None]
        trials = points[active, None] + trial_steps @ factor.swapaxes(1, 2)
        trial_values = _evaluate_points(log_density, trials)
        best = np.arange(len(active)), trial_values.argmax(axis=1)
        gains = trial_values[best] - values[active]
        is_improved = gains > 0
        points[active[is_improved]] = trials[best][is_improved]
        values[active[is_improved]] = trial_values[best][is_improved]
        factors[active], gradients[active] = factor, gradient
        steps[active] = np.where(is_improved[:, None], trial_steps[best], 0.0)
        # An iteration without gain counts double at a stationary point, and not at all while the scales change.
        is_scaled = (np.abs(np.log(scales)) < 1).all(axis=1)
        increments = np.where(is_scaled, 1 + (np.abs(gradient).max(axis=1) < 0.03), is_improved | (scales.min(1) > 0.3))
        stall_counts[active] = np.where(gains > _MIN_GAIN, 0, stall_counts[active] + increments)
        mean_gains[active] = 0.6 * mean_gains[active] + 0.4 * np.maximum(gains, 0)
        if iteration >= _MIN_ITERATIONS:
            stall_counts[values + _EXTRAPOLATED_ITERATIONS * mean_gains < values.max() - _MAX_GAP] = (
                _MAX_STALLED_ITERATIONS
            )
    return points, values, factors


def _differentiate_columns(
    log_density: LogDensity, points: np.ndarray, values: np.ndarray, factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the derivative along each column of `factors`, and the multiplier that gives it unit curvature."""
    offsets = _DIFFERENCE_STEP * factors.swapaxes(1, 2)
    forward, backward = _evaluate_points(log_density, points[:, None] + np.stack([offsets, -offsets])) - values[:, None]
    has_forward, has_backward = np.isfinite(forward), np.isfinite(backward)
    is_interior = has_forward & has_backward
    # At a boundary of the support the difference is one-sided, and zero if it points out of the support.
    one_sided = np.where(has_forward, np.maximum(forward, 0), -np.maximum(backward, 0))
    gradient = np.where(is_interior, (forward - backward) / 2, one_sided) / _DIFFERENCE_STEP
    curvature = np.abs(forward + backward) / _DIFFERENCE_STEP**2
    scales = np.where(is_interior, np.clip(curvature**-0.5, 0.02, 4), np.where(has_forward | has_backward, 0.7, 0.1))
    return gradient, scales


def _update_factors(
    factors: np.ndarray, steps: np.ndarray, previous_gradients: np.ndarray, gradients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Apply the BFGS update in product form. Vectors are in the basis of `factors`; so is the returned gradient."""
    changes = previous_gradients - gradients
    curvature, squared_length = (steps * changes).sum(axis=1, keepdims=True), (steps**2).sum(axis=1, keepdims=True)
    update = steps / np.sqrt(curvature * squared_length) - changes / curvature
    is_stable = curvature > 1e-3 * np.sqrt(squared_length * (changes**2).sum(axis=1, keepdims=True))
    update = np.where(is_stable & np.isfinite(update).all(axis=1, keepdims=True), update, 0.0)
    return (
        factors + (factors @ steps[..., None]) * update[:, None],
        gradients + update * (steps * gradients).sum(axis=1, keepdims=True),
    )


def refine_covariance_factor(log_density: LogDensity, center: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Return a factor of the inverse Hessian at `center`, from second differences along the columns of `factor`.

    Entries whose differences leave the support keep the value that `factor` implies.
    """
    step, (rows, columns) = 0.5, np.triu_indices(len(center))
    offsets = step * (factor.T[rows] + (rows != columns)[:, None] * factor.T[columns])
    values = _evaluate_points(log_density, center + np.vstack([np.zeros_like(center), offsets, -offsets]))
    curvatures = (2 * values[0] - values[1:].reshape(2, -1).sum(axis=0)) / step**2
    diagonal = curvatures[rows == columns]
    entries = np.where(rows == columns, curvatures, (curvatures - diagonal[rows] - diagonal[columns]) / 2)
    hessian = np.zeros_like(factor)
    hessian[rows, columns] = hessian[columns, rows] = np.where(np.isfinite(entries), entries, rows == columns)
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    return factor @ eigenvectors / np.sqrt(np.where(eigenvalues > 0, eigenvalues, 1.0).clip(1e-2, 1e4))
