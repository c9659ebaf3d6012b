"""The interpreter of array instructions: one dispatch for each run of contiguous slots, forward and in reverse.

An instruction is a row (kind, count, result, a, b, c, flags), and writes `count` slots from `result`. If its kind is
one of `ARRAY_OPCODES`, then a, b and c are the first slots of the operands, and `flags` says which of a and b need an
adjoint. The other kinds are listed below, where w is `program.coefficients[a:]` and i is `program.indices[b:]`.
"""

import numpy as np

from bayesppl.mcmc.logdensity.opcodes import (
    DIV,
    EQ,
    EXP,
    LE,
    LOG,
    LOG1P,
    LOG1P_SCALED_SQUARE,
    LT,
    MUL,
    SELECT,
    SIGMOID,
    SOFTPLUS,
    SQRT,
    SQUARED_Z_SCORE,
    run_scalar_forward,
    run_scalar_reverse,
)
from bayesppl.mcmc.logdensity.program import FloatArray, LogDensityProgram
from bayesppl.mcmc.logdensity.vector_math import (
    add_multiple,
    compute_dot_product,
    compute_exp,
    compute_log,
    compute_log1p,
    compute_sum,
    compute_unit_log1p,
    copy_vector,
    register_reduction,
    register_vectorized,
)

COMPARISON_OPCODES = (LT, LE, EQ)
TRANSCENDENTAL_OPCODES = (EXP, LOG, LOG1P, SIGMOID, SOFTPLUS, LOG1P_SCALED_SQUARE)
ARRAY_OPCODES = (MUL, DIV, SELECT, SQRT, SQUARED_Z_SCORE, *COMPARISON_OPCODES, *TRANSCENDENTAL_OPCODES)
DIFFERENTIATE_A, DIFFERENTIATE_B = 1, 2

SCALAR_RUN = 64  # The `count` scalar operations from number a.
BROADCAST = 65  # result[k] = slots[b]
FILL = 66  # result[k] = w[k]
ADD_DENSE = 67  # result[k] += w[j * count + k] * slots[i[j]], for j < c
ADD_CONTIGUOUS = 68  # result[k] += w[k] * slots[b + k]
ADD_GATHERED = 69  # result[k] += w[k] * slots[i[k]]
ADD_SPARSE = 70  # result[i[count + k]] += w[k] * slots[i[k]]
ADD_DOT = 71  # result[0] += w[k] * slots[b + k]
# The elementwise MUL whose operands are equal. It reads only a.
SQUARE = 62


