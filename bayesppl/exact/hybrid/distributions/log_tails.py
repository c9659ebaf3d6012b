"""Logarithms of tail integrals that stay finite where the integrals underflow."""

from collections.abc import Callable

import numpy as np
from scipy import special

from bayesppl.exact.hybrid.distributions.base import Numeric

# Below this probability, SciPy's result is replaced. It lies over 30 standard deviations out, where the continued
# fractions converge to rounding error in `_FRACTION_DEPTH` steps.
UNDERFLOW_PROBABILITY = 1e-200
_FRACTION_DEPTH = 10


def compute_log_complement(log_probability: Numeric) -> np.ndarray:
    """Return log(1 - p) from log p."""
    return np.where(log_probability < -1, np.log1p(-np.exp(log_probability)), np.log(-np.expm1(log_probability)))


def compute_log_hazard_cdf(log_hazard: np.ndarray) -> np.ndarray:
    """Return log(1 - exp(-H)) from log H, also where the cumulative hazard H underflows."""
    return np.where(log_hazard < -40, log_hazard, compute_log_complement(-np.exp(log_hazard)))


def replace_masked(
    values: np.ndarray, mask: np.ndarray, function: Callable[..., np.ndarray], *arguments: Numeric
) -> np.ndarray:
    """Return `values` with `function(*arguments)` where `mask` holds. `function` sees only those elements."""
    if not np.any(mask):
        return values
    mask, values, *arrays = np.broadcast_arrays(mask, values, *arguments)
    values = values.copy()
    values[mask] = function(*(array[mask] for array in arrays))
    return values


def compute_log_gamma_tail(a: Numeric, x: Numeric, is_upper: bool) -> np.ndarray:
    """Return the log of the regularized incomplete gamma function: Q(a, x) if `is_upper`, else P(a, x)."""

    def evaluate_fraction(a: np.ndarray, x: np.ndarray) -> np.ndarray:  # DLMF 8.9.1 and 8.9.2.
        remainder = np.zeros(len(a))
        for k in range(_FRACTION_DEPTH, 0, -1):
            if is_upper:
                remainder = k * (a - k) / (x + 2 * k + 1 - a + remainder)
            else:
                remainder = -(a + k - 1) * x / (a + 2 * k - 1 + k * x / (a + 2 * k + remainder))
        return a * np.log(x) - x - special.gammaln(a) - np.log((x + 1 - a if is_upper else a) + remainder)

    tail = (special.gammaincc if is_upper else special.gammainc)(a, x)
    return replace_masked(np.log(tail), (tail < UNDERFLOW_PROBABILITY) & (x < np.inf), evaluate_fraction, a, x)


def compute_log_beta_tail(a: Numeric, b: Numeric, log_x: np.ndarray, log_complement: np.ndarray) -> np.ndarray:
    """Return the log of the regularized incomplete beta function I_x(a, b), from log x and log(1 - x)."""

    def evaluate_fraction(a: np.ndarray, b: np.ndarray, log_x: np.ndarray, log_complement: np.ndarray) -> np.ndarray:
        x, remainder = np.exp(log_x), np.zeros(len(a))
        for m in range(_FRACTION_DEPTH, -1, -1):  # DLMF 8.17.22.
            even_term = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
            remainder = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1)) / (1 + even_term / (1 + remainder))
        return a * log_x + b * log_complement - special.betaln(a, b) - np.log(a * (1 + remainder))

    tail = special.betainc(a, b, np.exp(log_x))
    tail = replace_masked(tail, log_complement < -9, special.betaincc, b, a, np.exp(log_complement))
    return replace_masked(np.log(tail), tail < UNDERFLOW_PROBABILITY, evaluate_fraction, a, b, log_x, log_complement)


def compute_log_mills_ratio(z: np.ndarray) -> np.ndarray:
    """Return log(Phi(-z) exp(z^2 / 2)): the log of the Mills ratio, up to a constant."""
    return np.where(z > 0, np.log(special.erfcx(z / np.sqrt(2)) / 2), special.log_ndtr(-z) + z * z / 2)


def combine_normal_tails(a: np.ndarray, b: np.ndarray, is_sum: bool) -> np.ndarray:
    """Return log(Phi(-a) +- exp((b^2 - a^2) / 2) Phi(-b)). The difference requires a < b."""
    if is_sum:
        second = np.where(b > 0, compute_log_mills_ratio(b) - a * a / 2, special.log_ndtr(-b) + (b - a) * (b + a) / 2)
        return np.logaddexp(special.log_ndtr(-a), second)
    return special.log_ndtr(-a) + compute_log_complement(compute_log_mills_ratio(b) - compute_log_mills_ratio(a))


def integrate_log_tail(
    compute_log_density: Callable[[np.ndarray], np.ndarray], z: np.ndarray, is_upper: bool
) -> np.ndarray:
    """Integrate a density beyond `z` (element,) by Gauss-Laguerre quadrature, scaled by its decay rate at `z`.

    This is accurate in a far tail, where the log density is nearly linear over one decay length.
    """
    nodes, weights = special.roots_laguerre(24)
    step, log_density = (1e-6 if is_upper else -1e-6) * np.abs(z), compute_log_density(z)
    decay_length = step / (log_density - compute_log_density(z + step))
    log_terms = np.fmax(compute_log_density(z + nodes[:, None] * decay_length) - log_density, -np.inf)
    return log_density + np.log(np.abs(decay_length) * (weights @ np.exp(log_terms + nodes[:, None])))
