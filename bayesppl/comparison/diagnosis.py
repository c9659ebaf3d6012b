"""Diagnosis of a verdict other than "agree", by matching the draws against the signatures of common faults."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from bayesppl.comparison.array_types import BoolArray, FloatArray, IntArray
from bayesppl.comparison.report import Cause, Event
from bayesppl.comparison.sequential_test import InterimResult, SequentialTest
from bayesppl.comparison.statistics.quantities import compute_event_probabilities
from bayesppl.comparison.statistics.support import build_impossible_cause
from bayesppl.errors import BayespplError, format_name_list
from bayesppl.exact.solver import compute_posterior
from bayesppl.spec.ir.data import Observations
from bayesppl.spec.ir.variables import DeterministicCPD
from bayesppl.spec.scenario import Scenario

MAX_CANDIDATES = 200  # Events or quantities examined for each fault.
MAX_LEAVE_ONE_OUT_EVIDENCE = 6
MAX_FIT_Z_SCORE = 4.5  # Frequencies fit a hypothesis if they are within this many standard errors of it.
MAX_NOISE_Z_SCORE = 4.0  # A marginal within this many standard errors does not explain a wrong joint.
MAX_BETWEEN_CHAIN_RATIO = 0.25  # Variance of the chain means over the variance of the batch means within a chain.
MIN_BATCHES_PER_CHAIN = 20
MAX_AUTOCORRELATION_TIME = 30
MIN_EXPECTED_VISITS = 20

CATEGORICAL_MIXING_REMEDY = (
    "A step that changes one variable at a time cannot cross a zero or a strong tie between variables: update them "
    "together (the block sampler does, with a large enough max_cells), and start the chains apart."
)
NUMERIC_MIXING_REMEDY = (
    "Look for a narrow region that the steps cannot enter, such as the neck of a funnel, or for a second mode: "
    "reparameterise (the block sampler draws group effects non-centred), and start the chains apart."
)


class FaultDetector:
    """Finds the probable causes of `result`. Each `_detect_*` method returns at most one cause.

    Args:
        test: The test that produced `result`.
        result: The final interim result.
        records: The report record of each event, in the order of `test.events`.
        ranking: Event indices, worst first.
    """

    def __init__(
        self, test: SequentialTest, result: InterimResult, records: Sequence[Event], ranking: IntArray
    ) -> None:
        self._test, self._result, self._records = test, result, records
        self._events, self._estimates = test.events, result.estimates
        is_failing = result.disagrees
        if result.verdict != "disagree":
            is_failing = result.is_discrepant | (result.equivalence_bounds > test.tolerance)
        # A derived quantity inherits the errors of its inputs, so it is blamed only if they show none.
        is_derived = _find_derived_events(test)
        is_input_error = ~is_derived & (result.is_significant | result.is_discrepant)
        self._is_biased = result.is_significant
        if result.verdict == "disagree" and is_input_error.any() and (is_failing & is_derived).any():
            is_failing, self._is_biased = (is_failing & ~is_derived) | is_input_error, is_input_error
        self._failing_events = ranking[is_failing[ranking]].tolist()
        failing_marginals = [index for index in self._failing_events if test.events.is_marginal[index]]
        self._failing_marginals = failing_marginals[:MAX_CANDIDATES]

    def find_causes(self) -> list[Cause]:
        """Return the causes, most specific first. An error in the inputs suppresses the mixing diagnoses."""
        violations = self._test.collect_violations()
        input_errors = (
            [cause for cause in violations if cause.kind == "evidence"][:1]
            or self._detect_ignored_evidence()
            or self._detect_permuted_states()
        )
        impossible_draws = (
            self._detect_impossible_events() or [cause for cause in violations if cause.kind == "impossible"][:1]
        )
        if input_errors:
            return input_errors + impossible_draws
        statistical_causes = (
            self._detect_stuck_chains()
            or self._detect_unvisited_states()
            or self._detect_chain_disagreement()
            or self._detect_bias()
            or self._detect_slow_mixing()
            or self._detect_discrepant_counts()
        )
        outliers = self._result.outliers[:1]
        # A biased sampler also has extreme draws, which then explain nothing more.
        if self._result.disagrees[self._events.is_marginal].any():
            return impossible_draws + statistical_causes
        return impossible_draws + outliers + statistical_causes

    def _is_consistent(self, quantity_index: int, probabilities: FloatArray) -> bool:
        """Return whether a quantity's marginal frequencies fit the hypothesized `probabilities`."""
        events = self._events.get_group_slice(quantity_index)
        ess = np.maximum(self._estimates.effective_draws[events], 1.0)
        tolerance = MAX_FIT_Z_SCORE * np.sqrt(probabilities * (1 - probabilities) / ess) + MAX_FIT_Z_SCORE / ess
        return bool((np.abs(self._estimates.frequency[events] - probabilities) <= tolerance).all())

    def _detect_ignored_evidence(self) -> list[Cause]:
        """Test whether the draws fit the posterior of the scenario with some conditions removed."""
        if self._result.verdict != "disagree" or not self._failing_marginals or not self._test.has_exact_reference:
            return []
        worst_event, quantities = self._records[self._failing_marginals[0]], self._events.quantities
        failing_quantities = self._events.group_indices[self._failing_marginals].tolist()
        candidates = dict.fromkeys([*failing_quantities, *range(len(quantities))])
        for names, description, scenario in _iter_ablated_scenarios(self._test.target.reference.posterior.scenario):
            try:
                posterior = compute_posterior(scenario)
                is_consistent = all(
                    self._is_consistent(
                        index, compute_event_probabilities(posterior, quantities[index].key, quantities[index].cuts)
                    )
                    for index in islice(candidates, MAX_CANDIDATES)
                )
            except BayespplError:
                continue
            if is_consistent:
                difference = _format_difference(worst_event)
                text = f"The evidence is ignored: the draws fit the answer {description}; {difference}."
                return [Cause("evidence", names, text, "Give the sampler the same conditions as the scenario.")]
        return []

    def _detect_permuted_states(self) -> list[Cause]:
        if self._result.verdict != "disagree" or not self._failing_marginals:
            return []
        index = int(self._events.group_indices[self._failing_marginals[0]])
        quantity, sampled = (
            self._events.quantities[index],
            self._estimates.frequency[self._events.get_group_slice(index)],
        )
        is_stuck = sampled.max() == 1 and quantity.exact.max() < 1
        if not quantity.states or is_stuck or self._is_consistent(index, quantity.exact):
            return []
        for permutation in _iter_candidate_permutations(quantity.exact, sampled):
            if self._is_consistent(index, quantity.exact[permutation]):
                moved = [quantity.states[state] for state, source in enumerate(permutation) if state != source]
                change = (
                    f"{' and '.join(moved)} swapped" if len(moved) == 2 else f"{format_name_list(moved)} rearranged"
                )
                text = f"The states of {quantity.key} would match if permuted: the draws fit with {change}."
                state_order = format_name_list(quantity.states)
                remedy = f"Number its states in the scenario's order ({state_order}), or give them by name."
                return [Cause("permuted", (quantity.key,), text, remedy)]
        return []

    def _detect_impossible_events(self) -> list[Cause]:
        events = (self._records[index] for index in self._failing_events if self._result.is_impossible[index])
        return [
            build_impossible_cause(event.names, event.label, round(event.sampled * self._estimates.draw_count))
            for event in islice(events, 1)
        ]

    def _detect_stuck_chains(self) -> list[Cause]:
        detector = self._test.stuck_detector
        varying_chains, stuck_chains, _ = detector.compute_result()
        is_unverified = detector.find_unverified_quantities()
        for index in self._failing_marginals:
            quantity_index, event = self._events.group_indices[index], self._records[index]
            if (stuck_count := stuck_chains[quantity_index]) or is_unverified[quantity_index]:
                chains = "any chain"
                if varying_chains[quantity_index]:
                    chains = f"{stuck_count:.0f} of {detector.chain_count:,} chains"
                text = (
                    f"The chains {'are' if stuck_count else 'may be'} stuck: {event.names[0]} never moved in {chains}; "
                    f"{_format_difference(event)}."
                )
                remedy = _get_mixing_remedy(event) if stuck_count else "Take more draws."
                return [Cause("frozen", event.names, text, remedy)]
        return []

    def _detect_unvisited_states(self) -> list[Cause]:
        draw_count = self._estimates.draw_count
        for index in self._failing_marginals:
            event = self._records[index]
            unvisited_mass = event.exact if event.sampled == 0 else 1 - event.exact if event.sampled == 1 else 0.0
            if unvisited_mass * draw_count >= MIN_EXPECTED_VISITS or (
                unvisited_mass and self._result.is_discrepant[index]
            ):
                label = event.label if event.sampled == 0 else f"anything but {event.label}"
                text = (
                    f"The chains {'are' if event.disagrees else 'may be'} stuck: they never visited {label} in "
                    f"{draw_count:,} draws, though its exact probability is {unvisited_mass:.3g}."
                )
                return [Cause("unvisited", event.names, text, _get_mixing_remedy(event))]
        return []

    def _detect_chain_disagreement(self) -> list[Cause]:
        """Compare the between-sequence variance of each event's frequency with its within-sequence variance."""
        batch_means = self._test.batch_means
        lengths = batch_means.compute_batch_lengths()
        if batch_means.sequence_count < 2 or lengths.shape[1] < MIN_BATCHES_PER_CHAIN:
            return []
        for index in self._failing_marginals:
            counts, event = batch_means.get_batch_counts(index), self._records[index]
            means = counts.sum(axis=1) / lengths.sum(axis=1)
            within_variance = ((counts - means[:, None] * lengths) ** 2).sum() / (lengths**2).sum()
            if means.var(ddof=1) > MAX_BETWEEN_CHAIN_RATIO * within_variance + 1e-12:
                text = (
                    f"The chains differ: {event.label} runs from {means.min():.3g} to {means.max():.3g} between "
                    f"them, against an exact {event.exact:.3g}."
                )
                remedy = "They have not mixed: run them longer and drop the warm-up, or use a step that moves further."
                return [Cause("chains", event.names, text, remedy)]
        return []

    def _detect_bias(self) -> list[Cause]:
        """Report the worst significant difference, as a dependence error if no marginal accounts for it."""
        significant_events = [index for index in self._failing_events if self._is_biased[index]]
        if not significant_events:
            return []
        # The simplest explanation comes first: one variable, then a pair or a family, then a log density.
        kind_order = {"state": 0, "below": 0, "interval": 1, "joint": 2, "density": 3}
        index = min(
            significant_events,
            key=lambda index: (kind_order[self._records[index].kind], len(self._records[index].names)),
        )
        event = self._records[index]
        if event.kind in ("joint", "density"):
            members = self._events.list_members(self._events.groups[self._events.group_indices[index]])
            marginals = [record for member in members for record in self._records[self._events.get_group_slice(member)]]
            marginal = max(
                marginals,
                key=lambda record: abs(record.sampled - record.exact) - MAX_NOISE_Z_SCORE * record.error,
                default=event,
            )
            if marginal is event or abs(marginal.sampled - marginal.exact) <= max(
                MAX_NOISE_Z_SCORE * marginal.error, abs(event.sampled - event.exact) / 2
            ):
                kind = "a pair" if len(members) == 2 else "a joint"
                if event.kind == "density":
                    kind = f"the dependence among {format_name_list(event.names)}"
                text = f"The marginals are right but {kind} is wrong: {_format_difference(event)}."
                remedy = (
                    "Look for random numbers shared between variables, updates that read stale values, "
                    "or columns that were shuffled apart."
                )
                return [Cause("joint", event.names, text, remedy)]
            event = marginal
        remedy = (
            "The sampler is biased, or has a slow mode that it has not left: check its model, its acceptance "
            "ratio and its warm-up."
        )
        return [Cause("bias", event.names, f"The draws have a steady bias: {_format_difference(event)}.", remedy)]

    def _detect_discrepant_counts(self) -> list[Cause]:
        """Report a count that is improbable at its estimated ESS, although the difference test does not reject."""
        for event in [self._records[index] for index in self._failing_events if self._result.is_discrepant[index]][:1]:
            draw_count = self._estimates.draw_count
            text = (
                f"A frequency may be wrong: {event.label} occurs in {event.sampled * draw_count:,.0f} of "
                f"{draw_count:,} draws, where {event.exact * draw_count:,.1f} are expected."
            )
            remedy = "Take more draws, which separate a bias from slow mixing."
            return [Cause("rare", event.names, text, remedy)]
        return []

    def _detect_slow_mixing(self) -> list[Cause]:
        draw_count = self._estimates.draw_count
        for event in (self._records[index] for index in self._failing_marginals[:1]):
            if event.within > self._test.tolerance and 0 < MAX_AUTOCORRELATION_TIME * event.ess < draw_count:
                text = f"The chains mix slowly: for {event.label}, {draw_count:,} draws are worth {event.ess:,.0f}."
                return [Cause("slow", event.names, text, "Take more draws, or use a step that moves further.")]
        return []


