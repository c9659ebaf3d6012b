"""Descriptions of a solution for display: the methods used and the conjugate parameter updates."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from bayesppl.errors import format_name_list
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.model.inlining import NAME_SEPARATOR, get_stick_node_name
from bayesppl.exact.hybrid.model.lowering import compute_pseudo_counts, get_spec_name
from bayesppl.exact.hybrid.rules.base import ParameterUpdate
from bayesppl.spec.ir.plates import list_element_labels
from bayesppl.spec.ir.variables import DirichletCPD, Variable
from bayesppl.spec.scenario import Scenario

MAX_UPDATES_PER_VARIABLE = 1_000
_QUADRATURE_PHRASE = "quadrature over"
_CUBATURE_PHRASE = "cubature over"
_ENUMERATION_PHRASE = "sum over"
# The family of every `DirichletCPD`. A table with at most one use has no node, so no rule describes it.
_TABLE_FAMILY = "Dirichlet"


class ConjugateUpdate(NamedTuple):
    """The prior and posterior parameters, by name, of one element or one table row."""

    name: str
    family: str
    prior: Mapping[str, float]
    posterior: Mapping[str, float]


def describe_method(scenario: Scenario, densities: Mapping[CollapsedDensity, bool]) -> str:
    """Return text such as "quadrature over tau; linear Gaussian for mu", or "closed form: ..." without quadrature.

    `densities` maps each density to whether cubature integrates its axes.
    """
    names_by_phrase: dict[str, dict[str, None]] = {_CUBATURE_PHRASE: {}, _QUADRATURE_PHRASE: {}}
    for density, uses_cubature in densities.items():
        plan, axis_phrase = density.plan, _CUBATURE_PHRASE if uses_cubature else _QUADRATURE_PHRASE
        for name in plan.latent:
            node = plan.model.nodes[name]
            if name in plan.conditioned:
                phrase = _ENUMERATION_PHRASE if node.is_integer else axis_phrase
            else:
                phrase = plan.rules[name].describe_method(node)
            names_by_phrase.setdefault(phrase, {})[get_spec_name(name)] = None
    described_names = set().union(*names_by_phrase.values())
    for name, variable in scenario.variables.items():
        if isinstance(variable.cpd, DirichletCPD) and f"{name}.p" not in described_names:
            names_by_phrase.setdefault(f"conjugate {_TABLE_FAMILY} for", {})[f"{name}.p"] = None
    text = "; ".join(f"{phrase} {format_name_list(names)}" for phrase, names in names_by_phrase.items() if names)
    if names_by_phrase[_CUBATURE_PHRASE] or names_by_phrase[_QUADRATURE_PHRASE]:
        return text
    return f"closed form: {text}" if text else "closed form"


def iterate_conjugate_updates(scenario: Scenario, densities: Sequence[CollapsedDensity]) -> Iterator[ConjugateUpdate]:
    """Yield the updates of the variables whose posterior is one member of the prior's family, not a mixture."""
    latent_tables = {
        get_spec_name(name) for density in densities for name in density.plan.latent if NAME_SEPARATOR in name
    }
    for name, variable in scenario.variables.items():
        if isinstance(variable.cpd, DirichletCPD) and f"{name}.p" not in latent_tables and np.any(variable.cpd.counts):
            yield from _iterate_row_updates(scenario, name, compute_pseudo_counts(variable.cpd))
    for density in densities:
        if density.plan.conditioned:
            continue
        for result in density.full_batch.results.values():
            for update in result.iterate_updates():
                if update.name == get_stick_node_name(get_spec_name(update.name)):
                    if density.plan.model.nodes[update.name].is_table:
                        yield from _iterate_vector_updates(scenario.variables[get_spec_name(update.name)], update)
                elif density.plan.model.nodes[update.name].is_table:
                    yield from _iterate_row_updates(scenario, update.name.split(NAME_SEPARATOR)[0], update.posterior)
                else:
                    yield from _iterate_element_updates(scenario, density, update)


def _iterate_element_updates(
    scenario: Scenario, density: CollapsedDensity, update: ParameterUpdate
) -> Iterator[ConjugateUpdate]:
    node = density.plan.model.nodes[update.name]
    for position, index in enumerate(density.plan.eliminated[node.name][:MAX_UPDATES_PER_VARIABLE].tolist()):
        label = f"{node.name}[{scenario.get_element_labels(node.name)[index]}]" if node.plate else node.name
        prior, posterior = (
            dict(zip(update.parameter_names, parameters[position].tolist(), strict=True))
            for parameters in (update.prior, update.posterior)
        )
        yield ConjugateUpdate(label, update.family_name, prior, posterior)


def _iterate_vector_updates(variable: Variable, update: ParameterUpdate) -> Iterator[ConjugateUpdate]:
    labels, components = list_element_labels(variable.plates), list(map(str, variable.axes[-1].labels))
    for row in range(min(len(update.prior), MAX_UPDATES_PER_VARIABLE)):
        prior, posterior = (
            dict(zip(components, array[row].tolist(), strict=True)) for array in (update.prior, update.posterior)
        )
        yield ConjugateUpdate(
            f"{variable.name}[{labels[row]}]" if labels else variable.name, update.family_name, prior, posterior
        )


def _iterate_row_updates(scenario: Scenario, name: str, concentrations: np.ndarray) -> Iterator[ConjugateUpdate]:
    """Yield one update per row of the table of `name`, whose posterior parameters are `concentrations`."""
    variable = scenario.variables[name]
    assert isinstance(variable.cpd, DirichletCPD)
    tables = (
        np.asarray(table, float).reshape(-1, len(variable.states)).tolist()
        for table in (variable.cpd.prior, concentrations)
    )
    for parent_states, *rows in zip(product(*(parent.states for parent in variable.cpd.given)), *tables, strict=True):
        prior, posterior = (dict(zip(variable.states, row, strict=True)) for row in rows)
        yield ConjugateUpdate(".".join((name, "p", *parent_states)), _TABLE_FAMILY, prior, posterior)
