"""The group-sequential test: accumulates chunks of draws and gives a verdict at each interim analysis."""

from typing import NamedTuple

import numpy as np

from bayesppl.comparison.array_types import BoolArray, FloatArray
from bayesppl.comparison.draws.layout import Draws
from bayesppl.comparison.draws.weights import WeightDiagnostics
from bayesppl.comparison.report import Cause, InterimSummary, Verdict
from bayesppl.comparison.statistics import decision_rule
from bayesppl.comparison.statistics.batch_means import BatchMeansAccumulator, FrequencyEstimates
from bayesppl.comparison.statistics.constraints import ConstraintChecker
from bayesppl.comparison.statistics.features import DrawEncoder
from bayesppl.comparison.statistics.reference_sample import ReferenceSample
from bayesppl.comparison.statistics.stuck_chains import StuckChainDetector
from bayesppl.comparison.statistics.support import SupportChecker
from bayesppl.comparison.statistics.tails import TailChecker
from bayesppl.comparison.statistics.traces import TraceRecorder
from bayesppl.comparison.target import ComparisonTarget

FIRST_ANALYSIS_DRAWS = decision_rule.MIN_STUCK_DRAWS
MAX_BLOCK_BYTES = 32 * 2**20  # Limits the temporary arrays that encode a block of draws.
MAX_RETAINED_DRAWS = 512
MAX_ZERO_ERROR = 1e-6  # With a larger error, an exact probability of 0 may be a small positive one.
MIN_REFERENCE_ERROR = 1e-5  # The mass that exact draws may fail to cover.
MAX_RELATIVE_EXACT_ERROR = 0.1  # Above this, a probability is too uncertain for the test of its ratio.


class InterimResult(NamedTuple):
    """The result of one interim analysis. The arrays have the axis (event,).

    Attributes:
        verdict: The verdict on all draws so far.
        estimates: Frequencies and effective sample sizes.
        exact: The exact probability, or its estimate from the reference sample.
        reference_sizes: The size of the reference sample for an estimated event; otherwise infinite.
        is_significant: Whether the difference test rejects.
        is_stuck: Whether a probable marginal event, or its complement, never occurs.
        is_impossible: Whether the event occurs although its exact probability is 0.
        equivalence_bounds: The smallest tolerance at which the equivalence test passes.
        has_low_visit_count: Whether the event has too few visits for "agree".
        is_discrepant: Whether its count is improbable at the estimated ESS, which prevents "agree".
        has_unproven_ratio: Whether it is a state in `ask` that is not yet shown to be within a factor of 2.
        outliers: The improbably extreme draws, those that prove a disagreement first.
        max_bound: The smallest tolerance at which every required event passes the equivalence test.
        required_draw_count: For "inconclusive", the estimated total draw count for "agree", if there is one.
    """

    verdict: Verdict
    estimates: FrequencyEstimates
    exact: FloatArray
    reference_sizes: FloatArray
    is_significant: BoolArray
    is_stuck: BoolArray
    is_impossible: BoolArray
    equivalence_bounds: FloatArray
    has_low_visit_count: BoolArray
    is_discrepant: BoolArray
    has_unproven_ratio: BoolArray
    outliers: list[Cause]
    max_bound: float
    required_draw_count: int | None

    @property
    def disagrees(self) -> BoolArray:
        return self.is_significant | self.is_stuck | self.is_impossible

    @property
    def next_analysis_draws(self) -> int:
        """The total draw count at the next analysis: twice the current one, or `required_draw_count` if smaller."""
        doubled_count = 2 * self.estimates.draw_count
        return min(doubled_count, self.required_draw_count or doubled_count)


