"""The distribution of a Normal variable given that a correlated Normal variable lies in an interval."""

from functools import cached_property
from operator import itemgetter

import numpy as np
from scipy.special import ndtr, owens_t

from bayesppl.exact.hybrid.distributions.base import BatchDistribution, MeanAndVariance, Numeric
from bayesppl.exact.hybrid.distributions.families.real import Normal
from bayesppl.exact.hybrid.distributions.log_math import LOG_SQRT_2PI
from bayesppl.exact.hybrid.distributions.mixtures import find_bracketed_root
from bayesppl.exact.hybrid.distributions.truncated import truncate_distribution

# Owen's formula has an absolute error, so the CDF given a less probable interval is integrated numerically.
_MIN_OWEN_LOG_MASS = -12.0
_LEGENDRE_NODE_COUNT = 48
# In standard deviations: where a Normal CDF is 0 or 1, to rounding error and to underflow.
_SATURATION, _UNDERFLOW = 8.5, 40.0
_STANDARD_NORMAL = Normal((), 0.0, 1.0)


def compute_bivariate_cdf(h: np.ndarray, k: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """Return P(Z <= h, U <= k) for standard Normal Z and U, by equation 2.1 of Owen (1956)."""
    h, k = (np.where(bound == 0, 1e-100, np.clip(bound, -_UNDERFLOW, _UNDERFLOW)) for bound in (h, k))
    residual_sd = np.sqrt(1 - correlation**2)
    owen_terms = sum(owens_t(a, (b - correlation * a) / (a * residual_sd)) for a, b in ((h, k), (k, h)))
    return (ndtr(h) + ndtr(k) - ((h < 0) != (k < 0))) / 2 - owen_terms


class SelectionNormal(BatchDistribution):
    """`loc + scale * Z` given `low <= U <= high`, for standard Normal Z and U: the extended skew-normal family.

    `shapes` are the correlation, `low` and `high`, as `from_interval` normalizes them.
    """

    @classmethod
    def from_interval(
        cls, loc: np.ndarray, scale: np.ndarray, correlation: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> SelectionNormal:
        """Return the distribution, with U negated where that moves the interval toward its lower tail."""
        is_negated = low > -high
        magnitude = np.clip(np.abs(correlation), 1e-15, 1 - 1e-15)
        correlation = np.where(is_negated == (correlation < 0), magnitude, -magnitude)
        return cls((correlation, np.where(is_negated, -high, low), np.where(is_negated, -low, high)), loc, scale)

    @cached_property
    def _log_mass(self) -> np.ndarray:
        return _STANDARD_NORMAL.compute_log_mass(*self.shapes[1:])

    def compute_log_density(self, x: np.ndarray) -> np.ndarray:
        (correlation, low, high), z = self.shapes, (x - self.loc) / self.scale
        log_selection = Normal((), correlation * z, np.sqrt(1 - correlation**2)).compute_log_mass(low, high)
        return log_selection - self._log_mass - z**2 / 2 - LOG_SQRT_2PI - np.log(self.scale)

    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(self.compute_cdf(high) - self.compute_cdf(low), 0.0))

    def compute_cdf(self, x: np.ndarray) -> np.ndarray:
        (correlation, low, high), z = self.shapes, (x - self.loc) / self.scale
        joint = compute_bivariate_cdf(z, high, correlation)
        if (low > -_UNDERFLOW).any():
            joint = joint - compute_bivariate_cdf(z, low, correlation)
        cdf = np.array(joint * np.exp(-self._log_mass))
        if (is_rare := np.broadcast_to(self._log_mass < _MIN_OWEN_LOG_MASS, cdf.shape)).any():
            arrays = np.broadcast_arrays(z, correlation, low, high, self._log_mass)
            cdf[is_rare] = _integrate_cdf(*map(itemgetter(is_rare), arrays))
        return cdf.clip(0, 1)

    def compute_quantile(self, level: Numeric) -> np.ndarray:
        def compute_residual(x: np.ndarray, levels: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
            return self.replace_parameters(parameters).compute_cdf(x) - levels

        mean, variance = self.compute_moments()
        # The density is log-concave, so its tails decay at least exponentially.
        radius = np.sqrt(variance) * (2 - np.log(np.minimum(level, 1 - level)))
        root = find_bracketed_root(
            compute_residual, mean - radius, mean + radius, np.asarray(level), *self.parameters
        ).x
        return np.where(np.isnan(root), mean + np.sign(level - 0.5) * radius, root)

    def get_support(self) -> tuple[Numeric, Numeric]:
        return -np.inf, np.inf

    def compute_moments(self) -> MeanAndVariance:
        correlation, low, high = self.shapes
        mean, variance = truncate_distribution(_STANDARD_NORMAL, low, high).compute_moments()
        return self.loc + self.scale * correlation * mean, self.scale**2 * (1 - correlation**2 * (1 - variance))


def _integrate_cdf(
    z: np.ndarray, correlation: np.ndarray, low: np.ndarray, high: np.ndarray, log_mass: np.ndarray
) -> np.ndarray:
    """Average P(Z <= z | U) over U: exactly where it is 0 or 1, and by a Gauss-Legendre rule in between."""
    residual_sd = np.sqrt(1 - correlation**2)
    low = np.maximum(low, -np.sqrt(np.minimum(high, 0) ** 2 + _SATURATION**2))
    radius = _SATURATION * residual_sd / np.abs(correlation)
    start, end = (np.clip(z / correlation + sign * radius, low, high) for sign in (-1, 1))
    certain_interval = np.where(correlation > 0, (low, start), (end, high))
    total = np.nan_to_num(np.exp(_STANDARD_NORMAL.compute_log_mass(*certain_interval) - log_mass))
    for node, weight in zip(*np.polynomial.legendre.leggauss(_LEGENDRE_NODE_COUNT), strict=True):
        u = start + (end - start) * (node + 1) / 2
        density = np.exp(-(u**2) / 2 - LOG_SQRT_2PI - log_mass)
        total += weight * (end - start) / 2 * density * ndtr((z - correlation * u) / residual_sd)
    return total
