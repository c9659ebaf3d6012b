"""Per-event hypothesis tests: a difference test for "disagree" and an equivalence test for "agree".

The difference test is a two-sided t-test with a Bonferroni correction over the events. The equivalence test is two
one-sided score tests (TOST), which every event must pass. Both use alpha spending over the interim analyses.
docs/verdict.md states the formulas, and benchmarks/calibration.py measures the error rates.

All array arguments have the axis (event,). `exact` is the exact probability and `exact_error` its error bound. For an
event whose probability is estimated, the effective draws include the error of the reference sample.
`analysis_number` counts the interim analyses from 1; `equivalence_number` counts those at which equivalence was
attainable.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesppl.comparison.array_types import BoolArray, FloatArray, IntArray
from bayesppl.comparison.statistics.batch_means import FrequencyEstimates

FALSE_POSITIVE_RATE = 0.001
# The part of FALSE_POSITIVE_RATE for each of two tests that use no variance estimate: the union bound on the extreme
# draws, and the Chernoff bound for independent draws.
BOUND_TEST_RATE = 1e-5
FALSE_DISCREPANCY_RATE = 0.001
FALSE_EQUIVALENCE_RATE = 0.001
MIN_RELIABLE_VISITS = 50
MIN_STUCK_PROBABILITY = 0.1
MIN_STUCK_DRAWS = 4000
MIN_STUCK_VISITS = 100_000  # An event of any probability is stuck if it misses this many expected visits.
MAX_PROBABILITY_RATIO = 2
SINGLE_VISIT_INFLATION = 180
MIN_DRAW_GROWTH_FACTOR = 1.3


class EventTestResults(NamedTuple):
    """Test results for each event.

    Attributes:
        is_significant: Whether the difference test rejects.
        is_stuck: Whether a probable marginal event, or its complement, never occurs.
        equivalence_bounds: The smallest tolerance at which the equivalence test passes.
    """

    is_significant: BoolArray
    is_stuck: BoolArray
    equivalence_bounds: FloatArray


def compute_alpha_spending(total_alpha: float, analysis_number: int) -> float:
    """Return the significance level of one analysis. The levels of analyses 1, 2, ... sum to `total_alpha`."""
    return total_alpha / (analysis_number * (analysis_number + 1))


def run_event_tests(
    exact: FloatArray,
    exact_error: FloatArray | float,
    member_counts: IntArray,
    estimates: FrequencyEstimates,
    analysis_number: int,
    equivalence_number: int,
) -> EventTestResults:
    """Run the difference, stuck-chain and equivalence tests. `member_counts` counts each event's quantities."""
    difference = np.abs(estimates.frequency - exact)
    is_constant = (estimates.frequency == 0) | (estimates.frequency == 1)
    min_stuck_probability = min(MIN_STUCK_PROBABILITY * (1 - 1e-9), MIN_STUCK_VISITS / estimates.draw_count)
    is_stuck = (member_counts == 1) & is_constant & (difference - exact_error >= min_stuck_probability)
    is_significant = _run_difference_test(
        exact, np.maximum(difference - exact_error, 0), member_counts, estimates, analysis_number
    )
    alpha = compute_alpha_spending(FALSE_EQUIVALENCE_RATE, equivalence_number)
    critical_value = _compute_t_critical_values(estimates.effective_batches - 1, alpha)
    variance_scale = critical_value**2 / np.maximum(estimates.effective_draws, 1e-9)
    bounds = compute_equivalence_bounds(exact, difference + exact_error, variance_scale)
    return EventTestResults(is_significant, is_stuck & (estimates.draw_count >= MIN_STUCK_DRAWS), bounds)


def compute_equivalence_bounds(
    exact: FloatArray, difference: FloatArray | float, variance_scale: FloatArray | float
) -> FloatArray:
    """Return the smallest t with `difference + sqrt(variance_scale * b * (1 - b)) <= t`.

    Here `b = min(0.5, min(exact, 1 - exact) + t)` is the least favorable probability under the null hypothesis, and
    `variance_scale` is the squared critical value over the ESS. For b < 0.5 this is the Wilson score bound.
    """
    minor_probability = np.minimum(exact, 1 - exact)
    center = np.minimum(minor_probability + difference, 0.5)
    radius = np.sqrt(variance_scale * center * (1 - center) + variance_scale**2 / 4)
    wilson_bound = (center + variance_scale / 2 + radius) / (1 + variance_scale)
    max_variance_bound = difference + np.sqrt(variance_scale) / 2
    return np.minimum(np.where(wilson_bound < 0.5, wilson_bound - minor_probability, max_variance_bound), 1.0)


