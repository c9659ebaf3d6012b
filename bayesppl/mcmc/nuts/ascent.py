"""L-BFGS ascent of the log density, which crosses in a few gradients what costs a pilot chain thousands."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from bayesppl.mcmc.logdensity.kernels import evaluate_logdensity
from bayesppl.mcmc.logdensity.program import FloatArray, LogDensityProgram, allocate_density_workspace
from bayesppl.mcmc.nuts.mass_matrix import ModeApproximation

HISTORY_LENGTH = 10
MAX_EVALUATIONS = 200
MAX_LINE_SEARCH_STEPS = 30
# The constants of the weak Wolfe conditions.
SUFFICIENT_INCREASE, MAX_SLOPE_RATIO = 1e-4, 0.7
MIN_LOGDENSITY_GAIN = 1e-9


def ascend_logdensity(
    program: LogDensityProgram, position: FloatArray, scales: FloatArray, modes: Sequence[ModeApproximation]
) -> tuple[ModeApproximation | None, FloatArray, int]:
    """Ascend from `position` in the continuous values, preconditioned by `scales`, until the path enters a mode.

    Returns:
        The one of `modes` that it entered, or None; the last point of the path below the typical log density of the
        first of `modes`, which keeps it out of the neck of a funnel; and the number of gradient evaluations.
    """
    scales, evaluation_count = np.where(np.arange(len(scales)) < program.continuous_size, scales, 0), 0
    for point, logdensity, evaluation_count in _iter_ascent(program, position, scales):
        for mode in modes:
            if mode.contains_point(point, logdensity):
                return mode, point, evaluation_count
        if not modes or logdensity < modes[0].mean_logdensity:
            position = point
    return None, position, evaluation_count


def _iter_ascent(
    program: LogDensityProgram, position: FloatArray, scales: FloatArray
) -> Iterator[tuple[FloatArray, float, int]]:
    """Yield each iterate, its log density and the evaluation count. Steps and gradients are in units of `scales`."""
    workspace, gradient, evaluation_count = allocate_density_workspace(program), np.zeros(len(position)), 1
    logdensity = evaluate_logdensity(program, workspace, position, gradient)
    gradient *= scales
    history: deque[tuple[FloatArray, FloatArray, float]] = deque(maxlen=HISTORY_LENGTH)
    while evaluation_count < MAX_EVALUATIONS:
        direction = _compute_direction(gradient, history)
        slope, low, high, length = gradient @ direction, 0.0, np.inf, 1.0
        if not 0 < slope < np.inf:
            return
        for _ in range(MAX_LINE_SEARCH_STEPS):
            point, new_gradient = position + length * scales * direction, np.zeros(len(position))
            gain = evaluate_logdensity(program, workspace, point, new_gradient) - logdensity
            new_gradient *= scales
            evaluation_count += 1
            if not gain >= SUFFICIENT_INCREASE * length * slope:
                high = length
            elif new_gradient @ direction > MAX_SLOPE_RATIO * slope:
                low = length
            else:
                break
            length = (low + high) / 2 if high < np.inf else 2 * length
        else:
            return
        step, change = length * direction, gradient - new_gradient
        history.append((step, change, float(step @ change)))
        position, logdensity, gradient = point, logdensity + gain, new_gradient
        yield position, logdensity, evaluation_count
        if gain < MIN_LOGDENSITY_GAIN:
            return


def _compute_direction(gradient: FloatArray, history: Sequence[tuple[FloatArray, FloatArray, float]]) -> FloatArray:
    """Apply the two-loop recursion. Without `history`, no coordinate moves by more than its scale."""
    if not history:
        return gradient / max(np.abs(gradient).max(), 1.0)
    direction, weights = gradient.copy(), []
    for step, change, curvature in reversed(history):
        weights.append(step @ direction / curvature)
        direction -= weights[-1] * change
    _, change, curvature = history[-1]
    direction *= curvature / (change @ change)
    for (step, change, curvature), weight in zip(history, reversed(weights), strict=True):
        direction += (weight - change @ direction / curvature) * step
    return direction
