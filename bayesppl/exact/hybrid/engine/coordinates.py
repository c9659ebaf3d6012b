"""The unconstrained coordinates of cubature: a transform for each support, and non-centered group effects."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.engine.search_starts import collect_start_values
from bayesppl.exact.hybrid.model.evaluator import FactorEvaluator
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import EMPTY_INDEX, Factor, FactorKind, find_indices, slice_factor
from bayesppl.exact.hybrid.model.patterns import depends_on
from bayesppl.exact.hybrid.quadrature.mode_search import LogDensity, Mode
from bayesppl.exact.hybrid.quadrature.transforms import AxisTransform
from bayesppl.spec.ir.variables import ParametricCPD

_MAX_START_VALUES = 200
_STANDARD_START_VALUES = ndtri(np.linspace(0.02, 0.98, 25))
# The parameters that determine the scale of a location-scale family on the real line.
_SCALE_PARAMETERS = frozenset({"sigma", "tau", "lam", "beta", "b", "s"})
# Below this ratio of scale to location, a value does not determine its standardized coordinate.
_MIN_RELATIVE_SCALE = 1e-11
# In prior scales: the step of the differences that approximate a likelihood.
_DIFFERENCE_STEP = 0.1
# A likelihood with less precision than this, relative to the prior's, is ignored.
_MIN_PRECISION_RATIO = 0.2
# Within this distance of a limit in a log or logit coordinate, or in the log of an unbounded one, a point is near it.
_LIMIT_MARGIN = 2.0
# A tail is heavy if the log density drops by less than the maximum within this many standard deviations.
_TAIL_PROBE_SDS, _MAX_HEAVY_TAIL_DROP = 30.0, 22.0
_SINH_SCALE_SDS = 1.2
# Far distances: on a linear axis in standard deviations, on a log or logit axis in coordinates, and in sinh scales.
_LINEAR_PROBE_DISTANCES = np.array([1e8, 1e12])
_LOG_PROBE_DISTANCES = np.array([60.0, 100.0])
_SINH_PROBE_DISTANCES = np.array([11.0, 20.0])


class CoordinateMap:
    """A bijection from the real coordinates of cubature to the values of a density's axes.

    An axis whose prior scale depends on other axes is non-centered: its coordinate is (value - location) / scale. The
    joint density of the centered values can be unbounded as the scale tends to zero, with no mode near its mass.
    After `fit_observations`, the location and the scale are those of a Gaussian approximation of the conditional
    posterior, which also suits an axis that its data determine.

    Args:
        density: The collapsed density.
        intervals: The source of each axis's support.
        standardizes_priors: Whether every axis with a location-scale prior is non-centered. The heavy tail of such a
            prior is then parallel to its axis, where `compress_heavy_tails` finds it.

    Attributes:
        axes: The transform of each axis's support.
        start_axes: The same, with standard normal start values for the non-centered axes.
    """

    def __init__(self, density: CollapsedDensity, intervals: IntervalAnalysis, standardizes_priors: bool) -> None:
        self._density, self.standardizes_priors = density, standardizes_priors
        # The columns that have a sinh map, and its center and scale for each.
        self._sinh_columns, self._sinh_centers, self._sinh_scales = EMPTY_INDEX, np.zeros(0), np.zeros(0)
        self.axes = [
            AxisTransform(*intervals.bound_element(*element), collect_start_values(density, element, _MAX_START_VALUES))
            for element in density.plan.axes
        ]
        self._limits = np.array([[axis.min_coordinate, axis.max_coordinate] for axis in self.axes]).T
        self._non_centered = self._find_non_centered_priors()
        self._observations, self._precisions = np.zeros((2, len(self.axes)))
        self.start_axes = list(self.axes)
        for _, columns in self._non_centered:
            for column in columns:
                self.start_axes[column] = replace(self.axes[column], start_values=_STANDARD_START_VALUES)

    def _find_non_centered_priors(self) -> list[tuple[Factor, list[int]]]:
        """Return pairs of a prior and the columns of its elements. Each prior follows those of its inputs."""
        plan, priors = self._density.plan, []
        for factor in plan.factors:
            name, cpd = factor.node.name, factor.lowered_cpd.cpd
            if factor.kind is not FactorKind.DENSITY or name not in plan.conditioned or factor.node.is_integer:
                continue
            positions = np.flatnonzero(find_indices(plan.conditioned[name], factor.element_indices) >= 0)
            columns = [plan.axes.index((name, index)) for index in factor.element_indices[positions].tolist()]
            latent = [reference for reference in factor.lowered_cpd.variables if reference.name in plan.latent]
            if (
                columns
                and isinstance(cpd, ParametricCPD)
                and len(cpd.rows) == 1
                and cpd.rows[0].support_bounds == (-np.inf, np.inf)
                and all(np.isinf([self.axes[column].low, self.axes[column].high]).all() for column in columns)
                and any(
                    self.standardizes_priors or depends_on(cpd.rows[0].parameters[key], latent)
                    for key in _SCALE_PARAMETERS & {*cpd.rows[0].parameters}
                )
                and all(ref.name != name and not plan.model.nodes[ref.name].is_integer for ref in latent)
                and all(ref.name not in plan.eliminated for ref in latent)
            ):
                priors.append((slice_factor(plan.model, factor, positions), columns))
        ordered: list[tuple[Factor, list[int]]] = []
        while priors:
            pending = {factor.node.name for factor, _ in priors}
            is_ready = [all(ref.name not in pending for ref in factor.lowered_cpd.variables) for factor, _ in priors]
            if not any(is_ready):  # Sequences that read each other's previous rows stay centered.
                break
            ordered.append(priors.pop(is_ready.index(True)))
        return ordered

    def constrain_points(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values (point, axis) and the log Jacobians (point,), which are -inf beyond the limits."""
        points, log_jacobians = np.empty(coordinates.shape, order="F"), np.zeros(len(coordinates))
        coordinates = np.array(coordinates, order="F")
        if len(self._sinh_columns):
            u = (coordinates[:, self._sinh_columns] - self._sinh_centers) / self._sinh_scales
            coordinates[:, self._sinh_columns] = self._sinh_centers + self._sinh_scales * np.sinh(u)
            log_jacobians += np.log(np.cosh(u)).sum(axis=1)
        for index, (axis, column) in enumerate(zip(self.axes, coordinates.T, strict=True)):
            points[:, index] = axis.to_value(column)
            log_jacobians += axis.compute_log_jacobian(column)
        is_in_range = ((coordinates >= self._limits[0]) & (coordinates <= self._limits[1])).all(axis=1)
        for factor, columns in self._non_centered:
            ((_, prior),) = FactorEvaluator(factor, self._density.build_assignment(points)).iterate_distributions()
            precision_ratios = self._precisions[columns] * prior.scale**2
            scales = np.broadcast_to(prior.scale / np.sqrt(1 + precision_ratios), (len(points), len(columns)))
            shifts = (self._observations[columns] - prior.loc) * (precision_ratios / (1 + precision_ratios))
            points[:, columns] = prior.loc + shifts + scales * coordinates[:, columns]
            log_jacobians += np.log(scales).sum(axis=1)
            is_in_range &= (scales > _MIN_RELATIVE_SCALE * np.abs(prior.loc)).all(axis=1)
        return points, np.where(is_in_range & np.isfinite(log_jacobians), log_jacobians, -np.inf)

    def fit_observations(self, center: np.ndarray) -> bool:
        """Approximate each non-centered axis's likelihood near `center` by one Gaussian observation.

        Returns:
            Whether the map changed.
        """
        point = self.constrain_points(center[None])[0]
        for factor, columns in self._non_centered:
            ((_, prior),) = FactorEvaluator(factor, self._density.build_assignment(point)).iterate_distributions()
            scales, values = np.broadcast_to(prior.scale, (1, len(columns)))[0], point[0, columns]
            offsets = np.array([[-1.0], [0.0], [1.0]]) * (steps := _DIFFERENCE_STEP * scales)
            probes = np.tile(point, (3, len(columns), 1))
            probes[:, np.arange(len(columns)), columns] += offsets
            log_values = self._density.compute_log_density(probes.reshape(-1, len(self.axes))).reshape(3, -1)
            left, middle, right = log_values - prior.compute_log_density(values + offsets)
            precisions = (2 * middle - left - right) / steps**2
            observations = values + (right - left) / (2 * steps) / precisions
            is_informative = (precisions * scales**2 > _MIN_PRECISION_RATIO) & np.isfinite(precisions + observations)
            self._precisions[columns] = np.where(is_informative, precisions, 0)
            self._observations[columns] = np.where(is_informative, observations, 0)
        return bool(self._precisions.any())

    def compress_heavy_tails(self, log_density: LogDensity, mode: Mode) -> bool:
        """Apply a sinh map to each unbounded axis along which `log_density` decays slowly from `mode`.

        Returns:
            Whether the map changed.
        """
        sds = np.linalg.norm(mode.cholesky, axis=1)
        offsets = _TAIL_PROBE_SDS * np.vstack([np.diag(sds), -np.diag(sds)])
        drops = mode.log_density - log_density(mode.center + offsets).reshape(2, -1).max(axis=0)
        columns = np.flatnonzero((drops < _MAX_HEAVY_TAIL_DROP) & self.is_linear)
        self._sinh_columns, self._sinh_centers = columns, mode.center[columns]
        self._sinh_scales = _SINH_SCALE_SDS * sds[columns]
        return bool(len(columns))

    @property
    def is_linear(self) -> np.ndarray:
        """The mask of the axes whose value is linear in their coordinate."""
        is_unbounded = np.array([np.isinf([axis.low, axis.high]).all() for axis in self.axes])
        return is_unbounded & ~np.isin(np.arange(len(self.axes)), self._sinh_columns)

    def compute_tail_offsets(self, mode: Mode) -> np.ndarray:
        """Return two distances from `mode` along each coordinate, both far in the tail, with axes (2, axis)."""
        scales = np.linalg.norm(mode.cholesky, axis=1)
        distances = np.where(self.is_linear, np.outer(_LINEAR_PROBE_DISTANCES, scales), _LOG_PROBE_DISTANCES[:, None])
        distances[:, self._sinh_columns] = np.outer(_SINH_PROBE_DISTANCES, self._sinh_scales)
        return distances

    def is_near_limits(self, points: np.ndarray) -> np.ndarray:
        """Return the mask of the `points` (point, axis) with a value near the limits of floating point."""
        is_near = np.zeros(len(points), dtype=bool)
        for axis, (low, high), values in zip(self.axes, self._limits.T, points.T, strict=True):
            is_bounded = np.isfinite([axis.low, axis.high]).any()
            margin = _LIMIT_MARGIN if is_bounded else high * -np.expm1(-_LIMIT_MARGIN)
            coordinates = axis.to_coordinate(values)
            is_near |= (coordinates < low + margin) | (coordinates > high - margin)
        return is_near
