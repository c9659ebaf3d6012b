"""Randomized quasi-Monte Carlo cubature of a log density, by importance sampling from an adapted mixture.

Independent scrambles of a Sobol sequence give independent estimates, whose spread is the standard error. They cannot
show mass that the proposal misses. So the proposal starts from a mode search, and heavy-tailed weights are refused.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR
from bayesppl.exact.hybrid.quadrature.mode_search import LogDensity, Mode
from bayesppl.exact.hybrid.quadrature.multistart import CubatureError
from bayesppl.exact.hybrid.quadrature.proposal import GaussianMixture, Proposal, normalize_log_weights
from bayesppl.exact.hybrid.quadrature.weight_statistics import (
    SCRAMBLE_COUNT,
    STANDARD_ERROR_MULTIPLE,
    ScrambledWeights,
    estimate_pareto_k,
)

# The point count doubles until the error is below the target. A result above the maximum is refused.
TARGET_CUBATURE_ERROR = 2e-3
MAX_CUBATURE_ERROR = 1e-2
MAX_PARETO_K = 0.7
MIN_POINT_COUNT = 128 * SCRAMBLE_COUNT
_INITIAL_POINT_COUNT = 2**15
# The control variate is computed once the error is within this factor of the target.
_MAX_CONTROL_GAIN = 4
_INITIAL_CONTROLLED_POINT_COUNT = 2**12
# SciPy's points are multiples of twice this value, and include 0.
_HALF_RESOLUTION = 2.0**-31
_MAX_POINT_CELLS = 2**25
_MAX_ADAPTATION_ROUNDS = 14
_POOLED_ROUND_COUNT = 3
_MAX_ADDED_COMPONENTS = 32
# The points of lowest density, with this total weight, are thinned separately.
_TAIL_MASS = 0.02
_MAX_ATTEMPTS = 8
# A tentative integral is abandoned if a weight is still this many times the mean.
_MAX_TENTATIVE_RATIO = 100.0
# Adaptation stops at this ratio of effective sample size to point count, and of the largest weight to the mean.
_TARGET_EFFICIENCY = 0.8
_TARGET_MAX_RATIO = 4.0
# A single point with a smaller normalized weight cannot indicate a tail that matters at the target error.
_NEGLIGIBLE_WEIGHT = TARGET_CUBATURE_ERROR / 20


class _Sample(NamedTuple):
    """Draws from `proposal`, with the target's log density and the log importance ratio at each."""

    proposal: Proposal
    points: np.ndarray
    log_densities: np.ndarray
    log_ratios: np.ndarray


class PoorProposalError(CubatureError):
    """A tentative integral was abandoned. `min_log_integral` is a lower confidence bound from its truncated weights."""

    def __init__(self, log_ratios: np.ndarray) -> None:
        super().__init__("the proposal does not fit the tails")
        max_log_ratio = np.quantile(log_ratios, 0.99, method="higher")
        ratios = np.exp(np.minimum(log_ratios - max_log_ratio, 0))
        lower_bound = ratios.mean() - 5 * ratios.std() / math.sqrt(len(ratios)) - MAX_CUBATURE_ERROR * ratios.mean()
        self.min_log_integral = float(max_log_ratio + np.log(max(lower_bound, 0)))


