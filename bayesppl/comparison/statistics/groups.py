"""Candidate groups of quantities for joint events, in priority order. A family is a variable with its parents."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.draws.layout import ElementId, Layout
from bayesppl.spec.ir.plates import compute_coordinates
from bayesppl.spec.ir.variables import TabularCPD
from bayesppl.spec.scenario import Scenario

MAX_PAIRED_PARENTS = 6
MAX_QUANTITIES_FOR_ALL_TRIPLES = 8

# Above this many quantities, each of ANCHOR_COUNT anchors is paired only with the next PAIRS_PER_ANCHOR quantities.
MAX_QUANTITIES_FOR_ALL_PAIRS = 40
ANCHOR_COUNT = 200
PAIRS_PER_ANCHOR = 3

# In a large model with plates, all pairs are formed among this many scalars and leading plate elements.
REPRESENTATIVE_COUNT = 24


class Candidate(NamedTuple):
    """Indices of quantities; the keys of a tabular family that contains them, or (); and whether they form a family."""

    members: Sequence[int]
    table_keys: tuple[str, ...] = ()
    is_family: bool = False


def iter_candidates(
    scenario: Scenario, layout: Layout, uncertain_indices: Mapping[ElementId, int]
) -> Iterator[Candidate]:
    """Yield pairs within families, families, other pairs and, in a small model, triples and the set of all."""
    other_scalars = [
        ElementId(name)
        for name in scenario.variables
        if not layout[name].axes and ElementId(name) not in uncertain_indices
    ]
    families = [
        (
            [uncertain_indices[element]] if element in uncertain_indices else [],
            [uncertain_indices[parent] for parent in _iter_parents(scenario, element) if parent in uncertain_indices],
            _get_family_keys(scenario, element.name),
        )
        for element in (*uncertain_indices, *other_scalars)
        if not layout[element.name].is_table
    ]
    families += [
        (
            [],
            [uncertain_indices[ElementId(name)] for name in factor.scope if ElementId(name) in uncertain_indices],
            tuple(factor.scope),
        )
        for factor in scenario.factors
    ]
    for child, parents, keys in families:
        yield from (Candidate(pair, keys) for pair in product(child, parents))
    for child, parents, keys in families:
        yield from (Candidate(pair, keys) for pair in combinations(parents[:MAX_PAIRED_PARENTS], 2))
        if len(child + parents) > 2:
            yield Candidate(child + parents, keys, is_family=True)
    indices = list(uncertain_indices.values())
    if len(indices) <= MAX_QUANTITIES_FOR_ALL_PAIRS:
        yield from map(Candidate, combinations(indices, 2))
        if 2 < len(indices) <= MAX_QUANTITIES_FOR_ALL_TRIPLES:
            yield from map(Candidate, (*combinations(indices, 3), indices))
        return
    if not scenario.is_discrete:
        elements = sorted(uncertain_indices, key=lambda element: element.position)[:REPRESENTATIVE_COUNT]
        yield from map(Candidate, combinations([uncertain_indices[element] for element in elements], 2))
    # A sampler that reuses random numbers most likely correlates consecutive variables. The anchors are a golden-ratio
    # low-discrepancy sequence, so they cover the model evenly even if the budget admits only the first few.
    for anchor in (np.arange(ANCHOR_COUNT) * 0.618034 % 1 * (len(indices) - 1)).astype(int).tolist():
        yield from (Candidate((indices[anchor], other)) for other in indices[anchor + 1 :][:PAIRS_PER_ANCHOR])


def iter_tables(scenario: Scenario) -> Iterator[tuple[str, tuple[str, ...], FloatArray]]:
    """Yield the title, the variables along the axes, and the values of each fixed table over scalar variables."""
    for name, variable in scenario.variables.items():
        if isinstance(variable.cpd, TabularCPD) and name not in scenario.interventions:
            keys = (*(reference.name for reference in variable.cpd.given), name)
            if (
                not any(scenario.variables[key].plate for key in keys if key in scenario.variables)
                and not variable.plate
            ):
                yield name, keys, variable.cpd.values
    for factor in scenario.factors:
        yield f"the factor over {', '.join(factor.scope)}", tuple(factor.scope), factor.values


def _get_family_keys(scenario: Scenario, name: str) -> tuple[str, ...]:
    """Return the parents and name of a tabular variable in a discrete network, or () for any other variable."""
    variable = scenario.variables[name]
    is_tabular = scenario.is_discrete and isinstance(variable.cpd, TabularCPD) and name not in scenario.interventions
    return (*variable.parents, name) if is_tabular else ()


def _iter_parents(scenario: Scenario, element: ElementId) -> Iterator[ElementId]:
    variable = scenario.variables[element.name]
    for reference in variable.inputs:
        if reference.kind not in ("variable", "previous"):
            continue
        if reference.index is not None:
            coordinates = compute_coordinates(variable.axes, np.array(element.position[:1], dtype=int))
            if coordinates.keys() >= set(reference.index.plates):  # An input of a sum is not paired.
                yield ElementId(reference.name, (reference.index.get_values(coordinates).item(),))
        elif scenario.variables[reference.name].plate is None:
            yield ElementId(reference.name)
        else:
            yield ElementId(reference.name, (element.position[0] - (reference.kind == "previous"),))