@register_vectorized
def _apply_elementwise(
    opcode: int,
    a: FloatArray,
    b: FloatArray,
    c: FloatArray,
    result: FloatArray,
    partial_a: FloatArray,
    partial_b: FloatArray,
) -> None:
    """Fill `result` and its partial derivatives, with the same meaning of `opcode` as in `run_scalar_forward`."""
    count = len(result)
    if opcode == MUL:
        for k in range(count):
            first, second = a[k], b[k]
            result[k], partial_a[k], partial_b[k] = first * second, second, first
    elif opcode == SQUARE:
        for k in range(count):
            x = a[k]
            result[k], partial_a[k] = x * x, 2 * x
    elif opcode == DIV:
        for k in range(count):
            value, reciprocal = a[k] / b[k], 1 / b[k]
            result[k], partial_a[k], partial_b[k] = value, reciprocal, -value * reciprocal
    elif opcode == SQUARED_Z_SCORE:
        for k in range(count):
            reciprocal = 1 / b[k]
            z_score = (c[k] - a[k]) * reciprocal
            slope = -2 * z_score * reciprocal
            result[k], partial_a[k], partial_b[k] = z_score * z_score, slope, slope * z_score
    elif opcode == LOG1P_SCALED_SQUARE:
        for k in range(count):
            residual, scale = a[k], b[k]
            value, slope = compute_log1p(scale * residual * residual)
            result[k], partial_a[k], partial_b[k] = value, 2 * scale * residual * slope, residual * residual * slope
    elif opcode == SELECT:
        for k in range(count):
            first, second, indicator = a[k], b[k], 1.0 if c[k] != 0 else 0.0
            result[k], partial_a[k], partial_b[k] = first if indicator else second, indicator, 1 - indicator
    elif opcode == EXP:
        for k in range(count):
            result[k] = partial_a[k] = compute_exp(a[k])
    elif opcode == LOG:
        for k in range(count):
            result[k], partial_a[k] = compute_log(a[k]), 1 / a[k]
    elif opcode == LOG1P:
        for k in range(count):
            result[k], partial_a[k] = compute_log1p(a[k])
    elif opcode == SQRT:
        for k in range(count):
            value = np.sqrt(a[k])
            result[k], partial_a[k] = value, 0.5 / value
    elif opcode == SIGMOID:
        for k in range(count):
            value = 1 / (1 + compute_exp(-a[k]))
            result[k], partial_a[k] = value, value * (1 - value)
    elif opcode == SOFTPLUS:
        # Two loops have shorter dependency chains than one.
        for k in range(count):
            result[k] = compute_exp(-abs(a[k]))
        for k in range(count):
            x, exponential = a[k], result[k]
            remainder, reciprocal = compute_unit_log1p(exponential)
            result[k], partial_a[k] = (x if x > 0 else 0.0) + remainder, (1.0 if x > 0 else exponential) * reciprocal
    else:
        if_less, if_equal = 0.0 if opcode == EQ else 1.0, 0.0 if opcode == LT else 1.0
        for k in range(count):
            result[k] = (if_less if a[k] < b[k] else 0.0) + (if_equal if a[k] == b[k] else 0.0)


@register_vectorized
def _add_dense_product(result: FloatArray, matrix: FloatArray, columns: np.ndarray, slots: FloatArray) -> None:
    """Add the product of a column-major `matrix` with `slots[columns]`, four columns in each pass over `result`."""
    count, column = len(result), 0
    while column < len(columns):
        first, x0 = matrix[column * count :], slots[columns[column]]
        if column + 4 <= len(columns):
            x1, x2, x3 = slots[columns[column + 1]], slots[columns[column + 2]], slots[columns[column + 3]]
            if np.isfinite(x0 + x1 + x2 + x3):
                second, third, fourth = first[count:], first[2 * count :], first[3 * count :]
                for k in range(count):
                    result[k] = result[k] + x0 * first[k] + x1 * second[k] + x2 * third[k] + x3 * fourth[k]
                column += 4
                continue
        for k in range(count):  # A row without this column must not become NaN if x0 is infinite.
            result[k] += x0 * first[k] if first[k] != 0 else 0.0
        column += 1


@register_reduction
def _add_transposed_product(adjoint: FloatArray, matrix: FloatArray, columns: np.ndarray, adjoints: FloatArray) -> None:
    """The reverse of `_add_dense_product`. It starts at the last columns, which are still in the cache."""
    count, column = len(adjoint), len(columns)
    while column % 4:
        column -= 1
        adjoints[columns[column]] += compute_dot_product(adjoint, matrix[column * count :])
    while column:
        column -= 4
        first = matrix[column * count :]
        second, third, fourth = first[count:], first[2 * count :], first[3 * count :]
        x0 = x1 = x2 = x3 = 0.0
        for k in range(count):
            x0, x1 = x0 + adjoint[k] * first[k], x1 + adjoint[k] * second[k]
            x2, x3 = x2 + adjoint[k] * third[k], x3 + adjoint[k] * fourth[k]
        for offset, total in enumerate((x0, x1, x2, x3)):
            adjoints[columns[column + offset]] += total


def _add_products(target: FloatArray, left: FloatArray, right: FloatArray) -> None:
    """Add `left * right` where neither is zero, so that an unselected branch cannot contribute NaN."""
    for k in range(len(target)):
        target[k] += left[k] * right[k] if (left[k] != 0) & (right[k] != 0) else 0.0


