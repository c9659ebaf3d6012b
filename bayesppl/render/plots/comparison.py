"""Plots exact and sampled event probabilities, with error bars."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from bayesppl.comparison.report import Event, Report
from bayesppl.errors import BayespplError
from bayesppl.render.blocks import format_count
from bayesppl.render.plots.canvas import (
    BLUE,
    GREY,
    PALE_GREY,
    RED,
    ROW_HEIGHT,
    TEXT_COLOR,
    NotebookFigure,
    create_figure,
    label_rows,
    set_constrained_layout,
)

MAX_EVENTS = 12
ERROR_BAR_MULTIPLE = 3
EXACT_STYLE = {"marker": "D", "color": TEXT_COLOR, "markerfacecolor": "none", "markersize": 8, "linestyle": "none"}
SAMPLED_STYLES: dict[bool, dict[str, Any]] = {
    False: {"marker": "o", "color": BLUE, "markersize": 4.5, "linestyle": "none"},
    True: {"marker": "X", "color": RED, "markersize": 7, "linestyle": "none"},
}


def plot_comparison(report: Report) -> NotebookFigure:
    """Plot the worst events with their labels and, if there are more, all events in a scatter plot."""
    worst_events, has_more = report.events[:MAX_EVENTS], len(report.events) > MAX_EVENTS
    if not worst_events:
        raise BayespplError("no event was compared, so there is nothing to plot")
    legend: list[tuple[Any, str]] = [(Line2D([], [], **EXACT_STYLE), report.reference_label)]
    legend.append((Line2D([], [], **SAMPLED_STYLES[False]), f"sampled ± {ERROR_BAR_MULTIPLE} standard errors"))
    legend += (
        [(Line2D([], [], **SAMPLED_STYLES[True]), "disagrees")]
        if any(event.disagrees for event in worst_events)
        else []
    )
    legend.append((Patch(facecolor=PALE_GREY, edgecolor=GREY, linestyle=":"), f"tolerance ±{report.tolerance:g}"))
    heights = [ROW_HEIGHT * len(worst_events) + 0.2, *([1.6] if has_more else [])]
    figure, area_fraction = create_figure(
        report.scenario, format_caption(report), 8.6, sum(heights) + 0.9 * len(heights) + 0.1, legend
    )
    set_constrained_layout(figure, area_fraction)
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    values, differences = figure.add_subplot(grid[0, 0]), figure.add_subplot(grid[0, 1])
    _draw_events(values, differences, worst_events)
    _draw_tolerance(differences, report.tolerance, "x")
    values.set_title(f"The worst {len(worst_events)} events" if has_more else "Every event")
    if has_more:
        _draw_scatter(figure.add_subplot(grid[1, :]), report)
    return figure


def format_caption(report: Report) -> str:
    return f"Verdict: {report.verdict}, after {format_count(report.draws, 'draw')}."


def _draw_events(values: Axes, differences: Axes, events: Sequence[Event]) -> None:
    for row, event in enumerate(events):
        error = min(ERROR_BAR_MULTIPLE * np.nan_to_num(event.error), 1)
        style = SAMPLED_STYLES[bool(event.disagrees)]
        values.plot(event.exact, row, **EXACT_STYLE)
        values.errorbar(event.sampled, row, xerr=error, elinewidth=1, **style)
        differences.errorbar(event.sampled - event.exact, row, xerr=error, elinewidth=1, capsize=2, **style)
    label_rows(values, [event.label for event in events], 2.9)
    values.set(xlim=(-0.05, 1.05), xlabel="probability")
    values.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
    differences.set(ylim=values.get_ylim(), xlabel="difference")
    differences.set_yticks(range(len(events)), [])
    differences.tick_params(axis="y", length=0)
    for axes in (values, differences):
        axes.grid(axis="y", color=PALE_GREY)
        axes.set_axisbelow(True)


def _draw_tolerance(axes: Axes, tolerance: float, axis: str) -> None:
    span, line = (axes.axvspan, axes.axvline) if axis == "x" else (axes.axhspan, axes.axhline)
    span(-tolerance, tolerance, facecolor=PALE_GREY, edgecolor=GREY, linestyle=":", linewidth=0.8, zorder=0)
    line(0, color=TEXT_COLOR, linewidth=0.8, zorder=1)
    limit = 1.05 * max(map(abs, axes.get_xlim() if axis == "x" else axes.get_ylim()))
    axes.set(**{f"{axis}lim": (-limit, limit)})
    getattr(axes, f"{axis}axis").set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], symmetric=True))


def _draw_scatter(axes: Axes, report: Report) -> None:
    for disagrees, style in SAMPLED_STYLES.items():
        events = [event for event in report.events if event.disagrees == disagrees]
        points = [event.exact for event in events], [event.sampled - event.exact for event in events]
        axes.plot(
            *points, **style | {"markersize": style["markersize"] * 0.75}, alpha=0.7, markeredgewidth=0, rasterized=True
        )
    _draw_tolerance(axes, report.tolerance, "y")
    axes.set(
        title=f"All {len(report.events):,} events", xlabel=f"{report.reference_label} probability", ylabel="difference"
    )
    axes.set_xlim(-0.02, 1.02)
