"""The covariance of elements of one collapsed density, by the law of total covariance.

Given the conditioned elements, two elements are uncorrelated unless they depend on one group of eliminated elements.
Within a group the rule supplies the covariance, or leaves it undetermined.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesppl.exact.features import Feature
from bayesppl.exact.hybrid.distributions.base import PointMass
from bayesppl.exact.hybrid.engine.batch import EliminatedBatch, broadcast_component, find_prediction
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity, compute_conditional_moments
from bayesppl.exact.hybrid.engine.cubature import CubaturePosterior
from bayesppl.exact.hybrid.engine.integrator import MAX_ERROR, TARGET_ERROR, QuadraturePosterior
from bayesppl.exact.hybrid.model.nodes import ElementKey, find_indices
from bayesppl.exact.hybrid.quadrature.grid import QuadratureGrid
from bayesppl.exact.hybrid.quadrature.qmc import MAX_CUBATURE_ERROR, STANDARD_ERROR_MULTIPLE, TARGET_CUBATURE_ERROR
from bayesppl.exact.hybrid.rules.base import ElementSelection, EliminationRule

# The tolerance of a correlation, as a multiple of the tolerance of a probability.
_TOLERANCE_FACTOR = 10
_MAX_CORRELATION_ERROR = _TOLERANCE_FACTOR * MAX_ERROR
_CHUNK_CELL_COUNT = 2**20
_INITIAL_CUBATURE_POINTS = 2**15
# The tilt is centered this many standard deviations from each mean, so that it sees the jump of a fair indicator.
_TILT_OFFSET = 3.0


class _Peers(NamedTuple):
    """Features of peer elements: their positions among all features, and the position of each in `selection`."""

    selection: ElementSelection
    positions: np.ndarray
    element_positions: np.ndarray
    step: EliminationRule | None


class CorrelationIntegral:
    """The correlations of some features.

    Args:
        density: A density in which every element is latent or predicted.
        elements: The element of each feature. For a table cell, the index is that of the cell.
        features: The features, each with a finite and positive standard deviation.
    """

    def __init__(self, density: CollapsedDensity, elements: Sequence[ElementKey], features: Sequence[Feature]) -> None:
        self._density = density = density.conditional
        self._features = features
        self._means, self._sds = np.array([(feature.mean, feature.sd) for feature in features]).T
        members: dict[tuple[str, int], list[int]] = {}
        for position, (name, index) in enumerate(elements):
            members.setdefault((name, int(density.get_peer_elements(name, index)[0])), []).append(position)
        plan, self._peers = density.plan, list[_Peers]()
        for (name, first_peer), positions in members.items():
            indices, element_positions = np.unique([elements[k][1] for k in positions], return_inverse=True)
            prediction = None if plan.model.nodes[name].is_table else find_prediction(plan, name, first_peer)
            is_eliminated = name in plan.eliminated and (first_peer in plan.eliminated[name])
            step = (
                plan.get_factor_step(prediction)
                if prediction
                else plan.step_by_variable[name]
                if is_eliminated
                else None
            )
            selection = ElementSelection(name, indices, prediction)
            self._peers.append(_Peers(selection, np.array(positions), element_positions, step))

    @cached_property
    def _is_dependent(self) -> np.ndarray:
        """Whether two features can be correlated given the conditioned elements, with axes (feature, feature)."""
        from scipy.sparse import coo_array

        is_dependent = np.zeros((len(self._features),) * 2, dtype=bool)
        for step in dict.fromkeys(peers.step for peers in self._peers if peers.step):
            pairs = [
                np.stack([peers.positions, groups[peers.element_positions]])
                for peers in self._peers
                if peers.step is step
                for groups in _list_input_groups(step, peers.selection)
            ]
            positions, groups = np.hstack(pairs)
            positions, groups = positions[groups >= 0], groups[groups >= 0]
            shape = len(is_dependent), int(groups.max(initial=0)) + 1
            incidence = coo_array((np.ones(len(groups)), (positions, groups)), shape).tocsr()
            is_dependent |= (incidence @ incidence.T).toarray() > 0
        np.fill_diagonal(is_dependent, False)
        return is_dependent

    def compute_correlations(
        self, quadrature: QuadraturePosterior | CubaturePosterior
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the correlations and their estimated errors, with axes (feature, feature).

        A correlation is NaN if it is undetermined, or if its error exceeds the limit of the integrator.
        """
        if isinstance(quadrature, CubaturePosterior):
            correlations, errors = self._average_over_cubature(quadrature)
            return np.where(errors <= _TOLERANCE_FACTOR * MAX_CUBATURE_ERROR, correlations, np.nan), errors
        correlations, errors = self._integrate_grid(quadrature.grid)
        if not quadrature.axes:
            return np.where(errors <= _MAX_CORRELATION_ERROR, correlations, np.nan), np.zeros_like(errors)
        if (max_error := np.nanmax(errors, initial=0)) > _TOLERANCE_FACTOR * TARGET_ERROR[len(quadrature.axes)]:
            tilted = quadrature.integrate_tilted(self._compute_log_tilt, max_error > _MAX_CORRELATION_ERROR)
            if tilted is not None:
                tilted_correlations, tilted_errors = self._integrate_grid(tilted[2])
                correlations = np.where(tilted_errors < errors, tilted_correlations, correlations)
                errors = np.minimum(tilted_errors, errors)
        return np.where(errors <= _MAX_CORRELATION_ERROR, correlations, np.nan), errors + quadrature.error

    def _integrate_grid(self, grid: QuadratureGrid) -> tuple[np.ndarray, np.ndarray]:
        grid = grid.prune_points()
        fine, coarse = self._compute_score_covariances(grid.points, np.stack([grid.weights, grid.coarse_weights]))
        # The marginal moments are refined on their own, so a diagonal other than 1 shows a tail that the grid lacks.
        deficits = np.nan_to_num(np.abs(np.diag(fine) - 1), nan=np.inf)
        return fine, np.abs(fine - coarse) + (deficits[:, None] + deficits) / 2

    def _average_over_cubature(self, cubature: CubaturePosterior) -> tuple[np.ndarray, np.ndarray]:
        """Use more points until the spread between the scrambles is within the target."""
        for point_count in cubature.list_point_counts(_INITIAL_CUBATURE_POINTS):
            grid = cubature.get_grid(point_count)
            rule_weights = np.vstack([grid.weights, grid.scrambled.build_weight_matrix(slice(None))])
            covariances = self._compute_score_covariances(grid.points, rule_weights)
            sds = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
            # The error of a covariance includes that of the two standard deviations.
            spreads = covariances[1:].std(axis=0, ddof=1)
            errors = STANDARD_ERROR_MULTIPLE * spreads / np.sqrt(len(covariances) - 1)
            if np.nanmax(errors, initial=0) <= TARGET_CUBATURE_ERROR:
                break
        correlations = covariances[0] / np.outer(sds[0], sds[0])
        return correlations, errors + np.abs(correlations - covariances[0])

    def _compute_score_covariances(self, points: np.ndarray, rule_weights: np.ndarray) -> np.ndarray:
        """Return the covariances (rule, feature, feature) of the standardized features under weights (rule, point)."""
        rule_weights = rule_weights / rule_weights.sum(axis=1, keepdims=True)
        rule_count, size = len(rule_weights), len(self._features)
        (first_moments, variances), products = np.zeros((2, rule_count, size)), np.zeros((rule_count, size, size))
        chunk_size = max(1, _CHUNK_CELL_COUNT // self._density.plan.combination_count)
        for chunk in (slice(start, start + chunk_size) for start in range(0, len(points), chunk_size)):
            probabilities = self._density.compute_combination_probabilities(points[chunk])
            pending_weights = (rule_weights[:, chunk, None] * probabilities).reshape(rule_count, -1)
            for batch in self._density.iterate_batches(points[chunk], True, 4 * size):
                weights, pending_weights = np.split(pending_weights, [batch.assignment.batch_size], axis=1)
                # A moment is undefined only where the weight is negligible, since the marginal moments exist.
                scores, score_variances = np.nan_to_num(self._compute_scores(batch), posinf=0, neginf=0)
                first_moments += weights @ scores
                variances += weights @ score_variances
                products += (weights[:, None] * scores.T) @ scores
                if self._is_dependent.any():
                    products += self._sum_conditional_correlations(batch, weights)
        products[:, np.arange(size), np.arange(size)] += variances
        return products - first_moments[:, :, None] * first_moments[:, None]

    def _compute_scores(self, batch: EliminatedBatch) -> np.ndarray:
        """Return the conditional mean and variance of each standardized feature, with axes (2, batch, feature)."""
        batch_size = batch.assignment.batch_size
        moments = np.empty((2, batch_size, len(self._features)))
        for (name, indices, _), positions, element_positions, _ in self._peers:
            components = []
            for component in batch.compute_components(name, indices):
                weight, distribution = broadcast_component(component, batch_size, len(indices))
                selected = distribution.map_parameters(lambda array, at=element_positions: array[..., at])  # type: ignore[misc]
                if self._features[positions[0]].state_values is not None:
                    values = np.array([self._features[position].state_values for position in positions])
                    states = np.nan_to_num(selected.loc).astype(np.intp)
                    selected = PointMass(loc=values[np.arange(len(values)), states], scale=selected.scale)
                components.append((np.asarray(weight)[..., element_positions], selected))
            moments[0][:, positions], moments[1][:, positions] = compute_conditional_moments(components)
        return np.stack([(moments[0] - self._means) / self._sds, moments[1] / self._sds**2])

    def _sum_conditional_correlations(self, batch: EliminatedBatch, weights: np.ndarray) -> np.ndarray:
        """Return the weighted sums of the standardized off-diagonal covariances, with axes (rule, feature, feature)."""
        total = np.zeros((len(weights), *self._is_dependent.shape))
        for step in dict.fromkeys(peers.step for peers in self._peers if peers.step):
            members = [peers for peers in self._peers if peers.step is step]
            covariances = batch.results[step].sum_covariances([peers.selection for peers in members], weights)
            offsets = np.cumsum([0, *(len(peers.selection.element_indices) for peers in members)])
            rows = np.concatenate([offsets[k] + peers.element_positions for k, peers in enumerate(members)])
            positions = np.concatenate([peers.positions for peers in members])
            sds = np.where([self._features[k].state_values is None for k in positions], self._sds[positions], np.nan)
            total[:, positions[:, None], positions] = covariances[:, rows[:, None], rows] / np.outer(sds, sds)
        return np.where(self._is_dependent, total, 0.0)

    def _compute_log_tilt(self, points: np.ndarray) -> np.ndarray:
        """Return the log of a positive function that has the tails and the jumps of the features' second moments."""
        terms = []
        for batch in self._density.iterate_batches(points, True, 4 * len(self._features)):
            scores, variances = self._compute_scores(batch)
            terms.append(((scores - _TILT_OFFSET) ** 2 + variances).mean(axis=1))
        probabilities = self._density.compute_combination_probabilities(points)
        terms_by_point = np.nan_to_num(np.concatenate(terms), posinf=1e300).reshape(probabilities.shape)
        return np.log1p((probabilities * terms_by_point).sum(axis=1))


def _list_input_groups(step: EliminationRule, selection: ElementSelection) -> list[np.ndarray]:
    """Return arrays (element,) of the independent groups on which the selected elements depend; -1 for none."""
    name, indices, prediction = selection
    nodes, eliminated = step.problem.model.nodes, step.problem.element_indices
    if prediction is None:
        if nodes[name].is_table:  # A cell depends on the fractions of its row.
            state_count = nodes[name].table_shape[-1]
            indices = indices // state_count * (state_count - 1)
        inputs = [(name, indices)]
    else:
        positions, inputs = find_indices(prediction.element_indices, indices), []
        for reference in step.problem.factors[prediction]:
            input_indices = prediction.input_indices[reference]
            if nodes[reference.name].is_table:
                inputs += [(reference.name, np.full(len(indices), index)) for index in input_indices]
            else:
                inputs.append(
                    (reference.name, np.broadcast_to(input_indices, prediction.element_indices.shape)[positions])
                )
    return [
        np.append(step.independent_groups[input_name], -1)[find_indices(eliminated[input_name], input_indices)]
        for input_name, input_indices in inputs
    ]