class CubatureIntegral:
    """The integral of exp(`log_density`), computed on construction. The result is deterministic.

    Args:
        log_density: The log integrand, in unconstrained coordinates.
        modes: The modes of `log_density`; at least one.
        max_evaluations: The approximate limit on evaluations of `log_density`.
        is_expensive: Whether `log_density` costs much more than the proposal, so that a control variate pays.
        tentative_attempt_count: If the caller has other coordinates to try, the attempts after which large weights
            raise PoorProposalError. With 0, it is raised as soon as the mixture is fitted.

    Attributes:
        points: Coordinates with axes (point, axis). Point i belongs to scramble i % `SCRAMBLE_COUNT`, so the first
            `SCRAMBLE_COUNT` * 2**m points are themselves a cubature rule.
        log_ratios: The log importance ratio of each point; -inf outside the support.
        log_integral: The log of the integral.
        error: Four standard errors: the largest among `log_integral` and the coordinates' distribution functions.
        controlled: Points and signed weights that estimate distribution functions better than `points` do, or None.
            The fitted mixture is integrated on many more points, and `points` only estimate the difference from it.
        max_point_count: The limit for `extend_points`.
        pareto_k: The tail shape of the importance ratios.

    Raises:
        CubatureError: If the weights are heavy-tailed, or `error` exceeds `MAX_CUBATURE_ERROR`.
    """

    def __init__(
        self,
        log_density: LogDensity,
        modes: Sequence[Mode],
        max_evaluations: int,
        is_expensive: bool = False,
        tentative_attempt_count: int | None = None,
    ) -> None:
        self._log_density, self._rng = log_density, np.random.default_rng(0)
        self._anchors = self._mixture = GaussianMixture.from_modes(modes)
        self._axis_count = len(modes[0].center)
        self.max_point_count = max(min(max_evaluations, _MAX_POINT_CELLS // max(self._axis_count, 16)), MIN_POINT_COUNT)
        covariance_size = min(4 * len(modes) * self._axis_count**2, _INITIAL_POINT_COUNT)
        round_size = max(2048, 256 * self._axis_count, 256 * len(modes), covariance_size)
        round_size = min(round_size, max(256, max_evaluations // 16))
        self._round_size = 2 ** int(math.log2(round_size))
        self._pool: deque[_Sample] = deque(maxlen=_POOLED_ROUND_COUNT)
        self._uses_control = self._adapt_mixture() > _TARGET_EFFICIENCY and is_expensive
        if tentative_attempt_count == 0:
            raise PoorProposalError(self._pool[-1].log_ratios)
        remaining_count = max_evaluations
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            if self._compute_integral(remaining_count if attempt < _MAX_ATTEMPTS else 0):
                break
            remaining_count -= len(self.points)
            is_poor = self._has_heavy_tail or self.log_ratios.max() > self.log_integral + math.log(_MAX_TENTATIVE_RATIO)
            if tentative_attempt_count and is_poor and attempt >= tentative_attempt_count:
                raise PoorProposalError(self.log_ratios)
        if tentative_attempt_count and (self._has_heavy_tail or not self.error <= MAX_CUBATURE_ERROR):
            raise PoorProposalError(self.log_ratios)
        if self._has_heavy_tail:
            raise CubatureError(
                f"the importance weights are heavy-tailed (Pareto k is {self.pareto_k:.2f}, above {MAX_PARETO_K})"
            )
        if not self.error <= MAX_CUBATURE_ERROR:
            raise CubatureError(
                f"the error is {self.error:.2g} after {len(self.points):,} points, above {MAX_CUBATURE_ERROR}"
            )

    def _evaluate_points(self, points: np.ndarray) -> np.ndarray:
        log_densities = self._log_density(points)
        if not (log_densities > LOG_DENSITY_FLOOR).any():
            raise CubatureError(f"none of {len(points):,} points near the modes has positive density")
        return np.where(log_densities > LOG_DENSITY_FLOOR, log_densities, -np.inf)

    def _draw_sample(self, proposal: Proposal, uniforms: np.ndarray) -> _Sample:
        points = proposal.transform_points(uniforms + _HALF_RESOLUTION)
        log_densities = self._evaluate_points(points)
        return _Sample(proposal, points, log_densities, log_densities - proposal.compute_log_density(points))

    def _adapt_mixture(self) -> float:
        """Alternate sampling and fitting until the weights are nearly uniform or stall. Return the last efficiency."""
        from scipy.stats.qmc import Sobol

        efficiencies: list[float] = []
        for _ in range(_MAX_ADAPTATION_ROUNDS):
            uniforms = Sobol(self._axis_count + 2, rng=self._rng).random(self._round_size)
            self._pool.append(self._draw_sample(Proposal(self._mixture, self._anchors), uniforms))
            weights = normalize_log_weights(self._pool[-1].log_ratios)
            efficiencies.append(_compute_sample_size(weights) / len(weights))
            is_efficient = efficiencies[-1] > _TARGET_EFFICIENCY and weights.max() * len(weights) < _TARGET_MAX_RATIO
            self._fit_mixture(0 if is_efficient or len(efficiencies) == 1 else 3)
            has_stalled = len(efficiencies) > 4 and 0.2 < max(efficiencies[-2:]) < 1.03 * max(efficiencies[:-2])
            if has_stalled or (is_efficient and len(efficiencies) > 1):
                break
        return efficiencies[-1]

    def _pool_samples(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a thinned union of the recent samples, with log weights under the mixture of their proposals."""
        indices, probabilities = zip(*map(self._thin_sample, self._pool), strict=True)
        points = np.vstack([sample.points[kept] for sample, kept in zip(self._pool, indices, strict=True)])
        log_values = np.concatenate(
            [sample.log_densities[kept] for sample, kept in zip(self._pool, indices, strict=True)]
        )
        proposals = [
            sample.proposal.compute_log_density(points) + math.log(len(sample.points)) for sample in self._pool
        ]
        return points, log_values - np.logaddexp.reduce(proposals) - np.log(np.concatenate(probabilities))

    def _thin_sample(self, sample: _Sample) -> tuple[np.ndarray, np.ndarray]:
        """Select points by weight, separately in the bulk and in the tail. Return their indices and probabilities."""
        weights, probabilities = normalize_log_weights(sample.log_ratios), np.isfinite(sample.log_ratios) * 1.0
        if len(weights) > 2 * self._round_size:
            order, stratum_size = np.argsort(sample.log_densities), self._round_size * (1 + self._axis_count // 8)
            for stratum in np.split(order, [np.searchsorted(np.cumsum(weights[order]), _TAIL_MASS) + 1]):
                probabilities[stratum] *= np.minimum(stratum_size * weights[stratum] / weights[stratum].sum(), 1)
        indices = np.flatnonzero(self._rng.random(len(weights)) < probabilities)
        return indices, probabilities[indices]

    def _fit_mixture(self, added_count: int) -> None:
        """Add up to `added_count` components where the weights are largest, if the sample supports them; run EM."""
        points, log_weights = self._pool_samples()
        weights, min_sample_size = normalize_log_weights(log_weights), min(20 + 4 * self._axis_count, len(points))
        if _compute_sample_size(weights) < min_sample_size:
            weights = normalize_log_weights(np.minimum(log_weights, np.sort(log_weights)[-min_sample_size]))
        parameter_count = (self._axis_count + 1) * (self._axis_count + 2) / 2
        supported_count = min(
            _MAX_ADDED_COMPONENTS, int(_compute_sample_size(weights) / (max(2, self._axis_count / 3) * parameter_count))
        )
        added_count = min(added_count, len(self._anchors.weights) + supported_count - len(self._mixture.weights))
        if added_count > 0:
            # The Gumbel trick: a sample without replacement, with probabilities proportional to the cubed ratios.
            sample = self._pool[-1]
            keys = 3 * sample.log_ratios + self._rng.gumbel(size=len(sample.points))
            self._mixture = self._mixture.add_components(sample.points[np.argsort(-keys)[:added_count]])
        is_retained = weights > 1e-5 / len(weights)
        for _ in range(1 if len(self._mixture.weights) == 1 else 5):
            self._mixture = self._mixture.run_em_step(points[is_retained], weights[is_retained])

    def _compute_integral(self, max_discarded_count: int) -> bool:
        """Double the point count until the target error. Return False if the proposal was refitted instead.

        A refit discards the points, which is allowed for up to `max_discarded_count` of them.
        """
        from scipy.stats.qmc import Sobol

        self._proposal = Proposal(self._mixture, self._anchors)
        self._sequences = [Sobol(self._axis_count + 2, rng=self._rng) for _ in range(SCRAMBLE_COUNT)]
        self._proposed_points, self._log_proposals = np.zeros((0, self._axis_count)), np.zeros(0)
        self.points, self.log_ratios, self._log_control_ratios = self._proposed_points, np.zeros(0), np.zeros(0)
        point_count = 2 ** int(math.log2(min(_INITIAL_POINT_COUNT, self.max_point_count)))
        if self._uses_control:
            point_count = min(point_count, _INITIAL_CONTROLLED_POINT_COUNT)
        while True:
            self.extend_points(point_count)
            max_weight, is_exhausted = self._estimate_errors(), 2 * point_count > self.max_point_count
            is_near_target = TARGET_CUBATURE_ERROR < self.error < _MAX_CONTROL_GAIN * TARGET_CUBATURE_ERROR
            if self._uses_control and not len(self._log_control_ratios) and (is_near_target or is_exhausted):
                self._propose_points(2 ** min(15 + self._axis_count, 19 if self._axis_count <= 8 else 20))
                self._log_control_ratios = (
                    self._proposal.compute_log_control(self._proposed_points) - self._log_proposals
                )
                self._estimate_errors()
            if self.error <= TARGET_CUBATURE_ERROR and not self._has_heavy_tail:
                return True
            # Where a few large weights dominate the error, a better proposal is cheaper than more points.
            is_dominated = STANDARD_ERROR_MULTIPLE * max_weight > self.error / 3 and max_weight * len(self.points) > 10
            # Fewer points do not improve the fit, and more are too expensive to discard.
            is_dominated &= (
                min(_INITIAL_POINT_COUNT, self.max_point_count // 4) <= point_count <= 2 * _INITIAL_POINT_COUNT
            )
            if len(self.points) <= max_discarded_count and (
                self._has_heavy_tail or (is_dominated and not is_exhausted)
            ):
                log_densities = self.log_ratios + self._log_proposals[:point_count]
                self._pool.append(_Sample(self._proposal, self.points, log_densities, self.log_ratios))
                self._fit_mixture(4)
                return False
            if is_exhausted:
                return True
            point_count *= 2

    def _propose_points(self, count: int) -> None:
        if (added_count := (count - len(self._proposed_points)) // SCRAMBLE_COUNT) > 0:
            uniforms = np.stack([sequence.random(added_count) for sequence in self._sequences], axis=1)
            points = self._proposal.transform_points(uniforms.reshape(-1, self._axis_count + 2) + _HALF_RESOLUTION)
            self._proposed_points = np.vstack([self._proposed_points, points])
            self._log_proposals = np.append(self._log_proposals, self._proposal.compute_log_density(points))

    def extend_points(self, count: int) -> None:
        """Extend `points` and `log_ratios` to at least `count` entries, a power of 2. The estimates do not change."""
        if (start := len(self.points)) < count:
            self._propose_points(count)
            self.points = self._proposed_points[:count]
            log_ratios = self._evaluate_points(self.points[start:]) - self._log_proposals[start:count]
            self.log_ratios = np.append(self.log_ratios, log_ratios)

    def find_uncovered_points(self, points: np.ndarray) -> np.ndarray:
        """Return the `points` (point, axis) at which one sample would outweigh the target error and every other."""
        log_ratios = self._log_density(points) - self._proposal.compute_log_density(points)
        min_log_ratio = self.log_integral + math.log(TARGET_CUBATURE_ERROR * len(self.points))
        return points[log_ratios > max(min_log_ratio, self.log_ratios.max())]

    def draw_proposals(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return independent draws (point, axis) from the final proposal, and their log density (point,)."""
        points = self._proposal.transform_points(rng.uniform(1e-300, 1, (count, self._axis_count + 2)))
        return points, self._proposal.compute_log_density(points)

    def _estimate_errors(self) -> float:
        """Set the estimates and diagnostics from the current points. Return the largest normalized weight."""
        weights = normalize_log_weights(self.log_ratios)
        scrambled = ScrambledWeights(weights, np.arange(len(weights)) % SCRAMBLE_COUNT)
        self.log_integral = float(self.log_ratios.max() - math.log(weights.max() * len(weights)))
        self.controlled: tuple[np.ndarray, ScrambledWeights] | None = None
        if 4 * len(weights) <= (control_count := len(self._log_control_ratios)):
            signed_weights = normalize_log_weights(self._log_control_ratios)
            control_weights = normalize_log_weights(self._log_control_ratios[: len(weights)])
            signed_weights[: len(weights)] += weights - control_weights
            # Outside the support, the control variate would leave noise where the probability is exactly zero.
            if control_weights @ np.isneginf(self.log_ratios) < 1 / control_count:
                control_ratios = np.exp(self._log_control_ratios - self._log_control_ratios.max())
                self.log_integral += math.log(control_ratios.mean() / control_ratios[: len(weights)].mean())
                scramble_indices = np.arange(control_count) % SCRAMBLE_COUNT
                self.controlled = (
                    self._proposed_points[:control_count],
                    ScrambledWeights(signed_weights, scramble_indices),
                )
        points, cdf_weights = self.controlled or (self.points, scrambled)
        self.error = max(cdf_weights.estimate_normalizer_error(), *map(cdf_weights.estimate_cdf_error, points.T))
        self.pareto_k = estimate_pareto_k(weights)
        is_significant = weights.max() > max(_NEGLIGIBLE_WEIGHT, 10 / len(weights))
        self._has_heavy_tail = bool(is_significant and self.pareto_k > MAX_PARETO_K)
        return float(weights.max())


def _compute_sample_size(weights: np.ndarray) -> float:
    """Return the effective sample size of normalized `weights`."""
    return float(1 / (weights @ weights))
