"""Cubature over the continuous axes of a collapsed density, where adaptive quadrature is too expensive."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from bayesppl.errors import NoExactAnswerError, build_no_exact_answer_error, format_name_list
from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.engine.coordinates import CoordinateMap
from bayesppl.exact.hybrid.engine.critical_points import find_critical_points
from bayesppl.exact.hybrid.engine.narrow_features import find_breakpoint_starts, find_unvisited_branch
from bayesppl.exact.hybrid.engine.search_starts import MAX_SEARCHED_COMBINATIONS, enumerate_scalar_variables
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.planner.search import MAX_CUBATURE_TIME_COST
from bayesppl.exact.hybrid.quadrature.grid import QuadratureGrid
from bayesppl.exact.hybrid.quadrature.mode_search import LogDensity, Mode
from bayesppl.exact.hybrid.quadrature.multistart import CubatureError, ModeSearch
from bayesppl.exact.hybrid.quadrature.proposal import normalize_log_weights
from bayesppl.exact.hybrid.quadrature.qmc import (
    MAX_CUBATURE_ERROR,
    MIN_POINT_COUNT,
    CubatureIntegral,
    PoorProposalError,
)
from bayesppl.exact.hybrid.quadrature.rejection import RejectionSampler
from bayesppl.exact.hybrid.quadrature.ridges import find_ridges
from bayesppl.exact.hybrid.quadrature.weight_statistics import SCRAMBLE_COUNT, STANDARD_ERROR_MULTIPLE, ScrambledWeights

# In array cells: the cost of one round of the mode search.
_SEARCH_ROUND_TIME_COST = 10_000_000
# Above this cost of one point, a control variate pays.
_MIN_EXPENSIVE_TIME_COST = 400
# A query may extend the points to this many times the number that resolves the axes.
_MAX_EXTENSION_FACTOR = 4
_MAX_INTEGRATION_COUNT = 3
# The refits of a proposal before other coordinates are tried. With a heavy-tailed ridge, they are tried at once.
_TENTATIVE_ATTEMPT_COUNT = 3
# A point with a smaller log weight, relative to the mean, lies beside a ridge and not on it.
_MIN_REACHED_LOG_RATIO = -1.0
# The critical points are located from this many modes.
_MAX_PROBED_MODES = 3
# An uncovered point is tolerated if its density times the volume of a mode is below this, which is added to the error.
_MAX_VALLEY_MASS = 5e-4
# Points this far below the largest log weight are dropped.
_MAX_LOG_WEIGHT_GAP = 45.0
# More posterior mass than this next to the limits of the coordinates indicates mass beyond them.
_MAX_MASS_AT_LIMITS = 1e-4


@dataclass(frozen=True, eq=False)
class CubatureGrid(QuadratureGrid):
    """Importance-weighted quasi-random points. `coarse_weights` use half of the scrambles."""

    scrambled: ScrambledWeights

    def prune_points(self) -> CubatureGrid:
        return self

    def estimate_mean_errors(self, values: np.ndarray) -> np.ndarray:
        return self.scrambled.estimate_mean_errors(values)


class CubaturePosterior:
    """The posterior of the axes of a collapsed density, integrated on construction.

    Args:
        density: The collapsed density, with at least one axis.
        intervals: The source of each axis's support.

    Attributes:
        axes: The transform of each axis.
        axis_names: The variable names of the axes, formatted for error messages.
        log_normalizer: The log integral; -inf if no point of positive density was found.
        error: Four standard errors: the largest among `log_normalizer` and the axes' distribution functions.
        point_count: The number of points of the full rule, a power of 2.

    Raises:
        NoExactAnswerError: If the mode search or the weights are unreliable, or the error is too large.
    """

    def __init__(self, density: CollapsedDensity, intervals: IntervalAnalysis) -> None:
        self._density, self._coordinates = density, CoordinateMap(density, intervals, False)
        self.axes = self._coordinates.axes
        self.axis_names = format_name_list(dict.fromkeys(get_spec_name(name) for name, _ in density.plan.axes))
        self.log_normalizer, self.error, self.point_count = -np.inf, 0.0, 0
        self._grids: dict[int, CubatureGrid] = {}
        if not all(axis.low < axis.high for axis in self.axes):
            return
        try:
            if (search := self._search_modes()).modes:
                self._select_coordinates(search, intervals)
        except CubatureError as error:
            raise build_no_exact_answer_error(f"cubature over {self.axis_names} is unreliable: {error}") from None

    def _select_coordinates(self, search: ModeSearch, intervals: IntervalAnalysis) -> None:
        """Integrate in the initial coordinates. If the proposal fits badly, try those that compress heavy tails."""
        try:
            self._cover_critical_points(search, is_tentative=True)
            return
        except PoorProposalError as error:
            min_log_normalizer = error.min_log_integral
        initial_coordinates, self._coordinates = self._coordinates, CoordinateMap(self._density, intervals, True)
        with suppress(CubatureError):
            if (other := self._search_modes(compresses_tails=True)).modes:
                self._cover_critical_points(other, is_tentative=True)
                # The mode search is not invariant to the coordinates, so this one could have lost a mode.
                if self.log_normalizer > min_log_normalizer:
                    return
        self._coordinates = initial_coordinates
        self._cover_critical_points(search, is_tentative=False)

    def _compute_log_integrand(self, log_density: LogDensity, coordinates: np.ndarray) -> np.ndarray:
        points, log_densities = self._coordinates.constrain_points(coordinates)
        is_in_range = log_densities > -np.inf
        if is_in_range.all():
            log_densities += log_density(points)
        elif is_in_range.any():
            log_densities[is_in_range] += log_density(points[is_in_range])
        return np.where(log_densities < np.inf, log_densities, -np.inf)

    def _search_modes(self, compresses_tails: bool = False) -> ModeSearch:
        """Search the marginal density, also from the breakpoints and from the modes of each discrete combination."""
        plan, start_axes = self._density.deduplicated.plan, self._coordinates.start_axes
        max_evaluations = _SEARCH_ROUND_TIME_COST // plan.time_cost
        log_integrand = partial(self._compute_log_integrand, self._density.compute_log_density)
        search = ModeSearch(log_integrand, start_axes, max_evaluations)
        if search.run_first_round() and (
            self._coordinates.compress_heavy_tails(log_integrand, search.modes[0])
            if compresses_tails
            else self._coordinates.fit_observations(search.modes[0].center)
        ):
            search = ModeSearch(log_integrand, start_axes, max_evaluations)
            search.run_first_round()
        enumerated = CollapsedDensity(enumerate_scalar_variables(plan))
        combination_count, extra_starts = enumerated.plan.combination_count, [np.zeros((0, len(start_axes)))]
        for combination in range(combination_count if 1 < combination_count <= MAX_SEARCHED_COMBINATIONS else 0):
            log_density = partial(enumerated.compute_combination_log_density, combination)
            combination_search = ModeSearch(
                partial(self._compute_log_integrand, log_density), start_axes, max_evaluations // combination_count
            )
            extra_starts += [mode.center[None] for mode in combination_search.run_first_round()]
        search.add_modes(np.vstack(extra_starts))
        if search.modes:
            search.add_best_starts(find_breakpoint_starts(self._density, self._coordinates, search.modes[0].center))
            search.run_until_saturated()
        return search

    def _cover_critical_points(self, search: ModeSearch, is_tentative: bool) -> None:
        """Integrate, and search again from each critical point at which the proposal misses the density."""
        plan = self._density.deduplicated.plan
        for _ in range(_MAX_INTEGRATION_COUNT):
            self._compute_integral(search.modes, is_tentative)
            modes = search.modes[:_MAX_PROBED_MODES]
            points = np.vstack([find_critical_points(plan, self._coordinates, mode) for mode in modes])
            if not len(points) or not len(points := self._integral.find_uncovered_points(points)):
                return
            known_modes = list(search.modes)
            search.add_best_starts(points)
            if search.modes == known_modes:
                # These are no peaks. In many dimensions, even a low valley between two modes has a large weight.
                log_volume = max(mode.log_mass - mode.log_density for mode in known_modes)
                log_densities = self._compute_log_integrand(self._density.compute_log_density, points)
                if (mass := float(np.exp(log_densities.max() + log_volume - self.log_normalizer))) < _MAX_VALLEY_MASS:
                    self.error += mass
                    return
                break
            search.run_until_saturated()
        raise CubatureError("an expression or a mixture component has a narrow mode that the proposal does not cover")

    def _compute_integral(self, modes: list[Mode], is_tentative: bool) -> None:
        self._main_mode = modes[0]
        log_integrand = partial(self._compute_log_integrand, self._density.compute_log_density)
        ridges = find_ridges(log_integrand, modes[0], np.flatnonzero(self._coordinates.is_linear))
        attempt_count = 0 if ridges and not self._coordinates.standardizes_priors else _TENTATIVE_ATTEMPT_COUNT
        self._integral = integral = CubatureIntegral(
            log_integrand,
            modes,
            MAX_CUBATURE_TIME_COST // self._density.deduplicated.plan.time_cost,
            self._density.deduplicated.plan.time_cost > _MIN_EXPENSIVE_TIME_COST,
            attempt_count if is_tentative else None,
        )
        self._points, self._log_ratios = self._coordinates.constrain_points(integral.points)[0], integral.log_ratios
        if (
            normalize_log_weights(self._log_ratios) @ self._coordinates.is_near_limits(self._points)
            > _MAX_MASS_AT_LIMITS
        ):
            raise CubatureError(
                "the posterior is improper, or has mass too large or too near a bound for floating point"
            )
        self.log_normalizer, self.error, self.point_count = integral.log_integral, integral.error, len(self._points)
        if ridges:
            reached = integral.points[integral.log_ratios > integral.log_integral + _MIN_REACHED_LOG_RATIO]
            log_masses = np.array([ridge.estimate_log_mass_beyond(reached) for ridge in ridges])
            self.error += float(np.exp(log_masses - self.log_normalizer).sum())
            if not self.error <= MAX_CUBATURE_ERROR:
                raise CubatureError("the density has a heavy tail along a ridge that the points do not reach")
        if name := find_unvisited_branch(self._density, self._points[: 16 * MIN_POINT_COUNT]):
            raise CubatureError(f"no point reaches one branch of a condition in {name}, which could hide a narrow mode")

    @cached_property
    def grid(self) -> CubatureGrid:
        """The full rule. Raises NoExactAnswerError if the evidence has zero density."""
        if not self.point_count:
            raise build_no_exact_answer_error(
                f"cubature found no values of {self.axis_names} at which the evidence has positive density"
            )
        return self._get_prefix_grid(self.point_count)

    def _get_prefix_grid(self, point_count: int) -> CubatureGrid:
        if point_count not in self._grids:
            if point_count > len(self._points):
                self._integral.extend_points(point_count)
                self._points = self._coordinates.constrain_points(self._integral.points)[0]
                self._log_ratios = self._integral.log_ratios
            log_ratios = self._log_ratios[:point_count]
            indices = np.flatnonzero(log_ratios > log_ratios.max() - _MAX_LOG_WEIGHT_GAP)
            weights, scramble_indices = normalize_log_weights(log_ratios[indices]), indices % SCRAMBLE_COUNT
            coarse_weights = weights * (scramble_indices % 2)
            self._grids[point_count] = CubatureGrid(
                self._points.T.take(indices, axis=1).T,
                weights,
                coarse_weights / coarse_weights.sum(),
                np.zeros(len(indices), dtype=bool),
                np.full(len(indices), np.inf),
                ScrambledWeights(weights, scramble_indices),
            )
        return self._grids[point_count]

    def list_point_counts(self, initial_count: int) -> list[int]:
        """Return increasing sizes for `get_grid`: from about `initial_count`, by factors of 4 at first, to a limit."""
        resolving_count = len(controlled[0]) if (controlled := self._integral.controlled) else self.point_count
        limit = min(_MAX_EXTENSION_FACTOR * resolving_count, self._integral.max_point_count)
        counts = [min(max(MIN_POINT_COUNT, 1 << max(initial_count.bit_length() - 1, 0)), self.point_count)]
        while 2 * counts[-1] <= limit:
            counts.append(counts[-1] * (4 if 4 * counts[-1] <= self.point_count else 2))
        return counts

    @cached_property
    def controlled_sample(self) -> tuple[np.ndarray, ScrambledWeights] | None:
        """Points (point, axis) with signed weights, for distribution functions of the axes alone; or None."""
        if self._integral.controlled is None:
            return None
        coordinates, scrambled = self._integral.controlled
        indices = np.flatnonzero(np.abs(scrambled.weights) > 1e-6 / len(coordinates))
        points = self._coordinates.constrain_points(coordinates[indices])[0]
        return points, ScrambledWeights(scrambled.weights[indices], scrambled.scramble_indices[indices])

    def get_grid(self, point_count: int) -> CubatureGrid:
        """Return the rule of the first `point_count` points. Smooth expectations need fewer points than a CDF."""
        return self.grid if point_count == self.point_count else self._get_prefix_grid(point_count)

    @cached_property
    def tail_probes(self) -> tuple[np.ndarray, np.ndarray]:
        """A near and a far point on each axis-parallel ray from the main mode, both far in the tail.

        The arrays are the values (2 * ray, axis), and the log masses per order of magnitude (2, ray).
        """
        distances, identity = self._coordinates.compute_tail_offsets(self._main_mode), np.eye(len(self.axes))
        offsets = distances[:, None] * np.vstack([identity, -identity])
        coordinates = (self._main_mode.center + offsets).reshape(-1, len(self.axes))
        log_masses = self._compute_log_integrand(self._density.compute_log_density, coordinates).reshape(2, -1)
        log_masses += np.tile(np.where(self._coordinates.is_linear, np.log(distances), 0), 2)
        is_retained = (log_masses > LOG_DENSITY_FLOOR).all(axis=0)
        return self._coordinates.constrain_points(coordinates[np.tile(is_retained, 2)])[0], log_masses[:, is_retained]

    @cached_property
    def _sampler(self) -> RejectionSampler:
        def compute_log_density(coordinates: np.ndarray) -> np.ndarray:
            return self._compute_log_integrand(self._density.compute_log_density, coordinates) - self.log_normalizer

        weights = np.exp(self._log_ratios[: self.point_count] - self.log_normalizer)
        standard_error = self.error / STANDARD_ERROR_MULTIPLE
        return RejectionSampler(self._integral.draw_proposals, compute_log_density, standard_error, weights)

    def draw_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return independent draws of the axes, with axes (draw, axis). They are not restricted to the grid.

        Raises:
            NoExactAnswerError: If the proposal does not cover the density.
        """
        if (coordinates := self._sampler.draw_points(count, rng)) is None:
            raise build_no_exact_answer_error(
                f"the cubature proposal is no envelope for the density of {self.axis_names}"
            )
        return self._coordinates.constrain_points(coordinates)[0]

    def build_resolution_error(self, name: str) -> NoExactAnswerError:
        """Return the error for a variable `name` whose posterior the points do not resolve."""
        return build_no_exact_answer_error(
            f"cubature over {self.axis_names} does not resolve the posterior of {get_spec_name(name)}"
        )
