"""Empirical supremum rejection sampling: independent draws from a normalized density, given a proposal."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesppl.exact.hybrid.quadrature.mode_search import LogDensity

# Returns the given number of points (point, axis) and their normalized log proposal density (point,).
type Proposal = Callable[[int, np.random.Generator], tuple[np.ndarray, np.ndarray]]

# The probability that the envelope may leave uncovered, unless the quadrature error is larger.
MIN_TOLERANCE = 1e-5
_MAX_ENVELOPE_FACTOR = 300.0
_PILOT_SIZE, _PILOT_SEED = 2**14, 0x91107
_MAX_BATCH_SIZE = 2**17
_MAX_STANDARD_ERRORS = 7.0


class _WeightSummary(NamedTuple):
    """The weights so far: their number, sum and sum of squares, the envelope factor, and those that exceed it."""

    size: int = 0
    total: float = 0.0
    square_total: float = 0.0
    envelope_factor: float = 1.0
    large_weights: np.ndarray = np.zeros(0)

    def add_weights(self, weights: np.ndarray, tolerance: float) -> _WeightSummary:
        size = self.size + len(weights)
        large_weights = np.concatenate([self.large_weights, weights[weights > self.envelope_factor]])
        factor = max(self.envelope_factor, _find_envelope_factor(large_weights, tolerance * size))
        totals = self.total + weights.sum(), self.square_total + weights @ weights
        return _WeightSummary(size, *totals, factor, large_weights[large_weights > factor])

    def is_covering(self, tolerance: float) -> bool:
        """Return whether the envelope factor is within its limit, and the mean weight is 1."""
        mean = self.total / self.size
        standard_error = np.sqrt(max(self.square_total / self.size - mean**2, 0) / self.size)
        is_normalized = abs(mean - 1) <= _MAX_STANDARD_ERRORS * standard_error + 3 * tolerance
        return bool(is_normalized and self.envelope_factor <= _MAX_ENVELOPE_FACTOR)


class RejectionSampler:
    """Accepts each proposal with probability weight / envelope factor.

    The weight is the ratio of the density to the proposal density. The envelope factor is computed from the weights
    of a fixed pilot sample and of the proposals of one call. Each new value applies to the earlier proposals too.

    Args:
        draw_proposals: The proposal distribution.
        log_density: The normalized log density of the target.
        error: The relative error of that normalization.
        pilot_weights: The weights of an existing sample from the proposal. By default one is drawn.
    """

    def __init__(
        self, draw_proposals: Proposal, log_density: LogDensity, error: float, pilot_weights: np.ndarray | None = None
    ) -> None:
        self._draw_proposals, self._log_density, self._tolerance = (
            draw_proposals,
            log_density,
            max(error, MIN_TOLERANCE),
        )
        if pilot_weights is None:
            pilot_weights = self._draw_weighted_points(_PILOT_SIZE, np.random.default_rng(_PILOT_SEED))[1]
        self._pilot = _WeightSummary().add_weights(pilot_weights, self._tolerance)

    def _draw_weighted_points(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        points, log_proposal = self._draw_proposals(count, rng)
        return points, np.nan_to_num(np.exp(self._log_density(points) - log_proposal))

    def draw_points(self, count: int, rng: np.random.Generator) -> np.ndarray | None:
        """Return `count` points with axes (draw, axis), or None if the proposal does not cover the target."""
        point_batches: list[np.ndarray] = []
        threshold_batches: list[np.ndarray] = []
        summary, accepted_count = self._pilot, 0
        while summary.is_covering(self._tolerance):
            factor, missing_count = summary.envelope_factor, count - accepted_count
            if missing_count <= 0 and point_batches:
                return np.concatenate(point_batches)[np.concatenate(threshold_batches) > factor][:count]
            batch_size = int(min(factor * (missing_count + 3 * missing_count**0.5) + 16, _MAX_BATCH_SIZE))
            points, weights = self._draw_weighted_points(batch_size, rng)
            summary = summary.add_weights(weights, self._tolerance)
            # A proposal is accepted under every envelope factor below its threshold.
            thresholds = weights / (1 - rng.random(batch_size))
            point_batches.append(points[thresholds > summary.envelope_factor])
            threshold_batches.append(thresholds[thresholds > summary.envelope_factor])
            accepted_count = sum(int(np.count_nonzero(batch > summary.envelope_factor)) for batch in threshold_batches)
        return None


def _find_envelope_factor(weights: np.ndarray, max_excess: float) -> float:
    """Return the smallest M with sum(max(weights - M, 0)) <= `max_excess`, or 0 if that is negative."""
    descending = np.sort(weights)[::-1]
    return float(((np.cumsum(descending) - max_excess) / np.arange(1, len(weights) + 1)).max(initial=0.0))
