"""Numba kernels for event counts and batch-means statistics.

`codes[quantity, draw]` is a state index or a bin index. `code_counts`, `members`, `member_offsets` and `cell_offsets`
are the fields of `events.PackedGroups`; the cells of a group are in C order. Explicit loops replace NumPy reductions,
which take Numba seconds to compile.
"""

import numpy as np

from bayesppl.comparison.array_types import BoolArray, FloatArray, IntArray

BLOCK_SIZE = 2048  # Draws per block, so that their cell indices fit in the L1 cache.
MAX_LINEAR_CUTS = 80  # Up to this count, one SIMD pass per cut is faster than a binary search per value.
MAX_VECTORIZED_CELLS = 9  # Up to this size, one SIMD pass per cell is faster than one scattered increment per draw.


def count_lower_cuts(cuts: FloatArray, values: FloatArray, bins: IntArray) -> None:
    """Set `bins[draw]` to the number of `cuts` below `values[draw]`, or to `len(cuts)` for NaN."""
    buffer = np.empty(BLOCK_SIZE // 2, np.int64)
    for start in range(0, len(values), len(buffer)):
        block = values[start : start + len(buffer)]
        counts = buffer[: len(block)]
        counts[:] = len(cuts)
        for cut in cuts:
            for draw in range(len(block)):
                counts[draw] -= block[draw] <= cut
        for draw in range(len(block)):
            bins[start + draw] = counts[draw]


def count_events(
    codes: IntArray,
    batch_edges: IntArray,
    code_counts: IntArray,
    members: IntArray,
    member_offsets: IntArray,
    cell_offsets: IntArray,
    is_cumulative: BoolArray,
    counts: IntArray,
    sequence: int,
    first_batch: int,
) -> None:
    """Add the draws `batch_edges[b]:batch_edges[b + 1]` to `counts[event, sequence, first_batch + b]`.

    The events of group g are its cells, or their cumulative sums if `is_cumulative[g]`.
    """
    cells = np.empty(batch_edges[-1] - batch_edges[0], np.uint16)
    max_event_count = 0
    for group in range(len(member_offsets) - 1):
        max_event_count = max(max_event_count, cell_offsets[group + 1] - cell_offsets[group])
    histogram = np.empty(max_event_count + 1, np.int32)
    for group in range(len(member_offsets) - 1):
        event_count = cell_offsets[group + 1] - cell_offsets[group]
        row = codes[members[member_offsets[group]], batch_edges[0] : batch_edges[-1]]
        for draw in range(len(cells)):
            cells[draw] = row[draw]
        for member in members[member_offsets[group] + 1 : member_offsets[group + 1]]:
            row, radix = codes[member, batch_edges[0] : batch_edges[-1]], np.uint16(code_counts[member])
            for draw in range(len(cells)):
                cells[draw] = cells[draw] * radix + row[draw]
        for batch in range(len(batch_edges) - 1):
            batch_cells = cells[batch_edges[batch] - batch_edges[0] : batch_edges[batch + 1] - batch_edges[0]]
            if event_count <= MAX_VECTORIZED_CELLS and 128 <= len(batch_cells) < 2**16:
                for cell in range(event_count):
                    target_cell, match_count = np.uint16(cell), np.uint16(0)
                    for draw in range(len(batch_cells)):
                        match_count = np.uint16(match_count + np.uint16(batch_cells[draw] == target_cell))
                    histogram[cell] = match_count
            else:
                histogram[: event_count + 1] = 0
                for draw in range(len(batch_cells)):
                    histogram[batch_cells[draw]] += 1
            count = 0
            for cell in range(event_count):
                count = count + histogram[cell] if is_cumulative[group] else histogram[cell]
                counts[cell_offsets[group] + cell, sequence, first_batch + batch] += count


def count_zero_cell_draws(
    codes: IntArray,
    code_counts: IntArray,
    members: IntArray,
    member_offsets: IntArray,
    cell_offsets: IntArray,
    is_zero_cell: BoolArray,
    violation_counts: IntArray,
    example_cells: IntArray,
) -> None:
    """Add the number of draws in a zero cell of group g to `violation_counts[g]`; store one in `example_cells[g]`."""
    buffer = np.empty(BLOCK_SIZE, np.uint32)
    for group in range(len(member_offsets) - 1):
        zero_mask = is_zero_cell[cell_offsets[group] : cell_offsets[group + 1]]
        for start in range(0, codes.shape[1], BLOCK_SIZE):
            cells = buffer[: min(BLOCK_SIZE, codes.shape[1] - start)]
            cells[:] = 0
            for member in members[member_offsets[group] : member_offsets[group + 1]]:
                row, radix = codes[member, start : start + BLOCK_SIZE], np.uint32(code_counts[member])
                for draw in range(len(cells)):
                    cells[draw] = cells[draw] * radix + row[draw]
            for draw in range(len(cells)):
                if zero_mask[cells[draw]]:
                    violation_counts[group] += 1
                    example_cells[group] = cells[draw]


def compute_batch_statistics(counts: IntArray, batch_lengths: IntArray, results: FloatArray) -> None:
    """Estimate each event's frequency and its Monte Carlo variance by batch means.

    The effective batch count is the split-chain ESS of the batch means, as in ArviZ's `ess(method="mean")`, capped at
    the batch count. Autocovariances are computed only up to the lag at which Geyer's initial monotone sequence is
    truncated. Batch means are centered on the frequency and weighted by length, since the last batch may be partial.

    Args:
        counts: Event counts, with axes (event, sequence, batch).
        batch_lengths: The number of draws in each batch in use, with axes (sequence, batch).
        results: Output with axes (3, event): the frequency, its variance, and the effective batch count.
    """
    sequence_count, batch_count = batch_lengths.shape
    split_count, split_length, draw_count = 2 * sequence_count, batch_count // 2, 0
    for length in batch_lengths.flat:
        draw_count += length
    means = np.empty((sequence_count, batch_count))
    splits = np.empty((split_count, split_length))
    split_means = np.empty(split_count)
    scale = sequence_count * batch_count / draw_count
    for event in range(len(counts)):
        visit_count = 0
        for sequence in range(sequence_count):
            for batch in range(batch_count):
                visit_count += counts[event, sequence, batch]
        frequency, sum_of_squares = visit_count / draw_count, 0.0
        for sequence in range(sequence_count):
            for batch in range(batch_count):
                expected_count = frequency * batch_lengths[sequence, batch]
                means[sequence, batch] = (counts[event, sequence, batch] - expected_count) * scale
                sum_of_squares += means[sequence, batch] ** 2
        results[0, event], results[1, event] = frequency, 0.0
        results[2, event] = sequence_count * batch_count if split_length >= 4 else 0.0
        if split_length < 4 or sum_of_squares < 1e-24:
            continue
        for split in range(split_count):
            start, total = (split % 2) * (batch_count - split_length), 0.0
            for batch in range(split_length):
                total += means[split // 2, start + batch]
            split_means[split] = total / split_length
            for batch in range(split_length):
                splits[split, batch] = means[split // 2, start + batch] - split_means[split]
        grand_mean, between_variance = 0.0, 0.0
        for split_mean in split_means:
            grand_mean += split_mean / split_count
        for split_mean in split_means:
            between_variance += (split_mean - grand_mean) ** 2 / (split_count - 1)
        within_variance, pooled_variance, autocorrelation_time, min_pair_sum = 0.0, 0.0, -1.0, np.inf
        for lag in range(0, split_length - 1, 2):
            even_sum, odd_sum = 0.0, 0.0  # Sums of products at `lag` and `lag + 1`.
            for split in range(split_count):
                series, lagged = splits[split], splits[split, lag:]
                for batch in range(len(lagged) - 1):
                    even_sum += series[batch] * lagged[batch]
                    odd_sum += series[batch] * lagged[batch + 1]
                even_sum += series[len(lagged) - 1] * lagged[len(lagged) - 1]
            if lag == 0:
                within_variance = even_sum / (split_count * (split_length - 1))
                pooled_variance = even_sum / splits.size + between_variance + 1e-300
            even_rho = 1.0 if lag == 0 else 1 - (within_variance - even_sum / splits.size) / pooled_variance
            pair_sum = even_rho + 1 - (within_variance - odd_sum / splits.size) / pooled_variance
            if pair_sum <= 0 or lag + 4 >= split_length:
                autocorrelation_time += even_rho if even_rho > 0 or pair_sum >= 0 else 0.0
                break
            min_pair_sum = min(min_pair_sum, pair_sum)
            autocorrelation_time += 2 * min_pair_sum
        effective_batches = min(splits.size / max(autocorrelation_time, 0.5), sequence_count * batch_count)
        results[1, event] = sum_of_squares / (sequence_count * batch_count - 1) / effective_batches
        results[2, event] = effective_batches
