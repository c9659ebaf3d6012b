"""Random variables and their conditional probability distributions (CPDs).

Every CPD has `given`, the references whose states select a row. Rows are in C order: the last reference varies fastest.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from bayesppl.spec.ir.expressions import Constant, Expression, Reference, iter_references
from bayesppl.spec.ir.factors import convert_to_fractions
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.plates import Plate, count_elements, list_element_labels


@dataclass(frozen=True, eq=False)
class TabularCPD:
    """A conditional probability table.

    Attributes:
        given: The parents, in axis order.
        values: P(state | parents), with axes (*parent states, state). Read-only; every row sums to 1.
        weights: The cells before normalization, with the same axes: Fractions, or floats that represent their
            shortest decimal.
    """

    given: tuple[Reference, ...]
    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_weights(cls, given: tuple[Reference, ...], weights: np.ndarray) -> Self:
        """Normalize the last axis of `weights`, which must be non-negative with a positive sum in every row."""
        values = np.ascontiguousarray(weights, dtype=np.float64)
        values = values / values.sum(axis=-1, keepdims=True)
        values.flags.writeable = False
        return cls(given, values, weights)

    @cached_property
    def fractions(self) -> np.ndarray:
        """`values` as an object array of exact Fractions."""
        exact_weights = convert_to_fractions(self.weights)
        return exact_weights / exact_weights.sum(axis=-1, keepdims=True)


@dataclass(frozen=True, eq=False)
class UndirectedCPD(TabularCPD):
    """The uniform table of a variable that only factors define. In the partition function each state counts as 1."""


@dataclass(frozen=True, eq=False)
class DecisionCPD(TabularCPD):
    """A decision of an influence diagram. Its uniform table is never used, because `do` must set the decision.

    Attributes:
        information: Names of the variables that are known when the decision is made. They affect no result.
    """

    information: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class NoisyOrCPD:
    """A leaky noisy-OR: P(present) = 1 - (1 - leak) * prod(1 - strength) over the causes that are present.

    State 0 means present, in the effect and in each cause.
    """

    given: tuple[Reference, ...]
    strengths: tuple[Fraction, ...]
    leak: Fraction


@dataclass(frozen=True, eq=False)
class DirichletCPD:
    """A table whose rows are independently Dirichlet(prior + counts), shared by all elements of a plate.

    Attributes:
        given: The parents, in axis order.
        prior: Pseudo-counts, with axes (*parent states, state).
        counts: Counts with the same axes, from the cases that are complete in the scope of every Dirichlet table.
            The remaining cases are `Scenario.incomplete_cases`.
    """

    given: tuple[Reference, ...]
    prior: np.ndarray
    counts: np.ndarray


@dataclass(frozen=True, eq=False)
class UnfittedCPD:
    """A table to be estimated by EM from incomplete cases. Preprocessing replaces it with a TabularCPD."""

    given: tuple[Reference, ...]


@dataclass(frozen=True, eq=False)
class ExpressionCPD:
    """A table whose cell `rows[row_index][state_index]` is an expression.

    A state omitted in the spec has 1 minus the other cells. The posterior density is zero wherever a cell is
    negative or a row does not sum to 1.
    """

    given: tuple[Reference, ...]
    rows: tuple[tuple[Expression, ...], ...]


@dataclass(frozen=True)
class Distribution:
    """A member of `FAMILIES[family]`, with an expression for every parameter of one parameterization."""

    family: str
    parameters: Mapping[str, Expression]

    @property
    def support_bounds(self) -> tuple[float, float]:
        """Inclusive bounds on the values that hold for all values of the parents."""
        lower, upper = self.exact_support_bounds
        return float(lower), float(upper)

    @property
    def exact_support_bounds(self) -> tuple[Fraction | float, Fraction | float]:
        """`support_bounds`, without rounding a bound that is a constant parameter."""
        family = FAMILIES[self.family]
        candidates: list[list[Fraction | float]] = [
            [limit, *(bound.value for bound in bounds if isinstance(bound, Constant))]
            for limit, bounds in zip(family.support_bounds, self.bound_expressions, strict=True)
        ]
        lower, upper = max(candidates[0]), min(candidates[1])
        if family.is_discrete:
            return -(-lower // 1) if lower > -np.inf else lower, upper // 1 if upper < np.inf else upper
        return lower, upper

    @property
    def bound_expressions(self) -> tuple[list[Expression], list[Expression]]:
        """The parameters that bound the values from below, and those that bound them from above."""
        return FAMILIES[self.family].select_bounds(self.parameters)

    @property
    def point_mass(self) -> float | None:
        """The value with positive probability of a continuous distribution, if it has one."""
        if (point_mass := FAMILIES[self.family].point_mass) is None:
            return None
        low, high = self.support_bounds
        return low if isinstance(point_mass, str) else point_mass if low <= point_mass <= high else None


@dataclass(frozen=True, eq=False)
class ParametricCPD:
    """One distribution per row. The families may differ, but are either all discrete or all continuous."""

    given: tuple[Reference, ...]
    rows: tuple[Distribution, ...]


@dataclass(frozen=True, eq=False)
class MultivariateCPD:
    """A member of `MULTIVARIATE_FAMILIES[family]`, over the variable's `event_plate`.

    Each parameter has one expression per entry, in C order. The expressions range over the variable's `plates`.
    """

    family: str
    parameters: Mapping[str, tuple[Expression, ...]]
    given: tuple[Reference, ...] = ()


@dataclass(frozen=True, eq=False)
class DeterministicCPD:
    """The value of an expression. If the variable has the states `yes` and `no`, true is state 0."""

    expression: Expression
    given: tuple[Reference, ...] = ()


@dataclass(frozen=True, eq=False)
class UtilityCPD(DeterministicCPD):
    """A utility of an influence diagram.

    Attributes:
        table_parents: The parents of the table from which `expression` was built, in axis order.
        table_cells: That table's cells in C order. Empty if the utility was given as an expression.
    """

    table_parents: tuple[Reference, ...] = ()
    table_cells: tuple[Fraction, ...] = ()


ConditionalDistribution = (
    TabularCPD
    | NoisyOrCPD
    | DirichletCPD
    | UnfittedCPD
    | ExpressionCPD
    | MultivariateCPD
    | ParametricCPD
    | DeterministicCPD
)


def iter_expressions(cpd: ConditionalDistribution) -> Iterator[Expression]:
    """Yield the root of every expression in `cpd`."""
    if isinstance(cpd, ExpressionCPD):
        for row in cpd.rows:
            yield from row
    elif isinstance(cpd, ParametricCPD):
        for distribution in cpd.rows:
            yield from distribution.parameters.values()
    elif isinstance(cpd, MultivariateCPD):
        for entries in cpd.parameters.values():
            yield from entries
    elif isinstance(cpd, DeterministicCPD):
        yield cpd.expression


def collect_inputs(cpd: ConditionalDistribution) -> tuple[Reference, ...]:
    """Return the distinct inputs of `cpd`: `given`, followed by the references in its expressions."""
    references = [reference for expression in iter_expressions(cpd) for reference in iter_references(expression)]
    return tuple(dict.fromkeys((*cpd.given, *references))) if references else cpd.given


@dataclass(frozen=True, eq=False)
class Variable:
    """A categorical or numeric random variable.

    Attributes:
        name: Unique within a scenario.
        states: The state names of a categorical variable, whose value is a state index. Empty for a numeric one.
        cpd: The distribution given the parents.
        plates: The axes along which the elements are conditionally independent, unless they form a sequence.
        initial_cpd: The distribution of element 0 of a sequence.
        is_integer: Whether a numeric variable takes integer values only.
        support: The values of an integer variable, if they are a constant finite range.
        event_plate: The axis of the components of a multivariate variable, which follows `plates`.
    """

    name: str
    states: tuple[str, ...]
    cpd: ConditionalDistribution
    plates: tuple[Plate, ...] = ()
    initial_cpd: ConditionalDistribution | None = None
    is_integer: bool = False
    support: range | None = None
    event_plate: Plate | None = None

    @property
    def axes(self) -> tuple[Plate, ...]:
        """`plates`, followed by `event_plate` if there is one. Elements are numbered in C order over these."""
        return self.plates if self.event_plate is None else (*self.plates, self.event_plate)

    @property
    def plate(self) -> str | None:
        """The names of `axes` joined by commas, which identifies the set of elements; None for a scalar."""
        return ",".join([plate.name for plate in self.axes]) if self.plates or self.event_plate else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each of `axes`."""
        return tuple(plate.size for plate in self.axes)

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one draw from the distribution: empty unless it is multivariate."""
        return self.shape[len(self.plates) :]

    @property
    def size(self) -> int:
        """The number of elements: 1 for a scalar."""
        return count_elements(self.axes)

    @cached_property
    def element_labels(self) -> Sequence[int] | Sequence[str]:
        """The label of each element; empty for a scalar."""
        return list_element_labels(self.axes)

    @cached_property
    def distributions(self) -> tuple[Distribution, ...]:
        """The rows of `initial_cpd` and `cpd`, where those are parametric."""
        return tuple(row for cpd in (self.initial_cpd, self.cpd) if isinstance(cpd, ParametricCPD) for row in cpd.rows)

    @cached_property
    def atoms(self) -> tuple[float, ...]:
        """The values of a continuous variable that have positive probability in some row."""
        return tuple(
            dict.fromkeys(point_mass for row in self.distributions if (point_mass := row.point_mass) is not None)
        )

    @cached_property
    def inputs(self) -> tuple[Reference, ...]:
        """The distinct inputs of `cpd` and `initial_cpd`."""
        inputs = collect_inputs(self.cpd)
        return inputs if self.initial_cpd is None else tuple(dict.fromkeys(inputs + collect_inputs(self.initial_cpd)))

    @cached_property
    def parents(self) -> tuple[str, ...]:
        """The names of the input variables, excluding previous-row inputs. For a TabularCPD, in axis order."""
        return tuple({reference.name: None for reference in self.inputs if reference.kind == "variable"})
