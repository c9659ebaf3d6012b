"""Marginals as weighted averages of conditional posteriors, for cubature and for tabulated group effects."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bayesppl.exact.hybrid.distributions.base import PointMass
from bayesppl.exact.hybrid.distributions.mixtures import Mixture, UnivariateDistribution
from bayesppl.exact.hybrid.distributions.tabulated import GridMixture, WeightedSample
from bayesppl.exact.hybrid.engine.batch import find_prediction, get_input_element
from bayesppl.exact.hybrid.engine.collapsed_density import (
    CollapsedDensity,
    MixtureComponent,
    compute_conditional_moments,
)
from bayesppl.exact.hybrid.engine.cubature import CubatureGrid, CubaturePosterior
from bayesppl.exact.hybrid.engine.integrator import MAX_ERROR, QuadraturePosterior
from bayesppl.exact.hybrid.model.nodes import EMPTY_INDEX, ElementKey, find_indices, slice_factor
from bayesppl.exact.hybrid.quadrature.grid import QuadratureGrid
from bayesppl.exact.hybrid.quadrature.qmc import MAX_CUBATURE_ERROR, TARGET_CUBATURE_ERROR
from bayesppl.exact.hybrid.quadrature.weight_statistics import PROBE_LEVELS, SCRAMBLE_COUNT, ScrambledWeights
from bayesppl.exact.hybrid.queries.lazy_marginal import Moments

# In array cells: the cost of the first grid for a block, and the size of its conditional mixtures.
_INITIAL_TIME_COST = 10_000_000
_BLOCK_CELL_COUNT = 2**21
_MAX_INITIAL_POINTS = 2**15
# Moments are not refined past this, since one that diverges never meets the target.
_MAX_MOMENT_POINTS = 30_000
_TABLE_SAMPLE_SIZE = 2048
_MAX_MIXTURE_CELLS = 2**24
# Error estimates are noisy, so a query needs more points only if it exceeds the target by this factor.
_ERROR_SLACK = 1.25
# The lightest quadrature points, with this total importance, are dropped.
_DROPPED_MASS = 1e-7
# The tail index of a moment's terms is estimated from this many points, and must exceed 1 by a margin.
_TAIL_POINT_COUNT = 200
_MIN_TAIL_INDEX = 1.2
# A moment is finite if the most extreme tenth of those points contributes less than this fraction.
_MIN_TAIL_FRACTION = 1e-3
# A moment diverges if its log mass per order of magnitude falls by less than this between two tail probes.
_MAX_DIVERGENT_DECAY = 0.1
# Only points this many median deviations from the mean count as extreme.
_MIN_TAIL_DEVIATION = 40.0
# A moment diverges if the boundary of the quadrature grid, or of a table, contributes more than this fraction.
_MAX_BOUNDARY_FRACTION = 1e-4


def find_tabulated_input(density: CollapsedDensity, name: str, element_index: int) -> ElementKey | None:
    """Return the element, or the input of a prediction, if a rule tabulates its conditional posterior."""
    plan, elements = density.plan, [(name, element_index)]
    if factor := find_prediction(plan, name, element_index):
        position = int(find_indices(factor.element_indices, np.array([element_index]))[0])
        elements = [get_input_element(factor, reference, position) for reference in plan.eliminated_inputs[factor]]
    for input_name, index in elements:
        if index in plan.eliminated.get(input_name, EMPTY_INDEX) and plan.rules[input_name].is_numerical:
            return input_name, index
    return None


def _restrict_to_group(density: CollapsedDensity, group: ElementKey, element: ElementKey) -> CollapsedDensity:
    """Return a density with only the factors of `group`, which gives the same conditional posterior of `element`."""
    plan, (name, index) = density.plan, group
    if plan.enumerated:  # The other groups determine the weights of the combinations.
        return density
    source = density.deduplicated.plan if name not in density.deduplicated.plan.row_counts else plan
    factors = []
    for factor, (reference, *_) in source.step_by_variable[name].problem.density_factors.items():
        is_member = np.broadcast_to(factor.input_indices[reference] == index, factor.element_indices.shape)
        if reference.name == name and is_member.any():
            factors.append(slice_factor(plan.model, factor, np.flatnonzero(is_member)))
    if prediction := find_prediction(plan, *element):
        positions = find_indices(prediction.element_indices, np.array([element[1]]))
        factors.append(slice_factor(plan.model, prediction, positions))
    latent = {key: plan.conditioned[key] for key in plan.latent if key in plan.conditioned}
    latent[name] = np.union1d(latent.get(name, EMPTY_INDEX), [index])
    return CollapsedDensity(replace(plan, factors=factors, latent=latent))


def build_averaged_block(
    density: CollapsedDensity, quadrature: QuadraturePosterior | CubaturePosterior, name: str, element_index: int
) -> AveragedBlock:
    """Return the block of peer elements that contains `element_index`."""
    if group := find_tabulated_input(density, name, element_index):
        density = _restrict_to_group(density, group, (name, element_index))
        return AveragedBlock(
            density,
            quadrature,
            name,
            np.array([element_index]),
            is_tabulated=not density.plan.model.nodes[group[0]].is_integer,
        )
    peer_indices = density.get_peer_elements(name, element_index)
    block_size = max(1, _BLOCK_CELL_COUNT // (_MAX_INITIAL_POINTS * density.plan.combination_count))
    if (
        (node := density.plan.model.nodes[name]).is_integer
        or node.is_deterministic
        or name not in density.plan.eliminated
    ):
        block_size = 1
    start = int(np.searchsorted(peer_indices, element_index)) // block_size * block_size
    return AveragedBlock(density, quadrature, name, peer_indices[start : start + block_size], is_tabulated=False)


class AveragedBlock:
    """Peer elements of one variable. Methods take `index`, a position in `element_indices`.

    Attributes:
        max_error: A distribution with a larger error must be refused.
        moment_errors: By index, the cubature errors of the moments that `compute_moments` has returned.
    """

    def __init__(
        self,
        density: CollapsedDensity,
        quadrature: QuadraturePosterior | CubaturePosterior,
        name: str,
        element_indices: np.ndarray,
        is_tabulated: bool,
    ) -> None:
        self.density, self.quadrature, self.name, self.element_indices = density, quadrature, name, element_indices
        self._is_tabulated, self._node = is_tabulated, density.plan.model.nodes[name]
        self.moment_errors: dict[int, tuple[float, float]] = {}
        is_cubature = isinstance(quadrature, CubaturePosterior)
        self.max_error = MAX_CUBATURE_ERROR if is_cubature else MAX_ERROR
        self._target_error = (
            _ERROR_SLACK * max(TARGET_CUBATURE_ERROR, quadrature.error) if is_cubature else MAX_ERROR / 5
        )

    def _iterate_grids(self) -> Iterator[QuadratureGrid]:
        """Yield grids of increasing accuracy."""
        if isinstance(self.quadrature, QuadraturePosterior):
            yield _drop_light_points(self.quadrature.grid)
            if (refined := self.quadrature.get_refined_grid(2, is_required=False)) is not None:
                yield _drop_light_points(refined)
            return
        first_points = self.quadrature.grid.points[:1]
        if self.density.evaluate_from_axes(first_points, self.name, self.element_indices) is not None:
            yield from map(self.quadrature.get_grid, self.quadrature.list_point_counts(self.quadrature.point_count))
            return
        mixture = self.density.compute_conditional_mixture(first_points, self.name, self.element_indices[:1])
        component_count = sum(len(weights) for weights, _ in mixture)
        initial_count = min(
            _INITIAL_TIME_COST // self.density.plan.time_cost, 8 * _MAX_INITIAL_POINTS // (7 + component_count)
        )
        for attempt, point_count in enumerate(self.quadrature.list_point_counts(initial_count)):
            if not attempt or point_count * component_count <= _MAX_MIXTURE_CELLS:
                yield self.quadrature.get_grid(point_count)

    @cached_property
    def _base_mixtures(self) -> list[MixtureComponent]:
        points = next(self._iterate_grids()).points
        return self.density.compute_conditional_mixture(points, self.name, self.element_indices)

    def clear_cache(self) -> None:
        """Release the cached mixture components, which are large and can be recomputed."""
        vars(self).pop("_base_mixtures", None)

    def _iterate_mixtures(self, index: int) -> Iterator[tuple[QuadratureGrid, list[MixtureComponent]]]:
        """Yield each grid with the element's conditional mixture, whose arrays have axes (component, point, 1)."""
        selection = slice(index, index + 1)
        for attempt, grid in enumerate(self._iterate_grids()):
            if attempt:
                indices = self.element_indices[selection]
                yield grid, self.density.compute_conditional_mixture(grid.points, self.name, indices)
            else:
                yield (
                    grid,
                    [
                        (weights[..., selection], distribution.map_parameters(lambda array: array[..., selection]))
                        for weights, distribution in self._base_mixtures
                    ],
                )

    @np.errstate(all="ignore")
    def compute_moments(self, index: int) -> Moments:
        """Return the mean and the standard deviation, with None for one that diverges."""
        for grid, mixture in self._iterate_mixtures(index):
            means, variances = (array[:, 0] for array in compute_conditional_moments(mixture))
            mean = float(grid.weights @ means / grid.weights.sum())
            squares = np.abs(variances) + (means - mean) ** 2
            deviations = np.where(np.isfinite(squares), np.sqrt(squares), np.abs(means - mean))
            scales = np.array([grid.weights @ deviations, grid.weights @ squares])
            errors = grid.estimate_mean_errors(np.stack([means - mean, squares]))
            if not errors[0] > 4 * self._target_error * scales[0] or len(grid.points) > _MAX_MOMENT_POINTS:
                break
        is_finite = [
            scale == 0 or self._is_moment_finite(grid, mixture, mean, order, terms)
            for order, terms, scale in zip((1, 2), (deviations, squares), scales, strict=True)
        ]
        is_finite = [*(np.array(is_finite) & ~self._find_growing_moments(index, mean))]
        sd = float(np.sqrt(scales[1]))
        if isinstance(grid, CubatureGrid):
            self.moment_errors[index] = float(errors[0]), float(errors[1] / (2 * sd)) if sd else 0.0
        return mean if is_finite[0] else None, sd if all(is_finite) else None

    def _find_growing_moments(self, index: int, mean: float) -> np.ndarray:
        """Return for orders 1 and 2 whether a moment's integrand fails to decay along an axis, so that it diverges."""
        if (
            self._is_tabulated
            or not isinstance(self.quadrature, CubaturePosterior)
            or not len((probes := self.quadrature.tail_probes)[0])
        ):
            return np.zeros(2, dtype=bool)
        (points, log_masses), indices = probes, self.element_indices[index : index + 1]
        means, variances = compute_conditional_moments(
            self.density.compute_conditional_mixture(points, self.name, indices)
        )
        deviations = np.hypot(means - mean, np.sqrt(np.nan_to_num(variances, posinf=0))).reshape(2, -1)
        growth = np.diff(log_masses, axis=0) + np.array([[1], [2]]) * np.diff(np.log(deviations), axis=0)
        return np.asarray(((growth > -_MAX_DIVERGENT_DECAY) & np.isfinite(growth)).any(axis=1))

    def _is_moment_finite(
        self,
        grid: QuadratureGrid,
        mixture: Sequence[MixtureComponent],
        mean: float,
        order: int,
        terms: np.ndarray,
    ) -> bool:
        """Test the absolute moment of `order`, whose conditional values are `terms` (point,), for convergence."""
        contributions = grid.weights * terms
        boundary_contribution = contributions @ grid.is_boundary
        if self._is_tabulated and not self._node.is_integer:
            for weights, distribution in mixture:
                last = len(weights) - 1 - (weights[::-1] > 0).argmax(axis=0)
                node_terms = weights * np.abs(distribution.compute_moments()[0] - mean) ** order
                end_terms = np.take_along_axis(node_terms, np.stack([0 * last, last]), 0)[..., 0]
                boundary_contribution += np.nansum(end_terms, axis=0) @ grid.weights
        if not boundary_contribution <= _MAX_BOUNDARY_FRACTION * contributions.sum() < np.inf:
            return False
        return not isinstance(grid, CubatureGrid) or _has_finite_mean(terms, grid.scrambled, _MIN_TAIL_DEVIATION**order)

    def build_mixture(self, index: int) -> UnivariateDistribution:
        """Return the distribution on the first grid that meets the target error, or else on the last."""
        if (controlled := self._build_controlled_distribution(index)) and controlled.error <= self._target_error:
            return controlled
        for grid, mixture in self._iterate_mixtures(index):
            distribution = self._build_distribution(grid, mixture)
            if distribution.error <= self._target_error:
                break
        return distribution

    def _build_controlled_distribution(self, index: int) -> UnivariateDistribution | None:
        """Return the distribution of a function of the axes from cubature's control variate, if there is one."""
        if not isinstance(self.quadrature, CubaturePosterior) or (sample := self.quadrature.controlled_sample) is None:
            return None
        values = self.density.evaluate_from_axes(sample[0], self.name, self.element_indices[index : index + 1])
        if values is None or np.isnan(values := np.broadcast_to(values, (len(sample[0]), 1))[:, 0]).any():
            return None
        return _build_sample_distribution(values, sample[1])

    def _build_distribution(self, grid: QuadratureGrid, mixture: Sequence[MixtureComponent]) -> UnivariateDistribution:
        (weights, first), is_discrete = mixture[0], all(isinstance(item, PointMass) for _, item in mixture)
        if is_discrete and len(mixture) == 1 and self._is_tabulated and not self._node.is_integer:
            return _interpolate_tables(grid, first.loc[..., 0], weights[..., 0], self.density.plan.combination_count)
        if is_discrete and len(mixture) == len(weights) == 1 and isinstance(grid, CubatureGrid):
            values, masses = first.loc[0, :, 0], weights[0, :, 0]
            if (masses == 1).all() and not np.isnan(values).any():
                return _build_sample_distribution(values, grid.scrambled)
        flat_components = [
            ((weights[..., 0] * grid.weights).ravel(), item.map_parameters(np.ravel)) for weights, item in mixture
        ]
        distribution: UnivariateDistribution
        if is_discrete:
            values = np.concatenate([item.loc for _, item in flat_components]).astype(float)
            flat_weights = np.concatenate([weights for weights, _ in flat_components])
            distribution = WeightedSample(values, flat_weights)
            probes = np.unique(distribution.compute_quantile(PROBE_LEVELS, False))
            undefined_mass = float(flat_weights @ np.isnan(values))
        else:
            distribution = Mixture([(np.stack([w, w]), item) for w, item in flat_components], MAX_ERROR / 50)
            probes, undefined_mass = distribution.compute_quantile(PROBE_LEVELS[1::2], self._node.is_integer), 0.0
        for probe in probes:
            terms = [np.where(weights > 0, weights * item.compute_cdf(probe), 0.0)[..., 0] for weights, item in mixture]
            error = undefined_mass + float(
                grid.estimate_mean_errors(np.sum([term.sum(axis=0) for term in terms], axis=0)[None])[0]
            )
            if self._is_tabulated and self.density.plan.combination_count == 1 and len(terms[0]) > 1:
                # The difference between the even and the odd nodes of the table.
                error += abs(sum(term[::2].sum(axis=0) - term[1::2].sum(axis=0) for term in terms) @ grid.weights)
            distribution.error = max(distribution.error, error)
        return distribution


