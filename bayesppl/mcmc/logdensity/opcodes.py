"""The opcodes of the tape, and their scalar forward and reverse passes as Numba kernels."""

import math

import numpy as np
from numpy.typing import NDArray

from bayesppl.mcmc.logdensity import special_functions
from bayesppl.mcmc.logdensity.program import FloatArray
from bayesppl.mcmc.logdensity.special_functions import (
    compute_erfcx,
    compute_incomplete_beta,
    compute_incomplete_gamma,
    compute_log_beta_density,
    compute_scaled_bessel,
)

ADD, SUB, MUL, DIV, SELECT, EXP, LOG, LT, LE, EQ, POW, SQRT, ABS, LOG1P, EXPM1, SIGMOID, SOFTPLUS, LGAMMA, TRUNC = (
    range(19)
)
# ((y - a) / b)^2, where the third operand y is constant. It is fused because it dominates Normal likelihoods.
SQUARED_Z_SCORE = 19
SIN, COS, TANH, ERF, ERFC, ERFCX, SCALED_BESSEL, GAMMAINC, GAMMAINCC = range(20, 29)
# An operation has derivatives in two operands only, so I_x(a, b) is the sum of BETAINC(a, b, x), which has its value
# and its derivatives in a and b, and BETAINC_SLOPE(x, a, b), which has the value 0 and its derivative in x.
BETAINC, BETAINC_SLOPE = 29, 30
ARCTAN2 = 31
# log(1 + b * a^2), which dominates Student's t likelihoods.
LOG1P_SCALED_SQUARE = 63


def _compute_digamma(x: float) -> float:
    """Use the recurrence relation up to x >= 6, and then the asymptotic series."""
    if not x > 0:
        return math.nan
    shift = 0.0
    while x < 6:
        shift, x = shift - 1 / x, x + 1
    f = 1 / (x * x)
    return shift + math.log(x) - 0.5 / x - f * (1 / 12 - f * (1 / 120 - f * (1 / 252 - f / 240)))


def _apply_special_function(opcode: int, a: float, b: float, c: float) -> tuple[float, float, float]:
    """Return the value of an opcode from SIN on, and its derivatives with respect to `a` and `b`."""
    if opcode == LOG1P_SCALED_SQUARE:
        slope = a / (1 + b * a * a)
        return np.log1p(b * a * a), 2 * b * slope, a * slope
    if opcode == SIN:
        return np.sin(a), np.cos(a), 0.0
    if opcode == COS:
        return np.cos(a), -np.sin(a), 0.0
    if opcode == TANH:
        return np.tanh(a), 1 / np.cosh(a) ** 2, 0.0
    if opcode == ARCTAN2:
        return np.arctan2(a, b), b / (a * a + b * b), -a / (a * a + b * b)
    if opcode == ERF:
        return math.erf(a), 2 / math.sqrt(math.pi) * np.exp(-a * a), 0.0
    if opcode == ERFC:
        return math.erfc(a), -2 / math.sqrt(math.pi) * np.exp(-a * a), 0.0
    if opcode == ERFCX:
        value, derivative = compute_erfcx(a)
        return value, derivative, 0.0
    if opcode == SCALED_BESSEL:  # The order `a` is constant.
        value = compute_scaled_bessel(a, b)
        return value, 0.0, compute_scaled_bessel(a + 1, b) + (a / b - 1) * value
    if opcode == BETAINC:
        return compute_incomplete_beta(a, b, c)
    if opcode == BETAINC_SLOPE:
        return 0.0, np.exp(compute_log_beta_density(b, c, a)) if 0 < a < 1 else 0.0, 0.0
    return compute_incomplete_gamma(a, b, opcode == GAMMAINCC)


def run_scalar_forward(
    opcodes: NDArray[np.uint8], operands: NDArray[np.uint32], slots: FloatArray, partials: FloatArray
) -> None:
    """Store each operation's result in `slots`, and its derivatives with respect to its operands `a` and `b`."""
    for operation in range(np.uint64(len(opcodes))):
        opcode, a, b = opcodes[operation], slots[operands[operation, 0]], slots[operands[operation, 1]]
        partial_a, partial_b = 0.0, 0.0
        if opcode == SQUARED_Z_SCORE:
            reciprocal = 1 / b
            z_score = (slots[operands[operation, 2]] - a) * reciprocal
            value, partial_a = z_score * z_score, -2 * z_score * reciprocal
            partial_b = partial_a * z_score
        elif opcode == ADD:
            value, partial_a, partial_b = a + b, 1.0, 1.0
        elif opcode == SUB:
            value, partial_a, partial_b = a - b, 1.0, -1.0
        elif opcode == MUL:
            value, partial_a, partial_b = a * b, b, a
        elif opcode == DIV:
            partial_a = 1 / b
            value = a / b
            partial_b = -value * partial_a
        elif opcode == SELECT:
            value, partial_a, partial_b = (a, 1.0, 0.0) if slots[operands[operation, 2]] != 0 else (b, 0.0, 1.0)
        elif opcode == EXP:
            value = partial_a = np.exp(a)
        elif opcode == LOG:
            value, partial_a = np.log(a), 1 / a
        elif opcode == LT:
            value = 1.0 if a < b else 0.0
        elif opcode == LE:
            value = 1.0 if a <= b else 0.0
        elif opcode == EQ:
            value = 1.0 if a == b else 0.0
        elif opcode == POW:
            value, partial_a = a**b, b * a ** (b - 1)
            partial_b = value * np.log(a) if a > 0 else 0.0
        elif opcode == SQRT:
            value = np.sqrt(a)
            partial_a = 0.5 / value
        elif opcode == ABS:
            value, partial_a = abs(a), 1.0 if a > 0 else -1.0
        elif opcode == LOG1P:
            value, partial_a = np.log1p(a), 1 / (1 + a)
        elif opcode == EXPM1:
            value = np.expm1(a)
            partial_a = value + 1
        elif opcode == SIGMOID:
            value = 1 / (1 + np.exp(-a))
            partial_a = value * (1 - value)
        elif opcode == SOFTPLUS:
            exponential = np.exp(-abs(a))
            value = max(a, 0.0) + np.log1p(exponential)
            partial_a = (1.0 if a > 0 else exponential) / (1 + exponential)
        elif opcode == LGAMMA:
            value, partial_a = math.lgamma(a), _compute_digamma(a)
        elif opcode == TRUNC:
            value = np.trunc(a)
        else:
            value, partial_a, partial_b = _apply_special_function(opcode, a, b, slots[operands[operation, 2]])
        result = operands[operation, 3]
        slots[result], partials[0, result], partials[1, result] = value, partial_a, partial_b


def run_scalar_reverse(operands: NDArray[np.uint32], adjoints: FloatArray, partials: FloatArray) -> None:
    """Propagate `adjoints` to the operands. Zero factors are skipped, so an unselected branch cannot contribute NaN."""
    for reverse_index in range(len(operands)):
        operation = np.uint64(len(operands) - 1 - reverse_index)
        a, b, result = operands[operation, 0], operands[operation, 1], operands[operation, 3]
        adjoint, partial_a, partial_b = adjoints[result], partials[0, result], partials[1, result]
        if adjoint != 0:
            if partial_a != 0:
                adjoints[a] += adjoint * partial_a
            if partial_b != 0:
                adjoints[b] += adjoint * partial_b


HELPERS = (
    *special_functions.HELPERS,
    _compute_digamma,
    _apply_special_function,
    run_scalar_forward,
    run_scalar_reverse,
)
