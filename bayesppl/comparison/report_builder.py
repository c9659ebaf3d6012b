"""Construction of a `Report` from the final interim analysis of a sequential test."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bayesppl.comparison.array_types import IntArray
from bayesppl.comparison.diagnosis import MIN_EXPECTED_VISITS, FaultDetector
from bayesppl.comparison.draws.weights import MAX_PARETO_K, MIN_EFFECTIVE_SIZE, WeightDiagnostics
from bayesppl.comparison.exact_fault import detect_exact_fault
from bayesppl.comparison.report import (
    Cause,
    Event,
    MixingDiagnostics,
    PairTable,
    Report,
    RunningEstimate,
    SamplerRun,
    round_up_bound,
)
from bayesppl.comparison.sequential_test import InterimResult, SequentialTest
from bayesppl.comparison.statistics.batch_means import BatchMeansAccumulator
from bayesppl.comparison.statistics.events import EventSet
from bayesppl.comparison.statistics.quantities import QUANTILE_LEVELS, find_numeric_indices
from bayesppl.errors import format_name_list

MAX_MIXING_QUANTITIES = 5
MAX_RUNNING_ESTIMATES = 12
MAX_THINNED_QUANTITIES = 50
MAX_SD_RATIO = 1.5


def build_report(
    test: SequentialTest,
    result: InterimResult,
    notes: Sequence[str] = (),
    divergence_count: int | None = None,
    run: SamplerRun | None = None,
    logp_mismatch: Cause | None = None,
    weights: WeightDiagnostics | None = None,
) -> Report:
    """Build the report for `result`. A `logp_mismatch` overrides the statistical verdict with "disagree"."""
    target, quantities = test.target, test.events.quantities
    records, ranking = _build_event_records(test.events, result), _rank_events(test.events, result)
    verdict = "disagree" if logp_mismatch else result.verdict
    causes = [logp_mismatch] if logp_mismatch else []
    if verdict == "inconclusive" and weights is not None and not weights.is_reliable:
        causes.append(_build_weights_cause(weights))
    elif result.verdict == "disagree" or verdict == "inconclusive":
        may_blame_exact_side = verdict == "disagree" and test.has_exact_reference
        exact_faults = detect_exact_fault(target, test.retained_draws) if may_blame_exact_side else []
        causes += exact_faults or FaultDetector(test, result, records, ranking).find_causes()
    unvisited = [event for event in records if event.kind == "state" and event.sampled == 0 and event.exact > 0]
    query_keys = set(target.reference.scenario.query_keys)
    thinned_indices = sorted(
        find_numeric_indices(quantities),
        key=lambda index: query_keys.isdisjoint({quantities[index].key, quantities[index].element.name}),
    )[:MAX_THINNED_QUANTITIES]
    return Report(
        verdict=verdict,
        reason=causes[0].text if verdict == "disagree" else _format_reason(test, result, records, causes),
        causes=tuple(causes),
        tolerance=test.tolerance,
        within=result.max_bound,
        draws=result.estimates.draw_count,
        chains=test.stuck_detector.chain_count,
        draws_needed=result.required_draw_count if verdict == "inconclusive" else None,
        events=tuple(records[index] for index in ranking.tolist()),
        sampled=_summarize_draws(test, result),
        compared=tuple(quantity.key for quantity in quantities),
        computed=tuple(name for name in target.model.computed_names if name not in target.omitted_names),
        not_compared=tuple(target.omitted_names),
        unvisited=tuple(sorted(unvisited, key=lambda event: -event.exact)),
        notes=(
            *notes,
            *target.notes,
            *_iter_coverage_notes(test, records),
            *_iter_sd_notes(test, verdict, thinned_indices),
        ),
        mixing=_compute_mixing_diagnostics(test, result),
        divergences=divergence_count,
        weights=weights,
        reference_draws=test.reference_sample.size,
        worst_pair=_find_worst_pair(test.events, result, ranking, causes),
        interim_analyses=tuple(test.history),
        running=tuple(
            _compute_running_estimate(test.batch_means, index, records[index])
            for index in ranking[:MAX_RUNNING_ESTIMATES]
        ),
        thinned={quantities[index].key: test.traces.thin_draws(index) for index in thinned_indices},
        run=run,
        scenario=target.reference.scenario,
        posterior=target.reference.query_posterior,
    )


def _build_event_records(events: EventSet, result: InterimResult) -> list[Event]:
    frequency, ess = result.estimates.frequency, result.estimates.effective_draws
    # A constant indicator has zero sample variance, so its standard error uses the exact probability.
    probability = np.where((frequency > 0) & (frequency < 1), frequency, result.exact)
    standard_errors = np.sqrt(probability * (1 - probability) * (1 / np.maximum(ess, 1.0) + 1 / result.reference_sizes))
    columns = (
        result.exact,
        frequency,
        standard_errors,
        result.equivalence_bounds,
        ess,
        result.disagrees,
        events.is_estimated,
    )
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [Event._make(definition + row) for definition, row in zip(events.iter_definitions(), rows, strict=True)]


def _rank_events(events: EventSet, result: InterimResult) -> IntArray:
    """Return event indices: failing events by difference, marginals first; then the rest by bound."""
    differences, is_failing = np.abs(result.estimates.frequency - result.exact), result.disagrees | result.is_discrepant
    severity = np.round(np.where(is_failing, differences, result.equivalence_bounds), 12)
    is_failing_marginal = is_failing & events.is_marginal
    return np.lexsort((-np.round(differences, 12), -severity, ~is_failing_marginal, ~is_failing, ~result.disagrees))


def _find_worst_pair(
    events: EventSet, result: InterimResult, ranking: IntArray, causes: Sequence[Cause]
) -> PairTable | None:
    """Return the pair that the first cause names, or else the pair with the worst event."""
    ranked_groups = events.group_indices[ranking]
    pair_groups = ranked_groups[np.diff(events.packed_groups.member_offsets)[ranked_groups] == 2]
    names_by_group = {
        index: tuple(events.quantities[member].key for member in events.list_members(events.groups[index]))
        for index in dict.fromkeys(pair_groups.tolist())
    }
    if not names_by_group:
        return None
    blamed_names = set(causes[0].names) if causes else set()
    group_index = min(names_by_group, key=lambda index: set(names_by_group[index]) != blamed_names)
    group, cells = events.groups[group_index], events.get_group_slice(group_index)
    exact, sampled, disagrees = (
        column[cells].reshape(events.get_shape(group))
        for column in (result.exact, result.estimates.frequency, result.disagrees.astype(float))
    )
    return PairTable(names_by_group[group_index], tuple(map(events.get_labels, group)), exact, sampled, disagrees > 0)


def _build_weights_cause(weights: WeightDiagnostics) -> Cause:
    problem = (
        f"their effective size is {weights.effective_size:,.0f}, below {MIN_EFFECTIVE_SIZE}"
        if weights.effective_size < MIN_EFFECTIVE_SIZE
        else f"their Pareto k is {weights.pareto_k:.2f}, above {MAX_PARETO_K}"
    )
    remedy = "Use a proposal that is closer to the posterior and has heavier tails, or take more draws."
    return Cause("weights", (), f"The importance weights are too uneven for a verdict: {problem}.", remedy)


def _format_reason(
    test: SequentialTest, result: InterimResult, records: Sequence[Event], causes: Sequence[Cause]
) -> str:
    """Return `Report.reason` for "agree" or "inconclusive"."""
    bound, tolerance = result.max_bound, test.tolerance
    if result.verdict == "agree":
        bound = min(round_up_bound(bound), tolerance)
        is_complete = test.reference_sample.shows_equivalence or not test.reference_sample.size
        events = "event" if is_complete else "closed-form event"
        return f"Every {events} is within ±{bound:g} of its exact probability, and the tolerance is ±{tolerance:g}."
    if causes and (
        causes[0].kind == "weights" or (bound <= tolerance and (result.outliers or result.is_discrepant.any()))
    ):
        return causes[0].text
    if bound >= 1:
        has_constant_quantity = test.stuck_detector.find_unverified_quantities().any()
        detail = "a variable never moved" if has_constant_quantity else "they are too few or move too seldom"
        return f"No disagreement, but the {result.estimates.draw_count:,} draws show no tolerance: {detail}."
    if result.required_draw_count is None:
        detail = f"no draws can show ±{tolerance:g}, as the exact answer is itself good to ±{test.exact_error:.1g}"
        if rounded_keys := [quantity.key for quantity in test.events.quantities if quantity.error > tolerance / 2]:
            detail = (
                f"±{tolerance:g} needs draws with more digits, as rounding distorts {format_name_list(rounded_keys)}"
            )
    elif bound <= tolerance and result.has_unproven_ratio.any():
        asked_events = (records[index] for index in np.flatnonzero(result.has_unproven_ratio).tolist())
        detail = (
            f"but {min(asked_events, key=lambda event: event.exact).label} is asked for and not yet shown to within a "
            f"factor of 2, which about {result.required_draw_count:,} draws would do"
        )
    elif bound <= tolerance:
        rare_events = (records[index] for index in np.flatnonzero(result.has_low_visit_count).tolist())
        rarest_event = min(rare_events, key=lambda event: event.sampled)
        detail = (
            f"but {rarest_event.label} came up too seldom to tell how long a visit lasts, which about "
            f"{result.required_draw_count:,} draws would settle"
        )
    else:
        detail = f"about {result.required_draw_count:,} draws would show ±{tolerance:g}"
    return f"No disagreement; within ±{round_up_bound(bound):g}; {detail}."


def _iter_sd_notes(test: SequentialTest, verdict: str, quantity_indices: Sequence[int]) -> Iterator[str]:
    """Yield a note if the probabilities do not disagree although the standard deviations differ."""
    if verdict == "disagree" or test.history[-1].within > 0.1:
        return
    for index in quantity_indices:
        key, sampled_sd = test.events.quantities[index].key, test.traces.compute_moments(index)["sd"]
        exact_sd = test.target.reference.posterior[key].sd
        if exact_sd and sampled_sd and max(exact_sd / sampled_sd, sampled_sd / exact_sd) > MAX_SD_RATIO:
            problem = (
                "The draws miss a far tail that dominates" if sampled_sd < exact_sd else "A few far draws dominate"
            )
            yield f"{problem} the sd of {key}: it is {exact_sd:.4g} exactly and {sampled_sd:.4g} in the draws."


def _iter_coverage_notes(test: SequentialTest, records: Sequence[Event]) -> Iterator[str]:
    if roundings := test.target.roundings:
        precisions = " or ".join(sorted(set(map(str, roundings.values()))))
        yield f"Compared as rounded to {precisions}: {format_name_list(roundings)}."
    if (sample := test.reference_sample).size and not sample.shows_equivalence:
        yield (
            f"Only {sample.size:,} exact draws were affordable, so the events estimated from them are tested for a "
            "difference but not shown to be within the tolerance."
        )
    if pair_count := test.events.skipped_pair_count:
        yield f"The joint states of {pair_count:,} of the pairs of variables were too costly to solve, so are untested."
    names = dict.fromkeys(
        event.names[0]
        for event in records
        if event.kind == "below"
        and event.sampled in (0, 1)
        and abs(event.sampled - event.exact) > QUANTILE_LEVELS[0] / 2
    )
    if names:
        yield f"A tail was never visited, so is untested: {format_name_list(names)}."


def _summarize_draws(test: SequentialTest, result: InterimResult) -> dict[str, Any]:
    """Return `Report.sampled`: state frequencies or moments of each queried quantity."""
    reference, summaries = test.target.reference, dict[str, Any]()
    query_keys = set(reference.scenario.query_keys)
    for index, quantity in enumerate(test.events.quantities):
        name, position = quantity.element
        if query_keys.isdisjoint({quantity.key, name}):
            continue
        summary: dict[str, float | None]
        if quantity.states:
            frequencies = result.estimates.frequency[test.events.get_group_slice(index)]
            if quantity.undefined_probability:  # Like the exact marginal, condition on a defined value.
                frequencies = frequencies[:-1] / max(1 - frequencies[-1], 1e-300)
            summary = dict(zip(quantity.states, frequencies.tolist(), strict=False))
        else:  # A sample moment is omitted if the posterior moment does not exist.
            marginal, moments = reference.posterior[quantity.key], test.traces.compute_moments(index)
            summary = {
                moment: None if getattr(marginal, moment) is None else value for moment, value in moments.items()
            }
        if quantity.key in query_keys:
            summaries[quantity.key] = summary
        if position and name in query_keys:
            array = reference.layout[name]
            label = quantity.key if array.is_table else quantity.key[len(name) + 1 : -1]
            summaries.setdefault(name, {})[label] = summary
    return {key: summaries[key] for key in reference.scenario.query_keys if key in summaries}


def _compute_mixing_diagnostics(test: SequentialTest, result: InterimResult) -> dict[str, MixingDiagnostics]:
    """Run ArviZ, which is slow on raw draws, on only the quantities with the lowest batch-means ESS."""
    events, (draw_count, frequency, ess, _) = test.events, result.estimates
    visits = draw_count * np.minimum(frequency, 1 - frequency)
    expected_visits = draw_count * np.minimum(result.exact, 1 - result.exact)
    # With few visits the ESS is unreliable. Such an event sorts first if more visits were expected, and last otherwise.
    sort_keys = np.select(
        [visits >= MIN_EXPECTED_VISITS, expected_visits >= MIN_EXPECTED_VISITS, visits > 0],
        [ess, 0.0, 2.0 * draw_count],
        math.inf,
    )
    slowest_states: dict[int, int] = {}
    for event_index in np.argsort(sort_keys[events.is_marginal], kind="stable").tolist():
        if len(slowest_states) == MAX_MIXING_QUANTITIES or sort_keys[event_index] == math.inf:
            break
        quantity_index = int(events.group_indices[event_index])
        slowest_states.setdefault(quantity_index, event_index - events.get_group_slice(quantity_index).start)
    diagnostics = {
        events.quantities[index].key: test.traces.compute_mixing_diagnostics(index, state)
        for index, state in slowest_states.items()
    }
    return dict(sorted(diagnostics.items(), key=lambda item: item[1].ess or 0.0))


def _compute_running_estimate(batch_means: BatchMeansAccumulator, event_index: int, event: Event) -> RunningEstimate:
    draw_counts = batch_means.compute_batch_lengths().sum(axis=0).cumsum()
    visit_counts = batch_means.get_batch_counts(event_index).sum(axis=0).cumsum()
    return RunningEstimate(event, draw_counts, visit_counts / draw_counts)
