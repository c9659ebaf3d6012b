"""A continuous approximation of an integrand, built from its nested quadrature nodes, for rejection sampling.

Each line is partitioned into one cell per node, on which the density is constant. The cell of a coordinate selects the
line of the next coordinate. Half of the draws also shear the inner coordinates along the lines' medians, which follows
a thin ridge between two nodes. The other half suits multimodal lines, whose medians can jump.
"""

from collections.abc import Sequence

import numpy as np

from bayesppl.exact.hybrid.quadrature.clenshaw_curtis import NODE_COUNT, Panels

# The weight of a Cauchy component in each inner line. It covers the support that lies between two lines.
_DEFENSIVE_WEIGHT = 0.15
# Lines with a smaller posterior weight are dropped.
_MIN_LINE_LOG_WEIGHT = -36.0


class CellProposal:
    """The proposal for one nested integral.

    Args:
        levels: The panels of each level, outermost first.
        line_log_weights: By level, the normalized log weight of each panel's line, with axes (panel, 1).
    """

    def __init__(self, levels: Sequence[Panels], line_log_weights: Sequence[np.ndarray]) -> None:
        self._levels: list[_Cells] = []
        inner = None
        for depth in reversed(range(len(levels))):
            is_retained = (line_log_weights[depth][:, 0] + levels[depth].line_log_integrals) > _MIN_LINE_LOG_WEIGHT
            inner = _Cells(levels[depth], np.flatnonzero(is_retained), inner, _DEFENSIVE_WEIGHT if depth else 0.0)
            self._levels.insert(0, inner)

    def draw_points(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return points with axes (point, axis), and their log proposal density."""
        is_sheared = rng.random(count) < 0.5
        points, lines = np.zeros((count, len(self._levels))), np.zeros(count, np.intp)
        density = np.ones(count)
        for depth, level in enumerate(self._levels):
            cells = level.draw_cells(lines, rng)
            coordinates = level.starts[cells] + level.widths[cells] * rng.random(count)
            points[:, depth] += coordinates
            points[:, depth + 1 :] += level.compute_shifts(cells, coordinates) * is_sheared[:, None]
            density, lines = density * level.densities[cells], level.inner_lines[cells]
        if len(self._levels) > 1:
            density = (density + self._compute_density(points, ~is_sheared)) / 2
        return points, np.log(density)

    def _compute_density(self, points: np.ndarray, is_sheared: np.ndarray) -> np.ndarray:
        """Return the density of each point under the component that `is_sheared` selects."""
        points, lines, density = points.copy(), np.zeros(len(points), np.intp), np.ones(len(points))
        for depth, level in enumerate(self._levels):
            cells, is_covered = level.find_cells(lines, points[:, depth])
            points[:, depth + 1 :] -= level.compute_shifts(cells, points[:, depth]) * is_sheared[:, None]
            density, lines = density * level.densities[cells] * is_covered, level.inner_lines[cells]
        return density


class _Cells:
    """The cells of one level, sorted by line and coordinate. Lines are numbered consecutively.

    Attributes:
        starts: The lower limit of each cell.
        widths: The width of each cell.
        densities: The density in each cell, normalized within its line.
        inner_lines: The line of the next level that each cell selects.
        outer_nodes: For each line, the flat index of the node of the enclosing level that defines it.
        centers: For each line, its median and the inner medians at that coordinate, with axes (line, axis).
    """

    def __init__(self, panels: Panels, selection: np.ndarray, inner: _Cells | None, defensive_weight: float) -> None:
        nodes = (selection[:, None] * NODE_COUNT + np.arange(NODE_COUNT)).ravel()
        panel_lines, coordinates = panels.line[nodes // NODE_COUNT], panels.coordinates.ravel()[nodes]
        is_first = np.diff(panel_lines, prepend=-1) > 0
        # Adjacent panels share their end nodes.
        is_distinct = is_first | (np.diff(coordinates, prepend=-np.inf) > 1e-15 * np.abs(coordinates))
        nodes, is_first = nodes[is_distinct], is_first[is_distinct]
        self._nodes = coordinates = coordinates[is_distinct]
        self._lines, self._first = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
        self._last = np.append(self._first[1:], len(nodes)) - 1
        self.outer_nodes = panel_lines[is_distinct][self._first]
        indices = np.arange(len(nodes))
        previous, following = indices - ~is_first, indices + ~np.append(is_first[1:], True)
        self.starts = (coordinates[previous] + coordinates) / 2
        self.widths = (coordinates[following] + coordinates) / 2 - self.starts
        self._start_keys = self._lines + 1j * self.starts

        values = np.exp(panels.log_density.ravel()[nodes] - panels.line_log_integrals[nodes // NODE_COUNT])
        self._set_densities(values)
        lower, median, upper = map(self._compute_quantiles, (0.25, 0.5, 0.75))
        # The value at the higher cell boundary makes the density an approximate envelope.
        values = np.maximum(values, (values + np.maximum(values[previous], values[following])) / 2)
        scale = np.maximum(upper - lower, np.finfo(float).tiny)[self._lines]
        cauchy_density = 1 / (np.pi * scale * (1 + ((coordinates - median[self._lines]) / scale) ** 2))
        self._set_densities((1 - defensive_weight) * values + defensive_weight * cauchy_density)

        self.inner_lines, inner_centers = np.zeros_like(nodes), np.zeros((len(nodes), 0))
        if inner is not None:
            self.inner_lines = _find_nearest(inner.outer_nodes, nodes)
            inner_centers = inner.centers[self.inner_lines]
        spans = coordinates[following] - coordinates[previous]
        self._slopes = (inner_centers[following] - inner_centers[previous]) / np.where(spans > 0, spans, 1)[:, None]
        cells, _ = self.find_cells(np.arange(len(median)), median)
        self.centers: np.ndarray = np.column_stack([median, inner_centers[cells] + self.compute_shifts(cells, median)])

    def _set_densities(self, values: np.ndarray) -> None:
        """Normalize `values` within each line, and accumulate the masses over all cells."""
        self.densities = values / np.add.reduceat(values * self.widths, self._first)[self._lines]
        self._cumulative_masses = np.append(0.0, np.cumsum(np.nan_to_num(self.densities * self.widths)))

    def _invert_masses(self, lines: np.ndarray, levels: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Return the cell that contains the quantile of each line at `levels`, and the cell's mass below it."""
        first, last = self._first[lines], self._last[lines]
        targets = self._cumulative_masses[first] + levels
        cells = np.clip(self._cumulative_masses.searchsorted(targets, side="right") - 1, first, last)
        return cells, targets - self._cumulative_masses[cells]

    def _compute_quantiles(self, level: float) -> np.ndarray:
        cells, masses = self._invert_masses(np.arange(len(self._first)), level)
        return self.starts[cells] + np.fmin(masses / self.densities[cells], self.widths[cells])

    def draw_cells(self, lines: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw one cell from each of `lines`."""
        return self._invert_masses(lines, rng.random(len(lines)))[0]

    def find_cells(self, lines: np.ndarray, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the cell of each line that is nearest to its coordinate, and whether it contains the coordinate."""
        first, last = self._first[lines], self._last[lines]
        cells = self._start_keys.searchsorted(lines + 1j * coordinates, side="right") - 1
        return np.clip(cells, first, last), (cells >= first) & (coordinates <= self._nodes[last])

    def compute_shifts(self, cells: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """Return the shear of the inner coordinates at `coordinates` within `cells`, with axes (point, inner axis)."""
        return self._slopes[cells] * (coordinates - self._nodes[cells])[:, None]


def _find_nearest(sorted_values: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the position in `sorted_values` of the entry nearest to each of `values`."""
    return ((sorted_values[:-1] + sorted_values[1:]) / 2).searchsorted(values)
