"""Clenshaw-Curtis panels with 17 Chebyshev nodes: integrals, error estimates, bisection and extension."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from numpy.polynomial import chebyshev

from bayesppl.exact.hybrid.model.evaluator import compute_log_sum_exp

NODE_COUNT = 17
NODES = -np.cos(np.pi * np.arange(NODE_COUNT) / (NODE_COUNT - 1))
# The largest distance between adjacent nodes, as a fraction of the panel's width.
MAX_NODE_GAP = float(np.diff(NODES).max()) / 2
VALUES_TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(NODES, NODE_COUNT - 1)).T


def _compute_weights(nodes: np.ndarray) -> np.ndarray:
    """Return the weights that integrate polynomials of degree below `len(nodes)` exactly on [-1, 1]."""
    integrals = [0.0 if degree % 2 else 2 / (1 - degree**2) for degree in range(len(nodes))]
    return np.linalg.solve(chebyshev.chebvander(nodes, len(nodes) - 1).T, integrals)


WEIGHTS = _compute_weights(NODES)
# Weights of the embedded 9-node rule, divided by `WEIGHTS`. The difference between the rules estimates an error.
COARSE_WEIGHT_RATIOS = np.zeros(NODE_COUNT)
COARSE_WEIGHT_RATIOS[::2] = _compute_weights(NODES[::2]) / WEIGHTS[::2]

_MIN_RELATIVE_WIDTH = 1e-13


@dataclass(frozen=True, eq=False)
class Panels:
    """The panels of one nesting level, sorted by line and coordinate. The leading axis of every array is the panel.

    A line fixes the outer coordinates and varies one. It is partitioned into one segment per mode, on which the
    coordinate is `center + scale * sinh(u)`. The panels need not cover their segment.

    Attributes:
        line: Flat index of the node of the enclosing level that defines the line.
        prefix: The outer coordinates, with axes (panel, outer level).
        center: Center of the segment's sinh map.
        scale: Scale of the segment's sinh map.
        segment_start: Lower limit of the segment, in u.
        segment_end: Upper limit of the segment, in u.
        start: Lower limit of the panel, in u.
        end: Upper limit of the panel, in u.
        coordinates: Node coordinates, with axes (panel, node).
        log_jacobian: Log derivative of the map from [-1, 1] to the coordinate, with axes (panel, node).
        log_density: Log density with the inner coordinates integrated out, with axes (panel, node).
    """

    line: np.ndarray
    prefix: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    segment_start: np.ndarray
    segment_end: np.ndarray
    start: np.ndarray
    end: np.ndarray
    coordinates: np.ndarray
    log_jacobian: np.ndarray
    log_density: np.ndarray

    def select_panels(self, selection: np.ndarray) -> Panels:
        return Panels(*(getattr(self, field.name)[selection] for field in fields(self)))

    def concatenate_panels(self, *others: Panels) -> Panels:
        return Panels(
            *(np.concatenate([getattr(panels, field.name) for panels in (self, *others)]) for field in fields(self))
        )

    def with_intervals(self, start: np.ndarray, end: np.ndarray) -> Panels:
        """Return panels on the intervals from `start` to `end` in u, with `log_density` uninitialized."""
        half_width = (end - start)[:, None] / 2
        u = start[:, None] + half_width * (NODES + 1)
        coordinates = self.center[:, None] + self.scale[:, None] * np.sinh(u)
        log_jacobian = np.log(half_width * self.scale[:, None] * np.cosh(u))
        return replace(
            self, start=start, end=end, coordinates=coordinates, log_jacobian=log_jacobian, log_density=np.empty_like(u)
        )

    def build_points(self) -> np.ndarray:
        """Return the coordinates of all nodes, with axes (panel * node, level)."""
        return np.column_stack([np.repeat(self.prefix, NODE_COUNT, axis=0), self.coordinates.ravel()])

    def find_open_ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the panels that are first, and last, in their segment."""
        is_adjacent = (self.line[1:] == self.line[:-1]) & (self.center[1:] == self.center[:-1])
        return ~np.append(False, is_adjacent), ~np.append(is_adjacent, False)

    def find_boundary_ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of `find_open_ends`, excluding the ends at which two segments of a line adjoin."""
        is_open_start, is_open_end = self.find_open_ends()
        is_segment_junction = (
            (self.line[1:] == self.line[:-1])
            & (self.end >= self.segment_end)[:-1]
            & (self.start <= self.segment_start)[1:]
        )
        return is_open_start & ~np.append(False, is_segment_junction), is_open_end & ~np.append(
            is_segment_junction, False
        )

    def compute_gaps(self) -> np.ndarray:
        """Return the distance in u from each panel to the next one in its segment, which is positive across a jump."""
        return np.where(self.find_open_ends()[1][:-1], 0.0, self.start[1:] - self.end[:-1])

    def get_sort_order(self) -> np.ndarray:
        return np.lexsort((self.start, self.center, self.line))

    @cached_property
    def line_log_integrals(self) -> np.ndarray:
        """For each panel, the log integral over all panels of its line."""
        panel_log_integrals = compute_log_sum_exp(self.log_density + self.log_jacobian, weights=WEIGHTS)
        line_offsets = np.flatnonzero(np.diff(self.line, prepend=-1))
        return np.repeat(
            np.logaddexp.reduceat(panel_log_integrals, line_offsets),
            np.diff(line_offsets, append=len(panel_log_integrals)),
        )

    def can_split(self) -> np.ndarray:
        """Return a mask of the panels that are wide enough to bisect in floating point."""
        is_resolvable = self.coordinates[:, -1] - self.coordinates[:, 0] > _MIN_RELATIVE_WIDTH * np.abs(
            self.coordinates[:, 0]
        )
        return is_resolvable & (self.end - self.start > _MIN_RELATIVE_WIDTH * (1 + np.abs(self.start)))

    def build_refinements(self, split_mask: np.ndarray, left_mask: np.ndarray, right_mask: np.ndarray) -> Panels:
        """Return the halves of the panels in `split_mask`, and neighbors of those in `left_mask` and `right_mask`."""
        start, end = self.start, self.end
        midpoint = (start + end) / 2
        extended_start = np.maximum(start - np.maximum(1.0, np.abs(start) / 2), self.segment_start)
        extended_end = np.minimum(end + np.maximum(1.0, np.abs(end) / 2), self.segment_end)
        intervals = [
            (split_mask, start, midpoint),
            (split_mask, midpoint, end),
            (left_mask, extended_start, start),
            (right_mask, end, extended_end),
        ]
        source_indices = np.concatenate([np.flatnonzero(mask) for mask, _, _ in intervals])
        starts = np.concatenate([low[mask] for mask, low, _ in intervals])
        return self.select_panels(source_indices).with_intervals(
            starts, np.concatenate([high[mask] for mask, _, high in intervals])
        )


def estimate_panel_errors(masses: np.ndarray) -> np.ndarray:
    """Estimate the error of an integral over any subinterval of each panel, from its last 3 Chebyshev coefficients.

    Args:
        masses: The integrand on [-1, 1], with axes (panel, node).
    """
    return np.abs(masses @ VALUES_TO_COEFFICIENTS[:, -3:]).sum(axis=1)


def estimate_gap_mass(panels: Panels, masses: np.ndarray) -> float:
    """Estimate the integral over the gaps that enclose jumps, from the integrand `masses` (panel, node) beside them."""
    end_densities = 2 * masses[:, [0, -1]] / (panels.end - panels.start)[:, None]
    return float(np.abs(panels.compute_gaps()) @ np.maximum(end_densities[:-1, 1], end_densities[1:, 0]))


def estimate_tail_masses(masses: np.ndarray) -> np.ndarray:
    """Extrapolate the integrand exponentially beyond both ends of each panel.

    Args:
        masses: The integrand on [-1, 1], with axes (panel, node).

    Returns:
        The mass before and after each panel, with axes (side, panel).
    """
    end_masses, adjacent_masses = masses[:, [0, -1]].T, masses[:, [1, -2]].T
    decay_rates = np.log(adjacent_masses / end_masses) / (NODES[1] - NODES[0])
    return np.where(end_masses > 0, end_masses / np.fmax(decay_rates, 0.05), 0.0)
