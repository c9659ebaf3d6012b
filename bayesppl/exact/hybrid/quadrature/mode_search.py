"""Multi-start mode search and Gaussian approximations, which determine the initial quadrature panels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations, compress

import numpy as np

from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR
from bayesppl.exact.hybrid.quadrature.transforms import AxisTransform

# Maps points with axes (point, axis) to log densities with axes (point,).
type LogDensity = Callable[[np.ndarray], np.ndarray]

# A mode is dropped if its log density, or its log mass, is this far below the maximum.
_MAX_LOG_DENSITY_GAP = 60.0
_MAX_LOG_MASS_GAP = 40.0
# Optima within this Mahalanobis distance belong to one mode.
_MERGE_DISTANCE = 3.0
_RESTART_STEP_SDS = 0.02
# The sinh map of a segment is approximately linear within this many standard deviations of its center.
_LINEAR_RANGE_SDS = 3.0


@dataclass(frozen=True, eq=False)
class Mode:
    """A local maximum and a Gaussian approximation around it.

    Attributes:
        center: Coordinates of the maximum, with axes (axis,).
        cholesky: Lower triangular factor of the approximation's covariance.
        log_density: Log density at `center`.
    """

    center: np.ndarray
    cholesky: np.ndarray
    log_density: float

    @property
    def log_mass(self) -> float:
        return self.log_density + float(np.log(np.diag(self.cholesky)).sum())

    def covers_mode(self, other: Mode) -> bool:
        """Return whether `other` is close and wide enough for this mode's panels to resolve it."""
        is_near = np.linalg.norm(self.standardize_prefixes(other.center[None])) <= _MERGE_DISTANCE
        return bool(
            is_near and np.linalg.svd(np.linalg.solve(self.cholesky, other.cholesky), compute_uv=False).min() > 0.2
        )

    def permute_axes(self, order: Sequence[int]) -> Mode:
        return Mode(self.center[list(order)], _triangularize_factor(self.cholesky[list(order)]), self.log_density)

    def standardize_prefixes(self, prefixes: np.ndarray) -> np.ndarray:
        """Return conditional z-scores of the leading coordinates `prefixes`, with axes (point, axis)."""
        z_scores = prefixes - self.center[: prefixes.shape[1]]
        for k in range(prefixes.shape[1]):
            z_scores[:, k] = (z_scores[:, k] - z_scores[:, :k] @ self.cholesky[k, :k]) / self.cholesky[k, k]
        return z_scores


def _triangularize_factor(factor: np.ndarray) -> np.ndarray:
    """Return the Cholesky factor of `factor @ factor.T`, by QR decomposition."""
    lower = np.linalg.qr(factor.T)[1].T
    return lower * np.where(np.diag(lower) < 0, -1, 1)


