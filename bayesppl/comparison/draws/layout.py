"""The layout of one draw of a scenario, and the container for validated draws."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bayesppl.comparison.array_types import FloatArray, IntArray
from bayesppl.spec.ir.evidence import PointEvidence
from bayesppl.spec.ir.variables import DirichletCPD, Variable
from bayesppl.spec.scenario import Scenario


class ElementId(NamedTuple):
    """Identifies one scalar in a draw: a scalar variable, a plate element, or a cell of a Dirichlet table."""

    name: str
    position: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class ArraySpec:
    """Describes one named array in a draw.

    Attributes:
        name: The variable's name, or `NAME.p` for its Dirichlet table.
        variable: The variable that the array belongs to.
        axes: The labels along each axis; empty for a scalar variable.
        fixed_values: Values set by `observe`, `do` or the data, and NaN elsewhere. Has the array's shape.
        is_table: Whether the array is the variable's Dirichlet table.
    """

    name: str
    variable: Variable
    axes: tuple[Sequence[object], ...]
    fixed_values: FloatArray
    is_table: bool = False

    @property
    def states(self) -> tuple[str, ...]:
        """The state names of a categorical array; empty for a numeric one."""
        return () if self.is_table else self.variable.states

    @property
    def plate_axes(self) -> tuple[Sequence[object], ...]:
        """The labels along each plate. They differ from `axes` for a variable with several, which `axes` flattens."""
        return self.axes if self.is_table else tuple(plate.labels for plate in self.variable.axes)

    @property
    def is_continuous(self) -> bool:
        """Whether the values are neither states nor counts."""
        return self.is_table or not (self.variable.states or self.variable.is_integer)

    @cached_property
    def free_positions(self) -> list[tuple[int, ...]]:
        """The positions of the unobserved elements."""
        if not self.axes:
            return [()] if math.isnan(self.fixed_values) else []
        return [tuple(position) for position in np.argwhere(np.isnan(self.fixed_values)).tolist()]

    def format_key(self, position: tuple[int, ...]) -> str:
        """Return the posterior key of an element: `person`, `weather[3]` or `sweater.p.Alex.red`."""
        labels = [str(axis[index]) for axis, index in zip(self.axes, position, strict=True)]
        if self.is_table:
            return ".".join([self.name, *labels])
        return f"{self.name}[{labels[0]}]" if labels else self.name


type Layout = Mapping[str, ArraySpec]


def build_layout(scenario: Scenario) -> Layout:
    """Return the specification of every array that a draw of `scenario` may contain, by name."""
    return {
        array.name: array for variable in scenario.variables.values() for array in _iter_array_specs(scenario, variable)
    }


def _iter_array_specs(scenario: Scenario, variable: Variable) -> Iterator[ArraySpec]:
    name, cpd = variable.name, variable.cpd
    if isinstance(cpd, DirichletCPD):
        axes = (*(reference.states for reference in cpd.given), variable.states)
        yield ArraySpec(f"{name}.p", variable, axes, np.full(cpd.prior.shape, np.nan), is_table=True)
    fixed_values = scenario.observations[name].values if variable.plate else np.array(np.nan)
    if name in scenario.interventions:
        fixed_values = np.full(fixed_values.shape, scenario.interventions[name], float)
    elif isinstance(evidence := scenario.evidence.get(name), PointEvidence):
        fixed_values = np.array(evidence.value, float)
    yield ArraySpec(name, variable, (scenario.get_element_labels(name),) if variable.plate else (), fixed_values)


@dataclass(frozen=True, eq=False)
class Draws:
    """Validated draws, with the chains concatenated along axis 0. States are zero-based indices.

    Attributes:
        arrays: Complete arrays by name, with axes (draw, *array shape).
        elements: Single elements of arrays that are absent from `arrays`, with axis (draw,).
        chain_lengths: The number of draws in each chain.
    """

    arrays: Mapping[str, np.ndarray]
    elements: Mapping[ElementId, np.ndarray]
    chain_lengths: tuple[int, ...]

    @classmethod
    def from_chains(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Build from already valid arrays with axes (chain, draw, ...)."""
        chain_count, draw_count = next(iter(arrays.values())).shape[:2]
        flattened = {name: array.reshape(chain_count * draw_count, *array.shape[2:]) for name, array in arrays.items()}
        return cls(flattened, {}, (draw_count,) * chain_count)

    def __len__(self) -> int:
        return sum(self.chain_lengths)

    def __contains__(self, element: object) -> bool:
        return isinstance(element, ElementId) and (element.name in self.arrays or element in self.elements)

    def __getitem__(self, element: ElementId) -> np.ndarray:
        if element.name not in self.arrays:
            return self.elements[element]
        index: tuple[slice | int, ...] = (slice(None), *element.position)
        return self.arrays[element.name][index]

    @property
    def chain_count(self) -> int:
        return len(self.chain_lengths)

    @property
    def buffers(self) -> list[np.ndarray]:
        """The values of `arrays`, followed by those of `elements`."""
        return [*self.arrays.values(), *self.elements.values()]

    def select_draws(self, indices: slice | IntArray) -> Draws:
        """Return the draws at `indices`, as one chain."""
        count = len(range(len(self))[indices] if isinstance(indices, slice) else indices)
        arrays = {name: values[indices] for name, values in self.arrays.items()}
        return Draws(arrays, {element: values[indices] for element, values in self.elements.items()}, (count,))

    def has_same_variables(self, other: Draws) -> bool:
        return self.arrays.keys() == other.arrays.keys() and self.elements.keys() == other.elements.keys()

    def format_variable_names(self) -> list[str]:
        """Return the names of `arrays` and `elements` for error messages, with zero-based subscripts."""
        return [*self.arrays, *(f"{name}{list(position)}" for name, position in self.elements)]
