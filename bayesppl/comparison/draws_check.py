"""`compare`: test an existing set of draws in a single analysis."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from bayesppl.api.pymc_models import ScenarioLike
from bayesppl.comparison.claims import add_claims, evaluate_claims
from bayesppl.comparison.draws.raw import IndexBase
from bayesppl.comparison.draws.reader import DrawsReader
from bayesppl.comparison.draws.rounding import detect_rounding
from bayesppl.comparison.report import Report
from bayesppl.comparison.report_builder import build_report
from bayesppl.comparison.statistics.batch_means import choose_sequence_count
from bayesppl.comparison.target import build_target, check_tolerance_argument
from bayesppl.comparison.two_sample_test import create_test, load_reference, relabel_report


def compare(
    scenario: ScenarioLike,
    draws: object,
    tolerance: float = 0.01,
    index_base: IndexBase | None = None,
    log_weights: ArrayLike | None = None,
    expected: Mapping[str, object] | None = None,
    reference: object = None,
) -> Report:
    """Test draws from any sampler against the exact posterior.

    Args:
        scenario: The scenario, or the `pm.Model`, whose posterior the draws should follow.
        draws: ArviZ data, a dict of arrays with axes (chain, draw, ...), a DataFrame, a file path, or a list of paths.
            It must contain or determine the variables in `ask`, and may omit others. States are names or indices.
        tolerance: The equivalence margin, as an absolute difference in probability.
        index_base: 0 or 1 if states are indices, or "names". Required only if it cannot be inferred from `draws`.
        log_weights: Unnormalized log importance weights with axes (chain, draw). A variable or column of `draws`
            named `log_weight` has the same effect.
        expected: Claimed answers by query key, as under the spec's `expect`, or frozen SciPy distributions. A wrong
            claim makes the verdict "disagree".
        reference: Trusted draws, in the same forms as `draws`, which replace the exact posterior.

    Returns:
        The verdict and its supporting statistics.

    Raises:
        BayespplError: An argument is invalid, or `draws` is malformed or lacks a variable in `ask`.
        ImpossibleEvidenceError: The evidence has probability zero.
        NoExactAnswerError: The scenario cannot be solved exactly.
    """
    check_tolerance_argument(tolerance)
    solution = load_reference(add_claims(scenario, expected), reference, index_base)
    reader = DrawsReader(solution.layout, index_base, solution.is_partly_undefined)
    validated_draws = reader.read_draws(draws, log_weights=log_weights)
    roundings = detect_rounding(validated_draws, solution.layout)
    target = build_target(solution, validated_draws, roundings, reader.ignored_names)
    test = create_test(target, float(tolerance), choose_sequence_count(validated_draws), len(validated_draws))
    test.add_draws(validated_draws, starts_new_chains=True)
    result = test.run_interim_analysis(reader.weights)
    report = build_report(test, result, reader.notes, reader.divergence_count, weights=reader.weights)
    return relabel_report(evaluate_claims(report), solution.trusted_draws)
