"""Quantiles by root finding, for families without a closed form and for tail probabilities that underflow."""

from collections.abc import Callable

import numpy as np

from bayesppl.exact.hybrid.distributions.base import BatchDistribution, Numeric

_MAX_ITERATIONS = 200
_SIGN_BIT = np.int64(-(2**63))


def search_integer_quantile(distribution: BatchDistribution, level: Numeric) -> np.ndarray:
    """Return the quantiles of counts by exponential search upward from the lower support bound, and bisection."""
    level = level * (1 - 1e-13)
    below = distribution.get_support()[0] - 1 + np.zeros_like(level)
    exponent = 0
    while exponent < 60 and ((distribution.compute_cdf(below + 2.0**exponent) < level) & distribution.is_valid).any():
        exponent += 1
    for step in 2.0 ** np.arange(exponent - 1, -1, -1):
        below = below + step * (distribution.compute_cdf(below + step) < level)
    return below + 1


def _bisect_floats(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the median of the floats between `low` and `high`, so that 64 bisections exhaust any interval."""

    def reflect_negatives(bits: np.ndarray) -> np.ndarray:
        return np.where(bits < 0, _SIGN_BIT - bits, bits)

    low_rank, high_rank = reflect_negatives(low.view(np.int64)), reflect_negatives(high.view(np.int64))
    return reflect_negatives((low_rank >> 1) + (high_rank >> 1) + (low_rank & high_rank & 1)).view(np.float64)


def solve_log_tail[T: BatchDistribution](
    distribution: T,
    compute_log_tail: Callable[[T, np.ndarray], np.ndarray],
    is_upper: bool,
    log_level: np.ndarray,
    start: np.ndarray,
) -> np.ndarray:
    """Solve `compute_log_tail(distribution, x) = log_level` by Newton's method, safeguarded by bisection.

    Args:
        distribution: Continuous distributions with parameter axes (element,).
        compute_log_tail: The log survival function or the log CDF.
        is_upper: Whether it is the survival function.
        log_level: The targets, with axes (element,).
        start: The initial values, with axes (element,).

    Returns:
        The roots, with axes (element,).
    """
    low, high = (np.full(len(start), bound, dtype=float) for bound in distribution.get_support())
    x = np.where((start > low) & (start < high), start, _bisect_floats(low, high))
    roots, pending = x.copy(), np.arange(len(x))
    for iteration in range(_MAX_ITERATIONS):
        log_tail = compute_log_tail(distribution, x)
        residual = (log_level - log_tail) if is_upper else (log_tail - log_level)
        low, high = np.where(residual > 0, low, x), np.where(residual > 0, x, high)
        newton, midpoint = (
            x - residual * np.exp(log_tail - distribution.compute_log_density(x)),
            _bisect_floats(low, high),
        )
        is_inside = (newton > low) & (newton < high)
        is_converged = (np.abs(residual) < 1e-8 * np.minimum(-log_level, 1)) | (midpoint == low) | (midpoint == high)
        roots[pending] = np.where(is_inside, newton, x)
        x = np.where(is_inside & (iteration < 8 or iteration % 2 == 1), newton, midpoint)
        if is_converged.all():
            break
        indices = np.flatnonzero(~is_converged)
        pending, x, low, high, log_level = (array[indices] for array in (pending, x, low, high, log_level))
        distribution = distribution.select_members(indices)
    return roots
