"""One adaptive integral for each pair of batch member and group, vectorized over the pairs.

Newton's method finds the mode and the curvature. The trapezoidal rule then runs over a sinh map around the mode,
with exponential convergence for an analytic integrand. Unlike a Gauss-Hermite rule, it reuses its nodes when it halves
the step or extends the range, and the Fourier transform of its terms estimates its error.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import methodcaller
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from bayesppl.exact.hybrid.model.evaluator import Assignment
from bayesppl.exact.hybrid.model.nodes import find_indices
from bayesppl.exact.hybrid.rules.plate_envelope import draw_under_envelope
from bayesppl.exact.hybrid.rules.plate_integrand import GroupFactors, select_members

# The sinh map is nearly linear within this many standard deviations of the mode.
_LINEAR_RANGE = 8.0
_MAX_NODE_COUNT = 600
# Newton's method continues after the minimum only for relevant batch members.
_MIN_NEWTON_ITERATIONS = 7
_MAX_NEWTON_ITERATIONS = 40
_DIFFERENCE_OFFSETS = np.array([-0.05, 0.0, 0.05])[:, None, None]
# Newton's method stops after a step below this many standard deviations.
_MAX_FINAL_STEP = 0.6
# The frequency at which the spectrum is measured, relative to the Nyquist frequency.
_TEST_FREQUENCY = 0.875
# In prior standard deviations: the points that are searched for modes of an integrand that may have several.
_SCAN_OFFSETS = 6 * np.sinh(np.linspace(-1.2, 1.2, 41))
_MAX_MODE_COUNT = 3
# A prior whose scale is smaller, relative to its location, is a point mass in floating point.
_MIN_RELATIVE_SCALE = 1e-9
_MIN_LOG_TERM = -200.0
# A table divides each step of the converged rule into this many.
_TABLE_SUBDIVISIONS = 3
_MAX_TABLE_STEPS = 768
# A table covers the nodes within this distance of the largest log term.
_TABLE_LOG_RANGE = 24.0

# Maps estimates of the log integrals (batch, group) to the mask of the batch members that need full accuracy.
type RelevanceTest = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class _Integrand:
    """The integrands in unconstrained coordinates. `low` and `high` bound the supports, with axes (batch, group)."""

    factors: GroupFactors
    assignment: Assignment
    low: np.ndarray
    high: np.ndarray

    def select_pairs(self, members: np.ndarray, groups: np.ndarray) -> _Integrand:
        if len(groups) == self.low.shape[1] and np.array_equal(members, np.arange(len(self.low))):
            return self
        pairs = np.ix_(members, groups) if len(groups) < self.low.shape[1] else members
        factors, assignment = self.factors.select_groups(groups), select_members(self.assignment, members)
        return replace(self, factors=factors, assignment=assignment, low=self.low[pairs], high=self.high[pairs])

    def constrain_coordinates(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the values at coordinates `x`, and the log Jacobian."""
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        if not (has_low | has_high).any():
            return x, 0.0
        values = np.where(has_low, self.low + np.exp(x), np.where(has_high, self.high - np.exp(-x), x))
        log_jacobians = x * (has_low.astype(float) - has_high)
        if (has_both := has_low & has_high).any():
            width = self.high - self.low
            values = np.where(has_both, self.low + width * expit(x), values)
            log_jacobians = np.where(has_both, np.log(width * expit(x) * expit(-x)), log_jacobians)
        return values, log_jacobians

    def unconstrain_values(self, values: np.ndarray) -> np.ndarray:
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        log_values = np.where(has_low, np.log(values - self.low), 0) - np.where(has_high, np.log(self.high - values), 0)
        return np.where(has_low | has_high, log_values.clip(-600, 600), values)

    def compute_log_density(self, x: np.ndarray) -> np.ndarray:
        values, log_jacobians = self.constrain_coordinates(x)
        return self.factors.compute_log_density(self.assignment, values) + log_jacobians


