"""Builds the blocks of a Report: the verdict and its reason, then the supporting statistics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bayesppl.comparison.report import Event, Report, round_up_bound
from bayesppl.errors import format_name_list
from bayesppl.render.blocks import Block, Emphasis, Heading, TextTable, format_count
from bayesppl.render.number_format import format_number, format_number_at_scale, format_probability
from bayesppl.render.terminal import render_blocks
from bayesppl.render.views.claims import build_claim_blocks
from bayesppl.render.views.posterior import format_method
from bayesppl.render.views.scenario import format_conditions

MAX_EVENTS = 12
MAX_QUERY_ROWS = 24
MAX_UNVISITED = 4

SCOPE_NOTE = "Agreement does not cover the spec itself: a mistake there reaches both sides alike."


def format_report(report: Report) -> str:
    return render_blocks(build_report_blocks(report))


def build_report_blocks(report: Report) -> list[Block]:
    title = report.scenario.title
    scenario_text = " ".join(
        filter(None, [title and title + "." * (title[-1] not in ".?!"), format_conditions(report.scenario)])
    )
    verdict_block = Emphasis(f"Verdict: {report.verdict}. {report.reason}")
    return [
        verdict_block,
        *build_claim_blocks(report.claims),
        *_build_cause_blocks(report),
        scenario_text,
        *_build_statistics_blocks(report, MAX_EVENTS),
        *_build_mixing_blocks(report),
        *_build_coverage_blocks(report),
    ]


def build_detail_blocks(report: Report, max_events: int) -> list[Block]:
    """Build the report without its verdict, reason, title and ArviZ diagnostics."""
    return [
        *build_claim_blocks(report.claims),
        *_build_cause_blocks(report),
        *_build_statistics_blocks(report, max_events),
        *_build_coverage_blocks(report),
    ]


def _build_cause_blocks(report: Report) -> list[Block]:
    blocks: list[Block] = [
        f"What to do: {cause.remedy}" if cause.text == report.reason else f"{cause.text} {cause.remedy}"
        for cause in report.causes
    ]
    if report.run is not None and report.run.timed_out:
        phases = ", ".join(f"{seconds:.1f} s {phase}" for phase, seconds in report.run.phase_seconds.items())
        remedy = ", or ask for less with --tolerance" * bool(report.events)
        blocks.append(f"The time ran out: {phases}. Allow more with --max-seconds{remedy}.")
    return blocks


def _build_statistics_blocks(report: Report, max_events: int) -> list[Block]:
    """Tabulate the queried marginals if they are few, and the worst events."""
    if not report.events:
        return []
    estimates = dict(_iter_scalar_estimates(report))
    index_by_key = {key: index for index, key in enumerate(estimates)}
    asked = [
        event
        for event in report.events
        if event.kind == "state" and event.states[0] in estimates.get(event.names[0], ())
    ]
    moments = [
        key
        for key in estimates
        if not report.scenario.resolve_quantity(key).variable.states or report.scenario.resolve_quantity(key).is_table
    ]
    if len(asked) + len(moments) > MAX_QUERY_ROWS:
        asked, moments = [], moments[: max_events if len(moments) == len(estimates) else 0]
    asked.sort(key=lambda event: (index_by_key[event.names[0]], list(estimates[event.names[0]]).index(event.states[0])))
    query_tables = [
        _build_event_table(report, asked),
        _build_moment_table(report, {key: estimates[key] for key in moments}),
    ]
    if len(asked) == len(report.events):
        return [*query_tables, _format_draw_summary(report)]
    worst = report.events[: 3 if asked and report.verdict == "agree" else max_events]
    worst_event_blocks = [
        Heading(f"The worst of {format_count(len(report.events), 'event')}"),
        _build_event_table(report, worst),
    ]
    if report.verdict == "agree" or not (asked or moments):
        return [*query_tables, *worst_event_blocks, _format_draw_summary(report)]
    return [*worst_event_blocks, Heading("What is asked"), *query_tables, _format_draw_summary(report)]


def _iter_scalar_estimates(report: Report) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the sampled estimates of each queried variable, plate element and table cell."""
    for name, value in report.sampled.items():
        for key, inner in value.items():
            if not isinstance(inner, Mapping):
                yield name, value
                break
            yield (key if report.scenario.resolve_quantity(name).is_table else f"{name}[{key}]"), inner


def _format_exact_probability(report: Report, event: Event) -> str:
    """Format the exact probability; near 1, the complement is the sum of the other states, to avoid cancellation."""
    if not event.states or event.exact < 0.999:
        return format_probability(event.exact)
    others = (
        other.exact for other in report.events if other.names == event.names and other.states and other is not event
    )
    return format_probability(event.exact, sum(others))


