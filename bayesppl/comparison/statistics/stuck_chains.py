"""Detection of chains in which a quantity is constant. ESS cannot detect them: it equals the chain length."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesppl.comparison.array_types import BoolArray, FloatArray, IntArray
from bayesppl.comparison.statistics.quantities import Quantity

# If all quantities are constant, each one whose mode has a probability below 1 - MIN_UNCERTAINTY is unverified.
MIN_UNCERTAINTY = 1e-5
FALSE_DETECTION_RATE = 0.001


class StuckChainResult(NamedTuple):
    """Totals over chains, with the axis (quantity,).

    Attributes:
        varying_chains: The number of chains in which the quantity changed its code.
        stuck_chains: The number of chains in which it was constant although that is improbable.
        expected_exits: Over the constant chains, the expected count of other codes under independent sampling.
    """

    varying_chains: FloatArray
    stuck_chains: FloatArray
    expected_exits: FloatArray


class StuckChainDetector:
    """Tracks the minimum and maximum code of each quantity in each chain."""

    def __init__(self, quantities: Sequence[Quantity]) -> None:
        probabilities = [quantity.code_probabilities for quantity in quantities]
        self.chain_count = 0
        self._code_offsets = np.cumsum([0, *map(len, probabilities)])[:-1, None]
        self._exit_probabilities = np.maximum(1 - np.concatenate(probabilities), 0.0)
        self._is_uncertain = np.array([1 - row.max() > MIN_UNCERTAINTY for row in probabilities])
        # P(no exit) <= exp(-expected exits), with a Bonferroni correction over the quantities.
        self._max_expected_exits = math.log(len(quantities) / FALSE_DETECTION_RATE)
        self._completed_result = StuckChainResult(*np.zeros((3, len(quantities))))
        self._min_codes = self._max_codes = np.zeros((len(quantities), 0), np.int64)
        self._chain_lengths = np.zeros(0, np.int64)

    def start_chains(self, chain_count: int) -> None:
        """Close the current chains and start `chain_count` new ones."""
        self._completed_result = self.compute_result()
        self._min_codes = np.full((len(self._code_offsets), chain_count), np.iinfo(np.int64).max)
        self._max_codes = np.zeros_like(self._min_codes)
        self._chain_lengths = np.zeros(chain_count, np.int64)
        self.chain_count += chain_count

    def add_draws(self, codes: IntArray, first_chain: int, chain_starts: IntArray) -> None:
        """Add `codes[quantity, draw]`. The draws from `chain_starts[k]` on continue chain `first_chain + k`."""
        chains = slice(first_chain, first_chain + len(chain_starts))
        min_codes, max_codes = self._min_codes[:, chains], self._max_codes[:, chains]
        np.minimum(min_codes, np.minimum.reduceat(codes, chain_starts, axis=1), out=min_codes)
        np.maximum(max_codes, np.maximum.reduceat(codes, chain_starts, axis=1), out=max_codes)
        self._chain_lengths[chains] += np.diff(chain_starts, append=codes.shape[1])

    def compute_result(self) -> StuckChainResult:
        is_varying = self._min_codes < self._max_codes
        exits = ~is_varying * self._exit_probabilities[self._code_offsets + self._max_codes] * self._chain_lengths
        current_result = is_varying.sum(axis=1), (exits > self._max_expected_exits).sum(axis=1), exits.sum(axis=1)
        return StuckChainResult(*map(np.add, self._completed_result, current_result, strict=True))

    def find_unverified_quantities(self) -> BoolArray:
        """Return a mask of the quantities that are constant in every chain although they should have varied."""
        varying_chains, _, expected_exits = self.compute_result()
        is_unverified = (varying_chains == 0) & (expected_exits > self._max_expected_exits)
        return is_unverified if varying_chains.any() else is_unverified | self._is_uncertain
