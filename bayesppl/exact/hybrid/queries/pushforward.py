"""The pushforward of the quadrature posterior under a function of its axes, by integration over sublevel sets.

On each panel the density is a Chebyshev interpolant. The boundary of the sublevel set {function <= x} is found by
root finding, and the interpolant is integrated exactly up to it. The panels are summed with both the full and the
coarse rule, whose difference estimates the error.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.distributions.mixtures import UnivariateDistribution, find_bracketed_root
from bayesppl.exact.hybrid.engine.integrator import MAX_ERROR, TARGET_ERROR, QuadraturePosterior
from bayesppl.exact.hybrid.quadrature.adaptive import AdaptiveIntegral
from bayesppl.exact.hybrid.quadrature.clenshaw_curtis import NODES, VALUES_TO_COEFFICIENTS, WEIGHTS
from bayesppl.utils.progress import check_deadline

# Maps values with axes (point, axis), in the quadrature's axis order, to results with axes (point,).
type PointFunction = Callable[[np.ndarray], np.ndarray]

# The quantile levels at which the full and the coarse rule are compared.
_PROBE_LEVELS = np.array([0.002, 0.02, 0.1, 0.23, 0.37, 0.5, 0.63, 0.77, 0.9, 0.98, 0.998])
_ENDPOINT_INSET = 1e-11
# By nesting depth: panels with less mass are dropped.
_MIN_PANEL_MASS = (0.0, 1e-25, 1e-16, 1e-13)
# A nesting order whose error exceeds the best by this factor is not refined.
_MAX_ERROR_RATIO = 100
# Within this factor of the target error, refinement stops when it no longer halves the error.
_STAGNATION_ERROR_RATIO = 5


class AxisFunction(NamedTuple):
    """A function of the quadrature axes.

    Attributes:
        input_axes: The axes on which it depends.
        function: The function itself.
        breakpoint_functions: Functions at whose roots it may be discontinuous or change direction.
        is_piecewise_monotone: Whether it is monotone in each input between those roots.
    """

    input_axes: Sequence[int]
    function: PointFunction
    breakpoint_functions: Sequence[PointFunction] = ()
    is_piecewise_monotone: bool = True


def build_pushforward(quadrature: QuadraturePosterior, axis_function: AxisFunction) -> UnivariateDistribution:
    """Return the distribution of `axis_function`, from the first nesting order that meets the target error.

    If none does, the most accurate one is used. Raises NoExactAnswerError if its error exceeds `MAX_ERROR`.
    """
    axis_count, input_axes, best = len(quadrature.axes), axis_function.input_axes, None

    def get_best_error() -> float:
        return np.inf if best is None else best.error

    def evaluate_candidate(order: tuple[int, ...], subdivisions: tuple[int, ...]) -> float:
        nonlocal best
        integral = quadrature.get_integral(order, subdivisions, is_required=not get_best_error() <= MAX_ERROR)
        if integral is None or not integral.error <= MAX_ERROR:
            return np.inf
        distribution = _PushforwardDistribution(integral, order, axis_function)
        best = distribution if distribution.error < get_best_error() else best
        return distribution.error

    errors = dict.fromkeys(_iterate_nesting_orders(axis_count, input_axes), 0.0)
    base_error = evaluate_candidate(tuple(range(axis_count)), (1,) * axis_count)
    for subdivision_count in {1: (1,), 2: (1, 8, 64)[: 6 - axis_count], 3: (1, 2)}[len(input_axes)]:
        previous_error = get_best_error()
        subdivisions = (subdivision_count,) * (len(input_axes) - 1) + (1,) * (axis_count - len(input_axes) + 1)
        for order in sorted(errors, key=errors.__getitem__):
            is_competitive = errors[order] <= _MAX_ERROR_RATIO * previous_error
            if subdivision_count == 1 and order == tuple(range(axis_count)):
                errors[order] = base_error
            elif get_best_error() > MAX_ERROR or (get_best_error() > TARGET_ERROR[axis_count] and is_competitive):
                errors[order] = evaluate_candidate(order, subdivisions)
        acceptable_error = min(_STAGNATION_ERROR_RATIO * TARGET_ERROR[axis_count], MAX_ERROR)
        if subdivision_count > 1 and previous_error / 2 < get_best_error() <= acceptable_error:
            break
    if best is None or not best.error <= MAX_ERROR:
        raise build_no_exact_answer_error(
            f"quadrature for the distribution of a function of {quadrature.axis_names} does not converge"
        )
    return best


def _iterate_nesting_orders(axis_count: int, input_axes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield orders with the input axes outermost, and each in turn last among them, as the root-finding axis."""
    other_axes = [axis for axis in range(axis_count) if axis not in input_axes]
    for root_axis in reversed(input_axes):
        yield (*(axis for axis in input_axes if axis != root_axis), root_axis, *other_axes)