def _scatter_products(target: FloatArray, indices: np.ndarray, left: FloatArray, right: FloatArray) -> None:
    """Add to `target[indices]` from four parts in turn, since the additions to one sorted index would be serial."""
    quarter = np.uint64(len(right) // 4)
    for first in range(quarter):
        second, third, fourth = first + quarter, first + quarter + quarter, first + quarter + quarter + quarter
        target[indices[first]] += left[first] * right[first]
        target[indices[second]] += left[second] * right[second]
        target[indices[third]] += left[third] * right[third]
        target[indices[fourth]] += left[fourth] * right[fourth]
    for k in range(len(right) // 4 * 4, len(right)):
        target[indices[k]] += left[k] * right[k]


def run_forward_pass(program: LogDensityProgram, slots: FloatArray, partials: FloatArray) -> None:
    """Fill `slots`, and `partials`, shape (2, slot), with the derivatives of each slot in its operands a and b."""
    table = program.instructions
    for row in range(len(table)):
        kind, count, start, a, b = table[row, 0], table[row, 1], table[row, 2], table[row, 3], table[row, 4]
        if kind == SCALAR_RUN:
            run_scalar_forward(program.opcodes[a : a + count], program.operands[a : a + count], slots, partials)
            continue
        result, c = slots[start : start + count], table[row, 5]
        if kind < SCALAR_RUN:
            _apply_elementwise(kind, slots[a:], slots[b:], slots[c:], result, partials[0][start:], partials[1][start:])
            continue
        weights, indices, source = program.coefficients[a:], program.indices[b:], slots[b:]
        if kind == BROADCAST:
            result[:] = source[0]
        elif kind == FILL:
            copy_vector(result, weights[:count])
        elif kind == ADD_DENSE:
            _add_dense_product(result, weights, indices[:c], slots)
        elif kind == ADD_CONTIGUOUS:
            for k in range(count):
                result[k] += weights[k] * source[k]
        elif kind == ADD_GATHERED:
            for k in range(count):
                result[k] += weights[k] * slots[indices[k]]
        elif kind == ADD_SPARSE:
            targets, result = indices[count:], slots[start:]
            for k in range(count):
                result[targets[k]] += weights[k] * slots[indices[k]]
        else:
            result[0] += compute_dot_product(weights[:count], source)


def run_reverse_pass(program: LogDensityProgram, adjoints: FloatArray, partials: FloatArray) -> None:
    """Propagate `adjoints`, shape (slot,), to the inputs."""
    table = program.instructions
    for row in range(len(table) - 1, -1, -1):
        kind, count, start, a, b = table[row, 0], table[row, 1], table[row, 2], table[row, 3], table[row, 4]
        if kind == SCALAR_RUN:
            run_scalar_reverse(program.operands[a : a + count], adjoints, partials)
            continue
        adjoint = adjoints[start : start + count]
        if kind < SCALAR_RUN:
            if table[row, 6] & DIFFERENTIATE_A:
                _add_products(adjoints[a : a + count], adjoint, partials[0][start:])
            if table[row, 6] & DIFFERENTIATE_B:
                _add_products(adjoints[b : b + count], adjoint, partials[1][start:])
            continue
        weights, indices, source = program.coefficients[a:], program.indices[b:], adjoints[b : b + count]
        if kind == BROADCAST:
            source[0] += compute_sum(adjoint)
        elif kind == ADD_DENSE:
            _add_transposed_product(adjoint, weights, indices[: table[row, 5]], adjoints)
        elif kind == ADD_CONTIGUOUS:
            for k in range(count):
                source[k] += weights[k] * adjoint[k]
        elif kind == ADD_GATHERED:
            _scatter_products(adjoints, indices, weights, adjoint)
        elif kind == ADD_SPARSE:
            targets, adjoint = indices[count:], adjoints[start:]
            for k in range(count):
                adjoints[indices[k]] += weights[k] * adjoint[targets[k]]
        elif kind == ADD_DOT:
            add_multiple(source, adjoint[0], weights)


HELPERS = (_add_products, _scatter_products, run_forward_pass, run_reverse_pass)
