"""Numba kernels that evaluate a plan for many evidence rows.

Each tensor entry is stored as a contiguous vector of `BATCH_WIDTH` rows, so that the innermost loops use SIMD
instructions. `kernels` describes the array encoding of a plan.

The forward pass and the two reverse passes have separate loop nests, so that each sums over its innermost loop and its
accumulator stays in the L1 cache.
"""

from numpy import ndarray

from bayesppl.exact.contraction import kernels
from bayesppl.exact.contraction.kernels import (
    FIRST_OFFSET,
    ONE,
    SIZE,
    START,
    load_leaves,
    mark_required_tensors,
    uint64,
    unpack_step,
)
from bayesppl.exact.contraction.semirings import UNDERFLOW_THRESHOLD

BATCH_WIDTH = uint64(64)


def contract_batch(
    steps: ndarray,
    tensors: ndarray,
    offsets: ndarray,
    inputs: ndarray,
    factor_indices: ndarray,
    arena: ndarray,
    observed_factors: ndarray,
    codes: ndarray,
    counts: ndarray,
    totals: ndarray,
    marginals: ndarray,
) -> None:
    """Compute `totals` (row,) and `marginals` (row, entry) in place.

    `codes[c, row]` is the observed state of the indicator factor `observed_factors[c]`, or -1 to keep its values
    from `inputs`. If `counts` (row,) is not empty, the count-weighted marginals of the rows whose total exceeds
    `UNDERFLOW_THRESHOLD` are added to `marginals[0]` instead.
    """
    leaf_count, root = len(tensors) - len(steps), tensors[len(tensors) - 1, START]
    values, gradients = arena, arena[(root + ONE) * BATCH_WIDTH :]
    required = mark_required_tensors(steps, tensors, factor_indices)
    load_leaves(leaf_count, tensors, offsets, inputs, gradients, 1.0)
    for entry in range(tensors[leaf_count - 1, START] + tensors[leaf_count - 1, SIZE]):
        for batch_index in range(BATCH_WIDTH):
            values[entry * BATCH_WIDTH + batch_index] = gradients[entry]
    for first_row in range(uint64(0), uint64(len(totals)), BATCH_WIDTH):
        width = min(BATCH_WIDTH, uint64(len(totals)) - first_row)
        load_codes(tensors, inputs, observed_factors, codes, first_row, width, values)
        for step in range(len(steps)):
            run_forward_batch(steps, step, tensors, offsets, values)
        for batch_index in range(BATCH_WIDTH):
            gradients[root * BATCH_WIDTH + batch_index] = 0.0
        for batch_index in range(width):
            totals[first_row + batch_index] = total = values[root * BATCH_WIDTH + batch_index]
            if total > UNDERFLOW_THRESHOLD:
                gradients[root * BATCH_WIDTH + batch_index] = (
                    counts[first_row + batch_index] / total if len(counts) else 1.0
                )
        for step in range(len(steps) - 1, -1, -1):
            if required[steps[step, 0]]:
                run_reverse_left(steps, step, tensors, offsets, values, gradients)
            if required[steps[step, 1]]:
                run_reverse_right(steps, step, tensors, offsets, values, gradients)
        if len(counts):
            accumulate_marginals(tensors, offsets, factor_indices, values, gradients, marginals[0])
        else:
            read_row_marginals(
                tensors, offsets, factor_indices, values, gradients, marginals[first_row : first_row + width]
            )


def load_codes(
    tensors: ndarray,
    inputs: ndarray,
    observed_factors: ndarray,
    codes: ndarray,
    first_row: int,
    width: int,
    values: ndarray,
) -> None:
    for column in range(len(observed_factors)):
        start = tensors[observed_factors[column], START]
        for state in range(tensors[observed_factors[column], SIZE]):
            default_value, target = inputs[start + state], (start + state) * BATCH_WIDTH
            state_code = codes.dtype.type(state)
            for batch_index in range(width):
                code = codes[column, first_row + batch_index]
                values[target + batch_index] = (code == state_code) + (code < 0) * default_value


