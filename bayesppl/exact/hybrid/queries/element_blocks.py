"""Moments and mixture distributions of a numeric variable, vectorized over blocks of its elements."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from operator import itemgetter

import numpy as np

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.distributions.mixtures import Mixture
from bayesppl.exact.hybrid.engine.collapsed_density import (
    CollapsedDensity,
    MixtureComponent,
    compute_conditional_moments,
)
from bayesppl.exact.hybrid.engine.integrator import MAX_ERROR, SUBDIVISIONS, TARGET_ERROR, QuadraturePosterior
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.planner.search import MAX_MEMORY_COST
from bayesppl.exact.hybrid.quadrature.grid import QuadratureGrid
from bayesppl.exact.hybrid.queries.lazy_marginal import Moments

_BLOCK_CELL_COUNT = 2**21
_MAX_UNPRUNED_CELLS = 100_000
# A mixture within MAX_ERROR that has more components than this is not refined.
_MAX_REFINED_COMPONENTS = 100_000
# By axis count: the fraction of a converged moment that the boundary points may contribute.
_MAX_BOUNDARY_FRACTION = (1.0, 1e-9, 1e-8, 1e-5)
# A moment diverges if boundary points at the coordinate limits contribute more than this fraction.
_DIVERGENT_BOUNDARY_FRACTION = 1e-4
# The relative tolerance of a moment, as a multiple of the tolerance of a probability.
_MOMENT_TOLERANCE_FACTOR = 10
# The same on a compressed grid, whose coarse rule overstates the error less.
_COMPRESSED_TOLERANCE_FACTOR = 2
# The largest standardized deviation in a tilt, whose square is finite.
_MAX_DEVIATION = 1e150


def build_element_block(
    density: CollapsedDensity, quadrature: QuadraturePosterior, name: str, element_index: int
) -> ElementBlock:
    """Return the block of peer elements that contains `element_index`, sized to about `_BLOCK_CELL_COUNT` cells."""
    peer_indices, grid = density.get_peer_elements(name, element_index), _prune_large_grid(quadrature.grid, density, 1)
    component_count = len(grid.points) * density.plan.combination_count
    if component_count > MAX_MEMORY_COST // 4:
        raise build_no_exact_answer_error(
            f"the posterior of {get_spec_name(name)} is a mixture of {component_count:,} components, "
            f"and the limit is {MAX_MEMORY_COST // 4:,}"
        )
    block_size = max(1, _BLOCK_CELL_COUNT // component_count)
    start = int(np.searchsorted(peer_indices, element_index)) // block_size * block_size
    return ElementBlock(density, quadrature, name, peer_indices[start : start + block_size])


def _prune_large_grid(grid: QuadratureGrid, density: CollapsedDensity, element_count: int) -> QuadratureGrid:
    return (
        grid.prune_points()
        if len(grid.points) * density.plan.combination_count * element_count > _MAX_UNPRUNED_CELLS
        else grid
    )


class ElementBlock:
    """Peer elements of one variable. Methods take `index`, a position in `element_indices`."""

    def __init__(
        self, density: CollapsedDensity, quadrature: QuadraturePosterior, name: str, element_indices: np.ndarray
    ) -> None:
        self.density, self.quadrature, self.name, self.element_indices = density, quadrature, name, element_indices
        self._target_error = TARGET_ERROR[len(quadrature.axes)]
        self._compressed_mixtures: dict[QuadratureGrid, list[MixtureComponent]] = {}

    @cached_property
    def _base_mixtures(self) -> tuple[QuadratureGrid, list[MixtureComponent]]:
        grid = _prune_large_grid(self.quadrature.grid, self.density, len(self.element_indices))
        return grid, self.density.compute_conditional_mixture(grid.points, self.name, self.element_indices)

    def _iterate_compressed_mixtures(self, index: int) -> Iterator[tuple[QuadratureGrid, list[MixtureComponent]]]:
        """Yield each compressed grid with the element's conditional mixture, unless the axes determine the element."""
        density, indices, selection = self.density, self.element_indices, np.s_[..., index : index + 1]
        if density.evaluate_from_axes(self.quadrature.grid.points[:1], self.name, indices[selection]) is not None:
            return
        for grid in self.quadrature.iterate_compressed_grids():
            if grid not in self._compressed_mixtures:
                self._compressed_mixtures[grid] = density.compute_conditional_mixture(grid.points, self.name, indices)
            mixture = self._compressed_mixtures[grid]
            yield grid, [(weights[selection], item.map_parameters(itemgetter(selection))) for weights, item in mixture]

    def clear_cache(self) -> None:
        """Release the cached mixture components, which are large and can be recomputed."""
        vars(self).pop("_base_mixtures", None)
        self._compressed_mixtures.clear()

    def build_mixture(self, index: int) -> Mixture:
        """Return the mixture on the first grid that meets the target error, or else the most accurate one."""
        for compressed in self._iterate_compressed_mixtures(index):
            if (mixture := _build_element_mixture(*compressed, 0)).error <= self._target_error:
                return mixture
        best = _build_element_mixture(*self._base_mixtures, index)
        for subdivision_count in SUBDIVISIONS[len(self.quadrature.axes)]:
            if best.error <= self._target_error or (
                best.error <= MAX_ERROR and best.component_count > _MAX_REFINED_COMPONENTS
            ):
                break
            if (
                grid := self.quadrature.get_refined_grid(subdivision_count, is_required=best.error > MAX_ERROR)
            ) is not None:
                grid = _prune_large_grid(grid, self.density, 1)
                refined = _build_element_mixture(grid, self._compute_components(grid.points, index), 0)
                best = refined if refined.error < best.error else best
        return best

    def _compute_components(self, points: np.ndarray, index: int) -> list[MixtureComponent]:
        return self.density.compute_conditional_mixture(points, self.name, self.element_indices[index : index + 1])

    @cached_property
    def _base_statistics(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.stack(_integrate_moments(*self._base_mixtures), axis=1)

    def compute_moments(self, index: int) -> Moments:
        """Return the mean and the standard deviation, with None for a moment that diverges."""
        with np.errstate(all="ignore"):
            for compressed in self._iterate_compressed_mixtures(index):
                statistics = np.ravel(_integrate_moments(*compressed)).tolist()
                tolerance = _COMPRESSED_TOLERANCE_FACTOR * self._target_error
                is_converged = all(self._is_converged(statistics, order, tolerance) for order in (1, 2))
                if is_converged and np.isfinite(statistics).all():
                    return statistics[0], statistics[1] ** 0.5
        statistics = self._base_statistics[index].tolist()
        if not all(
            self._is_converged(statistics, order, _MOMENT_TOLERANCE_FACTOR * self._target_error) for order in (1, 2)
        ):
            with np.errstate(all="ignore"):
                statistics = self._refine_moments(index, statistics)
        mean, variance = statistics[:2]
        if not abs(mean) < np.inf:
            return None, None
        return mean, max(variance, 0.0) ** 0.5 if variance < np.inf else None

    def _is_converged(self, statistics: Sequence[float], order: int, tolerance: float) -> bool:
        """Test a moment in the output of `_integrate_moments`. One that is undefined has NaN errors, and passes."""
        relative_error, boundary_fraction = statistics[2 * order : 2 * order + 2]
        return not (relative_error > tolerance or boundary_fraction > _MAX_BOUNDARY_FRACTION[len(self.quadrature.axes)])

    def _refine_moments(self, index: int, base_statistics: list[float]) -> list[float]:
        """Return the mean and the variance: from the base grid if converged, else from a tilted grid, else inf."""
        moments = [np.inf, np.inf]
        for order in (1, 2):
            if self._is_converged(base_statistics, order, _MOMENT_TOLERANCE_FACTOR * self._target_error):
                moments[order - 1] = base_statistics[order - 1]
            elif base_statistics[2 * order + 1] > _DIVERGENT_BOUNDARY_FRACTION and self._is_grid_at_limits:
                break
            elif (tilted_statistics := self._integrate_tilted_moments(index, order)) and self._is_converged(
                tilted_statistics, order, np.inf
            ):
                moments[order - 1] = tilted_statistics[order - 1]
            elif self._is_converged(base_statistics, order, _MOMENT_TOLERANCE_FACTOR * MAX_ERROR):
                moments[order - 1] = base_statistics[order - 1]
            else:
                break
        return moments

    @property
    def _is_grid_at_limits(self) -> bool:
        return bool(np.abs(self._base_mixtures[0].points).max() > 1e59)

    def _integrate_tilted_moments(self, index: int, order: int) -> list[float] | None:
        """Return the statistics on a grid adapted to the moment of `order`, or None if that does not converge."""
        grid = self._base_mixtures[0]
        means, variances = compute_conditional_moments(self._compute_components(grid.points, index))
        center = _compute_weighted_median(means[:, 0], grid.weights)
        scale = _compute_weighted_median(_compute_deviations(means, variances, center)[:, 0], grid.weights) or 1.0
        max_log_tilt = order * np.log(_MAX_DEVIATION)
        if len(self.quadrature.axes) > 1:  # This saves an integral that the test for clipping below would reject.
            points, log_densities = self.quadrature.ray_probes
            if (is_relevant := log_densities > -max_log_tilt).any() and (
                self._compute_log_tilt(index, center, scale, order, points[is_relevant]) >= max_log_tilt
            ).any():
                return None
        tilted = self.quadrature.integrate_tilted(partial(self._compute_log_tilt, index, center, scale, order))
        if tilted is None or not abs(tilted[2].weights.sum() - 1) < MAX_ERROR:
            return None
        # Mass at which the tilt is clipped shows that only the clipping made the integral converge.
        log_tilts = self._compute_log_tilt(index, center, scale, order, tilted[2].points)
        tilted_weights = tilted[2].weights * np.exp(log_tilts)
        if tilted_weights[log_tilts >= max_log_tilt].sum() > 1e-9 * tilted[0]:
            return None
        return [
            float(array[0])
            for array in _integrate_moments(tilted[2], self._compute_components(tilted[2].points, index))
        ]

    def _compute_log_tilt(self, index: int, center: float, scale: float, order: int, points: np.ndarray) -> np.ndarray:
        deviations = (
            _compute_deviations(*compute_conditional_moments(self._compute_components(points, index)), center)[:, 0]
            / scale
        )
        return order * np.log(
            np.hypot(1, np.nan_to_num(deviations, nan=0, posinf=_MAX_DEVIATION).clip(max=_MAX_DEVIATION))
        )


def _build_element_mixture(grid: QuadratureGrid, components: Sequence[MixtureComponent], index: int) -> Mixture:
    rule_weights = np.stack([grid.weights, grid.coarse_weights])[:, None]
    flat_components = [
        (
            (rule_weights * weight[..., index]).reshape(2, -1),
            distribution.map_parameters(lambda array: array[..., index].ravel()),
        )
        for weight, distribution in components
    ]
    return Mixture(flat_components, tolerance=TARGET_ERROR[grid.points.shape[1]])


def _compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(values)
    return float(values[order[np.searchsorted(np.cumsum(weights[order]), weights.sum() / 2)]])


def _compute_deviations(means: np.ndarray, variances: np.ndarray, center: float | np.ndarray) -> np.ndarray:
    """Return the root mean squared deviation from `center` at each point, ignoring infinite variances."""
    return np.hypot(means - center, np.sqrt(np.where(variances < np.inf, np.abs(variances), 0.0)))


def _integrate_moments(grid: QuadratureGrid, components: Sequence[MixtureComponent]) -> tuple[np.ndarray, ...]:
    """Integrate the first two moments of each element over `grid`.

    Returns:
        Six arrays with axes (element,): the mean; the variance; and for each of these two, the relative
            difference between the full and the coarse rule, then the fraction contributed by boundary points.
    """
    means, variances = compute_conditional_moments(components)
    mean = grid.weights @ means / grid.weights.sum()
    squared_deviations, deviations = variances + (means - mean) ** 2, _compute_deviations(means, variances, mean)
    variance, mean_deviation = grid.weights @ squared_deviations, grid.weights @ deviations
    weight_differences, boundary_weights = grid.weights - grid.coarse_weights, grid.weights * grid.is_boundary
    rounding_error = 1e-6 * np.abs(mean)  # Differences on this scale are rounding error, not quadrature error.
    return (
        *(mean, variance),
        *(
            np.abs(weight_differences @ (means - mean)) / (mean_deviation + rounding_error),
            boundary_weights @ deviations / mean_deviation,
        ),
        *(
            np.abs(weight_differences @ squared_deviations) / (variance + rounding_error**2),
            boundary_weights @ squared_deviations / variance,
        ),
    )
