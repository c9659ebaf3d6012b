"""Scalar special functions for the tape's Numba kernels, which cannot call SciPy from the on-disk cache."""

import math

import numpy as np

_MAX_TERMS = 100_000
_TOLERANCE = 1e-15
_TINY = 1e-300
# The step of central differences in a shape parameter, relative to the scale on which the function varies.
_RELATIVE_STEP = 1e-4


def compute_erfcx(x: float) -> tuple[float, float]:
    """Return exp(x^2) erfc(x) and its derivative. An asymptotic series applies where erfc underflows."""
    if x < 25:
        value = np.exp(x * x) * math.erfc(x)
        return value, 2 * x * value - 2 / math.sqrt(math.pi)
    ratio, remainder = -0.5 / (x * x), 0.0
    for k in range(7, 0, -1):
        remainder = (2 * k - 1) * ratio * (1 + remainder)
    return (1 + remainder) / (x * math.sqrt(math.pi)), 2 * remainder / math.sqrt(math.pi)


def compute_scaled_bessel(order: float, x: float) -> float:
    """Return exp(-x) I_order(x) for a small non-negative `order` and x >= 0, by the power or asymptotic series."""
    term = total = 1.0
    if x > 25 + order * order:
        for k in range(1, 20):
            term *= ((2 * k - 1) ** 2 - 4 * order * order) / (8 * k * x)
            total += term
        return total / np.sqrt(2 * math.pi * x)
    for k in range(1, _MAX_TERMS):
        term *= x * x / (4 * k * (k + order))
        total += term
        if not term > _TOLERANCE * total:
            break
    return total * (x / 2) ** order * np.exp(-x - math.lgamma(order + 1))


def _step_lentz(numerator: float, denominator: float, c: float, d: float) -> tuple[float, float]:
    """Advance the modified Lentz recurrence. The product of the results is the ratio of successive convergents."""
    c, d = denominator + numerator / c, denominator + numerator * d
    return c if c != 0 else _TINY, 1 / (d if d != 0 else _TINY)


def _compute_log_gamma_tail(a: float, x: float, is_upper: bool) -> float:
    """Return log Q(a, x) by a continued fraction (DLMF 8.9.2), or log P(a, x) by a series (DLMF 8.7.1)."""
    log_prefactor = a * np.log(x) - x - math.lgamma(a)
    if is_upper:
        total = c = x + 1 - a
        d = 0.0
        for k in range(1, _MAX_TERMS):
            c, d = _step_lentz(k * (a - k), x + 2 * k + 1 - a, c, d)
            total *= c * d
            if not abs(c * d - 1) > _TOLERANCE:
                break
        return log_prefactor - np.log(total)
    term = total = 1 / a
    for k in range(1, _MAX_TERMS):
        term *= x / (a + k)
        total += term
        if not term > _TOLERANCE * total:
            break
    return log_prefactor + np.log(total)


def compute_incomplete_gamma(a: float, x: float, is_upper: bool) -> tuple[float, float, float]:
    """Return the regularized Q(a, x) if `is_upper`, else P(a, x), with its derivatives in `a` and `x`."""
    if not (a > 0 and x >= 0):
        return math.nan, 0.0, 0.0
    if x == 0 or x == math.inf:
        return 1.0 if is_upper == (x == 0) else 0.0, 0.0, 0.0
    is_above, step = x > a + 1, _RELATIVE_STEP * min(a, np.sqrt(a))
    tail = np.exp(_compute_log_gamma_tail(a, x, is_above))
    difference = _compute_log_gamma_tail(a + step, x, is_above) - _compute_log_gamma_tail(a - step, x, is_above)
    partial_a = tail * difference / (2 * step)
    partial_x = (-1.0 if is_upper else 1.0) * np.exp((a - 1) * np.log(x) - x - math.lgamma(a))
    return (tail, partial_a, partial_x) if is_above == is_upper else (1 - tail, -partial_a, partial_x)


def compute_log_beta_density(a: float, b: float, x: float) -> float:
    """Return the log density of Beta(a, b) at 0 < x < 1."""
    return (a - 1) * np.log(x) + (b - 1) * np.log1p(-x) + math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b)


def _compute_log_beta_tail(a: float, b: float, x: float) -> float:
    """Return log I_x(a, b) by a continued fraction (DLMF 8.17.22), for x below about the mean."""
    total, c, d = 1.0, 1.0, 0.0
    for m in range(_MAX_TERMS):
        c, d = _step_lentz(-(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1)), 1.0, c, d)
        ratio = c * d
        c, d = _step_lentz((m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2)), 1.0, c, d)
        total *= ratio * c * d
        if not abs(ratio - 1) + abs(c * d - 1) > 2 * _TOLERANCE:
            break
    return compute_log_beta_density(a, b, x) + np.log(x * (1 - x) / (a * total))


def compute_incomplete_beta(a: float, b: float, x: float) -> tuple[float, float, float]:
    """Return the regularized I_x(a, b), with its derivatives in `a` and `b`."""
    if not (a > 0 and b > 0 and 0 < x < 1):
        return x if x == 0 or x == 1 else math.nan, 0.0, 0.0
    is_reflected = x > (a + 1) / (a + b + 2)
    if is_reflected:
        a, b, x = b, a, 1 - x
    tail = np.exp(_compute_log_beta_tail(a, b, x))
    step_a, step_b = _RELATIVE_STEP * min(a, np.sqrt(a)), _RELATIVE_STEP * min(b, np.sqrt(b))
    slope_a = (_compute_log_beta_tail(a + step_a, b, x) - _compute_log_beta_tail(a - step_a, b, x)) / (2 * step_a)
    slope_b = (_compute_log_beta_tail(a, b + step_b, x) - _compute_log_beta_tail(a, b - step_b, x)) / (2 * step_b)
    return (1 - tail, -tail * slope_b, -tail * slope_a) if is_reflected else (tail, tail * slope_a, tail * slope_b)


HELPERS = (
    compute_erfcx,
    compute_scaled_bessel,
    _step_lentz,
    _compute_log_gamma_tail,
    compute_incomplete_gamma,
    compute_log_beta_density,
    _compute_log_beta_tail,
    compute_incomplete_beta,
)
