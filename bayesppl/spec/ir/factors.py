"""Undirected factors, which turn a discrete scenario into a Markov network."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class TableFactor:
    """A non-negative table that multiplies the joint distribution of a discrete scenario.

    Attributes:
        scope: The variable names, in axis order. A constant factor has none.
        values: The weights as floats, with axes (*scope states).
        weights: The same cells as Fractions, or as floats that represent their shortest decimal.
    """

    scope: tuple[str, ...]
    values: np.ndarray
    weights: np.ndarray

    @cached_property
    def fractions(self) -> np.ndarray:
        """`values` as an object array of exact Fractions."""
        return convert_to_fractions(self.weights)


def convert_to_fractions(weights: np.ndarray) -> np.ndarray:
    """Return an object array of Fractions, reading each float as its shortest decimal."""
    cells = [Fraction(repr(cell) if isinstance(cell, float) else cell) for cell in weights.ravel().tolist()]
    return np.array(cells, dtype=object).reshape(weights.shape)
