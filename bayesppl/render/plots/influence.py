"""Plots evidence influence and parameter sensitivity."""

import math

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bayesppl.analysis.explain.records import Explanation
from bayesppl.errors import BayespplError
from bayesppl.render.derivation_format import format_target_label, format_target_value
from bayesppl.render.number_format import format_signed
from bayesppl.render.plots.canvas import BLUE, GREY, ROW_HEIGHT, TEXT_COLOR, NotebookFigure, create_panels, label_rows
from bayesppl.render.plots.text_metrics import SMALL_FONT_SIZE


def plot_influence(explanation: Explanation) -> NotebookFigure:
    derivation = next(iter(explanation.workings.values()))
    charts = {
        "What each finding adds, given the others": [
            (influence.finding, influence.change)
            for influence in derivation.influences
            if not math.isnan(influence.change)
        ],
        "What 10% higher odds in a cell would add": [
            (cell.path, cell.effect / 10) for cell in derivation.sensitivities
        ],
    }
    charts = {title: rows for title, rows in charts.items() if rows}
    if not charts:
        raise BayespplError(
            f"{derivation.name} has no two findings, and no table cell, to compare for influence; try the plot 'bars'"
        )
    target_value = format_target_value(derivation, derivation.posterior)
    caption = f"What moves {format_target_label(derivation)}, which is {target_value}."
    heights = [ROW_HEIGHT * len(rows) + 0.1 for rows in charts.values()]
    figure, panels, _ = create_panels(explanation.scenario, caption, heights, max_columns=1)
    for axes, (title, rows) in zip(panels, charts.items(), strict=True):
        _draw_changes(axes, rows)
        axes.set_title(title)
    return figure


def _draw_changes(axes: Axes, rows: list[tuple[str, float]]) -> None:
    labels, changes = zip(*rows, strict=True)
    bars = axes.barh(range(len(rows)), changes, 0.65, color=[BLUE if change > 0 else GREY for change in changes])
    axes.bar_label(bars, [format_signed(change) for change in changes], padding=3, size=SMALL_FONT_SIZE)
    label_rows(axes, labels, 2.9)
    low, high = min(0, *changes), max(0, *changes)
    margin = 0.4 * (high - low) or 1
    axes.set_xlim(low - (margin if low else margin / 20), high + margin)
    axes.axvline(0, color=TEXT_COLOR, linewidth=0.8)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:.3g}")
