"""Plots prior and posterior marginals: bars for named states, densities for numeric quantities."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from bayesppl.analysis.explain.records import Explanation
from bayesppl.analysis.marginals import has_states, list_scalar_keys
from bayesppl.render.number_format import format_probabilities
from bayesppl.render.plots.canvas import BLUE, GREY, LIGHT_BLUE, ROW_HEIGHT, NotebookFigure, create_panels, label_rows
from bayesppl.render.plots.curves import compute_bin_edges, compute_density_curve, format_density_axes
from bayesppl.render.plots.text_metrics import SMALL_FONT_SIZE, split_to_width
from bayesppl.render.state_selection import merge_other_states, select_top_states

MAX_PANELS = 12
TRUNCATED_PANEL_COUNT = 9
MAX_STATES = 8
# Axis limit relative to the posterior's peak; a prior with a pole would flatten the posterior.
MAX_PRIOR_PEAK_RATIO = 2.5
PRIOR_STYLE = {"facecolor": "white", "edgecolor": GREY, "hatch": "////", "linewidth": 0.8}


def plot_bars(explanation: Explanation) -> NotebookFigure:
    posterior, ranked_keys = explanation.posterior, explanation.ranked_keys
    prior = explanation.prior if explanation.findings else None
    keys = ranked_keys if len(ranked_keys) <= MAX_PANELS else ranked_keys[:TRUNCATED_PANEL_COUNT]
    if len(keys) == len(ranked_keys):
        keys = tuple(key for name in posterior for key in list_scalar_keys(posterior.scenario, name))
    marginals = [posterior[key] for key in keys]
    caption = "Prior and posterior" if prior is not None else "Posterior" if explanation.findings else "Prior"
    if len(keys) < len(ranked_keys):
        caption += f": {len(keys)} of {len(ranked_keys):,} answers" + (
            "" if prior is None else ", those that moved most"
        )
    row_height = ROW_HEIGHT if prior is None else 0.42
    heights = [row_height * min(len(item), MAX_STATES) + 0.1 if has_states(item) else 1.3 for item in marginals]
    scale = 1.5 if len(keys) == 1 and heights[0] < 1.6 else 1
    figure, panels, panel_width = create_panels(
        explanation.scenario,
        f"{caption}.",
        [scale * item for item in heights],
        () if prior is None else _build_legend(marginals),
    )
    for axes, key, posterior_marginal in zip(panels, keys, marginals, strict=True):
        prior_marginal = None if prior is None else prior[key]
        if has_states(posterior_marginal):
            _draw_states(axes, prior_marginal, posterior_marginal, panel_width)
        else:
            _draw_densities(axes, prior_marginal, posterior_marginal)
        axes.set_title(split_to_width(key, panel_width * 0.62, bold=True))
    return figure


def _build_legend(marginals: Sequence[Any]) -> list[tuple[Any, str]]:
    priors: list[tuple[Any, str]] = []
    if any(map(has_states, marginals)):
        priors.append((Patch(**PRIOR_STYLE), "prior"))
    if not all(map(has_states, marginals)):
        priors.append((Line2D([], [], color=GREY, linestyle="--"), "prior density"))
    color = BLUE if any(map(has_states, marginals)) else LIGHT_BLUE
    return [*priors, (Patch(facecolor=color, edgecolor=BLUE), "posterior")]


def _draw_states(axes: Axes, prior_marginal: Any, posterior_marginal: Mapping[str, Any], panel_width: float) -> None:
    states = select_top_states(posterior_marginal, MAX_STATES)
    probabilities = merge_other_states(posterior_marginal, states)
    rows = np.arange(len(probabilities))
    if prior_marginal is None:
        _draw_bars(axes, rows, probabilities, 0.7, color=BLUE)
    else:
        _draw_bars(axes, rows - 0.2, merge_other_states(prior_marginal, states), 0.36, **PRIOR_STYLE)
        _draw_bars(axes, rows + 0.2, probabilities, 0.36, color=BLUE)
    label_rows(axes, list(probabilities), panel_width / 3)
    axes.set_xlim(0, 1 + 1 / panel_width)
    axes.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
    axes.spines["bottom"].set_bounds(0, 1)


def _draw_bars(axes: Axes, rows: np.ndarray, probabilities: dict[str, float], thickness: float, **style: Any) -> None:
    bars = axes.barh(rows, [float(p) for p in probabilities.values()], thickness, **style)
    axes.bar_label(bars, format_probabilities(probabilities.values()), padding=3, size=SMALL_FONT_SIZE)


def _draw_densities(axes: Axes, prior_marginal: Any, posterior_marginal: Any) -> None:
    edges = compute_bin_edges(
        posterior_marginal,
        included_range=None if prior_marginal is None else _compute_prior_range(prior_marginal, posterior_marginal),
    )
    x, y = compute_density_curve(posterior_marginal, edges)
    axes.fill_between(x, y, color=LIGHT_BLUE, linewidth=0)
    axes.plot(x, y, color=BLUE)
    if prior_marginal is not None:
        axes.plot(*compute_density_curve(prior_marginal, edges), color=GREY, linestyle="--")
        axes.set_ylim(top=min(axes.get_ylim()[1], MAX_PRIOR_PEAK_RATIO * y.max()))
    format_density_axes(axes, edges, posterior_marginal.integer)


def _compute_prior_range(prior_marginal: Any, posterior_marginal: Any) -> tuple[float, float]:
    """Return the prior's central 80% interval, clipped so that the posterior stays visible."""
    low, high = float(posterior_marginal.quantile(0.01)), float(posterior_marginal.quantile(0.99))
    span = high - low
    return max(float(prior_marginal.quantile(0.1)), low - span), min(float(prior_marginal.quantile(0.9)), high + span)
