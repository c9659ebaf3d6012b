"""Numba kernels that lay out a plan in memory and evaluate it for one case, in linear or log space.

Array encoding of a plan:

- `steps` has shape (step, 6); each row is a `ContractionStep`.
- `tensors` has shape (tensor, 4), with the columns START, SIZE, FIRST_OFFSET and ROW_COUNT. A tensor is stored at
  START in the arena, in the layout of the step that consumes it.
- `offsets` fuses that transposition into the store: the result entry in row r and column c is written to
  `offsets[FIRST_OFFSET + r] + offsets[FIRST_OFFSET + ROW_COUNT + c]`. A leaf has a single row.

Indices are unsigned, which removes Numba's negative-index check and enables vectorization.
"""

from typing import Any

import numpy as np
from numpy import ndarray

# Numba compiles these to machine integers, whose typing rules differ from those of NumPy's scalar stubs.
Index = Any
int64: Any = np.int64
uint64: Any = np.uint64

START, SIZE, FIRST_OFFSET, ROW_COUNT = range(4)
ONE = uint64(1)
# Steps with fewer columns use the scalar loops. Wider steps are processed in chunks that fit in the L1 cache.
# Each caller makes this choice itself, since one more call level can triple the time of a plan of small steps.
MIN_VECTOR_WIDTH = uint64(6)
CHUNK_SIZE = uint64(512)


