"""The lowered model: nodes, their conditional distributions, and the factors of the joint density."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np

from bayesppl.spec.ir.evidence import Evidence
from bayesppl.spec.ir.expressions import Expression, Reference, iter_external_functions, iter_references
from bayesppl.spec.ir.external import ExternalFunction
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.variables import (
    DeterministicCPD,
    DirichletCPD,
    Distribution,
    ExpressionCPD,
    ParametricCPD,
    TabularCPD,
    iter_expressions,
)

ElementKey = tuple[str, int]
ElementIndices = Mapping[str, np.ndarray]

SCALAR_INDEX = np.zeros(1, dtype=np.intp)
EMPTY_INDEX = np.zeros(0, dtype=np.intp)


@dataclass(frozen=True, eq=False)
class LoweredCPD:
    """A conditional distribution with deterministic parents inlined.

    Attributes:
        cpd: The distribution, with one row for each combination of selector values.
        selectors: Expressions that give the row index along each parent axis.
        selector_sizes: The length of each parent axis.
        table_name: For a DirichletCPD, the node that holds its table as stick-breaking fractions.
        zero_scale: For a ParametricCPD whose scale may be zero: the scale, and the location of the point mass there.
    """

    cpd: TabularCPD | DirichletCPD | ExpressionCPD | ParametricCPD | DeterministicCPD
    selectors: tuple[Expression, ...] = ()
    selector_sizes: tuple[int, ...] = ()
    table_name: str = ""
    zero_scale: tuple[Expression, Expression] | None = None

    @property
    def expressions(self) -> tuple[Expression, ...]:
        """The selectors and all other expressions."""
        return (*self.selectors, *iter_expressions(self.cpd), *(self.zero_scale or ()))

    def map_expressions(self, function: Callable[[Expression], Expression]) -> LoweredCPD:
        """Return the CPD with `function` applied to each of `expressions`."""
        cpd, zero_scale = self.cpd, self.zero_scale and (function(self.zero_scale[0]), function(self.zero_scale[1]))
        if isinstance(cpd, ExpressionCPD):
            cpd = replace(cpd, rows=tuple(tuple(map(function, row)) for row in cpd.rows))
        elif isinstance(cpd, ParametricCPD):
            rows = (Distribution(row.family, {k: function(x) for k, x in row.parameters.items()}) for row in cpd.rows)
            cpd = replace(cpd, rows=tuple(rows))
        elif isinstance(cpd, DeterministicCPD):
            cpd = DeterministicCPD(function(cpd.expression))
        return replace(self, cpd=cpd, selectors=tuple(map(function, self.selectors)), zero_scale=zero_scale)

    @cached_property
    def functions(self) -> frozenset[ExternalFunction]:
        """The external functions that the CPD calls."""
        return frozenset(function for item in iter_expressions(self.cpd) for function in iter_external_functions(item))

    @cached_property
    def inputs(self) -> tuple[Reference, ...]:
        """The variables and data columns that the selectors and the expressions read."""
        return tuple(
            dict.fromkeys(reference for expression in self.expressions for reference in iter_references(expression))
        )

    @cached_property
    def variables(self) -> tuple[Reference, ...]:
        """The inputs that are nodes, including the table node."""
        variables = tuple(reference for reference in self.inputs if reference.kind != "column")
        return (*variables, Reference(self.table_name)) if self.table_name else variables


@dataclass(frozen=True, eq=False)
class Node:
    """A variable, as a vector of elements.

    Attributes:
        name: The variable's name. An auxiliary node has a suffix after `NAME_SEPARATOR`.
        cpds: Empty under an intervention. In a sequence, the CPD of row 0 and then that of the other rows.
        known_values: The value of each element, or NaN if it is unknown.
        plate: The plate that indexes the elements, or None for a scalar.
        support: The values, if they are finitely many. For a categorical variable, the state indices.
        is_integer: Whether the values are integers, which includes state indices.
        is_categorical: Whether the variable has named states.
        evidence: By element, evidence that does not determine its value.
        counts: The number of repeated observations that each element represents.
        table_shape: For a table node, (row count, state count).
        component_count: If nonzero, the elements are vectors of this length, with one of `cpds` per component.
    """

    name: str
    cpds: tuple[LoweredCPD, ...]
    known_values: np.ndarray
    plate: str | None = None
    support: range | None = None
    is_integer: bool = False
    is_categorical: bool = False
    evidence: Mapping[int, Evidence] = field(default_factory=dict)
    counts: np.ndarray | None = None
    table_shape: tuple[int, ...] = ()
    component_count: int = 0

    @property
    def is_table(self) -> bool:
        """Whether the elements are the stick-breaking fractions of a Dirichlet table."""
        return bool(self.table_shape)

    @property
    def size(self) -> int:
        return len(self.known_values)

    @cached_property
    def unknown_mask(self) -> np.ndarray:
        return np.isnan(self.known_values)

    @cached_property
    def is_latent(self) -> bool:
        """Whether no element has a known value."""
        return bool(self.unknown_mask.all())

    @cached_property
    def is_deterministic(self) -> bool:
        return any(isinstance(lowered_cpd.cpd, DeterministicCPD) for lowered_cpd in self.cpds)

    @cached_property
    def improper_mask(self) -> np.ndarray:
        """Which elements are unknown and have an improper prior."""
        mask = np.zeros(self.size, dtype=bool)
        for lowered_cpd, element_indices in self.split_by_cpd(self.all_indices):
            if isinstance(cpd := lowered_cpd.cpd, ParametricCPD) and not FAMILIES[cpd.rows[0].family].is_proper:
                mask[element_indices] = self.unknown_mask[element_indices]
        return mask

    @cached_property
    def has_point_masss(self) -> bool:
        """Whether the variable is continuous with point masses, so that it cannot be integrated over."""
        cpds = (lowered_cpd.cpd for lowered_cpd in self.cpds)
        return any(row.point_mass is not None for cpd in cpds if isinstance(cpd, ParametricCPD) for row in cpd.rows)

    @cached_property
    def all_indices(self) -> np.ndarray:
        return np.arange(self.size)

    def find_masked_indices(self, mask: np.ndarray) -> np.ndarray:
        """Return the indices where `mask` is true. A full mask gives `all_indices`, which callers test by identity."""
        return self.all_indices if mask.all() else np.flatnonzero(mask)

    def split_by_cpd(self, element_indices: np.ndarray) -> list[tuple[LoweredCPD, np.ndarray]]:
        """Group the sorted `element_indices` by their CPD."""
        if self.component_count:
            components = element_indices % self.component_count
            return [(self.cpds[k], element_indices[components == k]) for k in np.unique(components).tolist()]
        initial_count = int(len(element_indices) > 0 and element_indices[0] == 0)
        groups = (
            [element_indices[:initial_count], element_indices[initial_count:]]
            if len(self.cpds) == 2
            else [element_indices] * len(self.cpds)
        )
        return [(lowered_cpd, group) for lowered_cpd, group in zip(self.cpds, groups, strict=True) if len(group)]


@dataclass(frozen=True, eq=False)
class LoweredModel:
    """A scenario in the form that the planner and the rules use.

    Attributes:
        nodes: The nodes, in topological order.
        columns: Numeric constants with axes (element,), by name.
        reductions: For each derived quantity with long sums, its expression in references of the kind "total".
        truncated_supports: The finite range over which each count without a fixed support is summed.
        defined_elements: Barren elements on whose valid parameters the model is conditioned.
        is_rational: Whether the plans are evaluated in rational arithmetic.
    """

    nodes: Mapping[str, Node]
    columns: Mapping[str, np.ndarray]
    truncated_supports: dict[str, range] = field(default_factory=dict)
    reductions: Mapping[str, Expression] = field(default_factory=dict)
    defined_elements: ElementIndices = field(default_factory=dict)
    is_rational: bool = False

    def require_defined(self, element_indices: ElementIndices) -> LoweredModel:
        """Return the model given that these barren elements, and so their ancestors, have valid parameters."""
        return replace(self, defined_elements=element_indices)

    def get_domain(self, name: str) -> range:
        """Return the values over which an integer variable is summed."""
        return self.nodes[name].support or self.truncated_supports[name]

    def get_parent_indices(self, child: Node, reference: Reference, element_indices: np.ndarray) -> np.ndarray:
        """Return the parent element that each of the child's `element_indices` reads.

        A scalar parent or a constant gather gives one index, and a whole table node all of its indices.
        """
        if reference.kind == "total":
            return self.nodes[reference.name].all_indices
        if reference.index is not None:
            indices = reference.index.values
            return indices[element_indices] if indices.ndim else indices[None]
        parent = self.nodes[reference.name]
        if parent.is_table and parent is not child:
            return np.arange(parent.size)
        if parent.plate is None:
            return SCALAR_INDEX
        return element_indices - 1 if reference.kind == "previous" else element_indices

    def condition_on_values(self, values: Mapping[ElementKey, int]) -> LoweredModel:
        """Return the model in which the given elements are observed."""
        nodes = dict(self.nodes)
        for (name, element_index), value in values.items():
            known_values = nodes[name].known_values.copy()
            known_values[element_index] = value
            nodes[name] = replace(nodes[name], known_values=known_values)
        return replace(self, nodes=nodes, truncated_supports=dict(self.truncated_supports))


class FactorKind(Enum):
    """What a factor contributes for its elements."""

    DENSITY = auto()
    MASS = auto()  # The probability of evidence that does not determine the value.
    VALIDITY = auto()  # The indicator that a leaf among `defined_elements` has valid parameters.
    PREDICTION = auto()  # A queried leaf element, which is not part of the joint density.


@dataclass(frozen=True, eq=False)
class Factor:
    """A vectorized factor: one scalar factor for each of some elements of a node.

    Attributes:
        kind: What the factor contributes.
        node: The node that it belongs to.
        lowered_cpd: The CPD of these elements.
        element_indices: The sorted elements.
        input_indices: For each variable that the factor reads, the result of `LoweredModel.get_parent_indices`.
        columns: The data columns that it reads, with axes (element,).
        counts: The exponent of each scalar factor, or None for 1.
        bounds: Interval evidence: lower and upper bounds with axes (element,).
        weights: Set or likelihood evidence: sorted values, and their weights with axes (value, element).
    """

    kind: FactorKind
    node: Node
    lowered_cpd: LoweredCPD
    element_indices: np.ndarray
    input_indices: Mapping[Reference, np.ndarray]
    columns: Mapping[str, np.ndarray]
    counts: np.ndarray | None = None
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    weights: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def self_reference(self) -> Reference:
        """The reference to the factor's own variable."""
        return Reference(self.node.name)