def _find_active_pairs(is_active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the members and groups of a rectangle that covers the mask `is_active` (batch, group)."""
    groups = np.flatnonzero(is_active.any(axis=0))
    is_selective = len(groups) < 0.75 * is_active.shape[1]
    return np.flatnonzero(is_active.any(axis=1)), groups if is_selective else np.arange(is_active.shape[1])


def _index_pairs(members: np.ndarray, groups: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray | slice, ...]:
    """Return the index of a rectangle in arrays of `shape` (batch, group). Slices avoid copies."""
    if len(groups) < shape[1]:
        return np.ix_(members, groups)
    return (members if len(members) < shape[0] else slice(None), slice(None))


def _run_newton(
    integrand: _Integrand,
    start: np.ndarray,
    start_scale: np.ndarray,
    is_active: np.ndarray,
    find_relevant: RelevanceTest,
) -> np.ndarray:
    """Maximize from `start` where `is_active`, in a trust region. Return stacked modes, scales and log densities."""
    # By pair: the best point, its scale, its log density, and the step to try next.
    state = np.stack([start, np.minimum(start_scale, 2), np.full(start.shape, -np.inf), np.zeros(start.shape)])
    is_active = is_active.copy()
    for iteration in range(_MAX_NEWTON_ITERATIONS):
        if iteration == _MIN_NEWTON_ITERATIONS and is_active.any():
            is_active &= find_relevant(state[2] + np.log(state[1]))[:, None]
        if not is_active.any():
            break
        members, groups = _find_active_pairs(is_active)
        pairs = _index_pairs(members, groups, is_active.shape)
        x, scale, best, step = block = np.ascontiguousarray(state[:, *pairs])
        probes = x + step + scale * _DIFFERENCE_OFFSETS
        left, middle, right = integrand.select_pairs(members, groups).compute_log_density(probes)
        spacing = scale * _DIFFERENCE_OFFSETS[-1]
        slope, curvature = (right - left) / (2 * spacing), (2 * middle - left - right) / spacing**2
        new_scale = np.fmax(np.fmin(1 / np.sqrt(curvature), np.where(curvature > 0, 30, 2) * scale), 1e-3 * scale)
        new_step = np.where(np.isnan(slope), 0, slope * new_scale**2)
        # On an exponential slope Newton's steps do not shrink, so they are doubled.
        new_step = np.where((new_step / step > 0.7) & (new_step / step < 2), 2 * step, new_step)
        radius = 5 * np.maximum(np.abs(step), scale)
        is_improved = (middle >= best) & np.isfinite(middle)
        is_moved, is_rescaled = is_improved & (was_active := is_active[pairs]), np.abs(np.log(new_scale / scale)) >= 3
        np.add(x, step, out=x, where=is_moved)
        np.copyto(scale, new_scale, where=is_moved)
        np.copyto(best, middle, where=is_moved)
        np.copyto(
            step, np.where(is_improved, np.maximum(np.minimum(new_step, radius), -radius), step / 3), where=was_active
        )
        is_converged = (np.abs(step) < _MAX_FINAL_STEP * scale) & ~(is_rescaled & is_improved)
        state[:, *pairs], is_active[pairs] = block, was_active & ~is_converged & np.isfinite(best)
    state[0] += np.where(np.abs(state[3]) < _MAX_FINAL_STEP * state[1], state[3], 0)
    return state[:3]


class _Location(NamedTuple):
    """By (batch, group): the sinh map's center and scale, and the range and step in u that cover every mode."""

    center: np.ndarray
    scale: np.ndarray
    min_extent: np.ndarray
    max_step: np.ndarray

    def compute_coordinates(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates at `u`, and the log of their derivative over `scale`."""
        growth = np.exp(u / _LINEAR_RANGE)  # One exponential is several times faster than sinh and cosh.
        decay = 1 / growth
        return self.center + self.scale * (_LINEAR_RANGE / 2 * (growth - decay)), np.log((growth + decay) / 2)


def _build_scan(integrand: _Integrand, center: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted coordinates (node, batch, group) over the prior and every steep sigmoid, and a scale for each."""
    scan = center + scale * _SCAN_OFFSETS[:, None, None]
    transitions = integrand.unconstrain_values(integrand.factors.locate_transitions(integrand.assignment))
    if not len(transitions):
        return scan, np.broadcast_to(scale / 3, scan.shape)
    scan = np.sort(np.concatenate([scan, transitions]), axis=0)
    # A repeated coordinate would be a local maximum on a rising slope, so it moves to the end as NaN.
    scan = np.sort(np.where(np.diff(scan, axis=0, append=np.inf) > 1e-9 * scale, scan, np.nan), axis=0)
    return scan, np.fmin(np.diff(scan, axis=0, append=np.inf), scale) / 3


def _locate_modes(
    integrand: _Integrand, center: np.ndarray, scale: np.ndarray, is_unimodal: bool, find_relevant: RelevanceTest
) -> _Location:
    """Search from the prior's `center` and `scale`; for several possible modes, from the maxima of a scan."""
    if is_unimodal:
        x, sd, _ = _run_newton(integrand, center, scale, np.isfinite(center + scale), find_relevant)
        return _Location(x, sd, np.zeros(x.shape), np.full(x.shape, np.inf))
    scan, start_scales = _build_scan(integrand, center, scale)
    log_values = np.fmax(integrand.compute_log_density(scan), -np.inf)
    padded = np.pad(log_values, ((1, 1), (0, 0), (0, 0)), constant_values=-np.inf)
    log_values[(log_values <= padded[:-2]) | (log_values < padded[2:])] = -np.inf
    ranked = np.argsort(-log_values, axis=0)[:_MAX_MODE_COUNT]

    def select_relevant(log_integrals: np.ndarray) -> np.ndarray:
        return find_relevant(np.fmax(log_integrals, log_values.max(axis=0) + np.log(scale) - 3))

    x, sd, log_density = np.stack(
        [
            _run_newton(integrand, start, start_scale, np.isfinite(values), select_relevant)
            for start, start_scale, values in zip(
                *(np.take_along_axis(array, ranked, 0) for array in (scan, start_scales, log_values)), strict=True
            )
        ],
        axis=1,
    )
    log_masses = log_density + np.log(sd)
    is_significant = log_masses > log_masses.max(axis=0) - _TABLE_LOG_RANGE
    narrowest = np.where(is_significant, sd, np.inf).argmin(axis=0)[None]
    center, scale = (np.take_along_axis(array, narrowest, 0)[0] for array in (x, sd))
    u = np.arcsinh(np.abs(x - center) / scale / _LINEAR_RANGE)
    return _Location(
        center,
        scale,
        np.where(is_significant, _LINEAR_RANGE * u, 0).max(axis=0),
        np.where(is_significant, sd / scale / np.cosh(u), np.inf).min(axis=0),
    )


class TrapezoidIntegrals:
    """The integrals of all groups for a batch, computed on construction.

    Args:
        factors: The integrands, which must be analytic.
        assignment: The batch.
        tolerance: The relative error allowed in one integral.
        is_unimodal: Whether each integrand provably has one mode.
        find_relevant: Selects the batch members to refine.

    Attributes:
        log_integrals: Axes (batch, group).
        errors: Estimated relative errors, at most 1, with the same axes.
    """

    def __init__(
        self,
        factors: GroupFactors,
        assignment: Assignment,
        tolerance: float,
        is_unimodal: bool,
        find_relevant: RelevanceTest,
    ) -> None:
        low = factors.evaluate_prior(assignment, lambda prior: prior.get_support()[0])
        high = factors.evaluate_prior(assignment, lambda prior: prior.get_support()[1])
        self._integrand = integrand = _Integrand(factors, assignment, low, high)
        below, center, above = (
            integrand.unconstrain_values(factors.evaluate_prior(assignment, methodcaller("compute_quantile", level)))
            for level in ndtr([-1, 0, 1])
        )
        scale = (above - below) / 2
        self._is_point_mass = scale <= _MIN_RELATIVE_SCALE * (np.abs(center) + (np.isfinite(low) | np.isfinite(high)))
        self._prior_center = center
        self._location = _locate_modes(
            integrand, center, np.where(self._is_point_mass, np.nan, scale), is_unimodal, find_relevant
        )
        self.log_integrals, self.errors = np.empty(center.shape), np.empty(center.shape)
        self._steps = np.zeros(center.shape)
        if self._is_point_mass.any():
            values = integrand.constrain_coordinates(center[None])[0]
            log_values = factors.compute_log_density(assignment, values) - factors.compute_log_density(
                assignment, values, True
            )
            self.log_integrals = np.fmax(log_values[0], -np.inf)
        # For each refinement: its members, groups and nodes, its terms (node, member, group), and their log scale.
        self._rules: list[tuple[np.ndarray, ...]] = []
        self._compute_integral(tolerance, find_relevant)

    def _compute_integral(self, tolerance: float, find_relevant: RelevanceTest) -> None:
        """Refine the rectangle of unconverged pairs. The error is at most the spectrum's squared amplitude."""
        radius = math.sqrt(-2 * math.log(tolerance))
        step = 0.85 * _TEST_FREQUENCY * math.pi * math.sqrt(2) / radius
        half_count = math.ceil(_LINEAR_RANGE * math.asinh((radius + 0.8) / _LINEAR_RANGE) / step)
        integrand, location = self._integrand, self._location
        members, groups = np.arange(len(location.center)), np.arange(location.center.shape[1])
        u, log_values = np.zeros(0), np.zeros((0, *location.center.shape))
        added = step * np.arange(-half_count, half_count + 1)
        while True:
            coordinates, log_derivatives = location.compute_coordinates(added[:, None, None])
            added_log_values = integrand.compute_log_density(coordinates) + log_derivatives
            order = np.argsort(np.append(u, added))
            u, log_values = (
                np.append(u, added)[order],
                np.concatenate([log_values, added_log_values])[order] if len(u) else added_log_values,
            )
            maxima = np.fmax.reduce(log_values, axis=0)
            terms, phases = log_values - maxima, _TEST_FREQUENCY * math.pi / step * u
            np.exp(np.fmax(terms, _MIN_LOG_TERM, out=terms), out=terms)
            self._rules.append((members, groups, u, terms, maxima))
            totals, real, imaginary = np.tensordot([np.ones(len(u)), np.cos(phases), np.sin(phases)], terms, 1)
            step_errors = np.where(step > location.max_step, 1, (real**2 + imaginary**2) / totals**2)
            # Each tail is bounded by a geometric series.
            tail_errors = terms[[0, -1]] / np.maximum(terms[[1, -2]] / terms[[0, -1]] - 1, 1e-3) / totals
            tail_errors = np.where(u[-1] < location.min_extent, 1, tail_errors)
            pairs, is_positive = _index_pairs(members, groups, self.errors.shape), maxima > -np.inf
            log_integrals = np.where(is_positive, maxima + np.log(totals * step * location.scale), -np.inf)
            self.log_integrals[pairs] = np.where(self._is_point_mass[pairs], self.log_integrals[pairs], log_integrals)
            self.errors[pairs] = np.where(is_positive, np.fmin(step_errors + tail_errors.sum(axis=0), 1), 0)
            is_resolved = (step_errors <= tolerance) | ~is_positive | (len(u) > _MAX_NODE_COUNT)
            self._steps[pairs] = np.maximum(self._steps[pairs], step * is_resolved)
            is_refinable = is_positive
            if len(u) == 2 * half_count + 1:
                is_refinable = is_positive & find_relevant(self.log_integrals)[:, None]
            is_truncated, is_coarse = (tail_errors > tolerance) & is_refinable, (step_errors > tolerance) & is_refinable
            if len(u) > _MAX_NODE_COUNT or not (is_active := is_truncated.any(axis=0) | is_coarse).any():
                return
            if is_truncated.any():
                offsets = step * np.arange(1, len(u) // 4 + 1)
                added = np.concatenate([u[0] - offsets, u[-1] + offsets])
            else:
                added, step = u[:-1] + step / 2, step / 2
            active_members, active_groups = _find_active_pairs(is_active)
            pairs = np.ix_(active_members, active_groups)
            integrand, location = (
                integrand.select_pairs(active_members, active_groups),
                _Location(*(array[pairs] for array in location)),
            )
            members, groups, log_values = members[active_members], groups[active_groups], log_values[:, *pairs]

    @cached_property
    def _ranges(self) -> np.ndarray:
        """The interval in u that holds the mass of each pair, with axes (side, batch, group)."""
        ranges = np.empty((2, *self.errors.shape))
        for members, groups, u, terms, _ in self._rules:
            is_covered, step = terms > math.exp(-_TABLE_LOG_RANGE), u[1] - u[0]
            ranges[:, *np.ix_(members, groups)] = (
                u[is_covered.argmax(axis=0)] - step,
                u[::-1][is_covered[::-1].argmax(axis=0)] + step,
            )
        return ranges

    def tabulate_posteriors(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return values and normalized densities (node, batch, group), at equal steps of the sinh map."""
        integrand = self._integrand.select_pairs(np.arange(len(self.errors)), groups)
        location = _Location(*(array[:, groups] for array in self._location))
        start, end = self._ranges[..., groups]
        step_count = min(_TABLE_SUBDIVISIONS * ((end - start) / self._steps[:, groups]).max(), _MAX_TABLE_STEPS)
        positions = np.linspace(0, 1, 2 * math.ceil(step_count / 2) + 1)
        coordinates, log_derivatives = location.compute_coordinates(start + (end - start) * positions[:, None, None])
        log_values = integrand.compute_log_density(coordinates) + log_derivatives
        is_point_mass = self._is_point_mass[:, groups]
        log_values = np.where(is_point_mass, -200 * (positions[:, None, None] - 0.5) ** 2, log_values)
        terms = np.exp(np.fmax(log_values - np.fmax.reduce(log_values, axis=0), _MIN_LOG_TERM))
        values = integrand.constrain_coordinates(np.where(is_point_mass, self._prior_center[:, groups], coordinates))[0]
        return values, terms / terms.sum(axis=0)

    def draw_values(self, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return independent draws (draw, group) given the batch `members` (draw,), each from its pair's last rule."""
        coordinates, is_pending = self._prior_center[members], ~self._is_point_mass[members]
        for rule_members, groups, u, terms, maxima in reversed(self._rules):
            rows = find_indices(rule_members, members)
            draws = np.flatnonzero((rows >= 0) & is_pending[:, groups].any(axis=1))
            if len(draws):
                pairs, rule_pairs = np.ix_(draws, groups), np.ix_(members[draws], groups)
                drawn = draw_under_envelope(
                    partial(self._compute_log_terms, members[draws], groups),
                    u,
                    terms[:, rows[draws]],
                    maxima[rows[draws]],
                    is_pending[pairs],
                    rng,
                )
                location = _Location(*(array[rule_pairs] for array in self._location))
                coordinates[pairs] = np.where(
                    is_pending[pairs], location.compute_coordinates(drawn)[0], coordinates[pairs]
                )
                is_pending[pairs] = False
        integrand = self._integrand.select_pairs(members, np.arange(coordinates.shape[1]))
        return integrand.constrain_coordinates(coordinates)[0]

    def _compute_log_terms(
        self, members: np.ndarray, groups: np.ndarray, rows: np.ndarray, u: np.ndarray
    ) -> np.ndarray:
        """Return the log integrand in u at `u` (row, group), for the batch members `members[rows]`."""
        location = _Location(*(array[np.ix_(members[rows], groups)] for array in self._location))
        coordinates, log_derivatives = location.compute_coordinates(u[None])
        return (self._integrand.select_pairs(members[rows], groups).compute_log_density(coordinates) + log_derivatives)[
            0
        ]
