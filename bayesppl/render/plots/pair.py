"""The joint distribution of the worst pair, exact beside sampled."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.patches import Patch, Rectangle

from bayesppl.comparison.report import Report
from bayesppl.errors import BayespplError
from bayesppl.render.plots.canvas import BLUE, RED, TEXT_COLOR, NotebookFigure, create_figure, set_constrained_layout
from bayesppl.render.plots.comparison import format_caption
from bayesppl.render.plots.text_metrics import SMALL_FONT_SIZE, truncate_to_width

MAX_ANNOTATED_CELLS = 7  # Along either axis.
MAX_TICKS = 12
COLOR_MAP = LinearSegmentedColormap.from_list("probability", ["white", BLUE])


def plot_worst_pair(report: Report) -> NotebookFigure:
    """Plot the cell probabilities of `report.worst_pair` as two heat maps on one color scale."""
    pair = report.worst_pair
    if pair is None:
        raise BayespplError("no pair of variables was compared; try the plot 'comparison'")
    legend = [(Patch(facecolor="none", edgecolor=RED, linewidth=1.5), "disagrees")] * bool(pair.disagrees.any())
    caption = f"{format_caption(report)} The probability of each cell of the worst pair."
    figure, area_fraction = create_figure(report.scenario, caption, 8.6, 4.2, legend)
    set_constrained_layout(figure, area_fraction)
    panels = figure.subplots(1, 2, sharey=True)
    max_probability = max(pair.exact.max(), pair.sampled.max())
    for axes, title, table in zip(
        panels, (report.reference_label.title(), "Sampled"), (pair.exact, pair.sampled), strict=True
    ):
        _draw_table(axes, table, max_probability)
        axes.set_title(title)
        axes.set_xticks(*_select_ticks(pair.labels[0]), rotation=25, ha="right", rotation_mode="anchor")
    panels[0].set_yticks(*_select_ticks(pair.labels[1]))
    for column, row in np.argwhere(pair.disagrees).tolist():
        panels[1].add_patch(Rectangle((column - 0.46, row - 0.46), 0.92, 0.92, fill=False, color=RED, linewidth=1.5))
    return figure


def _draw_table(axes: Axes, table: np.ndarray, max_probability: float) -> None:
    """Draw `table` with its first axis from left to right, and its second from bottom to top."""
    axes.imshow(table.T, cmap=COLOR_MAP, vmin=0, vmax=max_probability, origin="lower", aspect="auto")
    axes.spines[:].set_visible(True)
    axes.tick_params(length=0)
    if max(table.shape) <= MAX_ANNOTATED_CELLS:
        for (column, row), probability in np.ndenumerate(table):
            color = "white" if probability > 0.75 * max_probability else TEXT_COLOR
            axes.text(column, row, f"{probability:.3f}", ha="center", va="center", size=SMALL_FONT_SIZE, color=color)


def _select_ticks(labels: Sequence[str]) -> tuple[range, list[str]]:
    positions = range(0, len(labels), -(-len(labels) // MAX_TICKS))
    return positions, [truncate_to_width(labels[position], 2.2) for position in positions]
