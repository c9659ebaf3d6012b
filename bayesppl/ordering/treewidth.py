"""Treewidth lower bound, used to reject large intractable graphs without searching for an order."""

from bayesppl.ordering.min_fill import Graph


def exceeds_treewidth(graph: Graph, width: int) -> bool:
    """Return True only if the treewidth of `graph` is greater than `width`.

    Uses the minor-min-width bound (Gogate and Dechter, 2004): edge contraction never increases the treewidth,
    and the treewidth is at least the minimum degree.
    """
    graph = {variable: neighbors - {variable} for variable, neighbors in graph.items()}
    for max_degree in range(width + 1):
        pending = [variable for variable, neighbors in graph.items() if len(neighbors) <= max_degree]
        while pending:
            variable = pending.pop()
            if variable in graph and len(graph[variable]) <= max_degree:
                pending += [
                    neighbor for neighbor in _contract_vertex(graph, variable) if len(graph[neighbor]) <= max_degree
                ]
    return bool(graph)


def _contract_vertex(graph: Graph, variable: int) -> set[int]:
    """Contract `variable` into its minimum-degree neighbor in place, and return its former neighbors."""
    neighbors = graph.pop(variable)
    target = min(neighbors, key=lambda neighbor: len(graph[neighbor]), default=variable)
    for neighbor in neighbors:
        graph[neighbor].remove(variable)
        if neighbor != target:
            graph[neighbor].add(target)
            graph[target].add(neighbor)
    return neighbors
