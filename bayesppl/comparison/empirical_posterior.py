"""The empirical distribution of trusted draws, behind the interface of an exact posterior."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.draws.layout import ArraySpec, Draws, ElementId, Layout
from bayesppl.errors import NoExactAnswerError
from bayesppl.exact.posterior import MostProbable, Posterior, StateProbabilities
from bayesppl.spec.quantities import Quantity
from bayesppl.spec.scenario import Scenario


class EmpiricalMarginal:
    """A NumericMarginal on the values that are not NaN."""

    def __init__(self, values: FloatArray, is_integer: bool) -> None:
        self._sorted, self.integer = np.sort(values[~np.isnan(values)]), is_integer
        self.undefined_probability = 1 - len(self._sorted) / len(values)
        self.mean = float(self._sorted.mean()) if len(self._sorted) else None
        self.sd = float(self._sorted.std()) if len(self._sorted) else None

    def cdf(self, x: ArrayLike) -> Any:
        """Return the empirical CDF. Beyond the extreme draws, a tail decays like a Cauchy distribution's."""
        points, count, median = np.asarray(x, float), len(self._sorted), self.quantile(0.5)
        lowest, highest = self._sorted[0], self._sorted[-1]
        with np.errstate(all="ignore"):
            tails = max(highest - lowest, self.integer) / np.abs(points - median) / count
        tails, inner = np.minimum(tails, 1 / count), np.searchsorted(self._sorted, points, side="right") / count
        return np.where(points < lowest, tails, np.where(points > highest, 1 - tails, inner))[()]

    def quantile(self, q: ArrayLike) -> Any:
        positions = np.ceil(np.asarray(q, float) * len(self._sorted)).astype(np.intp) - 1
        return self._sorted[positions.clip(0, len(self._sorted) - 1)]

    def density(self, x: ArrayLike) -> Any:
        """Return a count's relative frequency, or a histogram estimate of a density."""
        points = np.asarray(x, float)
        width = 1.0 if self.integer else float(np.ptp(self.quantile([0.25, 0.75]))) * len(self._sorted) ** -0.2
        return np.diff(np.searchsorted(self._sorted, [points - width / 2, points + width / 2]), axis=0)[0] / (
            len(self._sorted) * width
        )


class EmpiricalPosterior(Posterior):
    """The posterior that `draws` estimate. Its Monte Carlo error is not part of `error`.

    Args:
        scenario: The scenario that the draws are of.
        layout: Its arrays.
        draws: The trusted draws, with the derived quantities that they determine.
        available: The elements that `draws` contain.
    """

    log_evidence = math.nan

    def __init__(self, scenario: Scenario, layout: Layout, draws: Draws, available: Container[ElementId]) -> None:
        self.scenario, self._layout, self._draws, self._available = scenario, layout, draws, available
        self.method = f"{len(draws):,} reference draws"
        self._marginals: dict[ElementId, StateProbabilities | EmpiricalMarginal] = {}

    def __getitem__(self, name: str) -> Any:
        array, position = self._locate_element(name)
        if position is not None:
            return self._get_marginal(array, position)
        return {
            array.format_key(position) if array.is_table else array.axes[0][position[0]]: self._get_marginal(
                array, position
            )
            for position in np.ndindex(array.fixed_values.shape)
            if not math.isnan(array.fixed_values[position]) or ElementId(array.name, position) in self._available
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    @cached_property
    def _keys(self) -> list[str]:
        """The query keys of which the draws contain an element."""
        located = ((key, *self._locate_element(key)) for key in self.scenario.query_keys)
        return [
            key
            for key, array, position in located
            if any(
                ElementId(array.name, item) in self._available
                for item in (array.free_positions if position is None else [position])
            )
        ]

    def _locate_element(self, key: str) -> tuple[ArraySpec, tuple[int, ...] | None]:
        """Return the array of `key` and the position in it, which is None if `key` has several elements."""
        variable, element_index, is_table, cell = self.scenario.resolve_quantity(key)
        array = self._layout[f"{variable.name}.p" if is_table else variable.name]
        return array, cell or ((element_index,) if element_index is not None else None if array.axes else ())

    def _get_values(self, array: ArraySpec, position: tuple[int, ...]) -> FloatArray:
        if not math.isnan(array.fixed_values[position]):
            return np.full(len(self._draws), array.fixed_values[position])
        if ElementId(array.name, position) not in self._available:
            raise NoExactAnswerError(f"the reference lacks {array.format_key(position)}")
        return np.asarray(self._draws[ElementId(array.name, position)], float)

    def _get_marginal(self, array: ArraySpec, position: tuple[int, ...]) -> StateProbabilities | EmpiricalMarginal:
        element = ElementId(array.name, position)
        if element not in self._marginals:
            values = self._get_values(array, position)
            self._marginals[element] = (
                _count_states(values, array.states)
                if array.states
                else EmpiricalMarginal(values, not array.is_continuous)
            )
        return self._marginals[element]

    def joint_tables(self, groups: Sequence[Sequence[str]]) -> Sequence[np.ndarray | None]:
        tables = []
        for group in groups:
            elements = [(array, position or ()) for array, position in map(self._locate_element, group)]
            shape = tuple(len(array.states) for array, _ in elements)
            cells = np.ravel_multi_index([self._get_values(*element).astype(np.intp) for element in elements], shape)
            tables.append(np.bincount(cells, minlength=math.prod(shape)).reshape(shape) / len(cells))
        return tables

    def most_probable(self, names: Sequence[str] | None = None) -> MostProbable:
        raise NoExactAnswerError("the most probable state is not estimated from reference draws")

    @cached_property
    def _arrays(self) -> Mapping[str, np.ndarray]:
        """Every array of the layout, with zeros for the elements that the draws lack."""
        arrays = dict(self._draws.arrays)
        for name, array in self._layout.items():
            if name not in arrays:
                arrays[name] = np.zeros((len(self._draws), *array.fixed_values.shape), int if array.states else float)
        for (name, position), values in self._draws.elements.items():
            np.moveaxis(arrays[name], 0, -1)[position] = values
        return arrays

    def _draw_quantities(
        self, quantities: Sequence[Quantity], count: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        indices = rng.integers(len(self._draws), size=count)
        return [self._arrays[item.variable.name + ".p" * item.is_table][indices] for item in quantities]


def _count_states(values: FloatArray, states: Sequence[str]) -> StateProbabilities:
    defined = values[~np.isnan(values)].astype(np.intp)
    frequencies = np.bincount(defined, minlength=len(states)) / max(len(defined), 1)
    probabilities = StateProbabilities(zip(states, frequencies.tolist(), strict=True))
    probabilities.undefined_probability = 1 - len(defined) / len(values)
    return probabilities
