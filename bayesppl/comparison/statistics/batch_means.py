"""Streaming batch-means estimation of event frequencies, in memory that is constant in the draw count."""

from typing import NamedTuple

import numpy as np

from bayesppl.comparison.array_types import FloatArray, IntArray
from bayesppl.comparison.draws.layout import Draws
from bayesppl.comparison.statistics import kernels
from bayesppl.comparison.statistics.events import EventSet
from bayesppl.utils.jit import compile_kernel

MAX_SEQUENCES = 8
MIN_DRAWS_PER_SEQUENCE = 32
TARGET_BATCH_COUNT = 400
MIN_BATCHES_PER_SEQUENCE = 16


class FrequencyEstimates(NamedTuple):
    """Estimates from `draw_count` draws. The arrays have the axis (event,)."""

    draw_count: int
    frequency: FloatArray
    effective_draws: FloatArray
    effective_batches: FloatArray

    @property
    def effective_visits(self) -> FloatArray:
        """The effective count of the event or of its complement, whichever is rarer."""
        return self.effective_draws * np.minimum(self.frequency, 1 - self.frequency)


def choose_sequence_count(draws: Draws) -> int:
    """Return the sequence count for chains that will not be continued, and can therefore be concatenated."""
    return max(1, min(draws.chain_count, MAX_SEQUENCES, len(draws) // MIN_DRAWS_PER_SEQUENCE))


class BatchMeansAccumulator:
    """Counts events in a fixed number of batches. When a sequence is full, the batch size doubles.

    A sequence is normally one chain. Numerous, short or restarted chains are concatenated into sequences, where a
    difference between chains appears as autocorrelation between batches.
    """

    def __init__(self, events: EventSet, sequence_count: int, initial_draw_count: int) -> None:
        """Size the batches for a first analysis after a total of `initial_draw_count` draws."""
        self.sequence_count = sequence_count
        batch_count = max(TARGET_BATCH_COUNT // sequence_count, MIN_BATCHES_PER_SEQUENCE)
        self.batch_size = max(1, -(-initial_draw_count // (sequence_count * batch_count)))
        self._events = events
        # Axes (event, sequence, batch). Doubling keeps the batches in use within 0.7 to 1.4 times `batch_count`.
        self._counts = np.zeros((len(events.exact), sequence_count, 2 * round(0.7 * batch_count)), np.int32)
        self._sequence_lengths = np.zeros(sequence_count, np.int64)

    @property
    def draw_count(self) -> int:
        return int(self._sequence_lengths.sum())

    def add_draws(self, sequence: int, codes: IntArray, start: int, stop: int) -> None:
        """Append the draws `start:stop` of `codes[quantity, draw]` to `sequence`."""
        length = int(self._sequence_lengths[sequence])
        while length + stop - start > self.batch_size * self._counts.shape[2]:
            self._merge_adjacent_batches()
        first_batch, offset = divmod(length, self.batch_size)
        batch_edges = np.clip(np.arange(start - offset, stop + self.batch_size, self.batch_size), start, stop)
        events, count_events = self._events, compile_kernel(kernels.count_events)
        count_events(
            codes, batch_edges, *events.packed_groups, events.is_cumulative, self._counts, sequence, first_batch
        )
        self._sequence_lengths[sequence] += stop - start

    def compute_batch_lengths(self) -> IntArray:
        """Return the number of draws in each batch in use, with axes (sequence, batch)."""
        batch_starts = np.arange(0, self._sequence_lengths.max(), self.batch_size)
        return np.clip(self._sequence_lengths[:, None] - batch_starts, 0, self.batch_size)

    def get_batch_counts(self, event_index: int) -> IntArray:
        """Return an event's count in each batch in use, with axes (sequence, batch)."""
        return self._counts[event_index, :, : -(-self._sequence_lengths.max() // self.batch_size)]

    def compute_estimates(self) -> FrequencyEstimates:
        results = np.empty((3, len(self._counts)))
        compile_kernel(kernels.compute_batch_statistics)(self._counts, self.compute_batch_lengths(), results)
        frequency, variance, effective_batches = results
        draw_count = self.draw_count
        effective_draws = np.full(len(frequency), float(draw_count))
        np.divide(frequency * (1 - frequency), variance, out=effective_draws, where=variance > 0)
        return FrequencyEstimates(draw_count, frequency, np.minimum(effective_draws, draw_count), effective_batches)

    def _merge_adjacent_batches(self) -> None:
        merged_count = self._counts.shape[2] // 2
        self._counts[:, :, :merged_count] = self._counts[:, :, 0::2] + self._counts[:, :, 1::2]
        self._counts[:, :, merged_count:] = 0
        self.batch_size *= 2