class _PushforwardDistribution(UnivariateDistribution):
    """A distribution tabulated by cell: an interval of a panel on which the function is monotone.

    A cell runs from `_start` to `_end` in the panel coordinate t, which lies in [-1, 1].
    """

    def __init__(self, integral: AdaptiveIntegral, order: Sequence[int], axis_function: AxisFunction) -> None:
        level = max(map(order.index, axis_function.input_axes))
        panels, line_weights = integral.levels[level], integral.compute_line_weights(level)
        masses = np.exp(line_weights.log_weights + panels.log_jacobian + panels.log_density)
        is_retained = masses @ WEIGHTS > _MIN_PANEL_MASS[level + 1]
        self._panels, self._axes, self._order = panels.select_panels(is_retained), integral.axes, order
        self._coarse_ratios = np.broadcast_to(line_weights.coarse_ratios[:, 0], is_retained.shape)[is_retained]
        self._antiderivatives = chebyshev.chebint(masses[is_retained] @ VALUES_TO_COEFFICIENTS, lbnd=-1, axis=1)
        self._function = partial(self._evaluate_on_panels, axis_function.function)
        nodes = NODES[[0, -1]] if axis_function.is_piecewise_monotone else NODES
        self._panel_indices = np.repeat(np.arange(is_retained.sum()), len(nodes) - 1)
        self._start, self._end = np.tile(nodes[:-1], is_retained.sum()), np.tile(nodes[1:], is_retained.sum())
        if not axis_function.is_piecewise_monotone:
            self._split_at_roots(self._compute_central_difference)
        for breakpoint_function in axis_function.breakpoint_functions:
            self._split_at_roots(partial(self._evaluate_on_panels, breakpoint_function))
        self._tabulate_cells()
        # The smallest value is a probe too, since it can be a rare state that no quantile level reaches.
        probes = np.append(np.mean(self.bracket_quantile(_PROBE_LEVELS), axis=0), self._sorted_maxima[0])
        full, coarse = self._compute_cdf_by_rule(np.unique(probes))
        self.error = float(np.abs(full - coarse).max()) + integral.error + self._undefined_mass

    def _evaluate_on_panels(self, function: PointFunction, t: np.ndarray, panel: np.ndarray) -> np.ndarray:
        panels, panel = self._panels, panel.astype(np.intp)
        check_deadline()
        u = panels.start[panel] + (panels.end - panels.start)[panel] * (t + 1) / 2
        coordinates = [*panels.prefix[panel].T, panels.center[panel] + panels.scale[panel] * np.sinh(u)]
        points = np.full((len(t), len(self._order)), np.nan)
        for position, axis, coordinate in zip(self._order, self._axes, coordinates, strict=False):
            points[:, position] = axis.to_value(coordinate)
        return np.clip(function(points), -1e250, 1e250)

    def _compute_central_difference(self, t: np.ndarray, panel: np.ndarray) -> np.ndarray:
        return self._function(t + 1e-5, panel) - self._function(t - 1e-5, panel)

    def _get_inset_endpoints(self) -> tuple[np.ndarray, np.ndarray]:
        """Return endpoints slightly inside each cell, to exclude a discontinuity at its boundary."""
        inset = np.minimum(_ENDPOINT_INSET, (self._end - self._start) / 4)
        return self._start + inset, self._end - inset

    def _split_at_roots(self, breakpoint_function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
        """Split each cell in which `breakpoint_function` changes sign at its root."""
        start, end = self._get_inset_endpoints()
        start_signs, end_signs = (np.sign(breakpoint_function(t, self._panel_indices)) for t in (start, end))
        if len(cells := np.flatnonzero(start_signs * end_signs < 0)):
            root = find_bracketed_root(breakpoint_function, start[cells], end[cells], self._panel_indices[cells]).x
            root = np.where(np.isnan(root), start[cells], root)
            self._panel_indices = np.append(self._panel_indices, self._panel_indices[cells])
            self._start, self._end = np.append(self._start, root), np.append(self._end, self._end[cells])
            self._end[cells] = root

    def _integrate_interval(self, start: np.ndarray, end: np.ndarray, panel: np.ndarray) -> np.ndarray:
        coefficients = self._antiderivatives[panel].T
        return chebyshev.chebval(end, coefficients, tensor=False) - chebyshev.chebval(start, coefficients, tensor=False)

    def _tabulate_cells(self) -> None:
        """Compute each cell's mass and range of function values, and the cumulative masses by maximum value."""
        self._mass = self._integrate_interval(self._start, self._end, self._panel_indices)
        start_values, end_values = (self._function(end, self._panel_indices) for end in self._get_inset_endpoints())
        self._is_increasing = end_values > start_values
        self._minima, self._maxima = np.minimum(start_values, end_values), np.maximum(start_values, end_values)
        self._undefined_mass = float(self._mass[np.isnan(self._maxima)].sum())
        self._totals = np.array([[self._mass.sum()], [self._mass @ self._coarse_ratios[self._panel_indices]]])
        self._order_by_maximum = np.argsort(self._maxima)
        self._sorted_maxima = self._maxima[self._order_by_maximum]
        sorted_masses = self._mass[self._order_by_maximum] * np.stack(
            [np.ones(len(start_values)), self._coarse_ratios[self._panel_indices][self._order_by_maximum]]
        )
        self._cumulative_masses = np.pad(np.cumsum(sorted_masses, axis=1), ((0, 0), (1, 0)))

    def _compute_cdf_by_rule(self, x: np.ndarray) -> np.ndarray:
        """Return the CDF with axes (rule, x): the cells entirely below x, plus parts of the cells that cross x."""
        total = self._cumulative_masses[:, np.searchsorted(self._sorted_maxima, x, side="right")]
        order = np.argsort(x)
        first, stop = np.searchsorted(x[order], self._minima), np.searchsorted(x[order], self._maxima)
        cell = np.repeat(np.arange(len(first)), stop - first)
        if len(cell):
            query_indices = order[first[cell] + np.arange(len(cell)) - np.searchsorted(cell, cell)]
            panel, (start, end) = self._panel_indices[cell], self._get_inset_endpoints()
            root = find_bracketed_root(self._compute_level_offset, start[cell], end[cell], panel, x[query_indices]).x
            mass_before_root = np.nan_to_num(self._integrate_interval(self._start[cell], root, panel))
            mass_below = np.where(self._is_increasing[cell], mass_before_root, self._mass[cell] - mass_before_root)
            rule_masses = mass_below, mass_below * self._coarse_ratios[panel]
            total += [np.bincount(query_indices, masses, len(x)) for masses in rule_masses]
        return total / self._totals

    def _compute_level_offset(self, t: np.ndarray, panel: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self._function(t, panel) - x

    def compute_cdf(self, x: np.ndarray) -> np.ndarray:
        return self._compute_cdf_by_rule(x)[0]

    def compute_density(self, x: np.ndarray) -> np.ndarray:
        low, high = np.mean(self.bracket_quantile(np.array([0.25, 0.75])), axis=0)
        step = 1e-5 * ((high - low) or 1.0)
        after, before = self.compute_cdf(np.concatenate([x + step, x - step])).reshape(2, -1)
        return np.maximum(after - before, 0) / (2 * step)

    def bracket_quantile(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def find_weighted_quantile(values: np.ndarray, order: np.ndarray) -> np.ndarray:
            order = order[~np.isnan(values[order])]
            cumulative_masses = np.cumsum(np.maximum(self._mass[order], 0))
            return values[order[np.searchsorted(cumulative_masses, levels * cumulative_masses[-1])]]

        lower_bounds = find_weighted_quantile(self._minima, np.argsort(self._minima))
        return lower_bounds, find_weighted_quantile(self._maxima, self._order_by_maximum)
