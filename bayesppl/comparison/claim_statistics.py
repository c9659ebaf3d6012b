"""Evaluates the statistic that a claim refers to on any marginal: exact, sampled or mistaken."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesppl.comparison.array_types import FloatArray
from bayesppl.errors import BayespplError
from bayesppl.exact.posterior import NumericMarginal
from bayesppl.exact.solver import compute_posterior
from bayesppl.spec.claims import SUMMARY_STATISTICS, Claim, NumberClaim, ScipyDistribution
from bayesppl.spec.parser.numbers import parse_state_values
from bayesppl.spec.scenario import Scenario

EXACT_TOLERANCE = 1e-6
# An error of ε in the CDF moves a summary statistic by up to about this many ε standard deviations.
_SUMMARY_ERROR_FACTOR = 4
_LEVELS = np.concatenate([10.0 ** np.arange(-7, -2), np.arange(1, 200) / 200, 1 - 10.0 ** np.arange(-3, -8, -1)])


@dataclass(frozen=True)
class FiniteMarginal:
    """A distribution on finitely many numbers, with the members of a NumericMarginal that claims use."""

    values: FloatArray
    probabilities: FloatArray
    integer = False
    undefined_probability = 0.0

    @cached_property
    def mean(self) -> float:
        return float(self.probabilities @ self.values)

    @cached_property
    def sd(self) -> float:
        return math.sqrt(self.probabilities @ (self.values - self.mean) ** 2)

    def cdf(self, x: ArrayLike) -> FloatArray:
        return (self.values <= np.asarray(x)[..., None]) @ self.probabilities

    def quantile(self, q: ArrayLike) -> FloatArray:
        order = np.argsort(self.values)
        positions = np.searchsorted(np.cumsum(self.probabilities[order]), np.asarray(q) * (1 - 1e-12))
        return self.values[order][np.minimum(positions, len(order) - 1)]


type Marginal = Mapping[str, float] | NumericMarginal | FiniteMarginal


class ClaimEvaluation(NamedTuple):
    """A claim reduced to one number, its value under a marginal, and whether the two match.

    A distribution is reduced to its CDF at the point where it differs most from the marginal's.
    """

    claim: NumberClaim
    actual: float | None
    is_correct: bool


def evaluate_claim(claim: Claim, marginal: Marginal, error: float = 0.0) -> ClaimEvaluation:
    """Compare `claim` with `marginal`, whose probabilities are accurate to `error`."""
    if not isinstance(claim, NumberClaim):
        claim = _reduce_distribution(claim.key, claim.distribution, _convert_to_numeric(marginal))
    actual = compute_statistic(claim, marginal)
    if actual is None:
        return ClaimEvaluation(claim, None, False)
    unit = 1.0
    if claim.statistic in SUMMARY_STATISTICS:
        numeric = _convert_to_numeric(marginal)
        spread = numeric.sd if numeric.sd is not None else float(np.ptp(numeric.quantile([0.16, 0.84]))) / 2
        unit, error = 2 * spread**2 if claim.statistic == "variance" else spread, _SUMMARY_ERROR_FACTOR * error
    margin = claim.resolution / 2 + error * unit if claim.resolution else max(EXACT_TOLERANCE, error) * unit
    return ClaimEvaluation(claim, actual, abs(actual - claim.value) <= margin + 1e-13 * abs(actual))


def compute_statistic(claim: NumberClaim, marginal: Marginal) -> float | None:
    """Return the statistic of `claim` under `marginal`; None for a moment that does not exist."""
    if claim.statistic == "state":
        assert isinstance(marginal, Mapping) and isinstance(claim.argument, str)
        return float(marginal.get(claim.argument, 0))
    numeric = _convert_to_numeric(marginal)
    match claim.statistic:
        case "mean":
            return numeric.mean
        case "sd":
            return numeric.sd
        case "variance":
            return None if numeric.sd is None else numeric.sd**2
        case "median":
            return float(numeric.quantile(0.5))
    assert isinstance(claim.argument, float)
    below, at_most = map(float, numeric.cdf([math.nextafter(claim.argument, -math.inf), claim.argument]))
    return {"<": below, "<=": at_most, "=": at_most - below, ">=": 1 - below, ">": 1 - at_most}[claim.statistic]


def solve_distribution(call: str) -> NumericMarginal:
    """Return the distribution that `call` defines, such as `Beta(alpha=7, beta=5)`."""
    return compute_posterior(Scenario.from_dict({"variables": {"claim": {"dist": call}}}))["claim"]


def _convert_to_numeric(marginal: Marginal) -> NumericMarginal | FiniteMarginal:
    if not isinstance(marginal, Mapping):
        return marginal
    values = parse_state_values(list(marginal))
    return FiniteMarginal(np.array(values, float), np.array(list(marginal.values()), float))


def _reduce_distribution(
    key: str, distribution: str | ScipyDistribution, marginal: NumericMarginal | FiniteMarginal
) -> NumberClaim:
    """Find the Kolmogorov distance over the claimed quantiles, and just below them to detect point masses."""
    claimed = solve_distribution(distribution) if isinstance(distribution, str) else distribution
    invert = next((getattr(claimed, name) for name in ("quantile", "ppf", "icdf") if hasattr(claimed, name)), None)
    try:
        quantiles = np.unique(np.asarray(invert(_LEVELS), float)) if invert else np.array([np.nan])
    except TypeError, ValueError:
        quantiles = np.array([np.nan])
    if np.isnan(quantiles).any():
        raise BayespplError(f"expected: {key} needs one univariate distribution with valid, frozen parameters")
    points = np.concatenate([quantiles, np.nextafter(quantiles, -np.inf)])
    probabilities = np.asarray(claimed.cdf(points), float)
    worst = int(np.abs(probabilities - marginal.cdf(points)).round(12).argmax())
    return NumberClaim(key, "<=", float(points[worst]), float(probabilities[worst]), 0.0, "")