class SequentialTest:
    """Group-sequential test of event frequencies against exact probabilities.

    Memory is constant in the draw count. Alpha spending controls both error rates over all interim analyses.

    Args:
        target: The events and their exact probabilities.
        tolerance: The equivalence margin, as an absolute difference in probability.
        sequence_count: The number of batch-means sequences; see `BatchMeansAccumulator`.
        initial_draw_count: The expected total draw count at the first analysis.
        is_independent: Whether the draws are independent by construction, which waives the rare-event ESS inflation.
        seed: The seed of the reference sample.
    """

    has_exact_reference = True
    max_useful_draws = float("inf")

    def __init__(
        self,
        target: ComparisonTarget,
        tolerance: float,
        sequence_count: int,
        initial_draw_count: int,
        is_independent: bool = False,
        seed: int = 0,
    ) -> None:
        self.target, self.tolerance, self.events = target, tolerance, target.events
        reference, events, quantities = target.reference, target.events, target.events.quantities
        self._encoder = DrawEncoder(target.model, quantities, events.features)
        self._errors = reference.posterior.error + events.rounding_errors + MIN_REFERENCE_ERROR * events.is_estimated
        self.exact_error = float(self._errors.max())
        self.batch_means = BatchMeansAccumulator(events, sequence_count, initial_draw_count)
        self.reference_sample = ReferenceSample(target.sampler, self._encoder, events, tolerance, seed)
        self._support_checker = SupportChecker(reference.posterior.scenario, reference.layout, quantities)
        self._constraint_checker = ConstraintChecker(target.model, target.constraints, target.roundings)
        self._tail_checker = TailChecker(reference.posterior, quantities)
        self.stuck_detector = StuckChainDetector(quantities)
        self.traces = TraceRecorder(quantities, sequence_count)
        self.history: list[InterimSummary] = []
        self.retained_draws = Draws({}, {}, ())
        self._equivalence_number, self._is_independent = 1, is_independent
        self._is_required = ~events.is_estimated | self.reference_sample.shows_equivalence
        self._is_primary = events.exact >= tolerance**2 * (1 - 1e-9)
        asked_keys = set(reference.query_posterior.scenario.ask)
        is_asked = np.zeros(len(events.groups), bool)
        is_asked[: len(quantities)] = [
            bool(quantity.states) and not asked_keys.isdisjoint({quantity.key, quantity.element.name})
            for quantity in quantities
        ]
        is_precise = self._errors <= MAX_RELATIVE_EXACT_ERROR * events.exact
        self._requires_ratio = is_asked[events.group_indices] & self._is_primary & is_precise
        self._block_size = max(1, MAX_BLOCK_BYTES // self._encoder.bytes_per_draw)

    def collect_violations(self) -> list[Cause]:
        """Return the deterministic violations so far. Any one gives "disagree"."""
        return [*self._support_checker.collect_violations(), *self._constraint_checker.violations.values()]

    def add_draws(self, draws: Draws, starts_new_chains: bool) -> None:
        """Accumulate `draws`. Unless `starts_new_chains`, they continue the chains of the previous call."""
        if starts_new_chains or not self.stuck_detector.chain_count:
            self.stuck_detector.start_chains(draws.chain_count)
        self._support_checker.check_fixed_values(draws)
        if len(self.retained_draws) < min(len(draws), MAX_RETAINED_DRAWS):
            indices = np.linspace(0, len(draws) - 1, min(len(draws), MAX_RETAINED_DRAWS)).astype(np.intp)
            self.retained_draws = draws.select_draws(indices)
        chain_starts, sequence_count = np.cumsum([0, *draws.chain_lengths]), self.batch_means.sequence_count
        sequence_starts = [len(draws) * sequence // sequence_count for sequence in range(sequence_count + 1)]
        for block_start in range(0, len(draws), self._block_size):
            block_stop = min(block_start + self._block_size, len(draws))
            codes, values, points, log_densities = self._encoder.encode_draws(
                draws.select_draws(slice(block_start, block_stop))
            )
            quantity_codes = codes[: len(self.events.quantities)]
            self._support_checker.check_draws(codes, values)
            self._constraint_checker.check_draws(points, log_densities)
            self._tail_checker.add_draws(values)
            first_chain, last_chain = np.searchsorted(chain_starts, [block_start, block_stop - 1], side="right") - 1
            chain_offsets = np.maximum(chain_starts[first_chain : last_chain + 1] - block_start, 0)
            self.stuck_detector.add_draws(quantity_codes, first_chain, chain_offsets)
            for sequence in range(sequence_count):
                start = max(sequence_starts[sequence], block_start) - block_start
                stop = min(sequence_starts[sequence + 1], block_stop) - block_start
                if start < stop:
                    self.batch_means.add_draws(sequence, codes, start, stop)
                    self.traces.add_draws(sequence, quantity_codes[:, start:stop], values[:, start:stop])

    def run_interim_analysis(self, weights: WeightDiagnostics | None = None) -> InterimResult:
        """Test all draws so far. Each call spends part of both error rates.

        If the draws were resampled from `weights` that are unreliable, only a violation can give a verdict.
        """
        events, estimates, number = self.events, self.batch_means.compute_estimates(), len(self.history) + 1
        exact, reference_sizes = self._estimate_probabilities(estimates)
        combined = self._combine_errors(estimates, reference_sizes)
        is_significant, is_stuck, bounds = decision_rule.run_event_tests(
            exact, self._errors, events.member_counts, combined, number, self._equivalence_number
        )
        is_significant &= ~events.uses_features | (estimates.effective_visits >= decision_rule.MIN_RELIABLE_VISITS)
        for quantity_index in np.flatnonzero(self.stuck_detector.find_unverified_quantities()).tolist():
            bounds[events.get_group_slice(quantity_index)] = 1.0
        is_state = ~(events.is_cumulative[events.group_indices] | events.uses_features)
        is_impossible = is_state & (events.exact == 0) & (self._errors < MAX_ZERO_ERROR) & (estimates.frequency > 0)
        bound_test_alpha = decision_rule.compute_alpha_spending(decision_rule.BOUND_TEST_RATE, number)
        log_ratios = decision_rule.compute_log_likelihood_ratios(
            exact, self._errors, estimates.frequency, self._choose_sample_sizes(estimates), reference_sizes
        )
        is_discrepant = log_ratios > decision_rule.compute_chernoff_threshold(
            len(exact), decision_rule.FALSE_DISCREPANCY_RATE
        )
        if self._is_independent:
            is_significant |= log_ratios > decision_rule.compute_chernoff_threshold(len(exact), bound_test_alpha)
        outliers = []
        if number == 1 or bounds[self._is_required].max() <= self.tolerance:  # A tail probability can be expensive.
            outliers = sorted(
                self._tail_checker.iter_outliers(estimates.draw_count, bound_test_alpha), key=lambda item: not item[1]
            )
        if weights is not None and not weights.is_reliable:
            is_significant[:], is_stuck[:], is_discrepant[:], bounds[:], outliers = False, False, False, 1.0, []
        visit_deficits, ratio_deficits = self._compute_deficits(estimates)
        max_bound = float(bounds[self._is_required].max())
        # The ESS grows linearly and the inflation falls quadratically, so a visit deficit falls as draw_count**-3.
        growth = max(visit_deficits.max() ** (1 / 3), ratio_deficits.max(), 2.0 * bool(outliers or is_discrepant.any()))
        verdict: Verdict = "agree" if max_bound <= self.tolerance and growth <= 1 else "inconclusive"
        has_proven_outlier = any(is_proven for _, is_proven in outliers)
        if (is_significant | is_stuck | is_impossible).any() or has_proven_outlier or self.collect_violations():
            verdict = "disagree"
        required_draw_count = None
        if verdict == "inconclusive" and max_bound < 1:
            required_draw_count = self._estimate_required_draws(exact, combined, growth)
        self.history.append(InterimSummary(estimates.draw_count, max_bound))
        self._equivalence_number += decision_rule.is_equivalence_attainable(
            exact, estimates.draw_count, self.tolerance, self._equivalence_number
        )
        return InterimResult(
            verdict=verdict,
            estimates=estimates,
            exact=exact,
            reference_sizes=reference_sizes,
            is_significant=is_significant,
            is_stuck=is_stuck,
            is_impossible=is_impossible,
            equivalence_bounds=bounds,
            has_low_visit_count=visit_deficits > 1,
            is_discrepant=is_discrepant,
            has_unproven_ratio=ratio_deficits > 0,
            outliers=[cause for cause, _ in outliers],
            max_bound=max_bound,
            required_draw_count=required_draw_count,
        )

    def _estimate_probabilities(self, estimates: FrequencyEstimates) -> tuple[FloatArray, FloatArray]:
        """Extend the reference sample to match `estimates`, and return `InterimResult.exact` and `reference_sizes`."""
        events, sample, exact = self.events, self.reference_sample, self.events.exact.copy()
        if events.is_estimated.any():
            variances = estimates.frequency * (1 - estimates.frequency) / np.maximum(estimates.effective_draws, 1e-9)
            mask = events.is_estimated
            sample.extend_sample(estimates.frequency[mask], variances[mask], float(variances.max()) or 1.0)
            exact[events.is_estimated] = sample.frequencies
        return exact, np.where(events.is_estimated, float(sample.size), np.inf)

    def _combine_errors(self, estimates: FrequencyEstimates, reference_sizes: FloatArray) -> FrequencyEstimates:
        """Return `estimates` with effective sizes that include the error of the reference."""
        sizes = estimates.effective_draws
        return estimates._replace(effective_draws=sizes / (1 + sizes / reference_sizes))

    def _choose_sample_sizes(self, estimates: FrequencyEstimates) -> FloatArray:
        """Return the number of independent draws at which each event's count is judged.

        The ESS of an event with few visits is overestimated, and is the draw count if there is none. That is accepted
        for a marginal event of probability `tolerance**2` or more, which must be visited. Other such events are too
        numerous to wait for, so they get half the lowest reliable ESS.
        """
        sizes = estimates.effective_draws
        if self._is_independent:
            return np.full(len(sizes), float(estimates.draw_count))
        is_reliable = estimates.effective_visits >= decision_rule.MIN_RELIABLE_VISITS
        lowest_size = sizes[is_reliable & self.events.is_marginal].min(initial=estimates.draw_count)
        return np.where(
            is_reliable | (self.events.is_marginal & self._is_primary), sizes, np.minimum(sizes, lowest_size / 2)
        )

    def _compute_deficits(self, estimates: FrequencyEstimates) -> tuple[FloatArray, FloatArray]:
        """Return required ESS / actual ESS for the rules on low visit counts and on the states in `ask`."""
        events, mask = self.events, self._requires_ratio
        requires_visits = events.is_marginal & (not self._is_independent)
        visit_deficits = decision_rule.compute_rare_event_deficits(
            events.exact, requires_visits, estimates, self.tolerance
        )
        ratio_deficits = np.zeros(len(mask))
        ratio_deficits[mask] = decision_rule.compute_ratio_deficits(
            events.exact[mask],
            self._errors[mask],
            estimates.frequency[mask],
            estimates.effective_draws[mask],
            self._equivalence_number,
        )
        return visit_deficits, ratio_deficits

    def _estimate_required_draws(self, exact: FloatArray, estimates: FrequencyEstimates, growth: float) -> int | None:
        mask = self._is_required
        required = estimates._replace(effective_draws=estimates.effective_draws[mask])
        return decision_rule.estimate_required_draws(
            exact[mask],
            self.exact_error,
            required,
            self.tolerance,
            self._equivalence_number,
            growth * estimates.draw_count,
        )
