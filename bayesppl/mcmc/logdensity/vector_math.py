"""Branch-free `exp` and `log` that LLVM inlines and vectorizes, and reductions that it may reassociate.

The relative errors are a few units in the last place. A call of libm would keep a loop scalar.
"""

import numpy as np
from numba.extending import register_jitable

from bayesppl.mcmc.logdensity.program import FloatArray

# The kernels allocate nothing, so they run without Numba's reference counting, which would cost more than the
# arithmetic of a small model. Kernels that call them must use the same options.
KERNEL_OPTIONS = {"error_model": "numpy", "_nrt": False}
register_inlined = register_jitable(**KERNEL_OPTIONS, fastmath={"contract"}, forceinline=True)
register_vectorized = register_jitable(**KERNEL_OPTIONS, fastmath={"contract"})
register_reduction = register_jitable(**KERNEL_OPTIONS, fastmath={"contract", "reassoc"})

# log(2) in two parts, of which the first has an exact product with any exponent.
LOG_2_HIGH, LOG_2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
MIN_NORMAL = 2.2250738585072014e-308


@register_inlined
def _compute_power_of_two(exponent: float) -> float:
    """Shift the biased integer `exponent`, which the addition leaves in the lowest bits, into the exponent field."""
    return np.int64(np.float64(exponent + (2.0**52 + 1023)).view(np.int64) << 52).view(np.float64)


@register_inlined
def compute_exp(x: float) -> float:
    """Reduce `x` to |r| <= log(2) / 2, and sum the Taylor series to degree 13."""
    x = 710.0 if x > 710.0 else x
    x = -746.0 if x < -746.0 else x
    exponent = np.floor(x * 1.4426950408889634 + 0.5)
    r = x - exponent * LOG_2_HIGH - exponent * LOG_2_LOW
    square = r * r
    fourth = square * square
    low = (1 / 2 + r * (1 / 6)) + square * (1 / 24 + r * (1 / 120))
    middle = (1 / 720 + r * (1 / 5040)) + square * (1 / 40320 + r * (1 / 362880))
    high = (1 / 3628800 + r * (1 / 39916800)) + square * (1 / 479001600 + r * (1 / 6227020800))
    series = 1 + (r + square * (low + fourth * (middle + fourth * high)))
    half = np.floor(0.5 * exponent)  # Two factors cover subnormal results and overflow.
    return series * _compute_power_of_two(half) * _compute_power_of_two(exponent - half)


@register_inlined
def _compute_atanh_series(s: float) -> float:
    """Return log((1 + s) / (1 - s)) for |s| <= 0.172."""
    square = s * s
    fourth = square * square
    eighth = fourth * fourth
    low = (2 / 3 + square * (2 / 5)) + fourth * (2 / 7 + square * (2 / 9))
    high = (2 / 11 + square * (2 / 13)) + fourth * (2 / 15 + square * (2 / 17))
    return 2 * s + s * square * (low + eighth * (high + eighth * (2 / 19)))


@register_inlined
def compute_log(x: float) -> float:
    """Split `x` into a power of two and a mantissa between sqrt(1/2) and sqrt(2)."""
    is_subnormal = x < MIN_NORMAL
    bits = np.float64(x * (2.0**54 if is_subnormal else 1.0)).view(np.int64)
    shift = (bits - SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (shift << 52)).view(np.float64)
    exponent = np.float64(np.int32(shift)) - (54.0 if is_subnormal else 0.0)
    value = exponent * LOG_2_HIGH + (_compute_atanh_series((mantissa - 1) / (mantissa + 1)) + exponent * LOG_2_LOW)
    value = value if x < np.inf else x
    value = np.nan if x < 0 else value
    return -np.inf if x == 0 else value


@register_inlined
def compute_log1p(x: float) -> tuple[float, float]:
    """Return log(1 + x), corrected for the rounding of the sum, and its derivative."""
    total = 1 + x
    reciprocal = 1 / total
    correction = (x - (total - 1)) * reciprocal
    return compute_log(total) + (correction if abs(correction) < 1 else 0.0), reciprocal


@register_inlined
def compute_unit_log1p(x: float) -> tuple[float, float]:
    """Return log(1 + x) and its derivative for 0 <= x <= 1, with one division and no bit manipulation."""
    is_large = x > 0.41421356237309503
    denominator, total = x + (3.0 if is_large else 2.0), 1 + x
    reciprocal = 1 / (denominator * total)
    ratio = (x - (1.0 if is_large else 0.0)) * (total * reciprocal)
    return _compute_atanh_series(ratio) + (0.6931471805599453 if is_large else 0.0), denominator * reciprocal


@register_reduction
def compute_dot_product(left: FloatArray, right: FloatArray) -> float:
    """Return the dot product of `left` with the start of `right`."""
    total = 0.0
    for k in range(len(left)):
        total += left[k] * right[k]
    return total


@register_reduction
def compute_sum(values: FloatArray) -> float:
    total = 0.0
    for k in range(len(values)):
        total += values[k]
    return total


@register_vectorized
def add_multiple(target: FloatArray, factor: float, source: FloatArray) -> None:
    """Add `factor` times the start of `source` to `target`."""
    for k in range(len(target)):
        target[k] += factor * source[k]


def copy_vector(target: FloatArray, source: FloatArray) -> None:
    """Copy `source` to the start of `target`."""
    for k in range(len(source)):
        target[k] = source[k]


# The other functions are registered with their own options.
HELPERS = (copy_vector,)