def _build_sample_distribution(values: np.ndarray, scrambled: ScrambledWeights) -> WeightedSample:
    distribution = WeightedSample(values, scrambled.weights)
    distribution.error = scrambled.estimate_cdf_error(values)
    return distribution


def _has_finite_mean(terms: np.ndarray, scrambled: ScrambledWeights, min_ratio: float) -> bool:
    """Test the weighted Hill estimate of the tail index of `terms`, if they reach `min_ratio` times their median."""
    weights, min_extreme = scrambled.weights, min_ratio * scrambled.estimate_quantiles(terms, np.array([0.5]))[0]
    if terms.max() <= min_extreme:
        return True
    tail_size = min(_TAIL_POINT_COUNT, len(terms) // 20 + 1)
    tail = np.argpartition(-terms, tail_size - 1)[:tail_size]
    tail = tail[np.argsort(-terms[tail])]
    extreme = tail[: len(tail) // 10 + 1]
    extreme = extreme[terms[extreme] > min_extreme]
    if weights[extreme] @ terms[extreme] <= _MIN_TAIL_FRACTION * (weights @ terms):
        return True
    return not np.average(np.log(terms[tail] / terms[tail[-1]]), weights=weights[tail]) > 1 / _MIN_TAIL_INDEX


def _interpolate_tables(
    grid: QuadratureGrid, values: np.ndarray, masses: np.ndarray, combination_count: int
) -> GridMixture:
    """Return the mixture of tables with axes (node * combination, point). Half the nodes give 16 times the error."""
    values, masses = (array.reshape(-1, combination_count * len(grid.weights)) for array in (values, masses))
    probabilities = masses.sum(axis=0)
    weights = probabilities * np.tile(grid.weights, combination_count)
    values, masses = (array if np.isfinite(array).all() else np.nan_to_num(array) for array in (values, masses))
    distribution = GridMixture(values, masses, weights)
    probes = distribution.estimate_quantile(PROBE_LEVELS[::2])
    cdfs = distribution.compute_component_cdfs(probes)
    outer_errors = grid.estimate_mean_errors((cdfs * probabilities).reshape(len(probes), combination_count, -1).sum(1))
    # The interpolation error is an average over the tables, which a systematic sample of them estimates.
    sample = np.cumsum(weights).searchsorted((np.arange(_TABLE_SAMPLE_SIZE) + 0.5) / _TABLE_SAMPLE_SIZE * weights.sum())
    coarse = GridMixture(values[::2, sample], masses[::2, sample], np.full(len(sample), 1 / len(sample)))
    table_errors = np.abs(cdfs[:, sample].mean(axis=1) - coarse.compute_cdf(probes)) / 4
    distribution.error = float((outer_errors + table_errors).max())
    return distribution


def _drop_light_points(grid: QuadratureGrid) -> QuadratureGrid:
    """Drop the points that contribute least to the mass and the moments, and mark the next as the boundary."""
    cumulative_importance = np.cumsum(np.sort(grid.importance))
    threshold = np.sort(grid.importance)[
        np.searchsorted(cumulative_importance, _DROPPED_MASS * cumulative_importance[-1])
    ]
    is_retained = grid.importance >= threshold
    weights, coarse_weights = grid.weights[is_retained], grid.coarse_weights[is_retained]
    return QuadratureGrid(
        grid.points[is_retained],
        weights / weights.sum(),
        coarse_weights / coarse_weights.sum(),
        (grid.is_boundary | (grid.importance < 2 * threshold))[is_retained],
        grid.importance[is_retained],
    )


def average_state_probabilities(
    density: CollapsedDensity, cubature: CubaturePosterior, name: str, element_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities of discrete peer elements and their errors, both with axes (state, element).

    Raises:
        NoExactAnswerError: If the error exceeds `MAX_CUBATURE_ERROR`.
    """
    shape = len(density.plan.model.get_domain(name)), len(element_indices)
    chunk_size = max(1, _BLOCK_CELL_COUNT // (shape[0] * shape[1] * density.plan.combination_count))
    for point_count in cubature.list_point_counts(_INITIAL_TIME_COST // density.plan.time_cost):
        grid = cubature.get_grid(point_count)
        sums = np.zeros((*shape, SCRAMBLE_COUNT))
        for chunk in (slice(start, start + chunk_size) for start in range(0, len(grid.points), chunk_size)):
            probabilities = density.compute_state_probabilities(grid.points[chunk], name, element_indices)
            sums += (grid.scrambled.build_weight_matrix(chunk) @ probabilities).swapaxes(1, 2)
        if (errors := grid.scrambled.estimate_ratio_errors(sums)).max() <= _ERROR_SLACK * TARGET_CUBATURE_ERROR:
            break
    if not errors.max() <= MAX_CUBATURE_ERROR:
        raise cubature.build_resolution_error(name)
    return sums.sum(axis=2) / sums.sum(axis=(0, 2)), errors
