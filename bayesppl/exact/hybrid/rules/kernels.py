"""Sequential kernels of the elimination rules.

They run as Python on small inputs, and compiled by Numba on large ones.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bayesppl.utils.jit import compile_kernel, is_kernel_loaded

# Importing Numba takes about as long as this many kernel steps in Python.
_COMPILATION_STEP_THRESHOLD = 100_000
_RESCALING_THRESHOLD = 1e-50
_MAX_BLOCK_SIZE, _MAX_BLOCK_CELLS = 32, 2**17
_step_counts: dict[Callable[..., Any], int] = {}


def select_kernel(kernel: Callable[..., Any], step_count: int) -> Callable[..., Any]:
    """Return `kernel`, compiled once its cumulative `step_count` outweighs the cost of loading Numba."""
    _step_counts[kernel] = _step_counts.get(kernel, 0) + step_count
    if is_kernel_loaded(kernel) or _step_counts[kernel] > _COMPILATION_STEP_THRESHOLD:
        fastmath = {
            run_scaled_forward_backward: {"reassoc", "contract"},
            run_two_state_forward_backward: {"contract"},
        }.get(kernel, False)
        return compile_kernel(kernel, error_model="numpy", fastmath=fastmath)
    return kernel


def run_scaled_forward_backward(
    emissions: np.ndarray, transitions: np.ndarray, log_sums: np.ndarray, smoothed: np.ndarray
) -> None:
    """The scaled forward-backward algorithm. An input's batch or transition-row axis of length 1 is broadcast.

    Args:
        emissions: Weights with axes (state, batch, row).
        transitions: Weights with axes (batch, destination row, from, to).
        log_sums: Output with axes (batch,), to which the log normalizer is added.
        smoothed: Output with axes (state, batch, row). If it is empty, the backward pass is skipped.
    """
    state_count, _, row_count = emissions.shape
    weights, message = np.empty(state_count), np.empty(state_count)
    for batch_index in range(len(log_sums)):
        batch_emissions = emissions[:, min(batch_index, emissions.shape[1] - 1)]
        batch_transitions = transitions[min(batch_index, len(transitions) - 1)]
        last_matrix, total = len(batch_transitions) - 1, np.float64(1.0)
        message[:] = 1.0
        for row in range(row_count):
            total = np.float64(0.0)
            for state in range(state_count):
                weights[state] = message[state] * batch_emissions[state, row]
                total += weights[state]
            # Occasional rescaling keeps the division out of the loop.
            if not _RESCALING_THRESHOLD < total < 1 / _RESCALING_THRESHOLD:
                log_sums[batch_index] += np.log(total)
                weights /= total
                total = np.float64(1.0)
            matrix = min(row + 1, last_matrix)
            for state in range(state_count):
                forward_sum = 0.0
                for source in range(state_count):
                    forward_sum += weights[source] * batch_transitions[matrix, source, state]
                message[state] = forward_sum
                if smoothed.size:
                    smoothed[state, batch_index, row] = weights[state]
        log_sums[batch_index] += np.log(total)
        message[:] = 1.0
        for row in range(row_count - 1 if smoothed.size else -1, -1, -1):
            total = weight_sum = np.float64(0.0)
            for state in range(state_count):
                total += smoothed[state, batch_index, row] * message[state]
                weights[state] = message[state] * batch_emissions[state, row]
                weight_sum += weights[state]
            if not _RESCALING_THRESHOLD < weight_sum < 1 / _RESCALING_THRESHOLD:
                weights /= weight_sum
            matrix, scale = min(row, last_matrix), 1 / total
            for state in range(state_count):
                smoothed[state, batch_index, row] *= message[state] * scale
                backward_sum = 0.0
                for target in range(state_count):
                    backward_sum += batch_transitions[matrix, state, target] * weights[target]
                message[state] = backward_sum


def run_two_state_forward_backward(
    emissions: np.ndarray, transitions: np.ndarray, log_sums: np.ndarray, smooth: bool
) -> None:
    """Forward filtering and backward smoothing for a homogeneous two-state chain, with the messages in registers.

    Args:
        emissions: Weights with axes (2, batch, row), overwritten with the filtered and then the smoothed values.
        transitions: Weights with axes (batch, 1, from, to). A batch axis of length 1 is broadcast.
        log_sums: Output with axes (batch,), to which the log normalizer is added.
        smooth: Whether to run the backward pass.
    """
    for batch_index in range(len(log_sums)):
        first, second = emissions[0, batch_index], emissions[1, batch_index]
        matrix = transitions[min(batch_index, len(transitions) - 1), 0]
        aa, ab, ba, bb = matrix[0, 0], matrix[0, 1], matrix[1, 0], matrix[1, 1]
        a = b = total = np.float64(1.0)
        for row in range(len(first)):
            a, b = a * first[row], b * second[row]
            total = a + b
            if not _RESCALING_THRESHOLD < total < 1 / _RESCALING_THRESHOLD:
                log_sums[batch_index] += np.log(total)
                a, b, total = a / total, b / total, np.float64(1.0)
            first[row], second[row] = a, b
            a, b = a * aa + b * ba, a * ab + b * bb
        log_sums[batch_index] += np.log(total)
        a, b = first[-1] / total, second[-1] / total
        first[-1], second[-1] = a, b
        for row in range(len(first) - 2 if smooth else -1, -1, -1):
            x, y = first[row], second[row]
            inverse_predicted_a, inverse_predicted_b = 1 / (x * aa + y * ba), 1 / (x * ab + y * bb)
            a, b = (
                x * aa * inverse_predicted_a * a + x * ab * inverse_predicted_b * b,
                y * ba * inverse_predicted_a * a + y * bb * inverse_predicted_b * b,
            )
            scale = 1 / (a + b)
            first[row], second[row] = a * scale, b * scale


def run_log_forward(emissions: np.ndarray, transitions: np.ndarray, messages: np.ndarray, maximize: bool) -> None:
    """The forward algorithm in log space, for chains in which a state that underflows can be the only one left.

    Args:
        emissions: Log weights with axes (state, batch, row).
        transitions: Log weights with axes (batch, destination row, from, to).
        messages: Output with axes (state, batch, row): the log sum over all earlier rows.
        maximize: Take maxima instead of sums, as in the Viterbi algorithm.
    """
    state_count, batch_size, row_count = messages.shape
    terms = np.empty(state_count)
    for batch_index in range(batch_size):
        batch_emissions = emissions[:, min(batch_index, emissions.shape[1] - 1)]
        batch_transitions = transitions[min(batch_index, len(transitions) - 1)]
        messages[:, batch_index, 0] = 0.0
        for row in range(1, row_count):
            matrix = min(row, len(batch_transitions) - 1)
            for state in range(state_count):
                maximum = -np.inf
                for source in range(state_count):
                    terms[source] = (
                        messages[source, batch_index, row - 1]
                        + batch_emissions[source, row - 1]
                        + batch_transitions[matrix, source, state]
                    )
                    maximum = max(maximum, terms[source])
                total = 0.0
                for source in range(state_count):
                    if terms[source] > maximum - 40 and not maximize:
                        total += math.exp(terms[source] - maximum)
                messages[state, batch_index, row] = maximum + math.log(total) if total > 1 else maximum


def draw_backward_paths(
    log_filtered: np.ndarray, transitions: np.ndarray, members: np.ndarray, levels: np.ndarray, paths: np.ndarray
) -> None:
    """Draw state sequences from the last row to the first, each state by inverting its conditional CDF.

    Args:
        log_filtered: The log sum over all earlier rows, times the row's own emission, with axes (state, batch, row).
        transitions: Log weights with axes (batch, destination row, from, to). An axis of length 1 is broadcast.
        members: The batch member of each draw.
        levels: Uniform variates in [0, 1), with axes (draw, row).
        paths: Output with axes (draw, row).
    """
    state_count, _, row_count = log_filtered.shape
    weights = np.empty(state_count)
    for draw in range(len(members)):
        member = members[draw]
        matrices = transitions[min(member, len(transitions) - 1)]
        for row in range(row_count - 1, -1, -1):
            maximum, total = -np.inf, 0.0
            for state in range(state_count):
                weights[state] = log_filtered[state, member, row]
                if row < row_count - 1:
                    weights[state] += matrices[min(row + 1, len(matrices) - 1), state, paths[draw, row + 1]]
                maximum = max(maximum, weights[state])
            for state in range(state_count):
                total += math.exp(weights[state] - maximum)
                weights[state] = total
            selected = 0
            for state in range(state_count - 1):
                selected += weights[state] <= levels[draw, row] * total
            paths[draw, row] = selected


def solve_banded_triangular(
    triangular: np.ndarray, banded_count: int, bandwidth: int, members: np.ndarray, vectors: np.ndarray
) -> None:
    """Overwrite each of `vectors` (draw, unknown) with the z that solves R z + c = vector, by back substitution.

    `triangular` holds R and c as `solve_banded_least_squares` writes them; `members` selects each draw's batch member.
    """
    size = vectors.shape[1]
    for draw in range(len(members)):
        upper, z = triangular[members[draw]], vectors[draw]
        dense_offset = bandwidth + 1 - banded_count
        for row in range(size - 1, -1, -1):
            value = z[row] - upper[row, -1]
            for column in range(row + 1, min(row + bandwidth + 1, banded_count)):
                value -= upper[row, column - row] * z[column]
            for column in range(max(row + 1, banded_count), size):
                value -= upper[row, dense_offset + column] * z[column]
            z[row] = value / upper[row, 0 if row < banded_count else dense_offset + row]


def solve_banded_transposed(triangular: np.ndarray, banded_count: int, bandwidth: int, vectors: np.ndarray) -> None:
    """Overwrite each of `vectors` (batch, vector, unknown) with the g that solves R^T g = vector.

    `triangular` holds R as `solve_banded_least_squares` writes it.
    """
    batch_size, vector_count, size = vectors.shape
    dense_offset = bandwidth + 1 - banded_count
    for member in range(batch_size):
        for index in range(vector_count):
            upper, g = triangular[member], vectors[member, index]
            for row in range(size):
                g[row] /= upper[row, 0 if row < banded_count else dense_offset + row]
                for column in range(row + 1, min(row + bandwidth + 1, banded_count)):
                    g[column] -= upper[row, column - row] * g[row]
                for column in range(max(row + 1, banded_count), size):
                    g[column] -= upper[row, dense_offset + column] * g[row]


def solve_banded_least_squares(
    columns: np.ndarray,
    entries: np.ndarray,
    banded_count: int,
    bandwidth: int,
    log_integrals: np.ndarray,
    moments: np.ndarray,
    triangular: np.ndarray,
    multiplicities: np.ndarray,
) -> None:
    """Integrate exp(-|A z + b|^2 / 2) over z, by Givens QR factorization, which is stable for badly scaled rows.

    Args:
        columns: The unknowns of each equation, with axes (equation, term); -1 for none. Equations are sorted by
            their first unknown.
        entries: The coefficients of these unknowns and then b, with axes (batch, equation, term + 1).
        banded_count: The number of leading unknowns that form the band. The others are dense columns.
        bandwidth: The largest distance between two banded unknowns of one equation.
        log_integrals: Output with axes (batch,). It excludes a factor sqrt(2 pi) for each unknown.
        moments: Output with axes (batch, unknown, entry), skipped if empty. The entries of unknown i are its
            covariances with i to i + bandwidth, those with the dense unknowns, and its mean.
        triangular: Output with the same axes, skipped if empty: the rows of the triangular factor R, and then c, such
            that the exponent is -|R z + c|^2 / 2 plus a constant.
        multiplicities: The weight of each unknown in the log determinant.
    """
    size, dense_start = len(multiplicities), bandwidth + 1
    width = dense_start + size - banded_count + 1
    # The innermost axis holds several batch members, so that the compiler vectorizes the rotations.
    block_size = max(min(len(log_integrals), _MAX_BLOCK_SIZE, _MAX_BLOCK_CELLS // (size * width)), 1)
    uppers, work = np.empty((size, width, block_size)), np.empty((width, block_size))
    cosines, sines, totals = np.empty(block_size), np.empty(block_size), np.empty(block_size)
    for batch_index in range(len(log_integrals)):
        if batch_index % block_size == 0:
            active_count = min(block_size, len(log_integrals) - batch_index)
            uppers[:], totals[:] = 0.0, 0.0
            for equation in range(len(columns)):
                first = banded_count
                for k in range(columns.shape[1]):
                    if 0 <= columns[equation, k] < first:
                        first = columns[equation, k]
                work[:] = 0.0
                for k in range(columns.shape[1]):
                    column = columns[equation, k]
                    if column >= 0:
                        position = column - first if column < banded_count else dense_start + column - banded_count
                        for member in range(active_count):
                            work[position, member] += entries[batch_index + member, equation, k]
                for member in range(active_count):
                    work[width - 1, member] = entries[batch_index + member, equation, columns.shape[1]]
                banded_steps = min(dense_start, banded_count - first)
                for step in range(banded_steps + size - banded_count):
                    row = first + step if step < banded_steps else banded_count + step - banded_steps
                    pivot = 0 if step < banded_steps else dense_start + step - banded_steps
                    has_entry = False
                    for member in range(active_count):
                        has_entry |= work[pivot, member] != 0.0
                    if has_entry:
                        for member in range(active_count):
                            diagonal, entry = uppers[row, pivot, member], work[pivot, member]
                            inverse_norm = 1 / np.sqrt(diagonal * diagonal + entry * entry)
                            cosines[member] = diagonal * inverse_norm if entry != 0.0 else 1.0
                            sines[member] = entry * inverse_norm if entry != 0.0 else 0.0
                        for k in range(pivot, width):
                            for member in range(active_count):
                                upper_entry, entry = uppers[row, k, member], work[k, member]
                                uppers[row, k, member] = cosines[member] * upper_entry + sines[member] * entry
                                work[k, member] = cosines[member] * entry - sines[member] * upper_entry
                    if step < banded_steps:
                        for k in range(dense_start):
                            for member in range(active_count):
                                work[k, member] = work[k + 1, member] if k < bandwidth else 0.0
                for member in range(active_count):
                    totals[member] -= work[width - 1, member] * work[width - 1, member] / 2
        upper, total = uppers[:, :, batch_index % block_size], totals[batch_index % block_size]
        for row in range(size):
            total -= multiplicities[row] * np.log(
                upper[row, 0 if row < banded_count else dense_start + row - banded_count]
            )
        log_integrals[batch_index] = total
        for row in range(size if triangular.size else 0):
            for k in range(width):
                triangular[batch_index, row, k] = upper[row, k]
        # Takahashi's recursion computes only the covariances within the sparsity pattern of the triangular factor.
        for row in range(size - 1 if moments.size else -1, -1, -1):
            pivot = 0 if row < banded_count else dense_start + row - banded_count
            for k in range(width - 1, pivot - 1, -1):
                other = row + k if k < dense_start else banded_count + k - dense_start
                if k < dense_start and other >= banded_count:
                    continue
                value = -upper[row, -1] if k == width - 1 else 1 / upper[row, pivot] if k == pivot else 0.0
                for j in range(pivot + 1, width - 1):
                    if upper[row, j] != 0.0:
                        inner = row + j if j < dense_start else banded_count + j - dense_start
                        low, high = min(inner, other), max(inner, other)
                        if k == width - 1:
                            value -= upper[row, j] * moments[batch_index, inner, k]
                        else:
                            offset = high - low if high < banded_count else dense_start + high - banded_count
                            value -= upper[row, j] * moments[batch_index, low, offset]
                moments[batch_index, row, k] = value / upper[row, pivot]
