"""Rank statistics, and the sequential test of their uniformity."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bayesppl.comparison.array_types import BoolArray, FloatArray, IntArray
from bayesppl.mcmc.diagnostics import compute_ess, normalize_ranks, split_chains

BIN_COUNT = 20
# Each is a bound over all quantities, intervals and interim analyses.
FALSE_ALARM_RATE = FALSE_AGREEMENT_RATE = 0.01
# The replicate counts of the interim analyses. A run that ends between two spends the error rate of the later one.
ANALYSIS_SCHEDULE = tuple(round(16 * 1.5**index) for index in range(24))
# The first and the end bin of each tested interval: those below each quantile, and then the central ones.
INTERVAL_BINS = np.array(
    [(0, end) for end in range(1, BIN_COUNT)] + [(start, BIN_COUNT - start) for start in range(1, BIN_COUNT // 2)]
)
NOMINAL_COVERAGE = np.diff(INTERVAL_BINS).ravel() / BIN_COUNT


def compute_ranks(values: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return the fractional rank of `values[:, 0]` in each row of `values`, with axes (quantity, 1 + draw).

    Ties are broken at random, so that the rank is exactly uniform on [0, 1) if a row is exchangeable.
    """
    below_counts, tie_counts = (values < values[:, :1]).sum(axis=1), (values == values[:, :1]).sum(axis=1)
    return (below_counts + rng.random(len(values)) * tie_counts) / values.shape[1]


def compute_rank_ess(draws: FloatArray, chain_lengths: tuple[int, ...]) -> FloatArray:
    """Return the smaller of the bulk and the folded effective sample size of each row; NaN for a constant row."""
    length, starts = min(chain_lengths), np.cumsum((0, *chain_lengths[:-1]))
    scores = normalize_ranks(split_chains(draws[:, starts[:, None] + np.arange(length)]))
    with np.errstate(all="ignore"):
        ess = np.fmin(compute_ess(scores), compute_ess(np.abs(scores)))
    return np.minimum(ess, draws.shape[1])


class CoverageAnalysis(NamedTuple):
    """The coverage of the posterior intervals in `INTERVAL_BINS`. Arrays have the axes (quantity, interval).

    Attributes:
        coverage: The fraction of the replicates whose true value lies in the interval.
        bounds: An upper confidence bound on the absolute difference between actual and nominal coverage.
        z_scores: That difference beyond the allowance, in standard errors.
        disagrees: Whether the difference is significant.
    """

    coverage: FloatArray
    bounds: FloatArray
    z_scores: FloatArray
    disagrees: BoolArray


def compute_alarm_level(quantity_count: int) -> float:
    """Return the level of one one-sided test, by Bonferroni's correction of `FALSE_ALARM_RATE`."""
    return FALSE_ALARM_RATE / (2 * len(ANALYSIS_SCHEDULE) * quantity_count * len(INTERVAL_BINS))


def analyze_coverage(histograms: IntArray, allowances: FloatArray) -> CoverageAnalysis:
    """Test coverage with exact binomial (Clopper-Pearson) limits.

    Equivalence needs no correction for the number of intervals, since a false "agree" must pass the worst one
    (the intersection-union principle).

    Args:
        histograms: The rank counts, with axes (quantity, bin).
        allowances: The error in coverage that a correct sampler may have from its finite effective sample size, with
            axis (quantity,). It counts against both verdicts.
    """
    cumulative = np.pad(histograms.cumsum(axis=1), ((0, 0), (1, 0)))
    counts, total = cumulative[:, INTERVAL_BINS[:, 1]] - cumulative[:, INTERVAL_BINS[:, 0]], int(cumulative[0, -1])
    nominal, allowance = NOMINAL_COVERAGE, allowances[:, None]
    lower, upper = _compute_limits(counts, total, FALSE_AGREEMENT_RATE / len(ANALYSIS_SCHEDULE))
    bounds = np.minimum(np.maximum(upper - nominal, nominal - lower) + allowance, 1.0)
    lower, upper = _compute_limits(counts, total, compute_alarm_level(len(histograms)))
    z_scores = (np.abs(counts / total - nominal) - allowance) / np.sqrt(nominal * (1 - nominal) / total)
    return CoverageAnalysis(counts / total, bounds, z_scores, np.maximum(lower - nominal, nominal - upper) > allowance)


def _compute_limits(counts: IntArray, total: int, level: float) -> tuple[FloatArray, FloatArray]:
    """Return the lower and the upper confidence limit of each binomial proportion, each one-sided at `level`."""
    successes, inverse = np.unique([counts, total - counts], return_inverse=True)
    lower = np.where(successes > 0, special.betaincinv(successes, total - successes + 1, level), 0.0)[inverse]
    return lower[0], 1 - lower[1]
