"""Continuous variables with point masses (atoms), such as a grade that is exactly 4 with positive probability.

An observation at a point mass has positive probability under the rows that have it, and probability zero under a
density, so it rules out the other rows. Densities are then taken with respect to Lebesgue measure plus a unit mass at
each such point.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from bayesppl.spec.ir.evidence import PointEvidence, RepeatedEvidence
from bayesppl.spec.ir.expressions import Constant, Expression, Operation, Reference, StateLookup
from bayesppl.spec.ir.variables import ParametricCPD, Variable
from bayesppl.spec.query import PointMassObservation
from bayesppl.spec.scenario import Scenario


class PointMassConstraint(NamedTuple):
    """The elements `element_indices` of a variable are observed at `point_mass`, so `condition` holds for each."""

    condition: Expression
    element_indices: np.ndarray
    point_mass: float


def build_row_indicator(given: Sequence[Reference], is_selected: Sequence[bool]) -> Expression:
    """Return the expression that is 1 where the states of `given` select a row with `is_selected`, and else 0."""
    if all(is_selected) or not any(is_selected):
        return Constant(Fraction(is_selected[0]))
    (parent, *others), stride = given, len(is_selected) // len(given[0].states)
    blocks = [tuple(is_selected[start : start + stride]) for start in range(0, len(is_selected), stride)]
    terms: list[Expression] = []
    for block in filter(any, dict.fromkeys(blocks)):
        indicator = StateLookup(parent, tuple(Fraction(other == block) for other in blocks))
        terms.append(indicator if all(block) else Operation("and", (indicator, build_row_indicator(others, block))))
    return reduce(lambda left, right: Operation("or", (left, right)), terms)


def _get_known_values(scenario: Scenario, variable: Variable) -> np.ndarray:
    """Return the observed or set value of each element, with NaN for an unknown one."""
    if variable.name in scenario.interventions:
        return np.full(variable.size, float(scenario.interventions[variable.name]))
    if variable.plate is not None:
        return scenario.observations[variable.name].values
    evidence = scenario.evidence.get(variable.name)
    return np.array([evidence.value if isinstance(evidence, PointEvidence) else np.nan], dtype=float)


def _get_known_states(scenario: Scenario, variable: Variable, parent: Reference) -> np.ndarray:
    """Return the state index of `parent` for each element of `variable`, with NaN where it is unknown."""
    values = np.array([np.nan])
    if parent.kind == "column" and variable.plate == "row" and scenario.data is not None:
        levels = scenario.data.levels[parent.name]
        values = np.array([parent.states.index(label) for label in levels.labels], dtype=float)[levels.codes]
    elif parent.kind == "variable":
        source = scenario.variables[parent.name]
        if parent.index is None and source.plate in (None, variable.plate):
            values = _get_known_values(scenario, source) - (source.support.start if source.support else 0)
    return np.broadcast_to(values, variable.size)


def iter_point_mass_constraints(scenario: Scenario, variable: Variable) -> Iterator[PointMassConstraint]:
    """Yield the constraints that the observations of `variable` at its atoms put on its parents.

    A point mass is an ordinary value for an element whose observed parents rule it out, or in `impossible_atoms`.
    """
    if not variable.atoms or variable.name in scenario.interventions:
        return
    evidence, values = scenario.evidence.get(variable.name), _get_known_values(scenario, variable)
    is_initial = (np.arange(variable.size) == 0) & (variable.initial_cpd is not None)
    for (cpd, is_governed), point_mass in product(
        ((variable.initial_cpd, is_initial), (variable.cpd, ~is_initial)), variable.atoms
    ):
        if not isinstance(cpd, ParametricCPD) or all(
            has_point_mass := [row.point_mass == point_mass for row in cpd.rows]
        ):
            continue
        is_at_point_mass = (values == point_mass) | (
            isinstance(evidence, RepeatedEvidence) and point_mass in evidence.values
        )
        known_states = [_get_known_states(scenario, variable, parent) for parent in cpd.given]
        is_possible = np.zeros(variable.size, dtype=bool)
        for states in np.argwhere(np.reshape(has_point_mass, [len(parent.states) for parent in cpd.given])):
            matches = [np.isnan(known) | (known == state) for known, state in zip(known_states, states, strict=True)]
            is_possible |= np.all(matches, axis=0)
        excluded = (
            item for item in scenario.impossible_atoms if (item.name, item.value) == (variable.name, point_mass)
        )
        is_possible[[item.element_index for item in excluded]] = False
        if len(indices := np.flatnonzero(is_governed & is_at_point_mass & is_possible)):
            yield PointMassConstraint(build_row_indicator(cpd.given, has_point_mass), indices, point_mass)


def list_point_mass_observations(scenario: Scenario) -> list[PointMassObservation]:
    """Return the observations that have a PointMassConstraint."""
    return [
        PointMassObservation(name, element_index, constraint.point_mass)
        for name, variable in scenario.variables.items()
        for constraint in iter_point_mass_constraints(scenario, variable)
        for element_index in constraint.element_indices.tolist()
    ]
