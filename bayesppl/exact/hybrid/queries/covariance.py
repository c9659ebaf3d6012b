"""Planning of a covariance matrix: one plan for all features, then more plans for the pairs that it leaves open."""

from collections.abc import Sequence

import numpy as np

from bayesppl.errors import NoExactAnswerError, build_no_exact_answer_error
from bayesppl.exact.features import Feature
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.engine.covariance import CorrelationIntegral
from bayesppl.exact.hybrid.engine.decomposition import InferenceContext, QueryDecomposition, group_element_indices
from bayesppl.exact.hybrid.model.lowering import get_table_node_name
from bayesppl.exact.hybrid.model.nodes import ElementKey
from bayesppl.spec.quantities import Quantity, get_table_axes

# Limits on the whole matrix: the number of plan searches, and the multiplications of all its integrals.
_MAX_PLAN_COUNT = 5_000
_MAX_TIME_COST = 10**11


class CovarianceSolver:
    """Computes the correlations of features of different elements.

    Args:
        context: A model in which each queried Dirichlet table is a node.
        features: The features, each with a finite and positive standard deviation.

    Attributes:
        used_densities: The collapsed densities that gave a result, and whether each uses cubature.
        error: The largest estimated error of a correlation.
    """

    def __init__(self, context: InferenceContext, features: Sequence[Feature]) -> None:
        self._context, self._features = context, features
        self._elements = [get_quantity_element(feature.quantity) for feature in features]
        keys = np.unique([feature.key for feature in features], return_inverse=True)[1]
        self._is_pending = keys[:, None] != keys
        self._correlations = np.zeros(self._is_pending.shape)
        self._plan_count = self._time_cost = 0
        self._last_error: NoExactAnswerError | None = None
        self.used_densities: dict[CollapsedDensity, bool] = {}
        self.error = 0.0

    def compute_correlations(self) -> np.ndarray:
        """Return the correlations (feature, feature), with 0 for two features of one element.

        An element is uncorrelated with all others given its own value, and a leaf also given its inputs. So one plan
        that conditions on either fills a whole row. The cheapest rows go first.

        Raises:
            NoExactAnswerError: If some pair has no plan, or its quadrature does not converge.
        """
        positions = np.arange(len(self._features))
        self._solve_block(positions, positions, [])
        options = [
            (conditioned, position)
            for position in np.flatnonzero(self._is_pending.any(axis=1)).tolist()
            for conditioned in self._list_conditioning_sets(self._elements[position])
        ]
        nodes = self._context.model.nodes
        options.sort(key=lambda option: sum(nodes[name].support is None for name, _ in option[0]))
        for conditioned, position in options:
            rows = np.flatnonzero([element == self._elements[position] for element in self._elements])
            self._solve_block(rows, positions, conditioned)
        if self._is_pending.any():
            first, second = (self._features[position].label for position in np.argwhere(self._is_pending)[0])
            raise NoExactAnswerError(
                f"compute_covariance: no closed form or converged quadrature covers {first} and {second}; "
                "estimate their covariance from `draw_samples`"
            ) from self._last_error
        return self._correlations

    def _list_conditioning_sets(self, element: ElementKey) -> list[list[ElementKey]]:
        model, (name, element_index) = self._context.model, element
        node = model.nodes[name]
        if node.is_table:
            return []
        if node.support is not None and not node.is_deterministic:
            return [[element]]
        ((lowered_cpd, indices),) = node.split_by_cpd(np.array([element_index]))
        inputs = [
            (reference.name, index)
            for reference in lowered_cpd.variables
            for index in model.get_parent_indices(node, reference, indices).tolist()
            if model.nodes[reference.name].unknown_mask[index]
        ]
        return [*([inputs] if inputs else []), *([] if node.is_deterministic else [[element]])]

    def _solve_block(self, rows: np.ndarray, columns: np.ndarray, conditioned: Sequence[ElementKey]) -> None:
        """Fill what one plan can of the pending pairs in a block. Without a plan, bisect the block."""
        is_pending = self._is_pending[np.ix_(rows, columns)]
        rows, columns = rows[is_pending.any(axis=1)], columns[is_pending.any(axis=0)]
        if not len(rows):
            return
        self._plan_count += 1
        self._check_cost_limits()
        positions = np.union1d(rows, columns)
        try:
            groups = self._group_by_density(positions, conditioned)
        except NoExactAnswerError as error:
            self._last_error = error
            rows, columns = sorted((rows, columns), key=len)
            for half in np.array_split(columns, 2) if len(columns) > 1 else ():
                self._solve_block(rows, half, conditioned)
            return
        group_numbers = np.zeros(len(self._features), np.intp)
        for number, (density, members) in enumerate(groups.items()):
            group_numbers[members] = number
            if self._is_pending[np.ix_(members, members)].any():
                self._integrate_group(density, members)
        self._is_pending[np.ix_(positions, positions)] &= group_numbers[positions, None] == group_numbers[positions]

    def _group_by_density(
        self, positions: np.ndarray, conditioned: Sequence[ElementKey]
    ) -> dict[CollapsedDensity, list[int]]:
        nodes = self._context.model.nodes
        elements = [self._elements[position] for position in positions]
        tables = {name: nodes[name].all_indices for name, _ in elements if nodes[name].is_table}
        targets = group_element_indices([element for element in elements if element[0] not in tables])
        decomposition = QueryDecomposition(self._context, targets, group_element_indices(conditioned), tables)
        groups: dict[CollapsedDensity, list[int]] = {}
        for position, element in zip(positions.tolist(), elements, strict=True):
            density = decomposition.find_density(*element)
            assert density is not None
            groups.setdefault(density, []).append(position)
        for density in groups:
            _ = self._context.get_quadrature(density).grid  # Raises NoExactAnswerError if it does not converge.
        return groups

    def _integrate_group(self, density: CollapsedDensity, members: list[int]) -> None:
        quadrature, plan = self._context.get_quadrature(density), density.plan
        point_count = len(quadrature.grid.prune_points().points)
        self._time_cost += point_count * (plan.time_cost + plan.combination_count * len(members) ** 2)
        self._check_cost_limits()
        integral = CorrelationIntegral(
            density, [self._elements[member] for member in members], [self._features[member] for member in members]
        )
        correlations, errors = integral.compute_correlations(quadrature)
        block = np.ix_(members, members)
        is_solved = self._is_pending[block] & np.isfinite(correlations)
        if is_solved.any():
            self._correlations[block] = np.where(is_solved, correlations, self._correlations[block])
            self._is_pending[block] &= ~is_solved
            self.used_densities[density] = self._context.uses_cubature(density)
            self.error = max(self.error, errors[is_solved].max() + self._context.get_elimination_error(density))

    def _check_cost_limits(self) -> None:
        if self._plan_count > _MAX_PLAN_COUNT or self._time_cost > _MAX_TIME_COST:
            raise build_no_exact_answer_error(
                f"the covariance of {len(self._features):,} values needs more than {_MAX_PLAN_COUNT:,} plans or "
                f"{_MAX_TIME_COST:.0e} multiplications; pass fewer names"
            )


def get_quantity_element(quantity: Quantity) -> ElementKey:
    """Return the node and element of a scalar quantity. For a table cell, the index is that of the cell."""
    if quantity.cell is None:
        return quantity.variable.name, quantity.element_index or 0
    cell_index = np.ravel_multi_index(quantity.cell, list(map(len, get_table_axes(quantity.variable))))
    return get_table_node_name(quantity.variable.name), int(cell_index)