def compute_rare_event_deficits(
    exact: FloatArray, is_applicable: BoolArray, estimates: FrequencyEstimates, tolerance: float
) -> FloatArray:
    """Return required ESS / actual ESS for applicable events with a low visit count, and 0 for all others.

    If the few visits of an autocorrelated chain to a state are all short, they resemble independent draws of a much
    rarer state. That becomes less probable with more visits, so the required ESS is inflated by
    `1 + SINGLE_VISIT_INFLATION / visits**2`.
    """
    visits = estimates.effective_visits
    margin = tolerance - np.abs(estimates.frequency - exact)
    is_rare = is_applicable & (visits > 0) & (visits < MIN_RELIABLE_VISITS) & (margin > 0)
    critical_value = _compute_normal_critical_value(1)
    required_ess = critical_value**2 * _compute_null_variance(exact[is_rare], tolerance) / margin[is_rare] ** 2
    inflation = 1 + SINGLE_VISIT_INFLATION / np.maximum(visits[is_rare], 1) ** 2
    deficits = np.zeros(len(exact))
    deficits[is_rare] = inflation * required_ess / estimates.effective_draws[is_rare]
    return deficits


def compute_log_likelihood_ratios(
    exact: FloatArray, exact_error: FloatArray, frequency: FloatArray, sizes: FloatArray, reference_sizes: FloatArray
) -> FloatArray:
    """Return the binomial log likelihood ratio of each frequency, in `sizes` independent draws, against `exact`.

    By the Chernoff bound it exceeds c with probability at most 2 exp(-c), however rare the event. Where
    `reference_sizes` is finite, `exact` is itself a frequency, and the statistic is that of the two-sample G-test.
    """
    exact = np.clip(frequency, exact - exact_error - 1e-13, exact + exact_error + 1e-13)
    pooled = exact + (frequency - exact) * sizes / (sizes + reference_sizes)
    ratios = sizes * _compute_divergence(frequency, pooled)
    is_estimated = np.isfinite(reference_sizes)
    ratios[is_estimated] += reference_sizes[is_estimated] * _compute_divergence(
        exact[is_estimated], pooled[is_estimated]
    )
    return ratios


def compute_chernoff_threshold(event_count: int, alpha: float) -> float:
    """Return the log likelihood ratio that any of `event_count` events exceeds with probability at most `alpha`."""
    return math.log(2 * event_count / alpha)


def compute_ratio_deficits(
    exact: FloatArray, exact_error: FloatArray, frequency: FloatArray, sizes: FloatArray, equivalence_number: int
) -> FloatArray:
    """Return 0 for events shown to be within `MAX_PROBABILITY_RATIO` of `exact`, else required ESS / actual ESS.

    The test is two one-sided Chernoff bounds. The required ESS is that of an unbiased sampler, with a margin.
    """
    threshold = -math.log(compute_alpha_spending(FALSE_EQUIVALENCE_RATE, equivalence_number))
    low = (exact + exact_error) / MAX_PROBABILITY_RATIO
    high = np.minimum((exact - exact_error) * MAX_PROBABILITY_RATIO, 1.0)
    is_above_low = (frequency > low) & (sizes * _compute_divergence(frequency, low) >= threshold)
    is_below_high = (high == 1) | ((frequency < high) & (sizes * _compute_divergence(frequency, high) >= threshold))
    required_sizes = 2 * threshold / _compute_divergence(exact, low)
    return np.where(is_above_low & is_below_high, 0.0, np.maximum(required_sizes / np.maximum(sizes, 1e-9), 1.01))


