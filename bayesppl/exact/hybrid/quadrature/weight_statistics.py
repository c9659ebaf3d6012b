"""Standard errors from independent scrambles, and the tail shape of importance weights."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesppl.exact.hybrid.quadrature.proposal import normalize_log_weights

SCRAMBLE_COUNT = 16
# A reported error is this many standard errors.
STANDARD_ERROR_MULTIPLE = 4
# The quantile levels at which the error of a distribution function is estimated.
PROBE_LEVELS = np.array([0.01, 0.04, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.96, 0.99])


@dataclass(frozen=True, eq=False)
class ScrambledWeights:
    """Normalized importance weights, and the index of the scramble of each point. Both have axes (point,)."""

    weights: np.ndarray
    scramble_indices: np.ndarray

    def _sum_by_scramble(self, values: np.ndarray | float) -> np.ndarray:
        return np.bincount(self.scramble_indices, self.weights * values, SCRAMBLE_COUNT)

    @cached_property
    def _scramble_weights(self) -> np.ndarray:
        return self._sum_by_scramble(1.0)

    @cached_property
    def _sample_indices(self) -> np.ndarray:
        """A systematic sample of the points, by weight."""
        cumulative_weights = np.cumsum(np.maximum(self.weights, 0))
        return np.searchsorted(cumulative_weights, (np.arange(1024) + 0.5) / 1024 * cumulative_weights[-1])

    def estimate_quantiles(self, values: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return approximate weighted quantiles of `values` (point,)."""
        return np.sort(values[self._sample_indices])[(levels * len(self._sample_indices)).astype(int)]

    def estimate_ratio_errors(self, sums: np.ndarray) -> np.ndarray:
        """Return errors of self-normalized means by the delta method, from weighted `sums` (..., scramble)."""
        return _estimate_sum_errors(sums - sums.sum(axis=-1, keepdims=True) * self._scramble_weights)

    def build_weight_matrix(self, chunk: slice) -> np.ndarray:
        """Return the weights of the points in `chunk`, with axes (scramble, point); zero outside a point's scramble."""
        return self.weights[chunk] * (self.scramble_indices[chunk] == np.arange(SCRAMBLE_COUNT)[:, None])

    def estimate_normalizer_error(self) -> float:
        """Return the relative error of the integral."""
        return float(_estimate_sum_errors(self._scramble_weights))

    def estimate_mean_errors(self, values: np.ndarray) -> np.ndarray:
        """Return the error of the weighted mean of each row of `values`, which has axes (row, point)."""
        return self.estimate_ratio_errors(np.array([self._sum_by_scramble(row) for row in values]))

    def estimate_cdf_error(self, values: np.ndarray) -> float:
        """Return the largest error of the weighted empirical distribution function of `values` (point,)."""
        probes, values = self.estimate_quantiles(values, PROBE_LEVELS), np.ascontiguousarray(values)
        bins = np.full(len(values), len(probes), np.uint8)
        for probe in probes:  # Several times faster than a binary search.
            bins -= (values <= probe).view(np.uint8)
        cells = bins * np.uint8(SCRAMBLE_COUNT) + self.scramble_indices
        sums = np.bincount(cells, self.weights, (len(probes) + 1) * SCRAMBLE_COUNT).reshape(-1, SCRAMBLE_COUNT)
        return float(self.estimate_ratio_errors(sums.cumsum(axis=0)).max())


def _estimate_sum_errors(terms: np.ndarray) -> np.ndarray:
    return STANDARD_ERROR_MULTIPLE * math.sqrt(SCRAMBLE_COUNT) * terms.std(axis=-1, ddof=1)


def estimate_pareto_k(values: np.ndarray) -> float:
    """Return the shape of a generalized Pareto distribution fitted to the upper tail of non-negative `values`.

    A shape k means that moments of order 1/k and above are infinite. The estimate averages the profile likelihood
    over a grid of the ratio of shape to scale.
    """
    tail_count = int(min(len(values) / 5, 3 * math.sqrt(len(values))))
    tail = np.sort(np.partition(values, -tail_count - 1)[-tail_count - 1 :])
    excesses = tail[1:] - tail[0]
    if tail_count < 5 or not excesses[-1] > 0:
        return 0.0
    excesses = excesses / excesses[-1]
    grid_size = 30 + int(math.sqrt(tail_count))
    quartile = max(excesses[tail_count // 4], 1e-100)
    ratios = (np.sqrt(grid_size / (np.arange(grid_size) + 0.5)) - 1) / (3 * quartile) - 1
    shapes = np.log1p(ratios[:, None] * excesses).mean(axis=1)
    log_likelihoods = np.nan_to_num(tail_count * (np.log(ratios / shapes) - shapes), nan=-np.inf)
    return float(np.log1p(normalize_log_weights(log_likelihoods) @ ratios * excesses).mean())
