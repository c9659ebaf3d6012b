"""Locates the parameter values at which the most probable state changes, by Brent's method."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bayesppl.analysis.sweep.points import TIE_TOLERANCE, SweepPoint
from bayesppl.analysis.sweep.records import ModeChange
from bayesppl.errors import BayespplError


class StateProbabilityFunction(NamedTuple):
    """One variable's state probabilities as a function of the swept parameter."""

    name: str
    states: tuple[str, ...]
    evaluate_point: Callable[[float], SweepPoint]

    def compute_probabilities(self, value: float) -> np.ndarray:
        point = self.evaluate_point(value)
        if point.error:
            raise point.error
        return self.extract_probabilities(point)

    def extract_probabilities(self, point: SweepPoint) -> np.ndarray:
        return point.align_values({self.name: self.states})


def find_mode_changes(function: StateProbabilityFunction, grid: list[float], table: np.ndarray) -> Iterator[ModeChange]:
    """Yield the changes between adjacent grid values with different modes. Ties and failed points are skipped.

    `table` has axes (grid value, state).
    """
    order = np.argsort(grid, kind="stable")
    is_near_top = table[order] >= table[order].max(axis=1, keepdims=True) - TIE_TOLERANCE
    rows = order[is_near_top.sum(axis=1) == 1]
    modes = table[rows].argmax(axis=1)
    for k in np.flatnonzero(np.diff(modes)):
        yield from _find_crossings(function, grid[rows[k]], grid[rows[k + 1]], modes[k], modes[k + 1])


def _find_crossings(
    function: StateProbabilityFunction, low: float, high: float, previous_mode: int, next_mode: int
) -> list[ModeChange]:
    from scipy.optimize import brentq

    def compute_difference(value: float) -> float:
        probabilities = function.compute_probabilities(value)
        return float(probabilities[previous_mode] - probabilities[next_mode])

    try:
        value = brentq(compute_difference, low, high, xtol=1e-300, rtol=1e-14, disp=False)
        root_probabilities = function.compute_probabilities(value)
    except BayespplError:
        return list(_find_integer_crossings(function, low, high, previous_mode, next_mode))
    root_mode = int(root_probabilities.argmax())
    if (
        root_probabilities[root_mode]
        > max(root_probabilities[previous_mode], root_probabilities[next_mode]) + TIE_TOLERANCE
    ):
        return _find_crossings(function, low, value, previous_mode, root_mode) + _find_crossings(
            function, value, high, root_mode, next_mode
        )
    rounded, tied_probability = float(f"{value:.13g}"), float(root_probabilities[next_mode])
    return [
        ModeChange(
            function.name,
            rounded,
            function.states[previous_mode],
            function.states[next_mode],
            tied_probability,
            low,
            high,
        )
    ]


def _find_integer_crossings(
    function: StateProbabilityFunction, low: float, high: float, previous_mode: int, next_mode: int
) -> Iterator[ModeChange]:
    """Bisect an integer parameter down to two adjacent values, or to a value with no answer."""
    middle = (low + high) // 2
    point = function.evaluate_point(middle) if low < middle < high else None
    if point is None or point.error:
        yield ModeChange(
            function.name, None, function.states[previous_mode], function.states[next_mode], None, low, high
        )
        return
    mode = int(function.extract_probabilities(point).argmax())
    if mode != previous_mode:
        yield from _find_integer_crossings(function, low, middle, previous_mode, mode)
    if mode != next_mode:
        yield from _find_integer_crossings(function, middle, high, mode, next_mode)
