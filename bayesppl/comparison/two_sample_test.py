"""The comparison of draws with trusted draws, in which every event has the Monte Carlo error of both."""

from dataclasses import replace

import numpy as np

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.draws.layout import Draws, build_layout
from bayesppl.comparison.draws.raw import IndexBase
from bayesppl.comparison.draws.reader import DrawsReader
from bayesppl.comparison.empirical_posterior import EmpiricalPosterior
from bayesppl.comparison.factors import FactorModel
from bayesppl.comparison.report import Report
from bayesppl.comparison.sequential_test import MIN_REFERENCE_ERROR, SequentialTest
from bayesppl.comparison.statistics.batch_means import FrequencyEstimates, choose_sequence_count
from bayesppl.comparison.statistics.decision_rule import MIN_RELIABLE_VISITS
from bayesppl.comparison.target import ComparisonTarget, ReferencePosterior, solve_reference
from bayesppl.errors import BayespplError
from bayesppl.preprocess.pipeline import preprocess_scenario
from bayesppl.spec.scenario import Scenario

MIN_REFERENCE_DRAWS = 100
# `check` stops at this multiple of the reference draws, whose error then dominates.
MAX_DRAW_RATIO = 30
# With this many effective visits, a probability is known well enough for the test of its ratio.
MIN_RATIO_VISITS = 1_000
_REFERENCE_PHRASES = {
    " exactly": " in the reference",
    "exact probability": "reference probability",
    "an exact ": "a reference of ",
}


def load_reference(scenario: Scenario, source: object, index_base: IndexBase | None) -> ReferencePosterior:
    """Read the trusted draws in `source`, in any form that `compare` accepts, or solve `scenario` if it is None.

    Raises:
        BayespplError: The draws are malformed, too few, or have unreliable importance weights.
    """
    if source is None:
        return solve_reference(scenario)
    if scenario.claims:
        raise BayespplError("reference: claims are tested against an exact answer; omit `reference` or the claims")
    preprocessed = preprocess_scenario(scenario)
    layout = build_layout(preprocessed)
    reader = DrawsReader(layout, index_base, lambda name: False)
    draws = reader.read_draws(source, "reference")
    if len(draws) < MIN_REFERENCE_DRAWS or (reader.weights and not reader.weights.is_reliable):
        raise BayespplError(
            f"reference: needs at least {MIN_REFERENCE_DRAWS} draws, and reliable weights if it has any"
        )
    model = FactorModel(preprocessed, layout, draws, lambda name: False)
    posterior = EmpiricalPosterior(preprocessed, layout, model.complete_draws(draws), model)
    return ReferencePosterior(scenario, posterior, posterior, layout, draws)


class TwoSampleTest(SequentialTest):
    """A SequentialTest whose reference probabilities and their effective sizes are estimated from `reference_draws`."""

    has_exact_reference = False

    def __init__(
        self,
        target: ComparisonTarget,
        tolerance: float,
        sequence_count: int,
        initial_draw_count: int,
        reference_draws: Draws,
    ) -> None:
        super().__init__(target, tolerance, sequence_count, initial_draw_count)
        self.max_useful_draws = MAX_DRAW_RATIO * len(reference_draws)
        reference_test = SequentialTest(target, tolerance, choose_sequence_count(reference_draws), len(reference_draws))
        reference_test.add_draws(reference_draws, starts_new_chains=True)
        if violations := reference_test.collect_violations():
            raise BayespplError(f"reference: cannot be draws of this scenario. {violations[0].text}")
        self._reference = estimates = reference_test.batch_means.compute_estimates()
        # Few visits overestimate an event's effective size, and so does a quantity that no chain moved.
        is_reliable = estimates.effective_visits >= MIN_RELIABLE_VISITS
        lowest_size = estimates.effective_draws[is_reliable].min(initial=estimates.draw_count)
        self._reference_sizes = np.where(
            is_reliable, estimates.effective_draws, estimates.effective_draws.clip(max=lowest_size)
        )
        for index in np.flatnonzero(reference_test.stuck_detector.find_unverified_quantities()).tolist():
            self._reference_sizes[self.events.get_group_slice(index)] = 1.0
        self._errors = np.maximum(self._errors, MIN_REFERENCE_ERROR)
        self._is_required[:] = True
        self._requires_ratio &= estimates.effective_visits >= MIN_RATIO_VISITS

    def _estimate_probabilities(self, estimates: FrequencyEstimates) -> tuple[FloatArray, FloatArray]:
        return self._reference.frequency, np.maximum(self._reference_sizes, 1e-9)

    def _combine_errors(self, estimates: FrequencyEstimates, reference_sizes: FloatArray) -> FrequencyEstimates:
        batch_counts = np.minimum(estimates.effective_batches, self._reference.effective_batches)
        return super()._combine_errors(estimates, reference_sizes)._replace(effective_batches=batch_counts)


def create_test(
    target: ComparisonTarget,
    tolerance: float,
    sequence_count: int,
    initial_draw_count: int,
    is_independent: bool = False,
    seed: int = 0,
) -> SequentialTest:
    """Return the test that suits the target's reference. The arguments are those of SequentialTest."""
    if (trusted_draws := target.reference.trusted_draws) is None:
        return SequentialTest(target, tolerance, sequence_count, initial_draw_count, is_independent, seed)
    return TwoSampleTest(target, tolerance, sequence_count, initial_draw_count, trusted_draws)


def relabel_report(report: Report, reference_draws: Draws | None) -> Report:
    """Return `report` with wording that refers to any reference draws in place of an exact answer."""
    if reference_draws is None:
        return report

    def replace_phrases(text: str) -> str:
        for phrase, replacement in _REFERENCE_PHRASES.items():
            text = text.replace(phrase, replacement)
        return text

    shortage = " The reference needs as many." * (
        report.draws_needed is not None and len(reference_draws) < report.draws_needed
    )
    return replace(
        report,
        reason=replace_phrases(report.reason) + shortage,
        causes=tuple(cause._replace(text=replace_phrases(cause.text)) for cause in report.causes),
        notes=tuple(map(replace_phrases, report.notes)),
        reference_draws=len(reference_draws),
        reference_label="reference",
    )
