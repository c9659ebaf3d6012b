"""The factors of the spec's joint density and the derived quantities that a set of draws determines."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bayesppl.comparison.array_types import FloatArray, IntArray
from bayesppl.comparison.draws.layout import Draws, ElementId, Layout
from bayesppl.comparison.spec_logp import CPDEvaluator, Points, iter_cpd_segments
from bayesppl.spec.ir.variables import ConditionalDistribution, DeterministicCPD, DirichletCPD, TabularCPD, Variable
from bayesppl.spec.scenario import Scenario

# Above this many observed elements, a factor keeps an evenly spaced subset and the rows with extreme values.
MAX_OBSERVED_ELEMENTS = 32
MAX_EXTREME_COLUMNS = 8


class SpecFactor(NamedTuple):
    """One CPD, applied to some elements of its variable.

    Attributes:
        variable: The child variable.
        cpd: Its CPD on these elements.
        element_indices: Flat indices into the variable's array.
        names: The arrays with unobserved elements on which the factor depends, the child first.
        is_partial: Whether some observed elements are omitted.
    """

    variable: Variable
    cpd: ConditionalDistribution
    element_indices: IntArray
    names: tuple[str, ...]
    is_partial: bool


class FactorModel:
    """Completes draws with observed and derived values, and evaluates the factors whose inputs are then known.

    Attributes:
        computed_names: The derived variables that the draws lack but determine, in topological order.
        complete_names: The arrays of which every element is observed, drawn or computed.
        densities: The evaluable stochastic factors. A discrete network's tables are left to their exact joints.
        relations: The evaluable deterministic factors of variables that are not computed.
    """

    def __init__(
        self,
        scenario: Scenario,
        layout: Layout,
        available: Container[ElementId],
        is_partly_undefined: Callable[[str], bool],
    ) -> None:
        self.scenario, self.layout, self._available = scenario, layout, available
        self.complete_names = {name for name in layout if all(self._iter_availability(name))}
        self.computed_names: list[str] = []
        self._required_names = {name for name, array in layout.items() if array.is_table} & self.complete_names
        factors: list[SpecFactor] = []
        for name, variable in scenario.variables.items():
            if name in scenario.interventions or (scenario.is_discrete and isinstance(variable.cpd, TabularCPD)):
                continue
            input_names = _list_input_names(variable)
            segments = list(iter_cpd_segments(variable, layout[name].fixed_values.size))
            if not self.complete_names.issuperset(input_names):
                continue
            # NaN has no state index or truth value, so it would not propagate through an expression.
            is_discrete = not layout[name].is_continuous
            if any(map(is_partly_undefined, [*input_names, *[name] * is_discrete])):
                continue
            if name in self.complete_names:
                factors += [self._build_factor(variable, cpd, indices) for cpd, indices in segments if len(indices)]
            elif all(isinstance(cpd, DeterministicCPD) for cpd, _ in segments):
                self.computed_names.append(name)
                self.complete_names.add(name)
            else:
                continue
            self._required_names.update([name, *input_names])
        self.densities = [factor for factor in factors if factor.names and not isinstance(factor.cpd, DeterministicCPD)]
        self.relations = [factor for factor in factors if factor.names and isinstance(factor.cpd, DeterministicCPD)]

    def __contains__(self, element: object) -> bool:
        """Return whether completed draws contain `element`."""
        return element in self._available or (isinstance(element, ElementId) and element.name in self.complete_names)

    @property
    def values_per_draw(self) -> int:
        """The number of values that completing one draw and evaluating its factors produces."""
        computed_size = sum(self.layout[name].fixed_values.size for name in self.computed_names)
        return computed_size + sum(len(factor.element_indices) for factor in (*self.densities, *self.relations))

    def complete_draws(self, draws: Draws, names: Container[str] | None = None) -> Draws:
        """Add the arrays that the factors read or, if given, the complete arrays among `names`."""
        arrays = dict(draws.arrays)
        required_names = self._required_names if names is None else {n for n in self.complete_names if n in names}
        for name in required_names - arrays.keys() - set(self.computed_names):
            array = self.layout[name]
            arrays[name] = np.broadcast_to(array.fixed_values, (len(draws), *array.fixed_values.shape))
            if array.free_positions:
                arrays[name] = arrays[name].copy()
                for position in array.free_positions:
                    np.moveaxis(arrays[name], 0, -1)[position] = draws[ElementId(name, position)]
        self.compute_derived(arrays, len(draws), draws.elements)
        return Draws(arrays, draws.elements, draws.chain_lengths)

    def compute_derived(
        self, arrays: dict[str, np.ndarray], draw_count: int, supplied: Mapping[ElementId, np.ndarray] | None = None
    ) -> None:
        """Set `arrays[name]` for each of `computed_names`. Elements in `supplied` keep their values."""
        for name in self.computed_names:
            variable, shape = self.scenario.variables[name], self.layout[name].fixed_values.shape
            arrays[name] = np.zeros((draw_count, *shape))
            flat_values = arrays[name].reshape(draw_count, -1)
            is_recursive = any(reference.name == name and reference.kind == "previous" for reference in variable.inputs)
            for cpd, indices in iter_cpd_segments(variable, flat_values.shape[1]):
                for subset in indices[:, None] if is_recursive else [indices]:
                    with np.errstate(all="ignore"):
                        evaluator = CPDEvaluator(self.scenario, variable, cpd, subset, arrays)
                        flat_values[:, subset] = evaluator.compute_derived_values()
        for element, values in (supplied or {}).items():
            if element.name in self.computed_names:
                np.moveaxis(arrays[element.name], 0, -1)[element.position] = values

    def evaluate_factor(self, factor: SpecFactor, points: Points) -> FloatArray:
        """Return the log density, or a derived value minus its expression, with axes (draw, element)."""
        values = points[factor.variable.name]
        values = values.reshape(len(values), -1)[:, factor.element_indices]
        evaluator = CPDEvaluator(self.scenario, factor.variable, factor.cpd, factor.element_indices, points)
        with np.errstate(all="ignore"):
            if isinstance(factor.cpd, DeterministicCPD):
                return values - evaluator.compute_derived_values()
            return np.broadcast_to(evaluator.compute_log_density(values), values.shape)

    def _iter_availability(self, name: str) -> Iterator[bool]:
        return (ElementId(name, position) in self._available for position in self.layout[name].free_positions)

    def _build_factor(self, variable: Variable, cpd: ConditionalDistribution, indices: IntArray) -> SpecFactor:
        names = tuple(
            name for name in (variable.name, *_list_input_names(variable)) if self.layout[name].free_positions
        )
        fixed_values = self.layout[variable.name].fixed_values.ravel()
        observed = indices[~np.isnan(fixed_values[indices])]
        if len(observed) <= MAX_OBSERVED_ELEMENTS or isinstance(cpd, DeterministicCPD):
            return SpecFactor(variable, cpd, indices, names, False)
        numbers = self.scenario.data.numbers if self.scenario.data and variable.plate == "row" else {}
        columns = [numbers[reference.name] for reference in variable.inputs if reference.name in numbers]
        selected = np.linspace(0, len(observed) - 1, MAX_OBSERVED_ELEMENTS // 2).astype(int).tolist()
        for column in (fixed_values, *columns[:MAX_EXTREME_COLUMNS]):
            selected += [column[observed].argmin(), column[observed].argmax()]
        return SpecFactor(variable, cpd, np.union1d(np.setdiff1d(indices, observed), observed[selected]), names, True)


def _list_input_names(variable: Variable) -> list[str]:
    """Return the other arrays that the CPDs of `variable` read."""
    names = [reference.name for reference in variable.inputs if reference.kind not in ("column", "row")]
    if isinstance(variable.cpd, DirichletCPD):
        names.append(f"{variable.name}.p")
    return [name for name in dict.fromkeys(names) if name != variable.name]