def multiply_accumulate(
    results: ndarray, result: int, left_values: ndarray, left: int, right_values: ndarray, right: int, is_first: bool
) -> None:
    """Add the elementwise product of two row vectors to `results`, or overwrite it if `is_first`."""
    result, left, right = uint64(result) * BATCH_WIDTH, uint64(left) * BATCH_WIDTH, uint64(right) * BATCH_WIDTH
    if is_first:
        for batch_index in range(BATCH_WIDTH):
            results[result + batch_index] = left_values[left + batch_index] * right_values[right + batch_index]
    else:
        for batch_index in range(BATCH_WIDTH):
            results[result + batch_index] += left_values[left + batch_index] * right_values[right + batch_index]


def run_forward_batch(steps: ndarray, step: int, tensors: ndarray, offsets: ndarray, values: ndarray) -> None:
    left, right, row_position, column_position, batch, rows, inner, columns = unpack_step(steps, step, tensors)
    for _ in range(batch):
        for _ in range(rows):
            for column in range(columns):
                entry = offsets[row_position] + offsets[column_position + column]
                for k in range(inner):
                    multiply_accumulate(values, entry, values, left + k, values, right + k * columns + column, k == 0)
            left += inner
            row_position += ONE
        right += inner * columns


def run_reverse_left(
    steps: ndarray, step: int, tensors: ndarray, offsets: ndarray, values: ndarray, gradients: ndarray
) -> None:
    left, right, row_position, column_position, batch, rows, inner, columns = unpack_step(steps, step, tensors)
    for _ in range(batch):
        for _ in range(rows):
            for k in range(inner):
                for column in range(columns):
                    entry = offsets[row_position] + offsets[column_position + column]
                    multiply_accumulate(
                        gradients, left + k, gradients, entry, values, right + k * columns + column, column == 0
                    )
            left += inner
            row_position += ONE
        right += inner * columns


def run_reverse_right(
    steps: ndarray, step: int, tensors: ndarray, offsets: ndarray, values: ndarray, gradients: ndarray
) -> None:
    left, right, row_position, column_position, batch, rows, inner, columns = unpack_step(steps, step, tensors)
    for _ in range(batch):
        for k in range(inner):
            for column in range(columns):
                for row in range(rows):
                    entry = offsets[row_position + row] + offsets[column_position + column]
                    multiply_accumulate(
                        gradients, right + column, gradients, entry, values, left + row * inner + k, row == 0
                    )
            right += columns
        left += rows * inner
        row_position += rows


def accumulate_marginals(
    tensors: ndarray, offsets: ndarray, factor_indices: ndarray, values: ndarray, gradients: ndarray, sums: ndarray
) -> None:
    end = uint64(0)
    for leaf in factor_indices:
        for entry in range(tensors[leaf, SIZE]):
            source = (tensors[leaf, START] + offsets[tensors[leaf, FIRST_OFFSET] + ONE + entry]) * BATCH_WIDTH
            total = 0.0
            for batch_index in range(BATCH_WIDTH):
                total += values[source + batch_index] * gradients[source + batch_index]
            sums[end + entry] += total
        end += tensors[leaf, SIZE]


def read_row_marginals(
    tensors: ndarray, offsets: ndarray, factor_indices: ndarray, values: ndarray, gradients: ndarray, marginals: ndarray
) -> None:
    end = uint64(0)
    for leaf in factor_indices:
        start, size, first_offset = tensors[leaf, START], tensors[leaf, SIZE], tensors[leaf, FIRST_OFFSET] + ONE
        for batch_index in range(uint64(len(marginals))):
            total = 0.0
            for entry in range(size):
                source = (start + offsets[first_offset + entry]) * BATCH_WIDTH + batch_index
                marginals[batch_index, end + entry] = weight = values[source] * gradients[source]
                total += weight
            for entry in range(size):
                marginals[batch_index, end + entry] /= total if total > 0 else 1.0
        end += size


HELPERS = (
    *kernels.HELPERS,
    load_codes,
    multiply_accumulate,
    run_forward_batch,
    run_reverse_left,
    run_reverse_right,
    accumulate_marginals,
    read_row_marginals,
)
