"""Expansion of a noisy-MAX CPD, of which noisy-OR is the binary case, to a full table."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def compute_noisy_max_table(effects: Sequence[NDArray[np.float64]], leak: NDArray[np.float64]) -> NDArray[np.float64]:
    """Tabulate the most severe of independent effects. States are ordered from most to least severe.

    The recurrence has no subtraction, so small probabilities keep their relative precision.

    Args:
        effects: For each parent, the distribution of its effect, with axes (parent state, state).
        leak: The distribution of the leak term, with axes (state,).

    Returns:
        P(state | parents), with axes (*parent states, state).
    """
    table = leak
    for effect in effects:
        partial_table = table[..., None, :]
        table = partial_table * (effect + _compute_survival(effect)) + _compute_survival(partial_table) * effect
    return table


def _compute_survival(distribution: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return P(state index > k) for each k along the last axis."""
    survival = np.zeros_like(distribution)
    survival[..., :-1] = np.cumsum(distribution[..., :0:-1], axis=-1)[..., ::-1]
    return survival