def build_factor(
    model: LoweredModel,
    kind: FactorKind,
    node: Node,
    lowered_cpd: LoweredCPD,
    element_indices: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray] | None = None,
    weights: tuple[np.ndarray, np.ndarray] | None = None,
) -> Factor:
    """Build the factor of `kind` for the sorted `element_indices` of `node`."""
    references = (*lowered_cpd.variables, Reference(node.name)) if kind is FactorKind.DENSITY else lowered_cpd.variables
    input_indices = {reference: model.get_parent_indices(node, reference, element_indices) for reference in references}
    columns = {
        reference.name: model.columns[reference.name][element_indices]
        for reference in lowered_cpd.inputs
        if reference.kind == "column"
    }
    counts = None if node.counts is None else node.counts[element_indices]
    return Factor(kind, node, lowered_cpd, element_indices, input_indices, columns, counts, bounds, weights)


def slice_factor(model: LoweredModel, factor: Factor, positions: np.ndarray) -> Factor:
    """Return `factor` restricted to the given `positions` among its elements."""
    bounds = factor.bounds and (factor.bounds[0][positions], factor.bounds[1][positions])
    weights = factor.weights and (factor.weights[0], factor.weights[1][:, positions])
    sliced = build_factor(
        model, factor.kind, factor.node, factor.lowered_cpd, factor.element_indices[positions], bounds, weights
    )
    return sliced if factor.counts is None else replace(sliced, counts=factor.counts[positions])


