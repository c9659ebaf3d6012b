"""Weighted min-fill heuristic: repeatedly eliminate the variable whose fill edges have the least total weight."""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from math import inf, prod
from random import Random

# Closed neighborhoods: each variable maps to its neighbors and itself.
Graph = dict[int, set[int]]

INTRACTABLE_SIZE = 10**15
NOISE_SCALE = 1.0


class MinFillSearch:
    """One greedy min-fill run, in which a fill edge costs the product of its endpoints' `weights`.

    Fill costs are updated incrementally for each edge, so high-degree vertices do not cause quadratic work.
    """

    def __init__(
        self,
        graph: Graph,
        sizes: Sequence[int],
        weights: Sequence[int],
        last: frozenset[int],
        rng: Random | None = None,
    ) -> None:
        self.order: list[int] = []
        self.table_sizes: list[int] = []
        self.total_size = 0
        self.operation_count = 0
        self._graph = {variable: neighbors - {variable} for variable, neighbors in graph.items()}
        self._sizes, self._weights, self._last = sizes, weights, last
        self._get_weight = weights.__getitem__
        self._bias = {variable: 1 + NOISE_SCALE * rng.random() if rng else 1 for variable in graph}
        self._neighbor_weights = {
            variable: sum(map(self._get_weight, neighbors)) for variable, neighbors in self._graph.items()
        }
        self._fill = self._compute_initial_fill()

    def eliminate_all(self, bound: float = inf) -> bool:
        """Compute `order`. Return False, leaving it incomplete, as soon as `total_size` reaches `bound`."""
        priorities = {variable: self._compute_priority(variable) for variable in self._graph}
        heap = list(priorities.values())
        heapify(heap)
        while priorities:
            priority = heappop(heap)
            variable = priority[-1]
            if priorities.get(variable) is not priority:
                continue
            del priorities[variable]
            self.order.append(variable)
            self.table_sizes.append(self._sizes[variable] * prod(map(self._sizes.__getitem__, self._graph[variable])))
            self.total_size += self.table_sizes[-1]
            if self.total_size >= bound:
                return False
            if self.total_size > INTRACTABLE_SIZE:
                self.order += sorted(priorities, key=self._last.__contains__)
                break
            for other in self._eliminate_vertex(variable):
                priorities[other] = priority = self._compute_priority(other)
                heappush(heap, priority)
        return True

    def _compute_priority(self, variable: int) -> tuple[bool, float, int, int]:
        return (
            variable in self._last,
            self._fill[variable] * self._bias[variable],
            self._neighbor_weights[variable],
            variable,
        )

    def _compute_initial_fill(self) -> dict[int, int]:
        graph, weights, get_weight = self._graph, self._weights, self._get_weight
        fill = {}
        for variable, neighbors in graph.items():
            total, doubled_fill = self._neighbor_weights[variable], 0
            for other in neighbors:
                doubled_fill += weights[other] * (
                    total - weights[other] - sum(map(get_weight, neighbors & graph[other]))
                )
            fill[variable] = doubled_fill // 2
            self.operation_count += len(neighbors)
        return fill

    def _eliminate_vertex(self, variable: int) -> set[int]:
        """Connect the neighbors of `variable` and remove it. Return the variables whose priority changed."""
        graph, fill, neighbor_weights, weights = self._graph, self._fill, self._neighbor_weights, self._weights
        neighbors = graph[variable]
        changed = set(neighbors)
        if fill[variable]:
            for first in neighbors:
                for other in neighbors - graph[first]:
                    if other != first:
                        changed |= self._add_edge(first, other)
        weight, clique_weight = weights[variable], neighbor_weights[variable]
        for other in neighbors:
            graph[other].remove(variable)
            neighbor_weights[other] -= weight
            fill[other] -= weight * (neighbor_weights[other] - clique_weight + weights[other])
        del graph[variable]
        changed.discard(variable)
        self.operation_count += len(changed)
        return changed

    def _add_edge(self, first: int, second: int) -> set[int]:
        """Add an edge and update the fill costs. Return the common neighbors of its endpoints."""
        graph, fill, neighbor_weights, weights = self._graph, self._fill, self._neighbor_weights, self._weights
        common_neighbors = graph[first] & graph[second]
        edge_weight, common_weight = weights[first] * weights[second], 0
        for neighbor in common_neighbors:
            fill[neighbor] -= edge_weight
            common_weight += weights[neighbor]
        fill[first] += weights[second] * (neighbor_weights[first] - common_weight)
        fill[second] += weights[first] * (neighbor_weights[second] - common_weight)
        graph[first].add(second)
        graph[second].add(first)
        neighbor_weights[first] += weights[second]
        neighbor_weights[second] += weights[first]
        self.operation_count += 1 + len(common_neighbors) // 8
        return common_neighbors
