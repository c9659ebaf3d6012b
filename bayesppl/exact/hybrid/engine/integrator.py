"""Quadrature over the continuous axes of a collapsed density, with shared cost limits and cached refinements."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bayesppl.errors import NoExactAnswerError, build_no_exact_answer_error, format_name_list
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.engine.integrand_bounds import IntegrandBound
from bayesppl.exact.hybrid.engine.search_starts import (
    MAX_SEARCHED_COMBINATIONS,
    collect_start_values,
    enumerate_scalar_variables,
)
from bayesppl.exact.hybrid.model.interval_arithmetic import Enclosure
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.planner.search import MAX_TIME_COST
from bayesppl.exact.hybrid.quadrature.adaptive import (
    MAX_NODE_VISITS,
    AdaptiveIntegral,
    EvaluationLimitError,
)
from bayesppl.exact.hybrid.quadrature.breakpoints import BreakpointFinder
from bayesppl.exact.hybrid.quadrature.cell_proposal import CellProposal
from bayesppl.exact.hybrid.quadrature.compression import compress_grid
from bayesppl.exact.hybrid.quadrature.critical_functions import collect_critical_functions
from bayesppl.exact.hybrid.quadrature.grid import SINGLE_POINT_GRID, QuadratureGrid
from bayesppl.exact.hybrid.quadrature.mode_search import LogDensity, Mode, deduplicate_modes, find_modes
from bayesppl.exact.hybrid.quadrature.panel_bounds import search_hidden_peaks
from bayesppl.exact.hybrid.quadrature.rejection import RejectionSampler
from bayesppl.exact.hybrid.quadrature.surrogate import SurrogateDensity
from bayesppl.exact.hybrid.quadrature.transforms import AxisTransform

# By axis count: the estimated error of a probability below which no refinement is attempted.
TARGET_ERROR = (0.0, 1e-9, 2e-7, 1e-4)
# A result with a larger estimated error is refused.
MAX_ERROR = 5e-4
# By axis count: the panel subdivision factors of the refined grids.
SUBDIVISIONS = ((), (8,), (3, 8), (2,))
_MAX_EVALUATIONS = 5_000_000
# Limits for an optional integral: one that only improves a result already within MAX_ERROR.
_MAX_OPTIONAL_VISITS = 20_000_000
_MAX_OPTIONAL_TIME_COST = 200_000_000
# By axis count: the time cost above which a smooth log density is interpolated.
_MIN_INTERPOLATED_COST = (np.inf, np.inf, 200, 20)
# By axis count: the bin widths of the compressed grids in standard deviations, and the time cost from which they pay.
_BIN_WIDTHS, _MIN_COMPRESSED_COST = ((), (), (0.5, 0.22), (0.8, 0.45)), (0, 0, 1_000, 0)
# In standard deviations: the distances of `ray_probes` from the main mode.
_RAY_DISTANCES = 4 * 1.5 ** np.arange(16)
_MIN_LOG_WEIGHT = -300.0
# A breakpoint starts a mode search if its log density is this far above its neighbors', and not far below the mode's.
_MIN_PEAK_LOG_RATIO, _MAX_HIDDEN_MODE_GAP = 0.1, 30.0
# By axis count: the node importance below which a grid point may be pruned.
_PRUNING_THRESHOLDS = (0.0, 1e-17, 1e-15, 1e-13)
# The interval bounds of one axis: the limits on repeated integration and on cost.
_MAX_VERIFICATION_ROUNDS, _MAX_BOUND_TIME_COST, _MIN_BOUND_INTERVALS = 6, 10_000_000, 4_000
# The bounds of the elements add up, although their slopes cancel at a mode.
_LOG_EXCESS_PER_ELEMENT = 0.02

# Maps values with axes (point, axis) to the log of a factor that multiplies the integrand.
type Tilt = Callable[[np.ndarray], np.ndarray]


class QuadratureCostError(NoExactAnswerError):
    """Quadrature stopped at an evaluation limit that the cost of the density lowered. Cubature may still apply."""


class QuadraturePosterior:
    """The posterior of the axes of a collapsed density, integrated on construction.

    Args:
        density: The collapsed density. Without axes, the grid is a single point.
        intervals: The source of each axis's support.

    Attributes:
        axes: The transform of each axis.
        axis_names: The variable names of the axes, formatted for error messages.
        log_normalizer: The log integral; -inf if no point of positive density was found.
        error: Estimated error of `log_normalizer`, and of any probability that is smooth in the axes.

    Raises:
        NoExactAnswerError: If the integral does not converge to `MAX_ERROR`.
    """

    def __init__(self, density: CollapsedDensity, intervals: IntervalAnalysis) -> None:
        self._density = density
        self._max_evaluations = min(MAX_TIME_COST // density.deduplicated.plan.time_cost, _MAX_EVALUATIONS)
        max_start_count = min(self._max_evaluations // 300, 1_000) + 1
        self.axes = [
            AxisTransform(*intervals.bound_element(*element), collect_start_values(density, element, max_start_count))
            for element in density.plan.axes
        ]
        self.axis_names = format_name_list(dict.fromkeys(get_spec_name(name) for name, _ in density.plan.axes))
        self._integrals: dict[tuple[tuple[int, ...], tuple[int, ...], bool], AdaptiveIntegral | None] = {}
        self._grids: dict[AdaptiveIntegral, QuadratureGrid] = {}
        self._compressed_grids: dict[float, QuadratureGrid | None] = {}
        self._order = tuple(range(len(self.axes)))
        self._remaining_visits = 3 * MAX_NODE_VISITS // 2
        self.log_normalizer, self.error = -np.inf, 0.0
        self._modes: list[Mode] = []
        self._surrogate: SurrogateDensity | None = None
        self._compute_untilted: LogDensity = partial(
            self._compute_unconstrained_log_density, density.compute_log_density
        )
        if self.axes and all(axis.low < axis.high for axis in self.axes):
            self._modes = self._find_modes()
            self._breakpoints = self._build_breakpoint_finder()
            if hidden_modes := self._find_hidden_modes():
                self._modes = deduplicate_modes(self._modes + hidden_modes)
                self._breakpoints = self._build_breakpoint_finder()
            is_expensive = density.deduplicated.plan.time_cost >= _MIN_INTERPOLATED_COST[len(self.axes)]
            if is_expensive and self._is_smooth and not self._breakpoints.functions:
                self._surrogate = SurrogateDensity(self._compute_untilted, self._modes[0])
                self._compute_untilted = self._surrogate.compute_log_density
            if self._modes:
                self._compute_normalizer()
                if len(self.axes) == 1:
                    self._verify_panels()

    def _verify_panels(self) -> None:
        """Bound the integrand on and outside the panels, and integrate again with each peak that they miss."""
        plan, (axis,) = self._density.deduplicated.plan, self.axes
        bound = IntegrandBound(plan, axis)
        if not bound.element_count:
            return
        for _ in range(_MAX_VERIFICATION_ROUNDS):
            integral = self.get_integral(self._order, (1,))
            assert integral is not None
            peaks, open_mass = search_hidden_peaks(
                bound.bound_intervals,
                integral.levels[0],
                axis,
                self.log_normalizer,
                1 + _LOG_EXCESS_PER_ELEMENT * bound.element_count,
                max(_MAX_BOUND_TIME_COST // plan.time_cost, _MIN_BOUND_INTERVALS),
            )
            if not len(peaks):
                if self.error + open_mass > MAX_ERROR:
                    break
                self.error += open_mass
                return
            log_density = partial(self._compute_log_integrand, self._order, None)
            modes = find_modes(log_density, self.axes, self._max_evaluations, peaks[:, None])
            self._modes, self._integrals, self.log_normalizer = deduplicate_modes(self._modes + modes), {}, -np.inf
            self._breakpoints = self._build_breakpoint_finder()
            self._compute_normalizer()
        raise build_no_exact_answer_error(
            f"interval bounds cannot exclude a narrow peak between the quadrature nodes of {self.axis_names}"
        )

    @property
    def _is_smooth(self) -> bool:
        """Whether the density has one mode, no discrete mixture, and no breakpoint but the peak of a likelihood."""
        plan = self._density.deduplicated.plan
        numerical_names = {name for name in plan.eliminated if plan.rules[name].is_numerical} - set(plan.conditioned)
        has_mixture = any(plan.model.nodes[name].is_integer for name in set(plan.latent) - numerical_names)
        has_breakpoint = any(self._density.critical_elements or not f.is_smooth for f in self._breakpoints.functions)
        return len(self._modes) == 1 and not has_breakpoint and not has_mixture

    def iterate_compressed_grids(self) -> Iterator[QuadratureGrid]:
        """Yield increasingly accurate substitutes for a large base grid. Each has its own error estimate."""
        bin_widths, time_cost = _BIN_WIDTHS[len(self.axes)], self._density.deduplicated.plan.time_cost
        if not bin_widths or time_cost < _MIN_COMPRESSED_COST[len(self.axes)] or not self._is_smooth:
            return
        for bin_width in bin_widths:
            if bin_width not in self._compressed_grids:
                self._compressed_grids[bin_width] = compress_grid(
                    self.grid.prune_points(), self.axes, self._modes[0], bin_width, TARGET_ERROR[len(self.axes)]
                )
            if (grid := self._compressed_grids[bin_width]) is not None:
                yield grid

    def _find_modes(self) -> list[Mode]:
        """Search the marginal density, then each discrete combination, whose narrow modes the marginal can mask."""
        modes = find_modes(partial(self._compute_log_integrand, self._order, None), self.axes, self._max_evaluations)
        density = CollapsedDensity(enumerate_scalar_variables(self._density.deduplicated.plan))
        combination_count = density.plan.combination_count
        for combination in range(combination_count if 1 < combination_count <= MAX_SEARCHED_COMBINATIONS else 0):
            log_density = partial(
                self._compute_unconstrained_log_density, partial(density.compute_combination_log_density, combination)
            )
            modes += find_modes(
                log_density, self.axes, min(self._max_evaluations // combination_count, 8_000 * len(self.axes) ** 2)
            )
        return deduplicate_modes(modes)

    def _get_reference_point(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates and standard deviations of the main mode, or else those of the starting values."""
        if self._modes:
            return self._modes[0].center, np.linalg.norm(self._modes[0].cholesky, axis=1)
        starts = [item if len(item := axis.get_start_coordinates()) else np.zeros(1) for axis in self.axes]
        quartiles = np.array([np.quantile(item, [0.25, 0.5, 0.75]) for item in starts]).T
        return quartiles[1], np.where(quartiles[2] > quartiles[0], quartiles[2] - quartiles[0], 1.0)

    def _build_breakpoint_finder(self) -> BreakpointFinder:
        plan, (center, scales) = self._density.plan, self._get_reference_point()
        supports = [Enclosure(axis.low, axis.high) for axis in self.axes]
        point = self._constrain_points(center[None])[0]
        functions = collect_critical_functions(plan.model, plan.factors, plan.axes, supports, point)
        return BreakpointFinder(functions, self.axes, center, scales)

    def _find_hidden_modes(self) -> list[Mode]:
        """Search from the breakpoints at which the density has a peak narrower than the node spacing."""
        # Given any mode, breakpoints alone resolve a window, and any peak on a single axis.
        functions = [item for item in self._breakpoints.functions if item.is_smooth or not self._modes]
        if not functions or (self._modes and len(self.axes) == 1):
            return []
        log_density = partial(self._compute_log_integrand, self._order, None)
        seeds = BreakpointFinder(functions, self.axes, *self._get_reference_point()).build_seed_points()[
            : self._max_evaluations // 100
        ]
        if len(seeds) and self._modes:
            steps = self._breakpoints.estimate_spacing(seeds) * np.eye(len(self.axes))[:, None]
            probes = np.concatenate([seeds[None], seeds + steps, seeds - steps])
            log_densities = log_density(probes.reshape(-1, len(self.axes))).reshape(len(probes), -1)
            is_significant = log_densities[0] > self._modes[0].log_density - _MAX_HIDDEN_MODE_GAP
            seeds = seeds[is_significant & (log_densities[0] > log_densities[1:].max(axis=0) + _MIN_PEAK_LOG_RATIO)]
        return find_modes(log_density, self.axes, self._max_evaluations, seeds) if len(seeds) else []

    def _compute_normalizer(self) -> None:
        integral = self.get_integral(self._order, (1,) * len(self.axes))
        if integral is not None and integral.out_of_range_mass > MAX_ERROR / 10:
            raise build_no_exact_answer_error(
                f"the posterior of {self.axis_names} has mass beyond 1e60, or too near a bound, for floating point"
            )
        if integral is None or not integral.error <= MAX_ERROR:
            error = build_no_exact_answer_error(
                f"quadrature over {self.axis_names} does not converge within {self._max_evaluations:,} evaluations"
            )
            is_exhausted = integral is None or integral.evaluation_count > self._max_evaluations
            raise (
                QuadratureCostError(*error.args) if is_exhausted and self._max_evaluations < _MAX_EVALUATIONS else error
            )
        # The rounding error of the log integral grows with its magnitude.
        self.log_normalizer, self.error = (
            integral.log_integral,
            max(integral.error, 1e-15 * (10 + abs(integral.log_integral)))
            + (self._surrogate.error if self._surrogate else 0),
        )

    def build_resolution_error(self, name: str) -> NoExactAnswerError:
        """Return the error for a variable `name` whose conditional distribution the grid does not resolve."""
        return build_no_exact_answer_error(
            f"{get_spec_name(name)} varies too rapidly with {self.axis_names} for quadrature to resolve"
        )

    def _compute_log_integrand(self, order: Sequence[int], tilt: Tilt | None, coordinates: np.ndarray) -> np.ndarray:
        coordinates = coordinates[:, np.argsort(order)]
        log_densities = self._compute_untilted(coordinates)
        return log_densities if tilt is None else log_densities + tilt(self._constrain_points(coordinates))

    def _compute_unconstrained_log_density(self, log_density: LogDensity, coordinates: np.ndarray) -> np.ndarray:
        log_densities = log_density(self._constrain_points(coordinates))
        log_densities = log_densities + sum(
            axis.compute_log_jacobian(column) for axis, column in zip(self.axes, coordinates.T, strict=True)
        )
        return np.where(log_densities < np.inf, log_densities, -np.inf)

    def _constrain_points(self, coordinates: np.ndarray) -> np.ndarray:
        return np.column_stack([axis.to_value(column) for axis, column in zip(self.axes, coordinates.T, strict=True)])

    def _build_integral(
        self,
        order: tuple[int, ...],
        subdivisions: tuple[int, ...],
        tilt: Tilt | None,
        max_visits: int,
        is_required: bool,
    ) -> AdaptiveIntegral | None:
        axes, modes = [self.axes[k] for k in order], [mode.permute_axes(order) for mode in self._modes]
        max_evaluations = (
            self._max_evaluations
            if is_required
            else min(self._max_evaluations, _MAX_OPTIONAL_TIME_COST // self._density.deduplicated.plan.time_cost)
        )
        try:
            return AdaptiveIntegral(
                partial(self._compute_log_integrand, order, tilt),
                axes,
                modes,
                self._breakpoints.permute_axes(order),
                max_evaluations,
                subdivisions,
                max_visits,
            )
        except EvaluationLimitError:
            return None

    def _build_limited_integral(
        self, order: tuple[int, ...], subdivisions: tuple[int, ...], tilt: Tilt | None, is_required: bool
    ) -> AdaptiveIntegral | None:
        """Integrate within the remaining node visits, and deduct the cost. Return None if a limit is exceeded."""
        # Half of MAX_NODE_VISITS is reserved for required integrals.
        remaining_visits = self._remaining_visits
        max_visits = (
            min(MAX_NODE_VISITS, remaining_visits)
            if is_required
            else min(_MAX_OPTIONAL_VISITS, remaining_visits - MAX_NODE_VISITS // 2)
        )
        if max_visits <= 0:
            return None
        integral = self._build_integral(order, subdivisions, tilt, max_visits, is_required)
        time_cost = 0 if integral is None else integral.evaluation_count * self._density.deduplicated.plan.time_cost
        used_visits = max(max_visits // 3, _MAX_OPTIONAL_VISITS) if integral is None else integral.visit_count
        self._remaining_visits -= used_visits + (
            0 if is_required else time_cost * _MAX_OPTIONAL_VISITS // _MAX_OPTIONAL_TIME_COST
        )
        return integral

    def get_integral(
        self, order: tuple[int, ...], subdivisions: tuple[int, ...], is_required: bool = True
    ) -> AdaptiveIntegral | None:
        """Return a cached or new integral, or None if it exceeds a cost limit.

        Args:
            order: The nesting order of the axes, outermost first.
            subdivisions: By level, the number of panels into which each initial panel is divided.
            is_required: False if the integral only improves a usable result; it then has lower cost limits.
        """
        if not self._modes:
            return None
        for was_required in (True, False):
            if (
                integral := self._integrals.get((order, subdivisions, was_required))
            ) is not None and integral.error <= MAX_ERROR:
                return integral
        if (key := (order, subdivisions, is_required)) not in self._integrals:
            self._integrals[key] = self._build_limited_integral(order, subdivisions, None, is_required)
            self._check_consistency(self._integrals[key])
        return self._integrals[key]

    def _check_consistency(self, integral: AdaptiveIntegral | None) -> None:
        """Increase `error` by any discrepancy between `integral` and `log_normalizer`, and refuse above `MAX_ERROR`."""
        if integral is not None and integral.error <= MAX_ERROR and np.isfinite(self.log_normalizer):
            self.error = max(self.error, abs(integral.log_integral - self.log_normalizer) - integral.error)
            if self.error > MAX_ERROR:
                raise build_no_exact_answer_error(
                    f"two quadrature rules over {self.axis_names} differ by {self.error:.1e} in the log integral"
                )

    @cached_property
    def grid(self) -> QuadratureGrid:
        """The base grid. Raises NoExactAnswerError if the evidence has zero density."""
        grid = self.get_refined_grid(1, True) if self.axes else SINGLE_POINT_GRID
        if grid is None:
            raise build_no_exact_answer_error(
                f"quadrature found no values of {self.axis_names} at which the evidence has positive density"
            )
        return grid

    def get_refined_grid(self, subdivision_count: int, is_required: bool) -> QuadratureGrid | None:
        """Return the grid with each initial panel divided by `subdivision_count`, or None if it does not converge."""
        if not self.log_normalizer > -np.inf:
            return None
        integral = self.get_integral(self._order, (subdivision_count,) * len(self.axes), is_required)
        if integral is None or not integral.error <= MAX_ERROR:
            return None
        if integral not in self._grids:
            self._grids[integral] = self._build_grid(integral)
        return self._grids[integral]

    def _build_grid(self, integral: AdaptiveIntegral, min_log_weight: float = _MIN_LOG_WEIGHT) -> QuadratureGrid:
        innermost, node_weights = integral.levels[-1], integral.compute_node_weights(len(self.axes) - 1)
        log_weights = (node_weights.log_weights + innermost.log_density).ravel()
        is_retained = log_weights > min_log_weight
        weights = np.exp(log_weights[is_retained])
        coarse_weights = weights * node_weights.coarse_ratios.ravel()[is_retained]
        importance = integral.compute_node_importance().ravel()[is_retained] / _PRUNING_THRESHOLDS[len(self.axes)]
        points = self._constrain_points(innermost.build_points()[is_retained])
        return QuadratureGrid(
            points,
            weights,
            coarse_weights / coarse_weights.sum(),
            node_weights.is_boundary.ravel()[is_retained],
            importance,
        )

    @cached_property
    def _sampler(self) -> RejectionSampler:
        integral = self.get_integral(self._order, (1,) * len(self.axes))
        assert integral is not None
        line_log_weights = [integral.compute_line_weights(level).log_weights for level in self._order]

        def compute_log_density(coordinates: np.ndarray) -> np.ndarray:
            return self._compute_log_integrand(self._order, None, coordinates) - self.log_normalizer

        proposal = CellProposal(integral.levels, line_log_weights)
        return RejectionSampler(proposal.draw_points, compute_log_density, self.error)

    def draw_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return independent draws of the axes, with axes (draw, axis). They are not restricted to the grid.

        Raises:
            NoExactAnswerError: If the proposal that the grid defines does not cover the density.
        """
        if not self.axes:
            return np.zeros((count, 0))
        if (coordinates := self._sampler.draw_points(count, rng)) is None:
            raise build_no_exact_answer_error(
                f"rejection sampling finds no envelope for the density of {self.axis_names}"
            )
        return self._constrain_points(coordinates)

    @cached_property
    def ray_probes(self) -> tuple[np.ndarray, np.ndarray]:
        """Values (point, axis) on axis-parallel rays from the main mode, and their log density relative to it."""
        mode, limits = self._modes[0], np.array([[axis.min_coordinate, axis.max_coordinate] for axis in self.axes]).T
        steps = np.diag(np.linalg.norm(mode.cholesky, axis=1))
        coordinates = np.vstack(mode.center + np.multiply.outer(_RAY_DISTANCES, np.vstack([steps, -steps]))).clip(
            *limits
        )
        return self._constrain_points(coordinates), self._compute_untilted(coordinates) - mode.log_density

    def integrate_tilted(self, tilt: Tilt, is_required: bool = True) -> tuple[float, float, QuadratureGrid] | None:
        """Integrate the density times exp(`tilt`), so that refinement adapts to that expectation.

        Returns:
            The posterior mean of exp(`tilt`), its relative error, and the adapted grid with untilted posterior
                weights; None if the integral does not converge.
        """
        arguments = self._order, (1,) * len(self.axes), tilt
        integral = (
            self._build_integral(*arguments, MAX_NODE_VISITS, True)
            if is_required
            else self._build_limited_integral(*arguments, False)
        )
        if integral is None or not integral.error <= MAX_ERROR:
            return None
        grid, log_mean = self._build_grid(integral, min_log_weight=-45.0), integral.log_integral - self.log_normalizer
        weight_ratios = np.exp(log_mean - tilt(grid.points))
        grid = replace(grid, weights=grid.weights * weight_ratios, coarse_weights=grid.coarse_weights * weight_ratios)
        return float(np.exp(log_mean)), integral.error + self.error, grid
