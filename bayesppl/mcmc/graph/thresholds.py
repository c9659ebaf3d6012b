"""Binary search for the state at which a comparison changes value, which makes change points linear in the rows."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

# The equivalent comparison after its operands are swapped.
SWAPPED_COMPARISONS = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


def find_threshold_indices(comparison: str, row_values: NDArray, levels: NDArray) -> tuple[NDArray[np.intp], bool]:
    """Locate the level at which `row_value <comparison> level` changes value, for each row.

    Args:
        comparison: A key of `SWAPPED_COMPARISONS`.
        row_values: The left operands, of any shape.
        levels: The right operands, shape (state,), in non-decreasing order.

    Returns:
        Indices into `levels`, shaped like `row_values`, and the value of the comparison below those indices.
    """
    side: Literal["left", "right"] = "right" if comparison in ("LT", "GE") else "left"
    value_below = comparison in ("GT", "GE")
    nan_index = 0 if value_below else len(levels)  # Every comparison with NaN is false.
    return np.where(np.isnan(row_values), nan_index, np.searchsorted(levels, row_values, side)), value_below
