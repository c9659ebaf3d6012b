"""Plots marginals against the swept parameter, and marks where the most probable state changes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from bayesppl.analysis.sweep.records import Sweep
from bayesppl.render.number_format import format_number
from bayesppl.render.plots.canvas import BLUE, GREY, LIGHT_BLUE, RED, TEXT_COLOR, NotebookFigure, create_panels
from bayesppl.render.plots.text_metrics import SMALL_FONT_SIZE, truncate_to_width
from bayesppl.render.views.sweep import format_parameter_value, select_sweep_states

MAX_PANELS = 4
MAX_MARKERS = 12
CHANGE_STYLE: dict[str, Any] = {"linestyle": "none", "marker": "o", "color": TEXT_COLOR, "markerfacecolor": "white"}
LINE_STYLES = (
    (BLUE, "-"),
    (RED, (0, (5, 2))),
    ("#2f855a", (0, (1, 1.2))),
    ("#7b4bb0", (0, (6, 1.5, 1.5, 1.5))),
    (TEXT_COLOR, (0, (3, 1.2, 1, 1.2, 1, 1.2))),
)


def plot_sweep(sweep: Sweep) -> NotebookFigure:
    names = sweep.rank_variables()[:MAX_PANELS]
    caption = f"The answer as {sweep.path} varies"
    if len(names) < len(sweep.answers):
        caption += f": the {len(names)} of {len(sweep.answers):,} variables that move most"
    legend: list[tuple[object, str]] = []
    if has_current := sweep.values.min() <= sweep.current <= sweep.values.max():
        tick = Line2D([], [], color=GREY, linestyle="none", marker="|", markersize=11)
        legend.append((tick, f"as written, {format_parameter_value(sweep.current)}"))
    if any(change.variable in names and change.value is not None for change in sweep.changes):
        legend.append((Line2D([], [], **CHANGE_STYLE), "most probable state changes"))
    if sweep.numeric.intersection(names):
        legend += [(Line2D([], [], color=BLUE), "mean"), (Patch(color=LIGHT_BLUE), "95% interval")]
    heights = [2.9 if len(names) == 1 else 1.9] * len(names)
    figure, panels, panel_width = create_panels(sweep.scenario, f"{caption}.", heights, legend, max_columns=1)
    for axes, name in zip(panels, names, strict=True):
        (_draw_interval if name in sweep.numeric else _draw_states)(axes, sweep, name)
        if has_current:
            axes.axvline(sweep.current, color=GREY, linewidth=0.8, zorder=1)
        axes.set_title(truncate_to_width(name + _format_changes(sweep, name), panel_width - 2.2, bold=True))
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.update_datalim([(sweep.values.min(), 0), (sweep.values.max(), 0)], updatey=False)
        axes.margins(x=0.02)
    panels[-1].set_xlabel(truncate_to_width(sweep.path, panel_width - 2.2))
    return figure


def _format_changes(sweep: Sweep, name: str) -> str:
    points = [
        format_number(change.value) for change in sweep.changes if change.variable == name and change.value is not None
    ]
    return f": changes at {', '.join(points)}" if 0 < len(points) <= 3 else ""


def _draw_states(axes: Axes, sweep: Sweep, name: str) -> None:
    order, states = np.argsort(sweep.values), select_sweep_states(sweep, name, len(LINE_STYLES))
    marker = "." if len(order) <= MAX_MARKERS else ""
    lines = [
        axes.plot(
            sweep.values[order], sweep[name][state][order], color=color, linestyle=dashes, linewidth=2, marker=marker
        )[0]
        for state, (color, dashes) in zip(states, LINE_STYLES, strict=False)
    ]
    for change in sweep.changes:
        if change.variable == name and change.value is not None:
            axes.plot(change.value, change.probability, zorder=4, **CHANGE_STYLE)
    labels = [truncate_to_width(state, 1.2, SMALL_FONT_SIZE + 0.5) for state in states]
    axes.legend(
        lines,
        labels,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=SMALL_FONT_SIZE + 0.5,
        handlelength=3,
    )
    axes.set(ylim=(-0.03, 1.03), ylabel="probability")


def _draw_interval(axes: Axes, sweep: Sweep, name: str) -> None:
    order, curves = np.argsort(sweep.values), sweep[name]
    axes.fill_between(sweep.values[order], curves["2.5%"][order], curves["97.5%"][order], color=LIGHT_BLUE)
    axes.plot(
        sweep.values[order],
        curves["mean"][order],
        color=BLUE,
        linewidth=2,
        marker="." if len(order) <= MAX_MARKERS else "",
    )
