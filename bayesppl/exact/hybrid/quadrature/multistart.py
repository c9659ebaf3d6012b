"""Mode search in many dimensions: rounds of local searches, until a round finds no new mode."""

from collections.abc import Sequence

import numpy as np

from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR, SUPPORT_PENALTY_SLOPE
from bayesppl.exact.hybrid.quadrature.mode_search import LogDensity, Mode
from bayesppl.exact.hybrid.quadrature.quasi_newton import maximize_log_density, refine_covariance_factor
from bayesppl.exact.hybrid.quadrature.transforms import AxisTransform

MAX_MODE_COUNT = 64
_MAX_ROUNDS = 8
# A mode is dropped if its log mass is this far below the maximum.
_MAX_LOG_MASS_GAP = 20.0
# A new mode within this gap shows that the search is incomplete.
_SIGNIFICANT_LOG_MASS_GAP = 9.0
_MERGE_DISTANCE = 2.0
_CANDIDATES_PER_START = 16
_SCAN_POINT_COUNT = 48
# The positions on a segment toward a higher mode. They are dense near its start, where a narrow peak would show a dip.
_SLOPE_FRACTIONS = np.append(np.geomspace(1e-9, 0.05, 20), np.linspace(0.1, 0.9, 9))
_MAX_SLOPE_DIP, _MAX_SLOPE_TARGETS = 0.02, 4


class CubatureError(Exception):
    """The mode search or the importance weights are unreliable. The message states which."""