def is_equivalence_attainable(exact: FloatArray, draw_count: int, tolerance: float, equivalence_number: int) -> bool:
    """Return whether independent draws with zero difference would pass. If not, the analysis spends no alpha."""
    variance_scale = _compute_normal_critical_value(equivalence_number) ** 2 / draw_count
    return bool(compute_equivalence_bounds(exact, 0.0, variance_scale).max() <= tolerance)


def estimate_required_draws(
    exact: FloatArray,
    exact_error: float,
    estimates: FrequencyEstimates,
    tolerance: float,
    equivalence_number: int,
    min_draw_count: float,
) -> int | None:
    """Estimate the total draw count at which an unbiased sampler with the observed autocorrelation would agree.

    The result is rounded up to two significant digits. It is None if `exact_error >= tolerance`.
    """
    margin = tolerance - exact_error
    if margin <= 0:
        return None
    null_variance = _compute_null_variance(exact, tolerance)
    asymptotic_variance = null_variance * estimates.draw_count / np.maximum(estimates.effective_draws, 1e-9)
    # The expected maximum deviation grows with the number of events whose variance is near the maximum.
    effective_event_count = ((asymptotic_variance / asymptotic_variance.max()) ** 2).sum()
    z_score = _compute_normal_critical_value(equivalence_number) - special.ndtri(0.1 / max(effective_event_count, 2))
    required_draws = max(
        asymptotic_variance.max() * (z_score / margin) ** 2,
        MIN_DRAW_GROWTH_FACTOR * estimates.draw_count,
        min_draw_count,
    )
    unit = 10 ** max(0, math.floor(math.log10(required_draws)) - 1)
    return math.ceil(required_draws / unit) * unit


def _run_difference_test(
    exact: FloatArray,
    difference: FloatArray,
    member_counts: IntArray,
    estimates: FrequencyEstimates,
    analysis_number: int,
) -> BoolArray:
    frequency, visits = estimates.frequency, estimates.effective_visits
    # The error of a quantity with a low visit count can propagate to every member of an event, so it is discounted.
    slack = member_counts * difference[(member_counts == 1) & (visits < MIN_RELIABLE_VISITS)].max(initial=0.0)
    variance = 2 * np.maximum(frequency * (1 - frequency), exact * (1 - exact))
    statistic = (difference - slack) * np.sqrt(estimates.effective_draws / np.maximum(variance, 1e-300))
    degrees_of_freedom = np.minimum(estimates.effective_batches, visits) - 1
    alpha = compute_alpha_spending(FALSE_POSITIVE_RATE - 2 * BOUND_TEST_RATE, analysis_number) / len(exact) / 2
    # The t distribution has heavier tails, so the cheaper z-test is a valid prefilter.
    is_rejected = (statistic > -special.ndtri(alpha)) & (degrees_of_freedom > 0)
    is_rejected[is_rejected] = special.stdtr(degrees_of_freedom[is_rejected], -statistic[is_rejected]) < alpha
    return is_rejected


def _compute_divergence(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the Kullback-Leibler divergence of Bernoulli(first) from Bernoulli(second)."""
    return special.rel_entr(first, second) + special.rel_entr(1 - first, 1 - second)


def _compute_null_variance(exact: FloatArray, tolerance: float) -> FloatArray:
    """Return the largest Bernoulli variance among probabilities within `tolerance` of `exact`."""
    least_favorable = np.minimum(np.minimum(exact, 1 - exact) + tolerance, 0.5)
    return least_favorable * (1 - least_favorable)


def _compute_normal_critical_value(equivalence_number: int) -> float:
    return -special.ndtri(compute_alpha_spending(FALSE_EQUIVALENCE_RATE, equivalence_number))


def _compute_t_critical_values(degrees_of_freedom: FloatArray, alpha: float) -> FloatArray:
    """Return upper `alpha` quantiles of Student's t, or 1e9 below one degree of freedom.

    The degrees of freedom are rounded down, so that few distinct quantiles are evaluated.
    """
    distinct, inverse = np.unique(np.maximum(degrees_of_freedom, 0).astype(np.int64), return_inverse=True)
    return np.where(distinct > 0, -special.stdtrit(np.maximum(distinct, 1), alpha), 1e9)[inverse]