def find_modes(
    log_density: LogDensity, axes: Sequence[AxisTransform], max_evaluations: int, candidates: np.ndarray | None = None
) -> list[Mode]:
    """Find local maxima by multi-start Nelder-Mead search. The result is deterministic.

    Args:
        log_density: The log density of the unconstrained coordinates.
        axes: The transform of each coordinate.
        max_evaluations: Evaluation limit of the integral, which scales the number of starting points.
        candidates: The points among which to start, with axes (point, axis). By default, they are random.

    Returns:
        The modes by decreasing log density; empty if the density is zero at every point evaluated.
    """
    min_coordinates, max_coordinates = np.array([[axis.min_coordinate, axis.max_coordinate] for axis in axes]).T

    def compute_bounded_log_density(points: np.ndarray) -> np.ndarray:
        flat_points = points.reshape(-1, len(axes))
        is_in_range = ((flat_points >= min_coordinates) & (flat_points <= max_coordinates)).all(axis=1)
        log_densities = np.full(len(flat_points), -np.inf)
        if is_in_range.any():
            log_densities[is_in_range] = log_density(flat_points[is_in_range])
        return log_densities.reshape(points.shape[:-1])

    start_count = int(np.clip(max_evaluations // (2_000 * len(axes) ** 2), 2, 48))
    if candidates is None:
        rng = np.random.default_rng(0)
        candidates = np.column_stack([axis.draw_start_coordinates(rng, 40 * start_count) for axis in axes])
    log_densities = compute_bounded_log_density(candidates)
    ranked_indices = np.argsort(-log_densities)[: min(np.isfinite(log_densities).sum(), 20 * start_count)]
    if not len(ranked_indices):
        return []
    starts = candidates[
        ranked_indices[np.unique((np.linspace(0, 1, start_count) ** 2 * (len(ranked_indices) - 1)).astype(int))]
    ]
    steps = np.eye(len(axes)) * (0.2137 + 0.0731 * np.abs(starts))[:, None]
    optima, log_densities = _run_nelder_mead(compute_bounded_log_density, starts, steps)
    modes: list[Mode] = []
    for index in np.argsort(-log_densities):
        if log_densities[index] < max(log_densities.max() - _MAX_LOG_DENSITY_GAP, LOG_DENSITY_FLOOR):
            break
        if all(np.linalg.norm(mode.standardize_prefixes(optima[index][None])) > _MERGE_DISTANCE for mode in modes):
            modes.append(_fit_gaussian(compute_bounded_log_density, optima[index], log_densities[index]))
    return _drop_stalled_optima(compute_bounded_log_density, modes) if len(modes) > 1 and len(axes) > 1 else modes


def _drop_stalled_optima(log_density: LogDensity, modes: Sequence[Mode]) -> list[Mode]:
    """Drop each point from which a restart with a small simplex reaches the highest mode: its simplex had collapsed."""
    highest, *others = modes
    steps = _RESTART_STEP_SDS * np.array([mode.cholesky.T for mode in others])
    optima, _ = _run_nelder_mead(log_density, np.array([mode.center for mode in others]), steps)
    is_distinct = np.linalg.norm(highest.standardize_prefixes(optima), axis=1) > 1
    return [highest, *compress(others, is_distinct)]


def deduplicate_modes(modes: Sequence[Mode]) -> list[Mode]:
    """Return the modes by decreasing mass, without those that are negligible or covered by another."""
    distinct_modes: list[Mode] = []
    for mode in sorted(modes, key=lambda other: -other.log_mass):
        if not distinct_modes or (
            mode.log_mass > distinct_modes[0].log_mass - _MAX_LOG_MASS_GAP
            and not any(other.covers_mode(mode) for other in distinct_modes)
        ):
            distinct_modes.append(mode)
    return distinct_modes


def _run_nelder_mead(log_density: LogDensity, starts: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Maximize from all `starts` (start, axis) in parallel. Return the optima and their log densities.

    `steps` (start, edge, axis) lead to the other vertices of each initial simplex.
    """
    dimension_count = starts.shape[1]
    simplex = starts[:, None] + np.pad(steps, ((0, 0), (1, 0), (0, 0)))
    log_densities = log_density(simplex)
    flat_iteration_counts = np.zeros(len(starts))
    for _ in range(120 * dimension_count):
        order = np.argsort(-log_densities, axis=1)
        simplex, log_densities = (
            np.take_along_axis(simplex, order[..., None], 1),
            np.take_along_axis(log_densities, order, 1),
        )
        # Vertices of equal log density can straddle a mode, so convergence needs 3 consecutive flat iterations.
        flat_iteration_counts = np.where(
            log_densities[:, 0] - log_densities[:, -1] < 1e-3, flat_iteration_counts + 1, 0
        )
        active_indices = np.flatnonzero(flat_iteration_counts < 3)
        if not len(active_indices):
            break
        simplex[active_indices], log_densities[active_indices] = _update_simplices(
            log_density, simplex[active_indices], log_densities[active_indices]
        )
    best_vertices = log_densities.argmax(axis=1)
    return simplex[np.arange(len(best_vertices)), best_vertices], log_densities.max(axis=1)


def _update_simplices(
    log_density: LogDensity, simplex: np.ndarray, log_densities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Replace the worst vertex of each simplex (start, vertex, axis) by its best trial point, or shrink the simplex."""
    centroid = simplex[:, :-1].mean(axis=1, keepdims=True)
    trials = centroid + np.array([1.0, 2.0, 0.5, -0.5])[:, None] * (centroid - simplex[:, -1:])
    trial_log_densities = log_density(trials)
    rows, best_trials = np.arange(len(simplex)), trial_log_densities.argmax(axis=1)
    is_improved = trial_log_densities[rows, best_trials] > log_densities[:, -1]
    simplex[is_improved, -1], log_densities[is_improved, -1] = (
        trials[rows, best_trials][is_improved],
        trial_log_densities[rows, best_trials][is_improved],
    )
    if not is_improved.all():
        simplex[~is_improved, 1:] = (simplex[~is_improved, 1:] + simplex[~is_improved, :1]) / 2
        log_densities[~is_improved, 1:] = log_density(simplex[~is_improved, 1:])
    return simplex, log_densities


def _fit_gaussian(log_density: LogDensity, center: np.ndarray, max_log_density: float) -> Mode:
    """Estimate the covariance at `center` along the axes, then twice along the eigenvectors of the precision."""
    factor = np.eye(len(center))
    for _ in range(3 if len(center) > 1 else 1):
        factor = factor * _measure_widths(log_density, center, max_log_density, factor.T)
        precision = _estimate_precision(log_density, center, max_log_density, factor.T)
        if not (np.abs(precision) < 1e6).all():
            break
        eigenvalues, eigenvectors = np.linalg.eigh(precision)
        factor = factor @ eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), 1e-6))
    return Mode(
        center,
        _triangularize_factor(factor * _measure_widths(log_density, center, max_log_density, factor.T)),
        max_log_density,
    )