class ModeSearch:
    """A deterministic search for the modes of a log density.

    Args:
        log_density: The log density of the unconstrained coordinates.
        axes: The source of starting values for each coordinate.
        max_evaluations: The approximate number of evaluations for one round, which sets the number of starts.

    Attributes:
        modes: The modes found so far, by decreasing mass.
    """

    def __init__(self, log_density: LogDensity, axes: Sequence[AxisTransform], max_evaluations: int) -> None:
        self._log_density, self._axes = log_density, axes
        self._start_count = int(np.clip(max_evaluations // (30 * (2 * len(axes) + 8)), 4, 48))
        self._rng = np.random.default_rng(0)
        self.modes: list[Mode] = []

    def run_first_round(self) -> list[Mode]:
        """Search from the axes' start values. Return `modes`, which is empty if no point has positive density."""
        starts = self._select_starts(self._draw_candidates(_CANDIDATES_PER_START * max(self._start_count, 8)))
        self.add_modes(starts if len(starts) else self._find_feasible_points())
        return self.modes

    def run_until_saturated(self) -> list[Mode]:
        """Search from perturbations of the known modes until a round adds no significant mode. Return `modes`.

        Raises:
            CubatureError: If new modes still appear after `_MAX_ROUNDS` rounds, or exceed `MAX_MODE_COUNT`.
        """
        for _ in range(_MAX_ROUNDS):
            if not self.add_modes(np.vstack([self._select_starts(self._perturb_modes()), self._scan_axes()])):
                return self.modes
            if len(self.modes) > MAX_MODE_COUNT:
                break
        raise CubatureError(f"the mode search still finds new modes after the first {len(self.modes)}")

    def _draw_candidates(self, count: int) -> np.ndarray:
        """Draw points from the start values. Half are shrunk toward the origin, since a prior may be very wide."""
        points = np.column_stack([axis.draw_start_coordinates(self._rng, count) for axis in self._axes])
        return points * 10 ** -self._rng.uniform(-3, 3, (count, 1)).clip(min=0)

    def _perturb_modes(self) -> np.ndarray:
        """Return copies of the modes in which a random subset of coordinates is redrawn, negated or permuted."""
        count = _CANDIDATES_PER_START * self._start_count // 4
        centers = np.array([mode.center for mode in self.modes])[self._rng.integers(len(self.modes), size=count)]
        replacements = np.choose(
            self._rng.choice(3, (count, 1), p=[0.6, 0.2, 0.2]),
            [self._draw_candidates(count), -centers, self._rng.permuted(centers, axis=1)],
        )
        is_replaced = self._rng.random(centers.shape) < self._rng.uniform(0.2, 1.3, (count, 1))
        return np.where(is_replaced, replacements, centers)[is_replaced.any(axis=1)]

    def _scan_axes(self) -> np.ndarray:
        """Return the highest other local maxima on axis-parallel lines through a sample of the modes."""
        maxima, values = [], []
        for mode_index in self._rng.permutation(len(self.modes))[: max(1, self._start_count // 4)]:
            center = self.modes[mode_index].center
            lines = np.tile(center, (len(center), _SCAN_POINT_COUNT + 2, 1))
            for index, axis in enumerate(self._axes):
                coordinates = axis.draw_start_coordinates(self._rng, _SCAN_POINT_COUNT)
                lines[index, :, index] = np.sort([*coordinates, center[index], -center[index]])
            log_values = self._log_density(lines.reshape(-1, len(center))).reshape(len(center), -1)
            padded = np.pad(log_values, ((0, 0), (1, 1)), constant_values=-np.inf)
            is_maximum = (
                (log_values > padded[:, :-2]) & (log_values >= padded[:, 2:]) & (log_values > LOG_DENSITY_FLOOR)
            )
            maxima.append(lines[is_maximum])
            values.append(log_values[is_maximum])
        return self._select_uncovered(np.vstack(maxima), np.concatenate(values))

    def add_best_starts(self, candidates: np.ndarray) -> None:
        """Run local searches from the highest `candidates` (start, axis) that no known mode covers."""
        if len(candidates):
            self.add_modes(self._select_uncovered(candidates, self._log_density(candidates)))

    def _select_uncovered(self, points: np.ndarray, log_values: np.ndarray) -> np.ndarray:
        order = np.argsort(-log_values)
        is_new = np.array([not self._is_covered(points[index], log_values[index]) for index in order], dtype=bool)
        return points[order[is_new][: self._start_count]]

    def _select_starts(self, candidates: np.ndarray) -> np.ndarray:
        """Return feasible `candidates` of all ranks, with a preference for high density."""
        values = self._log_density(candidates)
        ranked = np.argsort(-values)[: np.count_nonzero(values > LOG_DENSITY_FLOOR)]
        ranks = (np.linspace(0, 0.9, self._start_count) ** 2 * len(ranked)).astype(int)
        return candidates[ranked[np.unique(ranks)] if len(ranked) else ranked]

    def _find_feasible_points(self) -> np.ndarray:
        """Follow the penalty outside the support, which is proportional to the distance from it."""

        def compute_negated_distance(points: np.ndarray) -> np.ndarray:
            values = self._log_density(points)
            return np.where(values > LOG_DENSITY_FLOOR, 1.0, 1e3 * (values / SUPPORT_PENALTY_SLOPE))

        candidates = self._draw_candidates(64 * self._start_count)
        values = compute_negated_distance(candidates)
        starts = candidates[np.argsort(-values)[: min(self._start_count, np.isfinite(values).sum())]]
        return maximize_log_density(compute_negated_distance, starts)[0] if len(starts) else starts

    def _is_covered(self, point: np.ndarray, log_density: float) -> bool:
        """Return whether `point` is near a known mode and not much higher."""
        return any(
            log_density < mode.log_density + 1
            and np.linalg.norm(np.linalg.solve(mode.cholesky, point - mode.center)) < _MERGE_DISTANCE
            for mode in self.modes
        )

    def _is_on_slope(self, point: np.ndarray, log_density: float) -> bool:
        """Return whether the density never dips between `point` and a much higher mode: a search stalled on a ridge."""
        higher = [mode.center for mode in self.modes if mode.log_density > log_density + 1][:_MAX_SLOPE_TARGETS]
        if not higher:
            return False
        segments = point + _SLOPE_FRACTIONS[:, None, None] * (np.array(higher) - point)
        values = self._log_density(segments.reshape(-1, len(point))).reshape(len(_SLOPE_FRACTIONS), -1)
        return bool((values > log_density - _MAX_SLOPE_DIP).all(axis=0).any())

    def add_modes(self, starts: np.ndarray) -> bool:
        """Run a local search from each feasible point of `starts`. Return whether a significant mode was added."""
        if not len(starts) or not len(starts := starts[self._log_density(starts) > LOG_DENSITY_FLOOR]):
            return False
        points, values, factors = maximize_log_density(self._log_density, starts)
        log_masses = values + np.linalg.slogdet(factors)[1]
        max_log_mass, added_log_mass = max((mode.log_mass for mode in self.modes), default=-np.inf), -np.inf
        for index in np.argsort(-values):
            is_negligible = not log_masses[index] > max_log_mass - 2 * _MAX_LOG_MASS_GAP
            if is_negligible or self._is_covered(points[index], values[index]):
                continue
            if self._is_on_slope(points[index], values[index]):
                continue
            factor = refine_covariance_factor(self._log_density, points[index], factors[index])
            lower = np.linalg.qr(factor.T, mode="r").T
            mode = Mode(points[index], lower * np.sign(np.diag(lower)), float(values[index]))
            if np.isfinite(mode.log_mass):
                self.modes.append(mode)
                max_log_mass, added_log_mass = max(max_log_mass, mode.log_mass), max(added_log_mass, mode.log_mass)
        self.modes = [mode for mode in self.modes if mode.log_mass > max_log_mass - _MAX_LOG_MASS_GAP]
        self.modes.sort(key=lambda mode: -mode.log_mass)
        return added_log_mass > max_log_mass - _SIGNIFICANT_LOG_MASS_GAP
