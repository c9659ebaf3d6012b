"""Branch and bound over one axis: a search for mass that the nodes of a quadrature rule do not show."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesppl.exact.hybrid.quadrature.clenshaw_curtis import Panels
from bayesppl.exact.hybrid.quadrature.transforms import AxisTransform

# Relative to the integral: an interval whose bound has less mass is not split.
_LOG_NEGLIGIBLE_MASS = np.log(1e-11)
# A point whose log density is this far above those of both adjacent nodes lies on a peak that the rule misses.
_MIN_HIDDEN_LOG_RATIO = 1.0
_MIN_RELATIVE_WIDTH = 1e-13
_PART_COUNT = 4
# In u: the edges of the intervals outside the panels.
_OUTER_OFFSETS = np.append(np.arange(0.5, 16, 0.5), np.arange(16, 200, 2.0))

# Maps edges (interval, part + 1) to the log density there, and to an upper bound on each part (interval, part).
type IntervalBound = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class BoundResult(NamedTuple):
    """The outcome of `search_hidden_peaks`.

    Attributes:
        peaks: The coordinates at which the density is significant, and far above that of the adjacent nodes.
        open_mass: The bound on the intervals that remain open at the cost limit, relative to the integral.
    """

    peaks: np.ndarray
    open_mass: float


def search_hidden_peaks(
    bound_intervals: IntervalBound,
    panels: Panels,
    axis: AxisTransform,
    log_integral: float,
    max_log_excess: float,
    max_interval_count: int,
) -> BoundResult:
    """Split the panels and the rest of the axis until each bound is negligible, or near the density at an end.

    Args:
        bound_intervals: The log integrand and its upper bound.
        panels: The accepted panels of a rule over one axis.
        axis: The transform of that axis.
        log_integral: The result of the rule.
        max_log_excess: An interval is closed if its bound is at most this far above the log density at one end.
        max_interval_count: The cost limit.
    """
    before = panels.center[0] + panels.scale[0] * np.sinh(panels.start[0] - _OUTER_OFFSETS)
    after = panels.center[-1] + panels.scale[-1] * np.sinh(panels.end[-1] + _OUTER_OFFSETS)
    ends = np.concatenate([before, panels.coordinates[:, [0, -1]].ravel(), after])
    edges = np.unique(ends.clip(axis.min_coordinate, axis.max_coordinate))[None]
    order = np.argsort(panels.coordinates, axis=None)
    nodes, node_values = panels.coordinates.ravel()[order], panels.log_density.ravel()[order]
    # By position among the nodes: the largest log density of two nodes on each side. Panels share their end nodes.
    shown = np.lib.stride_tricks.sliding_window_view(np.pad(node_values, 2, constant_values=-np.inf), 4).max(axis=1)
    while True:
        log_densities, log_bounds = bound_intervals(edges)
        max_interval_count -= log_bounds.size
        low, high = edges[:, :-1], edges[:, 1:]
        log_widths = np.log(high - low) - log_integral
        at_ends = np.maximum(log_densities[:, :-1], log_densities[:, 1:])
        is_open = (log_bounds > at_ends + max_log_excess) & (log_bounds + log_widths > _LOG_NEGLIGIBLE_MASS)
        is_open &= high - low > _MIN_RELATIVE_WIDTH * np.abs(low)
        is_hidden = log_densities[:, :-1] > shown[nodes.searchsorted(low)] + _MIN_HIDDEN_LOG_RATIO
        is_hidden &= np.minimum(log_densities[:, :-1], log_densities[:, 1:]) + log_widths > _LOG_NEGLIGIBLE_MASS
        if is_hidden.any() or not is_open.any() or _PART_COUNT * is_open.sum() > max_interval_count:
            return BoundResult(low[is_hidden], float(np.exp(log_bounds + log_widths)[is_open].sum()))
        edges = np.linspace(low[is_open], high[is_open], _PART_COUNT + 1, axis=1)
