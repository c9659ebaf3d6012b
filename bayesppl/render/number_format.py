"""Number formatting. A probability is printed as 0 or 1 only if it is exactly that."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from bayesppl.analysis.probability_value import ProbabilityValue, compute_log, sum_values

Number = float | Fraction

DECIMALS = 4
MIN_FIXED_POINT = 1e-3
LOG_TOLERANCE = 1e-13
MAX_FRACTION_TERM = 10_000
MAX_ESTIMATE_DIGITS = 12


def format_probability(p: Number, complement: Number | None = None) -> str:
    """Return `0.6667`, `3.2e-07` or `1 - 3.2e-07`.

    Pass `complement` if 1 - `p` is known more precisely than from `p`.
    """
    complement = 1 - p if complement is None else complement
    if math.isnan(p):
        return "-"
    if p <= 0:
        return "0"
    if complement <= 0:
        return "1"
    if p < MIN_FIXED_POINT:
        return _format_scientific(compute_log(p), 1)
    if complement < 10**-DECIMALS:
        return f"1 - {_format_scientific(compute_log(complement), 1)}"
    return f"{float(p):.{DECIMALS}f}"


def format_probabilities(distribution: Iterable[Number]) -> list[str]:
    """Format one distribution. The complement of the largest entry is the sum of the others, to avoid cancellation."""
    values = list(distribution)
    mode_index = max(range(len(values)), key=values.__getitem__)
    complement = sum(values[:mode_index]) + sum(values[mode_index + 1 :])
    return [format_probability(p, complement if index == mode_index else None) for index, p in enumerate(values)]


def format_number(value: Number | None, digits: int = 4) -> str:
    """Format to `digits` significant digits, keeping all integer digits. None becomes `none`."""
    if value is None:
        return "none"
    value = float(value)
    if math.isnan(value):
        return "-"
    if 10 ** (digits - 1) <= abs(value) < 1e15:
        return f"{value:.0f}"
    return f"{value + 0.0:.{digits}g}"


def format_number_at_scale(value: float | None, scale: float | None) -> str:
    """Format `value` with enough digits to resolve `scale`: 1000.0213 for a scale of 0.0032."""
    if not value or not scale or not math.isfinite(value / scale):
        return format_number(value)
    return format_number(value, min(15, max(4, 3 + math.floor(math.log10(abs(value / scale))))))


def format_estimate(value: float | None, error: float) -> str:
    """Round `value` to the last decimal position whose unit is at least `error`: 0.67 for 0.6671 ± 0.002."""
    if value is None or not (math.isfinite(value) and 0 < error < math.inf):
        return format_number(value)
    decimals = math.floor(-math.log10(error))
    if not (rounded := round(value, decimals) + 0.0) and decimals <= 0:
        return f"≈{value:.1g}"
    digit_count = decimals + 1 + math.floor(math.log10(abs(rounded))) if rounded else 0
    if digit_count > MAX_ESTIMATE_DIGITS:
        return format_number(value, MAX_ESTIMATE_DIGITS)
    return f"{rounded:.{decimals}f}" if 0 <= decimals <= 8 or not rounded else f"{rounded:.{digit_count - 1}e}"


def format_signed(value: float) -> str:
    return f"{'+' if value > 0 else ''}{format_number(value, 3)}"


def format_moments(marginal: Any) -> str:
    if marginal.mean is None:
        return "no mean"
    if errors := getattr(marginal, "moment_errors", None):
        return " ± ".join(map(format_estimate, (marginal.mean, marginal.sd), errors, strict=True))
    return f"{format_number_at_scale(marginal.mean, marginal.sd)} ± {format_number(marginal.sd)}"


def format_from_log(logarithm: float) -> str:
    """Format exp(`logarithm`), also outside the float range."""
    if -(10**-DECIMALS) < logarithm < -LOG_TOLERANCE:
        return format_probability(math.exp(logarithm), -math.expm1(logarithm))
    if abs(logarithm) < 9 or not math.isfinite(logarithm):
        return format_number(math.exp(logarithm))
    return _format_scientific(logarithm, 3)


def format_column(column: Iterable[ProbabilityValue]) -> list[str]:
    """Format as fractions if all of them are short, otherwise as decimals."""
    values = list(column)
    if are_short_fractions(values):
        return ["-" if value.exact is None else str(value.exact) for value in values]
    return [format_from_log(value.log) for value in values]


def format_decimal_distribution(distribution: Iterable[ProbabilityValue]) -> list[str]:
    """Like `format_probabilities`, for values that may lie below the float range."""
    values = list(distribution)
    texts = [
        _format_scientific(value.log, 1)
        if -math.inf < value.log < math.log(MIN_FIXED_POINT)
        else format_probability(float(value))
        for value in values
    ]
    for index, value in enumerate(values):
        if float(value) > 1 - 10**-DECIMALS:
            complement = sum_values([*values[:index], *values[index + 1 :]])
            texts[index] = (
                "≈ 1"
                if math.isnan(complement.log)
                else "1"
                if complement.is_zero
                else f"1 - {_format_scientific(complement.log, 1)}"
            )
    return texts


def are_short_fractions(values: Iterable[ProbabilityValue]) -> bool:
    """Return whether all values are fractions with terms of at most MAX_FRACTION_TERM."""
    fractions = [value.exact for value in values if not math.isnan(value.log)]
    return all(
        fraction is not None and max(fraction.numerator, fraction.denominator) <= MAX_FRACTION_TERM
        for fraction in fractions
    )


def _format_scientific(logarithm: float, decimals: int) -> str:
    exponent, remainder = divmod(logarithm / math.log(10), 1)
    mantissa = round(10**remainder, decimals)
    if mantissa >= 10:
        mantissa, exponent = mantissa / 10, exponent + 1
    return f"{mantissa:.{decimals}f}e{int(exponent):+03d}"
