"""Tracing of change points without a table of rows by states.

In `year < change`, each row distinguishes only the states of `change` below its threshold from the others. The
comparison therefore gets a batch axis of length 2 whose element ids are the thresholds. Cumulative sums over the rows
later give the log density of each state.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesppl.mcmc.graph.thresholds import SWAPPED_COMPARISONS, find_threshold_indices
from bayesppl.mcmc.tracing.arrays import BatchAxis, TracedArray

MIN_THRESHOLD_STATES = 8


class ThresholdSource(NamedTuple):
    """The source of a batch axis on which 0 means that the element's state is below the threshold, and 1 not."""

    element_id: int


def match_threshold_comparison(op_name: str, operands: Sequence[TracedArray]) -> TracedArray | None:
    """Trace the comparison of a constant array with a non-decreasing function of one discrete scalar.

    Returns:
        The result on a `ThresholdSource` axis, or None if the operation does not have this form.
    """
    if op_name not in SWAPPED_COMPARISONS:
        return None
    constant, monotonic = operands
    if constant.batch_axes:
        op_name, constant, monotonic = SWAPPED_COMPARISONS[op_name], monotonic, constant
    if constant.batch_axes or constant.data.size < 2 or len(monotonic.batch_axes) != 1:
        return None
    (axis,), levels = monotonic.batch_axes, monotonic.data.ravel()
    if axis.element_ids.ndim or len(levels) != axis.size or axis.size < MIN_THRESHOLD_STATES:
        return None
    if not (np.diff(levels) >= 0).all():
        return None
    thresholds, value_below = find_threshold_indices(op_name, constant.data, levels)
    outcomes = np.array([value_below, not value_below]).reshape(2, *[1] * constant.core_ndim)
    threshold_axis = BatchAxis(ThresholdSource(int(axis.element_ids)), 2, thresholds)
    return TracedArray(np.broadcast_to(outcomes, (2, *constant.core_shape)), (threshold_axis,))
