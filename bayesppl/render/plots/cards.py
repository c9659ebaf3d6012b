"""One variable's box in the network plot: its name, its evidence and a small chart of its marginal."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from bayesppl.analysis.marginals import format_value, has_states, list_scalar_keys
from bayesppl.exact.posterior import Posterior
from bayesppl.render.number_format import format_moments, format_probabilities
from bayesppl.render.plots.canvas import BLUE, GREY, LIGHT_BLUE, PALE_GREY, TEXT_COLOR
from bayesppl.render.plots.curves import compute_bin_edges, compute_density_curve
from bayesppl.render.plots.text_metrics import SMALL_FONT_SIZE, measure_inches, split_to_width, truncate_to_width
from bayesppl.render.state_selection import merge_other_states, select_top_states
from bayesppl.spec.ir.evidence import PointEvidence, RepeatedEvidence
from bayesppl.spec.scenario import Scenario

CARD_WIDTH = 1.9
HEADER_HEIGHT = 0.25
LINE_HEIGHT = 0.18
PADDING = 0.06
TINY_FONT_SIZE = 7.5
MAX_STATES = 4
CHART_HEIGHT = 0.42


class Card(NamedTuple):
    """`chart(axes, left, top)` fills `chart_height` inches between the name and the `notes`."""

    name: str
    is_conditioned: bool
    notes: list[str]
    chart: Callable[[Axes, float, float], None] | None = None
    chart_height: float = 0.0

    @property
    def heading(self) -> str:
        return split_to_width(self.name, CARD_WIDTH - 2 * PADDING, SMALL_FONT_SIZE, bold=True)

    @property
    def heading_height(self) -> float:
        return HEADER_HEIGHT + LINE_HEIGHT * self.heading.count("\n")

    @property
    def height(self) -> float:
        return self.heading_height + PADDING + self.chart_height + LINE_HEIGHT * len(self.notes)


def build_card(scenario: Scenario, posterior: Posterior | None, name: str) -> Card:
    variable, evidence = scenario.variables[name], scenario.evidence.get(name)
    if name in scenario.interventions:
        return Card(name, True, [f"set to {format_value(variable, scenario.interventions[name])}"])
    if isinstance(evidence, PointEvidence):
        return Card(name, True, [f"observed: {format_value(variable, evidence.value)}"])
    if variable.plate:
        return _build_plate_card(scenario, posterior, name)
    notes = [] if evidence is None else ["partly observed"]
    if isinstance(evidence, RepeatedEvidence):
        notes = [f"the next, after {sum(evidence.counts):,} observed"]
    if posterior is None:
        return Card(name, bool(notes), notes)
    marginal: Any = posterior[name]
    if not has_states(marginal):
        return Card(
            name, bool(notes), [format_moments(marginal), *notes], partial(_draw_density, marginal), CHART_HEIGHT
        )
    probabilities = merge_other_states(marginal, select_top_states(marginal, MAX_STATES))
    return Card(name, bool(notes), notes, partial(_draw_bars, probabilities), LINE_HEIGHT * len(probabilities))


def draw_card(axes: Axes, card: Card, left: float, top: float) -> None:
    """Draw `card`. An observed or intervened variable gets a dark heading."""
    heading_color = TEXT_COLOR if card.is_conditioned else PALE_GREY
    axes.add_patch(Rectangle((left, top), CARD_WIDTH, card.heading_height, facecolor=heading_color, linewidth=0))
    axes.add_patch(
        Rectangle(
            (left, top),
            CARD_WIDTH,
            card.height,
            fill=False,
            edgecolor=TEXT_COLOR if card.is_conditioned else GREY,
            linewidth=0.8,
        )
    )
    text_color = "white" if card.is_conditioned else TEXT_COLOR
    axes.text(
        left + PADDING,
        top + card.heading_height / 2,
        card.heading,
        size=SMALL_FONT_SIZE,
        weight="bold",
        va="center",
        color=text_color,
    )
    top += card.heading_height + PADDING / 2
    if card.chart:
        card.chart(axes, left + PADDING, top)
    for index, note in enumerate(card.notes):
        y = top + card.chart_height + LINE_HEIGHT * (index + 0.5)
        axes.text(
            left + PADDING,
            y,
            truncate_to_width(note, CARD_WIDTH - 2 * PADDING, TINY_FONT_SIZE),
            size=TINY_FONT_SIZE,
            va="center_baseline",
        )


def _build_plate_card(scenario: Scenario, posterior: Posterior | None, name: str) -> Card:
    variable, values = scenario.variables[name], scenario.observations[name].values
    observed = int(np.isfinite(values).sum())
    notes = [f"one per {variable.plate}: {len(values):,}", *([f"{observed:,} observed"] if observed else [])]
    notes += [f"depends on {reference}" for reference in variable.inputs if reference.kind == "previous"]
    if posterior is None or observed == len(values):
        return Card(name, observed > 0, notes)
    marginals: list[Any] = [posterior[key] for key in list_scalar_keys(scenario, name)]
    selection = "by copy" if len(marginals) == len(values) else "first and last"
    if variable.states:
        spans = np.array([[0, float(marginal[variable.states[0]])] for marginal in marginals])
        caption = f"P({variable.states[0]}), {selection}"
    else:
        spans = np.array([[marginal.quantile(0.025), marginal.quantile(0.975)] for marginal in marginals], float)
        spans = (spans - spans.min()) / (np.ptp(spans) or 1)
        caption = f"95% intervals, {selection}"
    return Card(name, observed > 0, [caption, *notes], partial(_draw_spans, spans), CHART_HEIGHT)


def _draw_bars(marginal: Mapping[str, float], axes: Axes, left: float, top: float) -> None:
    texts = format_probabilities(marginal.values())
    right = left + CARD_WIDTH - 2 * PADDING
    start, end = left + 0.76, right - max(measure_inches(text, TINY_FONT_SIZE) for text in [*texts, "0.0000"]) - PADDING
    ys = top + LINE_HEIGHT * (np.arange(len(marginal)) + 0.5)
    axes.barh(ys, end - start, LINE_HEIGHT * 0.62, start, color=PALE_GREY)
    axes.barh(ys, (end - start) * np.array(list(marginal.values()), float), LINE_HEIGHT * 0.62, start, color=BLUE)
    for y, state, text in zip(ys, marginal, texts, strict=True):
        axes.text(
            left,
            y,
            truncate_to_width(state, start - left - PADDING / 2, TINY_FONT_SIZE),
            size=TINY_FONT_SIZE,
            va="center_baseline",
        )
        axes.text(right, y, text, size=TINY_FONT_SIZE, va="center_baseline", ha="right")


def _draw_density(marginal: Any, axes: Axes, left: float, top: float) -> None:
    x, y = compute_density_curve(marginal, compute_bin_edges(marginal, 60))
    x = left + (CARD_WIDTH - 2 * PADDING) * (x - x[0]) / np.ptp(x)
    base = top + CHART_HEIGHT - PADDING / 2
    axes.fill_between(
        x,
        base,
        base - (CHART_HEIGHT - PADDING) * y / (y.max() or 1),
        facecolor=LIGHT_BLUE,
        edgecolor=BLUE,
        linewidth=0.8,
    )


def _draw_spans(spans: np.ndarray, axes: Axes, left: float, top: float) -> None:
    """Draw one vertical bar per element; `spans` has axes (element, lower or upper end) and values from 0 to 1."""
    step, bar_height = (CARD_WIDTH - 2 * PADDING) / len(spans), CHART_HEIGHT - PADDING
    xs = left + step * (np.arange(len(spans)) + 0.5)
    axes.bar(xs, bar_height, min(0.6 * step, 0.1), top + PADDING / 2, color=PALE_GREY)
    axes.bar(
        xs,
        -bar_height * np.ptp(spans, axis=1),
        min(0.6 * step, 0.1),
        top + PADDING / 2 + bar_height * (1 - spans[:, 0]),
        color=BLUE,
    )
