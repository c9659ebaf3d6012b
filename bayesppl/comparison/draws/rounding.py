"""Detection of the finite precision at which another program stored its draws."""

from typing import Literal, NamedTuple

import numpy as np

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.draws.layout import Draws, Layout

MAX_INSPECTED_DRAWS = 500
MAX_INSPECTED_VALUES = 20_000
MIN_DIGITS = 6  # Stan and JAGS print six significant digits. Coarser rounding counts as sampler error.
MAX_DIGITS = 9


class Rounding(NamedTuple):
    """Rounding to `digits` significant digits or decimals, or to single precision."""

    kind: Literal["significant digits", "decimals", "single precision"]
    digits: int = 0

    def __str__(self) -> str:
        return f"{self.digits} {self.kind}" if self.digits else self.kind

    @property
    def absolute_error(self) -> float:
        """A bound on the part of the error that does not scale with the value."""
        return {"decimals": 10.0**-self.digits, "single precision": 1e-37}.get(self.kind, 0.0)

    @property
    def max_exact_integer(self) -> float:
        """The magnitude up to which integers are unchanged."""
        return {"significant digits": 10.0**self.digits, "single precision": 2.0**24}.get(self.kind, np.inf)

    def find_cell_edges(self, values: FloatArray, directions: FloatArray) -> FloatArray:
        """Return the upper (direction 1) or lower (-1) end of the interval that rounds like each value."""
        rounded = self.round_values(values)
        inside, outside = values, values + directions * (2e-5 * np.abs(values) + 2 * self.absolute_error)
        for _ in range(32):
            middle = (inside + outside) / 2
            is_inside = np.abs(self.round_values(middle) - rounded) <= 1e-14 * np.abs(rounded)
            inside, outside = np.where(is_inside, middle, inside), np.where(is_inside, outside, middle)
        return inside

    def round_values(self, values: FloatArray) -> FloatArray:
        with np.errstate(all="ignore"):
            if self.kind == "single precision":
                return values.astype(np.float32).astype(float)
            if self.kind == "decimals":
                return np.round(values, self.digits)
            scale = 10.0 ** (self.digits - 1 - np.floor(np.log10(np.abs(values))))
            return np.where(np.isfinite(scale), np.round(values * scale) / scale, values)


_CANDIDATES = (
    *(Rounding("significant digits", digits) for digits in range(MIN_DIGITS, MAX_DIGITS + 1)),
    *(Rounding("decimals", digits) for digits in range(MIN_DIGITS, MAX_DIGITS + 1)),
    Rounding("single precision"),
)


def detect_rounding(draws: Draws, layout: Layout) -> dict[str, Rounding]:
    """Return, for each numeric array that has one, the coarsest rounding that leaves its draws unchanged."""
    roundings = {}
    for name, values in (*draws.arrays.items(), *((element.name, row) for element, row in draws.elements.items())):
        array = layout[name]
        if array.states or name in roundings or not array.free_positions:
            continue
        draw_count = max(1, min(MAX_INSPECTED_DRAWS, MAX_INSPECTED_VALUES // values[:1].size))
        sample = values[:: -(-len(values) // draw_count)].astype(float)
        matches = [
            rounding
            for rounding in _CANDIDATES
            if (array.is_continuous or np.abs(sample).max() >= rounding.max_exact_integer)
            and np.allclose(rounding.round_values(sample), sample, rtol=1e-14, atol=0, equal_nan=True)
        ]
        if matches:
            perturbed = sample * (1 + 1e-3 / np.pi) + 1e-9 / np.pi
            roundings[name] = max(
                matches, key=lambda rounding: np.nansum(np.abs(rounding.round_values(perturbed) - perturbed))
            )
    return roundings
