"""Selection of overlapping blocks, grown greedily along the strongest couplings under a bound on message size."""

import heapq
import random
from collections.abc import Iterable, Sequence
from itertools import combinations
from math import prod

import numpy as np
from scipy.special import entr

from bayesppl.mcmc.gibbs.layout import FactorLayout

# A weighted adjacency list of the interaction graph.
type Couplings = dict[int, dict[int, float]]

MIN_COUPLING = 1e-3
STRONG_COUPLING = 0.5
GLOBAL_BLOCK_COUNT = 3
LOCAL_BLOCK_SIZE = 24


def compute_couplings(layout: FactorLayout, log_values: np.ndarray) -> Couplings:
    """Return a coupling in (0, 1] for each pair of variables in a common factor, maximized over such factors."""
    couplings: Couplings = {variable: {} for variable in layout.variables}
    for index, scope in enumerate(layout.scopes):
        strengths: Iterable[float]
        if index < len(layout.factors):
            table = log_values[layout.offsets[index] : layout.offsets[index + 1]]
            strengths = _compute_pair_strengths(table, scope, layout.sizes)
        else:
            scope = tuple(variable for variable in scope if variable in couplings)
            strengths = [1 / max(2, len(scope)) ** 2] * (len(scope) * (len(scope) - 1) // 2)
        for (left, right), strength in zip(combinations(scope, 2), strengths, strict=True):
            couplings[left][right] = couplings[right][left] = max(strength, couplings[left].get(right, MIN_COUPLING))
    return couplings


def _compute_pair_strengths(log_values: np.ndarray, scope: Sequence[int], sizes: Sequence[int]) -> list[float]:
    """Return I(X; Y | rest) / H(X, Y | rest) under the normalized factor, for each pair (X, Y) in `scope`."""
    if len(scope) < 2:
        return []
    weights = np.exp(log_values - log_values.max()).reshape([sizes[variable] for variable in scope])
    weights /= weights.sum()
    joint_entropy = entr(weights).sum()
    conditional_entropies = [joint_entropy - entr(weights.sum(axis=axis)).sum() for axis in range(len(scope))]
    strengths = []
    for left, right in combinations(range(len(scope)), 2):
        pair_entropy = joint_entropy - entr(weights.sum(axis=(left, right))).sum()
        mutual_information = pair_entropy - conditional_entropies[left] - conditional_entropies[right]
        strengths.append(float(mutual_information / max(pair_entropy, 1e-12)))
    return strengths


class _BlockBuilder:
    """Grows one block, whose elimination order is the reverse of its insertion order.

    `separators[v]` is the scope of the message that eliminating `v` produces.
    """

    def __init__(self, couplings: Couplings, sizes: Sequence[int], max_message_size: int) -> None:
        self.couplings, self.sizes, self.max_message_size = couplings, sizes, max_message_size
        self.ranks: dict[int, int] = {}
        self.separators: dict[int, set[int]] = {}

    def try_insert(self, variable: int) -> bool:
        """Insert `variable` unless a message would exceed `max_message_size`. Return whether it was inserted."""
        separator = self.couplings[variable].keys() & self.ranks.keys()
        updates = {variable: separator}
        while prod([self.sizes[other] for other in separator]) <= self.max_message_size:
            parent = max(separator, key=self.ranks.__getitem__, default=None)
            if parent is None or separator - {parent} <= self.separators[parent]:
                self.separators |= updates
                self.ranks[variable] = len(self.ranks)
                return True
            separator = updates[parent] = (separator - {parent}) | self.separators[parent]
        return False

    def grow_block(self, seeds: Iterable[int], edge_weights: Couplings, max_size: float) -> list[int]:
        """From each seed, insert neighbors by decreasing total weight to the block. Return the elimination order."""
        visited: set[int] = set()
        priorities: dict[int, float] = {}
        for seed in seeds:
            frontier = [(0.0, seed)]
            while frontier and len(self.ranks) < max_size:
                _, variable = heapq.heappop(frontier)
                if variable in visited:
                    continue
                visited.add(variable)
                if self.try_insert(variable):
                    for neighbor, weight in edge_weights[variable].items():
                        if neighbor not in visited:
                            priorities[neighbor] = priorities.get(neighbor, 0.0) + weight
                            heapq.heappush(frontier, (-priorities[neighbor], neighbor))
        return list(self.ranks)[::-1]


def choose_blocks(couplings: Couplings, sizes: Sequence[int], max_message_size: int) -> list[list[int]]:
    """Cover all variables by blocks whose messages have at most `max_message_size` entries.

    GLOBAL_BLOCK_COUNT blocks span the model, each down-weighting the edges that earlier blocks contain. Then each
    variable that is in no block together with all its strongly coupled neighbors seeds a local block.

    Returns:
        The elimination order of each block.
    """
    if max_message_size < min(sizes[variable] for variable in couplings):
        return [[variable] for variable in couplings]
    rng = random.Random(0)
    blocks: list[list[int]] = []
    memberships: dict[int, set[int]] = {variable: set() for variable in couplings}

    def add_block(seeds: list[int], edge_weights: Couplings, max_size: float) -> None:
        block = _BlockBuilder(couplings, sizes, max_message_size).grow_block(seeds, edge_weights, max_size)
        for variable in block:
            memberships[variable].add(len(blocks))
        blocks.append(block)

    for _ in range(GLOBAL_BLOCK_COUNT):
        edge_weights = {
            variable: {
                other: strength * strength * rng.uniform(0.5, 1) / 4 ** len(memberships[variable] & memberships[other])
                for other, strength in neighbors.items()
            }
            for variable, neighbors in couplings.items()
        }
        seeds = sorted(couplings, key=lambda v: (len(memberships[v]), -sum(edge_weights[v].values())))
        add_block(seeds, edge_weights, np.inf)
        if len(blocks[-1]) == len(couplings):
            return blocks[-1:]
    for variable, neighbors in couplings.items():
        strong_neighbors = [other for other, strength in neighbors.items() if strength > STRONG_COUPLING]
        if not memberships[variable].intersection(*(memberships[other] for other in strong_neighbors)):
            add_block([variable], couplings, LOCAL_BLOCK_SIZE + len(strong_neighbors) if strong_neighbors else 1)
    return blocks
