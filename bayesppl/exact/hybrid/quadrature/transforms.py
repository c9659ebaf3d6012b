"""Bijections between the support of a continuous variable and the real line."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

# Distances from a bound, or from zero, stay in [1e-60, 1e60], so that squares and products of values are finite.
_MAX_MAGNITUDE = 1e60
_RELATIVE_RESOLUTION = 2.0**-51


@dataclass(frozen=True, eq=False)
class AxisTransform:
    """Identity, log or logit transform, for a support with zero, one or two finite bounds.

    Attributes:
        low: Lower bound of the support, or -inf.
        high: Upper bound of the support, or inf.
        start_values: Candidate starting values for the mode search, in the constrained space.
    """

    low: float
    high: float
    start_values: np.ndarray

    @property
    def _finite_bound_count(self) -> int:
        return math.isfinite(self.low) + math.isfinite(self.high)

    @property
    def _finite_bound(self) -> float:
        return self.low if math.isfinite(self.low) else self.high

    def _compute_min_log_distance(self, bound: float) -> float:
        """Return the log of the smallest representable distance from `bound`, relative to a finite support's width."""
        width = self.high - self.low if self._finite_bound_count == 2 else 1.0
        return math.log(max(abs(bound) * _RELATIVE_RESOLUTION / width, 1 / _MAX_MAGNITUDE))

    @property
    def min_coordinate(self) -> float:
        return self._compute_min_log_distance(self._finite_bound) if self._finite_bound_count else -_MAX_MAGNITUDE

    @property
    def max_coordinate(self) -> float:
        if self._finite_bound_count == 2:
            return -self._compute_min_log_distance(self.high)
        return math.log(_MAX_MAGNITUDE) if self._finite_bound_count else _MAX_MAGNITUDE

    def to_value(self, coordinate: np.ndarray) -> np.ndarray:
        """Map unconstrained coordinates to values in the support, elementwise."""
        if self._finite_bound_count == 2:
            distance = (self.high - self.low) * expit(-np.abs(coordinate))
            return np.where(coordinate < 0, self.low + distance, self.high - distance)
        if self._finite_bound_count:
            return self.low + np.exp(coordinate) if math.isfinite(self.low) else self.high - np.exp(coordinate)
        return coordinate

    def to_coordinate(self, value: np.ndarray) -> np.ndarray:
        """Invert `to_value`, for values strictly between the bounds."""
        if self._finite_bound_count == 2:
            return np.log(value - self.low) - np.log(self.high - value)
        return np.log(np.abs(value - self._finite_bound)) if self._finite_bound_count else value

    def compute_log_jacobian(self, coordinate: np.ndarray) -> np.ndarray:
        """Return log |d value / d coordinate|, elementwise."""
        if self._finite_bound_count == 2:
            return math.log(self.high - self.low) - np.abs(coordinate) - 2 * np.log1p(np.exp(-np.abs(coordinate)))
        return coordinate if self._finite_bound_count else np.zeros_like(coordinate)

    def get_start_coordinates(self) -> np.ndarray:
        """Return the sorted, distinct coordinates of the `start_values` inside the support."""
        return np.unique(
            self.to_coordinate(self.start_values[(self.start_values > self.low) & (self.start_values < self.high)])
        )

    def draw_start_coordinates(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw `count` coordinates: 80% from `start_values`, the rest spread over many orders of magnitude."""
        coordinates = np.sinh(rng.uniform(-1, 1, count) * (3.5 if self._finite_bound_count else 16))
        if len(start_coordinates := self.get_start_coordinates()):
            coordinates = np.where(rng.random(count) < 0.8, rng.choice(start_coordinates, count), coordinates)
        return np.clip(coordinates, self.min_coordinate, self.max_coordinate)