def has_aliased_inputs(factor: Factor, references: Collection[Reference]) -> bool:
    """Return whether some element of `factor` reads one input element through two of `references`."""
    indices_by_name: dict[str, list[np.ndarray]] = {}
    for reference in references:
        indices_by_name.setdefault(reference.name, []).append(factor.input_indices[reference])
    return any(
        not np.diff(np.sort(np.broadcast_arrays(*indices), axis=0), axis=0).all()
        for indices in indices_by_name.values()
        if len(indices) > 1
    )


def convert_to_slice(indices: np.ndarray) -> np.ndarray | slice:
    """Return sorted, distinct `indices` as a slice if they are contiguous, which indexes many times faster."""
    is_contiguous = len(indices) and indices[-1] - indices[0] == len(indices) - 1
    return slice(indices[0], indices[-1] + 1) if is_contiguous else indices


def find_indices(sorted_values: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the position of each of `values` in `sorted_values`, or -1 if it is absent."""
    if not len(sorted_values):
        return np.full(len(values), -1)
    if sorted_values[-1] - sorted_values[0] == len(sorted_values) - 1:
        positions = values - sorted_values[0] if sorted_values[0] else values
        if positions.min(initial=0) == 0 and positions.max(initial=0) < len(sorted_values):
            return positions
        return np.where((positions >= 0) & (positions < len(sorted_values)), positions, -1)
    positions = np.minimum(np.searchsorted(sorted_values, values), len(sorted_values) - 1)
    return np.where(sorted_values[positions] == values, positions, -1)


def group_connected_factors(names: Mapping[Factor, Sequence[str]]) -> list[list[Factor]]:
    """Partition factors into connected components by shared `names`. Factors with no names form one component."""
    # Union-find with path compression. Importing SciPy's DisjointSet would take longer than a small solve.
    parents: dict[str, str] = {}

    def find_root(name: str) -> str:
        while parents.setdefault(name, name) != name:
            parents[name] = name = parents[parents[name]]
        return name

    for first, *others in filter(None, names.values()):
        for other in others:
            parents[find_root(other)] = find_root(first)
    components: dict[str | None, list[Factor]] = {}
    for factor, factor_names in names.items():
        components.setdefault(find_root(factor_names[0]) if factor_names else None, []).append(factor)
    return list(components.values())
