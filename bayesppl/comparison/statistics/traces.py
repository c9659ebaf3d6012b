"""Running moments of the numeric quantities, and a bounded prefix of the draws for ArviZ diagnostics and plots."""

from collections.abc import Sequence

import numpy as np

from bayesppl.comparison.array_types import FloatArray, IntArray
from bayesppl.comparison.report import MixingDiagnostics
from bayesppl.comparison.statistics.quantities import Quantity, find_numeric_indices
from bayesppl.mcmc import libraries

MAX_STORED_BYTES = 32 * 2**20
MAX_STORED_DRAWS = 100_000
MAX_THINNED_DRAWS = 4000
MIN_DIAGNOSTIC_DRAWS = 8


class TraceRecorder:
    """Stores the first draws of each sequence, and accumulates moments over all draws."""

    def __init__(self, quantities: Sequence[Quantity], sequence_count: int) -> None:
        numeric_indices = find_numeric_indices(quantities)
        self._numeric_rows = {quantity_index: row for row, quantity_index in enumerate(numeric_indices)}
        capacity = min(MAX_STORED_DRAWS, MAX_STORED_BYTES // (len(quantities) + 8 * len(numeric_indices)))
        self._remaining_capacity = [capacity // sequence_count] * sequence_count
        self._chunks: list[list[tuple[IntArray, FloatArray]]] = [[] for _ in range(sequence_count)]
        # Shifting by the median avoids cancellation when the mean is large relative to the standard deviation.
        self._shifts = np.array([np.median(quantities[index].cuts) for index in numeric_indices])
        self._sums, self._sums_of_squares = np.zeros((2, len(numeric_indices)))
        self._defined_counts = np.zeros(len(numeric_indices))

    def add_draws(self, sequence: int, codes: IntArray, values: FloatArray) -> None:
        """Append `codes[quantity, draw]` and `values[numeric quantity, draw]` to `sequence`."""
        if stored_count := min(self._remaining_capacity[sequence], codes.shape[1]):
            self._chunks[sequence].append((codes[:, :stored_count].copy(), values[:, :stored_count].copy()))
            self._remaining_capacity[sequence] -= stored_count
        if len(values):
            with np.errstate(over="ignore", invalid="ignore"):
                deviations = values - self._shifts[:, None]
                if (is_undefined := np.isnan(values)).any():
                    deviations[is_undefined] = 0.0
                self._defined_counts += values.shape[1] - np.count_nonzero(is_undefined, axis=1)
                self._sums += deviations.sum(axis=1)
                self._sums_of_squares += np.einsum("ij,ij->i", deviations, deviations)

    def compute_moments(self, quantity_index: int) -> dict[str, float | None]:
        """Return the sample `mean` and `sd` of a numeric quantity, with None for a value that overflows."""
        row = self._numeric_rows[quantity_index]
        with np.errstate(over="ignore", invalid="ignore"):
            mean_deviation = self._sums[row] / self._defined_counts[row]
            sd = np.sqrt(np.maximum(self._sums_of_squares[row] / self._defined_counts[row] - mean_deviation**2, 0.0))
        moments = {"mean": self._shifts[row] + mean_deviation, "sd": sd}
        return {name: float(value) if np.isfinite(value) else None for name, value in moments.items()}

    def thin_draws(self, quantity_index: int) -> FloatArray:
        """Return at most `MAX_THINNED_DRAWS` evenly spaced stored draws of a numeric quantity."""
        values = self._stack_sequences(quantity_index).ravel()
        values = values[~np.isnan(values)]
        return values[:: -(-len(values) // MAX_THINNED_DRAWS) or 1].copy()

    def compute_mixing_diagnostics(self, quantity_index: int, state: int) -> MixingDiagnostics:
        """Return ArviZ's bulk ESS and rank-normalized R-hat of a numeric quantity, or of the indicator of `state`."""
        sequences, is_numeric = self._stack_sequences(quantity_index), quantity_index in self._numeric_rows
        values = np.nan_to_num(sequences, nan=np.finfo(float).max) if is_numeric else (sequences == state).astype(float)
        if sequences.shape[1] < MIN_DIAGNOSTIC_DRAWS or (values == values[:, :1]).all():
            return MixingDiagnostics(None, None, sequences.size)
        with libraries.suppress_library_warnings(), np.errstate(all="ignore"):
            arviz = libraries.import_arviz()
            # Rank normalization is an affine map of a binary indicator, so the cheaper methods apply.
            ess = float(arviz.ess(values, method="bulk" if is_numeric else "mean"))
            rhat = float(arviz.rhat(values, method="rank" if is_numeric else "split")) if len(values) > 1 else None
        return MixingDiagnostics(ess, rhat, sequences.size)

    def _stack_sequences(self, quantity_index: int) -> np.ndarray:
        """Return the stored draws with axes (sequence, draw), truncated to the shortest sequence."""
        row = self._numeric_rows.get(quantity_index)
        sequences = [
            np.concatenate([codes[quantity_index] if row is None else values[row] for codes, values in chunks])
            for chunks in self._chunks
            if chunks
        ]
        min_length = min(map(len, sequences))
        return np.stack([sequence[:min_length] for sequence in sequences])
