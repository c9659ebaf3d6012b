"""Joint probability tables of discrete elements."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.engine.decomposition import InferenceContext, QueryDecomposition, group_element_indices
from bayesppl.exact.hybrid.engine.integrator import TARGET_ERROR
from bayesppl.exact.hybrid.model.nodes import ElementKey


class JointEnumerator:
    """Computes joints by enumerating the queried elements. `time_cost` counts the array cells used so far."""

    def __init__(self, context: InferenceContext) -> None:
        self._context = context
        self._cached_table: tuple[tuple[ElementKey, ...], np.ndarray] | None = None
        self.time_cost = 0

    def add_planning_cost(
        self, density: CollapsedDensity, elements: Sequence[ElementKey], max_time_cost: float
    ) -> None:
        """Add the cost of planning a joint of `elements`, or raise NoExactAnswerError above `max_time_cost`.

        Planning sums `density` again to find each truncated support, with the joint's combinations enumerated.
        """
        is_cached = self._cached_table is not None and set(elements) <= set(self._cached_table[0])
        if density.plan.fixed_truncations and not is_cached:
            point_count = len(self._context.get_quadrature(density).grid.points)
            self._add_time_cost(point_count * density.plan.time_cost, max_time_cost)

    def _add_time_cost(self, time_cost: int, max_time_cost: float) -> None:
        if self.time_cost + time_cost > max_time_cost:
            raise build_no_exact_answer_error(f"the joint distributions need over {max_time_cost:.0e} array cells")
        self.time_cost += time_cost

    def compute_joint(
        self, elements: Sequence[ElementKey], get_tolerance: Callable[[], float], max_time_cost: float = math.inf
    ) -> tuple[np.ndarray, list[range]]:
        """Compute the joint distribution of discrete elements, as a product over independent components.

        Args:
            elements: Distinct discrete elements, observed or not.
            get_tolerance: Returns a quadrature error that is accepted even if it exceeds the default limit.
            max_time_cost: The limit on `time_cost`.

        Returns:
            The table, with one axis per element, and the values along each axis.

        Raises:
            NoExactAnswerError: If a cost limit or the error limit is exceeded.
        """
        nodes = self._context.model.nodes
        latent = [(name, index) for name, index in elements if nodes[name].unknown_mask[index]]
        decomposition = QueryDecomposition(self._context, {}, group_element_indices(latent))
        domains = {element: nodes[element[0]].support or range(0) for element in elements}
        operands: list[object] = []
        for name, index in set(elements) - set(latent):
            indicator = np.array(domains[name, index]) == nodes[name].known_values[index]
            operands += [indicator, [elements.index((name, index))]]
        for density, members in decomposition.group_by_density(latent).items():
            domains |= {element: density.plan.model.get_domain(element[0]) for element in members}
            key = (*density.plan.axes, *density.plan.enumerated)
            if self._cached_table is None or self._cached_table[0] != key:  # Consecutive joints often share a table.
                self._cached_table = key, self._integrate_combinations(density, get_tolerance, max_time_cost)
            table = self._cached_table[1]
            marginal = np.einsum(table, list(range(table.ndim)), list(map(density.plan.enumerated.index, members)))
            operands += [marginal, list(map(elements.index, members))]
        joint = np.einsum(*operands, list(range(len(elements))), dtype=float)  # type: ignore[call-overload]
        return joint, [domains[element] for element in elements]

    def _integrate_combinations(
        self, density: CollapsedDensity, get_tolerance: Callable[[], float], max_time_cost: float
    ) -> np.ndarray:
        """Return the joint table of all enumerated elements of `density`."""
        if max_time_cost < math.inf and density.plan.uses_cubature and not self._context.is_integrated(density):
            raise build_no_exact_answer_error("the joint distribution needs a cubature of its own")
        grid = self._context.get_quadrature(density).grid.prune_points()
        self._add_time_cost(len(grid.points) * density.deduplicated.plan.time_cost, max_time_cost)
        probabilities = density.compute_combination_probabilities(grid.points)
        error = grid.estimate_mean_errors(probabilities.T).max()
        if error > max(get_tolerance(), 10 * TARGET_ERROR[min(len(density.plan.axes), len(TARGET_ERROR) - 1)]):
            raise build_no_exact_answer_error(f"quadrature of the joint distribution has an error of {error:.1e}")
        return (grid.weights @ probabilities).reshape(density.enumerated_shape)
