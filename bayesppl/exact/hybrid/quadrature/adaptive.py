"""Nested adaptive Clenshaw-Curtis quadrature of a log density over one to three real coordinates.

A line fixes the outer coordinates and varies one. It consists of panels of 17 Chebyshev nodes, and each node
defines a line of the next level. Each line is refined separately, so the rule adapts to ridges, funnels and
support boundaries that are not aligned with the axes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR
from bayesppl.exact.hybrid.model.evaluator import compute_flushed_exp
from bayesppl.exact.hybrid.quadrature.breakpoints import BreakpointFinder
from bayesppl.exact.hybrid.quadrature.clenshaw_curtis import (
    COARSE_WEIGHT_RATIOS,
    NODE_COUNT,
    WEIGHTS,
    Panels,
    estimate_gap_mass,
    estimate_panel_errors,
    estimate_tail_masses,
)
from bayesppl.exact.hybrid.quadrature.initial_panels import InitialPanelBuilder
from bayesppl.exact.hybrid.quadrature.mode_search import LogDensity, Mode
from bayesppl.exact.hybrid.quadrature.transforms import AxisTransform

# By axis count and level: the error allowed in one panel, relative to the integral. Outer levels have looser
# tolerances, because they have fewer panels and their integrand contains the errors of the inner levels.
_TOLERANCES = {1: (1e-12,), 2: (3e-9, 3e-11), 3: (6e-5, 3e-6, 2e-7)}
# A line of zero density is extended to this magnitude of u.
_EMPTY_LINE_SEARCH_RADIUS = 6
# Local maxima this far below their line's log integral are rounding noise.
_ROUNDING_NOISE_GAP = 1e22
# The cost of refinement: each iteration visits every node of the active lines, plus a constant overhead.
MAX_NODE_VISITS = 80_000_000
_ITERATION_OVERHEAD_VISITS = 10_000


class NodeWeights(NamedTuple):
    """By (panel, node): the normalized log weight, the ratio of coarse to full weight, and the boundary mask."""

    log_weights: np.ndarray
    coarse_ratios: np.ndarray
    is_boundary: np.ndarray


class _MomentWeighting(NamedTuple):
    """Weights of one level's nodes in the refinement criterion, which covers the mass, the mean and the variance.

    A node at distance d from `center` has the multiplier `line_multipliers + d / moments[0] + d**2 / moments[1]`,
    where `moments` are the first two absolute moments of d. The `line_` arrays come from the outer levels.
    """

    axis: AxisTransform
    center: float
    line_log_weights: np.ndarray
    line_multipliers: np.ndarray
    moments: tuple[float, ...] = ()

    def compute_masses(self, panels: Panels) -> np.ndarray:
        return compute_flushed_exp(self.line_log_weights[panels.line, None] + panels.log_jacobian + panels.log_density)

    def compute_distances(self, panels: Panels) -> np.ndarray:
        return np.abs(self.axis.to_value(panels.coordinates) - self.center)

    def compute_multipliers(self, panels: Panels, distances: np.ndarray) -> np.ndarray:
        return self.line_multipliers[panels.line, None] + distances / self.moments[0] + distances**2 / self.moments[1]


class AdaptiveIntegral:
    """The integral of exp(`log_density`), refined on construction until it converges or reaches a limit.

    Args:
        log_density: The log integrand, in unconstrained coordinates.
        axes: The transform of each coordinate, outermost first.
        modes: The modes that determine the initial panels, by decreasing mass.
        breakpoints: The source of further panel boundaries, at jumps and narrow peaks.
        max_evaluations: Refinement stops after this many evaluations of `log_density`.
        subdivisions: By level, the number of panels into which each initial panel is divided.
        max_visits: Refinement stops after this many node visits.

    Attributes:
        levels: The panels of each nesting level.
        log_integral: The log of the integral.
        error: Estimated relative error; infinite if a peak or a tail is unresolved.
        out_of_range_mass: Estimated relative mass beyond the coordinate limits of `axes`.

    Raises:
        EvaluationLimitError: If a refinement would exceed twice `max_evaluations`.
    """

    def __init__(
        self,
        log_density: LogDensity,
        axes: Sequence[AxisTransform],
        modes: Sequence[Mode],
        breakpoints: BreakpointFinder,
        max_evaluations: int,
        subdivisions: Sequence[int] = (1, 1, 1),
        max_visits: int = MAX_NODE_VISITS,
    ) -> None:
        self._log_density, self.axes, self._modes = log_density, axes, modes
        self._build_initial_panels = InitialPanelBuilder(
            log_density, axes, modes, breakpoints, subdivisions, max_evaluations
        ).build_panels
        self._tolerances = _TOLERANCES[len(axes)]
        self._max_evaluations, self._max_visits = max_evaluations, max_visits
        self.evaluation_count = self.visit_count = 0
        self.levels = self._evaluate_panels(self._build_initial_panels(np.zeros((1, 0)), np.zeros(1, dtype=np.intp)))
        while True:
            self._accumulate_levels()
            self.visit_count += self.levels[-1].log_density.size + _ITERATION_OVERHEAD_VISITS
            if not np.isfinite(self.log_integral) or self._is_limit_reached or not self._refine_panels():
                break
        self.error, self.out_of_range_mass = (
            self._estimate_errors() if np.isfinite(self.log_integral) else (np.inf, np.inf)
        )

    @property
    def _is_limit_reached(self) -> bool:
        return self.visit_count > self._max_visits or self.evaluation_count > self._max_evaluations

    def _evaluate_panels(self, panels: Panels) -> list[Panels]:
        """Build all inner levels of `panels` and evaluate the innermost. Return the panels by level."""
        points = panels.build_points()
        if points.shape[1] < len(self.axes):
            return [panels, *self._evaluate_panels(self._build_initial_panels(points, np.arange(len(points))))]
        self.evaluation_count += len(points)
        if self.evaluation_count > 2 * self._max_evaluations:
            raise EvaluationLimitError
        return [replace(panels, log_density=self._log_density(points).reshape(-1, NODE_COUNT))]

    def _accumulate_levels(self) -> None:
        """Propagate line integrals from the innermost level outward, and set `log_integral`."""
        for level in range(len(self.levels) - 1, 0, -1):
            panels, log_densities = self.levels[level], np.full(self.levels[level - 1].log_density.size, -np.inf)
            log_densities[panels.line] = panels.line_log_integrals
            self.levels[level - 1] = replace(self.levels[level - 1], log_density=log_densities.reshape(-1, NODE_COUNT))
        self.log_integral = float(self.levels[0].line_log_integrals[0])

    def compute_node_weights(self, level: int) -> NodeWeights:
        """Return the weights of the nodes of `level`, including the weights of their lines."""
        panels = self.levels[level]
        is_boundary = np.zeros(panels.log_density.shape, dtype=bool)
        is_boundary[:, 0], is_boundary[:, -1] = panels.find_boundary_ends()
        line_weights = self.compute_line_weights(level)
        log_weights = line_weights.log_weights + panels.log_jacobian + np.log(WEIGHTS)
        return NodeWeights(
            log_weights,
            np.broadcast_to(line_weights.coarse_ratios * COARSE_WEIGHT_RATIOS, is_boundary.shape),
            line_weights.is_boundary | is_boundary,
        )

    def compute_line_weights(self, level: int) -> NodeWeights:
        """Return the weight of each panel's line at `level`, with axes (panel, 1)."""
        if level == 0:
            return NodeWeights(np.array([[-self.log_integral]]), np.ones((1, 1)), np.zeros((1, 1), dtype=bool))
        return NodeWeights(
            *(array.ravel()[self.levels[level].line, None] for array in self.compute_node_weights(level - 1))
        )

    def _compute_weightings(self) -> list[tuple[_MomentWeighting, np.ndarray]]:
        """Return each level's weighting, and its masses times their multipliers, with axes (panel, node)."""
        weightings = []
        line_log_weights, line_multipliers = np.array([-self.log_integral]), np.ones(1)
        for axis, panels, center in zip(self.axes, self.levels, self._modes[0].center, strict=True):
            weighting = _MomentWeighting(axis, float(axis.to_value(center)), line_log_weights, line_multipliers)
            masses, distances = weighting.compute_masses(panels), weighting.compute_distances(panels)
            moments = (max((masses * power).sum(axis=0) @ WEIGHTS, 1e-300) for power in (distances, distances**2))
            weighting = weighting._replace(moments=tuple(moments))
            multipliers = weighting.compute_multipliers(panels, distances)
            weightings.append((weighting, masses * multipliers))
            if len(weightings) < len(self.axes):
                line_log_weights = (line_log_weights[panels.line, None] + panels.log_jacobian + np.log(WEIGHTS)).ravel()
                line_multipliers = multipliers.ravel()
        return weightings

    def compute_node_importance(self) -> np.ndarray:
        """Return the contribution of each innermost (panel, node) to the mass, the means and the variances."""
        return self._compute_weightings()[-1][1] * WEIGHTS

    def _refine_panels(self) -> bool:
        """Refine the innermost unconverged level, whose errors affect the outer ones. Return whether there was one."""
        *outer, innermost = self._compute_weightings()
        if self._refine_innermost(*innermost):
            return True
        for level, (weighting, masses) in reversed(list(enumerate(outer))):
            marks = self._mark_panels(self.levels[level], weighting, masses)
            if marks.any():
                self._replace_panels(level, marks[0], self.levels[level].build_refinements(*marks))
                return True
        return False

    def _refine_innermost(self, weighting: _MomentWeighting, masses: np.ndarray) -> bool:
        """Refine the unconverged lines until they converge, or their mass doubles and `weighting` is stale."""
        active, converged, max_total_mass = self.levels[-1], [], 2 * (masses @ WEIGHTS).sum()
        while not self._is_limit_reached and (marks := self._mark_panels(active, weighting, masses)).any():
            is_unconverged = np.isin(active.line, active.line[marks.any(axis=0)])
            converged.append(active.select_panels(~is_unconverged))
            refinements = self._evaluate_panels(active.build_refinements(*marks))
            active = active.select_panels(is_unconverged & ~marks[0]).concatenate_panels(*refinements)
            active = active.select_panels(active.get_sort_order())
            self.visit_count += active.log_density.size + _ITERATION_OVERHEAD_VISITS
            multipliers = weighting.compute_multipliers(active, weighting.compute_distances(active))
            masses = weighting.compute_masses(active) * multipliers
            if not (masses @ WEIGHTS).sum() < max_total_mass:
                break
        if converged:
            merged = active.concatenate_panels(*converged)
            self.levels[-1] = merged.select_panels(np.argsort(merged.line, kind="stable"))
        return bool(converged)

    def _mark_panels(self, panels: Panels, weighting: _MomentWeighting, masses: np.ndarray) -> np.ndarray:
        """Return three stacked masks: the panels to bisect, to extend to the left, and to extend to the right."""
        is_inaccurate = estimate_panel_errors(masses) > self._tolerances[panels.prefix.shape[1]]
        split = (is_inaccurate | self._find_unresolved_peaks(panels, weighting.line_log_weights)) & panels.can_split()
        return np.stack([split, *self._find_truncated_tails(panels, masses)])

    def _find_truncated_tails(self, panels: Panels, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the panels with possibly significant mass left uncovered before, and after, them."""
        is_open_start, is_open_end = panels.find_open_ends()
        has_left_tail, has_right_tail = estimate_tail_masses(masses) > self._tolerances[-1] / 30
        is_empty_line = np.isneginf(panels.line_log_integrals)
        has_left_tail |= panels.log_density[:, 0] > panels.log_density[:, 1]
        has_right_tail |= panels.log_density[:, -1] > panels.log_density[:, -2]
        has_left_tail |= is_empty_line & (panels.start > -_EMPTY_LINE_SEARCH_RADIUS)
        has_right_tail |= is_empty_line & (panels.end < _EMPTY_LINE_SEARCH_RADIUS)
        return (
            is_open_start & has_left_tail & (panels.start > panels.segment_start),
            is_open_end & has_right_tail & (panels.end < panels.segment_end),
        )

    def _find_unresolved_peaks(self, panels: Panels, line_log_weights: np.ndarray) -> np.ndarray:
        """Return a mask of the panels with a local maximum so steep that significant mass may lie between nodes."""
        width = NODE_COUNT - 1
        log_densities, coordinates = panels.log_density[:, :width].ravel(), panels.coordinates[:, :width].ravel()
        interior = log_densities[1:-1]
        maxima = np.flatnonzero((interior > log_densities[:-2]) & (interior >= log_densities[2:])) + 1
        maxima = maxima[panels.line[(maxima - 1) // width] == panels.line[(maxima + 1) // width]]
        peaks = log_densities[maxima]
        left_gap = coordinates[maxima] - coordinates[maxima - 1]
        right_gap = coordinates[maxima + 1] - coordinates[maxima]
        # A jump at a boundary of the support is not a slope.
        is_across_jump = np.zeros(panels.log_density[:, :width].shape, dtype=bool)
        is_across_jump[:-1, -1] = panels.compute_gaps() > 0
        left_drop, right_drop = (
            np.where(np.isinf(other) | ((other < LOG_DENSITY_FLOOR) & (peaks > LOG_DENSITY_FLOOR)), 0, peaks - other)
            for other in (log_densities[maxima - 1], log_densities[maxima + 1])
        )
        left_drop[is_across_jump.ravel()[maxima - 1]] = right_drop[is_across_jump.ravel()[maxima]] = 0
        excess = np.maximum(left_drop * right_gap / left_gap, right_drop * left_gap / right_gap)
        max_log_mass = line_log_weights[panels.line[maxima // width]] + peaks + excess + np.log(left_gap + right_gap)
        maxima = maxima[(excess > 2) & (max_log_mass > np.log(self._tolerances[-1]))]
        line_log_integrals = panels.line_log_integrals[maxima // width]
        is_above_noise = log_densities[maxima] > line_log_integrals - _ROUNDING_NOISE_GAP
        maxima = maxima[(line_log_integrals < LOG_DENSITY_FLOOR) | is_above_noise]
        is_unresolved = np.zeros(len(panels.line), dtype=bool)
        is_unresolved[maxima // width] = is_unresolved[(maxima - 1) // width] = True
        return is_unresolved

    def _replace_panels(self, level: int, is_removed: np.ndarray, refinements: Panels) -> None:
        """Replace the panels `is_removed` of `level` by `refinements`, and renumber the lines of the inner levels."""
        is_retained = ~is_removed
        position_maps = None
        for depth, new in enumerate(self._evaluate_panels(refinements), level):
            old = self.levels[depth]
            old_count = len(old.line)
            if position_maps is not None:
                old = replace(old, line=_remap_lines(old.line, position_maps[0]))
                new = replace(new, line=_remap_lines(new.line, position_maps[1]))
                is_retained = old.line >= 0
            merged = old.concatenate_panels(new)
            order = merged.get_sort_order()
            order = order[np.append(is_retained, np.ones(len(new.line), dtype=bool))[order]]
            self.levels[depth] = merged.select_panels(order)
            position = np.full(len(merged.line), -1)
            position[order] = np.arange(len(order))
            position_maps = position[:old_count], position[old_count:]

    def _estimate_errors(self) -> tuple[float, float]:
        """Return the values of `error` and `out_of_range_mass`."""
        error = out_of_range_mass = 0.0
        weightings = self._compute_weightings()
        for panels, axis, (weighting, weighted_masses) in zip(self.levels, self.axes, weightings, strict=True):
            masses = weighting.compute_masses(panels)
            is_unresolved = self._find_unresolved_peaks(panels, weighting.line_log_weights) & panels.can_split()
            if is_unresolved.any() or np.any(self._find_truncated_tails(panels, weighted_masses)):
                error = np.inf
            tail_masses = estimate_tail_masses(masses) * panels.find_boundary_ends()
            error += estimate_panel_errors(masses).sum() + tail_masses.sum() + estimate_gap_mass(panels, masses)
            is_at_limit = np.isclose(panels.coordinates[:, [0, -1]], [axis.min_coordinate, axis.max_coordinate])
            out_of_range_mass += tail_masses[is_at_limit.T].sum()
        return float(error), float(out_of_range_mass)


class EvaluationLimitError(Exception):
    """The required panels need more evaluations than `max_evaluations` allows."""


def _remap_lines(lines: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Return the flat node indices `lines` after panel i moves to `position[i]`; negative for a removed panel."""
    return position[lines // NODE_COUNT] * NODE_COUNT + lines % NODE_COUNT
