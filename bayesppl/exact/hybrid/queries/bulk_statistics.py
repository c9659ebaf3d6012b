"""Moments or state probabilities of many predicted elements, at a cost that hardly grows with the quadrature grid.

Each statistic is the integral of a function of the axes. Over thousands of rows these functions span a space of low
dimension, so an interpolative decomposition of their values at a few probe points expresses all of them through a
small skeleton of rows. Only the skeleton is integrated on the full grid.
"""

from collections.abc import Callable

import numpy as np

from bayesppl.errors import NoExactAnswerError
from bayesppl.exact.hybrid.engine.batch import find_prediction
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity, compute_conditional_moments
from bayesppl.exact.hybrid.engine.cubature import CubatureGrid, CubaturePosterior
from bayesppl.exact.hybrid.engine.decomposition import InferenceContext, QueryDecomposition
from bayesppl.exact.hybrid.engine.integrator import TARGET_ERROR
from bayesppl.exact.hybrid.model.nodes import find_indices
from bayesppl.exact.hybrid.model.patterns import depends_on, find_breakpoint_expressions
from bayesppl.exact.hybrid.quadrature.grid import QuadratureGrid
from bayesppl.exact.hybrid.quadrature.qmc import MAX_CUBATURE_ERROR, MIN_POINT_COUNT, TARGET_CUBATURE_ERROR
from bayesppl.exact.hybrid.quadrature.weight_statistics import STANDARD_ERROR_MULTIPLE
from bayesppl.spec.ir.variables import iter_expressions

_PROBE_COUNTS = (48, 144, 432, 1296)
# There are at least this many probes for each skeleton function, so that the residual is a test of the fit.
_MIN_OVERSAMPLING = 3
_CANDIDATE_COUNT = 128
_CHECKED_ELEMENT_COUNT = 4
# The difference allowed between a checked element and its direct result, as a multiple of the tolerance.
_CHECK_TOLERANCE_FACTOR = 30
_MAX_PROBE_CELLS = 2**25
# Beyond this many points times elements, the cubature grows only until its error is acceptable.
_MAX_CUBATURE_CELLS = 2**24
# This fraction of the elements, such as rare events, may be left to a separate pass with more points.
_MAX_DEFERRED_FRACTION = 0.25
_CHUNK_CELL_COUNT = 2**17
# The relative error allowed in a standard deviation, as a multiple of that in a standardized mean. For a rare event,
# equal tolerances would take hundreds of times as many cubature points.
_CUBATURE_SD_ERROR_FACTOR = 5.0
# Probes are drawn from this many cubature points, so that few of them coincide.
_PROBED_POINT_COUNT = 2**15

# Maps positions among the elements to their statistics (statistic, element), each from its own marginal.
type DirectMethod = Callable[[np.ndarray], np.ndarray]