def _find_derived_events(test: SequentialTest) -> BoolArray:
    """Return a mask of the events that involve a derived quantity."""
    events, variables = test.events, test.target.model.scenario.variables
    is_derived = [
        name in variables and isinstance(variables[name].cpd, DeterministicCPD)
        for name, _ in (quantity.element for quantity in events.quantities)
    ]
    by_group = [any(is_derived[member] for member in events.list_members(group)) for group in events.groups]
    return np.array(by_group)[events.group_indices]


def _get_mixing_remedy(event: Event) -> str:
    return CATEGORICAL_MIXING_REMEDY if event.cut is None else NUMERIC_MIXING_REMEDY


def _format_difference(event: Event) -> str:
    error = f" ± {event.error:.2g}" if 0 < event.sampled < 1 else ""
    return f"{event.label} is {event.sampled:.4g}{error} in the draws and {event.exact:.4g} exactly"


def _iter_candidate_permutations(exact: FloatArray, sampled: FloatArray) -> Iterator[IntArray]:
    """Yield the transposition of the two extreme residuals, and then the permutation that matches ranks."""
    transposition, residuals = np.arange(len(exact)), sampled - exact
    transposition[[residuals.argmax(), residuals.argmin()]] = residuals.argmin(), residuals.argmax()
    yield transposition
    yield np.argsort(exact, kind="stable")[np.argsort(np.argsort(sampled, kind="stable"))]


def _iter_ablated_scenarios(scenario: Scenario) -> Iterator[tuple[tuple[str, ...], str, Scenario]]:
    """Yield (affected names, description, scenario) with evidence, interventions or data removed."""
    evidence, interventions = scenario.evidence, tuple(scenario.interventions)
    scenario = scenario.asking(None) if scenario.is_discrete else scenario
    if len(evidence) <= MAX_LEAVE_ONE_OUT_EVIDENCE:
        for removed_name in evidence:
            remaining = {name: item for name, item in evidence.items() if name != removed_name}
            yield (
                (removed_name,),
                f"without the evidence on {removed_name}",
                scenario.replace_records(evidence=remaining),
            )
    if len(evidence) > 1:
        yield tuple(evidence), "without any evidence", scenario.replace_records(evidence={})
    if interventions:
        yield interventions, f"without do on {format_name_list(interventions)}", scenario.do(None)
    empty_observations = {
        name: Observations(np.full(len(observations.values), np.nan), {})
        for name, observations in scenario.observations.items()
        if not np.isnan(observations.values).all()
    }
    if empty_observations:
        yield tuple(empty_observations), "without the data", scenario.replace_records(observations=empty_observations)
