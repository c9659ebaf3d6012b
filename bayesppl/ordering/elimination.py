"""Search for a low-cost variable elimination order.

The order affects cost but not results, so the exact solver and the sampler can share this module.
"""

import random
from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

from bayesppl.ordering.min_fill import INTRACTABLE_SIZE, Graph, MinFillSearch
from bayesppl.ordering.treewidth import exceeds_treewidth

# One search operation takes about as long as the arithmetic on this many table entries.
TABLE_ENTRIES_PER_OPERATION = 1500
MAX_SEARCH_OPERATIONS = 600_000
TREEWIDTH_CHECK_THRESHOLD = 5000
MAX_SIMPLICIAL_CLIQUE_SIZE = 32


class EliminationOrder(NamedTuple):
    """An elimination order and the sizes of the clique tables that it induces.

    Attributes:
        order: Variable indices in elimination order.
        total_size: Sum of the clique table sizes.
        max_table_size: Size of the largest clique table.

    The search stops once `total_size` reaches `INTRACTABLE_SIZE`. The rest of `order` is then arbitrary, and both
    sizes are lower bounds.
    """

    order: tuple[int, ...]
    total_size: int
    max_table_size: int


def find_elimination_order(
    scopes: Sequence[Sequence[int]],
    sizes: Sequence[int],
    last: Collection[int] = (),
    max_operations: int = MAX_SEARCH_OPERATIONS,
    max_size: float = INTRACTABLE_SIZE,
) -> EliminationOrder:
    """Find an elimination order by simplicial reduction and weighted min-fill. The result is deterministic.

    Args:
        scopes: Variable indices of each factor.
        sizes: Cardinality of each variable.
        last: Variables that must be eliminated after all others.
        max_operations: Number of graph operations after which no further restart begins.
        max_size: No restart is made if the first order's total size reaches this value.

    Returns:
        A permutation of `range(len(sizes))` and its cost.
    """
    graph: Graph = {variable: {variable} for variable in range(len(sizes))}
    for scope in scopes:
        for variable in scope:
            graph[variable].update(scope)
    last = frozenset(last)
    order, table_sizes = _eliminate_simplicial_vertices(graph, sizes, last)
    if len(graph) > TREEWIDTH_CHECK_THRESHOLD and _is_intractable(graph, sizes):
        order += sorted(graph, key=last.__contains__)
        table_sizes.append(INTRACTABLE_SIZE)
    elif graph:
        best = _search_with_restarts(graph, sizes, last, max_operations, max_size)
        order += best.order
        table_sizes += best.table_sizes
    return EliminationOrder(tuple(order), sum(table_sizes), max(table_sizes, default=1))


def _is_intractable(graph: Graph, sizes: Sequence[int]) -> bool:
    return all(sizes[variable] > 1 for variable in graph) and exceeds_treewidth(graph, INTRACTABLE_SIZE.bit_length())


def _eliminate_simplicial_vertices(
    graph: Graph, sizes: Sequence[int], last: frozenset[int]
) -> tuple[list[int], list[int]]:
    """Remove from `graph` the vertices whose neighbors form a clique; return their order and clique table sizes.

    This never adds a fill edge, and it eliminates a tree completely.
    """
    order, table_sizes = [], []
    get_size = sizes.__getitem__
    pending = list(graph)
    while pending:
        variable = pending.pop()
        clique = graph.get(variable)
        if clique is None or len(clique) > MAX_SIMPLICIAL_CLIQUE_SIZE or variable in last:
            continue
        for neighbor in clique:
            if not clique <= graph[neighbor]:
                break
        else:
            order.append(variable)
            table_sizes.append(prod(map(get_size, clique)))
            del graph[variable]
            clique.remove(variable)
            for neighbor in clique:
                graph[neighbor].remove(variable)
            pending += clique
    return order, table_sizes


def _search_with_restarts(
    graph: Graph, sizes: Sequence[int], last: frozenset[int], max_operations: int, max_size: float
) -> MinFillSearch:
    """Repeat min-fill with varied weights and seeded noise until the search costs as much as the contraction."""
    best = MinFillSearch(graph, sizes, sizes, last)
    best.eliminate_all()
    operation_count, attempt = best.operation_count, 0
    while best.total_size < min(max_size, INTRACTABLE_SIZE) and operation_count < min(
        max_operations, best.total_size // TABLE_ENTRIES_PER_OPERATION
    ):
        weights = sizes if attempt % 2 else [1] * len(sizes)
        search = MinFillSearch(graph, sizes, weights, last, random.Random(attempt) if attempt else None)
        if search.eliminate_all(best.total_size):
            best = search
        operation_count += search.operation_count
        attempt += 1
    return best
