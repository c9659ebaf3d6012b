"""The exact density of each numeric variable over a histogram of its draws."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from bayesppl.comparison.report import Report
from bayesppl.errors import BayespplError
from bayesppl.render.plots.canvas import BLUE, LIGHT_BLUE, TEXT_COLOR, NotebookFigure, create_panels
from bayesppl.render.plots.comparison import format_caption
from bayesppl.render.plots.curves import compute_bin_edges, compute_density_curve, format_density_axes
from bayesppl.render.plots.text_metrics import truncate_to_width

MAX_DENSITIES = 12


def plot_densities(report: Report) -> NotebookFigure:
    if not report.thinned:
        raise BayespplError("the draws hold no numeric variable, so there are no densities; try the plot 'comparison'")
    worst = dict.fromkeys(event.names[0] for event in report.events if event.names[0] in report.thinned)
    selected = list(dict.fromkeys([*worst, *report.thinned]))[:MAX_DENSITIES]
    names = [name for name in report.thinned if name in selected]
    legend = [
        (Line2D([], [], color=TEXT_COLOR), report.reference_label),
        (Patch(facecolor=LIGHT_BLUE, edgecolor=BLUE), "some of the draws"),
    ]
    selection_note = f" The worst {len(names)} of {len(report.thinned):,}." if len(names) < len(report.thinned) else ""
    heights = [2.4 if len(names) == 1 else 1.3] * len(names)
    figure, panels, panel_width = create_panels(
        report.scenario, format_caption(report) + selection_note, heights, legend
    )
    for axes, name in zip(panels, names, strict=True):
        _draw_density(axes, report.get_posterior()[name], np.ravel(report.thinned[name]))
        axes.set_title(truncate_to_width(name, panel_width, bold=True))
    return figure


def _draw_density(axes: Axes, marginal: Any, draws: np.ndarray) -> None:
    """Draw the exact density over a histogram; the range also covers the central 90% of `draws`."""
    bulk = tuple(np.quantile(draws, [0.05, 0.95]))
    edges = compute_bin_edges(marginal, 36, bulk)
    heights = np.histogram(draws, edges)[0] / len(draws) / np.diff(edges)
    axes.stairs(heights, edges, fill=True, facecolor=LIGHT_BLUE, edgecolor=BLUE, linewidth=0.6)
    axes.plot(
        *compute_density_curve(
            marginal, edges if marginal.integer else compute_bin_edges(marginal, included_range=bulk)
        ),
        color=TEXT_COLOR,
        linewidth=1.3,
    )
    format_density_axes(axes, edges, marginal.integer)
