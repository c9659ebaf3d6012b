"""Numerically stable special functions in log space."""

import numpy as np
from scipy import special

from bayesppl.exact.hybrid.distributions.base import Numeric

LOG_SQRT_2PI: float = 0.5 * np.log(2 * np.pi)


def compute_log_rising_factorial(a: np.ndarray, k: Numeric) -> np.ndarray:
    """Return log Gamma(a + k) - log Gamma(a), without cancellation where `a` is much larger than `k`."""
    end = a + k
    result = np.asarray(special.gammaln(end) - special.gammaln(a))
    if (is_large := np.broadcast_to(a > 100, result.shape)).any():
        # The difference of two Stirling series, with the cancelling terms removed analytically.
        a, k, end = (np.broadcast_to(array, result.shape)[is_large] for array in (a, k, end))
        leading_terms = (a - 0.5) * np.log1p(k / a) + k * (np.log(end) - 1)
        result[is_large] = leading_terms + _compute_stirling_remainder(end) - _compute_stirling_remainder(a)
    return result


def _compute_stirling_remainder(x: np.ndarray) -> np.ndarray:
    return (1 / 12 - 1 / (360 * x * x)) / x


def compute_log_binomial_coefficient(n: np.ndarray, k: np.ndarray) -> np.ndarray:
    """Return log C(n, k), which is -inf for `k` outside [0, n]."""
    return np.where((k >= 0) & (k <= n), -np.log1p(n) - special.betaln(n - k + 1, k + 1), -np.inf)


def multiply_log(k: np.ndarray, log_value: np.ndarray) -> np.ndarray:
    """Return `k * log_value`, with 0 * -inf = 0. Several times faster than `scipy.special.xlogy`."""
    return k * log_value if np.isfinite(log_value).all() else np.where(k == 0, 0.0, k * log_value)


def mask_negative(x: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    """Return `log_density` where x >= 0, and -inf elsewhere."""
    return np.where(x >= 0, log_density, -np.inf)