def compute_bulk_statistics(
    context: InferenceContext, name: str, element_indices: np.ndarray, compute_directly: DirectMethod
) -> np.ndarray:
    """Return the state probabilities of unobserved leaf elements or, if they are numeric, their mean and sd.

    Args:
        context: The model and its quadratures.
        name: The variable.
        element_indices: Its sorted elements.
        compute_directly: Gives the skeleton, a check of the result, and any element that is left unresolved.

    Returns:
        An array with axes (statistic, element), with NaN for a moment that does not exist.
    """
    positions = np.arange(len(element_indices))
    density = _find_common_density(context, name, element_indices)
    if density is None:
        return compute_directly(positions)
    quadrature, integrands = context.get_quadrature(density), _Integrands(density, name, element_indices)
    if isinstance(quadrature, CubaturePosterior):
        # One grid for the whole skeleton makes its errors consistent, so that interpolation does not amplify them.
        def average_subset(subset: np.ndarray) -> np.ndarray:
            subset_density = _find_common_density(context, name, element_indices[subset])
            subset_integrands = _Integrands(subset_density or density, name, element_indices[subset])
            statistics = subset_integrands.convert_to_statistics(subset_integrands.average_over_cubature(quadrature))
            if 0 < (is_unresolved := np.isnan(statistics).any(axis=0)).sum() <= _MAX_DEFERRED_FRACTION * len(subset):
                statistics[:, is_unresolved] = average_subset(subset[is_unresolved])
            return statistics

        tolerance, grid = TARGET_CUBATURE_ERROR, quadrature.get_grid(min(_PROBED_POINT_COUNT, quadrature.point_count))
        means = integrands.integrate_by_interpolation(grid, tolerance, average_subset)
        if means is None:
            means = integrands.convert_from_statistics(average_subset(positions), positions)
    else:
        tolerance = max(TARGET_ERROR[len(quadrature.axes)], TARGET_ERROR[1])
        means = integrands.integrate_by_interpolation(quadrature.grid.prune_points(), tolerance, compute_directly)
    if means is None:
        return compute_directly(positions)
    statistics = integrands.convert_to_statistics(means)
    resolved = np.flatnonzero(np.isfinite(statistics).all(axis=0))
    checked = resolved[len(resolved) // (2 * _CHECKED_ELEMENT_COUNT) :: 1 + len(resolved) // _CHECKED_ELEMENT_COUNT]
    if len(checked):
        differences = integrands.convert_from_statistics(compute_directly(checked), checked) - means[:, checked]
        differences /= integrands.compute_error_scales(means[:, checked])
        if not np.abs(differences).max() <= _CHECK_TOLERANCE_FACTOR * tolerance:
            return compute_directly(positions)
    if len(unresolved := np.setdiff1d(positions, resolved)):
        statistics[:, unresolved] = compute_directly(unresolved)
    return statistics


def _find_common_density(context: InferenceContext, name: str, element_indices: np.ndarray) -> CollapsedDensity | None:
    """Return one density for all the elements if its axes are not their own, and they are continuous in these axes."""
    try:
        density = QueryDecomposition(context, {name: element_indices}).find_density(name, int(element_indices[0]))
    except NoExactAnswerError:
        return None
    assert density is not None
    plan = density.plan
    if (find_indices(density.get_peer_elements(name, int(element_indices[0])), element_indices) < 0).any():
        return None
    if plan.axes and plan.uses_cubature and not context.is_integrated(density):
        return None
    if plan.axes and not context.uses_cubature(density):
        for factor in plan.factors:
            axis_inputs = [ref for ref in factor.input_indices if any(ref.name == axis for axis, _ in plan.axes)]
            is_new = factor is find_prediction(plan, name, int(element_indices[0]))
            expressions = (*factor.lowered_cpd.selectors, *iter_expressions(factor.lowered_cpd.cpd)) if is_new else ()
            jumps = (jump for expression in expressions for jump in find_breakpoint_expressions(expression))
            if any(depends_on(jump, axis_inputs) for jump in jumps):
                return None
    return density


class _Integrands:
    """The functions of the axes whose posterior means give the statistics. Their axes are (function, element).

    They are the conditional state probabilities, or the conditional mean of the standardized value and half its second
    moment, whose error is that of the standard deviation.
    """

    def __init__(self, density: CollapsedDensity, name: str, element_indices: np.ndarray) -> None:
        self._density, self._name, self._element_indices = density, name, element_indices
        self._is_categorical = density.plan.model.nodes[name].is_categorical
        self._centers = self._scales = np.zeros(0)
        self._sd_error_factor = 1.0

    def _evaluate_moments(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the conditional means and variances (point, element); NaN where the parameters are invalid."""
        mixture = self._density.compute_conditional_mixture(points, self._name, self._element_indices)
        means, variances = compute_conditional_moments(mixture)
        total = sum((weight * distribution.is_valid).sum(axis=0) for weight, distribution in mixture)
        return np.where(np.abs(total - 1) < 1e-9, means, np.nan), variances

    def _set_standardization(self, grid: QuadratureGrid) -> None:
        self._sd_error_factor = _CUBATURE_SD_ERROR_FACTOR if isinstance(grid, CubatureGrid) else 1.0
        if not self._is_categorical:
            means, variances = self._evaluate_moments(grid.resample_points(32 if grid.points.shape[1] else 1))
            self._centers, scales = means.mean(axis=0), np.sqrt(variances.mean(axis=0) + means.var(axis=0))
            self._scales = np.where(scales > 1e-12 * np.abs(self._centers), scales, 1 + np.abs(self._centers))

    def _evaluate_functions(self, points: np.ndarray) -> np.ndarray:
        """Return the functions with axes (point, function, element)."""
        chunks, plan = [], self._density.plan
        chunk_size = max(1, _CHUNK_CELL_COUNT // (len(self._element_indices) * plan.combination_count))
        for chunk in np.split(points, range(chunk_size, len(points), chunk_size)):
            if self._is_categorical:
                table = self._density.compute_state_probabilities(chunk, self._name, self._element_indices)
                chunks.append(np.where(np.abs(table.sum(axis=0) - 1) < 1e-8, table, np.nan).swapaxes(0, 1))
            else:
                means, variances = self._evaluate_moments(chunk)
                scores = (means - self._centers) / self._scales
                chunks.append(np.stack([scores, (scores**2 + variances / self._scales**2) / 2], axis=1))
        return np.concatenate(chunks)

    def compute_error_scales(self, means: np.ndarray) -> np.ndarray:
        """Return the unit of error of each of `means`. The standardization underestimates the scale of rare events."""
        if self._is_categorical:
            return np.ones_like(means)
        variances = np.fmax(2 * means[1] - means[0] ** 2, 1)
        return np.stack([np.sqrt(variances), variances * self._sd_error_factor])

    def convert_to_statistics(self, means: np.ndarray) -> np.ndarray:
        """Convert the posterior means of the functions to the statistics."""
        if self._is_categorical:
            return (probabilities := np.maximum(means, 0)) / probabilities.sum(axis=0)
        sds = np.sqrt(np.maximum(2 * means[1] - means[0] ** 2, 0))
        return np.stack([self._centers + self._scales * means[0], self._scales * sds])

    def convert_from_statistics(self, statistics: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Invert `convert_to_statistics` for the elements at `positions`."""
        if self._is_categorical:
            return statistics
        scores = (statistics[0] - self._centers[positions]) / self._scales[positions]
        return np.stack([scores, (scores**2 + (statistics[1] / self._scales[positions]) ** 2) / 2])

    def integrate_by_interpolation(
        self, grid: QuadratureGrid, tolerance: float, compute_directly: DirectMethod
    ) -> np.ndarray | None:
        """Return the posterior means of the functions, or None if they have no small skeleton."""
        self._set_standardization(grid)
        if len(grid.points) == 1:
            return self._evaluate_functions(grid.points)[0]
        element_count = len(self._element_indices)
        for probe_count in (count for count in _PROBE_COUNTS if count * element_count <= _MAX_PROBE_CELLS):
            points, weights = _select_probes(grid, probe_count)
            values = self._evaluate_functions(points)
            is_finite = np.isfinite(values).all(axis=(0, 1))
            values[..., ~is_finite] = 0.0
            scales = self.compute_error_scales(np.tensordot(weights, values, 1)).ravel()
            matrix = values.reshape(len(points), -1)
            matrix /= scales
            matrix *= np.sqrt(weights)[:, None]
            # Like any cubature, the last attempt may stop short of the target error.
            is_last = isinstance(grid, CubatureGrid) and probe_count == _PROBE_COUNTS[-1]
            gain = _compute_averaging_gain(weights) if isinstance(grid, CubatureGrid) else 1.0
            max_residual = gain * (MAX_CUBATURE_ERROR if is_last else tolerance)
            skeleton, outliers = _select_skeleton(matrix, max_residual, len(points) // _MIN_OVERSAMPLING)
            if len(outliers) and not is_last:
                continue
            functions, elements = np.divmod(np.append(skeleton, outliers), element_count)
            positions, inverse = np.unique(elements, return_inverse=True)
            if not len(positions):
                return None
            integrals = self.convert_from_statistics(compute_directly(positions), positions)[functions, inverse]
            if not np.isfinite(integrals[: len(skeleton)]).all():
                return None
            # These probe weights integrate the skeleton exactly, and with it every function in its span.
            rule = np.linalg.lstsq(matrix[:, skeleton].T, integrals[: len(skeleton)] / scales[skeleton], rcond=1e-15)[0]
            means = rule @ matrix * scales
            means[outliers] = integrals[len(skeleton) :]
            return np.where(is_finite, means.reshape(-1, element_count), np.nan)
        return None

    def average_over_cubature(self, cubature: CubaturePosterior) -> np.ndarray:
        """Return the posterior means of the functions on the smallest sufficient prefix; NaN where none is."""
        self._set_standardization(cubature.get_grid(MIN_POINT_COUNT))
        chunk_size = max(1, 8 * _CHUNK_CELL_COUNT // len(self._element_indices))
        for point_count in cubature.list_point_counts(MIN_POINT_COUNT):
            grid, sums = cubature.get_grid(point_count), np.zeros(())
            for chunk in (slice(start, start + chunk_size) for start in range(0, len(grid.points), chunk_size)):
                values = self._evaluate_functions(grid.points[chunk])
                sums = sums + np.tensordot(values, grid.scrambled.build_weight_matrix(chunk), (0, 1))
            errors = (grid.scrambled.estimate_ratio_errors(sums) / self.compute_error_scales(sums.sum(axis=-1))).max(
                axis=0
            )
            is_costly = 4 * point_count * len(self._element_indices) > _MAX_CUBATURE_CELLS
            is_acceptable = (errors > MAX_CUBATURE_ERROR).mean() <= _MAX_DEFERRED_FRACTION
            if (is_costly and is_acceptable) or not (errors > max(cubature.error, TARGET_CUBATURE_ERROR)).any():
                break
        return np.where(errors <= MAX_CUBATURE_ERROR, sums.sum(axis=-1), np.nan)


def _select_probes(grid: QuadratureGrid, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return about `count` grid points and their importance weights. A power of the weights favors the tails."""
    probabilities = sum(power / power.sum() for power in (grid.weights, grid.weights**0.2)) / 2
    indices, counts = np.unique(
        np.random.default_rng(0).choice(len(grid.points), count, p=probabilities), return_counts=True
    )
    weights = counts * grid.weights[indices] / np.asarray(probabilities)[indices]
    return grid.points[indices], weights / weights.sum()


def _compute_averaging_gain(weights: np.ndarray) -> float:
    """Return the ratio of a residual's norm to the error of its mean over probes with these normalized `weights`.

    The skeleton acts as control variates. Fitting them deflates the residual and inflates the standard error.
    """
    return max(1.0, (1 - 1 / _MIN_OVERSAMPLING) / (STANDARD_ERROR_MULTIPLE * float(np.linalg.norm(weights))))


def _select_skeleton(matrix: np.ndarray, tolerance: float, max_rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return at most `max_rank` columns, and the columns that are farther than `tolerance` from their span."""
    from scipy.linalg import qr

    residuals, skeleton = matrix, np.zeros(0, np.intp)
    while len(pending := np.flatnonzero((norms := np.einsum("ij,ij->j", residuals, residuals)) > tolerance**2)):
        if len(skeleton) == max_rank:
            break
        by_norm = pending[np.argsort(-norms[pending])]
        candidates = np.union1d(by_norm[:_CANDIDATE_COUNT], by_norm[:: 1 + len(pending) // _CANDIDATE_COUNT])
        basis, triangular, pivots = qr(residuals[:, candidates], mode="economic", pivoting=True)
        rank = min(int(np.count_nonzero(np.abs(np.diag(triangular)) > 0.9 * tolerance)), max_rank - len(skeleton))
        skeleton = np.append(skeleton, candidates[pivots[:rank]])
        residuals = residuals - basis[:, :rank] @ (basis[:, :rank].T @ residuals)
    return skeleton, pending
