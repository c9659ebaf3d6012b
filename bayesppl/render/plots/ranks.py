"""The rank histograms of a calibration."""

from itertools import islice

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from scipy import stats

from bayesppl.comparison.calibration.ranks import BIN_COUNT
from bayesppl.comparison.calibration.report import CalibrationReport
from bayesppl.render.plots.canvas import BLUE, GREY, PALE_GREY, RED, TEXT_COLOR, NotebookFigure, create_panels
from bayesppl.render.plots.text_metrics import split_to_width
from bayesppl.render.views.calibration import format_run

MAX_PANELS = 9
BAND_PROBABILITY = 0.99


def plot_ranks(report: CalibrationReport) -> NotebookFigure:
    quantities = dict(islice(report.quantities.items(), MAX_PANELS))
    band_style = {"facecolor": PALE_GREY, "edgecolor": GREY, "linestyle": ":"}
    legend = [
        (Line2D([], [], color=TEXT_COLOR, linestyle="--", linewidth=1), "uniform"),
        (Patch(**band_style), f"{BAND_PROBABILITY:.0%} band of one bin"),  # type: ignore[arg-type]
    ]
    caption = f"Verdict: {report.verdict}. {format_run(report)}"
    if len(quantities) < len(report.quantities):
        caption += f" The worst {len(quantities)} of {len(report.quantities):,} quantities."
    # The scenario's own evidence is omitted from the caption, since the replicates replace it.
    figure, panels, panel_width = create_panels(report.scenario.observe(None), caption, [1.5] * len(quantities), legend)
    band, edges = stats.binom.interval(BAND_PROBABILITY, report.replicates, 1 / BIN_COUNT), np.arange(BIN_COUNT)
    for axes, (key, quantity) in zip(panels, quantities.items(), strict=True):
        axes.axhspan(*band, **band_style)
        color = RED if quantity.disagrees else BLUE
        axes.bar((edges + 0.5) / BIN_COUNT, quantity.histogram, 0.85 / BIN_COUNT, color=color, alpha=0.75)
        axes.axhline(report.replicates / BIN_COUNT, color=TEXT_COLOR, linestyle="--", linewidth=1)
        axes.set(xlim=(0, 1), xticks=(0, 0.5, 1), xlabel="rank of the true value", ylabel="replicates")
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.set_title(split_to_width(key + ": disagrees" * quantity.disagrees, panel_width - 0.6, bold=True))
    return figure
