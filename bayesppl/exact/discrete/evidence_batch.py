"""Multithreaded evaluation of one circuit for many rows of evidence."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from bayesppl.exact.contraction.semirings import LOG_UNDERFLOW_THRESHOLD, UNDERFLOW_THRESHOLD, compute_log
from bayesppl.exact.contraction.sum_product import FactorValues
from bayesppl.exact.discrete.circuit import Circuit
from bayesppl.utils.executors import get_core_count

# Above this total tensor size, row-vectorized tensors exceed the cache, and single steps already vectorize well.
MAX_VECTORIZED_PLAN_SIZE = 30_000
FLOPS_PER_TASK = 2 * 10**7
MAX_ROWS_PER_TASK = 2048


def find_unique_rows(
    columns: Sequence[np.ndarray], sizes: Sequence[int], row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Deduplicate rows of integer codes by packing each row into a mixed-radix key.

    Args:
        columns: One array (row,) for each column, with codes from -1 to its size minus 1.
        sizes: Number of non-negative codes in each column.
        row_count: Number of rows, which is needed if there are no columns.

    Returns:
        The unique rows with shape (column, unique row), and the inverse indices with shape (row,).
    """
    keys, key_range = np.zeros(row_count, np.int64), 1
    for column, size in zip(columns, sizes, strict=True):
        if key_range * (size + 1) >= 2**62:
            unique_keys, keys = np.unique(keys, return_inverse=True)
            key_range = len(unique_keys)
            if key_range == row_count:
                break
        keys *= size + 1
        keys += column
        key_range *= size + 1
    unique_keys, inverse = np.unique(keys, return_inverse=True)
    representatives: np.ndarray | slice = slice(None)
    if len(unique_keys) == row_count:
        inverse = np.arange(row_count)
    else:
        representatives = np.empty(len(unique_keys), np.int64)
        representatives[inverse] = np.arange(row_count)
    codes = np.empty((len(columns), len(unique_keys)), np.int16 if max(sizes, default=0) < 2**15 else np.int32)
    for target, column in zip(codes, columns, strict=True):
        target[:] = column[representatives]
    return codes, inverse


class EvidenceBatch:
    """Rows of point evidence for one circuit.

    The compiled kernels are used for any row count, so that rounding does not depend on how rows are chunked.

    Args:
        circuit: A circuit that contains `names`.
        names: The variable of each evidence column.
        codes: State indices with shape (column, row); -1 leaves the variable's indicator unchanged.
        max_bytes: Memory budget, which limits the thread count.
    """

    def __init__(self, circuit: Circuit, names: Sequence[str], codes: np.ndarray, max_bytes: int) -> None:
        self._contraction = contraction = circuit.contraction
        self._circuit, self._codes = circuit, codes
        self._observed_factors = np.array([circuit.variable_indices[name] for name in names], np.int64)
        self._row_count = codes.shape[1]
        self._is_vectorized = (
            contraction.is_unconditioned and sum(contraction.plan.tensor_sizes) <= MAX_VECTORIZED_PLAN_SIZE
        )
        self._chunk_size = min(MAX_ROWS_PER_TASK, max(1, FLOPS_PER_TASK // max(1, contraction.flop_count)))
        self._thread_count = max(1, min(get_core_count(), max_bytes // contraction.plan.peak_bytes))

    def compute_marginals(
        self, factor_values: FactorValues, factor_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log totals (row,) and the concatenated marginals (row, entry) of `factor_indices`."""
        log_totals, marginals = zip(
            *self._map_chunks(lambda rows: self._evaluate_chunk(factor_values, factor_indices, rows, None)), strict=True
        )
        return np.concatenate(log_totals), np.concatenate(marginals)

    def compute_expected_counts(
        self, factor_values: FactorValues, factor_indices: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log totals (row,) and the sum of the marginals (entry,), weighted by `counts` (row,)."""
        log_totals, sums = zip(
            *self._map_chunks(lambda rows: self._evaluate_chunk(factor_values, factor_indices, rows, counts[rows])),
            strict=True,
        )
        return np.concatenate(log_totals), np.sum(sums, axis=0)[0]

    def _map_chunks[Result](self, task: Callable[[slice], Result]) -> Iterator[Result]:
        """Apply `task` to each chunk of rows. Chunk boundaries, and hence rounding, do not depend on the core count."""
        chunks = [slice(start, start + self._chunk_size) for start in range(0, self._row_count, self._chunk_size)]
        if len(chunks) == 1 or self._thread_count == 1:
            yield from map(task, chunks)
        else:
            with ThreadPoolExecutor(self._thread_count) as pool:
                yield from pool.map(task, chunks)

    def _evaluate_chunk(
        self, factor_values: FactorValues, factor_indices: np.ndarray, rows: slice, counts: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        codes = np.ascontiguousarray(self._codes[:, rows])
        marginals = np.zeros((codes.shape[1] if counts is None else 1, self._contraction.count_entries(factor_indices)))
        totals = np.zeros(codes.shape[1])
        if self._is_vectorized:
            self._contraction.compiled_plan.compute_batch_marginals(
                factor_values.values, factor_indices, self._observed_factors, codes, counts, totals, marginals
            )
        pending_rows = np.flatnonzero(totals <= UNDERFLOW_THRESHOLD)
        if self._is_vectorized and len(pending_rows) and self._is_underflow_impossible(factor_values):
            pending_rows = pending_rows[:0]
        log_totals = compute_log(totals) + factor_values.log_scale
        for row in pending_rows:
            log_totals[row], row_marginals = self._contraction.compute_marginals(
                self._apply_row_evidence(factor_values, codes[:, row]), factor_indices, True
            )
            if counts is None:
                marginals[row] = row_marginals
            else:
                marginals += counts[row] * row_marginals
        return log_totals, marginals

    def _is_underflow_impossible(self, factor_values: FactorValues) -> bool:
        """Return whether every nonzero term exceeds the underflow threshold, so that a zero total is exact."""
        log_values = factor_values.compute_log_values()
        min_log_values = np.minimum.reduceat(
            np.where(log_values > -np.inf, log_values, 0), self._contraction.factor_offsets[:-1]
        )
        return bool(min_log_values.sum() > LOG_UNDERFLOW_THRESHOLD + 1)

    def _apply_row_evidence(self, factor_values: FactorValues, codes: np.ndarray) -> FactorValues:
        values = factor_values.values.copy()
        for factor, code in zip(self._observed_factors.tolist(), codes.tolist(), strict=True):
            if code >= 0:
                indicator_slice = self._circuit.get_factor_slice(factor)
                values[indicator_slice] = 0.0
                values[indicator_slice.start + code] = 1.0
        return replace(factor_values, values=values)
