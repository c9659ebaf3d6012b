"""Weighted point sets that represent a posterior."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class QuadratureGrid:
    """Quadrature points with the weights of a rule and of an embedded lower-order rule.

    Attributes:
        points: Values in the constrained space, with axes (point, axis).
        weights: Normalized posterior weights, with axes (point,).
        coarse_weights: Weights under the embedded rule. The difference from `weights` estimates an error.
        is_boundary: Whether each point lies on the boundary of the integrated region.
        importance: Each point's contribution to the mass and the first two moments, over the pruning threshold.
    """

    points: np.ndarray
    weights: np.ndarray
    coarse_weights: np.ndarray
    is_boundary: np.ndarray
    importance: np.ndarray

    def estimate_mean_errors(self, values: np.ndarray) -> np.ndarray:
        """Return the error of the weighted mean of each row of `values`, which has axes (row, point)."""
        return np.abs(values @ (self.weights - self.coarse_weights))

    def resample_points(self, count: int) -> np.ndarray:
        """Return `count` equally weighted points, by systematic resampling."""
        cumulative_weights = np.cumsum(self.weights)
        return self.points[
            np.searchsorted(cumulative_weights, cumulative_weights[-1] * (np.arange(count) + 0.5) / count)
        ]

    def prune_points(self) -> QuadratureGrid:
        """Drop points of `importance` at most 1, and mark those below 100 as the new boundary."""
        return self._pruned

    @cached_property
    def _pruned(self) -> QuadratureGrid:
        is_retained = self.importance > 1
        is_boundary = self.is_boundary | (self.importance < 100)
        return QuadratureGrid(
            *(
                array[is_retained]
                for array in (self.points, self.weights, self.coarse_weights, is_boundary, self.importance)
            )
        )


SINGLE_POINT_GRID = QuadratureGrid(
    np.zeros((1, 0)), np.ones(1), np.ones(1), np.zeros(1, dtype=bool), np.full(1, np.inf)
)
