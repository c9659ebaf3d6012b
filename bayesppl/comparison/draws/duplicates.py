"""Removal of chains that repeat another, as when all chains get the same seed. They would inflate the ESS."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from bayesppl.comparison.draws.layout import Draws

MAX_INSPECTED_BUFFERS = 16
MAX_INSPECTED_DRAWS = 4096
MIN_CHANGE_COUNT = 40  # Chains that change less often may coincide by chance.


def drop_duplicate_chains(draws: Draws) -> Draws:
    """Return `draws` without each chain that equals an earlier one."""
    if draws.chain_count == 1:
        return draws
    prefix = slice(min(draws.chain_lengths[0], MAX_INSPECTED_DRAWS))
    key_buffer = max(draws.buffers[:MAX_INSPECTED_BUFFERS], key=lambda values: _count_changes(values[prefix]))
    chains = [slice(start, stop) for start, stop in pairwise(np.cumsum([0, *draws.chain_lengths]).tolist())]
    first_chains, is_kept = dict[int, slice](), []
    for chain in chains:
        key_values = key_buffer[chain][:MAX_INSPECTED_DRAWS]
        first = first_chains.setdefault(hash(key_values.tobytes()), chain)
        is_kept.append(
            first is chain
            or _count_changes(key_values) < MIN_CHANGE_COUNT
            or not all(np.array_equal(values[first], values[chain]) for values in draws.buffers)
        )
    if all(is_kept):
        return draws
    selected = draws.select_draws(np.flatnonzero(np.repeat(is_kept, draws.chain_lengths)))
    return replace(selected, chain_lengths=tuple(np.compress(is_kept, draws.chain_lengths).tolist()))


def _count_changes(values: np.ndarray) -> int:
    return int((values[1:] != values[:-1]).any(axis=tuple(range(1, values.ndim))).sum())
