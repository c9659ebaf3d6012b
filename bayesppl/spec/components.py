"""The order of variables that may depend on the previous row."""

from collections.abc import Sequence
from graphlib import TopologicalSorter

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bayesppl.spec.ir.variables import Variable


def sort_components(variables: Sequence[Variable]) -> list[list[Variable]]:
    """Return the strongly connected components of the dependency graph, in topological order.

    `variables` must be in topological order within a row. Cycles arise only from references to the previous row.
    """
    if all(variable.initial_cpd is None for variable in variables):
        return [[variable] for variable in variables]
    indices = {variable.name: index for index, variable in enumerate(variables)}
    edges = [(index, index) for index in range(len(variables))] + [
        (indices[variable.name], indices[reference.name])
        for variable in variables
        for reference in variable.inputs
        if reference.kind in ("variable", "previous") and reference.name in indices
    ]
    graph = coo_array((np.ones(len(edges)), tuple(np.transpose(edges))))
    labels = connected_components(graph, connection="strong")[1].tolist()
    components: dict[int, list[Variable]] = {}
    for variable, label in zip(variables, labels, strict=True):
        components.setdefault(label, []).append(variable)
    sorter = TopologicalSorter(dict.fromkeys(components, ()))
    for child, parent in edges:
        if labels[child] != labels[parent]:
            sorter.add(labels[child], labels[parent])
    return [components[label] for label in sorter.static_order()]


def is_recurrent(component: Sequence[Variable]) -> bool:
    """Return whether a strongly connected component contains a cycle."""
    variable = component[0]
    return len(component) > 1 or any(
        reference.kind == "previous" and reference.name == variable.name for reference in variable.inputs
    )
