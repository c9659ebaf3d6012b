"""The panels with which each line of a nested rule starts: a fixed partition around each mode, and breakpoints."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bayesppl.exact.hybrid.quadrature.breakpoints import BreakpointFinder, Breakpoints
from bayesppl.exact.hybrid.quadrature.clenshaw_curtis import MAX_NODE_GAP, Panels
from bayesppl.exact.hybrid.quadrature.mode_search import LogDensity, Mode, partition_lines
from bayesppl.exact.hybrid.quadrature.transforms import AxisTransform

# By axis count: the non-negative panel boundaries, in u.
_BOUNDARIES = {2: (0, 0.7, 1.4, 2.2, 3.8), 3: (0, 0.8, 1.8)}
# Of more roots than this on the innermost level, those at a log density this far below every mode's are dropped.
_MAX_UNPROBED_ROOTS, _MAX_LOG_DENSITY_GAP = 64, 30.0
# On a single axis, panels shrink geometrically toward each smooth root, so that they resolve any prediction's peak.
_GRADED_OFFSETS = np.outer([-0.05, 0.05], 3.0 ** -np.arange(22)).ravel()
_ROUNDING_MARGIN = 1e-15


class InitialPanelBuilder:
    """Builds initial panels. The arguments are those of `AdaptiveIntegral`."""

    def __init__(
        self,
        log_density: LogDensity,
        axes: Sequence[AxisTransform],
        modes: Sequence[Mode],
        breakpoints: BreakpointFinder,
        subdivisions: Sequence[int],
        max_evaluations: int,
    ) -> None:
        self._log_density, self._axes, self._modes, self._breakpoints = log_density, axes, modes, breakpoints
        self._subdivisions, self._is_cheap = subdivisions, max_evaluations > 100_000

    def build_panels(self, prefixes: np.ndarray, lines: np.ndarray) -> Panels:
        """Return the panels of `lines`, whose outer coordinates are `prefixes` (line, level)."""
        level = prefixes.shape[1]
        positions, center, scale, start, end = partition_lines(self._modes, prefixes, self._axes[level])
        # Until the last step, `line` is a position in `lines`.
        segments = Panels(positions, prefixes[positions], center, scale, start, end, *[start] * 5)
        boundaries = self._compute_boundaries(level)
        edges = np.tile(boundaries, (len(positions), 1))
        if len(self._axes) == 1:  # Nodes at the observed values resolve narrow mixture components.
            start_edges = np.arcsinh((self._axes[0].get_start_coordinates() - center[:, None]) / scale[:, None])
            edges = np.sort(np.hstack([edges, start_edges]))
        if len(positions) > len(lines):  # The panels between two modes leave no gap, where mass could lie unseen.
            is_junction = np.diff(positions) == 0
            first, last = np.append(False, is_junction), np.append(is_junction, False)
            edges = np.sort(np.column_stack([np.where(first, start, 0.0), edges, np.where(last, end, 0.0)]))
        segment, low, high = np.repeat(np.arange(len(edges)), edges.shape[1]), edges.ravel(), edges.ravel()
        if self._breakpoints.functions:
            root_edges = self._find_root_edges(segments, prefixes, boundaries)
            segment, low, high = map(np.append, (segment, low, high), root_edges, strict=True)
            order = np.lexsort((high, low, segment))
            segment, low, high = segment[order], low[order], high[order]
        low, high = (np.clip(array, start[segment], end[segment]) for array in (low, high))
        before = np.flatnonzero((np.diff(segment) == 0) & (low[1:] > high[:-1]))
        panels = segments.select_panels(segment[before]).with_intervals(high[before], low[before + 1])
        return replace(panels, line=lines[panels.line])

    def _compute_boundaries(self, level: int) -> np.ndarray:
        """Return panel boundaries in u: over the full range for a single axis, and near the mode for several."""
        if len(self._axes) == 1:
            step = 0.1 if self._is_cheap else 1.0
            half = np.concatenate([np.arange(0, 9, step), 9 * 2.0 ** np.arange(0, 7, max(step, 0.25))])
        else:
            half = np.array(_BOUNDARIES[len(self._axes)])
        boundaries = np.concatenate([-half[:0:-1], half])
        steps = np.arange((len(boundaries) - 1) * self._subdivisions[level] + 1) / self._subdivisions[level]
        return np.interp(steps, np.arange(len(boundaries)), boundaries)

    def _find_root_edges(
        self, segments: Panels, prefixes: np.ndarray, boundaries: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return the segment and the two ends in u of each further edge. No panel covers the gap around a jump."""
        roots = self._breakpoints.find_breakpoints(prefixes, partial(_compute_spacing, segments, boundaries))
        axis, segment = self._axes[prefixes.shape[1]], _find_segments(segments, roots.line, roots.low)
        center, scale = segments.center[segment], segments.scale[segment]
        margin = _ROUNDING_MARGIN * (np.abs(roots.low) + np.abs(center) + (axis.high - axis.low < np.inf))
        roots = roots._replace(low=roots.low - margin, high=roots.high + margin)
        low, high = (np.arcsinh((coordinates - center) / scale) for coordinates in (roots.low, roots.high))
        low, high = low - _ROUNDING_MARGIN * np.abs(low), high + _ROUNDING_MARGIN * np.abs(high)
        # Rounding merges the copies of a root that several functions or starting points found.
        midpoint = np.round((low + high) / 2, 12)
        low, high = np.where(roots.is_jump, low, midpoint), np.where(roots.is_jump, high, midpoint)
        is_retained = np.ones(len(low), dtype=bool)
        if prefixes.shape[1] == len(self._axes) - 1 and len(low) > _MAX_UNPROBED_ROOTS:
            is_retained = self._is_significant(prefixes, roots)
        segment, low, high, is_jump = (array[is_retained] for array in (segment, low, high, roots.is_jump))
        # A root beyond the fixed partition needs a panel on its far side too.
        is_outside = np.abs(low) > boundaries[-1] - 0.5
        extra_segment, extra = segment[is_outside], (low + 0.5 * np.sign(low))[is_outside]
        if len(self._axes) == 1 and len(low) <= _MAX_UNPROBED_ROOTS // 4 and self._is_cheap:
            extra_segment = np.append(extra_segment, np.repeat(segment[~is_jump], len(_GRADED_OFFSETS)))
            extra = np.append(extra, low[~is_jump, None] + _GRADED_OFFSETS)
        return np.append(segment, extra_segment), np.append(low, extra), np.append(high, extra)

    def _is_significant(self, prefixes: np.ndarray, roots: Breakpoints) -> np.ndarray:
        """Return whether the density on either side of each root is not negligible."""
        jumps = np.flatnonzero(roots.is_jump)
        lines, coordinates = np.append(roots.line, roots.line[jumps]), np.append(roots.low, roots.high[jumps])
        log_densities = self._log_density(np.column_stack([prefixes[lines], coordinates]))
        is_significant = log_densities > min(mode.log_density for mode in self._modes) - _MAX_LOG_DENSITY_GAP
        is_significant[jumps] |= is_significant[len(roots.line) :]
        return is_significant[: len(roots.line)]


def _find_segments(segments: Panels, lines: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Return the segment that contains each of `coordinates` on its line."""
    indices, last = np.searchsorted(segments.line, lines), np.searchsorted(segments.line, lines, side="right") - 1
    ends = segments.center + segments.scale * np.sinh(segments.segment_end)
    while (is_beyond := (indices < last) & (coordinates > ends[indices])).any():
        indices = indices + is_beyond
    return indices


def _compute_spacing(
    segments: Panels, boundaries: np.ndarray, lines: np.ndarray, coordinates: np.ndarray
) -> np.ndarray:
    """Return the node spacing at `coordinates`. Beyond `boundaries`, return minus that of a panel of unit width."""
    segment = _find_segments(segments, lines, coordinates)
    offsets, scale = coordinates - segments.center[segment], segments.scale[segment]
    widths = np.concatenate([[-1.0], np.diff(boundaries), [-1.0]])[boundaries.searchsorted(np.arcsinh(offsets / scale))]
    return MAX_NODE_GAP * widths * np.hypot(scale, offsets)
