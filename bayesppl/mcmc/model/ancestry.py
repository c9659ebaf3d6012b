"""The ancestors of selected elements, at the level of single elements."""

from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from bayesppl.mcmc.model.cpds import split_by_cpd
from bayesppl.mcmc.model.expressions import ExpressionCompiler
from bayesppl.spec.components import is_recurrent
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.plates import count_elements
from bayesppl.spec.ir.variables import Variable, iter_expressions
from bayesppl.spec.scenario import Scenario

# For each variable, a mask with axes (element,). A scalar has one element.
type ElementMasks = dict[str, np.ndarray]


def mark_ancestors(
    scenario: Scenario,
    components: Sequence[Sequence[Variable]],
    seeds: Mapping[str, np.ndarray],
    indivisible_names: Container[str] = (),
) -> ElementMasks:
    """Return the elements in `seeds`, and all that they depend on.

    Args:
        scenario: The scenario.
        components: The result of `sort_components` for the variables that are not set by `do`.
        seeds: A mask for every variable in `components`.
        indivisible_names: The variables of which all elements are marked if one is.
    """
    masks = {name: mask.copy() for name, mask in seeds.items()}
    for component in reversed(components):
        cycle_names = {variable.name for variable in component} if is_recurrent(component) else set()
        previous_count = 0
        while (count := sum(masks[variable.name].sum() for variable in component)) > previous_count:
            previous_count = count
            for variable in reversed(component):
                if variable.name in indivisible_names:
                    masks[variable.name] |= masks[variable.name].any()
                for reference, indices in _iter_input_elements(scenario, variable, masks[variable.name]):
                    if reference.kind == "previous" and reference.name in cycle_names:
                        masks[reference.name][: np.max(indices) + 1] = True
                    elif reference.name in masks:
                        masks[reference.name][indices] = True
    return masks


def _iter_input_elements(
    scenario: Scenario, variable: Variable, mask: np.ndarray
) -> Iterator[tuple[Reference, np.ndarray]]:
    """Yield each reference of `variable` to a variable, with the indices that the elements in `mask` read."""
    if not mask.any():
        return
    indices = np.flatnonzero(mask.reshape(count_elements(variable.plates), -1).any(axis=1)) if variable.plates else None
    for cpd, compiler in split_by_cpd(variable, ExpressionCompiler(scenario, {}, variable.plates, indices)):
        yield from compiler.iter_input_elements(cpd.given, iter_expressions(cpd))
