"""The running estimate of an event inside its expected band."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from bayesppl.comparison.report import Report, RunningEstimate
from bayesppl.errors import BayespplError
from bayesppl.render.plots.canvas import BLUE, GREY, PALE_GREY, TEXT_COLOR, NotebookFigure, create_panels
from bayesppl.render.plots.comparison import ERROR_BAR_MULTIPLE, format_caption
from bayesppl.render.plots.text_metrics import split_to_width

MAX_PANELS = 4


def plot_running_estimates(report: Report) -> NotebookFigure:
    worst_by_names: dict[tuple[str, ...], RunningEstimate] = {}
    for estimate in report.running:  # A variable's other states mostly mirror its worst one.
        worst_by_names.setdefault(estimate.event.names, estimate)
    estimates = list(worst_by_names.values())[:MAX_PANELS]
    if not estimates:
        raise BayespplError("there are too few draws for a running estimate; try the plot 'comparison'")
    legend = [
        (Line2D([], [], color=BLUE), "running estimate"),
        (Line2D([], [], color=TEXT_COLOR, linestyle="--", linewidth=1), report.reference_label),
        (
            Patch(facecolor=PALE_GREY, edgecolor=GREY, linestyle=":"),
            f"expected band, ± {ERROR_BAR_MULTIPLE} standard errors",
        ),
    ]
    selection_note = " The worst events." if len(report.events) > 2 else ""
    heights = [2.6 if len(estimates) == 1 else 1.9] * len(estimates)
    figure, panels, panel_width = create_panels(
        report.scenario, format_caption(report) + selection_note, heights, legend, max_columns=2
    )
    for axes, running in zip(panels, estimates, strict=True):
        _draw_running(axes, running, report.draws)
        mark = ": disagrees" if running.event.disagrees else ""
        axes.set_title(split_to_width(running.event.label + mark, panel_width - 0.6, bold=True))
    return figure


def _draw_running(axes: Axes, running: RunningEstimate, draws: int) -> None:
    """Draw the estimate and the band expected of an unbiased sampler with the same relative effective sample size."""
    event = running.event
    counts = np.geomspace(running.draws[0], running.draws[-1], 100)
    effective = counts * np.clip(np.nan_to_num(event.ess / draws, nan=1), 1 / draws, 1)
    half_width = ERROR_BAR_MULTIPLE * np.sqrt(event.exact * (1 - event.exact) / effective)
    band = np.clip([event.exact - half_width, event.exact + half_width], 0, 1)
    axes.fill_between(counts, *band, facecolor=PALE_GREY, edgecolor=GREY, linestyle=":", linewidth=0.8)
    axes.axhline(event.exact, color=TEXT_COLOR, linestyle="--", linewidth=1)
    axes.plot(running.draws, running.estimates, color=BLUE, marker="o", markevery=[-1], markersize=4)
    axes.set(xscale="log", xlabel="draws")
    is_narrow = running.draws[-1] < 100 * running.draws[0]
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if is_narrow else (1,), numticks=6))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
