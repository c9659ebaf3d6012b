"""Plots the probability tree; branches that the evidence rules out are grey and dashed."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path

from bayesppl.analysis.explain.records import Derivation, Explanation
from bayesppl.render.number_format import are_short_fractions, format_column, format_decimal_distribution
from bayesppl.render.plots.branches import Branch, build_branches
from bayesppl.render.plots.canvas import BLUE, GREY, LIGHT_BLUE, LIGHT_GREY, TEXT_COLOR, NotebookFigure, create_diagram
from bayesppl.render.plots.text_metrics import measure_inches, truncate_to_width

LEAF_HEIGHT = 0.44
CURVE_WIDTH = 0.4
PADDING = 0.1
MAX_LABEL_WIDTH = 3.0
PROBABILITY_FONT_SIZE = 9
POSSIBLE_STYLE: dict[str, Any] = {"edgecolor": BLUE, "linewidth": 1.4}
RULED_OUT_STYLE: dict[str, Any] = {"edgecolor": GREY, "linewidth": 0.9, "linestyle": (0, (3, 2))}


def plot_tree(explanation: Explanation) -> NotebookFigure:
    derivation = next(iter(explanation.workings.values()))
    tree = _TreeLayout(derivation)
    caption = f"The probability tree for {derivation.name}."
    if any(leaf.is_ruled_out for leaf in tree.leaves):
        caption += " Dashed branches are ruled out."
    height = LEAF_HEIGHT * (len(tree.leaves) + 0.3 + bool(derivation.steps))
    figure, axes = create_diagram(explanation.scenario, caption, tree.width, height)
    tree.draw_tree(axes)
    return figure


class _TreeLayout:
    """Layout with one row per leaf and one column per level, each as wide as its text."""

    def __init__(self, derivation: Derivation) -> None:
        self.has_evidence = bool(derivation.steps)
        self.root_branches = build_branches(derivation)
        self.leaves: list[Branch] = []
        self.y: dict[Branch, float] = {}
        self._assign_rows(self.root_branches)
        levels = list(_iter_levels(self.root_branches))
        all_branches = [branch for level in levels for branch in level]
        *texts, self.evidence = format_column(
            [
                *(b.conditional_probability for b in all_branches),
                *(b.path_probability for b in self.leaves),
                derivation.evidence,
            ]
        )
        self.probability_labels, self.path_labels = (
            dict(zip(all_branches, texts, strict=False)),
            texts[len(all_branches) :],
        )
        for siblings in (self.root_branches, *(branch.children for branch in all_branches)):
            self.probability_labels |= _format_near_one(siblings)
        self.labels = {branch: truncate_to_width(branch.label, MAX_LABEL_WIDTH) for branch in all_branches}
        self.edge_widths = [
            _measure_widest([self.probability_labels[branch] for branch in level], PROBABILITY_FONT_SIZE) + 2 * PADDING
            for level in levels
        ]
        boxes = [_measure_widest([self.labels[branch] for branch in level]) + 2 * PADDING for level in levels]
        self.starts = list(
            accumulate((CURVE_WIDTH + a + b for a, b in zip(self.edge_widths, boxes, strict=True)), initial=0.05)
        )
        self.products_end = (
            self.starts[-1] + 3 * PADDING + _measure_widest(["product", self.evidence, *self.path_labels], bold=True)
        )
        posteriors = _measure_widest(["posterior", *(leaf.posterior for leaf in self.leaves)], bold=True)
        self.width = self.products_end + (3 * PADDING + posteriors if self.has_evidence else 0)

    def draw_tree(self, axes: Axes) -> None:
        root = self.starts[0], (self.y[self.root_branches[0]] + self.y[self.root_branches[-1]]) / 2
        axes.plot(*root, "o", color=TEXT_COLOR, markersize=5, zorder=3)
        for branch in self.root_branches:
            self._draw_branch(axes, branch, root, 0)
        self._draw_products(axes)
        if self.has_evidence:
            self._draw_posteriors(axes)

    def _assign_rows(self, branches: Sequence[Branch]) -> None:
        for branch in branches:
            self._assign_rows(branch.children)
            if branch.children:
                self.y[branch] = (self.y[branch.children[0]] + self.y[branch.children[-1]]) / 2
            else:
                self.leaves.append(branch)
                self.y[branch] = LEAF_HEIGHT * len(self.leaves)

    def _draw_branch(self, axes: Axes, branch: Branch, source: tuple[float, float], depth: int) -> None:
        y, curve_end, right = self.y[branch], self.starts[depth] + CURVE_WIDTH, self.starts[depth + 1]
        left = curve_end + self.edge_widths[depth]
        style, fill, text_color = (
            (RULED_OUT_STYLE, "white", GREY) if branch.is_ruled_out else (POSSIBLE_STYLE, LIGHT_BLUE, TEXT_COLOR)
        )
        corners = [
            source,
            (curve_end - CURVE_WIDTH / 2, source[1]),
            (curve_end - CURVE_WIDTH / 2, y),
            (curve_end, y),
            (left, y),
        ]
        codes = [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4, Path.LINETO]
        axes.add_patch(PathPatch(Path(corners, codes), facecolor="none", **style))
        rounded = "round,pad=0,rounding_size=0.06"
        axes.add_patch(FancyBboxPatch((left, y - 0.14), right - left, 0.28, rounded, facecolor=fill, **style))
        axes.text(
            (curve_end + left) / 2,
            y - 0.03,
            self.probability_labels[branch],
            ha="center",
            va="bottom",
            size=PROBABILITY_FONT_SIZE,
            c=text_color,
        )
        axes.text((left + right) / 2, y, self.labels[branch], ha="center", va="center", color=text_color)
        if not branch.children and right < self.starts[-1]:
            axes.plot([right + PADDING, self.starts[-1]], [y, y], color=LIGHT_GREY, linestyle=":", linewidth=1)
        for child in branch.children:
            self._draw_branch(axes, child, (right, y), depth + 1)

    def _draw_products(self, axes: Axes) -> None:
        _draw_cell(axes, self.products_end, 0, "product", weight="bold")
        for leaf, path in zip(self.leaves, self.path_labels, strict=True):
            _draw_cell(axes, self.products_end, self.y[leaf], path, color=GREY if leaf.is_ruled_out else TEXT_COLOR)

    def _draw_posteriors(self, axes: Axes) -> None:
        _draw_cell(axes, self.width, 0, "posterior", weight="bold")
        for leaf in self.leaves:
            if leaf.is_ruled_out:
                _draw_cell(axes, self.width, self.y[leaf], "ruled out", style="italic", color=GREY)
            else:
                _draw_cell(axes, self.width, self.y[leaf], leaf.posterior, weight="bold")
        bottom = LEAF_HEIGHT * (len(self.leaves) + 1)
        axes.plot(
            [self.starts[-1] + 2 * PADDING, self.products_end],
            [bottom - LEAF_HEIGHT / 2] * 2,
            color=TEXT_COLOR,
            linewidth=0.8,
        )
        _draw_cell(axes, self.products_end, bottom, self.evidence)
        left = " of what is left" if any(leaf.is_ruled_out for leaf in self.leaves) else ""
        _draw_cell(axes, self.starts[-1], bottom, f"evidence: the sum{left}")


def _iter_levels(branches: list[Branch]) -> Iterator[list[Branch]]:
    while branches:
        yield branches
        branches = [child for branch in branches for child in branch.children]


def _format_near_one(siblings: list[Branch]) -> dict[Branch, str]:
    """Format a probability that would round to 1 as 1 minus the sum of its siblings."""
    probabilities = [branch.conditional_probability for branch in siblings]
    if len(siblings) < 2 or are_short_fractions(probabilities):
        return {}
    return {
        branch: text
        for branch, text in zip(siblings, format_decimal_distribution(probabilities), strict=True)
        if text.startswith(("1 -", "≈"))
    }


def _measure_widest(texts: Sequence[str], size: float = 10, bold: bool = False) -> float:
    return max(measure_inches(text, size, bold) for text in texts)


def _draw_cell(axes: Axes, right: float, y: float, text: str, **style: Any) -> None:
    axes.text(right, y, text, ha="right", va="center", **style)
