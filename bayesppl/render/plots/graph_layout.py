"""Layered graph layout (Sugiyama's method), from parents to children.

An edge that skips a layer gets a narrow dummy node in it, so that it never crosses a box.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, combinations, pairwise
from statistics import fmean
from typing import NamedTuple

MAX_LAYER_SIZE = 6
DUMMY_WIDTH = 0.16
SWEEP_COUNT = 12


class LayoutNode(NamedTuple):
    """The box of `name` in its own layer, or a dummy node for its outgoing edges in a later layer."""

    name: str
    layer: int


class Layout(NamedTuple):
    layer: Mapping[str, int]
    x: Mapping[LayoutNode, float]
    width: float


Adjacency = Mapping[LayoutNode, Sequence[LayoutNode]]


def compute_layered_layout(parents: Mapping[str, Sequence[str]], box_width: float) -> Layout:
    """Lay out the graph. `parents` must be in topological order; `x` in the result is each node's center."""
    layer = _assign_layers(parents)
    edges = dict.fromkeys(
        edge
        for child, parent_names in parents.items()
        for parent in parent_names
        for edge in pairwise(compute_route(layer, parent, child))
    )
    above, below = defaultdict(list), defaultdict(list)
    for start, end in edges:
        below[start].append(end)
        above[end].append(start)
    nodes = dict.fromkeys([*(LayoutNode(*item) for item in layer.items()), *above])
    rows = [[node for node in nodes if node.layer == depth] for depth in range(max(layer.values()) + 1)]
    widths = {node: box_width if layer[node.name] == node.layer else DUMMY_WIDTH for node in nodes}
    width = max(sum(widths[node] for node in row) for row in rows)
    return Layout(
        layer, _assign_coordinates(_minimize_crossings(rows, above, below), above, below, widths, width), width
    )


def compute_route(layer: Mapping[str, int], parent: str, child: str) -> list[LayoutNode]:
    return [
        *(LayoutNode(parent, depth) for depth in range(layer[parent], layer[child])),
        LayoutNode(child, layer[child]),
    ]


def _assign_layers(parents: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Assign each node the first layer with capacity, then move it toward its children if that shortens edges."""
    layer: dict[str, int] = {}
    layer_sizes: Counter[int] = Counter()
    for name, parent_names in parents.items():
        depth = max((layer[parent] + 1 for parent in parent_names), default=0)
        while parent_names and layer_sizes[depth] >= MAX_LAYER_SIZE:
            depth += 1
        layer[name] = depth
        layer_sizes[depth] += 1
    for name in reversed(list(parents)):
        children = [layer[child] for child, parent_names in parents.items() if name in parent_names]
        if len(children) > len(parents[name]) or not parents[name]:
            layer_sizes[layer[name]] -= 1
            depth = min(children, default=1) - 1
            while layer_sizes[depth] >= MAX_LAYER_SIZE and (depth > layer[name] or not parents[name]):
                depth -= 1
            layer[name] = depth
            layer_sizes[depth] += 1
    depths = sorted(set(layer.values()))
    return {name: depths.index(depth) for name, depth in layer.items()}


def _minimize_crossings(rows: list[list[LayoutNode]], above: Adjacency, below: Adjacency) -> list[list[LayoutNode]]:
    """Reduce crossings with alternating barycenter sweeps, and return the best order."""
    orders = []
    for sweep in range(SWEEP_COUNT):
        links, step = (below, -1) if sweep % 2 else (above, 1)
        for fixed, row in pairwise(rows[::step]):
            position = {
                node: (index + 0.5) / len(layer_nodes)
                for layer_nodes in (fixed, row)
                for index, node in enumerate(layer_nodes)
            }
            row.sort(key=lambda node: fmean(position[neighbor] for neighbor in links[node] or [node]))  # noqa: B023
        orders.append([list(row) for row in rows])
    return min(orders, key=lambda order: _count_crossings(order, below))


def _count_crossings(rows: list[list[LayoutNode]], below: Adjacency) -> int:
    position = {node: index for row in rows for index, node in enumerate(row)}
    return sum(
        position[first] > position[second]
        for row in rows
        for left, right in combinations(row, 2)
        for first in below[left]
        for second in below[right]
    )


def _assign_coordinates(
    rows: list[list[LayoutNode]], above: Adjacency, below: Adjacency, widths: Mapping[LayoutNode, float], width: float
) -> dict[LayoutNode, float]:
    """Position each layer as close to its neighbors as its order allows, by isotonic regression."""
    from scipy.optimize import isotonic_regression

    x = {node: width * (index + 0.5) / len(row) for row in rows for index, node in enumerate(row)}
    for row in (rows + rows[::-1]) * SWEEP_COUNT:
        ends = list(accumulate(widths[node] for node in row))
        packed = [end - widths[node] / 2 for node, end in zip(row, ends, strict=True)]
        barycenters = [fmean(x[neighbor] for neighbor in [*above[node], *below[node]] or [node]) for node in row]
        shifts = isotonic_regression([a - b for a, b in zip(barycenters, packed, strict=True)]).x
        x.update(zip(row, packed + shifts.clip(0, width - ends[-1]), strict=True))
    return x
