"""Numba kernels that evaluate a range of plan steps in linear space, rescaling results to avoid underflow.

They use the array encoding of `kernels`. The caller multiplies the matrices of a dense step with BLAS, and the
kernels only transpose its result and its gradient.

Rescaling alone can lose an entry that is negligible in its tensor and dominant later. So a step in which a product
can underflow adds `FLOOR` to its result, which makes every tensor an upper bound. The total is multilinear in the
tensors, so its relative error is at most `FLOOR` times the sum of the gradients of those results.
"""

import numpy as np
from numpy import ndarray

from bayesppl.exact.contraction.kernels import (
    CHUNK_SIZE,
    MIN_VECTOR_WIDTH,
    SIZE,
    START,
    load_leaves,
    run_forward_scalar,
    run_forward_vectorized,
    run_reverse_scalar,
    run_reverse_vectorized,
    unpack_step,
)

# An underflowed product is off by less than 1e-323, so this covers any feasible number of terms, also after rescaling.
FLOOR = 1e-280
# A result is rescaled only if its maximum is outside [1 / MAX_MAGNITUDE, MAX_MAGNITUDE].
MAX_MAGNITUDE = 1e6


def find_positive_range(entries: ndarray) -> tuple[float, float]:
    """Return the smallest positive entry and the largest entry. Both are 0 if all entries are 0."""
    # Non-negative floats are ordered like their bit patterns, whose reductions vectorize. Zero wraps around.
    bits, low, high = entries.view(np.uint64), ~np.uint64(0), np.uint64(0)
    for index in range(np.uint64(len(bits))):
        low, high = min(low, bits[index] - np.uint64(1)), max(high, bits[index])
    return np.uint64(low + np.uint64(1)).view(np.float64), np.uint64(high).view(np.float64)


def run_scaled_forward(
    steps: ndarray,
    tensors: ndarray,
    offsets: ndarray,
    values: ndarray,
    gradients: ndarray,
    is_dense: ndarray,
    scales: ndarray,
    floors: ndarray,
    begin: int,
    end: int,
    inputs: ndarray,
    minima: ndarray,
) -> None:
    """Run the steps from `begin` to `end`. A `begin` of -1 first loads the leaves from `inputs`.

    The product of a dense step is read from its result's segment of `gradients`. Each step records the factor in
    `scales` and the term in `floors` that it applied, and the smallest positive entry of its result in `minima`.
    """
    leaf_count, row_buffer = len(tensors) - len(steps), np.empty(CHUNK_SIZE)
    if begin < 0:
        load_leaves(leaf_count, tensors, offsets, inputs, values, 1.0)
        for leaf in range(leaf_count):
            start = tensors[leaf, START]
            minima[leaf], _ = find_positive_range(values[start : start + tensors[leaf, SIZE]])
    for step in range(max(begin, 0), end):
        start, size = tensors[leaf_count + step, START], tensors[leaf_count + step, SIZE]
        if is_dense[step]:
            _, _, row_position, column_position, batch, rows, _, columns = unpack_step(steps, step, tensors)
            for row in range(batch * rows):
                source, target = start + row * columns, np.uint64(offsets[row_position + row])
                for column in range(columns):
                    values[target + offsets[column_position + column]] = gradients[source + column]
        elif steps[step, 5] < MIN_VECTOR_WIDTH:
            run_forward_scalar(steps, step, tensors, offsets, values)
        else:
            run_forward_vectorized(steps, step, tensors, offsets, values, row_buffer)
        left_minimum, right_minimum = minima[steps[step, 0]], minima[steps[step, 1]]
        floor = FLOOR if left_minimum > 0 and right_minimum > 0 and left_minimum * right_minimum < FLOOR else 0.0
        minimum, maximum = find_positive_range(values[start : start + size])
        maximum += floor
        scale = 1 / maximum if maximum > MAX_MAGNITUDE or 0 < maximum < 1 / MAX_MAGNITUDE else 1.0
        if floor > 0 or scale != 1:
            for entry in range(start, start + size):
                values[entry] = (values[entry] + floor) * scale
        minima[leaf_count + step] = (floor if floor > 0 else minimum) * scale
        scales[step], floors[step] = scale, floor


def run_scaled_reverse(
    steps: ndarray,
    tensors: ndarray,
    offsets: ndarray,
    values: ndarray,
    gradients: ndarray,
    is_dense: ndarray,
    scales: ndarray,
    floors: ndarray,
    begin: int,
    end: int,
    required: ndarray,
) -> float:
    """Backpropagate the steps from `end` down to `begin`, and return their term of the relative error bound.

    The gradient of a dense step's product is written to its result's segment of `values`, which is no longer needed.
    """
    leaf_count, row_buffer, error_bound = len(tensors) - len(steps), np.empty(CHUNK_SIZE), 0.0
    for step in range(end - 1, max(begin, 0) - 1, -1):
        if not required[leaf_count + step]:
            continue
        start, size = tensors[leaf_count + step, START], tensors[leaf_count + step, SIZE]
        scale, floor = scales[step], floors[step]
        if floor > 0 or scale != 1:
            gradient_sum = 0.0
            for entry in range(start, start + size):
                gradients[entry] *= scale
                gradient_sum += gradients[entry]
            error_bound += floor * gradient_sum
        if is_dense[step]:
            _, _, row_position, column_position, batch, rows, _, columns = unpack_step(steps, step, tensors)
            for row in range(batch * rows):
                source, target = np.uint64(offsets[row_position + row]), start + row * columns
                for column in range(columns):
                    values[target + column] = gradients[source + offsets[column_position + column]]
        elif steps[step, 5] < MIN_VECTOR_WIDTH:
            run_reverse_scalar(steps, step, tensors, offsets, values, gradients)
        else:
            run_reverse_vectorized(steps, step, tensors, offsets, values, gradients, row_buffer, required)
    return error_bound
