"""The decoded `cases` and `data` of a scenario."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bayesppl.spec.ir.evidence import Evidence


@dataclass(frozen=True, eq=False)
class Cases:
    """Independent instances of the whole network, for parameter learning.

    Attributes:
        columns: For each variable, the state index in each case, with -1 for a missing value. A variable without
            a
            column is missing in every case.
        counts: The frequency of each case.
    """

    columns: Mapping[str, np.ndarray]
    counts: np.ndarray


@dataclass(frozen=True, eq=False)
class Levels:
    """A categorical column: row r has `labels[codes[r]]`. Labels are in order of first appearance."""

    labels: tuple[str, ...]
    codes: np.ndarray


@dataclass(frozen=True, eq=False)
class Data:
    """The decoded data table. Every array has the axis (row,).

    Attributes:
        row_count: The number of rows.
        numbers: The covariates that are NumericValue inputs.
        levels: The other covariates, and the columns that define groups.
        observed_elements: By variable name and then by column, the element that each cell of the column observes.
        row_counts: The number of replicates that each row stands for, or None for 1. See `spec.row_counts`.
    """

    row_count: int
    numbers: Mapping[str, np.ndarray]
    levels: Mapping[str, Levels]
    observed_elements: Mapping[str, Mapping[str, np.ndarray]]
    row_counts: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Observations:
    """The evidence on the elements of a plated variable, from `data` and `observe`.

    Attributes:
        values: The state index or number of each element, with NaN where it has no point evidence.
        partial: The SetEvidence, LikelihoodEvidence or IntervalEvidence of other elements, by element index.
    """

    values: np.ndarray
    partial: Mapping[int, Evidence]