def build_memory_layout(
    steps: ndarray, sizes: ndarray, ranks: ndarray, axes: ndarray, layouts: ndarray
) -> tuple[ndarray, ndarray]:
    """Return `tensors` and `offsets`, given each tensor's rank and the concatenated axes and layouts."""
    leaf_count = len(ranks) - len(steps)
    tensors = np.empty((len(ranks), 4), np.uint64)
    start = first_offset = end = 0
    for tensor in range(len(ranks)):
        size = 1
        for position in range(end, end + ranks[tensor]):
            size *= sizes[axes[position]]
        rows = 1 if tensor < leaf_count else size // int64(steps[tensor - leaf_count, 5])
        tensors[tensor, START], tensors[tensor, SIZE] = start, size
        tensors[tensor, FIRST_OFFSET], tensors[tensor, ROW_COUNT] = first_offset, rows
        start, first_offset, end = start + size, first_offset + rows + size // rows, end + ranks[tensor]
    offsets = np.empty(first_offset, np.uint32)
    strides = np.empty(len(sizes), np.int64)
    end = 0
    for tensor in range(len(ranks)):
        begin, end, stride = end, end + ranks[tensor], 1
        for position in range(end - 1, begin - 1, -1):
            strides[layouts[position]] = stride
            stride *= sizes[layouts[position]]
        first_offset, rows = int64(tensors[tensor, FIRST_OFFSET]), int64(tensors[tensor, ROW_COUNT])
        middle = fill_offsets(offsets[first_offset + rows :], stride // rows, 0, axes, end, sizes, strides)
        fill_offsets(offsets[first_offset:], rows, int64(tensors[tensor, START]), axes, middle, sizes, strides)
    return tensors, offsets


def fill_offsets(
    offsets: ndarray, count: int, start: int, axes: ndarray, end: int, sizes: ndarray, strides: ndarray
) -> int:
    """Write `count` offsets for the axes that precede position `end`, and return the position of the first axis."""
    offsets[0] = start
    filled_count = 1
    while filled_count < count:
        end -= 1
        for state in range(1, sizes[axes[end]]):
            shift, target = np.uint32(state * strides[axes[end]]), uint64(state * filled_count)
            for index in range(uint64(filled_count)):
                offsets[target + index] = offsets[index] + shift
        filled_count *= sizes[axes[end]]
    return end


def load_leaves(
    leaf_count: int, tensors: ndarray, offsets: ndarray, inputs: ndarray, values: ndarray, one: float
) -> None:
    """Copy `inputs` into `values` in operand layout, and fill the plan's padding leaves with `one`."""
    for leaf in range(leaf_count):
        start, first_offset = tensors[leaf, START], tensors[leaf, FIRST_OFFSET] + ONE
        if start < len(inputs):
            for entry in range(tensors[leaf, SIZE]):
                values[start + offsets[first_offset + entry]] = inputs[start + entry]
        else:
            for entry in range(tensors[leaf, SIZE]):
                values[start + entry] = one


def mark_required_tensors(steps: ndarray, tensors: ndarray, factor_indices: ndarray) -> ndarray:
    """Return a mask of the tensors on a path from a requested factor to the root."""
    required = np.zeros(len(tensors), np.bool_)
    for leaf in factor_indices:
        required[leaf] = True
    for step in range(len(steps)):
        required[len(tensors) - len(steps) + step] = required[steps[step, 0]] or required[steps[step, 1]]
    return required


def read_marginals(tensors: ndarray, offsets: ndarray, factor_indices: ndarray, weights: ndarray) -> ndarray:
    """Concatenate the requested marginals. Each is normalized separately, so a certain state is exactly 1."""
    end = uint64(0)
    for leaf in factor_indices:
        end += tensors[leaf, SIZE]
    marginals = np.empty(end)
    end = uint64(0)
    for leaf in factor_indices:
        start, size, first_offset = tensors[leaf, START], tensors[leaf, SIZE], tensors[leaf, FIRST_OFFSET] + ONE
        total = 0.0
        for entry in range(size):
            total += weights[start + entry]
        for entry in range(size):
            marginals[end + entry] = weights[start + offsets[first_offset + entry]] / total if total > 0 else 0.0
        end += size
    return marginals


def contract_linear(
    steps: ndarray, tensors: ndarray, offsets: ndarray, inputs: ndarray, factor_indices: ndarray, arena: ndarray
) -> tuple[float, ndarray]:
    """Run the forward and reverse passes in linear space; return the log total and the requested marginals."""
    leaf_count, root = len(tensors) - len(steps), tensors[len(tensors) - 1, START]
    values, gradients, row_buffer = arena, arena[root + ONE :], np.empty(CHUNK_SIZE)
    load_leaves(leaf_count, tensors, offsets, inputs, values, 1.0)
    for step in range(len(steps)):
        if steps[step, 5] < MIN_VECTOR_WIDTH:
            run_forward_scalar(steps, step, tensors, offsets, values)
        else:
            run_forward_vectorized(steps, step, tensors, offsets, values, row_buffer)
    required = mark_required_tensors(steps, tensors, factor_indices)
    gradients[root] = 1.0
    for step in range(len(steps) - 1, -1, -1):
        if not required[leaf_count + step]:
            continue
        if steps[step, 5] < MIN_VECTOR_WIDTH:
            run_reverse_scalar(steps, step, tensors, offsets, values, gradients)
        else:
            run_reverse_vectorized(steps, step, tensors, offsets, values, gradients, row_buffer, required)
    for leaf in factor_indices:
        for entry in range(tensors[leaf, START], tensors[leaf, START] + tensors[leaf, SIZE]):
            gradients[entry] *= values[entry]
    return np.log(values[root]), read_marginals(tensors, offsets, factor_indices, gradients)


def unpack_step(steps: ndarray, step: int, tensors: ndarray) -> tuple[Index, ...]:
    """Return the two operand starts, the result's row and column positions in `offsets`, and the four dimensions."""
    result = len(tensors) - len(steps) + step
    left, right = tensors[steps[step, 0], START], tensors[steps[step, 1], START]
    first_offset = tensors[result, FIRST_OFFSET]
    lengths = steps[step, 2], steps[step, 3], steps[step, 4], steps[step, 5]
    return (left, right, first_offset, first_offset + tensors[result, ROW_COUNT], *lengths)


def run_forward_scalar(steps: ndarray, step: int, tensors: ndarray, offsets: ndarray, values: ndarray) -> None:
    left, right, row_position, column_position, batch, rows, inner, columns = unpack_step(steps, step, tensors)
    for _ in range(batch):
        for _ in range(rows):
            for column in range(columns):
                total = 0.0
                for k in range(inner):
                    total += values[left + k] * values[right + k * columns + column]
                values[offsets[row_position] + offsets[column_position + column]] = total
            left += inner
            row_position += ONE
        right += inner * columns


def run_reverse_scalar(
    steps: ndarray, step: int, tensors: ndarray, offsets: ndarray, values: ndarray, gradients: ndarray
) -> None:
    left, right, row_position, column_position, batch, rows, inner, columns = unpack_step(steps, step, tensors)
    for entry in range(right, right + batch * inner * columns):
        gradients[entry] = 0.0
    for _ in range(batch):
        for _ in range(rows):
            for k in range(inner):
                left_value, total, source = values[left + k], 0.0, right + k * columns
                if left_value != 0:
                    for column in range(columns):
                        gradient = gradients[offsets[row_position] + offsets[column_position + column]]
                        total += gradient * values[source + column]
                        gradients[source + column] += gradient * left_value
                gradients[left + k] = total
            left += inner
            row_position += ONE
        right += inner * columns


def run_forward_vectorized(
    steps: ndarray, step: int, tensors: ndarray, offsets: ndarray, values: ndarray, row_buffer: ndarray
) -> None:
    """Compute the result one row chunk at a time, skipping zero entries of the left operand."""
    left, right, row_position, column_position, batch, rows, inner, columns = unpack_step(steps, step, tensors)
    for _ in range(batch):
        for begin in range(uint64(0), columns, CHUNK_SIZE):
            width = min(CHUNK_SIZE, columns - begin)
            for row in range(rows):
                for column in range(width):
                    row_buffer[column] = 0.0
                for k in range(inner):
                    left_value, source = values[left + row * inner + k], right + k * columns + begin
                    if left_value != 0:
                        for column in range(width):
                            row_buffer[column] += left_value * values[source + column]
                target = uint64(offsets[row_position + row])
                for column in range(width):
                    values[target + offsets[column_position + begin + column]] = row_buffer[column]
        left += rows * inner
        right += inner * columns
        row_position += rows


def run_reverse_vectorized(
    steps: ndarray,
    step: int,
    tensors: ndarray,
    offsets: ndarray,
    values: ndarray,
    gradients: ndarray,
    row_buffer: ndarray,
    required: ndarray,
) -> None:
    """Backpropagate one step. Gradients of zero left entries stay zero, since no marginal depends on them."""
    left, right, row_position, column_position, batch, rows, inner, columns = unpack_step(steps, step, tensors)
    is_left_required, is_right_required = required[steps[step, 0]], required[steps[step, 1]]
    for entry in range(left, left + batch * rows * inner):
        gradients[entry] = 0.0
    for _ in range(batch):
        for begin in range(uint64(0), columns, CHUNK_SIZE):
            width = min(CHUNK_SIZE, columns - begin)
            for k in range(inner if is_right_required else uint64(0)):
                for column in range(width):
                    gradients[right + k * columns + begin + column] = 0.0
            for row in range(rows):
                target = uint64(offsets[row_position + row])
                for column in range(width):
                    row_buffer[column] = gradients[target + offsets[column_position + begin + column]]
                for k in range(inner):
                    left_value, source = values[left + row * inner + k], right + k * columns + begin
                    if left_value != 0 and is_left_required:
                        total = 0.0
                        for column in range(width):
                            total += row_buffer[column] * values[source + column]
                        gradients[left + row * inner + k] += total
                    if left_value != 0 and is_right_required:
                        for column in range(width):
                            gradients[source + column] += left_value * row_buffer[column]
        left += rows * inner
        right += inner * columns
        row_position += rows


def contract_log(
    steps: ndarray, tensors: ndarray, offsets: ndarray, inputs: ndarray, factor_indices: ndarray, arena: ndarray
) -> tuple[float, ndarray]:
    """Run both passes in log space; return the log total and the requested marginals.

    Each intermediate result is shifted to a maximum of 0 to preserve precision.
    """
    leaf_count, root = len(tensors) - len(steps), tensors[len(tensors) - 1, START]
    values, probabilities, shifts = arena, arena[root + ONE :], np.zeros(len(steps))
    load_leaves(leaf_count, tensors, offsets, inputs, values, 0.0)
    log_total = 0.0
    for step in range(len(steps)):
        max_value = run_forward_log(steps, step, tensors, offsets, values)
        if max_value > -np.inf:
            shifts[step] = max_value
            log_total += max_value
            start = tensors[leaf_count + step, START]
            for entry in range(start, start + tensors[leaf_count + step, SIZE]):
                values[entry] -= max_value
    required = mark_required_tensors(steps, tensors, factor_indices)
    for entry in range(root):
        probabilities[entry] = 0.0
    probabilities[root] = 1.0 if values[root] > -np.inf else 0.0
    for step in range(len(steps) - 1, -1, -1):
        if required[leaf_count + step]:
            run_reverse_log(steps, step, tensors, offsets, values, probabilities, shifts[step])
    return log_total + values[root], read_marginals(tensors, offsets, factor_indices, probabilities)


def run_forward_log(steps: ndarray, step: int, tensors: ndarray, offsets: ndarray, values: ndarray) -> float:
    """Compute one step by log-sum-exp, and return the maximum entry of the result."""
    left, right, row_position, column_position, batch, rows, inner, columns = unpack_step(steps, step, tensors)
    max_value = -np.inf
    for _ in range(batch):
        for _ in range(rows):
            for column in range(columns):
                log_sum = -np.inf
                for k in range(inner):
                    log_sum = max(log_sum, values[left + k] + values[right + k * columns + column])
                if inner > 1 and log_sum > -np.inf:
                    total = 0.0
                    for k in range(inner):
                        total += np.exp(values[left + k] + values[right + k * columns + column] - log_sum)
                    log_sum += np.log(total)
                values[offsets[row_position] + offsets[column_position + column]] = log_sum
                max_value = max(max_value, log_sum)
            left += inner
            row_position += ONE
        right += inner * columns
    return max_value


def run_reverse_log(
    steps: ndarray,
    step: int,
    tensors: ndarray,
    offsets: ndarray,
    values: ndarray,
    probabilities: ndarray,
    shift: float,
) -> None:
    """Distribute the posterior probability of each result entry over its terms, in linear space."""
    left, right, row_position, column_position, batch, rows, inner, columns = unpack_step(steps, step, tensors)
    for _ in range(batch):
        for _ in range(rows):
            for column in range(columns):
                entry = offsets[row_position] + offsets[column_position + column]
                for k in range(inner if probabilities[entry] > 0 else uint64(0)):
                    probability, source = probabilities[entry], right + k * columns + column
                    if inner > 1:
                        probability *= np.exp(values[left + k] + values[source] - shift - values[entry])
                    probabilities[left + k] += probability
                    probabilities[source] += probability
            left += inner
            row_position += ONE
        right += inner * columns


HELPERS = (
    load_leaves,
    mark_required_tensors,
    read_marginals,
    unpack_step,
    run_forward_scalar,
    run_reverse_scalar,
    run_forward_vectorized,
    run_reverse_vectorized,
    run_forward_log,
    run_reverse_log,
)