def _measure_widths(
    log_density: LogDensity, center: np.ndarray, max_log_density: float, directions: np.ndarray
) -> np.ndarray:
    """Bisect for the step along each direction at which the log density drops by 1/2; return the wider side's."""
    signed_directions = np.stack([directions, -directions])
    low, high = np.full(signed_directions.shape[:2], -45.0), np.full(signed_directions.shape[:2], 45.0)
    for _ in range(9):
        midpoint = (low + high) / 2
        is_within_width = max_log_density - log_density(center + np.exp(midpoint)[..., None] * signed_directions) < 0.5
        low, high = np.where(is_within_width, midpoint, low), np.where(is_within_width, high, midpoint)
    return np.exp(high.max(axis=0))


def _estimate_precision(
    log_density: LogDensity, center: np.ndarray, max_log_density: float, steps: np.ndarray
) -> np.ndarray:
    """Estimate the negative Hessian in the basis `steps` (direction, axis) by central differences."""

    def compute_second_difference(step: np.ndarray) -> float:
        return float(2 * max_log_density - log_density(center + np.stack([step, -step]) / 4).sum()) * 16

    precision = np.diag([compute_second_difference(step) for step in steps])
    for i, j in combinations(range(len(steps)), 2):
        precision[i, j] = precision[j, i] = (
            compute_second_difference(steps[i] + steps[j]) - compute_second_difference(steps[i] - steps[j])
        ) / 4
    return precision


def partition_lines(modes: Sequence[Mode], prefixes: np.ndarray, axis: AxisTransform) -> tuple[np.ndarray, ...]:
    """Partition each line into one segment per nearby mode.

    Args:
        modes: The modes, with their axes in nesting order.
        prefixes: The outer coordinates, with axes (line, outer level).
        axis: The transform of the coordinate that varies along the lines.

    Returns:
        For each segment: its line, the center and scale of its sinh map, and its lower and upper limits in u.
    """
    level = prefixes.shape[1]
    z_scores = [mode.standardize_prefixes(prefixes) for mode in modes]
    centers = np.column_stack(
        [
            mode.center[level] + np.clip(z, -30, 30) @ mode.cholesky[level, :level]
            for mode, z in zip(modes, z_scores, strict=True)
        ]
    )
    distances = np.column_stack([(item**2).sum(axis=1) for item in z_scores])
    line, mode = np.nonzero(distances <= distances.min(axis=1, keepdims=True) + _MAX_LOG_DENSITY_GAP)
    center = np.clip(centers[line, mode], axis.min_coordinate, axis.max_coordinate)
    scale = _LINEAR_RANGE_SDS * np.array([item.cholesky[level, level] for item in modes])[mode]
    order = np.lexsort((scale, center, line))
    line, center, scale = line[order], center[order], scale[order]
    is_duplicate = (np.diff(line) == 0) & (np.diff(center) < np.minimum(scale[1:], scale[:-1]) / _LINEAR_RANGE_SDS)
    is_duplicate &= (np.abs(np.diff(np.log(scale))) < 1) | (np.diff(center) == 0)
    line, center, scale = (item[~np.append(False, is_duplicate)] for item in (line, center, scale))
    is_same_line = np.diff(line) == 0
    # The square root leaves the whole tail of a narrow mode in its own segment.
    boundary = center[:-1] + np.diff(center) / (1 + np.sqrt(scale[1:] / scale[:-1]))
    low = np.append(axis.min_coordinate, np.where(is_same_line, boundary, axis.min_coordinate))
    high = np.append(np.where(is_same_line, boundary, axis.max_coordinate), axis.max_coordinate)
    return line, center, scale, np.arcsinh((low - center) / scale), np.arcsinh((high - center) / scale)