def _build_event_table(report: Report, events: Sequence[Event]) -> Block:
    rows = [
        [
            event.label,
            "≈" * (event.is_estimated and report.reference_label == "exact") + _format_exact_probability(report, event),
            format_probability(event.sampled),
            f"±{event.error:.4f}" if not 0 < event.error < 5e-5 else f"±{event.error:.0e}",
            "differs" if event.disagrees else "-" if event.within >= 1 else f"±{round_up_bound(event.within):g}",
        ]
        for event in events
    ]
    return TextTable(["event", report.reference_label, "sampled", "error", "within"], rows, "lrrrr") if rows else ""


def _build_moment_table(report: Report, sampled: Mapping[str, Mapping[str, Any]]) -> Block:
    rows = []
    for key, moments in sampled.items():
        exact = report.get_posterior()[key]
        means = [format_number_at_scale(mean, exact.sd) for mean in (exact.mean, moments["mean"])]
        rows.append([key, *means, format_number(exact.sd), format_number(moments["sd"])])
    label = report.reference_label
    return TextTable(["variable", f"{label} mean", "sampled", f"{label} sd", "sampled"], rows, "lrrrr") if rows else ""


def _format_draw_summary(report: Report) -> str:
    run, size = report.run, f"{format_count(report.draws, 'draw')} in {format_count(report.chains, 'chain')}"
    if run is None:
        source = f"{size}, taken as {'a Markov chain' if report.chains == 1 else 'Markov chains'}."
    elif run.independent:
        source = f"{size}, all independent; seed {run.seed}."
    else:
        source = f"{size}, taken as Markov chains (sampler {run.sampler}: {run.description}); seed {run.seed}."
    margin_text = "no tolerance" if report.within >= 1 else f"every event to within ±{round_up_bound(report.within):g}"
    if (weights := report.weights) is not None:
        pareto_k = "" if weights.pareto_k is None else f", Pareto k {weights.pareto_k:.2f}"
        source += f" They are resampled by their weights: effective size {weights.effective_size:,.0f}{pareto_k}."
    if report.reference_label != "exact":
        return f"{source} Against {report.get_posterior().method}, they show {margin_text}."
    reference = f"; ≈ marks an estimate from {report.reference_draws:,} exact draws" * bool(report.reference_draws)
    return f"{source} They show {margin_text}. Exact by {format_method(report.get_posterior())}{reference}."


def _build_mixing_blocks(report: Report) -> list[Block]:
    sentences = []
    if constant_names := [
        name
        for name, diagnostics in report.mixing.items()
        if diagnostics.ess is None and diagnostics.draws >= 8 * report.chains
    ]:
        sentences.append(f"ESS and R-hat say nothing of what never moved: {format_name_list(constant_names)}.")
    if varying := {name: diagnostics for name, diagnostics in report.mixing.items() if diagnostics.ess is not None}:
        slowest = next(iter(varying))
        text = f"ArviZ on the slowest: lowest ESS {varying[slowest].ess:,.0f} ({slowest})"
        if rhats := {name: diagnostics.rhat for name, diagnostics in varying.items() if diagnostics.rhat is not None}:
            highest = max(rhats, key=rhats.__getitem__)
            text += f", highest R-hat {rhats[highest]:.3f} ({highest})"
        is_subsample = varying[slowest].draws < 0.99 * report.draws
        sentences.append(f"{text}, over the first {varying[slowest].draws:,} draws." if is_subsample else f"{text}.")
    if report.divergences is not None:
        sentences.append(f"NUTS had {format_count(report.divergences, 'divergence')}.")
    return [" ".join(sentences)]


def _format_coverage(report: Report) -> str:
    """State which variables and joint events were compared, and which variables were not."""
    groups = {(event.kind, event.names) for event in report.events if event.kind in ("joint", "density")}
    pair_count = sum(kind == "joint" and len(names) == 2 for kind, names in groups)
    density_count = sum(kind == "density" for kind, _ in groups)
    counts = {"pair": pair_count, "larger group": len(groups) - pair_count - density_count, "factor": density_count}
    joints = ", ".join(format_count(count, noun) for noun, count in counts.items() if count)
    computed = f" ({format_name_list(report.computed)} computed from the draws)" if report.computed else ""
    return (
        f"Compared: {format_name_list(report.compared)}{computed}{f'; jointly in {joints}' if joints else ''}. "
        f"Not compared: {format_name_list(report.not_compared) or 'no variable'}."
    )


def _build_coverage_blocks(report: Report) -> list[Block]:
    if not report.events:
        return []
    sentences = []
    if report.run is not None and report.run.logp_point_count and all(entry.kind != "model" for entry in report.causes):
        points = format_count(report.run.logp_point_count, "point")
        sentences.append(f"The PyMC model's log-probability matches the spec's at {points}.")
    if report.unvisited:
        states = [f"{entry.label} ({format_probability(entry.exact)})" for entry in report.unvisited[:MAX_UNVISITED]]
        more = f" and {len(report.unvisited) - len(states):,} more" * (len(report.unvisited) > len(states))
        sentences.append(f"Possible but never visited, so untested: {', '.join(states)}{more}.")
    return [
        _format_coverage(report),
        " ".join([*sentences, *report.notes]),
        SCOPE_NOTE if report.verdict != "disagree" else "",
    ]
