"""The network, with a small chart of the posterior at each variable."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import accumulate, combinations, pairwise

from matplotlib.axes import Axes
from matplotlib.patches import PathPatch, Polygon
from matplotlib.path import Path

from bayesppl.exact.posterior import Posterior
from bayesppl.render.plots.canvas import GREY, NotebookFigure, create_diagram
from bayesppl.render.plots.cards import CARD_WIDTH, Card, build_card, draw_card
from bayesppl.render.plots.graph_layout import Layout, LayoutNode, compute_layered_layout, compute_route
from bayesppl.spec.scenario import Scenario

MAX_VARIABLES = 40
NEIGHBORHOOD_SIZE = 24
BOX_SPACING = 0.2
LAYER_SPACING = 0.5
ARROWHEAD_SIZE = 0.08


def plot_network(scenario: Scenario, posterior: Posterior | None, focus: Sequence[str]) -> NotebookFigure:
    """Plot the network, or of a large one the neighborhood of `focus`. Without `posterior` the boxes have no charts."""
    links = _find_undirected_links(scenario)
    names = _select_neighborhood(scenario, links, focus)
    parents = {
        name: [
            parent
            for parent in (*variable.parents, *links[name])
            if parent in names and name not in scenario.interventions
        ]
        for name, variable in scenario.variables.items()
        if name in names
    }
    cards = {name: build_card(scenario, posterior, name) for name in parents}
    layout = compute_layered_layout(parents, CARD_WIDTH + BOX_SPACING)
    heights = [
        max(card.height for name, card in cards.items() if layout.layer[name] == depth)
        for depth in range(max(layout.layer.values()) + 1)
    ]
    tops = list(accumulate((height + LAYER_SPACING for height in heights), initial=0.0))
    problem = "an open decision" if scenario.open_decisions else "no exact answer"
    caption = "The network" + (f", which has {problem}" if posterior is None else ", with each posterior")
    if len(names) < len(scenario.variables):
        caption += f": the {len(names)} of {len(scenario.variables):,} variables nearest to {focus[0]}"
    figure, axes = create_diagram(scenario, f"{caption}.", layout.width, tops[-1] - LAYER_SPACING)
    for name, card in cards.items():
        depth = layout.layer[name]
        draw_card(axes, card, layout.x[LayoutNode(name, depth)] - CARD_WIDTH / 2, tops[depth])
        _draw_arrows(axes, name, parents[name], links[name], layout, tops, cards)
    return figure


def _find_undirected_links(scenario: Scenario) -> dict[str, list[str]]:
    """Return, for each variable, the earlier ones that share a factor with it and are not its parents."""
    positions = {name: position for position, name in enumerate(scenario.variables)}
    links: dict[str, list[str]] = {name: [] for name in positions}
    for factor in scenario.factors:
        for earlier, later in combinations(sorted(factor.scope, key=positions.__getitem__), 2):
            if earlier not in links[later] and earlier not in scenario.variables[later].parents:
                links[later].append(earlier)
    return links


def _select_neighborhood(scenario: Scenario, links: Mapping[str, Sequence[str]], focus: Sequence[str]) -> set[str]:
    if len(scenario.variables) <= MAX_VARIABLES:
        return set(scenario.variables)
    neighbors = {name: [*variable.parents, *links[name]] for name, variable in scenario.variables.items()}
    for name, variable in scenario.variables.items():
        for parent in (*variable.parents, *links[name]):
            neighbors[parent].append(name)
    visited = dict.fromkeys(focus[:NEIGHBORHOOD_SIZE])
    queue = deque(visited)
    while queue and len(visited) < NEIGHBORHOOD_SIZE:
        for name in sorted(neighbors[queue.popleft()], key=lambda neighbor: neighbor not in scenario.evidence):
            if name not in visited and len(visited) < NEIGHBORHOOD_SIZE:
                visited[name] = None
                queue.append(name)
    return set(visited)


def _draw_arrows(
    axes: Axes,
    child: str,
    parents: Sequence[str],
    undirected: Sequence[str],
    layout: Layout,
    tops: Sequence[float],
    cards: Mapping[str, Card],
) -> None:
    """Draw edges that are vertical within a layer and curved between layers, each with its own end point.

    The edges from `undirected` get no arrowhead.
    """
    routes = sorted(
        (compute_route(layout.layer, parent, child) for parent in parents), key=lambda route: layout.x[route[-2]]
    )
    spacing = min(0.25, 0.9 * CARD_WIDTH / max(len(routes), 1))
    for index, nodes in enumerate(routes):
        xs = [layout.x[node] for node in nodes]
        xs[-1] += spacing * (index - (len(routes) - 1) / 2)
        corners = [(xs[0], tops[nodes[0].layer] + cards[nodes[0].name].height)]
        for node, (start, end) in zip(nodes[1:], pairwise(xs), strict=True):
            top, bottom = tops[node.layer] - LAYER_SPACING, tops[node.layer] - ARROWHEAD_SIZE
            corners += [(start, top), (start, (top + bottom) / 2), (end, (top + bottom) / 2), (end, bottom)]
        codes = [Path.MOVETO, *[Path.LINETO, Path.CURVE4, Path.CURVE4, Path.CURVE4] * (len(nodes) - 1)]
        if is_undirected := nodes[0].name in undirected:
            corners[-1] = corners[-1][0], corners[-1][1] + ARROWHEAD_SIZE
        axes.add_patch(PathPatch(Path(corners, codes), facecolor="none", edgecolor=GREY, linewidth=0.9))
        if is_undirected:
            continue
        x, y = corners[-1]
        axes.add_patch(
            Polygon(
                [(x - ARROWHEAD_SIZE / 2, y), (x + ARROWHEAD_SIZE / 2, y), (x, y + ARROWHEAD_SIZE)],
                color=GREY,
                linewidth=0,
            )
        )
