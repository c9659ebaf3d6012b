"""Distributions given by weighted points: a weighted sample, and mixtures of smooth densities on regular grids."""

import numpy as np

from bayesppl.exact.hybrid.distributions.mixtures import UnivariateDistribution
from bayesppl.utils.progress import check_deadline

_SKETCH_SIZE = 512
_DENSITY_CELL_COUNT = 48


class WeightedSample(UnivariateDistribution):
    """The empirical distribution of `values` (point,) with `weights`. NaN values count as larger than all others."""

    def __init__(self, values: np.ndarray, weights: np.ndarray) -> None:
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        self._values, self._cumulative_weights = values[order], np.append(0, np.cumsum(weights[order]))
        if weights.min() < 0:  # Signed weights, from a control variate. Average the two monotone envelopes.
            cdf = self._cumulative_weights.clip(0, 1)
            self._cumulative_weights = (np.maximum.accumulate(cdf) + np.minimum.accumulate(cdf[::-1])[::-1]) / 2

    def compute_cdf(self, x: np.ndarray) -> np.ndarray:
        return self._cumulative_weights[np.searchsorted(self._values, x, side="right")]

    def compute_density(self, x: np.ndarray) -> np.ndarray:
        """Return the derivative of a monotone spline through quantiles, which are denser in the tails."""
        from scipy.interpolate import PchipInterpolator
        from scipy.special import ndtr

        knots = np.unique(self.bracket_quantile(ndtr(np.linspace(-4, 4, _DENSITY_CELL_COUNT + 1)))[0])
        if len(knots) < 2:
            return np.zeros(len(x))
        return np.nan_to_num(PchipInterpolator(knots, self.compute_cdf(knots), extrapolate=False)(x, 1))

    def bracket_quantile(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = np.searchsorted(self._cumulative_weights[1:], levels * (1 - 1e-13))
        return (self._values[np.minimum(indices, len(self._values) - 1)],) * 2


class GridMixture(UnivariateDistribution):
    """A mixture of smooth densities, each a monotone function of a variable that is tabulated at equal steps.

    Each distribution function is a cubic Hermite spline, so the error is of fourth order in the step.

    Args:
        values: The function values, with axes (node, component).
        masses: The density of the tabulated variable, with the same axes and any positive scale for each component.
        weights: The weight of each component.
    """

    def __init__(self, values: np.ndarray, masses: np.ndarray, weights: np.ndarray) -> None:
        if (is_decreasing := values[0] > values[-1]).any():
            values, masses = (np.where(is_decreasing, array[::-1], array) for array in (values, masses))
        self._values, self._masses, self._weights = np.ascontiguousarray(values), np.ascontiguousarray(masses), weights
        self._cumulative_masses = np.zeros(values.shape)
        for node in range(1, len(values)):
            cell_masses = 13 * (masses[node - 1] + masses[node])
            for neighbor in {node - 2, node + 1} - {-1, len(values)}:
                cell_masses -= masses[neighbor]
            self._cumulative_masses[node] = self._cumulative_masses[node - 1] + np.maximum(cell_masses / 24, 0)
        self._totals = np.maximum(self._cumulative_masses[-1], 1e-300)

    def _interpolate_components(self, x: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each component's distribution function and density at `x`."""
        node_count, component_count = self._values.shape
        nodes = np.add.reduce(self._values[1:-1] <= x, axis=0, dtype=np.int16).astype(np.intp)
        left = nodes * component_count + np.arange(component_count)
        right, has_previous, has_next = left + component_count, nodes > 0, nodes < node_count - 2
        low, high, base = self._values.take(left), self._values.take(right), self._cumulative_masses.take(left)
        width, mass = high - low, self._cumulative_masses.take(right) - base
        start_spacing = (high - self._values.take(left - component_count * has_previous)) / (1 + has_previous)
        end_spacing = (self._values.take(right + component_count * has_next) - low) / (1 + has_next)
        t = np.where(x >= high, 1.0, np.fmax((x - low) / width, 0))
        # Slopes of at most three times the secant keep the spline monotone.
        start = np.fmin(self._masses.take(left) / start_spacing * width, 3 * mass) - mass
        end = np.fmin(self._masses.take(right) / end_spacing * width, 3 * mass) - mass
        slopes = mass + start * (1 - t) * (1 - 3 * t) - end * t * (2 - 3 * t)
        cdfs = base + t * (mass + (1 - t) * (start * (1 - t) - end * t))
        return cdfs / self._totals, np.where((t > 0) & (t < 1), slopes / width, 0.0) / self._totals

    def compute_component_cdfs(self, x: np.ndarray) -> np.ndarray:
        """Return each component's distribution function, with axes (x, component)."""
        return np.array([self._interpolate_components(value)[0] for value in x])

    def compute_cdf_and_density(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums = np.empty((2, len(x)))
        for index, value in enumerate(x):
            check_deadline()
            sums[:, index] = [array @ self._weights for array in self._interpolate_components(value)]
        return sums[0], sums[1]

    def compute_cdf(self, x: np.ndarray) -> np.ndarray:
        return self.compute_cdf_and_density(x)[0]

    def compute_density(self, x: np.ndarray) -> np.ndarray:
        return self.compute_cdf_and_density(x)[1]

    def estimate_quantile(self, levels: np.ndarray) -> np.ndarray:
        """Return approximate quantiles, from the nodes of a systematic sample of the components."""
        cumulative_weights = np.cumsum(self._weights)
        sample = cumulative_weights.searchsorted(
            (np.arange(_SKETCH_SIZE) + 0.5) / _SKETCH_SIZE * cumulative_weights[-1]
        )
        weights = self._masses[:, sample] / self._totals[sample] / _SKETCH_SIZE
        return WeightedSample(self._values[:, sample].ravel(), weights.ravel()).bracket_quantile(levels)[0]

    def compute_quantile(self, levels: np.ndarray, is_integer: bool) -> np.ndarray:
        quantiles = self.estimate_quantile(levels)
        if len(failed := self.refine_quantiles(quantiles, levels, self.error / 10)):
            quantiles[failed] = super().compute_quantile(levels[failed], is_integer)
        return quantiles

    def bracket_quantile(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the extremes, over components, of the nodes that enclose each component's own quantile."""
        components, bounds = np.flatnonzero(self._weights > 0), np.empty((2, len(levels)))
        for index, level in enumerate(levels):
            upper = (self._cumulative_masses < level * self._totals).sum(axis=0)[components]
            upper = upper.clip(1, len(self._values) - 1)
            bounds[:, index] = self._values[upper - 1, components].min(), self._values[upper, components].max()
        return bounds[0], bounds[1]
